"""Row-wise reductions over the samples of each forecast, in cache-sized batches.

Sorting a forecast's m samples gives its quantiles, and gives the sum over all pairs in O(m):

    sum |x_i - x_j| = 2 * sum (2 * i - m + 1) * x_(i), for i from 0
"""

from collections.abc import Callable, Sequence

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.dispatch import should_compile
from frame_metrics.engines.array.sorting import GroupBatch, GroupPermutation
from frame_metrics.engines.threads import iter_blocks, map_parallel
from frame_metrics.formula.distributions import (
    SAMPLE_ABS_ERROR,
    SAMPLE_COUNT,
    SAMPLE_MEAN_DIFFERENCE,
    ForecastStatistic,
)
from frame_metrics.planning.aggregation import Engine
lazy from frame_metrics.engines.array.jit.sorting_network import reduce_sorted_rows

_SAMPLES_PER_BATCH = 1 << 16
# The kernel copies only a few rows at a time, so its batches need not fit in the cache.
_SAMPLES_PER_KERNEL_BATCH = 1 << 19
# A network for m samples has O(m log² m) comparisons, so `np.sort` wins for long rows.
_MAX_NETWORK_WIDTH = 256
# A lower bound for NumPy, in the work units of `dispatch`.
_COST_PER_SAMPLE = 5


def reduce_samples(
    read_samples: Callable[[slice], Array],
    lengths: Array,
    actual: Array,
    statistics: Sequence[ForecastStatistic],
    engine: Engine,
) -> Array:
    """Return the statistics, indexed by [statistic, forecast]. A NaN sample is skipped.

    A forecast without samples has NaN for every statistic.

    Args:
        read_samples: Returns the concatenated samples of a range of forecasts.
        lengths: The number of samples of each forecast.
    """
    result = np.full((len(statistics), len(lengths)), np.nan)
    if not lengths.any():
        return result
    width = int(lengths.max())
    if lengths.min() == width:
        is_compiled = width <= _MAX_NETWORK_WIDTH and should_compile(
            "sorting network", engine, row_count=len(lengths) * width, cost_per_row=_COST_PER_SAMPLE
        )

        def reduce_block(rows: slice) -> None:
            matrix = read_samples(rows).reshape(-1, width)
            if is_compiled:
                result[:, rows] = _reduce_with_network(matrix, actual[rows], statistics)
            else:
                result[:, rows] = _reduce_matrix(
                    matrix.astype(np.float64), actual[rows], statistics
                )

        batch_size = _SAMPLES_PER_KERNEL_BATCH if is_compiled else _SAMPLES_PER_BATCH
        batch_rows = max(batch_size // width, 1)
        map_parallel(reduce_block, list(iter_blocks(slice(0, len(lengths)), batch_rows)))
        return result

    samples = read_samples(slice(0, len(lengths))).astype(np.float64, copy=False)
    forecasts = np.flatnonzero(lengths)

    def reduce_batch(batch: GroupBatch) -> None:
        rows = forecasts[batch.group_indices]
        result[:, rows] = _reduce_matrix(batch.gather(samples, np.nan), actual[rows], statistics)

    bounds = np.append(0, np.cumsum(lengths[forecasts]))
    GroupPermutation(None, bounds, forecasts).process_batches(reduce_batch)
    return result


def _reduce_with_network(
    matrix: Array, actual: Array, statistics: Sequence[ForecastStatistic]
) -> Array:
    """Reduce each row of `matrix` in the kernel or, if a value is not finite, with NumPy."""
    row_count, width = matrix.shape
    quantiles = {item: item.level for item in statistics if item.level is not None}
    positions = np.array(list(quantiles.values())) * (width - 1)
    ranks = np.concatenate([np.floor(positions), np.ceil(positions)])
    sums = reduce_sorted_rows(matrix, actual, _build_pair_weights(width, width), ranks)
    lower, upper = np.split(sums.order_statistics, 2)
    values = dict(zip(quantiles, _interpolate(lower, upper, positions[:, None]), strict=True))
    values[SAMPLE_COUNT] = np.full(row_count, width)
    values[SAMPLE_ABS_ERROR] = sums.abs_sums / width
    values[SAMPLE_MEAN_DIFFERENCE] = sums.weighted_sums / width**2
    result = np.array([values[statistic] for statistic in statistics], np.float64)
    rows = np.flatnonzero(~np.isfinite(sums.abs_sums))
    if len(rows):
        result[:, rows] = _reduce_matrix(matrix[rows].astype(np.float64), actual[rows], statistics)
    return result


def _build_pair_weights(width: int, counts: Array | int) -> Array:
    """Return the weight of each sorted sample in the sum over all pairs of `counts` samples."""
    return np.asarray(2 * (2.0 * np.arange(width) - counts + 1))


def _reduce_matrix(matrix: Array, actual: Array, statistics: Sequence[ForecastStatistic]) -> Array:
    """Reduce each row of `matrix`, which is overwritten."""
    matrix.sort(axis=1)
    row_count, width = matrix.shape
    is_padding = np.isnan(matrix) if np.isnan(matrix[:, -1]).any() else None
    counts = np.full(row_count, width) if is_padding is None else width - is_padding.sum(axis=1)
    values = {
        statistic: _interpolate_quantile(matrix, counts, statistic.level)
        for statistic in statistics
        if statistic.level is not None
    }
    if any(statistic.needs_samples for statistic in statistics):
        # Subtracting the actual first avoids cancellation in the weighted sum.
        is_finite = np.isfinite(actual)
        matrix -= np.where(is_finite, actual, 0)[:, None]
        weighted_sums: Array
        if is_padding is None:
            weighted_sums = matrix @ _build_pair_weights(width, width)
        else:
            matrix[is_padding] = 0
            weights = _build_pair_weights(width, counts[:, None])
            weighted_sums = np.einsum("ij,ij->i", matrix, weights)
        abs_errors = np.abs(matrix, out=matrix) @ np.ones(width) / counts
        values[SAMPLE_COUNT] = np.where(counts > 0, counts, np.nan)
        values[SAMPLE_ABS_ERROR] = np.where(is_finite, abs_errors, abs(actual))
        values[SAMPLE_MEAN_DIFFERENCE] = weighted_sums / counts**2
    return np.array([values[statistic] for statistic in statistics])


def _interpolate_quantile(sorted_matrix: Array, counts: Array, level: float) -> Array:
    positions = level * np.maximum(counts - 1, 0)
    rows = np.arange(len(counts))
    lower = sorted_matrix[rows, np.floor(positions).astype(np.intp)]
    upper = sorted_matrix[rows, np.ceil(positions).astype(np.intp)]
    return _interpolate(lower, upper, positions)


def _interpolate(lower: Array, upper: Array, positions: Array) -> Array:
    """Interpolate linearly between order statistics: type 7 of Hyndman and Fan (1996)."""
    return np.where(lower == upper, lower, lower + (upper - lower) * (positions % 1))
