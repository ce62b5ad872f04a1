"""A small retail panel for the tests of `sum_to` and `model`."""

import datetime as dt

import numpy as np
import polars as pl

import frame_metrics as fm

START_DATE = dt.date(2024, 1, 1)  # A Monday.
WEEK = fm.period("ds", "1w")


def create_retail_frames():
    """Return two weeks of forecasts and eight of training data, for six items in two states."""
    generator = np.random.default_rng(0)
    rows = [
        {
            "item": item,
            "state": "ab"[item % 2],
            "ds": START_DATE + dt.timedelta(day),
            "sales": item + 1.0,
        }
        for item in range(6)
        for day in range(70)
    ]
    actual = generator.poisson(4, len(rows)).astype(float)
    frame = pl.DataFrame(rows).with_columns(
        y=actual,
        p=actual + generator.normal(-0.5, 2, len(rows)),
        q=actual + generator.normal(0, 1, len(rows)),
    )
    is_forecast = pl.col("ds") >= START_DATE + dt.timedelta(56)
    return frame.filter(is_forecast), frame.filter(~is_forecast).select("item", "state", "ds", "y")


FORECASTS, TRAIN = create_retail_frames()
INCOMPLETE_FORECASTS = FORECASTS.with_columns(
    y=pl.when(pl.int_range(pl.len()) % 9 > 0).then("y"),
    q=pl.when(pl.int_range(pl.len()) % 5 > 0).then("q"),
)
