"""The NumPy implementation of the scan: update accumulators from one block of rows."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.accumulators import AccumulatorLayout, Slot
from frame_metrics.engines.array.columns import Column, GroupCodes
from frame_metrics.engines.program import ArrayOrScalar
from frame_metrics.engines.state import REDUCTION_UFUNCS
from frame_metrics.formula.graph import ONE
from frame_metrics.formula.operations import Op

# From these sizes on, sorting a block and calling `ufunc.reduceat` is faster than `ufunc.at`.
_MIN_SLOTS_TO_SORT = 6
_MIN_ROWS_PER_GROUP_TO_SORT = 64


class _RowSelection(Protocol):
    """The rows of a block that pass one row filter, and their assignment to groups."""

    row_count: int

    def select(self, values: ArrayOrScalar) -> ArrayOrScalar:
        """Convert the values of the block to the form that the other two methods take."""

    def resolve_shifts(self, shifts: Array, values: ArrayOrScalar) -> ArrayOrScalar:
        """Initialize the unset `shifts` from `values`, and return the shift of each row."""

    def accumulate(self, op: Op, accumulators: Array, values: ArrayOrScalar) -> None:
        """Reduce `values` into the `accumulators` of their groups."""


class _UngroupedSelection:
    """All rows belong to group 0."""

    def __init__(self, mask: ArrayOrScalar, block_rows: int) -> None:
        self._indices = None if mask is True else np.flatnonzero(mask)
        self.row_count = block_rows if self._indices is None else len(self._indices)

    def select(self, values: ArrayOrScalar) -> ArrayOrScalar:
        if self._indices is None or not isinstance(values, np.ndarray):
            return values
        return values.take(self._indices)

    def resolve_shifts(self, shifts: Array, values: ArrayOrScalar) -> ArrayOrScalar:
        if np.isnan(shifts[0]):
            shifts[0] = np.ravel(values)[0]
        return float(shifts[0])

    def accumulate(self, op: Op, accumulators: Array, values: ArrayOrScalar) -> None:
        if op is not Op.SUM:
            ufunc = REDUCTION_UFUNCS[op]
            accumulators[0] = ufunc.reduce(values, axis=None, initial=accumulators[0])
        elif isinstance(values, np.ndarray):
            accumulators[0] += np.add.reduce(values)
        else:
            accumulators[0] += values * self.row_count


class _SortedSelection(_UngroupedSelection):
    """The block is sorted by group, so each group is one contiguous reduction."""

    def __init__(self, mask: ArrayOrScalar, codes: Array, group_count: int) -> None:
        super().__init__(mask, len(codes))
        selected_codes = codes if self._indices is None else codes.take(self._indices)
        bounds = selected_codes.searchsorted(np.arange(group_count + 1, dtype=codes.dtype))
        lengths = np.diff(bounds)
        self._groups = np.flatnonzero(lengths)
        self._starts = bounds[self._groups]
        self._lengths = lengths[self._groups]

    def resolve_shifts(self, shifts: Array, values: ArrayOrScalar) -> ArrayOrScalar:
        current = shifts[self._groups]
        first_values = np.broadcast_to(values, self.row_count)[self._starts]
        resolved = np.where(np.isnan(current), first_values, current)
        shifts[self._groups] = resolved
        return resolved.repeat(self._lengths)

    def accumulate(self, op: Op, accumulators: Array, values: ArrayOrScalar) -> None:
        ufunc = REDUCTION_UFUNCS[op]
        if isinstance(values, np.ndarray):
            values = ufunc.reduceat(values, self._starts)
        elif op is Op.SUM:
            values = values * self._lengths
        accumulators[self._groups] = ufunc(accumulators[self._groups], values)


class _ScatterSelection:
    """Rows in any order. Excluded rows go to the discard group, so that no column is copied."""

    def __init__(self, mask: ArrayOrScalar, codes: Array, group_count: int) -> None:
        self._discard_code = group_count
        self._codes: Array = codes if mask is True else np.where(mask, codes, self._discard_code)
        self.row_count = len(codes)

    def select(self, values: ArrayOrScalar) -> ArrayOrScalar:
        return values

    def resolve_shifts(self, shifts: Array, values: ArrayOrScalar) -> ArrayOrScalar:
        shifts[self._discard_code] = 0
        row_shifts = shifts.take(self._codes)
        unset_rows = np.flatnonzero(np.isnan(row_shifts))
        if len(unset_rows):
            shifts[self._codes[unset_rows]] = np.broadcast_to(values, row_shifts.shape)[unset_rows]
            row_shifts = shifts.take(self._codes)
        return row_shifts

    def accumulate(self, op: Op, accumulators: Array, values: ArrayOrScalar) -> None:
        REDUCTION_UFUNCS[op].at(accumulators, self._codes, values)


class NumpyBlockScanner:
    """Implements `scan.BlockScanner` with one NumPy call per instruction and per slot."""

    def __init__(self, layout: AccumulatorLayout) -> None:
        self._layout = layout
        self._has_many_slots = len(layout.slots) >= _MIN_SLOTS_TO_SORT
        # Shifts come first, because the other slots read the deviations from them.
        self._indexed_slots = sorted(enumerate(layout.slots), key=lambda item: not item[1].is_shift)

    def get_block_scale(self, inputs: Sequence[Column], codes: GroupCodes | None) -> int:
        return 1

    def allocate_accumulators(self, group_count: int) -> Array:
        """The last group is an extra one: the discard group of `_ScatterSelection`."""
        return self._layout.initial_values[:, None].repeat(group_count + 1, axis=1)

    def scan_block(
        self, accumulators: Array, inputs: Sequence[Column], codes: GroupCodes | None, rows: slice
    ) -> None:
        row_count = rows.stop - rows.start
        group_count = accumulators.shape[1] - 1
        blocks = [np.asarray(column[rows], np.float64) for column in inputs]
        block_codes = None if codes is None else codes.read_block(rows)
        should_sort = (
            self._has_many_slots and row_count >= group_count * _MIN_ROWS_PER_GROUP_TO_SORT
        )
        if block_codes is not None and should_sort:
            narrow_codes = block_codes.astype(np.min_scalar_type(group_count))  # For a radix sort.
            order = narrow_codes.argsort(kind="stable")
            block_codes = narrow_codes.take(order)
            blocks = [block.take(order) for block in blocks]
        grouped_selection = _SortedSelection if should_sort else _ScatterSelection

        outputs = self._layout.program(blocks)
        selections_by_mask_id: dict[int, _RowSelection] = {}
        deviations: dict[Slot, ArrayOrScalar] = {}
        for index, slot in self._indexed_slots:
            mask = outputs[2 * index + 1]
            if not isinstance(mask, np.ndarray):
                if not mask:
                    continue
                mask = True
            selection = selections_by_mask_id.get(id(mask))
            if selection is None:
                if block_codes is None:
                    selection = _UngroupedSelection(mask, row_count)
                else:
                    selection = grouped_selection(mask, block_codes, group_count)
                selections_by_mask_id[id(mask)] = selection
            if not selection.row_count:
                continue

            values = selection.select(outputs[2 * index])
            if slot.is_shift:
                deviations[slot] = values - selection.resolve_shifts(accumulators[index], values)
                continue
            for position, shift in enumerate(slot.shifts):
                is_unit_weight = position == 0 and slot.term is ONE
                values = deviations[shift] if is_unit_weight else values * deviations[shift]
            selection.accumulate(slot.op, accumulators[index], values)


@lru_cache(maxsize=512)
def get_numpy_scanner(layout: AccumulatorLayout) -> NumpyBlockScanner:
    return NumpyBlockScanner(layout)
