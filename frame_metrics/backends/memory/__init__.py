"""Aggregation of in-memory frames and batches on the array engine, for pandas and Polars."""
