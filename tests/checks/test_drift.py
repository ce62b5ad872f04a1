"""Drift checks: changes in value, warm-up, late actuals, and new or vanished segments."""

from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.checks.results import FailureKind
from frame_metrics.cli.commands import run_command
from frame_metrics.evaluation.missing_values import UndefinedCause
from tests.history.helpers import get_date, make_daily_report, make_daily_rows, select_days

CHECK = "wmape drift=28d by=k"


def make_stable_rows(day_count=31, rows_per_segment=10):
    """Return segments a, b and c, with errors of about 30% that vary by 5% from day to day."""
    generator = np.random.default_rng(0)
    cells = [
        (get_date(day_index), segment, 0.3 * generator.normal(1, 0.05))
        for day_index in range(day_count)
        for segment in "abc"
    ]
    frame = pl.DataFrame(cells, ["ds", "k", "error"], orient="row")
    return pl.concat([frame] * rows_per_segment).with_columns(
        y=100.0, p=100 + 100 * pl.col("error")
    )


def replace_values(frame, segment, day_index, **columns):
    is_selected = (pl.col("k") == segment) & (pl.col("ds") == get_date(day_index))
    return frame.with_columns(
        pl.when(is_selected).then(value).otherwise(name).alias(name)
        for name, value in columns.items()
    )


def check_drift(rows, history, check=CHECK, **options):
    [result] = make_daily_report(rows, history=history, checks=check, **options).checks
    return result


@pytest.fixture
def history(tmp_path):
    return fm.History(tmp_path / "runs")


@pytest.fixture(scope="module")
def stable_history(tmp_path_factory):
    """The days 0 to 29 of the stable rows. Tests only read it."""
    history = fm.History(tmp_path_factory.mktemp("runs"))
    history.add(make_daily_report(make_stable_rows(30), by="k", metrics=["wmape", "pbias"]))
    return history


@pytest.fixture
def next_day():
    """The day 30 of the stable rows, 2026-07-01."""
    return select_days(make_stable_rows(), 30, 30)


def test_drift_passes_stable_period(backend_interface, stable_history, next_day):
    result = check_drift(backend_interface.create_frame(next_day), stable_history)
    assert (result.failures, result.missing, result.notes, result.failed_periods) == ((), 0, (), ())


def test_drift_fails_doubled_error_in_first_period(backend_interface, stable_history, next_day):
    rows = backend_interface.create_frame(replace_values(next_day, "b", 30, p=160))
    result = check_drift(rows, stable_history)
    [failure] = result.failures
    assert (failure.kind, failure.predicted, failure.segment) == (FailureKind.DRIFT, "p", "b")
    assert failure.value == pytest.approx(0.6)
    assert failure.reference == pytest.approx(0.3, abs=0.01)
    assert 0.32 < failure.bound < 0.39
    assert result.failed_periods == (failure.period,) == ("2026-07-01",)


def test_drift_fails_only_worsening(stable_history, next_day):
    exact_rows = replace_values(next_day, "b", 30, p=100)
    bias_check = "pbias drift=28d by=k"
    assert check_drift(exact_rows, stable_history).passed
    assert check_drift(exact_rows, stable_history, bias_check).passed
    assert not check_drift(
        replace_values(next_day, "b", 30, p=50), stable_history, bias_check
    ).passed


def test_drift_compares_each_period_with_its_own_window(history):
    result = check_drift(replace_values(make_stable_rows(40), "c", 33, p=170), history)
    assert result.failed_periods == ("2026-07-04",)
    assert "in 14 of 40 periods" in result.notes[0]


def test_drift_ignores_stored_periods_that_the_run_replaces(history):
    history.add(make_daily_report(make_stable_rows(30).with_columns(p=900), by="k"))
    assert not check_drift(replace_values(make_stable_rows(30), "a", 29, p=160), history).passed


@pytest.mark.slow
def test_fixed_window_detects_level_shift_that_trailing_window_absorbed(history):
    rows = make_stable_rows(80).with_columns(p=pl.col("p") + 20 * (pl.col("ds") >= get_date(28)))
    history.add(make_daily_report(select_days(rows, 0, 78), by="k"))
    last_day = select_days(rows, 79, 79)
    assert check_drift(last_day, history).passed
    assert not check_drift(last_day, history, "wmape drift=2026-06-01..2026-06-28 by=k").passed


def test_fixed_window_fails_once_it_cannot_fill(history, stable_history, next_day):
    check = "wmape drift=2025-06-01..2025-06-28"
    assert check_drift(next_day, history, check).outcome == "not evaluated"
    [failure] = check_drift(next_day, stable_history, check).failures
    assert (failure.kind, failure.bound) == (FailureKind.INSUFFICIENT_HISTORY, 14)


def test_fixed_window_may_span_millions_of_periods(history, next_day):
    rows = next_day.cast({"ds": pl.Datetime})
    result = check_drift(rows, history, "wmape drift=0001-01-01..9999-01-01", every="1h")
    assert result.outcome == "not evaluated"


def test_drift_is_not_evaluated_during_warm_up(history, next_day, tmp_path):
    report = make_daily_report(next_day, history=history, checks=[CHECK, "n>=1"])
    result = report.checks[0]
    assert (report.passed, result.passed, result.outcome) == (True, False, "not evaluated")
    assert report.verdict == "1 of 2 checks passed; 1 was not evaluated"
    assert fm.read_report(report.write(tmp_path / "a.json")).verdict == report.verdict
    [suite] = ElementTree.parse(report.write(tmp_path / "a.xml")).getroot()
    assert suite.get("skipped") == "1"
    assert [case.find("skipped") is not None for case in suite] == [True, False]
    [note] = result.notes
    assert "14 periods are needed" in note


def test_drift_passes_new_segment_with_note(stable_history, next_day):
    new_segment = next_day[:1].with_columns(k=pl.lit("new"), p=999.0)
    result = check_drift(pl.concat([next_day, new_segment]), stable_history)
    assert result.passed
    assert result.notes[0].endswith(": new")


def test_drift_fails_vanished_segment_but_not_weekly_absence(history):
    is_closed = (pl.col("k") == "a") & (pl.col("ds").dt.weekday() == 7)
    has_vanished = (pl.col("k") == "b") & (pl.col("ds") >= get_date(33))
    rows = make_stable_rows(40).filter(~is_closed, ~has_vanished)
    history.add(make_daily_report(select_days(rows, 0, 32), by="k"))
    for day_index in (33, 34):  # a Saturday and a Sunday
        report = make_daily_report(
            select_days(rows, day_index, day_index), history=history, checks=CHECK
        )
        history.add(report)
        [failure] = report.failures
        assert (failure.kind, failure.segment) == (FailureKind.MISSING_SEGMENT, "b")
        assert failure.period == str(get_date(day_index))


def test_drift_fails_undefined_value(stable_history, next_day):
    [failure] = check_drift(replace_values(next_day, "a", 30, y=0), stable_history).failures
    assert (failure.kind, failure.period) == (FailureKind.UNDEFINED_VALUE, "2026-07-01")


def test_drift_fails_renamed_model(stable_history, next_day):
    [failure] = check_drift(next_day.rename({"p": "q"}), stable_history, predicted="q").failures
    assert (failure.kind, failure.predicted) == (FailureKind.INCOMPATIBLE_REFERENCE, "q")
    assert "model p" in failure.detail


def test_drift_fails_if_nothing_can_be_compared(stable_history, next_day):
    assert not check_drift(next_day.with_columns(y=None), stable_history).passed
    assert not check_drift(next_day.clear(), stable_history).passed
    two_rows_per_period = select_days(make_stable_rows(32, rows_per_segment=2), 30, 31)
    [failure] = check_drift(two_rows_per_period, stable_history, f"{CHECK} min_rows=3").failures
    assert failure.kind is FailureKind.NOTHING_TO_CHECK


def test_drift_applies_max_missing_to_each_period(stable_history):
    has_prediction = (pl.col("ds") < get_date(39)) | (pl.int_range(pl.len()) < 600)
    rows = make_stable_rows(40).with_columns(p=pl.when(has_prediction).then("p"))
    failure = check_drift(rows, stable_history).failures[0]
    assert (failure.kind, failure.period, failure.value) == (
        "missing_predictions",
        "2026-07-10",
        0.5,
    )


def test_drift_skips_latest_period_without_actuals(stable_history):
    rows = select_days(make_stable_rows(32), 30, 31)
    rows = rows.with_columns(y=pl.when(pl.col("ds") == get_date(30)).then("y"))
    result = check_drift(rows, stable_history)
    assert result.passed
    assert result.notes == ("without actuals yet: 2026-07-02",)


def test_drift_allows_three_periods_of_late_actuals_in_a_segment(history):
    has_actual = (pl.col("k") != "a") | (pl.col("ds") < get_date(30))
    rows = make_stable_rows(34).with_columns(y=pl.when(has_actual).then("y"))
    history.add(make_daily_report(select_days(rows, 0, 31), by="k"))
    third_report = make_daily_report(select_days(rows, 32, 32), history=history, checks=CHECK)
    assert third_report.passed
    assert third_report.checks[0].notes == ("without actuals yet: a",)
    history.add(third_report)
    [failure] = check_drift(select_days(rows, 33, 33), history).failures
    assert (failure.kind, failure.period) == (FailureKind.UNDEFINED_VALUE, "2026-07-04")
    assert failure.detail == UndefinedCause.NO_ACTUAL


def test_drift_widens_limits_for_fewer_rows(stable_history, next_day):
    rows = replace_values(next_day, "a", 30, p=142)
    assert not check_drift(rows, stable_history).passed
    assert check_drift(rows[:3], stable_history).passed


def test_drift_allows_binomial_noise_in_a_constant_share(history):
    rows = make_stable_rows(rows_per_segment=100).with_columns(p=100.0)
    history.add(make_daily_report(select_days(rows, 0, 29), metrics="a20"))
    for error_count, expected in ((2, True), (30, False)):
        has_error = pl.int_range(pl.len()) < error_count
        last_day = select_days(rows, 30, 30).with_columns(p=100 + 50 * has_error)
        assert check_drift(last_day, history, "a20 drift=28d").passed == expected


def test_drift_of_n_fails_drop_in_volume(stable_history, next_day):
    assert check_drift(next_day, stable_history, "n drift=28d").passed
    assert not check_drift(next_day[:15], stable_history, "n drift=28d").passed


def test_drift_applies_max_missing_to_rows_without_time(stable_history, next_day):
    undated = next_day.with_columns(ds=pl.lit(None, pl.Date), p=900.0)
    assert check_drift(pl.concat([next_day, undated[:1]]), stable_history).passed
    [failure] = check_drift(pl.concat([next_day, undated]), stable_history).failures
    assert (failure.kind, failure.value, failure.bound) == (FailureKind.MISSING_TIMES, 0.5, 0.1)


@pytest.mark.parametrize(
    ("check", "options", "message"),
    [
        (CHECK, {"history": None}, "requires history"),
        (CHECK, {"every": None}, "time and every"),
        ("wmape drift=soon", {}, "drift must be a duration"),
        ("wmape drift=3d", {}, "5 periods or more"),
        ("wmape drift=2026-07-01..2026-06-01", {}, "no period"),
        ("wmape drift=28d by=ds", {}, "by ds"),
        ("wmape drift=28d by=bins(p,3)", {}, "no quantile bins"),
        ("coverage(lower=y, upper=p) drift=28d", {}, "level"),
    ],
)
def test_drift_rejects_invalid_settings(history, check, options, message):
    with pytest.raises(ValueError, match=message):
        make_daily_report(make_stable_rows(2), checks=check, **{"history": history} | options)


@pytest.mark.slow
def test_command_checks_drift_and_then_adds_run(tmp_path, capsys):
    config_path = tmp_path / "job.toml"
    config_path.write_text(
        "inputs = ['in.parquet']\nactual = 'y'\npredicted = 'q'\ntime = 'ds'\nevery = '1d'\n"
        "history = 'runs'\nchecks = [{ metric = 'mae', drift = '14d', by = 'state' }]"
    )

    def run_report(rows, *arguments):
        rows.write_parquet(tmp_path / "in.parquet")
        return run_command(["report", "--config", str(config_path), *arguments])

    rows = make_daily_rows(16, rows_per_day=300)
    last_day = select_days(rows, 15, 15)
    assert run_report(select_days(rows, 0, 14)) == 0
    assert run_report(last_day.with_columns(pl.col("q") + 9)) == 1
    assert "in 16 Jun 2026, against a usual" in capsys.readouterr().out
    timeline = fm.History(tmp_path / "runs").report().timeline
    assert timeline.failed_checks == {timeline.periods[15]: ["mae no drift from 14d in each state"]}
    assert run_report(last_day[1:]) == 2
    assert run_report(last_day[1:], "--overwrite-history") == 0
