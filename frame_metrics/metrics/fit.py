"""Errors relative to the dispersion of the actuals, or to the best constant prediction."""

import math
from typing import Literal

from frame_metrics import formula as f
from frame_metrics.formula import Formula, actual, count, error, mean, sqrt, variance
from frame_metrics.formula.row_expressions import abs_error
from frame_metrics.metrics.deviance import compute_unit_deviance
from frame_metrics.metrics.probabilistic import compute_pinball_loss
from frame_metrics.metrics.registry import MetricFamily
from frame_metrics.options import Count, Power, Probability

FAMILY = MetricFamily("fit")

_RMSE = sqrt(mean(error**2))
_IQR = f.quantile(actual, 0.75) - f.quantile(actual, 0.25)


@FAMILY.metric(direction="higher", best=1, unit="score")
def r2() -> Formula:
    """Coefficient of determination: 0 is no better than the segment's mean.

    Formula: 1 - sum(e²) / sum((y - mean(y))²).
    Undefined: when the actuals are all the same.
    Strength: unitless, and it penalizes bias, unlike the squared correlation.
    Limit: low in any segment whose actuals vary little, however small the errors.
    Use: to compare models on the same rows.

    >>> round(df.regmetrics.r2("y", "p"), 3)
    0.613
    """
    return 1 - mean(error**2) / variance(actual)


@FAMILY.metric(direction="higher", best=1, unit="score")
def adjusted_r2(*, n_features: Count) -> Formula:
    """R² with a penalty for the number of features, the intercept not counted.

    Formula: 1 - (1 - R²) * (n - 1) / (n - n_features - 1), with n the segment's rows.
    Undefined: with constant actuals, or n_features + 1 rows or fewer.
    Strength: does not increase with every added feature.
    Limit: only meaningful on the rows that the model was fitted to.
    Use: to compare linear fits of different sizes.

    >>> round(df.regmetrics.adjusted_r2("y", "p", n_features=1), 3)
    0.484
    """
    degrees_of_freedom = count() - n_features - 1
    adjusted = 1 - (1 - r2().formula) * (count() - 1) / degrees_of_freedom
    return f.where(degrees_of_freedom > 0, adjusted, f.undefined)


@FAMILY.metric(direction="higher", best=1, unit="score")
def explained_variance() -> Formula:
    """R² as it would be with the bias removed.

    Formula: 1 - var(e) / var(y).
    Undefined: when the actuals are all the same.
    Strength: its difference from R² is the gain from a constant correction.
    Limit: a model with a constant error scores 1.
    Use: with R², to find bias.

    >>> round(df.regmetrics.explained_variance("y", "p"), 3)
    0.623
    """
    return 1 - variance(error) / variance(actual)


@FAMILY.metric(direction="lower", best=0, unit="ratio")
def rrse() -> Formula:
    """Root relative squared error: RMSE divided by that of predicting the segment's mean.

    Formula: sqrt(sum(e²) / sum((y - mean(y))²)).
    Undefined: when the actuals are all the same.
    Strength: unitless; below 1 is better than predicting the mean.
    Limit: it is sqrt(1 - R²), with the same limitations.
    Use: to compare errors across targets.

    >>> round(df.regmetrics.rrse("y", "p"), 3)
    0.622
    """
    return sqrt(mean(error**2) / variance(actual))


@FAMILY.metric(direction="lower", best=0, unit="ratio")
def rae() -> Formula:
    """Relative absolute error: MAE divided by that of predicting the segment's mean.

    Formula: sum(|e|) / sum(|y - mean(y)|).
    Undefined: when the actuals are all the same.
    Strength: unitless, and less sensitive to outliers than RRSE.
    Limit: the mean is a weak baseline for data with a trend.
    Use: to compare errors across targets.

    >>> round(df.regmetrics.rae("y", "p"), 3)
    0.523
    """
    return mean(abs_error) / mean(abs(actual - mean(actual)))


@FAMILY.metric(direction="lower", best=0, unit="ratio")
def nrmse(*, normalize: Literal["mean", "range", "std", "iqr"] = "mean") -> Formula:
    """RMSE divided by the mean, range, standard deviation or interquartile range of the actuals.

    Formula: RMSE / |mean(y)|, or / (max(y) - min(y)), std(y) or IQR(y).
    Undefined: when that divisor is zero.
    Strength: unitless.
    Limit: the four forms cannot be compared, and the range grows with the row count.
    Use: to compare RMSE across targets; "mean" is the CV(RMSE) of energy models.

    >>> round(df.regmetrics.nrmse("y", "p", normalize="range"), 3)
    0.225
    """
    divisors = {
        "mean": abs(mean(actual)),
        "range": f.largest(actual) - f.smallest(actual),
        "std": f.std(actual),
        "iqr": _IQR,
    }
    return _RMSE / divisors[normalize]


@FAMILY.metric(direction="higher", range=(0, math.inf), unit="ratio")
def rpd() -> Formula:
    """Ratio of performance to deviation.

    Formula: the sample standard deviation of y, divided by RMSE.
    Undefined: with one row, or when every prediction is exact.
    Strength: unitless.
    Limit: skewed actuals inflate it.
    Use: in spectroscopy and soil science, where it is conventional.

    >>> round(df.regmetrics.rpd("y", "p"), 3)
    1.797
    """
    return f.std(actual, ddof=1) / _RMSE


@FAMILY.metric(direction="higher", range=(0, math.inf), unit="ratio")
def rpiq() -> Formula:
    """Ratio of performance to the interquartile range.

    Formula: IQR(y) / RMSE.
    Undefined: when every prediction is exact.
    Strength: unlike RPD, not inflated by skewed actuals.
    Limit: zero when most actuals are the same.
    Use: in place of RPD for skewed targets.

    >>> round(df.regmetrics.rpiq("y", "p"), 3)
    2.024
    """
    return _IQR / _RMSE


@FAMILY.metric(direction="higher", best=1, unit="score")
def d2_tweedie(*, power: Power) -> Formula:
    """Share of the Tweedie deviance explained; with power 0 it is R².

    Formula: 1 - deviance(y, p) / deviance(y, mean(y)).
    Undefined: with constant actuals, or values outside the deviance's domain.
    Strength: expresses a deviance on the scale of R².
    Limit: near zero even for good models of rare events.
    Use: for generalized linear models.

    >>> round(df.regmetrics.d2_tweedie("y", "p", power=1), 3)
    0.599
    """
    null_deviance = mean(compute_unit_deviance(mean(actual), power))
    return 1 - mean(compute_unit_deviance(f.predicted, power)) / null_deviance


@FAMILY.metric(direction="higher", best=1, unit="score", scores_quantiles=True)
def d2_pinball(*, quantile: Probability = 0.5) -> Formula:
    """Share of the pinball loss explained.

    Formula: 1 - pinball(y, p) / pinball(y, c), with c the constant that has the least loss.
    Undefined: when that constant has no loss.
    Strength: expresses a quantile loss on the scale of R².
    Limit: extreme quantiles need many rows.
    Use: for quantile regression.

    >>> round(df.regmetrics.d2_pinball("y", "p", quantile=0.9), 3)
    -0.088
    """
    constant = f.quantile(actual, quantile, interpolate=False)
    null_loss = mean(compute_pinball_loss(constant, quantile))
    return 1 - mean(compute_pinball_loss(f.predicted, quantile)) / null_loss


@FAMILY.metric(direction="higher", best=1, unit="score")
def d2_absolute_error() -> Formula:
    """Share of the absolute error explained, relative to predicting the median.

    Formula: 1 - sum(|e|) / sum(|y - median(y)|).
    Undefined: when the actuals are all the same.
    Strength: an analogue of R² that is less sensitive to outliers.
    Limit: usually lower than R², and less widely known.
    Use: for models trained on absolute error.

    >>> round(df.regmetrics.d2_absolute_error("y", "p"), 3)
    0.438
    """
    return 1 - mean(abs_error) / mean(abs(actual - f.median(actual)))


@FAMILY.metric(direction="higher", best=1, unit="score")
def overall_index() -> Formula:
    """The mean of R² and one minus the range-normalized RMSE.

    Formula: (R² + 1 - RMSE / (max(y) - min(y))) / 2.
    Undefined: when the actuals are all the same.
    Strength: combines two common metrics.
    Limit: both terms depend on the same squared errors.
    Use: to compare with irrigation studies that report it.

    >>> round(df.regmetrics.overall_index("y", "p"), 3)
    0.694
    """
    return (r2().formula + 1 - nrmse(normalize="range").formula) / 2
