"""Score several dimensions in few scans, by rolling up the aggregate state of their joint keys."""

import math
from collections.abc import Generator, Hashable, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from frame_metrics.backends.base import TooManySegmentsError
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState
from frame_metrics.evaluation.dimensions import (
    PROBE_ROW_COUNT,
    Dimension,
    DimensionSet,
    count_distinct,
    get_distinct_keys,
)
from frame_metrics.evaluation.execution import (
    compute_scores,
    compute_state,
    compute_state_and_sample,
)
from frame_metrics.evaluation.validation import validate_rows
from frame_metrics.planning.query import QuerySpec

MAX_SEGMENTS = 1_000_000
SAMPLE_SIZE = 100_000  # rows that are sampled for plots

# A shared scan is faster than separate scans while the state of the joint keys fits in the cache.
_MAX_JOINT_SEGMENTS = 1 << 17
# The first rows can underestimate the joint cardinality. A shared scan tolerates this factor.
_CARDINALITY_TOLERANCE = 4
# With fewer rows than this, one shared scan is cheaper than estimating cardinalities.
_MIN_ROWS_TO_ESTIMATE = 5_000


class ScanResults(NamedTuple):
    """The scores of each dimension, and by-products of the scans.

    `states` has the dimensions whose scan was also keyed by period. `sample` is None unless one
    was requested and a shared scan drew it.
    """

    scores: list[ScoreTable]
    states: dict[Dimension, SegmentState]
    sample: Frame | None


@contextmanager
def limit_segments(dimension: Dimension) -> Generator[int]:
    """Yield the segment limit, and raise an error that names `dimension` if it is exceeded."""
    try:
        yield MAX_SEGMENTS
    except TooManySegmentsError:
        fix = (
            "pass a longer period as every" if dimension.is_time else "use bins or a coarser column"
        )
        raise ValueError(
            f"dimension {dimension.name} has more than {MAX_SEGMENTS:,} segments; {fix}"
        ) from None


def score_dimension(
    dimension_set: DimensionSet, query: QuerySpec, dimension: Dimension
) -> ScoreTable:
    """Score one dimension in a scan of its own."""
    with limit_segments(dimension) as limit:
        return compute_scores(dimension_set.backend, query, dimension.keys, max_segments=limit)


def score_dimensions(
    dimension_set: DimensionSet,
    query: QuerySpec,
    period: Hashable = None,
    *,
    draw_sample: bool = False,
) -> ScanResults:
    """Score every dimension, sharing scans if the state of all metrics is mergeable."""
    backend = dimension_set.backend
    scores: dict[Dimension, ScoreTable] = {}
    states: dict[Dimension, SegmentState] = {}
    sample = None
    can_share_scans = query.plan.is_mergeable and not query.averaging_keys
    groups = _group_by_scan(dimension_set) if can_share_scans else []
    for group in groups:
        keys = get_distinct_keys(group)
        limit = MAX_SEGMENTS
        if len(group) > 1:
            limit = min(limit, _CARDINALITY_TOLERANCE * _MAX_JOINT_SEGMENTS)
        try:
            if draw_sample and sample is None:
                state, sample = compute_state_and_sample(
                    backend, query, keys, sample_size=SAMPLE_SIZE, max_segments=limit
                )
            else:
                state = compute_state(backend, query, keys, max_segments=limit)
        except TooManySegmentsError:
            continue  # the dimensions of this group are scored separately below
        for dimension in group:
            if dimension not in scores:
                scores[dimension] = state.roll_up(dimension.keys, query.engine).finalize(query.plan)
        validate_rows(scores[group[0]], backend, query, group[0].keys)
        if period in keys:
            for dimension in dimension_set.dimensions:
                if set(dimension.keys) <= set(keys):
                    states[dimension] = state

    for dimension in dimension_set.dimensions:
        if dimension not in scores:
            scores[dimension] = score_dimension(dimension_set, query, dimension)
    return ScanResults(
        [scores[dimension] for dimension in dimension_set.dimensions], states, sample
    )


def _group_by_scan(dimension_set: DimensionSet) -> list[list[Dimension]]:
    """Pack dimensions into scans by first fit, with cardinalities estimated from the first rows.

    The time dimension joins every group that it fits, so that their states are by period.
    """
    dimensions = list(dimension_set.dimensions)
    if len(dimensions) <= 2:  # the overall dimension and at most one other
        return [dimensions]
    first_rows = dimension_set.backend.get_first_rows(dimension_set.keys, PROBE_ROW_COUNT)
    if first_rows.row_count < _MIN_ROWS_TO_ESTIMATE:
        return [dimensions]
    cardinalities = {key: count_distinct(first_rows, key) for key in dimension_set.keys}

    def estimate_segment_count(keys: Sequence[Hashable]) -> int:
        return math.prod(cardinalities[key] for key in keys)

    def can_share_scan(group: list[Dimension]) -> bool:
        largest = max(estimate_segment_count(dimension.keys) for dimension in group)
        return estimate_segment_count(get_distinct_keys(group)) <= max(_MAX_JOINT_SEGMENTS, largest)

    groups: list[list[Dimension]] = []
    for dimension in dimensions:
        candidates = [group for group in groups if can_share_scan([*group, dimension])]
        if not candidates:
            groups.append([dimension])
        elif dimension.is_time:
            for group in candidates:
                group.append(dimension)
        else:
            candidates[0].append(dimension)
    return groups
