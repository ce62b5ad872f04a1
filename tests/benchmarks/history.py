"""Time a history in a new process.

python -m tests.benchmarks.history [prepare] [speed] [night]

`speed` and `night` read the history that `prepare` writes to the temporary directory.
"""

import datetime as dt
import subprocess
import sys
import tempfile
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import polars as pl

import frame_metrics as fm
from tests.benchmarks.timing import (
    create_predictions,
    run_parts,
    scale_size,
    time_call,
    with_string_keys,
)

SEGMENT_COUNT = scale_size(10_000)
ROWS_PER_DAY = 5 * SEGMENT_COUNT
DAY_COUNT = 365
DAYS_PER_REPORT = 73
HISTORY_DIRECTORY = Path(tempfile.gettempdir(), f"frame-metrics-history-{SEGMENT_COUNT}")
QUERY_SCRIPT = """
import sys, time, frame_metrics as fm
start_time = time.perf_counter()
table = fm.History(sys.argv[1]).{query}
print(time.perf_counter() - start_time, len(table))
"""
QUERIES = ['evaluate(by="k", last="28d")', 'explain("wmape", by="k", last="7d", against="28d")']
NIGHT_SCRIPT = "from tests.benchmarks.history import time_night; print(time_night({}))"
NIGHTLY_CHECKS = [
    "wmape drift=28d by=k",
    "bias drift=28d by=k",
    "n drift=28d by=k",
    "wmape<=100% window=7d by=k",
    "freshness<=2d by=k as_of=2027-01-02",
]


def create_daily_frame(day_index):
    frame = create_predictions(ROWS_PER_DAY, seed=day_index).with_columns(
        k=np.arange(ROWS_PER_DAY) % SEGMENT_COUNT,
        ds=dt.date(2026, 1, 1) + dt.timedelta(day_index),
    )
    return with_string_keys(frame)


def build_report(frame, checks=()):
    return frame.regmetrics.report(
        "y", "p", by="k", time="ds", every="1d", history=HISTORY_DIRECTORY, checks=checks
    )


def write_history():
    """Store one year of daily periods with the default metrics."""
    for day_indices in batched(range(DAY_COUNT), DAYS_PER_REPORT, strict=True):
        frame = pl.concat(map(create_daily_frame, day_indices))
        fm.History(HISTORY_DIRECTORY).add(build_report(frame))


def measure_query(query):
    command = [sys.executable, "-c", QUERY_SCRIPT.format(query=query), HISTORY_DIRECTORY]
    seconds, row_count = subprocess.check_output(command).split()
    assert int(row_count) == SEGMENT_COUNT
    return float(seconds)


def print_median(case, times):
    print(f"| {case} | {1000 * np.median(times):.0f} |")


def benchmark_history():
    print("| Call | Median, ms |\n|---|--:|")
    for query in QUERIES:
        print_median(f"`{query}`, new process", [measure_query(query) for _ in range(5)])

    frame = create_daily_frame(DAY_COUNT - 1)
    report = build_report(frame)
    with tempfile.TemporaryDirectory() as empty_directory:
        for size, directory in (("one period", empty_directory), ("one year", HISTORY_DIRECTORY)):
            add_report = partial(fm.History(directory).add, report)
            print_median(f"`add` to {size}, repeated", [time_call(add_report) for _ in range(9)])
    check = "wmape drift=28d by=k"
    times = [time_call(partial(build_report, frame, check)) for _ in range(3)]
    print_median(f"A daily report with `{check}`, repeated", times)


def time_night(uses_history):
    """Return the seconds to score a new night and, if `uses_history`, to check and add it."""
    frame = create_daily_frame(DAY_COUNT)
    if not uses_history:
        return time_call(partial(frame.regmetrics.report, "y", "p", by="k", time="ds", every="1d"))
    history = fm.History(HISTORY_DIRECTORY)
    seconds = time_call(lambda: history.add(build_report(frame, NIGHTLY_CHECKS)))
    (HISTORY_DIRECTORY / f"{frame['ds'][0]}.parquet").unlink()
    return seconds


def time_night_in_new_process(uses_history):
    return float(subprocess.check_output([sys.executable, "-c", NIGHT_SCRIPT.format(uses_history)]))


def benchmark_night():
    print("| A night | Scoring, ms | Five checks and `add`, ms |\n|---|--:|--:|")
    for case, measure in (("New process", time_night_in_new_process), ("Repeated", time_night)):
        scoring, total = (
            1000 * np.median([measure(uses_history) for _ in range(5)])
            for uses_history in (False, True)
        )
        print(f"| {case} | {scoring:.0f} | {total - scoring:.0f} |")


if __name__ == "__main__":
    run_parts({"prepare": write_history, "speed": benchmark_history, "night": benchmark_night})
