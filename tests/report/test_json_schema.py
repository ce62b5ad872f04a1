"""Reading and writing each version of the report's JSON format."""

import datetime as dt
import json
from decimal import Decimal
from pathlib import Path

import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.evaluation.missing_values import UndefinedCause, UndefinedCount
from tests.catalogue import create_sample_frame
from tests.report.helpers import create_non_finite_report, get_header_text


def get_fixture_path(version):
    return Path(__file__).with_name(f"report_v{version}.json")


def render_markdown(report, directory):
    return report.write(directory / "report.md").read_text("utf-8")


def assert_json_contains(actual, expected):
    """Assert that `actual` equals `expected`, except that its objects may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_json_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_json_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_json_round_trips_non_finite_values_in_strict_json(tmp_path):
    report = create_non_finite_report()
    path = report.write(tmp_path / "report.json")
    document = json.loads(path.read_bytes(), parse_constant=pytest.fail)
    assert [row["value"] for row in document["table"][2:4]] == ["Infinity", None]
    restored = fm.read_report(path)
    pd.testing.assert_frame_equal(restored.table, report.table, check_exact=True)
    assert restored.write(tmp_path / "copy.json").read_bytes() == path.read_bytes()
    assert "Nightly" in restored.html


def test_json_round_trips_options_findings_and_checks(tmp_path):
    data = create_sample_frame(0, 2000, missing_fraction=0.02).with_columns(
        p=pl.when(pl.col("k") == 2).then(pl.col("y") * 3).otherwise("p"), first=pl.col("t") == 0
    )
    options = {"metrics": ["mae", "r2"], "segments": ["k", "first"], "ci": 0.9, "weight": "w"}
    report = data.regmetrics.report("y", ["p", "q"], checks="mae<=0 severity=warn", **options)
    restored = fm.read_report(report.write(tmp_path / "report.json"))
    assert report.findings.differences.shown
    assert report.undefined
    assert report.checks[0].notes
    for name in ("findings", "undefined", "checks", "options"):
        assert getattr(restored, name) == getattr(report, name)
    assert restored.options["weight"] == "w"
    shared_row_count = report.shared_scores[0].scored_counts[0, 0]
    assert restored.shared_scores[0].scored_counts[0, 0] == shared_row_count < 2000
    assert render_markdown(restored, tmp_path) == render_markdown(report, tmp_path)


@pytest.mark.parametrize(
    "values",
    [
        [dt.date(2026, 1, 1), dt.date(2026, 2, 1), None],
        [dt.datetime(2026, 1, 1, hour, tzinfo=dt.UTC) for hour in range(3)],
        [dt.timedelta(hours=hours) for hours in range(3)],
        [Decimal(1), Decimal(2), Decimal(3)],
        [1.5, float("inf"), None],
        [True, False, None],
        ["a / b", "\x1b", "(1, 2]"],
    ],
)
def test_json_round_trips_typed_keys_and_metric_options(values, tmp_path):
    frame = pl.DataFrame({"y": [1.0, 2, 3], "p": [9.0, 2, 5], "k": values})
    segments = ["k", ("k", fm.bins("y", [1.5]))]
    report = frame.regmetrics.report("y", "p", metrics="pinball(quantile=0.9)", segments=segments)
    restored = fm.read_report(report.write(tmp_path / "report.json"))
    assert restored.to_json() == report.to_json()
    markdown = render_markdown(restored, tmp_path)
    assert markdown == render_markdown(report, tmp_path)
    assert "Pinball (quantile 0.9)" in markdown
    assert "up to 1.5" in markdown


def test_read_report_shows_labels_unchanged_without_typed_keys(tmp_path):
    frame = pl.DataFrame({"y": [1.0, 2], "p": 5, "ds": [dt.date(2026, 1, 1), dt.date(2026, 1, 2)]})
    check = fm.Check("mae", max=0, by=fm.bins("y", [1.5]))
    report = frame.regmetrics.report("y", "p", checks=check, time="ds", every="1d")
    document = json.loads(report.to_json())
    for dimension in document["dimensions"]:
        del dimension["keys"], dimension["totals"]
    path = tmp_path / "report.json"
    path.write_text(json.dumps(document))
    text = get_header_text(fm.read_report(path))
    assert "y (bins) (1.5, inf]" in text
    assert "2026-01-01 to 2026-01-02" in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "frame-metrics report", "format_version": 3}', "format 3"),
        ('{"format": "frame-metrics report", "format_version": 2}', "not a valid"),
        ("[1", "not a valid"),
    ],
)
def test_read_report_rejects_invalid_files(text, message, tmp_path):
    path = tmp_path / "report.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        fm.read_report(path)


def test_read_report_reads_format_1():
    report = fm.read_report(get_fixture_path(1))
    pd.testing.assert_frame_equal(report.table, create_non_finite_report().table)
    assert (report.title, report.passed) == ("Nightly", False)
    failures = [(failure.segment, failure.bound) for failure in report.failures]
    assert failures == [("(missing)", 0.5), ("zero", 0.5)]
    assert "p in k zero: MAPE is inf; the maximum is 0.5" in get_header_text(report)


def test_read_report_reads_format_2():
    report = fm.read_report(get_fixture_path(2))
    assert (report.options["weight"], report.ci, report.passed) == ("w", 0.9, True)
    assert report.overall.get_values("wmape")[0] == pytest.approx([0.1, 0.3])
    assert report.shared_scores[0].scored_counts.tolist() == [[38, 38]]
    assert report.undefined == [UndefinedCount("mase", UndefinedCause.NO_SCALE, 4)]
    assert report.unscored[0].names == ["flat"]
    assert (report.checks[0].outcome, report.checks[0].missing) == ("warned", 0.05)
    assert report.findings.differences.shown[0].winner == "p"
    assert "on the 38 rows that every model predicted" in report.html


@pytest.mark.parametrize("version", [1, 2])
def test_to_json_reproduces_every_key_and_value_of_a_stored_file(version):
    path = get_fixture_path(version)
    expected = json.loads(path.read_bytes()) | {"format_version": 2}
    assert_json_contains(json.loads(fm.read_report(path).to_json()), expected)
