"""Reductions over rolling windows, each as a suffix before a pivot and a prefix from it on."""

from collections.abc import Sequence

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.jit.compiler import JitKernel, Static
from frame_metrics.engines.array.jit.ir import IRBuilder, Pointer, Value
from frame_metrics.engines.state import REDUCTION_IDENTITIES
from frame_metrics.formula.operations import Op


@JitKernel
def _add_prefix_and_suffix_sums(
    builder: IRBuilder,
    window_count: Value,
    window_size: Value,
    before: Pointer,
    after: Pointer,
    output: Pointer,
) -> None:
    """Both sums advance in the same loop, so that the latencies of their additions overlap."""
    block_start = builder.make_variable(0)
    with builder.while_true() as break_if:
        break_if(block_start >= window_count)
        suffix_sum = builder.make_variable(0.0)
        prefix_sum = builder.make_variable(0.0)
        with builder.for_range(0, window_size) as step:
            forward_index = block_start + step
            backward_index = block_start + window_size - 1 - step
            output[forward_index] = output[forward_index] + prefix_sum
            prefix_sum.store(prefix_sum + after[forward_index])
            suffix_sum.store(suffix_sum + before[backward_index])
            output[backward_index] = output[backward_index] + suffix_sum
        block_start.store(block_start + window_size)


def compute_window_sums(before: Array, after: Array) -> Array:
    """Return `before[i, j:].sum() + after[i, :j].sum()` for all `i` and `j`, flattened.

    Both matrices must have the shape (pivot count, window size).
    """
    output = np.zeros(before.size)
    _add_prefix_and_suffix_sums(
        before.size,
        before.shape[1],
        np.ascontiguousarray(before, np.float64),
        np.ascontiguousarray(after, np.float64),
        output,
    )
    return output


@JitKernel
def _slide_two_stacks(
    builder: IRBuilder,
    op: Op,
    window_count: Value,
    starts: Pointer,
    stops: Pointer,
    values: Pointer,
    shifted_terms: list[Pointer],
    suffixes: Pointer,
    output: Pointer,
) -> None:
    """A window is `suffixes[start]`, up to the pivot, merged with `prefix`, from the pivot on.

    When a window starts at or after the pivot, its stop becomes the pivot, and the suffixes are
    recomputed, in amortized constant time per row. With shifts, this also happens when the window
    has doubled in length, because the cancellation from an outlying shift grows with the length.
    """
    identity = REDUCTION_IDENTITIES[op]
    merge = {Op.SUM: Value.__add__, Op.MIN: Value.minimum, Op.MAX: Value.maximum}[op]
    pivot = builder.make_variable(0)
    prefix = builder.make_variable(identity)
    prefix_stop = builder.make_variable(0)
    length_at_pivot = builder.make_variable(0)
    shifts = [builder.make_variable(0.0) for _ in shifted_terms]

    def load_term(row: Value) -> Value:
        term = values[row]
        for shifted_term, shift in zip(shifted_terms, shifts, strict=True):
            term = term * (shifted_term[row] - shift)
        return term

    with builder.for_range(0, window_count) as window:
        start = starts[window]
        stop = stops[window]
        output[window] = identity
        with builder.if_then(start < stop):
            needs_pivot = start >= pivot
            if shifted_terms:
                needs_pivot |= stop - start > length_at_pivot * 2
            with builder.if_then(needs_pivot, unlikely=True):
                length_at_pivot.store(stop - start)
                pivot.store(stop)
                prefix.store(identity)
                prefix_stop.store(stop)
                for shifted_term, shift in zip(shifted_terms, shifts, strict=True):
                    shift.store(shifted_term[stop - 1])
                suffix = builder.make_variable(identity)
                with builder.for_range(0, stop - start) as step:
                    row = stop - 1 - step
                    suffix.store(merge(suffix, load_term(row)))
                    suffixes[row] = suffix
            with builder.for_range(prefix_stop, stop) as row:
                prefix.store(merge(prefix, load_term(row)))
            prefix_stop.store(stop)
            output[window] = merge(suffixes[start], prefix)


def reduce_monotonic_windows(
    op: Op, values: Array, shifted_terms: Sequence[Array], starts: Array, stops: Array
) -> Array:
    """Return the sum, minimum or maximum of each `values[start:stop]`. No bound may decrease.

    Each value is first multiplied by the deviation of each of `shifted_terms` from its shift. The
    shifts are the terms in a row of the window, which is the last row of this or an earlier window.
    """
    output = np.empty(len(starts))
    _slide_two_stacks(
        Static(op),
        len(starts),
        np.ascontiguousarray(starts, np.int64),
        np.ascontiguousarray(stops, np.int64),
        np.ascontiguousarray(values, np.float64),
        [np.ascontiguousarray(term, np.float64) for term in shifted_terms],
        np.empty(len(values)),
        output,
    )
    return output
