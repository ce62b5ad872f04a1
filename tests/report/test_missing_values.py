"""Ranking on shared rows, and the causes of undefined values."""

import math
from unittest import mock

import numpy as np
import polars as pl
import pytest

from frame_metrics.evaluation.missing_values import UndefinedCause, UnscoredGroups
from frame_metrics.rendering.notes import create_score_notes
from frame_metrics.rendering.segment_tables import create_model_tables
from frame_metrics.report import builder
from frame_metrics.report.focus import ReportFocus

# The series b and d are constant, so they have no scale and no R².
PANEL = pl.DataFrame(
    {
        "id": np.repeat(list("abcd"), 3),
        "t": [1, 2, 3] * 4,
        "y": [1.0, 2, 4, 5, 5, 5, 1, 3, 4, 7, 7, 7],
        "p": 2.0,
    }
)


def get_best_models(report):
    table = create_model_tables(ReportFocus(report))[-1]
    return [row[0].text for row in table.rows if row[1].is_best]


def count_segment_wins(report):
    return ReportFocus(report).count_segment_wins(report.scores[1])


def test_report_ranks_models_on_shared_rows(backend_interface):
    data = {"y": [10.0] * 4, "partial": [12, 12, None, None], "full": [11, 11, 30, 30], "k": "a"}
    accessor = backend_interface.create_accessor(data)
    report = accessor.report("y", ["partial", "full"], metrics="mae", by="k")
    assert report.overall.get_values("mae").tolist() == [[2, 10.5]]
    assert report.shared_scores[0].get_values("mae").tolist() == [[2, 1]]
    assert get_best_models(report) == ["full"]
    assert count_segment_wins(report) == [0, 1]
    assert "on the 2 rows" in create_model_tables(ReportFocus(report))[1].note
    own_rows_table = create_model_tables(ReportFocus(report))[0]
    assert not any(cell.is_best for row in own_rows_table.rows for cell in row)


def test_report_needs_no_second_scan_for_missing_actuals():
    frame = pl.DataFrame({"y": [1, None], "p": [2, None], "q": 3})
    with mock.patch.object(builder, "score_dimensions", wraps=builder.score_dimensions) as scan:
        report = frame.regmetrics.report("y", ["p", "q"])
    assert scan.call_count == 1
    assert "on the 1 row that" in create_model_tables(ReportFocus(report))[0].note


def test_report_does_not_rank_models_of_different_actuals():
    frame = pl.DataFrame({"y": [1], "z": 100, "p": 2, "q": 200})
    report = frame.regmetrics.report(["y", "z"], ["p", "q"], metrics="mae")
    assert report.shared_scores is None
    assert get_best_models(report) == []


def test_report_does_not_rank_by_coverage_without_a_level():
    frame = pl.DataFrame(
        {"y": [1, 2, 3], "a": 2, "b": 2, "a-hi": 9, "b-hi": 2, "lo": 0, "k": list("xyz")}
    )
    metric = "coverage(lower='lo', upper='{predicted}-hi')"
    report = frame.regmetrics.report("y", ["a", "b"], metrics=metric, by="k")
    assert get_best_models(report) == []
    assert count_segment_wins(report) == [0, 0]
    assert "worst first" not in report.html
    with pytest.raises(ValueError, match="level"):
        frame.regmetrics.report("y", "a", metrics=metric, checks="coverage baseline=b")


def test_report_counts_undefined_values_by_cause(backend_interface):
    rows = [
        ("defined", 1.0, 2.0, 1),
        ("no actual", None, 2.0, 1),
        ("no prediction 1", 1.0, None, 1),
        ("no prediction 2", 1.0, None, 1),
        ("no weight", 1.0, 2.0, None),
        ("zero weight", 1.0, 2.0, 0),
        ("zero actual", 0.0, 2.0, 1),
    ]
    data = pl.DataFrame(rows, ["k", "y", "p", "w"], orient="row")
    report = backend_interface.create_accessor(data).report(
        "y", "p", metrics="wmape", by="k", weight="w"
    )
    assert {count.cause: count.value_count for count in report.undefined} == {
        UndefinedCause.NO_ACTUAL: 1,
        UndefinedCause.NO_PREDICTION: 2,
        UndefinedCause.INCOMPLETE: 1,
        UndefinedCause.NO_WEIGHT: 1,
        UndefinedCause.FORMULA: 1,
    }
    note = create_score_notes(report)[-1]
    assert f"For 2, {UndefinedCause.NO_PREDICTION}." in note
    assert report.metrics["wmape"].get_doc_field("Undefined") in note


def test_report_attributes_an_undefined_value_to_an_infinite_input():
    frame = pl.DataFrame({"y": [1.0, math.inf], "p": 1})
    report = frame.regmetrics.report("y", "p", metrics="wmape")
    assert [count.cause for count in report.undefined] == [UndefinedCause.INFINITE]
    assert report.metrics["wmape"].get_doc_field("Undefined") not in report.html


@pytest.mark.parametrize(
    ("undefined", "expected_causes"), [("keep", [UndefinedCause.NO_SCALE]), ("drop", [])]
)
def test_report_lists_series_without_a_scale(backend_interface, undefined, expected_causes):
    options = {"metrics": ["mae", "mase"], "series": "id", "order_by": "t", "undefined": undefined}
    report = backend_interface.create_accessor(PANEL).report("y", "p", **options)
    is_dropped = undefined == "drop"
    assert report.unscored == [UnscoredGroups("mase", "series", "id", ["b", "d"], 2, 6, is_dropped)]
    assert [count.cause for count in report.undefined] == expected_causes
    note = create_score_notes(report)[-1]
    assert "2 series" in note
    assert "(id: b, d)" in note
    assert ("excluded 6 rows" in note) == is_dropped


@pytest.mark.parametrize(
    ("undefined", "expected_causes"), [("keep", [UndefinedCause.UNDEFINED_GROUP]), ("drop", [])]
)
def test_report_lists_undefined_averaging_groups(undefined, expected_causes):
    report = PANEL.regmetrics.report("y", "p", metrics="r2", average_over="id", undefined=undefined)
    is_dropped = undefined == "drop"
    assert report.unscored == [UnscoredGroups("r2", "member", "id", ["b", "d"], 2, 6, is_dropped)]
    assert [count.cause for count in report.undefined] == expected_causes


def test_check_notes_dropped_series():
    options = {"series": "id", "order_by": "t", "undefined": "drop", "checks": "mase<=9"}
    [result] = PANEL.regmetrics.report("y", "p", metrics="mae", **options).checks
    [note] = result.notes
    assert all(fragment in note for fragment in ("2 series", "6 rows", "b, d"))
