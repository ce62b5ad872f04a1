"""Notes and labels use titles and words, not identifiers and stored labels."""

import polars as pl
import pytest

from frame_metrics.rendering.notes import create_page_notes, create_score_notes
from frame_metrics.rendering.segment_text import format_segment
from tests.report.helpers import DAILY_OPTIONS, create_incident_frame, get_header_text


def test_format_segment_joins_crossed_keys_unambiguously():
    frame = pl.DataFrame({"a": ["x", "x", "x, y"], "b": ["z", "y, z", "z"], "y": 1.0, "p": 2.0})
    segments = frame.regmetrics.report("y", "p", segments=[["a", "b"]]).scores[1].keys
    labels = {label: format_segment(segments, index) for index, label in enumerate(segments.labels)}
    assert labels == {"x / z": "x, z", "x / y, z": 'x, "y, z"', "x, y / z": '"x, y", z'}


@pytest.fixture(scope="module")
def crossed_report():
    frame = pl.DataFrame({"a": "x", "b": ["u", "v", "v", "w"], "y": [0.0, 1, 2, None], "p": 2.0})
    checks = ["mae<=9 by=a,b min_rows=2", "mae<=0 by=a,b sure=0.95"]
    return frame.regmetrics.report(
        "y", "p", metrics=["mae", "mape", "r2"], segments=[["a", "b"]], ci=0.95, checks=checks
    )


def test_create_notes_uses_the_titles_of_metrics_and_dimensions(crossed_report):
    text = " ".join(create_score_notes(crossed_report) + create_page_notes(crossed_report))
    for expected in ("R² is undefined", "MAPE is infinite", "For MAPE,", "segments of a and b"):
        assert expected in text


def test_check_notes_have_no_option_names_or_stored_labels(crossed_report):
    text = " ".join(note for result in crossed_report.checks for note in result.notes)
    assert "(x, v)" in text
    assert "too few rows" in text
    assert " / " not in text
    assert "min_rows" not in text


def test_format_failure_writes_durations_in_words(tmp_path):
    checks = ["wmape<=0.1 window=14d", "freshness<=1d as_of=2026-07-03"]
    report = create_incident_frame().regmetrics.report(
        "y", "p", checks=checks, history=tmp_path / "history", **DAILY_OPTIONS
    )
    text = get_header_text(report)
    for expected in ("in the 14 days up to", "at most 1 day", "the maximum is 1 day"):
        assert expected in text
