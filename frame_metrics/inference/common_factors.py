"""The removal of what all models have in common from a metric that is tested.

Two models have the same R² exactly if they have the same squared error, so both tests have the same
null hypothesis. On a skewed target one row can dominate both terms of the ratio, which hides its
variance; the test of the numerator alone keeps its level.
"""

import copy

from frame_metrics.formula.graph import Formula, is_guarded_division
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import find_role_nodes, is_model_specific
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.query import QuerySpec

# Each of these is monotone in one operand while the other is fixed; a quotient, in its numerator.
_MONOTONE_OPERATIONS = frozenset([Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SQRT])


def remove_common_factors(query: QuerySpec) -> QuerySpec | None:
    """Return the query of its only metric's model-specific part, or None if nothing is removed."""
    [(name, metric)] = query.metrics.items()
    if query.averaging_keys or metric.direction == "closest":
        return None

    def depends_on_model(formula: Formula) -> bool:
        roles = (node.value for node in find_role_nodes([formula]))
        return any(is_model_specific(role, query.pivoted_columns) for role in roles)

    core = metric.formula
    has_common_factor = False
    while is_guarded_division(core) or core.op in _MONOTONE_OPERATIONS:
        node = core.otherwise if is_guarded_division(core) else core
        operands = list(filter(depends_on_model, node.args))
        if len(operands) != 1 or (node.op is Op.DIV and operands[0] is not node.left):
            break
        [core] = operands
        has_common_factor |= any(find_role_nodes([arg]) for arg in node.args if arg is not core)

    get_roles = query.semantics.get_required_roles
    has_same_rows = len(get_roles([core])) == len(get_roles([metric.formula]))
    if not (has_common_factor and has_same_rows):
        return None
    return copy.replace(query, metrics={name: Metric.from_formula(core)})
