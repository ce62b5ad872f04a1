"""Time blocks, and the long-run variance of a sum of autocorrelated block influence values.

The estimator is the equal-weighted cosine (EWC) variance estimator with a smooth cutoff: the
weights decline with frequency, at a rate that depends on the estimated autocorrelation.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.engines import Array
from frame_metrics.formula.graph import ONE, Formula, apply_operation, is_present, make_node, where
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import TIME, TimeColumn, make_column_node
from frame_metrics.inference.aggregation import compute_aggregates
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows

# Uniformly spaced times give between half this many blocks and this many. Chosen by simulation.
MAX_BLOCKS = 48
# The base blocks are widened until their indices fit in this many bits.
_BLOCK_INDEX_BITS = 29
# A uniform distribution with variance v has the range sqrt(12 * v).
_UNIFORM_VARIANCE_DIVISOR = 12

# The remaining constants regularize the lag-1 autocorrelation. All were chosen by simulation.
_MAX_AUTOCORRELATION = 0.85
# The sample autocorrelation of n blocks is biased low, and is multiplied by 1 + this / n.
_BIAS_CORRECTION = 4
# Divided by n**2, this shrinks an autocorrelation of less than about one standard error.
_SHRINKAGE = 2.5
# Fewer than _FEW_BLOCKS cannot rule out an autocorrelation. The estimate is then raised by
# _SHORT_SERIES_OFFSET * (1 / n - 1 / _FEW_BLOCKS), up to _MAX_SHORT_SERIES_OFFSET.
_FEW_BLOCKS = 24
_SHORT_SERIES_OFFSET = 4
_MAX_SHORT_SERIES_OFFSET = 0.4
# The autocorrelation of n blocks is at most 1 - this / n.
_CAP_OFFSET = 2
# The memory of a series is 2 * rho / (1 - rho) blocks. If it is a fraction m of the length, rho is
# often underestimated, so the variance grows by _MEMORY_INFLATION * (m - _SHORT_MEMORY).
_MEMORY_INFLATION = 7
_SHORT_MEMORY = 0.05
# In a backtest, overlapping forecasts explain a memory of this many horizons, which replaces
# _SHORT_MEMORY up to the fraction _MAX_KNOWN_MEMORY of the length.
_MEMORY_PER_HORIZON = 2
_MAX_KNOWN_MEMORY = 0.3
_MIN_DEGREES_OF_FREEDOM = 2


@dataclass(frozen=True, eq=False)
class TimeBlocks:
    """A partition of time into nested blocks whose widths are powers of two.

    One scan by the narrowest (base) blocks serves all segments. Each segment then merges them to
    its own width, so its blocks do not depend on the times of other segments.

    Attributes:
        base_index: Each row's base block index, or -1 if its time is missing.
        shifts: By model and segment, log2 of the block width in base blocks.
        relative_horizons: By model and segment, the longest forecast horizon divided by the time
            range of the segment.
    """

    base_index: Formula
    shifts: Array
    relative_horizons: Array


def compute_time_blocks(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    time_column: Hashable,
    max_blocks: int,
) -> TimeBlocks:
    """Choose the blocks of `time_column`, which is the query's `order_by` or `cutoff`."""
    time = make_column_node(TimeColumn(time_column, "instant"))
    row_filter = query.semantics.build_used_filter() & (abs(time) < math.inf)
    horizon = TIME - time
    aggregates = [
        make_node(Op.COMOMENT, time, time, ONE, row_filter) / count_rows(row_filter),
        make_node(Op.MIN, time, row_filter),
        make_node(Op.MAX, time, row_filter),
        make_node(Op.MAX, horizon, row_filter & is_present(horizon)),
    ]
    values = compute_aggregates(backend, query, keys, aggregates).values
    variances, starts, ends, max_horizons = (values[aggregate] for aggregate in aggregates)
    relative_horizons = np.where(ends > starts, np.maximum(max_horizons / (ends - starts), 0), 0)

    # Unlike the observed range, this estimate of the range is robust to one outlying date.
    uniform_ranges = np.sqrt(_UNIFORM_VARIANCE_DIVISOR * variances)
    log_widths = np.ceil(np.log2(uniform_ranges / max_blocks))
    has_range = np.isfinite(log_widths) & (ends > starts)
    if not has_range.any():
        single_block = where(time > 0, 0, 0)  # the constant 0, as a row expression
        return TimeBlocks(single_block, np.zeros(log_widths.shape, np.int64), relative_horizons)

    start = starts[np.isfinite(starts)].min()
    end = ends[np.isfinite(ends)].max()
    min_log_width = math.ceil(math.log2(end - start)) - _BLOCK_INDEX_BITS
    base_log_width = max(log_widths[has_range].min(), min_log_width)
    shifts = np.where(has_range, np.maximum(log_widths - base_log_width, 0), 0).astype(np.int64)
    base_width = 2.0**base_log_width
    # The origin is aligned to the widest block, so that a right shift gives any wider block.
    alignment = 2.0 ** shifts.max()
    origin = math.floor(start / base_width / alignment) * alignment
    index = apply_operation(Op.FLOOR, time / base_width) - origin
    return TimeBlocks(where((start <= time) & (time <= end), index, -1), shifts, relative_horizons)


def estimate_long_run_variance(
    block_influence: Array, segment_codes: Array, relative_horizons: Array
) -> tuple[Array, Array]:
    """Return each segment's variance and degrees of freedom; NaN with fewer than two blocks.

    `block_influence` is sorted by segment and then by time.
    """
    block_counts = np.bincount(segment_codes, minlength=len(relative_horizons))
    variance = np.full(len(relative_horizons), np.nan)
    degrees_of_freedom = np.full(len(relative_horizons), np.nan)
    for block_count in np.unique(block_counts[block_counts > 1]):
        is_selected = block_counts == block_count
        influence_matrix = block_influence[is_selected[segment_codes]].reshape(-1, block_count)
        variance[is_selected], degrees_of_freedom[is_selected] = estimate_cosine_variance(
            influence_matrix, relative_horizons[is_selected]
        )
    return variance, degrees_of_freedom


def estimate_cosine_variance(influence: Array, relative_horizons: Array) -> tuple[Array, Array]:
    """Return the cosine estimate of the variance of each row's sum, and its degrees of freedom.

    `influence` is indexed by segment and block. Each squared coefficient of its discrete cosine
    transform estimates the spectrum at one frequency; the long-run variance is the spectrum at
    zero. The coefficients are weighted by the fourth power of the AR(1) spectrum, normalized to
    1 at zero, and the result is corrected for that spectrum's decline. Without autocorrelation
    the weights are equal, which gives the sample variance with n - 1 degrees of freedom.
    """
    periodogram = compute_cosine_coefficients(influence) ** 2
    weights, degrees_of_freedom = compute_cosine_weights(periodogram, relative_horizons)
    return (weights * periodogram).sum(axis=1), degrees_of_freedom


def _get_frequencies(block_count: int) -> Array:
    return np.pi * np.arange(1, block_count) / block_count


def compute_cosine_coefficients(influence: Array) -> Array:
    """Return the discrete cosine transform along the last axis, without its constant term."""
    block_count = influence.shape[-1]
    basis = np.cos(np.outer(np.arange(block_count) + 0.5, _get_frequencies(block_count)))
    return np.asarray(influence @ (math.sqrt(2) * basis))


def compute_cosine_weights(periodogram: Array, relative_horizons: Array) -> tuple[Array, Array]:
    """Return the weights of `periodogram`, by [segment, frequency], and the degrees of freedom."""
    block_count = periodogram.shape[1] + 1
    frequencies = _get_frequencies(block_count)
    estimate = _estimate_autocorrelation(periodogram)
    rho = _add_forecast_overlap(estimate, relative_horizons, block_count)[:, None]
    spectrum = (1 - rho) ** 2 / (1 - 2 * rho * np.cos(frequencies) + rho**2)
    weights = np.square(np.square(spectrum))
    weights /= (weights * spectrum).sum(axis=1, keepdims=True)
    # Satterthwaite's approximation for a weighted sum of chi-squared variables.
    degrees_of_freedom = 1 / np.square(weights * spectrum).sum(axis=1)
    relative_memory = 2 * estimate / (1 - estimate) / block_count
    known_memory = np.clip(
        _MEMORY_PER_HORIZON * relative_horizons, _SHORT_MEMORY, _MAX_KNOWN_MEMORY
    )
    weights *= 1 + _MEMORY_INFLATION * np.maximum(relative_memory - known_memory, 0)[:, None]
    # Cutoffs that span a fraction f of the horizon show about that fraction of the variance.
    weights *= np.maximum(relative_horizons, 1)[:, None]
    return weights, np.maximum(degrees_of_freedom, _MIN_DEGREES_OF_FREEDOM)


def compute_lag_one_autocorrelation(periodogram: Array) -> Array:
    """Return the sample autocorrelation that the last axis implies, or 0 if it is all zero."""
    cosines = np.cos(_get_frequencies(periodogram.shape[-1] + 1))
    return np.asarray(np.nan_to_num((periodogram * cosines).sum(-1) / periodogram.sum(-1)))


def _estimate_autocorrelation(periodogram: Array) -> Array:
    """Return each segment's regularized, non-negative lag-1 autocorrelation of its blocks."""
    block_count = periodogram.shape[1] + 1
    sample = compute_lag_one_autocorrelation(periodogram)
    offset = _SHORT_SERIES_OFFSET * (1 / block_count - 1 / _FEW_BLOCKS)
    offset = min(max(offset, 0), _MAX_SHORT_SERIES_OFFSET)
    corrected = np.clip(sample * (1 + _BIAS_CORRECTION / block_count) + offset, 0, 1)
    penalty = _SHRINKAGE / block_count**2 * (1 - corrected)
    shrunk = corrected**5 / (corrected**4 + penalty)
    return np.asarray(np.minimum(shrunk, min(1 - _CAP_OFFSET / block_count, _MAX_AUTOCORRELATION)))


def _add_forecast_overlap(estimate: Array, relative_horizons: Array, block_count: int) -> Array:
    """Average `estimate` with the autocorrelation that overlapping forecasts imply, if larger.

    They are correlated even if a short backtest does not show it.
    """
    horizon_blocks = relative_horizons * (block_count - 1)
    implied = np.minimum(1 - 2 / (horizon_blocks + 1), _MAX_AUTOCORRELATION)
    return np.asarray(np.maximum(estimate, (estimate + implied) / 2))
