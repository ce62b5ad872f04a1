"""Measure the time and memory that intervals add to the first `evaluate` on 10 million rows.

python -m tests.benchmarks.intervals
"""

import resource
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pandas as pd

import frame_metrics  # noqa: F401
from tests.benchmarks.timing import scale_size, time_call

ROW_COUNT = scale_size(10_000_000)
DAY_COUNT = 365
RUN_COUNT = 3


class Case(NamedTuple):
    segment_count: int
    options: dict
    interval_options: dict  # Passed only together with `ci`.


CASES = {
    "100 segments": Case(100, {"by": "k"}, {}),
    "100,000 segments": Case(100_000, {"by": "k"}, {}),
    "27,000 clusters": Case(1, {}, {"cluster": "store"}),
    "100 segments in time": Case(100, {"by": "k", "order_by": "day"}, {}),
    "27,000 series of 365 days": Case(1, {"series": "store", "order_by": "day"}, {}),
}


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def print_measurement(case_name, with_intervals):
    """Print the seconds of one call, and the megabytes that it adds to the peak memory."""
    case = CASES[case_name]
    rng = np.random.default_rng(0)
    y = rng.standard_gamma(4, ROW_COUNT)
    p = rng.uniform(0.7, 1.3, ROW_COUNT)
    p *= y  # In place, so that no temporary array raises the peak before the call.
    grid = np.indices((ROW_COUNT // DAY_COUNT + 1, DAY_COUNT), np.int32)
    store, day = grid.reshape(2, -1)[:, :ROW_COUNT]
    k = rng.integers(0, case.segment_count, ROW_COUNT)
    frame = pd.DataFrame({"y": y, "p": p, "k": k, "store": store, "day": day}, copy=False)
    options = case.options | ({"ci": 0.95, **case.interval_options} if with_intervals else {})

    initial_megabytes = get_peak_megabytes()
    seconds = time_call(lambda: frame.regmetrics.evaluate("y", "p", **options))
    print(seconds, get_peak_megabytes() - initial_megabytes)


def measure_in_subprocesses(case_name, with_intervals):
    """Return the minimum seconds and megabytes over several new processes."""
    source = (
        f"from {__spec__.name} import print_measurement\n"
        f"print_measurement({case_name!r}, {with_intervals})"
    )
    command = [sys.executable, "-c", source]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(RUN_COUNT)]
    return np.array(runs, float).min(axis=0)


def main():
    print("| Case | Plain, ms | With intervals, ms | Ratio | Plain, MB | With intervals, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in CASES:
        plain_seconds, plain_megabytes = measure_in_subprocesses(name, with_intervals=False)
        seconds, megabytes = measure_in_subprocesses(name, with_intervals=True)
        times = (
            f"{1000 * plain_seconds:.0f} | {1000 * seconds:.0f} | {seconds / plain_seconds:.1f}x"
        )
        print(f"| {name} | {times} | {plain_megabytes:.0f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
