"""Scores with standard errors, on any backend. See docs/uncertainty.md."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import NO_LIMIT, Backend
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.evaluation.execution import cache_rows, collect_rows
from frame_metrics.evaluation.validation import validate_query
from frame_metrics.formula.graph import walk_nodes
from frame_metrics.formula.roles import PREDICTED
from frame_metrics.inference.confidence import (
    MIN_UNITS,
    ConfidenceOptions,
    Dependence,
    require_interval_support,
)
from frame_metrics.inference.cross_validation import reject_repeats_as_clusters
from frame_metrics.inference.dependent_variance import (
    DependentVariance,
    compute_dependent_variances,
)
from frame_metrics.inference.estimands import Estimand, VarianceEstimate, build_estimands
from frame_metrics.inference.independent_variance import (
    RowVariance,
    compute_scores_and_row_variances,
)
from frame_metrics.inference.order_statistics import compute_quantile_bounds
from frame_metrics.inference.student_t import compute_critical_value, compute_normal_critical_value
from frame_metrics.metrics.registry import Metric, resolve_metrics
from frame_metrics.planning.outputs import Outputs, ValueName, ValuePart
from frame_metrics.planning.query import QuerySpec

MIN_ROWS = 5
MIN_TASKS = 5
MIN_EFFECTIVE_ROWS = 2
# Tests add this fraction of a value to its standard error, so that the rounding error of summing
# the same rows in a different order is never significant.
RELATIVE_ROUNDING_ERROR = 1e-12
# If k equal influence values dominate the variance, the skewness is 1 / sqrt(k); here k = 4.
_DOMINANT_UNITS_SKEWNESS = 0.5
# On one series, a metric has at least this fraction of the design effect of the mean error. Chosen
# by simulation; for the squares of Gaussian AR(1) errors, the exact fraction is at least 1 / 2.
_MIN_RELATIVE_DESIGN_EFFECT = 0.4
# The same for a backtest, whose variance already allows for the overlap of its forecasts.
_MIN_RELATIVE_BACKTEST_DESIGN_EFFECT = 0.15


class MissingIntervalReason(IntEnum):
    """Why a value has no standard error. `NONE`, which is 0, means that it has one."""

    NONE = 0
    TOO_FEW_ROWS = 1
    NON_FINITE_VALUE = 2
    CONCENTRATED_WEIGHTS = 3
    TOO_FEW_CLUSTERS = 4
    NON_FINITE_VARIANCE = 5
    TOO_FEW_TASKS = 6
    TOO_FEW_CUTOFFS = 7

    @property
    def description(self) -> str:
        """The text of the `ci_note` column."""
        return _REASON_DESCRIPTIONS[self]


_REASON_DESCRIPTIONS = {
    MissingIntervalReason.NONE: "",
    MissingIntervalReason.TOO_FEW_ROWS: f"fewer than {MIN_ROWS} rows",
    MissingIntervalReason.NON_FINITE_VALUE: "the value is undefined or infinite",
    MissingIntervalReason.CONCENTRATED_WEIGHTS: (
        f"the effective sample size is below {MIN_EFFECTIVE_ROWS}"
    ),
    MissingIntervalReason.TOO_FEW_CLUSTERS: f"fewer than {MIN_UNITS} clusters",
    MissingIntervalReason.NON_FINITE_VARIANCE: "the value depends on too few rows or clusters",
    MissingIntervalReason.TOO_FEW_CUTOFFS: (
        f"fewer than {MIN_UNITS} series, and fewer than {MIN_UNITS} cutoffs or a backtest "
        "shorter than its horizon"
    ),
    MissingIntervalReason.TOO_FEW_TASKS: f"fewer than {MIN_TASKS} shared tasks",
}


class Estimate(NamedTuple):
    """A value and its sampling distribution, as arrays with one element per segment.

    Attributes:
        value: The point estimate.
        standard_error: NaN where `missing_reason` is not 0.
        degrees_of_freedom: Of the standard error, for Student's t.
        skewness: Of the sampling distribution.
        effective_row_count: Kish's effective sample size for the row weights.
        unit_count: The number of units from which the skewness was estimated.
        independent_unit_count: The number of clusters if there are enough, else of rows.
        design_effect: The variance divided by the variance for independent rows.
        square_concentration: See `RowVariance`.
        missing_reason: `MissingIntervalReason` codes.
    """

    value: Array
    standard_error: Array
    degrees_of_freedom: Array
    skewness: Array
    effective_row_count: Array
    unit_count: Array
    independent_unit_count: Array
    design_effect: Array
    square_concentration: Array
    missing_reason: Array

    @staticmethod
    def from_outputs(outputs: Outputs[Array], name: ValueName) -> Estimate:
        """Read the estimate of the value `name` from outputs of `compute_estimates`."""
        parts = (outputs.values[ValuePart(field, name)] for field in Estimate._fields[1:])
        return Estimate(outputs.values[name], *parts)

    def to_parts(self, name: ValueName) -> dict[ValueName, Array]:
        """Return every field but `value`, under the names that `from_outputs` reads."""
        return {ValuePart(field, name): getattr(self, field) for field in self._fields[1:]}

    def select_segment(self, index: int) -> Estimate:
        return Estimate(*(values[index] for values in self))

    def with_min_design_effect(self, minimum: Array) -> Estimate:
        """Raise the design effect to `minimum`, and the standard error with it."""
        factor = np.where(self.design_effect > 0, np.maximum(minimum / self.design_effect, 1), 1)
        return self._replace(
            standard_error=self.standard_error * np.sqrt(factor),
            independent_unit_count=self.independent_unit_count / np.maximum(minimum, 1),
            design_effect=self.design_effect * factor,
        )

    def has_dominant_units(self, metric: Metric) -> Array:
        """Whether about four rows or clusters, or fewer, account for most of the variance."""
        is_skewed = np.abs(self.skewness) > _DOMINANT_UNITS_SKEWNESS
        has_interval = self.missing_reason == MissingIntervalReason.NONE
        return np.asarray(is_skewed & has_interval & (metric.unit != "share"))

    def compute_variance_floor(self, metric: Metric) -> Array | float:
        """Return the variance that tests add for a proportion, whose sample variance may be 0.

        It is about the variance of a proportion with one success in n + 2 trials.
        """
        return 1 / (self.effective_row_count + 2) ** 2 if metric.unit == "share" else 0


def compute_estimates(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    confidence: ConfidenceOptions,
    max_segments: float = NO_LIMIT,
) -> ScoreTable:
    """Return scores with an `Estimate` of each metric or, with a baseline, of each difference."""
    require_interval_support(query)
    query = validate_query(backend, query, keys)
    dependence = resolve_dependence(backend, query, keys, confidence)

    with np.errstate(all="ignore"):
        estimands = build_estimands(backend, query, keys)
        backend = prepare_for_repeated_queries(backend, query, keys, estimands, dependence)
        # An average of group scores is never treated as a statistic of independent rows.
        row_estimands = {} if query.averaging_keys else estimands
        scores, row_variances = compute_scores_and_row_variances(
            backend, query, keys, row_estimands, max_segments
        )
        has_rows = any(outputs.counts.used.any() for outputs in scores.by_model)
        if dependence.is_independent or not has_rows:
            dependent_variances = [dict[ValueName, DependentVariance]() for _ in scores.by_model]
        else:
            dependent_variances = compute_dependent_variances(
                backend, query, keys, estimands, dependence
            )

        minimums = _compute_min_design_effects(
            backend, query, keys, estimands, dependence, dependent_variances
        )

        outputs_by_model = []
        for outputs, by_row, by_group, min_design_effects in zip(
            scores.by_model, row_variances, dependent_variances, minimums, strict=True
        ):
            parts: dict[ValueName, Array] = {}
            for name in estimands:
                estimate = build_estimate(
                    outputs, name, by_row.get(name), by_group.get(name), dependence
                )
                if name in min_design_effects:
                    estimate = estimate.with_min_design_effect(min_design_effects[name])
                parts |= estimate.to_parts(name)
            outputs_by_model.append(outputs.with_values(parts))
        scores = copy.replace(scores, by_model=outputs_by_model)
        return _add_quantile_bounds(
            scores, backend, query, keys, estimands, confidence.level, dependence
        )


def _compute_min_design_effects(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    estimands: Mapping[ValueName, Estimand],
    dependence: Dependence,
    variances_by_model: Sequence[Mapping[ValueName, DependentVariance]],
) -> list[dict[ValueName, Array]]:
    """Return each model's lower bounds on the design effects, from the memory of its errors.

    While persistent errors stay near zero, their magnitudes look independent, and A20 may have no
    variance at all. The signed errors still show the autocorrelation. A difference of losses is
    persistent only if both the sum and the difference of the two models' errors are. The bound is
    0 in a segment with enough clusters.
    """
    names = [
        name
        for name, estimand in estimands.items()
        if any(
            name in variances and needs_min_design_effect(query, estimand, variances[name])
            for variances in variances_by_model
        )
    ]
    if not names:
        return [{} for _ in variances_by_model]

    query = build_mean_error_query(query)
    mean_error = build_estimands(backend, query, keys)
    _, row_variances = compute_scores_and_row_variances(backend, query, keys, mean_error, NO_LIMIT)
    time_variances = compute_dependent_variances(backend, query, keys, mean_error, dependence)
    return [
        dict.fromkeys(names, compute_min_design_effect(query, by_row, by_time))
        for by_row, by_time in zip(row_variances, time_variances, strict=True)
    ]


def needs_min_design_effect(
    query: QuerySpec, estimand: Estimand, variance: DependentVariance
) -> bool:
    """Whether `estimand` depends on the errors, and some segment's variance on time blocks only."""
    return (
        not query.averaging_keys
        and bool((variance.has_blocks & ~variance.has_clusters).any())
        and PREDICTED in set(walk_nodes([estimand.formula]))
    )


def build_mean_error_query(query: QuerySpec) -> QuerySpec:
    return copy.replace(query, metrics=resolve_metrics("bias"), auxiliaries={})


def compute_min_design_effect[Name](
    query: QuerySpec, by_row: Mapping[Name, RowVariance], by_time: Mapping[Name, DependentVariance]
) -> Array:
    """Return the bound from the variances of a mean error, or of the sum and difference of two."""
    fraction = (
        _MIN_RELATIVE_DESIGN_EFFECT
        if query.cutoff is None
        else _MIN_RELATIVE_BACKTEST_DESIGN_EFFECT
    )
    design_effect = np.min(
        [by_time[name].estimate.variance / by_row[name].estimate.variance for name in by_row],
        axis=0,
    )
    is_usable = np.isfinite(design_effect) & ~next(iter(by_time.values())).has_clusters
    return np.where(is_usable, fraction * design_effect, 0)


def resolve_dependence(
    backend: Backend, query: QuerySpec, keys: Sequence[Hashable], confidence: ConfidenceOptions
) -> Dependence:
    """Return the dependence within the segments of `keys`. Raise if its clusters are invalid."""
    dependence = confidence.get_dependence(query)
    for name in dependence.cluster_columns:
        backend.get_column_type(name)  # raises UnknownColumnError
    if dependence.allows_row_fallback and set(dependence.cluster_columns) <= set(keys):
        dependence = dependence._replace(cluster_columns=())  # each segment is a single cluster
    reject_repeats_as_clusters(backend, query, dependence)
    return dependence


def prepare_for_repeated_queries(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    estimands: Mapping[ValueName, Estimand],
    dependence: Dependence,
) -> Backend:
    """Cache the rows; collect them if the jackknife needs the influence value of each row."""
    columns = [*keys, *dependence.cluster_columns]
    needs_cell_state = dependence.time_columns or (
        dependence.cluster_columns and not query.averaging_keys
    )
    unmergeable_metrics = [
        estimand.metric_name
        for estimand in estimands.values()
        if needs_cell_state and not estimand.is_mergeable
    ]
    if not unmergeable_metrics:
        return cache_rows(backend, query, columns)
    if not (backend.is_streaming or backend.has_row_order):
        raise ValueError(
            f"on {backend.name}, metric {format_value(unmergeable_metrics[0])} has an interval "
            "only for independent rows, because it is not mergeable; use a pandas or Polars "
            "frame, or remove it from metrics"
        )
    return InMemoryBackend(collect_rows(backend, query, columns))


def build_estimate(
    outputs: Outputs[Array],
    name: ValueName,
    by_row: RowVariance | None,
    by_group: DependentVariance | None,
    dependence: Dependence,
) -> Estimate:
    """Use the dependent variance in segments with enough units, and the row variance elsewhere."""
    value = outputs.values[name]
    row_count = outputs.counts.used
    if by_row is None:
        independent = VarianceEstimate(value * np.nan, row_count, row_count * 0, row_count)
    else:
        independent = by_row.estimate

    selected = independent
    independent_unit_count = independent.unit_count
    design_effect = np.broadcast_to(1.0, value.shape)
    lacks_units = np.zeros(value.shape, bool)
    lacks_cutoffs = lacks_units
    if by_group is not None:
        lacks_units = ~by_group.has_clusters & ~by_group.has_blocks
        # Forecasts from one cutoff, or from cutoffs that all overlap, share their shocks, so they
        # do not show how much the score varies between cutoffs.
        lacks_cutoffs = ~by_group.has_clusters & by_group.has_blocks & by_group.has_few_cutoffs
        selected = independent.where(lacks_units, by_group.estimate)
        independent_unit_count = np.where(
            by_group.has_clusters, by_group.cluster_count, independent.unit_count
        )
        if by_row is not None:
            design_effect = np.where(
                independent.variance > 0, selected.variance / independent.variance, 1
            )
            selected = _with_row_skewness(selected, independent, design_effect)

    tie_variance = 0 if by_row is None else by_row.tie_standard_error**2
    concentration = 0.0 if by_row is None else by_row.square_concentration
    standard_error = np.sqrt(selected.variance + tie_variance)
    conditions = {  # the first that is true applies
        MissingIntervalReason.TOO_FEW_ROWS: row_count < MIN_ROWS,
        MissingIntervalReason.NON_FINITE_VALUE: ~np.isfinite(value),
        MissingIntervalReason.TOO_FEW_CLUSTERS: lacks_units & (not dependence.allows_row_fallback),
        MissingIntervalReason.TOO_FEW_CUTOFFS: lacks_cutoffs,
        MissingIntervalReason.CONCENTRATED_WEIGHTS: independent.unit_count < MIN_EFFECTIVE_ROWS,
        MissingIntervalReason.NON_FINITE_VARIANCE: ~np.isfinite(standard_error),
    }
    missing_reason = np.select(list(conditions.values()), list(conditions), 0).astype(np.int8)
    degrees_of_freedom = selected.degrees_of_freedom
    if missing_reason.any():
        standard_error[missing_reason > 0] = np.nan
        # Infinite degrees of freedom avoid an exact critical value that would not be used.
        degrees_of_freedom = np.where(missing_reason > 0, np.inf, degrees_of_freedom)
    return Estimate(
        value=value,
        standard_error=standard_error,
        degrees_of_freedom=degrees_of_freedom,
        skewness=selected.skewness,
        effective_row_count=independent.unit_count,
        unit_count=selected.unit_count,
        independent_unit_count=independent_unit_count,
        design_effect=design_effect,
        square_concentration=np.broadcast_to(concentration, value.shape),
        missing_reason=missing_reason,
    )


def _with_row_skewness(
    dependent: VarianceEstimate, independent: VarianceEstimate, design_effect: Array
) -> VarianceEstimate:
    """Replace the skewness by that of the rows, rescaled to the effective sample size.

    The rows give a much more stable estimate than a few clusters or time blocks do.
    """
    # The design effect, without the n / (n - 1) corrections of the two variances.
    rows_per_unit = (
        design_effect * (1 - 1 / dependent.unit_count) / (1 - 1 / independent.unit_count)
    )
    rows_per_unit = np.maximum(rows_per_unit, 1)
    return dependent._replace(
        skewness=np.clip(independent.skewness * np.sqrt(rows_per_unit), -1, 1),
        unit_count=independent.unit_count / rows_per_unit,
    )


def _add_quantile_bounds(
    scores: ScoreTable,
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    estimands: Mapping[ValueName, Estimand],
    level: float,
    dependence: Dependence,
) -> ScoreTable:
    """Add the "low" and "high" of each single quantile, and the standard error that they imply."""
    quantiles = {
        name: estimand.quantile
        for name, estimand in estimands.items()
        if estimand.quantile is not None
    }
    if not quantiles:
        return scores
    sample_sizes = None
    if not dependence.is_independent:
        sample_sizes = {
            name: [
                _compute_equivalent_sample_size(Estimate.from_outputs(outputs, name), level)
                for outputs in scores.by_model
            ]
            for name in quantiles
        }
    bounds = compute_quantile_bounds(backend, query, keys, quantiles, level, sample_sizes)

    outputs_by_model = []
    for model_index, outputs in enumerate(scores.by_model):
        parts: dict[ValueName, Array] = {}
        for name, (lows, highs) in bounds.items():
            estimate = Estimate.from_outputs(outputs, name)
            is_missing = np.isnan(estimate.standard_error)
            low = np.where(is_missing, np.nan, lows[model_index])
            high = np.where(is_missing, np.nan, highs[model_index])
            critical_value = compute_critical_value(estimate.degrees_of_freedom, level)
            estimate = estimate._replace(
                standard_error=(high - low) / 2 / critical_value, skewness=np.zeros(len(low))
            )
            parts |= estimate.to_parts(name)
            parts |= {ValuePart("low", name): low, ValuePart("high", name): high}
        outputs_by_model.append(outputs.with_values(parts))
    return copy.replace(scores, by_model=outputs_by_model)


def _compute_equivalent_sample_size(estimate: Estimate, level: float) -> Array:
    """Return the number of independent rows whose normal interval is as wide as this t interval."""
    t_critical_value = compute_critical_value(estimate.degrees_of_freedom, level)
    width_ratio = t_critical_value / compute_normal_critical_value(level)
    inflation = np.maximum(estimate.design_effect * width_ratio**2, 1)
    return np.asarray(np.nan_to_num(estimate.effective_row_count / inflation))
