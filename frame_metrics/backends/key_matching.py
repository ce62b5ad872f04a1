"""Matching of keys between the scored rows and the training data, by value and across dtypes."""

import datetime as dt
from collections.abc import Hashable
from numbers import Number
lazy from zlib import crc32

import numpy as np

from frame_metrics.backends.frame import Keys
from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import materialize_column
from frame_metrics.errors import format_value
from frame_metrics.planning.column_types import NUMBER_KINDS, ColumnType, DTypeKind

_EPOCH = dt.datetime(1970, 1, 1)
_NO_MATCH = -1


def validate_key_types(key: Hashable, scored_type: ColumnType, train_type: ColumnType) -> None:
    """Raise TypeError if no value of `key` in the scored rows can equal one in `train`."""
    # The dtype of a null or object column does not show what its values compare equal to.
    kinds = {scored_type.kind, train_type.kind} - {DTypeKind.NULL, DTypeKind.OBJECT}
    if len(kinds) > 1 and not kinds <= {*NUMBER_KINDS, DTypeKind.BOOLEAN}:
        raise TypeError(
            f"the series key {format_value(key)} holds {scored_type.dtype} here "
            f"but {train_type.dtype} in train; cast both to the same dtype"
        )


def normalize_key_value(value: object) -> Hashable:
    """Return a hashable form of `value` under which equivalent keys are equal.

    Dates and datetimes become the time since 1970, so a date equals its midnight, and an instant
    is the same in every time zone.
    """
    if isinstance(value, dt.datetime):
        utc_offset = value.utcoffset() or dt.timedelta()
        return value.replace(tzinfo=None) - utc_offset - _EPOCH
    if isinstance(value, dt.date):
        return value - _EPOCH.date()
    return value if isinstance(value, Hashable) else repr(value)


def compute_stable_hash(value: object) -> int:
    """Hash a key value identically in every process; Python's string hash is randomized."""
    normalized = normalize_key_value(value)
    if isinstance(normalized, dt.timedelta):
        normalized = round(normalized.total_seconds(), 6)  # to microseconds
    if isinstance(normalized, Number):
        return hash(normalized)
    return crc32(ascii(normalized).encode())


def match_key_rows(left: Keys, right: Keys) -> Array:
    """Return, for each row of `left`, the index of the equal row of `right`, or -1.

    The rows of `right` must be distinct.
    """
    have_same_dtypes = all(
        column.dtype == right.columns[name].dtype for name, column in left.columns.items()
    )
    return _match_by_codes(left, right) if have_same_dtypes else _match_by_values(left, right)


def _match_by_codes(left: Keys, right: Keys) -> Array:
    """Match through the group codes of the concatenated rows, which is vectorized."""
    names = list(left.columns)
    group_codes = Keys.concatenate([right, left]).group_by(names, "auto").codes
    if group_codes is None:
        return np.empty(0, np.intp)
    right_row_count = len(right.columns[names[0]])
    codes = materialize_column(group_codes.values, np.intp)
    right_rows_by_code = np.full(group_codes.group_count, _NO_MATCH)
    right_rows_by_code[codes[:right_row_count]] = np.arange(right_row_count)
    return np.asarray(right_rows_by_code[codes[right_row_count:]])


def _match_by_values(left: Keys, right: Keys) -> Array:
    """Match through Python values, which compare exactly even for int64 against uint64."""
    names = list(left.columns)
    right_rows = {row: index for index, row in enumerate(_to_normalized_rows(right, names))}
    matches = [right_rows.get(row, _NO_MATCH) for row in _to_normalized_rows(left, names)]
    return np.array(matches, np.intp)


def _to_normalized_rows(keys: Keys, names: list[Hashable]) -> list[tuple[Hashable, ...]]:
    columns = [map(normalize_key_value, keys.get_labels(name)) for name in names]
    return list(zip(*columns, strict=True))
