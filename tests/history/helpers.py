"""Daily forecasts, and reports on them."""

import datetime as dt

import numpy as np
import polars as pl

import frame_metrics as fm

START_DATE = dt.date(2026, 6, 1)  # a Monday
MISSING_FRACTION = 0.03


def get_date(day_index):
    return START_DATE + dt.timedelta(days=int(day_index))


def make_daily_rows(day_count, seed=0, rows_per_day=30):
    """Return rows with missing values, a missing key, and a mean far from zero."""
    generator = np.random.default_rng(seed)
    row_count = day_count * rows_per_day
    actual = generator.gamma(2, 10, row_count) + 1

    def add_missing_values(values):
        is_missing = generator.random(row_count) < MISSING_FRACTION
        return pl.Series(np.where(is_missing, np.nan, values), nan_to_null=True)

    return pl.DataFrame(
        {
            "ds": [get_date(index) for index in np.arange(day_count).repeat(rows_per_day)],
            "state": generator.choice(["CA", "TX", None], row_count).tolist(),
            "dept": generator.integers(8, 12, row_count),
            "y": add_missing_values(actual),
            "p": add_missing_values(actual * generator.lognormal(0, 0.3, row_count)),
            "q": actual + generator.normal(1, 3, row_count),
            "w": generator.integers(0, 4, row_count),
        }
    )


def make_daily_report(frame, predicted="p", **options):
    defaults = {"time": "ds", "every": "1d", "metrics": ["wmape", "rmse"]}
    return fm.regmetrics(frame).report("y", predicted, **defaults | options)


def select_days(frame, first_index, last_index):
    return frame.filter(pl.col("ds").is_between(get_date(first_index), get_date(last_index)))


def assert_history_matches(history, rows, predicted="p", metrics=("wmape", "rmse"), **options):
    """Assert that the whole history has the counts and scores of `rows`."""
    expected = rows.regmetrics.evaluate("y", predicted, metrics=list(metrics), **options)
    options.pop("weight", None)
    result = history.evaluate(metrics=list(metrics), **options)
    for name in ("n", "n_missing", *metrics):
        np.testing.assert_allclose(result[name], expected[name].to_numpy(), rtol=1e-10)


def read_files(history):
    paths = history.path.rglob("*")
    return {path: path.read_bytes() for path in paths if path.is_file() and path.name != ".lock"}
