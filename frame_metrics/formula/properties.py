"""Properties of a metric that are derived from the structure of its formula."""

import math
from collections.abc import Sequence

from frame_metrics.formula.graph import Formula, walk_nodes
from frame_metrics.formula.operations import REDUCTIONS, Function, Op


def is_total(formula: Formula) -> bool:
    """Return whether the value grows with the row count, as a sum does and a mean does not.

    `formula` is an aggregate expression, before or after lowering.
    """
    return _infer_growth_order(formula) > 0


def is_size_invariant(formula: Formula) -> bool:
    """Return whether values from different row counts are comparable, as means are.

    This is false for a total, and for a minimum or maximum, which more rows make more extreme.
    `formula` is an aggregate expression, before or after lowering.
    """
    outer_nodes = walk_nodes([formula], stop=lambda node: node.op in REDUCTIONS)
    return not any(map(_is_extreme, outer_nodes)) and _infer_growth_order(formula) == 0


def uses_extreme_value(formula: Formula) -> bool:
    """Return whether `formula` contains a minimum, a maximum, or a quantile at level 0 or 1."""
    return any(map(_is_extreme, walk_nodes([formula])))


def uses_cumulative_sum(formula: Formula) -> bool:
    """Return whether `formula` calls `cumulative`."""
    return any(
        node.op is Op.WINDOW_CALL and node.value.function is Function.CUMULATIVE
        for node in walk_nodes([formula])
    )


def _is_extreme(node: Formula) -> bool:
    if node.op is not Op.AGGREGATE_CALL:
        return node.op in (Op.MIN, Op.MAX)
    return node.value.function in (Function.MIN, Function.MAX) or node.value.level in (0, 1)


def _infer_growth_order(formula: Formula) -> float:
    """Return the k for which the value is proportional to n**k if the data is repeated n times."""
    orders: dict[Formula, float] = {}
    for node in walk_nodes([formula]):
        orders[node] = _combine_growth_orders(node, [orders[arg] for arg in node.args])
    return orders[formula]


def _combine_growth_orders(node: Formula, argument_orders: Sequence[float]) -> float:
    match node.op, argument_orders:
        case Op.CONSTANT, _ if node.value == 0 or math.isnan(node.value):
            return -math.inf  # The zero or undefined branch of a guard does not affect the order.
        case ((Op.ADD | Op.SUB | Op.AT_LEAST), [left, right]) | (Op.WHERE, [_, left, right]):
            return max(left, right)
        case Op.MUL, [left, right]:
            return left + right
        case Op.DIV, [left, right]:
            return left - right
        case Op.POW, [base, _] if node.right.op is Op.CONSTANT:
            return base * float(node.right.value)
        case Op.SQRT, [term]:
            return term / 2
        case Op.ABS, [term]:
            return term
        case Op.EXP, [term] if term > 0:
            return math.inf
        case Op.SUM, [term, _]:
            return term + 1
        case Op.COMOMENT, [term, other, _, _]:
            return term + other + 1
        case Op.AGGREGATE_CALL, [_, term, other]:
            # `term` and `other` are the constant 1 in an aggregate that does not use them.
            return (
                term + other + (1 if node.value.function in (Function.TOTAL, Function.COUNT) else 0)
            )
        case Op.WINDOW_CALL, [_, term] if node.value.function is not Function.RANK:
            return term + (1 if node.value.function is Function.CUMULATIVE else 0)
    return 0
