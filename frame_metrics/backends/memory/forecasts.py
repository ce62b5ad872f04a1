"""The reduction of an in-memory frame from a row per quantile or sample to a row per forecast.

Keys are compared between adjacent rows, and encoded only once for each run of equal keys. Files
usually list a forecast's rows together, so most of the grouping is done per forecast, not per row.
"""

import math
from collections.abc import Hashable

import numpy as np

from frame_metrics.backends.frame import Frame, Segments
from frame_metrics.backends.memory.runs import find_period, find_run_starts
from frame_metrics.backends.memory.sample_lists import ForecastFrame, reduce_sample_lists
from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import Column, materialize_column, take_lazily
from frame_metrics.engines.array.samples import reduce_samples
from frame_metrics.engines.threads import iter_blocks, map_blocks
from frame_metrics.errors import format_value
from frame_metrics.planning.forecasts import ForecastReduction, parse_level

# The table of levels by forecasts may have this many cells for each input row, and this many more.
_MAX_CELLS_PER_ROW = 16
_MAX_EXTRA_CELLS = 1 << 22
_INVALID_LEVEL = -1
_TILE_ROWS = 2048

# For each column of values and each index of a level, the quantile of every forecast.
type _QuantileTables = dict[Hashable, dict[int, Array]]


def reduce_forecasts(frame: Frame, reduction: ForecastReduction) -> ForecastFrame:
    """Return one row per forecast, in order of first occurrence. Raise for an invalid forecast."""
    if reduction.id_column is None:
        return reduce_sample_lists(frame, reduction)
    forecasts = _Forecasts(frame, reduction)
    if reduction.levels is None:
        columns = _reduce_sample_rows(frame, reduction, forecasts)
    else:
        columns = _pivot_quantile_rows(frame, reduction, forecasts)
    return ForecastFrame(forecasts.shared, columns)


class _Forecasts:
    """The assignment of the rows to forecasts, as runs of rows with equal shared columns.

    Raises ValueError unless each forecast has one value in each shared column.

    Attributes:
        shared: The shared columns, with one row per forecast.
    """

    def __init__(self, frame: Frame, reduction: ForecastReduction) -> None:
        self._frame = frame
        self._reduction = reduction
        names = reduction.shared_columns
        self._run_starts = find_run_starts(frame, names, reduction.engine)
        if 2 * len(self._run_starts) > frame.row_count:  # Copying the runs would save no work.
            self._run_starts = np.arange(frame.row_count)
            runs = frame
        else:
            runs = frame.take(names, self._run_starts)

        codes, code_count = runs.get_group_codes(reduction.unit, reduction.engine)
        run_indices = np.arange(len(codes))
        first_run_by_code = np.full(code_count, len(codes))
        np.minimum.at(first_run_by_code, codes, run_indices)
        first_runs = first_run_by_code[codes]
        is_first = first_runs == run_indices
        self._forecast_by_run = (np.cumsum(is_first) - 1)[first_runs]
        self._has_one_run_each = bool(is_first.all())
        if not self._has_one_run_each:
            for name in names:
                if name not in reduction.unit:
                    self._validate_constant(runs, name, first_runs)
        is_reduced = self._has_one_run_each and runs is not frame
        self.shared = runs if is_reduced else runs.take(names, np.flatnonzero(is_first))

    def __len__(self) -> int:
        return self.shared.row_count

    def _validate_constant(self, runs: Frame, name: Hashable, first_runs: Array) -> None:
        """Raise unless each run has the same value of `name` as the first run of its forecast."""
        if runs.get_column_type(name).is_continuous:
            values = runs.to_numpy(name)
        else:
            values, _ = runs.get_group_codes([name], self._reduction.engine)
        expected = values[first_runs]
        is_different = (values != expected) & ~(np.isnan(values) & np.isnan(expected))
        if is_different.any():
            run = is_different.argmax()
            first_row, row = self._run_starts[[first_runs[run], run]].tolist()
            raise ValueError(
                f"{self.describe(row)} has both {self.format_cell(name, first_row)} and "
                f"{self.format_cell(name, row)}; a forecast has one value of this column, so "
                "correct it, or add the column that tells the forecasts apart to forecast_unit"
            )

    def find_common_length(self) -> int | None:
        """Return the row count of a forecast, if all have that many and they are consecutive."""
        if not len(self) or not self._has_one_run_each:
            return None
        lengths = np.diff(self._run_starts, append=self._frame.row_count)
        return int(lengths[0]) if lengths.min() == lengths.max() else None

    def read_block(self, rows: slice) -> Array:
        """Return the forecast of each of `rows`."""
        first, last = self._run_starts.searchsorted([rows.start + 1, rows.stop])
        runs = slice(max(first - 1, 0), last)
        lengths = np.diff(np.maximum(self._run_starts[runs], rows.start), append=rows.stop)
        return np.repeat(self._forecast_by_run[runs], lengths)

    def read_all_rows(self) -> Array:
        return self.read_block(slice(0, self._frame.row_count))

    def validate_distinct(self, id_codes: Array, code_count: int) -> None:
        """Raise if two rows of a forecast have the same one of `id_codes`."""
        pairs = self.read_all_rows() * code_count + id_codes
        sorted_pairs = np.sort(pairs)
        is_repeat = sorted_pairs[1:] == sorted_pairs[:-1]
        if is_repeat.any():
            row = int((pairs == sorted_pairs[is_repeat.argmax()]).argmax())
            raise ValueError(
                f"{self.describe(row)} has {self.format_cell(self._reduction.id_column, row)} more "
                "than once; remove the duplicate, or add the column that tells the forecasts apart "
                "to forecast_unit"
            )

    def format_cell(self, name: Hashable, row: int) -> str:
        [label] = self._frame.get_keys([name]).take(np.array([row])).get_labels(name)
        is_time = hasattr(label, "isoformat")
        return f"{name}={label if is_time else format_value(label)}"

    def describe(self, row: int) -> str:
        """Name the forecast of `row` by its keys, for an error message."""
        keys = ", ".join(self.format_cell(name, row) for name in self._reduction.unit)
        return f"the forecast ({keys})"


def _pivot_quantile_rows(
    frame: Frame, reduction: ForecastReduction, forecasts: _Forecasts
) -> dict[Hashable, Column]:
    """Return the quantile of each forecast at each required level, or NaN if it lacks that."""
    level_indices = _encode_levels(frame, reduction, forecasts)
    tables = _reshape_quantiles(frame, reduction, forecasts, level_indices)
    if tables is None:
        tables = _scatter_quantiles(frame, reduction, forecasts, level_indices)
    index_by_level = reduction.index_by_level
    absent = np.full(len(forecasts), np.nan)
    return {
        name: tables[column].get(index_by_level.get(statistic.level, _INVALID_LEVEL), absent)
        for name, (column, statistic) in reduction.outputs.items()
    }


def _encode_levels(frame: Frame, reduction: ForecastReduction, forecasts: _Forecasts) -> Array:
    """Return the index of each row's level. Raise for an invalid level.

    A row with neither a level nor a value stands for an actual that has no forecast. Its index
    follows those of the levels.
    """
    name = reduction.id_column
    index_by_level = reduction.index_by_level
    no_level = len(index_by_level)
    period = find_period(frame, name)
    rows = frame if period is None else frame.take([name], np.arange(period))
    codes = rows.encode_keys((name,), reduction.engine)
    used_codes, distinct = Segments(rows.get_keys([name]), codes).get_distinct_keys(sort=False)
    used_indices = [
        no_level if label is None else index_by_level.get(parse_level(label), _INVALID_LEVEL)
        for label in distinct.get_labels(name)
    ]
    index_by_code = np.zeros(codes.group_count, np.int16)
    index_by_code[used_codes] = used_indices
    indices = materialize_column(take_lazily(index_by_code, codes.values), np.int16)
    if period is not None:
        indices = np.tile(indices, math.ceil(frame.row_count / period))[: frame.row_count]
    if no_level in used_indices or _INVALID_LEVEL in used_indices:
        is_missing = [np.isnan(frame.to_numpy(column)) for column in reduction.value_columns]
        is_invalid = (indices == _INVALID_LEVEL) | ((indices == no_level) & ~np.all(is_missing, 0))
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise ValueError(
                f"{forecasts.describe(row)} has {forecasts.format_cell(name, row)}, but a quantile "
                "level must be a number from 0 to 1; keep only the rows of quantiles"
            )
    return indices


def _reshape_quantiles(
    frame: Frame, reduction: ForecastReduction, forecasts: _Forecasts, level_indices: Array
) -> _QuantileTables | None:
    """Transpose the values, if each forecast lists the same levels in consecutive rows."""
    width = forecasts.find_common_length()
    if width is None or len(set(level_indices[:width].tolist())) < width:
        return None
    if not np.array_equal(level_indices[width:], level_indices[:-width]):
        return None
    order = level_indices[:width].tolist()
    return {
        column: dict(zip(order, _transpose(frame.to_numpy(column).reshape(-1, width)), strict=True))
        for column in reduction.value_columns
    }


def _transpose(matrix: Array) -> Array:
    """Return a contiguous transpose, copied in tiles that stay in the cache."""
    result = np.empty(matrix.shape[::-1])

    def copy_block(rows: slice) -> None:
        for tile in iter_blocks(rows, _TILE_ROWS):
            result[:, tile] = matrix[tile].T

    map_blocks(copy_block, len(matrix))
    return result


def _scatter_quantiles(
    frame: Frame, reduction: ForecastReduction, forecasts: _Forecasts, level_indices: Array
) -> _QuantileTables:
    """Copy each row's value to its level and forecast. Raise for a repeated level."""
    level_count = len(reduction.index_by_level)
    shape = (level_count + 1, len(forecasts))
    if math.prod(shape) > _MAX_CELLS_PER_ROW * frame.row_count + _MAX_EXTRA_CELLS:
        raise ValueError(
            f"quantile_level={format_value(reduction.id_column)} has {level_count:,} levels, and "
            "most forecasts lack most of them; keep the rows of the levels that they have in common"
        )
    values = {column: frame.get_numeric_column(column) for column in reduction.value_columns}
    tables = {column: np.empty(shape) for column in values}
    is_filled = np.zeros(shape, bool)

    def scatter_block(rows: slice) -> None:
        cells = level_indices[rows].astype(np.intp) * len(forecasts)
        cells += forecasts.read_block(rows)
        is_filled.reshape(-1)[cells] = True
        for column, table in tables.items():
            table.reshape(-1)[cells] = values[column][rows]

    map_blocks(scatter_block, frame.row_count)
    if np.count_nonzero(is_filled) < frame.row_count:
        forecasts.validate_distinct(level_indices, level_count + 1)
    for table in tables.values():
        table[~is_filled] = np.nan
    return {column: dict(enumerate(table)) for column, table in tables.items()}


def _reduce_sample_rows(
    frame: Frame, reduction: ForecastReduction, forecasts: _Forecasts
) -> dict[Hashable, Column]:
    forecasts.validate_distinct(*frame.get_group_codes([reduction.id_column], reduction.engine))
    forecast_by_row = forecasts.read_all_rows()
    is_sorted = bool((forecast_by_row[1:] >= forecast_by_row[:-1]).all())
    order = slice(None) if is_sorted else forecast_by_row.argsort()
    lengths = np.bincount(forecast_by_row, minlength=len(forecasts))
    bounds = np.append(0, np.cumsum(lengths))

    def reduce_column(column: Hashable, actual: Hashable) -> dict[Hashable, Column]:
        samples = frame.to_numpy(column)[order]
        statistics = reduction.get_statistics(column)
        values = reduce_samples(
            lambda rows: samples[bounds[rows.start] : bounds[rows.stop]],
            lengths,
            forecasts.shared.to_numpy(actual),
            list(statistics.values()),
            reduction.engine,
        )
        return dict(zip(statistics, values, strict=True))

    columns: dict[Hashable, Column] = {}
    for column, actual in reduction.actuals.items():
        columns |= reduce_column(column, actual)
    return columns
