"""Inputs that the tests of checks share."""

import numpy as np
import polars as pl

import frame_metrics as fm

ROW_INDEX = pl.int_range(pl.len())
SMALL_DATA = {
    "y": [10, 10, 10, 10, 10],
    "p": [10, 11, 15, 16, None],
    "q": [12, 12, 12, 12, 50],
    "k": list("aabbc"),
}


def make_exact_rows(row_count=100):
    """Return rows in which the models p and q equal the actual y, with unit weights w."""
    return pl.DataFrame({"y": np.arange(1.0, row_count + 1)}).with_columns(p="y", q="y", w=1.0)


def run_checks(frame, checks, predicted="p", **options):
    return fm.regmetrics(frame).report(
        "y", predicted, checks=checks, **{"metrics": "mae"} | options
    )
