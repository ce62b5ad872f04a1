"""Formulas that are wide, deep, or exponentially large as trees, on every interface."""

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.formula import error, mean
from frame_metrics.formula.functions import MAX_NESTING_DEPTH
from tests.catalogue import create_sample_frame
from tests.formula.helpers import apply_contraction, apply_softsign, create_metric
from tests.interfaces import INTERFACES, assert_close

DATA = {"y": [1.0, 2.0, None, 4.0], "p": [2.0, 2.5, 3.0, 1.0]}
ERRORS = np.array([1.0, 0.5, -3.0])


def nest_means(depth):
    term = error
    for _ in range(depth - 1):
        term = abs(term - mean(term))
    return mean(term)


def create_quantile_forecast(quantile_count, models=("p",)):
    """Return a frame with quantile columns for each model, the CRPS metric, and its value."""
    levels = (np.arange(quantile_count) + 0.5) / quantile_count
    actuals = np.array([1.0, 2.0, 4.0])
    forecasts = 1 + 2 * levels
    columns = {"y": actuals}
    for model in models:
        columns[model] = actuals
        columns |= {f"{model}_{index}": np.full(3, value) for index, value in enumerate(forecasts)}
    names = [f"{{predicted}}_{index}" for index in range(quantile_count)]
    metric = fm.metrics.crps(columns=names, quantiles=levels.tolist())
    residuals = actuals[:, None] - forecasts
    expected = 2 * np.maximum(levels * residuals, (levels - 1) * residuals).mean()
    return pl.DataFrame(columns), metric, expected


def test_long_sum_is_evaluated(interface):
    metric = create_metric(mean(sum(range(1000), error)))
    assert_close(interface.compute_values(DATA, metric), [ERRORS.mean() + sum(range(1000))])


def test_deep_formula_is_evaluated(interface):
    metric = create_metric(mean(apply_contraction(error, 120)))
    assert_close(interface.compute_values(DATA, metric), [apply_contraction(ERRORS, 120).mean()])


def test_reused_row_expression_is_evaluated_in_linear_size(interface):
    metric = create_metric(mean(apply_softsign(error, 30)))
    assert_close(interface.compute_values(DATA, metric), [apply_softsign(ERRORS, 30).mean()])


def test_reused_aggregate_is_evaluated_in_linear_size(interface):
    metric = create_metric(apply_softsign(mean(error), 30))
    assert_close(interface.compute_values(DATA, metric), [apply_softsign(ERRORS.mean(), 30)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pandas", "polars-lazy", "expression"])
def test_crps_accepts_1000_columns(name):
    frame, metric, expected = create_quantile_forecast(1000)
    interface, _ = INTERFACES[name]
    assert_close(interface.compute_values(frame, metric), [expected])


@pytest.mark.slow
def test_crps_accepts_100_columns_on_every_interface(interface):
    frame, metric, expected = create_quantile_forecast(100)
    assert_close(interface.compute_values(frame, metric), [expected])


@pytest.mark.slow
def test_report_accepts_many_models_with_many_quantiles():
    models = [f"model{index}" for index in range(12)]
    frame, metric, expected = create_quantile_forecast(99, models)
    table = frame.regmetrics.report("y", models, metrics={"crps": metric}).table
    assert_close(table["value"], [expected] * len(models))


@pytest.mark.parametrize(
    "formula",
    [
        mean(apply_contraction(error, 500)),
        mean(sum(range(1000), error)),
        mean(error * 2) + mean(sum(range(40), error)),
    ],
    ids=["deep", "long", "two_aggregates"],
)
def test_large_formula_has_a_confidence_interval(formula):
    table = create_sample_frame(0).regmetrics.evaluate(
        "y", "p", metrics=create_metric(formula), ci=0.9
    )
    assert table["custom_low"].item() <= table["custom"].item() <= table["custom_high"].item()


def test_repeated_squaring_has_a_confidence_interval():
    term = 1 + error * 1e-14
    for _ in range(40):
        term = term**2
    table = create_sample_frame(0).regmetrics.evaluate(
        "y", "p", metrics=create_metric(mean(term)), ci=0.9
    )
    assert table["custom_low"].item() < table["custom"].item() < table["custom_high"].item()


def test_nested_aggregates_are_evaluated_up_to_the_limit(in_memory):
    expected = ERRORS
    for _ in range(MAX_NESTING_DEPTH - 1):
        expected = abs(expected - expected.mean())
    metric = create_metric(nest_means(MAX_NESTING_DEPTH))
    assert_close(in_memory.compute_values(DATA, metric), [expected.mean()])
    with pytest.raises(ValueError, match=f"limit is {MAX_NESTING_DEPTH}"):
        nest_means(MAX_NESTING_DEPTH + 1)


def test_polars_expression_rejects_too_many_stages():
    metric = create_metric(mean(apply_softsign(error, 1000)))
    with pytest.raises(ValueError, match="too deep for a Polars expression"):
        pl.col("y").regmetrics.evaluate("p", metrics=metric)


@pytest.mark.parametrize(
    ("formula", "message"),
    [(mean(apply_softsign(error, 1000)), "stages"), (nest_means(20), "passes")],
    ids=["stages", "passes"],
)
def test_sql_query_rejects_a_formula_beyond_its_limits(formula, message):
    pytest.importorskip("duckdb")
    interface, _ = INTERFACES["duckdb"]
    with pytest.raises(ValueError, match=f"too deep for SQL.*{message}"):
        interface.compute_values(DATA, create_metric(formula))
