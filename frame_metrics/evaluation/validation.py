"""Validation on every backend: of the columns before scoring, and of the rows after it."""

import copy
from collections.abc import Generator, Hashable, Sequence
from contextlib import contextmanager

from frame_metrics.backends.base import Backend
from frame_metrics.backends.key_matching import validate_key_types
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.time_conversion import validate_uniform_offsets
from frame_metrics.engines import Array
from frame_metrics.engines.array.dispatch import can_compile
from frame_metrics.errors import UnknownColumnError, build_non_numeric_error, format_value
from frame_metrics.evaluation.time_diagnostics import describe_time_violation
from frame_metrics.evaluation.time_validation import validate_comparable_times
from frame_metrics.formula.roles import TimeColumn
from frame_metrics.planning.column_names import ComputedKey, DerivedName, get_label, omit_none
from frame_metrics.planning.column_types import ColumnType, DTypeKind
from frame_metrics.planning.outputs import Outputs
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import Violation
from frame_metrics.planning.time_semantics import TimeViolation
from frame_metrics.planning.times import (
    validate_step,
    validate_time_column,
)


def validate_query(backend: Backend, query: QuerySpec, keys: Sequence[Hashable] = ()) -> QuerySpec:
    """Raise unless `backend` can score `query` by `keys`.

    Return the query with the machine epsilon of each column that is narrower than float64.
    """
    _validate_capabilities(backend, query)
    column_types = _validate_columns(
        backend, query, query.numeric_columns, query.get_required_columns(keys)
    )
    if backend.training_data is not None and query.training_value_columns:
        _validate_training_data(backend, backend.training_data, query, keys)
    if query.is_ordered:
        _validate_time_order(backend, query)
    epsilons = {
        name: column_type.epsilon
        for name, column_type in column_types.items()
        if column_type.epsilon and column_type.epsilon != query.epsilons.get(name)
    }
    return copy.replace(query, epsilons={**query.epsilons, **epsilons}) if epsilons else query


@contextmanager
def in_training_data(hint: str = "") -> Generator[None]:
    """Attribute an `UnknownColumnError` to the `train` frame."""
    try:
        yield
    except UnknownColumnError as error:
        raise UnknownColumnError(f"train lacks a required column: {error}{hint}") from None


def _validate_capabilities(backend: Backend, query: QuerySpec) -> None:
    if query.engine == "compiled" and not can_compile():
        raise ImportError(
            'engine="compiled" needs llvmlite and a system that allows executable memory; '
            'install llvmlite or use engine="auto"'
        )
    for name, metric in query.metrics.items():
        if operations := backend.find_unsupported_operations(metric.formula):
            raise ValueError(
                f"{name} does not run on {backend.name}, which lacks the operation "
                f"{min(operations)}; remove it from metrics"
            )
    if query.sum_to is not None:
        raise TypeError("this call takes no sum_to=; for a report, use totals= instead")


def _validate_columns(
    backend: Backend,
    query: QuerySpec,
    numeric_columns: Sequence[Hashable],
    all_columns: Sequence[Hashable],
) -> dict[Hashable, ColumnType]:
    """Return the type of each column. Raise for one that is absent or has the wrong type."""
    column_types = {name: backend.get_column_type(name) for name in all_columns}
    for name in numeric_columns:
        if isinstance(name, TimeColumn):
            continue
        # An object column is validated when it is read.
        column_type = column_types[name]
        if not column_type.is_numeric and column_type.kind is not DTypeKind.OBJECT:
            raise build_non_numeric_error(name, column_type.dtype)
    if query.order_by is not None and query.is_ordered:
        validate_time_column(query.order_by, column_types[query.order_by])
        validate_step(query.step, query.order_by, column_types[query.order_by])
    return column_types


def _validate_training_data(
    backend: Backend, training_data: Backend, query: QuerySpec, keys: Sequence[Hashable]
) -> None:
    series_keys = query.get_series_keys(keys)
    if query.series is None and not series_keys and query.order_by is None:
        raise ValueError(
            "train= needs series=, by= or order_by=, so that no scale spans two series; pass "
            "series=[] if there is only one"
        )
    for key in series_keys:
        if isinstance(key, DerivedName | ComputedKey):
            raise ValueError(
                f"the computed key {format_value(get_label(key))} is not a column of train; pass "
                "series=, the columns that identify a series, or series=[] if there is only one"
            )
    has_implicit_series = query.series is None and bool(series_keys)
    hint = "; without series=, each segment is a series" if has_implicit_series else ""
    with in_training_data(hint):
        _validate_columns(
            training_data, query, query.training_value_columns, query.get_training_columns(keys)
        )
    for key in series_keys:
        validate_key_types(key, backend.get_column_type(key), training_data.get_column_type(key))
    if query.order_by is not None:
        compared_column = query.order_by if query.cutoff is None else query.cutoff
        validate_comparable_times(backend, compared_column, training_data, query.order_by)


def _validate_time_order(backend: Backend, query: QuerySpec) -> None:
    if query.order_by is None and not backend.has_row_order:
        name = next(filter(query.needs_time_order, query.metrics))
        subject = backend.name
        if backend.is_streaming:
            subject += " after group_by or unique without maintain_order=True"
        raise ValueError(f"{name} needs order_by= on {subject}, whose rows have no order")
    if backend.validates_utc_offsets:
        return
    for time_column in omit_none(query.order_by, query.cutoff):
        _validate_utc_offsets(backend, time_column)
    if backend.training_data is not None and query.training_value_columns:
        _validate_utc_offsets(backend.training_data, query.order_by)


def _validate_utc_offsets(backend: Backend, name: Hashable) -> None:
    """Raise for time text of which only part has an offset. SQL would read the rest as UTC."""
    column_type = backend.get_column_type(name)
    if column_type.has_per_value_offsets and not column_type.is_categorical:
        texts = backend.get_distinct([name]).get_keys([name]).get_labels(name)
        validate_uniform_offsets(name, filter(None, texts))


def validate_rows(
    scores: ScoreTable, backend: Backend, query: QuerySpec, keys: Sequence[Hashable]
) -> None:
    """Raise for the first kind of violation that the auxiliary aggregates of `scores` count."""
    if not scores.by_model[0].auxiliaries:
        return
    for binding, outputs in zip(query.bindings, scores.by_model, strict=True):
        if row_count := _count_violations(outputs, Violation.INVALID_WEIGHT):
            raise ValueError(
                f"{row_count:,} weights in {format_value(binding.weight)} are negative or "
                "infinite; weights must be finite and at least zero"
            )
        if row_count := _count_violations(outputs, Violation.MISSING_VALUE):
            roles = query.semantics.get_required_roles(query.formulas.values())
            names = dict.fromkeys(format_value(binding.get_column(role.value)) for role in roles)
            raise ValueError(
                f"{row_count:,} rows have a missing value in {' or '.join(names)}; "
                'pass missing="drop" to exclude them'
            )
    if _has_violation(scores, Violation.DUPLICATE_ROW):
        raise ValueError(
            "a series repeats a time or has a missing time, which would make its totals wrong; "
            "series= and order_by= must identify each row"
        )
    _validate_times(scores, backend, query, keys)
    if _has_violation(scores, Violation.INVALID_AVERAGING_WEIGHT):
        raise ValueError(
            f"average_weight={format_value(query.average_weight)} is missing, negative or infinite "
            "for a group of average_over"
        )


def _validate_times(
    scores: ScoreTable, backend: Backend, query: QuerySpec, keys: Sequence[Hashable]
) -> None:
    """Raise for a violation in the time column, after a further scan that locates it."""
    if query.order_by is None:
        return
    for violation in TimeViolation:
        if _has_violation(scores, violation):
            raise ValueError(describe_time_violation(backend, query, keys, violation))
        if backend.training_data is not None and _has_violation(scores, violation.in_train):
            raise ValueError(
                describe_time_violation(
                    backend.training_data, query, keys, violation, in_train=True
                )
            )


def _count_violations(outputs: Outputs[Array], violation: str) -> int:
    return int(outputs.auxiliaries[violation].sum()) if violation in outputs.auxiliaries else 0


def _has_violation(scores: ScoreTable, violation: str) -> bool:
    return any(
        violation in outputs.auxiliaries and outputs.auxiliaries[violation].any()
        for outputs in scores.by_model
    )


class QueryValidator:
    """The `RowValidator` of one query, for a backend that scores it eagerly or on a worker."""

    def __init__(self, query: QuerySpec, keys: Sequence[Hashable]) -> None:
        self._query = query
        self._keys = keys

    def validate_rows(self, scores: ScoreTable, backend: Backend) -> None:
        validate_rows(scores, backend, self._query, self._keys)

    def validate_times(self, scores: ScoreTable, backend: Backend) -> None:
        _validate_times(scores, backend, self._query, self._keys)
