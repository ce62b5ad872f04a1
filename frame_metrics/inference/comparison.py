"""Paired t tests between models, and Holm's correction for multiple comparisons."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.layout import build_key_columns
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.evaluation.pipeline import prepare_query
from frame_metrics.inference.common_factors import remove_common_factors
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.estimates import RELATIVE_ROUNDING_ERROR, Estimate, compute_estimates
from frame_metrics.inference.intervals import (
    NOTE_COLUMN,
    build_note_column,
    compute_skew_corrected_quantiles,
)
from frame_metrics.inference.student_t import compute_critical_value, compute_upper_tail_probability
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import get_label, validate_output_names
from frame_metrics.planning.influence import is_linear
from frame_metrics.planning.outputs import Outputs, ValueName, ValuePart
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import Semantics

_FLOAT_COLUMNS = ("value", "baseline", "difference", "low", "high", "p_value")
_ADJUSTED_COLUMN = "adjusted_p_value"
# The parts in which `compute_paired_estimates` stores the test of a ratio metric's numerator.
_NUMERATOR_P_VALUE = "numerator_p_value"
_NUMERATOR_MARGIN = "numerator_relative_margin"


class Verdict(IntEnum):
    """A model's result against the baseline. The `verdict` column holds the lower-case names."""

    UNCLEAR = 0
    BETTER = 1
    WORSE = 2


class Comparison(NamedTuple):
    """Paired comparisons with a baseline, as arrays indexed by segment, model and metric.

    `low`, `high` and the two-sided `p_value` are for `difference`, which is `value` minus
    `baseline`, and are not corrected for multiple comparisons. `verdict` is `Verdict.BETTER` or
    `Verdict.WORSE` by the point estimates, whether or not the difference is significant.
    """

    value: Array
    baseline: Array
    difference: Array
    low: Array
    high: Array
    p_value: Array
    n: Array
    verdict: Array
    missing_reason: Array


def compute_paired_estimates(
    backend: Backend, query: QuerySpec, keys: Sequence[Hashable], confidence: ConfidenceOptions
) -> ScoreTable:
    """Estimate the differences from the baseline, and test the numerator of each ratio metric."""
    numerators: dict[str, Metric] = {}
    for name, metric in query.metrics.items():
        reduced_query = remove_common_factors(copy.replace(query, metrics={name: metric}))
        if reduced_query is not None:
            numerators[name] = reduced_query.metrics[name]
    # The prefix is longer than any metric's name, so that the added names are unique.
    prefix = "numerator of ".ljust(max(map(len, query.metrics)) + 1)
    metrics = {**query.metrics, **{prefix + name: metric for name, metric in numerators.items()}}
    scores = compute_estimates(backend, copy.replace(query, metrics=metrics), keys, confidence)

    outputs_by_model = []
    for outputs in scores.by_model:
        parts: dict[ValueName, Array] = {}
        for name, metric in numerators.items():
            with np.errstate(all="ignore"):
                test = _compare_metric(prefix + name, metric, outputs, confidence.level)
                inner_bound = np.where(test.difference > 0, test.low, test.high)
                parts[ValuePart(_NUMERATOR_MARGIN, name)] = 1 - inner_bound / test.difference
            parts[ValuePart(_NUMERATOR_P_VALUE, name)] = test.p_value
        outputs_by_model.append(outputs.with_values(parts))
    return ScoreTable(scores.keys, outputs_by_model)


def compute_comparison(scores: ScoreTable, query: QuerySpec, level: float) -> Comparison:
    """Test each model, from the result of `compute_paired_estimates` at the same `level`."""
    with np.errstate(all="ignore"):
        comparisons = [
            [
                _compare_metric(name, metric, outputs, level)
                for name, metric in query.metrics.items()
            ]
            for outputs in scores.by_model
        ]
    # From (model, metric, field, segment) to (field, segment, model, metric).
    return Comparison(*np.array(comparisons).transpose(2, 3, 0, 1))


def _compare_metric(name: str, metric: Metric, outputs: Outputs[Array], level: float) -> Comparison:
    """Compare one model with the baseline on one metric. The arrays are indexed by segment."""
    estimate = Estimate.from_outputs(outputs, ValuePart("difference", name))
    value = outputs.values[name]
    baseline = outputs.values[ValuePart("baseline", name)]
    difference = value - baseline
    rounding_error = RELATIVE_ROUNDING_ERROR * np.maximum(np.abs(value), np.abs(baseline))
    standard_error = np.sqrt(
        estimate.standard_error**2 + rounding_error**2 + estimate.compute_variance_floor(metric)
    )

    critical_value = compute_critical_value(estimate.degrees_of_freedom, level)
    quantiles = compute_skew_corrected_quantiles(critical_value, estimate)
    if not is_linear(Semantics().lower_formula(metric.formula)):
        # A row that dominates a root or a ratio changes it by up to twice its first-order
        # influence. The absolute skewness is then 1; its exponent was chosen by simulation.
        min_quantile = critical_value * (1 + np.abs(estimate.skewness) ** 3)
        quantiles = np.stack(
            [np.minimum(quantiles[0], -min_quantile), np.maximum(quantiles[1], min_quantile)]
        )
    offsets = standard_error * quantiles

    # Widen the standard error as the bound on the side of zero was widened, so that the test
    # rejects exactly when the interval excludes zero.
    lower_distance, upper_distance = np.abs(quantiles)
    widening = np.where(difference > 0, lower_distance, upper_distance) / critical_value
    p_value = _compute_p_value(difference, standard_error * widening, estimate.degrees_of_freedom)
    if metric.direction == "closest":
        # Whether a is closer to best than b depends on the signs of a - b and a + b - 2 * best.
        # The intersection-union test requires both to be significant.
        sum_estimate = Estimate.from_outputs(outputs, ValuePart("sum", name))
        sum_p_value = _compute_p_value(
            sum_estimate.value - 2 * (metric.best or 0),
            sum_estimate.standard_error,
            sum_estimate.degrees_of_freedom,
        )
        p_value = np.maximum(p_value, sum_p_value)
    if ValuePart(_NUMERATOR_P_VALUE, name) in outputs.values:
        relative_margin = outputs.values[ValuePart(_NUMERATOR_MARGIN, name)]
        is_tested = (np.abs(difference) > rounding_error) & np.isfinite(relative_margin + p_value)
        p_value = np.where(is_tested, outputs.values[ValuePart(_NUMERATOR_P_VALUE, name)], p_value)
        offsets = np.where(is_tested, _align_offsets(offsets, difference, relative_margin), offsets)

    max_difference = metric.range[1] - metric.range[0]
    low, high = np.clip(difference + offsets, -max_difference, max_difference)
    is_better = metric.to_loss(value) < metric.to_loss(baseline)
    return Comparison(
        value=value,
        baseline=baseline,
        difference=difference,
        low=low,
        high=high,
        p_value=p_value,
        n=outputs.counts.used,
        verdict=np.where(is_better, Verdict.BETTER, Verdict.WORSE),
        missing_reason=estimate.missing_reason,
    )


def _align_offsets(offsets: Array, difference: Array, relative_margin: Array) -> Array:
    """Move the bound on the side of zero, so that it excludes zero if the numerator's bound does.

    `relative_margin` is the numerator's margin of error on that side, divided by its difference.
    It omits the variance of the denominator, so the ratio's own margin is a lower limit. That one
    is applied on the log scale, where it cannot reach zero.
    """
    is_inner = np.stack([difference > 0, difference < 0])
    ratio_margin = -np.expm1(offsets / difference)
    return np.where(is_inner, -difference * np.maximum(relative_margin, ratio_margin), offsets)


def _compute_p_value(effect: Array, standard_error: Array, degrees_of_freedom: Array) -> Array:
    """Return the two-sided p-value of a t test that `effect` is zero."""
    # A zero effect has t = 0 even if the standard error is 0, but not if it is NaN.
    t_statistic = np.where(effect == 0, standard_error * 0, effect / standard_error)
    return 2 * compute_upper_tail_probability(np.abs(t_statistic), degrees_of_freedom)


def adjust_p_values(p_values: Array) -> Array:
    """Return the p-values adjusted by Holm's step-down procedure. NaN is not a test."""
    flat = p_values.ravel()
    order = flat.argsort(kind="stable")[: np.count_nonzero(~np.isnan(flat))]
    remaining_counts = np.arange(len(order), 0, -1)
    adjusted = np.full(flat.shape, np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(flat[order] * remaining_counts), 1)
    return adjusted.reshape(p_values.shape)


def apply_holm_correction(p_values: Array, level: float) -> Array:
    """Return which null hypotheses are rejected, at a family-wise error rate of 1 - `level`."""
    return np.asarray(adjust_p_values(p_values) <= 1 - level)


def build_paired_queries(query: QuerySpec) -> list[QuerySpec]:
    """Pair the other models with the baseline or, without one, each with every earlier model."""
    models = query.models
    if query.baseline is not None:
        other_indices = [index for index, model in enumerate(models) if model != query.baseline]
        if not other_indices:
            raise ValueError(
                f"predicted has no model other than baseline={format_value(query.baseline)}; "
                "add a model to compare with it"
            )
        return [query.select_models(other_indices)]
    if len(models) < 2:
        raise ValueError(
            f"compare received only the model {format_value(models[0])}; "
            "pass baseline=, or at least two models in predicted"
        )
    return [
        query.select_models(range(index + 1, len(models))).with_baseline(baseline)
        for index, baseline in enumerate(models[:-1])
    ]


def build_comparison_table(
    backend: Backend, query: QuerySpec, by: object, confidence: ConfidenceOptions
) -> Any:
    """Return the result of `compare`, with Holm's correction over all of its rows."""
    for metric in query.metrics.values():
        metric.require_ranking()
    paired_queries = build_paired_queries(query)
    model_columns = {"predicted": [model for pair in paired_queries for model in pair.models]}
    if query.baseline is None:
        model_columns["against"] = [pair.baseline for pair in paired_queries for _ in pair.models]
    output_names = [
        *model_columns,
        "metric",
        *_FLOAT_COLUMNS,
        _ADJUSTED_COLUMN,
        "n",
        "verdict",
        NOTE_COLUMN,
    ]

    outputs_by_model: list[Outputs[Array]] = []
    for paired_query in paired_queries:
        prepared = prepare_query(backend, paired_query, by)
        validate_output_names(prepared.keys, output_names)
        pair_scores = compute_paired_estimates(*prepared, confidence)
        outputs_by_model += pair_scores.by_model
    # Every pair has the same segments.
    scores = prepared.backend.arrange_segments(ScoreTable(pair_scores.keys, outputs_by_model))
    columns = _build_columns(scores, query, model_columns, confidence.level)
    return backend.convert_result(scores.keys.adapter.create_table(columns))


def _build_columns(
    scores: ScoreTable,
    query: QuerySpec,
    model_columns: Mapping[str, Sequence[Hashable]],
    level: float,
) -> dict[Hashable, Any]:
    """Return the columns of a table with one row for each segment, model and metric."""
    adapter = scores.keys.adapter
    comparison = compute_comparison(scores, query, level)
    adjusted_p_values = adjust_p_values(comparison.p_value)
    is_significant = adjusted_p_values <= 1 - level
    verdicts = np.where(is_significant, comparison.verdict, Verdict.UNCLEAR).astype(np.intp)
    _, model_indices, metric_indices = np.indices(comparison.value.shape).reshape(3, -1)

    def take_labels(labels: Sequence[Hashable], indices: Array) -> Any:
        return adapter.take(adapter.create_series(labels), indices)

    rows_per_segment = len(scores.by_model) * len(query.metrics)
    columns = build_key_columns(scores.keys, len(scores), rows_per_segment)
    for name, models in model_columns.items():
        columns[name] = take_labels(list(map(get_label, models)), model_indices)
    columns["metric"] = take_labels(list(query.metrics), metric_indices)
    for name in _FLOAT_COLUMNS:
        columns[name] = getattr(comparison, name).ravel()
    columns[_ADJUSTED_COLUMN] = adjusted_p_values.ravel()
    columns["n"] = comparison.n.ravel().astype(np.int64)
    columns["verdict"] = take_labels(
        [verdict.name.lower() for verdict in Verdict], verdicts.ravel()
    )
    return columns | build_note_column({"": comparison.missing_reason.ravel()}, adapter)
