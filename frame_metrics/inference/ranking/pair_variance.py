"""The variance of contrasts between models whose rows are clustered or ordered in time.

The estimators are those of `dependent_variance`, evaluated for all pairs at once. A single series
differs: its bandwidth is estimated from all models together, which allows narrower time blocks.
"""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.evaluation.pipeline import PreparedQuery
from frame_metrics.inference.aggregation import count_by_group, group_by_code_pairs, sum_by_group
from frame_metrics.inference.confidence import MIN_UNITS, Dependence
from frame_metrics.inference.cross_validation import compute_nadeau_bengio_factor
from frame_metrics.inference.dependent_variance import (
    NORMAL_KURTOSIS,
    DependentVariance,
    select_variance,
)
from frame_metrics.inference.estimands import Estimand, VarianceEstimate
from frame_metrics.inference.jackknife import Cells, CellTable, Jackknife, JackknifeInfluence
from frame_metrics.inference.ranking.moments import (
    Contrast,
    CrossMoments,
    center_in_place,
    compute_cross_moments,
    compute_cross_products,
    iterate_equal_segments,
)
from frame_metrics.inference.time_blocks import (
    MAX_BLOCKS,
    compute_cosine_coefficients,
    compute_cosine_weights,
    compute_lag_one_autocorrelation,
)

# A test among many pairs uses the far tail of Student's t, where few degrees of freedom cost the
# most power. These constants were chosen with `python -m tests.benchmarks.ranking_rates`.
_MAX_SERIES_BLOCKS = 256
# Slow components are sought in the lowest 1 / _BAND_RATIO of the frequencies, repeatedly.
_BAND_RATIO = 3
_MIN_BAND_FREQUENCIES = 12
# The standard errors by which an autocorrelation must exceed its null value to be acted on.
_AUTOCORRELATION_THRESHOLD = 1.5


class _UnitMoments(NamedTuple):
    """The cross-moments of the non-empty clusters or time blocks."""

    moments: CrossMoments
    centered_influence: Array  # by [model, unit]
    segments: GroupReducer
    fractions: Array

    def estimate_jackknife_variance(self, contrast: Contrast) -> VarianceEstimate:
        """See `dependent_variance.estimate_jackknife_variance`."""
        squares, skewness, kurtosis_per_unit = contrast.compute_moments(self.moments)
        unit_count = np.broadcast_to(count_by_group(self.segments)[:, None], squares.shape)
        return VarianceEstimate(
            variance=squares * (unit_count - 1) / unit_count,
            degrees_of_freedom=np.minimum(unit_count - 1, NORMAL_KURTOSIS / kurtosis_per_unit),
            skewness=skewness,
            unit_count=unit_count,
        )


def compute_dependent_contrast_variances(
    prepared: PreparedQuery,
    estimand: Estimand,
    dependence: Dependence,
    contrasts: Mapping[str, Contrast],
    losses: Array,
) -> dict[str, DependentVariance]:
    """Return each contrast's variance by [segment, pair]. `losses` is by [segment, model]."""
    backend, query, keys = prepared
    name = estimand.metric_name
    jackknife = Jackknife(backend, query, keys, {name: estimand}, dependence)
    is_one_series = not dependence.cluster_columns and query.cutoff is None
    max_blocks = _MAX_SERIES_BLOCKS if is_one_series else MAX_BLOCKS

    def estimate_contrasts(time_column: Hashable | None) -> dict[str, DependentVariance]:
        table = _with_common_blocks(jackknife.aggregate_cells(time_column, max_blocks))
        fold_factor: Array | float = 1
        if dependence.clusters_are_folds:
            fold_factor = compute_nadeau_bengio_factor(
                backend, query, keys, table, dependence.cluster_columns
            )[:, None]
        influences = []
        for model in table.iterate_models():
            influences.append(jackknife.prepare_influence(model)(name))
        return _estimate_variances(
            influences, model.cells, model.relative_horizons, fold_factor, contrasts, losses
        )

    preferred_column, *fallback_columns = dependence.time_columns or [None]
    variances = estimate_contrasts(preferred_column)
    for time_column in fallback_columns:
        if all(variance.has_blocks.all() for variance in variances.values()):
            break
        fallbacks = estimate_contrasts(time_column)
        variances = {kind: variances[kind].with_fallback(fallbacks[kind]) for kind in contrasts}
    return variances


def _with_common_blocks(table: CellTable) -> CellTable:
    """Give all models the same time blocks, including a model that is absent from a segment."""
    blocks = table.time_blocks
    if blocks is None:
        return table
    shape = blocks.shifts.shape
    common_blocks = copy.replace(
        blocks,
        shifts=np.broadcast_to(blocks.shifts.max(axis=0), shape),
        relative_horizons=np.broadcast_to(np.fmax.reduce(blocks.relative_horizons), shape),
    )
    return table._replace(time_blocks=common_blocks)


def _estimate_variances(
    influences: Sequence[JackknifeInfluence],
    cells: Cells,
    relative_horizons: Array | None,
    fold_factor: Array | float,
    contrasts: Mapping[str, Contrast],
    losses: Array,
) -> dict[str, DependentVariance]:
    clusters = _compute_unit_moments(
        np.array([influence.cluster_influence for influence in influences]),
        np.array([influence.fractions.by_cluster for influence in influences]),
        cells.cluster_segments,
    )
    # Kish's formula for the effective number of clusters.
    effective_count = 1 / sum_by_group(clusters.fractions**2, clusters.segments)
    max_degrees_of_freedom = np.maximum(effective_count, MIN_UNITS)[:, None] - 1

    def estimate_cluster_variance(contrast: Contrast) -> VarianceEstimate:
        estimate = clusters.estimate_jackknife_variance(contrast)
        degrees_of_freedom = np.minimum(estimate.degrees_of_freedom, max_degrees_of_freedom)
        return estimate._replace(degrees_of_freedom=degrees_of_freedom)

    if cells.blocks is None or relative_horizons is None:
        return {
            kind: select_variance(estimate_cluster_variance(contrast), fold_factor)
            for kind, contrast in contrasts.items()
        }
    blocks = _compute_unit_moments(
        np.array([sum_by_group(item.cell_influence, cells.blocks) for item in influences]),
        np.array([influence.fractions.by_block for influence in influences]),
        cells.block_segments,
    )
    covariance, degrees_of_freedom = _estimate_long_run_covariance(
        blocks, relative_horizons, losses
    )
    cell_products, block_products = _compute_residual_products(influences, cells, cells.blocks)
    variances = {}
    for kind, contrast in contrasts.items():
        by_time = blocks.estimate_jackknife_variance(contrast)._replace(
            variance=contrast.compute_sum_of_squares(covariance),
            degrees_of_freedom=np.broadcast_to(degrees_of_freedom[:, None], contrast.value.shape),
        )
        cell_squares = contrast.compute_sum_of_squares(cell_products)
        block_squares = contrast.compute_sum_of_squares(block_products)
        common_fraction = np.nan_to_num(np.maximum(1 - cell_squares / block_squares, 0))
        variances[kind] = select_variance(
            estimate_cluster_variance(contrast),
            fold_factor,
            by_time,
            common_fraction,
            relative_horizons[:, None],
        )
    return variances


def _compute_unit_moments(
    influence: Array, fractions: Array, segments: GroupReducer
) -> _UnitMoments:
    """Center and multiply the values, by [model, unit], of the units in which a model has rows."""
    largest_fractions = np.fmax.reduce(fractions)
    has_rows = largest_fractions > 0
    segments = GroupReducer(segments.group_codes[has_rows], segments.group_count)
    influence = np.ascontiguousarray(influence[:, has_rows])
    for values, model_fractions in zip(influence, fractions, strict=True):
        center_in_place(values, model_fractions[has_rows] > 0, segments)
    moments = compute_cross_moments(influence, segments)
    return _UnitMoments(moments, influence, segments, largest_fractions[has_rows])


def _compute_residual_products(
    influences: Sequence[JackknifeInfluence], cells: Cells, blocks: GroupReducer
) -> tuple[Array, Array]:
    """Multiply the influence values less their cluster's mean: by cluster and block, and by block.

    See `dependent_variance._estimate_common_fraction`.
    """
    clusters = cells.clusters
    crossed = group_by_code_pairs(clusters.group_codes, blocks.group_codes)
    by_cell = np.empty((len(influences), crossed.group_count))
    by_block = np.empty((len(influences), blocks.group_count))
    for index, (cell_influence, fractions, _) in enumerate(influences):
        means = np.nan_to_num(sum_by_group(cell_influence, clusters) / fractions.by_cluster)
        residuals = cell_influence - fractions.by_cell * means[clusters.group_codes]
        by_cell[index] = sum_by_group(residuals, crossed)
        by_block[index] = sum_by_group(residuals, blocks)
    return (
        compute_cross_products(by_cell, cells.get_segments(crossed)),
        compute_cross_products(by_block, cells.block_segments),
    )


def _estimate_long_run_covariance(
    blocks: _UnitMoments, relative_horizons: Array, losses: Array
) -> tuple[Array, Array]:
    """Return the cosine estimate of the models' covariance, and its degrees of freedom."""
    segment_count, model_count = losses.shape
    covariance = np.full((segment_count, model_count, model_count), np.nan)
    degrees_of_freedom = np.full(segment_count, np.nan)
    for batch, units in iterate_equal_segments(blocks.segments, model_count):
        if units.shape[1] < 2:
            continue
        influence = blocks.centered_influence.take(units, axis=1).transpose(1, 0, 2)
        coefficients = compute_cosine_coefficients(influence)
        # Models that are adjacent in the ranking form the pairs that are hardest to tell apart.
        order = losses[batch].argsort(axis=1, kind="stable")
        ranked = np.take_along_axis(coefficients, order[:, :, None], axis=1)
        periodograms = np.diff(ranked, axis=1) ** 2
        has_pair = ~np.isnan(np.take_along_axis(losses[batch], order, axis=1)[:, 1:])
        periodograms[~has_pair] = 0
        weights, degrees_of_freedom[batch] = _select_weights(periodograms, relative_horizons[batch])
        covariance[batch] = (coefficients * weights[:, None]) @ coefficients.mT
    return covariance, degrees_of_freedom


def _select_weights(periodograms: Array, relative_horizons: Array) -> tuple[Array, Array]:
    """Return the weights by [segment, frequency], and their degrees of freedom.

    `periodograms` is indexed by [segment, pair, frequency]. An AR(1) spectrum that is fitted to
    all frequencies misses a weak, slow component. It is therefore fitted again to ever lower
    bands, and such a fit is used if it is significant and has fewer degrees of freedom.
    """
    band_size = periodograms.shape[2]
    periodogram, _ = _pool_periodograms(periodograms)
    weights, degrees_of_freedom = compute_cosine_weights(periodogram, relative_horizons)
    while (band_size := band_size // _BAND_RATIO) >= _MIN_BAND_FREQUENCIES:
        periodogram, is_significant = _pool_periodograms(periodograms[:, :, :band_size])
        band_weights, band_degrees = compute_cosine_weights(periodogram, relative_horizons)
        is_selected = is_significant & (band_degrees < degrees_of_freedom)
        weights[is_selected] = 0
        weights[is_selected, :band_size] = band_weights[is_selected]
        degrees_of_freedom = np.where(is_selected, band_degrees, degrees_of_freedom)
    return weights, degrees_of_freedom


def _pool_periodograms(periodograms: Array) -> tuple[Array, Array]:
    """Return each segment's mean normalized periodogram, and whether it is autocorrelated.

    If one pair is significantly more autocorrelated than the mean, that pair is used instead.
    """
    normalized = np.nan_to_num(periodograms / periodograms.sum(axis=2, keepdims=True))
    pair_counts = np.maximum(normalized.any(axis=2).sum(axis=1), 1)
    pooled = normalized.sum(axis=1)
    pooled_autocorrelation = compute_lag_one_autocorrelation(pooled)
    autocorrelations = compute_lag_one_autocorrelation(normalized)

    standard_error = 1 / math.sqrt(periodograms.shape[2])
    # sqrt(2 log k) bounds the expected maximum of k standard normal variables.
    margin = standard_error * (np.sqrt(2 * np.log(pair_counts)) + _AUTOCORRELATION_THRESHOLD)
    has_outlier = autocorrelations.max(axis=1) > pooled_autocorrelation + margin
    outliers = normalized[np.arange(len(normalized)), autocorrelations.argmax(axis=1)]
    threshold = _AUTOCORRELATION_THRESHOLD * standard_error / np.sqrt(pair_counts)
    is_significant = has_outlier | (pooled_autocorrelation > threshold)
    return np.where(has_outlier[:, None], outliers, pooled), is_significant
