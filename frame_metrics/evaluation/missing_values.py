"""Missing-value statistics: which rows lack a prediction, and why a metric's value is undefined.

The counts are auxiliary aggregates, computed in the same scan as the metrics. Only listing the
series or averaging groups that have no score takes another scan.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import format_segment_labels
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.evaluation.labels import format_dimension_name
from frame_metrics.formula.graph import Formula, all_of, is_present, make_node
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import ACTUAL, PREDICTED, WEIGHT
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import Semantics, count_rows

type GroupKind = Literal["series", "member"]

MAX_LISTED_GROUPS = 100


class UndefinedCause(StrEnum):
    """Why a value is undefined, in order of precedence. The value is a clause for messages."""

    NO_ACTUAL = "no row has an actual"
    NO_PREDICTION = "no row with an actual has a prediction"
    INCOMPLETE = "no row has every required value"
    NO_WEIGHT = "every weight is zero"
    NO_SCALE = "a series has no training data or a scale of zero"
    INFINITE = "a row has an infinite value"
    UNDEFINED_GROUP = "the value of an averaging group is undefined"
    FORMULA = "the metric's formula is undefined for the data"


class UndefinedCount(NamedTuple):
    """The number of values of `metric`, over all segments and models, undefined for one cause."""

    metric: str
    cause: UndefinedCause
    value_count: int


class UnscoredGroups(NamedTuple):
    """The series, or averaging groups (kind "member"), for which `metric` has no value.

    `keys` names the columns that identify a group, and `names` has the labels of the first groups.
    Unless they were dropped, the groups make every segment that contains one undefined.
    """

    metric: str
    kind: GroupKind
    keys: str
    names: Sequence[str]
    group_count: int
    row_count: int
    is_dropped: bool


class _Count(StrEnum):
    """A row count or a sum. A history of totals stores the values in column digests."""

    WITH_ACTUAL = "actual"
    WITH_PREDICTION = "predicted"  # rows with both an actual and a prediction
    WEIGHT_WITH_ACTUAL = "weight"
    COMPLETE = "complete"  # rows with every value that the metric requires
    SCORED = "kept"  # complete rows with a nonzero weight
    INFINITE = "infinite"
    COMPLETE_WEIGHT = "complete weight"
    WITHOUT_SCALE = "unscaled"
    ABSOLUTE_ACTUAL = "absolute actual"
    COMPLETE_ABSOLUTE_ACTUAL = "complete absolute actual"


_METRIC_INDEPENDENT_COUNTS = (
    _Count.WITH_ACTUAL,
    _Count.WITH_PREDICTION,
    _Count.WEIGHT_WITH_ACTUAL,
    _Count.ABSOLUTE_ACTUAL,
)


@lru_cache(maxsize=256)
def _get_auxiliary_names(metric: Metric) -> dict[_Count, str]:
    """Name the auxiliary aggregate of each count. Metrics that read the same columns share them."""
    _actual, _predicted, *other_roles = Semantics().get_required_roles([metric.formula])
    suffix = "".join(f" {role.value.name!r}" for role in other_roles)
    names = {
        count: count.value if count in _METRIC_INDEPENDENT_COUNTS else count.value + suffix
        for count in _Count
    }
    names[_Count.WITHOUT_SCALE] = f"{_Count.WITHOUT_SCALE} {metric.name}"
    return names


@lru_cache(maxsize=256)
def _build_count_formulas(
    semantics: Semantics, metrics: tuple[Metric, ...]
) -> dict[_Count, Formula]:
    """Build the counts that apply when a row must have every column that `metrics` read."""
    formulas = tuple(metric.formula for metric in metrics)
    is_complete = semantics.build_complete_filter(formulas)
    is_scored = semantics.build_used_filter(formulas)
    is_infinite = (abs(ACTUAL) == math.inf) | (abs(PREDICTED) == math.inf)
    counts = {
        _Count.WITH_ACTUAL: count_rows(is_present(ACTUAL)),
        _Count.WITH_PREDICTION: count_rows(is_present(ACTUAL) & is_present(PREDICTED)),
        _Count.COMPLETE: count_rows(is_complete),
        _Count.SCORED: count_rows(is_scored),
        _Count.INFINITE: count_rows(is_scored & is_infinite),
        _Count.ABSOLUTE_ACTUAL: make_node(Op.SUM, abs(ACTUAL), is_present(ACTUAL)),
        _Count.COMPLETE_ABSOLUTE_ACTUAL: make_node(Op.SUM, abs(ACTUAL), is_complete),
    }
    if semantics.is_weighted:
        has_actual_and_weight = is_present(ACTUAL) & is_present(WEIGHT)
        counts[_Count.WEIGHT_WITH_ACTUAL] = make_node(Op.SUM, WEIGHT, has_actual_and_weight)
        counts[_Count.COMPLETE_WEIGHT] = make_node(Op.SUM, WEIGHT, is_complete)
    if scale_filters := semantics.build_scale_filters(formulas):
        counts[_Count.WITHOUT_SCALE] = count_rows(is_scored & ~all_of(scale_filters))
    return counts


def _with_counts(query: QuerySpec, counts: Sequence[_Count]) -> QuerySpec:
    auxiliaries = dict(query.auxiliaries)
    all_metrics = tuple(query.metrics.values())
    for metric in all_metrics:
        # Each metric drops only the rows that it cannot score, but a total sums only the rows that
        # are complete for all metrics.
        required_by = (metric,) if query.sum_to is None else all_metrics
        formulas = _build_count_formulas(query.semantics, required_by)
        names = _get_auxiliary_names(metric)
        auxiliaries |= {names[count]: formulas[count] for count in counts if count in formulas}
    return replace(query, auxiliaries=auxiliaries)


def with_missing_value_counts(query: QuerySpec) -> QuerySpec:
    """Add the counts that `MissingValueStats` reads. With `sum_to`, they count the input rows."""
    counts = list(_Count)
    if query.sum_to is not None:
        counts.remove(_Count.WITHOUT_SCALE)
    return _with_counts(query, counts)


def with_counts_of_totals(query: QuerySpec) -> QuerySpec:
    """Add to a query on totals the counts that refer to the totals instead of the input rows."""
    return _with_counts(query, [_Count.SCORED, _Count.WITHOUT_SCALE])


class MissingValueStats:
    """Reads the counts added by `with_missing_value_counts`. Arrays are by [segment, model]."""

    def __init__(self, query: QuerySpec, scores: ScoreTable) -> None:
        self._query = query
        self._scores = scores

    @property
    def row_counts(self) -> Array:
        """The number of rows before any is dropped."""
        return self._scores.stack_models(
            lambda outputs: outputs.counts.complete + outputs.counts.missing
        )

    @property
    def actual_counts(self) -> Array:
        """The number of rows with an actual."""
        return self._scores.get_auxiliary(_Count.WITH_ACTUAL.value)

    @property
    def prediction_counts(self) -> Array:
        """The number of rows with both an actual and a prediction."""
        return self._scores.get_auxiliary(_Count.WITH_PREDICTION.value)

    def _get_counts(self, metric: Metric) -> dict[_Count, Array]:
        return {
            count: self._scores.get_auxiliary(name)
            for count, name in _get_auxiliary_names(metric).items()
            if name in self._query.auxiliaries
        }

    def count_rows_without_scale(self, metric: Metric) -> Array:
        """Count the rows whose series has no scale; zero for a metric that is not scaled."""
        name = _get_auxiliary_names(metric)[_Count.WITHOUT_SCALE]
        if name in self._query.auxiliaries:
            return self._scores.get_auxiliary(name)
        return np.zeros((len(self._scores), len(self._scores.by_model)))

    def compute_missing_fraction(self, metric: Metric) -> Array:
        """Compute the fraction of rows with an actual that were dropped for a missing value.

        With weights, the result is the larger of the fraction of rows and the fraction of weight.
        """
        counts = self._get_counts(metric)
        of_rows = _compute_dropped_fraction(counts[_Count.WITH_ACTUAL], counts[_Count.COMPLETE])
        if _Count.WEIGHT_WITH_ACTUAL not in counts:
            return of_rows
        of_weight = _compute_dropped_fraction(
            counts[_Count.WEIGHT_WITH_ACTUAL], counts[_Count.COMPLETE_WEIGHT]
        )
        return np.where(of_rows > 0, np.maximum(of_rows, of_weight), 0)

    @np.errstate(all="ignore")
    def compute_missing_actual_fraction(self, metric: Metric) -> Array:
        """Compute the fraction of the absolute actuals in rows dropped for a missing value.

        It is NaN if rows were dropped and an actual is infinite.
        """
        counts = self._get_counts(metric)
        fractions = _compute_dropped_fraction(
            counts[_Count.ABSOLUTE_ACTUAL], counts[_Count.COMPLETE_ABSOLUTE_ACTUAL]
        )
        return np.where(counts[_Count.WITH_ACTUAL] > counts[_Count.COMPLETE], fractions, 0)

    def describe_missing_values(self, metric: Metric) -> str:
        """Return the text that follows a percentage from `compute_missing_fraction`."""
        counts = self._get_counts(metric)
        subject = "of the rows with an actual"
        if _Count.WEIGHT_WITH_ACTUAL in counts:
            subject += ", or of their weight,"
        if np.array_equal(counts[_Count.COMPLETE], counts[_Count.WITH_PREDICTION]):
            return f"{subject} lack a prediction"
        other = "another required value" if self._query.baseline is None else "the baseline's"
        return f"{subject} lack a prediction or {other}"

    def classify_undefined(self, metric: Metric) -> Array:
        """Return the index of the `UndefinedCause` that applies to each value, if undefined."""
        counts = self._get_counts(metric)
        scored = counts[_Count.SCORED]
        tolerated_without_scale = scored - 1 if self._query.undefined == "drop" else 0
        conditions = {
            UndefinedCause.NO_ACTUAL: counts[_Count.WITH_ACTUAL] == 0,
            UndefinedCause.NO_PREDICTION: counts[_Count.WITH_PREDICTION] == 0,
            UndefinedCause.INCOMPLETE: counts[_Count.COMPLETE] == 0,
            UndefinedCause.NO_WEIGHT: scored == 0,
            UndefinedCause.NO_SCALE: self.count_rows_without_scale(metric)
            > tolerated_without_scale,
            UndefinedCause.INFINITE: counts[_Count.INFINITE] > 0,
            UndefinedCause.UNDEFINED_GROUP: np.full(scored.shape, bool(self._query.averaging_keys)),
            UndefinedCause.FORMULA: np.full(scored.shape, True),
        }
        return np.asarray(np.argmax([conditions[cause] for cause in UndefinedCause], axis=0))

    def count_undefined_by_cause(self, name: str, metric: Metric) -> Array:
        """Count the undefined values of the metric `name`, indexed like `UndefinedCause`."""
        is_undefined = np.isnan(self._scores.get_values(name))
        if not is_undefined.any():
            return np.zeros(len(UndefinedCause), np.intp)
        causes = self.classify_undefined(metric)[is_undefined]
        return np.bincount(causes, minlength=len(UndefinedCause))


def _compute_dropped_fraction(total: Array, complete: Array) -> Array:
    return np.asarray((total - complete) / np.where(total > 0, total, 1))


def count_undefined_values(
    metrics: Mapping[str, Metric], dimensions: Sequence[MissingValueStats]
) -> list[UndefinedCount]:
    """Count the undefined values of each metric by cause, over all `dimensions`."""
    result = []
    for name, metric in metrics.items():
        counts = np.sum([stats.count_undefined_by_cause(name, metric) for stats in dimensions], 0)
        for cause, count in zip(UndefinedCause, counts.tolist(), strict=True):
            if count:
                result.append(UndefinedCount(name, cause, count))
    return result


def find_unscored_groups(
    backend: Backend, query: QuerySpec, overall: ScoreTable
) -> list[UnscoredGroups]:
    """List series without a scale and undefined averaging groups, if `overall` indicates any."""
    pooled = replace(query, average_over=None, average_weight=None)

    def count_rows_without_scale(scores: ScoreTable, name: str) -> Array:
        counts = MissingValueStats(pooled, scores).count_rows_without_scale(query.metrics[name])
        return np.where(counts > 0, counts, np.nan)

    def count_rows_of_undefined_groups(scores: ScoreTable, name: str) -> Array:
        stats = MissingValueStats(pooled, scores)
        is_listed_as_series = stats.count_rows_without_scale(query.metrics[name]) > 0
        is_undefined = np.isnan(scores.get_values(name))
        return np.where(is_undefined & ~is_listed_as_series, stats.row_counts, np.nan)

    groups: list[UnscoredGroups] = []
    overall_stats = MissingValueStats(query, overall)
    if any(
        overall_stats.count_rows_without_scale(metric).any() for metric in query.metrics.values()
    ):
        series_keys = query.get_timeline_keys([])
        groups += _list_groups(backend, pooled, "series", series_keys, count_rows_without_scale)
    if query.averaging_keys and _may_have_undefined_groups(query, overall):
        groups += _list_groups(
            backend, pooled, "member", query.averaging_keys, count_rows_of_undefined_groups
        )
    return groups


def _may_have_undefined_groups(query: QuerySpec, overall: ScoreTable) -> bool:
    if query.undefined == "drop":  # the rows of a dropped group count as missing
        return bool(overall.missing_counts.any())
    return any(np.isnan(overall.get_values(name)).any() for name in query.metrics)


def _list_groups(
    backend: Backend,
    query: QuerySpec,
    kind: GroupKind,
    keys: Sequence[Hashable],
    count_affected_rows: Callable[[ScoreTable, str], Array],
) -> Iterable[UnscoredGroups]:
    """Score by `keys`, and list for each metric the groups where the row count is not NaN."""
    scores = compute_scores(backend, query, keys)
    for name in query.metrics:
        row_counts = np.fmax.reduce(count_affected_rows(scores, name), axis=1)
        indices = np.flatnonzero(~np.isnan(row_counts))
        if len(indices):
            yield UnscoredGroups(
                metric=name,
                kind=kind,
                keys=format_dimension_name(keys),
                names=format_segment_labels(scores.keys.take(indices[:MAX_LISTED_GROUPS])),
                group_count=len(indices),
                row_count=int(row_counts[indices].sum()),
                is_dropped=query.undefined == "drop",
            )
