"""Evaluation: the one pipeline from a backend and a query to validated scores and results."""
