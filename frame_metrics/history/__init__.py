"""Scores across runs: aggregate state by period, its Parquet store, and queries over windows."""
