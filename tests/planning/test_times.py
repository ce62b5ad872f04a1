"""UTC offsets, periods and steps."""

import re

import numpy as np
import polars as pl
import pytest

from frame_metrics.planning.column_names import MISSING_CODE
from frame_metrics.planning.time_semantics import TimeStep
from frame_metrics.planning.times import (
    UTC_OFFSET_PATTERN,
    Period,
    has_utc_offset,
    parse_step,
    strip_utc_offset,
)

LOCAL_TIME_BY_TEXT = {
    "2024-01-31T12:00:00Z": "2024-01-31T12:00:00",
    "2024-01-31 12:00:00.250-05:00": "2024-01-31 12:00:00.250",
    "2024-01-31 12:00 +0530": "2024-01-31 12:00",
    "2024-01-31T12+01": "2024-01-31T12",
    "1/31/2024 9:30 PM GMT+1": "1/31/2024 9:30 PM",
    "2024-01-31 12:00:00 UTC": "2024-01-31 12:00:00",
    "2024-01-31T12:00:00": "2024-01-31T12:00:00",
    "2024-01-31": "2024-01-31",
    "2024-01": "2024-01",
}
HAS_OFFSET = [text != local_time for text, local_time in LOCAL_TIME_BY_TEXT.items()]


def test_has_utc_offset_ignores_hyphens_in_dates():
    assert list(map(has_utc_offset, LOCAL_TIME_BY_TEXT)) == HAS_OFFSET


def test_strip_utc_offset_keeps_local_time():
    assert {text: strip_utc_offset(text) for text in LOCAL_TIME_BY_TEXT} == LOCAL_TIME_BY_TEXT


def test_utc_offset_pattern_matches_alike_in_polars():
    texts = pl.Series(list(LOCAL_TIME_BY_TEXT))
    assert texts.str.contains(UTC_OFFSET_PATTERN).to_list() == HAS_OFFSET


def test_utc_offset_pattern_needs_no_escaping_in_sql():
    assert re.search(r"""[\\'"]""", UTC_OFFSET_PATTERN) is None


@pytest.mark.parametrize("every", ["1h", "6h", "1d", "1w", "1mo", "1q", "1y"])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_period_starts_match_polars_truncate(every, unit):
    times = np.arange("1968-12-20", "1971-01-09", 101, dtype="datetime64[h]").astype(f"M8[{unit}]")
    period = Period.parse(every)
    starts = period.compute_starts(period.compute_numbers(times))
    expected = pl.Series(times.astype("datetime64[us]")).dt.truncate(every).to_numpy()
    np.testing.assert_array_equal(starts, expected)


def test_compute_numbers_gives_missing_code_for_nat():
    times = np.array(["1970-01-05", "NaT"], "datetime64[D]")
    assert Period.parse("1w").compute_numbers(times).tolist() == [1, MISSING_CODE]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (None, None),
        ("row", None),
        (0.5, TimeStep("instant", 0.5)),
        ("15m", TimeStep("instant", 900_000_000)),
        ("h", TimeStep("instant", 3_600_000_000)),
        ("2w", TimeStep("day", 14)),
        ("1q", TimeStep("month", 3)),
    ],
)
def test_parse_step_gives_unit_and_length(step, expected):
    assert parse_step(step) == expected


@pytest.mark.parametrize("step", [0, True, float("inf"), "0d", "daily"])
def test_parse_step_raises_for_invalid_step(step):
    with pytest.raises(ValueError, match=f"step={step!r}"):
        parse_step(step)
