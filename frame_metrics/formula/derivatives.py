"""Symbolic differentiation of a formula's arithmetic, in forward mode."""

import operator
from collections.abc import Iterable
from functools import reduce

from frame_metrics.formula.graph import (
    ONE,
    ZERO,
    Formula,
    apply_operation,
    to_numeric,
    walk_nodes,
    where,
)
from frame_metrics.formula.operations import Op, OpKind


def add_terms(terms: Iterable[Formula]) -> Formula:
    """Return the sum of `terms`, omitting constant zeros."""
    nonzero_terms = [term for term in terms if term is not ZERO]
    return reduce(operator.add, nonzero_terms) if nonzero_terms else ZERO


def multiply_terms(left: Formula, right: Formula) -> Formula:
    """Return `left * right`, simplified if either is the constant 0 or 1."""
    if left is ZERO or right is ZERO:
        return ZERO
    if left is ONE:
        return right
    if right is ONE:
        return left
    return left * right


def differentiate(formula: Formula, variable: Formula) -> Formula:
    """Return the partial derivative of `formula` with respect to its subexpression `variable`.

    Conditions, and all other columns, reductions and windows, are held constant.
    """

    def is_leaf(node: Formula) -> bool:
        return node is variable or node.op.kind is not OpKind.ARITHMETIC

    derivatives: dict[Formula, Formula] = {}
    for node in walk_nodes([formula], stop=is_leaf):
        if is_leaf(node):
            derivatives[node] = ONE if node is variable else ZERO
        else:
            derivatives[node] = _apply_chain_rule(node, [derivatives[arg] for arg in node.args])
    return derivatives[formula]


def _apply_chain_rule(node: Formula, argument_derivatives: list[Formula]) -> Formula:
    if all(derivative is ZERO for derivative in argument_derivatives):
        return ZERO
    if node.op is Op.WHERE:
        _, then, otherwise = argument_derivatives
        return where(node.test, then, otherwise)
    return add_terms(map(multiply_terms, _build_partials(node), argument_derivatives, strict=True))


def _build_partials(node: Formula) -> list[Formula]:
    """Return the partial derivative of an operation with respect to each of its arguments."""
    match node.op:
        case Op.ADD:
            return [ONE, ONE]
        case Op.SUB:
            return [ONE, to_numeric(-1)]
        case Op.MUL:
            return [node.right, node.left]
        case Op.DIV:
            return [1 / node.right, -node / node.right]
        case Op.POW:
            lower_power = apply_operation(Op.POW, node.left, node.right - 1)
            return [node.right * lower_power, node * apply_operation(Op.LOG, node.left)]
        case Op.AT_LEAST:
            return [to_numeric(node.left >= node.right), to_numeric(node.left < node.right)]
        case Op.ABS:
            return [where(node.term < 0, -1, 1)]
        case Op.SQRT:
            # A root of zero comes from identical rows, whose standard error is 0 and not infinite.
            return [where(node == 0, 0, 0.5 / node)]
        case Op.LOG:
            return [1 / node.term]
        case Op.LOG1P:
            return [1 / (1 + node.term)]
        case Op.EXP:
            return [node]
        case Op.ARCTAN:
            return [1 / (1 + node.term**2)]
    return [ZERO]  # SIGN, FLOOR and NUMBER are step functions.
