"""Grouped sums, of arrays in memory and of formulas on a backend, for the variance estimators."""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Keys
from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.formula.graph import Formula, walk_nodes
from frame_metrics.formula.operations import TIME_WINDOWS
from frame_metrics.planning.aggregation import Engine
from frame_metrics.planning.query import QuerySpec

# Up to this many possible codes for each element, a lookup table is faster than sorting.
_MAX_TABLE_ENTRIES_PER_ELEMENT = 4


def group_rows(
    key_table: Keys, row_count: int, names: Sequence[Hashable], engine: Engine
) -> GroupReducer:
    """Group the rows of `key_table` by the columns `names`, with dense codes in key order."""
    segments = key_table.group_by(list(dict.fromkeys(names)), engine)
    if segments.codes is None:
        return GroupReducer(np.zeros(row_count, np.intp), 1)
    sorted_codes, _ = segments.get_distinct_keys()
    dense_codes = np.zeros(segments.codes.group_count, np.intp)
    dense_codes[sorted_codes] = np.arange(len(sorted_codes))
    return GroupReducer(dense_codes[segments.get_row_codes()], len(sorted_codes))


def group_by_code_pairs(major_codes: Array, minor_codes: Array) -> GroupReducer:
    """Group by two arrays of non-negative codes, with the groups in lexicographic order."""
    minor_count = int(minor_codes.max(initial=0)) + 1
    pair_codes = major_codes.astype(np.int64, copy=False) * minor_count + minor_codes
    table_size = int(pair_codes.max(initial=0)) + 1
    if table_size > _MAX_TABLE_ENTRIES_PER_ELEMENT * len(pair_codes):
        distinct_pairs, group_codes = np.unique(pair_codes, return_inverse=True)
        return GroupReducer(group_codes, len(distinct_pairs))
    is_used = np.zeros(table_size, bool)
    is_used[pair_codes] = True
    dense_codes = np.cumsum(is_used) - 1
    return GroupReducer(dense_codes.take(pair_codes), int(dense_codes[-1]) + 1)


def sum_by_group(values: Array, groups: GroupReducer) -> Array:
    """Return the sum of `values` in each group."""
    if groups.group_count == 1:
        return np.asarray(values.sum(dtype=np.float64, keepdims=True))
    sums = np.bincount(groups.group_codes, values, groups.group_count)
    return sums.astype(np.float64, copy=False)


def broadcast_groups(group_values: Array, groups: GroupReducer, rows: slice = slice(None)) -> Array:
    """Return the value of the group of each element in `rows`, as a read-only array."""
    codes = groups.group_codes[rows]
    if groups.group_count == 1:
        return np.broadcast_to(group_values, codes.shape)
    return np.asarray(group_values.take(codes))


def broadcast_group_sums(values: Array, groups: GroupReducer) -> Array:
    """Return, for each element, the sum of `values` in its group."""
    return broadcast_groups(sum_by_group(values, groups), groups)


def count_by_group(groups: GroupReducer) -> Array:
    """Return the number of elements in each group, as floats."""
    return np.bincount(groups.group_codes, minlength=groups.group_count).astype(np.float64)


def nest_groups(inner: GroupReducer, outer: GroupReducer) -> GroupReducer:
    """Map each `inner` group to the `outer` group that contains it. Both group the same items."""
    outer_codes = np.zeros(inner.group_count, outer.group_codes.dtype)
    if outer.group_count > 1:
        outer_codes[inner.group_codes] = outer.group_codes
    return GroupReducer(outer_codes, outer.group_count)


def with_explicit_series(query: QuerySpec, keys: Sequence[Hashable]) -> QuerySpec:
    """Set `series` to what `keys` imply, so that regrouping leaves lags and scales unchanged."""
    if query.series is not None or not query.is_ordered:
        return query
    return copy.replace(query, series=query.get_series_keys(keys))


def name_auxiliaries(aggregates: Iterable[Formula]) -> dict[Formula, str]:
    """Assign an auxiliary name to each distinct aggregate expression."""
    distinct = dict.fromkeys(aggregates)
    return {aggregate: f"inference aggregate {index}" for index, aggregate in enumerate(distinct)}


def build_auxiliary_query(
    query: QuerySpec, keys: Sequence[Hashable], aggregates: Iterable[Formula]
) -> QuerySpec:
    """Return a query for only `aggregates` on the same models, with the series of `keys`."""
    auxiliaries = {name: aggregate for aggregate, name in name_auxiliaries(aggregates).items()}
    uses_series = any(node.op in TIME_WINDOWS for node in walk_nodes(auxiliaries.values()))
    return copy.replace(
        query,
        metrics={},
        auxiliaries=auxiliaries,
        series=query.get_series_keys(keys) if uses_series else None,
        average_over=None,
        average_weight=None,
    )


class ModelAggregates(NamedTuple):
    """The values of aggregate expressions, as arrays indexed by model and segment."""

    keys: Keys
    segment_count: int
    values: Mapping[Formula, Array]


def compute_aggregates(
    backend: Backend, query: QuerySpec, keys: Sequence[Hashable], aggregates: Sequence[Formula]
) -> ModelAggregates:
    """Evaluate lowered aggregate expressions over roles, for each model of a validated query."""
    auxiliary_query = build_auxiliary_query(query, keys, aggregates)
    scores = compute_scores(backend, auxiliary_query, keys, validate=False)
    values = {
        aggregate: np.array([outputs.auxiliaries[name] for outputs in scores.by_model])
        for aggregate, name in name_auxiliaries(aggregates).items()
    }
    return ModelAggregates(scores.keys, len(scores), values)
