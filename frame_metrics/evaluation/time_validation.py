"""Validation of pairs of time columns: that they are comparable, and count days in one zone."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Frame
from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.planning.column_types import NUMBER_KINDS, ColumnType, DTypeKind
from frame_metrics.planning.times import has_utc_offset

# The number of leading rows that decide whether a string or object column has UTC offsets.
_OFFSET_SAMPLE_ROW_COUNT = 1000
_MAX_DAYLIGHT_SAVING_SHIFT = np.timedelta64(1, "h")
_HOUR = np.timedelta64(1, "h")
_DAY = np.timedelta64(1, "D")
_ZERO_DURATION = np.timedelta64(0, "s")
_TIME_ZONE_FIX = "so their calendar days differ; convert both to the time zone that defines a day"


def validate_comparable_times(
    scored: Backend, scored_column: Hashable, other: Backend, other_column: Hashable
) -> None:
    """Raise TypeError unless two time columns hold the same kind of time.

    `other` is `scored` itself or its training data. Comparing different kinds, such as datetimes
    with and without a time zone, would not fail, but could leak future rows into a scale.
    """
    scored_type = scored.get_column_type(scored_column)
    other_type = other.get_column_type(other_column)
    if DTypeKind.NULL in (scored_type.kind, other_type.kind):
        return
    scored_kind = _get_time_kind(scored, scored_column)
    other_kind = _get_time_kind(other, other_column)
    have_different_categories = scored_type.is_categorical and scored_type.dtype != other_type.dtype
    if scored_kind != other_kind or have_different_categories:
        other_label = _format_column(other_column, in_train=other is not scored)
        raise TypeError(
            f"{format_value(scored_column)} holds {scored_kind} and {other_label} holds "
            f"{other_kind}; convert both to numbers, or both to the same kind of time"
        )


def _get_time_kind(backend: Backend, column: Hashable) -> str:
    """Return the name of the class of mutually comparable times that `column` belongs to."""
    column_type = backend.get_column_type(column)
    if column_type.kind in NUMBER_KINDS:
        return "categories" if column_type.is_categorical else "numbers"
    kind = DTypeKind.DATETIME if column_type.kind is DTypeKind.STRING else column_type.kind
    if has_utc_offsets(backend, column):
        kind = DTypeKind.DATETIME_TZ
    if column_type.is_categorical:
        return "categories with a time zone" if kind is DTypeKind.DATETIME_TZ else "categories"
    return kind


def has_utc_offsets(backend: Backend, column: Hashable) -> bool:
    """Return whether the values of `column` have UTC offsets that its dtype does not record."""
    column_type = backend.get_column_type(column)
    is_zoned_categorical = column_type.is_categorical and column_type.kind is DTypeKind.DATETIME_TZ
    if not (column_type.has_per_value_offsets or is_zoned_categorical):
        return False

    def get_present_times(frame: Frame) -> list[object]:
        return list(filter(None, frame.get_keys([column]).get_labels(column)))

    times = get_present_times(backend.get_first_rows([column], _OFFSET_SAMPLE_ROW_COUNT))
    return any(map(has_utc_offset, times or get_present_times(backend.get_distinct([column]))))


def validate_horizon_time_zones(backend: Backend, time: Hashable, cutoff: Hashable) -> None:
    """Raise if a horizon in days or months would subtract dates of different time zones."""
    labels = format_value(time), format_value(cutoff)
    time_type = backend.get_column_type(time)
    cutoff_type = backend.get_column_type(cutoff)
    _validate_declared_time_zones(labels, time_type, cutoff_type)
    if time_type.has_per_value_offsets or cutoff_type.has_per_value_offsets:
        pairs = backend.get_distinct([time, cutoff])
        _validate_same_dates(
            labels, _read_local_times(pairs, time), _read_local_times(pairs, cutoff)
        )


def validate_training_time_zones(scored: Backend, train: Backend, time: Hashable) -> None:
    """Raise if the periods of the scored rows and of `train` would follow different time zones."""
    labels = format_value(time), _format_column(time, in_train=True)
    scored_type = scored.get_column_type(time)
    train_type = train.get_column_type(time)
    _validate_declared_time_zones(labels, scored_type, train_type)
    if not (scored_type.has_per_value_offsets or train_type.has_per_value_offsets):
        return
    scored_times = _read_local_times(scored.get_distinct([time]), time)
    train_times = _read_local_times(train.get_distinct([time]), time)
    have_common_offset = np.isin(scored_times.utc_offsets, train_times.utc_offsets).any()
    if len(scored_times.values) and not have_common_offset:
        first_scored_time = _LocalTimes(scored_times.values[:1], scored_times.utc_offsets[:1])
        _validate_same_dates(labels, first_scored_time, train_times)


def _format_column(column: Hashable, *, in_train: bool) -> str:
    return f"train's {format_value(column)}" if in_train else format_value(column)


def _validate_declared_time_zones(
    labels: tuple[str, str], left: ColumnType, right: ColumnType
) -> None:
    """Raise TypeError if both dtypes have a time zone and the two differ."""
    if left.time_zone is None or right.time_zone is None or left.time_zone == right.time_zone:
        return
    raise TypeError(
        f"{labels[0]} is in the time zone {left.time_zone} and {labels[1]} in {right.time_zone}, "
        f"{_TIME_ZONE_FIX}"
    )


class _LocalTimes(NamedTuple):
    """Local times as datetime64, and the UTC offset of each as timedelta64."""

    values: Array
    utc_offsets: Array


def _read_local_times(frame: Frame, column: Hashable) -> _LocalTimes:
    local_times = frame.get_times(column, local=True)
    instants = frame.get_times(column)
    if instants.dtype.kind != "M":  # the codes of an ordered categorical, which give no offset
        instants = local_times
    return _LocalTimes(local_times, local_times - instants)


def _validate_same_dates(labels: tuple[str, str], left: _LocalTimes, right: _LocalTimes) -> None:
    """Raise ValueError if a time in `right` has another date at the UTC offset of `left`.

    A shift of at most one hour between equal times of day is taken as daylight saving time.
    """
    shifts = left.utc_offsets - right.utc_offsets
    dates = right.values.astype("datetime64[D]")
    shifted_dates = (right.values + shifts).astype("datetime64[D]")
    # Both comparisons are false for NaT, so a missing time is never a violation.
    has_large_shift = abs(shifts) > _MAX_DAYLIGHT_SAVING_SHIFT
    has_other_time_of_day = (left.values - right.values) % _DAY > _ZERO_DURATION
    is_violation = (shifted_dates != dates) & (has_large_shift | has_other_time_of_day)
    if not is_violation.any():
        return
    index = is_violation.argmax()
    left_hours = np.broadcast_to(left.utc_offsets, is_violation.shape)[index] / _HOUR
    right_hours = right.utc_offsets[index] / _HOUR
    raise ValueError(
        f"{labels[0]} has times in UTC{left_hours:+g} and {labels[1]} in UTC{right_hours:+g}, "
        f"{_TIME_ZONE_FIX}"
    )
