"""The time zone that defines the periods of a history."""

import datetime as dt
from collections.abc import Mapping
from functools import cache
lazy from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from frame_metrics.planning.clocks import Clock, OffsetClock, ZoneClock
from frame_metrics.planning.times import Period

# Two names are aliases if they have the same UTC offset at noon UTC on each day of this year.
_COMPARED_YEAR = 2025
_DAYS_PER_YEAR = 365


def get_named_zone(time_zone: str | None) -> str | None:
    """Return `time_zone` if it is an IANA name. A fixed offset changes with summer time."""
    if time_zone is None:
        return None
    try:
        return ZoneInfo(time_zone).key
    except ZoneInfoNotFoundError, ValueError:
        return None


def build_clock(period: Period, time_zone: str | None, utc_offsets: Mapping[int, int]) -> Clock:
    """Return the clock of a named zone, or else that of the offsets, by period number."""
    if time_zone is not None:
        return ZoneClock(time_zone)
    starts = period.compute_starts(np.array(list(utc_offsets), np.int64))
    return OffsetClock.from_observations(starts, np.array(list(utc_offsets.values()), np.int64))


@cache
def are_equivalent_zones(left: str | None, right: str | None) -> bool:
    """Return whether two zones agree, as "UTC" and "Etc/UTC" do, or either is unknown."""
    if left is None or right is None or left == right:
        return True
    start = dt.datetime(_COMPARED_YEAR, 1, 1, 12, tzinfo=dt.UTC)
    instants = [start + dt.timedelta(days=day) for day in range(_DAYS_PER_YEAR)]
    left_offsets, right_offsets = (
        [instant.astimezone(ZoneInfo(name)).utcoffset() for instant in instants]
        for name in (left, right)
    )
    return left_offsets == right_offsets
