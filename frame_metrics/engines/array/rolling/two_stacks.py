"""Mergeable reductions over windows that only move forward, with the JIT's two-stack queue."""

from collections.abc import Sequence
from typing import override

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.accumulators import AccumulatorLayout
from frame_metrics.engines.array.rolling.batch import WindowBatch, evaluate_slots
from frame_metrics.engines.array.rolling.bounds import VariableWindows
from frame_metrics.engines.state import REDUCTION_IDENTITIES
from frame_metrics.formula.graph import Formula
from frame_metrics.formula.operations import Op
lazy from frame_metrics.engines.array.jit.rolling import reduce_monotonic_windows


class TwoStackBatch(WindowBatch):
    """Consecutive windows out of `windows`, which must be monotonic."""

    def __init__(self, windows: VariableWindows, window_indices: slice) -> None:
        self.window_indices = window_indices
        self._window_slice = window_indices
        self._windows = windows

    @override
    def reduce_slots(self, layout: AccumulatorLayout, inputs: Sequence[Array]) -> list[Array]:
        rows, windows = self._windows.crop(self._window_slice)
        row_count = rows.stop - rows.start
        slot_inputs = evaluate_slots(layout, [column[rows] for column in inputs])
        shifted_terms = {
            slot: np.broadcast_to(slot_input.fill_masked(0.0), row_count)
            for slot, slot_input in slot_inputs.items()
            if slot.is_shift
        }
        trimmed_stops: dict[Formula, Array] = {}
        accumulators = []
        for slot, slot_input in slot_inputs.items():
            if slot.is_shift:
                accumulators.append(np.asarray(np.nan))
                continue
            values = slot_input.fill_masked(REDUCTION_IDENTITIES[slot.op])
            if slot.op is Op.SUM and not slot.shifts and np.ndim(values) == 0:
                lengths = windows.stops - windows.starts
                accumulators.append(np.multiply(values, lengths, dtype=np.float64))
                continue
            stops = windows.stops
            if slot.shifts and isinstance(slot_input.mask, np.ndarray):
                if slot.row_filter not in trimmed_stops:
                    trimmed_stops[slot.row_filter] = _trim_masked_rows(windows, slot_input.mask)
                stops = trimmed_stops[slot.row_filter]
            accumulators.append(
                reduce_monotonic_windows(
                    slot.op,
                    np.broadcast_to(values, row_count),
                    [shifted_terms[shift] for shift in slot.shifts],
                    windows.starts,
                    stops,
                )
            )
        return accumulators


def _trim_masked_rows(windows: VariableWindows, mask: Array) -> Array:
    """Return stops that exclude trailing masked rows, because a last row can become a shift."""
    unmasked_stops = np.maximum.accumulate(np.arange(len(mask) + 1) * np.append(False, mask))
    return np.asarray(np.maximum(unmasked_stops.take(windows.stops), windows.starts))
