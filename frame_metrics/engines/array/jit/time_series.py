"""Lags and cumulative sums in one pass, for interleaved series that are each in time order."""

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import Column, GroupCodes
from frame_metrics.engines.array.jit.compiler import JitKernel
from frame_metrics.engines.array.jit.ir import IRBuilder, Pointer, Value
from frame_metrics.engines.threads import iter_blocks


@JitKernel
def _lag_rows(
    builder: IRBuilder,
    row_count: Value,
    codes: Pointer,
    values: Pointer,
    output: Pointer,
    ring_buffers: Pointer,
    cursors: Pointer,
    steps: Value,
) -> None:
    """Each series has a ring buffer of its last `steps` values, and a cursor at the oldest."""
    with builder.for_range(0, row_count) as row:
        series = codes[row]
        ring_buffer = ring_buffers + series * steps
        cursor = cursors[series]
        oldest_value = ring_buffer[cursor]
        current_value = values[row]
        output[row] = oldest_value
        ring_buffer[cursor] = current_value
        cursors[series] = (cursor + 1 < steps).select(cursor + 1, 0)


@JitKernel
def _accumulate_rows(
    builder: IRBuilder,
    row_count: Value,
    codes: Pointer,
    values: Pointer,
    output: Pointer,
    totals: Pointer,
) -> None:
    with builder.for_range(0, row_count) as row:
        series_total = totals + codes[row]
        total = series_total[0] + values[row]
        output[row] = total
        series_total[0] = total


def _run_sequentially(
    kernel: JitKernel, column: Column, series_codes: GroupCodes, *series_state: Array | int
) -> Array:
    """Run `kernel` on each block in row order. `series_state` carries over between blocks."""
    output = np.empty(len(column))
    for rows in iter_blocks(slice(0, len(column))):
        with np.errstate(all="ignore"):
            values = np.ascontiguousarray(column[rows], np.float64)
        kernel(len(values), series_codes.read_block(rows), values, output[rows], *series_state)
    return output


def compute_interleaved_lag(column: Column, series_codes: GroupCodes, steps: int) -> Array:
    """For each row, return the value `steps` rows earlier in its series, or NaN."""
    if steps < 1:  # The kernel would write outside an empty ring buffer.
        raise ValueError(f"steps must be at least 1, got {steps}")
    ring_buffers = np.full(series_codes.group_count * steps, np.nan)
    cursors = np.zeros(series_codes.group_count, np.int64)
    return _run_sequentially(_lag_rows, column, series_codes, ring_buffers, cursors, int(steps))


def compute_interleaved_cumulative_sum(column: Column, series_codes: GroupCodes) -> Array:
    """For each row, return the sum of its series up to and including that row."""
    totals = np.zeros(series_codes.group_count)
    return _run_sequentially(_accumulate_rows, column, series_codes, totals)
