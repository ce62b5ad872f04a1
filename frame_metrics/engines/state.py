"""The aggregate state of mergeable reductions, and its merge.

Threads, batches, roll-ups, Dask partitions, the history and the jackknife all use `merge_state`.
They differ only in the `Reducer`, which defines the partial states that are combined.
`subtract_partial` is its inverse.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.program import get_aggregate_program
from frame_metrics.engines.threads import map_blocks
from frame_metrics.formula.graph import Formula
from frame_metrics.formula.operations import Op


class Comoment(NamedTuple):
    """The state of `value = sum(w * (a - mean(a)) * (b - mean(b)))`, where `weight = sum(w)`.

    Each mean is stored unevaluated as `shift + offset`, so that a mean that is large relative to
    the standard deviation loses no precision. For a variance, both sides are the same arrays.
    """

    value: Array
    weight: Array
    shift_a: Array
    offset_a: Array
    shift_b: Array
    offset_b: Array


# Maps each reduction node to its values, with one element per group.
type AggregateState = dict[Formula, Array | Comoment]

REDUCTION_UFUNCS: dict[Op, np.ufunc] = {Op.SUM: np.add, Op.MIN: np.fmin, Op.MAX: np.fmax}
REDUCTION_IDENTITIES = {Op.SUM: 0.0, Op.MIN: math.inf, Op.MAX: -math.inf}
# A remainder below this fraction of the co-moment that it was subtracted from is rounding error.
_SUBTRACTION_ROUNDING_ERROR = 16 * sys.float_info.epsilon


class Reducer(Protocol):
    """Defines which partial results are combined into each merged result."""

    def reduce(self, op: Op, partials: Array) -> Array:
        """Return the sum, minimum or maximum of the `partials` of each merged result."""

    def broadcast(self, op: Op, partials: Array, reduced: Array) -> Array:
        """For each partial, return the reduction over all partials that it may be merged with.

        `reduced` is the result of `reduce(op, partials)`.
        """


class AxisReducer:
    """Reduces along the first axis."""

    def reduce(self, op: Op, partials: Array) -> Array:
        return np.asarray(REDUCTION_UFUNCS[op].reduce(partials, axis=0))

    def broadcast(self, op: Op, partials: Array, reduced: Array) -> Array:
        return reduced


class SubsetReducer(NamedTuple):
    """Sums overlapping subsets of the partials along `axes`, as defined by `sum_subsets`.

    It supports sums and co-moments only. A minimum or maximum is taken over all partials, which is
    valid for the shift of a co-moment but not as the value of a subset.
    """

    sum_subsets: Callable[[Array], Array]
    axes: int | tuple[int, ...]

    def reduce(self, op: Op, partials: Array) -> Array:
        return self.sum_subsets(partials) if op is Op.SUM else self._reduce_all(op, partials)

    def broadcast(self, op: Op, partials: Array, reduced: Array) -> Array:
        return self._reduce_all(op, partials) if op is Op.SUM else reduced

    def _reduce_all(self, op: Op, partials: Array) -> Array:
        return np.asarray(REDUCTION_UFUNCS[op].reduce(partials, axis=self.axes, keepdims=True))


class GroupReducer(NamedTuple):
    """Reduces the partials that have the same value in `group_codes`."""

    group_codes: Array
    group_count: int

    def reduce(self, op: Op, partials: Array) -> Array:
        reduced = np.full(self.group_count, REDUCTION_IDENTITIES[op])
        REDUCTION_UFUNCS[op].at(reduced, self.group_codes, partials)
        return reduced

    def broadcast(self, op: Op, partials: Array, reduced: Array) -> Array:
        return reduced[self.group_codes]


def get_reduction_value(reduction_state: Array | Comoment) -> Array:
    """Return the value of a reduction, without the fields that a co-moment needs for merging."""
    return reduction_state.value if isinstance(reduction_state, Comoment) else reduction_state


def divide_by_weight(total: Array, weight: Array) -> Array:
    """Return `total / weight`, or `total` where `weight` is not positive."""
    return np.asarray(total / np.where(weight > 0, weight, 1))


class _MergedMean(NamedTuple):
    """One side of a merged co-moment.

    The pooled mean is the mean over all partials that a partial may be merged with. It equals the
    merged mean, up to rounding, for every reducer except `SubsetReducer`.
    """

    shift: Array
    offset: Array
    partial_deviations: Array  # The mean of each partial minus the pooled mean.
    merged_deviation: Array  # The merged mean minus the pooled mean.


def _merge_comoments(partials: Comoment, reducer: Reducer) -> Comoment:
    """Apply the update of Chan, Golub and LeVeque (1979) to any number of partials at once."""
    weight = reducer.reduce(Op.SUM, partials.weight)
    pooled_weight = reducer.broadcast(Op.SUM, partials.weight, weight)
    has_rows = partials.weight > 0

    def merge_means(shifts: Array, offsets: Array) -> _MergedMean:
        valid_shifts = np.where(has_rows, shifts, np.nan)
        shift = reducer.reduce(Op.MAX, valid_shifts)
        pooled_shift = reducer.broadcast(Op.MAX, valid_shifts, shift)
        shifted_means = np.where(has_rows, shifts - pooled_shift + offsets, 0)
        partial_totals = partials.weight * shifted_means
        total = reducer.reduce(Op.SUM, partial_totals)
        pooled_total = reducer.broadcast(Op.SUM, partial_totals, total)
        deviations = shifted_means - divide_by_weight(pooled_total, pooled_weight)
        total_deviation = reducer.reduce(Op.SUM, partials.weight * deviations)
        return _MergedMean(
            shift=shift,
            offset=divide_by_weight(total, weight),
            partial_deviations=deviations,
            merged_deviation=divide_by_weight(total_deviation, weight),
        )

    mean_a = merge_means(partials.shift_a, partials.offset_a)
    is_variance = partials.offset_a is partials.offset_b
    mean_b = mean_a if is_variance else merge_means(partials.shift_b, partials.offset_b)
    about_pooled_mean = reducer.reduce(
        Op.SUM,
        partials.value + partials.weight * mean_a.partial_deviations * mean_b.partial_deviations,
    )
    value = about_pooled_mean - weight * mean_a.merged_deviation * mean_b.merged_deviation
    return Comoment(value, weight, mean_a.shift, mean_a.offset, mean_b.shift, mean_b.offset)


def merge_state(state: AggregateState, reducer: Reducer) -> AggregateState:
    """Merge the partial results in `state` as `reducer` defines."""
    merged: AggregateState = {}
    with np.errstate(all="ignore"):
        for reduction, partials in state.items():
            if isinstance(partials, Comoment):
                merged[reduction] = _merge_comoments(partials, reducer)
            else:
                merged[reduction] = reducer.reduce(reduction.op, partials)
    return merged


def subtract_partial(merged: Array | Comoment, partial: Array | Comoment) -> Array:
    """Return the value of a sum or a co-moment without `partial`, which was merged into it."""
    if not isinstance(merged, Comoment):
        return np.asarray(merged - partial)
    assert isinstance(partial, Comoment)
    deviation_a = partial.shift_a - merged.shift_a + partial.offset_a - merged.offset_a
    deviation_b = deviation_a
    if partial.offset_a is not partial.offset_b:
        deviation_b = partial.shift_b - merged.shift_b + partial.offset_b - merged.offset_b
    factor = divide_by_weight(partial.weight * merged.weight, merged.weight - partial.weight)
    between_parts = np.where(partial.weight > 0, factor * deviation_a * deviation_b, 0)
    value = merged.value - partial.value - between_parts
    is_rounding_error = np.abs(value) <= _SUBTRACTION_ROUNDING_ERROR * np.abs(merged.value)
    return np.asarray(np.where(is_rounding_error, 0, value))


def combine_states(
    states: Sequence[AggregateState], combine: Callable[[list[Array]], Array]
) -> AggregateState:
    """Build one state by applying `combine`, such as `np.concatenate`, to corresponding arrays."""
    results_by_id: dict[int, Array] = {}

    def combine_once(arrays: Sequence[Array]) -> Array:
        # Arrays that are shared, such as the two sides of a variance, stay shared.
        array_id = id(arrays[0])
        if array_id not in results_by_id:
            results_by_id[array_id] = combine(list(arrays))
        return results_by_id[array_id]

    combined: AggregateState = {}
    for reduction in states[0]:
        entries: list[Any] = [state[reduction] for state in states]
        if isinstance(entries[0], Comoment):
            combined[reduction] = Comoment(*map(combine_once, zip(*entries, strict=True)))
        else:
            combined[reduction] = combine_once(entries)
    return combined


def map_state(state: AggregateState, function: Callable[[Array], Array]) -> AggregateState:
    """Apply `function` to every array of `state`."""
    return combine_states([state], lambda arrays: function(arrays[0]))


def finalize_state(
    aggregate_expressions: Sequence[Formula], state: Mapping[Formula, Array | Comoment]
) -> Array:
    """Evaluate `aggregate_expressions` on `state`. The result is indexed by [expression, group]."""
    program = get_aggregate_program(*aggregate_expressions)
    inputs = [get_reduction_value(state[reduction]) for reduction in program.inputs]
    shape = inputs[0].shape if inputs else (1,)
    results = np.empty((len(aggregate_expressions), *shape))

    def finalize_block(groups: slice) -> None:
        for index, result in enumerate(program([values[groups] for values in inputs])):
            results[index, groups] = result

    map_blocks(finalize_block, shape[0])
    return results
