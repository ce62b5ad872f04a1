"""In-memory columns of pandas or Polars, and their grouping by keys.

`DataFrameAdapter` holds everything that differs between the two libraries.
"""

import copy
import datetime as dt
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from frame_metrics.backends.time_conversion import (
    parse_iso_times,
    to_time_numbers,
    to_time_remainders,
)
from frame_metrics.engines import Array
from frame_metrics.engines.array.arrow import StringColumn
from frame_metrics.engines.array.columns import Column, GroupCodes, materialize_column, take_lazily
from frame_metrics.engines.array.context import ExecutionContext
from frame_metrics.engines.array.encoding import (
    combine_codes,
    find_representative_rows,
    find_used_codes,
)
from frame_metrics.engines.threads import map_parallel, partition_rows
from frame_metrics.errors import UnknownColumnError, format_unknown_name
from frame_metrics.formula import Formula
from frame_metrics.formula.roles import TimeColumn, TimeRemainder
from frame_metrics.planning.aggregation import Engine
from frame_metrics.planning.column_names import MISSING_CODE, ComputedKey, TimeTextName
from frame_metrics.planning.column_types import ColumnType, DTypeKind


class DataFrameAdapter[Series, Table](ABC):
    """The operations on one library's series and tables. An adapter holds no data."""

    # Series to arrays

    @abstractmethod
    def get_column_type(self, values: Series) -> ColumnType: ...

    @abstractmethod
    def to_numeric_column(self, name: Hashable, values: Series) -> Column:
        """Return a numeric series with NaN for missing values. `name` is for the error message."""

    @abstractmethod
    def to_times(self, values: Series, local: bool) -> Array | None:
        """Return datetimes or numbers, or None if the values must be parsed first.

        Zoned datetimes are in their own time zone if `local`, and otherwise in UTC.
        """

    @abstractmethod
    def to_labels(self, values: Series) -> list[Any]:
        """Return Python objects, with None for missing values and a float32 of 0.1 as 0.1."""

    def to_hashable_column(self, values: Series) -> Column | StringColumn | None:
        """Return integers or strings that identify the keys across series, if there are such."""
        return None

    @abstractmethod
    def encode_keys(self, values: Series, engine: Engine) -> GroupCodes: ...

    def factorize(self, values: Series) -> tuple[Series, Column]:
        """Return the distinct values, and each row's index into them."""
        codes = self.encode_keys(values, "auto")
        used_codes = find_used_codes(codes)
        index_by_code = np.zeros(codes.group_count, np.intp)
        index_by_code[used_codes] = np.arange(len(used_codes))
        distinct = self.take(values, find_representative_rows(codes, used_codes))
        return distinct, take_lazily(index_by_code, codes.values)

    # Series to series

    @abstractmethod
    def take(self, values: Series, rows: Array) -> Series:
        """Return the values at `rows`, with -0.0 as 0.0, so that any row can represent its key."""

    @abstractmethod
    def mask_empty_text(self, values: Series) -> Series:
        """Return a series of text with each empty string as a missing value."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Series]) -> Series: ...

    @abstractmethod
    def argsort(self, keys: Sequence[Series]) -> Array:
        """Return the indices that sort distinct rows by `keys`, with missing values last."""

    # Arrays to series and tables

    @abstractmethod
    def create_series(self, values: Array | Sequence[Hashable]) -> Series:
        """Create a series from a list of labels, or from an array in which NaN is missing."""

    @abstractmethod
    def create_series_like(self, integers: Array, like: Series) -> Series | None:
        """Create keys of the dtype of `like` from their integer representation, if it has one."""

    @abstractmethod
    def create_categorical(self, categories: Sequence[str], codes: Array) -> Series:
        """Create an ordered categorical series. The code -1 is missing."""

    @abstractmethod
    def create_nullable_series(self, values: Array, is_missing: Array) -> Series:
        """Create a series of integers, datetimes or strings, some of which may be missing."""

    @abstractmethod
    def convert_from_utc(self, times: Series, time_zone: str | dt.tzinfo) -> Series:
        """Convert naive datetimes, which are in UTC, to `time_zone`."""

    @abstractmethod
    def create_table(self, columns: Mapping[Hashable, Series | Array]) -> Table: ...

    @abstractmethod
    def create_metric_result(
        self, keys: Keys, columns: Mapping[Hashable, Array], name: str, has_model_columns: bool
    ) -> object:
        """Create the library's idiomatic result for one metric: a float, a series or a table."""


@dataclass(frozen=True, eq=False)
class Keys:
    """Columns that identify rows or segments, as series of one library."""

    adapter: DataFrameAdapter[Any, Any]
    columns: Mapping[Hashable, Any]

    @staticmethod
    def concatenate(parts: Sequence[Keys]) -> Keys:
        adapter = parts[0].adapter
        columns = {
            name: adapter.concatenate([part.columns[name] for part in parts])
            for name in parts[0].columns
        }
        return Keys(adapter, columns)

    def take(self, rows: Array) -> Keys:
        def take_column(values: object) -> object:
            parts = map_parallel(
                lambda partition: self.adapter.take(values, rows[partition]),
                partition_rows(len(rows)),
            )
            return parts[0] if len(parts) == 1 else self.adapter.concatenate(parts)

        columns = {name: take_column(values) for name, values in self.columns.items()}
        return Keys(self.adapter, columns)

    def decode(self) -> Keys:
        """Return the keys as results show them, with each computed key's codes decoded."""
        columns = {
            name: self._decode_column(name) if isinstance(name, ComputedKey) else values
            for name, values in self.columns.items()
        }
        return Keys(self.adapter, columns)

    def _decode_column(self, key: ComputedKey) -> object:
        codes = np.asarray(self.columns[key].to_numpy(), np.int64)
        is_missing = codes == MISSING_CODE
        if key.categories is not None:
            return self.adapter.create_categorical(key.categories, np.where(is_missing, -1, codes))
        values = key.decode(np.where(is_missing, 0, codes))
        series = self.adapter.create_nullable_series(values, is_missing)
        if key.time_zone is None:
            return series
        return self.adapter.convert_from_utc(series, key.time_zone)

    def argsort(self) -> Array:
        return self.adapter.argsort(list(self.columns.values()))

    def get_labels(self, name: Hashable) -> list[Any]:
        return self.adapter.to_labels(self.columns[name])

    def group_by(self, names: Sequence[Hashable], engine: Engine) -> Segments:
        return Frame.from_columns(self.adapter, self.columns).group_by(names, engine)

    def get_group_codes(
        self, names: Sequence[Hashable], engine: Engine = "auto"
    ) -> tuple[Array, int]:
        """See `Frame.get_group_codes`."""
        return Frame.from_columns(self.adapter, self.columns).get_group_codes(names, engine)


class Segments(NamedTuple):
    """Rows grouped by keys: each row's keys and group code. Without keys, `codes` is None."""

    keys: Keys
    codes: GroupCodes | None

    def get_row_codes(self) -> Array:
        """Return each row's group code. There must be at least one key."""
        assert self.codes is not None
        return materialize_column(self.codes.values, np.intp)

    def get_distinct_keys(
        self, used_codes: Array | None = None, *, sort: bool = True
    ) -> tuple[Array, Keys]:
        """Return the codes that have rows, and the keys of each; in key order if `sort`."""
        if self.codes is None:
            return np.zeros(1, np.intp), self.keys
        if used_codes is None:
            used_codes = find_used_codes(self.codes)
        keys = self._decode_offset_codes(self.codes, used_codes)
        if keys is None:
            keys = self.keys.take(find_representative_rows(self.codes, used_codes))
        if self.codes.is_key_ordered or not sort:
            return used_codes, keys
        order = keys.argsort()
        return used_codes[order], keys.take(order)

    def _decode_offset_codes(self, codes: GroupCodes, used_codes: Array) -> Keys | None:
        """Return the keys without reading any row, if each code is its key minus a constant."""
        if codes.first_key is None:
            return None
        [(name, column)] = self.keys.columns.items()
        adapter = self.keys.adapter
        values = adapter.create_series_like(used_codes + codes.first_key, column)
        return None if values is None else Keys(adapter, {name: values})


class Frame:
    """Read-only columns in memory. Conversions and group codes are cached.

    `find_column` returns a series by name, or raises `UnknownColumnError`.
    """

    def __init__(
        self,
        adapter: DataFrameAdapter[Any, Any],
        row_count: int,
        find_column: Callable[[Hashable], Any],
    ) -> None:
        self.adapter = adapter
        self.row_count = row_count
        self.training_data: Frame | None = None
        self._find_column = find_column
        self._columns: dict[Hashable, Any] = {}
        self._numeric_columns: dict[Hashable, Column] = {}
        self._times: dict[tuple[Hashable, bool], Array] = {}
        self._group_codes: dict[tuple[Hashable, ...], GroupCodes] = {}

    @staticmethod
    def from_columns(adapter: DataFrameAdapter[Any, Any], columns: Mapping[Hashable, Any]) -> Frame:
        row_count = max(map(len, columns.values()), default=0)
        frame = Frame(adapter, row_count, partial(_find_in_mapping, columns))
        frame._columns.update(columns)
        return frame

    def with_columns(self, columns: Mapping[Hashable, Any]) -> Frame:
        """Return a frame with further series, whose names must be new."""
        frame = copy.copy(self)
        frame._columns = self._columns | dict(columns)
        frame._numeric_columns = dict(self._numeric_columns)
        frame._times = dict(self._times)
        frame._group_codes = dict(self._group_codes)
        return frame

    def with_computed_keys(self, keys: Mapping[Hashable, Formula]) -> Frame:
        """Return a frame with a further column for each row expression; see `Backend`."""
        columns: dict[Hashable, Any] = {}
        for name, expression in keys.items():
            if isinstance(name, TimeTextName):
                columns[name] = self.adapter.mask_empty_text(self.get_column(name.label))
            else:
                columns[name] = self.adapter.create_series(self.evaluate(expression, np.int32))
        return self.with_columns(columns)

    def with_training_data(self, training_data: Frame | None) -> Frame:
        frame = copy.copy(self)
        frame.training_data = training_data
        return frame

    def take(self, names: Iterable[Hashable], rows: Array) -> Frame:
        """Return a copy of `rows` of the columns `names`."""
        return Frame.from_columns(self.adapter, self.get_keys(names).take(rows).columns)

    def has_loaded_column(self, name: Hashable) -> bool:
        """Return whether the column was passed in, added or read before."""
        return name in self._columns

    def get_column(self, name: Hashable) -> Any:
        if name not in self._columns:
            self._columns[name] = self._find_column(name)
        return self._columns[name]

    def get_column_type(self, name: Hashable) -> ColumnType:
        return self.adapter.get_column_type(self.get_column(name))

    def get_keys(self, names: Iterable[Hashable]) -> Keys:
        return Keys(self.adapter, {name: self.get_column(name) for name in names})

    def get_numeric_column(self, name: Hashable) -> Column:
        """Return a column or a `TimeColumn` for the array engine, with NaN for missing values."""
        if name not in self._numeric_columns:
            if isinstance(name, TimeRemainder):
                column = to_time_remainders(self.get_times(name.column))
            elif isinstance(name, TimeColumn):
                times = self.get_times(name.column, local=name.unit != "instant")
                column = to_time_numbers(times, name.unit)
            else:
                column = self.adapter.to_numeric_column(name, self.get_column(name))
            self._numeric_columns[name] = column
        return self._numeric_columns[name]

    def to_numpy(self, name: Hashable, dtype: DTypeLike = np.float64) -> Array:
        """Return a numeric column or a `TimeColumn` as an array, which may not be a copy."""
        return materialize_column(self.get_numeric_column(name), dtype)

    def get_times(self, name: Hashable, *, local: bool = False) -> Array:
        """Return a column as datetimes or numbers: in its own time zone if `local`, else in UTC."""
        column_type = self.get_column_type(name)
        is_naive = column_type.kind is DTypeKind.DATETIME and not (
            column_type.is_categorical or column_type.has_per_value_offsets
        )
        cache_key = (name, local and not is_naive)
        if cache_key not in self._times:
            self._times[cache_key] = self._read_times(*cache_key)
        return self._times[cache_key]

    def _read_times(self, name: Hashable, local: bool) -> Array:
        values = self.get_column(name)
        times = self.adapter.to_times(values, local)
        if times is not None:
            return times
        distinct, indices = self.adapter.factorize(values)
        parsed = parse_iso_times(
            self.adapter.to_labels(distinct), local=local, column=name, dtype=values.dtype
        )
        return materialize_column(take_lazily(parsed, indices), parsed.dtype)

    def evaluate_lazily(self, expression: Formula) -> Column:
        """Return a row expression over named columns, to be computed block by block."""
        return ExecutionContext(self, None, "numpy").evaluate_row_expression(expression)

    def evaluate(self, expression: Formula, dtype: DTypeLike = np.float64) -> Array:
        """Compute a row expression over named columns, for every row."""
        return materialize_column(self.evaluate_lazily(expression), dtype)

    def group_by(self, names: Sequence[Hashable], engine: Engine) -> Segments:
        codes = self.encode_keys(tuple(names), engine) if names else None
        return Segments(self.get_keys(names), codes)

    def get_group_codes(
        self, names: Sequence[Hashable], engine: Engine = "auto"
    ) -> tuple[Array, int]:
        """Return each row's group code, and the number of codes, some of which may be unused."""
        if not names:
            return np.zeros(self.row_count, np.intp), 1
        codes = self.encode_keys(tuple(names), engine)
        return materialize_column(codes.values, np.intp), codes.group_count

    def encode_keys(self, names: tuple[Hashable, ...], engine: Engine) -> GroupCodes:
        """Return the group codes of one or more key columns, for the array engine."""
        if names not in self._group_codes:
            if len(names) == 1:
                codes = self.adapter.encode_keys(self.get_column(names[0]), engine)
            else:
                codes_by_key = [self.encode_keys((name,), engine) for name in names]
                codes = reduce(
                    lambda outer, inner: combine_codes(outer, inner, engine), codes_by_key
                )
            self._group_codes[names] = codes
        return self._group_codes[names]


def _find_in_mapping(columns: Mapping[Hashable, Any], name: Hashable) -> Any:
    if name not in columns:
        raise UnknownColumnError(format_unknown_name("column", name, columns))
    return columns[name]
