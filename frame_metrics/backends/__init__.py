"""Backends: one protocol for aggregating a frame, and its implementation for each library."""
