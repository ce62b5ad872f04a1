"""The JIT implementation of the scan: one fused, vectorized loop for all slots of a layout.

Row expressions are evaluated on vectors of consecutive rows. Without groups, each slot is a vector
accumulator. With groups, the vectors are transposed, and each row updates up to four adjacent
slots of its group with one instruction. The accumulators are therefore stored group by group:

    | group 0: slot 0, slot 1, ..., padding | group 1: slot 0, slot 1, ..., padding | ...
"""

import math
import operator
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.accumulators import AccumulatorLayout, KernelSignature
from frame_metrics.engines.array.columns import Column, GroupCodes, MaskedBlock, read_native_block
from frame_metrics.engines.array.jit.compiler import JitKernel, Static
from frame_metrics.engines.array.jit.ir import IRBuilder, Pointer, Value
from frame_metrics.engines.program import get_row_program
from frame_metrics.engines.state import REDUCTION_IDENTITIES
from frame_metrics.formula.graph import Formula
from frame_metrics.formula.operations import Op

_UNGROUPED_LANES = 8
_GROUPED_LANES = 4  # Wider vectors are slow to transpose.
_MAX_LANES = max(_UNGROUPED_LANES, _GROUPED_LANES)
# The numbers of adjacent slots that one instruction may update, largest first.
_SLOT_RUN_LENGTHS = (4, 2, 1)
_FLOATS_PER_CACHE_LINE = 8
# Accumulators larger than this (256 KiB) are prefetched `_PREFETCH_DISTANCE_ROWS` rows ahead.
_MAX_CACHED_FLOATS = 1 << 15
_PREFETCH_DISTANCE_ROWS = 128
# Multiples of `threads.BLOCK_ROWS`. A block must fit in cache only if its data is copied.
_ZERO_COPY_BLOCK_SCALE = 16
_DEFAULT_BLOCK_SCALE = 2


def _emit_sign(value: Value) -> Value:
    return (value > 0).select(1.0, (value < 0).select(-1.0, value))


def _emit_nan_propagating_maximum(left: Value, right: Value) -> Value:
    return right.is_not_nan().select(left.maximum(right), right)


_EMITTERS: dict[Op, Callable[..., Value]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.ABS: abs,
    Op.SIGN: _emit_sign,
    Op.SQRT: Value.sqrt,
    Op.AT_LEAST: _emit_nan_propagating_maximum,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: Value.equals,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: operator.invert,
    Op.PRESENT: Value.is_not_nan,
    Op.NUMBER: lambda condition: condition.select(1.0, 0.0),
    Op.WHERE: Value.select,
}
_REDUCTION_EMITTERS: dict[Op, Callable[[Value, Value], Value]] = {
    Op.SUM: operator.add,
    Op.MIN: Value.minimum,
    Op.MAX: Value.maximum,
}


class _ScanArguments[Buffer, Integer](NamedTuple):
    """The run-time arguments of the kernel: arrays and ints, or `Pointer` and `Value` inside it.

    The kernel accumulates the rows `start_row:stop_row`. It loads whole vectors, so `stop_row` must
    be at least `_MAX_LANES`.
    """

    accumulators: Buffer
    scratch: Buffer  # `_MAX_LANES` floats per slot.
    constants: Buffer
    start_row: Integer
    stop_row: Integer
    should_prefetch: Integer
    codes: Buffer | None
    inputs: list[MaskedBlock[Buffer]]


class JitBlockScanner:
    """Implements `scan.BlockScanner` with one kernel call per block."""

    def __init__(self, layout: AccumulatorLayout) -> None:
        program = layout.kernel_program
        self._signature = Static(layout.kernel_signature)
        self._constants = np.array([node.value for node in program.constants], np.float64)
        self._initial_values = np.resize(layout.initial_values, _pad_slot_count(len(layout.slots)))
        self._reduced_slot_count = sum(not slot.is_shift for slot in layout.slots)
        self._column_indices = {node: index for index, node in enumerate(layout.program.inputs)}
        self._kernel_inputs = program.inputs
        # Inputs such as logarithms, which NumPy computes for each block before the kernel runs.
        self._numpy_inputs = [node for node in program.inputs if node not in self._column_indices]

    def get_block_scale(self, inputs: Sequence[Column], codes: GroupCodes | None) -> int:
        if self._numpy_inputs:
            return 1
        is_zero_copy = codes is None and all(
            isinstance(column, np.ndarray) and column.flags.c_contiguous for column in inputs
        )
        return _ZERO_COPY_BLOCK_SCALE if is_zero_copy else _DEFAULT_BLOCK_SCALE

    def allocate_accumulators(self, group_count: int) -> Array:
        """Return a transposed view, so that the slots of each group are adjacent in memory."""
        group_stride = len(self._initial_values)
        by_group = _allocate_aligned(group_count * group_stride).reshape(group_count, group_stride)
        by_group[:] = self._initial_values
        return by_group.T

    def scan_block(
        self, accumulators: Array, inputs: Sequence[Column], codes: GroupCodes | None, rows: slice
    ) -> None:
        _scan_rows(self._signature, self._build_arguments(accumulators, inputs, codes, rows))

    def accumulate_block(self, accumulators: Array, inputs: Sequence[Column], rows: slice) -> Array:
        """Continue from the `accumulators` of one group, and return their value after each row.

        The result is indexed by [slot, row], and omits the shifts.
        """
        arguments = self._build_arguments(accumulators, inputs, None, rows)
        output = np.empty((self._reduced_slot_count, arguments.stop_row))
        _scan_rows_cumulatively(self._signature, arguments, output)
        return output[:, arguments.start_row :]

    def _build_arguments(
        self, accumulators: Array, inputs: Sequence[Column], codes: GroupCodes | None, rows: slice
    ) -> _ScanArguments[Array, int]:
        blocks = self._read_kernel_inputs(inputs, rows)
        block_codes = None if codes is None else codes.read_block(rows)
        row_count = rows.stop - rows.start
        padding = max(_MAX_LANES - row_count, 0)
        if padding:
            blocks = [_pad_block(block, padding) for block in blocks]
            block_codes = None if block_codes is None else _pad_front(block_codes, padding)
        return _ScanArguments(
            accumulators=accumulators.T,
            scratch=np.empty(len(accumulators) * _MAX_LANES),
            constants=self._constants,
            start_row=padding,
            stop_row=padding + row_count,
            should_prefetch=accumulators.size > _MAX_CACHED_FLOATS,
            codes=block_codes,
            inputs=blocks,
        )

    def _read_kernel_inputs(self, inputs: Sequence[Column], rows: slice) -> list[MaskedBlock]:
        computed: dict[Formula, MaskedBlock] = {}
        if self._numpy_inputs:
            program = get_row_program(*self._numpy_inputs)
            columns = [inputs[self._column_indices[node]] for node in program.inputs]
            results = program([np.asarray(column[rows], np.float64) for column in columns])
            for node, result in zip(self._numpy_inputs, results, strict=True):
                values = np.broadcast_to(result, rows.stop - rows.start)
                computed[node] = MaskedBlock(np.ascontiguousarray(values), None)
        return [
            computed.get(node) or read_native_block(inputs[self._column_indices[node]], rows)
            for node in self._kernel_inputs
        ]


@lru_cache(maxsize=512)
def get_jit_scanner(layout: AccumulatorLayout) -> JitBlockScanner:
    return JitBlockScanner(layout)


def _pad_front(values: Array, padding: int) -> Array:
    """Prepend `padding` copies of the first element."""
    return values.take(np.arange(-padding, len(values)), mode="clip")


def _pad_block(block: MaskedBlock, padding: int) -> MaskedBlock:
    values, mask = block
    padded_mask = None if mask is None else _pad_front(mask, padding)
    return MaskedBlock(_pad_front(values, padding), padded_mask)


def _pad_slot_count(slot_count: int) -> int:
    """Round up to a multiple of 4, so that an aligned run of 4 slots is within one cache line."""
    return slot_count + (-slot_count % max(_SLOT_RUN_LENGTHS))


def _allocate_aligned(size: int) -> Array:
    """Return an uninitialized float64 array that starts at a cache line boundary."""
    memory = np.empty(size + _FLOATS_PER_CACHE_LINE)
    start = -(memory.ctypes.data // memory.itemsize) % _FLOATS_PER_CACHE_LINE
    return memory[start : start + size]


@JitKernel
def _scan_rows(
    builder: IRBuilder, signature: KernelSignature, arguments: _ScanArguments[Pointer, Value]
) -> None:
    emitter = _ScanEmitter(builder, signature, arguments)
    if arguments.codes is None:
        emitter.emit_ungrouped_scan()
    else:
        emitter.emit_grouped_scan()


@JitKernel
def _scan_rows_cumulatively(
    builder: IRBuilder,
    signature: KernelSignature,
    arguments: _ScanArguments[Pointer, Value],
    output: Pointer,
) -> None:
    _ScanEmitter(builder, signature, arguments).emit_cumulative_scan(output)


class _ScanEmitter:
    """Emits the IR of the scan kernel."""

    def __init__(
        self,
        builder: IRBuilder,
        signature: KernelSignature,
        arguments: _ScanArguments[Pointer, Value],
    ) -> None:
        self._builder = builder
        self._signature = signature
        self._arguments = arguments
        self._lane_count = _UNGROUPED_LANES if arguments.codes is None else _GROUPED_LANES
        self._group_stride = _pad_slot_count(len(signature.slots))
        self._constants = [
            arguments.constants[index].splat(self._lane_count)
            for index in range(signature.constant_count)
        ]
        # Shifts come last in a layout, so an index into this list is also a slot index.
        self._reduced_slots = [slot for slot in signature.slots if not slot.is_shift]

    def emit_ungrouped_scan(self) -> None:
        """Reduce each slot in a vector, and add its lanes to the accumulator at the end."""
        builder = self._builder
        accumulators = self._arguments.accumulators
        scratch = self._arguments.scratch
        ops = [slot.op for slot in self._reduced_slots]
        totals = [
            builder.make_variable(builder.to_value(REDUCTION_IDENTITIES[op], self._lane_count))
            for op in ops
        ]
        with self._for_each_vector() as (row, is_new_lane):
            updates = self._emit_slot_updates(row, is_new_lane, [accumulators])
            for op, total, update in zip(ops, totals, updates, strict=True):
                total.store(_REDUCTION_EMITTERS[op](total, update))
        for index, total in enumerate(totals):
            scratch[index * self._lane_count] = total
        with builder.for_range(0, self._lane_count) as lane:
            for index, op in enumerate(ops):
                accumulators[index] = _REDUCTION_EMITTERS[op](
                    accumulators[index], scratch[lane + index * self._lane_count]
                )

    def emit_cumulative_scan(self, output: Pointer) -> None:
        """Write each slot's running reduction to `output`, a matrix of `stop_row` columns."""
        accumulators = self._arguments.accumulators
        lane_count = self._lane_count
        ops = [slot.op for slot in self._reduced_slots]
        totals = [
            self._builder.make_variable(accumulators[index].splat(lane_count))
            for index in range(len(ops))
        ]
        with self._for_each_vector() as (row, is_new_lane):
            updates = self._emit_slot_updates(row, is_new_lane, [accumulators])
            for index, (op, total, update) in enumerate(zip(ops, totals, updates, strict=True)):
                running = _REDUCTION_EMITTERS[op](total, _emit_prefix_reduction(op, update))
                total.store(running.shuffle(running, [lane_count - 1] * lane_count))
                slot_output = output + self._arguments.stop_row * index
                slot_output[row] = is_new_lane.select(
                    running, slot_output.load_floats(row, lane_count)
                )

    def emit_grouped_scan(self) -> None:
        """Compute the updates for a vector of rows, and apply them to one group after another."""
        ops = [slot.op for slot in self._reduced_slots]
        with self._for_each_vector() as (row, is_new_lane):
            with self._builder.if_then(self._arguments.should_prefetch > 0):
                self._emit_prefetch(row)
            groups = [self._locate_group(row + lane) for lane in range(self._lane_count)]
            updates = self._emit_slot_updates(row, is_new_lane, groups)
            for run in _find_slot_runs(ops):
                emit_reduction = _REDUCTION_EMITTERS[ops[run.start]]
                updates_by_row = _transpose(updates[run.start : run.stop])
                for group, update in zip(groups, updates_by_row, strict=True):
                    current = group.load_floats(run.start, len(run))
                    group[run.start] = emit_reduction(current, update)

    @contextmanager
    def _for_each_vector(self) -> Generator[tuple[Value, Value]]:
        """Yield the first row of each vector, and the mask of its lanes that were not seen before.

        The last vector is moved back to end at `stop_row`, so it may overlap the previous one.
        """
        start_row = self._arguments.start_row
        stop_row = self._arguments.stop_row
        with self._builder.for_range(start_row, stop_row, self._lane_count) as first_new_row:
            row = first_new_row.minimum(stop_row - self._lane_count)
            lane_indices = self._builder.make_vector(range(self._lane_count))
            yield row, lane_indices >= (first_new_row - row).splat(self._lane_count)

    def _locate_group(self, row: Value) -> Pointer:
        """Return the address of the accumulators of the group of `row`."""
        accumulators = self._arguments.accumulators
        codes = self._arguments.codes
        return accumulators if codes is None else accumulators + codes[row] * self._group_stride

    def _emit_prefetch(self, row: Value) -> None:
        later_row = (row + _PREFETCH_DISTANCE_ROWS).minimum(
            self._arguments.stop_row - self._lane_count
        )
        for lane in range(self._lane_count):
            group = self._locate_group(later_row + lane)
            for offset in range(0, self._group_stride, _FLOATS_PER_CACHE_LINE):
                group.prefetch(offset)

    def _load_input(self, block: MaskedBlock[Pointer], row: Value) -> Value:
        """Load a vector of float64, with NaN for each null."""
        values = block.values.load_floats(row, self._lane_count)
        if block.validity_mask is None:
            return values
        return block.validity_mask.load_mask(row, self._lane_count).select(values, math.nan)

    def _emit_slot_updates(
        self, row: Value, is_new_lane: Value, groups: Sequence[Pointer]
    ) -> list[Value]:
        """Return a vector for each reduced slot, with the identity in the lanes that it excludes.

        `groups` has the accumulators of each lane, or a single pointer that all lanes share.
        """
        values = [self._load_input(block, row) for block in self._arguments.inputs]
        values += self._constants
        for op, operands in self._signature.instructions:
            values.append(_EMITTERS[op](*[values[index] for index in operands]))

        slots = self._signature.slots
        filter_indices = dict.fromkeys(slot.row_filter for slot in slots)
        masks = {index: values[index] & is_new_lane for index in filter_indices}
        deviations = {
            index: self._emit_deviations(
                index, values[slot.term], masks[slot.row_filter], row, groups
            )
            for index, slot in enumerate(slots)
            if slot.is_shift
        }
        updates = []
        for slot in self._reduced_slots:
            product = values[slot.term]
            for shift_index in slot.shifts:
                product *= deviations[shift_index]
            updates.append(masks[slot.row_filter].select(product, REDUCTION_IDENTITIES[slot.op]))
        return updates

    def _emit_deviations(
        self, slot_index: int, values: Value, mask: Value, row: Value, groups: Sequence[Pointer]
    ) -> Value:
        """Return `values` minus the shift of each lane's group.

        A shift that is still NaN is first set to the group's first unmasked value.
        """
        builder = self._builder
        scratch = self._arguments.scratch
        stored_shifts = groups[0][slot_index].splat(self._lane_count)
        for lane_index, group in enumerate(groups[1:], start=1):
            stored_shifts = stored_shifts.with_lane(lane_index, group[slot_index])
        shifts = builder.make_variable(stored_shifts)
        with builder.if_then((mask & ~stored_shifts.is_not_nan()).any(), unlikely=True):
            # Lanes are handled one at a time, because several may belong to the same group.
            scratch[0] = mask.select(values, math.nan)
            with builder.for_range(0, self._lane_count) as lane:
                group = self._locate_group(row + lane)
                stored_shift = group[slot_index]
                shift = stored_shift.is_not_nan().select(stored_shift, scratch[lane])
                scratch[lane] = shift
                group[slot_index] = shift
            shifts.store(scratch.load_floats(0, self._lane_count))
        return values - shifts


def _emit_prefix_reduction(op: Op, vector: Value) -> Value:
    """Return the reduction of the lanes up to each lane, by the scan of Hillis and Steele."""
    lane_count = vector.lane_count
    identities = vector.coerce(REDUCTION_IDENTITIES[op])
    if op is not Op.SUM:
        vector = vector.is_not_nan().select(vector, identities)  # An extreme ignores NaN.
    for step in range(lane_count.bit_length() - 1):
        first_lane = lane_count - 2**step
        shifted = identities.shuffle(vector, range(first_lane, first_lane + lane_count))
        vector = _REDUCTION_EMITTERS[op](vector, shifted)
    return vector


def _find_slot_runs(ops: Sequence[Op]) -> list[range]:
    """Split the slot indices into runs of 4, 2 or 1 adjacent slots that have the same operation."""
    runs = []
    start = 0
    for _, equal_ops in groupby(ops):
        stop = start + len(list(equal_ops))
        for length in _SLOT_RUN_LENGTHS:
            while start + length <= stop:
                runs.append(range(start, start + length))
                start += length
    return runs


def _transpose(vectors: Sequence[Value]) -> list[Value]:
    """Return, for each lane, the vector (or scalar) made of that lane of each of `vectors`."""
    interleaved = _interleave(vectors)
    size = len(vectors)
    if size == 1:
        return [interleaved.extract_lane(index) for index in range(interleaved.lane_count)]
    return [
        interleaved.shuffle(interleaved, range(start, start + size))
        for start in range(0, interleaved.lane_count, size)
    ]


def _interleave(vectors: Sequence[Value]) -> Value:
    """Merge 1, 2 or 4 vectors into one: lane 0 of each, then lane 1 of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    even = _interleave(vectors[::2])
    odd = _interleave(vectors[1::2])
    lane_count = even.lane_count
    indices = [index for lane in range(lane_count) for index in (lane, lane_count + lane)]
    return even.shuffle(odd, indices)
