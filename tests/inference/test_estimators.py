"""The variance estimators and distributions, against their textbook definitions."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from frame_metrics.backends.dispatch import create_backend
from frame_metrics.engines.state import GroupReducer
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.dependent_variance import estimate_jackknife_variance
from frame_metrics.inference.estimates import Estimate, compute_estimates
from frame_metrics.inference.student_t import compute_critical_value
from frame_metrics.inference.time_blocks import estimate_cosine_variance
from frame_metrics.metrics.registry import resolve_metrics
from frame_metrics.planning.query import QuerySpec


@pytest.mark.parametrize("level", [0.5, 0.95, 0.9999])
def test_compute_critical_value_matches_students_t(level):
    degrees_of_freedom = np.arange(1.0, 200)
    expected = stats.t.ppf((1 + level) / 2, degrees_of_freedom)
    assert compute_critical_value(degrees_of_freedom, level) == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize("metric", ["rmse", "wmape", "r2"])
def test_compute_estimates_matches_an_explicit_delete_one_cluster_jackknife(metric):
    generator = np.random.default_rng(0)
    y = generator.gamma(9, 10, 120)
    data = pl.DataFrame({"y": y, "p": generator.normal(y, 10), "c": generator.integers(0, 8, 120)})
    leave_one_out = [
        getattr(data.filter(pl.col("c") != cluster).regmetrics, metric)("y", "p")
        for cluster in range(8)
    ]
    query = QuerySpec("y", "p", resolve_metrics(metric))
    scores = compute_estimates(create_backend(data), query, [], ConfidenceOptions(0.95, "c"))
    estimate = Estimate.from_outputs(scores.by_model[0], metric)
    assert estimate.standard_error == pytest.approx([np.sqrt(7 * np.var(leave_one_out))])


def test_estimate_jackknife_variance_has_few_degrees_of_freedom_if_one_unit_dominates():
    balanced = np.tile([-1.0, 1.0], 25)
    dominated = np.append(balanced[:-1], 1000)
    segments = GroupReducer(np.arange(2).repeat(50), 2)
    estimate = estimate_jackknife_variance(np.concatenate([balanced, dominated]), segments)
    assert estimate.degrees_of_freedom == pytest.approx([49, 3], rel=0.05)


def test_estimate_cosine_variance_is_the_sample_variance_without_autocorrelation():
    influence = np.tile([-1.0, 1.0], 12) * np.random.default_rng(0).uniform(1, 2, (1, 24))
    variance, degrees_of_freedom = estimate_cosine_variance(influence, np.zeros(1))
    assert variance == pytest.approx([24 * influence.var(ddof=1)])
    assert degrees_of_freedom == pytest.approx([23])


def test_compute_estimates_has_zero_variance_for_an_average_of_equal_scores():
    series_count = 49  # The sum of 49 weights of 1 / 49 is not exactly 1.
    index = np.arange(series_count * 10)
    data = pl.DataFrame({"y": index + 1.0, "p": index + 4.0, "s": index // 10, "t": index % 10})
    options = {"series": "s", "order_by": "t", "average_over": "series"}
    query = QuerySpec("y", "p", resolve_metrics("within_absolute(tolerance=5)"), **options)
    scores = compute_estimates(create_backend(data), query, [], ConfidenceOptions(0.95))
    [name] = query.metrics
    assert Estimate.from_outputs(scores.by_model[0], name).standard_error == [0]
