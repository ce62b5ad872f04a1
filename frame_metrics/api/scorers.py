"""Adapts metrics to scikit-learn's scorer protocol."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from sklearn.metrics import make_scorer

from frame_metrics.api.arrays import evaluate
from frame_metrics.backends.column_values import is_pandas_instance, to_numpy_array
from frame_metrics.engines import Array
from frame_metrics.metrics.registry import (
    Metric,
    MetricLike,
    MetricsLike,
    resolve_metric,
    resolve_metrics,
)
from frame_metrics.planning.query import DEFAULT_METRICS, QuerySpec

type Scorer = Callable[..., float]

# Placeholder names of the two arrays that a scorer receives. No column option has such a name.
_ACTUAL = -1
_PREDICTED = -2


def scorer(metric: MetricLike, *, plain: bool = False) -> Scorer:
    """Return a scikit-learn scorer for `metric`, for which a greater value is better.

    A loss is negated. A metric with a target value, such as `bias`, returns the negated distance
    from the target. With `plain=True` the value is returned unchanged, which suits reporting but
    not model selection. The scores of several outputs are averaged.

    The scorer raises ValueError if a row has an actual but no prediction, so that a model cannot
    improve its score by leaving rows out. A row without an actual is excluded.
    """
    resolved = resolve_metric(metric)
    if not plain:
        resolved.require_ranking()
    columns = QuerySpec(_ACTUAL, _PREDICTED, {resolved.name: resolved}).numeric_columns
    if other_columns := [name for name in columns if name not in (_ACTUAL, _PREDICTED)]:
        raise ValueError(
            f"{resolved.name} needs the column {other_columns[0]!r}, but a scorer receives only "
            "the actual and predicted values; choose another metric"
        )
    sklearn_scorer: Scorer = make_scorer(_compute_score, metric=resolved, plain=plain)
    return sklearn_scorer


def scorers(metrics: MetricsLike = DEFAULT_METRICS, *, plain: bool = False) -> dict[str, Scorer]:
    """Return a scorer for each of `metrics`, for the `scoring` argument of `cross_validate`.

    Each name states the transformation: `r2`, `neg_rmse`, `neg_abs_bias`. With `plain=True` the
    values and the names are those of the metrics.
    """
    resolved = resolve_metrics(metrics, lambda metric: plain or metric.can_rank)
    return {
        name if plain else _format_score_name(name, metric): scorer(metric, plain=plain)
        for name, metric in resolved.items()
    }


def _format_score_name(name: str, metric: Metric) -> str:
    if metric.direction == "closest":
        return f"neg_abs_{name}_minus_{metric.best:g}" if metric.best else f"neg_abs_{name}"
    return f"neg_{name}" if metric.direction == "lower" else name


def _compute_score(
    y_true: object, y_pred: object, *, metric: Metric, plain: bool, sample_weight: object = None
) -> float:
    actual = _to_scorer_input(y_true)
    predicted = _to_scorer_input(y_pred)
    values = np.asarray(metric(actual, predicted, weight=sample_weight))
    _validate_predictions(actual, predicted)
    return float(np.mean(values if plain else -metric.to_loss(values)))


def _to_scorer_input(values: Any) -> Any:
    """Keep labelled values. Anything else is an array of rows, as it is to scikit-learn."""
    is_labelled = is_pandas_instance(values, "Series") or hasattr(values, "columns")
    return values if is_labelled else to_numpy_array(values)


def _validate_predictions(actual: Any, predicted: Any) -> None:
    is_plain = type(predicted) is np.ndarray and predicted.dtype.kind in "fiub"
    if is_plain and not np.isnan(predicted).any():
        return
    missing_counts = _count_complete_rows(actual, actual) - _count_complete_rows(actual, predicted)
    if missing_counts.any():
        raise ValueError(
            f"the predictions lack {missing_counts.sum():,} values in rows that have an actual; a "
            "scorer needs a prediction for each, so give the estimator a fallback for those rows"
        )


def _count_complete_rows(actual: Any, predicted: Any) -> Array:
    """Return, for each output, the number of rows that have both values."""
    return np.asarray(evaluate(actual, predicted, metrics="mae")["n"])
