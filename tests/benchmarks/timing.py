"""Shared benchmark code: input data, peer queries, timers and Markdown output."""

import os
import sys
import time

import numpy as np
import polars as pl

SCALE = float(os.environ.get("BENCHMARK_SCALE", "1"))
CORE_METRICS = ["a20", "rmse", "mae", "mape", "smape", "wmape", "bias", "r2"]


def scale_size(size):
    """Apply `BENCHMARK_SCALE` to the size of an input."""
    return max(1, round(size * SCALE))


def build_sql_metrics(predicted="p", weight=None):
    """Return the fastest DuckDB SQL for each metric, with no guards for NaN, zeros or constants."""

    def mean(term):
        return f"sum({weight} * {term}) / sum({weight})" if weight else f"avg({term})"

    error = f"({predicted} - y)"
    mae = mean(f"abs{error}")
    mse = mean(f"{error} * {error}")
    variance = f"({mean('y * y')} - pow({mean('y')}, 2))" if weight else "var_pop(y)"
    return {
        "a20": mean(f"CAST(abs{error} <= 0.2 * abs(y) AS INT)"),
        "rmse": f"sqrt({mse})",
        "mae": mae,
        "mape": mean(f"abs({error} / y)"),
        "smape": "2 * " + mean(f"abs{error} / (abs(y) + abs({predicted}))"),
        "wmape": f"{mae} / ({mean('abs(y)')})",
        "bias": mean(error),
        "r2": f"1 - {mse} / {variance}",
        "medae": f"median(abs{error})",
    }


def build_polars_metrics(predicted="p", weight=None):
    """Return the fastest Polars expressions, with no guards for NaN, zeros or constants."""

    def mean(term):
        return (pl.col(weight) * term).sum() / pl.col(weight).sum() if weight else term.mean()

    y = pl.col("y")
    p = pl.col(predicted)
    error = p - y
    variance = mean(y * y) - mean(y) ** 2 if weight else y.var(ddof=0)
    return {
        "a20": mean(error.abs() <= 0.2 * y.abs()),
        "rmse": mean(error * error).sqrt(),
        "mae": mean(error.abs()),
        "mape": mean((error / y).abs()),
        "smape": 2 * mean(error.abs() / (y.abs() + p.abs())),
        "wmape": mean(error.abs()) / mean(y.abs()),
        "bias": mean(error),
        "r2": 1 - mean(error * error) / variance,
        "medae": error.abs().median(),
    }


CORE_METRICS_SQL = ", ".join(f"{build_sql_metrics()[name]} AS {name}" for name in CORE_METRICS)
CORE_METRICS_POLARS = {name: build_polars_metrics()[name] for name in CORE_METRICS}


def create_predictions(row_count, segment_count=1, seed=0):
    """Return lognormal actuals `y`, predictions `p` and a random integer key `k`."""
    rng = np.random.default_rng(seed)
    y = rng.lognormal(3, 1, row_count)
    p = y * rng.lognormal(0, 0.2, row_count)
    return pl.DataFrame({"y": y, "p": p, "k": rng.integers(0, segment_count, row_count)})


def with_string_keys(frame):
    return frame.with_columns(k="seg " + pl.col("k").cast(pl.String))


def time_call(function):
    """Return the elapsed seconds of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_best_time(function, warmup_seconds=0.0):
    """Return the minimum seconds of 5 to 500 calls, or of 2 calls if they are slow."""
    deadline = time.perf_counter() + warmup_seconds
    while time.perf_counter() < deadline:
        function()
    first_time = time_call(function)
    run_count = min(max(5, int(0.2 / first_time)), 500) if first_time < 0.5 else 2
    return min(first_time, *(time_call(function) for _ in range(run_count - 1)))


def measure_with_result(function, argument):
    """Return the minimum seconds of 1 to 9 calls, and the result. Suits sweeps over many cases."""
    start_time = time.perf_counter()
    result = function(argument)
    times = [time.perf_counter() - start_time]
    repeat_count = min(int(0.1 / times[0]) + 1, 8) if times[0] < 0.5 else 0
    times += [time_call(lambda: function(argument)) for _ in range(repeat_count)]
    return min(times), result


def assert_metrics_equal(result, expected, metrics=CORE_METRICS, keys=()):
    """Compare the metric columns of two pandas or Polars tables, after sorting both by `keys`."""

    def normalize(table):
        table = table if isinstance(table, pl.DataFrame) else pl.from_pandas(table)
        return table.sort(pl.col(keys).cast(pl.String)) if keys else table

    result = normalize(result)
    expected = normalize(expected)
    for metric in metrics:
        values = result[metric].to_numpy()
        expected_values = expected[metric].to_numpy()
        # Unguarded peers return an infinite or huge value where the metric is undefined.
        is_defined = np.abs(expected_values) < 1e12
        np.testing.assert_allclose(
            values[is_defined], expected_values[is_defined], rtol=1e-6, atol=1e-9, err_msg=metric
        )


def print_table_header(title):
    print(f"\n### {title}\n")
    print("| Case | frame_metrics, ms | Peer, ms | Peer | Ratio |\n|---|--:|--:|---|--:|")


def _format_milliseconds(seconds):
    if seconds > 0.1:
        return f"{1000 * seconds:,.0f}"
    return f"{1000 * seconds:.1f}" if seconds > 0.002 else f"{1000 * seconds:.2f}"


def print_comparison(case, seconds, seconds_by_peer):
    """Print one table row that compares `seconds` with the fastest peer."""
    peer = min(seconds_by_peer, key=seconds_by_peer.get)
    peer_seconds = seconds_by_peer[peer]
    times = f"{_format_milliseconds(seconds)} | {_format_milliseconds(peer_seconds)}"
    print(f"| {case} | {times} | {peer} | {peer_seconds / seconds:.2f}x |", flush=True)


def run_parts(functions_by_name):
    """Run the parts that are named on the command line, or else all of them."""
    for name in sys.argv[1:] or functions_by_name:
        functions_by_name[name]()
