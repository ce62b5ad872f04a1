"""Mergeable reductions over expanding windows, as a two-pass parallel prefix scan.

The first pass finds the accumulators at the start of each block of rows. The second continues from
those with cumulative reductions, in all blocks independently.
"""

from collections.abc import Sequence
from typing import override

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.accumulators import AccumulatorLayout
from frame_metrics.engines.array.numpy_scan import get_numpy_scanner
from frame_metrics.engines.array.rolling.batch import (
    SlotInput,
    WindowBatch,
    evaluate_slots,
)
from frame_metrics.engines.array.rolling.bounds import ExpandingWindows
from frame_metrics.engines.array.scan import BlockScanner
from frame_metrics.engines.state import REDUCTION_IDENTITIES, REDUCTION_UFUNCS
from frame_metrics.engines.threads import iter_blocks
from frame_metrics.formula.operations import Op
lazy from frame_metrics.engines.array.jit.scan import get_jit_scanner

# The kernels create no temporary arrays, so larger blocks save calls and still fit in cache.
_JIT_BLOCK_SCALE = 2


def create_expanding_batches(
    windows: ExpandingWindows, layout: AccumulatorLayout, inputs: Sequence[Array], use_jit: bool
) -> list[WindowBatch] | None:
    """Run the first pass. Return None if a shift, which is a first value, causes cancellation."""
    scanner: BlockScanner = get_jit_scanner(layout) if use_jit else get_numpy_scanner(layout)
    create_batch = _JitBatch if use_jit else _NumpyBatch
    accumulators = scanner.allocate_accumulators(1)
    is_shift = [slot.is_shift for slot in layout.slots]
    totals = accumulators[: len(layout.slots), 0]  # A view, without the padding.
    batches: list[WindowBatch] = []
    with np.errstate(all="ignore"):
        for rows in iter_blocks(slice(0, len(windows)), scale=_JIT_BLOCK_SCALE if use_jit else 1):
            totals_before = totals.copy()
            scanner.scan_block(accumulators, inputs, None, rows)
            _, has_cancellation = layout.build_state(accumulators)
            if has_cancellation:
                return None
            # A shift is set by the first block that has a value for it.
            initial_values = np.where(is_shift, totals, totals_before)
            batches.append(create_batch(rows, initial_values))
    return batches


class _ExpandingBatch(WindowBatch):
    """The windows that end in a block of rows. `initial_values` has one element for each slot."""

    def __init__(self, rows: slice, initial_values: Array) -> None:
        self.window_indices = rows
        self._rows = rows
        self._initial_values = initial_values


class _JitBatch(_ExpandingBatch):
    @override
    def reduce_slots(self, layout: AccumulatorLayout, inputs: Sequence[Array]) -> list[Array]:
        accumulators = self._initial_values[:, None].copy()
        cumulative = get_jit_scanner(layout).accumulate_block(accumulators, inputs, self._rows)
        return [*cumulative, *(np.asarray(np.nan) for slot in layout.slots if slot.is_shift)]


class _NumpyBatch(_ExpandingBatch):
    @override
    def reduce_slots(self, layout: AccumulatorLayout, inputs: Sequence[Array]) -> list[Array]:
        row_count = self._rows.stop - self._rows.start
        slot_inputs = evaluate_slots(layout, [column[self._rows] for column in inputs])
        initial_values = dict(zip(layout.slots, self._initial_values, strict=True))
        accumulators = []
        for slot, (values, mask) in slot_inputs.items():
            if slot.is_shift:
                accumulators.append(np.asarray(np.nan))
                continue
            for shift in slot.shifts:
                values = values * (slot_inputs[shift].values - initial_values[shift])
            values = SlotInput(values, mask).fill_masked(REDUCTION_IDENTITIES[slot.op])
            ufunc = REDUCTION_UFUNCS[slot.op]
            if slot.op is Op.SUM and np.ndim(values) == 0:
                cumulative = values * np.arange(1.0, row_count + 1)
            else:
                cumulative = ufunc.accumulate(np.broadcast_to(values, row_count))
            accumulators.append(ufunc(cumulative, initial_values[slot], out=cumulative))
        return accumulators
