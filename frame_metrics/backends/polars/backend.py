"""The backend for a Polars DataFrame, whose keys and columns may be expressions."""

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any, Self, cast

import polars as pl

from frame_metrics.backends.column_values import (
    ColumnReference,
    is_arrow_table,
    is_expression,
    to_polars_series,
    validate_row_alignment,
)
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.memory.backend import InMemoryBackend, KeyValues
from frame_metrics.backends.polars.adapter import POLARS
from frame_metrics.engines import Array
from frame_metrics.errors import UnknownColumnError, format_unknown_name
from frame_metrics.formula import Formula


class PolarsBackend(InMemoryBackend):
    def __init__(self, table: pl.DataFrame) -> None:
        super().__init__(Frame(POLARS, len(table), partial(_find_column, table)))
        self._table = table

    def has_column(self, name: Hashable) -> bool:
        return super().has_column(name) or name in self._table.columns

    def expand_expression(self, expression: pl.Expr) -> list[Any]:
        return [
            (key.label, key.values) if isinstance(key, KeyValues) else key
            for key in expand_keys(self._table.lazy(), expression)
        ]

    def resolve_native_keys(self, by: object) -> tuple[Self, list[Hashable]]:
        if by is None or isinstance(by, str):
            return self, split_keys(by)
        keys = expand_keys(self._table.lazy(), by)
        for key in keys:
            if isinstance(key, KeyValues):
                key.values = self._broadcast(key.values)
        return self._add_key_values(keys)

    def wrap_frame(self, frame: object) -> Self:
        table = frame if isinstance(frame, pl.DataFrame) else to_lazy_frame(frame).collect()
        return type(self)(table)

    def with_columns(self, columns: Mapping[Hashable, Any]) -> Self:
        arrays = [
            (name, values)
            for name, values in columns.items()
            if not isinstance(values, pl.Expr | ColumnReference)
        ]
        if any(is_expression(values) for _, values in arrays):
            raise TypeError("a pandas expression needs a pandas frame, not a Polars frame")
        validate_row_alignment(self.frame.row_count, arrays)
        return self._with_series(
            {name: self._to_series(values) for name, values in columns.items()}
        )

    def _to_series(self, values: object) -> pl.Series:
        if isinstance(values, pl.Expr):
            return self._broadcast(values)
        if isinstance(values, ColumnReference):
            return _find_column(self._table, values.name)
        return to_polars_series(values)

    def _broadcast(self, values: pl.Expr | pl.Series) -> pl.Series:
        """Return one value for each row. `select` would return a single row for a literal."""
        return self._table.with_columns(values=values).get_column("values")

    def compute_row_values(self, name: str, expression: Formula, as_condition: bool) -> pl.Series:
        values: pl.Series = super().compute_row_values(name, expression, as_condition).alias(name)
        return values.cast(pl.Boolean) if as_condition else values

    def create_row_column(self, name: str, values: Array) -> pl.Series:
        return POLARS.create_series(values).alias(name)

    def with_row_labels(self, table: pl.DataFrame, rows: Array) -> pl.DataFrame:
        return table if "row" in table else table.insert_column(0, pl.Series("row", rows))


def split_keys(by: Any) -> list[Any]:
    """Return `by` as a list. A Series is a single key."""
    if by is None:
        return []
    is_several = isinstance(by, Iterable) and not isinstance(by, str | pl.Series)
    return list(by) if is_several else [by]


def expand_keys(frame: pl.LazyFrame, by: object) -> list[Hashable | KeyValues]:
    """Return each key as a column name, or as an expression with a single output."""
    keys: list[Hashable | KeyValues] = []
    for key in split_keys(by):
        if not isinstance(key, pl.Expr | pl.Series):
            keys.append(key)
            continue
        names = frame.select(key).collect_schema().names()
        if isinstance(key, pl.Expr) and key.meta.is_column_selection():
            keys += names
        elif len(names) == 1:
            keys.append(KeyValues(names[0], key))
        else:
            keys += [KeyValues(name, pl.struct(key).struct.field(name)) for name in names]
    return keys


def to_lazy_frame(train: Any) -> pl.LazyFrame:
    """Convert the `train` argument, which may be a Polars frame or an Arrow table."""
    frame = pl.DataFrame(train) if is_arrow_table(train) else train
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise TypeError(f"train must be a Polars frame too, not {type(frame).__name__}")
    return frame.lazy()


def _find_column(table: pl.DataFrame, name: Hashable) -> pl.Series:
    values = table.get_column(name, default=None) if isinstance(name, str) else None
    if values is None:
        raise UnknownColumnError(format_unknown_name("column", name, table.columns))
    return cast(pl.Series, values)
