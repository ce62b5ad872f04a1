"""What the algorithms for mergeable reductions over windows have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.accumulators import AccumulatorLayout, Slot
from frame_metrics.engines.program import ArrayOrScalar
from frame_metrics.engines.state import AggregateState


class WindowBatch(ABC):
    """Some windows, which one thread computes independently of all others.

    Attributes:
        window_indices: The indices of these windows among all windows.
    """

    window_indices: slice | Array

    @abstractmethod
    def reduce_slots(self, layout: AccumulatorLayout, inputs: Sequence[Array]) -> list[Array]:
        """Return the accumulator of each slot for each window. That of a shift is NaN."""

    def compute_state(self, layout: AccumulatorLayout, inputs: Sequence[Array]) -> AggregateState:
        """Return the aggregate state of each window.

        The state can be finalized but not merged, because the shifts of its co-moments are NaN.
        A reduction that is equal for all windows may be a zero-dimensional array.
        """
        state, _ = layout.build_state(self.reduce_slots(layout, inputs))
        return state


class SlotInput(NamedTuple):
    """The term and the row filter of a slot, evaluated on the rows of a batch."""

    values: ArrayOrScalar
    mask: Array | bool

    def fill_masked(self, fill_value: float) -> ArrayOrScalar:
        """Return the values, with `fill_value` in the rows that the filter excludes."""
        if isinstance(self.mask, np.ndarray):
            return np.where(self.mask, self.values, fill_value)
        return self.values if self.mask else fill_value


def evaluate_slots(
    layout: AccumulatorLayout, blocks: Sequence[Array], in_bounds_mask: Array | bool = True
) -> dict[Slot, SlotInput]:
    """Evaluate each slot on `blocks`, the inputs of `layout.program`. Mask rows out of bounds."""
    outputs = layout.program([np.asarray(block, np.float64) for block in blocks])
    inputs = {}
    for slot, values, mask in zip(layout.slots, outputs[::2], outputs[1::2], strict=True):
        if isinstance(mask, np.ndarray):
            inputs[slot] = SlotInput(
                values, mask if in_bounds_mask is True else mask & in_bounds_mask
            )
        else:
            inputs[slot] = SlotInput(values, in_bounds_mask if mask else False)
    return inputs
