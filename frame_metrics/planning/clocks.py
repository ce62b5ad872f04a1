"""The local clock of a time column, which aligns and labels periods that follow the instant."""

import datetime as dt
from dataclasses import dataclass
from typing import Any
lazy from zoneinfo import ZoneInfo

import numpy as np
lazy from numpy.typing import NDArray

_MINUTE = dt.timedelta(minutes=1)
# One of these dates is in standard time in either hemisphere. They are constants, so that a zone's
# periods do not depend on the data.
_REFERENCE_DATES = (dt.datetime(2025, 1, 1), dt.datetime(2025, 7, 1))


@dataclass(frozen=True)
class ZoneClock:
    """The clock of a dtype with a time zone. `zone` is a name or a `tzinfo`, as in that dtype."""

    zone: str | dt.tzinfo

    @property
    def name(self) -> str:
        return str(self.zone)

    @property
    def standard_offset(self) -> int:
        """The UTC offset without daylight saving time, in minutes."""
        tzinfo = self._parse_zone()
        return min(_get_offset_minutes(date.replace(tzinfo=tzinfo)) for date in _REFERENCE_DATES)

    def compute_offsets(self, instants: NDArray[np.datetime64]) -> NDArray[np.int64]:
        """Compute the UTC offset in minutes at each of `instants`, which are in UTC."""
        tzinfo = self._parse_zone()
        offsets = [
            _get_offset_minutes(instant.replace(tzinfo=dt.UTC).astimezone(tzinfo))
            for instant in instants.astype("M8[us]").tolist()
        ]
        return np.array(offsets, np.int64)

    def _parse_zone(self) -> dt.tzinfo | None:
        if not isinstance(self.zone, str):
            return self.zone
        if self.zone.startswith(("+", "-")):
            return dt.datetime.strptime(self.zone, "%z").tzinfo
        return ZoneInfo(self.zone)


@dataclass(frozen=True)
class OffsetClock:
    """The clock of text or objects with UTC offsets, as far as the values show it.

    Attributes:
        offsets: The UTC offsets in minutes, in order of time.
        transitions: The minute since 1970 from which each offset but the first applies.
    """

    offsets: tuple[int, ...]
    transitions: tuple[int, ...]
    name = None

    @staticmethod
    def from_observations(instants: NDArray[Any], offsets: NDArray[Any]) -> OffsetClock:
        """Create a clock from UTC times and their offsets. At one time, the smallest applies."""
        order = np.lexsort([offsets, instants])
        instants, first_indices = np.unique(instants[order], return_index=True)
        offsets = offsets[order][first_indices]
        changes = np.flatnonzero(np.diff(offsets)) + 1
        transitions = instants[changes].astype("M8[m]").view(np.int64)
        return OffsetClock(tuple(offsets[[0, *changes]].tolist()), tuple(transitions.tolist()))

    @property
    def standard_offset(self) -> int:
        return min(self.offsets)

    def compute_offsets(self, instants: NDArray[np.datetime64]) -> NDArray[np.int64]:
        minutes = instants.astype("M8[m]").view(np.int64)
        indices = np.searchsorted(np.array(self.transitions, np.int64), minutes, "right")
        return np.array(self.offsets, np.int64)[indices]


type Clock = ZoneClock | OffsetClock


def to_local_datetimes(clock: Clock, instants: NDArray[np.datetime64]) -> list[dt.datetime]:
    """Convert UTC times to datetimes with a fixed offset.

    Python compares datetimes of one named zone by their local time, so a repeated hour would equal
    its first occurrence.
    """
    offsets = clock.compute_offsets(instants).tolist()
    return [
        instant.replace(tzinfo=dt.UTC).astimezone(dt.timezone(offset * _MINUTE))
        for instant, offset in zip(instants.astype("M8[us]").tolist(), offsets, strict=True)
    ]


def format_utc_offset(minutes: int) -> str:
    """Format an offset as in ISO 8601, such as "-05:00"."""
    hours, remainder = divmod(abs(minutes), 60)
    return f"{'-' if minutes < 0 else '+'}{hours:02}:{remainder:02}"


def _get_offset_minutes(time: dt.datetime) -> int:
    return (time.utcoffset() or dt.timedelta()) // _MINUTE
