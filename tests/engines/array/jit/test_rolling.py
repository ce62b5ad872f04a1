"""The kernels for rolling and expanding reductions, with guard pages."""

import numpy as np
import pandas as pd
import pytest

from frame_metrics.engines.array.jit.rolling import compute_window_sums, reduce_monotonic_windows
from frame_metrics.engines.state import REDUCTION_IDENTITIES, REDUCTION_UFUNCS
from frame_metrics.formula.operations import Op


@pytest.mark.usefixtures("guarded_side")
@pytest.mark.parametrize("window_size", [1, 2, 7, 8])
def test_compute_window_sums_matches_direct_sums(window_size):
    blocks = np.random.default_rng(0).integers(0, 100, (5, window_size)).astype(float)
    values = blocks.ravel()
    expected = [values[start : start + window_size].sum() for start in range(4 * window_size)]
    assert compute_window_sums(blocks[:-1], blocks[1:]).tolist() == expected


@pytest.mark.usefixtures("guarded_side")
@pytest.mark.parametrize("op", [Op.SUM, Op.MIN, Op.MAX])
def test_reduce_monotonic_windows_matches_direct_reductions(op):
    generator = np.random.default_rng(1)
    values = generator.integers(-99, 99, 50).astype(float)
    if op is not Op.SUM:
        values[::7] = np.nan
    bounds = np.sort(generator.integers(0, 51, (2, 80)))
    starts = np.concatenate([[0, 0], bounds.min(axis=0), [50]])
    stops = np.concatenate([[0, bounds[0, 0]], bounds.max(axis=0), [50]])
    expected = [
        REDUCTION_UFUNCS[op].reduce(values[start:stop], initial=REDUCTION_IDENTITIES[op])
        for start, stop in zip(starts, stops, strict=True)
    ]
    assert reduce_monotonic_windows(op, values, [], starts, stops).tolist() == expected


@pytest.mark.usefixtures("guarded_side")
@pytest.mark.parametrize("row_count", [1, 7, 8, 9, 30])
def test_cumulative_scan_matches_pandas(row_count):
    errors = pd.Series(np.random.default_rng(2).normal(size=row_count))
    errors[1::4] = np.nan
    window = pd.DataFrame({"y": 0.0, "p": errors}).expanding()
    table = window.regmetrics.evaluate("y", "p", metrics=["mae", "max_error"], engine="compiled")
    np.testing.assert_allclose(table["mae"], errors.abs().expanding().mean())
    np.testing.assert_array_equal(table["max_error"], errors.abs().expanding().max())
