"""Parses the date and time formats that occur in text files."""

import re
import warnings

import polars as pl
lazy import pandas as pd

from frame_metrics.planning.times import UTC_OFFSET_PATTERN

_ISO_DATE_LENGTH = len("2024-01-31")
_ISO_DATETIME_PATTERN = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?)?$"

# A date such as 31/01/2024 or 1.2.24, in which the order of the fields is not known.
_NUMERIC_DATE = re.compile(
    r"^(?P<first>\d\d?)(?P<separator>[./-])(?P<second>\d\d?)(?P=separator)(?P<year>\d{4}|\d\d)\b"
)
# YYYYMM or YYYYMMDD, from 1600 to 2199.
_COMPACT_DATE = re.compile(r"^(?P<year>(?:1[6-9]|2[01])\d\d)(?P<month>\d\d)(?P<day>\d\d)?$")
# The formats that pandas parses without guessing a missing year or the order of the fields.
_UNAMBIGUOUS_DATE = re.compile(
    r"""
    \d{4} (-?Q\d | \.(0[1-9]|1[0-2]) | \d{8} | \d{10})? $  # 2024, 2024Q1, 2024.01, 202401311200
    | \d{4} ([-/]\d | \.[ ]?\d\d?\. | \d{4}[T ]\d)         # 2024-01-31, 2024.1.31, 20240131T12
    | \d\d?/\d\d?/\d\d                                     # reordered to month/day/year
    | \d\d?[-/.Q]\d{4} $                                   # 01/2024, 1Q2024
    | (?=.*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))
      (.*\d{4} | \w+[ ./-]\w+[ ./,-]+\d\d(?![\d:]))        # 31 Jan 2024, 31-Jan-24
    """,
    re.IGNORECASE | re.VERBOSE,
)

_MILLISECONDS_PER_HOUR = 3_600_000
_MIN_CERTAIN_EPOCH_MILLISECONDS = 10**12  # September 2001
_MIN_POSSIBLE_EPOCH_MILLISECONDS = 10**9  # above any YYYYMMDD


def parse_iso_date(text: pl.Expr) -> pl.Expr:
    """Parse text such as 2024-01-31; null for any other format."""
    times = text.str.to_datetime("%F", time_unit="us", strict=False)
    return pl.when(text.str.len_bytes() == _ISO_DATE_LENGTH).then(times)


def parse_iso_datetime(text: pl.Expr) -> pl.Expr:
    """Parse text such as 2024-01-31 or 2024-01-31 12:00:00; null for any other format."""
    is_date = text.str.len_bytes() == _ISO_DATE_LENGTH
    padded = pl.when(is_date).then(text + " 00:00:00").otherwise(text)
    times = padded.str.replace("T", " ").str.to_datetime("%F %T%.f", time_unit="us", strict=False)
    return pl.when(text.str.contains(_ISO_DATETIME_PATTERN)).then(times)


def format_with_offset(local_time: pl.Expr, instant: pl.Expr) -> pl.Expr:
    """Format times as ISO 8601 with a UTC offset, since no dtype stores an offset per row."""
    sign = pl.when(local_time < instant).then(pl.lit("-")).otherwise(pl.lit("+"))
    offset = pl.datetime(2000, 1, 1) + (local_time - instant).abs()
    return local_time.dt.to_string("%F %T%.f") + sign + offset.dt.to_string("%R")


def is_date_like(text: str) -> bool:
    """Return whether `text` starts with a date format that `parse_times` recognizes."""
    return any(pattern.match(text) for pattern in (_UNAMBIGUOUS_DATE, _NUMERIC_DATE, _COMPACT_DATE))


def validate_date_format(date_format: str) -> None:
    """Raise a ValueError unless `date_format` is a valid strptime format."""
    try:
        pd.to_datetime(["2000"], format=date_format, errors="coerce", utc=True)
    except (ValueError, re.PatternError) as error:
        reason = "a directive is repeated" if isinstance(error, re.PatternError) else error
        raise ValueError(
            f"--date-format {date_format!r} is invalid; use strptime directives such as "
            f"%d/%m/%Y: {reason}"
        ) from None


def parse_times(
    texts: list[str], column_name: str, date_format: str | None, *, to_utc: bool
) -> pl.Series:
    """Parse `texts` as naive microsecond datetimes, with null for unparsable text.

    Without `date_format`, the formats are inferred from all of `texts`. A time with a UTC offset
    is converted to UTC if `to_utc` is true, and otherwise keeps its wall-clock time.
    """
    if not to_utc and (date_format is None or re.search("%[zZ]", date_format)):
        texts = [re.sub(UTC_OFFSET_PATTERN, r"\1", text) for text in texts]
        if date_format is not None:
            date_format = re.sub(r"\s*%[zZ]", "", date_format)
    if date_format is None:
        if _is_epoch_milliseconds(texts):
            return pl.Series(map(int, texts)).cast(pl.Datetime("ms")).dt.cast_time_unit("us")
        texts = _normalize_dates(texts, column_name)
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(texts, format=date_format or "mixed", errors="coerce", utc=True)
    return pl.Series(times.tz_localize(None).to_numpy("M8[us]"))


def _is_epoch_milliseconds(texts: list[str]) -> bool:
    """Detect pandas' JSON format for dates. Values before 2001 must all be whole hours."""
    if not all(re.fullmatch(r"-?[0-9]{1,13}", text) for text in texts):
        return False
    values = list(map(int, texts))
    magnitude = max(map(abs, values), default=0)
    if magnitude >= _MIN_CERTAIN_EPOCH_MILLISECONDS:
        return True
    is_hourly = all(value % _MILLISECONDS_PER_HOUR == 0 for value in values)
    return magnitude > _MIN_POSSIBLE_EPOCH_MILLISECONDS and is_hourly


def _normalize_dates(texts: list[str], column_name: str) -> list[str]:
    """Rewrite each date in a format that pandas parses without guessing, or else as ""."""
    if _is_day_first(texts, column_name):
        month_first = r"\g<second>/\g<first>/\g<year>"
    else:
        month_first = r"\g<first>/\g<second>/\g<year>"
    texts = [_NUMERIC_DATE.sub(month_first, text) for text in texts]
    texts = [_COMPACT_DATE.sub(_format_compact_date, text) for text in texts]
    return [text if _UNAMBIGUOUS_DATE.match(text) else "" for text in texts]


def _format_compact_date(date: re.Match[str]) -> str:
    return f"{date['year']}-{date['month']}-{date['day'] or '01'}"


def _is_day_first(texts: list[str], column_name: str) -> bool:
    """Infer the field order from the values above 12, and raise if it is ambiguous."""
    dates = [date for text in texts if (date := _NUMERIC_DATE.match(text))]
    is_day_first = any(int(date["first"]) > 12 for date in dates)
    is_month_first = any(int(date["second"]) > 12 for date in dates)

    ambiguous_dates = []
    short_dates = [date for date in dates if len(date["year"]) == 2]
    if all(map(_is_valid_as_year_first, short_dates)):
        ambiguous_dates += short_dates
    if is_day_first == is_month_first:
        ambiguous_dates += [date for date in dates if int(date["first"]) != int(date["second"])]
    if ambiguous_dates:
        raise ValueError(
            f"{ambiguous_dates[0].group()!r} in column {column_name!r} has an ambiguous order of "
            "day, month and year; set --date-format, such as %d/%m/%Y"
        )
    return is_day_first


def _is_valid_as_year_first(date: re.Match[str]) -> bool:
    """Return whether a date such as 24/01/15 can also be read as YY/MM/DD."""
    return len(date["first"]) == 2 and int(date["second"]) <= 12 and 0 < int(date["year"]) <= 31
