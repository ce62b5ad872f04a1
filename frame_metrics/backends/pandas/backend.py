"""The backend for a pandas DataFrame: its columns, its index levels and every form of `by`."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa

from frame_metrics.backends.column_values import (
    ColumnReference,
    is_expression,
    to_pandas_series,
    validate_row_alignment,
)
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.memory.backend import InMemoryBackend, KeyValues
from frame_metrics.backends.pandas.adapter import (
    ARROW_VIEW_REPLACEMENTS,
    PANDAS,
    Series,
    get_arrow_type_name,
)
from frame_metrics.backends.pandas.compat import to_index_grouper
from frame_metrics.engines import Array
from frame_metrics.errors import UnknownColumnError, format_unknown_name, format_value
from frame_metrics.formula import Formula
from frame_metrics.planning.column_names import TupleName, is_list_like


class PandasBackend(InMemoryBackend):
    def __init__(self, table: pd.DataFrame) -> None:
        super().__init__(wrap_pandas_table(table))
        self._table = table

    def has_column(self, name: Hashable) -> bool:
        table = self._table
        return super().has_column(name) or name in table.columns or name in table.index.names

    def normalize_names(self, names: Any) -> Any:
        if isinstance(names, list):
            return [self.normalize_names(name) for name in names]
        is_hashable_tuple = type(names) is tuple and all(map(pd.api.types.is_hashable, names))
        return TupleName(names) if is_hashable_tuple and names in self._table.columns else names

    def normalize_label(self, label: Hashable) -> Hashable:
        return TupleName(label) if isinstance(label, tuple) else label

    def wrap_frame(self, frame: object) -> Self:
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"train must be a pandas DataFrame too, not {type(frame).__name__}")
        return PandasBackend(frame)  # type: ignore[return-value]

    def with_columns(self, columns: Mapping[Hashable, object]) -> Self:
        return self._with_series(evaluate_columns(self._table, columns))

    def resolve_native_keys(self, by: Any) -> tuple[Self, list[Hashable]]:
        if by is None:
            return self, []
        is_several = isinstance(by, list | tuple) and is_list_like(self.normalize_names(by))
        keys = by if is_several else [by]
        return self._add_key_values([self._resolve_key(key) for key in keys])

    def _resolve_key(self, key: Any) -> Hashable | KeyValues:
        if isinstance(key, pd.Grouper):
            return self._resolve_grouper(key)
        if callable(key) or isinstance(key, dict):
            mapped_index = self._table.index.map(key)
            return KeyValues(mapped_index.name, pd.Series(mapped_index))
        if isinstance(key, tuple) or not pd.api.types.is_list_like(key):
            name: Hashable = key
            return name
        row_count = self.frame.row_count
        if len(key) != row_count:
            raise ValueError(f"a key in by has {len(key)} values for {row_count} rows")
        validate_row_alignment(row_count, [("the frame", self._table), ("by", key)])
        label = getattr(key, "name", None)
        values = pd.Series(key, copy=False)
        return label if self._stands_for_column(label, values) else KeyValues(label, values)

    def _stands_for_column(self, name: Hashable, values: Series) -> bool:
        """Return whether `by=df["sku"]` should mean `by="sku"`, which also applies to `train`."""
        if self.training_data is None or name is None or name not in self._table.columns:
            return False
        return values.equals(self.frame.get_column(name))

    def _resolve_level(self, level: Any) -> Hashable | KeyValues:
        values = self._table.index.get_level_values(level)
        if values.name is not None and values.name not in self._table.columns:
            return values.name
        return KeyValues(values.name, pd.Series(values, copy=False))

    def _resolve_grouper(self, grouper: Any) -> Hashable | KeyValues:
        key = self._resolve_level(grouper.level or 0) if grouper.key is None else grouper.key
        if grouper.freq is None:
            return key
        times = key if isinstance(key, KeyValues) else KeyValues(key, self.frame.get_column(key))
        # pandas bins only the distinct times, because it would reorder the rows themselves.
        indices, distinct_times = pd.factorize(times.values, sort=True)
        bin_sizes = pd.Series(0, index=distinct_times).groupby(to_index_grouper(grouper)).size()
        bin_by_time = bin_sizes.index.repeat(bin_sizes.to_numpy()).array
        return KeyValues(times.label, pd.Series(bin_by_time.take(indices, allow_fill=True)))

    def compute_row_values(self, name: str, expression: Formula, as_condition: bool) -> Series:
        values = self.frame.evaluate(expression)
        if as_condition:
            conditions = pd.arrays.BooleanArray(values == 1, np.isnan(values))
            return pd.Series(conditions, self._table.index, name=name)
        return pd.Series(values, self._table.index, name=name)

    def create_row_column(self, name: str, values: Array) -> Series:
        return pd.Series(values, self._table.index, name=name)

    def with_row_labels(self, table: pd.DataFrame, rows: Array) -> pd.DataFrame:
        return table.set_axis(self._table.index.take(rows))


def wrap_pandas_table(table: pd.DataFrame) -> Frame:
    """Return a frame of the columns and the named index levels of `table`."""
    return Frame(PANDAS, len(table), partial(_find_column, table))


def evaluate_columns(
    table: pd.DataFrame, columns: Mapping[Hashable, Any]
) -> dict[Hashable, Series]:
    """Convert values, expressions and column references to series of the length of `table`."""
    arrays = [
        (name, values)
        for name, values in columns.items()
        if not (is_expression(values) or isinstance(values, ColumnReference))
    ]
    validate_row_alignment(len(table), [("the frame", table), *arrays])

    def to_series(values: Any) -> Series:
        if isinstance(values, ColumnReference):
            return _find_column(table, values.name)
        if is_expression(values):
            return table.assign(_values=values)["_values"]
        return to_pandas_series(values)

    return {name: to_series(values) for name, values in columns.items()}


def _find_column(table: pd.DataFrame, name: Any) -> Series:
    if name in table.columns:
        values: Series = table[name]
        if values.ndim > 1 and table.columns.nlevels > 1:
            raise ValueError(
                f"{format_value(name)} names several columns; pass the whole tuple of one column"
            )
        if values.ndim > 1:
            raise ValueError(f"the frame has more than one column named {format_value(name)}")
        return _replace_arrow_views(values)
    if name is not None and name in table.index.names:
        return pd.Series(table.index.get_level_values(name), copy=False)
    known_names = [*table.columns, *filter(None, table.index.names)]
    raise UnknownColumnError(format_unknown_name("column", name, known_names))


def _replace_arrow_views(values: Series) -> Series:
    replacement = ARROW_VIEW_REPLACEMENTS.get(get_arrow_type_name(values.dtype))
    if replacement is None:
        return values
    array = pa.array(values.array).cast(replacement)  # Series.astype does not support this cast.
    return pd.Series(pd.arrays.ArrowExtensionArray(array), values.index, name=values.name)
