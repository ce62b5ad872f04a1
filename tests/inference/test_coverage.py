"""Simulated coverage of 95% intervals, and the false rejection rate of comparisons."""

import numpy as np
import pandas as pd
import pytest

import frame_metrics as fm
from frame_metrics import formula as f
from tests.inference.simulations import (
    design_backtest,
    design_clusters,
    design_independent_rows,
    design_panel,
    design_single_series,
    measure_coverage,
    measure_rejection_rate,
    simulate_runs,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "design",
    [design_independent_rows(300), design_clusters(30, 10)],
    ids=lambda design: design.name,
)
def test_evaluate_has_nominal_coverage_for_rows_and_clusters(design):
    data = simulate_runs(design, run_count=2000)
    coverage = measure_coverage(data, ["a20", "rmse", "mae", "r2", "medae"], **design.options)
    coverage["mae difference"] = 1 - measure_rejection_rate(data, "mae", **design.options)
    for name, fraction in coverage.items():
        assert 0.93 <= fraction <= 0.97, name


@pytest.mark.parametrize(
    "design",
    [
        design_single_series(200, 0.8),
        design_backtest(40, 6),
        design_backtest(5, 12, stride=12),
        design_panel(20, 28),
        design_panel(20, 28, averaged=True),
        design_panel(2, 100, series_fraction=0, correlation=0.5),
    ],
    ids=lambda design: design.name,
)
def test_evaluate_has_nominal_coverage_for_forecasts(design):
    data = simulate_runs(design, run_count=400_000 // len(design.keys["t"]))
    for name, fraction in measure_coverage(data, ["mae", "bias"], **design.options).items():
        assert 0.92 <= fraction <= 0.98, name
    assert measure_rejection_rate(data, "mae", **design.options) <= 0.07


@pytest.mark.parametrize(
    ("design", "target"),
    [
        (design_independent_rows(40), "lognormal"),
        (design_independent_rows(200), "lognormal"),
        (design_single_series(10, 0.5), "normal"),
        (design_single_series(80, 0.93), "normal"),
        (design_backtest(4, 10, series_count=6), "normal"),
    ],
    ids=lambda argument: getattr(argument, "name", argument),
)
def test_evaluate_covers_90_percent_for_heavy_tails_and_long_memory(design, target):
    data = simulate_runs(design, target, run_count=1000)
    coverage = measure_coverage(data, ["a20", "rmse", "bias", "r2"], **design.options)
    for name, fraction in coverage.items():
        assert fraction >= 0.9, name
    assert measure_rejection_rate(data, "rmse", **design.options) <= 0.08


def test_compare_is_conservative_for_tied_medians():
    p, q = np.random.default_rng(0).poisson(1.68, (2, 60_000))  # P(X <= 1) is about 0.5
    data = pd.DataFrame({"y": 0, "p": p, "q": q, "run": np.arange(60_000) // 200})
    assert measure_rejection_rate(data, "medae") <= 0.05
    assert measure_coverage(data, ["medae"])["medae"] >= 0.95


def test_evaluate_includes_the_variance_of_an_in_sample_mase_scale():
    innovations, errors = np.random.default_rng(0).normal(size=(2, 1000, 100))
    y = innovations.cumsum(axis=1).ravel()
    data = pd.DataFrame({"y": y, "p": y + errors.ravel(), "run": np.arange(1000).repeat(100)})
    assert 0.93 <= measure_coverage(data, ["mase"], {"mase": 1})["mase"] <= 0.98


def test_evaluate_has_nominal_coverage_for_multi_pass_custom_metrics():
    formulas = {
        "threshold": f.mean(f.predicted, rows=f.actual > f.quantile(f.actual, 0.7)),
        "nonlinear": f.exp(f.mean(f.log(abs(f.error)))) ** 1.5 / f.arctan(f.std(f.error) / 10),
        "ranked": f.mean(f.rank(f.actual) * f.rank(abs(f.error))),
    }
    metrics = {name: fm.Metric.from_formula(formula) for name, formula in formulas.items()}
    data = simulate_runs(design_independent_rows(200), run_count=500)
    for name, fraction in measure_coverage(data, metrics).items():
        assert 0.92 <= fraction <= 0.98, name
