"""Every use of an undocumented pandas attribute.

pandas has no public way to read back how a groupby, window or resampler was defined. Each function
here has a contract test in tests/backends/test_pandas_compat.py, which fails if pandas changes.
"""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

lazy import pandas as pd

from frame_metrics.engines import Array


class Grouping:
    """The groups of a groupby, as pandas has computed them."""

    def __init__(self, grouper: Any) -> None:
        self._grouper = grouper

    @property
    def names(self) -> Sequence[Hashable]:
        """The name of each key."""
        return list(self._grouper.names)

    @property
    def levels(self) -> Sequence[pd.Index[Any]]:
        """The distinct values of each key."""
        if hasattr(self._grouper, "binlabels"):
            # Time bins have a leading NaT for the rows without a time, which the codes skip.
            return [level.dropna() for level in self._grouper.levels]
        return list(self._grouper.levels)

    @property
    def codes(self) -> Sequence[Array]:
        """For each key, each row's index into the level, or -1 if the row is dropped."""
        return list(self._grouper.codes)

    @property
    def rows_by_group(self) -> list[Array]:
        """The row indices of each group, in the order in which pandas lists the groups."""
        return list(self._grouper.indices.values())

    @property
    def sort_order(self) -> Array | None:
        """If a `pd.Grouper` sorted the frame, the original index of each row."""
        order: Array | None = getattr(self._grouper, "indexer", None)
        return order


class GroupByOptions(NamedTuple):
    """The arguments of `DataFrame.groupby`. `by` is called `keys` on the groupby object."""

    keys: Any
    level: Any
    as_index: bool
    sort: bool
    observed: bool
    dropna: bool


def get_groupby_options(groupby: Any) -> GroupByOptions:
    return GroupByOptions(*(getattr(groupby, name) for name in GroupByOptions._fields))


def get_frame(grouped: Any) -> Any:
    """Return the DataFrame or Series of a groupby, window or resampler."""
    return grouped.obj


def get_series(grouped: Any) -> Any | None:
    """Return the Series or the selected column of a groupby, window or resampler, if it has one."""
    groupby = get_resampler_groupby(grouped)
    selected = (grouped if groupby is None else groupby)._selected_obj
    return selected if isinstance(selected, pd.Series) else None


def get_grouping(grouped: Any) -> Grouping | None:
    """Return the groups of a groupby or of its windows, and None for ungrouped windows."""
    # `getattr` would fall back to a column of that name.
    grouper = vars(grouped).get("_grouper")
    return None if grouper is None else Grouping(grouper)


def has_keys_as_index(grouped_window: Any) -> bool:
    """Return the `as_index` argument of the groupby that a window was taken from."""
    return bool(grouped_window._as_index)


def get_window_indexer(window: Any) -> Any:
    """Return the `pd.api.indexers.BaseIndexer` that computes the bounds of the windows."""
    return window._get_window_indexer()


def is_time_window_indexer(indexer: object) -> bool:
    """Return whether each window spans `window_size` ticks of the int64 times in `index_array`."""
    return type(indexer).__name__ == "VariableWindowIndexer"


def get_resampler_groupby(resampler: Any) -> Any | None:
    """Return the groupby that a resampler was taken from, if any."""
    return vars(resampler).get("_groupby")


def get_resampler_sort_order(resampler: Any) -> Array | None:
    """If an ungrouped resampler sorted its frame by time, return the original index of each row."""
    order: Array | None = resampler._indexer
    return order


def get_time_grouper(resampler: Any) -> pd.Grouper:
    """Return the `pd.Grouper` that is equivalent to a resampler."""
    grouper: pd.Grouper = resampler._timegrouper
    return grouper


def to_index_grouper(grouper: Any) -> pd.Grouper:
    """Return a copy of a `pd.Grouper` that bins the index instead of its `key` or `level`."""
    index_grouper = copy.copy(grouper)
    index_grouper.key = None
    index_grouper.level = None
    result: pd.Grouper = index_grouper
    return result


def get_time_integers(array: object) -> Array | None:
    """Return an int64 view of a datetime, timedelta or period array, and None for other arrays."""
    integers: Array | None = getattr(array, "asi8", None)
    return integers
