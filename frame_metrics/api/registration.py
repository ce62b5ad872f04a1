"""Registers `.regmetrics` with pandas, Polars and Dask, and defines `fm.regmetrics`."""

import sys
from collections.abc import Callable, Sequence
from copy import copy
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, overload

import polars as pl
lazy import pandas as pd
lazy from dask.dataframe.extensions import register_dataframe_accessor as register_dask_accessor
lazy from pandas.api.typing import DataFrameGroupBy, Expanding, Resampler, Rolling, SeriesGroupBy

from frame_metrics.api.arrays import score_arrays
from frame_metrics.api.completion import register_completer
from frame_metrics.api.expression import ExpressionAccessor
from frame_metrics.api.frame import FrameAccessor
from frame_metrics.api.series import SeriesAccessor
from frame_metrics.backends.column_values import is_pandas_instance
from frame_metrics.backends.dispatch import create_backend
from frame_metrics.backends.pandas.grouped_series import is_grouped_series
from frame_metrics.metrics.registry import AccessorHooks

_ACCESSOR_NAME = "regmetrics"


@overload
def regmetrics(data: pl.Expr, /) -> ExpressionAccessor: ...  # type: ignore[overload-overlap]
@overload
def regmetrics(data: pd.Series[Any], /) -> SeriesAccessor[pd.DataFrame]: ...  # type: ignore[overload-overlap]
@overload
def regmetrics(data: SeriesGroupBy[Any, Any], /) -> SeriesAccessor[pd.DataFrame]: ...  # type: ignore[overload-overlap]
@overload
def regmetrics(data: pl.Series, /) -> SeriesAccessor[pl.DataFrame]: ...  # type: ignore[overload-overlap]
@overload
def regmetrics(
    data: pd.DataFrame, /
) -> FrameAccessor[float, pd.Series[float], pd.Series[float], pd.DataFrame]: ...
@overload
def regmetrics(
    data: DataFrameGroupBy[Any, Any] | Rolling[Any] | Expanding[Any] | Resampler[Any], /
) -> FrameAccessor[pd.Series[float], pd.Series[float], pd.DataFrame, pd.DataFrame]: ...
@overload
def regmetrics(
    data: pl.DataFrame, /
) -> FrameAccessor[float, pl.DataFrame, pl.DataFrame, pl.DataFrame]: ...
@overload
def regmetrics(
    data: pl.LazyFrame, /
) -> FrameAccessor[pl.LazyFrame, pl.LazyFrame, pl.LazyFrame, pl.LazyFrame]: ...
@overload
def regmetrics(data: object, /) -> FrameAccessor[Any, Any, Any, Any]: ...
def regmetrics(data: object, /) -> object:
    """Return the accessor of a frame, Series or Polars expression, with static types.

    It equals `data.regmetrics`. Spark, DuckDB and Arrow objects have no such attribute, and
    require this function.
    """
    if isinstance(data, pl.Expr):
        return ExpressionAccessor(data)
    if isinstance(data, pl.Series) or is_pandas_instance(data, "Series") or is_grouped_series(data):
        return SeriesAccessor(data)
    create_backend(data)  # raises for an unsupported type before any method is called
    return FrameAccessor(data)


def register_accessors() -> None:
    """Register with Polars now, and with pandas and Dask as soon as they are imported."""
    AccessorHooks.score_values = score_arrays
    _register_with_polars()
    register_completer()
    _call_after_import("pandas", _register_with_pandas)
    _call_after_import("dask.dataframe", _register_with_dask)


def _register_with_polars() -> None:
    # Polars' own registration caches the accessor on each frame, which creates a reference cycle.
    setattr(pl.DataFrame, _ACCESSOR_NAME, property(FrameAccessor))
    setattr(pl.LazyFrame, _ACCESSOR_NAME, property(FrameAccessor))
    setattr(pl.Series, _ACCESSOR_NAME, property(SeriesAccessor))
    pl.api.register_expr_namespace(_ACCESSOR_NAME)(ExpressionAccessor)


def _register_with_pandas() -> None:
    pd.api.extensions.register_series_accessor(_ACCESSOR_NAME)(SeriesAccessor)
    pd.api.extensions.register_dataframe_accessor(_ACCESSOR_NAME)(FrameAccessor)
    for grouped_class in (DataFrameGroupBy, SeriesGroupBy, Rolling, Expanding, Resampler):
        setattr(grouped_class, _ACCESSOR_NAME, property(_create_grouped_accessor))


def _create_grouped_accessor(grouped: object) -> object:
    return SeriesAccessor(grouped) if is_grouped_series(grouped) else FrameAccessor(grouped)


def _register_with_dask() -> None:
    register_dask_accessor(_ACCESSOR_NAME)(FrameAccessor)


def _call_after_import(module_name: str, callback: Callable[[], None]) -> None:
    """Call `callback` once `module_name` is imported, without importing it."""
    if module_name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _PostImportHook(module_name, callback))


class _PostImportHook(MetaPathFinder):
    """Wraps the loader of one module so that `callback` runs after the module is executed."""

    def __init__(self, module_name: str, callback: Callable[[], None]) -> None:
        self._module_name = module_name
        self._callback = callback

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._module_name:
            return None
        # Delegating to the other finders supports editable installs and frozen applications.
        specs = (
            finder.find_spec(name, path, target)
            for finder in sys.meta_path
            if not isinstance(finder, _PostImportHook)
        )
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        exec_module = spec.loader.exec_module

        def exec_module_and_call(module: ModuleType) -> None:
            exec_module(module)
            self._callback()

        spec.loader = copy(spec.loader)  # the original may be shared with other modules
        spec.loader.exec_module = exec_module_and_call  # type: ignore[method-assign]
        return spec
