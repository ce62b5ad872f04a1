"""Confidence intervals within a metric's range. See docs/uncertainty.md.

A proportion uses Wilson's score interval and a single quantile uses order statistics. Any other
metric uses Student's t with a Cornish-Fisher skewness correction, on a log or logit scale if its
range is bounded.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import NormalDist

import numpy as np

from frame_metrics.backends.base import NO_LIMIT, Backend
from frame_metrics.backends.frame import DataFrameAdapter
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.dependent_variance import NORMAL_KURTOSIS
from frame_metrics.inference.estimates import Estimate, MissingIntervalReason, compute_estimates
from frame_metrics.inference.student_t import compute_critical_value, compute_normal_critical_value
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.outputs import Outputs, ValueName, ValuePart
from frame_metrics.planning.query import QuerySpec

NOTE_COLUMN = "ci_note"

# A small sample underestimates the skewness of a heavy tail, so the estimate is inflated. With
# g = |skewness| * sqrt(min(n, _MAX_SKEWNESS_UNITS)) for n units, the factor is
# g**3 / _INFLATION_DIVISOR, clipped to [1, _MAX_INFLATION]. Its excess over 1 decays as 1 / n
# above _FULL_INFLATION_UNITS. All four constants were chosen by simulation.
_MAX_SKEWNESS_UNITS = 64
_INFLATION_DIVISOR = 6
_MAX_INFLATION = 12
_FULL_INFLATION_UNITS = 300
# Limits on the Cornish-Fisher term, so that one outlier cannot make an interval arbitrarily wide:
# on the critical value that enters it, and on the result in standard errors. Chosen by simulation.
_MAX_CORRECTED_CRITICAL_VALUE = 3
_MAX_SKEWNESS_CORRECTION = 3
# The standard error of a sum of squares is too small in a sample that lacks the largest values of
# a heavy tail. Let h be the concentration of the squares, whose mean is 3 / (n + 2) for normal
# values. The offsets of the bounds grow by _TAIL_WIDENING times its excess, up to
# _MAX_TAIL_OFFSET / sqrt(h) standard errors. The growth decays as 1 / n above _FULL_WIDENING_ROWS,
# where the interval approaches the bootstrap's. All were chosen by simulation.
_TAIL_WIDENING = 8
_MAX_TAIL_OFFSET = 4
_FULL_WIDENING_ROWS = 1500
# Beyond this offset on the log or logit scale, a bound is at least as far from the value as on the
# linear scale, and so may reach the limit of the range. Chosen by simulation.
_LARGE_LINK_OFFSET = 2

# A proportion's variance or standard error below this is zero, apart from rounding.
_ZERO_TOLERANCE = 1e-12
# Wilson's lower bound is too high for up to three successes; the count may be fractional.
_MAX_POISSON_COUNT = 3.5


def compute_intervals(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    confidence: ConfidenceOptions | None,
    max_segments: float = NO_LIMIT,
) -> ScoreTable:
    """Return scores in which each metric has an `Estimate` and the parts "low" and "high".

    If `confidence` is None, return the plain scores.
    """
    if confidence is None:
        return compute_scores(backend, query, keys, max_segments=max_segments)
    scores = compute_estimates(backend, query, keys, confidence, max_segments)
    outputs_by_model = []
    for outputs in scores.by_model:
        bounds: dict[ValueName, Array] = {}
        for name, metric in query.metrics.items():
            low, high = _compute_bounds(metric, outputs, name, confidence.level)
            bounds |= {ValuePart("low", name): low, ValuePart("high", name): high}
        outputs_by_model.append(outputs.with_values(bounds))
    return ScoreTable(scores.keys, outputs_by_model)


def _compute_bounds(
    metric: Metric, outputs: Outputs[Array], name: str, level: float
) -> tuple[Array, Array]:
    """Return the lower and upper bounds, which lie in the metric's range and contain the value."""
    estimate = Estimate.from_outputs(outputs, name)
    with np.errstate(all="ignore"):
        if ValuePart("low", name) in outputs.values:  # a quantile's order statistics
            bounds = np.stack([outputs.values[ValuePart(side, name)] for side in ("low", "high")])
        elif metric.unit == "share":
            bounds = _compute_wilson_interval(estimate, level)
        else:
            bounds = _compute_t_interval(estimate, metric.range, level)
    value = estimate.value
    range_min, range_max = metric.range
    low, high = np.clip(bounds, np.minimum(range_min, value), np.maximum(range_max, value))
    return np.minimum(low, value), np.maximum(high, value)


def _compute_t_interval(
    estimate: Estimate, value_range: tuple[float, float], level: float
) -> Array:
    """Return the stacked bounds of the skewness-corrected Student's t interval."""
    critical_value = compute_critical_value(estimate.degrees_of_freedom, level)
    quantiles = compute_skew_corrected_quantiles(critical_value, estimate)
    offsets = estimate.standard_error * _widen_for_heavy_tails(quantiles, estimate)
    low, high = _apply_offsets_on_link_scale(estimate, offsets, value_range)
    # The link function must not shorten the interval on the side of the long tail.
    linear_low, linear_high = estimate.value + offsets
    low = np.where(estimate.skewness < 0, np.minimum(low, linear_low), low)
    high = np.where(estimate.skewness > 0, np.maximum(high, linear_high), high)
    return np.stack([low, high])


def compute_skew_corrected_quantiles(critical_value: Array, estimate: Estimate) -> Array:
    """Return the stacked offsets of the lower and upper bounds, in standard errors.

    They are -critical_value and +critical_value, with the Cornish-Fisher term for a studentized
    mean, skewness * (2 * t**2 + 1) / 6, added on the side of the long tail only.
    """
    unit_count = estimate.unit_count
    unit_skewness = np.abs(estimate.skewness) * np.sqrt(np.minimum(unit_count, _MAX_SKEWNESS_UNITS))
    cubed_skewness = unit_skewness * unit_skewness * unit_skewness
    full_inflation = np.clip(cubed_skewness / _INFLATION_DIVISOR, 1, _MAX_INFLATION)
    inflation = 1 + (full_inflation - 1) * np.minimum(_FULL_INFLATION_UNITS / unit_count, 1)

    capped_critical_value = np.minimum(critical_value, _MAX_CORRECTED_CRITICAL_VALUE)
    correction = estimate.skewness * inflation * (2 * capped_critical_value**2 + 1) / 6
    correction = np.clip(correction, -_MAX_SKEWNESS_CORRECTION, _MAX_SKEWNESS_CORRECTION)
    return np.stack(
        [np.minimum(correction, 0) - critical_value, np.maximum(correction, 0) + critical_value]
    )


def _widen_for_heavy_tails(quantiles: Array, estimate: Estimate) -> Array:
    """Widen offsets, in standard errors, if a sum of squares in the metric has excess kurtosis."""
    concentration = estimate.square_concentration
    excess = np.maximum(concentration - NORMAL_KURTOSIS / (estimate.effective_row_count + 2), 0)
    excess *= np.minimum(_FULL_WIDENING_ROWS / estimate.effective_row_count, 1)
    max_factor = _MAX_TAIL_OFFSET / np.sqrt(concentration) / np.abs(quantiles)
    factor = np.minimum(1 + _TAIL_WIDENING * excess, max_factor)
    return np.asarray(quantiles * np.maximum(factor, 1))


def _apply_offsets_on_link_scale(
    estimate: Estimate, offsets: Array, value_range: tuple[float, float]
) -> Array:
    """Add `offsets` by the delta method: on a log scale for one finite limit, logit for two.

    A bound that overflows is infinite.
    """
    range_min, range_max = value_range
    value = estimate.value
    linear_bounds = np.asarray(value + offsets)
    if math.isinf(range_min) and math.isinf(range_max):
        return linear_bounds
    # The link's slope diverges at a limit, so each limit is moved at least one standard error away.
    above_min = np.maximum(value - range_min, estimate.standard_error)
    below_max = np.maximum(range_max - value, estimate.standard_error)
    link_offsets = offsets * (1 / above_min + 1 / below_max)
    if math.isinf(range_max):
        bounds = value + above_min * np.expm1(link_offsets)
    elif math.isinf(range_min):
        bounds = value - below_max * np.expm1(-link_offsets)
    else:
        odds_against = below_max / above_min * np.exp(-link_offsets)
        bounds = value - above_min + (above_min + below_max) / (1 + odds_against)

    # The negated comparisons are also true for NaN.
    is_large = ~(np.abs(link_offsets) < _LARGE_LINK_OFFSET)
    is_linear_wider = ~(np.abs(bounds - value) > np.abs(offsets))
    return np.where(is_large & is_linear_wider, linear_bounds, bounds)


def _compute_wilson_interval(estimate: Estimate, level: float) -> Array:
    """Return the stacked bounds of Wilson's score interval for a proportion.

    The sample size is the number of Bernoulli trials that would give the same standard error.
    """
    proportion = estimate.value
    standard_error = estimate.standard_error
    critical_value = compute_critical_value(estimate.degrees_of_freedom, level)
    bernoulli_variance = proportion * (1 - proportion)
    has_variance = (bernoulli_variance > _ZERO_TOLERANCE) & (standard_error > _ZERO_TOLERANCE)
    # Adding 0 times the standard error propagates its NaN.
    unit_count = estimate.independent_unit_count + standard_error * 0
    sample_size = np.where(has_variance, bernoulli_variance / standard_error**2, unit_count)

    # Wilson's z**2 / n. Kish's effective sample size limits n, because the sample variance is too
    # small if the heavily weighted rows all happen to be successes.
    min_shrinkage = compute_normal_critical_value(level) ** 2 / estimate.effective_row_count
    shrinkage = np.maximum(critical_value**2 / sample_size, min_shrinkage)
    center = proportion + shrinkage / 2
    half_width = np.sqrt(shrinkage * np.maximum(bernoulli_variance, 0) + shrinkage**2 / 4)
    low = (center - half_width) / (1 + shrinkage)
    high = (center + half_width) / (1 + shrinkage)

    sample_size = critical_value**2 / shrinkage
    low = _apply_poisson_lower_bound(low, proportion, sample_size, level)
    high = 1 - _apply_poisson_lower_bound(1 - high, 1 - proportion, sample_size, level)
    return np.stack([low, high])


def _apply_poisson_lower_bound(
    wilson_low: Array, proportion: Array, sample_size: Array, level: float
) -> Array:
    """Lower the bound for few successes to the one-sided Poisson bound (Wilson-Hilferty form)."""
    success_count = proportion * sample_size
    z = NormalDist().inv_cdf(max(level, 0.5))
    cube_root = np.maximum(1 - 1 / (9 * success_count) - z / (3 * np.sqrt(success_count)), 0)
    poisson_low = proportion * cube_root * cube_root * cube_root
    is_rare = (success_count > 0) & (success_count < _MAX_POISSON_COUNT)
    return np.where(is_rare, np.minimum(wilson_low, poisson_low), wilson_low)


def build_note_column[Series, Table](
    reasons_by_metric: Mapping[str, Array], adapter: DataFrameAdapter[Series, Table]
) -> dict[Hashable, Series]:
    """Return the `ci_note` column for `MissingIntervalReason` codes; empty if all are 0.

    A code is NaN for a segment without rows.
    """
    reasons = np.stack(list(reasons_by_metric.values()), axis=1)
    reasons = np.nan_to_num(reasons, nan=MissingIntervalReason.TOO_FEW_ROWS)
    noted_rows = np.flatnonzero(reasons.any(axis=1))
    if not len(noted_rows):
        return {}
    combinations, combination_indices = np.unique(reasons[noted_rows], axis=0, return_inverse=True)
    notes = [_format_note(dict(zip(reasons_by_metric, row, strict=True))) for row in combinations]
    note_indices = np.zeros(len(reasons), np.intp)  # 0 is the empty note
    note_indices[noted_rows] = combination_indices.ravel() + 1
    return {NOTE_COLUMN: adapter.take(adapter.create_series(["", *notes]), note_indices)}


def _format_note(reason_by_metric: Mapping[str, float]) -> str:
    """Describe one row's reasons. The metrics are named unless all have the same reason."""
    metrics_by_reason: dict[MissingIntervalReason, list[str]] = {}
    for name, code in reason_by_metric.items():
        metrics_by_reason.setdefault(MissingIntervalReason(int(code)), []).append(name)
    if len(metrics_by_reason) == 1:
        [reason] = metrics_by_reason
        return reason.description
    return "; ".join(
        f"{', '.join(names)}: {reason.description}"
        for reason, names in metrics_by_reason.items()
        if reason is not MissingIntervalReason.NONE
    )
