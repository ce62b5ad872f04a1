"""Time the HTML report of a frame of 10 million rows, in a new process. The target is 2 s.

python -m tests.benchmarks.page [prepare] [speed]

`speed` reads the file that `prepare` writes to the temporary directory.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from tests.benchmarks.timing import create_predictions, run_parts, scale_size, with_string_keys

ROW_COUNT = scale_size(10_000_000)
INPUT_PATH = Path(tempfile.gettempdir(), f"frame-metrics-page-{ROW_COUNT}.parquet")
REPORT_SCRIPT = """
import sys, time, polars as pl
frame = pl.read_parquet(sys.argv[1])
start_time = time.perf_counter()
import frame_metrics
report = frame.regmetrics.report("y", {arguments})
scoring_seconds = time.perf_counter() - start_time
html_bytes = len(report.html.encode())
print(scoring_seconds, time.perf_counter() - start_time, html_bytes)
"""
DAILY_OPTIONS = 'segments=["k", "kind"], time="ds", every="1d", checks="wmape<=0.5 by=k"'
ARGUMENTS_BY_CASE = {
    "one model, 100 segments": '"p", by="k"',
    "one model, 20,000 segments": '"p", by="item"',
    "one model, two dimensions, 30 days": f'"p", {DAILY_OPTIONS}',
    "four models, two dimensions, 30 days": f'["p", "q", "r", "s"], {DAILY_OPTIONS}',
}


def write_input():
    rng = np.random.default_rng(1)
    frame = with_string_keys(create_predictions(ROW_COUNT, 100)).with_columns(
        item=np.arange(ROW_COUNT) % 20_000,
        kind=rng.integers(0, 7, ROW_COUNT),
        ds=np.datetime64("2026-06-01") + rng.integers(0, 30, ROW_COUNT).astype("timedelta64[D]"),
        **{model: pl.col("y") * rng.lognormal(0, 0.3, ROW_COUNT) for model in ("q", "r", "s")},
    )
    frame.write_parquet(INPUT_PATH)


def benchmark_html_report():
    print("| Case | Import and scores, s | With HTML, s | HTML, MB |\n|---|--:|--:|--:|")
    for case, arguments in ARGUMENTS_BY_CASE.items():
        command = [sys.executable, "-c", REPORT_SCRIPT.format(arguments=arguments), INPUT_PATH]
        runs = [subprocess.check_output(command, text=True).split() for _ in range(3)]
        scoring_seconds, total_seconds, html_bytes = np.median(np.array(runs, float), axis=0)
        times = f"{scoring_seconds:.2f} | {total_seconds:.2f}"
        print(f"| {case} | {times} | {html_bytes / 1e6:.2f} |", flush=True)


if __name__ == "__main__":
    run_parts({"prepare": write_input, "speed": benchmark_html_report})
