"""The subtraction of a partial state, which is the inverse of the merge."""

import numpy as np
import pytest

from frame_metrics.engines.state import Comoment, subtract_partial


def create_comoment(a, b, weights):
    """Return the state of one group, shifted by its first row."""
    mean_a = np.average(a, weights=weights)
    mean_b = np.average(b, weights=weights)
    value = np.sum(weights * (a - mean_a) * (b - mean_b))
    fields = (value, weights.sum(), a[0], mean_a - a[0], b[0], mean_b - b[0])
    return Comoment(*(np.array([field]) for field in fields))


@pytest.mark.parametrize("mean", [0, 1e6])
def test_subtract_partial_returns_comoment_of_remaining_rows(mean):
    rng = np.random.default_rng(0)
    columns = np.stack([*rng.normal(mean, 1, (2, 30)), rng.uniform(0.1, 5, 30)])
    result = subtract_partial(create_comoment(*columns), create_comoment(*columns[:, 22:]))
    assert result == pytest.approx(create_comoment(*columns[:, :22]).value, rel=1e-8)


def test_subtract_partial_returns_zero_if_remaining_rows_are_constant():
    values = np.array([0.1] * 7 + [0.3, 1.7, 2.9])
    columns = np.stack([values, values, np.ones(10)])
    assert subtract_partial(create_comoment(*columns), create_comoment(*columns[:, 7:])) == 0


def test_subtract_partial_ignores_partial_without_rows():
    merged = create_comoment(np.arange(4.0), np.arange(4.0), np.ones(4))
    empty = Comoment(*(np.array([field]) for field in (0, 0, np.nan, 0, np.nan, 0)))
    assert subtract_partial(merged, empty) == merged.value
