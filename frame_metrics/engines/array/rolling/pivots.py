"""Mergeable reductions over rolling windows, in constant time per window.

The method is block prefix and suffix aggregation. Each window is split at a pivot row that it
shares with neighbouring windows, and cumulative reductions run outwards from the pivot:

                     pivot
    rows       a  b  c | d  e  f
    window 0  [a  b  c]|              suffix(a..c)
    window 1     [b  c | d]           suffix(b..c) merged with prefix(d)
    window 2        [c | d  e]        suffix(c)    merged with prefix(d..e)
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import override

import numpy as np

from frame_metrics.engines import Array, threads
from frame_metrics.engines.array.accumulators import AccumulatorLayout, Slot
from frame_metrics.engines.array.rolling.batch import WindowBatch, evaluate_slots
from frame_metrics.engines.array.rolling.bounds import FixedWindows, VariableWindows
from frame_metrics.engines.program import ArrayOrScalar
from frame_metrics.engines.state import REDUCTION_IDENTITIES, REDUCTION_UFUNCS
from frame_metrics.formula.graph import ONE, Formula
from frame_metrics.formula.operations import Op
lazy from frame_metrics.engines.array.jit.rolling import compute_window_sums

# Up to this matrix width, one ufunc call per column is faster than `ufunc.accumulate`.
_MAX_COLUMNWISE_WIDTH = 40
# From this width on, rows are accumulated one by one, because only then NumPy releases the GIL.
_MIN_ROWWISE_WIDTH = 1000


class _PivotBatch(WindowBatch):
    """A batch of windows, and the layout of the rows that they cover.

    Attributes:
        window_lengths: The number of rows that each window reads, including out-of-bounds rows.
        in_bounds_mask: False for each row returned by `read_rows` that is outside the frame.
    """

    window_lengths: Array | int
    in_bounds_mask: Array | bool = True

    @abstractmethod
    def read_rows(self, column: Array) -> Array:
        """Return the values of `column` that the windows cover."""

    @abstractmethod
    def split_at_pivots(self, values: Array) -> tuple[Array, Array]:
        """Split the result of `read_rows` into the values before each pivot, and from it on.

        Both matrices have one row per pivot.
        """

    @abstractmethod
    def reduce_windows(self, op: Op, before: Array, after: Array) -> Array:
        """Return the sum, minimum or maximum of each window, given `split_at_pivots(values)`."""

    def count_per_window(self, flags: Array) -> Array:
        """Return the sum of each window, where `flags` contains only 0 and 1."""
        return self.reduce_windows(Op.SUM, *self.split_at_pivots(flags))

    @override
    def reduce_slots(self, layout: AccumulatorLayout, inputs: Sequence[Array]) -> list[Array]:
        reducer = _SlotReducer(layout, inputs, self)
        return [reducer.reduce_slot(slot) for slot in layout.slots]


def iter_variable_batches(windows: VariableWindows) -> Iterator[WindowBatch]:
    """Yield batches of windows whose lengths differ by less than a factor of 2."""
    lengths = windows.stops - windows.starts
    _, exponents = np.frexp(lengths)
    length_classes = exponents.astype(np.int8)
    for length_class in np.flatnonzero(np.bincount(length_classes)):
        window_indices = np.flatnonzero(length_classes == length_class)
        # With pivots as far apart as the shortest window is long, every window reaches one.
        pivot_spacing = max(1, int(lengths.take(window_indices).min()))
        pivots = (windows.starts.take(window_indices) // pivot_spacing + 1) * pivot_spacing
        first_window_of_pivot = np.flatnonzero(_flag_run_starts(pivots))
        pivots_per_batch = max(1, threads.BLOCK_ROWS // (2 * pivot_spacing))
        bounds = [*first_window_of_pivot[::pivots_per_batch], len(window_indices)]
        for start, stop in pairwise(bounds):
            yield _VariableWindowBatch(windows, window_indices[start:stop], pivots[start:stop])


def iter_fixed_batches(windows: FixedWindows, use_jit: bool) -> Iterator[WindowBatch]:
    """Yield batches. The windows at each end, which need a bounds mask, get their own."""
    windows_per_batch = max(1, threads.BLOCK_ROWS // windows.size) * windows.size
    interior_start = min(max(-windows.offset, 0), windows.row_count)
    interior_count = max(windows.row_count - interior_start - windows.offset - windows.size, 0)
    interior_stop = interior_start + interior_count // windows.size * windows.size
    for start, stop in pairwise([0, interior_start, interior_stop, windows.row_count]):
        for window_indices in threads.iter_blocks(slice(start, stop), windows_per_batch):
            yield _FixedWindowBatch(windows, window_indices, use_jit)


class _FixedWindowBatch(_PivotBatch):
    """Consecutive windows of equal size. Pivots are `size` rows apart, so a reshape splits them."""

    def __init__(self, windows: FixedWindows, window_indices: slice, use_jit: bool) -> None:
        self.window_indices = window_indices
        self.window_lengths = windows.size
        self._window_size = windows.size
        self._window_count = window_indices.stop - window_indices.start
        self._use_jit = use_jit
        pivot_count = (self._window_count + windows.size - 1) // windows.size
        self._start_row = window_indices.start + windows.offset
        self._stop_row = self._start_row + (pivot_count + 1) * windows.size
        if self._start_row < 0 or self._stop_row > windows.row_count:
            row_indices = np.arange(self._start_row, self._stop_row)
            self.in_bounds_mask = (row_indices >= 0) & (row_indices < windows.row_count)

    @override
    def read_rows(self, column: Array) -> Array:
        if self.in_bounds_mask is True:
            return column[self._start_row : self._stop_row]
        return column.take(np.arange(self._start_row, self._stop_row), mode="clip")

    @override
    def split_at_pivots(self, values: Array) -> tuple[Array, Array]:
        blocks = values.reshape(-1, self._window_size)
        return blocks[:-1], blocks[1:]

    @override
    def reduce_windows(self, op: Op, before: Array, after: Array) -> Array:
        if self._use_jit and op is Op.SUM:
            return compute_window_sums(before, after)[: self._window_count]
        suffixes = np.empty(before.shape)
        _accumulate_rows(op, before[:, ::-1], suffixes[:, ::-1])
        prefixes = np.empty(before.shape)
        prefixes[:, 0] = REDUCTION_IDENTITIES[op]
        _accumulate_rows(op, after[:, :-1], prefixes[:, 1:])
        results = REDUCTION_UFUNCS[op](suffixes, prefixes, out=suffixes)
        return np.asarray(results.ravel()[: self._window_count])

    @override
    def count_per_window(self, flags: Array) -> Array:
        """Integer sums are exact, so counts can be differences of one cumulative sum."""
        totals: Array = np.empty(len(flags) + 1, np.int32 if len(flags) < 2**31 else np.int64)
        totals[0] = 0
        totals[1:] = flags
        np.add.accumulate(totals, dtype=totals.dtype, out=totals)
        counts = totals[self._window_size :][: self._window_count] - totals[: self._window_count]
        return np.asarray(counts, np.float64)


class _VariableWindowBatch(_PivotBatch):
    """Windows of similar length. The rows around each pivot are copied into a matrix."""

    def __init__(self, windows: VariableWindows, window_indices: Array, pivots: Array) -> None:
        starts = windows.starts.take(window_indices)
        self.window_indices = window_indices
        self.window_lengths = windows.stops.take(window_indices) - starts
        is_new_pivot = _flag_run_starts(pivots)
        self._pivots = pivots[is_new_pivot]
        self._pivot_index_of_window = is_new_pivot.cumsum() - 1
        self._rows_before = np.minimum(pivots - starts, self.window_lengths)
        self._rows_after = self.window_lengths - self._rows_before
        self._width_before = max(1, int(self._rows_before.max()))
        self._width_after = max(1, int(self._rows_after.max()))

    @override
    def read_rows(self, column: Array) -> Array:
        offsets = np.arange(-self._width_before, self._width_after)
        return np.asarray(column.take(self._pivots[:, None] + offsets, mode="clip"))

    @override
    def split_at_pivots(self, values: Array) -> tuple[Array, Array]:
        return values[:, : self._width_before], values[:, self._width_before :]

    @override
    def reduce_windows(self, op: Op, before: Array, after: Array) -> Array:
        suffixes = self._reduce_from_pivot(op, before[:, ::-1], self._rows_before)
        prefixes = self._reduce_from_pivot(op, after, self._rows_after)
        return np.asarray(REDUCTION_UFUNCS[op](suffixes, prefixes))

    def _reduce_from_pivot(self, op: Op, values: Array, row_counts: Array) -> Array:
        """For each window, reduce the first `row_counts` elements of its pivot's `values`."""
        width = values.shape[1] + 1
        cumulative = np.empty((len(values), width))
        cumulative[:, 0] = REDUCTION_IDENTITIES[op]
        _accumulate_rows(op, values, cumulative[:, 1:])
        return np.asarray(cumulative.take(self._pivot_index_of_window * width + row_counts))


def _flag_run_starts(values: Array) -> Array:
    return np.append(True, values[1:] != values[:-1])


def _accumulate_rows(op: Op, matrix: Array, output: Array) -> None:
    """Write the cumulative reduction of each row of `matrix` to `output`."""
    ufunc = REDUCTION_UFUNCS[op]
    height, width = matrix.shape
    if width <= min(_MAX_COLUMNWISE_WIDTH, height):
        output[:, :1] = matrix[:, :1]
        for column in range(1, width):
            ufunc(output[:, column - 1], matrix[:, column], out=output[:, column])
    elif width < _MIN_ROWWISE_WIDTH:
        ufunc.accumulate(matrix, axis=1, out=output)
    else:
        for row in range(height):
            ufunc.accumulate(matrix[row], out=output[row])


class _SlotReducer:
    """Computes the accumulator of each slot for all windows of a batch.

    The shift of a co-moment must be a value from the window itself. Each pivot has up to two
    candidates: the nearest unmasked value before it, and the nearest from it on. A window uses the
    first if it has an unmasked row before the pivot, and otherwise the second.
    """

    def __init__(
        self, layout: AccumulatorLayout, inputs: Sequence[Array], batch: _PivotBatch
    ) -> None:
        blocks = [batch.read_rows(column) for column in inputs]
        self._batch = batch
        self._block_shape = blocks[0].shape
        self._inputs = evaluate_slots(layout, blocks, batch.in_bounds_mask)
        self._shift_candidates: dict[Slot, list[Array]] = {}
        self._has_rows_before_pivot: dict[Formula, Array] = {}
        self._deviations: dict[tuple[Slot, int], tuple[Array, Array]] = {}

    def reduce_slot(self, slot: Slot) -> Array:
        if slot.is_shift:
            return np.asarray(np.nan)
        if slot.shifts:
            return self._reduce_shifted_slot(slot)
        values, mask = self._inputs[slot]
        identity = REDUCTION_IDENTITIES[slot.op]
        if mask is False:
            return np.asarray(identity, np.float64)
        if mask is True and slot.op is Op.SUM and np.ndim(values) == 0:
            return np.asarray(values * self._batch.window_lengths, np.float64)
        masked_values = self._inputs[slot].fill_masked(identity)
        is_count = slot.op is Op.SUM and (slot.term is ONE or slot.term.op is Op.NUMBER)
        if is_count:
            return self._batch.count_per_window(np.broadcast_to(masked_values, self._block_shape))
        return self._batch.reduce_windows(slot.op, *self._split_at_pivots(masked_values))

    def _split_at_pivots(self, values: ArrayOrScalar) -> tuple[Array, Array]:
        return self._batch.split_at_pivots(np.broadcast_to(values, self._block_shape))

    def _reduce_shifted_slot(self, slot: Slot) -> Array:
        first_sums = self._sum_deviation_products(slot, candidate=0)
        if len(self._get_shift_candidates(slot.shifts[0])) == 1:
            return first_sums
        second_sums = self._sum_deviation_products(slot, candidate=1)
        if slot.row_filter not in self._has_rows_before_pivot:
            mask_before, _ = self._split_at_pivots(self._inputs[slot].mask)
            _, zeros_after = self._split_at_pivots(0.0)
            counts = self._batch.reduce_windows(Op.SUM, mask_before.astype(np.float64), zeros_after)
            self._has_rows_before_pivot[slot.row_filter] = counts > 0
        return np.where(self._has_rows_before_pivot[slot.row_filter], first_sums, second_sums)

    def _get_shift_candidates(self, shift: Slot) -> list[Array]:
        """Return the candidates for each pivot. The second is omitted if no window needs it."""
        if shift not in self._shift_candidates:
            values_before, values_after = self._split_at_pivots(self._inputs[shift].values)
            mask_before, mask_after = self._split_at_pivots(self._inputs[shift].mask)
            if mask_before[:, -1].all():
                candidates = [values_before[:, -1]]
            else:
                candidates = [
                    _take_first_unmasked(values_before[:, ::-1], mask_before[:, ::-1]),
                    _take_first_unmasked(values_after, mask_after),
                ]
            self._shift_candidates[shift] = candidates
        return self._shift_candidates[shift]

    def _sum_deviation_products(self, slot: Slot, candidate: int) -> Array:
        """Sum the weight times the deviations from one candidate of each of `slot.shifts`."""
        factors = [self._get_deviations(shift, candidate) for shift in slot.shifts]
        if slot.term is not ONE:
            factors.append(self._split_at_pivots(self._inputs[slot].fill_masked(0.0)))
        before, after = factors[0]
        for factor_before, factor_after in factors[1:]:
            before = before * factor_before
            after = after * factor_after
        return self._batch.reduce_windows(Op.SUM, before, after)

    def _get_deviations(self, shift: Slot, candidate: int) -> tuple[Array, Array]:
        """Return the deviations from a candidate shift, split at the pivots, with 0 if masked."""
        if (shift, candidate) not in self._deviations:
            values, mask = self._inputs[shift]
            pivot_shifts = self._get_shift_candidates(shift)[candidate][:, None]
            values_before, values_after = self._split_at_pivots(values)
            before = values_before - pivot_shifts
            after = values_after - pivot_shifts
            if mask is not True:
                mask_before, mask_after = self._split_at_pivots(mask)
                before = np.where(mask_before, before, 0.0)
                after = np.where(mask_after, after, 0.0)
            self._deviations[shift, candidate] = before, after
        return self._deviations[shift, candidate]


def _take_first_unmasked(matrix: Array, mask: Array) -> Array:
    """Return the first element of each row of `matrix` where `mask` is true, if there is one."""
    return np.asarray(matrix[np.arange(len(matrix)), mask.argmax(axis=1)])
