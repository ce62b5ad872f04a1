"""Adapts metrics to pandas' `agg` and `transform`, which pass a function one column of a group."""

from collections.abc import Callable
from typing import Any

lazy import pandas as pd

from frame_metrics.backends.column_values import is_pandas_instance
from frame_metrics.errors import format_value
from frame_metrics.metrics.registry import MetricLike, resolve_metric


def make_aggfunc(
    metric: MetricLike, predicted: pd.Series[Any], **options: object
) -> Callable[[pd.Series[Any]], float]:
    """Return a function of a group's actuals, for pandas' named aggregation.

    For example, `df.groupby("k").agg(mae=("y", fm.make_aggfunc("mae", df["p"])))`. The function
    selects the group's rows by label from `predicted` and from each Series in `options`, such as
    `weight`, so their indexes must be unique. pandas calls it once per group; for many groups,
    `df.groupby("k").regmetrics` is faster.
    """
    resolved = resolve_metric(metric)
    if not is_pandas_instance(predicted, "Series"):
        raise TypeError(
            f'predicted must be a pandas Series, such as df["p"], not {format_value(predicted)}'
        )
    arguments: dict[str, Any] = {"predicted": predicted, **options}
    columns = {
        name: values
        for name, values in arguments.items()
        if name != "train" and isinstance(values, pd.Series)
    }
    for name, values in columns.items():
        if not values.index.is_unique:
            raise ValueError(
                f"the index of {name} has repeated labels, so it cannot identify the rows of a "
                "group; call reset_index() on the frame, or use df.groupby(...).regmetrics"
            )

    def score_group(actual: pd.Series[Any]) -> float:
        rows = {name: _select_rows(name, values, actual.index) for name, values in columns.items()}
        return float(resolved(actual, **(arguments | rows)))

    score_group.__name__ = resolved.name  # pandas names the result column after the function
    return score_group


def _select_rows(parameter: str, values: pd.Series[Any], labels: pd.Index[Any]) -> pd.Series[Any]:
    indices = values.index.get_indexer(labels)
    if (indices < 0).any():
        label = labels[int(indices.argmin())]
        raise ValueError(
            f"the index of {parameter} lacks the label {format_value(label)} of a grouped row; "
            "pass a column of the frame that is grouped"
        )
    return values.take(indices)
