"""Moves each reduction's row filter into its terms as nulls, which native aggregates skip."""

from collections.abc import Mapping
from functools import lru_cache

from frame_metrics.engines.expression.rewrites.balancing import balance_chains
from frame_metrics.engines.expression.staging import is_square
from frame_metrics.engines.program import is_row_input
from frame_metrics.formula.graph import (
    ONE,
    Formula,
    all_of,
    is_present,
    make_node,
    rewrite_nodes,
    split_conjunction,
    walk_nodes,
)
from frame_metrics.formula.operations import COMPARISONS, CONDITIONS, LAGS, REDUCTIONS, Op

# The value of a comparison node that returns null for a null operand, instead of false.
NULLABLE = "nullable"


@lru_cache(maxsize=128)
def apply_null_masks(*formulas: Formula) -> tuple[Formula, ...]:
    """Mask the terms of each reduction in `formulas`. Only a `COUNT` keeps its row filter.

    The result is balanced, because masking rebuilds the row filters as chains.
    """
    return tuple(balance_chains(rewrite_nodes(formulas, _mask_reduction)))


@lru_cache(maxsize=128)
def reuse_masks_for_counts(*formulas: Formula) -> tuple[Formula, ...]:
    """Count the non-null values of a masked column, where that equals the count of a row filter.

    `formulas` are the result of `apply_null_masks`. The filter then has a single use, so a SQL
    query needs no column for it, and no cast for each row.
    """
    masked_columns = {
        node.row_filter: node
        for node in walk_nodes(formulas)
        if node.op is Op.MASKED
        and node.term.op is Op.COLUMN
        and is_present(node.term) in set(split_conjunction(node.row_filter))
    }

    def rewrite_count(node: Formula) -> Formula:
        if node.op is not Op.COUNT:
            return node
        is_negated = node.row_filter.op is Op.NOT
        row_filter = node.row_filter.args[0] if is_negated else node.row_filter
        if row_filter not in masked_columns:
            return node
        count = make_node(Op.COUNT_VALUES, masked_columns[row_filter], ONE)
        return make_node(Op.COUNT, ONE) - count if is_negated else count

    return tuple(rewrite_nodes(formulas, rewrite_count))


def _mask_reduction(node: Formula) -> Formula:
    if node.op not in REDUCTIONS:
        return node
    *terms, row_filter = node.args
    if node.op is Op.SUM and node.term is ONE:
        return make_node(Op.COUNT, row_filter)
    masked_terms = [_mask_term(term, row_filter) for term in terms]
    return make_node(node.op, *masked_terms, ONE, value=node.value)


def _mask_term(term: Formula, row_filter: Formula) -> Formula:
    """Make `term` null outside `row_filter`.

    If possible it masks one column instead of the whole term, so that terms share the mask.
    """
    conditions = split_conjunction(row_filter)
    present_nodes = [
        condition.term
        for condition in conditions
        if condition.op is Op.PRESENT and condition.value is None
    ]
    column = next((node for node in present_nodes if node.op is Op.COLUMN), None)
    if column is None:
        return make_node(Op.MASKED, term, row_filter)

    not_nan = set(present_nodes)
    for lag in (node for node in present_nodes if node.op in LAGS):
        # A lag is expensive, so it propagates its own null and is not repeated in the mask.
        nullable_term = _propagate_null(term, lag, make_node(Op.NAN_TO_NULL, lag), not_nan)
        if nullable_term is not None:
            term = nullable_term
            conditions = [condition for condition in conditions if condition is not is_present(lag)]

    row_filter = all_of(conditions)
    masked_term = _propagate_null(term, column, make_node(Op.MASKED, column, row_filter), not_nan)
    return make_node(Op.MASKED, term, row_filter) if masked_term is None else masked_term


def _propagate_null(
    term: Formula, source: Formula, nullable_source: Formula, not_nan: set[Formula]
) -> Formula | None:
    """Replace enough uses of `source` in `term` that a null `nullable_source` makes `term` null.

    Returns None if that is impossible. `not_nan` has the nodes that are not NaN on unmasked rows.
    """

    def blocks_null(node: Formula) -> bool:
        if node.op in COMPARISONS and node.per_row:
            # A plain comparison propagates null, but is wrong if its right operand is NaN.
            return node.right.op is not Op.CONSTANT and node.right not in not_nan
        return not node.args or not node.per_row or is_row_input(node) or node.op in CONDITIONS

    nullable_forms = {source: nullable_source}
    for node in walk_nodes([term], stop=blocks_null):
        if not blocks_null(node) and (form := _make_nullable(node, nullable_forms)) is not None:
            nullable_forms[node] = form
    return nullable_forms.get(term)


def _make_nullable(node: Formula, nullable_forms: Mapping[Formula, Formula]) -> Formula | None:
    """Rebuild `node` with the fewest nullable arguments that make it null, or return None."""
    candidates = {index for index, arg in enumerate(node.args) if arg in nullable_forms}
    if node.op is Op.WHERE:
        # A null test selects the last branch, so that branch must be null too.
        required = {0 if 0 in candidates else 1, 2}
    elif is_square(node):
        required = {0, 1}  # Both, so that the node remains a square.
    elif node.op is Op.AT_LEAST:
        required = {0}  # A null bound is ignored.
    else:
        required = {min(candidates, default=0)}
    if not required <= candidates:
        return None
    args = [
        nullable_forms[arg] if index in required else arg for index, arg in enumerate(node.args)
    ]
    return make_node(node.op, *args, value=NULLABLE if node.op in COMPARISONS else node.value)
