"""`History.explain`: the decomposition of a change into mix and rate effects."""

import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.metrics.registry import Metric
from tests.history.helpers import get_date, make_daily_report, make_daily_rows
from tests.interfaces import assert_close


@pytest.mark.parametrize("metric", ["wmape", "mae", "rmse", "pbias", "a20", "sae"])
def test_explain_effects_sum_to_overall_change(history, metric):
    is_in_window = pl.col("ds") >= get_date(7)
    department = pl.col("dept")
    # In the window, department 8 appears, 9 vanishes, and the actuals of 10 become zero.
    rows = (
        make_daily_rows(10)
        .filter((department != 8) | is_in_window, (department != 9) | ~is_in_window)
        .with_columns(y=pl.when((department == 10) & is_in_window).then(0).otherwise("y"))
    )
    options = {"metrics": metric, "weight": "w"}
    history.add(make_daily_report(rows, ["p", "q"], by="dept", **options))
    change = history.explain(metric, by="dept", last="3d", against="1w")
    before = rows.filter(~is_in_window).regmetrics.evaluate("y", ["p", "q"], **options)[metric]
    after = rows.filter(is_in_window).regmetrics.evaluate("y", ["p", "q"], **options)[metric]
    assert change["dept"].tolist() == [8, 8, 9, 9, 10, 10, 11, 11]
    assert_close(
        (change["mix"] + change["rate"]).groupby(change["predicted"]).sum(), after - before
    )
    assert_close(change["rate"][:4], [0] * 4)  # a segment in only one window has only a mix effect


@pytest.fixture
def three_days():
    """From day 0 to 1 only the shares change, and from day 1 to 2 only the error of "easy"."""
    return pl.DataFrame(
        [
            (get_date(0), "easy", 80, 88),
            (get_date(0), "hard", 20, 30),
            (get_date(1), "easy", 40, 44),
            (get_date(1), "hard", 60, 90),
            (get_date(2), "easy", 40, 48),
            (get_date(2), "hard", 60, 90),
        ],
        ["ds", "k", "y", "p"],
        orient="row",
    )


def test_explain_attributes_changed_shares_to_mix(history, three_days):
    history.add(make_daily_report(three_days, by="k"))
    change = history.explain("wmape", by="k", last="1d", end=get_date(1), against="1d")
    assert_close(change["share_before"], [0.8, 0.2])
    assert_close(change["share"], [0.4, 0.6])
    assert_close(change["mix"], [0.064, 0.096])
    assert_close(change["rate"], [0, 0])


def test_explain_attributes_changed_values_to_rate(history, three_days):
    history.add(make_daily_report(three_days, by="k"))
    change = history.explain("wmape", by="k", last="1d", against="2026-06-02..2026-06-02")
    assert_close(change["value"], [0.2, 0.5])
    assert_close(change["mix"], [0, 0])
    assert_close(change["rate"], [0.04, 0])


def test_explain_handles_formula_deeper_than_recursion_limit(history, three_days):
    formula = fm.metrics.wmape().formula
    for _ in range(1500):
        formula = formula + 1
    metrics = {"deep": Metric.from_formula(formula)}
    history.add(make_daily_report(three_days, by="k", metrics=metrics))
    change = history.explain("deep", by="k", last="1d", against="1d")
    assert_close(change["rate"], [0.04, 0], atol=1e-9)


def test_explain_rejects_metric_that_is_not_a_ratio_of_sums(history, three_days):
    history.add(make_daily_report(three_days, by="k", metrics="r2"))
    with pytest.raises(ValueError, match="'r2' cannot be decomposed"):
        history.explain("r2", by="k", last="1d", against="1d")


def test_explain_rejects_reference_window_without_periods(history, three_days):
    history.add(make_daily_report(three_days, by="k"))
    with pytest.raises(ValueError, match="no wmape by k in against=1d"):
        history.explain("wmape", by="k", last="3d", against="1d")
