"""Select the algorithm for mergeable reductions over windows."""

from collections.abc import Hashable, Sequence

from frame_metrics.engines import Array, threads
from frame_metrics.engines.array.accumulators import AccumulatorLayout
from frame_metrics.engines.array.dispatch import should_compile
from frame_metrics.engines.array.rolling.batch import WindowBatch
from frame_metrics.engines.array.rolling.bounds import (
    ExpandingWindows,
    FixedWindows,
    WindowBounds,
)
from frame_metrics.engines.array.rolling.expanding import create_expanding_batches
from frame_metrics.engines.array.rolling.pivots import iter_fixed_batches, iter_variable_batches
from frame_metrics.engines.array.rolling.two_stacks import TwoStackBatch
from frame_metrics.planning.aggregation import Engine

# Lower bounds for the NumPy implementations, per window and slot, in the work units of
# `array.dispatch`.
_FIXED_WINDOW_COST = 1
_EXPANDING_WINDOW_COST = 4
_VARIABLE_WINDOW_COST = 20
# Expanding windows compile a scan kernel for each of their two passes.
_EXPANDING_KERNEL_SIZE = 2


def create_batches(
    windows: WindowBounds, layout: AccumulatorLayout, inputs: Sequence[Array], engine: Engine
) -> list[WindowBatch]:
    """Split `windows` into batches. `inputs` has a column for each input of `layout.program`."""

    def should_use_kernel(kernel: Hashable, cost_per_slot: float, kernel_size: int = 1) -> bool:
        cost_per_row = cost_per_slot * len(layout.slots)
        return should_compile(
            kernel,
            engine,
            row_count=len(windows),
            cost_per_row=cost_per_row,
            kernel_size=kernel_size,
        )

    if isinstance(windows, FixedWindows):
        use_jit = should_use_kernel("rolling sum", _FIXED_WINDOW_COST)
        return list(iter_fixed_batches(windows, use_jit))
    if isinstance(windows, ExpandingWindows):
        kernel = ("cumulative scan", layout.kernel_signature)
        use_jit = should_use_kernel(kernel, _EXPANDING_WINDOW_COST, _EXPANDING_KERNEL_SIZE)
        batches = create_expanding_batches(windows, layout, inputs, use_jit)
        if batches is not None:
            return batches
    variable_windows = windows.to_variable()
    if variable_windows.is_monotonic and should_use_kernel("two stacks", _VARIABLE_WINDOW_COST):
        slices = variable_windows.iter_slices(threads.BLOCK_ROWS)
        return [TwoStackBatch(variable_windows, window_indices) for window_indices in slices]
    return list(iter_variable_batches(variable_windows))
