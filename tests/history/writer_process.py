"""A process that changes a history, for the tests of killed and concurrent writers.

Arguments: the directory, the action, the seed of the rows, and the function in whose third call the
process kills itself, or "never". When ready, it prints a line and waits for one.
"""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

import frame_metrics as fm
from tests.history.helpers import make_daily_report, make_daily_rows

DAY_COUNT = 4
REPETITIONS = 8
REJECTED_EXIT_CODE = 7
FUNCTION_OWNERS = {"write_table": pq.ParquetWriter, "replace": Path}


def kill_in_third_call(function_name):
    function = getattr(FUNCTION_OWNERS[function_name], function_name)
    call_counter = count(1)

    def count_and_call(*arguments):
        if next(call_counter) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    setattr(FUNCTION_OWNERS[function_name], function_name, count_and_call)


def run_writer(directory, action, seed, kill_function):
    rows = make_daily_rows(DAY_COUNT, seed)
    if action == "add_segment":
        rows = rows.with_columns(state=pl.lit(f"state {seed}"))
    report = make_daily_report(rows, by="state")
    history = fm.History(directory)
    if kill_function != "never":
        kill_in_third_call(kill_function)
    print(flush=True)
    input()
    match action:
        case "overwrite":
            for _ in range(REPETITIONS):
                history.add(report, overwrite=True)
        case "add_shard":
            history.add(report, shard=f"shard {seed}")
        case "add_segment":
            try:
                history.add(report)
            except ValueError:
                sys.exit(REJECTED_EXIT_CODE)
        case "rename":
            history.rename(segments={"state": {"CA": "TX", "TX": "CA"}})


if __name__ == "__main__":
    run_writer(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
