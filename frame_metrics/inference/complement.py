"""Welch's t test of whether a segment is worse than its complement: all the other rows."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.evaluation.execution import compute_state
from frame_metrics.inference.aggregation import build_auxiliary_query
from frame_metrics.inference.estimates import RELATIVE_ROUNDING_ERROR, Estimate
from frame_metrics.inference.jackknife import GroupedState, MergeableStatistic
from frame_metrics.inference.student_t import compute_upper_tail_probability
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.influence import is_mergeable
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows


class Complement(NamedTuple):
    """For each segment, the estimate on all the other segments together."""

    value: Array
    variance: Array
    degrees_of_freedom: Array


def compute_excess_p_value(metric: Metric, estimate: Estimate, complement: Complement) -> Array:
    """Return the p-value for the alternative that each segment's loss exceeds its complement's.

    The test is one-sided, and doubled for a metric that is worse on both sides of its best value.
    """
    standard_error = estimate.standard_error
    if metric.unit == "share":
        # Average the Wald standard error and that of the score test, under the null hypothesis.
        bernoulli_variance = complement.value * (1 - complement.value)
        design_effect = np.maximum(estimate.design_effect, 1)
        null_variance = bernoulli_variance / estimate.effective_row_count * design_effect
        standard_error = (standard_error + np.sqrt(np.maximum(null_variance, 0))) / 2
    rounding_error = RELATIVE_ROUNDING_ERROR * estimate.value
    variance = standard_error**2 + rounding_error**2 + estimate.compute_variance_floor(metric)
    total_variance = variance + complement.variance
    degrees_of_freedom = total_variance**2 / (  # the Welch-Satterthwaite equation
        variance**2 / estimate.degrees_of_freedom
        + complement.variance**2 / complement.degrees_of_freedom
    )

    excess_loss = metric.to_loss(estimate.value) - metric.to_loss(complement.value)
    t_statistic = excess_loss / np.sqrt(total_variance)
    p_value = compute_upper_tail_probability(t_statistic, degrees_of_freedom)
    has_no_evidence = np.isinf(total_variance) | ((total_variance == 0) & (excess_loss == 0))
    p_value = np.where(has_no_evidence, 1, p_value)
    tail_count = 2 if metric.direction == "closest" else 1
    return np.asarray(np.minimum(p_value * tail_count, 1))


def estimate_complements(
    backend: Backend, query: QuerySpec, keys: Sequence[Hashable], estimate: Estimate
) -> Complement:
    """Return each segment's complement, given the `estimate` of a query's one model and metric.

    A mergeable metric is evaluated on the merged state of the other segments. For any other
    metric, and with `average_over`, the value is their mean weighted by effective row count.
    """
    [metric] = query.metrics.values()
    is_finite = np.isfinite(estimate.value)
    row_counts = np.where(is_finite, estimate.effective_row_count, 0)
    weights = row_counts / row_counts.sum()
    formula = query.semantics.lower_formula(metric.formula)
    if is_mergeable(formula) and not query.averaging_keys:
        row_count = count_rows(query.semantics.build_row_filter(metric.formula))
        statistic = MergeableStatistic(formula, row_count)
        auxiliary_query = build_auxiliary_query(query, keys, statistic.formulas)
        segment_state = compute_state(backend, auxiliary_query, keys, validate=False)
        [state] = segment_state.roll_up(keys).by_model
        single_group = GroupReducer(np.zeros(len(weights), np.intp), 1)
        grouped_state = GroupedState.from_elements(state, single_group)
        value = statistic.compute_leave_one_out(grouped_state)
        # The segment's weight in the overall value; for WMAPE, its fraction of the actual total.
        influence = statistic.compute_jackknife_influence(grouped_state)
        leverage = influence / (estimate.value - value)
        weights = np.where((leverage > 0) & (leverage < 1), leverage, weights)
    else:
        finite_values = np.where(is_finite, estimate.value, 0)
        value = _sum_other_elements(weights * finite_values) / (1 - weights)
    return Complement(value, *_estimate_complement_variance(estimate, weights))


def _estimate_complement_variance(estimate: Estimate, weights: Array) -> tuple[Array, Array]:
    """Return the variance of the other segments' weighted mean, and its degrees of freedom.

    Segments are treated as independent. One without a standard error is assigned the mean
    per-row variance of the others. The degrees of freedom are Satterthwaite's.
    """
    row_counts = estimate.effective_row_count
    variances = estimate.standard_error**2
    has_variance = np.isfinite(estimate.standard_error)
    row_variance = np.mean((variances * row_counts)[has_variance]) if has_variance.any() else np.nan
    components = np.where(has_variance, variances, row_variance / row_counts) * weights**2
    components = np.where(weights > 0, components, 0)
    component_degrees = np.where(has_variance, estimate.degrees_of_freedom, np.inf)

    variance = _sum_other_elements(components)
    denominator = _sum_other_elements(components**2 / component_degrees)
    degrees_of_freedom = np.where(denominator > 0, variance**2 / denominator, np.inf)
    return variance / _sum_other_elements(weights) ** 2, np.maximum(degrees_of_freedom, 1)


def _sum_other_elements(values: Array) -> Array:
    """Return the sum of all values but each one, from prefix and suffix sums: no cancellation."""
    prefix_sums = np.append(0, np.cumsum(values[:-1]))
    suffix_sums = np.append(0, np.cumsum(values[::-1][:-1]))[::-1]
    return np.asarray(prefix_sums + suffix_sums)[: len(values)]
