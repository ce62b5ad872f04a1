"""Reference providers for the input itself: its missing actuals, and its freshness."""

import datetime as dt
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from zoneinfo import ZoneInfo

import numpy as np

from frame_metrics.checks.evaluator import (
    ROUNDING_TOLERANCE,
    CheckTarget,
    Comparison,
    Limit,
    Obstacle,
    find_pending_periods,
)
from frame_metrics.checks.results import FailureKind
from frame_metrics.checks.timeline import MAX_LATE_PERIODS, Timeline
from frame_metrics.engines import Array
from frame_metrics.evaluation.labels import get_non_missing_mask
from frame_metrics.evaluation.levels import AggregationLevel
from frame_metrics.history.windows import ClockPeriod, format_period_label, parse_time_span


@dataclass(frozen=True, eq=False)
class MissingActualsProvider:
    """Applies `max_missing_actuals` to the rows that are due.

    Rows are not due in the run's latest periods while those have no actuals, nor in a segment's
    latest `MAX_LATE_PERIODS` periods while it has none. Where a segment's rows are not known by
    period, the limit applies to the run as a whole.

    Attributes:
        row_level: The scores of the input rows, also for a check on totals.
        get_timeline: Returns the run by period, if it has periods. Few reports need it.
    """

    row_level: AggregationLevel
    get_timeline: Callable[[], Timeline | None]

    def iter_comparisons(self, target: CheckTarget) -> Iterator[Comparison]:
        bound = target.check.max_missing_actuals
        time_indices = [
            index for index, scores in enumerate(self.row_level.scores) if scores.keys.is_time
        ]
        if target.level is not self.row_level:
            yield from self._compare_whole_run(target, time_indices)
            return
        row_counts = target.missing_stats.row_counts
        actual_counts = target.missing_stats.actual_counts
        scope = target.scope & (actual_counts > 0)  # without any, the value is undefined or pending
        if not (scope & (_compute_excess(row_counts, actual_counts, bound) > 0)).any():
            return
        if time_indices and not target.dimension.is_time:
            timeline = self.get_timeline()
            if timeline is None or target.dimension.name not in timeline.run.dimensions:
                yield from self._compare_whole_run(target, time_indices)
                return
            row_counts = row_counts - _count_pending_rows(target, timeline)
            if target.check.is_on_history_only:
                scope = scope & ~np.asarray(timeline.find_excused_segments(target))
        limit = Limit(
            kind=FailureKind.MISSING_ACTUALS,
            values=1 - actual_counts / row_counts.clip(1),
            bounds=bound,
            excess=_compute_excess(row_counts, actual_counts, bound),
            scope=scope,
        )
        yield Comparison(limits=[limit])

    def _compare_whole_run(
        self, target: CheckTarget, time_indices: list[int]
    ) -> Iterator[Comparison]:
        row_counts = self.row_level.missing_stats[0].row_counts[0]
        actual_counts = self.row_level.missing_stats[0].actual_counts[0]
        for index in time_indices:
            stats = self.row_level.missing_stats[index]
            is_dated = get_non_missing_mask(self.row_level.scores[index].keys.labels)
            is_pending = find_pending_periods(stats.actual_counts.any(axis=1) & is_dated) & is_dated
            row_counts = row_counts - stats.row_counts[is_pending].sum(axis=0)
        bound = target.check.max_missing_actuals
        is_failed = _compute_excess(row_counts, actual_counts, bound) > 0
        yield Comparison(
            obstacles=[
                Obstacle(
                    FailureKind.MISSING_ACTUALS,
                    target.models[index],
                    value=float(1 - actual_counts[index] / row_counts[index]),
                    bound=bound,
                )
                for index in np.flatnonzero(
                    is_failed & (actual_counts > 0) & target.is_checked_model
                ).tolist()
            ]
        )


def _compute_excess(row_counts: Array, actual_counts: Array, bound: float) -> Array:
    return np.asarray(
        (row_counts - actual_counts) / row_counts.clip(1) - bound - ROUNDING_TOLERANCE
    )


def _count_pending_rows(target: CheckTarget, timeline: Timeline) -> Array:
    """Count the rows that are not yet due, by [segment of the run, model]."""
    grids = timeline.get_grids(target)
    is_trailing = find_pending_periods(grids.actual_counts[grids.run_indices] > 0)
    is_pending = is_trailing & grids.is_pending
    is_pending[: -(MAX_LATE_PERIODS + grids.is_pending_period.sum())] = False
    pending_counts = np.where(is_pending, grids.row_counts[grids.run_indices], 0).sum(axis=0)
    indices = grids.find_segment_indices(target.scores.keys.labels)
    return np.asarray(np.pad(pending_counts, [(0, 1), (0, 0)])[indices])


@dataclass(frozen=True, eq=False)
class FreshnessProvider:
    """Bounds the time since the end of each segment's latest period that has a scored row.

    A segment of the history's recent periods is checked even if the run lacks it.
    """

    timeline: Timeline

    def iter_comparisons(self, target: CheckTarget) -> Iterator[Comparison]:
        run = self.timeline.run
        grids = self.timeline.get_grids(target)
        period_count = grids.run_indices[-1] + 1
        is_scored = grids.scored_counts[:period_count] > 0
        has_scores = is_scored.any(axis=0)
        latest_numbers = grids.numbers[period_count - 1 - is_scored[::-1].argmax(axis=0)]
        ends = run.period.compute_starts(latest_numbers + 1)
        ages = (self._get_local_time(target.check.as_of) - ends) / np.timedelta64(1, "D")
        ages = np.where(has_scores, ages.clip(0), np.nan)

        def get_latest_label(segment_index: int, model_index: int) -> str:
            index = segment_index, model_index
            if not has_scores[index]:
                return ""
            return format_period_label(run.period, int(latest_numbers[index]))

        row_counts = np.nansum(grids.row_counts[:period_count], axis=0)
        bound = target.check.max
        assert bound is not None
        limit = Limit(
            kind=FailureKind.STALE_DATA,
            values=ages,
            bounds=bound,
            excess=ages - bound - ROUNDING_TOLERANCE,
            scope=target.select_scope(row_counts) & (row_counts > 0),
            get_detail=get_latest_label,
        )
        yield Comparison(segments=grids.dimension.segments, limits=[limit])

    def _get_local_time(self, as_of: dt.datetime | None) -> np.datetime64:
        """Convert `as_of`, or the present, to the periods' zone; by default, the machine's."""
        time = as_of or dt.datetime.now(dt.UTC)
        period = self.timeline.run.period
        if isinstance(period, ClockPeriod):  # its starts are in UTC
            return np.datetime64(parse_time_span(period, "as_of", time)[0], "us")
        if time.tzinfo is not None:
            zone = self.timeline.run.time_zone
            time = time.astimezone(None if zone is None else ZoneInfo(zone))
        return np.datetime64(time.replace(tzinfo=None), "us")
