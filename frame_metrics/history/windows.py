"""Time windows: conversion of dates and durations to ranges of period numbers.

Periods are numbered consecutively from the one that contains 1970-01-01; see `Period`. Users give
and see local times, which this module converts where a `ClockPeriod` counts in UTC.
"""

import datetime as dt
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self, overload

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.errors import format_value, truncate_text
from frame_metrics.evaluation.dimension_scores import format_hour
from frame_metrics.planning.clocks import Clock, to_local_datetimes
from frame_metrics.planning.times import Period, has_utc_offset

type DateLike = str | dt.date | np.datetime64

_DATE_SEPARATOR = ".."
_HOURS_PER_DAY = 24
_MICROSECOND = np.timedelta64(1, "us")


class ClockPeriod(Period):
    """A period of hours that follows the instant. It starts in UTC, and `clock` labels it."""

    clock: Clock

    @classmethod
    def from_period(cls, period: Period, clock: Clock) -> Self:
        result = cls(*period)
        result.clock = clock
        return result


class ReferenceWindow(NamedTuple):
    """The periods to compare with: trailing ("28d") or fixed ("2026-07-01..2026-07-28").

    Attributes:
        option: The name of the option that supplied the window, for error messages.
        text: The window as the user wrote it.
    """

    option: str
    text: str

    @property
    def is_fixed(self) -> bool:
        return _DATE_SEPARATOR in self.text

    @property
    def dates(self) -> list[str]:
        """The two ends of a fixed window; empty for a trailing one."""
        return self.text.split(_DATE_SEPARATOR, 1) if self.is_fixed else []

    def validate_syntax(self) -> None:
        """Raise ValueError if the text is invalid whatever the history's period is."""
        is_in_months = not self.is_fixed and self.text.endswith(("mo", "q", "y"))
        shortest_period = Period.parse("1mo" if is_in_months else "1h")
        self.get_periods(shortest_period, 0)

    def get_periods(self, period: Period, target: int) -> range:
        """Return the numbers of the periods that the period number `target` is compared with."""
        if not self.is_fixed:
            return range(target - count_periods(period, self.option, self.text), target)
        start, end = self.dates
        first = find_first_period(period, self.option, start)
        last = find_last_period(period, self.option, end)
        if first > last:
            raise ValueError(
                f"{self.option}={truncate_text(self.text)} contains the start of no period; "
                "write the earlier date first, and span at least one period"
            )
        return range(first, last + 1)

    def filter_periods(self, period: Period, candidates: Array, targets: Sequence[int]) -> Array:
        """Return the `candidates` that are in the window of any of the ascending `targets`."""
        window = self.get_periods(period, 0)
        if self.is_fixed:
            return candidates[(candidates >= window.start) & (candidates < window.stop)]
        next_targets = np.append(targets, np.inf)[np.searchsorted(targets, candidates, "right")]
        return np.asarray(candidates[next_targets - candidates <= len(window)])


class AbsentPeriodLabels(Sequence[str]):
    """The labels of the periods in `window` that are not among its `stored_numbers`.

    They are formatted on request, because a window can have millions of periods.
    """

    def __init__(self, period: Period, window: range, stored_numbers: Iterable[int]) -> None:
        self._period = period
        self._window = window
        self._preceding_absent_counts = [
            number - window.start - index for index, number in enumerate(sorted(stored_numbers))
        ]

    def __len__(self) -> int:
        return len(self._window) - len(self._preceding_absent_counts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[offset] for offset in range(len(self))[index]]
        offset = range(len(self))[index]
        stored_count = bisect_right(self._preceding_absent_counts, offset)
        return format_period_label(self._period, self._window[offset + stored_count])


def compute_start_times(period: Period, numbers: Sequence[int]) -> list[dt.datetime]:
    """Return the local start of each period, with its UTC offset for a `ClockPeriod`."""
    starts = period.compute_starts(np.array(numbers, np.int64))
    if isinstance(period, ClockPeriod):
        return to_local_datetimes(period.clock, starts)
    return list(starts.astype("M8[us]").tolist())


def format_period_label(period: Period, number: int) -> str:
    """Return a period's label: its start date, with the time of day for a period of hours."""
    if period.unit == "hour":
        return format_hour(*compute_start_times(period, [number]))
    return str(period.compute_starts(np.array([number]))[0])


def find_first_period(period: Period, option: str, start: DateLike) -> int:
    """Return the number of the first period that starts at or after `start`."""
    start_time, _ = parse_time_span(period, option, start)
    return int(_find_periods_before(period, np.array([start_time]))[0]) + 1


def find_last_period(period: Period, option: str, end: DateLike) -> int:
    """Return the number of the last period that starts at or before `end`.

    `end` is inclusive at its own resolution: a date covers its day, and "2026-06" its month.
    """
    _, stop_time = parse_time_span(period, option, end)
    return int(_find_periods_before(period, np.array([stop_time]))[0])


def find_spanned_periods(period: Period, start: DateLike, end: DateLike | None) -> range:
    """Return the numbers of the periods that overlap `start` to `end`, or `start` alone."""
    start_time, _ = parse_time_span(period, "start", start)
    [first] = period.compute_numbers(np.array([start_time])).tolist()
    last = find_last_period(period, "end", start if end is None else end)
    if last < first:
        raise ValueError(f"end={format_value(end)} precedes start={format_value(start)}; swap them")
    return range(first, last + 1)


def count_periods(period: Period, option: str, duration: str) -> int:
    """Return the number of periods in a duration such as "28d"."""
    try:
        parsed = Period.parse(duration)
    except ValueError:
        raise ValueError(
            f"{option} must be a duration such as 28d or 12mo, not {format_value(duration)}"
        ) from None
    if parsed.unit == "day" and period.unit == "hour":
        parsed = Period("hour", _HOURS_PER_DAY * parsed.length, 0)
    if parsed.unit != period.unit or parsed.length % period.length:
        unit = period.unit if period.length == 1 else f"{period.unit}s"
        raise ValueError(
            f"{option}={truncate_text(duration)} must be a multiple of the history's period, "
            f"which is {period.length} {unit}"
        )
    return parsed.length // period.length


def parse_output_period(period: Period, every: str) -> Period:
    """Parse `every` to a period that groups periods of the stored `period`."""
    output_period = Period.parse(every)
    if not isinstance(period, ClockPeriod) or output_period.unit != "hour":
        return output_period
    if output_period.length == period.length:
        return period
    aligned = output_period.align_to_offset(period.clock.standard_offset)
    return ClockPeriod.from_period(aligned, period.clock)


def find_enclosing_periods(period: Period, numbers: Array, longer_period: Period) -> Array:
    """Return, for each period number, the number of the `longer_period` that contains it."""
    starts = period.compute_starts(numbers)
    ends = period.compute_starts(numbers + 1) - _MICROSECOND
    if isinstance(period, ClockPeriod) and not isinstance(longer_period, ClockPeriod):
        starts = starts + _compute_offsets(period.clock, starts)
        ends = ends + _compute_offsets(period.clock, ends)
    enclosing_start = longer_period.compute_numbers(starts)
    enclosing_end = longer_period.compute_numbers(ends)
    if (enclosing_start != enclosing_end).any():
        raise ValueError(
            "every= would split a stored period; choose a length that contains whole periods of "
            "the history, such as '1w' or '1mo' for days"
        )
    return enclosing_start


def parse_time_span(period: Period, option: str, value: DateLike) -> Array:
    """Return the start of `value` and the end of its resolution, as `period` counts time.

    A `ClockPeriod` reads a time with a UTC offset as an instant. Any other time is local.
    """
    time = _parse_time(option, value)
    if isinstance(time, dt.datetime):
        if isinstance(period, ClockPeriod):
            instant = np.datetime64(time.astimezone(dt.UTC).replace(tzinfo=None), "us")
            return np.array([instant, instant + _MICROSECOND])
        time = np.datetime64(time.replace(tzinfo=None))
    resolution = np.timedelta64(1, np.datetime_data(time.dtype))  # type: ignore[arg-type]
    local_times = np.array([time, time + resolution]).astype("M8[us]")
    if not isinstance(period, ClockPeriod):
        return local_times
    approximate_instants = local_times - _compute_offsets(period.clock, local_times)
    return np.asarray(local_times - _compute_offsets(period.clock, approximate_instants))


def _compute_offsets(clock: Clock, instants: Array) -> Array:
    return clock.compute_offsets(instants).astype("m8[m]")


def _parse_time(option: str, value: DateLike) -> np.datetime64 | dt.datetime:
    """Return a datetime if `value` has a UTC offset, and otherwise keep its resolution."""
    with suppress(ValueError):
        if has_utc_offset(value):
            return dt.datetime.fromisoformat(str(value))
        if isinstance(value, str | dt.date | np.datetime64):
            time = np.datetime64(value)
            if not np.isnat(time):
                return time
    raise ValueError(f"{option} must be a date such as 2026-07-01, not {format_value(value)}")


def _find_periods_before(period: Period, times: Array) -> Array:
    """Return the number of the period that contains the last instant before each time."""
    return period.compute_numbers(times.astype("M8[us]") - _MICROSECOND)
