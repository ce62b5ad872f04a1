"""Guards against the rounding error of Polars' `rolling`, which updates sums incrementally.

Polars subtracts the rows that leave a window, so their rounding error remains in its sums. Without
guards, a sum of zeros could become a tiny nonzero divisor, a sum of squares negative, and a fill
value such as 1e20 would spoil later windows.
"""

import math

from frame_metrics.engines.expression.staging import is_square
from frame_metrics.engines.program import is_row_input
from frame_metrics.formula.graph import (
    UNDEFINED,
    ZERO,
    Formula,
    apply_operation,
    make_node,
    split_conjunction,
    substitute_nodes,
    walk_nodes,
)
from frame_metrics.formula.operations import REDUCTIONS, Op
from frame_metrics.planning.plan import find_reductions

# The result of these is non-negative if all of their numeric arguments are.
_SIGN_PRESERVING = frozenset({Op.WHERE, Op.ADD, Op.MUL, Op.DIV})
# Multiplying by this is exact, and overflows from a magnitude of 2**64. Polars' compensated sum
# retains about 2**-106 of a term that has left, so a smaller term leaves an error near 1e-13.
_OVERFLOW_SCALE = 2.0**960


def add_rolling_guards(formula: Formula) -> Formula:
    """Isolate outliers, clip non-negative sums at zero, and make a divisor of zeros exactly 0."""
    outer_nodes = walk_nodes([formula], stop=lambda node: node.op in REDUCTIONS)
    denominators = [node.right for node in outer_nodes if node.op is Op.DIV_UNLESS_ZERO]
    divisors = set(find_reductions(denominators))
    replacements = {}
    for total in filter(_accumulates_error, find_reductions([formula])):
        term, row_filter = total.args
        positive_nodes = {
            condition.right
            for condition in split_conjunction(row_filter)
            if condition.op is Op.LT and condition.left is ZERO
        }
        is_non_negative = _is_non_negative(term, positive_nodes)
        guarded = total if _is_bounded(term) else _isolate_outliers(total, is_non_negative)
        if is_non_negative:
            guarded = apply_operation(Op.AT_LEAST, guarded, 0)
        if total in divisors and term not in positive_nodes:
            magnitude = term if term.op is Op.ABS else abs(term)
            guarded = guarded * make_node(Op.SIGN, make_node(Op.MAX, magnitude, row_filter))
        replacements[total] = guarded
    return substitute_nodes([formula], replacements)[0]


def _isolate_outliers(total: Formula, is_non_negative: bool) -> Formula:
    """Compute a sum or mean such that a huge term affects only the windows that contain it.

    Polars counts infinite terms instead of adding them, so they leave no error. The terms are
    therefore scaled until the huge ones overflow, and a window with one uses the unscaled `total`.
    """
    scaled = make_node(total.op, total.term * _OVERFLOW_SCALE, total.row_filter)
    for infinity in (math.inf,) if is_non_negative else (math.inf, -math.inf):
        scaled = apply_operation(Op.REPLACE, scaled, infinity, UNDEFINED)
    return make_node(Op.COALESCE, scaled * (1 / _OVERFLOW_SCALE), total)


def _is_bounded(term: Formula) -> bool:
    """Return whether `term` is `|a - b| / (|a| + |b|)` or else 0, which cannot be an outlier."""
    if term.op is Op.WHERE and term.then is ZERO:
        term = term.otherwise
    if term.op is not Op.DIV or term.left.op is not Op.ABS:
        return False
    [difference] = term.left.args
    if difference.op is not Op.SUB or term.right.op is not Op.ADD:
        return False
    return set(term.right.args) == set(map(abs, difference.args))


def _accumulates_error(reduction: Formula) -> bool:
    """Return whether `reduction` is an inexact sum that Polars updates incrementally.

    Counts are exact. A term that reads a window or an aggregate is summed anew for each window.
    """
    if reduction.op not in (Op.SUM, Op.MEAN) or reduction.term.op in (Op.CONSTANT, Op.NUMBER):
        return False
    inputs = filter(is_row_input, walk_nodes(reduction.args, stop=is_row_input))
    return all(node.op is Op.COLUMN for node in inputs)


def _is_non_negative(term: Formula, positive_nodes: set[Formula]) -> bool:
    """Return whether `term` is provably non-negative if `positive_nodes` are positive."""

    def is_known_non_negative(node: Formula) -> bool:
        if node.op is Op.CONSTANT:
            return not node.value < 0  # This includes NaN.
        return node.op is Op.ABS or node in positive_nodes or is_square(node)

    non_negative: set[Formula] = set()
    for node in walk_nodes([term], stop=lambda node: node.op not in _SIGN_PRESERVING):
        operands = (node.then, node.otherwise) if node.op is Op.WHERE else node.args
        if is_known_non_negative(node) or (
            node.op in _SIGN_PRESERVING and non_negative.issuperset(operands)
        ):
            non_negative.add(node)
    return term in non_negative
