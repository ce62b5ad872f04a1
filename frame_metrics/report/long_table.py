"""Export score tables in long form: one row per dimension, segment, model and metric.

The schema does not depend on the dimensions, so the tables of different runs can be appended.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from frame_metrics.backends.frame import DataFrameAdapter
from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores

LABEL_COLUMNS = ("dimension", "segment", "predicted", "metric")
NUMBER_COLUMNS = ("value", "low", "high", "n", "n_missing")
COLUMNS = LABEL_COLUMNS + NUMBER_COLUMNS


def count_long_rows(tables: Sequence[DimensionScores], metrics: Collection[str]) -> int:
    return sum(len(table) * len(table.models) for table in tables) * len(metrics)


def iterate_long_rows(
    tables: Sequence[DimensionScores], metrics: Collection[str]
) -> Iterator[tuple[Any, ...]]:
    """Yield each row as a tuple of Python values, in the order of `COLUMNS`."""
    for table in tables:
        label_rows = product([table.keys.dimension], table.keys.labels, table.models, metrics)
        columns = [column.tolist() for column in _flatten_numbers(table, metrics)]
        for labels, numbers in zip(label_rows, zip(*columns, strict=True), strict=True):
            yield labels + numbers


def build_long_frame(
    tables: Sequence[DimensionScores], metrics: Collection[str], adapter: DataFrameAdapter[Any, Any]
) -> Any:
    """Build the long table as a data frame of the library of `adapter`."""
    models = tables[0].models
    segment_counts = [len(table) for table in tables]
    segment, model, metric = np.indices((sum(segment_counts), len(models), len(metrics)))
    dimension = np.arange(len(tables)).repeat(segment_counts)[segment]
    encoded_labels: list[tuple[Sequence[str], Array]] = [
        ([table.keys.dimension for table in tables], dimension),
        ([label for table in tables for label in table.keys.labels], segment),
        (list(models), model),
        (list(metrics), metric),
    ]
    columns = [
        adapter.take(adapter.create_series(labels), codes.ravel())
        for labels, codes in encoded_labels
    ]
    numbers_by_table = [_flatten_numbers(table, metrics) for table in tables]
    columns += map(np.concatenate, zip(*numbers_by_table, strict=True))
    return adapter.create_table(dict(zip(COLUMNS, columns, strict=True)))


def _flatten_numbers(table: DimensionScores, metrics: Collection[str]) -> list[Array]:
    """Return the `NUMBER_COLUMNS` of one table, ordered by segment, model and metric."""
    by_metric = [(table.get_values(name), *table.get_interval(name)) for name in metrics]
    values = [np.stack(arrays, axis=2).ravel() for arrays in zip(*by_metric, strict=True)]
    counts = [
        counts.astype(np.int64).ravel().repeat(len(metrics))
        for counts in (table.scored_counts, table.missing_counts)
    ]
    return values + counts
