"""The scan: one multithreaded pass over the rows that computes all mergeable reductions."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from frame_metrics.engines import Array, threads
from frame_metrics.engines.array.accumulators import AccumulatorLayout, get_accumulator_layout
from frame_metrics.engines.array.columns import Column, GroupCodes, iter_aligned_blocks
from frame_metrics.engines.array.dispatch import MAX_SMALL_INPUT_ROWS, should_compile
from frame_metrics.engines.array.numpy_scan import get_numpy_scanner
from frame_metrics.engines.program import ArrayOrScalar, get_aggregate_program
from frame_metrics.engines.state import (
    AggregateState,
    AxisReducer,
    combine_states,
    get_reduction_value,
    map_state,
    merge_state,
)
from frame_metrics.engines.threads import iter_blocks, map_parallel, partition_rows
from frame_metrics.formula.graph import Formula
from frame_metrics.planning.aggregation import Engine
lazy from frame_metrics.engines.array.jit.scan import get_jit_scanner

# The accumulators of the threads are merged this many groups at a time, to stay in cache.
GROUPS_PER_MERGE_BLOCK = 1 << 13
# With fewer rows, merging the accumulators of another thread costs more than the thread saves.
MIN_ROWS_PER_GROUP_AND_THREAD = 8

# Lower bounds for the NumPy scan, in the work units of `dispatch`.
_VECTORIZED_COST_PER_ROW = 0.1  # One instruction, or one slot without groups.
_SCATTER_COST_PER_ROW = 1  # One slot with groups.
# A kernel of this many instructions costs `KERNEL_COMPILE_COST`. A slot counts as two.
_INSTRUCTIONS_PER_UNIT_KERNEL = 50


class BlockScanner(Protocol):
    """Updates accumulators, an array indexed by [slot, group], from one block of rows."""

    def get_block_scale(self, inputs: Sequence[Column], codes: GroupCodes | None) -> int:
        """Return the preferred block size, as a multiple of `threads.BLOCK_ROWS`."""

    def allocate_accumulators(self, group_count: int) -> Array:
        """Return initialized accumulators. Either axis may have trailing padding."""

    def scan_block(
        self, accumulators: Array, inputs: Sequence[Column], codes: GroupCodes | None, rows: slice
    ) -> None:
        """Add `rows` to `accumulators`. `inputs` has a column for each input of the layout."""


class IncrementalScan:
    """Accumulates batches of rows, with one set of accumulators per thread.

    `initial_shifts` maps the index of a shift slot to its value in each group. By default, the
    shift is a value from the first rows of the group.
    """

    def __init__(
        self,
        layout: AccumulatorLayout,
        use_jit: bool,
        initial_shifts: Mapping[int, Array] = frozendict(),
    ) -> None:
        self.layout = layout
        self._use_jit = use_jit
        self._initial_shifts = initial_shifts
        self._scanner: BlockScanner = (
            get_jit_scanner(layout) if use_jit else get_numpy_scanner(layout)
        )
        self._accumulators_by_partition: dict[int, Array] = {}
        self._group_count = 0
        self._group_capacity = 0

    def add_batch(self, inputs: Sequence[Column], codes: GroupCodes | None, scale: int = 1) -> None:
        """Accumulate one batch. A code must denote the same group in every batch.

        `scale` is passed to `partition_rows`.
        """
        row_count = _get_common_length(inputs if codes is None else [*inputs, codes.values])
        self._group_count = max(self._group_count, 1 if codes is None else codes.group_count)
        if self._group_count > self._group_capacity:
            self._grow_accumulators(max(self._group_count, self._group_capacity * 3 // 2))
        partitions = partition_rows(
            row_count, MIN_ROWS_PER_GROUP_AND_THREAD * self._group_count, scale=scale
        )
        block_scale = self._scanner.get_block_scale(inputs, codes)

        def scan_partition(index: int) -> None:
            accumulators = self._accumulators_by_partition.get(index)
            if accumulators is None:
                accumulators = self._allocate_accumulators(self._group_capacity)
                self._accumulators_by_partition[index] = accumulators
            for rows in iter_aligned_blocks(partitions[index], inputs, block_scale):
                self._scanner.scan_block(accumulators, inputs, codes, rows)

        map_parallel(scan_partition, range(len(partitions)))

    def collect_state(self) -> tuple[AggregateState, IncrementalScan | None]:
        """Return the state of all batches, and a second scan if that state is imprecise.

        If an outlying shift caused cancellation, the caller must add the same batches to the second
        scan, which is shifted by the group means, and use its state instead.
        """
        with np.errstate(all="ignore"):
            state, has_cancellation = self._merge_partitions()
            if self._initial_shifts or not has_cancellation:
                return state, None
            mean_shifts = self.layout.compute_mean_shifts(state)
        return state, IncrementalScan(self.layout, self._use_jit, mean_shifts)

    def _allocate_accumulators(self, capacity: int) -> Array:
        accumulators = self._scanner.allocate_accumulators(capacity)
        for slot_index, shifts in self._initial_shifts.items():
            accumulators[slot_index, : min(len(shifts), capacity)] = shifts[:capacity]
        return accumulators

    def _grow_accumulators(self, capacity: int) -> None:
        for index, accumulators in self._accumulators_by_partition.items():
            grown = self._allocate_accumulators(capacity)
            grown[:, : self._group_capacity] = accumulators[:, : self._group_capacity]
            self._accumulators_by_partition[index] = grown
        self._group_capacity = capacity

    def _merge_partitions(self) -> tuple[AggregateState, bool]:
        """Return the merged state of all groups, and whether any has cancellation."""
        all_groups = slice(0, self._group_count)
        if self._group_count <= GROUPS_PER_MERGE_BLOCK:
            return self._merge_groups(all_groups)
        template, _ = self._merge_groups(slice(0, 1))
        state = map_state(template, lambda _: np.empty(self._group_count))

        def merge_block(groups: slice) -> bool:
            def copy_into_state(arrays: list[Array]) -> Array:
                destination, source = arrays
                destination[groups] = source
                return destination

            block_state, has_cancellation = self._merge_groups(groups)
            combine_states([state, block_state], copy_into_state)
            return has_cancellation

        blocks = list(iter_blocks(all_groups, GROUPS_PER_MERGE_BLOCK))
        return state, any(map_parallel(merge_block, blocks))

    def _merge_groups(self, groups: slice) -> tuple[AggregateState, bool]:
        partials = [
            self._accumulators_by_partition[index][:, groups]
            for index in sorted(self._accumulators_by_partition)
        ]
        if len(partials) == 1:
            return self.layout.build_state(np.ascontiguousarray(partials[0]))
        stacked = np.array(partials, order="C").swapaxes(0, 1)  # [slot, partition, group]
        state, has_cancellation = self.layout.build_state(stacked)
        return merge_state(state, AxisReducer()), has_cancellation


def _get_common_length(columns: Sequence[Column]) -> int:
    """Return the length of `columns`. A JIT kernel would read past the end of a shorter one."""
    lengths = set(map(len, columns))
    if len(lengths) != 1:
        raise ValueError(f"the columns of a scan must have equal lengths, got {sorted(lengths)}")
    return lengths.pop()


def scan_columns(
    layout: AccumulatorLayout, inputs: Sequence[Column], codes: GroupCodes | None, engine: Engine
) -> AggregateState:
    """Compute the aggregate state of in-memory columns. `codes=None` means a single group."""
    is_small = len(inputs[0]) <= min(MAX_SMALL_INPUT_ROWS, threads.BLOCK_ROWS)
    if is_small and codes is None and engine != "compiled":
        # Partitioning and merging would add a quarter to the time of `mae` on a frame of 100 rows.
        with np.errstate(all="ignore"):
            state, has_cancellation = _scan_single_block(layout, inputs)
        if not has_cancellation:
            return state
    signature = layout.kernel_signature
    instruction_count = len(signature.instructions)
    slot_count = len(signature.slots)
    slot_cost = _VECTORIZED_COST_PER_ROW if codes is None else _SCATTER_COST_PER_ROW
    use_jit = should_compile(
        (signature, codes is None),
        engine,
        row_count=len(inputs[0]),
        cost_per_row=_VECTORIZED_COST_PER_ROW * instruction_count + slot_cost * slot_count,
        kernel_size=max(1, (instruction_count + 2 * slot_count) / _INSTRUCTIONS_PER_UNIT_KERNEL),
    )
    scan = IncrementalScan(layout, use_jit)
    while True:
        scan.add_batch(inputs, codes)
        state, second_scan = scan.collect_state()
        if second_scan is None:
            return state
        scan = second_scan


def _scan_single_block(
    layout: AccumulatorLayout, inputs: Sequence[Column]
) -> tuple[AggregateState, bool]:
    """Return the state of all rows as one group, and whether it has cancellation."""
    accumulators = layout.initial_values[:, None].copy()
    if row_count := len(inputs[0]):
        get_numpy_scanner(layout).scan_block(accumulators, inputs, None, slice(0, row_count))
    return layout.build_state(accumulators)


class SmallInputEvaluator:
    """Evaluates mergeable aggregates on one small group, without partitioning or dispatch.

    The benchmark `habits arrays` needs this path: `mae` on 1,000 rows takes about 1.8
    times as long through `ExecutionContext`.

    The column names in `aggregate_expressions` must be indices into the argument of `evaluate`.
    """

    def __init__(self, aggregate_expressions: Sequence[Formula]) -> None:
        self._finalize = get_aggregate_program(*aggregate_expressions)
        self._layout = get_accumulator_layout(*self._finalize.inputs)
        self._column_indices = [node.value for node in self._layout.program.inputs]

    def evaluate(self, columns: Sequence[Array]) -> list[ArrayOrScalar] | None:
        """Return the value of each aggregate, or None if cancellation requires the full scan."""
        inputs = [columns[index] for index in self._column_indices]
        with np.errstate(all="ignore"):
            state, has_cancellation = _scan_single_block(self._layout, inputs)
            if has_cancellation:
                return None
            return self._finalize(
                [get_reduction_value(state[node]).item() for node in self._finalize.inputs]
            )
