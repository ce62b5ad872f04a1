"""Backends that compile an aggregation to one SQL query."""
