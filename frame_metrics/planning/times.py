"""Time arguments and time columns: UTC offsets, calendar periods, steps and dtype validation.

An instant is a count of microseconds since 1970-01-01 UTC or, in a numeric time column, the number
itself. Periods and steps of a day or more follow the local calendar, and shorter ones the instant.
"""

import math
import re
from collections.abc import Hashable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
lazy from numpy.typing import NDArray

from frame_metrics.errors import format_value
from frame_metrics.formula.graph import Formula, apply_operation, is_present, where
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import TimeColumn, TimeUnit, make_column_node
from frame_metrics.planning.column_names import MISSING_CODE
from frame_metrics.planning.column_types import DATETIME_KINDS, NUMBER_KINDS, ColumnType, DTypeKind
from frame_metrics.planning.time_semantics import TimeStep

_END_OF_CLOCK_PATTERN = "(?::[0-9]{2}|T[0-9]{2})[0-9.]*(?: ?[AP]M)?"
_OFFSET_PATTERN = "(?:UTC|GMT)?[+-][0-9]{1,2}(?::?[0-9]{2})?|Z|UTC|GMT"
# Matches a UTC offset after a time of day; group 1 is the end of that time of day. It contains no
# backslash or quote, so Python, Polars, and string literals in DuckDB and Spark all read it alike.
UTC_OFFSET_PATTERN = f"({_END_OF_CLOCK_PATTERN})[ \t]*(?:{_OFFSET_PATTERN})"
_UTC_OFFSET = re.compile(UTC_OFFSET_PATTERN)

# A length of time such as "d" or "15m": an optional multiple, and a unit suffix.
_LENGTH = re.compile(r"(?P<multiple>[1-9]\d{0,3})?(?P<suffix>[a-z]+)")
_MICROSECONDS_BY_SUFFIX = {
    "ms": 10**3,
    "s": 10**6,
    "m": 60 * 10**6,
    "min": 60 * 10**6,
    "h": 3600 * 10**6,
}
NUMPY_TIME_UNITS = frozendict(instant="us", hour="h", day="D", month="M")

MINUTES_PER_HOUR = 60
_DAYS_PER_WEEK = 7
# Dates at least this far apart can be one per month, such as the last business day of each.
_MIN_DAYS_IN_MONTHLY_STEP = 25


def has_utc_offset(time: object) -> bool:
    """Return whether a time, as a string or a datetime, has a UTC offset."""
    if isinstance(time, str):
        return _UTC_OFFSET.search(time) is not None
    return getattr(time, "tzinfo", None) is not None


def strip_utc_offset(text: str) -> str:
    """Remove the UTC offset from a time string, which leaves the local time as written."""
    return _UTC_OFFSET.sub(r"\1", text)


class Period(NamedTuple):
    """A period of `length` units, in local time or, for a key with a `Clock`, in UTC.

    Periods are numbered from the one that contains 1970-01-01. `offset` is the number of units
    from the start of period 0 to that date. A period of hours in UTC starts `phase` minutes
    before a multiple of its length, which aligns it with local time.
    """

    unit: TimeUnit
    length: int
    offset: int
    phase: int = 0

    @staticmethod
    def parse(every: str) -> Period:
        """Parse a length such as "1d", "2w" or "1mo"."""
        match = _LENGTH.fullmatch(str(every).strip().lower())
        if match is None or match["suffix"] not in _PERIODS_BY_SUFFIX:
            raise ValueError(
                f"every={format_value(every)} is not a period length; "
                "use 1h, 1d, 1w, 1mo, 1q, 1y or a multiple"
            )
        base = _PERIODS_BY_SUFFIX[match["suffix"]]
        return base._replace(length=base.length * int(match["multiple"] or 1))

    def build_number_expression(self, column: Hashable) -> Formula:
        """Build the row expression for the period number of `column`, or `MISSING_CODE`."""
        units = make_column_node(TimeColumn(column, self.unit))
        number = apply_operation(Op.FLOOR, (units + self.offset) / self.length)
        return where(is_present(units), number, MISSING_CODE)

    def build_instant_number_expression(self, column: Hashable) -> Formula:
        """Like `build_number_expression`, for a period of hours in UTC."""
        instants = make_column_node(TimeColumn(column, "instant"))
        shifted = instants + self.phase * _MICROSECONDS_BY_SUFFIX["m"]
        number = apply_operation(Op.FLOOR, shifted / (self.length * _MICROSECONDS_BY_SUFFIX["h"]))
        return where(is_present(instants), number, MISSING_CODE)

    def align_to_offset(self, utc_offset: int) -> Period:
        """Return this period of hours with the `phase` for a UTC offset in minutes."""
        return self._replace(phase=utc_offset % (self.length * MINUTES_PER_HOUR))

    def compute_numbers(self, times: NDArray[Any]) -> NDArray[np.int64]:
        """Compute the period number of each datetime64 value, or `MISSING_CODE` for NaT."""
        is_missing = np.isnat(times)
        if self.phase:
            times = times + np.timedelta64(self.phase, "m")
        units = times.astype(self._numpy_dtype).view(np.int64)
        return np.where(is_missing, MISSING_CODE, (units + self.offset) // self.length)

    def compute_starts(self, numbers: NDArray[Any]) -> NDArray[np.datetime64]:
        """Compute the start of each numbered period: a date, or a datetime for hourly periods."""
        units = numbers.astype(np.int64) * self.length - self.offset
        starts = units.view(self._numpy_dtype)
        if self.unit != "hour":
            return starts.astype("datetime64[D]")
        return np.asarray(starts.astype("datetime64[us]") - np.timedelta64(self.phase, "m"))

    @property
    def _numpy_dtype(self) -> str:
        return f"datetime64[{NUMPY_TIME_UNITS[self.unit]}]"


_PERIODS_BY_SUFFIX = {
    "h": Period("hour", 1, 0),
    "d": Period("day", 1, 0),
    "w": Period("day", _DAYS_PER_WEEK, 3),  # weeks start on Monday, and 1970-01-01 is a Thursday
    "mo": Period("month", 1, 0),
    "q": Period("month", 3, 0),
    "y": Period("month", 12, 0),
}


def parse_step(step: str | float | None) -> TimeStep | None:
    """Parse the `step` option. Return None if lags count rows rather than time."""
    if step is None or step == "row":
        return None
    if isinstance(step, Real) and not isinstance(step, bool) and 0 < step < math.inf:
        return TimeStep("instant", float(step))
    match = _LENGTH.fullmatch(step.strip()) if isinstance(step, str) else None
    # Up to hours, a step is elapsed time, so daylight saving time does not affect it.
    if match and match["suffix"] in _MICROSECONDS_BY_SUFFIX:
        microseconds = int(match["multiple"] or 1) * _MICROSECONDS_BY_SUFFIX[match["suffix"]]
        return TimeStep("instant", microseconds)
    if match and match["suffix"] in _PERIODS_BY_SUFFIX:
        period = Period.parse(match[0])
        return TimeStep(period.unit, period.length)
    raise ValueError(
        f"step={format_value(step)} is not a time step; "
        "use a positive number, 'row', or a length such as 15m, 1h, 1d, 1w, 1mo or 1y"
    )


def infer_step(instants: NDArray[Any], local_days: NDArray[Any] | None) -> TimeStep:
    """Infer the longest step of which all the differences between the times are multiples.

    `local_days` holds the same times as days since 1970, or is None for a numeric time column.
    Times that all fall on different days get a calendar step. NaN values are ignored.
    """
    instants = np.unique(instants[np.isfinite(instants)])
    if local_days is None:
        return _infer_elapsed_step(instants)
    days = np.unique(local_days[np.isfinite(local_days)]).astype(np.int64)
    if len(instants) < 2:
        return TimeStep("day", 1)
    if len(days) < len(instants):
        return _infer_elapsed_step(instants)
    return _infer_calendar_step(days)


def _infer_elapsed_step(sorted_instants: NDArray[Any]) -> TimeStep:
    """Return the GCD of the differences or, if any is fractional, the smallest difference."""
    if len(sorted_instants) < 2:
        return TimeStep("instant", 1)
    deltas = np.diff(sorted_instants)
    if (deltas % 1 == 0).all():
        return TimeStep("instant", float(np.gcd.reduce(deltas.astype(np.int64))))
    return TimeStep("instant", float(deltas.min()))


def _infer_calendar_step(sorted_days: NDArray[np.int64]) -> TimeStep:
    """Return a step in months if the dates are monthly, otherwise the GCD of the days between."""
    months = sorted_days.view("datetime64[D]").astype("datetime64[M]")
    days_of_month = sorted_days - months.astype("datetime64[D]").view(np.int64)
    month_deltas = np.diff(months.view(np.int64))
    day_deltas = np.diff(sorted_days)
    step_in_days = int(np.gcd.reduce(day_deltas))

    has_fixed_day_of_month = np.ptp(days_of_month) == 0
    is_weekly = step_in_days % _DAYS_PER_WEEK == 0
    has_monthly_spacing = day_deltas.min() >= _MIN_DAYS_IN_MONTHLY_STEP and not is_weekly
    if (has_fixed_day_of_month or has_monthly_spacing) and month_deltas.all():
        return TimeStep("month", int(np.gcd.reduce(month_deltas)))
    return TimeStep("day", step_in_days)


def build_time_order_error(column: Hashable, dtype: object) -> TypeError:
    """Return the error for a column that is used as a time and cannot be ordered as one."""
    return TypeError(
        f"column {format_value(column)} holds {dtype}, which has no time order; "
        "convert it to dates, datetimes, numbers or ISO 8601 strings"
    )


def validate_time_column(column: Hashable, column_type: ColumnType) -> None:
    """Raise TypeError if the dtype has no time order. Strings are validated when parsed."""
    if column_type.kind is DTypeKind.BOOLEAN:
        raise build_time_order_error(column, column_type.dtype)


def validate_date_column(column: Hashable, column_type: ColumnType, purpose: str) -> None:
    """Raise TypeError unless the column can hold the dates or datetimes that `purpose` needs."""
    if column_type.kind not in {*DATETIME_KINDS, DTypeKind.STRING, DTypeKind.NULL}:
        raise TypeError(
            f"{purpose} needs dates or times, and {format_value(column)} holds "
            f"{column_type.dtype}; convert the column to dates or datetimes"
        )


def validate_step(step: str | float | None, column: Hashable, column_type: ColumnType) -> None:
    """Raise TypeError unless `step` suits the time column: a number for numbers, else a length."""
    time_step = parse_step(step)
    if time_step is None:
        return
    if isinstance(step, str):
        is_elapsed_duration = column_type.kind is DTypeKind.DURATION and time_step.unit == "instant"
        if not is_elapsed_duration:
            validate_date_column(column, column_type, f"step={format_value(step)}")
    elif column_type.is_categorical or column_type.kind not in {*NUMBER_KINDS, DTypeKind.NULL}:
        raise TypeError(
            f"step={step} is a number, and {format_value(column)} holds {column_type.dtype}; "
            "use a length such as step='1d'"
        )
