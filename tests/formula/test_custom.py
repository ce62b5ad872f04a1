"""Custom metrics written with the public formula functions, and metrics as scikit-learn scorers."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.formula import (
    actual,
    cumulative,
    error,
    history_mean,
    lag,
    largest,
    maximum,
    mean,
    median,
    quantile,
    rank,
    smallest,
    total,
    where,
)
from tests.catalogue import create_sample_frame
from tests.formula.helpers import create_metric
from tests.interfaces import REFERENCE, assert_close

DATA = {"y": [10, 10, 10, None], "p": [12, 9, 10, 3]}


@fm.metric(direction="lower", best=0, unit="actual")
def stock_cost(*, shortage: fm.options.Positive = 3) -> fm.Formula:
    """Cost per row, where a shortage costs more than a surplus."""
    return mean(where(error < 0, -shortage * error, error))


def test_custom_metric_runs_on_every_interface(interface):
    assert_close(interface.compute_values(DATA, stock_cost(shortage=4)), [2])


def test_custom_metric_becomes_a_method_and_a_catalog_entry():
    assert pd.DataFrame(DATA).regmetrics.stock_cost("y", "p", shortage=4) == 2
    assert pl.DataFrame(DATA).select(pl.col("y").regmetrics.stock_cost("p", shortage=4)).item() == 2
    assert fm.catalog().filter(name="stock_cost")["family"].item() == "custom"


def test_custom_metric_has_an_interval_a_check_and_a_description_in_a_report():
    report = create_sample_frame(0).regmetrics.report(
        "y", "p", metrics="stock_cost", checks="stock_cost<=0.1", ci=0.9
    )
    low, value, high = report.table.select("low", "value", "high").row(0)
    assert low < value < high
    assert not report.passed
    assert "a shortage costs more than a surplus" in report.html


def test_custom_metric_validates_annotated_options():
    with pytest.raises(ValueError, match=r"shortage must be .*above 0"):
        stock_cost(shortage=-1)


def test_mean_accepts_aggregates_and_ranks_in_its_row_filter(interface):
    metric = create_metric(mean(error, rows=(rank(actual) > 0.5) & ~(actual < mean(actual))))
    assert_close(interface.compute_values({"y": [1, 2, 3, 4], "p": [9, 9, 4, 7]}, metric), [2])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (total(error - mean(actual, rows=actual > 99)), None),
        (mean(error < mean(actual, rows=actual > 99)), 0),
        (median(lag(actual)), 6.5),
        (largest(maximum(error, smallest(error, rows=actual > 99))), None),
        (total(error / history_mean(actual), rows=actual > 99), 0),
    ],
)
def test_row_expression_handles_undefined_operands(interface, formula, expected):
    data = {"y": [1.0, np.nan, 4, 9, 2], "p": [2, 2, 2, 2, 2], "k": [0] * 5}
    for by in (None, "k"):
        assert_close(interface.compute_values(data, create_metric(formula), by=by), [expected])


def test_weighted_rank_of_cumulative_sum_matches_the_reference(interface):
    metric = create_metric(mean(rank(cumulative(error)) * actual))
    data = create_sample_frame(0, missing_fraction=0.05)
    options = {"by": "k", "weight": "w", "order_by": "t"}
    expected = REFERENCE.compute_values(data, metric, **options)
    assert_close(interface.compute_values(data, metric, **options), expected)


@pytest.mark.parametrize(
    ("name", "build_formula", "message"),
    [
        ("rmse", lambda: mean(error), "built-in"),
        ("evaluate", lambda: mean(error), "is a method"),
        ("no_aggregate", lambda: abs(error), "must return an aggregate"),
        ("python_if", lambda: mean(error if error > 0 else 0), "use where"),
    ],
)
def test_metric_rejects_an_invalid_definition(name, build_formula, message):
    def definition():
        return build_formula()

    definition.__name__ = name
    with pytest.raises((TypeError, ValueError), match=message):
        fm.metric(direction="lower")(definition)()


@pytest.mark.parametrize(
    ("build_formula", "error_type", "message"),
    [
        (lambda: quantile(error, 1.5), ValueError, r"share.*1\.5"),
        (lambda: lag(error, 0), ValueError, "steps"),
        (lambda: lag(error - mean(error)), TypeError, "'mean'"),
        (lambda: mean(mean(error)), TypeError, "row expression"),
        (lambda: mean(error, rows=actual), TypeError, "condition"),
        (lambda: error + "1", TypeError, "'1'"),
    ],
)
def test_formula_function_rejects_an_invalid_argument(build_formula, error_type, message):
    with pytest.raises(error_type, match=message):
        build_formula()


def test_lag_of_a_lag_adds_the_steps():
    assert lag(lag(error, 2), 3) is lag(error, 5)


FEATURES = np.zeros((12, 1))
TARGET = np.tile([10.0, 10, 10, 50], 3)


@pytest.mark.parametrize(
    ("metric", "best_constant", "best_score"),
    [("a20", 10, 0.75), ("mse", 20, -300), ("bias", 20, 0), ("mae", 10, -10)],
)
def test_scorer_is_highest_for_the_best_model(metric, best_constant, best_score):
    dummy = pytest.importorskip("sklearn.dummy")
    model_selection = pytest.importorskip("sklearn.model_selection")
    search = model_selection.GridSearchCV(
        dummy.DummyRegressor(strategy="constant"),
        {"constant": [0, 10, 20, 50]},
        scoring=fm.scorer(metric),
        cv=3,
    )
    search.fit(FEATURES, TARGET)
    assert search.best_params_["constant"] == best_constant
    assert search.best_score_ == best_score


def test_scorer_applies_sample_weight():
    dummy = pytest.importorskip("sklearn.dummy")
    model = dummy.DummyRegressor(strategy="constant", constant=10).fit(FEATURES, TARGET)
    assert fm.scorer("mae")(model, FEATURES, TARGET, sample_weight=TARGET > 10) == -40


def test_scorer_rejects_a_metric_that_needs_another_column():
    with pytest.raises(ValueError, match="'old'"):
        fm.scorer("relative_mae(baseline='old')")
