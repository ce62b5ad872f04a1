"""Kitagawa's decomposition of a metric's change into mix and rate effects.

A metric that is a ratio of sums is the mean of its segments' values, each weighted by its share of
the denominator. A change in such a mean splits exactly into a change of shares (mix) and a change
of values (rate), when each factor is averaged over the two windows.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.formula.graph import UNDEFINED, Formula, make_node, rewrite_nodes, walk_nodes
from frame_metrics.formula.operations import REDUCTIONS, Op
from frame_metrics.history.period_scores import DimensionHistory

# A relative change of the ratio below this is rounding error, and gives no usable slope.
_MIN_RELATIVE_CHANGE = 1e-9


class ChangeDecomposition(NamedTuple):
    """Arrays by group and model. A model's `mix` and `rate` sum to its overall change."""

    share_before: Array
    share: Array
    value_before: Array
    value: Array
    mix: Array
    rate: Array


@dataclass(frozen=True, eq=False)
class _RatioOfSums:
    """Two formulas that are additive over segments. A total has no denominator."""

    numerator: Formula
    denominator: Formula | None


class _WindowSums(NamedTuple):
    """One window's terms. `overall_values` is by model, and the others by group and model."""

    numerators: Array
    denominators: Array  # row counts, for a total
    values: Array
    overall_values: Array


def is_decomposable(dimension: DimensionHistory, metric: str) -> bool:
    """Return whether `metric` is stored as a function of one ratio of sums."""
    formula = dimension.get_formula(metric)
    return formula is not None and _find_inner_ratio(formula) is not None


def decompose_change(
    dimension: DimensionHistory,
    metric: str,
    before: Collection[int],
    after: Collection[int],
    models: Sequence[str],
    segment_groups: Array | None = None,
) -> ChangeDecomposition:
    """Decompose the change in `metric` from the periods `before` to the periods `after`.

    For a function of a ratio, such as RMSE, the effects are scaled to the metric's own change. For
    a total, shares are of rows, and mix includes the change in the number of rows.

    Args:
        segment_groups: Each segment's group index. By default, each segment is its own group.
    """
    formula = dimension.get_formula(metric)
    ratio = None if formula is None else _find_inner_ratio(formula)
    if formula is None or ratio is None:
        raise ValueError(
            f"metric {metric!r} cannot be decomposed into mix and rate; choose a mean, a total or "
            "a ratio of sums, such as mae or wmape"
        )
    if segment_groups is None:
        segment_groups = np.arange(len(dimension.segments))
    metric_periods = dimension.get_metric_periods(metric)
    window_periods = [
        {number for number in metric_periods if number in periods} for periods in (before, after)
    ]
    windows = [
        _sum_window(dimension, formula, ratio, periods, models, segment_groups)
        for periods in window_periods
    ]
    # The first axis of each array is the window: before, then after.
    numerators, denominators, values, overall_values = map(np.array, zip(*windows, strict=True))
    is_total = ratio.denominator is None
    with np.errstate(all="ignore"):
        overall_denominators = denominators.sum(axis=1, keepdims=True)
        shares = denominators / overall_denominators
        weights = denominators if is_total else shares
        contributions = numerators if is_total else numerators / overall_denominators
        overall_ratios = contributions.sum(axis=1)

        # A group that one window lacks is assumed to have the other window's rate there.
        is_present = denominators != 0
        rates = np.where(is_present, numerators / denominators, 0)
        mean_rates = rates.sum(axis=0) / is_present.sum(axis=0).clip(1)

        weight_changes = weights[1] - weights[0]
        rate_effects = contributions[1] - contributions[0] - weight_changes * mean_rates
        # Gaining share raises the overall ratio only if the group's rate is above it.
        center = 0 if is_total else overall_ratios.mean(axis=0)
        mix_effects = weight_changes * (mean_rates - center)
        slope = _compute_secant_slope(overall_values, overall_ratios)
    return ChangeDecomposition(
        share_before=shares[0],
        share=shares[1],
        value_before=values[0],
        value=values[1],
        mix=mix_effects * slope,
        rate=rate_effects * slope,
    )


def _compute_secant_slope(values: Array, ratios: Array) -> Array:
    """Return the metric's change per unit change of its ratio, or value / ratio if none."""
    ratio_changes = ratios[1] - ratios[0]
    has_changed = abs(ratio_changes) > _MIN_RELATIVE_CHANGE * abs(ratios).max(axis=0)
    proportion = np.where(ratios[0] != 0, values[0] / ratios[0], 1)
    slope = np.where(has_changed, (values[1] - values[0]) / ratio_changes, proportion)
    return np.asarray(np.where(np.isfinite(values).all(axis=0), slope, np.nan))


def _sum_window(
    dimension: DimensionHistory,
    formula: Formula,
    ratio: _RatioOfSums,
    periods: Collection[int],
    models: Sequence[str],
    segment_groups: Array,
) -> _WindowSums:
    records, model_indices = dimension.select_records(periods, models)
    group_count = int(segment_groups.max(initial=0)) + 1
    group_indices = segment_groups[dimension.record_segments[records]]
    reducer = GroupReducer(group_indices * len(models) + model_indices, group_count * len(models))
    if ratio.denominator is None:
        values, numerators = dimension.evaluate_formulas(
            [formula, ratio.numerator], records, reducer
        )
        denominators = dimension.merge_records([], records, reducer).counts.used
    else:
        formulas = [formula, ratio.numerator, ratio.denominator]
        values, numerators, denominators = dimension.evaluate_formulas(formulas, records, reducer)
    model_reducer = GroupReducer(model_indices, len(models))
    [overall_values] = dimension.evaluate_formulas([formula], records, model_reducer)
    shape = group_count, len(models)
    return _WindowSums(
        numerators.reshape(shape),
        denominators.reshape(shape),
        values.reshape(shape),
        overall_values,
    )


def _find_inner_ratio(formula: Formula) -> _RatioOfSums | None:
    """Return the one ratio of sums that `formula` is a function of, as RMSE is of the MSE."""
    [current] = rewrite_nodes([formula], _remove_undefined_guard)
    ratios: dict[Formula, _RatioOfSums | None] = {}
    data_dependent: set[Formula] = set()
    for expression in walk_nodes([current], stop=lambda expression: expression.op in REDUCTIONS):
        ratios[expression] = _match_ratio(expression, ratios)
        if expression.op in REDUCTIONS or not data_dependent.isdisjoint(expression.args):
            data_dependent.add(expression)

    while ratios[current] is None:
        variable_arguments = data_dependent.intersection(current.args)
        # The absolute value is not monotonic, so effects cannot be scaled through it.
        if len(variable_arguments) != 1 or current.op is Op.ABS:
            return None
        [current] = variable_arguments
    return ratios[current]


def _remove_undefined_guard(expression: Formula) -> Formula:
    """Replace `where(test, value, NaN)`, in either order, by `value`."""
    if expression.op is Op.WHERE:
        if expression.then is UNDEFINED:
            return expression.otherwise
        if expression.otherwise is UNDEFINED:
            return expression.then
    return expression


def _match_ratio(
    expression: Formula, argument_ratios: Mapping[Formula, _RatioOfSums | None]
) -> _RatioOfSums | None:
    """Return `expression` as a ratio of sums if it is exactly one."""
    op = expression.op
    if op is Op.SUM:
        return _RatioOfSums(expression, None)
    if op not in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return None
    left = argument_ratios[expression.left]
    right = argument_ratios[expression.right]
    if op is Op.MUL and right is not None and expression.left.op is Op.CONSTANT:
        return _RatioOfSums(expression.left * right.numerator, right.denominator)
    if op in (Op.MUL, Op.DIV) and left is not None and expression.right.op is Op.CONSTANT:
        return _RatioOfSums(make_node(op, left.numerator, expression.right), left.denominator)
    if op is Op.MUL or left is None or right is None or left.denominator is not right.denominator:
        return None
    if op is Op.DIV:
        return _RatioOfSums(left.numerator, right.numerator)
    return _RatioOfSums(make_node(op, left.numerator, right.numerator), left.denominator)
