"""Exact quantiles and midranks within each group. NaN marks a row that is excluded."""

from collections.abc import Callable, Sequence

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import Column, GroupCodes, materialize_column
from frame_metrics.engines.array.dispatch import should_compile
from frame_metrics.engines.array.sorting import GroupBatch, GroupPermutation, argsort_rows
from frame_metrics.formula.graph import UNDEFINED, Formula, where
from frame_metrics.formula.operations import Op
from frame_metrics.planning.aggregation import Engine
lazy from frame_metrics.engines.array.jit.quickselect import select_order_statistics

# A lower bound for sorting each group with NumPy, in the work units of `dispatch`.
_SORT_COST_PER_ROW = 15
# Selection compiles the kernels of both the counting sort and the quickselect.
_SELECTION_KERNEL_SIZE = 2

# Maps the number of values in each group to the zero-based ranks to select, as [quantile, group].
type _RankFunction = Callable[[Array | int], Array]
# The number of values in each group, then the value at each rank and at the next rank, both as
# [quantile, group]. The value at the next rank is unspecified if there is none.
type _OrderStatistics = tuple[Array, Array, Array]


def group_quantiles_by_input(reductions: Sequence[Formula]) -> dict[Formula, list[Formula]]:
    """Group the quantiles among `reductions` by their term, which is NaN in excluded rows."""
    quantiles_by_input: dict[Formula, list[Formula]] = {}
    for reduction in reductions:
        if reduction.op is Op.QUANTILE:
            masked_term = where(reduction.row_filter, reduction.term, UNDEFINED)
            quantiles_by_input.setdefault(masked_term, []).append(reduction)
    return quantiles_by_input


def compute_quantiles(
    values: Column,
    quantiles: Sequence[tuple[float, bool]],
    codes: GroupCodes | None,
    get_permutation: Callable[[], GroupPermutation],
    engine: Engine,
) -> Array:
    """Return quantiles indexed by [quantile, group], with NaN for a group that has no values.

    Args:
        values: The value of each row.
        quantiles: Pairs of a level in [0, 1] and whether to interpolate. The methods are "linear"
            and "inverted_cdf" of `np.quantile`.
        codes: The group of each row, or None for a single group.
        get_permutation: Returns the permutation for `codes`. Only the NumPy path calls it.
        engine: Selects NumPy or JIT kernels.
    """

    def compute_ranks(counts: Array | int) -> Array:
        return np.asarray(compute_fractional_ranks(quantiles, counts), np.intp)

    if codes is None:
        counts, lower, upper = _select_by_partitioning(values, compute_ranks)
    elif should_compile(
        "quickselect",
        engine,
        row_count=len(values),
        cost_per_row=_SORT_COST_PER_ROW,
        kernel_size=_SELECTION_KERNEL_SIZE,
    ):
        counts, lower, upper = select_order_statistics(values, codes, compute_ranks)
    else:
        counts, lower, upper = _select_by_sorting(
            materialize_column(values), compute_ranks, get_permutation(), codes.group_count
        )

    fractional_ranks = compute_fractional_ranks(quantiles, counts)
    return interpolate_order_statistics(fractional_ranks, counts, lower, upper)


def compute_fractional_ranks(quantiles: Sequence[tuple[float, bool]], counts: Array | int) -> Array:
    """Return the zero-based rank of each quantile among `counts` values, as [quantile, group]."""
    ranks = np.empty((len(quantiles), np.size(counts)))
    for index, (level, interpolate) in enumerate(quantiles):
        unclipped = level * (counts - 1) if interpolate else np.ceil(level * counts) - 1
        np.maximum(unclipped, 0, out=ranks[index])
    return ranks


def interpolate_order_statistics(
    fractional_ranks: Array, counts: Array, lower: Array, upper: Array
) -> Array:
    """Return the values at `fractional_ranks`, given those at the ranks below and above."""
    fraction = fractional_ranks - np.floor(fractional_ranks)
    with np.errstate(all="ignore"):
        interpolated = lower + fraction * (upper - lower)
        is_finite = np.isfinite(interpolated)
        if not is_finite.all():
            # This form is less accurate, but handles infinite values and an overflow.
            weighted_mean = np.where(
                fraction == 0, lower, lower * (1 - fraction) + upper * fraction
            )
            interpolated = np.where(is_finite, interpolated, weighted_mean)
    return np.asarray(np.where(counts == 0, np.nan, interpolated))


def _select_by_partitioning(column: Column, compute_ranks: _RankFunction) -> _OrderStatistics:
    """Select from a single group with `ndarray.partition`."""
    values = materialize_column(column)
    validity_mask = values == values
    if values is column or not validity_mask.all():
        values = values[validity_mask]  # Also copies, so that the input is not reordered.
    count = len(values)
    ranks = compute_ranks(count)
    lower, upper = np.full((2, *ranks.shape), np.nan)
    if count:
        for index, rank in enumerate(ranks[:, 0]):
            values.partition(rank)
            lower[index] = values[rank]
            upper[index] = values[min(rank + 1, count - 1) :].min()
    return np.array([count]), lower, upper


def _select_by_sorting(
    values: Array, compute_ranks: _RankFunction, permutation: GroupPermutation, group_count: int
) -> _OrderStatistics:
    """Select from many groups by sorting them as the rows of padded matrices."""
    grouped_values = permutation.apply(values)
    counts = np.zeros(group_count, np.intp)
    quantile_count = len(compute_ranks(0))
    lower, upper = np.full((2, quantile_count, group_count), np.nan)

    def select_batch(batch: GroupBatch) -> None:
        matrix = batch.gather(grouped_values, np.nan)
        batch_counts = np.count_nonzero(matrix == matrix, axis=1)
        matrix.sort(axis=1)
        codes = permutation.codes[batch.group_indices]
        matrix_rows = np.arange(len(matrix))
        ranks = compute_ranks(batch_counts)
        counts[codes] = batch_counts
        lower[:, codes] = matrix[matrix_rows, ranks]
        upper[:, codes] = matrix[matrix_rows, np.minimum(ranks + 1, batch_counts - 1)]

    permutation.process_batches(select_batch)
    return counts, lower, upper


def compute_midranks(values: Array, weights: Array | None, permutation: GroupPermutation) -> Array:
    """Return, per row, the weight of the smaller values in its group plus half that of its ties.

    A row counts as a tie of itself. NaN sorts last, so it adds to the rank of no other row.
    """
    grouped_values = permutation.apply(values)
    grouped_weights = None if weights is None else permutation.apply(weights)
    grouped_ranks = np.empty(len(values))

    def rank_batch(batch: GroupBatch) -> None:
        order, sorted_keys = argsort_rows(batch.gather(grouped_values, np.nan))
        if grouped_weights is None:
            sorted_weights = np.ones(order.shape)
        else:
            sorted_weights = batch.gather(grouped_weights, 0).take(order)
        cumulative_weights = sorted_weights.cumsum(axis=1)

        # A run is a sequence of ties. Its start is an index into the flattened matrix.
        is_run_start = np.ones(order.shape, bool)
        np.not_equal(sorted_keys[:, 1:], sorted_keys[:, :-1], out=is_run_start[:, 1:])
        run_starts = np.flatnonzero(is_run_start)
        run_lengths = np.diff(run_starts, append=order.size)
        weight_before_run = cumulative_weights.take(run_starts) - sorted_weights.take(run_starts)
        weight_through_run = cumulative_weights.take(run_starts + run_lengths - 1)
        run_ranks = (weight_before_run + weight_through_run) / 2

        ranks = np.empty(order.shape)
        ranks.put(order, run_ranks.repeat(run_lengths))
        batch.scatter(grouped_ranks, ranks[batch.validity_mask])

    permutation.process_batches(rank_batch)
    return permutation.apply_inverse(grouped_ranks)
