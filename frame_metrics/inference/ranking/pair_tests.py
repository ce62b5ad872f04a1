"""The paired tests of `compare` for many pairs of models at once, and intervals of their ratios."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics import formula
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.evaluation.execution import collect_rows, compute_scores
from frame_metrics.evaluation.pipeline import PreparedQuery
from frame_metrics.evaluation.row_level import evaluate_row_expressions
from frame_metrics.formula.graph import ONE, to_numeric
from frame_metrics.formula.roles import WEIGHT
from frame_metrics.inference.aggregation import compute_aggregates, group_rows
from frame_metrics.inference.common_factors import remove_common_factors
from frame_metrics.inference.comparison import compute_comparison
from frame_metrics.inference.confidence import ConfidenceOptions, Dependence
from frame_metrics.inference.dependent_variance import DependentVariance
from frame_metrics.inference.estimands import Estimand, VarianceEstimate, build_estimands
from frame_metrics.inference.estimates import (
    Estimate,
    build_estimate,
    build_mean_error_query,
    compute_min_design_effect,
    needs_min_design_effect,
    prepare_for_repeated_queries,
    resolve_dependence,
)
from frame_metrics.inference.independent_variance import (
    RowVariance,
    compute_scores_and_row_variances,
)
from frame_metrics.inference.intervals import compute_skew_corrected_quantiles
from frame_metrics.inference.ranking.confidence_set import MIN_SIMULATED_DEGREES_OF_FREEDOM
from frame_metrics.inference.ranking.moments import (
    Contrast,
    CrossMoments,
    center_in_place,
    compute_cross_moments,
)
from frame_metrics.inference.ranking.pair_variance import compute_dependent_contrast_variances
from frame_metrics.inference.student_t import compute_critical_value
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning import influence
from frame_metrics.planning.outputs import Outputs, RowCounts, ValueName, ValuePart
from frame_metrics.planning.query import QuerySpec

type QueryPreparer = Callable[[QuerySpec], PreparedQuery]

_DIFFERENCE = "difference"
_SUM = "sum"
_LOG_RATIO = "log ratio"
# A LazyFrame is queried pair by pair up to this many models, and collected for more.
_MAX_STREAMED_MODELS = 8
# The design effect has a lower bound up to this many time blocks. With more, `pair_variance` finds
# slow components itself, and the bound would halve the power against them.
_MAX_SHORT_SERIES_BLOCKS = 100


class ModelSubset(NamedTuple):
    """Some models of a query, scored on rows that the two models of each pair have in common.

    Attributes:
        query: The query of these models, before `prepare` is applied.
        left, right: The two models of each pair, as indices into the models of `query`.
    """

    query: QuerySpec
    prepare: QueryPreparer
    prepared: PreparedQuery
    scores: ScoreTable
    left: Array
    right: Array


class PairTestResults(NamedTuple):
    """The test of each pair of a `ModelSubset`, by [segment, pair].

    `variance` is that of the difference of the losses, or NaN if it has few degrees of freedom.
    `log_ratio_bounds`, by [bound, segment, model], is the interval of the log ratio of each model's
    distance to the baseline's.
    """

    p_value: Array
    variance: Array
    missing_reason: Array
    log_ratio_bounds: Array | None


def to_distance(metric: Metric, values: Array) -> Array:
    """Convert scores to a ratio scale on which lower is better, or NaN if they are not on one.

    It is the distance from the best value, such as 1 - R². Without a best value it is the score
    itself or, if higher is better, its reciprocal.
    """
    with np.errstate(divide="ignore"):
        if metric.best is not None:
            distances = metric.to_loss(values) - metric.to_loss(metric.best)
        else:
            distances = values if metric.direction == "lower" else 1 / values
    return np.where(distances >= 0, distances, np.nan)


def run_pair_tests(
    subset: ModelSubset, confidence: ConfidenceOptions, baseline: int | None
) -> PairTestResults:
    """Test each pair. `baseline` is the index of the model that ratios are taken to."""
    core_query = remove_common_factors(subset.query)
    if core_query is None:
        return _test_metric(subset, confidence, baseline)
    prepared = subset.prepare(core_query)
    core = subset._replace(query=core_query, prepared=prepared, scores=compute_scores(*prepared))
    results = _test_metric(core, confidence, None)
    if baseline is None:
        return results
    bounds = _test_metric(subset, confidence, baseline).log_ratio_bounds
    return results._replace(log_ratio_bounds=bounds)


def _test_metric(
    subset: ModelSubset, confidence: ConfidenceOptions, baseline: int | None
) -> PairTestResults:
    [(name, metric)] = subset.query.metrics.items()
    values = subset.scores.get_values(name)
    left_values = values[:, subset.left]
    right_values = values[:, subset.right]
    with np.errstate(all="ignore"):
        contrasts = {_DIFFERENCE: Contrast(subset.left, subset.right, left_values - right_values)}
        if metric.direction == "closest":
            contrasts[_SUM] = Contrast(subset.left, subset.right, left_values + right_values, 1, 1)
        if baseline is not None:
            contrasts[_LOG_RATIO] = _build_log_ratio_contrast(metric, values, baseline)
        estimates = _estimate_contrasts(subset, confidence, contrasts)

        parts: dict[ValueName, Array] = {
            name: left_values.ravel(),
            ValuePart("baseline", name): right_values.ravel(),
        }
        for kind in contrasts.keys() - {_LOG_RATIO}:
            part = ValuePart(kind, name)
            parts |= {part: estimates[kind].value, **estimates[kind].to_parts(part)}
        row_counts = contrasts[_DIFFERENCE].select_minimum(subset.scores.scored_counts)
        outputs = _create_outputs(row_counts.ravel(), parts)
        pair_scores = ScoreTable(subset.scores.keys, [outputs])
        comparison = compute_comparison(pair_scores, subset.prepared.query, confidence.level)

        standard_error = estimates[_DIFFERENCE].standard_error
        if metric.direction == "closest":
            best = metric.best or 0
            is_same_side = ((left_values > best) == (right_values > best)).ravel()
            standard_error = np.where(is_same_side, standard_error, estimates[_SUM].standard_error)
        is_precise = estimates[_DIFFERENCE].degrees_of_freedom >= MIN_SIMULATED_DEGREES_OF_FREEDOM
        variance = np.where(is_precise, standard_error**2, np.nan)
        bounds = None
        if baseline is not None:
            bounds = _compute_bounds(estimates[_LOG_RATIO], confidence.level)
            bounds = bounds.reshape(2, *values.shape)
    return PairTestResults(
        p_value=comparison.p_value.reshape(left_values.shape),
        variance=variance.reshape(left_values.shape),
        missing_reason=estimates[_DIFFERENCE].missing_reason.reshape(left_values.shape),
        log_ratio_bounds=bounds,
    )


def _build_log_ratio_contrast(metric: Metric, values: Array, baseline: int) -> Contrast:
    log_distances = np.log(to_distance(metric, values))
    slopes = _get_log_sign(metric) / (values - (metric.best or 0))
    left = np.arange(values.shape[1])
    right = np.full_like(left, baseline)
    return Contrast(left, right, log_distances - log_distances[:, right], slopes, -slopes[:, right])


def _get_log_sign(metric: Metric) -> int:
    """Return -1 if `to_distance` takes the reciprocal of the score, and otherwise 1."""
    return -1 if metric.best is None and metric.direction == "higher" else 1


def _compute_bounds(estimate: Estimate, level: float) -> Array:
    critical_value = compute_critical_value(estimate.degrees_of_freedom, level)
    quantiles = compute_skew_corrected_quantiles(critical_value, estimate)
    return np.asarray(estimate.value + estimate.standard_error * quantiles)


def _create_outputs(row_counts: Array, values: Mapping[ValueName, Array]) -> Outputs[Array]:
    return Outputs(RowCounts(row_counts, np.zeros_like(row_counts), row_counts), values, {})


def _estimate_contrasts(
    subset: ModelSubset, confidence: ConfidenceOptions, contrasts: Mapping[str, Contrast]
) -> dict[str, Estimate]:
    """Return each contrast's estimate, with one element for each segment and pair."""
    backend, query, keys = subset.prepared
    [name] = query.metrics
    dependence = resolve_dependence(backend, query, keys, confidence)
    # A difference of quantiles has no interval from order statistics.
    estimand = copy.replace(build_estimands(backend, query, keys)[name], quantile=None)
    has_many_models = len(query.models) > _MAX_STREAMED_MODELS
    if has_many_models and backend.has_row_order and not isinstance(backend, InMemoryBackend):
        columns = [*keys, *dependence.cluster_columns]
        backend = InMemoryBackend(collect_rows(backend, query, columns))
    backend = prepare_for_repeated_queries(backend, query, keys, {name: estimand}, dependence)
    subset = subset._replace(prepared=PreparedQuery(backend, query, keys))

    by_row, by_group = _compute_contrast_variances(subset, estimand, dependence, contrasts)
    estimates = {
        kind: _flatten_estimate(
            subset.scores, contrast, by_row.get(kind), by_group.get(kind), dependence
        )
        for kind, contrast in contrasts.items()
    }
    if not (by_group and needs_min_design_effect(query, estimand, by_group[_DIFFERENCE])):
        return estimates
    is_short = by_group[_DIFFERENCE].block_count <= _MAX_SHORT_SERIES_BLOCKS
    if is_short.any():
        minimum = np.where(is_short, _compute_pair_min_design_effect(subset, dependence), 0).ravel()
        for kind in contrasts.keys() - {_LOG_RATIO}:
            estimates[kind] = estimates[kind].with_min_design_effect(minimum)
    return estimates


def _compute_pair_min_design_effect(subset: ModelSubset, dependence: Dependence) -> Array:
    """Return the lower bound on the design effect that `compare` applies, by [segment, pair]."""
    backend, query, keys = subset.prepared
    prepared = PreparedQuery(backend, build_mean_error_query(query), keys)
    subset = subset._replace(
        query=build_mean_error_query(subset.query),
        prepared=prepared,
        scores=compute_scores(*prepared),
    )
    [estimand] = build_estimands(*prepared).values()
    values = subset.scores.get_values(estimand.metric_name)
    left, right = subset.left, subset.right
    contrasts = {
        _DIFFERENCE: Contrast(left, right, values[:, left] - values[:, right]),
        _SUM: Contrast(left, right, values[:, left] + values[:, right], 1, 1),
    }
    by_row, by_time = _compute_contrast_variances(subset, estimand, dependence, contrasts)
    return compute_min_design_effect(query, by_row, by_time)


def _compute_contrast_variances(
    subset: ModelSubset,
    estimand: Estimand,
    dependence: Dependence,
    contrasts: Mapping[str, Contrast],
) -> tuple[Mapping[str, RowVariance], Mapping[str, DependentVariance]]:
    """Return each contrast's variance for independent rows, and under `dependence`."""
    backend, query, keys = subset.prepared
    [(name, metric)] = query.metrics.items()
    by_row: Mapping[str, RowVariance] = {}
    by_group: Mapping[str, DependentVariance] = {}
    if subset.scores.scored_counts.any():
        if not dependence.is_independent:
            losses = metric.to_loss(subset.scores.get_values(name))
            by_group = compute_dependent_contrast_variances(
                subset.prepared, estimand, dependence, contrasts, losses
            )
        if query.averaging_keys:
            pass  # An average of group scores is never treated as a statistic of independent rows.
        elif isinstance(backend, InMemoryBackend):
            by_row = _compute_row_variances(backend, query, keys, estimand, contrasts)
        else:
            by_row = {
                kind: _query_row_variance(subset, kind, contrasts[kind]) for kind in contrasts
            }
    return by_row, by_group


def _flatten_estimate(
    scores: ScoreTable,
    contrast: Contrast,
    by_row: RowVariance | None,
    by_group: DependentVariance | None,
    dependence: Dependence,
) -> Estimate:
    row_counts = contrast.select_minimum(scores.scored_counts)
    outputs = _create_outputs(row_counts, {"": contrast.value})
    return Estimate(*map(np.ravel, build_estimate(outputs, "", by_row, by_group, dependence)))


def _compute_row_variances(
    backend: InMemoryBackend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    estimand: Estimand,
    contrasts: Mapping[str, Contrast],
) -> dict[str, RowVariance]:
    """Return each contrast's variance for independent rows, from the rows' influence values."""
    weight = ONE if query.weight is None else WEIGHT
    size_formula = influence.build_effective_sample_size(estimand.formula, weight)
    tie_formula = influence.build_tie_standard_error(estimand.formula)
    aggregates = compute_aggregates(
        backend, query, keys, [size_formula, tie_formula, estimand.row_count]
    ).values
    moments = _compute_row_moments(
        backend, query, keys, estimand, aggregates[estimand.row_count].T > 0
    )
    tie_errors = aggregates[tie_formula].T

    variances = {}
    for kind, contrast in contrasts.items():
        squares, skewness, _ = contrast.compute_moments(moments)
        size = contrast.select_minimum(aggregates[size_formula].T)
        tie_error = np.abs(contrast.left_slope) * tie_errors[:, contrast.left]
        tie_error += np.abs(contrast.right_slope) * tie_errors[:, contrast.right]
        estimate = VarianceEstimate(squares * size / (size - 1), size - 1, skewness, size)
        variances[kind] = RowVariance(estimate, tie_error, has_cancellation=False)
    return variances


def _compute_row_moments(
    backend: InMemoryBackend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    estimand: Estimand,
    has_rows: Array,
) -> CrossMoments:
    """Return the cross-moments of the rows. `has_rows` is indexed by [segment, model].

    The models that occur in a segment occupy consecutive slots, so an absent one takes no memory.
    """
    frame = backend.frame
    segments = group_rows(frame.get_keys(keys), frame.row_count, keys, query.engine)
    expressions = [estimand.build_influence_function(), to_numeric(estimand.row_filter)]
    slots = np.maximum(has_rows.cumsum(axis=1) - 1, 0)
    row_influence = np.zeros((slots.max() + 1, frame.row_count))
    for index, model_slots in enumerate(slots.T):
        [[values, indicator]] = evaluate_row_expressions(
            frame, query.select_models([index]), keys, expressions
        )
        is_used = np.broadcast_to(indicator > 0, frame.row_count)
        centered = center_in_place(np.full(frame.row_count, values, np.float64), is_used, segments)
        if has_rows[:, : index + 1].all():
            row_influence[index] = centered
        else:
            rows = np.flatnonzero(is_used)
            row_influence[model_slots[segments.group_codes[rows]], rows] = centered[rows]
    # An absent model reads the moments of another one. Its pairs have no value, and so no test.
    indices = np.arange(len(slots))[:, None, None], slots[:, :, None], slots[:, None, :]
    return CrossMoments(*(sums[indices] for sums in compute_cross_moments(row_influence, segments)))


def _query_row_variance(subset: ModelSubset, kind: str, contrast: Contrast) -> RowVariance:
    """Return the same variance on a backend whose rows are not in memory, by querying each pair."""
    query = subset.query
    [(name, metric)] = query.metrics.items()
    if kind == _LOG_RATIO:
        log_distance = _get_log_sign(metric) * formula.log(abs(metric.formula - (metric.best or 0)))
        query = copy.replace(query, metrics={name: Metric.from_formula(log_distance)})
    part = ValuePart(_SUM if kind == _SUM else _DIFFERENCE, name)
    fields = np.full((len(VarianceEstimate._fields) + 1, *contrast.value.shape), np.nan)
    for right in np.unique(contrast.right).tolist():
        pairs = np.flatnonzero((contrast.right == right) & (contrast.left != right))
        paired = query.select_models(contrast.left[pairs].tolist())
        prepared = subset.prepare(paired.with_baseline(query.models[right]))
        estimands: dict[ValueName, Estimand] = {part: build_estimands(*prepared)[part]}
        _, by_model = compute_scores_and_row_variances(*prepared, estimands, np.inf)
        for pair, variances in zip(pairs, by_model, strict=True):
            fields[:, :, pair] = *variances[part].estimate, variances[part].tie_standard_error
    return RowVariance(VarianceEstimate(*fields[:-1]), fields[-1], has_cancellation=False)
