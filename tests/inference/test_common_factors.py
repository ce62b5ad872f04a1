"""Paired tests of ratio metrics whose denominator is the same for all models."""

import numpy as np
import pytest

from tests.inference.simulations import (
    design_independent_rows,
    measure_rejection_rate,
    simulate_runs,
)

RATIO_METRICS = ["r2", "wmape", "nrmse", "rrse", "rae", "explained_variance"]


def simulate_lognormal_runs(run_count, row_count=30, noise=0.0):
    """`noise` is the standard deviation of an extra log error of the model p."""
    data = simulate_runs(design_independent_rows(row_count), "lognormal", run_count, seed=5)
    return data.assign(p=data["p"] * np.random.default_rng(0).lognormal(0, noise, len(data)))


def compare_runs(data, metrics):
    return data.regmetrics.compare("y", "p", baseline="q", metrics=metrics, by="run")


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["r2", "wmape", "nrmse"])
def test_compare_keeps_its_level_on_a_lognormal_target(metric):
    assert measure_rejection_rate(simulate_lognormal_runs(2000), metric) < 0.06


@pytest.mark.parametrize("metric", ["r2", "wmape", "nrmse"])
def test_compare_gives_the_p_value_of_rank_models(metric):
    data = simulate_lognormal_runs(20, noise=0.3)
    ranking = data.regmetrics.rank_models("y", ["p", "q"], metric=metric, by="run")
    expected = ranking.groupby("run")["mcs_p_value"].min()
    np.testing.assert_allclose(compare_runs(data, metric)["p_value"], expected, rtol=1e-6)


def test_compare_excludes_zero_from_the_interval_exactly_if_significant():
    table = compare_runs(simulate_lognormal_runs(200, noise=0.4), RATIO_METRICS)
    is_significant = table["p_value"] < 0.05
    assert 0 < is_significant.mean() < 1
    assert is_significant.equals((table["low"] > 0) | (table["high"] < 0))
    assert table["difference"].between(table["low"], table["high"]).all()


def test_compare_gives_identical_models_a_finite_interval():
    data = simulate_lognormal_runs(1)
    table = compare_runs(data.assign(p=data["q"]), RATIO_METRICS)
    np.testing.assert_allclose(table[["low", "high"]], 0, atol=1e-9)
    np.testing.assert_allclose(table["p_value"], 1)
