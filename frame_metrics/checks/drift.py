"""The reference provider for a history: tests each period of a run for drift."""

from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass

import numpy as np

from frame_metrics.checks.check import MISSING_SHARE, SCORED_ROWS
from frame_metrics.checks.evaluator import (
    CheckTarget,
    Comparison,
    Limit,
    Obstacle,
    build_missing_limit,
    find_uncompared_rows,
    format_list_note,
    format_pending_note,
    select_labels,
)
from frame_metrics.checks.results import FailureKind
from frame_metrics.checks.timeline import MAX_LATE_PERIODS, Timeline, list_cycle_lengths
from frame_metrics.engines import Array
from frame_metrics.evaluation.missing_values import UndefinedCause
from frame_metrics.history.acknowledgements import NO_LEVEL_START
from frame_metrics.history.windows import ReferenceWindow, format_period_label
from frame_metrics.inference.control_limits import (
    MIN_SEASONAL_CYCLES,
    PeriodValues,
    compute_quantile,
)
from frame_metrics.inference.drift_detection import (
    MAX_CUSUM_PERIODS,
    MIN_REFERENCE_PERIODS,
    count_required_periods,
    detect_drift,
    split_cusum_periods,
)

# A segment has vanished once its absence exceeds its longest earlier one by this factor.
_ABSENCE_FACTOR = 2
# A period is usually absent if at least this fraction of the comparable ones were absent.
_USUAL_ABSENCE_FRACTION = 0.5

_HISTORY = "the history"


@dataclass(frozen=True, eq=False)
class HistoryProvider:
    """Compares each period of the run with the periods in its reference window.

    Attributes:
        undated_fraction: The fraction of the run's rows that have no time, and so no period.
    """

    window: ReferenceWindow
    timeline: Timeline
    undated_fraction: float

    def iter_comparisons(self, target: CheckTarget) -> Iterator[Comparison]:
        yield from _DriftTest(target, self.window, self.timeline).iter_comparisons()
        max_missing = target.check.max_missing
        if self.undated_fraction > max_missing:
            obstacle = Obstacle(
                FailureKind.MISSING_TIMES, value=self.undated_fraction, bound=max_missing
            )
            yield Comparison(obstacles=[obstacle])


class _DriftTest:
    """One drift check, on the periods of both the history and the run."""

    def __init__(self, target: CheckTarget, window: ReferenceWindow, timeline: Timeline) -> None:
        self._target = target
        self._window = window
        self._timeline = timeline
        self._period = timeline.run.period
        self._window_length = len(window.get_periods(self._period, 0))
        if self._window_length < MIN_REFERENCE_PERIODS:
            raise ValueError(
                f"drift={window.text} spans {self._window_length} periods; "
                f"choose a window of {MIN_REFERENCE_PERIODS} periods or more"
            )
        self._required_periods = count_required_periods(self._window_length)
        self._run_labels = timeline.run.period_labels
        self._grids = timeline.get_grids(target)
        self._dimension = self._grids.dimension
        self._numbers = self._grids.numbers
        self._run_indices = self._grids.run_indices
        self._acknowledged = timeline.find_acknowledged(target, self._numbers)

        self._is_volume = target.metric is SCORED_ROWS and not target.level.totals
        self._metric = target.metric
        if target.metric is SCORED_ROWS:
            self._metric = replace(SCORED_ROWS, direction="none")
        self._values = self._read_values()
        self._is_pending = self._find_pending_actuals()
        self._series = self._build_series()

    def iter_comparisons(self) -> Iterator[Comparison]:
        # The masks here are indexed by [period of the run, segment, model].
        scope = self._target.select_scope(self._grids.row_counts[self._run_indices])
        yield Comparison(notes=self._format_pending_note(scope))
        scope &= ~self._is_pending
        if not scope.any():
            detail = "no period has a segment with actuals and min_rows to compare"
            yield Comparison(obstacles=[Obstacle(FailureKind.NOTHING_TO_CHECK, detail=detail)])
        is_acknowledged = self._acknowledged.is_acknowledged[self._run_indices, :, None]
        labels = select_labels(self._run_labels, is_acknowledged.any(axis=(1, 2)))
        yield Comparison(
            notes=format_list_note("acknowledged", labels),
            is_excused=self._target.check.is_on_history_only
            and self._timeline.find_excused_segments(self._target),
        )
        scope &= ~is_acknowledged

        test_count = max(int(scope.sum()), 1)
        is_warming_up = np.zeros(scope.shape, bool)
        for run_index, index in enumerate(self._run_indices.tolist()):
            reference_indices = self._find_reference_indices(index)
            is_usable = ~np.isnan(self._series.values[reference_indices])
            has_history = is_usable.sum(axis=0) >= self._required_periods
            is_warming_up[run_index] = scope[run_index] & ~has_history
            limits = list(self._iter_value_limits(index, scope[run_index]))
            if (is_compared := scope[run_index] & has_history).any():
                limits += self._iter_drift_limits(index, reference_indices, is_compared, test_count)
            period_comparison = Comparison(
                reference_name=_HISTORY,
                period=self._run_labels[run_index],
                segments=self._dimension.segments,
            )
            obstacles = self._find_uncompared_rows(index, is_usable, is_warming_up[run_index])
            yield replace(period_comparison, limits=limits, obstacles=obstacles)
            is_expected = has_history & ~is_acknowledged[run_index]
            vanished_segments = self._find_vanished_segments(index, is_expected)
            yield replace(period_comparison, vanished_segments=vanished_segments)
        for number in self._iter_missing_periods():
            yield Comparison(
                period=format_period_label(self._period, number),
                obstacles=[Obstacle(FailureKind.MISSING_PERIOD)],
            )
        yield self._summarize_warm_up(is_warming_up, scope)
        yield Comparison(reference_name=_HISTORY, obstacles=self._find_renamed_models())

    def _read_values(self) -> Array:
        """Return the checked values. Volume includes the rows whose actuals may still arrive."""
        grids = self._grids
        if self._target.metric is MISSING_SHARE:
            missing_counts = grids.read_column("n_missing")
            return np.asarray(missing_counts / (grids.scored_counts + missing_counts).clip(1))
        if self._is_volume:
            awaited_counts = np.where(grids.is_overdue, 0, grids.row_counts - grids.actual_counts)
            return np.asarray(grids.scored_counts + awaited_counts)
        if self._target.is_count:
            return grids.scored_counts
        return grids.read_metric(self._target.metric_name)

    def _find_pending_actuals(self) -> Array:
        """Return where a period of the run cannot be tested until its actuals arrive.

        A descriptive metric depends on which rows have actuals, so it also waits while the run's
        latest periods have fewer than usual. The run's first period will not be scored again.
        """
        grids = self._grids
        if self._is_volume or self._target.metric is MISSING_SHARE:
            return np.zeros(grids.is_pending.shape, bool)
        is_pending = grids.is_pending | grids.is_pending_period[:, None, None]
        if self._metric.direction == "none" and len(self._run_indices) > 1:
            fractions = grids.actual_counts / grids.row_counts.clip(1)
            due_count = int((~grids.is_pending_period).sum())
            latest = slice(max(due_count - MAX_LATE_PERIODS, 1), due_count)
            latest_fractions = fractions[self._run_indices[latest]]
            is_pending[latest] |= (latest_fractions > 0) & (
                latest_fractions < compute_quantile(fractions, 0.5)
            )
        return np.asarray(is_pending)

    def _format_pending_note(self, scope: Array) -> list[str]:
        is_pending = self._is_pending & scope
        is_pending_period = is_pending.any(axis=(1, 2))
        if not self._target.scores.keys.is_unsegmented:
            is_pending_period &= self._grids.is_pending_period
        is_pending_segment = is_pending[~is_pending_period].any(axis=(0, 2))
        return format_pending_note(
            [
                *select_labels(self._run_labels, is_pending_period),
                *select_labels(self._dimension.segments, is_pending_segment),
            ]
        )

    def _build_series(self) -> PeriodValues:
        """Return the values that the control charts may use, with NaN for the others."""
        check = self._target.check
        grids = self._grids
        is_usable = np.isfinite(self._values) & (grids.row_counts >= check.min_rows)
        is_usable &= ~self._acknowledged.is_excluded[..., None]
        is_usable[self._run_indices] &= ~self._is_pending
        if not self._target.is_count:
            is_usable &= grids.prediction_counts >= (1 - check.max_missing) * grids.actual_counts
        cycle_lengths = [
            length
            for length in list_cycle_lengths(self._period)
            if MIN_SEASONAL_CYCLES * length <= self._window_length
        ]
        is_seasonal = self._metric.direction == "none" and bool(cycle_lengths)
        return PeriodValues(
            values=np.where(is_usable, self._values, np.nan),
            row_counts=None if self._target.is_count else grids.scored_counts,
            phases=self._numbers % cycle_lengths[-1] if is_seasonal else None,
        )

    def _get_window(self, index: int) -> range:
        return self._window.get_periods(self._period, int(self._numbers[index]))

    def _find_reference_indices(self, index: int) -> Array:
        """Return the periods in the window, which a trailing one extends by its excluded ones."""
        window = self._get_window(index)
        is_in_window = (self._numbers >= window.start) & (self._numbers < window.stop)
        if not self._window.is_fixed:
            excluded_count = self._acknowledged.is_excluded[is_in_window].sum(axis=0).max(initial=0)
            start = window.start - min(excluded_count, MAX_CUSUM_PERIODS - 1)
            is_in_window = (self._numbers >= start) & (self._numbers < window.stop)
        is_in_window[index] = False
        return np.flatnonzero(is_in_window)

    def _iter_value_limits(self, index: int, scope: Array) -> Iterator[Limit]:
        """Apply `max_missing` to a period, and require its values to be finite."""
        actual_counts = self._grids.actual_counts[index]
        prediction_counts = self._grids.prediction_counts[index]
        if len(self._run_indices) > 1 and not self._target.is_count:  # else the evaluator does it
            yield build_missing_limit(
                self._target.check,
                np.nan_to_num((actual_counts - prediction_counts) / actual_counts.clip(1)),
                scope & (prediction_counts > 0),  # without any, the value fails as undefined
                "of the rows with an actual lack a prediction",
            )

        def describe_undefined(segment_index: int, model_index: int) -> str:
            if prediction_counts[segment_index, model_index]:
                return ""
            has_actuals = actual_counts[segment_index, model_index] > 0
            return (UndefinedCause.NO_PREDICTION if has_actuals else UndefinedCause.NO_ACTUAL).value

        yield Limit(
            kind=FailureKind.UNDEFINED_VALUE,
            values=self._values[index],
            bounds=np.nan,
            excess=np.where(np.isfinite(self._values[index]), 0, np.nan),
            scope=scope,
            get_detail=describe_undefined,
        )

    def _iter_drift_limits(
        self, index: int, reference_indices: Array, scope: Array, test_count: int
    ) -> Iterator[Limit]:
        level_starts = self._acknowledged.level_starts[index]
        has_new_level = not self._window.is_fixed and (level_starts != NO_LEVEL_START).any()
        signal = detect_drift(
            self._metric,
            self._series,
            reference_indices,
            split_cusum_periods(
                self._numbers[: index + 1], self._get_window(index), is_fixed=self._window.is_fixed
            ),
            test_count=test_count,
            index=index,
            min_change=max(
                self._target.check.min_change,
                self._compute_length_tolerance(index, reference_indices),
            ),
            level_starts=np.searchsorted(self._numbers, level_starts)[:, None]
            if has_new_level
            else None,
        )

        def get_onset(segment_index: int, model_index: int) -> str:
            number = self._numbers[signal.onsets[segment_index, model_index]]
            return format_period_label(self._period, int(number))

        values = self._values[index]
        with np.errstate(all="ignore"):
            distances = abs(values - signal.medians)
            jump_excess = distances - abs(signal.bounds - signal.medians)
        for kind, is_alarm, bounds, excess in (
            (FailureKind.DRIFT, signal.is_jump, signal.bounds, jump_excess),
            (FailureKind.SUSTAINED_DRIFT, signal.is_shift & ~signal.is_jump, np.nan, distances),
        ):
            yield Limit(
                kind=kind,
                values=values,
                references=signal.medians,
                bounds=bounds,
                excess=np.where(is_alarm, excess, 0),
                scope=scope,
                get_onset=get_onset,
            )

    def _compute_length_tolerance(self, index: int, reference_indices: Array) -> float:
        """Return the relative change in a count or a total that the period's length explains.

        Months differ by days, and daylight saving time adds or removes an hour.
        """
        is_extensive = self._target.metric is SCORED_ROWS or (
            self._metric.direction == "none" and self._metric.is_total
        )
        if not is_extensive or self._period.unit == "hour":
            return 0.0
        numbers = self._numbers[[index, *reference_indices]]
        durations = self._period.compute_starts(numbers + 1) - self._period.compute_starts(numbers)
        hours = durations / np.timedelta64(1, "h")
        usual_hours = np.median(hours[1:])
        return float((abs(hours[0] - usual_hours) + 1) / usual_hours)

    def _find_uncompared_rows(
        self, index: int, is_usable: Array, is_warming_up: Array
    ) -> list[Obstacle]:
        """Limit the rows of segments without history, once the model's history has warmed up.

        While the history is shorter than the window, a segment that was there from the start, but
        not in every period, is still warming up with it. So is one after an acknowledged incident.
        """
        has_period = is_usable.any(axis=1)
        is_warm = has_period.sum(axis=0) >= self._required_periods
        is_young = has_period.sum(axis=0) < min(self._window_length, 2 * self._required_periods)
        is_early = has_period.cumsum(axis=0) <= self._required_periods // 2
        is_original = (is_usable & is_early[:, None]).any(axis=0)
        has_incident = self._acknowledged.is_excluded[:index].any(axis=0)[:, None]
        is_uncompared = is_warming_up & is_warm & ~(is_young & is_original) & ~has_incident
        row_counts = np.nan_to_num(self._grids.row_counts[index])
        return find_uncompared_rows(self._target, row_counts, is_uncompared)

    def _iter_missing_periods(self) -> Iterator[int]:
        """Yield the periods inside the run that have no rows, unless that is usual or acknowledged.

        An absence is usual if the history lacks half of the earlier periods, or of those in the
        same phase of a cycle, such as Sundays. Only the first period of a gap is yielded.
        """
        present = np.array(self._timeline.scores.periods, np.int64)
        run_periods = self._timeline.run.periods
        is_inside = (present[:-1] >= run_periods[0]) & (present[1:] <= run_periods[-1])
        for index in np.flatnonzero(is_inside & (np.diff(present) > 1)).tolist():
            gap = np.arange(present[index] + 1, present[index + 1])
            earlier = np.arange(max(gap[0] - self._window_length, present[0]), gap[0])
            if len(earlier) < self._required_periods:
                continue
            is_absent = ~np.isin(earlier, present)
            acknowledged = self._timeline.find_acknowledged(self._target, gap).is_acknowledged
            is_excused = acknowledged.all(axis=1)
            for length in (1, *list_cycle_lengths(self._period)):
                absent_counts = np.bincount(earlier % length, is_absent, length)
                counts = np.bincount(earlier % length, minlength=length).clip(1)
                is_excused |= (absent_counts / counts >= _USUAL_ABSENCE_FRACTION)[gap % length]
            yield from gap[~is_excused][:1].tolist()

    def _find_vanished_segments(self, index: int, has_history: Array) -> list[tuple[str, str]]:
        """Return the (segment, model) pairs whose absence is unusually long at `index`.

        The absences that ended since the start of the window show what is usual, such as weekends.
        """
        is_candidate = np.isnan(self._grids.row_counts[index]) & has_history
        is_candidate &= self._target.is_checked_model
        if not is_candidate.any():
            return []
        window = self._get_window(index)
        first_index = np.searchsorted(self._numbers, window.start)
        current_absence = np.full(has_history.shape, -np.inf)  # until the segment first appears
        longest_absence = np.zeros(has_history.shape)
        for is_present in ~np.isnan(self._grids.row_counts[first_index:index]):
            ended_absence = np.where(is_present, current_absence, 0)
            longest_absence = np.maximum(longest_absence, ended_absence)
            current_absence = np.where(is_present, 0, current_absence + 1)
        has_vanished = is_candidate & (current_absence + 1 > _ABSENCE_FACTOR * longest_absence)
        return [
            (self._dimension.segments[segment_index], self._target.models[model_index])
            for segment_index, model_index in np.argwhere(has_vanished).tolist()
        ]

    def _summarize_warm_up(self, is_warming_up: Array, scope: Array) -> Comparison:
        """Note what had too little history, and fail if nothing can ever be compared."""
        if not scope.any():
            return Comparison(is_evaluated=False)
        note = f"too little history to compare ({self._required_periods} periods are needed)"
        if not np.array_equal(is_warming_up, scope):
            period_count = is_warming_up.any(axis=(1, 2)).sum()
            description = f"{note}, in {period_count:,} of {len(scope):,} periods"
            labels = select_labels(self._dimension.segments, is_warming_up.any(axis=(0, 2)))
            return Comparison(notes=format_list_note(description, labels))
        if self._window.is_fixed:
            # Once the history has periods after a fixed window, that window will gain no more.
            window = self._window.get_periods(self._period, 0)
            if (self._numbers >= window.stop).sum() > len(self._run_indices):
                obstacle = Obstacle(FailureKind.INSUFFICIENT_HISTORY, bound=self._required_periods)
                return Comparison(reference_name=self._window.text, obstacles=[obstacle])
        return Comparison(notes=[note], is_evaluated=False)

    def _find_renamed_models(self) -> list[Obstacle]:
        """A model without history fails if another has just disappeared: it may be a rename."""
        dimension = self._dimension
        first_run_index = self._run_indices[0]
        if first_run_index == 0:
            return []
        is_latest_record = dimension.record_periods == self._numbers[first_run_index - 1]
        latest_indices = np.unique(dimension.record_models[is_latest_record])
        latest_models = {dimension.models[index] for index in latest_indices}
        removed_models = sorted(latest_models - set(self._target.models))
        if not removed_models:
            return []
        is_new = np.isnan(self._grids.row_counts[:first_run_index]).all(axis=(0, 1))
        detail = f"its latest period has the model {', '.join(removed_models)} instead"
        return [
            Obstacle(FailureKind.INCOMPATIBLE_REFERENCE, model, detail)
            for model in select_labels(self._target.models, is_new & self._target.is_checked_model)
        ]
