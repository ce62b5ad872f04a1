"""Correlations of predictions with actuals, and indices that combine correlation and error."""

from typing import Literal

from frame_metrics import formula as f
from frame_metrics.formula import Formula, actual, covariance, error, mean, predicted, rank, std
from frame_metrics.formula.row_expressions import abs_error
from frame_metrics.metrics.fit import r2
from frame_metrics.metrics.registry import MetricFamily
from frame_metrics.options import Count

FAMILY = MetricFamily("agreement")

_PEARSON = f.correlation(actual, predicted)


@FAMILY.metric(direction="higher", best=1, range=(-1, 1), unit="score")
def pearson() -> Formula:
    """Pearson's correlation of predictions and actuals.

    Formula: cov(y, p) / (std(y) * std(p)).
    Undefined: when either column is constant.
    Strength: shows what a linear recalibration could achieve.
    Limit: insensitive to bias and scale.
    Use: when only the linear association matters.

    >>> round(df.regmetrics.pearson("y", "p"), 3)
    0.977
    """
    return _PEARSON


@FAMILY.metric(direction="higher", best=1, range=(0, 1), unit="score")
def pearson_r2() -> Formula:
    """The squared correlation, which some tools call R².

    Formula: pearson².
    Undefined: when either column is constant.
    Strength: never negative.
    Limit: scores 1 for predictions that are doubled or negated.
    Use: to compare with work that reports it; otherwise `r2`.

    >>> round(df.regmetrics.pearson_r2("y", "p"), 3)
    0.954
    """
    return _PEARSON**2


@FAMILY.metric(direction="higher", best=1, range=(-1, 1), unit="score")
def spearman() -> Formula:
    """Spearman's rank correlation; ties share their mean rank.

    Formula: the correlation of rank(y) and rank(p).
    Undefined: when either column is constant.
    Strength: robust to outliers, and invariant to increasing transformations.
    Limit: ignores the size of errors.
    Use: when predictions are used for ranking.

    >>> round(df.regmetrics.spearman("y", "p"), 3)
    1.0
    """
    return f.correlation(rank(actual), rank(predicted))


@FAMILY.metric(direction="higher", best=1, range=(0, 1), unit="score")
def deviation_correlation() -> Formula:
    """The correlation of the absolute deviations from the mean.

    Formula: mean(|y - mean(y)| * |p - mean(p)|) / (std(y) * std(p)).
    Undefined: when either column is constant.
    Strength: shows whether the same rows are extreme in both columns.
    Limit: about 0.64 even for unrelated normal columns.
    Use: to compare with work that reports permetrics' absolute Pearson coefficient.

    >>> round(df.regmetrics.deviation_correlation("y", "p"), 3)
    0.977
    """
    mean_product = mean(abs(actual - mean(actual)) * abs(predicted - mean(predicted)))
    return f.minimum(mean_product / (std(actual) * std(predicted)), 1)


@FAMILY.metric(direction="higher", unit="squared")
def prediction_covariance(*, ddof: Count = 0) -> Formula:
    """Covariance of predictions and actuals.

    Formula: mean((y - mean(y)) * (p - mean(p))) * n / (n - ddof).
    Undefined: with ddof rows or fewer.
    Strength: a term in the decomposition of MSE.
    Limit: grows with the scale of the predictions, so it cannot rank models.
    Use: as a diagnostic.

    >>> round(df.regmetrics.prediction_covariance("y", "p"), 3)
    2388.0
    """
    return covariance(actual, predicted, ddof=ddof)


@FAMILY.metric(direction="higher", best=1, range=(-1, 1), unit="score")
def ccc(*, ddof: Count = 0) -> Formula:
    """Lin's concordance correlation: closeness to the line p = y.

    Formula: 2 * cov(y, p) / (var(y) + var(p) + bias²).
    Undefined: when both columns are the same constant, or with ddof rows or fewer.
    Strength: a correlation that also penalizes bias and wrong scale.
    Limit: increases with the variance of the actuals.
    Use: to check that two measurement methods agree.

    >>> round(df.regmetrics.ccc("y", "p"), 3)
    0.887
    """
    variance_sum = f.variance(actual, ddof=ddof) + f.variance(predicted, ddof=ddof)
    return 2 * covariance(actual, predicted, ddof=ddof) / (variance_sum + mean(error) ** 2)


@FAMILY.metric(direction="higher", best=1, unit="score")
def kge(*, version: Literal[2009, 2012] = 2009) -> Formula:
    """Kling-Gupta efficiency; the 2012 version divides each std by its mean.

    Formula: 1 - the distance of (pearson, mean(p)/mean(y), std(p)/std(y)) from (1, 1, 1).
    Undefined: when a column is constant, or a mean that it divides by is zero.
    Strength: gives equal weight to correlation, bias and variability.
    Limit: unstable for means near zero; the mean flow scores -0.41, not 0.
    Use: to calibrate hydrological models.

    >>> round(df.regmetrics.kge("y", "p"), 3)
    0.447
    """
    bias_ratio = mean(predicted) / mean(actual)
    variability_ratio = std(predicted) / std(actual)
    if version == 2012:
        variability_ratio = variability_ratio / bias_ratio
    return 1 - f.sqrt((_PEARSON - 1) ** 2 + (bias_ratio - 1) ** 2 + (variability_ratio - 1) ** 2)


@FAMILY.metric(direction="higher", best=1, unit="score")
def nse() -> Formula:
    """Nash-Sutcliffe efficiency: hydrology's name for R².

    Formula: 1 - sum(e²) / sum((y - mean(y))²).
    Undefined: when the actuals are all the same.
    Strength: above 0 is better than predicting the mean.
    Limit: peaks dominate it, and strong seasonality inflates it.
    Use: for river flows and water quality.

    >>> round(df.regmetrics.nse("y", "p"), 3)
    0.613
    """
    return r2().formula


@FAMILY.metric(direction="higher", best=1, range=(0, 1), unit="score")
def nnse() -> Formula:
    """Nash-Sutcliffe efficiency normalized to the range 0 to 1; the mean scores 0.5.

    Formula: 1 / (2 - NSE).
    Undefined: when the actuals are all the same.
    Strength: one very poor site cannot dominate an average.
    Limit: discriminates little between poor models.
    Use: to average over sites.

    >>> round(df.regmetrics.nnse("y", "p"), 3)
    0.721
    """
    return 1 / (2 - r2().formula)


@FAMILY.metric(direction="higher", best=1, range=(0, 1), unit="score")
def willmott_d() -> Formula:
    """Willmott's index of agreement.

    Formula: 1 - sum(e²) / sum((|p - mean(y)| + |y - mean(y)|)²).
    Undefined: when both columns are the same constant.
    Strength: bounded, and it penalizes bias.
    Limit: high even for poor models.
    Use: for climate and crop models.

    >>> round(df.regmetrics.willmott_d("y", "p"), 3)
    0.94
    """
    potential_error = abs(predicted - mean(actual)) + abs(actual - mean(actual))
    return f.maximum(1 - mean(error**2) / mean(potential_error**2), 0)


@FAMILY.metric(direction="higher", best=1, range=(-1, 1), unit="score")
def confidence_index() -> Formula:
    """Camargo and Sentelhas' performance index. It is not a confidence interval.

    Formula: pearson * willmott_d.
    Undefined: when either column is constant.
    Strength: combines precision and agreement.
    Limit: its usual grades are a convention.
    Use: for evapotranspiration models.

    >>> round(df.regmetrics.confidence_index("y", "p"), 3)
    0.918
    """
    return _PEARSON * willmott_d().formula


@FAMILY.metric(direction="higher", best=1, range=(-1, 1), unit="score")
def iic() -> Formula:
    """Index of ideality of correlation.

    Formula: pearson * min(a, b) / max(a, b); a is the MAE where p > y, b where p <= y.
    Undefined: when a column is constant, or one side has no rows.
    Strength: penalizes errors that are larger on one side.
    Limit: noisy in small segments.
    Use: for structure-activity models in chemistry.

    >>> round(df.regmetrics.iic("y", "p"), 3)
    0.414
    """
    mae_over = mean(abs_error, rows=error > 0)
    mae_under = mean(abs_error, rows=error <= 0)
    return _PEARSON * f.minimum(mae_over, mae_under) / f.maximum(mae_over, mae_under)


@FAMILY.metric(direction="higher", best=1, range=(-1, 1), unit="score")
def normalized_gini() -> Formula:
    """How well predictions order the actuals, relative to the perfect order.

    Formula: cov(y, rank(p)) / cov(y, rank(y)); ties share their mean rank.
    Undefined: when the actuals are all the same.
    Strength: large actuals have more weight, and it is independent of row order.
    Limit: insensitive to calibration.
    Use: for insurance pricing, with exposure as the weight.

    >>> round(df.regmetrics.normalized_gini("y", "p"), 3)
    1.0
    """
    return covariance(actual, rank(predicted)) / covariance(actual, rank(actual))
