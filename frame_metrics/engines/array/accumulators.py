"""Map mergeable reductions to the accumulators that a scan updates, and back to aggregate state.

A co-moment uses the shifted-data algorithm: it accumulates products of deviations from a shift,
which is a value from the group itself. This takes one pass, avoids the cancellation that a large
mean would cause, and gives exactly zero for a constant.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.program import Instruction, Program, get_row_program, is_row_input
from frame_metrics.engines.state import (
    REDUCTION_IDENTITIES,
    AggregateState,
    Comoment,
    divide_by_weight,
)
from frame_metrics.formula.graph import Formula
from frame_metrics.formula.operations import Op

# The largest accepted ratio of the sum of squares about the shift to that about the mean.
# A ratio of 1e4 cancels 4 of the 16 significant digits.
_MAX_CANCELLATION_RATIO = 1e4
# NumPy vectorizes these operations, whereas a JIT kernel would call the C library for each row.
_NUMPY_ONLY_OPS = frozenset({Op.POW, Op.LOG, Op.LOG1P, Op.EXP, Op.ARCTAN, Op.FLOOR})
_SLOT_ORDER = (Op.SUM, Op.MIN, Op.MAX)


@dataclass(frozen=True, eq=False)
class Slot:
    """One accumulator per group: the sum, minimum or maximum of `term` where `row_filter` holds.

    A sum first multiplies `term` by the row's deviation from each slot in `shifts`. A slot with
    `is_shift` accumulates nothing: it stores one value of `term` from its group.

    Slots compare by identity. `AccumulatorLayout` creates each distinct slot once.
    """

    op: Op
    term: Formula
    row_filter: Formula
    shifts: tuple[Slot, ...] = ()
    is_shift: bool = False


class SlotSignature(NamedTuple):
    """A `Slot` whose formulas are value indices of a program, and whose shifts are slot indices."""

    op: Op
    term: int
    row_filter: int
    shifts: tuple[int, ...]
    is_shift: bool


class KernelSignature(NamedTuple):
    """The structure of a scan kernel. It contains no column name and no value of a constant."""

    input_count: int
    constant_count: int
    instructions: tuple[Instruction, ...]
    slots: tuple[SlotSignature, ...]


class _ComomentSlots(NamedTuple):
    cross_product: Slot
    weight: Slot
    shift_a: Slot
    shift_b: Slot


class _PowerSumSlots(NamedTuple):
    """The weighted sums of the powers 0, 1 and 2 of the deviations from one shift."""

    weight: Slot
    deviations: Slot
    squared_deviations: Slot


class AccumulatorLayout:
    """The distinct slots that a sequence of mergeable reductions requires.

    Attributes:
        slots: Sums, then minima, then maxima, then shifts.
        initial_values: The value of each slot in an empty group. An unset shift is NaN.
        program: Computes `term` and `row_filter` of slot `i` as outputs `2 * i` and `2 * i + 1`.
    """

    def __init__(self, reductions: Sequence[Formula]) -> None:
        self._interned_slots: dict[Hashable, Slot] = {}
        self._simple_slots: dict[Formula, Slot] = {}
        self._comoment_slots: dict[Formula, _ComomentSlots] = {}
        self._power_sums_by_shift: dict[Slot, _PowerSumSlots] = {}
        for reduction in reductions:
            if reduction.op is Op.COMOMENT:
                self._add_comoment(reduction)
            else:
                slot = self._intern_slot(reduction.op, reduction.term, reduction.row_filter)
                self._simple_slots[reduction] = slot

        slots = chain(
            self._simple_slots.values(),
            *self._comoment_slots.values(),
            *self._power_sums_by_shift.values(),
        )
        self.slots = sorted(
            dict.fromkeys(slots), key=lambda slot: (slot.is_shift, _SLOT_ORDER.index(slot.op))
        )
        self._slot_indices = {slot: index for index, slot in enumerate(self.slots)}
        self.initial_values = np.array(
            [math.nan if slot.is_shift else REDUCTION_IDENTITIES[slot.op] for slot in self.slots]
        )
        self._outputs = [node for slot in self.slots for node in (slot.term, slot.row_filter)]
        self.program = get_row_program(*self._outputs)

    def _intern_slot(
        self,
        op: Op,
        term: Formula,
        row_filter: Formula,
        shifts: tuple[Slot, ...] = (),
        *,
        is_shift: bool = False,
    ) -> Slot:
        key = (op, id(term), id(row_filter), shifts, is_shift)
        if key not in self._interned_slots:
            self._interned_slots[key] = Slot(op, term, row_filter, shifts, is_shift)
        return self._interned_slots[key]

    def _add_comoment(self, comoment: Formula) -> None:
        def intern_weighted_sum(*shifts: Slot) -> Slot:
            return self._intern_slot(Op.SUM, comoment.weight, comoment.row_filter, shifts)

        weight = intern_weighted_sum()
        shift_a = self._intern_slot(Op.SUM, comoment.term, comoment.row_filter, is_shift=True)
        shift_b = self._intern_slot(Op.SUM, comoment.other, comoment.row_filter, is_shift=True)
        for shift in (shift_a, shift_b):
            self._power_sums_by_shift[shift] = _PowerSumSlots(
                weight, intern_weighted_sum(shift), intern_weighted_sum(shift, shift)
            )
        self._comoment_slots[comoment] = _ComomentSlots(
            intern_weighted_sum(shift_a, shift_b), weight, shift_a, shift_b
        )

    @cached_property
    def kernel_program(self) -> Program:
        """The part of `program` that a JIT kernel computes. NumPy supplies its inputs."""
        return Program(self._outputs, lambda node: is_row_input(node) or node.op in _NUMPY_ONLY_OPS)

    @cached_property
    def kernel_signature(self) -> KernelSignature:
        program = self.kernel_program
        slots = tuple(
            SlotSignature(
                op=slot.op,
                term=program.value_indices[slot.term],
                row_filter=program.value_indices[slot.row_filter],
                shifts=tuple(self._slot_indices[shift] for shift in slot.shifts),
                is_shift=slot.is_shift,
            )
            for slot in self.slots
        )
        return KernelSignature(
            len(program.inputs), len(program.constants), program.instructions, slots
        )

    def build_state(self, accumulators: Iterable[Array]) -> tuple[AggregateState, bool]:
        """Convert one array per slot to aggregate state. Trailing padding slots are ignored.

        Also returns whether a shift was an outlier that caused cancellation in any group.
        """
        values = dict(zip(self.slots, accumulators, strict=False))
        state: AggregateState = {
            reduction: values[slot] for reduction, slot in self._simple_slots.items()
        }
        offsets: dict[Slot, Array] = {}
        has_cancellation = False
        for shift, power_sums in self._power_sums_by_shift.items():
            deviations = values[power_sums.deviations]
            squares_about_shift = values[power_sums.squared_deviations]
            offsets[shift] = divide_by_weight(deviations, values[power_sums.weight])
            squares_about_mean = squares_about_shift - offsets[shift] * deviations
            if np.any(squares_about_shift > _MAX_CANCELLATION_RATIO * squares_about_mean):
                has_cancellation = True
        for reduction, slots in self._comoment_slots.items():
            weight = values[slots.weight]
            offset_a = offsets[slots.shift_a]
            offset_b = offsets[slots.shift_b]
            value = values[slots.cross_product] - weight * offset_a * offset_b
            value[np.isinf(value)] = np.nan  # The co-moment of an infinite term is undefined.
            state[reduction] = Comoment(
                value, weight, values[slots.shift_a], offset_a, values[slots.shift_b], offset_b
            )
        return state, has_cancellation

    def compute_mean_shifts(self, state: AggregateState) -> dict[int, Array]:
        """Return the group means, the shifts that minimize cancellation, by slot index."""
        means = {}
        for reduction, slots in self._comoment_slots.items():
            comoment = state[reduction]
            assert isinstance(comoment, Comoment)
            means[self._slot_indices[slots.shift_a]] = comoment.shift_a + comoment.offset_a
            means[self._slot_indices[slots.shift_b]] = comoment.shift_b + comoment.offset_b
        return means


@lru_cache(maxsize=512)
def get_accumulator_layout(*reductions: Formula) -> AccumulatorLayout:
    """Return the cached layout for the mergeable `reductions`."""
    return AccumulatorLayout(reductions)
