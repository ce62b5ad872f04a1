"""The kernels for interleaved series, compared with pandas, with guard pages."""

import numpy as np
import pandas as pd
import pytest

from frame_metrics.engines.array.columns import GroupCodes
from frame_metrics.engines.array.jit.time_series import (
    compute_interleaved_cumulative_sum,
    compute_interleaved_lag,
)

pytestmark = pytest.mark.usefixtures("guarded_side", "tiny_blocks")

VALUES = np.arange(100.0)
CODES = GroupCodes(np.random.default_rng(0).integers(0, 5, len(VALUES)), 5)
GROUPED = pd.Series(VALUES).groupby(CODES.values)


@pytest.mark.parametrize("steps", [1, 2, 7, 50])
def test_compute_interleaved_lag_matches_pandas(steps):
    result = compute_interleaved_lag(VALUES, CODES, steps)
    np.testing.assert_array_equal(result, GROUPED.shift(steps))


def test_compute_interleaved_lag_rejects_zero_steps():
    with pytest.raises(ValueError, match="steps"):
        compute_interleaved_lag(VALUES, CODES, 0)


def test_compute_interleaved_cumulative_sum_matches_pandas():
    result = compute_interleaved_cumulative_sum(VALUES, CODES)
    np.testing.assert_array_equal(result, GROUPED.cumsum())
