"""Time rolling and expanding windows against the fastest of pandas, Polars and DuckDB by hand.

python -m tests.benchmarks.windows [repeated_calls] [first_call]

The peers have no guards, and return no group keys. Each has its own frame or table loaded.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
lazy import duckdb

import frame_metrics  # noqa: F401
from tests.benchmarks.timing import (
    create_predictions,
    measure_with_result,
    print_comparison,
    print_table_header,
    run_parts,
    scale_size,
)

ROW_COUNT = scale_size(1_000_000)
ERROR = (pl.col("p") - pl.col("y")).abs()
# The peers are compared on this fraction of the rows, and only the fastest runs on all of them.
TRIAL_FRACTION = 0.05


class Case(NamedTuple):
    """A window metric in each library. `create_window` serves both frame_metrics and pandas."""

    create_window: Callable
    score: Callable
    pandas_aggregate: Callable
    polars_expression: pl.Expr
    sql: str
    row_count: int = ROW_COUNT
    missing_fraction: float = 0


def score_mae(window):
    return window.regmetrics.mae("y", "p")


def score_medae(window):
    return window.regmetrics.medae("y", "p")


EXPANDING_MEDAE_ROWS = scale_size(20_000)
COMPLETE_CASES = {
    "Expanding medae, 20,000 rows": Case(
        lambda frame: frame.expanding(),
        score_medae,
        lambda errors: errors.median(),
        ERROR.rolling_median(EXPANDING_MEDAE_ROWS, min_samples=1),
        "median(abs(p - y)) OVER (ROWS UNBOUNDED PRECEDING)",
        EXPANDING_MEDAE_ROWS,
    ),
    "Rolling medae, 500 rows": Case(
        lambda frame: frame.rolling(500, min_periods=1),
        score_medae,
        lambda errors: errors.median(),
        ERROR.rolling_median(500, min_samples=1),
        "median(abs(p - y)) OVER (ROWS 499 PRECEDING)",
    ),
    "Rolling 90% quantile, 500 rows": Case(
        lambda frame: frame.rolling(500, min_periods=1),
        lambda window: window.regmetrics.abs_error_quantile("y", "p", quantile=0.9),
        lambda errors: errors.quantile(0.9),
        ERROR.rolling_quantile(0.9, "linear", 500, min_samples=1),
        "quantile_cont(abs(p - y), 0.9) OVER (ROWS 499 PRECEDING)",
    ),
    "Expanding mae": Case(
        lambda frame: frame.expanding(),
        score_mae,
        lambda errors: errors.mean(),
        ERROR.fill_null(0).cum_sum() / ERROR.cum_count(),
        "avg(abs(p - y)) OVER (ROWS UNBOUNDED PRECEDING)",
    ),
    "Rolling mae, 8 hours of uneven times": Case(
        lambda frame: frame.rolling("8h", on="t"),
        score_mae,
        lambda errors: errors.mean(),
        ERROR.rolling_mean_by("t", "8h"),
        "avg(abs(p - y)) OVER (ORDER BY t RANGE INTERVAL 28799999999 MICROSECONDS PRECEDING)",
    ),
    "Rolling mae, 28 rows, in 1,000 groups": Case(
        lambda frame: frame.groupby("k").rolling(28, min_periods=1),
        score_mae,
        lambda errors: errors.mean(),
        ERROR.rolling_mean(28, min_samples=1).over("k"),
        "avg(abs(p - y)) OVER (PARTITION BY k ORDER BY t ROWS 27 PRECEDING)",
    ),
    "Rolling mae, 500 rows": Case(
        lambda frame: frame.rolling(500, min_periods=1),
        score_mae,
        lambda errors: errors.mean(),
        ERROR.rolling_mean(500, min_samples=1),
        "avg(abs(p - y)) OVER (ROWS 499 PRECEDING)",
    ),
}
CASES = COMPLETE_CASES | {
    f"{name}, 10% missing": case._replace(missing_fraction=0.1)
    for name, case in COMPLETE_CASES.items()
    if "quantile" not in name and "20,000" not in name
}


@cache
def create_frame(row_count, missing_fraction):
    """Return predictions with 1,000 interleaved keys, and times a minute apart on average."""
    rng = np.random.default_rng(1)
    microseconds = np.ceil(rng.exponential(60e6, row_count)).astype(np.int64).cumsum()
    is_present = pl.Series(rng.random(row_count) >= missing_fraction)
    return create_predictions(row_count, 1000).with_columns(
        t=microseconds.view("datetime64[us]"), y=pl.when(is_present).then("y")
    )


def prepare_call(case, library, fraction=1):
    """Load `fraction` of the rows of `case`, and return a function that computes its result."""
    frame = create_frame(max(1, round(case.row_count * fraction)), case.missing_fraction)
    if library == "Polars":
        return lambda: frame.lazy().select(case.polars_expression).collect().to_series()
    if library == "DuckDB":
        connection = duckdb.connect()
        connection.from_arrow(frame.to_arrow()).create("predictions")
        return lambda: connection.sql(f"SELECT {case.sql} FROM predictions").to_arrow_table()[0]
    table = pd.DataFrame({name: frame[name].to_numpy() for name in frame.columns})
    if library == "frame_metrics":
        return lambda: case.score(case.create_window(table))

    def compute_with_pandas():
        with_errors = table.assign(error=(table["p"] - table["y"]).abs())
        return case.pandas_aggregate(case.create_window(with_errors)["error"])

    return compute_with_pandas


def measure_call(case, library, fraction=1):
    """Return the best seconds, and the sorted values, because the libraries order groups freely."""
    call = prepare_call(case, library, fraction)
    seconds, result = measure_with_result(lambda function: function(), call)
    return seconds, np.sort(result.to_numpy())


@cache
def find_fastest_peer(name):
    case = CASES[name]
    fraction = TRIAL_FRACTION if case.row_count == ROW_COUNT else 1
    expected = np.sort(prepare_call(case, "frame_metrics", fraction)())
    seconds_by_peer = {}
    for peer in ("pandas", "Polars", "DuckDB"):
        seconds_by_peer[peer], values = measure_call(case, peer, fraction)
        np.testing.assert_allclose(values, expected, rtol=1e-6, err_msg=f"{name}: {peer}")
    return min(seconds_by_peer, key=seconds_by_peer.get)


def measure_first_call(name, library):
    """Return the seconds of the first call in a new process, excluding imports and loading."""
    source = (
        f"from {__spec__.name} import CASES, prepare_call\n"
        "from tests.benchmarks.timing import time_call\n"
        f"print(time_call(prepare_call(CASES[{name!r}], {library!r})))"
    )
    return float(subprocess.check_output([sys.executable, "-c", source]))


def benchmark_repeated_calls():
    print_table_header("Windows on 1 million rows unless stated, repeated calls")
    for name, case in CASES.items():
        peer = find_fastest_peer(name)
        warmup_call = prepare_call(case, "frame_metrics")
        for _ in range(3):
            warmup_call()
        seconds, values = measure_call(case, "frame_metrics")
        peer_seconds, expected = measure_call(case, peer)
        np.testing.assert_allclose(values, expected, rtol=1e-6, err_msg=name)
        print_comparison(name, seconds, {peer: peer_seconds})


def benchmark_first_call():
    print_table_header("Windows on 1 million rows unless stated, first call")
    for name in COMPLETE_CASES:
        peer = find_fastest_peer(name)
        seconds = measure_first_call(name, "frame_metrics")
        print_comparison(name, seconds, {peer: measure_first_call(name, peer)})


if __name__ == "__main__":
    run_parts({"repeated_calls": benchmark_repeated_calls, "first_call": benchmark_first_call})
