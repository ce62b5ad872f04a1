"""Backends for a pandas DataFrame, groupby, rolling or expanding window, and resampler."""
