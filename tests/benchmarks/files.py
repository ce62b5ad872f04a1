"""Time the command on a large CSV file, against a DuckDB script. Each run is a new process.

python -m tests.benchmarks.files [DIRECTORY]

With a directory, the input file is kept there and reused.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from tests.benchmarks.timing import (
    CORE_METRICS,
    CORE_METRICS_SQL,
    assert_metrics_equal,
    create_predictions,
    print_comparison,
    print_table_header,
    scale_size,
    with_string_keys,
)

ROW_COUNT = scale_size(20_000_000)
RUN_COUNT = 3
# Runs in a small intermediate process, because a child inherits the peak memory of its parent.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_process(command):
    """Return the elapsed seconds and the peak megabytes of `command`."""
    output = subprocess.check_output([sys.executable, "-c", MEASURE_SCRIPT, *command])
    seconds, max_rss = map(float, output.split())
    return seconds, max_rss / (1e6 if sys.platform == "darwin" else 1e3)


def benchmark_csv(directory):
    input_path = directory / "input.csv"
    output_path = directory / "output.csv"
    peer_output_path = directory / "peer_output.csv"
    if not input_path.exists():
        frame = with_string_keys(create_predictions(ROW_COUNT, 100))
        frame.with_row_index("id").write_csv(input_path, float_precision=4)

    command = [Path(sys.executable).with_name("frame-metrics"), "report", input_path]
    command += ["--actual", "y", "--predicted", "p", "--by", "k", "-o", output_path]
    command += ["-m", ",".join(CORE_METRICS)]
    # Rounded values can fall exactly on the boundary of A20, which counts as within it.
    metrics_sql = CORE_METRICS_SQL.replace("0.2 *", "0.200000000001 *")
    query = f"""
        SELECT coalesce(k, 'all') AS segment, {metrics_sql} FROM '{input_path}' GROUP BY ROLLUP (k)
    """
    peer_script = f"import duckdb; duckdb.sql({query!r}).write_csv({str(peer_output_path)!r})"

    runs = []
    peer_runs = []
    for _ in range(RUN_COUNT):
        runs.append(measure_process(command))
        peer_runs.append(measure_process([sys.executable, "-c", peer_script]))
    table = pl.read_csv(output_path).pivot("metric", index="segment", values="value")
    assert_metrics_equal(table, pl.read_csv(peer_output_path), keys=["segment"])

    seconds, megabytes = min(runs)
    peer_seconds, peer_megabytes = min(peer_runs)
    print_table_header(f"The command on {input_path.stat().st_size / 1e6:,.0f} MB of CSV")
    case = f"{ROW_COUNT:,} rows, in {megabytes:.0f} MB against {peer_megabytes:.0f} MB"
    print_comparison(case, seconds, {"a DuckDB script": peer_seconds})


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        benchmark_csv(Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory))
