"""Control charts: their simulated error rates, their estimates, and their transforms."""

import numpy as np
import pytest

from frame_metrics.inference.control_limits import (
    PeriodValues,
    ReferenceModel,
    VarianceStabilizer,
    estimate_standard_deviation,
)
from frame_metrics.metrics.registry import resolve_metric
from tests.benchmarks.drift import find_alarms, simulate_alarm_rates, simulate_scores


def fit_reference(values):
    return ReferenceModel.from_reference(resolve_metric("wmape"), PeriodValues(values))


@pytest.mark.slow
def test_detect_drift_meets_detection_targets():
    rates = simulate_alarm_rates("plain", 1000)
    assert rates.false_alarm <= 0.02
    assert rates.doubling >= 0.99
    assert rates.fast_rise >= 0.95
    assert rates.slow_rise >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise_model", "max_rate"),
    [("weekly", 0.02), ("heavy_tails", 0.02), ("outages", 0.02), ("autocorrelated", 0.05)],
)
def test_detect_drift_meets_false_alarm_targets(noise_model, max_rate):
    scores = simulate_scores(noise_model, 1500, 57)
    assert find_alarms(scores, 56).any(axis=0).mean() <= max_rate


def test_compute_limits_ignores_periods_without_a_value():
    values = np.random.default_rng(0).uniform(0.2, 0.3, (21, 1, 1))
    padded = np.insert(values, [0, 7, 7, 20], np.nan, axis=0)
    expected, actual = (
        fit_reference(reference).compute_limits(PeriodValues(values[:1]), 1)
        for reference in (values, padded)
    )
    np.testing.assert_allclose(actual, expected)
    assert expected.median == pytest.approx(np.median(values))
    assert expected.low < expected.median < expected.high


def test_reference_model_keeps_deviation_of_atypical_segment():
    noise = np.random.default_rng(0).normal(0, 0.02, (28, 1000, 1))
    noise[:, 0] *= 10
    deviation = fit_reference(np.exp(noise)).deviation[:, 0]
    assert deviation[0] > 6 * np.median(deviation)


@pytest.mark.parametrize("metric", ["wmape", "r2", "a20", "bias"])
def test_variance_stabilizer_is_invertible(metric):
    values = np.array([[0.1], [0.4], [0.9]])
    transform = VarianceStabilizer.from_reference(resolve_metric(metric), values)
    np.testing.assert_allclose(transform.apply_inverse(transform.apply(values)), values)


def test_estimate_standard_deviation_resists_an_outlier():
    values = np.random.default_rng(0).normal(size=(200, 1))
    values[5] = 1000
    assert estimate_standard_deviation(values, np.zeros(1)) == pytest.approx(1, rel=0.2)
