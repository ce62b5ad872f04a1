"""Decides whether the latest period of a series has drifted, and estimates since when.

A Shewhart chart compares the period with its reference window. A CUSUM accumulates the latest
periods against an earlier reference, which the drift has not yet entered. Both are recomputed from
the series, so a rerun or a corrected period leaves no stale state.
"""

from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.inference.control_limits import (
    PeriodValues,
    ReferenceModel,
    VarianceStabilizer,
    compute_quantile,
)
from frame_metrics.metrics.registry import Metric

MAX_CUSUM_PERIODS = 28
# A segment is compared once it has values in half of the window, clamped to this range of periods.
MIN_REFERENCE_PERIODS = 5
_MAX_REQUIRED_PERIODS = 14
# The transforms of the control limits lose more digits than a plain comparison does.
_LIMIT_TOLERANCE = 1e-9
# A change is abrupt if its first value beyond the limit exceeds this multiple of the margin.
_ABRUPT_FACTOR = 1.3
# A descriptive value that was always above this fraction of its median fails below this fraction
# of its minimum. In a noisy series, a change of unit would otherwise stay within symmetric limits.
_MIN_POSITIVE_FRACTION = 0.25
_UNIT_CHANGE_FRACTION = 0.1


class CusumPeriods(NamedTuple):
    """The indices of a CUSUM's periods, and the number of reference values that it requires."""

    reference: Array
    monitored: Array
    required_count: int


class DriftSignal(NamedTuple):
    """The verdict on one period, by [segment, model].

    Attributes:
        is_jump: Whether the value is beyond its Shewhart limit.
        is_shift: Whether the CUSUM raises an alarm.
        medians: The expected value: the Shewhart chart's, or the CUSUM's if only that alarms.
        bounds: The Shewhart limit on the side of the value.
        onsets: Where either alarms, the index of the estimated first period of the change.
    """

    is_jump: Array
    is_shift: Array
    medians: Array
    bounds: Array
    onsets: Array


def count_required_periods(window_length: int) -> int:
    return min(max((window_length + 1) // 2, MIN_REFERENCE_PERIODS), _MAX_REQUIRED_PERIODS)


def split_cusum_periods(numbers: Array, window: range, *, is_fixed: bool) -> CusumPeriods:
    """Split the ascending period `numbers` for the last one, whose reference window is `window`.

    A trailing window moves back by up to `MAX_CUSUM_PERIODS`, as far as the series allows.
    """
    first_monitored = int(numbers[-1]) + 1 - min(len(window), MAX_CUSUM_PERIODS)
    if not is_fixed:
        start = min(max(first_monitored - len(window), int(numbers[0])), window.start)
        window = range(start, start + len(window))
    return CusumPeriods(
        reference=np.flatnonzero((numbers >= window.start) & (numbers < window.stop)),
        monitored=np.flatnonzero(numbers >= max(first_monitored, window.stop)),
        required_count=count_required_periods(len(window)),
    )


@np.errstate(all="ignore")
def detect_drift(
    metric: Metric,
    series: PeriodValues,
    reference_indices: Array,
    cusum_periods: CusumPeriods,
    *,
    test_count: int,
    index: int = -1,
    min_change: float = 0,
    level_starts: Array | None = None,
) -> DriftSignal:
    """Test one period for a worsening, or for any change if the metric has no direction.

    Args:
        metric: The metric.
        series: Its values in ascending periods.
        reference_indices: The periods of the reference window.
        cusum_periods: The result of `split_cusum_periods`.
        test_count: The number of values that share the false alarm rate.
        index: The period to test.
        min_change: A value within this fraction of the expected one never fails.
        level_starts: By [segment, model], the index from which a new level was accepted.
    """
    index %= len(series.values)
    current = series.select_periods(slice(index, index + 1))
    [values] = current.values
    reference = series.select_periods(reference_indices)
    level_counts: Array | float = np.inf
    if level_starts is not None:
        is_earlier = np.arange(len(series.values))[:, None, None] < level_starts
        reference, level_counts = _align_levels(metric, reference, is_earlier[reference_indices])
        series = series._replace(values=np.where(is_earlier, np.nan, series.values))

    def is_relevant(medians: Array) -> Array:
        is_changed = abs(values - medians) > (min_change + _LIMIT_TOLERANCE) * abs(medians)
        if metric.direction == "none":
            return np.asarray(is_changed)
        return np.asarray(is_changed & (metric.to_loss(values) > metric.to_loss(medians)))

    model = ReferenceModel.from_reference(metric, reference)
    medians, low, high = model.compute_limits(current, test_count, level_counts)
    if metric.direction == "none":
        minima = np.fmin.reduce(reference.values, axis=0)
        is_positive = (medians > 0) & (minima > _MIN_POSITIVE_FRACTION * medians)
        low = np.where(is_positive, np.fmax(low, _UNIT_CHANGE_FRACTION * minima), low)
    low = np.minimum(low, medians - min_change * abs(medians))
    high = np.maximum(high, medians + min_change * abs(medians))
    bounds = np.where(values > medians, high, low)
    is_jump = is_relevant(medians) & (abs(values - medians) > abs(bounds - medians))
    is_beyond = np.sign(values - medians) * (series.values[index::-1] - bounds) > 0
    onsets = index + 1 - np.logical_and.accumulate(is_beyond).sum(axis=0).clip(1)

    is_shift = np.zeros(values.shape, bool)
    if len(cusum_periods.monitored) > 1 and len(cusum_periods.reference):
        reference = series.select_periods(cusum_periods.reference)
        model = ReferenceModel.from_reference(metric, reference)
        signal = model.compute_cusum(series.select_periods(cusum_periods.monitored), test_count)
        [earlier_medians] = model.compute_expected_values(current)
        has_reference = model.period_counts >= cusum_periods.required_count
        is_shift = signal.is_alarm & has_reference & is_relevant(earlier_medians)
        medians = np.where(is_shift & ~is_jump, earlier_medians, medians)
        # An abrupt change dates itself; the sum's last zero would precede it by some noise.
        [first_values] = np.take_along_axis(series.values, onsets[None], axis=0)
        is_abrupt = is_jump & (abs(first_values - medians) > _ABRUPT_FACTOR * abs(bounds - medians))
        onsets = np.where(is_shift & ~is_abrupt, index + 1 - signal.run_lengths, onsets)
    return DriftSignal(is_jump, is_shift, medians, bounds, onsets)


def _align_levels(
    metric: Metric, reference: PeriodValues, is_earlier: Array
) -> tuple[PeriodValues, Array]:
    """Move the values before an accepted change to the new level, so that they give its variance.

    Returns:
        The reference, and the number of its periods at the new level; infinite without a change.
    """
    transform = VarianceStabilizer.from_reference(metric, reference.values)
    transformed = transform.apply(reference.values)
    later = np.where(is_earlier, np.nan, transformed)
    earlier = np.where(is_earlier, transformed, np.nan)
    shifts = np.nan_to_num(compute_quantile(later, 0.5) - compute_quantile(earlier, 0.5))
    aligned = np.where(is_earlier, transform.apply_inverse(earlier + shifts), reference.values)
    level_counts = np.where(shifts != 0, (~np.isnan(later)).sum(axis=0), np.inf)
    return reference._replace(values=aligned), level_counts
