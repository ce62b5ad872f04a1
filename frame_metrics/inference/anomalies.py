"""Retrospective tests on scores: a run of periods that is worse, and a segment that stands out.

They need no rows, so they also apply to a history. `drift_detection` monitors the latest period
against a given window; here the window is unknown, and the p-values allow for the search.
"""

from copy import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.inference.control_limits import (
    PeriodValues,
    ReferenceModel,
    VarianceStabilizer,
    compute_quantile,
)
from frame_metrics.inference.drift_detection import MIN_REFERENCE_PERIODS
from frame_metrics.inference.student_t import is_upper_tail_below
from frame_metrics.metrics.registry import Metric

MIN_COMPARED_SEGMENTS = 8
_MIN_PERIODS_PER_HORIZON = 3
# The following constants were chosen by simulation; see `python -m tests.benchmarks.findings`.
# A period's standardized score counts for at most this much, times the root of its rows, so that a
# few rows from a heavy tail are no change. That does not apply beyond this multiple of the largest
# error in the reference.
_MAX_SCORE_PER_ROW = 3
_GROSS_ERROR_FACTOR = 100
# An outlier exceeds this multiple of this quantile of the distances from the median.
_EXTREME_QUANTILE = 0.9
_EXTREME_FACTOR = 2
# A smaller change is not reported: this fraction of the distance from the best value.
_MIN_RELATIVE_EFFECT = 0.05
_ROUNDING_ERROR = 1e-9
_MAD_TO_DEVIATION = 1 / NormalDist().inv_cdf(0.75)
# The degrees of freedom that each value gives these two estimators of a normal deviation.
_MAD_EFFICIENCY = 0.37
_DIFFERENCE_EFFICIENCY = 2 / 3


class WorstWindows(NamedTuple):
    """For each segment, the run of periods from `starts` up to `stops` that is worst.

    `scores` are the t statistics against the other periods, and NaN if too few periods have values.
    """

    starts: Array
    stops: Array
    scores: Array
    is_significant: Array


@np.errstate(all="ignore")
def find_worst_windows(
    metric: Metric, series: PeriodValues, false_alarm_rate: float
) -> WorstWindows:
    """Locate and test an epidemic change point in each segment of `series`, which has one model.

    The periods outside a segment's window are its reference. `false_alarm_rate` is shared by all
    segments and windows, by Bonferroni's correction.
    """
    assert series.row_counts is not None
    values = np.where(np.isfinite(series.values), series.values, np.nan)
    series = series._replace(values=values)
    model = ReferenceModel.from_reference(metric, series)
    residuals = (model.transform.apply(values) - model.get_centers(series))[..., 0]
    weights = _compute_weights(series)
    starts, stops = _locate_windows(residuals, weights, model.transform.is_two_sided)

    indices = np.arange(len(values))[:, None]
    is_inside = (indices >= starts) & (indices < stops)
    reference = series._replace(values=np.where(is_inside[..., None], np.nan, values))
    # The windows hold each segment's extreme values, so the reference alone understates the tails.
    tail_factor = model.tail_factor
    model = ReferenceModel.from_reference(metric, reference)
    # The factor is squared, because this test reaches further into them than a control limit does.
    tail_factor = np.maximum(tail_factor, model.tail_factor) ** 2
    model = _pool_deviations(model, np.where(is_inside, residuals, np.nan))
    scores, bounded_scores = _score_windows(model, series, is_inside, weights, tail_factor)

    period_counts = (weights > 0).sum(axis=0)
    is_tested = period_counts > MIN_REFERENCE_PERIODS
    has_reference = (weights * ~is_inside > 0).sum(axis=0) >= MIN_REFERENCE_PERIODS
    test_count = is_tested.sum() * len(values) * (len(values) + 1) / 2
    tail_count = 2 if model.transform.is_two_sided else 1
    probability = false_alarm_rate / max(test_count * tail_count, 1)
    is_significant = has_reference & (bounded_scores > -NormalDist().inv_cdf(probability))
    if is_significant.any():
        degrees_of_freedom = model.degrees_of_freedom[:, 0]
        candidates = np.flatnonzero(is_significant)
        degrees_of_freedom = np.broadcast_to(degrees_of_freedom, scores.shape)[candidates]
        is_significant[candidates] = is_upper_tail_below(
            scores[candidates], degrees_of_freedom, probability
        )
    scores = np.where(is_tested, np.nan_to_num(scores), np.nan)
    return WorstWindows(starts, stops, scores, is_significant)


def _compute_weights(series: PeriodValues) -> Array:
    """Return each value's relative precision by [period, segment]: lower if it has few rows."""
    assert series.row_counts is not None
    row_counts = np.where(np.isnan(series.values), np.nan, series.row_counts)[..., 0]
    return np.asarray(np.nan_to_num(row_counts / compute_quantile(row_counts, 0.5)).clip(0, 1))


def _compute_weighted_mean(values: Array, weights: Array) -> Array:
    return np.asarray(np.where(weights > 0, values * weights, 0).sum(axis=0) / weights.sum(axis=0))


def _locate_windows(residuals: Array, weights: Array, is_two_sided: bool) -> tuple[Array, Array]:
    """Return the start and stop of each segment's most likely shift.

    Moving sums of doubling lengths estimate its size. With half of that as the allowance, the
    largest rise of Page's CUSUM is the maximum likelihood estimate of the window.
    """
    period_count, segment_count = residuals.shape
    segments = np.arange(segment_count)
    centered = np.nan_to_num(residuals - _compute_weighted_mean(residuals, weights))
    sums = np.cumulative_sum(centered * weights, axis=0, include_initial=True)
    weight_sums = np.cumulative_sum(weights, axis=0, include_initial=True)
    best_scores, inside, outside = np.zeros((3, segment_count))
    for length in 2 ** np.arange(max(period_count - 1, 1).bit_length()):
        totals = sums[length:] - sums[:-length]
        inner = weight_sums[length:] - weight_sums[:-length]
        outer = weight_sums[-1] - inner
        scores = np.nan_to_num(totals / np.sqrt(inner * outer), posinf=0, neginf=0)
        scores = np.abs(scores) if is_two_sided else scores
        best = scores.argmax(axis=0), segments
        is_better = scores[best] > best_scores
        best_scores = np.where(is_better, scores[best], best_scores)
        inside = np.where(is_better, totals[best] / inner[best], inside)
        outside = np.where(is_better, -totals[best] / outer[best], outside)

    indices = np.arange(period_count + 1)[:, None]
    for _ in range(2):  # the second pass has the levels of the first one's window
        increments = np.sign(inside - outside) * (centered - (inside + outside) / 2) * weights
        cusum = np.cumulative_sum(np.nan_to_num(increments), axis=0, include_initial=True)
        minima = np.minimum.accumulate(cusum, axis=0)
        stops = (cusum - minima).argmax(axis=0)
        starts = np.where((cusum == minima) & (indices <= stops), indices, 0).max(axis=0)
        is_inside = (indices[:-1] >= starts) & (indices[:-1] < stops)
        inside = _compute_weighted_mean(centered, weights * is_inside)
        outside = _compute_weighted_mean(centered, weights * ~is_inside)
    return starts, stops


def _pool_deviations(model: ReferenceModel, inner_residuals: Array) -> ReferenceModel:
    """Add the windows' successive differences to the variance, as a short reference needs them."""
    variance = model.deviation**2
    squares = np.diff(inner_residuals, axis=0)[..., None] ** 2 / 2
    added_counts = _DIFFERENCE_EFFICIENCY * (~np.isnan(squares)).sum(axis=0)
    added_sums = _DIFFERENCE_EFFICIENCY * np.nansum(
        np.minimum(squares, _MAX_SCORE_PER_ROW**2 * variance), axis=0
    )
    degrees_of_freedom = model.degrees_of_freedom + added_counts
    pooled = (model.degrees_of_freedom * variance + added_sums) / degrees_of_freedom
    return replace(model, deviation=np.sqrt(pooled), degrees_of_freedom=degrees_of_freedom)


def _score_windows(
    model: ReferenceModel,
    series: PeriodValues,
    is_inside: Array,
    weights: Array,
    tail_factor: Array,
) -> tuple[Array, Array]:
    """Return each window's t statistic, and the same with each period's contribution bounded."""
    assert series.row_counts is not None
    transform = model.transform
    metric = transform.metric
    residuals = (transform.apply(series.values) - model.get_centers(series))[..., 0]
    inner, outer = weights * is_inside, weights * ~is_inside
    row_counts = series.row_counts[..., 0]
    # The mean, unlike the median, is the level that a skewed score averages to over a window.
    deviation = np.fmax(model.deviation[:, 0], _ROUNDING_ERROR * np.abs(model.center[:, 0]))
    deviation = np.fmax(deviation, np.finfo(float).eps)
    bound = _MAX_SCORE_PER_ROW * np.where(model.deviation[:, 0] > 0, deviation, np.inf)
    residuals = residuals - _compute_weighted_mean(residuals.clip(-bound, bound), outer)
    if transform.is_two_sided:
        residuals = residuals * np.sign(_compute_weighted_mean(residuals, inner))
    is_gross = np.zeros(residuals.shape, bool)
    if metric.unit == "share":
        # The binomial deviation on the arcsine scale, once more for a proportion's discreteness.
        binomial_deviation = 0.5 / np.sqrt(compute_quantile(row_counts, 0.5))
        deviation = np.fmax(deviation, binomial_deviation)
        residuals = residuals - binomial_deviation
    elif transform.log_offset is not None:
        largest = np.where(outer > 0, residuals, -np.inf).max(axis=0)
        is_gross = (residuals > largest + np.log(_GROSS_ERROR_FACTOR)) & (
            transform.log_offset[:, 0] > np.finfo(float).tiny
        )

    lengths = inner.sum(axis=0)
    correlation = model.autocorrelation[:, 0]
    variance = _compute_mean_variance(lengths, correlation)
    variance += _compute_mean_variance(outer.sum(axis=0), correlation)
    standard_error = np.sqrt(variance) * (1 + (tail_factor - 1) / np.sqrt(lengths.clip(1)))
    standardized = residuals / deviation
    limits = np.where(is_gross, np.inf, _MAX_SCORE_PER_ROW * np.sqrt(row_counts))
    scores = _compute_weighted_mean(standardized, inner) / standard_error
    bounded = _compute_weighted_mean(np.minimum(standardized, limits), inner) / np.sqrt(variance)
    return scores, np.minimum(scores, bounded)


def _compute_mean_variance(lengths: Array, correlation: Array) -> Array:
    """Return the variance of the mean of `lengths` values of a unit AR(1) process."""
    whole = lengths.clip(1)
    long_run = (1 + correlation) / (1 - correlation)
    edge = 2 * correlation * (1 - correlation**whole) / (whole * (1 - correlation) ** 2)
    return np.asarray((long_run - edge) / lengths)


def is_material(metric: Metric, value: float, reference: float) -> bool:
    """Test whether `value` is worse than `reference` by enough to report."""
    excess = metric.to_loss(value) - metric.to_loss(reference)
    return bool(excess > _MIN_RELATIVE_EFFECT * abs(reference - (metric.best or 0)))


@np.errstate(all="ignore")
def remove_horizon_effects(metric: Metric, values: Array, row_counts: Array) -> PeriodValues:
    """Average scores by [period, segment, horizon] over the horizons, each relative to its median.

    A horizon with few periods is omitted, because its median would be its own value.
    """
    values = np.where(np.isfinite(values), values, np.nan)
    by_segment = values.swapaxes(1, 2).reshape(-1, values.shape[1], 1)
    transform = VarianceStabilizer.from_reference(metric, by_segment)
    transformed = transform.apply(values)
    is_present = ~np.isnan(transformed)
    weights = np.where(is_present & (is_present.sum(0) >= _MIN_PERIODS_PER_HORIZON), row_counts, 0)
    medians = compute_quantile(transformed, 0.5)
    level = _compute_weighted_mean(medians.T, weights.sum(axis=0).T)
    adjusted = level + _compute_weighted_mean((transformed - medians).T, weights.T).T
    return PeriodValues(
        transform.apply_inverse(adjusted[..., None]), weights.sum(axis=2, keepdims=True)
    )


@np.errstate(all="ignore")
def find_outliers(
    values: Array, sizes: Array, false_alarm_rate: float, *, is_two_sided: bool
) -> Array:
    """Return a mask of the `values` that stand out from the others, as in a funnel plot.

    The null distribution is that of the values themselves, so it includes the ordinary differences
    between segments. A value's variance is inflated by how far it falls below the median in any
    of the `sizes`, which are by [segment, measure]. At least `MIN_COMPARED_SEGMENTS` are required.
    """
    differences = values - np.median(values)
    differences /= np.sqrt(np.nan_to_num(np.median(sizes, axis=0) / sizes, nan=1).max(1).clip(1))
    magnitudes = np.abs(differences)
    deviation = _MAD_TO_DEVIATION * np.median(magnitudes)
    excess = magnitudes if is_two_sided else differences
    probability = false_alarm_rate / len(values) / (2 if is_two_sided else 1)
    is_outlier = excess > max(
        -NormalDist().inv_cdf(probability) * deviation,
        _EXTREME_FACTOR * np.quantile(magnitudes, _EXTREME_QUANTILE, method="lower"),
        _ROUNDING_ERROR * np.abs(values).max(),
    )
    if is_outlier.any():
        statistics = excess[is_outlier] / deviation
        degrees_of_freedom = np.full(len(statistics), _MAD_EFFICIENCY * (len(values) - 1))
        is_outlier[np.flatnonzero(is_outlier)] = is_upper_tail_below(
            statistics, degrees_of_freedom, probability
        )
    return np.asarray(is_outlier)
