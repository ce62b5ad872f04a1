"""The check evaluator: decides which scores a check covers, and turns comparisons into failures.

A `ReferenceProvider` knows what the scores are compared with: bounds, a baseline, a previous report
or a history. It returns `Comparison`s, which are plain data. The rules that all references share
are applied here, once: the scope of a check, late actuals, missing predictions, significance, and
that a value which cannot be compared fails.

Arrays are indexed by [segment, model] unless stated otherwise.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from frame_metrics.checks.check import MISSING_SHARE, Check, is_count_metric
from frame_metrics.checks.results import CheckResult, Failure, FailureKind
from frame_metrics.engines import Array
from frame_metrics.errors import format_unknown_name
from frame_metrics.evaluation.dimension_scores import DimensionScores
from frame_metrics.evaluation.dimensions import Dimension
from frame_metrics.evaluation.labels import (
    format_listed_label,
    format_name_list,
    format_percentage,
    get_non_missing_mask,
)
from frame_metrics.evaluation.levels import AggregationLevel
from frame_metrics.evaluation.missing_values import MissingValueStats, UndefinedCause
from frame_metrics.metrics.registry import Metric

# A value that passes its bound by less than this fraction does so by rounding error.
ROUNDING_TOLERANCE = 1e-12

_CAUSES = tuple(UndefinedCause)


@dataclass(frozen=True, eq=False, kw_only=True)
class Limit:
    """One requirement on the values of every segment and model.

    Attributes:
        kind: The kind of a failure.
        non_finite_kind: The kind to use instead where a value or its reference is not finite.
        values: The observed values.
        references: The values that they are compared with, if any.
        bounds: The bound to report with a failure.
        excess: How far each value is past the limit. It fails if this is positive or NaN.
        scope: Where the requirement applies.
        error_margins: An excess up to this is not significant, and passes with a note. Where it is
            NaN, no interval could be computed and any excess fails.
        get_detail: Returns a failure's detail, given the segment's index and the model's.
        get_onset: Likewise, the label of the first period of a drift.
    """

    kind: FailureKind
    non_finite_kind: FailureKind | None = None
    values: Array
    references: Array | None = None
    bounds: Array | float
    excess: Array
    scope: Array
    error_margins: Array | float = 0.0
    get_detail: Callable[[int, int], str] = lambda segment_index, model_index: ""
    get_onset: Callable[[int, int], str] = lambda segment_index, model_index: ""


class Obstacle(NamedTuple):
    """A reason why one model, or all of them if `model` is empty, cannot be checked. It fails."""

    kind: FailureKind
    model: str = ""
    detail: str = ""
    value: float = math.nan
    bound: float = math.nan


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison:
    """The run, or one of its periods, compared with one reference.

    Attributes:
        reference_name: The reference, as failures name it.
        period: The period's label; empty for the whole run.
        segments: The labels that the limits are indexed by; by default, those of the run.
        obstacles: What prevents the comparison.
        vanished_segments: The (segment, model) pairs that the reference has and the run lacks.
        limits: The requirements on the values.
        notes: What the provider skipped or assumed.
        has_reference: Where the run's segments have a reference. Others leave the check's scope.
        missing_stats: The missing values of the compared rows, if those differ from the run's.
        is_evaluated: False if the provider compared nothing, for a reason that does not fail.
        is_excused: Where an acknowledged period exempts a segment from the run's `max_missing`.
    """

    reference_name: str = ""
    period: str = ""
    segments: Sequence[str] | None = None
    obstacles: Sequence[Obstacle] = ()
    vanished_segments: Sequence[tuple[str, str]] = ()
    limits: Sequence[Limit] = ()
    notes: Sequence[str] = ()
    has_reference: Array | bool = True
    missing_stats: MissingValueStats | None = None
    is_evaluated: bool = True
    is_excused: Array | bool = False


@dataclass(frozen=True, eq=False)
class CheckTarget:
    """A check, and the scores of the run that it applies to.

    Attributes:
        metric_name: The metric's name in the report.
        level: The rows, or the totals, that the check is on.
        dimension_index: The index of the check's dimension in `level`.
        baselines: The models that are checked only if a check names them.
    """

    check: Check
    metric_name: str
    metric: Metric
    level: AggregationLevel
    dimension_index: int
    baselines: Collection[str]

    @property
    def dimension(self) -> Dimension:
        return self.level.dimension_set.dimensions[self.dimension_index]

    @property
    def scores(self) -> DimensionScores:
        return self.level.scores[self.dimension_index]

    @property
    def missing_stats(self) -> MissingValueStats:
        return self.level.missing_stats[self.dimension_index]

    @property
    def models(self) -> Sequence[str]:
        return self.scores.models

    @property
    def is_count(self) -> bool:
        return is_count_metric(self.metric)

    @cached_property
    def values(self) -> Array:
        return get_checked_values(self.scores, self.metric_name, self.metric)

    @cached_property
    def is_checked_model(self) -> Array:
        """Whether the check applies to each model."""
        predicted = self.check.predicted
        if predicted is None:
            return np.array([model not in self.baselines for model in self.models])
        if str(predicted) not in self.models:
            raise ValueError(format_unknown_name("model in a check:", predicted, self.models))
        return np.array([model == str(predicted) for model in self.models])

    @cached_property
    def is_awaiting_actuals(self) -> Array:
        """Whether each segment is one of the latest periods, none of which has an actual yet."""
        if not self.dimension.is_time or self.is_count:
            return np.zeros(len(self.scores), bool)
        is_dated = get_non_missing_mask(self.scores.keys.labels)
        has_actuals = self.missing_stats.actual_counts.any(axis=1) & is_dated
        return np.asarray(find_pending_periods(has_actuals) & is_dated)

    @cached_property
    def scope(self) -> Array:
        """Where the check applies in the run as a whole."""
        row_counts = self.missing_stats.row_counts[:, :1]
        return np.asarray(self.select_scope(row_counts) & ~self.is_awaiting_actuals[:, None])

    def select_scope(self, row_counts: Array) -> Array:
        """Return where a checked model has at least `min_rows` rows. The last axis is the model."""
        return np.asarray((row_counts >= self.check.min_rows) & self.is_checked_model)

    def describe_undefined(self, segment_index: int, model_index: int) -> str:
        """Return why a value is undefined, or "" if it is defined or the rows do not explain it."""
        if self.is_count or not np.isnan(self.values[segment_index, model_index]):
            return ""
        cause = _CAUSES[self._cause_indices[segment_index, model_index]]
        return "" if cause is UndefinedCause.FORMULA else cause.value

    @cached_property
    def _cause_indices(self) -> Array:
        return self.missing_stats.classify_undefined(self.metric)


class ReferenceProvider(Protocol):
    """Supplies what a check compares the run's scores with."""

    def iter_comparisons(self, target: CheckTarget, /) -> Iterable[Comparison]: ...


def evaluate_check(target: CheckTarget, providers: Iterable[ReferenceProvider]) -> CheckResult:
    """Apply the comparisons of each provider, and then the limit on missing predictions."""
    failures: list[Failure] = []
    notes = list(_iter_scope_notes(target))
    scope = target.scope
    missing_stats = target.missing_stats
    is_evaluated = True
    is_excused = np.zeros(scope.shape, bool)
    for provider in providers:
        for comparison in provider.iter_comparisons(target):
            failures.extend(_iter_failures(target, comparison))
            notes.extend(comparison.notes)
            notes.extend(_iter_significance_notes(target, comparison))
            scope = scope & comparison.has_reference
            missing_stats = comparison.missing_stats or missing_stats
            is_evaluated &= comparison.is_evaluated
            is_excused |= comparison.is_excused

    overall_missing = np.zeros(len(target.models))
    if not target.is_count:
        limits = _build_missing_limits(target, missing_stats, scope & ~is_excused)
        failures.extend(_iter_failures(target, Comparison(limits=limits)))
        [overall_fractions] = target.level.missing_stats[0].compute_missing_fraction(target.metric)
        overall_missing = overall_fractions * target.is_checked_model
        notes.extend(_iter_missing_notes(target, overall_missing))
    notes.extend(_iter_dropped_group_notes(target))

    if not scope.any() and not failures:
        detail = "the check applies to no segment"
        if not target.is_checked_model.any():
            detail += ", because every model is a baseline"
        obstacle = Obstacle(FailureKind.NOTHING_TO_CHECK, detail=detail)
        failures.extend(_iter_failures(target, Comparison(obstacles=[obstacle])))
    return CheckResult(
        check=str(target.check),
        tested=int(scope.sum()),
        failures=tuple(failures),
        severity=target.check.severity,
        missing=float(np.nanmax(overall_missing, initial=0)),
        notes=tuple(notes),
        failed_periods=tuple(sorted({failure.period for failure in failures if failure.period})),
        metric=target.metric_name,
        is_evaluated=is_evaluated,
    )


def get_checked_values(scores: DimensionScores, name: str, metric: Metric) -> Array:
    """Return the values of the metric `name`, or of a count, indexed by [row, model]."""
    if not is_count_metric(metric):
        return scores.get_values(name)
    scored_counts = scores.scored_counts.astype(float)
    if metric is not MISSING_SHARE:
        return scored_counts
    with np.errstate(all="ignore"):
        return np.asarray(scores.missing_counts / (scored_counts + scores.missing_counts))


def find_pending_periods(has_actuals: Array) -> Array:
    """Return a mask of the periods, on the first axis, after the last one with an actual."""
    return np.asarray(~np.logical_or.accumulate(has_actuals[::-1])[::-1])


def build_missing_limit(check: Check, fractions: Array, scope: Array, description: str) -> Limit:
    """Build the `max_missing` limit on `fractions`, which `description` follows in a failure."""
    return Limit(
        kind=FailureKind.MISSING_PREDICTIONS,
        values=fractions,
        bounds=check.max_missing,
        excess=fractions - check.max_missing - ROUNDING_TOLERANCE,
        scope=scope,
        get_detail=lambda segment_index, model_index: description,
    )


def _build_missing_limits(
    target: CheckTarget, stats: MissingValueStats, scope: Array
) -> list[Limit]:
    """Apply `max_missing` to the rows, and where they pass, to their absolute actuals."""
    check = target.check
    metric = target.metric
    of_rows = build_missing_limit(
        check, stats.compute_missing_fraction(metric), scope, stats.describe_missing_values(metric)
    )
    of_actuals = build_missing_limit(
        check,
        stats.compute_missing_actual_fraction(metric),
        scope & (of_rows.excess <= 0),
        "of the total absolute actual is in rows that were not scored",
    )
    return [of_rows, of_actuals]


def find_uncompared_rows(
    target: CheckTarget, row_counts: Array, is_uncompared: Array
) -> list[Obstacle]:
    """Apply `max_missing` to each model's rows in segments that the reference lacks."""
    fractions = (row_counts * is_uncompared).sum(axis=0) / row_counts.sum(axis=0).clip(1)
    bound = target.check.max_missing
    return [
        Obstacle(FailureKind.UNCOMPARED_ROWS, model, value=fraction, bound=bound)
        for model, fraction in zip(target.models, fractions.tolist(), strict=True)
        if fraction > bound + ROUNDING_TOLERANCE
    ]


def select_labels(labels: Sequence[str], mask: Array) -> list[str]:
    return [labels[index] for index in np.flatnonzero(mask).tolist()]


def format_list_note(description: str, labels: Sequence[str]) -> list[str]:
    """Return a note that lists the first `labels`, or no note if there are none."""
    names = format_name_list(list(map(format_listed_label, labels)))
    return [f"{description}: {names}"] if labels else []


def format_pending_note(labels: Sequence[str]) -> list[str]:
    return format_list_note("without actuals yet", labels)


def _iter_failures(target: CheckTarget, comparison: Comparison) -> Iterator[Failure]:
    keys = target.scores.keys
    segments = keys.labels if comparison.segments is None else comparison.segments

    def make_failure(kind: FailureKind, model: str, segment: str) -> Failure:
        return Failure(
            kind=kind,
            metric=target.metric_name,
            dimension=keys.dimension,
            predicted=model,
            segment=segment,
            period=segment if keys.is_time else comparison.period,
            reference_name=comparison.reference_name,
            is_unsegmented=keys.is_unsegmented,
        )

    for obstacle in comparison.obstacles:
        yield make_failure(obstacle.kind, obstacle.model, "")._replace(
            value=obstacle.value, bound=obstacle.bound, detail=obstacle.detail
        )
    for segment, model in comparison.vanished_segments:
        yield make_failure(FailureKind.MISSING_SEGMENT, model, segment)
    for limit in comparison.limits:
        bounds = np.broadcast_to(limit.bounds, limit.values.shape)
        for index in _find_violations(limit):
            segment_index, model_index = index
            value = float(limit.values[index])
            reference = math.nan if limit.references is None else float(limit.references[index])
            kind = limit.kind
            if limit.non_finite_kind and not (math.isfinite(value) and math.isfinite(reference)):
                kind = limit.non_finite_kind
            yield make_failure(kind, target.models[model_index], segments[segment_index])._replace(
                value=value,
                reference=reference,
                bound=float(bounds[index]),
                detail=limit.get_detail(segment_index, model_index),
                onset=limit.get_onset(segment_index, model_index),
            )


def _find_violations(limit: Limit) -> list[tuple[int, int]]:
    """Return the (segment, model) indices that fail: undefined ones first, then worst first."""
    passes = (limit.excess <= 0) | (limit.excess <= limit.error_margins)
    indices = np.argwhere(limit.scope & ~passes)
    excess = np.nan_to_num(limit.excess[tuple(indices.T)], nan=np.inf)
    order = np.argsort(-excess, kind="stable")
    return [(segment_index, model_index) for segment_index, model_index in indices[order].tolist()]


def _iter_scope_notes(target: CheckTarget) -> Iterator[str]:
    row_counts = target.missing_stats.row_counts[:, 0]
    is_small = row_counts < target.check.min_rows
    if is_small.any() and row_counts.any():
        fraction = format_percentage(row_counts[is_small].sum() / row_counts.sum())
        yield (
            f"too few rows, so not checked: {is_small.sum():,} of {len(row_counts):,} segments, "
            f"with {fraction} of the rows"
        )
    yield from format_pending_note(
        select_labels(target.scores.keys.labels, target.is_awaiting_actuals)
    )


def _iter_significance_notes(target: CheckTarget, comparison: Comparison) -> Iterator[str]:
    labels = target.scores.keys.labels if comparison.segments is None else comparison.segments
    for limit in comparison.limits:
        is_past_limit = limit.scope & (limit.excess > 0)
        masks = {
            "past the bound, but not significantly": limit.excess <= limit.error_margins,
            "without a confidence interval, so checked by value": np.isnan(limit.error_margins),
        }
        for description, mask in masks.items():
            has_note = np.any(is_past_limit & mask, axis=1)
            yield from format_list_note(description, select_labels(labels, has_note))


def _iter_missing_notes(target: CheckTarget, overall_fractions: Array) -> Iterator[str]:
    description = target.level.missing_stats[0].describe_missing_values(target.metric)
    for model, fraction in zip(target.models, overall_fractions, strict=True):
        if fraction:
            yield f"{model}: {format_percentage(fraction)} {description}"


def _iter_dropped_group_notes(target: CheckTarget) -> Iterator[str]:
    for groups in target.level.unscored:
        if not groups.is_dropped or groups.metric != target.metric_name:
            continue
        if groups.kind == "series":
            noun = "series"
        else:
            noun = "averaging group" if groups.group_count == 1 else "averaging groups"
        names = format_name_list(list(map(format_listed_label, groups.names)), groups.group_count)
        yield f"{groups.group_count:,} {noun} with {groups.row_count:,} rows are left out: {names}"
