"""Columns that hold a list of samples in each row, and their statistics as numeric columns."""

import threading
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, override

import numpy as np
import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from frame_metrics.backends.frame import Frame
from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import Column, LazyColumn, materialize_column
from frame_metrics.engines.array.samples import reduce_samples
from frame_metrics.engines.threads import map_blocks
from frame_metrics.errors import build_non_numeric_error
from frame_metrics.planning.column_types import ColumnType
from frame_metrics.planning.forecasts import ForecastReduction

_FLOAT64 = ColumnType.from_dtype(np.dtype(np.float64))


class ForecastFrame(Frame):
    """`source` with numeric columns added or replaced. They become series only on request."""

    def __init__(self, source: Frame, columns: Mapping[Hashable, Column]) -> None:
        def find_column(name: Hashable) -> Any:
            if name not in columns:
                return source.get_column(name)
            return source.adapter.create_series(materialize_column(columns[name]))

        super().__init__(source.adapter, source.row_count, find_column)
        self.training_data = source.training_data
        self._source = source
        self._statistic_names = frozenset(columns)
        self._numeric_columns.update(columns)

    @override
    def has_loaded_column(self, name: Hashable) -> bool:
        is_added = name in self._statistic_names or super().has_loaded_column(name)
        return is_added or self._source.has_loaded_column(name)

    @override
    def get_column_type(self, name: Hashable) -> ColumnType:
        return _FLOAT64 if name in self._statistic_names else super().get_column_type(name)


def reduce_sample_lists(frame: Frame, reduction: ForecastReduction) -> ForecastFrame:
    """Return `frame` with the statistics of its lists of samples. The rows do not change."""
    columns: dict[Hashable, Column] = {}
    for column in reduction.value_columns:
        statistics = reduction.get_statistics(column)
        reducer = _BlockReducer(frame, reduction, column)
        # A score of the samples themselves reads them once, so its statistics need not be stored.
        # Quantiles besides the median are for reports and plots, which scan the rows repeatedly.
        if any(statistic.level not in (None, 0.5) for statistic in statistics.values()):
            columns |= dict(zip(statistics, reducer.reduce_all_rows(), strict=True))
            continue
        for index, name in enumerate(statistics):
            columns[name] = LazyColumn(frame.row_count, partial(reducer.read_statistic, index))
    return ForecastFrame(frame, columns)


class _BlockReducer:
    """Computes all statistics of a block of rows at once, and keeps each thread's last block."""

    def __init__(self, frame: Frame, reduction: ForecastReduction, column: Hashable) -> None:
        self._name = column
        self._series = frame.get_column(column)
        self._actual = frame.get_numeric_column(reduction.actuals[column])
        self._statistics = list(reduction.get_statistics(column).values())
        self._engine = reduction.engine
        self._last_blocks: dict[int, tuple[slice, Array]] = {}

    def read_statistic(self, index: int, rows: slice) -> Array:
        thread = threading.get_ident()
        last_block = self._last_blocks.get(thread)
        if last_block is None or last_block[0] != rows:
            last_block = self._last_blocks[thread] = rows, self._reduce_block(rows)
        return np.asarray(last_block[1][index])

    def reduce_all_rows(self) -> Array:
        result = np.empty((len(self._statistics), len(self._series)))

        def store_block(rows: slice) -> None:
            result[:, rows] = self._reduce_block(rows)

        map_blocks(store_block, len(self._series))
        return result

    def _reduce_block(self, rows: slice) -> Array:
        actual = np.asarray(self._actual[rows], np.float64)
        lists = self._read_lists(rows)
        if pa.types.is_null(lists.type):
            return np.full((len(self._statistics), len(actual)), np.nan)

        def read_samples(forecasts: slice) -> Array:
            samples = pc.list_flatten(lists[forecasts])
            return np.asarray(samples.cast(pa.float64(), safe=False))

        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        return reduce_samples(read_samples, lengths, actual, self._statistics, self._engine)

    def _read_lists(self, rows: slice) -> Any:
        """Return `rows` as an Arrow array of lists of numbers, or of nulls."""
        if isinstance(self._series, pl.Series):
            lists = self._series[rows].to_arrow()
        else:
            try:
                lists = pa.array(self._series.iloc[rows], from_pandas=True)
            except pa.ArrowException:
                raise build_non_numeric_error(self._name, "lists mixed with other values") from None
        item_type = getattr(lists.type, "value_type", lists.type)
        if not ColumnType.from_dtype(item_type).is_numeric:
            raise build_non_numeric_error(self._name, lists.type)
        return lists
