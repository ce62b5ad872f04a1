"""Rebuilds long chains of an associative operation as balanced trees.

Narwhals and the SQL engines recurse once for each level of an expression, so a sum of 1,000 terms
must not reach them as a chain of depth 1,000.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import batched

from frame_metrics.formula.graph import Formula, make_node, rebuild_node, walk_nodes
from frame_metrics.formula.operations import Op

# A chain of up to this many operands keeps its order of evaluation, and so its rounding.
MAX_CHAIN_LENGTH = 32
_ASSOCIATIVE = frozenset({Op.ADD, Op.MUL, Op.AND, Op.OR})


def balance_chains(formulas: Sequence[Formula]) -> list[Formula]:
    """Balance every chain of more than `MAX_CHAIN_LENGTH` operands.

    A subexpression with several uses ends a chain, so it is still computed once.
    """
    if all(formula.depth < MAX_CHAIN_LENGTH for formula in formulas):
        return list(formulas)
    nodes = walk_nodes(formulas)
    use_counts = Counter([*formulas, *(arg for parent in nodes for arg in parent.args)])
    inner_nodes = {
        arg
        for parent in nodes
        if parent.op in _ASSOCIATIVE
        for arg in parent.args
        if arg.op is parent.op and use_counts[arg] == 1
    }
    rebuilt: dict[Formula, Formula] = {}
    for node in nodes:
        is_chain_root = node.op in _ASSOCIATIVE and node not in inner_nodes
        operands = _list_operands(node, inner_nodes) if is_chain_root else []
        if len(operands) > MAX_CHAIN_LENGTH:
            rebuilt[node] = _build_tree(node.op, [rebuilt[operand] for operand in operands])
        else:
            rebuilt[node] = rebuild_node(node, rebuilt)
    return [rebuilt[formula] for formula in formulas]


def _list_operands(root: Formula, inner_nodes: set[Formula]) -> list[Formula]:
    """List the operands of the chain at `root` from left to right, with repeats."""
    operands = []
    stack = list(reversed(root.args))
    while stack:
        node = stack.pop()
        if node in inner_nodes:
            stack.extend(reversed(node.args))
        else:
            operands.append(node)
    return operands


def _build_tree(op: Op, operands: Sequence[Formula]) -> Formula:
    while len(operands) > 1:
        pairs = batched(operands, 2, strict=False)
        operands = [make_node(op, *pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return operands[0]
