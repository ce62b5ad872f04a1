"""Checks against a baseline model and against a previous report."""

from pathlib import Path

import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.checks.results import FailureKind
from tests.checks.helpers import ROW_INDEX, make_exact_rows, run_checks

FORMAT_1_REPORT = Path(__file__).parents[1] / "report" / "report_v1.json"


def test_min_gain_fails_against_exact_baseline():
    [failure] = run_checks(make_exact_rows(), "mae baseline=q min_gain=10%").failures
    assert (failure.kind, failure.reference_name) == (FailureKind.INSUFFICIENT_GAIN, "q")


@pytest.fixture
def previous_rows(tmp_path, monkeypatch):
    """Rows whose report is in last.json, in the working directory."""
    monkeypatch.chdir(tmp_path)
    rows = make_exact_rows(6).with_columns(k=pl.Series(list("aabbcc")), p=pl.col("y") + 1)
    metrics = {"error": "mae", "mape": "mape(zeros=drop)"}
    run_checks(rows, [], ["p", "q"], metrics=metrics, by="k").write("last.json")
    return rows


def test_previous_fails_worsened_segment_and_notes_new_one(previous_rows):
    rows = previous_rows.with_columns(
        p=pl.col("y") + pl.Series([1.0, 3, 1, 1.5, 1, 99]), k=pl.Series([*"aabbc", "d"])
    )
    check = "mae by=k previous=last.json max_worsening=0.5"
    uncompared, _ = run_checks(rows, check).failures
    assert (uncompared.kind, uncompared.value) == (FailureKind.UNCOMPARED_ROWS, 1 / 6)
    [result] = run_checks(rows, f"{check} max_missing=20%").checks
    [failure] = result.failures
    assert (failure.segment, failure.value, failure.reference, failure.bound) == ("a", 2, 1, 0.5)
    assert result.notes == ("new, so not compared: d",)
    assert result.tested == 3


def test_write_does_not_overwrite_previous_report(previous_rows):
    with pytest.raises(ValueError, match="also an input"):
        run_checks(previous_rows, "mae previous=last.json").write("last.json")


@pytest.mark.parametrize(
    ("check", "options", "model", "detail"),
    [
        ("mae", {"predicted": ["p", "w"]}, "w", "its models are p, q"),
        ("mae", {"weight": "w"}, "", "weight was None and is 'w'"),
        ("mae", {"average_over": "k"}, "", "average_over was None and is ['k']"),
        ("medae", {}, "", "it has no medae"),
        ("mape", {}, "", "it has no mape, only mape(zeros='drop')"),
        ("mae by=w", {}, "", "it has no scores by w"),
    ],
)
def test_previous_fails_if_incompatible(previous_rows, check, options, model, detail):
    [failure] = run_checks(previous_rows, f"{check} previous=last.json", **options).failures
    assert failure.kind is FailureKind.INCOMPATIBLE_REFERENCE
    assert (failure.predicted, failure.detail) == (model, detail)


def test_previous_fails_if_actual_column_changed(previous_rows):
    [failure] = previous_rows.regmetrics.report("q", "p", checks="mae previous=last.json").failures
    assert failure.detail == "actual was 'y' and is 'q'"


def test_previous_ignores_options_that_do_not_affect_metric(previous_rows):
    options = {"series": "k", "order_by": "y", "engine": "numpy"}
    assert run_checks(previous_rows, "mae previous=last.json", **options).passed


def test_previous_fails_vanished_segment_unless_below_min_rows(previous_rows):
    check = "mae previous=last.json by=k"
    [failure] = run_checks(previous_rows[:4], check).failures
    assert (failure.kind, failure.predicted, failure.segment) == ("missing_segment", "p", "c")
    assert run_checks(pl.concat([previous_rows[:4]] * 2), f"{check} min_rows=3").passed


def test_previous_allows_only_earliest_periods_to_vanish(tmp_path):
    rows = make_exact_rows(4).with_columns(day=pl.date(2026, 1, ROW_INDEX + 1))
    path = run_checks(rows, [], time="day").write(tmp_path / "a.json")
    check = fm.Check("mae", by="day", previous=path)
    assert run_checks(rows[1:], check, time="day").passed
    assert run_checks(rows[:3], check, time="day").checks[0].failed_periods == ("2026-01-04",)


def test_previous_fails_non_finite_reference_of_format_1():
    rows = pl.DataFrame({"y": 1, "p": 1, "k": ["zero", "é", None]})
    [result] = run_checks(rows, fm.Check("mape", by="k", previous=FORMAT_1_REPORT)).checks
    assert {(failure.segment, failure.kind) for failure in result.failures} == {
        ("zero", FailureKind.NON_FINITE_COMPARISON),
        ("(missing)", FailureKind.NON_FINITE_COMPARISON),
    }
    assert "format 1" in result.notes[0]
