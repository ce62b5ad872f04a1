"""Metrics on arrays and Series: `fm.metrics.a20(y, p)` and `fm.evaluate(y, p)`."""

from collections.abc import Mapping
from typing import Any, Unpack, overload

import polars as pl
lazy import pandas as pd

from frame_metrics.api.frame import FrameAccessor
from frame_metrics.api.generated import ArrayOptions
from frame_metrics.api.methods import (
    document_metric_functions,
    validate_inputs,
    validate_option_names,
)
from frame_metrics.backends.column_values import Values
from frame_metrics.evaluation.inputs import ArrayInputs, normalize_arrays
from frame_metrics.evaluation.plain_arrays import try_score_arrays
from frame_metrics.metrics.registry import Metric, MetricDefinition, MetricsLike
from frame_metrics.planning.query import DEFAULT_METRICS, OPTION_DEFAULTS

type Predictions = Values | Mapping[str, Values]

# The options of a metric on arrays, besides its own.
ARRAY_OPTION_DEFAULTS = {"by": None, "multi_output": "raw_values", **OPTION_DEFAULTS}

_INPUT_NAMES = ("actual", "predicted")
_COMMON_PARAMETERS = frozenset([*_INPUT_NAMES, *ARRAY_OPTION_DEFAULTS])


def create_accessor(inputs: ArrayInputs) -> FrameAccessor[object, object, object, Any]:
    """Return the accessor of the frame that `normalize_arrays` built."""
    return FrameAccessor(inputs.frame)


def score_arrays(
    metric: MetricDefinition[...] | Metric, *arrays: object, **options: object
) -> object:
    """Implement the call of a metric with the actual and predicted values."""
    metric_parameters = metric.parameters if isinstance(metric, MetricDefinition) else {}
    if options or len(arrays) != len(_INPUT_NAMES):
        validate_option_names(metric.name, options, _COMMON_PARAMETERS.union(metric_parameters))
        validate_inputs(metric.name, _INPUT_NAMES, len(arrays), options)
        arrays += tuple(options.pop(name) for name in _INPUT_NAMES if name in options)
    actual, predicted = arrays

    if isinstance(metric, MetricDefinition):
        metric_options = {name: options.pop(name) for name in metric_parameters if name in options}
        metric_columns = {
            name: values
            for name, values in metric_options.items()
            if metric.is_column_option(name) and values is not None
        }
        if metric_columns:  # the metric can be built only after these values have column names
            inputs = normalize_arrays(actual, predicted, options, metric_columns)
            return _score_frame(metric.with_options(metric_options | inputs.metric_columns), inputs)
        metric = metric.with_options(metric_options)

    if not options or options.keys() == {"weight"}:
        value = try_score_arrays(metric, actual, predicted, options.get("weight"))
        if value is not None:
            return value
    return _score_frame(metric, normalize_arrays(actual, predicted, options, metrics=metric))


def _score_frame(metric: Metric, inputs: ArrayInputs) -> object:
    accessor = create_accessor(inputs)
    return accessor._score_metric(metric, inputs.actual, inputs.predicted, **inputs.options)


@overload
def evaluate(  # type: ignore[overload-overlap]
    actual: pl.Series | pl.DataFrame,
    predicted: Predictions,
    *,
    metrics: MetricsLike = ...,
    **options: Unpack[ArrayOptions],
) -> pl.DataFrame: ...
@overload
def evaluate(
    actual: Values,
    predicted: Predictions,
    *,
    metrics: MetricsLike = ...,
    **options: Unpack[ArrayOptions],
) -> pd.DataFrame: ...
def evaluate(
    actual: Values,
    predicted: Predictions,
    *,
    metrics: MetricsLike = DEFAULT_METRICS,
    **options: Unpack[ArrayOptions],
) -> object:
    """Compute several metrics on arrays: `fm.evaluate(y, {"forest": p1, "boosted": p2})`.

    `metrics` and `options` are those of `df.regmetrics.evaluate`, with values instead of column
    names. The result is a Polars DataFrame if `actual` is a Polars object, and otherwise a pandas
    DataFrame.
    """
    inputs = normalize_arrays(actual, predicted, options, metrics=metrics)
    accessor = create_accessor(inputs)
    return accessor.evaluate(inputs.actual, inputs.predicted, metrics=metrics, **inputs.options)


document_metric_functions(ARRAY_OPTION_DEFAULTS)
