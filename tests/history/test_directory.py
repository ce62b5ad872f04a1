"""The lock and transactions, with killed and concurrent writer processes."""

import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from frame_metrics.history import directory
from tests.history.helpers import (
    assert_history_matches,
    get_date,
    make_daily_report,
    make_daily_rows,
    select_days,
)
from tests.history.writer_process import DAY_COUNT, REJECTED_EXIT_CODE

REPOSITORY_DIRECTORY = Path(__file__).parents[2]


def start_writers(history, action, seeds, kill_function="never"):
    """Start a writer for each seed, and release them together."""
    command = [sys.executable, "-m", "tests.history.writer_process", history.path, action]
    writers = [
        subprocess.Popen(
            [*command, str(seed), kill_function],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=REPOSITORY_DIRECTORY,
        )
        for seed in seeds
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.close()
        writer.stdout.close()
    return writers


def find_stored_seeds(history):
    """Return, for each day, the one seed whose rows give exactly the stored scores."""
    stored = history.evaluate(every="1d", by="state")
    seeds = []
    for day_index in range(DAY_COUNT):
        values = stored["rmse"][stored["ds"] == str(get_date(day_index))].tolist()
        matching_seeds = []
        for seed in range(3):
            rows = select_days(make_daily_rows(DAY_COUNT, seed), day_index, day_index)
            expected = rows.regmetrics.rmse("y", "p", by="state")["rmse"].to_list()
            if values == pytest.approx(expected):
                matching_seeds.append(seed)
        assert len(matching_seeds) == 1
        seeds += matching_seeds
    return seeds


def add_seed(history, seed):
    history.add(make_daily_report(make_daily_rows(DAY_COUNT, seed), by="state"), overwrite=True)


@pytest.mark.slow
@pytest.mark.parametrize(("kill_function", "stored_seed"), [("write_table", 0), ("replace", 1)])
def test_add_stores_all_periods_or_none_if_killed(history, kill_function, stored_seed):
    add_seed(history, 0)
    [writer] = start_writers(history, "overwrite", [1], kill_function)
    assert writer.wait() == -signal.SIGKILL
    assert find_stored_seeds(history) == [stored_seed] * DAY_COUNT
    assert len(history.list_versions()) == stored_seed * DAY_COUNT
    add_seed(history, 2)  # the killed process does not keep the lock
    assert find_stored_seeds(history) == [2] * DAY_COUNT
    assert [path.name for path in history.path.glob(".*") if path.is_dir()] == []


@pytest.mark.slow
def test_rename_is_completed_if_killed_after_commit(history):
    add_seed(history, 0)
    [writer] = start_writers(history, "rename", [0], "replace")
    assert writer.wait() == -signal.SIGKILL
    swapped = pl.col("state").replace({"CA": "TX", "TX": "CA"})
    assert_history_matches(history, make_daily_rows(DAY_COUNT).with_columns(swapped), by="state")


@pytest.mark.slow
def test_evaluate_sees_complete_periods_during_concurrent_writes(history):
    add_seed(history, 0)
    writers = start_writers(history, "overwrite", [1, 2])
    while any(writer.poll() is None for writer in writers):
        find_stored_seeds(history)
    assert [writer.returncode for writer in writers] == [0, 0]
    assert set(find_stored_seeds(history)) in ({1}, {2})


@pytest.mark.slow
def test_add_keeps_shards_of_concurrent_writers(history):
    writers = start_writers(history, "add_shard", [1, 2])
    assert [writer.wait() for writer in writers] == [0, 0]
    rows = pl.concat([make_daily_rows(DAY_COUNT, seed) for seed in (1, 2)])
    assert_history_matches(history, rows, by="state")


@pytest.mark.slow
def test_add_rejects_one_of_two_concurrent_writers_of_a_period(history):
    writers = start_writers(history, "add_segment", [1, 2])
    exit_codes = [writer.wait() for writer in writers]
    assert sorted(exit_codes) == [0, REJECTED_EXIT_CODE]
    assert_history_matches(history, make_daily_rows(DAY_COUNT, exit_codes.index(0) + 1))


def test_add_times_out_while_lock_is_held(history, monkeypatch):
    monkeypatch.setattr(directory, "LOCK_TIMEOUT_SECONDS", 0)
    report = make_daily_report(make_daily_rows(1))
    with (
        directory.HistoryDirectory(history.path).begin_transaction(),
        pytest.raises(TimeoutError, match="held the lock"),
    ):
        history.add(report)


def test_add_keeps_permissions_of_replaced_file(history):
    add_seed(history, 0)
    path = history.path / "2026-06-01.parquet"
    path.chmod(0o640)
    add_seed(history, 1)
    [version_path] = history.path.glob("_replaced/2026-06-01.*")
    assert (path.stat().st_mode & 0o777, version_path.stat().st_mode & 0o007) == (0o640, 0)
