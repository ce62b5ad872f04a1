"""Labeled segment keys, which make a score table independent of the input's library."""

import datetime as dt
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from frame_metrics.backends.frame import Keys
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import materialize_column
from frame_metrics.evaluation.labels import (
    ALL_SEGMENT,
    KEY_SEPARATOR,
    MISSING_LABEL,
    OVERALL_DIMENSION,
    format_dimension_name,
    format_distinct_keys,
    format_key,
)
from frame_metrics.planning.column_names import get_label
from frame_metrics.planning.computed_keys import BinsKey, PeriodKey
from frame_metrics.planning.times import Period

BINS_SUFFIX = " (bins)"


class KeyColumn(NamedTuple):
    """One key of a dimension, with its typed value in each segment.

    A value is None if the key is missing, a `Bin` for a binned column, the start of the period for
    periods of length `every`, and otherwise the column's own value. `name` is the key's title
    without the suffix for bins. `is_ordered` is true for bins and ordered categories.
    """

    name: str
    values: Sequence[object]
    every: str | None = None
    is_ordered: bool = False

    def format_label(self, index: int) -> str:
        """Format the value of the segment at `index`."""
        value = self.values[index]
        if self.every is not None and Period.parse(self.every).unit == "hour":
            return format_hour(value)
        return format_key(value)


@dataclass(frozen=True, eq=False)
class SegmentIndex:
    """The segments of one dimension: a unique label for each, and their typed keys.

    `columns` is empty if the dimension has no keys, and None if only the labels are known, as in
    a JSON file without typed keys. `totals` are the titles of the keys that rows were summed to.
    """

    dimension: str
    labels: Sequence[str]
    is_time: bool = False
    columns: Sequence[KeyColumn] | None = None
    totals: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_unsegmented(self) -> bool:
        """Whether the dimension has no keys, so that its one segment has all the data."""
        if self.columns is None:
            return self.dimension == OVERALL_DIMENSION
        return not self.columns

    def take(self, indices: Array, /) -> Self:
        labels = [self.labels[index] for index in indices]
        if self.columns is None:
            return replace(self, labels=labels)
        columns = [
            column._replace(values=[column.values[index] for index in indices])
            for column in self.columns
        ]
        return replace(self, labels=labels, columns=columns)


type DimensionScores = ScoreTable[SegmentIndex]


def find_dimension(tables: Iterable[DimensionScores], name: str) -> DimensionScores | None:
    return next((table for table in tables if table.keys.dimension == name), None)


def label_scores(
    scores: ScoreTable,
    models: Iterable[Hashable],
    dimension: str = "",
    *,
    is_time: bool = False,
    totals: tuple[str, ...] = (),
) -> DimensionScores:
    """Replace the keys of a backend's score table with labeled keys. No array is copied."""
    labels, columns = _decode_keys(scores.keys)
    index = SegmentIndex(dimension, labels, is_time, columns, totals)
    return ScoreTable(index, scores.by_model, list(map(str, models)))


def format_segment_labels(keys: Keys) -> list[str]:
    """Label each row of `keys`, which must be distinct."""
    labels, _ = _decode_keys(keys)
    return labels


def format_key_column(keys: Keys, name: Hashable) -> list[str]:
    """Label each row's value of the key `name`. Values may repeat."""
    labels, _ = _decode_repeated_values(keys, name)
    return labels


def format_key_title(key: Hashable) -> str:
    """Format a column or computed key as it appears in the name of a dimension."""
    name = _format_key_name(key)
    return name + BINS_SUFFIX if isinstance(key, BinsKey) else name


def _format_key_name(key: Hashable) -> str:
    name = format_dimension_name([get_label(key)])
    return f"{name} ({key.every})" if isinstance(key, PeriodKey) else name


def format_hour(start: object) -> str:
    """Format the start of a period of hours, with its UTC offset if it has one."""
    return start.isoformat(" ", "minutes") if isinstance(start, dt.datetime) else MISSING_LABEL


def _decode_keys(keys: Keys) -> tuple[list[str], list[KeyColumn]]:
    """Return the label of each distinct row of `keys`, and the typed values of each key."""
    if not keys.columns:
        return [ALL_SEGMENT], []
    decode = _decode_distinct_values if len(keys.columns) == 1 else _decode_repeated_values
    label_columns = []
    key_columns = []
    for key, series in keys.columns.items():
        labels, values = decode(keys, key)
        label_columns.append(labels)
        every = key.every if isinstance(key, PeriodKey) else None
        is_ordered = (
            isinstance(key, BinsKey) or keys.adapter.get_column_type(series).is_ordered_categorical
        )
        key_columns.append(KeyColumn(_format_key_name(key), values, every, is_ordered))
    if len(label_columns) == 1:
        return label_columns[0], key_columns
    return list(map(KEY_SEPARATOR.join, zip(*label_columns, strict=True))), key_columns


def _decode_distinct_values(keys: Keys, key: Hashable) -> tuple[list[str], Sequence[object]]:
    """Return the labels and the typed values of `key`, the only column of `keys`."""
    if isinstance(key, PeriodKey) and key.period.unit == "hour":
        starts = key.to_values(np.asarray(keys.columns[key].to_numpy(), np.int64))
        return list(map(format_hour, starts)), starts
    values = keys.decode().get_labels(key)
    labels = format_distinct_keys(values)
    if isinstance(key, BinsKey):
        return labels, key.to_values(np.asarray(keys.columns[key].to_numpy(), np.int64))
    return labels, values


def _decode_repeated_values(keys: Keys, key: Hashable) -> tuple[list[str], Sequence[object]]:
    """Decode each distinct value of `key` once, and broadcast the results to the rows."""
    distinct, codes = keys.adapter.factorize(keys.columns[key])
    indices = materialize_column(codes, np.intp)
    labels, values = (
        np.fromiter(items, object, len(items))[indices].tolist()
        for items in _decode_distinct_values(Keys(keys.adapter, {key: distinct}), key)
    )
    return labels, values
