"""Time array functions against scikit-learn, and rolling windows against pandas.

python -m tests.benchmarks.habits [arrays] [arrays_first_call] [windows] [windows_first_call]
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from sklearn import metrics as sklearn_metrics

import frame_metrics as fm
from tests.benchmarks.timing import (
    create_predictions,
    measure_best_time,
    print_comparison,
    print_table_header,
    run_parts,
    scale_size,
)

SKLEARN_FUNCTION_NAMES = {
    "mae": "mean_absolute_error",
    "rmse": "root_mean_squared_error",
    "mape": "mean_absolute_percentage_error",
    "r2": "r2_score",
}
ARRAY_SIZES = [1000, scale_size(10_000_000)]
WINDOW_SIZES = [10, max(scale_size(10_000), 20)]


class Calls(NamedTuple):
    """Two equivalent calls, with their data loaded."""

    frame_metrics: Callable
    peer: Callable


def prepare_array_calls(metric, row_count):
    data = create_predictions(row_count)
    arrays = data["y"].to_numpy(), data["p"].to_numpy()
    return Calls(
        frame_metrics=partial(getattr(fm.metrics, metric), *arrays),
        peer=partial(getattr(sklearn_metrics, SKLEARN_FUNCTION_NAMES[metric]), *arrays),
    )


def prepare_window_calls(metric, window_size):
    data = create_predictions(scale_size(1_000_000))
    frame = pd.DataFrame({name: data[name].to_numpy() for name in ("y", "p")})
    y = frame["y"]
    p = frame["p"]

    def compute_r2():
        return 1 - ((p - y) ** 2).rolling(window_size).mean() / y.rolling(window_size).var(ddof=0)

    def compute_a20():
        return ((p - y).abs() <= 0.2 * y.abs()).rolling(window_size).mean()

    return Calls(
        frame_metrics=lambda: getattr(frame.rolling(window_size).regmetrics, metric)("y", "p"),
        peer={"r2": compute_r2, "a20": compute_a20}[metric],
    )


def measure_first_call(prepare_calls, metric, size, field):
    """Return the median seconds of the first call in three new processes, excluding imports."""
    source = (
        f"from {__spec__.name} import {prepare_calls.__name__} as prepare_calls\n"
        "from tests.benchmarks.timing import time_call\n"
        f"print(time_call(prepare_calls({metric!r}, {size}).{field}))"
    )
    return median(float(subprocess.check_output([sys.executable, "-c", source])) for _ in range(3))


def compare_repeated_calls(prepare_calls, metrics, sizes, peer):
    for metric in metrics:
        for size in sizes:
            calls = prepare_calls(metric, size)
            np.testing.assert_allclose(calls.frame_metrics(), calls.peer(), rtol=1e-6, atol=1e-9)
            seconds = measure_best_time(calls.frame_metrics, warmup_seconds=0.3)
            peer_seconds = measure_best_time(calls.peer, warmup_seconds=0.1)
            print_comparison(f"{metric}, {size:,}", seconds, {peer: peer_seconds})


def compare_first_calls(prepare_calls, metrics, sizes, peer):
    for metric in metrics:
        for size in sizes:
            seconds = measure_first_call(prepare_calls, metric, size, "frame_metrics")
            peer_seconds = measure_first_call(prepare_calls, metric, size, "peer")
            print_comparison(f"{metric}, {size:,}", seconds, {peer: peer_seconds})


def benchmark_arrays():
    print_table_header("Arrays by metric and row count, repeated calls")
    compare_repeated_calls(prepare_array_calls, SKLEARN_FUNCTION_NAMES, ARRAY_SIZES, "scikit-learn")


def benchmark_first_array_call():
    print_table_header("Arrays by metric and row count, first call")
    compare_first_calls(prepare_array_calls, ["mae", "r2"], ARRAY_SIZES, "scikit-learn")


def benchmark_windows():
    print_table_header("Rolling windows on 1 million rows by metric and size, repeated calls")
    compare_repeated_calls(prepare_window_calls, ["r2", "a20"], WINDOW_SIZES, "pandas")


def benchmark_first_window_call():
    print_table_header("Rolling windows on 1 million rows by metric and size, first call")
    compare_first_calls(prepare_window_calls, ["r2", "a20"], WINDOW_SIZES, "pandas")


if __name__ == "__main__":
    run_parts(
        {
            "arrays": benchmark_arrays,
            "arrays_first_call": benchmark_first_array_call,
            "windows": benchmark_windows,
            "windows_first_call": benchmark_first_window_call,
        }
    )
