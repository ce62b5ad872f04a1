"""The thread count, row partitioning and the parallel map."""

import os

import pytest

from frame_metrics.engines import threads

CGROUP_V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "5000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        (CGROUP_V1_PERIOD | {"cpu/cpu.cfs_quota_us": "-1\n"}, 16),
        (CGROUP_V1_PERIOD | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
    ],
)
def test_count_threads_respects_cgroup_quota_and_affinity(files, expected, tmp_path, monkeypatch):
    monkeypatch.delenv("FRAME_METRICS_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    (tmp_path / "cpu").mkdir()
    for name, contents in files.items():
        (tmp_path / name).write_text(contents)
    assert threads.count_threads(tmp_path) == expected


def test_count_threads_uses_environment_variable(monkeypatch):
    monkeypatch.setenv("FRAME_METRICS_THREADS", "37")
    assert threads.count_threads() == 37


@pytest.mark.parametrize("value", ["0", "-2", "many"])
def test_count_threads_rejects_invalid_environment_variable(value, monkeypatch):
    monkeypatch.setenv("FRAME_METRICS_THREADS", value)
    with pytest.raises(ValueError, match=f"FRAME_METRICS_THREADS .* '{value}'"):
        threads.count_threads()


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("row_count", [0, 1, 19, 20, 99, 100, 1000])
def test_map_blocks_covers_each_row_once_in_order(row_count):
    blocks = threads.map_blocks(lambda rows: range(rows.start, rows.stop), row_count)
    assert [row for block in blocks for row in block] == list(range(row_count))


@pytest.mark.usefixtures("tiny_blocks")
def test_map_parallel_supports_nested_calls():
    def sum_range(stop):
        return sum(threads.map_parallel(abs, range(stop)))

    expected = [stop * (stop - 1) // 2 for stop in range(20)]
    assert threads.map_parallel(sum_range, range(20)) == expected


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("failing_index", range(6))
def test_map_parallel_propagates_exception(failing_index):
    with pytest.raises(ZeroDivisionError):
        threads.map_parallel(lambda index: 1 / (index - failing_index), range(6))
