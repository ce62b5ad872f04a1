"""Columns that are passed as values rather than by name: detection, alignment and conversion."""

import sys
from collections.abc import Hashable, Iterable, Sequence, Sized
from itertools import combinations
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import polars as pl
lazy import pandas as pd
lazy import pyarrow as pa

from frame_metrics.engines import Array
from frame_metrics.errors import format_value

# A list, a NumPy or Arrow array, or a Series. For several outputs, a table or a 2-D array.
type Values = Sized


class ColumnReference(NamedTuple):
    """Stands for the values of the frame's column `name`, to add them under another name."""

    name: Hashable


def is_pandas_instance(value: object, class_name: str) -> bool:
    """Return whether `value` is an instance of that pandas class, without importing pandas."""
    return "pandas" in sys.modules and isinstance(value, getattr(pd, class_name))


def get_package_name(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_arrow(value: object) -> TypeGuard[pa.Array]:
    return get_package_name(value) == "pyarrow"


def is_arrow_table(value: object) -> TypeGuard[pa.Table]:
    """Return whether `value` is an Arrow table or record batch, without importing pyarrow."""
    return _is_arrow(value) and hasattr(value, "column_names")


def is_expression(value: object) -> bool:
    """Return whether `value` is a `pl.col` or `pd.col` expression."""
    if isinstance(value, pl.Expr):
        return True
    return type(value).__name__ == "Expression" and get_package_name(value) == "pandas"


def split_columns(values: object) -> list[tuple[Hashable, Values]]:
    """Split 1-D or 2-D `values` into (name, column) pairs. An unnamed column's name is None."""
    if isinstance(values, pd.DataFrame):
        return list(values.items())
    if isinstance(values, pl.DataFrame):
        return [(column.name, column) for column in values]
    if is_arrow_table(values):
        return list(zip(values.column_names, values.columns, strict=True))
    if isinstance(values, pl.Series):
        has_trailing_axis = isinstance(values.dtype, pl.Array) and values.dtype.shape == (1,)
        return [(values.name or None, values.arr.first() if has_trailing_axis else values)]
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return [(getattr(values, "name", None), values)]
    if _is_arrow(values):
        return [(None, values)]
    array = to_numpy_array(values)
    while array.ndim > 2 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.ndim == 1:
        return [(None, array)]
    if array.ndim == 2:
        return [(None, column) for column in array.T]
    raise TypeError(
        f"values must have one dimension, or two; this {type(values).__name__} has the shape "
        f"{array.shape}. Reshape it to (rows, outputs)"
    )


def to_numpy_array(values: Any) -> Array:
    """Convert `values` to an array that keeps any mask, which `np.asarray` would discard."""
    if isinstance(values, np.ma.MaskedArray):
        return values
    if isinstance(values, Sequence):
        if not any(issubclass(item_type, np.ma.MaskedArray) for item_type in {*map(type, values)}):
            return np.asarray(values)
        return np.ma.array([None if item is np.ma.masked else item for item in values])
    if get_package_name(values) == "dask":  # whose `__array__` discards the masks of the chunks
        values = values.compute()
    array = np.asanyarray(values)
    if isinstance(array, np.ma.MaskedArray):
        return array
    mask = getattr(values, "mask", None)  # a wrapper, such as a quantity with a unit
    if isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == array.shape:
        return np.ma.array(np.asarray(array), mask=mask)
    return np.asarray(array)


def validate_row_alignment(row_count: int, columns: Iterable[tuple[Hashable, Sized]]) -> None:
    """Raise ValueError unless the (name, values) pairs in `columns` can be paired by position.

    Each must have `row_count` values, and no two pandas indexes may contradict that pairing.
    """
    indexes = []
    for name, values in columns:
        if len(values) != row_count:
            raise ValueError(
                f"{format_value(name)} has {len(values):,} values for {row_count:,} rows; "
                "pass one value per row"
            )
        if isinstance(values, pd.Series | pd.DataFrame):
            indexes.append((name, values.index))
    for (left_name, left), (right_name, right) in combinations(indexes, 2):
        if _have_same_labels(left, right):
            continue
        if _is_permuted(left, right):
            raise ValueError(
                f"{format_value(right_name)} has the index labels of {format_value(left_name)} in "
                "another order, and rows are paired by position; use .reindex() to pair by label, "
                "or .to_numpy() to pair by position"
            )
        if not (_is_default_index(left) or _is_default_index(right)):
            raise ValueError(
                f"{format_value(left_name)} and {format_value(right_name)} have different index "
                'labels, and rows are paired by position; use .align(other, join="inner") or '
                ".reindex() to pair by label, or .to_numpy() to pair by position"
            )


def _have_same_labels(left: pd.Index[Any], right: pd.Index[Any]) -> bool:
    """Compare two indexes by value. An instant is the same label in every time zone."""
    if isinstance(left, pd.DatetimeIndex) and isinstance(right, pd.DatetimeIndex):
        are_zoned = left.tz is not None and right.tz is not None
        return left.equals(right.tz_convert(left.tz) if are_zoned else right)
    return left.equals(right)


def _is_permuted(left: pd.Index[Any], right: pd.Index[Any]) -> bool:
    return left.nlevels == right.nlevels and bool(left.isin(right).all() and right.isin(left).all())


def _is_default_index(index: pd.Index[Any]) -> bool:
    """Return whether `index` only numbers the rows from 0, and so identifies none of them."""
    return index.name is None and index.equals(pd.RangeIndex(len(index)))


def to_pandas_series(values: Any) -> pd.Series[Any]:
    """Convert 1-D values to a pandas Series, without a copy where possible."""
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, pl.Series):
        return values.to_pandas()
    if _is_arrow(values):
        values = pd.arrays.ArrowExtensionArray(values)
    series: pd.Series[Any] = pd.Series(values, copy=False)
    return series


def to_polars_series(values: object) -> pl.Series:
    """Convert 1-D values to a Polars Series. Object and masked arrays go through pandas."""
    if isinstance(values, pl.Series):
        return values
    is_typed_ndarray = type(values) is np.ndarray and values.dtype != object
    if is_typed_ndarray or _is_arrow(values):
        return pl.Series(values)  # type: ignore[arg-type]
    return pl.from_pandas(to_pandas_series(values))
