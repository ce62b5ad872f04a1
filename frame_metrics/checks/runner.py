"""Runs the checks of a report: selects each one's scores and its reference providers."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike

from frame_metrics.backends.base import Backend
from frame_metrics.checks.check import SCORED_ROWS, Check
from frame_metrics.checks.drift import HistoryProvider
from frame_metrics.checks.error_margins import ErrorMarginEstimator
from frame_metrics.checks.evaluator import (
    CheckTarget,
    Comparison,
    Obstacle,
    ReferenceProvider,
    evaluate_check,
)
from frame_metrics.checks.feed import FreshnessProvider, MissingActualsProvider
from frame_metrics.checks.references import (
    BaselineProvider,
    BoundProvider,
    PreviousReport,
    PreviousReportProvider,
)
from frame_metrics.checks.results import CheckResult, FailureKind
from frame_metrics.checks.timeline import Timeline
from frame_metrics.checks.trailing_window import TrailingWindowProvider
from frame_metrics.evaluation.labels import get_non_missing_mask
from frame_metrics.evaluation.levels import AggregationLevel
from frame_metrics.history.acknowledgements import Acknowledgement
from frame_metrics.history.period_scores import PeriodScores
from frame_metrics.history.recording import Recording
from frame_metrics.history.windows import ReferenceWindow
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.drift_detection import MAX_CUSUM_PERIODS
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import to_list
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.times import Period

_DURATION_SUFFIXES = frozendict(hour="h", day="d", month="mo")


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckRunner:
    """The data that a report's checks run on.

    Attributes:
        levels: The scores by the keys of their totals; those of the rows have no keys.
        baselines: The models that any check uses as its baseline.
        previous_reports: The earlier report for each check's `previous`.
        recording: The run by period, if the report has `every`.
        stored_periods: The history's periods that `list_history_windows` selects.
        acknowledgements: The history's known incidents and level changes.
    """

    backend: Backend
    query: QuerySpec
    levels: Mapping[frozenset[Hashable], AggregationLevel]
    confidence: ConfidenceOptions | None
    baselines: Sequence[str]
    previous_reports: Mapping[str | PathLike[str], PreviousReport]
    recording: Recording | None
    stored_periods: PeriodScores | None
    acknowledgements: Sequence[Acknowledgement]

    def run_check(self, check: Check, metric_name: str, metric: Metric) -> CheckResult:
        """Evaluate `check` on `metric`, which the report calls `metric_name`."""
        level = self.levels[frozenset(to_list(check.totals))]
        dimension_set = level.dimension_set
        dimension_index = dimension_set.dimensions.index(dimension_set.get_dimension(check.by))
        target = CheckTarget(check, metric_name, metric, level, dimension_index, self.baselines)
        return evaluate_check(target, self._iter_providers(target))

    def _iter_providers(self, target: CheckTarget) -> Iterator[ReferenceProvider]:
        check = target.check
        margin_estimator = ErrorMarginEstimator(self.query, self.confidence)
        if (
            check.window is None
            and not check.is_freshness
            and (check.min, check.max) != (None, None)
        ):
            yield BoundProvider(margin_estimator)
        if check.previous is not None:
            yield PreviousReportProvider(self.previous_reports[check.previous], self.query)
        if check.baseline is not None:
            yield BaselineProvider(self.backend, self.query, margin_estimator)
        if check.is_freshness or check.window is not None or check.drift is not None:
            yield from self._iter_period_providers(target)
        if not target.is_count or (target.metric is SCORED_ROWS and check.drift is not None):
            yield MissingActualsProvider(self.levels[frozenset()], lambda: self._timeline)

    def _iter_period_providers(self, target: CheckTarget) -> Iterator[ReferenceProvider]:
        check = target.check
        if self._timeline is None or not target.dimension.is_stable:
            name = "freshness" if check.is_freshness else "drift" if check.drift else "window"
            raise ValueError(
                f"{name} cannot be checked by {target.dimension.name}: a history stores no "
                "segments of time, no quantile bins, and no totals that span its periods. "
                "Use other keys, or bins with fixed edges"
            )
        if not self._timeline.run.periods:
            yield _NoPeriodProvider()
            return
        if check.is_freshness:
            yield FreshnessProvider(self._timeline)
        if check.window is not None:
            yield TrailingWindowProvider(check.window, self._timeline)
        if check.drift_window is not None:
            yield HistoryProvider(
                check.drift_window, self._timeline, self._compute_undated_fraction()
            )

    @cached_property
    def _timeline(self) -> Timeline | None:
        if self.recording is None or self.recording.period_scores is None:
            return None
        return Timeline(self.recording.period_scores, self.stored_periods, self.acknowledgements)

    def _compute_undated_fraction(self) -> float:
        level = self.levels[frozenset()]
        [index] = [index for index, scores in enumerate(level.scores) if scores.keys.is_time]
        row_counts = level.missing_stats[index].row_counts[:, 0]
        is_dated = get_non_missing_mask(level.scores[index].keys.labels)
        return float(row_counts[~is_dated].sum() / max(row_counts.sum(), 1))


class _NoPeriodProvider:
    def iter_comparisons(self, _target: CheckTarget, /) -> Iterator[Comparison]:
        detail = "no row has a time, so there is no period to compare"
        yield Comparison(obstacles=[Obstacle(FailureKind.NOTHING_TO_CHECK, detail=detail)])


def list_history_windows(checks: Sequence[Check], period: Period) -> list[ReferenceWindow]:
    """Return the windows of stored periods that `checks` read, including those of the CUSUM."""
    windows = [ReferenceWindow("window", check.window) for check in checks if check.window]
    for check in checks:
        if (window := check.drift_window) is None:
            continue
        length = len(window.get_periods(period, 0))
        trailing_length = min(length, MAX_CUSUM_PERIODS)
        if window.is_fixed:
            windows.append(window)
        else:
            trailing_length += length - 1
        duration = f"{max(trailing_length, 1) * period.length}{_DURATION_SUFFIXES[period.unit]}"
        windows.append(ReferenceWindow("drift", duration))
    return windows


def with_failed_checks(run: PeriodScores, results: Sequence[CheckResult]) -> PeriodScores:
    """Record the checks that each period failed. A failure without a period marks the latest."""
    numbers_by_label = dict(zip(run.period_labels, run.periods, strict=True))
    failed_checks = defaultdict(list)
    for result in results:
        if result.outcome != "failed":
            continue
        numbers = [
            numbers_by_label[label] for label in result.failed_periods if label in numbers_by_label
        ]
        for number in numbers or run.periods[-1:]:
            failed_checks[number].append(result.check)
    return replace(run, failed_checks=dict(failed_checks))
