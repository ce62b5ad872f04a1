"""Cluster-robust variance from jackknife influence values: by cluster, by time, or two-way."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.inference.aggregation import (
    broadcast_groups,
    count_by_group,
    group_by_code_pairs,
    sum_by_group,
)
from frame_metrics.inference.confidence import MIN_UNITS, Dependence
from frame_metrics.inference.cross_validation import compute_nadeau_bengio_factor
from frame_metrics.inference.estimands import Estimand, VarianceEstimate
from frame_metrics.inference.jackknife import (
    Cells,
    Jackknife,
    JackknifeInfluence,
    ModelCells,
    map_over_cells,
)
from frame_metrics.inference.time_blocks import estimate_long_run_variance
from frame_metrics.planning.outputs import ValueName
from frame_metrics.planning.query import QuerySpec

NORMAL_KURTOSIS = 3


class DependentVariance(NamedTuple):
    """An estimand's variance in each segment, and its numbers of clusters and time blocks.

    The variance is NaN where both numbers are below `MIN_UNITS`. `has_few_cutoffs` marks the
    segments with fewer than `MIN_UNITS` cutoffs, or whose cutoffs span less than the horizon.
    """

    estimate: VarianceEstimate
    cluster_count: Array
    block_count: Array
    has_few_cutoffs: Array | bool = False

    @property
    def has_clusters(self) -> Array:
        return self.cluster_count >= MIN_UNITS

    @property
    def has_blocks(self) -> Array:
        return self.block_count >= MIN_UNITS

    def with_fallback(self, fallback: DependentVariance) -> DependentVariance:
        """Use `fallback` in the segments that have too few time blocks."""
        return DependentVariance(
            self.estimate.where(self.has_blocks, fallback.estimate),
            self.cluster_count,
            np.where(self.has_blocks, self.block_count, fallback.block_count),
            has_few_cutoffs=~self.has_blocks | self.has_few_cutoffs,
        )


def compute_dependent_variances(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    estimands: Mapping[ValueName, Estimand],
    dependence: Dependence,
) -> list[dict[ValueName, DependentVariance]]:
    """Return, for each model, the variance of each estimand under `dependence`."""
    jackknife = Jackknife(backend, query, keys, estimands, dependence)

    def estimate_model(
        model: ModelCells, fold_factor: Array | float
    ) -> dict[ValueName, DependentVariance]:
        compute_influence = jackknife.prepare_influence(model)
        variances = map_over_cells(
            lambda name: _estimate_variance(compute_influence(name), model, fold_factor),
            list(estimands),
            len(model.cells),
        )
        return dict(zip(estimands, variances, strict=True))

    def estimate_by_model(time_column: Hashable | None) -> list[dict[ValueName, DependentVariance]]:
        table = jackknife.aggregate_cells(time_column)
        fold_factor: Array | float = 1
        if dependence.clusters_are_folds:
            fold_factor = compute_nadeau_bengio_factor(
                backend, query, keys, table, dependence.cluster_columns
            )
        return [estimate_model(model, fold_factor) for model in table.iterate_models()]

    preferred_column, *fallback_columns = dependence.time_columns or [None]
    by_model = estimate_by_model(preferred_column)
    for time_column in fallback_columns:
        if all(variance.has_blocks.all() for model in by_model for variance in model.values()):
            break
        by_model = [
            {name: variances[name].with_fallback(fallbacks[name]) for name in estimands}
            for variances, fallbacks in zip(by_model, estimate_by_model(time_column), strict=True)
        ]
    return by_model


def _estimate_variance(
    influence: JackknifeInfluence, model: ModelCells, fold_factor: Array | float
) -> DependentVariance:
    cells = model.cells
    by_cluster = _estimate_cluster_variance(influence, cells)
    if cells.blocks is None or model.relative_horizons is None:
        return select_variance(by_cluster, fold_factor)
    by_time = _estimate_time_variance(influence, cells, cells.blocks, model.relative_horizons)
    common_fraction = _estimate_common_fraction(influence, cells, cells.blocks)
    return select_variance(
        by_cluster, fold_factor, by_time, common_fraction, model.relative_horizons
    )


def select_variance(
    by_cluster: VarianceEstimate,
    fold_factor: Array | float,
    by_time: VarianceEstimate | None = None,
    common_fraction: Array | None = None,
    relative_horizons: Array | float = 0,
) -> DependentVariance:
    """Select the one-way or two-way estimator that each segment has enough units for."""
    has_clusters = by_cluster.unit_count >= MIN_UNITS
    one_way = by_cluster._replace(
        variance=np.where(has_clusters, by_cluster.variance * fold_factor, np.nan)
    )
    if by_time is None or common_fraction is None:
        return DependentVariance(one_way, by_cluster.unit_count, np.zeros(has_clusters.shape))
    two_way = _combine_two_way(by_cluster, by_time, common_fraction)
    estimate = two_way.where(has_clusters, by_time).where(by_time.unit_count >= MIN_UNITS, one_way)
    return DependentVariance(
        estimate, by_cluster.unit_count, by_time.unit_count, relative_horizons > 1
    )


def estimate_jackknife_variance(influence: Array, segments: GroupReducer) -> VarianceEstimate:
    """Return the delete-one jackknife variance, from the influence value of each unit.

    For n units there are n - 1 degrees of freedom, or n * 3 / kurtosis if that is less, as it is
    when a few units dominate.
    """
    unit_count = count_by_group(segments)
    means = sum_by_group(influence, segments) / unit_count
    centered = influence - means[segments.group_codes]
    sum_of_squares = sum_by_group(centered * centered, segments)
    normalized = np.nan_to_num(centered / np.sqrt(sum_of_squares)[segments.group_codes])
    cubes = normalized * normalized * normalized
    kurtosis_per_unit = sum_by_group(cubes * normalized, segments)
    return VarianceEstimate(
        variance=sum_of_squares * (unit_count - 1) / unit_count,
        degrees_of_freedom=np.minimum(unit_count - 1, NORMAL_KURTOSIS / kurtosis_per_unit),
        skewness=sum_by_group(cubes, segments),
        unit_count=unit_count,
    )


def _select_non_empty(fractions: Array, segments: GroupReducer) -> tuple[Array, GroupReducer]:
    """Return the mask of the groups with a positive fraction, and the segments of those groups."""
    has_rows = fractions > 0
    return has_rows, GroupReducer(segments.group_codes[has_rows], segments.group_count)


def _estimate_cluster_variance(influence: JackknifeInfluence, cells: Cells) -> VarianceEstimate:
    """Return the cluster jackknife variance, with degrees of freedom for unequal cluster sizes."""
    has_rows, segments = _select_non_empty(influence.fractions.by_cluster, cells.cluster_segments)
    estimate = estimate_jackknife_variance(influence.cluster_influence[has_rows], segments)
    fractions = influence.fractions.by_cluster[has_rows]
    # Kish's formula for the effective number of clusters.
    effective_count = np.maximum(1 / sum_by_group(fractions**2, segments), MIN_UNITS)
    degrees_of_freedom = np.minimum(estimate.degrees_of_freedom, effective_count - 1)
    return estimate._replace(degrees_of_freedom=degrees_of_freedom)


def _estimate_time_variance(
    influence: JackknifeInfluence, cells: Cells, blocks: GroupReducer, relative_horizons: Array
) -> VarianceEstimate:
    """Return the long-run variance of the time blocks, with their jackknife skewness."""
    assert influence.fractions.by_block is not None
    has_rows, segments = _select_non_empty(influence.fractions.by_block, cells.block_segments)
    block_influence = sum_by_group(influence.cell_influence, blocks)[has_rows]
    variance, degrees_of_freedom = estimate_long_run_variance(
        block_influence, segments.group_codes, relative_horizons
    )
    estimate = estimate_jackknife_variance(block_influence, segments)
    return estimate._replace(variance=variance, degrees_of_freedom=degrees_of_freedom)


def _estimate_common_fraction(
    influence: JackknifeInfluence, cells: Cells, blocks: GroupReducer
) -> Array:
    """Return the fraction of the variance between time blocks that is common to the clusters.

    It is 1 - 1 / F, where F compares two sums of squares of the influence values after each
    cluster's mean is removed: by time block, and by cluster and time block.
    """
    clusters = cells.clusters
    fractions = influence.fractions
    cluster_means = np.nan_to_num(
        sum_by_group(influence.cell_influence, clusters) / fractions.by_cluster
    )
    residuals = (
        influence.cell_influence - broadcast_groups(cluster_means, clusters) * fractions.by_cell
    )
    block_squares = sum_by_group(sum_by_group(residuals, blocks) ** 2, cells.block_segments)
    segments = cells.segments
    if clusters.group_count < cells.scored_groups.group_count:
        # Several averaging groups, and so several cells, may share a cluster and a block.
        pairs = group_by_code_pairs(clusters.group_codes, blocks.group_codes)
        residuals = sum_by_group(residuals, pairs)
        segments = cells.get_segments(pairs)
    cell_squares = sum_by_group(np.square(residuals, out=residuals), segments)
    return np.asarray(np.nan_to_num(np.maximum(1 - cell_squares / block_squares, 0)))


def _combine_two_way(
    by_cluster: VarianceEstimate, by_time: VarianceEstimate, common_fraction: Array
) -> VarianceEstimate:
    """Return the two-way variance: that between clusters, plus the common part of that in time.

    It is at least as large as either one-way variance. The degrees of freedom are
    Satterthwaite's, and the skewness is that of the larger component.
    """
    time_component = np.maximum(
        common_fraction * by_time.variance, by_time.variance - by_cluster.variance
    )
    variance = by_cluster.variance + time_component
    denominator = (
        by_cluster.variance**2 / by_cluster.degrees_of_freedom
        + time_component * by_time.variance / by_time.degrees_of_freedom
    )
    degrees_of_freedom = np.where(
        denominator > 0, variance**2 / denominator, by_cluster.degrees_of_freedom
    )
    dominant = by_time.where(time_component > by_cluster.variance, by_cluster)
    return dominant._replace(variance=variance, degrees_of_freedom=degrees_of_freedom)
