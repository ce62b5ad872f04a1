"""Rewrites a plan's primitives as the native operations of an expression library.

In many contexts these libraries compute a subexpression once per occurrence. The rules therefore
prefer forms that mention each operand once, and remove guards that an aggregate makes redundant.

Each rule takes a node whose arguments are already rewritten, and returns it if it does not match.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from frame_metrics.engines.expression.rewrites.native_aggregates import NativeAggregates
from frame_metrics.engines.state import finalize_state
from frame_metrics.formula.graph import (
    ONE,
    UNDEFINED,
    Formula,
    apply_operation,
    is_guarded_division,
    make_node,
    rewrite_nodes,
    split_conjunction,
    where,
)
from frame_metrics.formula.operations import Op
from frame_metrics.planning.plan import find_reductions
from frame_metrics.planning.semantics import count_rows, is_defined
from frame_metrics.planning.time_semantics import make_series_max


@lru_cache(maxsize=128)
def rewrite_primitives(
    formulas: tuple[Formula, ...], aggregates: NativeAggregates, is_single_series: bool
) -> tuple[Formula, ...]:
    """Rewrite `formulas` for a library with the native `aggregates`.

    `is_single_series` states that each segment is exactly one series, so a scale is an aggregate.
    """
    rules: list[Callable[[Formula], Formula]] = []
    if is_single_series:
        rules += [_hoist_scale, _expand_scaled_sum]
    rules += [
        lambda node: _fuse_mean(node, aggregates),
        _remove_empty_guard,
        _divide_means,
        lambda node: _fuse_correlation(node, aggregates),
        lambda node: _expand_primitive(_remove_nan_filter(node), aggregates),
        _simplify_arithmetic,
    ]
    for rule in rules:
        formulas = tuple(rewrite_nodes(formulas, rule))
    return formulas


def _hoist_scale(node: Formula) -> Formula:
    """Rewrite `sum(x / scale)` as `sum(x) / scale`, and likewise a mean, which saves a pass."""
    if node.op is Op.SERIES_MEAN:
        return make_node(Op.MEAN, *node.args)
    if node.op is Op.SUM and (split := _split_scale(node.term)):
        numerator, scale = split
        return make_node(Op.SCALED_SUM, make_node(Op.SUM, numerator, node.row_filter), scale)
    if is_guarded_division(node):
        scaled_sum, total_weight = node.otherwise.args
        if scaled_sum.op is Op.SCALED_SUM and total_weight.op is Op.SUM:
            total, scale = scaled_sum.args
            if total_weight.row_filter is total.row_filter:
                return total / total_weight / scale
    return node


def _split_scale(term: Formula) -> tuple[Formula, Formula] | None:
    """Split `factors * x / scale`, where `scale` is a positive aggregate, at the division."""
    factors = []
    while term.op is Op.MUL:
        factors.append(term.left)
        term = term.right
    if term.op is not Op.DIV:
        return None
    numerator, denominator = term.args
    if denominator.op is not Op.WHERE or denominator.per_row:
        return None
    scale = denominator.then
    if denominator is not where(scale > 0, scale, UNDEFINED):
        return None
    for factor in reversed(factors):
        numerator = factor * numerator
    # A scale that is not positive becomes 0, for which the guarded division is undefined.
    return numerator, apply_operation(Op.AT_LEAST, scale, 0)


def _expand_scaled_sum(node: Formula) -> Formula:
    """Rewrite a `SCALED_SUM` as a division, which is 0 for no rows even if the scale is NaN."""
    if node.op is not Op.SCALED_SUM:
        return node
    total, scale = node.args
    return where(count_rows(total.row_filter) > 0, total / scale, 0)


def _fuse_mean(node: Formula, aggregates: NativeAggregates) -> Formula:
    """Rewrite a sum or a co-moment divided by its row count as a mean or a covariance."""
    if not is_guarded_division(node):
        return node
    total, row_count = node.otherwise.args
    if total.op not in (Op.SUM, Op.COMOMENT) or row_count is not count_rows(total.row_filter):
        return node
    if total.op is Op.SUM:
        return make_node(Op.MEAN, *total.args)
    a, b, weight, row_filter = total.args
    if weight is ONE and aggregates.build_covariance(a, b, row_filter) is not None:
        return make_node(Op.MEAN_COMOMENT, a, b, row_filter)
    return node


def _remove_empty_guard(node: Formula) -> Formula:
    """Rewrite `where(row_count > 0, x, UNDEFINED)` as `x`, if `x` is undefined for no rows."""
    if node.op is not Op.WHERE or node.per_row or node.otherwise is not UNDEFINED:
        return node
    if node.test.op is not Op.LT:
        return node
    row_count = node.test.right
    if row_count.op is not Op.SUM or row_count.term is not ONE or node.test is not (row_count > 0):
        return node

    conditions = set(split_conjunction(row_count.row_filter))
    empty_state = {}
    for reduction in find_reductions([node.then]):
        if not conditions.issubset(split_conjunction(reduction.row_filter)):
            return node  # This reduction can have rows even if the count is zero.
        empty_value = 0.0 if reduction.op in (Op.SUM, Op.COMOMENT) else math.nan
        empty_state[reduction] = np.array([empty_value])
    return node.then if np.isnan(finalize_state([node.then], empty_state)).all() else node


def _divide_means(node: Formula) -> Formula:
    """Rewrite a ratio of sums of absolute values as a ratio of means, which other metrics share.

    Other sums are kept, because the terms of a signed sum may cancel to exactly zero.
    """
    if not is_guarded_division(node):
        return node
    numerator, denominator = node.otherwise.args
    if numerator.op is not Op.SUM or denominator.op is not Op.SUM:
        return node
    if numerator.row_filter is not denominator.row_filter:
        return node
    if numerator.term.op is not Op.ABS or denominator.term.op is not Op.ABS:
        return node
    return make_node(Op.MEAN, *numerator.args) / make_node(Op.MEAN, *denominator.args)


def _fuse_correlation(node: Formula, aggregates: NativeAggregates) -> Formula:
    """Rewrite `covariance(a, b) / (std(a) * std(b))` as the native correlation, if there is one."""
    if not is_guarded_division(node):
        return node
    covariance, denominator = node.otherwise.args
    if covariance.op is not Op.MEAN_COMOMENT:
        return node
    a, b, row_filter = covariance.args
    std_a = make_node(Op.SQRT, make_node(Op.MEAN_COMOMENT, a, a, row_filter))
    std_b = make_node(Op.SQRT, make_node(Op.MEAN_COMOMENT, b, b, row_filter))
    if denominator is not std_a * std_b:
        return node
    correlation = aggregates.build_correlation(a, b, row_filter)
    return node if correlation is None else correlation / _build_variation_flag(a, b, row_filter)


def _remove_nan_filter(node: Formula) -> Formula:
    """Remove `is_defined(term)` from a row filter: a guard makes the result undefined anyway."""
    if node.op not in (Op.MIN, Op.MAX, Op.QUANTILE, Op.MIDRANK):
        return node
    *terms, row_filter = node.args
    if row_filter.op is not Op.AND or row_filter.right is not is_defined(node.term):
        return node
    return make_node(node.op, *terms, row_filter.left, value=node.value)


def _expand_primitive(node: Formula, aggregates: NativeAggregates) -> Formula:
    """Rewrite a primitive that the library lacks with the operations that it has."""
    match node.op:
        case Op.COMOMENT:
            return _expand_comoment(node, aggregates)
        case Op.MEAN_COMOMENT if (native := aggregates.build_covariance(*node.args)) is not None:
            return native * _build_variation_flag(*node.args)
        case Op.QUANTILE:
            return aggregates.build_quantile(node.term, node.row_filter, *node.value)
        case Op.MIDRANK if node.value == "signed":
            # `_expand_midrank` needs a non-decreasing running sum, so each sign is ranked apart.
            positive, negative = (
                _expand_midrank(node.term, apply_operation(Op.AT_LEAST, weight, 0), node.row_filter)
                for weight in (node.weight, -node.weight)
            )
            return positive - negative
        case Op.MIDRANK:
            return _expand_midrank(*node.args)
        case Op.AMBIGUOUS_TIME:
            return make_series_max(make_node(Op.INVALID_TIME))
    return node


def _build_variation_flag(a: Formula, b: Formula, row_filter: Formula) -> Formula:
    """Return 0 if `a` or `b` is constant, else 1. A library's variance of a constant is inexact."""

    def build_flag(term: Formula) -> Formula:
        value_range = make_node(Op.MAX, term, row_filter) - make_node(Op.MIN, term, row_filter)
        return make_node(Op.SIGN, value_range)

    return build_flag(a) if a is b else build_flag(a) * build_flag(b)


def _expand_comoment(comoment: Formula, aggregates: NativeAggregates) -> Formula:
    """Use the native covariance if there is one, and otherwise the two-pass algorithm."""
    a, b, weight, row_filter = comoment.args
    total_weight = make_node(Op.SUM, weight, row_filter)
    variation_flag = _build_variation_flag(a, b, row_filter)
    covariance = aggregates.build_covariance(a, b, row_filter) if weight is ONE else None
    if covariance is not None:
        return covariance * total_weight * variation_flag
    mean_a = make_node(Op.DIV, make_node(Op.SUM, weight * a, row_filter), total_weight)
    mean_b = make_node(Op.DIV, make_node(Op.SUM, weight * b, row_filter), total_weight)
    return make_node(Op.SUM, weight * (a - mean_a) * (b - mean_b), row_filter) * variation_flag


def _expand_midrank(term: Formula, weight: Formula, row_filter: Formula) -> Formula:
    if weight is ONE:
        return make_node(Op.AVERAGE_RANK, make_node(Op.MASKED, term, row_filter)) - 0.5
    # An excluded row sorts last and has no weight.
    row_filter = row_filter & is_defined(term)
    order = where(row_filter, term, math.inf)
    weight = where(row_filter, weight, 0)
    cumulative_weight = make_node(Op.RUNNING_SUM, weight, order)
    weight_through_ties = make_node(Op.TIE_MAX, cumulative_weight, order)
    weight_before_ties = make_node(Op.TIE_MIN, cumulative_weight - weight, order)
    return (weight_through_ties + weight_before_ties) / 2


def _simplify_arithmetic(node: Formula) -> Formula:
    """Remove a factor of 1, and rewrite a `where` so that it mentions its operand once."""
    if is_guarded_division(node):
        return make_node(Op.DIV_UNLESS_ZERO, *node.otherwise.args)
    if node.op is Op.MUL and node.left is ONE:
        return node.right
    if node.op is Op.WHERE and node.test.op is Op.EQ:
        term, old = node.test.args
        if term is node.otherwise and old.op is Op.CONSTANT and node.then.op is Op.CONSTANT:
            return make_node(Op.REPLACE, term, old, node.then)
    return node
