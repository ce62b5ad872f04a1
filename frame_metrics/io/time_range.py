"""The filter of `--since` and `--until`, for Polars frames, Ibis tables and partitioned files."""

import datetime as dt
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import polars as pl

from frame_metrics.errors import UnknownColumnError, format_unknown_name, format_value
from frame_metrics.io.columns import ColumnRoles, select_column
from frame_metrics.io.dataset import PolarsFrame
from frame_metrics.io.files import get_partition_values


@dataclass(frozen=True)
class TimeRange:
    """The rows with `since <= column < until`. A bound is text until the column's type is known."""

    column: str
    since: str | None
    until: str | None

    @classmethod
    def from_settings(cls, column: str | None, since: str | None, until: str | None) -> Self | None:
        if since is None and until is None:
            return None
        if column is None:
            raise ValueError("--since and --until require --time; set it to the time column")
        return cls(column, since, until)

    def select_partitions(self, paths: Sequence[Path]) -> list[Path]:
        """Omit the files whose Hive partition is an ISO date outside the range."""
        return [path for path in paths if self._may_contain_rows(path)]

    def _may_contain_rows(self, path: Path) -> bool:
        roles = ColumnRoles(labels=[self.column])
        text = get_partition_values(path, roles).get(self.column) or ""
        try:
            day = dt.datetime.strptime(text, "%Y-%m-%d")
        except ValueError:
            return True
        since, until = self._parse_times(has_time_zone=False)
        # The file's own column, if it has one, can hold any time of that day.
        return (since is None or since < day + dt.timedelta(days=1)) and (
            until is None or day < until
        )

    def filter_frame(self, frame: PolarsFrame) -> PolarsFrame:
        dtype = frame.collect_schema()[self.column]
        times = select_column(self.column)
        bounds: Sequence[object]
        if dtype.is_numeric():
            bounds = self._parse_numbers()
        elif dtype == pl.String:  # The reader's format for a local time with its UTC offset.
            times = times.str.slice(0, 19).str.replace("T", " ").str.to_datetime()
            bounds = self._parse_times(has_time_zone=False)
        elif dtype == pl.Date:
            bounds = list(map(_round_up_to_date, self._parse_times(has_time_zone=False)))
        elif isinstance(dtype, pl.Datetime) and dtype.time_zone:
            bounds = [
                None if bound is None else _convert_to_zone(bound, dtype.time_zone)
                for bound in self._parse_times(has_time_zone=True)
            ]
        else:
            bounds = self._parse_times(has_time_zone=False)
        selected = frame.filter(_build_conditions(times, bounds))
        if selected.lazy().head(1).collect().is_empty():
            raise self.build_empty_error()
        return selected

    def filter_table(self, table: Any) -> Any:
        """Filter an Ibis table by plain comparisons, for which the database can use an index."""
        if self.column not in table.columns:
            raise UnknownColumnError(format_unknown_name("column", self.column, table.columns))
        times = table[self.column]
        dtype = times.type()
        bounds: Sequence[object]
        if dtype.is_numeric():
            bounds = self._parse_numbers()
        elif dtype.is_date():
            bounds = list(map(_round_up_to_date, self._parse_times(has_time_zone=False)))
        elif dtype.is_timestamp():
            bounds = [
                _convert_to_utc(bound) if bound and dtype.timezone else bound
                for bound in self._parse_times(has_time_zone=dtype.timezone is not None)
            ]
        else:
            raise TypeError(
                f"--time {format_value(self.column)} has the type {dtype}; cast it to a date or a "
                "timestamp in --query"
            )
        selected = table.filter(_build_conditions(times, bounds))
        if not len(selected.select(self.column).limit(1).to_pyarrow()):
            raise self.build_empty_error()
        return selected

    def build_empty_error(self) -> ValueError:
        bounds = " and ".join(f"{flag} {text}" for flag, text in self._get_bounds() if text)
        return ValueError(f"no row of {format_value(self.column)} is within {bounds}")

    def _get_bounds(self) -> list[tuple[str, str | None]]:
        return [("--since", self.since), ("--until", self.until)]

    def _parse_numbers(self) -> list[float | None]:
        return [
            None if text is None else _parse_number(flag, text) for flag, text in self._get_bounds()
        ]

    def _parse_times(self, *, has_time_zone: bool) -> list[dt.datetime | None]:
        return [
            None if text is None else _parse_time(flag, text, has_time_zone)
            for flag, text in self._get_bounds()
        ]


def _parse_number(flag: str, text: str) -> float:
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ValueError(f"{flag} {format_value(text)} must be a number, because --time has numbers")


def _parse_time(flag: str, text: str, allows_offset: bool) -> dt.datetime:
    try:
        time = dt.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{flag} {format_value(text)} is not a time; write it as 2026-01-31 or 2026-01-31T12:00"
        ) from None
    if time.tzinfo is not None and not allows_offset:
        raise ValueError(f"{flag} {text} has a UTC offset, but --time has local times; omit it")
    return time


def _round_up_to_date(time: dt.datetime | None) -> dt.date | None:
    """Return the first date whose midnight is not before `time`."""
    return None if time is None else time.date() + dt.timedelta(days=time.time() != dt.time())


def _convert_to_utc(time: dt.datetime) -> dt.datetime:
    return time.astimezone(dt.UTC) if time.tzinfo else time.replace(tzinfo=dt.UTC)


def _convert_to_zone(time: dt.datetime, time_zone: str) -> pl.Expr:
    if time.tzinfo is None:
        return pl.lit(time).dt.replace_time_zone(time_zone, ambiguous="earliest")
    return pl.lit(_convert_to_utc(time)).dt.convert_time_zone(time_zone)


def _build_conditions(times: Any, bounds: Sequence[object]) -> list[Any]:
    since, until = bounds
    conditions = [] if since is None else [times >= since]
    return conditions if until is None else [*conditions, times < until]
