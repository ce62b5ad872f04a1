"""The backend for a pandas groupby, which follows pandas in which groups it shows and how."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

import numpy as np
lazy import pandas as pd

from frame_metrics.backends.base import RowValidator
from frame_metrics.backends.column_values import ColumnReference, is_expression
from frame_metrics.backends.frame import Keys
from frame_metrics.backends.layout import ResultLayout
from frame_metrics.backends.memory.backend import KeyValues
from frame_metrics.backends.pandas import compat
from frame_metrics.backends.pandas.adapter import PANDAS, build_index
from frame_metrics.backends.pandas.backend import PandasBackend, evaluate_columns
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.planning.aggregation import Aggregation
from frame_metrics.planning.column_names import to_list
from frame_metrics.planning.outputs import Outputs, RowCounts


class GroupedBackend(PandasBackend):
    """A frame that pandas has already divided into groups, periods or windows."""

    is_grouped = True

    def __init__(self, table: pd.DataFrame, grouping: compat.Grouping | None) -> None:
        super().__init__(table)
        self._grouping = grouping

    def with_columns(self, columns: Mapping[Hashable, object]) -> Self:
        """Add values in the order of the user's frame, which a `pd.Grouper` may have sorted."""
        sort_order = None if self._grouping is None else self._grouping.sort_order
        if sort_order is not None:
            unsorted = evaluate_columns(self._table.take(np.argsort(sort_order)), columns)
            return self._with_series(
                {name: values.take(sort_order) for name, values in unsorted.items()}
            )
        backend = super().with_columns(columns)
        self.validate_value_order(columns.values())
        return backend

    def validate_value_order(self, columns: Iterable[object]) -> None:
        """Raise TypeError for values paired by position with rows whose original order is lost."""
        if self._grouping is None or self._grouping.sort_order is not None:
            return
        if not all(map(self._is_order_independent, columns)) and self._may_be_sorted():
            raise TypeError(
                "a pd.Grouper may have sorted the rows of these groups, so values cannot be paired "
                "by position; add them to the frame first, or pass a Series with its unique index"
            )

    def _is_order_independent(self, values: object) -> bool:
        """Return whether `values` is computed from the rows, or labelled like them."""
        if isinstance(values, pd.Series):
            return values.index.is_unique and values.index.equals(self._table.index)
        return is_expression(values) or isinstance(values, ColumnReference)

    def create_row_column(self, name: str, values: Array) -> pd.Series[float]:
        """Return the column in the order of the user's frame."""
        column = super().create_row_column(name, values)
        sort_order = None if self._grouping is None else self._grouping.sort_order
        return column if sort_order is None else column.take(np.argsort(sort_order))

    def _may_be_sorted(self) -> bool:
        """Return whether each group's rows are contiguous: windows keep no other sign of a sort."""
        if self._grouping is None or len(self._grouping.codes) > 1:
            return False
        [codes] = self._grouping.codes
        return int(np.count_nonzero(np.diff(codes))) < len(pd.unique(codes))


class GroupByBackend(GroupedBackend):
    """The groups are the segments. `sort`, `dropna`, `observed` and `as_index` apply."""

    def __init__(self, groupby: Any, table: pd.DataFrame) -> None:
        super().__init__(table, compat.get_grouping(groupby))
        self._groupby = groupby
        self._options = compat.get_groupby_options(groupby)
        keys = self._options.keys
        self._keys = keys if isinstance(keys, list) else [keys]

    def resolve_native_keys(self, by: object) -> tuple[Self, list[Hashable]]:
        if by is not None:
            raise TypeError("a groupby already has its keys; omit by=")
        return self._add_group_keys()

    def _add_group_keys(self) -> tuple[Self, list[Hashable]]:
        options = self._options
        index = self._table.index
        if options.keys is None:
            levels = to_list(options.level)
            return self._add_key_values([self._resolve_level(level) for level in levels])
        if options.level is not None and (callable(options.keys) or isinstance(options.keys, dict)):
            [level] = to_list(options.level)
            mapped_level = index.get_level_values(level).map(options.keys)
            return self._add_key_values([KeyValues(mapped_level.name, pd.Series(mapped_level))])
        keys = self._keys
        known_names = [*self._table.columns, *index.names]
        if all(map(pd.api.types.is_scalar, keys)) and any(key not in known_names for key in keys):
            keys = [keys]  # The list is a single key, with one label for each row.
        aligned_keys = [
            key.reindex(index)
            if isinstance(key, pd.Series) and not key.index.equals(index)
            else key
            for key in keys
        ]
        return super().resolve_native_keys(aligned_keys)

    def _may_be_sorted(self) -> bool:
        keys = self._options.keys
        return isinstance(keys, pd.Grouper) and keys.sort

    def arrange_segments(self, scores: ScoreTable) -> ScoreTable:
        options = self._options
        columns = list(scores.keys.columns.values())
        has_categories = any(isinstance(column.dtype, pd.CategoricalDtype) for column in columns)
        has_bins = any(isinstance(key, pd.Grouper) for key in self._keys)
        if options.sort and not has_bins and (options.observed or not has_categories):
            has_missing_key = np.any([column.isna() for column in columns], axis=0)
            if options.dropna and has_missing_key.any():
                return scores.take(np.flatnonzero(~has_missing_key))
            return scores
        return self._reindex_like_pandas(scores)

    def _reindex_like_pandas(self, scores: ScoreTable) -> ScoreTable:
        """Take the order of the groups, and the empty groups, from pandas."""
        sizes = self._groupby.size()
        if isinstance(sizes, pd.DataFrame):
            labels = sizes
        else:
            labels = sizes.index.to_frame(index=False, name=range(len(scores.keys.columns)))
        keys = {name: labels.iloc[:, index] for index, name in enumerate(scores.keys.columns)}
        return reindex_scores(scores, Keys(PANDAS, keys))

    def compute_result(
        self, aggregation: Aggregation, layout: ResultLayout, validator: RowValidator
    ) -> Any:
        result = super().compute_result(aggregation, layout, validator)
        if layout.is_single_metric and not self._options.as_index:
            return result.reset_index()
        return result


class SeriesGroupByBackend(GroupByBackend):
    """The keys are pandas' own codes, because they may name columns of a frame that is gone."""

    def _add_group_keys(self) -> tuple[Self, list[Hashable]]:
        return self._add_key_values(get_group_keys(self._grouping))

    def arrange_segments(self, scores: ScoreTable) -> ScoreTable:
        return self._reindex_like_pandas(scores)


def get_group_keys(grouping: compat.Grouping | None) -> list[KeyValues]:
    """Return the keys of a groupby, with one value for each row."""
    if grouping is None:
        return []
    return [
        KeyValues(name, pd.Series(level.array.take(codes, allow_fill=True)))
        for name, level, codes in zip(grouping.names, grouping.levels, grouping.codes, strict=True)
    ]


def reindex_scores(scores: ScoreTable, keys: Keys) -> ScoreTable:
    """Return the scores of `keys`. A segment without rows has zero counts and NaN values."""
    indices = build_index(scores.keys).get_indexer(build_index(keys))
    by_model = []
    for outputs in scores.by_model:
        # The index -1 of an absent segment selects the appended NaN.
        selected = outputs.map(lambda values: np.append(values, np.nan)[indices])
        counts = RowCounts(*map(np.nan_to_num, selected.counts))
        by_model.append(Outputs(counts, selected.values, selected.auxiliaries))
    return ScoreTable(keys, by_model)
