"""Select order statistics in every group with quickselect, in expected linear time.

A counting sort first makes each group contiguous. Each group is then partitioned in place, until
the position `target` is to the left of `low`:

    start              low                  high                 start + count
      |  <= candidates  |     candidates     |  >= candidates      |  NaN  |
                              ^ target       ^ min_above is the minimum from here on

Each step picks a pivot from the candidates, and moves the smaller ones to the front:

- If some are smaller, the side that contains `target` becomes the new range.
- If none is smaller, the pivot is the minimum. All of its ties move to the front, and `low` skips
  them. This guarantees progress on duplicates, and is the only step that can end the search.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import Column, GroupCodes
from frame_metrics.engines.array.jit.compiler import JitKernel
from frame_metrics.engines.array.jit.counting_sort import sort_values_by_group
from frame_metrics.engines.array.jit.ir import IRBuilder, Pointer, Value, Variable
from frame_metrics.engines.threads import map_parallel, partition_rows

# The linear congruential generator of Knuth's MMIX. Only its upper 32 bits are used.
_LCG_MULTIPLIER = 6364136223846793005
_LCG_INCREMENT = 1442695040888963407
_LCG_SEED = 1


class _Selection[Buffer](NamedTuple):
    """The inputs and outputs of the quickselect kernel, with one element per group."""

    starts: Buffer
    counts: Buffer
    ranks: Buffer  # Zero-based, and less than the count.
    lower_values: Buffer  # Output: the value at the rank.
    upper_values: Buffer  # Output: the value at the next rank, or infinity if there is none.


def _emit_partition(
    builder: IRBuilder,
    values: Pointer,
    low: Value,
    high: Value,
    predicate: Callable[[Value], Value],
) -> Value:
    """Move the elements of `values[low:high]` that satisfy `predicate` first, and return their end.

    This is the branchless form of Lomuto's partition: an unconditional swap costs less than a
    mispredicted branch.
    """
    boundary = builder.make_variable(low)
    with builder.for_range(low, high) as index:
        value = values[index]
        values[index] = values[boundary]
        values[boundary] = value
        boundary.store(boundary + predicate(value).select(1, 0))
    return boundary


def _emit_pivot_choice(values: Pointer, low: Value, high: Value, random_state: Variable) -> Value:
    """Return the median of a random, the middle and the last element of `values[low:high]`.

    The random element prevents quadratic time on patterned input.
    """
    random_state.store(random_state * _LCG_MULTIPLIER + _LCG_INCREMENT)
    random_uint32 = random_state >> 32
    random_offset = (random_uint32 * (high - low)) >> 32  # In range(high - low), with no division.
    random_value = values[low + random_offset]
    middle_value = values[(low + high) >> 1]
    last_value = values[high - 1]
    smaller = random_value.minimum(middle_value)
    larger = random_value.maximum(middle_value)
    return smaller.maximum(larger.minimum(last_value))


@JitKernel
def _exclude_nan(
    builder: IRBuilder, group_count: Value, values: Pointer, starts: Pointer, counts: Pointer
) -> None:
    """Move the NaNs of each group to its end, and subtract their number from `counts`."""
    with builder.for_range(0, group_count) as group:
        start = starts[group]
        stop = _emit_partition(builder, values, start, start + counts[group], Value.is_not_nan)
        counts[group] = stop - start


@JitKernel
def _quickselect(
    builder: IRBuilder, group_count: Value, values: Pointer, selection: _Selection[Pointer]
) -> None:
    """Select one rank in each non-empty group. The groups must contain no NaN."""
    random_state = builder.make_variable(_LCG_SEED)
    with builder.for_range(0, group_count) as group, builder.if_then(selection.counts[group] > 0):
        low = builder.make_variable(selection.starts[group])
        high = builder.make_variable(selection.starts[group] + selection.counts[group])
        target = low + selection.ranks[group]
        min_above = builder.make_variable(math.inf)

        with builder.while_true() as break_if:
            pivot = _emit_pivot_choice(values, low, high, random_state)
            split = _emit_partition(builder, values, low, high, lambda value: value < pivot)
            with builder.if_else(split > low) as (if_some_are_smaller, if_pivot_is_minimum):
                with if_some_are_smaller:
                    is_left = target < split
                    min_above.store(is_left.select(pivot, min_above))
                    high.store(is_left.select(split, high))
                    low.store(is_left.select(low, split))
                with if_pivot_is_minimum:
                    ties_stop = _emit_partition(
                        builder, values, low, high, lambda value: value <= pivot
                    )
                    low.store(ties_stop)
            break_if(target < low)

        # The target is a tie of the last pivot. The next rank is another tie, or else the minimum
        # of everything from `low` on.
        with builder.for_range(low, high) as index:
            min_above.store(min_above.minimum(values[index]))
        upper_value = (target + 1 < low).select(pivot, min_above)
        selection.lower_values[group] = pivot
        selection.upper_values[group] = upper_value


def select_order_statistics(
    column: Column, codes: GroupCodes, compute_ranks: Callable[[Array], Array]
) -> tuple[Array, Array, Array]:
    """Select the values at given ranks in each group, ignoring NaN.

    `compute_ranks` maps the count of each group to zero-based ranks, indexed by [quantile, group].

    Returns:
        The number of values in each group, the values at the ranks, and the values at the next
        ranks. The last two are indexed by [quantile, group], and are NaN for an empty group.
    """
    values, counts = sort_values_by_group(column, codes, np.float64)
    starts = np.cumsum(counts) - counts
    lower_values, upper_values = np.full((2, *compute_ranks(counts).shape), np.nan)

    def select_in_groups(groups: slice) -> None:
        group_starts = starts[groups]
        group_counts = counts[groups]  # A view, which `_exclude_nan` updates.
        _exclude_nan(len(group_counts), values, group_starts, group_counts)
        for index, ranks in enumerate(compute_ranks(group_counts)):
            _validate_ranks(ranks, group_counts)
            selection = _Selection(
                starts=group_starts,
                counts=group_counts,
                ranks=ranks,
                lower_values=lower_values[index, groups],
                upper_values=upper_values[index, groups],
            )
            _quickselect(len(group_counts), values, selection)

    # Each thread takes whole groups, with about the same number of rows in all.
    first_groups = np.searchsorted(starts, [rows.start for rows in partition_rows(len(values))])
    group_bounds = [*first_groups, codes.group_count]
    map_parallel(select_in_groups, [slice(start, stop) for start, stop in pairwise(group_bounds)])
    return counts, lower_values, upper_values


def _validate_ranks(ranks: Array, counts: Array) -> None:
    """Raise for a rank outside its group, for which the kernel would read out of bounds."""
    is_invalid = ((ranks < 0) | (ranks >= counts)) & (counts > 0)
    if is_invalid.any():
        group = is_invalid.argmax()
        raise ValueError(f"rank {ranks[group]} is out of range for {counts[group]} values")
