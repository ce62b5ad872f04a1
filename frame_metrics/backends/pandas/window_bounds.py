"""The bounds of pandas' rolling and expanding windows.

pandas' own indexers define the bounds. Where the windows follow a pattern, only the pattern is
taken from pandas, because its indexers use one thread and loop over the groups in Python.
"""

import copy
from typing import Any

import numpy as np
import pandas as pd

from frame_metrics.backends.memory.windows import Windows
from frame_metrics.backends.pandas import compat
from frame_metrics.engines import Array
from frame_metrics.engines.array.rolling.bounds import (
    ExpandingWindows,
    FixedWindows,
    VariableWindows,
    WindowBounds,
)
from frame_metrics.engines.threads import map_parallel, partition_rows


def compute_windows(window: Any, grouping: compat.Grouping | None, row_count: int) -> Windows:
    """Return the windows of a `Rolling` or `Expanding` object over `row_count` rows."""
    indexer = compat.get_window_indexer(window)
    min_rows = indexer.window_size if window.min_periods is None else window.min_periods
    if grouping is None:
        return Windows(_compute_bounds(window, min_rows, row_count), min_rows)
    rows_by_group = [rows for rows in grouping.rows_by_group if len(rows)]
    row_order = np.concatenate([np.empty(0, np.intp), *rows_by_group])
    group_bounds = np.cumsum([0, *map(len, rows_by_group)])
    bounds = _compute_grouped_bounds(window, min_rows, group_bounds)
    return Windows(bounds, min_rows, row_order, group_bounds)


def _compute_bounds(window: Any, min_rows: int, row_count: int) -> WindowBounds:
    if isinstance(window, pd.api.typing.Expanding):
        return ExpandingWindows(row_count)
    if fixed_windows := _find_fixed_windows(window, row_count):
        return fixed_windows
    indexer = compat.get_window_indexer(window)
    if row_count and compat.is_time_window_indexer(indexer):
        times = indexer.index_array
        if times[0] < times[-1]:  # pandas has checked that the times are monotonic.
            return _compute_time_bounds(window, indexer, min_rows)
    return _call_indexer(window, indexer, min_rows, row_count)


def _compute_grouped_bounds(window: Any, min_rows: int, group_bounds: Array) -> VariableWindows:
    row_count = int(group_bounds[-1])
    if isinstance(window, pd.api.typing.Expanding):
        return FixedWindows(row_count, 1 - row_count, row_count).clip_to_groups(group_bounds)
    if fixed_windows := _find_fixed_windows(window, row_count):
        return fixed_windows.clip_to_groups(group_bounds)
    return _call_indexer(window, compat.get_window_indexer(window), min_rows, row_count)


def _find_fixed_windows(window: Any, row_count: int) -> FixedWindows | None:
    """Return the pattern of windows that are defined by a row count, ignoring any groups."""
    size = window.window
    if not pd.api.types.is_integer(size) or window.step or not 1 < size < row_count:
        return None
    # The middle window of a short frame touches neither end, so all others are its shifts.
    middle = int(size) + 1
    ungrouped_indexer = compat.get_window_indexer(pd.Series(dtype=float).rolling(int(size)))
    probe = _call_indexer(window, ungrouped_indexer, 0, 2 * middle + 1)
    start = int(probe.starts[middle])
    return FixedWindows(row_count, start - middle, int(probe.stops[middle]) - start)


def _compute_time_bounds(window: Any, indexer: Any, min_rows: int) -> VariableWindows:
    """Call the indexer on partitions of ascending times in parallel, with the rows around each."""
    times = indexer.index_array
    starts = np.empty(len(times), np.intp)
    stops = np.empty(len(times), np.intp)

    def find_context(rows: slice) -> slice:
        earliest = max(int(times[rows.start]) - int(indexer.window_size), int(times[0]))
        lookahead = int(indexer.window_size) if window.center else 0
        latest = min(int(times[rows.stop - 1]) + lookahead, int(times[-1]))
        return slice(int(times.searchsorted(earliest)), int(times.searchsorted(latest, "right")))

    def compute_partition(rows: slice) -> None:
        context = find_context(rows)
        partition_indexer = copy.copy(indexer)
        partition_indexer.index_array = times[context]
        bounds = _call_indexer(window, partition_indexer, min_rows, context.stop - context.start)
        own_rows = slice(rows.start - context.start, rows.stop - context.start)
        np.add(bounds.starts[own_rows], context.start, out=starts[rows])
        np.add(bounds.stops[own_rows], context.start, out=stops[rows])

    map_parallel(compute_partition, partition_rows(len(times)))
    return VariableWindows(starts, stops)


def _call_indexer(window: Any, indexer: Any, min_rows: int, row_count: int) -> VariableWindows:
    """Return the bounds from `indexer` with the options of `window`, clipped to the rows."""
    if not row_count:
        return VariableWindows(np.empty(0, np.intp), np.empty(0, np.intp))
    starts, stops = indexer.get_window_bounds(
        row_count, min_rows, window.center, window.closed, window.step
    )
    starts = np.clip(starts, 0, row_count)
    return VariableWindows(starts, np.clip(stops, starts, row_count))
