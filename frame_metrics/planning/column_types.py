"""A library-independent classification of the dtypes of pandas, Polars, Arrow and Narwhals."""

from collections.abc import Hashable
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple


class DTypeKind(StrEnum):
    """A class of dtypes. The value is its name in error messages."""

    INTEGER = "integers"
    FLOAT = "floats"  # includes decimals
    BOOLEAN = "booleans"
    STRING = "strings"
    DATETIME_TZ = "datetimes with a time zone"
    DATETIME = "datetimes without a time zone"  # includes dates and pandas periods
    DURATION = "durations"  # includes times of day
    NULL = "nulls"
    OBJECT = "objects"


NUMBER_KINDS = frozenset({DTypeKind.INTEGER, DTypeKind.FLOAT})
DATETIME_KINDS = frozenset({DTypeKind.DATETIME, DTypeKind.DATETIME_TZ})

# The `dtype` of a pandas object column that holds anything but strings.
OBJECT_DTYPE_NAME = "objects"

# Prefixes of lower-case dtype names. The first match applies, so "interval" precedes "int",
# "struct" precedes "str", and "timestamp" precedes "time".
_PREFIXES_BY_KIND = {
    DTypeKind.OBJECT: ("interval", "struct"),
    DTypeKind.INTEGER: ("int", "uint"),
    DTypeKind.FLOAT: ("float", "double", "halffloat", "decimal", "mixed-integer-float"),
    DTypeKind.BOOLEAN: ("bool",),
    DTypeKind.STRING: ("str", "large_string", "categorical", "enum"),
    DTypeKind.DATETIME: ("date", "timestamp", "period"),
    DTypeKind.DURATION: ("time", "duration"),
    DTypeKind.NULL: ("null", "empty"),
}
_CATEGORICAL_PREFIXES = ("categorical", "enum")
_FLOAT32_PREFIXES = ("float32", "float[")  # pandas names Arrow's float32 "float[pyarrow]"
_FLOAT16_PREFIXES = ("float16", "halffloat")
_FLOAT32_EPSILON = 2.0**-23
_FLOAT16_EPSILON = 2.0**-10


class ColumnType(NamedTuple):
    """The type of a column.

    Attributes:
        kind: The class of the values. For a categorical, that of its categories.
        dtype: The library's own dtype, for comparisons and error messages.
        is_categorical: Whether the column is dictionary-encoded.
        epsilon: The machine epsilon of a float type narrower than float64, otherwise 0.
        time_zone: The time zone in the dtype, if it has one.
    """

    kind: DTypeKind
    dtype: object
    is_categorical: bool = False
    epsilon: float = 0
    time_zone: str | None = None

    @staticmethod
    @lru_cache(maxsize=64, typed=True)
    def from_dtype(dtype: Hashable) -> ColumnType:
        """Classify a dtype by its name, which needs no import of the library that defines it."""
        time_zone = _get_time_zone(dtype)
        if time_zone is not None:
            return ColumnType(DTypeKind.DATETIME_TZ, dtype, time_zone=time_zone)
        dtype_name = str(dtype).lower()
        return ColumnType(
            _get_kind(dtype_name),
            dtype,
            is_categorical=dtype_name.startswith(_CATEGORICAL_PREFIXES),
            epsilon=_get_epsilon(dtype_name),
        )

    @property
    def is_numeric(self) -> bool:
        """Whether the values convert to float64, as booleans and an all-null column also do."""
        return self.kind in NUMBER_KINDS or self.kind in (DTypeKind.BOOLEAN, DTypeKind.NULL)

    @property
    def is_continuous(self) -> bool:
        """Whether the values are floats or decimals, and not categories."""
        return self.kind is DTypeKind.FLOAT and not self.is_categorical

    @property
    def is_ordered_categorical(self) -> bool:
        """Whether the dtype is an ordered categorical of pandas, or an enum."""
        is_ordered = getattr(self.dtype, "ordered", False) or type(self.dtype).__name__ == "Enum"
        return self.is_categorical and bool(is_ordered)

    @property
    def has_per_value_offsets(self) -> bool:
        """Whether each value may have its own UTC offset, which the dtype does not record."""
        is_object_column = isinstance(self.dtype, str) and self.dtype == OBJECT_DTYPE_NAME
        return self.kind is DTypeKind.STRING or is_object_column


def _get_time_zone(dtype: object) -> str | None:
    """Return the time zone of a dtype: `tz` in pandas and Arrow, `time_zone` in Polars."""
    dtype = getattr(dtype, "pyarrow_dtype", dtype)
    time_zone = getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)
    return str(time_zone) if time_zone else None


def _get_kind(dtype_name: str) -> DTypeKind:
    for kind, prefixes in _PREFIXES_BY_KIND.items():
        if dtype_name.startswith(prefixes):
            return kind
    return DTypeKind.OBJECT


def _get_epsilon(dtype_name: str) -> float:
    dtype_name = dtype_name.removeprefix("sparse[")
    if dtype_name.startswith(_FLOAT32_PREFIXES):
        return _FLOAT32_EPSILON
    if dtype_name.startswith(_FLOAT16_PREFIXES):
        return _FLOAT16_EPSILON
    return 0
