"""The rules that all checks share: scope, severity, missing values, and failing closed."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.checks.results import FailureKind
from frame_metrics.evaluation.missing_values import UndefinedCause
from tests.checks.helpers import ROW_INDEX, SMALL_DATA, make_exact_rows, run_checks

NAN = math.nan


@pytest.mark.parametrize(
    ("text", "expected_failures"),
    [  # kind, model, segment, value, reference, bound
        ("a20>=0.5", []),
        ("a20>=60% predicted=p", [("below_minimum", "p", "all", 0.5, NAN, 0.6)]),
        (
            "mae<=3 by=k predicted=p",
            [("above_maximum", "p", "c", NAN, NAN, 3), ("above_maximum", "p", "b", 5.5, NAN, 3)],
        ),
        ("mae>=0<=9 by=k predicted=p", [("below_minimum", "p", "c", NAN, NAN, 0)]),
        ("mae<=6 by=k min_rows=2", []),
        ("mae<=6 by=k min_rows=3", [("nothing_to_check", "", "", NAN, NAN, NAN)]),
        ("bias>=-1<=4", [("above_maximum", "q", "all", 9.6, NAN, 4)]),
        ("missing_share<=0.1", [("above_maximum", "p", "all", 0.2, NAN, 0.1)]),
        ("n>=5", [("below_minimum", "p", "all", 4, NAN, 5)]),
        ("mae baseline=q", [("worse_than_reference", "p", "all", 3, 2, 0)]),
        ("mae baseline=q max_worsening=50%", []),
        ("a20 baseline=q max_worsening=0.4", [("worse_than_reference", "p", "all", 0.5, 1, 0.4)]),
        ("bias baseline=p", []),
        ("mae baseline=p min_gain=33%", []),
        ("mae baseline=p min_gain=1", []),
        ("mae baseline=p min_gain=40%", [("insufficient_gain", "q", "all", 2, 3, -1.2)]),
    ],
)
def test_evaluate_check_lists_failures_worst_first(in_memory, text, expected_failures):
    check = replace(fm.Check.parse(text), max_missing=1)
    report = run_checks(in_memory.create_frame(SMALL_DATA), [check], ["p", "q"], metrics="rmse")
    assert report.passed == (not expected_failures)
    for failure, expected in zip(report.failures, expected_failures, strict=True):
        assert (failure.kind, failure.predicted, failure.segment) == expected[:3]
        assert failure.metric == check.metric
        numbers = failure.value, failure.reference, failure.bound
        assert numbers == pytest.approx(expected[3:], nan_ok=True)


def test_raise_for_checks_lists_failures():
    frame = pl.DataFrame(SMALL_DATA)
    run_checks(frame, "mae<=99", "q").raise_for_checks()
    with pytest.raises(fm.ChecksFailedError, match=r"q overall: mae is 9\.6; the maximum is 1"):
        run_checks(frame, "mae<=1", "q").raise_for_checks()


def test_evaluate_check_explains_undefined_value():
    report = run_checks(pl.DataFrame(SMALL_DATA), "mae<=9 by=k max_missing=1")
    [failure] = report.failures
    assert (failure.segment, failure.detail) == ("c", UndefinedCause.NO_PREDICTION)


@pytest.mark.slow
@pytest.mark.parametrize("check", ["a20>=0", "mae<=9 by=k", "missing_share<=1"])
def test_evaluate_check_fails_on_empty_input(in_memory, check):
    rows = pl.DataFrame(SMALL_DATA).with_columns(date=pl.date(2026, 1, 1)).clear()
    report = run_checks(in_memory.create_frame(rows), check, time="date", every="1d")
    assert not report.passed
    assert "The check failed" in report.html


@pytest.mark.slow
def test_severity_warn_does_not_fail_report():
    report = run_checks(pl.DataFrame(SMALL_DATA), ["mae<=1 severity=warn", "mae<=99"], "q")
    report.raise_for_checks()
    assert report.passed
    assert report.failures == []
    assert report.verdict == "1 of 2 checks warned"
    assert [(warning.value, warning.bound) for warning in report.warnings] == [(9.6, 1)]
    assert "Warned" in report.html


def test_evaluate_check_skips_baseline_unless_named():
    frame = pl.DataFrame({"y": [10], "p": 11, "naive": 20})
    checks = ["mae<=2", "mae baseline=naive"]
    assert run_checks(frame, checks, ["p", "naive"]).passed
    report = run_checks(frame, [*checks, "mae<=2 predicted=naive"], ["p", "naive"])
    assert [failure.predicted for failure in report.failures] == ["naive"]
    [failure] = run_checks(frame, "mae baseline=naive", "naive").failures
    assert failure.kind is FailureKind.NOTHING_TO_CHECK


def test_max_missing_limits_rows_without_prediction(backend_interface):
    rows = make_exact_rows().with_columns(
        y=pl.when(ROW_INDEX < 50).then("y"), p=pl.when(ROW_INDEX >= 6).then("p")
    )
    report = run_checks(backend_interface.create_frame(rows), ["mae<=1", "mae<=1 max_missing=12%"])
    assert [result.passed for result in report.checks] == [False, True]
    assert [result.missing for result in report.checks] == [0.12, 0.12]
    assert "12.0% of predictions missing" in report.verdict
    [note] = report.checks[1].notes
    assert note.startswith("p: 12.0%")


def test_max_missing_defaults_to_ten_percent():
    rows = make_exact_rows().with_columns(p=pl.when(ROW_INDEX >= 10).then("p"))
    assert run_checks(rows, "mae<=1").passed


def test_max_missing_ignores_rows_without_actual():
    rows = make_exact_rows().with_columns(pl.when(ROW_INDEX < 5).then(pl.col("y", "p")).name.keep())
    assert run_checks(rows, "mae<=1 max_missing_actuals=1").verdict == "The check passed"


@pytest.mark.parametrize(
    ("column", "check", "options"),
    [
        ("q", "mae baseline=q", {}),
        ("q", "relative_mae(baseline=q)<=1", {}),
        ("q", "interval_width(lower=q, upper=p)<=9", {}),
        ("w", "mae<=1", {"weight": "w"}),
        ("p", "mae<=1", {"average_over": "y", "undefined": "drop"}),
        ("p", "mae<=1", {"ci": 0.9}),
    ],
)
def test_max_missing_covers_every_required_column(column, check, options):
    rows = make_exact_rows().with_columns(q=pl.col("q") - 1)
    assert run_checks(rows, check, **options).passed
    sparse_rows = rows.with_columns(pl.when(ROW_INDEX < 5).then(column).alias(column))
    [failure] = run_checks(sparse_rows, check, **options).failures
    assert (failure.kind, failure.value, failure.bound) == ("missing_predictions", 0.95, 0.1)


def test_max_missing_applies_to_weight():
    rows = make_exact_rows().with_columns(
        p=pl.when(ROW_INDEX > 0).then("p"), w=pl.when(ROW_INDEX > 0).then(1).otherwise(99)
    )
    assert [failure.value for failure in run_checks(rows, "mae<=1", weight="w").failures] == [0.5]


def test_max_missing_ignores_columns_of_other_metrics():
    rows = make_exact_rows().with_columns(q=pl.when(ROW_INDEX < 5).then(0))
    assert run_checks(rows, "mae<=1", metrics=["mae", "relative_mae(baseline=q)"]).passed


@pytest.fixture
def four_days():
    return make_exact_rows(4).with_columns(day=pl.date(2026, 1, ROW_INDEX + 1))


def test_evaluate_check_skips_latest_periods_without_actuals(four_days):
    rows = four_days.with_columns(y=pl.when(ROW_INDEX < 2).then("y"))
    [result] = run_checks(rows, "mae<=1 by=day", time="day").checks
    assert result.passed
    assert result.notes == ("without actuals yet: 2026-01-03, 2026-01-04",)


def test_evaluate_check_fails_earlier_period_without_actuals(four_days):
    rows = four_days.with_columns(y=pl.when(ROW_INDEX != 1).then("y"))
    [result] = run_checks(rows, "mae<=1 by=day", time="day").checks
    [failure] = result.failures
    assert (failure.period, failure.detail) == ("2026-01-02", UndefinedCause.NO_ACTUAL)
    assert result.failed_periods == ("2026-01-02",)


@pytest.mark.parametrize(
    ("column", "value", "check"), [("p", -math.inf, "bias<=1"), ("q", math.inf, "mae baseline=q")]
)
def test_evaluate_check_fails_infinite_value(column, value, check):
    infinite_column = pl.when(ROW_INDEX > 0).then(column).otherwise(value).alias(column)
    assert not run_checks(make_exact_rows().with_columns(infinite_column), check).passed


def test_by_uses_bins_only_on_request():
    rows = make_exact_rows().with_columns(
        x=ROW_INDEX + 0.5, p=pl.when(ROW_INDEX != 7).then("p").otherwise(0)
    )
    unbinned = run_checks(rows, "a20>=0.9 by=x", segments="x")
    assert [failure.segment for failure in unbinned.failures] == ["7.5"]
    [binned] = run_checks(rows, "a20>=0.9 by=x", bins={"x": 5}).checks
    assert (binned.tested, binned.failures) == (5, ())


def test_min_rows_notes_skipped_segments():
    rows = make_exact_rows().with_columns(k=ROW_INDEX.clip(0, 60))
    [result] = run_checks(rows, "mae<=1 by=k min_rows=30").checks
    [note] = result.notes
    assert "60 of 61 segments, with 60.0%" in note


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 25))]
)
def test_evaluate_check_still_fails_after_key_casts_and_dropped_predictions(seed):
    generator = np.random.default_rng(seed)
    keys = generator.permutation(np.repeat(np.arange(25), generator.integers(30, 60, 25)))
    row_count = len(keys)
    actual = generator.uniform(50, 150, row_count)
    is_in_bad_segment = keys == generator.integers(25)
    has_large_error = is_in_bad_segment & (np.cumsum(is_in_bad_segment) > 5)
    predicted = actual * np.where(has_large_error, 3, generator.uniform(0.99, 1.01, row_count))
    weights = generator.uniform(1, 2, row_count)
    rows = pl.DataFrame({"k": keys, "y": actual, "p": predicted, "q": actual * 1.1, "w": weights})
    requirement = generator.choice(
        ["a20>=0.9", "wmape<=10%", "medae<=5", "r2>=0.9", "mae baseline=q"]
    )
    check = f"{requirement} by=k min_rows={generator.choice([0, 30])}"
    options = {"weight": generator.choice([None, "w"]), "segments": generator.choice([None, "k"])}
    assert not run_checks(rows, check, **options).passed

    is_filled = pl.Series(generator.random(row_count) < 0.1)
    with_sparse_column = rows.with_columns(old=pl.when(is_filled).then(1.0))
    metrics = ["mae", "relative_mae(baseline=old)"]
    assert not run_checks(with_sparse_column, check, metrics=metrics, **options).passed
    for dtype in (pl.Float64, pl.Float32, pl.String, pl.UInt8, pl.Decimal(9, 1)):
        assert not run_checks(rows.cast({"k": dtype}), check, **options).passed
    is_sampled = is_in_bad_segment & (generator.random(row_count) < 0.8)
    for is_dropped in (has_large_error, is_in_bad_segment, is_sampled):
        incomplete_rows = rows.with_columns(p=pl.when(~pl.Series(is_dropped)).then("p"))
        assert not run_checks(incomplete_rows, check, **options).passed
