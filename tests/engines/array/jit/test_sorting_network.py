"""The sorting network against NumPy, on arrays that touch a guard page."""

import numpy as np
import pytest

from frame_metrics.engines.array.jit.sorting_network import reduce_sorted_rows


@pytest.mark.usefixtures("guarded_side")
@pytest.mark.parametrize("row_count", [1, 8, 43])
def test_reduce_sorted_rows_matches_numpy(row_count):
    generator = np.random.default_rng(row_count)
    for width in [*range(1, 20), 31, 32, 33, 100, 257]:
        matrix = generator.normal(size=(row_count, width)).round(1)
        centers = generator.normal(size=row_count)
        weights = generator.normal(size=width)
        result = reduce_sorted_rows(matrix, centers, weights, np.arange(width))
        expected = np.sort(matrix, axis=1)
        deviations = expected - centers[:, None]
        np.testing.assert_array_equal(result.order_statistics.T, expected)
        np.testing.assert_allclose(result.abs_sums, abs(deviations).sum(axis=1))
        np.testing.assert_allclose(result.weighted_sums, deviations @ weights, atol=1e-12)
