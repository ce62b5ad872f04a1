"""The `model` option: predictions in long form are pivoted to one column for each model."""

import copy
from collections.abc import Hashable, Sequence

from frame_metrics.backends.base import Backend
from frame_metrics.errors import format_value, require_distinct
from frame_metrics.formula import Formula
from frame_metrics.formula.graph import is_present
from frame_metrics.formula.roles import (
    ACTUAL,
    find_role_nodes,
    format_pivoted_name,
    make_column_node,
)
from frame_metrics.planning.column_names import (
    get_source_columns,
    get_stored_columns,
    is_name_or_computed_key,
    to_list,
)
from frame_metrics.planning.pivot import AMBIGUOUS_PAIRING_COLUMN, ModelPivot, PivotSource
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows

MAX_MODELS = 1000


class AmbiguousPairingError(ValueError):
    """The rows of different models in a long frame cannot be matched."""


def pivot_models(
    backend: Backend, query: QuerySpec, extra_keys: Sequence[object], compares_models: bool
) -> tuple[Backend, QuerySpec]:
    """Return the backend and the query in wide form. See `pipeline.prepare_rows`."""
    if backend.is_grouped:
        raise TypeError("model= is not supported on a groupby; pass by= to the frame's accessor")
    if len(query.bindings) > 1:
        raise TypeError("with model=, actual and predicted must each name one column")
    [binding] = query.bindings
    models = _find_models(backend, query.model)
    model_names = list(map(str, models))

    # A column option of a metric, such as `lower=`, names either a model or a long column.
    roles = find_role_nodes(metric.formula for metric in query.metrics.values())
    option_columns = {role.value.name for role in roles if role.value.name is not None}
    pivoted_columns = option_columns - set(model_names)
    compares_models = compares_models or not option_columns.isdisjoint(model_names)
    wide_columns = {str(model): PivotSource(binding.predicted, model) for model in models}
    for column in pivoted_columns:
        is_statistic = column in query.pivoted_columns
        source = format_pivoted_name(column, binding.predicted) if is_statistic else column
        for model in models:
            wide_columns[format_pivoted_name(column, str(model))] = PivotSource(source, model)
    wide_query = copy.replace(
        query,
        actual=binding.actual,
        predicted=model_names,
        model=None,
        pivoted_columns=frozenset(pivoted_columns),
    )

    keys = flatten_keys([*backend.normalize_names(list(extra_keys)), query.sum_to], "model=")
    used_columns = get_stored_columns(
        get_source_columns([*wide_query.get_required_columns(), *keys])
    )
    shared_columns = [name for name in used_columns if name not in wide_columns]
    if query.model in shared_columns or binding.predicted in shared_columns:
        raise ValueError(
            f"model={format_value(query.model)} and predicted={format_value(binding.predicted)} "
            "cannot be keys too, because the result has separate rows for each model"
        )
    reserved_names = {binding.actual, query.weight, query.average_weight, *query.key_columns, *keys}
    require_distinct(
        [*model_names, *reserved_names], "a model is named {}, as another column is; rename one"
    )

    pivot = ModelPivot(
        query.model, shared_columns, wide_columns, compares_models, backend.has_row_order
    )
    wide_backend = backend.pivot_models(pivot)
    if compares_models:
        validate_pairing(wide_backend, wide_query)
    return wide_backend.with_training_backend(backend.training_data), wide_query


def validate_pairing(backend: Backend, query: QuerySpec) -> None:
    """Raise if the pivot had to pair rows of different models arbitrarily."""
    if _has_ambiguous_rows(backend, query, is_present(ACTUAL)):
        raise AmbiguousPairingError(
            "with model=, it is ambiguous which rows of two models to compare; pass the columns "
            "that identify a row as series= and order_by="
        )


def has_unambiguous_pairing(backend: Backend, query: QuerySpec) -> bool:
    """Return whether the set of rows that every model predicted is well defined.

    It is not if one model lacks a row whose pairing is arbitrary.
    """
    if not backend.has_column(AMBIGUOUS_PAIRING_COLUMN):
        return True
    shared_query = query.with_shared_rows()
    is_incomplete = is_present(ACTUAL) & ~shared_query.semantics.build_complete_filter()
    return not _has_ambiguous_rows(backend, shared_query, is_incomplete)


def _has_ambiguous_rows(backend: Backend, query: QuerySpec, row_filter: Formula) -> bool:
    """Return whether any row that satisfies `row_filter`, over roles, was paired arbitrarily."""
    if len(query.models) == 1:
        return False
    [bound_filter] = query.bindings[0].bind_formulas([row_filter])
    row_count = count_rows(bound_filter & (make_column_node(AMBIGUOUS_PAIRING_COLUMN) > 0))
    return bool(backend.aggregate_columns({"rows": row_count}).values["rows"].any())


def _find_models(backend: Backend, model_column: Hashable) -> list[object]:
    distinct = backend.get_distinct([model_column], MAX_MODELS)
    models = distinct.get_keys([model_column]).get_labels(model_column)
    if None in models or not models:
        raise ValueError(
            f"model={format_value(model_column)} must name a model in every row, and the frame "
            "must have at least one row"
        )
    return models


def flatten_keys(arguments: Sequence[object], input_form: str) -> list[Hashable]:
    """Return the keys in `arguments`, each of which is None, one key or a list of keys."""
    keys: list[Hashable] = []
    for argument in arguments:
        keys += to_list(argument) if isinstance(argument, list | tuple | None) else [argument]
    if not all(map(is_name_or_computed_key, keys)):
        raise TypeError(
            f"with {input_form}, keys must be names of columns, fm.period, fm.bins or fm.horizon"
        )
    return keys
