"""Conversion of in-memory time columns: strings and objects to datetimes, datetimes to numbers."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress

import numpy as np
lazy import pandas as pd

from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import Column, LazyColumn
from frame_metrics.errors import format_value
from frame_metrics.formula.roles import TimeUnit
from frame_metrics.planning.times import (
    NUMPY_TIME_UNITS,
    build_time_order_error,
    has_utc_offset,
    strip_utc_offset,
)

_NAT_TICKS = np.iinfo(np.int64).min  # NumPy's NaT, viewed as an int64
# A 64-bit integer that is a multiple of this is exact in float64.
INTEGER_SPLIT_MODULUS = 2**11


def validate_uniform_offsets(column: Hashable, times: Iterable[object]) -> None:
    """Raise ValueError if only some of the `times` have a UTC offset: their order is undefined."""
    if len(set(map(has_utc_offset, times))) > 1:
        raise ValueError(
            f"column {format_value(column)} mixes times with and without a UTC offset; "
            "add an offset to every time, or remove it from all of them"
        )


def parse_iso_times(
    values: Sequence[object], *, local: bool, column: Hashable, dtype: object
) -> Array:
    """Parse date objects or ISO 8601 strings to naive datetime64 values.

    The result is the local time as written if `local` is true, and otherwise UTC. Other string
    formats raise TypeError, because "10/1" could be either of two days. `column` and `dtype` are
    for error messages.
    """
    if local:
        values = [strip_utc_offset(value) if isinstance(value, str) else value for value in values]
    try:
        times = pd.to_datetime(np.array(values, object), format="ISO8601", utc=not local)
    except ValueError, TypeError:
        raise build_time_order_error(column, dtype) from None
    if not local:
        validate_uniform_offsets(column, compress(values, times.notna()))
    return np.asarray(times.tz_localize(None))


def to_time_numbers(times: Array, unit: TimeUnit) -> Column:
    """Convert datetimes or timedeltas to whole units since 1970, as float64 with NaN for NaT.

    The conversion is lazy, one block of rows at a time. A numeric array is returned unchanged.
    """
    if times.dtype.kind not in "mM":
        return times
    # Months have no fixed length, so they are computed from days.
    fixed_unit = NUMPY_TIME_UNITS["day" if unit == "month" else unit]
    unit_nanoseconds = _count_nanoseconds(fixed_unit)
    tick_nanoseconds = _count_nanoseconds(np.datetime_data(times.dtype)[0])
    ticks_per_unit = unit_nanoseconds // tick_nanoseconds
    units_per_tick = max(tick_nanoseconds // unit_nanoseconds, 1)

    def read_block(rows: slice) -> Array:
        ticks = times[rows].view(np.int64)
        has_missing = ticks.min(initial=0) == _NAT_TICKS
        is_missing = ticks == _NAT_TICKS if has_missing else None
        units = ticks // ticks_per_unit if ticks_per_unit > 1 else ticks
        if unit == "month":
            units = _convert_days_to_months(units, is_missing)
        numbers: Array = np.multiply(units, units_per_tick, dtype=np.float64)
        if is_missing is not None:
            numbers[is_missing] = np.nan
        return numbers

    return LazyColumn(len(times), read_block)


def to_time_remainders(times: Array) -> Column:
    """Return what `to_time_numbers` omits from each instant, or 0 for a missing time."""
    has_nanoseconds = times.dtype.kind in "mM" and np.datetime_data(times.dtype)[0] == "ns"
    is_wide_integer = times.dtype.kind in "iu" and times.dtype.itemsize == 8

    def read_block(rows: slice) -> Array:
        block = times[rows]
        if has_nanoseconds:
            return np.asarray(np.where(np.isnat(block), 0, block.view(np.int64) % 1000 / 1000))
        if not is_wide_integer:
            return np.zeros(len(block))
        low_bits = block & (INTEGER_SPLIT_MODULUS - 1)
        return np.asarray(np.subtract(block - low_bits, block, dtype=np.float64) + low_bits)

    return LazyColumn(len(times), read_block)


def _count_nanoseconds(numpy_unit: str) -> int:
    return int(np.ones((), f"timedelta64[{numpy_unit}]") // np.timedelta64(1, "ns"))


def _convert_days_to_months(days: Array, is_missing: Array | None) -> Array:
    """Convert days since 1970 to months since 1970. Missing rows get an arbitrary month.

    NumPy's calendar conversion is slow, so it runs once per day in the range, as a lookup table.
    """
    if is_missing is not None:
        placeholder = 0 if is_missing.all() else days.max()
        days = np.where(is_missing, placeholder, days)
    first_day = days.min()
    all_days = np.arange(first_day, days.max() + 1).view("datetime64[D]")
    months_by_day = all_days.astype("datetime64[M]").view(np.int64)
    months: Array = months_by_day.take(days - first_day)
    return months
