"""Shards: parts of a period that were scored separately, and their merge."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
lazy import pyarrow as pa

from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer, merge_state
from frame_metrics.errors import format_value
from frame_metrics.evaluation.labels import format_key
from frame_metrics.history.period_file import Shards
from frame_metrics.history.period_scores import DimensionHistory, Partition, PeriodScores
from frame_metrics.history.serialization import (
    COUNT_COLUMNS,
    deserialize_state,
    get_key_column_name,
    get_score_column_name,
    serialize_state,
)
from frame_metrics.history.state_columns import find_aggregates

_MAX_NAME_LENGTH = 200


def validate_shard_name(shard: object) -> None:
    if shard is None:
        return
    if not isinstance(shard, str) or not 0 < len(shard) <= _MAX_NAME_LENGTH:
        raise ValueError(
            f"shard must be a string of 1 to {_MAX_NAME_LENGTH} characters, such as 'eu'; "
            f"got {format_value(shard)}"
        )


def merge_shards(shards: Shards) -> PeriodScores:
    """Merge the shards of one period, keeping the dimensions and metrics that all of them have."""
    all_scores = list(shards.values())
    first = all_scores[0]
    [number] = first.periods
    shard_names = {number: [name for name in shards if name is not None]}
    if len(all_scores) == 1:
        return replace(first, shard_names=shard_names)

    partitions = []
    for name in first.dimensions:
        parts = [
            partition
            for scores in all_scores
            for partition in scores.partitions
            if partition.dimension.name == name
        ]
        if len(parts) == len(all_scores):
            partitions.append(merge_records(first, parts))
    actuals = {
        model: actual for scores in all_scores for model, actual in scores.actual_columns.items()
    }
    failed = [check for scores in all_scores for check in scores.failed_checks.get(number, ())]
    return replace(
        first,
        options={**first.options, "actual": list(actuals.values())},
        models=list(actuals),
        metrics={name: metric for scores in all_scores for name, metric in scores.metrics.items()},
        partitions=partitions,
        failed_checks={number: list(dict.fromkeys(failed))} if failed else {},
        shard_names=shard_names,
    )


def merge_records(scores: PeriodScores, partitions: Sequence[Partition]) -> Partition:
    """Merge partitions of one period and dimension into one record for each segment and model.

    A metric that does not merge keeps its value only where there is a single record.
    """
    first = partitions[0]
    dimension = DimensionHistory(partitions)
    codes = dimension.record_segments * len(dimension.models) + dimension.record_models
    _, first_records, group_codes, record_counts = np.unique(
        codes, return_index=True, return_inverse=True, return_counts=True
    )
    reducer = GroupReducer(group_codes, len(first_records))
    records = np.arange(len(codes))
    metric_versions = {
        name: version
        for name, version in first.metric_versions.items()
        if all(partition.metric_versions.get(name) == version for partition in partitions)
    }
    merged = first._replace(metric_versions=metric_versions)

    columns: dict[str, Array] = {
        name: np.bincount(group_codes, dimension.columns[name]).astype(np.int64)
        for name in COUNT_COLUMNS
    }
    values = dimension.merge_records(list(metric_versions), records, reducer).values
    for name, version in metric_versions.items():
        is_known = (record_counts == 1) | (version.formula is not None)
        columns[get_score_column_name(name)] = np.where(is_known, values[name], np.nan)
    state = deserialize_state(find_aggregates(scores, merged), dimension.columns, records)
    stored_columns = {name for partition in partitions for name in partition.table.schema.names}
    for aggregate, merged_state in merge_state(state, reducer).items():
        state_columns = serialize_state(aggregate.term.value, merged_state)
        if stored_columns.issuperset(state_columns):
            columns |= state_columns

    label_columns = ["period", "segment", "predicted", *map(get_key_column_name, dimension.keys)]
    labels = pa.concat_tables(
        [partition.table.select(label_columns) for partition in partitions],
        promote_options="permissive",
    ).take(first_records)
    return merged._replace(table=pa.table({name: labels[name] for name in label_columns} | columns))


def validate_disjoint_totals(shards: Shards) -> None:
    """Raise ValueError unless a key of each level of totals shows that no total spans two shards.

    The errors of partial totals do not add up to the error of the whole total.
    """
    levels = {
        partition.dimension.totals for scores in shards.values() for partition in scores.partitions
    }
    if len(shards) == 1:
        return
    for totals in sorted(levels - {()}):
        if not any(_separates_shards(shards, title) for title in totals):
            raise ValueError(
                f"the totals of {' / '.join(totals)} may span the shards "
                f"{', '.join(map(str, shards))}, and partial totals do not merge. Include a key "
                "that separates the shards in both totals and by, or add the period as a whole"
            )


def _separates_shards(shards: Shards, title: str) -> bool:
    """Return whether every shard stores the key `title`, and no two share a value and a model."""
    seen: set[tuple[str, str]] = set()
    for scores in shards.values():
        partition = next((item for item in scores.partitions if title in item.dimension.keys), None)
        if partition is None:
            return False
        labels = map(format_key, partition.table[get_key_column_name(title)].to_pylist())
        pairs = set(zip(labels, partition.table["predicted"].to_pylist(), strict=True))
        if not seen.isdisjoint(pairs):
            return False
        seen |= pairs
    return True
