"""A groupby, window or resampler of a pandas Series, which holds the actuals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from frame_metrics.backends.column_values import Values, get_package_name
from frame_metrics.backends.pandas import compat
from frame_metrics.engines import Array


class GroupedSeries(NamedTuple):
    """The groups or windows of a Series, applied to a table that was built from that Series.

    Attributes:
        grouped: The groupby, window or resampler.
        table: The actuals and the option columns, in the order of `ungroup_series`.
        passed_values: The option columns as the caller passed them, with any index.
    """

    grouped: Any
    table: Any
    passed_values: Sequence[Values]

    def sort_table(self) -> Any:
        """Return `table` in the order in which pandas holds the rows."""
        sort_order = _get_sort_order(self.grouped)
        return self.table if sort_order is None else self.table.take(sort_order)


def is_grouped_series(value: object) -> bool:
    """Return whether `value` is a groupby, window or resampler of one Series or column."""
    if get_package_name(value) != "pandas":
        return False
    types = pd.api.typing
    if not isinstance(
        value, types.SeriesGroupBy | types.Rolling | types.Expanding | types.Resampler
    ):
        return False
    return compat.get_series(value) is not None


def ungroup_series(grouped: Any) -> Any:
    """Return the Series of `grouped` in the caller's row order, which pandas may have sorted."""
    series: Any = compat.get_series(grouped)
    sort_order = _get_sort_order(grouped)
    return series if sort_order is None else series.take(np.argsort(sort_order))


def _get_sort_order(grouped: Any) -> Array | None:
    if isinstance(grouped, pd.api.typing.Resampler):
        groupby = compat.get_resampler_groupby(grouped)
        if groupby is None:
            return compat.get_resampler_sort_order(grouped)
        grouped = groupby
    grouping = compat.get_grouping(grouped)
    return None if grouping is None else grouping.sort_order
