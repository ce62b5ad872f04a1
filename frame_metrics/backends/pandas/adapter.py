"""The adapter between pandas series and the array engine.

Nothing here runs on Polars, whose thread pool would deadlock in a forked process.
"""

import datetime as dt
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa

from frame_metrics.backends.frame import DataFrameAdapter, Keys
from frame_metrics.backends.pandas.compat import get_time_integers
from frame_metrics.engines import Array
from frame_metrics.engines.array.arrow import read_numeric_column
from frame_metrics.engines.array.columns import Column, GroupCodes, LazyColumn, materialize_column
from frame_metrics.engines.array.encoding import (
    add_missing_code,
    encode_integers,
    encode_objects,
    encode_strings,
)
from frame_metrics.engines.array.sorting import to_integer_keys
from frame_metrics.errors import build_non_numeric_error
from frame_metrics.planning.aggregation import Engine
from frame_metrics.planning.column_names import get_label
from frame_metrics.planning.column_types import (
    NUMBER_KINDS,
    OBJECT_DTYPE_NAME,
    ColumnType,
    DTypeKind,
)

type Series = pd.Series[Any]

# Arrow can neither take from nor sort its view types.
ARROW_VIEW_REPLACEMENTS = frozendict(string_view="large_string", binary_view="large_binary")
_NUMBER_TYPES = (Real, Decimal, np.bool_)
# The kind of an object column is inferred from this many values. Reading it validates them all.
_TYPE_INFERENCE_ROWS = 1000


class PandasAdapter(DataFrameAdapter[Series, "pd.DataFrame"]):
    def get_column_type(self, values: Series) -> ColumnType:
        dtype = values.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            kind = self.get_column_type(pd.Series(dtype.categories)).kind
            return ColumnType(kind, dtype, is_categorical=True)
        if _is_arrow_dictionary(dtype):
            return self.get_column_type(_decode_dictionary(values[:0]))
        if not pd.api.types.is_object_dtype(dtype):
            return ColumnType.from_dtype(dtype)
        inferred = pd.api.types.infer_dtype(values.to_numpy()[:_TYPE_INFERENCE_ROWS])
        kind = ColumnType.from_dtype(inferred).kind
        return ColumnType(kind, "text" if kind is DTypeKind.STRING else OBJECT_DTYPE_NAME)

    def to_numeric_column(self, name: Hashable, values: Series) -> Column:
        values = _decode_dictionary(values)
        dtype = values.dtype
        if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
            return np.asarray(values.values)
        array = values.array
        if get_arrow_type_name(dtype) and dtype.kind in "fiu" and len(array):
            return read_numeric_column(array.__arrow_array__())  # type: ignore[attr-defined]
        if dtype.kind in "fiub":
            return LazyColumn(
                len(array), lambda rows: array[rows].to_numpy(np.float64, na_value=np.nan)
            )
        if dtype.kind == "O" and not isinstance(dtype, pd.StringDtype):
            objects = values.to_numpy(object)
            is_valid = ~pd.isna(objects)
            value_types = set(map(type, objects[is_valid]))
            if all(issubclass(value_type, _NUMBER_TYPES) for value_type in value_types):
                numbers = np.full(len(objects), np.nan)
                numbers[is_valid] = objects[is_valid]
                return numbers
        raise build_non_numeric_error(name, "text or other objects" if dtype.kind == "O" else dtype)

    def to_times(self, values: Any, local: bool) -> Array | None:
        values = _decode_dictionary(values)
        dtype = values.dtype
        if isinstance(dtype, pd.PeriodDtype):
            values = values.dt.start_time
        elif isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and not local:
            return np.asarray(values.cat.codes.where(values.notna()), np.float64)
        elif get_arrow_type_name(dtype).startswith(("date", "timestamp")):
            values = pd.Series(values.array.__arrow_array__().to_pandas(date_as_object=False))
        elif self.get_column_type(values).kind in NUMBER_KINDS and dtype.kind == "O":
            return materialize_column(self.to_numeric_column(values.name, values.astype(object)))
        if isinstance(values.dtype, pd.DatetimeTZDtype):
            values = values.dt.tz_localize(None) if local else values.dt.tz_convert(None)
        if values.dtype.kind in "mM" or (values.dtype.kind in "iu" and not values.hasnans):
            return np.asarray(values.to_numpy())
        if values.dtype.kind in "iuf":
            return np.asarray(values.to_numpy(np.float64, na_value=np.nan))
        return None

    def to_labels(self, values: Series) -> list[Any]:
        values = _decode_dictionary(values)
        if ColumnType.from_dtype(values.dtype).epsilon:
            shortest_texts = values.to_numpy(np.float32, na_value=np.nan).astype(str)
            values = pd.Series(shortest_texts.astype(np.float64))
        return [
            None if is_missing else value
            for value, is_missing in zip(values.to_list(), values.isna().to_list(), strict=True)
        ]

    def encode_keys(self, values: Series, engine: Engine) -> GroupCodes:
        values = _decode_dictionary(values)
        dtype = values.dtype
        array: Any = values.array
        if isinstance(dtype, pd.CategoricalDtype):
            return _encode_nullable_integers(array.codes, array.isna(), engine)
        if dtype.kind == "f":
            return encode_integers(to_integer_keys(self.to_numeric_column(None, values)), engine)
        if dtype.kind in "iub" and isinstance(dtype, np.dtype):
            return encode_integers(values.to_numpy(), engine)
        if dtype.kind in "iub" and hasattr(dtype, "numpy_dtype"):
            integers = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
            return _encode_nullable_integers(integers, array.isna(), engine)
        if (ticks := get_time_integers(array)) is not None:
            codes = encode_integers(ticks, engine)
            # NaT is the smallest integer, but must sort last.
            return codes._replace(is_key_ordered=codes.is_key_ordered and not array.isna().any())
        if _is_arrow_string(dtype):
            strings = array.__arrow_array__()
            return encode_strings(strings, len(array), engine, lambda: encode_objects(array))
        return encode_objects(values.to_numpy() if isinstance(dtype, np.dtype) else array)

    def take(self, values: Series, rows: Array) -> Series:
        values = _decode_dictionary(values)
        result = pd.Series(values.array.take(rows), dtype=values.dtype, copy=False)
        if result.dtype.kind != "f":
            return result
        floats = result.to_numpy(np.float64, na_value=np.nan)
        if np.signbit(floats[floats == 0]).any():
            return pd.Series(floats + 0).astype(result.dtype)
        return result

    def mask_empty_text(self, values: Series) -> Series:
        values = _decode_dictionary(values)
        is_empty = values.isin([""])
        return values.mask(is_empty) if is_empty.any() else values

    def concatenate(self, parts: Sequence[Series]) -> Series:
        nonempty_parts = [part for part in parts if len(part)]
        return pd.concat(nonempty_parts or parts[:1], ignore_index=True)

    def argsort(self, keys: Sequence[Series]) -> Array:
        if len(keys) == 1 and keys[0].dtype != object:
            return np.asarray(pd.Series(_to_sortable(keys[0])).array.argsort())
        # As an unsigned integer, the rank -1 of a missing value sorts last.
        ranks = [
            pd.factorize(_to_sortable(key), sort=True)[0].astype(np.uint32)
            for key in reversed(keys)
        ]
        return np.asarray(np.lexsort(ranks))

    def create_series(self, values: Array | Sequence[Hashable]) -> Series:
        can_infer_dtype = isinstance(values, np.ndarray) or len(values) > 0
        return pd.Series(values, dtype=None if can_infer_dtype else str, copy=False)

    def create_series_like(self, integers: Array, like: Series) -> Series | None:
        if isinstance(like.dtype, np.dtype) and like.dtype.kind in "iub":
            return self.create_series(integers.astype(str(like.dtype)))
        return None

    def create_categorical(self, categories: Sequence[str], codes: Array) -> Series:
        return pd.Series(pd.Categorical.from_codes(codes, pd.Index(categories), ordered=True))

    def create_nullable_series(self, values: Array, is_missing: Array) -> Series:
        if values.dtype.kind == "M":
            return pd.Series(values.astype("M8[us]")).mask(is_missing)
        if values.dtype == object:
            return pd.Series(values, dtype=str).mask(is_missing)
        return pd.Series(pd.arrays.IntegerArray(values, is_missing))

    def convert_from_utc(self, times: Series, time_zone: str | dt.tzinfo) -> Series:
        return times.dt.tz_localize("UTC").dt.tz_convert(time_zone)

    def create_table(self, columns: Mapping[Hashable, Series | Array]) -> pd.DataFrame:
        return pd.DataFrame(dict(columns), copy=False)

    def create_metric_result(
        self, keys: Keys, columns: Mapping[Hashable, Array], name: str, has_model_columns: bool
    ) -> object:
        if keys.columns and has_model_columns:
            return pd.DataFrame(dict(columns), build_index(keys))
        if keys.columns:
            return pd.Series(columns[name], build_index(keys), name=name)
        if not has_model_columns:
            return float(columns[name][0])
        models = pd.Index(list(columns), name="predicted", tupleize_cols=False)
        return pd.Series([float(values[0]) for values in columns.values()], models, name=name)


PANDAS = PandasAdapter()


def build_index(keys: Keys) -> pd.Index[Any]:
    """Return the decoded keys as an Index, or as a MultiIndex if there are several."""
    names = list(map(get_label, keys.columns))
    columns = list(keys.decode().columns.values())
    if len(columns) > 1:
        return pd.MultiIndex.from_arrays(columns, names=names)
    index: pd.Index[Any] = pd.Index(columns[0], dtype=columns[0].dtype)
    return index.rename(names[0])


def get_arrow_type_name(dtype: object) -> str:
    """Return the Arrow type of an `ArrowDtype`, and "" for any other dtype."""
    return str(dtype.pyarrow_dtype) if isinstance(dtype, pd.ArrowDtype) else ""


def _is_arrow_dictionary(dtype: object) -> bool:
    return get_arrow_type_name(dtype).startswith("dictionary")


def _decode_dictionary(values: Series) -> Series:
    """Replace an Arrow dictionary's indices by its entries, which may be duplicates or null."""
    if not _is_arrow_dictionary(values.dtype):
        return values
    encoded = values.array.__arrow_array__()  # type: ignore[attr-defined]
    value_type = encoded.type.value_type
    value_type = ARROW_VIEW_REPLACEMENTS.get(str(value_type), value_type)
    chunks = [chunk.dictionary.cast(value_type).take(chunk.indices) for chunk in encoded.chunks]
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array(chunks, value_type)))


def _is_arrow_string(dtype: object) -> bool:
    if isinstance(dtype, pd.StringDtype):
        return dtype.storage != "python"
    return get_arrow_type_name(dtype) in ("string", "large_string", "binary", "large_binary")


def _encode_nullable_integers(integers: Array, is_missing: Array, engine: Engine) -> GroupCodes:
    codes = encode_integers(integers, engine)
    return add_missing_code(codes, is_missing) if is_missing.any() else codes


def _to_sortable(values: Series) -> Series | Array:
    values = _decode_dictionary(values)
    if values.dtype.kind == "f":  # Arrow distinguishes NaN from null, but both are missing keys.
        return values.to_numpy(np.float64, na_value=np.nan)
    return values
