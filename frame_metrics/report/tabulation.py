"""The scores and ranks behind `df.regmetrics.table`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend, TooManySegmentsError
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.evaluation.dimension_scores import (
    DimensionScores,
    format_key_column,
    label_scores,
)
from frame_metrics.evaluation.pipeline import prepare_query
from frame_metrics.evaluation.pivot import AmbiguousPairingError
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.intervals import compute_intervals
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import get_label
from frame_metrics.planning.query import QuerySpec
from frame_metrics.report.ranking import Standings, compute_standings

MAX_DISPLAYED_SEGMENTS = 1_000


class RankingBasis(Enum):
    """Which rows the models are ranked on, or why they are not ranked."""

    ALL_ROWS = auto()
    SHARED_ROWS = auto()  # the rows that both of two models predicted
    PAIRED_ROWS = auto()  # for each pair of three or more models, the rows that both predicted
    NOTHING_TO_RANK = auto()  # one model, or no metric with a best value
    DIFFERENT_ACTUALS = auto()
    AMBIGUOUS_PAIRING = auto()  # the rows of the models cannot be matched


class Ranking(NamedTuple):
    """Each metric's standings; empty if the models are not ranked.

    `shared_row_count` is set for `SHARED_ROWS`, unless the scores are of totals.
    """

    basis: RankingBasis
    standings: Mapping[str, Standings] = frozendict()
    shared_row_count: int | None = None


@dataclass(frozen=True, eq=False)
class TableScores:
    """The contents of a printed table. `key_labels` has each key's label in each segment."""

    scores: DimensionScores
    metrics: Mapping[str, Metric]
    key_names: Sequence[Hashable]
    key_labels: Sequence[Sequence[str]]
    ranking: Ranking
    confidence_level: float | None
    averaging_keys: Sequence[Hashable]
    has_std: bool


def compute_displayed_scores(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    confidence: ConfidenceOptions | None,
) -> ScoreTable:
    """Score by `keys`, raising if there are too many segments for a table or a plot."""
    try:
        return compute_intervals(backend, query, keys, confidence, MAX_DISPLAYED_SEGMENTS)
    except TooManySegmentsError:
        raise ValueError(
            f"by has more than {MAX_DISPLAYED_SEGMENTS:,} segments, the limit for a table or plot; "
            "group the values with fm.bins, or use evaluate"
        ) from None


def compute_table_scores(
    backend: Backend, query: QuerySpec, by: object, confidence: ConfidenceOptions | None
) -> TableScores:
    scores = compute_displayed_scores(*prepare_query(backend, query, by), confidence)
    try:
        scores, ranking = _rank_models(backend, query, by, scores, confidence)
    except AmbiguousPairingError:
        ranking = Ranking(RankingBasis.AMBIGUOUS_PAIRING)
    return TableScores(
        scores=label_scores(scores, query.models),
        metrics=query.metrics,
        key_names=list(map(get_label, scores.keys.columns)),
        key_labels=[format_key_column(scores.keys, key) for key in scores.keys.columns],
        ranking=ranking,
        confidence_level=None if confidence is None else confidence.level,
        averaging_keys=list(map(get_label, query.averaging_keys)),
        has_std=query.with_std,
    )


def _rank_models(
    backend: Backend,
    query: QuerySpec,
    by: object,
    scores: ScoreTable,
    confidence: ConfidenceOptions | None,
) -> tuple[ScoreTable, Ranking]:
    """Return the scores to show, and the ranking. Two models are shown on their shared rows."""
    metrics = {name: metric for name, metric in query.metrics.items() if metric.can_rank}
    if len(query.models) == 1 or not metrics:
        return scores, Ranking(RankingBasis.NOTHING_TO_RANK)
    if len({binding.actual for binding in query.bindings}) > 1:
        return scores, Ranking(RankingBasis.DIFFERENT_ACTUALS)
    if confidence is None and not scores.missing_counts.any():
        standings = {
            name: Standings.from_values(metric, scores.get_values(name))
            for name, metric in metrics.items()
        }
        return scores, Ranking(RankingBasis.ALL_ROWS, standings)

    standings = {name: compute_standings(backend, query, name, by, confidence) for name in metrics}
    has_equal_coverage = np.array([item.has_equal_coverage for item in standings.values()])
    if has_equal_coverage.all():
        return scores, Ranking(RankingBasis.ALL_ROWS, standings)
    # The metrics may require different columns, and then have no common set of shared rows.
    required_roles = {
        frozenset(node.value for node in query.semantics.get_required_roles([metric.formula]))
        for metric in query.metrics.values()
    }
    if len(query.models) > 2 or len(required_roles) > 1:
        return scores, Ranking(RankingBasis.PAIRED_ROWS, standings)

    prepared = prepare_query(backend, query.with_shared_rows(), by)
    shared = compute_displayed_scores(*prepared, confidence)
    shared_counts = shared.scored_counts[:, 0]
    by_model = [
        own.with_items(
            np.where(shared_counts > 0, *pair) for pair in zip(on_shared_rows, own, strict=True)
        )
        for on_shared_rows, own in zip(shared.by_model, scores.by_model, strict=True)
    ]
    standings = {
        name: item._replace(has_equal_coverage=np.ones(len(scores), bool))
        for name, item in standings.items()
    }
    row_count = None if query.sum_to else int(shared_counts.sum())
    ranking = Ranking(RankingBasis.SHARED_ROWS, standings, row_count)
    return ScoreTable(scores.keys, by_model), ranking
