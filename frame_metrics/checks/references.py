"""Reference providers for fixed bounds, a baseline model and a previous report.

Those that read periods are in `drift`, `trailing_window` and `feed`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.checks.check import Check
from frame_metrics.checks.error_margins import ErrorMarginEstimator
from frame_metrics.checks.evaluator import (
    ROUNDING_TOLERANCE,
    CheckTarget,
    Comparison,
    Limit,
    Obstacle,
    find_uncompared_rows,
    format_list_note,
    get_checked_values,
    select_labels,
)
from frame_metrics.checks.results import FailureKind
from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores, find_dimension
from frame_metrics.evaluation.levels import score_totals_level
from frame_metrics.evaluation.missing_values import MissingValueStats, with_missing_value_counts
from frame_metrics.evaluation.shared_scans import score_dimension
from frame_metrics.history.scoring_options import (
    ScoringOptions,
    describe_change,
    describe_option_changes,
    serialize_options,
)
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import to_list
from frame_metrics.planning.outputs import ValuePart
from frame_metrics.planning.query import QuerySpec

_PREVIOUS_REPORT = "the previous report"


@dataclass(frozen=True, eq=False)
class BoundProvider:
    """Compares the values with the check's `min` and `max`."""

    margin_estimator: ErrorMarginEstimator

    def iter_comparisons(self, target: CheckTarget) -> Iterator[Comparison]:
        margins = self.margin_estimator.compute_value_margins(target)
        limits = build_bound_limits(target.check, target.values, target.scope, margins)
        yield Comparison(
            limits=[replace(limit, get_detail=target.describe_undefined) for limit in limits]
        )


def build_bound_limits(
    check: Check,
    values: Array,
    scope: Array,
    margins: tuple[Array | float, Array | float] = (0.0, 0.0),
) -> list[Limit]:
    """Build the limits of `min` and `max`. `margins` are the lower and upper margins of error."""
    is_finite = np.isfinite(values)
    lower_margins, upper_margins = margins
    # A value below the minimum is significant if even its upper confidence bound is below it.
    sides = [
        (FailureKind.BELOW_MINIMUM, check.min, -1, upper_margins),
        (FailureKind.ABOVE_MAXIMUM, check.max, 1, lower_margins),
    ]
    limits = []
    for kind, bound, sign, error_margins in sides:
        if bound is None:
            continue
        excess = sign * (values - bound) - ROUNDING_TOLERANCE * abs(bound)
        limits.append(
            Limit(
                kind=kind,
                values=values,
                bounds=bound,
                excess=np.where(is_finite, excess, np.nan),
                scope=scope,
                error_margins=error_margins,
            )
        )
        scope = scope & is_finite  # a non-finite value fails only the first bound
    return limits


@dataclass(frozen=True, eq=False)
class BaselineProvider:
    """Compares each model with the check's `baseline`, on the rows that both predicted."""

    backend: Backend
    query: QuerySpec
    margin_estimator: ErrorMarginEstimator

    def iter_comparisons(self, target: CheckTarget) -> Iterator[Comparison]:
        name = target.metric_name
        level = target.level
        query = replace(self.query, metrics={name: target.metric}).with_baseline(
            target.check.baseline
        )
        error_margins = self.margin_estimator.compute_worsening_margins(target)
        if level.totals:
            paired = score_totals_level(
                self.backend, query, level.totals, [target.dimension.columns]
            )
            query = paired.query
            scores = paired.raw_scores[-1]
        else:
            query = with_missing_value_counts(query)
            scores = score_dimension(level.dimension_set, query, target.dimension)
        baseline_values = scores.get_values(ValuePart("baseline", name))
        limit = _build_worsening_limit(target, scores.get_values(name), baseline_values)
        yield Comparison(
            reference_name=str(target.check.baseline),
            limits=[replace(limit, error_margins=error_margins)],
            missing_stats=MissingValueStats(query, scores),
        )


class PreviousReport(NamedTuple):
    """The parts of an earlier report that a check reads. Format 1 has no `options`."""

    scores: Sequence[DimensionScores]
    metrics: Mapping[str, Metric]
    options: ScoringOptions | None


@dataclass(frozen=True, eq=False)
class PreviousReportProvider:
    """Compares each segment and model with the one of the same name in an earlier report."""

    report: PreviousReport
    query: QuerySpec

    def iter_comparisons(self, target: CheckTarget) -> Iterator[Comparison]:
        notes = []
        if self.report.options is None:
            notes.append(f"{_PREVIOUS_REPORT} has format 1, so its options are assumed to be equal")
        name = self._find_metric_name(target)
        scores = find_dimension(self.report.scores, target.dimension.name)
        differences = self._describe_differences(target, name, scores)
        if differences or name is None or scores is None:
            obstacle = Obstacle(FailureKind.INCOMPATIBLE_REFERENCE, detail="; ".join(differences))
            yield Comparison(reference_name=_PREVIOUS_REPORT, obstacles=[obstacle], notes=notes)
            return

        labels = target.scores.keys.labels
        previous_indices = {label: index for index, label in enumerate(scores.keys.labels)}
        is_matched = np.array([label in previous_indices for label in labels], bool)
        matched_rows = [previous_indices[label] for label in labels if label in previous_indices]
        notes += format_list_note("new, so not compared", select_labels(labels, ~is_matched))

        previous_values = get_checked_values(scores, name, target.metric)
        references = np.full(target.values.shape, np.nan)
        has_reference = np.zeros(target.values.shape, bool)
        obstacles = []
        vanished_segments = []
        for model_index in np.flatnonzero(target.is_checked_model).tolist():
            model = target.models[model_index]
            if difference := self._describe_model_difference(model, model_index, scores.models):
                obstacles.append(Obstacle(FailureKind.INCOMPATIBLE_REFERENCE, model, difference))
                continue
            previous_model_index = scores.models.index(model)
            references[is_matched, model_index] = previous_values[
                matched_rows, previous_model_index
            ]
            has_reference[:, model_index] = is_matched
            vanished_labels = _find_vanished_segments(target, scores, previous_model_index)
            vanished_segments += [(label, model) for label in vanished_labels]

        is_uncompared = target.scope & ~has_reference & has_reference.any(axis=0)
        if target.dimension.is_time:  # later periods are new in every run
            is_uncompared &= np.logical_or.accumulate(is_matched[::-1])[::-1, None]
        obstacles += find_uncompared_rows(target, target.missing_stats.row_counts, is_uncompared)
        limit = _build_worsening_limit(target, target.values, references)
        yield Comparison(
            reference_name=_PREVIOUS_REPORT,
            obstacles=obstacles,
            vanished_segments=vanished_segments,
            limits=[replace(limit, scope=limit.scope & has_reference)],
            notes=notes,
            has_reference=has_reference,
        )

    def _find_metric_name(self, target: CheckTarget) -> str | None:
        """Return the earlier report's name for the checked metric, which may be another alias."""
        if target.is_count:
            return target.metric_name
        names = {metric.name: name for name, metric in self.report.metrics.items()}
        return names.get(target.metric.name)

    def _describe_differences(
        self, target: CheckTarget, metric_name: str | None, scores: DimensionScores | None
    ) -> list[str]:
        differences = []
        if self.report.options is not None:
            options = serialize_options(self.query)
            differences += describe_option_changes(self.report.options, options, [target.metric])
        if metric_name is None:
            namesake = self.report.metrics.get(target.metric_name)
            alternative = "" if namesake is None else f", only {namesake.name}"
            differences.append(f"it has no {target.metric.name}{alternative}")
        if scores is None:
            differences.append(f"it has no scores by {target.dimension.name}")
        return differences

    def _describe_model_difference(
        self, model: str, model_index: int, previous_models: Sequence[str]
    ) -> str | None:
        if model not in previous_models:
            return f"its models are {', '.join(previous_models)}"
        if self.report.options is None:
            return None
        previous_actual = to_list(self.report.options["actual"])[previous_models.index(model)]
        actual = str(self.query.bindings[model_index].actual)
        return (
            None
            if actual == previous_actual
            else describe_change("actual", previous_actual, actual)
        )


def _find_vanished_segments(
    target: CheckTarget, previous: DimensionScores, model_index: int
) -> list[str]:
    """Return the earlier segments with `min_rows` that the run lacks, except earlier periods."""
    current_labels = set(target.scores.keys.labels)
    is_absent = np.array([label not in current_labels for label in previous.keys.labels], bool)
    if previous.keys.is_time:
        is_absent &= np.logical_or.accumulate(~is_absent)  # only after the first shared period
    row_counts = (previous.scored_counts + previous.missing_counts)[:, model_index]
    return select_labels(previous.keys.labels, is_absent & (row_counts >= target.check.min_rows))


def _build_worsening_limit(target: CheckTarget, values: Array, references: Array) -> Limit:
    """Build the limit that `max_worsening` or `min_gain` sets on `values` against `references`."""
    check = target.check
    with np.errstate(all="ignore"):
        reference_losses = target.metric.to_loss(references)
        magnitudes = np.abs(reference_losses)
        margins = check.allowed_worsening * (magnitudes if check.relative else 1.0)
        worsening = target.metric.to_loss(values) - reference_losses
        excess = worsening - margins - ROUNDING_TOLERANCE * magnitudes
    if check.min_gain and check.sure is None:
        # A gain must be strictly positive, even if it is relative to a reference of zero.
        excess = np.where(worsening >= 0, 1 + worsening, excess)
    return Limit(
        kind=FailureKind.INSUFFICIENT_GAIN if check.min_gain else FailureKind.WORSE_THAN_REFERENCE,
        non_finite_kind=FailureKind.NON_FINITE_COMPARISON,
        values=values,
        references=references,
        bounds=margins,
        excess=np.where(np.isfinite(values) & np.isfinite(references), excess, np.nan),
        scope=target.scope,
    )
