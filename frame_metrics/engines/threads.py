"""Split rows into partitions (one per thread) and cache-sized blocks, and process them in parallel.

The thread pool is the package's own because the pool of Polars does not survive a fork.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

# The files that contain the CPU quota and its period, for cgroup v2 and cgroup v1.
_CGROUP_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
# Just below 32 MiB, the largest value to which glibc raises its dynamic mmap threshold.
_MALLOC_WARMUP_BYTES = 30 << 20


def count_threads(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int:
    """Return `FRAME_METRICS_THREADS` if set, or else the usable CPUs within the cgroup quota."""
    if requested := os.environ.get("FRAME_METRICS_THREADS"):
        if not requested.isdecimal() or int(requested) < 1:
            raise ValueError(
                f"FRAME_METRICS_THREADS must be an integer of at least 1, got {requested!r}; "
                "unset it to use all available CPUs"
            )
        return int(requested)
    cpu_count = os.process_cpu_count() or 1
    for file_names in _CGROUP_QUOTA_FILES:
        with suppress(OSError):
            contents = [(cgroup_directory / name).read_text() for name in file_names]
            quota, period = " ".join(contents).split()
            if quota.isdecimal():  # An unlimited quota is "max" or "-1".
                return min(cpu_count, math.ceil(int(quota) / int(period)))
    return cpu_count


THREAD_COUNT = count_threads()
BLOCK_ROWS = 1 << 16  # 512 KiB per float64 column, so that temporaries stay in cache.
MIN_ROWS_PER_THREAD = 1 << 16


def iter_blocks(rows: slice, block_rows: int = 0, *, scale: int = 1) -> Iterator[slice]:
    """Split `rows` into blocks of `block_rows` rows, by default `BLOCK_ROWS * scale`.

    A `scale` above 1 suits work that creates few temporary arrays.
    """
    step = block_rows or BLOCK_ROWS * scale
    return (
        slice(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step)
    )


def partition_rows(row_count: int, min_rows: int = 0, *, scale: int = 1) -> list[slice]:
    """Split `row_count` rows evenly into at least 1 and at most `THREAD_COUNT` partitions.

    Rows are split only into partitions of at least `min_rows` and `MIN_ROWS_PER_THREAD * scale`
    rows. A `scale` above 1 suits work that is cheap per row.
    """
    count = min(THREAD_COUNT, row_count // max(MIN_ROWS_PER_THREAD * scale, min_rows))
    if count <= 1:
        return [slice(0, row_count)]
    return [
        slice(row_count * index // count, row_count * (index + 1) // count)
        for index in range(count)
    ]


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    # Freeing one large allocation raises glibc's mmap threshold. Otherwise every block-sized
    # temporary is unmapped when freed, and the page faults cost twice as much as the arithmetic.
    np.empty(_MALLOC_WARMUP_BYTES, np.uint8)
    return ThreadPoolExecutor(THREAD_COUNT, thread_name_prefix="frame_metrics")


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool object but none of its threads.
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply `function` to `items` on the thread pool, with floating-point warnings disabled.

    The calling thread also takes items from the queue, so nested calls cannot deadlock, and the
    call completes even if the pool is busy or has shut down.
    """
    if len(items) <= 1:
        with np.errstate(all="ignore"):
            return list(map(function, items))
    futures: list[Future[Result]] = [Future() for _ in items]
    queue = deque(zip(items, futures, strict=True))
    with suppress(RuntimeError):  # The interpreter is shutting down or cannot start a thread.
        for _ in range(min(THREAD_COUNT, len(items)) - 1):
            _get_thread_pool().submit(_drain_queue, function, queue)
    try:
        _drain_queue(function, queue)
    finally:
        queue.clear()  # After an exception, the workers start no further items.
    return [future.result() for future in futures]


def _drain_queue[Item, Result](
    function: Callable[[Item], Result], queue: deque[tuple[Item, Future[Result]]]
) -> None:
    while True:
        try:
            item, future = queue.popleft()
        except IndexError:
            return
        try:
            with np.errstate(all="ignore"):
                future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)
            raise


def map_blocks[Result](function: Callable[[slice], Result], row_count: int) -> list[Result]:
    """Apply `function` to each block of `row_count` rows in parallel. Results are in row order."""

    def map_partition(partition: slice) -> list[Result]:
        return list(map(function, iter_blocks(partition)))

    results_by_partition = map_parallel(map_partition, partition_rows(row_count))
    return [result for results in results_by_partition for result in results]
