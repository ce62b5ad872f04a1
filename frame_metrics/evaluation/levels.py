"""Aggregation levels of a report: the rows themselves, and their totals by each set of keys."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from frame_metrics.backends.base import Backend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState
from frame_metrics.evaluation.dimension_scores import (
    DimensionScores,
    format_key_title,
    label_scores,
)
from frame_metrics.evaluation.dimensions import Dimension, DimensionSet, KeyTuple
from frame_metrics.evaluation.labels import format_totals_dimension_name
from frame_metrics.evaluation.missing_values import (
    MissingValueStats,
    UnscoredGroups,
    find_unscored_groups,
    with_counts_of_totals,
    with_missing_value_counts,
)
from frame_metrics.evaluation.pipeline import add_keys, prepare_query
from frame_metrics.evaluation.shared_scans import score_dimensions
from frame_metrics.evaluation.subtotals import build_subtotals
from frame_metrics.evaluation.validation import validate_query
from frame_metrics.planning.computed_keys import PeriodKey
from frame_metrics.planning.query import QuerySpec


@dataclass(frozen=True, eq=False)
class AggregationLevel:
    """The scores of each dimension, on the rows or on their sums by the keys `totals`.

    `query` includes the missing-value counts. `raw_scores` are the backend's tables, in the order
    of the dimensions. `states` has the dimensions whose scan was also keyed by period.
    """

    dimension_set: DimensionSet
    query: QuerySpec
    raw_scores: Sequence[ScoreTable]
    states: Mapping[Dimension, SegmentState] = field(default_factory=dict)
    totals: KeyTuple = ()

    @cached_property
    def scores(self) -> list[DimensionScores]:
        """The labeled scores of each dimension."""
        totals = tuple(map(format_key_title, self.totals))
        return [
            label_scores(
                scores, self.query.models, dimension.name, is_time=dimension.is_time, totals=totals
            )
            for dimension, scores in zip(
                self.dimension_set.dimensions, self.raw_scores, strict=True
            )
        ]

    @cached_property
    def missing_stats(self) -> list[MissingValueStats]:
        return [MissingValueStats(self.query, scores) for scores in self.raw_scores]

    @cached_property
    def unscored(self) -> list[UnscoredGroups]:
        return find_unscored_groups(self.dimension_set.backend, self.query, self.raw_scores[0])


def presum_rows(backend: Backend, query: QuerySpec, levels: Sequence[KeyTuple]) -> Backend:
    """Sum the rows by the keys of all `levels` at once, so that the levels share one scan."""
    if len(levels) < 2:
        return backend
    keys = list(dict.fromkeys(key for level in levels for key in level))
    return build_subtotals(backend, with_missing_value_counts(replace(query, sum_to=keys)))


def score_totals_level(
    backend: Backend,
    query: QuerySpec,
    totals: KeyTuple,
    segments: Sequence[KeyTuple],
    period: PeriodKey | None = None,
) -> AggregationLevel:
    """Sum the rows by `totals`, and score the sums overall and by each entry of `segments`.

    The dimensions are stable, so a history can store them, if every sum lies within one `period`.
    """
    segments = list(dict.fromkeys([(), *segments]))
    columns = list(dict.fromkeys(column for entry in segments for column in entry))
    query = with_missing_value_counts(replace(query, sum_to=totals))
    backend, query, keys = prepare_query(backend, query, columns)
    keys_by_column = dict(zip(columns, keys, strict=True))
    is_stable = period is not None and any(_is_nested_in_period(key, period) for key in totals)
    if is_stable:
        backend, _ = add_keys(backend, [period])

    totals_titles = list(map(format_key_title, totals))
    dimensions = [
        Dimension(
            name=format_totals_dimension_name(totals_titles, list(map(format_key_title, entry))),
            columns=entry,
            keys=tuple(keys_by_column[column] for column in entry),
            is_stable=is_stable,
        )
        for entry in segments
    ]
    dimension_set = DimensionSet(backend, dimensions)
    query = validate_query(backend, with_counts_of_totals(query), keys)
    scores = score_dimensions(dimension_set, query).scores
    return AggregationLevel(dimension_set, query, scores, totals=totals)


def _is_nested_in_period(key: Hashable, period: PeriodKey) -> bool:
    """Test whether rows with the same value of `key` are always in the same `period`."""
    if not isinstance(key, PeriodKey) or key.column != period.column:
        return key == period.column
    is_daily = key.period.unit == "day" and key.period.length == 1
    return key.period == period.period or (is_daily and period.period.unit != "hour")
