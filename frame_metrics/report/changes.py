"""The test of a report for a change over time, overall and in each segment."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import SegmentIndex
from frame_metrics.evaluation.error_totals import ErrorTotals
from frame_metrics.formula.graph import UNDEFINED
from frame_metrics.inference.anomalies import (
    WorstWindows,
    find_worst_windows,
    is_material,
    remove_horizon_effects,
)
from frame_metrics.inference.control_limits import PeriodValues
from frame_metrics.metrics.registry import Metric

MAX_TESTED_PERIODS = 400
_FALSE_ALARM_RATE = 0.01  # nominal, for all dimensions together
_BIAS_RATE_FRACTION = 0.2  # of that rate, in addition, for the test of the predicted totals
_MIN_NET_ERROR_FRACTION = 0.9
_MIN_BIASED_LOSS_FACTOR = 2
_LOG_RATIO = Metric("log ratio", UNDEFINED, "closest", 0, (-np.inf, np.inf), "other", "")
# A segment is the location of a change if its statistic is at least this fraction of the overall
# one, and no more than this fraction of its dimension's segments changed with it.
_MIN_LOCAL_SCORE_FRACTION = 0.8
_MAX_LOCAL_SEGMENT_FRACTION = 0.5


class SegmentGrid(NamedTuple):
    """The focus model's scores in one dimension, by [period, segment, horizon].

    There is one horizon unless the report is a backtest. `totals` holds such arrays too.
    """

    segments: SegmentIndex
    values: Array
    row_counts: Array
    totals: ErrorTotals[Array]


class Incident(NamedTuple):
    """A run of periods in which a segment, or the overall value, is significantly worse.

    Attributes:
        periods: The indices of its periods.
        value, reference: The primary metric in them, and in the other tested periods.
        is_pooled: Whether these are of the pooled rows. Otherwise they are means of the periods'
            values, weighted by rows; in a backtest, with the horizons of the incident in both.
        other_count: The number of other segments of the dimension with a significant change.
        is_bias_only: Whether the test was of the predicted total, and not of the primary metric.
    """

    segments: SegmentIndex
    segment_index: int
    periods: range
    value: float
    reference: float
    totals: ErrorTotals[float]
    other_count: int = 0
    is_bias_only: bool = False
    is_pooled: bool = False


class ChangeTest(NamedTuple):
    """The dimensions that were tested, the overall one first, and the clearest change in them."""

    dimensions: Sequence[SegmentIndex] = ()
    periods: range = range(0)
    incident: Incident | None = None


class _Candidate(NamedTuple):
    score: float
    incident: Incident
    is_current: bool


def detect_change(
    metric: Metric,
    grids: Sequence[SegmentGrid],
    periods: range,
    phases: Array | None,
    run_start: int,
) -> ChangeTest:
    """Test `periods` of each of `grids`, the first of which is the overall one.

    A change that reaches the period `run_start` precedes one that ended in the history.
    """
    tested = []
    overall: _Candidate | None = None
    local: list[_Candidate] = []
    for grid in grids:
        values, row_counts = grid.values[periods], grid.row_counts[periods]
        series = PeriodValues(values, row_counts)
        if values.shape[2] > 1:
            series = remove_horizon_effects(metric, values, row_counts)
        series = series._replace(phases=None if phases is None else phases[periods])
        rate = _FALSE_ALARM_RATE / len(grids)
        windows = find_worst_windows(metric, series, rate)
        if np.isnan(windows.scores).all():
            continue
        tested.append(grid.segments)
        candidate = _select_candidate(metric, grid, periods, windows, run_start)
        if values.shape[2] == 1 and metric.direction != "closest":
            biases = series._replace(values=_compute_log_ratios(grid.totals)[periods])
            windows = find_worst_windows(_LOG_RATIO, biases, rate * _BIAS_RATE_FRACTION)
            biased = _select_candidate(metric, grid, periods, windows, run_start, is_bias=True)
            candidate = _select_clearer(candidate, biased)
        if candidate is not None and grid is grids[0]:
            overall = candidate
        elif candidate is not None:
            local.append(candidate)

    if any(candidate.is_current for candidate in [*local, overall] if candidate is not None):
        local = [candidate for candidate in local if candidate.is_current]
        overall = overall if overall is not None and overall.is_current else None
    if overall is not None:
        min_score = _MIN_LOCAL_SCORE_FRACTION * overall.score
        local = [
            candidate
            for candidate in local
            if _is_confined(candidate.incident)
            and (candidate.score >= min_score or _explains(metric, candidate, overall))
        ]
    best = max(local, key=lambda candidate: candidate.score, default=overall)
    return ChangeTest(tested, periods, None if best is None else best.incident)


@np.errstate(all="ignore")
def _compute_log_ratios(totals: ErrorTotals[Array]) -> Array:
    """Return log(predicted total / actual total); NaN in a segment with a total of zero or less."""
    ratios = np.log1p(totals.error / totals.actual)
    is_invalid = (totals.actual <= 0) | (totals.actual + totals.error <= 0)
    return np.asarray(np.where(is_invalid.any(axis=0), np.nan, ratios))


def _select_clearer(of_metric: _Candidate | None, of_bias: _Candidate | None) -> _Candidate | None:
    """Select by recency and statistic. With few rows, signed errors date a change best."""
    if of_metric is None or of_bias is None:
        return of_metric or of_bias
    if (of_metric.is_current, of_metric.score) >= (of_bias.is_current, of_bias.score):
        return of_metric
    is_same_change = of_metric.incident.segment_index == of_bias.incident.segment_index and (
        of_metric.incident.periods == of_bias.incident.periods
    )
    return of_metric._replace(score=of_bias.score) if is_same_change else of_bias


def _is_confined(incident: Incident) -> bool:
    return 1 + incident.other_count <= _MAX_LOCAL_SEGMENT_FRACTION * len(incident.segments)


def _explains(metric: Metric, local: _Candidate, overall: _Candidate) -> bool:
    """Test whether a segment worsened at the same time as the overall value, and twice as much."""
    local_excess, overall_excess = (
        metric.to_loss(incident.value) - metric.to_loss(incident.reference)
        for incident in (local.incident, overall.incident)
    )
    is_concurrent = not set(local.incident.periods).isdisjoint(overall.incident.periods)
    return is_concurrent and bool(local_excess >= 2 * overall_excess)


def _select_candidate(
    metric: Metric,
    grid: SegmentGrid,
    periods: range,
    windows: WorstWindows,
    run_start: int,
    *,
    is_bias: bool = False,
) -> _Candidate | None:
    """Return the significant and material change with the largest statistic."""
    significant = np.flatnonzero(windows.is_significant)
    is_current = periods.start + windows.stops > run_start
    order = np.lexsort([-windows.scores[significant], ~is_current[significant]])
    for index in significant[order].tolist():
        window = periods[windows.starts[index] : windows.stops[index]]
        value, reference = _average_windows(grid, index, periods, window)
        if is_material(metric, value, reference):
            is_scored = grid.row_counts[window, index] > 0
            totals = ErrorTotals(
                *(float(sums[window, index][is_scored].sum()) for sums in grid.totals)
            )
            if is_bias and not _is_dominated_by_bias(metric, value, reference, totals):
                continue
            incident = Incident(
                grid.segments,
                index,
                window,
                value,
                reference,
                totals,
                len(significant) - 1,
                is_bias,
            )
            return _Candidate(float(windows.scores[index]), incident, bool(is_current[index]))
    return None


def _is_dominated_by_bias(
    metric: Metric, value: float, reference: float, totals: ErrorTotals[float]
) -> bool:
    """Test whether nearly all error has one sign, and the metric is much further from its best."""
    best = metric.best or 0
    return abs(totals.error) >= _MIN_NET_ERROR_FRACTION * totals.absolute_error and abs(
        value - best
    ) >= _MIN_BIASED_LOSS_FACTOR * abs(reference - best)


@np.errstate(all="ignore")
def _average_windows(
    grid: SegmentGrid, index: int, periods: range, window: range
) -> tuple[float, float]:
    """Average a segment inside `window` and outside it, with the same weight for each horizon."""
    is_finite = np.isfinite(grid.values[:, index])
    weights = np.where(is_finite, grid.row_counts[:, index], 0)
    sums = np.where(is_finite, grid.values[:, index], 0) * weights
    others = [period for period in periods if period not in window]
    means = np.array([sums[rows].sum(0) / weights[rows].sum(0) for rows in (window, others)])
    is_shared = np.isfinite(means).all(axis=0)
    horizon_weights = weights[window].sum(axis=0)[is_shared]
    value, reference = means[:, is_shared] @ horizon_weights / horizon_weights.sum()
    return float(value), float(reference)
