"""Each algorithm for windows against NumPy on the rows of each window."""

import numpy as np
import pytest

from frame_metrics.engines.array.rolling.bounds import FixedWindows, VariableWindows
from frame_metrics.engines.array.rolling.quantiles import compute_window_quantiles


def create_random_windows(row_count, is_monotonic):
    """Return windows that may be empty, repeat each other, or skip rows."""
    bounds = np.random.default_rng(row_count).integers(0, row_count + 1, (2, 60))
    if is_monotonic:
        bounds.sort(axis=1)
    return VariableWindows(bounds.min(axis=0), bounds.max(axis=0))


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("engine", ["numpy", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_monotonic", [True, False])
@pytest.mark.parametrize("row_count", [0, 1, 2, 64, 300])
def test_compute_window_quantiles_matches_numpy(row_count, is_monotonic, engine):
    if engine == "compiled":
        pytest.importorskip("llvmlite")
    generator = np.random.default_rng(0)
    values = generator.normal(size=row_count).round(1)
    values[generator.random(row_count) < 0.2] = np.nan
    windows = create_random_windows(row_count, is_monotonic)
    results = compute_window_quantiles(values, [(0.9, True), (0.25, False)], windows, engine)
    for result, start, stop in zip(results.T, windows.starts, windows.stops, strict=True):
        present = values[start:stop][~np.isnan(values[start:stop])]
        expected = [np.nan, np.nan]
        if len(present):
            expected = [
                np.quantile(present, 0.9),
                np.quantile(present, 0.25, method="inverted_cdf"),
            ]
        np.testing.assert_allclose(result, expected, atol=1e-14)


def test_compute_window_quantiles_orders_infinite_values():
    values = np.array([1, np.inf, 2, np.inf, -np.inf, -np.inf])
    windows = FixedWindows(len(values), -2, 3).to_variable()
    [medians] = compute_window_quantiles(values, [(0.5, True)], windows, "numpy")
    assert medians.tolist() == [1, np.inf, 2, np.inf, 2, -np.inf]


@pytest.mark.parametrize("size", [3, 700, 10_000])
def test_iter_slices_reads_linear_row_count(size):
    windows = FixedWindows(10_000, 1 - size, size).to_variable()
    slices = list(windows.iter_slices(16))
    assert [index for part in slices for index in range(part.start, part.stop)] == [*range(10_000)]
    spans = [windows.crop(part)[0] for part in slices]
    assert sum(rows.stop - rows.start for rows in spans) <= 15_000
