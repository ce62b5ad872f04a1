"""The magnitude and sign of errors, in the units of the actual."""

import math

from frame_metrics import formula as f
from frame_metrics.formula import Formula, count, error, mean, sqrt, total, where
from frame_metrics.formula.row_expressions import abs_error
from frame_metrics.metrics.registry import MetricFamily
from frame_metrics.options import Count, NonZero, Positive, Probability

FAMILY = MetricFamily("error")

# Below this argument, a Taylor series avoids the cancellation in the closed form.
_TAYLOR_THRESHOLD = 0.01
# Above this value of |e| / delta, the pseudo-Huber loss is linear and its square may overflow.
_LINEAR_THRESHOLD = 1e100


@FAMILY.metric(direction="lower", best=0, unit="actual")
def mae() -> Formula:
    """Mean absolute error.

    Formula: mean(|e|).
    Undefined: with no rows.
    Strength: in the actual's units, and each unit of error counts the same.
    Limit: scale-dependent, so not comparable between targets. The median minimizes it.
    Use: when cost grows in proportion to the error.

    >>> round(df.regmetrics.mae("y", "p"), 3)
    18.0
    """
    return mean(abs_error)


@FAMILY.metric(direction="lower", best=0, unit="squared")
def mse() -> Formula:
    """Mean squared error.

    Formula: mean(e²).
    Undefined: with no rows.
    Strength: decomposes into bias and variance, and averages across segments.
    Limit: in squared units, and dominated by the largest errors.
    Use: as a loss to minimize; report RMSE.

    >>> round(df.regmetrics.mse("y", "p"), 3)
    610.0
    """
    return mean(error**2)


@FAMILY.metric(direction="lower", best=0, unit="actual")
def rmse() -> Formula:
    """Root mean squared error.

    Formula: sqrt(mean(e²)).
    Undefined: with no rows.
    Strength: in the actual's units; the mean minimizes it.
    Limit: a few outliers can dominate it.
    Use: when cost grows faster than the error.

    >>> round(df.regmetrics.rmse("y", "p"), 3)
    24.698
    """
    return sqrt(mean(error**2))


@FAMILY.metric(direction="lower", best=0, unit="squared")
def sse() -> Formula:
    """Sum of squared errors.

    Formula: sum(e²), weighted by row.
    Undefined: with no rows.
    Strength: additive: the segments sum to the overall value.
    Limit: grows with the number of rows.
    Use: to see which segments the squared error comes from, and in analysis of variance.

    >>> round(df.regmetrics.sse("y", "p"), 3)
    3050.0
    """
    return total(error**2)


@FAMILY.metric(direction="lower", best=0, unit="actual")
def sae() -> Formula:
    """Sum of absolute errors.

    Formula: sum(|e|), weighted by row.
    Undefined: with no rows.
    Strength: additive: the segments sum to the overall value.
    Limit: grows with the number of rows.
    Use: to measure the total quantity that was over- or under-predicted.

    >>> round(df.regmetrics.sae("y", "p"), 3)
    90.0
    """
    return total(abs_error)


@FAMILY.metric(direction="closest", best=0, unit="actual")
def bias() -> Formula:
    """Mean error; positive means over-prediction.

    Formula: mean(e), with e = p - y.
    Undefined: with no rows.
    Strength: shows the direction of a systematic error.
    Limit: errors of opposite sign cancel, so zero does not imply accuracy.
    Use: with MAE or RMSE, especially by segment.

    >>> round(df.regmetrics.bias("y", "p"), 3)
    4.0
    """
    return mean(error)


@FAMILY.metric(direction="closest", best=0, unit="actual")
def total_bias() -> Formula:
    """Sum of errors: the predicted total minus the actual total.

    Formula: sum(e), weighted by row.
    Undefined: with no rows.
    Strength: additive: the segments sum to the overall value.
    Limit: errors of opposite sign cancel.
    Use: when orders or budgets depend on the total.

    >>> round(df.regmetrics.total_bias("y", "p"), 3)
    20.0
    """
    return total(error)


@FAMILY.metric(direction="lower", best=0, unit="actual")
def medae() -> Formula:
    """Median absolute error.

    Formula: median(|e|).
    Undefined: with no rows.
    Strength: robust to outliers.
    Limit: ignores the largest half of the errors.
    Use: for the error of a typical row when the data has outliers.

    >>> round(df.regmetrics.medae("y", "p"), 3)
    10.0
    """
    return f.median(abs_error)


@FAMILY.metric(direction="lower", best=0, unit="actual")
def max_error() -> Formula:
    """Largest absolute error.

    Formula: max(|e|). Weights only select the rows.
    Undefined: with no rows.
    Strength: an upper bound on every observed error.
    Limit: depends on one row, and grows with the row count. It has no confidence interval.
    Use: when a single bad prediction is a failure.

    >>> round(df.regmetrics.max_error("y", "p"), 3)
    45.0
    """
    return f.largest(abs_error)


@FAMILY.metric(direction="closest", best=0, unit="actual")
def residual_quantile(*, quantile: Probability) -> Formula:
    """A quantile of the residuals, actual minus predicted.

    Formula: quantile(y - p).
    Undefined: with no rows.
    Strength: describes the lower and upper tails separately.
    Limit: extreme quantiles need many rows.
    Use: to size a safety stock, or a band around predictions.

    >>> round(df.regmetrics.residual_quantile("y", "p", quantile=0.9), 3)
    20.0
    """
    return f.quantile(f.residual, quantile)


@FAMILY.metric(direction="lower", best=0, unit="actual")
def abs_error_quantile(*, quantile: Probability) -> Formula:
    """A quantile of the absolute errors.

    Formula: quantile(|e|).
    Undefined: with no rows.
    Strength: describes the tail without depending on one row.
    Limit: ignores the size of the errors above it.
    Use: for service levels such as "90% of arrivals within 5 minutes".

    >>> round(df.regmetrics.abs_error_quantile("y", "p", quantile=0.9), 3)
    39.0
    """
    return f.quantile(abs_error, quantile)


@FAMILY.metric(direction="lower", best=0, unit="actual")
def residual_std(*, n_features: Count) -> Formula:
    """Residual standard error of a fit with `n_features` and an intercept.

    Formula: sqrt(mean(e²) * n / (n - n_features - 1)).
    Undefined: with n_features + 1 rows or fewer.
    Strength: corrects for the degrees of freedom of the fit.
    Limit: only meaningful on the rows that the model was fitted to.
    Use: to estimate the noise around a linear model.

    >>> round(df.regmetrics.residual_std("y", "p", n_features=1), 3)
    31.885
    """
    degrees_of_freedom = count() - n_features - 1
    standard_error = sqrt(mean(error**2) * count() / degrees_of_freedom)
    return where(degrees_of_freedom > 0, standard_error, f.undefined)


@FAMILY.metric(direction="lower", best=0)
def huber(*, delta: Positive = 1) -> Formula:
    """Huber loss: squared for small errors, linear for large ones.

    Formula: mean of e²/2 where |e| <= delta, else delta * (|e| - delta/2).
    Undefined: with no rows.
    Strength: smooth near zero, and outliers contribute only linearly.
    Limit: delta must be chosen in the actual's units.
    Use: to score a model that was trained on this loss.

    >>> round(df.regmetrics.huber("y", "p", delta=10), 3)
    142.5
    """
    return mean(where(abs_error <= delta, error**2 / 2, delta * (abs_error - delta / 2)))


@FAMILY.metric(direction="lower", best=0)
def pseudo_huber(*, delta: Positive = 1) -> Formula:
    """A smooth form of the Huber loss.

    Formula: mean(delta² * (sqrt(1 + (e/delta)²) - 1)).
    Undefined: with no rows.
    Strength: infinitely differentiable, and as robust as the Huber loss.
    Limit: delta must be chosen in the actual's units.
    Use: to score a boosted model that was trained on this loss.

    >>> round(df.regmetrics.pseudo_huber("y", "p", delta=10), 3)
    126.086
    """
    # Algebraically equal to the formula above, without its cancellation for small errors.
    stable_loss = error**2 / (sqrt(1 + (error / delta) ** 2) + 1)
    return mean(where(abs_error < _LINEAR_THRESHOLD * delta, stable_loss, delta * abs_error))


@FAMILY.metric(direction="lower", best=0)
def log_cosh() -> Formula:
    """Mean log-cosh of the errors; it does not overflow.

    Formula: mean(log(cosh(e))).
    Undefined: with no rows.
    Strength: like half the MSE for small errors and like MAE for large ones.
    Limit: changes from quadratic to linear near an error of 1, regardless of the units.
    Use: on standardized targets.

    >>> round(df.regmetrics.log_cosh("y", "p"), 3)
    17.445
    """
    square = error**2
    taylor_series = square * (1 / 2 - square * (1 / 12 - square / 45))
    closed_form = abs_error + f.log((1 + f.exp(-2 * abs_error)) / 2)
    return mean(where(abs_error < _TAYLOR_THRESHOLD, taylor_series, closed_form))


@FAMILY.metric(direction="lower", best=0)
def linex(*, a: NonZero = 1) -> Formula:
    """Linear-exponential loss: with a positive `a`, over-prediction costs exponentially.

    Formula: mean(exp(a*e) - a*e - 1).
    Undefined: with no rows.
    Strength: one parameter sets the asymmetry of the cost.
    Limit: overflows to infinity when a*e exceeds about 700, so scale `a` to the errors.
    Use: when errors of one sign cost far more than errors of the other.

    >>> round(df.regmetrics.linex("y", "p", a=0.05), 3)
    1.428
    """
    x = a * error
    taylor_series = x**2 * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x / 720))))
    closed_form = where(x == math.inf, x, f.exp(x) - x - 1)
    return mean(where(abs(x) < _TAYLOR_THRESHOLD, taylor_series, closed_form))


@FAMILY.metric(direction="lower", best=0, range=(0, 1), unit="score")
def error_gini() -> Formula:
    """Gini index of the absolute errors: how concentrated the error is in a few rows.

    Formula: 2 * cov(|e|, rank(|e|)) / mean(|e|), with ranks from 0 to 1.
    Undefined: when every prediction is exact.
    Strength: distinguishes uniform errors from a few large ones.
    Limit: ignores the size of the errors.
    Use: to choose between fixing a few cases and improving the whole model.

    >>> round(df.regmetrics.error_gini("y", "p"), 3)
    0.511
    """
    return 2 * f.covariance(abs_error, f.rank(abs_error)) / mean(abs_error)
