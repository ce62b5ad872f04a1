"""The pivot of an in-memory frame from long form to one column for each model.

The columns of the models are views of the long column where possible, and sparse where a model
lacks rows, so memory is proportional to the input.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, override

import numpy as np

from frame_metrics.backends.frame import DataFrameAdapter, Frame, Keys
from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import GroupCodes, materialize_column
from frame_metrics.engines.array.sorting import GroupPermutation, sort_rows_by_group
from frame_metrics.engines.array.sparse import SparseColumn
from frame_metrics.engines.threads import iter_blocks, map_parallel
from frame_metrics.errors import UnknownColumnError, format_unknown_name
from frame_metrics.planning.column_types import ColumnType
from frame_metrics.planning.pivot import AMBIGUOUS_PAIRING_COLUMN, ModelPivot

_MAX_CYCLE_LENGTH = 1024
_VALUES_PER_TRANSPOSE = 1 << 16  # to stay in cache


class _ModelColumn(NamedTuple):
    """The values of one model in a wide frame, and the type of the long column."""

    values: Array | SparseColumn
    column_type: ColumnType


class WideFrame(Frame):
    """The result of a pivot. A model's column becomes a series only on request, and is not kept."""

    def __init__(self, shared: Keys, model_columns: Mapping[Hashable, _ModelColumn]) -> None:
        names = [*shared.columns, *model_columns]

        def raise_unknown_column(name: Hashable) -> None:
            raise UnknownColumnError(format_unknown_name("column", name, names))

        row_count = len(shared.columns[AMBIGUOUS_PAIRING_COLUMN])
        super().__init__(shared.adapter, row_count, raise_unknown_column)
        self._names = names
        self._model_columns = model_columns
        self._columns.update(shared.columns)
        self._numeric_columns.update({name: item.values for name, item in model_columns.items()})

    @override
    def has_loaded_column(self, name: Hashable) -> bool:
        return name in self._model_columns or super().has_loaded_column(name)

    @override
    def get_column(self, name: Hashable) -> Any:
        if name not in self._model_columns:
            return super().get_column(name)
        column = self._model_columns[name]
        return _create_series(self.adapter, materialize_column(column.values), column.column_type)

    @override
    def get_column_type(self, name: Hashable) -> ColumnType:
        if name not in self._model_columns:
            return super().get_column_type(name)
        return self._model_columns[name].column_type

    @override
    def take(self, names: Iterable[Hashable], rows: Array) -> Frame:
        columns = {}
        for name in names:
            if name in self._model_columns:
                values, column_type = self._model_columns[name]
                columns[name] = _create_series(self.adapter, values.take(rows), column_type)
            else:
                columns[name] = self.get_keys([name]).take(rows).columns[name]
        return Frame.from_columns(self.adapter, columns)

    def to_table(self) -> Any:
        """Return a native table, in which every column is dense."""
        return self.adapter.create_table(self.get_keys(self._names).columns)


def _create_series(
    adapter: DataFrameAdapter[Any, Any], values: Array, column_type: ColumnType
) -> Any:
    """Create a series in the float type that has the precision of `column_type`."""
    narrow_dtypes = {float(np.finfo(dtype).eps): dtype for dtype in (np.float16, np.float32)}
    return adapter.create_series(values.astype(narrow_dtypes.get(column_type.epsilon, np.float64)))


class _Pairing(NamedTuple):
    """The correspondence between long and wide rows.

    Attributes:
        first_long_rows: For each wide row, the first long row that belongs to it.
        wide_rows: For each long row, its wide row. None if each model lists them all in order.
        is_ambiguous: For each wide row, whether another one has the same shared values.
    """

    first_long_rows: Array
    wide_rows: Array | None
    is_ambiguous: Array


class _ModelCycle(NamedTuple):
    """Rows that repeat the models in a fixed order, as pandas' `stack` returns them.

    Grouping them by model is a transposition, which is faster than a sort and a gather.
    """

    model_count: int
    row_count: int

    @property
    def bounds(self) -> Array:
        return np.arange(self.model_count + 1) * (self.row_count // self.model_count)

    def apply(self, values: Array) -> Array:
        """Permute `values` as `GroupPermutation.apply` does."""
        by_cycle = values.reshape(-1, self.model_count)
        by_model = np.empty(by_cycle.shape[::-1], values.dtype)

        def transpose_block(cycles: slice) -> None:
            by_model[:, cycles] = by_cycle[cycles].T

        block_length = _VALUES_PER_TRANSPOSE // self.model_count
        map_parallel(transpose_block, list(iter_blocks(slice(0, len(by_cycle)), block_length)))
        return by_model.ravel()


type _ModelOrder = GroupPermutation | _ModelCycle


def _group_rows_by_model(codes: GroupCodes, row_count: int) -> _ModelOrder:
    prefix_rows = slice(0, min(row_count, _MAX_CYCLE_LENGTH))
    prefix = np.asarray(codes.values[prefix_rows] if row_count else [])
    model_count = len(np.unique(prefix))
    starts_with_cycle = model_count > 1 and len(np.unique(prefix[:model_count])) == model_count
    if starts_with_cycle and row_count % model_count == 0:
        row_codes = materialize_column(codes.values, np.min_scalar_type(codes.group_count))
        if np.array_equal(row_codes[model_count:], row_codes[:-model_count]):
            return _ModelCycle(model_count, row_count)
    return sort_rows_by_group(codes, row_count, "auto")


def _get_long_rows(by_model: _ModelOrder, positions: Array) -> Array:
    """Return the rows of the long frame that are at `positions` when it is sorted by model."""
    if isinstance(by_model, _ModelCycle):
        model_indices, cycles = np.divmod(positions, by_model.row_count // by_model.model_count)
        return np.asarray(cycles * by_model.model_count + model_indices)
    return positions if by_model.order is None else by_model.order[positions]


def pivot_frame(frame: Frame, pivot: ModelPivot) -> WideFrame:
    """Return the wide frame. A value is NaN in the rows that its model lacks."""
    model_codes = frame.encode_keys((pivot.model_column,), "auto")
    by_model = _group_rows_by_model(model_codes, frame.row_count)
    first_rows = _get_long_rows(by_model, by_model.bounds[:-1])
    models = frame.get_keys([pivot.model_column]).take(first_rows).get_labels(pivot.model_column)
    ranges = dict(zip(models, _get_model_ranges(by_model), strict=True))

    pairing = _pair_rows(frame, pivot, by_model)
    wide_rows = None if pairing.wide_rows is None else by_model.apply(pairing.wide_rows)
    row_count = len(pairing.first_long_rows)
    shared = dict(frame.get_keys(pivot.shared_columns).take(pairing.first_long_rows).columns)
    is_ambiguous = pairing.is_ambiguous.view(np.int8)
    shared[AMBIGUOUS_PAIRING_COLUMN] = frame.adapter.create_series(is_ambiguous)

    source_columns = {source.column for source in pivot.wide_columns.values()}
    long_values = {column: by_model.apply(frame.to_numpy(column)) for column in source_columns}
    column_types = {column: frame.get_column_type(column) for column in source_columns}
    model_columns: dict[Hashable, _ModelColumn] = {}
    for name, source in pivot.wide_columns.items():
        positions = ranges.get(source.model, slice(0))
        stored_values = long_values[source.column][positions]
        values: Array | SparseColumn = stored_values
        if wide_rows is not None:
            values = _scatter_values(stored_values, wide_rows[positions], row_count)
        elif source.model not in ranges:  # Only this partition lacks the model.
            values = SparseColumn(row_count, np.empty(0, np.intp), stored_values)
        model_columns[name] = _ModelColumn(values, column_types[source.column])
    return WideFrame(Keys(frame.adapter, shared), model_columns)


def _scatter_values(values: Array, rows: Array, row_count: int) -> Array | SparseColumn:
    """Return a column with `values` at the distinct `rows`, in whichever form is smaller."""
    if 2 * len(rows) < row_count:
        order = rows.argsort()
        return SparseColumn(row_count, rows[order], values[order])
    column = np.full(row_count, np.nan)
    column[rows] = values
    return column


def _get_model_ranges(by_model: _ModelOrder) -> list[slice]:
    """Return the positions of each model's rows in the sorted order."""
    return [slice(start, stop) for start, stop in pairwise(by_model.bounds.tolist())]


def _pair_rows(frame: Frame, pivot: ModelPivot, by_model: _ModelOrder) -> _Pairing:
    """Pair rows by position if every model lists the same rows, and otherwise by their values."""
    ranges = _get_model_ranges(by_model)

    def get_long_rows(positions: slice) -> Array:
        return _get_long_rows(by_model, np.arange(positions.start, positions.stop))

    def is_same_for_all_models(name: Hashable) -> bool:
        values = by_model.apply(_to_comparable_array(frame, name))
        return all(np.array_equal(values[ranges[0]], values[other]) for other in ranges[1:])

    if ranges and pivot.has_row_order and all(map(is_same_for_all_models, pivot.shared_columns)):
        first_long_rows = get_long_rows(ranges[0])
        return _Pairing(first_long_rows, None, np.zeros(len(first_long_rows), bool))
    return _pair_rows_by_value(frame, pivot, list(map(get_long_rows, ranges)))


def _to_comparable_array(frame: Frame, name: Hashable) -> Array:
    """Return integers that are equal where the column's values are equal or both missing."""
    if frame.get_column_type(name).is_continuous:
        return frame.to_numpy(name).view(np.int64)
    codes = frame.encode_keys((name,), "auto")
    return materialize_column(codes.values, np.min_scalar_type(codes.group_count))


def _pair_rows_by_value(
    frame: Frame, pivot: ModelPivot, rows_by_model: Sequence[Array]
) -> _Pairing:
    """Pair the n-th occurrence of the shared values in one model with the n-th in each other."""
    codes, code_count = frame.get_group_codes(pivot.shared_columns)
    is_repeated = np.bincount(codes, minlength=code_count)[codes] > 1
    occurrences = np.zeros(frame.row_count, np.intp)
    for model_rows in rows_by_model:
        rows = model_rows[is_repeated[model_rows]]
        if len(rows) > 1:
            sorted_rows = rows[codes[rows].argsort(kind="stable")]
            sorted_codes = codes[sorted_rows]
            first_offsets = sorted_codes.searchsorted(sorted_codes)
            occurrences[sorted_rows] = np.arange(len(rows)) - first_offsets

    # Each code has a range of pair indices, one for each occurrence.
    pair_counts = np.zeros(code_count, np.intp)
    np.maximum.at(pair_counts, codes, occurrences + 1)
    pair_indices = (pair_counts.cumsum() - pair_counts)[codes] + occurrences
    long_rows = np.arange(frame.row_count)
    first_rows = np.full(pair_counts.sum(), frame.row_count)
    np.minimum.at(first_rows, pair_indices, long_rows)

    # Wide rows keep the order of their first long row.
    first_row_by_row = first_rows[pair_indices]
    is_first = first_row_by_row == long_rows
    first_long_rows = np.flatnonzero(is_first)
    wide_rows = (is_first.cumsum() - 1)[first_row_by_row]
    return _Pairing(first_long_rows, wide_rows, pair_counts[codes[first_long_rows]] > 1)
