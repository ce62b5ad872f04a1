"""The comparison of Student's t tail probabilities with a threshold."""

import numpy as np
import pytest
from scipy.special import stdtr

from frame_metrics.inference.student_t import is_upper_tail_below


@pytest.mark.parametrize("probability", [0.2, 0.01, 1e-5, 1e-9])
def test_is_upper_tail_below_agrees_with_the_exact_probability(probability):
    statistics = [-3, 0, np.nan, np.inf, *np.geomspace(0.1, 1e4, 2000)]
    t, freedom = (grid.ravel() for grid in np.meshgrid(statistics, [0.7, 3, 36.6, 1e4, np.inf]))
    expected = stdtr(freedom, -t) < probability
    assert np.array_equal(is_upper_tail_below(t, freedom, probability), expected)
