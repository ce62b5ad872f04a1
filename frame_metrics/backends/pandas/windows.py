"""Backends for pandas' `rolling`, `expanding` and `resample`."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from frame_metrics.backends.base import RowValidator
from frame_metrics.backends.frame import Keys
from frame_metrics.backends.layout import ResultLayout
from frame_metrics.backends.memory.backend import KeyValues
from frame_metrics.backends.memory.windows import Windows, score_windows
from frame_metrics.backends.pandas import compat
from frame_metrics.backends.pandas.adapter import PANDAS
from frame_metrics.backends.pandas.groupby import GroupedBackend, get_group_keys, reindex_scores
from frame_metrics.backends.pandas.window_bounds import compute_windows
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.planning.aggregation import Aggregation
from frame_metrics.planning.column_names import DerivedName, validate_output_names
from frame_metrics.planning.outputs import ValueName


def create_window_backend(window: Any, table: pd.DataFrame | None = None) -> GroupedBackend:
    """Return the backend for a `Rolling`, `Expanding` or `Resampler` object.

    `table` replaces the window's own frame or Series, and has the same rows.
    """
    if isinstance(window, pd.api.typing.Resampler):
        return ResampleBackend(window, table)
    return RollingBackend(window, compat.get_frame(window) if table is None else table)


class RollingBackend(GroupedBackend):
    """Rolling or expanding windows. A result has the index that pandas gives its own results."""

    name = "rolling or expanding windows"
    is_rolling = True

    def __init__(self, window: Any, table: pd.DataFrame) -> None:
        super().__init__(table, compat.get_grouping(window))
        self._window = window

    def resolve_native_keys(self, by: object) -> tuple[Self, list[Hashable]]:
        """Add the keys of the groupby, which pandas has removed from the frame."""
        if by is not None:
            raise TypeError("windows take no by=; use df.groupby(...).rolling(...)")
        columns = {
            DerivedName(index, None) if key.label is None else key.label: key.values
            for index, key in enumerate(get_group_keys(self._grouping))
        }
        return self._with_series(columns), list(columns)

    def compute_window_result(
        self,
        aggregation: Aggregation,
        layout: ResultLayout,
        count_names: Mapping[ValueName, str],
    ) -> pd.DataFrame | pd.Series[float]:
        """Score each window. See `score_windows` for `count_names`."""
        windows = compute_windows(self._window, self._grouping, self.frame.row_count)
        with_counts = not layout.is_single_metric
        by_model = score_windows(self.frame, aggregation, windows, count_names, with_counts)
        index = self._build_index(windows)
        result: pd.DataFrame | pd.Series[float]
        if layout.is_single_metric:
            [layer] = layout.build_layers(by_model)
            if layout.has_model_columns:
                result = pd.DataFrame(dict(layer.values), index, copy=False)
            else:
                [(name, values)] = dict(layer.values).items()
                result = pd.Series(values, index, name=name, copy=False)
        else:
            result = self._build_table(ScoreTable(Keys(PANDAS, {}), by_model), layout, windows)
            result.index = index.repeat(len(by_model))
        if self._grouping is not None and not compat.has_keys_as_index(self._window):
            return result.reset_index(level=list(range(len(aggregation.keys))))
        return result

    def _get_label_rows(self, windows: Windows) -> Array | slice:
        """Return the row whose index labels each window."""
        if windows.row_order is None:
            return slice(None, None, self._window.step)
        return windows.row_order

    def _build_index(self, windows: Windows) -> pd.Index[Any]:
        index: Any = self._table.index
        grouping = self._grouping
        if grouping is None or windows.row_order is None or windows.group_bounds is None:
            row_index: pd.Index[Any] = index[self._get_label_rows(windows)]
            return row_index
        row_order: Any = windows.row_order  # The stubs of pandas reject an array of codes.
        has_all_rows = len(row_order) == len(index)
        if isinstance(index, pd.MultiIndex):
            index = index[row_order]
        elif has_all_rows and index.is_monotonic_increasing and index.is_unique:
            # Such an index is its own level, and factorizing it would take longer than scoring.
            index = pd.MultiIndex([index], [row_order], names=index.names, verify_integrity=False)
        else:
            index = pd.MultiIndex.from_arrays([index[row_order]])
        first_rows = row_order[windows.group_bounds[:-1]]
        group_sizes = np.diff(windows.group_bounds)
        levels: list[Any] = [*grouping.levels, *index.levels]
        key_codes: list[Any] = [codes[first_rows].repeat(group_sizes) for codes in grouping.codes]
        return pd.MultiIndex(
            levels,
            [*key_codes, *index.codes],
            names=[*grouping.names, *index.names],
            verify_integrity=False,
        )

    def _build_table(
        self, scores: ScoreTable, layout: ResultLayout, windows: Windows
    ) -> pd.DataFrame:
        """Return the flat table, with the `on` column of the window first."""
        table: pd.DataFrame = layout.build_table(scores)
        time_column = self._window.on
        is_name = time_column is not None and not isinstance(time_column, pd.Index)
        if is_name and time_column in self._table.columns:
            validate_output_names([time_column], layout.column_names)
            times = self._table[time_column].array[self._get_label_rows(windows)]
            table.insert(0, time_column, times.repeat(len(scores.by_model)))
        return table


class ResampleBackend(GroupedBackend):
    """The periods are the segments. As in pandas, periods without rows are shown too."""

    def __init__(self, resampler: Any, table: pd.DataFrame | None) -> None:
        groupby = compat.get_resampler_groupby(resampler)
        if table is None:
            table = compat.get_frame(resampler if groupby is None else groupby)
        if groupby is not None:
            super().__init__(table, compat.get_grouping(groupby))
        else:
            sort_order = compat.get_resampler_sort_order(resampler)
            if sort_order is not None:  # Restore the order of the user's frame.
                table = table.take(np.argsort(sort_order))
            super().__init__(table, None)
        grouper: Any = compat.get_time_grouper(resampler)
        if grouper.key is None:
            times = self._table.index.get_level_values(grouper.level or 0)
        elif compat.get_series(resampler) is None:
            times = pd.Index(self._table[grouper.key])
        else:
            raise TypeError(
                f"a selected column does not keep the column on={format_value(grouper.key)}; call "
                ".regmetrics on the resampler without selecting a column"
            )
        self._assign_periods(times, compat.to_index_grouper(grouper))

    def _assign_periods(self, times: pd.Index[Any], grouper: pd.Grouper) -> None:
        """Set the label and keys of every period, and each row's period (-1 if it has none)."""
        rows_by_group = self._sort_group_rows(times)
        sizes_by_group = [
            pd.Series(0, times[rows]).groupby(copy.copy(grouper)).size() for rows in rows_by_group
        ]
        sizes = pd.concat(sizes_by_group)
        self._period_index = sizes.index
        self._period_by_row = np.full(len(times), -1)
        periods = np.arange(len(sizes)).repeat(sizes.to_numpy())
        self._period_by_row[np.concatenate(rows_by_group)] = periods

        representative_rows = np.concatenate(
            [
                rows[:1].repeat(len(group_sizes))
                for rows, group_sizes in zip(rows_by_group, sizes_by_group, strict=True)
            ]
        )
        keys = [
            KeyValues(key.label, PANDAS.take(key.values, representative_rows))
            for key in get_group_keys(self._grouping)
        ]
        keys.append(KeyValues(times.name, pd.Series(sizes.index)))
        self._period_keys = Keys(
            PANDAS, {DerivedName(index, key.label): key.values for index, key in enumerate(keys)}
        )

    def _sort_group_rows(self, times: pd.Index[Any]) -> list[Array]:
        """Return the rows of each group that have a time, in time order. The list is not empty."""
        has_time = np.asarray(times.notna())
        groups = [np.arange(len(times))] if self._grouping is None else self._grouping.rows_by_group
        rows_by_group = []
        for group in groups:
            rows = np.asarray(group, np.intp)[has_time[group]]
            if len(rows):
                rows_by_group.append(rows[times[rows].argsort()])
        return rows_by_group or [np.empty(0, np.intp)]

    def resolve_native_keys(self, by: object) -> tuple[Self, list[Hashable]]:
        if by is not None:
            raise TypeError("resample takes no by=; use df.groupby(...).resample(...)")
        columns = {
            name: pd.Series(values.array.take(self._period_by_row, allow_fill=True))
            for name, values in self._period_keys.columns.items()
        }
        return self._with_series(columns), list(columns)

    def arrange_segments(self, scores: ScoreTable) -> ScoreTable:
        return reindex_scores(scores, self._period_keys)

    def compute_result(
        self, aggregation: Aggregation, layout: ResultLayout, validator: RowValidator
    ) -> Any:
        result = super().compute_result(aggregation, layout, validator)
        if layout.is_single_metric and self._grouping is None:
            result.index = self._period_index  # Unlike the keys, this index has a `freq`.
        return result
