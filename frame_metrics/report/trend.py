"""A report over time: its periods, and the analysis of a significant change in them."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from frame_metrics.checks.timeline import list_cycle_lengths
from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores, SegmentIndex
from frame_metrics.evaluation.error_totals import (
    TOTAL_ACTUAL,
    TOTAL_ERROR,
    ErrorTotals,
    get_error_totals,
)
from frame_metrics.evaluation.labels import OVERALL_DIMENSION, get_non_missing_mask
from frame_metrics.formula.properties import is_size_invariant
from frame_metrics.history.decomposition import decompose_change, is_decomposable
from frame_metrics.history.period_scores import DimensionHistory, PeriodScores
from frame_metrics.history.windows import compute_start_times, format_period_label
from frame_metrics.inference.anomalies import is_material
from frame_metrics.inference.control_limits import MIN_SEASONAL_CYCLES
from frame_metrics.inference.drift_detection import MIN_REFERENCE_PERIODS
from frame_metrics.report.backtest import HorizonCells
from frame_metrics.report.changes import (
    MAX_TESTED_PERIODS,
    ChangeTest,
    Incident,
    SegmentGrid,
    detect_change,
)
from frame_metrics.report.focus import ReportFocus

_MAX_SEGMENT_PERIODS = 10_000_000


class TimePoint(NamedTuple):
    """One period: its label, and its typed key value, which is None if only the label is known."""

    label: str
    value: object = None


class MetricChange(NamedTuple):
    """The primary metric in the other periods, and in those of an incident."""

    before: float
    after: float


class SegmentChanges(NamedTuple):
    """Each segment's primary metric outside an incident's periods and in them, on pooled rows.

    `mix_and_rate` is the decomposition of the `overall` change, by [segment, (mix, rate)].
    """

    segments: SegmentIndex
    before: Array
    after: Array
    mix_and_rate: Array
    overall: MetricChange


def list_time_points(segments: SegmentIndex) -> list[TimePoint]:
    """List the periods of a time dimension, except the segment of rows without a time."""
    indices = np.flatnonzero(get_non_missing_mask(segments.labels)).tolist()
    if not segments.columns:
        return [TimePoint(segments.labels[index]) for index in indices]
    values = segments.columns[0].values
    return [TimePoint(segments.labels[index], values[index]) for index in indices]


def compute_finite_median(values: Array) -> Array:
    """Compute the median of the finite values along the first axis; NaN if there are none."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.asarray(np.nanmedian(np.where(np.isfinite(values), values, np.nan), axis=0))


class Trend:
    """The scores of a report by period.

    Attributes:
        periods: All periods in order, including those from the history.
        run_periods: The periods of the run alone.
        every: The length of a period; None if each distinct time is a period.
        failed_periods: The labels of the periods in which a check failed.
    """

    def __init__(self, focus: ReportFocus) -> None:
        self._focus = focus
        self._time_scores = focus.time_scores
        self.run_periods: list[TimePoint] = []
        self.every: str | None = None
        if self._time_scores is not None:
            time_keys = self._time_scores.keys
            self.run_periods = list_time_points(time_keys)
            self.every = time_keys.columns[0].every if time_keys.columns else None
        self.periods = self.run_periods
        self._run_labels = {point.label for point in self.run_periods}
        self.failed_periods = {
            label
            for result in focus.report.checks
            if result.outcome == "failed"
            for label in result.failed_periods
        }
        timeline = focus.report.timeline
        self._timeline = timeline if timeline is not None and timeline.periods else None
        if self._timeline is not None:
            self.every = self._timeline.every
            self.periods = _list_timeline_points(self._timeline, self._timeline.periods)
            failed = _list_timeline_points(self._timeline, list(self._timeline.failed_checks))
            # A history files the failure of a whole run under its last period, which did not fail.
            misdated = self._run_labels if focus.report.checks and len(self.run_periods) > 1 else ()
            self.failed_periods.update({point.label for point in failed}.difference(misdated))
        self._has_history = self._run_labels != {point.label for point in self.periods}

    @cached_property
    def _overall(self) -> DimensionHistory:
        assert self._timeline is not None
        return self._timeline.get_dimension(OVERALL_DIMENSION)

    @cached_property
    def _dated_run_scores(self) -> DimensionScores:
        assert self._time_scores is not None
        is_dated = get_non_missing_mask(self._time_scores.keys.labels)
        return self._time_scores.take(np.flatnonzero(is_dated))

    def _to_grid(self, table: DimensionScores, values: Array) -> Array:
        assert self._timeline is not None
        return table.to_period_grid(values, self._timeline.periods)

    def get_segment_grid(
        self, dimension: DimensionHistory, metric_name: str
    ) -> tuple[SegmentIndex, Array]:
        """Return the segments of `dimension`, and a metric by [period, segment, model]."""
        table = dimension.to_score_table([metric_name], self._focus.models)
        return table.keys, self._to_grid(table, table.get_values(metric_name))

    def get_overall_values(self, metric_name: str) -> tuple[Array, Array, Array]:
        """Return a metric's value, lower bound and upper bound, each by [period, model]."""
        if self._has_history:
            _, grid = self.get_segment_grid(self._overall, metric_name)
            values = grid[:, 0]
            no_bounds = np.full_like(values, np.nan)
            return values, no_bounds, no_bounds
        scores = self._dated_run_scores
        return scores.get_values(metric_name), *scores.get_interval(metric_name)

    def compute_totals(self) -> tuple[Array, Array]:
        """Compute the actual total by period, and the predicted total by [period, model].

        The actual total is over the rows of the focus model. A model's total is NaN where its rows
        have a different actual total.
        """
        actual, error, row_counts = self._get_period_sums()
        actual = np.where(row_counts > 0, actual, np.nan)
        focus_actual = actual[:, self._focus.model_index]
        is_comparable = np.isclose(actual, focus_actual[:, None], rtol=1e-9, atol=0)
        return focus_actual, np.where(is_comparable, actual + error, np.nan)

    def _get_period_sums(self) -> list[Array]:
        """Return the sum of actuals, the sum of errors and the row count, by [period, model]."""

        def get_sums(table: DimensionScores) -> list[Array]:
            sums = [table.get_auxiliary(name) for name in (TOTAL_ACTUAL, TOTAL_ERROR)]
            return [*sums, table.scored_counts]

        report = self._focus.report
        unknown = [np.full((len(self.periods), len(self._focus.models)), np.nan)] * 3
        if report.is_backtest:  # the other sums count an actual once for each cutoff
            if (totals := report.backtest.totals) is None:
                return unknown
            return [self._align_with_periods(totals.keys, sums) for sums in get_sums(totals)]
        run_has_sums = self._time_scores is not None and self._time_scores.has_auxiliary(
            TOTAL_ACTUAL
        )
        if run_has_sums and not self._has_history:
            return get_sums(self._dated_run_scores)
        if self._timeline is None:
            return unknown
        formulas = self._timeline.error_total_formulas
        table = self._overall.to_score_table([], self._focus.models, formulas)
        return [self._to_grid(table, sums)[:, 0] for sums in get_sums(table)]

    def _find_period_indices(self, keys: SegmentIndex) -> Array:
        """Return the index in `periods` of each segment of a time dimension; -1 if it is absent."""
        indices = {point.label: index for index, point in enumerate(self.periods)}
        return np.array([indices.get(label, -1) for label in keys.labels], np.intp)

    def _align_with_periods(self, keys: SegmentIndex, values: Array) -> Array:
        indices = self._find_period_indices(keys)
        aligned = np.full((len(self.periods), *values.shape[1:]), np.nan)
        aligned[indices[indices >= 0]] = values[indices >= 0]
        return aligned

    @cached_property
    def periods_by_label(self) -> dict[str, TimePoint]:
        return {point.label: point for point in self.periods}

    @cached_property
    def dimensions(self) -> list[DimensionHistory]:
        """The dimensions that have scores by period, those with failures first."""
        if self._timeline is None:
            return []
        failed = {failure.dimension for failure in self._focus.report.failures}
        names = [table.keys.dimension for table in self._focus.segment_scores]
        names = [name for name in names if name in self._timeline.dimensions]
        names.sort(key=lambda name: name not in failed)
        max_segments = _MAX_SEGMENT_PERIODS / len(self.periods)
        return [
            dimension
            for dimension in map(self._timeline.get_dimension, names)
            if 1 < len(dimension.segments) <= max_segments
        ]

    @cached_property
    def change(self) -> ChangeTest:
        """The test for a change in the primary metric, up to the last period of the run."""
        focus = self._focus
        run_indices = [
            index for index, point in enumerate(self.periods) if point.label in self._run_labels
        ]
        if not run_indices or not focus.metric.can_rank:
            return ChangeTest()
        periods = range(run_indices[-1] + 1)[-MAX_TESTED_PERIODS:]
        if len(periods) <= MIN_REFERENCE_PERIODS:
            return ChangeTest()
        grids = self._build_backtest_grids() if focus.report.is_backtest else self._build_grids()
        phases = self._get_phases(len(periods))
        test = detect_change(focus.metric, grids, periods, phases, run_indices[0])
        if test.incident is None:
            return test
        return test._replace(incident=self._with_pooled_values(test.incident, periods))

    def _get_phases(self, period_count: int) -> Array | None:
        """Return each period's index in the longest calendar cycle that repeats often enough."""
        if self._timeline is None:
            return None
        lengths = [
            length
            for length in list_cycle_lengths(self._timeline.period)
            if MIN_SEASONAL_CYCLES * length <= period_count
        ]
        return np.array(self._timeline.periods) % lengths[-1] if lengths else None

    def _build_grids(self) -> list[SegmentGrid]:
        focus = self._focus
        if self._timeline is None:
            scores = self._dated_run_scores
            return [self._build_grid(focus.report.overall.keys, scores, np.asarray)]
        grids = []
        for dimension in [self._overall, *self.dimensions]:
            formulas = {} if dimension.totals else self._timeline.error_total_formulas
            table = dimension.to_score_table([focus.metric_name], focus.models, formulas)
            grids.append(self._build_grid(table.keys, table, partial(self._to_grid, table)))
        return grids

    def _build_backtest_grids(self) -> list[SegmentGrid]:
        assert self._time_scores is not None
        period_indices = self._find_period_indices(self._time_scores.keys)

        def to_grid(cells: HorizonCells, values: Array) -> Array:
            shape = len(self.periods) + 1, len(cells.segments), cells.horizons.max() + 1
            grid = np.full(shape, np.nan)
            grid[period_indices[cells.periods], cells.segment_indices, cells.horizons] = values[
                :, 0
            ]
            return grid[:-1]  # without the rows that have no time

        return [
            self._build_grid(cells.segments, cells.scores, partial(to_grid, cells))
            for cells in self._focus.report.backtest.cells
            if len(self.periods) * len(cells.segments) * cells.horizons.max() < _MAX_SEGMENT_PERIODS
        ]

    def _build_grid(
        self, segments: SegmentIndex, table: DimensionScores, to_grid: Callable[[Array], Array]
    ) -> SegmentGrid:
        """Lay out the focus model's outputs with `to_grid`, which takes one column."""
        focus = self._focus
        arrays = [
            focus.get_values(table),
            focus.get_row_counts(table),
            *get_error_totals(table, focus.model_index),
        ]
        values, row_counts, *totals = (
            np.atleast_3d(to_grid(np.asarray(array, np.float64)[:, None])) for array in arrays
        )
        return SegmentGrid(segments, values, row_counts, ErrorTotals(*totals))

    def _can_pool(self, dimension: DimensionHistory) -> bool:
        """Test whether the primary metric merges over periods, and does not grow with the rows."""
        formula = dimension.get_formula(self._focus.metric_name)
        is_poolable = formula is not None and is_size_invariant(formula)
        return is_poolable and not self._focus.report.is_backtest

    def _split_periods(self, incident: Incident, periods: range) -> tuple[list[int], list[int]]:
        """Return the numbers of the other tested periods, and of those of `incident`."""
        assert self._timeline is not None
        numbers = self._timeline.periods
        others = [numbers[index] for index in periods if index not in incident.periods]
        return others, [numbers[index] for index in incident.periods]

    def _pool_windows(
        self, dimension: DimensionHistory, windows: Sequence[Sequence[int]], index: int
    ) -> MetricChange:
        focus = self._focus
        tables = (
            dimension.merge_periods([focus.metric_name], focus.models, window) for window in windows
        )
        return MetricChange(*(float(focus.get_values(table)[index]) for table in tables))

    def _with_pooled_values(self, incident: Incident, periods: range) -> Incident:
        """Replace the means over periods, unless the pooled values would contradict them."""
        if self._timeline is None or self._focus.report.is_backtest:
            return incident
        dimension = self._timeline.get_dimension(incident.segments.dimension)
        if not self._can_pool(dimension):
            return incident
        windows = self._split_periods(incident, periods)
        reference, value = self._pool_windows(dimension, windows, incident.segment_index)
        if not is_material(self._focus.metric, value, reference):
            return incident
        return incident._replace(value=value, reference=reference, is_pooled=True)

    def decompose_incident(self, dimension: DimensionHistory) -> SegmentChanges | None:
        """Compare the incident's periods with the others, if the metric is a ratio of sums."""
        focus = self._focus
        name = focus.metric_name
        incident = self.change.incident
        if incident is None or dimension.totals:
            return None
        if not (self._can_pool(dimension) and is_decomposable(dimension, name)):
            return None
        windows = self._split_periods(incident, self.change.periods)
        change = decompose_change(dimension, name, *windows, focus.models)
        before, after, mix, rate = (
            values[:, focus.model_index]
            for values in (change.value_before, change.value, change.mix, change.rate)
        )
        overall = self._pool_windows(self._overall, windows, 0)
        effects = np.stack([mix, rate], axis=1)
        return SegmentChanges(dimension.segment_index, before, after, effects, overall)


def _list_timeline_points(timeline: PeriodScores, numbers: Sequence[int]) -> list[TimePoint]:
    period = timeline.period
    starts = compute_start_times(period, numbers)
    return [
        TimePoint(format_period_label(period, number), start)
        for number, start in zip(numbers, starts, strict=True)
    ]
