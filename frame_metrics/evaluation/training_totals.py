"""Conditions on training data for its totals to give a correct scale. Both scan it eagerly."""

import copy
from collections.abc import Hashable, Sequence

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.engines import Array
from frame_metrics.evaluation.time_diagnostics import describe_time_violation
from frame_metrics.evaluation.time_validation import (
    has_utc_offsets,
    validate_comparable_times,
    validate_training_time_zones,
)
from frame_metrics.formula import Formula
from frame_metrics.formula.graph import apply_operation, is_present, where
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import TimeColumn, make_column_node
from frame_metrics.planning.column_names import MISSING_CODE, DerivedName
from frame_metrics.planning.column_types import DTypeKind
from frame_metrics.planning.computed_keys import PeriodKey
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows
from frame_metrics.planning.time_semantics import AMBIGUOUS_TIME, TimeViolation
from frame_metrics.planning.times import Period, validate_date_column

_TIME_COLUMN = DerivedName("time", None)
_MICROSECONDS_PER_MINUTE = 60 * 10**6


def validate_unique_times(training_data: Backend, query: QuerySpec) -> None:
    """Raise if a training series has a repeated or missing time, which summing would hide."""
    if query.series is None or query.order_by is None:
        return
    series_keys = query.get_series_keys([])
    if not all(map(training_data.has_column, [*series_keys, query.order_by])):
        return  # The training data is summed already.
    [row_count] = query.bindings[0].bind_formulas([count_rows(AMBIGUOUS_TIME > 0)])
    aggregates = training_data.aggregate_columns(
        {"rows": row_count}, series=series_keys, order_by=query.order_by
    )
    if aggregates.values["rows"].any():
        raise ValueError(
            describe_time_violation(
                training_data, query, [], TimeViolation.AMBIGUOUS, in_train=True
            )
        )


def build_complete_period_filters(
    backend: Backend, training_data: Backend, keys: Sequence[Hashable]
) -> list[Formula]:
    """Return row filters that exclude a partial first or last period of the training data.

    Raise if the scored rows hold the rest of such a period.
    """
    filters = []
    for key in keys:
        if not isinstance(key, PeriodKey):
            continue
        validate_date_column(key.column, training_data.get_column_type(key.column), "a period")
        if key.clock is None:
            validate_training_time_zones(backend, training_data, key.column)
        else:
            validate_comparable_times(backend, key.column, training_data, key.column)
        period = key.period
        for number in _find_partial_periods(_get_distinct_times(training_data, key), period):
            if number in period.compute_numbers(_get_distinct_times(backend, key)):
                raise ValueError(
                    f"train and the scored rows share the period of {key.every} from "
                    f"{key.to_values(np.array([number]))[0]}; split them where a period starts"
                )
            filters.append(~(key.code_expression == number))
    return filters


def _get_distinct_times(backend: Backend, key: PeriodKey) -> Array:
    """Return the ascending starts of the hours that have rows, on the time scale of `key`.

    For a period of hours, return the minutes instead.
    """
    if key.period.unit == "hour" and _follows_instant(backend, key):
        instants = make_column_node(TimeColumn(key.column, "instant"))
        minutes = apply_operation(Op.FLOOR, instants / _MICROSECONDS_PER_MINUTE)
        codes = where(is_present(instants), minutes, MISSING_CODE)
        return _get_distinct_codes(backend, codes).astype("datetime64[m]")
    hour_key = copy.replace(key, every="1h")
    return hour_key.period.compute_starts(_get_distinct_codes(backend, hour_key.code_expression))


def _follows_instant(backend: Backend, key: PeriodKey) -> bool:
    """Return whether the periods of `key` are on the time scale of its column's instants."""
    column_type = backend.get_column_type(key.column)
    if column_type.is_ordered_categorical:  # Its instants are the indices of its categories.
        return False
    if key.clock is not None:
        return True
    return not (column_type.kind is DTypeKind.DATETIME_TZ or has_utc_offsets(backend, key.column))


def _get_distinct_codes(backend: Backend, expression: Formula) -> Array:
    backend = backend.with_computed_keys({_TIME_COLUMN: expression})
    codes = backend.get_distinct([_TIME_COLUMN]).to_numpy(_TIME_COLUMN)
    return np.asarray(codes[codes < MISSING_CODE], np.int64)


def _find_partial_periods(times: Array, period: Period) -> list[int]:
    """Return the numbers of the first and the last period, of those two that are partial.

    A period is partial if it has fewer distinct times than any inner period, and one more time
    at the smallest observed spacing would still fall within it.
    """
    numbers, time_counts = np.unique(period.compute_numbers(times), return_counts=True)
    if len(numbers) < 2:
        return []
    full_count = time_counts[1:-1].min() if len(numbers) > 2 else time_counts.max()
    spacing = np.diff(times).min()
    adjacent_numbers = period.compute_numbers(np.array([times[0] - spacing, times[-1] + spacing]))
    return [
        int(numbers[end])
        for end in (0, -1)
        if time_counts[end] < full_count and adjacent_numbers[end] == numbers[end]
    ]
