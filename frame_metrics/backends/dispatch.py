"""Selection of the backend for a frame."""

from typing import Any

import polars as pl
lazy import pandas as pd

from frame_metrics.backends.base import Backend
from frame_metrics.backends.column_values import is_arrow_table
from frame_metrics.backends.pandas import compat
from frame_metrics.backends.pandas.backend import PandasBackend
from frame_metrics.backends.pandas.groupby import (
    GroupByBackend,
    GroupedBackend,
    SeriesGroupByBackend,
)
from frame_metrics.backends.pandas.grouped_series import GroupedSeries
from frame_metrics.backends.polars.backend import PolarsBackend
from frame_metrics.backends.polars.lazy import LazyPolarsBackend
lazy from frame_metrics.backends.dask.backend import DaskBackend
lazy from frame_metrics.backends.pandas.windows import create_window_backend
lazy from frame_metrics.backends.sql.duckdb import DuckDBBackend
lazy from frame_metrics.backends.sql.ibis import IbisBackend
lazy from frame_metrics.backends.sql.spark import SparkBackend


def create_backend(frame: Any) -> Backend:
    """Return the backend for `frame`. An optional library is imported only for its own frames."""
    if isinstance(frame, pl.DataFrame):
        return PolarsBackend(frame)
    if isinstance(frame, pl.LazyFrame):
        return LazyPolarsBackend(frame)
    if isinstance(frame, pd.DataFrame):
        return PandasBackend(frame)
    if isinstance(frame, GroupedSeries):
        return _create_grouped_series_backend(frame)
    pandas_types = pd.api.typing
    if isinstance(frame, pandas_types.DataFrameGroupBy):
        return GroupByBackend(frame, compat.get_frame(frame))
    if isinstance(frame, pandas_types.Rolling | pandas_types.Expanding | pandas_types.Resampler):
        return create_window_backend(frame)
    library = type(frame).__module__.partition(".")[0].lstrip("_")
    class_name = type(frame).__name__
    if (library, class_name) == ("dask", "DataFrame"):
        return DaskBackend(frame)
    if (library, class_name) == ("pyspark", "DataFrame") and hasattr(frame, "sparkSession"):
        return SparkBackend(frame)
    if class_name == "DuckDBPyRelation":
        return DuckDBBackend(frame)
    if library == "ibis" and hasattr(frame, "columns"):
        return IbisBackend(frame)
    if is_arrow_table(frame):
        return PolarsBackend(pl.DataFrame(frame))
    raise TypeError(
        f"cannot score a {class_name}; pass a pandas, Polars, Spark or Dask frame, a DuckDB "
        "relation, or an Ibis or Arrow table. For arrays, use fm.metrics.a20(y, p) or "
        "fm.evaluate(y, p)"
    )


def _create_grouped_series_backend(series: GroupedSeries) -> GroupedBackend:
    backend: GroupedBackend
    if isinstance(series.grouped, pd.api.typing.SeriesGroupBy):
        backend = SeriesGroupByBackend(series.grouped, series.sort_table())
    else:
        backend = create_window_backend(series.grouped, series.sort_table())
    backend.validate_value_order(series.passed_values)
    return backend
