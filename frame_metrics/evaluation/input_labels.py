"""The meaning of the labels that come with values: the names of outputs, and a time index."""

import copy
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
lazy import pandas as pd

from frame_metrics.backends.column_values import is_expression
from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.evaluation.input_parsing import NewColumn, ParsedInput

type TimeIndex = pd.Index[Any]

# The values of `pd.Index.inferred_type` that are times.
_TIME_TYPES = frozenset(["datetime64", "datetime", "date", "period", "timedelta64"])


def align_outputs(parameter: str, actual: ParsedInput, other: ParsedInput) -> ParsedInput:
    """Return the columns of `other` in the order of the actuals that have the same labels.

    Columns without common labels are paired by position, as are column names and expressions,
    whose order the caller chose. Raise ValueError if only some of the labels contradict that.
    """
    output_count = len(actual.columns)
    if output_count < 2 or output_count != len(other.columns):
        return other
    if other.dict_keys is None and not all(map(_holds_values, other.columns)):
        return other
    actual_labels = _get_labels(actual)
    labels = _get_labels(other)
    index_by_label = {label: index for index, label in enumerate(labels)}
    if len(index_by_label) == output_count and index_by_label.keys() == set(actual_labels):
        order = [index_by_label[label] for label in actual_labels]
        columns = [other.columns[index] for index in order]
        dict_keys = None if other.dict_keys is None else [other.dict_keys[index] for index in order]
        return copy.replace(other, columns=columns, dict_keys=dict_keys)
    if list(range(output_count)) in (labels, actual_labels):  # pandas' default column labels
        return other
    for actual_label, label in zip(actual_labels, labels, strict=True):
        # A repeated label, such as the name that several Series inherited, identifies no output.
        if label is None or label == actual_label or label not in actual_labels:
            continue
        if labels.count(label) == 1:
            raise ValueError(
                f"the column {format_value(label)} of {parameter} is at the position of the actual "
                f"{format_value(actual_label)}; give both the same column names to pair them by "
                "name, or use .to_numpy() to pair them by position"
            )
    return other


def _holds_values(column: Hashable | NewColumn) -> bool:
    return isinstance(column, NewColumn) and not is_expression(column.values)


def _get_labels(parsed: ParsedInput) -> list[Hashable]:
    return [column.label if isinstance(column, NewColumn) else column for column in parsed.columns]


def find_time_index(columns: Iterable[object]) -> TimeIndex | None:
    """Return the times of the first pandas Series whose index has exactly one level of times."""
    for values in columns:
        if not isinstance(values, pd.Series):
            continue
        index = values.index
        levels = index.levels if isinstance(index, pd.MultiIndex) else [index]
        time_levels = [
            number for number, level in enumerate(levels) if level.inferred_type in _TIME_TYPES
        ]
        if len(time_levels) == 1:
            times = index.get_level_values(time_levels[0])
            # Polars has no dtype for periods.
            return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
    return None


def rank_times(times: TimeIndex) -> Array:
    """Return the dense rank of each time from 0, or NaN for a missing time."""
    ranks, _ = pd.factorize(times, sort=True)
    return np.where(ranks < 0, np.nan, ranks)
