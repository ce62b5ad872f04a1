"""Runs of equal rows and periodic columns, which files with a row per quantile are made of.

Both are found by comparing rows, which is several times as fast as encoding them.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce

import numpy as np
import polars as pl

from frame_metrics.backends.frame import Frame
from frame_metrics.engines import Array
from frame_metrics.engines.array.arrow import StringColumn
from frame_metrics.engines.array.columns import Column
from frame_metrics.engines.threads import map_blocks
from frame_metrics.planning.aggregation import Engine

_MAX_PERIOD = 1024
_MAX_INLINE_BYTES = 12  # An Arrow string view holds a string up to this length itself.

# Returns, for each of some rows but the first, whether it differs from the previous row.
type _ChangeFinder = Callable[[slice], Array]


def find_run_starts(frame: Frame, names: Sequence[Hashable], engine: Engine) -> Array:
    """Return the first row, and those that differ from the previous one in a column of `names`.

    Equal floats with different bits, such as 0.0 and -0.0, may also start a run.
    """
    finders = [_create_change_finder(frame, name, engine) for name in names]

    def find_block_starts(block: slice) -> Array:
        rows = slice(max(block.start - 1, 0), block.stop)  # Overlaps the previous block by one row.
        is_start = reduce(operator.or_, (find_changes(rows) for find_changes in finders))
        return np.asarray(np.flatnonzero(is_start) + rows.start + 1)

    first_start = np.zeros(min(frame.row_count, 1), np.intp)
    return np.concatenate([first_start, *map_blocks(find_block_starts, frame.row_count)])


def _create_change_finder(frame: Frame, name: Hashable, engine: Engine) -> _ChangeFinder:
    series = frame.get_column(name)
    if frame.get_column_type(name).is_continuous:
        return partial(_compare_numbers, frame.to_numpy(name).view(np.int64))
    if not isinstance(series, pl.Series):
        return partial(_compare_numbers, frame.encode_keys((name,), engine).values)
    if not series.has_nulls():
        if series.dtype == pl.String:
            return partial(_compare_string_views, series, StringColumn(series))
        if series.dtype == pl.Date or series.dtype in (pl.Int32, pl.Int64):
            return partial(_compare_numbers, series.to_physical().to_numpy())
    return partial(_compare_series, series)


def _compare_numbers(values: Column, rows: slice) -> Array:
    block = values[rows]
    return np.asarray(block[1:] != block[:-1])


def _compare_series(series: pl.Series, rows: slice) -> Array:
    block = series[rows]
    return block[1:].ne_missing(block[:-1]).to_numpy()


def _compare_string_views(series: pl.Series, strings: StringColumn, rows: slice) -> Array:
    """Compare the 16-byte views, unless that would not decide: long strings need their text."""
    [block, *other_blocks] = strings.iter_blocks(rows)
    if other_blocks or block.descriptors.itemsize != 16:
        return _compare_series(series, rows)
    words = block.descriptors[: block.row_count].view(np.int64)
    is_changed: Array = (words[2:] != words[:-2]).view(np.uint16) != 0
    lengths = words.view(np.int32)[4::4]
    if lengths[is_changed].max(initial=0) > _MAX_INLINE_BYTES:
        return _compare_series(series, rows)
    return is_changed


def find_period(frame: Frame, name: Hashable) -> int | None:
    """Return the number of rows after which a column of floats repeats throughout, if it does."""
    if not frame.row_count or not frame.get_column_type(name).is_continuous:
        return None
    values = frame.to_numpy(name)
    recurrences = np.flatnonzero(values[1:_MAX_PERIOD] == values[0])
    if not len(recurrences):
        return None
    period = int(recurrences[0]) + 1

    def repeats_block(rows: slice) -> bool:
        return np.array_equal(values[period:][rows], values[rows])

    return period if all(map_blocks(repeats_block, len(values) - period)) else None
