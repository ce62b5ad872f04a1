"""Format dimensions, segments and periods for display, from their typed keys.

Where only labels are known, as in a JSON file without typed keys, the labels are shown unchanged.
"""

import datetime as dt
import math
import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from frame_metrics.evaluation.dimension_scores import (
    BINS_SUFFIX,
    KeyColumn,
    SegmentIndex,
    find_dimension,
)
from frame_metrics.evaluation.labels import (
    KEY_SEPARATOR,
    OVERALL_DIMENSION,
)
from frame_metrics.planning.bins import Bin
from frame_metrics.planning.times import Period
from frame_metrics.rendering.escaping import truncate_middle
from frame_metrics.rendering.numbers import format_compact
from frame_metrics.report.data import ReportData
from frame_metrics.report.trend import TimePoint

_MIN_COMPACT_EDGE = 1e5
# These match values of the user's string columns, which often hold numbers, dates or times.
_NUMBER_TEXT = re.compile(r"-?\d+(\.\d+)?")
_ISO_DATE_TEXT = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d.*)?")
_UNIT_NOUNS = {"h": "hour", "d": "day", "w": "week", "mo": "month", "q": "quarter", "y": "year"}
_DURATION_TEXT = re.compile(rf"(?P<count>\d+)(?P<unit>{'|'.join(_UNIT_NOUNS)})")
_PERIOD_TITLE = re.compile(rf"(?P<column>.+) \((?P<every>{_DURATION_TEXT.pattern})\)")
_SORTABLE_TEXT = re.compile(r"-?\d[\d.:\- ]*")


# Key values


def to_number(value: object) -> float | None:
    """Convert a finite numeric key, or a string of digits, to a float."""
    if isinstance(value, str):
        return float(value) if _NUMBER_TEXT.fullmatch(value) else None
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return None
    return float(value) if math.isfinite(value) else None


def to_datetime(value: object) -> dt.datetime | None:
    """Convert a date or datetime key, or a string in ISO format, to a datetime."""
    if isinstance(value, dt.datetime):
        return value
    if isinstance(value, dt.date):
        return dt.datetime.combine(value, dt.time.min)
    if isinstance(value, str) and _ISO_DATE_TEXT.fullmatch(value):
        try:
            return dt.datetime.fromisoformat(value)
        except ValueError:  # such as month 13
            return None
    return None


def has_natural_order(segments: SegmentIndex) -> bool:
    """Test whether the segments are bins, ordered categories, numbers or times."""
    if segments.columns is None:
        return False
    if all(column.is_ordered for column in segments.columns):
        return True
    first, *others = segments.columns
    return not others and all(_is_sortable(value) for value in first.values if value is not None)


def _is_sortable(value: object) -> bool:
    if isinstance(value, str):
        return bool(_SORTABLE_TEXT.fullmatch(value))
    return isinstance(value, dt.date | dt.time | dt.timedelta) or to_number(value) is not None


def format_bin(interval: Bin) -> str:
    """Format a bin as "up to 2,500", "2,500 to 1.4M" or "over 1.4M"."""
    low, high = interval
    if math.isinf(low):
        return "any" if math.isinf(high) else f"up to {_format_edge(high)}"
    if math.isinf(high):
        return f"over {_format_edge(low)}"
    return f"{_format_edge(low)} to {_format_edge(high)}"


def _format_edge(edge: float) -> str:
    is_rounded = edge == float(f"{edge:.14g}")  # a single quantile edge has full precision
    significant_digits = 15 if is_rounded else 6
    if abs(edge) >= _MIN_COMPACT_EDGE:
        return format_compact(edge, significant_digits)
    return f"{edge:z,.{significant_digits}g}"


# Dimensions and segments


def join_words(words: Sequence[str]) -> str:
    """Join `words` as "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def format_duration(text: str) -> str:
    """Format a duration such as "28d" or "1w" as "28 days" or "week"."""
    match = _DURATION_TEXT.fullmatch(text)
    if match is None:
        return text
    count, noun = int(match["count"]), _UNIT_NOUNS[match["unit"]]
    return noun if count == 1 else f"{count} {noun}s"


def format_key_titles(titles: Sequence[str]) -> str:
    """Format keys as "state and week of ds". Histories and totals store only their titles."""
    return join_words([_format_key_name(title.removesuffix(BINS_SUFFIX)) for title in titles])


def _format_key_name(name: str) -> str:
    match = _PERIOD_TITLE.fullmatch(name)
    if match is None:
        return name
    period = format_duration(match["every"])
    return period if period == match["column"].casefold() else f"{period} of {match['column']}"


def format_dimension(segments: SegmentIndex) -> str:
    """Format a dimension as "state and store", "month" or "totals by state"."""
    if segments.columns is None or not (segments.columns or segments.totals):
        return truncate_middle(segments.dimension)
    parts = [f"totals by {format_key_titles(segments.totals)}"] if segments.totals else []
    if segments.is_time and (every := segments.columns[0].every):
        parts.append(format_duration(every))
    elif segments.columns:
        parts.append(join_words([_format_key_name(column.name) for column in segments.columns]))
    return truncate_middle(", for each ".join(parts))


def _format_key_value(column: KeyColumn, index: int) -> str:
    value = column.values[index]
    if isinstance(value, Bin):
        return format_bin(value)
    if is_monthly(column.every):
        return format_period(TimePoint(column.format_label(index), value), column.every)
    return column.format_label(index)


def format_segment(segments: SegmentIndex, index: int) -> str:
    """Format the label of a segment as "WI, store 273", with bins and months in words."""
    return truncate_middle(format_full_segment(segments, index))


def format_full_segment(segments: SegmentIndex, index: int) -> str:
    """Format a segment as `format_segment` does, without truncation."""
    label = segments.labels[index]
    columns = segments.columns or ()
    if not any(
        isinstance(column.values[index], Bin) or is_monthly(column.every) for column in columns
    ):
        if len(columns) < 2:
            return label
        if label != KEY_SEPARATOR.join(column.format_label(index) for column in columns):
            return label  # it has the types that distinguish values such as 1 and "1"
    values = [_format_key_value(column, index) for column in columns]
    if len(values) > 1:
        values = [
            f'"{value}"' if ", " in value and not value.startswith('"') else value
            for value in values
        ]
    return ", ".join(values)


def format_condition(segments: SegmentIndex, index: int) -> str:
    """Format a segment as "state WI, store 273" or "carat over 1.5", or name a keyless one."""
    if segments.is_unsegmented:
        return format_dimension(segments)
    if not segments.columns:
        return f"{format_dimension(segments)} {format_segment(segments, index)}"
    parts = []
    for column in segments.columns:
        name = _format_key_name(column.name)
        value = truncate_middle(_format_key_value(column, index))
        if column.every is not None and column.values[index] is not None:
            parts.append(_format_period_key(column, index))
        elif re.match(rf"{re.escape(name)}(\b|[_\d])", value, re.IGNORECASE):
            parts.append(value)  # such as "store 273" in the column "store"
        else:
            parts.append(f"{truncate_middle(name)} {value}")
    totals = f" (totals by {format_key_titles(segments.totals)})" if segments.totals else ""
    return ", ".join(parts) + totals


def _format_period_key(column: KeyColumn, index: int) -> str:
    point = TimePoint(column.format_label(index), column.values[index])
    return format_time_span(point, point, column.every)


def format_segment_location(segments: SegmentIndex, index: int) -> str:
    """Format a segment as "overall", "in city Houston" or "on totals by city"."""
    if segments.dimension == OVERALL_DIMENSION:
        return OVERALL_DIMENSION
    preposition = "on" if segments.is_unsegmented else "in"
    return f"{preposition} {format_condition(segments, index)}"


def find_segment(report: ReportData, dimension: str, label: str) -> tuple[SegmentIndex, int]:
    """Look up a segment's typed keys by its label. One that the report lacks has only its label."""
    table = find_dimension(report.scores, dimension)
    if table is None or label not in table.keys.labels:
        return SegmentIndex(dimension, [label]), 0
    return table.keys, table.keys.labels.index(label)


# Periods


def format_period(point: TimePoint, every: str | None) -> str:
    """Format the start of a period as "Jul 2026", "14 Jul 2026" or "14 Jul 2026 06:00"."""
    start = to_datetime(point.value)
    if start is None:
        return truncate_middle(point.label)
    unit = None if every is None else Period.parse(every).unit
    if unit == "month":
        return f"{start:%b %Y}"
    day = f"{start.day} {start:%b %Y}"
    if unit == "hour":
        return f"{day} {start:%H:%M}"
    return day if start.time() == dt.time.min else f"{day} {start.timetz().isoformat()}"


def format_period_heading(point: TimePoint, every: str) -> tuple[str, str]:
    """Format a period in two short lines: "Jul" and "2026", "14" and "Jul", or "06h" and "14"."""
    start = to_datetime(point.value)
    assert start is not None
    match Period.parse(every).unit:
        case "month":
            return f"{start:%b}", f"{start:%Y}"
        case "hour":
            return f"{start:%H}h", str(start.day)
        case _:
            return str(start.day), f"{start:%b}"


def format_time_span(first: TimePoint, last: TimePoint, every: str | None) -> str:
    """Format the time from the start of period `first` to the last day of period `last`."""
    ends = [format_period(first, every), format_period(_get_last_day(last, every), every)]
    return " to ".join(dict.fromkeys(ends))


def is_monthly(every: str | None) -> bool:
    """Test whether periods of length `every` consist of whole months."""
    return every is not None and Period.parse(every).unit == "month"


def is_single_unit(every: str | None) -> bool:
    """Test whether the formatted start of a period of length `every` names the whole period."""
    if every is None:
        return False
    period = Period.parse(every)
    return period.unit == "hour" or period.length == 1


def _get_last_day(point: TimePoint, every: str | None) -> TimePoint:
    start = to_datetime(point.value)
    if start is None or every is None or is_single_unit(every):
        return point
    period = Period.parse(every)
    numbers = period.compute_numbers(np.array([start], "M8[us]"))
    [next_start] = period.compute_starts(numbers + 1).astype("M8[us]").tolist()
    return point._replace(value=next_start - dt.timedelta(days=1))
