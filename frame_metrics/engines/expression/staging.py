"""Common subexpression elimination: selects the subexpressions to compute first, as columns.

An expression is a tree, so a subexpression with several uses is written out, and often computed,
once per use. Without staging, that takes exponential time if such subexpressions are nested.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from frame_metrics.formula.graph import Formula, walk_nodes
from frame_metrics.formula.operations import REDUCTIONS, Op

type Stages = list[list[Formula]]


def plan_stages(
    roots: Sequence[Formula],
    should_stage: Callable[[int, int], bool],
    *,
    is_input: Callable[[Formula], bool] = lambda node: False,
    get_cost: Callable[[Formula], int] = lambda node: 1,
    max_depth: float = math.inf,
) -> Stages:
    """Return the subexpressions to compute first, in stages that each read only earlier stages.

    Args:
        roots: The formulas to compute after the last stage.
        should_stage: Decides from a node's use count and cost. The cost includes that of the
            node's arguments, unless they are staged.
        is_input: Whether a node is already available as a column.
        get_cost: The cost of a node's own operation.
        max_depth: The depth of an unstaged expression at which it is always staged.
    """
    nodes = [node for node in walk_nodes(roots, stop=is_input) if node.args and not is_input(node)]
    use_counts = Counter([*roots, *(arg for node in nodes for arg in get_translated_args(node))])
    costs: dict[Formula, int] = {}
    depths: dict[Formula, int] = {}
    stages_needed: dict[Formula, int] = {}
    stages: Stages = []
    for node in nodes:
        args = get_translated_args(node)
        cost = get_cost(node) + sum(costs.get(arg, 0) for arg in args)
        depth = 1 + max(depths.get(arg, 0) for arg in args)
        stage_count = max(stages_needed.get(arg, 0) for arg in args)
        if should_stage(use_counts[node], cost) or depth >= max_depth:
            if stage_count == len(stages):
                stages.append([])
            stages[stage_count].append(node)
            stages_needed[node] = stage_count + 1
        else:
            costs[node] = cost
            depths[node] = depth
            stages_needed[node] = stage_count
    return stages


def validate_stage_count(stages: Stages, max_stages: int, target: str) -> None:
    """Raise ValueError if there are more than `max_stages` stages for the library `target`."""
    if len(stages) > max_stages:
        raise ValueError(
            f"the formula is too deep for {target}: it needs {len(stages)} stages of intermediate "
            f"columns, and the limit is {max_stages}; simplify it, or evaluate it on a pandas, "
            "Polars or Dask frame"
        )


def get_translated_args(node: Formula) -> tuple[Formula, ...]:
    """Return the arguments that appear in the expression of `node`, after null masking."""
    if is_square(node) or (node.op is Op.COVARIANCE and node.term is node.other):
        return node.args[:1]
    if node.op in REDUCTIONS and node.op is not Op.COUNT:
        return node.args[:-1]  # The row filter has moved into the terms.
    return node.args


def is_square(node: Formula) -> bool:
    return node.op is Op.MUL and node.left is node.right
