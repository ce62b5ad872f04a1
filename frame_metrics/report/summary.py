"""The summary of a report as typed statements. `rendering.summary` formats each as a sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from frame_metrics.evaluation.dimension_scores import SegmentIndex
from frame_metrics.report.changes import Incident
from frame_metrics.report.findings import Lead
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.outliers import (
    BadSegment,
    flag_segments,
    iterate_bad_segments,
    list_tested_dimensions,
)
from frame_metrics.report.trend import TimePoint, Trend

MIN_RELIABLE_ROWS = 30  # the score of a smaller segment is too noisy to single it out


@dataclass(frozen=True)
class ModelScore:
    """The overall score of the only model, or of the focus model if models are not ranked."""

    model: str
    value: float


@dataclass(frozen=True)
class TiedModels:
    """Several models have exactly the best value, which is a relative skill if `is_relative`."""

    models: Sequence[str]
    value: float
    is_relative: bool = False


@dataclass(frozen=True)
class BestModel:
    """The first two models of the ranking. `lead` is the test of the difference, if one was run.

    The values are relative skills if `is_relative`. `confidence_set` lists its models best first.
    """

    model: str
    value: float
    runner_up: str
    runner_up_value: float
    lead: Lead | None
    is_relative: bool = False
    confidence_set: Sequence[str] = ()


@dataclass(frozen=True)
class Change:
    """A significant change, which began in the period `first` and lasted through `last`."""

    incident: Incident
    first: TimePoint
    last: TimePoint
    every: str | None
    is_ongoing: bool


@dataclass(frozen=True)
class NoChange:
    """The periods `first` to `last` were tested, overall and in `dimensions`, without a finding."""

    first: TimePoint
    last: TimePoint
    every: str | None
    dimensions: Sequence[SegmentIndex]


@dataclass(frozen=True)
class UntestedChange:
    """There are several periods, but they are too few, or their horizons are unknown."""

    lacks_horizons: bool


@dataclass(frozen=True)
class NoBadSegment:
    """No segment of the dimensions `tested` is significant. Those of `untested` may be."""

    tested: Sequence[SegmentIndex]
    untested: Sequence[SegmentIndex]


@dataclass(frozen=True)
class AnalyzedModel:
    """Only `model`, which has the most check failures, was analyzed, although `leader` is first."""

    model: str
    leader: str


type Statement = (
    ModelScore
    | TiedModels
    | BestModel
    | Change
    | BadSegment
    | NoChange
    | UntestedChange
    | NoBadSegment
    | AnalyzedModel
)


def summarize_report(focus: ReportFocus, trend: Trend) -> list[Statement]:
    """List the statements, most important first. All are of the primary metric and focus model.

    A change and a biased segment precede the models' scores, and the absence of a finding follows.
    """
    model_statement = _summarize_models(focus)
    statements: list[Statement] = [model_statement]
    change = _summarize_change(focus, trend)
    incident = change.incident if isinstance(change, Change) else None
    worst = max(
        iterate_bad_segments(focus),
        key=lambda segment: (segment.is_biased, focus.metric.to_loss(segment.value)),
        default=None,
    )
    if worst is not None and not (incident is not None and _is_same_segment(worst, incident)):
        statements.insert(0 if worst.is_biased else 1, worst)
    if change is not None:
        statements.insert(len(statements) if incident is None else 0, change)
    dimensions = list_tested_dimensions(focus)
    if worst is None and incident is None and dimensions and focus.metric.can_rank:
        tested = [table.keys for table in dimensions if flag_segments(focus, table).is_tested]
        untested = [table.keys for table in dimensions if table.keys not in tested]
        statements.append(NoBadSegment(tested, untested))
    leader = focus.models[focus.ranked_models[0]]
    if len(statements) > 1 and focus.is_ranked and focus.model_name != leader:
        index = next(index for index, item in enumerate(statements) if item is model_statement)
        statements.insert(index + 1, AnalyzedModel(focus.model_name, leader))
    return statements


def _is_same_segment(segment: BadSegment, incident: Incident) -> bool:
    return (
        segment.segments.dimension == incident.segments.dimension
        and segment.segments.labels[segment.segment_index]
        == incident.segments.labels[incident.segment_index]
    )


def _summarize_models(focus: ReportFocus) -> ModelScore | TiedModels | BestModel:
    report = focus.report
    shared = focus.get_shared_scores(report.overall)
    if shared is None or not focus.is_ranked:
        return ModelScore(focus.model_name, float(focus.get_values(report.overall)[0]))
    standings = focus.overall_standings
    is_relative = focus.is_ranked_by_pairs and not standings.has_equal_coverage.all()
    ranked_scores = report.overall if focus.is_ranked_by_pairs else shared
    ranked_values = ranked_scores.get_values(focus.metric_name)
    [values] = (standings.relative_skill if is_relative else ranked_values).tolist()
    members = list(report.screening.confidence_set)
    if standings.in_confidence_set is not None:
        members = [
            focus.models[index] for index in focus.ranked_models if standings.is_marked[0, index]
        ]
    best, second, *_ = focus.ranked_models
    if focus.overall_ranks[second] == 1:
        tied = list(compress(focus.models, focus.overall_ranks == 1))
        return TiedModels(tied, values[best], is_relative)
    lead = report.findings.best_lead
    is_tested = (
        lead is not None and lead.best == focus.models[best] and np.isfinite(lead.interval).all()
    )
    # With different rows, the first model can lose a paired test to one that ranks below it.
    is_excluded = bool(members) and focus.models[best] not in members
    return BestModel(
        model=focus.models[best],
        value=values[best],
        runner_up=focus.models[second],
        runner_up_value=values[second],
        lead=lead if is_tested and not is_excluded else None,
        is_relative=is_relative,
        confidence_set=tuple(members),
    )


def _summarize_change(
    focus: ReportFocus, trend: Trend
) -> Change | NoChange | UntestedChange | None:
    test = trend.change
    periods = trend.periods
    if (incident := test.incident) is not None:
        first, last = periods[incident.periods[0]], periods[incident.periods[-1]]
        return Change(incident, first, last, trend.every, incident.periods[-1] == test.periods[-1])
    report = focus.report
    # A drift check has its own window and limits, and its failures state their onset.
    has_drift = any(failure.onset for failure in [*report.failures, *report.warnings])
    if has_drift or len(periods) < 2 or not focus.metric.can_rank:
        return None
    if not test.dimensions:
        return UntestedChange(report.is_backtest and not report.backtest.cells)
    segmented = [segments for segments in test.dimensions if not segments.is_unsegmented]
    return NoChange(periods[test.periods[0]], periods[test.periods[-1]], trend.every, segmented)
