"""Broadcasting of each segment's score to its rows, for `transform`."""

from typing import Any

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.key_matching import match_key_rows
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.evaluation.pipeline import prepare_query
from frame_metrics.planning.query import QuerySpec


def broadcast_scores(backend: Backend, query: QuerySpec, by: object) -> Any:
    """Return a native column with the score of each row's segment, for one metric and model.

    The value is missing for a row that pandas puts in no group, such as one with a missing key.
    """
    if not isinstance(backend, InMemoryBackend) or backend.is_rolling:
        raise TypeError(
            f"transform is not supported on {backend.name}; it needs an in-memory frame, a groupby "
            'or a resampler. On a LazyFrame, use pl.col("y").regmetrics.mae("p").over("key")'
        )
    prepared, query, keys = prepare_query(backend, query, by)
    assert isinstance(prepared, InMemoryBackend)
    scores = prepared.arrange_segments(compute_scores(prepared, query, keys))
    [name] = query.metrics
    [outputs] = scores.by_model
    values = outputs.values[name]
    segments = prepared.frame.group_by(keys, query.engine)
    if segments.codes is None:
        return prepared.create_row_column(name, values.repeat(prepared.frame.row_count))
    used_codes, distinct_keys = segments.get_distinct_keys(sort=False)
    values_by_code = np.empty(segments.codes.group_count)
    # The index -1 of a segment without a score selects the appended NaN.
    score_indices = match_key_rows(distinct_keys, scores.keys)
    values_by_code[used_codes] = np.append(values, np.nan)[score_indices]
    return prepared.create_row_column(name, values_by_code[segments.get_row_codes()])
