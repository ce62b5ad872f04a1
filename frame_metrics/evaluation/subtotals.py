"""Subtotals: one scan of the rows that serves several levels of totals."""

from frame_metrics.backends.base import Backend, TooManySegmentsError
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.backends.polars.lazy import LazyPolarsBackend
from frame_metrics.evaluation.pipeline import add_keys
from frame_metrics.evaluation.preaggregation import PreAggregation, SubtotalsBackend
from frame_metrics.evaluation.validation import validate_query
from frame_metrics.planning.column_names import ComputedKey, to_list
from frame_metrics.planning.computed_keys import PeriodKey
from frame_metrics.planning.query import QuerySpec

# Above this count, rolling up the subtotals takes as long as another scan of the rows.
MAX_SUBTOTALS = 1 << 19


def build_subtotals(backend: Backend, query: QuerySpec) -> Backend:
    """Return a backend that can be summed to any subset of the keys in `query.sum_to`.

    It holds the sums by all of those keys if they can be rolled up, and is `backend` otherwise.
    A SQL backend always sums its own rows, because its periods follow the session's time zone.
    """
    keys = to_list(query.sum_to)
    has_row_level_keys = any(
        isinstance(key, ComputedKey) and not isinstance(key, PeriodKey) for key in keys
    )
    if has_row_level_keys or not isinstance(backend, InMemoryBackend | LazyPolarsBackend):
        return backend
    row_query, _ = PreAggregation(query).build_row_query()
    if query.training_value_columns or query.cutoff is not None or not row_query.plan.is_mergeable:
        return backend
    # A period of a column that is a key itself can be computed from the subtotals.
    finest_keys = [key for key in keys if not (isinstance(key, PeriodKey) and key.column in keys)]
    keyed_backend, finest_keys = add_keys(backend, finest_keys, query)
    row_query = validate_query(keyed_backend, row_query, finest_keys)
    try:
        state = keyed_backend.aggregate_state(row_query.to_aggregation(finest_keys), MAX_SUBTOTALS)
    except TooManySegmentsError:
        return backend
    return SubtotalsBackend(state, row_query.plan)
