"""Probabilistic forecasts: quantiles or samples are reduced to one row per forecast.

Afterwards a prediction's column holds the median, and each other statistic that a metric reads is
a column of that model. Every later step then treats the frame like one of point forecasts.
"""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa

from frame_metrics.backends.base import Backend, TooManySegmentsError
from frame_metrics.backends.column_values import is_pandas_instance, to_numpy_array
from frame_metrics.errors import format_value, truncate_text
from frame_metrics.evaluation.pivot import flatten_keys
from frame_metrics.formula.distributions import ForecastStatistic, find_statistics
from frame_metrics.formula.roles import PREDICTED, find_role_nodes, format_pivoted_name
from frame_metrics.metrics.distribution import crossing_rate
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import (
    TupleName,
    get_source_columns,
    get_stored_columns,
    omit_none,
    to_list,
)
from frame_metrics.planning.column_types import DTypeKind
from frame_metrics.planning.forecasts import (
    DEFAULT_LEVELS,
    ForecastReduction,
    StatisticSource,
    bind_levels,
    parse_level,
)
from frame_metrics.planning.query import QuerySpec

MAX_LEVELS = 1001
_MEDIAN = 0.5
_ALL_QUANTILES_METRIC = "frame_metrics all quantiles"
_LIST_DTYPE_PREFIXES = ("list", "large_list", "fixed_size_list", "array")
# The rows of an object column in which a list is looked for, as for the inference of its type.
_LIST_DETECTION_ROWS = 1000


def holds_sample_lists(backend: Backend, name: Hashable) -> bool:
    """Return whether `name` is a column with a list or an array in each row."""
    if not backend.has_column(name):
        return False
    column_type = backend.get_column_type(name)
    if column_type.kind is not DTypeKind.OBJECT:
        return False
    if not column_type.has_per_value_offsets:  # The dtype is not that of Python objects.
        return str(column_type.dtype).lower().startswith(_LIST_DTYPE_PREFIXES)
    values = backend.get_first_rows([name], _LIST_DETECTION_ROWS).get_column(name)
    return any(isinstance(value, list | tuple | np.ndarray) for value in values)


def find_distribution_form(
    backend: Backend | None, predicted: object, options: Mapping[str, object]
) -> Literal["quantiles", "samples"] | None:
    """Return what the arguments of a call give for each forecast, or None for a single value."""
    if options.get("quantile_level") is not None:
        return "quantiles"
    if options.get("sample_id") is not None:
        return "samples"
    if backend is None:
        return None
    if isinstance(predicted, Mapping):
        predicted = list(predicted.values())
    predicted = backend.normalize_names(predicted)
    first = predicted
    if isinstance(predicted, list | tuple) and not isinstance(predicted, TupleName) and predicted:
        first = predicted[0]
    if not isinstance(first, str):
        return None
    return "samples" if holds_sample_lists(backend, first) else None


def has_matrix(predicted: object) -> bool:
    """Return whether `predicted` is a table of numbers, or a dict that has one."""
    if isinstance(predicted, Mapping):
        return any(map(has_matrix, predicted.values()))
    if isinstance(predicted, list | tuple):
        return bool(predicted) and isinstance(predicted[0], list)
    shape = getattr(predicted, "shape", None)
    return isinstance(shape, tuple) and len(shape) == 2


def to_sample_lists(predicted: Any) -> Any:
    """Convert each [forecast, sample] table in `predicted` to one column of lists."""
    if not has_matrix(predicted):
        return predicted
    if isinstance(predicted, Mapping):
        return {label: to_sample_lists(values) for label, values in predicted.items()}
    if isinstance(predicted, list | tuple):
        return pa.array(predicted, pa.large_list(pa.float64()))
    is_pandas = is_pandas_instance(predicted, "DataFrame")
    if is_pandas:
        matrix = predicted.to_numpy(np.float64, na_value=np.nan)
    else:
        matrix = to_numpy_array(predicted)
    if not matrix.shape[1]:
        raise ValueError(
            f"predicted has the shape {matrix.shape}; pass at least one sample per row"
        )
    lists = pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])
    if is_pandas:  # The index is kept, so that its alignment with the actuals is validated.
        return lists.to_pandas(types_mapper=pd.ArrowDtype).set_axis(predicted.index)
    return lists


def require_point_metrics(metrics: Mapping[str, Metric]) -> None:
    """Raise for a metric that reads quantiles or samples, where the input has none."""
    for name, metric in metrics.items():
        if not metric.statistics:
            continue
        if any(statistic.needs_samples for statistic in metric.statistics):
            forms = "a frame's column of lists or a 2-D array, or sample_id= for a row per sample"
        else:
            forms = (
                "quantile_level= for a frame with a row per quantile, sample_id= for a row per "
                "sample, or the metric's columns (columns= and quantiles=, or lower= and upper=)"
            )
        raise TypeError(f"{truncate_text(name)} scores a distribution; pass {forms}")


def with_all_quantiles(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    """Add a metric that reads every quantile, so that normalization keeps a column for each."""
    return {**metrics, _ALL_QUANTILES_METRIC: crossing_rate()}


def without_all_quantiles(query: QuerySpec) -> QuerySpec:
    """Remove the metric of `with_all_quantiles` from a normalized query."""
    if _ALL_QUANTILES_METRIC not in query.metrics:
        return query
    metrics = {name: item for name, item in query.metrics.items() if name != _ALL_QUANTILES_METRIC}
    return copy.replace(query, metrics=metrics)


def reduce_distributions(
    backend: Backend, query: QuerySpec, extra_keys: Sequence[object]
) -> tuple[Backend, QuerySpec]:
    """Return the backend and the query with one row per forecast. Point forecasts are unchanged.

    The long form keeps only the query's columns and those of `extra_keys`.
    """
    id_column = query.quantile_level if query.sample_id is None else query.sample_id
    if id_column is None and not _validate_sample_lists(backend, query):
        require_point_metrics(query.metrics)
        return backend, query
    if id_column is not None and backend.is_grouped:
        raise TypeError(
            "quantile_level= and sample_id= are not supported on a groupby or window; pass by= to "
            "the frame's accessor"
        )
    levels_by_value = None if query.quantile_level is None else _find_levels(backend, id_column)
    levels = DEFAULT_LEVELS
    if levels_by_value is not None:
        levels = tuple(sorted(set(levels_by_value.values()))) or (_MEDIAN,)
        _require_quantile_metrics(query.metrics)
    metrics = {name: bind_levels(metric, levels) for name, metric in query.metrics.items()}
    statistics = find_statistics(metric.formula for metric in metrics.values())
    reduced_query = copy.replace(
        query,
        metrics=metrics,
        quantile_level=None,
        sample_id=None,
        forecast_unit=None,
        pivoted_columns=frozenset(statistics),
        quantile_levels=levels,
    )

    actuals = {binding.predicted: binding.actual for binding in query.bindings}
    if (
        query.model is None
        and query.baseline is not None
        and (id_column is not None or holds_sample_lists(backend, query.baseline))
    ):
        actuals.setdefault(query.baseline, query.bindings[0].actual)
    point_statistic = _select_point_statistic(metrics.values(), levels)
    outputs: dict[Hashable, StatisticSource] = {}
    for column in actuals:
        outputs[column] = StatisticSource(column, point_statistic)
        for statistic in statistics:
            outputs[format_pivoted_name(statistic, column)] = StatisticSource(column, statistic)
    reduction = ForecastReduction(
        actuals, outputs, id_column=id_column, levels=levels_by_value, engine=query.engine
    )
    if id_column is not None or backend.is_streaming:
        reduction = _with_shared_columns(reduction, backend, query, reduced_query, extra_keys)
    reduced = backend.reduce_forecasts(reduction)
    return reduced.with_training_backend(backend.training_data), reduced_query


def _validate_sample_lists(backend: Backend, query: QuerySpec) -> bool:
    """Return whether the predictions are lists of samples. Raise if only some of them are."""
    list_models = [model for model in query.models if holds_sample_lists(backend, model)]
    if 0 < len(list_models) < len(query.models):
        other = next(model for model in query.models if model not in list_models)
        backend.get_column_type(other)  # Raises for an unknown column.
        raise TypeError(
            f"predicted mixes lists of samples ({format_value(list_models[0])}) with single values "
            f"({format_value(other)}); put each single value in a list of its own"
        )
    return bool(list_models)


def _require_quantile_metrics(metrics: Mapping[str, Metric]) -> None:
    for metric in metrics.values():
        if any(statistic.needs_samples for statistic in metric.statistics):
            raise TypeError(
                f"{truncate_text(metric.name)} needs samples, but quantile_level= gives quantiles; "
                "use wis or crps, or pass sample_id="
            )


def _find_levels(backend: Backend, level_column: Hashable) -> dict[object, float]:
    """Return the level of each distinct value that is valid. The reduction raises for the rest."""
    try:
        distinct = backend.get_distinct_levels(level_column, MAX_LEVELS)
    except TooManySegmentsError:
        raise ValueError(
            f"quantile_level={format_value(level_column)} has more than {MAX_LEVELS:,} distinct "
            "values; keep only the rows of quantiles, or pass sample_id= for samples"
        ) from None
    labels = distinct.get_keys([level_column]).get_labels(level_column)
    levels = zip(distinct.get_column(level_column).to_list(), map(parse_level, labels), strict=True)
    return {value: level for value, level in levels if level is not None}


def _select_point_statistic(
    metrics: Iterable[Metric], levels: Sequence[float]
) -> ForecastStatistic:
    """Return the median, unless the input has none and no metric reads the prediction.

    A row needs a prediction to be scored, so the nearest quantile that a metric reads replaces it.
    """
    formulas = [metric.formula for metric in metrics]
    if _MEDIAN in levels or PREDICTED in set(find_role_nodes(formulas)):
        return ForecastStatistic.from_level(_MEDIAN)
    used_levels = [item.level for item in find_statistics(formulas) if item.level is not None]
    nearest = min(used_levels, key=lambda level: abs(level - _MEDIAN), default=_MEDIAN)
    return ForecastStatistic.from_level(nearest)


def _with_shared_columns(
    reduction: ForecastReduction,
    backend: Backend,
    query: QuerySpec,
    reduced_query: QuerySpec,
    extra_keys: Sequence[object],
) -> ForecastReduction:
    """Add the keys of a forecast, and the other columns that the call reads once per forecast."""
    unit = []
    if reduction.id_column is not None:
        unit = list(dict.fromkeys([*omit_none(query.model), *query.forecast_keys]))
    keys = flatten_keys(
        [*backend.normalize_names(list(extra_keys)), query.sum_to], "quantiles or samples"
    )
    # With `model`, a baseline or a metric's column option may name a model instead of a column.
    numbers = filter(backend.has_column, get_stored_columns(reduced_query.numeric_columns))
    used_keys = [*unit, *to_list(query.model), *query.key_columns, *keys]
    key_columns = get_source_columns(used_keys)
    for name in (reduction.id_column, *reduction.value_columns):
        if name in key_columns:
            raise ValueError(
                f"{format_value(name)} differs within a forecast, so it cannot be a key or be in "
                "forecast_unit; remove it there"
            )
    names = dict.fromkeys([*key_columns, *reduction.actuals.values(), *numbers])
    shared_columns = [name for name in names if name not in reduction.outputs]
    reduction = copy.replace(reduction, unit=unit, shared_columns=shared_columns)
    for name in reduction.input_columns:
        backend.get_column_type(name)  # Raises for an unknown column.
    return reduction
