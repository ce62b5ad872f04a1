"""Builds the SQL text of a call without a connection, for `frame-metrics sql`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import ibis

from frame_metrics.api.pipeline import MetricSelection, prepare_call, select_metrics
from frame_metrics.backends.sql.ibis import IbisBackend
from frame_metrics.errors import format_unknown_name
from frame_metrics.evaluation.layouts import LongLayout
from frame_metrics.evaluation.pipeline import compute_result, prepare_query
from frame_metrics.metrics.registry import MetricsLike
from frame_metrics.planning.column_names import omit_none
from frame_metrics.planning.computed_keys import BinsKey, HorizonKey, PeriodKey
from frame_metrics.planning.query import QuerySpec, plan_metric
from frame_metrics.rendering.sql_text import SOURCE_PLACEHOLDER, render_aggregates, render_query


def build_sql(
    database: str,
    source: str,
    actual: str,
    predicted: Sequence[str],
    *,
    metric_groups: Sequence[MetricsLike],
    by: Sequence[Hashable],
    options: Mapping[str, Any],
    column_types: Mapping[str, str],
    as_sums: bool,
) -> str:
    """Return the query of `evaluate` on the table `source`, or with `as_sums` that of its sums."""
    selection = MetricSelection(metric_groups, allows_lags=options.get("order_by") is not None)
    metrics = select_metrics(selection, options, has_train=False)
    table = _create_table(QuerySpec(actual, predicted, metrics, **options), by, column_types)
    backend, query = prepare_call(table, actual, predicted, selection, options, by)
    assert isinstance(backend, IbisBackend)
    backend = backend.with_database(database)
    if not as_sums:
        scores = compute_result(backend, query, by, LongLayout(query))
        return render_query(scores, database, source, [])

    _validate_additive(query)
    prepared = prepare_query(backend, query, by)
    assert isinstance(prepared.backend, IbisBackend)
    sums, rolled_up = prepared.backend.compute_sums(prepared.query, prepared.keys)
    comments = ['Each metric of any set of these rows that has one value of "predicted":']
    comments += [f"{name} = {sql}" for name, sql in render_aggregates(rolled_up, database).items()]
    return render_query(sums, database, source, comments)


def _validate_additive(query: QuerySpec) -> None:
    if query.averaging_keys:
        raise ValueError("--sums cannot be combined with --average-over; omit one of them")
    for name, metric in query.metrics.items():
        plan = plan_metric(metric)
        if not plan.is_mergeable or plan.time_windows:
            raise ValueError(
                f"{name} cannot be rolled up from sums, because it needs the rows; remove it from "
                "the metrics, or omit --sums"
            )


def _create_table(
    query: QuerySpec, by: Sequence[Hashable], column_types: Mapping[str, str]
) -> ibis.Table:
    """Return an unbound table with the query's columns.

    Unless its type is given, a number or a time is cast explicitly, and a key is left as it is.
    """
    keys = [*by, *query.averaging_keys]
    numbers = [*query.numeric_columns, *(key.column for key in keys if isinstance(key, BinsKey))]
    times = [key.column for key in keys if isinstance(key, PeriodKey)]
    times += omit_none(query.order_by, query.cutoff)
    labels = [key for key in keys if not isinstance(key, BinsKey | PeriodKey | HorizonKey)]
    names = query.get_required_columns([*labels, *numbers, *times])
    schema = {name: ibis.expr.datatypes.unknown for name in names if isinstance(name, str)}
    if unknown_names := column_types.keys() - schema.keys():
        raise ValueError(f"--type: {format_unknown_name('column', min(unknown_names), schema)}")
    casts = dict.fromkeys(numbers, "float64") | dict.fromkeys(times, "timestamp")
    casts = {name: casts[name] for name in schema if name in casts and name not in column_types}
    table = ibis.table(schema | dict(column_types), SOURCE_PLACEHOLDER)
    return table.cast(casts) if casts else table
