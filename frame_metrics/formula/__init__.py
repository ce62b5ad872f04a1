"""The functions that metric formulas are written with.

A row expression (`actual`, `error`, `abs(error)`) has one value per row. An aggregate function
(`mean`, `quantile`, ...) reduces it to an aggregate expression, which has one value per segment.
An aggregate expression may appear inside a row expression, as in `abs(actual - mean(actual))`.

A formula does not mention missing values, weights or zero denominators: the planner adds their
handling. Aggregate and window functions can be nested up to 32 deep.
"""

from frame_metrics.formula.distributions import (
    normal_cdf,
    normal_pdf,
    predicted_quantile,
    sample_abs_error,
    sample_count,
    sample_mean_difference,
)
from frame_metrics.formula.functions import (
    actual,
    arctan,
    column,
    correlation,
    count,
    covariance,
    cumulative,
    error,
    exp,
    history_mean,
    lag,
    largest,
    log,
    log1p,
    maximum,
    mean,
    median,
    minimum,
    predicted,
    quantile,
    rank,
    relative,
    residual,
    sign,
    smallest,
    sqrt,
    std,
    total,
    undefined,
    variance,
)
from frame_metrics.formula.graph import Formula, where

__all__ = [
    "Formula", "actual", "arctan", "column", "correlation", "count", "covariance", "cumulative",
    "error", "exp", "history_mean", "lag", "largest", "log", "log1p", "maximum", "mean", "median",
    "minimum", "normal_cdf", "normal_pdf", "predicted", "predicted_quantile", "quantile", "rank",
    "relative", "residual", "sample_abs_error", "sample_count", "sample_mean_difference", "sign",
    "smallest", "sqrt", "std", "total", "undefined", "variance", "where",
]  # fmt: skip
