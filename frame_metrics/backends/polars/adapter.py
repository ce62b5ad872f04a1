"""The adapter between Polars series and the array engine."""

import datetime as dt
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
lazy import pandas as pd

from frame_metrics.backends.frame import DataFrameAdapter, Keys
from frame_metrics.backends.layout import build_key_columns
from frame_metrics.engines import Array
from frame_metrics.engines.array.arrow import StringColumn, read_numeric_column
from frame_metrics.engines.array.columns import Column, GroupCodes, LazyColumn
from frame_metrics.engines.array.encoding import add_missing_code, encode_integers, encode_strings
from frame_metrics.engines.array.sorting import to_integer_keys
from frame_metrics.errors import build_non_numeric_error
from frame_metrics.planning.aggregation import Engine
from frame_metrics.planning.column_types import ColumnType

# The dtypes that NumPy can read without conversion.
_NUMPY_INTEGERS = {pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64}
_NUMPY_NUMBERS = {*_NUMPY_INTEGERS, pl.Float32, pl.Float64}
# The dtypes whose values can be restored by casting their physical integers.
_INTEGER_BACKED = {*_NUMPY_INTEGERS, pl.Date, pl.Boolean}


class PolarsAdapter(DataFrameAdapter[pl.Series, pl.DataFrame]):
    def get_column_type(self, values: pl.Series) -> ColumnType:
        return ColumnType.from_dtype(values.dtype)

    def to_numeric_column(self, name: Hashable, values: pl.Series) -> Column:
        dtype = values.dtype
        if not (type(dtype) in (pl.Float64, pl.Boolean, pl.Null) or dtype.is_numeric()):
            raise build_non_numeric_error(name, dtype)
        return _to_column(values)

    def to_times(self, values: pl.Series, local: bool) -> Array | None:
        dtype = values.dtype
        if dtype == pl.Datetime and local:
            values = values.dt.replace_time_zone(None)
        elif dtype == pl.Enum and not local:
            values = values.to_physical()
        elif dtype == pl.Time:
            values = values.cast(pl.Duration("ns"))
        elif dtype.is_decimal():
            values = values.cast(pl.Float64)
        elif not (dtype.is_numeric() or dtype.is_temporal()):
            return None
        return np.asarray(values.to_numpy())

    def to_labels(self, values: pl.Series) -> list[Any]:
        if ColumnType.from_dtype(values.dtype).epsilon:
            values = values.cast(pl.String).cast(pl.Float64)
        elif _has_nanoseconds(values):  # Python's types end at microseconds; pandas' do not.
            return [None if value is pd.NaT else value for value in values.to_pandas()]
        return values.to_list()

    def to_hashable_column(self, values: pl.Series) -> Column | StringColumn | None:
        if values.dtype in (pl.String, pl.Binary):
            return StringColumn(values)
        if values.dtype.is_float():
            return to_integer_keys(_to_column(values))
        integers = _to_physical_integers(values)
        return None if integers is None else _to_column(integers)

    def encode_keys(self, values: pl.Series, engine: Engine) -> GroupCodes:
        dtype = values.dtype
        if dtype.is_float():
            return encode_integers(to_integer_keys(_to_column(values)), engine)
        if dtype == pl.String:
            return encode_strings(
                values, len(values), engine, lambda: _encode_as_enum(values, engine)
            )
        integers = _to_physical_integers(values)
        if integers is None:
            integers = values.rank("dense")
        codes = _encode_nullable_integers(integers, engine)
        # A Categorical sorts by its strings, not by its physical integers.
        return codes._replace(is_key_ordered=False) if dtype == pl.Categorical else codes

    def take(self, values: pl.Series, rows: Array) -> pl.Series:
        index_dtype = np.uint32 if len(values) < 2**32 else np.uint64
        result = values[pl.Series(rows.astype(index_dtype))]
        if not result.dtype.is_float():
            return result
        # NumPy checks the values without waiting for Polars' threads, which may be reading a file.
        floats = result.to_numpy()
        if np.isnan(floats).any() or np.signbit(floats[floats == 0]).any():
            return pl.Series(result.name, floats + 0, result.dtype).fill_nan(None)
        return result

    def mask_empty_text(self, values: pl.Series) -> pl.Series:
        is_empty = (values.cast(pl.String) == "").fill_null(False)
        return pl.select(pl.when(~is_empty).then(values)).to_series() if is_empty.any() else values

    def concatenate(self, parts: Sequence[pl.Series]) -> pl.Series:
        return pl.concat([part.to_frame("") for part in parts], how="vertical_relaxed").to_series()

    def argsort(self, keys: Sequence[pl.Series]) -> Array:
        table = pl.DataFrame({str(index): values for index, values in enumerate(keys)})
        return table.select(pl.arg_sort_by(table.columns, nulls_last=True)).to_series().to_numpy()

    def create_series(self, values: Array | Sequence[Hashable]) -> pl.Series:
        if isinstance(values, np.ndarray):
            return pl.Series(values, nan_to_null=True)
        return pl.Series(values, dtype=pl.String)

    def create_series_like(self, integers: Array, like: pl.Series) -> pl.Series | None:
        """An integer outside the range of the dtype becomes null."""
        if like.dtype not in _INTEGER_BACKED:
            return None
        values = pl.Series(integers)
        return values if values.dtype == like.dtype else values.cast(like.dtype, strict=False)

    def create_categorical(self, categories: Sequence[str], codes: Array) -> pl.Series:
        return pl.Series([*categories, None], dtype=pl.Enum(categories))[codes]

    def create_nullable_series(self, values: Array, is_missing: Array) -> pl.Series:
        if values.dtype == object:
            return self.create_series(np.where(is_missing, np.array(None), values).tolist())
        series = pl.Series(values)
        return series.scatter(np.flatnonzero(is_missing), None) if is_missing.any() else series

    def convert_from_utc(self, times: pl.Series, time_zone: str | dt.tzinfo) -> pl.Series:
        return times.dt.replace_time_zone("UTC").dt.convert_time_zone(str(time_zone))

    def create_table(self, columns: Mapping[Hashable, pl.Series | Array]) -> pl.DataFrame:
        # Given arrays instead of series, the constructor would start a thread pool to convert them.
        return pl.DataFrame(
            {str(name): pl.Series(values, nan_to_null=True) for name, values in columns.items()}
        )

    def create_metric_result(
        self, keys: Keys, columns: Mapping[Hashable, Array], name: str, has_model_columns: bool
    ) -> object:
        if not keys.columns and not has_model_columns:
            return float(columns[name][0])
        return self.create_table(build_key_columns(keys) | dict(columns))


POLARS = PolarsAdapter()


def _to_column(values: pl.Series) -> Column:
    """Return numbers without a copy, or else a column that converts them block by block."""
    if values.dtype not in _NUMPY_NUMBERS:
        return LazyColumn(len(values), lambda rows: values[rows].cast(pl.Float64).to_numpy())
    if values.is_empty() or (values.n_chunks() == 1 and not values.has_nulls()):
        return values.to_numpy()
    return read_numeric_column(values)


def _has_nanoseconds(values: pl.Series) -> bool:
    """Return whether a datetime or duration in `values` has a fraction of a microsecond."""
    if getattr(values.dtype, "time_unit", None) != "ns":
        return False
    return bool((values.to_physical() % 1000 != 0).any())


def _to_physical_integers(values: pl.Series) -> pl.Series | None:
    if values.dtype in (pl.Boolean, pl.Null):
        return values.cast(pl.UInt8)
    integers = values if values.dtype.is_integer() else values.to_physical()
    return integers if integers.dtype in _NUMPY_INTEGERS else None


def _encode_nullable_integers(values: pl.Series, engine: Engine) -> GroupCodes:
    if not values.has_nulls():
        return encode_integers(_to_column(values), engine)
    codes = encode_integers(_to_column(values.fill_null(values.min() or 0)), engine)
    return add_missing_code(codes, values.is_null().to_numpy())


def _encode_as_enum(values: pl.Series, engine: Engine) -> GroupCodes:
    """Encode strings with Polars' own hash table."""
    dtype = pl.Enum(values.unique().drop_nulls().sort())
    return _encode_nullable_integers(values.cast(dtype).to_physical(), engine)
