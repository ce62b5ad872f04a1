"""Checks: their definition and parser, one evaluator, and its reference providers."""
