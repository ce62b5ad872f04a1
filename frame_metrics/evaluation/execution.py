"""Eager execution of a query by key columns that exist on the backend.

`pipeline.prepare_query` turns a user's `by` into such columns. Each function here validates the
query itself. Pass `validate=False` for a query that is derived from one that was already scored.
"""

from collections.abc import Hashable, Sequence

from frame_metrics.backends.base import NO_LIMIT, Backend
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState
from frame_metrics.evaluation.validation import validate_query, validate_rows
from frame_metrics.planning.aggregation import is_streamable
from frame_metrics.planning.query import QuerySpec


def compute_scores(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable] = (),
    *,
    max_segments: float = NO_LIMIT,
    validate: bool = True,
) -> ScoreTable:
    """Compute the scores by `keys`. Raise `TooManySegmentsError` above `max_segments`.

    With `validate`, an invalid column or row raises. Without it, the values of a segment with an
    invalid row are undefined.
    """
    if not validate:
        return backend.aggregate(query.to_aggregation(keys), max_segments)
    query = validate_query(backend, query, keys)
    scores = backend.aggregate(query.to_aggregation(keys), max_segments)
    validate_rows(scores, backend, query, keys)
    return scores


def compute_state(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable] = (),
    *,
    max_segments: float = NO_LIMIT,
    validate: bool = True,
) -> SegmentState:
    """Compute the state of a mergeable query by `keys`.

    `validate` applies to the columns. Invalid rows are counted in the state, so that
    `validate_rows` can raise for them once it is finalized.
    """
    if validate:
        query = validate_query(backend, query, keys)
    return backend.aggregate_state(query.to_aggregation(keys), max_segments)


def compute_state_and_sample(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable] = (),
    *,
    sample_size: int,
    max_segments: float = NO_LIMIT,
) -> tuple[SegmentState, Frame | None]:
    """Compute the state and, if the same scan can draw it, a sample of the numeric columns."""
    aggregation = validate_query(backend, query, keys).to_aggregation(keys)
    return backend.aggregate_state_and_sample(aggregation, sample_size, max_segments)


def collect_rows(backend: Backend, query: QuerySpec, columns: Sequence[Hashable]) -> Frame:
    """Return the rows and the training data in memory, with the query's columns and `columns`."""
    training_columns = []
    if backend.training_data is not None:
        shared_columns = list(filter(backend.training_data.has_column, columns))
        training_columns = query.get_training_columns(shared_columns)
    return backend.collect(query.get_required_columns(columns), training_columns)


def cache_rows(backend: Backend, query: QuerySpec, columns: Sequence[Hashable]) -> Backend:
    """Return a backend for running `query` repeatedly, which collects its rows at most once."""
    if backend.is_streaming and not is_streamable(query.plan):
        return InMemoryBackend(collect_rows(backend, query, columns))
    return backend
