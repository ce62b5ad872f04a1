"""The tests on rows that the summary needs, for a report without `ci`."""

from collections.abc import Hashable, Sequence
from copy import replace
from typing import NamedTuple

from frame_metrics.backends.base import Backend
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.evaluation.dimension_scores import DimensionScores
from frame_metrics.evaluation.dimensions import Dimension
from frame_metrics.evaluation.execution import collect_rows
from frame_metrics.evaluation.labels import get_non_missing_mask
from frame_metrics.evaluation.pipeline import add_keys
from frame_metrics.evaluation.pivot import (
    AmbiguousPairingError,
    validate_pairing,
)
from frame_metrics.inference.confidence import ConfidenceOptions, get_no_interval_reason
from frame_metrics.planning.computed_keys import PeriodKey
from frame_metrics.planning.pivot import AMBIGUOUS_PAIRING_COLUMN
from frame_metrics.planning.query import QuerySpec
from frame_metrics.report.findings import ComplementTests, compute_segment_tests

MAX_SCREENED_ROWS = 1_000_000
TIE_CONFIDENCE = ConfidenceOptions(0.95)
# Segments share the summary's 5% of false claims with the change test and the funnel tests.
_SEGMENT_CONFIDENCE = ConfidenceOptions(0.99)


class Screening(NamedTuple):
    """Results for the primary metric.

    Attributes:
        confidence_set: The model confidence set, best first; empty if it was not computed.
        segment_tests: For the focus model, each segment against the other rows.
        horizon_dimensions: The dimensions by horizon or cutoff, whose errors are bound to differ.
    """

    confidence_set: Sequence[str] = ()
    segment_tests: Sequence[ComplementTests] = ()
    horizon_dimensions: Sequence[str] = ()


def can_screen(query: QuerySpec, metric_name: str, row_count: float) -> bool:
    metric = query.metrics[metric_name]
    return (
        0 < row_count <= MAX_SCREENED_ROWS
        and metric.can_rank
        and not get_no_interval_reason(metric)
    )


def can_pair_rows(backend: Backend, query: QuerySpec) -> bool:
    """Test whether the models' rows can be matched, which `model=` does not guarantee."""
    if not backend.has_column(AMBIGUOUS_PAIRING_COLUMN):
        return True
    try:
        validate_pairing(backend, query)
    except AmbiguousPairingError:
        return False
    return True


def load_rows(backend: Backend, query: QuerySpec, columns: Sequence[Hashable]) -> Backend:
    """Return the rows in memory, so that all tests together read another backend once."""
    if isinstance(backend, InMemoryBackend):
        return backend
    if backend.is_streaming:
        return InMemoryBackend(collect_rows(backend, query, columns))
    if query.training_value_columns:  # a sample has no training data
        return backend
    required = query.get_required_columns(columns)
    return InMemoryBackend(backend.sample_rows(required, MAX_SCREENED_ROWS, MAX_SCREENED_ROWS))


def with_time_dependence(
    query: QuerySpec, period: PeriodKey | None, time_scores: DimensionScores | None
) -> QuerySpec:
    """Treat rows that are close in time as correlated, unless `query` implies a dependence."""
    has_structure = query.order_by is not None or query.series is not None or query.is_ordered
    if has_structure or query.averaging_keys or period is None or time_scores is None:
        return query
    if not get_non_missing_mask(time_scores.keys.labels).all():
        return query
    return replace(query, order_by=period.column)


def screen_segments(
    backend: Backend,
    query: QuerySpec,
    metric_name: str,
    model_index: int,
    dimensions: Sequence[Dimension],
) -> list[ComplementTests]:
    metric = query.metrics[metric_name]
    if not dimensions or (metric.is_total and not query.averaging_keys):
        return []
    query = replace(query, metrics={metric_name: metric}).select_models([model_index])
    keys = list(dict.fromkeys(key for dimension in dimensions for key in dimension.keys))
    backend, _ = add_keys(backend, keys, query)
    return compute_segment_tests(backend, query, _SEGMENT_CONFIDENCE, dimensions)
