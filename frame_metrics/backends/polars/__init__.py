"""Backends for a Polars DataFrame and LazyFrame."""
