"""The preparation pipeline, which turns a backend and a query into something that can be scored.

The steps are, in order:

1. pivot predictions in long form (`model`);
2. sum the rows to totals (`sum_to`);
3. add the computed keys of `average_over`;
4. add a column for each key in `by`;
5. validate the columns.

A step that is done, or that the query does not ask for, is skipped. So callers need not know the
order, and may prepare the same backend again with another query or other keys.
"""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

from frame_metrics.backends.base import Backend
from frame_metrics.backends.layout import ResultLayout
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.evaluation.key_resolution import resolve_keys
from frame_metrics.evaluation.pivot import pivot_models
from frame_metrics.evaluation.preaggregation import PreAggregation, SubtotalsBackend
from frame_metrics.evaluation.training_totals import (
    build_complete_period_filters,
    validate_unique_times,
)
from frame_metrics.evaluation.validation import QueryValidator, in_training_data, validate_query
from frame_metrics.planning.column_names import ComputedKey, to_list, validate_output_names
from frame_metrics.planning.query import QueryOptions, QuerySpec
from frame_metrics.planning.semantics import count_rows
lazy from frame_metrics.backends.pandas.windows import RollingBackend


class PreparedQuery(NamedTuple):
    """A validated query, the backend that it applies to, and the names of its key columns."""

    backend: Backend
    query: QuerySpec
    keys: list[Hashable]


def prepare_query(backend: Backend, query: QuerySpec, by: object = None) -> PreparedQuery:
    """Run every step of the pipeline. `by` is the user's argument, in any supported form."""
    backend, query, keys = _reshape_and_add_keys(backend, query, by)
    return PreparedQuery(backend, validate_query(backend, query, keys), keys)


def compute_result(backend: Backend, query: QuerySpec, by: object, layout: ResultLayout) -> Any:
    """Prepare and score a query. The result has the frame's own type, and is lazy if that is."""
    if backend.is_rolling:
        return _compute_rolling_result(cast("RollingBackend", backend), query, by, layout)
    backend, query, keys = _reshape_and_add_keys(backend, query, by)
    return _validate_and_compute(backend, query, keys, layout)


def prepare_rows(
    backend: Backend,
    query: QuerySpec,
    extra_keys: Sequence[object] = (),
    *,
    compares_models: bool = False,
) -> tuple[Backend, QuerySpec]:
    """Run the steps that do not depend on `by`, after which the query lists its models.

    A pivot keeps only the query's columns and those of `extra_keys`. With `compares_models`, it
    raises unless the rows of different models can be paired.
    """
    if query.model is not None:
        backend, query = pivot_models(backend, query, extra_keys, compares_models)
    if query.sum_to is not None:
        return backend, query
    return _add_averaging_keys(backend, query)


def _add_averaging_keys(backend: Backend, query: QuerySpec) -> tuple[Backend, QuerySpec]:
    if query.average_over is None:
        return backend, query
    averaging_keys = to_list(query.average_over)
    if all(backend.has_column(key) for key in averaging_keys if isinstance(key, ComputedKey)):
        return backend, query
    backend, averaging_keys = add_keys(backend, averaging_keys, query)
    return backend, copy.replace(query, average_over=averaging_keys)


def add_keys(
    backend: Backend, by: object, options: QueryOptions | None = None
) -> tuple[Backend, list[Hashable]]:
    """Return a backend with a column for each key in `by`, and the names of those columns.

    `options` supplies the time columns and the step of a horizon key.
    """
    if backend.is_rolling:
        raise TypeError(
            f"{backend.name} give no intervals, comparisons or margins; use resample for those"
        )
    backend, keys = backend.resolve_native_keys(by)
    if not any(isinstance(key, ComputedKey) for key in keys):
        return backend, keys
    keys = resolve_keys(keys, backend, options or QueryOptions())
    new_keys: dict[Hashable, Any] = {
        key: key.code_expression
        for key in keys
        if isinstance(key, ComputedKey) and not backend.has_column(key)
    }
    return backend.with_computed_keys(new_keys), keys


def _reshape_and_add_keys(
    backend: Backend, query: QuerySpec, by: object
) -> tuple[Backend, QuerySpec, list[Hashable]]:
    backend, query = prepare_rows(backend, query, [by])
    if query.sum_to is not None:
        backend, query, by = _sum_to_totals(backend, query, by)
        backend, query = _add_averaging_keys(backend, query)
    backend, keys = add_keys(backend, by, query)
    return backend, query, keys


def _validate_and_compute(
    backend: Backend, query: QuerySpec, keys: list[Hashable], layout: ResultLayout
) -> Any:
    validate_output_names(keys, layout.column_names)
    query = validate_query(backend, query, keys)
    return backend.compute_result(query.to_aggregation(keys), layout, QueryValidator(query, keys))


def _sum_to_totals(
    backend: Backend, query: QuerySpec, by: object
) -> tuple[Backend, QuerySpec, object]:
    """Return the totals, as lazy as `backend` is, and the query and `by` that apply to them."""
    if backend.is_grouped:
        raise TypeError("sum_to= is not supported on a groupby; pass by= to the frame's accessor")
    # Totals are float64, but keep the rounding margin of the columns that were summed.
    epsilons = {
        name: backend.get_column_type(name).epsilon
        for name in query.numeric_columns
        if backend.has_column(name)
    }
    pre_aggregation = PreAggregation(copy.replace(query, epsilons={**query.epsilons, **epsilons}))
    if isinstance(backend, SubtotalsBackend):
        totals = _roll_up_subtotals(backend, pre_aggregation)
    else:
        totals = _sum_rows(backend, query, pre_aggregation)
    return totals, pre_aggregation.build_totals_query(), pre_aggregation.translate_keys(by)


def _roll_up_subtotals(subtotals: SubtotalsBackend, pre_aggregation: PreAggregation) -> Backend:
    _, layout = pre_aggregation.build_row_query()
    keys = pre_aggregation.keys
    validate_output_names(keys, layout.column_names)
    backend, _ = add_keys(subtotals, [key for key in keys if not subtotals.has_column(key)])
    return cast(SubtotalsBackend, backend).roll_up(keys, layout)


def _sum_rows(backend: Backend, query: QuerySpec, pre_aggregation: PreAggregation) -> Backend:
    """Return the totals of the rows, with the totals of the training data if a metric reads it."""
    row_query, layout = pre_aggregation.build_row_query()
    backend, keys = add_keys(backend, pre_aggregation.keys, query)
    validate_output_names(pre_aggregation.keys, layout.column_names)
    totals = backend.wrap_frame(_validate_and_compute(backend, row_query, keys, layout))
    training_data = backend.training_data
    if training_data is None or not query.training_value_columns:
        return totals
    # The resolved keys are reused, so that bins keep the edges of the scored rows.
    training_keys = [
        resolved_key
        for resolved_key, key in zip(keys, pre_aggregation.keys, strict=True)
        if key in pre_aggregation.training_keys
    ]
    with in_training_data():
        validate_unique_times(training_data, query)
        filters = build_complete_period_filters(backend, training_data, training_keys)
        training_query, layout = pre_aggregation.build_training_query(filters)
        training_totals = compute_result(training_data, training_query, training_keys, layout)
    return totals.with_training_data(training_totals)


def _compute_rolling_result(
    backend: RollingBackend, query: QuerySpec, by: object, layout: ResultLayout
) -> Any:
    backend, keys = backend.resolve_native_keys(by)
    if query.averaging_keys:
        raise TypeError("windows take no average_over=")
    query = validate_query(backend, query, keys)
    if query.plan.named_outputs.auxiliaries:
        # Violations are counted over the whole frame, where no row occurs twice.
        compute_scores(backend, query, keys)
    count_names = {name: f"complete rows {index}" for index, name in enumerate(query.formulas)}
    counts = {
        count_names[name]: count_rows(query.semantics.build_complete_filter([formula]))
        for name, formula in query.formulas.items()
    }
    aggregation = copy.replace(query, auxiliaries=counts).to_aggregation(keys)
    return backend.compute_window_result(aggregation, layout, count_names)
