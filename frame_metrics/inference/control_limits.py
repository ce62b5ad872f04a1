"""Control charts for scores by period: a Shewhart limit for a jump, and a CUSUM for slow drift.

Both standardize a score by a `ReferenceModel`, on a variance-stabilized scale, and apply a
Bonferroni correction for the number of tests. Arrays are indexed by [period, segment, model], or by
[segment, model], with NaN where there is no value. The segments of a model share information about
their variance, tails and autocorrelation, which a few reference periods cannot estimate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.special import stdtrit

from frame_metrics.engines import Array
from frame_metrics.metrics.registry import Metric

# The nominal probability that a run without drift fails each chart.
SHEWHART_FALSE_ALARM_RATE = 0.01
CUSUM_FALSE_ALARM_RATE = 0.004

# The following constants were chosen by simulation; see `python -m tests.benchmarks.drift`.
# The robust standard deviation has this fraction of the degrees of freedom of the ordinary one.
_ESTIMATOR_EFFICIENCY = 0.7
# Deviations are winsorized at this multiple of this quantile of the successive differences.
_WINSORIZING_FACTOR = 2
_WINSORIZING_QUANTILE = 0.8
# The offset that gives a zero error a logarithm: this fraction of this quantile of the errors.
_LOG_OFFSET_FRACTION = 0.05
_LOG_OFFSET_QUANTILE = 0.75
# Shrinkage needs this many segments, and moves an estimate by at most this many standard errors.
_MIN_POOLED_SEGMENTS = 5
_MAX_SHRINKAGE = 1.5
# Heavy tails multiply the Shewhart margin by 1 + slope * (kurtosis - threshold), up to a maximum.
_KURTOSIS_THRESHOLD = 3.2
_KURTOSIS_SLOPE = 0.5
_MAX_TAIL_FACTOR = 1.55
_MIN_KURTOSIS_VALUES = 100
_INCIDENT_SCORE = 6  # a standardized reference value beyond this is an incident, not a tail
_MAX_AUTOCORRELATION = 0.9
# In standard deviations: the CUSUM's allowance k, its clipping of a score, and its lowest limit h.
_CUSUM_ALLOWANCE = 0.75
_CUSUM_CLIP = 2.5
_MIN_CUSUM_THRESHOLD = 5
# A seasonal pattern is removed if each phase has this many values, and the standard deviation
# falls below this fraction.
MIN_SEASONAL_CYCLES = 3
_MAX_SEASONAL_RESIDUAL = 0.5

# The asymptotic variance of the median of normal values, relative to that of their mean.
_MEDIAN_VARIANCE_RATIO = np.pi / 2


class ControlLimits(NamedTuple):
    """The expected value, and the range of values that random variation explains."""

    median: Array
    low: Array
    high: Array


class CusumSignal(NamedTuple):
    """The state of a CUSUM after its last period.

    Attributes:
        is_alarm: Whether the sum is at its threshold.
        run_lengths: The number of periods since the sum was last zero, which estimates the onset.
    """

    is_alarm: Array
    run_lengths: Array


class PeriodValues(NamedTuple):
    """A metric's values in some periods.

    Attributes:
        values: The values, by [period, segment, model].
        row_counts: The rows behind each value; None if it is a count, and so not an estimate.
        phases: Each period's index in its seasonal cycle; None to assume no seasonality.
    """

    values: Array
    row_counts: Array | None = None
    phases: Array | None = None

    def select_periods(self, indices: slice | Array) -> PeriodValues:
        return PeriodValues(
            self.values[indices],
            None if self.row_counts is None else self.row_counts[indices],
            None if self.phases is None else self.phases[indices],
        )


class VarianceStabilizer(NamedTuple):
    """A variance-stabilizing transform, negated for a metric where higher is better.

    An error varies in proportion to its size, so it is transformed to log(error + `log_offset`). A
    proportion gets the arcsine square root transform. Other metrics, such as a bias, keep their
    scale.
    """

    metric: Metric
    log_offset: Array | None

    @classmethod
    def from_reference(cls, metric: Metric, reference_values: Array) -> VarianceStabilizer:
        if metric.unit == "share" or metric.direction in ("closest", "none") or metric.best is None:
            return cls(metric, None)
        errors = np.abs(reference_values - metric.best)
        log_offset = _LOG_OFFSET_FRACTION * compute_quantile(errors, _LOG_OFFSET_QUANTILE)
        return cls(metric, log_offset + np.finfo(float).tiny)

    @property
    def is_two_sided(self) -> bool:
        return self.metric.direction in ("closest", "none")

    @property
    def _sign(self) -> int:
        return -1 if self.metric.direction == "higher" else 1

    def apply(self, values: Array) -> Array:
        if self.log_offset is not None:
            errors = (self._sign * (values - self.metric.best)).clip(0)
            return np.asarray(np.log(errors + self.log_offset))
        if self.metric.unit == "share":
            return np.asarray(self._sign * np.arcsin(np.sqrt(values.clip(0, 1))))
        return self._sign * values

    def apply_inverse(self, transformed: Array) -> Array:
        if self.log_offset is not None:
            errors = np.exp(transformed) - self.log_offset
            return np.asarray(self.metric.best + self._sign * errors)
        values = self._sign * transformed
        if self.metric.unit == "share":
            return np.asarray(np.sin(values.clip(0, np.pi / 2)) ** 2)
        return values


@dataclass(frozen=True, eq=False)
class ReferenceModel:
    """The distribution of each segment's transformed scores in the reference periods.

    Attributes:
        center: The median.
        seasonal_effects: By phase, the difference from `center`; zero without a clear pattern.
        deviation: The standard deviation, shrunk towards that of the other segments.
        degrees_of_freedom: Those of `deviation`.
        period_counts: The number of reference values.
        typical_row_counts: The median number of rows behind them.
        residuals: The standardized reference values.
    """

    transform: VarianceStabilizer
    center: Array
    seasonal_effects: dict[int, Array]
    deviation: Array
    degrees_of_freedom: Array
    period_counts: Array
    typical_row_counts: Array | None
    residuals: Array

    @classmethod
    @np.errstate(all="ignore")
    def from_reference(cls, metric: Metric, reference: PeriodValues) -> Self:
        """Fit the model. The metric's direction and unit select the transform and the sides."""
        transform = VarianceStabilizer.from_reference(metric, reference.values)
        transformed = transform.apply(reference.values)
        center = compute_quantile(transformed, 0.5)
        residuals = transformed - center
        deviation = estimate_standard_deviation(transformed, center)
        # Winsorizing bounds the effect of past incidents on the deviation; this removes it.
        is_incident = (np.abs(residuals) > _INCIDENT_SCORE * deviation) & (deviation > 0)
        if (has_incident := is_incident.any(axis=0)).any():
            residuals[is_incident] = np.nan
            deviation[has_incident] = estimate_standard_deviation(residuals[:, has_incident], 0)
        period_counts = (~np.isnan(transformed)).sum(axis=0).clip(2)
        degrees_of_freedom = _ESTIMATOR_EFFICIENCY * (period_counts - 1)

        effects: dict[int, Array] = {}
        if reference.phases is not None:
            effects, residuals, deviation = _remove_seasonality(
                residuals, deviation, reference.phases
            )
            phase_counts = np.sum([effect != 0 for effect in effects.values()], axis=0)
            degrees_of_freedom = (degrees_of_freedom - _ESTIMATOR_EFFICIENCY * phase_counts).clip(1)

        log_deviation, own_weight = _shrink_estimates(np.log(deviation), 0.5 / degrees_of_freedom)
        deviation = np.exp(log_deviation)
        row_counts = reference.row_counts
        return cls(
            transform=transform,
            center=center,
            seasonal_effects=effects,
            deviation=deviation,
            degrees_of_freedom=degrees_of_freedom / own_weight,
            period_counts=period_counts,
            typical_row_counts=None if row_counts is None else compute_quantile(row_counts, 0.5),
            residuals=residuals / deviation,
        )

    @np.errstate(all="ignore")
    def compute_limits(
        self, current: PeriodValues, test_count: int, level_counts: Array | float = np.inf
    ) -> ControlLimits:
        """Compute the Shewhart limits of one new period: a Student's t prediction interval.

        Args:
            current: The period. Fewer rows than usual widen its limits.
            test_count: The number of values that share the false alarm rate.
            level_counts: The number of periods that determine the level, if fewer than all.
        """
        [center] = self.get_centers(current)
        [deviation] = self.get_deviations(current)
        critical_values = self._compute_critical_values(SHEWHART_FALSE_ALARM_RATE / test_count)
        center_variance = _MEDIAN_VARIANCE_RATIO / np.minimum(self.period_counts, level_counts)
        margins = critical_values * self.tail_factor * deviation * np.sqrt(1 + center_variance)
        if self.transform.metric.unit == "share" and current.row_counts is not None:
            # One more binomial standard error allows for the discreteness of a proportion.
            margins = np.fmax(margins, (critical_values + 1) / 2 / np.sqrt(current.row_counts[0]))
        lower, median, upper = (
            self.transform.apply_inverse(center + offset) for offset in (-margins, 0, margins)
        )
        return ControlLimits(median, np.minimum(lower, upper), np.maximum(lower, upper))

    @np.errstate(all="ignore")
    def compute_cusum(self, monitored: PeriodValues, test_count: int) -> CusumSignal:
        """Run Page's CUSUM over the `monitored` periods, which follow the reference.

        Scores are clipped, so that one outlier cannot raise an alarm. The sum is capped at its
        threshold, so that an alarm ends with the first period that is back at the usual level.
        """
        # A winsorized mean estimates the level with less variance than the median does.
        offset = _compute_mean(self.residuals.clip(-_CUSUM_CLIP, _CUSUM_CLIP))
        differences = self.transform.apply(monitored.values) - self.get_centers(monitored)
        scores = (differences - offset * self.deviation) / self.get_deviations(monitored)
        scores = np.where(differences == 0, np.nan_to_num(scores), scores)  # a constant series
        signs = np.array([1, -1] if self.transform.is_two_sided else [1])[:, None, None]
        thresholds = self._compute_cusum_thresholds(len(scores), test_count)

        sums = np.zeros((len(signs), *self.center.shape))
        run_lengths = np.zeros(sums.shape, np.intp)
        for period_scores in scores.clip(-_CUSUM_CLIP, _CUSUM_CLIP):
            increments = np.nan_to_num(signs * period_scores - _CUSUM_ALLOWANCE)
            sums = (sums + increments).clip(0, thresholds)
            run_lengths = (run_lengths + 1) * (sums > 0)
        is_alarm = (sums >= thresholds) & ~np.isnan(scores[-1])
        return CusumSignal(is_alarm.any(axis=0), (run_lengths * is_alarm).max(axis=0))

    @np.errstate(all="ignore")
    def compute_expected_values(self, periods: PeriodValues) -> Array:
        """Return the median that the model expects in each of `periods`, in the metric's unit."""
        return self.transform.apply_inverse(self.get_centers(periods))

    def get_centers(self, periods: PeriodValues) -> Array:
        if periods.phases is None:
            return np.broadcast_to(self.center, periods.values.shape)
        return np.array(
            [self.center + self.seasonal_effects.get(phase, 0) for phase in periods.phases.tolist()]
        )

    def get_deviations(self, periods: PeriodValues) -> Array:
        if periods.row_counts is None or self.typical_row_counts is None:
            return np.broadcast_to(self.deviation, periods.values.shape)
        variance_inflation = np.fmax(self.typical_row_counts / periods.row_counts, 1)
        return np.asarray(self.deviation * np.sqrt(variance_inflation))

    def _compute_critical_values(self, probability: float) -> Array:
        """Compute one quantile for each whole degree of freedom, as there may be many segments."""
        tail_probability = probability / (2 if self.transform.is_two_sided else 1)
        indices = np.rint(self.degrees_of_freedom).astype(np.intp).clip(1)
        table = -stdtrit(np.arange(indices.max(initial=1) + 1).clip(1), tail_probability)
        return np.asarray(table[indices])

    def _compute_cusum_thresholds(self, period_count: int, test_count: int) -> Array:
        """Return the level that the sum of any number of in-control periods rarely reaches.

        The variance of that sum includes the autocorrelation and the error of the reference level.
        """
        critical_values = self._compute_critical_values(CUSUM_FALSE_ALARM_RATE / test_count)
        long_run_variance = (1 + self.autocorrelation) / (1 - self.autocorrelation)
        lengths = np.arange(1, period_count + 1)[:, None, None]
        variances = long_run_variance * lengths * (1 + lengths / self.period_counts)
        thresholds = critical_values * np.sqrt(variances) - _CUSUM_ALLOWANCE * lengths
        return np.asarray(thresholds.max(axis=0).clip(_MIN_CUSUM_THRESHOLD))

    @cached_property
    def autocorrelation(self) -> Array:
        """The lag-1 autocorrelation, corrected for its bias in a short series."""
        residuals = self.residuals.clip(-_CUSUM_CLIP, _CUSUM_CLIP)
        residuals = np.nan_to_num(residuals - _compute_mean(residuals))
        estimates = (residuals[1:] * residuals[:-1]).sum(axis=0) / (residuals**2).sum(axis=0)
        estimates += (1 + 4 * estimates) / self.period_counts
        shrunk, _ = _shrink_estimates(estimates, 1 / self.period_counts)
        return np.asarray(np.nan_to_num(shrunk).clip(0, _MAX_AUTOCORRELATION))

    @cached_property
    def tail_factor(self) -> Array:
        """By model, the widening that the kurtosis of all segments' residuals calls for."""
        is_ordinary = np.abs(self.residuals) < _INCIDENT_SCORE
        squares = np.where(is_ordinary, self.residuals, 0) ** 2
        value_counts = is_ordinary.sum(axis=(0, 1))
        kurtosis = value_counts * (squares**2).sum(axis=(0, 1)) / squares.sum(axis=(0, 1)) ** 2
        factors = 1 + _KURTOSIS_SLOPE * np.nan_to_num(kurtosis - _KURTOSIS_THRESHOLD)
        return np.asarray(
            np.where(value_counts >= _MIN_KURTOSIS_VALUES, factors.clip(1, _MAX_TAIL_FACTOR), 1)
        )


def _shrink_estimates(estimates: Array, variances: Array) -> tuple[Array, Array]:
    """Shrink each segment's estimate towards the mean of all, by empirical Bayes.

    The translation is limited, so that an atypical segment keeps about its own estimate.

    Returns:
        The estimates, and the weight that each segment's own has in them.
    """
    is_finite = np.isfinite(estimates)
    segment_counts = is_finite.sum(axis=0)
    finite_estimates = np.where(is_finite, estimates, np.nan)
    differences = _compute_mean(finite_estimates) - finite_estimates
    total_variance = _compute_mean(differences**2) * segment_counts / (segment_counts - 3)
    prior_variance = (total_variance - _compute_mean(np.where(is_finite, variances, np.nan))).clip(
        0
    )
    own_weight = np.fmax(prior_variance / (prior_variance + variances), 1 / _MIN_POOLED_SEGMENTS)
    is_pooled = is_finite & (segment_counts >= _MIN_POOLED_SEGMENTS)
    max_shift = _MAX_SHRINKAGE * np.sqrt(variances)
    shifts = ((1 - own_weight) * differences).clip(-max_shift, max_shift)
    return np.where(is_pooled, estimates + shifts, estimates), np.where(is_pooled, own_weight, 1)


def _remove_seasonality(
    residuals: Array, deviation: Array, phases: Array
) -> tuple[dict[int, Array], Array, Array]:
    """Subtract each phase's median in the segments where that explains most of the variance.

    Returns:
        The effect of each phase, the remaining residuals, and their standard deviation.
    """
    effects = {}
    adjusted = residuals.copy()
    for phase in np.unique(phases).tolist():
        in_phase = residuals[phases == phase]
        counts = (~np.isnan(in_phase)).sum(axis=0)
        has_effect = counts >= MIN_SEASONAL_CYCLES
        effects[phase] = np.where(has_effect, compute_quantile(in_phase, 0.5), 0)
        # A new value is further from a median of few values than those values themselves are.
        inflation = np.where(
            has_effect, np.sqrt((counts + _MEDIAN_VARIANCE_RATIO) / (counts - 1)), 1
        )
        adjusted[phases == phase] = (in_phase - effects[phase]) * inflation
    adjusted_deviation = estimate_standard_deviation(adjusted, 0)
    is_seasonal = adjusted_deviation < _MAX_SEASONAL_RESIDUAL * deviation
    return (
        {phase: effect * is_seasonal for phase, effect in effects.items()},
        np.where(is_seasonal, adjusted, residuals),
        np.where(is_seasonal, adjusted_deviation, deviation),
    )


def estimate_standard_deviation(values: Array, center: Array | float) -> Array:
    """Estimate a standard deviation that neither a recent trend nor a few outliers inflate.

    It is the larger of two winsorized estimates: one from the mean square successive difference,
    which ignores a trend, and one from the older half of the values around `center`, which
    includes slow oscillations.
    """
    is_missing = np.isnan(values)
    compacted = values
    if is_missing.any():
        compacted = np.take_along_axis(values, np.argsort(is_missing, axis=0, kind="stable"), 0)
    differences = np.abs(np.diff(compacted, axis=0))
    cap = _WINSORIZING_FACTOR * compute_quantile(differences, _WINSORIZING_QUANTILE)
    from_differences = _compute_root_mean_square(np.minimum(differences, cap)) / np.sqrt(2)

    period_indices = np.expand_dims(np.arange(len(values)), tuple(range(1, values.ndim)))
    is_older_half = period_indices < (~is_missing).sum(axis=0) / 2
    deviations = np.where(is_older_half, np.minimum(np.abs(compacted - center), cap), np.nan)
    return np.asarray(np.maximum(from_differences, _compute_root_mean_square(deviations)))


def compute_quantile(values: Array, level: float) -> Array:
    """Compute `np.nanquantile(values, level, axis=0, method="midpoint")` without a Python loop."""
    sorted_values = np.sort(values, axis=0)
    position = level * ((~np.isnan(values)).sum(axis=0, keepdims=True) - 1).clip(0)
    [lower] = np.take_along_axis(sorted_values, np.floor(position).astype(int), axis=0)
    [upper] = np.take_along_axis(sorted_values, np.ceil(position).astype(int), axis=0)
    return np.asarray(lower / 2 + upper / 2)


def _compute_mean(values: Array) -> Array:
    """Compute the mean over the first axis, ignoring NaN; zero if there is no value."""
    is_present = ~np.isnan(values)
    return np.asarray(values.sum(axis=0, where=is_present) / is_present.sum(axis=0).clip(1))


def _compute_root_mean_square(values: Array) -> Array:
    return np.asarray(np.sqrt(_compute_mean(values**2)))
