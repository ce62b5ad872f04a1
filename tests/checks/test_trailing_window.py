"""Checks over several periods: trailing windows, sustained drift, and acknowledged incidents."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.checks.results import FailureKind
from tests.checks.test_drift import check_drift, make_stable_rows, replace_values
from tests.history.helpers import get_date, make_daily_report, make_daily_rows, select_days

EXAMPLE_PATH = Path(__file__).parents[2] / "docs" / "examples" / "txhousing.csv"
DAY_INDEX = (pl.col("ds") - get_date(0)).dt.total_days()


@pytest.fixture
def history(tmp_path):
    return fm.History(tmp_path / "runs")


def scale_errors(rows, factor):
    """Multiply the errors of segment b."""
    return rows.with_columns(p=100 + (pl.col("p") - 100) * pl.when(k="b").then(factor).otherwise(1))


def test_window_equals_scoring_its_rows(history):
    rows = make_daily_rows(12, rows_per_day=200)
    history.add(
        make_daily_report(
            select_days(rows, 0, 10).with_columns(
                p=pl.when(DAY_INDEX < 10).then("p").otherwise(999)
            ),
            by="dept",
        )
    )
    result = check_drift(select_days(rows, 10, 11), history, "rmse<=0 window=7d by=dept")
    expected = select_days(rows, 5, 11).regmetrics.evaluate("y", "p", metrics="rmse", by="dept")
    values = {failure.segment: failure.value for failure in result.failures}
    assert [values[str(dept)] for dept in expected["dept"]] == pytest.approx(
        expected["rmse"].to_list()
    )


def test_window_sums_counts_and_notes_absent_periods(history):
    result = check_drift(make_stable_rows(3), history, "n>=100 window=7d")
    assert (result.failures[0].value, len(result.notes)) == (90, 1)


def test_window_fails_missing_predictions_of_stored_periods(history):
    rows = make_stable_rows(7).with_columns(p=pl.when(DAY_INDEX > 1).then("p"))
    history.add(make_daily_report(select_days(rows, 0, 5)))
    [failure] = check_drift(select_days(rows, 6, 6), history, "wmape<=50% window=7d").failures
    assert (failure.kind, failure.value) == (FailureKind.MISSING_PREDICTIONS, 2 / 7)


def test_window_rejects_metric_that_does_not_merge(history):
    with pytest.raises(ValueError, match="cannot be merged"):
        check_drift(make_stable_rows(3), history, "medae<=1 window=7d")


def test_drift_fails_small_sustained_shift_until_it_ends(history):
    rows = make_stable_rows(52)
    shifted = scale_errors(rows, pl.when(DAY_INDEX >= 40).then(1.12).otherwise(1))
    history.add(make_daily_report(select_days(shifted, 0, 50), by="k"))
    [failure] = check_drift(
        replace_values(select_days(rows, 51, 51), "b", 51, p=133), history
    ).failures
    assert (failure.kind, failure.segment) == (FailureKind.SUSTAINED_DRIFT, "b")
    assert abs(np.datetime64(failure.onset) - np.datetime64(get_date(40))) <= np.timedelta64(2, "D")
    assert check_drift(replace_values(select_days(rows, 51, 51), "b", 51, p=130), history).passed


def test_drift_dates_onset_of_jump(history):
    rows = scale_errors(make_stable_rows(33), pl.when(DAY_INDEX >= 30).then(3).otherwise(1))
    assert [failure.onset for failure in check_drift(rows, history).failures] == ["2026-07-01"] * 3


def test_drift_dates_abrupt_jump_that_follows_small_shift(history):
    rows = scale_errors(make_stable_rows(46), pl.when(DAY_INDEX >= 40).then(1.1).otherwise(1))
    history.add(make_daily_report(select_days(rows, 0, 44), by="k"))
    [failure] = check_drift(scale_errors(select_days(rows, 45, 45), 9), history).failures
    assert failure.onset == failure.period


def test_acknowledged_incident_neither_fails_nor_enters_references(history):
    rows = make_stable_rows(47)
    faulty = scale_errors(rows, pl.when(DAY_INDEX.is_between(30, 45)).then(3).otherwise(1))
    history.add(make_daily_report(select_days(faulty, 0, 45), by="k"))
    checks = ["wmape drift=28d by=k", "wmape<=40% window=7d by=k"]

    def list_outcomes(run):
        report = make_daily_report(select_days(run, 45, 46), history=history, checks=checks)
        return [result.outcome for result in report.checks]

    assert list_outcomes(faulty) == ["failed", "failed"]
    history.acknowledge(get_date(30), get_date(45), segment={"k": "b"})
    assert list_outcomes(faulty) == ["passed", "passed"]
    assert list_outcomes(replace_values(faulty, "b", 46, p=190)) == ["failed", "failed"]


def test_acknowledged_level_becomes_reference(history):
    rows = scale_errors(make_stable_rows(34), pl.when(DAY_INDEX >= 30).then(2).otherwise(1))
    history.add(make_daily_report(select_days(rows, 0, 32), by="k"))
    last_day = select_days(rows, 33, 33)
    assert not check_drift(last_day, history).passed
    history.acknowledge(get_date(30), segment={"k": "b"}, new_level=True)
    assert check_drift(last_day, history).passed
    [failure] = check_drift(scale_errors(last_day, 2), history).failures
    assert failure.reference == pytest.approx(0.6, abs=0.05)


def test_acknowledged_missing_period_passes(history):
    rows = make_stable_rows(33).filter(DAY_INDEX != 31)
    history.add(make_daily_report(select_days(rows, 0, 29), by="k"))
    assert not check_drift(select_days(rows, 30, 32), history).passed
    history.acknowledge(get_date(31))
    assert check_drift(select_days(rows, 30, 32), history).passed


@pytest.mark.slow
def test_drift_rarely_fails_seasonal_data(history):
    sales = pl.read_csv(EXAMPLE_PATH, try_parse_dates=True).sort("city", "month")
    sales = sales.with_columns(p=pl.col("sales").shift(1).over("city"))  # a seasonal bias
    checks = ["pbias drift=12mo", "wmape drift=12mo", "mean_actual drift=12mo"]
    report = sales.drop_nulls(["sales", "p"]).regmetrics.report(
        "sales", "p", time="month", every="1mo", history=history, checks=checks
    )
    for result in report.checks:
        assert result.is_evaluated
        assert len(result.failed_periods) <= 3
