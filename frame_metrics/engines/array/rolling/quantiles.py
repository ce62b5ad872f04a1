"""Exact quantiles of windows, in a time per window that is at most logarithmic in its length.

The values are replaced by their positions in sorted order, here called keys. For windows that only
move forward, a JIT kernel selects among the keys (`jit/sliding_selection.py`). NumPy selects in
arbitrary windows with a wavelet matrix.

For each bit of the keys, from the highest down, a stable partition moves the keys with a 0 in that
bit before those with a 1. A range of keys then becomes two ranges, and a query follows the one that
contains its rank:

    keys            5 [1  4  0  6] 3      rank 2 of the range: two of its keys have a high bit of 0,
    partitioned     1  0  3  5 [4  6]     so it is rank 0 among those with a high bit of 1

After the last bit, the range contains only the selected key. All queries advance together, so only
one level of the matrix exists at a time.

pandas' sliding quantile cannot replace either: it treats an infinite value as missing, and has no
inverted-CDF method.
"""

from collections.abc import Sequence

import numpy as np

from frame_metrics.engines import Array, threads
from frame_metrics.engines.array.columns import Column
from frame_metrics.engines.array.dispatch import should_compile
from frame_metrics.engines.array.order_statistics import (
    compute_fractional_ranks,
    interpolate_order_statistics,
)
from frame_metrics.engines.array.rolling.bounds import VariableWindows
from frame_metrics.engines.array.sorting import argsort_rows
from frame_metrics.planning.aggregation import Engine
lazy from frame_metrics.engines.array.jit.sliding_selection import select_sliding_keys

# A lower bound for the NumPy implementation, in the work units of `array.dispatch`.
_COST_PER_WINDOW = 100


def compute_window_quantiles(
    values: Column,
    quantiles: Sequence[tuple[float, bool]],
    windows: VariableWindows,
    engine: Engine,
) -> Array:
    """Return quantiles indexed by [quantile, window]. See `compute_quantiles` for the arguments."""
    use_jit = windows.is_monotonic and should_compile(
        "sliding selection", engine, row_count=len(windows), cost_per_row=_COST_PER_WINDOW
    )
    select_keys = select_sliding_keys if use_jit else _select_keys
    results = np.full((len(quantiles), len(windows)), np.nan)

    def compute_batch(window_indices: slice) -> None:
        rows, batch = windows.crop(window_indices)
        block = np.asarray(values[rows], np.float64)
        if not len(block):
            return
        [order], _ = argsort_rows(block[None])  # NaN is last, so no rank below a count selects it.
        sorted_values = block.take(order)
        keys = np.empty(len(order), np.intp)
        keys[order] = np.arange(len(order))
        counts = _count_values(block, batch)
        for index, fractional_ranks in enumerate(compute_fractional_ranks(quantiles, counts)):
            ranks = fractional_ranks.astype(np.intp)
            selected_keys = select_keys(keys, batch.starts, batch.stops, ranks)
            lower, upper = sorted_values.take(selected_keys, mode="clip")
            results[index, window_indices] = interpolate_order_statistics(
                fractional_ranks, counts, lower, upper
            )

    threads.map_parallel(compute_batch, list(windows.iter_slices(threads.BLOCK_ROWS)))
    return results


def _count_values(values: Array, windows: VariableWindows) -> Array:
    """Return the number of values in each window that are not NaN."""
    validity_mask = values == values
    if validity_mask.all():
        return np.asarray(windows.stops - windows.starts)
    totals = np.cumulative_sum(validity_mask, include_initial=True)
    return np.asarray(totals.take(windows.stops) - totals.take(windows.starts))


def _select_keys(keys: Array, starts: Array, stops: Array, ranks: Array) -> Array:
    """Like `select_sliding_keys`, but for arbitrary windows."""
    ranks = np.array([ranks, ranks + 1])
    bounds = np.array([[starts, starts], [stops, stops]], np.intp)
    for bit in reversed(range((len(keys) - 1).bit_length())):
        has_zero = keys & (1 << bit) == 0
        zero_counts = np.cumulative_sum(has_zero, include_initial=True)
        keys = np.concatenate([keys.compress(has_zero), keys.compress(~has_zero)])
        zero_bounds = zero_counts.take(bounds)
        zeros_in_range = zero_bounds[1] - zero_bounds[0]
        follows_ones = (ranks >= zeros_in_range).astype(np.intp)
        ranks -= follows_ones * zeros_in_range
        # In place, `np.where(follows_ones, zero_counts[-1] + bounds - zero_bounds, zero_bounds)`.
        bounds += zero_counts[-1]
        bounds -= zero_bounds
        bounds -= zero_bounds
        bounds *= follows_ones
        bounds += zero_bounds
    return np.asarray(keys.take(bounds[0], mode="clip"))
