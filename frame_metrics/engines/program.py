"""Linearize the elementwise part of a formula graph, and interpret it with NumPy.

A row program maps blocks of rows to blocks of rows. An aggregate program maps the per-group values
of reductions to the per-group values of metrics.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.formula.graph import Formula, walk_nodes
from frame_metrics.formula.operations import CONDITIONS, REDUCTIONS, WINDOWS, Op

# A scalar stands for the same value in every row. A condition that is a scalar `bool` lets later
# instructions skip their masking, which is the common case for data without missing values.
type ArrayOrScalar = Array | float


def _is_present(values: ArrayOrScalar) -> ArrayOrScalar:
    if not isinstance(values, np.ndarray):
        return bool(values == values)
    validity_mask: Array = values == values
    return True if np.count_nonzero(validity_mask) == validity_mask.size else validity_mask


def _apply_and(left: Array | bool, right: Array | bool) -> ArrayOrScalar:
    if left is True or right is False:
        return right
    if right is True or left is False:
        return left
    return left & right


def _apply_not(condition: Array | bool) -> ArrayOrScalar:
    return not condition if isinstance(condition, bool) else ~condition


def _to_float(condition: ArrayOrScalar) -> ArrayOrScalar:
    return condition.astype(np.float64) if isinstance(condition, np.ndarray) else float(condition)


def _apply_where(
    condition: ArrayOrScalar, if_true: ArrayOrScalar, if_false: ArrayOrScalar
) -> ArrayOrScalar:
    true_count = np.count_nonzero(condition)
    if true_count == 0:
        return if_false
    if true_count == getattr(condition, "size", 1):
        return if_true
    return np.where(condition, if_true, if_false)


_NUMPY_FUNCTIONS: dict[Op, Callable[..., ArrayOrScalar]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.POW: np.power,
    Op.ABS: np.abs,
    Op.SIGN: np.sign,
    Op.FLOOR: np.floor,
    Op.SQRT: np.sqrt,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.EXP: np.exp,
    Op.ARCTAN: np.arctan,
    Op.AT_LEAST: np.maximum,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.AND: _apply_and,
    Op.OR: np.logical_or,
    Op.NOT: _apply_not,
    Op.PRESENT: _is_present,
    Op.NUMBER: _to_float,
    Op.WHERE: _apply_where,
}


def is_row_input(node: Formula) -> bool:
    """Return whether `node` is an input of a row program: a column, a window or an aggregate."""
    if node.per_row:
        return node.op is Op.COLUMN or node.op in WINDOWS
    return node.op is not Op.CONSTANT and node.op not in CONDITIONS


def _is_reduction(node: Formula) -> bool:
    return node.op in REDUCTIONS


class Instruction(NamedTuple):
    """An operation and the indices of its operands in the value list of a `Program`."""

    op: Op
    operands: tuple[int, ...]


class Program:
    """A straight-line program that computes `outputs` from the nodes selected by `is_input`.

    Instructions address one list of values: the inputs, then the constants, then the result of each
    instruction. `value_indices` maps a node to its index in that list.
    """

    def __init__(self, outputs: Sequence[Formula], is_input: Callable[[Formula], bool]) -> None:
        self.inputs: list[Formula] = []
        self.constants: list[Formula] = []
        operations: list[Formula] = []
        for node in walk_nodes(outputs, is_input):
            if is_input(node):
                self.inputs.append(node)
            elif node.op is Op.CONSTANT:
                self.constants.append(node)
            else:
                operations.append(node)

        nodes = self.inputs + self.constants + operations
        self.value_indices = {node: index for index, node in enumerate(nodes)}
        self.instructions = tuple(
            Instruction(node.op, tuple(self.value_indices[operand] for operand in node.args))
            for node in operations
        )
        self._constant_values: list[float] = [node.value for node in self.constants]
        self._output_indices = [self.value_indices[node] for node in outputs]
        self._calls = [
            (_NUMPY_FUNCTIONS[op], operands, dead_operands)
            for (op, operands), dead_operands in zip(
                self.instructions, self._find_dead_operands(), strict=True
            )
        ]

    def _find_dead_operands(self) -> list[list[int]]:
        """For each instruction, list the operands that no later instruction or output reads."""
        last_use = {
            operand: position
            for position, instruction in enumerate(self.instructions)
            for operand in instruction.operands
        }
        for index in self._output_indices:
            last_use.pop(index, None)
        dead_operands: list[list[int]] = [[] for _ in self.instructions]
        for operand, position in last_use.items():
            dead_operands[position].append(operand)
        return dead_operands

    def __call__(self, inputs: Sequence[ArrayOrScalar]) -> list[ArrayOrScalar]:
        """Return the value of each output, given a value for each node of `self.inputs`."""
        values = [*inputs, *self._constant_values]
        for function, operands, dead_operands in self._calls:
            values.append(function(*[values[index] for index in operands]))
            for index in dead_operands:
                values[index] = 0  # The next instruction reuses this memory while it is in cache.
        return [values[index] for index in self._output_indices]


@lru_cache(maxsize=512)
def get_row_program(*row_expressions: Formula) -> Program:
    """Return the cached program that computes `row_expressions` from columns."""
    return Program(row_expressions, is_row_input)


@lru_cache(maxsize=512)
def get_aggregate_program(*aggregate_expressions: Formula) -> Program:
    """Return the cached program that computes `aggregate_expressions` from their reductions."""
    return Program(aggregate_expressions, _is_reduction)
