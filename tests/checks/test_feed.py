"""Checks of the input: volume, level, missing periods, missing actuals and freshness."""

import copy
import datetime as dt

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.checks.results import FailureKind
from tests.checks.helpers import ROW_INDEX, make_exact_rows, run_checks
from tests.checks.test_drift import check_drift, make_stable_rows, replace_values
from tests.history.helpers import get_date, make_daily_report, select_days

IS_A = pl.col("k") == "a"
IS_WEEKEND = pl.col("ds").dt.weekday() > 5


@pytest.fixture
def history(tmp_path):
    return fm.History(tmp_path / "runs")


def list_failures(result):
    return [(failure.kind, failure.segment, failure.period) for failure in result.failures]


def remove_actuals(rows, condition):
    return rows.with_columns(y=pl.when(~condition).then("y"))


def test_drift_of_n_fails_surplus_unless_below_min_change(history):
    rows = make_stable_rows()
    rows = pl.concat([rows, select_days(rows, 30, 30).filter(IS_A)[:2]])
    result = check_drift(rows, history, "n drift=28d by=k")
    assert list_failures(result) == [(FailureKind.DRIFT, "a", "2026-07-01")]
    assert check_drift(rows, history, "n drift=28d by=k min_change=25%").passed


@pytest.mark.parametrize(("hour_count", "expected"), [(22, False), (23, True), (25, True)])
def test_drift_of_n_allows_one_hour_of_a_day(history, hour_count, expected):
    rows = pl.concat(
        [make_stable_rows(20, 24), select_days(make_stable_rows(21, hour_count), 20, 20)]
    )
    assert check_drift(rows, history, "n drift=28d by=k").passed == expected


def test_drift_of_n_follows_weekly_pattern(history):
    rows = pl.concat([make_stable_rows(35, 3), make_stable_rows(35, 9).filter(~IS_WEEKEND)])
    history.add(make_daily_report(select_days(rows, 0, 33), by="k"))
    sunday = select_days(rows, 34, 34)
    assert check_drift(sunday, history, "n drift=28d by=k").passed
    assert not check_drift(pl.concat([sunday] * 2), history, "n drift=28d by=k").passed


@pytest.mark.parametrize(("late_count", "expected"), [(3, True), (4, False)])
def test_drift_of_n_waits_three_periods_for_actuals(history, late_count, expected):
    rows = remove_actuals(make_stable_rows(), IS_A & (pl.col("ds") > get_date(30 - late_count)))
    assert check_drift(rows, history, "n drift=28d by=k").passed == expected


@pytest.mark.parametrize("factor", [0.001, 1000])
def test_drift_of_descriptive_metric_is_two_sided(history, factor):
    rows = make_stable_rows(rows_per_segment=1)
    rows = rows.with_columns(y=np.random.default_rng(1).uniform(60, 140, len(rows)))
    result = check_drift(
        replace_values(rows, "b", 30, y=100 * factor), history, "mean_actual drift=28d by=k"
    )
    assert list_failures(result) == [(FailureKind.DRIFT, "b", "2026-07-01")]


def test_drift_of_descriptive_metric_waits_for_partial_actuals(history):
    rows = make_stable_rows().with_columns(y=pl.when(IS_A).then(900.0).otherwise("y"))
    rows = remove_actuals(rows, IS_A & (pl.col("ds") >= get_date(29)))
    assert check_drift(rows, history, "mean_actual drift=28d").passed


def test_drift_fails_missing_period_but_not_usual_weekend(history):
    rows = make_stable_rows(40).filter(~IS_WEEKEND)
    assert check_drift(rows, history, "wmape drift=28d").passed
    result = check_drift(rows.filter(pl.col("ds") != get_date(37)), history, "wmape drift=28d")
    assert list_failures(result) == [(FailureKind.MISSING_PERIOD, "", "2026-07-08")]


def test_drift_accepts_period_that_only_the_history_has(history):
    rows = make_stable_rows()
    history.add(make_daily_report(rows, by="k"))
    assert check_drift(
        select_days(rows, 27, 30).filter(pl.col("ds") != get_date(28)), history
    ).passed


def test_drift_fails_rows_in_renamed_segments(history):
    rows = make_stable_rows()
    new_rows = select_days(rows, 30, 30).filter(IS_A).with_columns(k=pl.lit("A"))
    [failure] = check_drift(pl.concat([rows, new_rows]), history).failures
    assert (failure.kind, failure.value) == (FailureKind.UNCOMPARED_ROWS, 0.25)


def test_drift_lets_intermittent_segment_warm_up_with_history(history):
    assert check_drift(make_stable_rows().filter(~(IS_A & IS_WEEKEND)), history).passed


def test_max_missing_applies_to_absolute_actuals(backend_interface):
    rows = make_exact_rows().with_columns(
        y=pl.when(ROW_INDEX == 0).then(-5049.0).otherwise("y"), p=pl.when(ROW_INDEX > 0).then("p")
    )
    [failure] = run_checks(backend_interface.create_frame(rows), "mae<=1").failures
    assert (failure.kind, failure.value) == (FailureKind.MISSING_PREDICTIONS, 0.5)


@pytest.mark.parametrize("check", ["mae<=1", "mae<=1 totals=q", "mae baseline=q"])
def test_max_missing_actuals_fails_sparse_actuals(check):
    rows = remove_actuals(make_exact_rows(), ROW_INDEX >= 20)
    [failure] = run_checks(rows, check).failures
    assert (failure.kind, failure.value) == (FailureKind.MISSING_ACTUALS, 0.8)
    assert run_checks(rows, f"{check} max_missing_actuals=80%").passed


def test_max_missing_actuals_counts_only_rows_that_are_due():
    rows = make_stable_rows(10)
    future = remove_actuals(rows, pl.col("ds") >= get_date(2))
    assert make_daily_report(future, checks=["mae<=50", "mae<=50 by=k"]).passed
    assert run_checks(future, "mae<=50 by=k", time="ds").passed
    late = remove_actuals(select_days(rows, 0, 2), IS_A & (pl.col("ds") > get_date(0)))
    assert make_daily_report(late, checks="mae<=50 by=k").passed
    overdue = remove_actuals(rows, IS_A & (pl.col("ds") > get_date(0)))
    [failure] = make_daily_report(overdue, checks="mae<=50 by=k").failures
    assert (failure.kind, failure.segment) == (FailureKind.MISSING_ACTUALS, "a")


def test_freshness_measures_from_end_of_latest_scored_period(backend_interface):
    rows = remove_actuals(make_stable_rows(10), IS_A & (pl.col("ds") > get_date(5)))
    checks = ["freshness<=36h as_of=2026-06-12T12:00", "freshness<=2d by=k as_of=2026-06-12"]
    report = make_daily_report(
        backend_interface.create_frame(rows), checks=[*checks, "freshness<=1w"]
    )
    overall, by_segment, from_now = report.checks
    assert overall.passed
    [failure] = by_segment.failures
    assert (failure.segment, failure.value, failure.detail) == ("a", 5, "2026-06-06")
    assert from_now.passed == (dt.date.today() < dt.date(2026, 6, 18))


def test_freshness_covers_segment_that_only_the_history_has(history):
    rows = make_stable_rows(10)
    history.add(make_daily_report(select_days(rows, 0, 4), by="k"))
    check = fm.Check("freshness", max=dt.timedelta(2), by="k", as_of=get_date(10))
    [failure] = check_drift(
        select_days(rows, 9, 9).filter(~IS_A), history, copy.replace(check)
    ).failures
    assert (failure.kind, failure.segment) == (FailureKind.STALE_DATA, "a")


def test_freshness_converts_as_of_to_zone_of_time_column():
    times = pl.col("ds").cast(pl.Datetime).dt.replace_time_zone("Asia/Tokyo")
    rows = make_stable_rows(1).with_columns(times)
    [failure] = make_daily_report(rows, checks="freshness<=1h as_of=2026-06-02T03:00Z").failures
    assert failure.value == 0.5


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("freshness<=2", "must be a duration"),
        ("mae<=2d", "must be a number"),
        ("freshness<=2d drift=28d", "takes no drift"),
        ("freshness<=2d as_of=soon", "as_of must be a time"),
        ("freshness<=2d", "requires time and every"),
        ("mae<=1 as_of=2026-01-01", "only to freshness"),
        ("mae<=1 min_change=5%", "needs drift"),
        ("mae<=1 max_missing_actuals=90", "would mean"),
        ("mae<=1 window=7d", "requires history"),
        ("mae drift=28d window=7d", "needs min or max"),
        ("mae<=1 window=7d sure=95%", "cannot be combined"),
        ("mae<=1 window=2026-01-01..2026-02-01", "must be a duration"),
    ],
)
def test_check_rejects_invalid_period_settings(check, message):
    with pytest.raises(ValueError, match=message):
        run_checks(make_exact_rows(), check)
