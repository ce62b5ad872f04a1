"""The scores of a backtest or a hierarchy: by level and horizon, and with each actual once."""

from collections.abc import Hashable, Sequence
from copy import replace
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend, TooManySegmentsError
from frame_metrics.backends.frame import Keys
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.evaluation.dimension_scores import DimensionScores, SegmentIndex, label_scores
from frame_metrics.evaluation.dimensions import Dimension
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.evaluation.levels import AggregationLevel
from frame_metrics.evaluation.pipeline import add_keys, prepare_query
from frame_metrics.inference.aggregation import group_rows, sum_by_group
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.planning.column_names import to_list
from frame_metrics.planning.computed_keys import HorizonKey, horizon
from frame_metrics.planning.query import QuerySpec
from frame_metrics.report.ranking import Standings, compute_standings
from frame_metrics.report.screening import can_pair_rows

MAX_HORIZONS = 1_000
_MAX_CELLS = 2_000_000  # of (period, segment, horizon) in one dimension
_MAX_DIMENSIONS = 3


class LevelScores(NamedTuple):
    """The primary metric at one level: over all horizons, and by horizon if the level has them.

    The standings are None if the models are not ranked.
    """

    overall: DimensionScores
    standings: Standings | None
    by_horizon: DimensionScores | None = None
    horizon_standings: Standings | None = None


class HorizonCells(NamedTuple):
    """One dimension's scores by period, segment and horizon, with the indices of each cell.

    `periods` index the segments of the report's time dimension.
    """

    segments: SegmentIndex
    scores: ScoreTable[SegmentIndex]
    periods: Array
    segment_indices: Array
    horizons: Array


class Backtest(NamedTuple):
    """`totals` has the error totals of the time dimension, with each actual once."""

    levels: Sequence[LevelScores] = ()
    cells: Sequence[HorizonCells] = ()
    totals: DimensionScores | None = None


def compute_backtest(
    backend: Backend,
    levels: Sequence[AggregationLevel],
    metric_name: str,
    confidence: ConfidenceOptions | None,
    overall_standings: Standings | None,
) -> Backtest:
    """Score `levels`, the first of which is that of the rows. `confidence` tests for ties.

    `overall_standings` are those on all rows, or None if the models are not ranked.
    """
    row_level = levels[0]
    query = row_level.query
    if query.cutoff is None and len(levels) == 1:
        return Backtest()
    query = replace(query, metrics={metric_name: query.metrics[metric_name]}, auxiliaries={})
    horizons = _resolve_horizons(row_level.dimension_set.backend, query)

    def rank_models(
        level_query: QuerySpec, by: Sequence[Hashable], scores: DimensionScores
    ) -> Standings | None:
        if overall_standings is None:
            return None
        # Models whose rows cannot be paired are ranked only if they have the same rows.
        if confidence is None and not (
            scores.missing_counts.any() and can_pair_rows(backend, query)
        ):
            return Standings.from_values(query.metrics[metric_name], scores.get_values(metric_name))
        options = confidence
        if level_query.sum_to is not None and confidence is not None:
            options = ConfidenceOptions(confidence.level, seed=confidence.seed)  # rows are summed
        return compute_standings(backend, level_query, metric_name, by, options)

    level_scores = []
    for level in levels:
        level_query = replace(query, sum_to=level.totals or None)
        overall = level.scores[0]
        standings = rank_models(level_query, [], overall) if level.totals else overall_standings
        scores = LevelScores(overall, standings)
        # A total over several times has no single horizon.
        if horizons is not None and (not level.totals or query.order_by in level.totals):
            if level.totals:
                level_query = replace(query, sum_to=list(dict.fromkeys([*level.totals, horizon()])))
            by_horizon = label_scores(
                compute_scores(*prepare_query(backend, level_query, [horizon()])), query.models
            )
            standings = rank_models(level_query, [horizon()], by_horizon)
            scores = scores._replace(by_horizon=by_horizon, horizon_standings=standings)
        level_scores.append(scores)

    time = row_level.dimension_set.dimensions[-1]
    if query.cutoff is None or not time.is_time:
        return Backtest(level_scores)
    totals_query = replace(row_level.query, metrics={}, average_over=None, average_weight=None)
    totals = sum_across_cutoffs(row_level.dimension_set.backend, totals_query, time.keys)
    cells = [] if horizons is None else _score_cells(row_level, query, *horizons)
    return Backtest(level_scores, cells, label_scores(totals, query.models, is_time=True))


def _resolve_horizons(backend: Backend, query: QuerySpec) -> tuple[Backend, Hashable] | None:
    """Add the horizon key. Return None without a cutoff, or if the times have no regular step."""
    if query.cutoff is None:
        return None
    try:
        backend, [key] = add_keys(backend, [horizon()], query)
        backend.get_distinct([key], MAX_HORIZONS)
    except ValueError, TooManySegmentsError:
        return None
    return backend, key


def _score_cells(
    level: AggregationLevel, query: QuerySpec, backend: Backend, horizon_key: Hashable
) -> list[HorizonCells]:
    *dimensions, time = level.dimension_set.dimensions
    query = replace(query, auxiliaries=level.query.auxiliaries)
    candidates = [
        (dimension, scores.keys)
        for dimension, scores in zip(dimensions, level.scores, strict=False)
        if not is_about_horizons(dimension, query)
    ]
    cells = []
    for dimension, segments in candidates[: 1 + _MAX_DIMENSIONS]:
        keys = list(dict.fromkeys([*time.keys, *dimension.keys, horizon_key]))
        try:
            scores = compute_scores(backend, query, keys, max_segments=_MAX_CELLS)
        except TooManySegmentsError:
            continue
        periods, segment_indices, horizons = (
            group_rows(scores.keys, len(scores), names, query.engine).group_codes
            for names in (time.keys, dimension.keys, [horizon_key])
        )
        table = ScoreTable(segments, scores.by_model, level.scores[0].models)
        cells.append(HorizonCells(segments, table, periods, segment_indices, horizons))
    return cells


def is_about_horizons(dimension: Dimension, query: QuerySpec) -> bool:
    """Test whether a key of `dimension` is the horizon or the cutoff."""
    return any(isinstance(key, HorizonKey) or key == query.cutoff for key in dimension.keys)


def sum_across_cutoffs(backend: Backend, query: QuerySpec, keys: Sequence[Hashable]) -> ScoreTable:
    """Score metrics that are sums by `keys`, with each time of a series averaged over its cutoffs.

    An actual that several cutoffs forecast then counts once, against their mean prediction.
    """
    if query.cutoff is None:
        return compute_scores(backend, query, keys)
    target_keys = list(dict.fromkeys([*keys, *to_list(query.series), query.order_by]))
    # With `series`, a target has one row for each cutoff, so the cutoff need not be a key.
    cutoff_keys = [query.cutoff] if query.series is None and query.cutoff not in keys else []
    scores = compute_scores(backend, query, [*target_keys, *cutoff_keys])
    groups = group_rows(scores.keys, len(scores), keys, query.engine)
    targets = GroupReducer(np.arange(len(scores)), len(scores))
    if cutoff_keys:
        targets = group_rows(scores.keys, len(scores), target_keys, query.engine)

    def sum_values(values: Array, cutoff_counts: Array) -> Array:
        shares = np.divide(values, cutoff_counts, np.zeros(len(values)), where=cutoff_counts > 0)
        return sum_by_group(shares, groups)

    by_model = []
    for outputs in scores.by_model:
        counts = outputs.counts.used
        if query.series is None:
            is_scored = counts > 0
            counts = is_scored * sum_by_group(is_scored, targets)[targets.group_codes]
        sums = outputs.with_items([sum_values(values, counts) for values in outputs])
        is_empty = sums.counts.used == 0
        by_model.append(
            sums.with_values(
                {name: np.where(is_empty, np.nan, values) for name, values in sums.values.items()}
            )
        )
    first_rows = np.zeros(groups.group_count, np.intp)
    first_rows[groups.group_codes] = np.arange(len(scores))
    group_keys = Keys(scores.keys.adapter, {key: scores.keys.columns[key] for key in keys})
    return ScoreTable(group_keys.take(first_rows), by_model)
