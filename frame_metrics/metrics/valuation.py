"""The IAAO ratio study, as fractions. The sale price is the actual."""

import math

from frame_metrics import formula as f
from frame_metrics.formula import Formula, actual, mean, predicted
from frame_metrics.formula.functions import to_divisor
from frame_metrics.metrics.registry import MetricFamily

FAMILY = MetricFamily("valuation")

_RATIO = f.where(f.error == 0, 1, predicted / to_divisor(actual))
_MEDIAN = f.median(_RATIO)


@FAMILY.metric(direction="closest", best=1, unit="ratio")
def median_ratio() -> Formula:
    """The level of valuation: the median ratio of prediction to actual.

    Formula: median(p / y).
    Undefined: with no rows.
    Strength: robust to atypical sales.
    Limit: does not measure uniformity.
    Use: first in a ratio study.

    >>> round(df.regmetrics.median_ratio("y", "p"), 3)
    1.0
    """
    return _MEDIAN


@FAMILY.metric(direction="lower", best=0, unit="fraction")
def dispersion() -> Formula:
    """The coefficient of dispersion of a ratio study, as a fraction.

    Formula: mean(|r - median(r)|) / |median(r)|, with r = p / y.
    Undefined: when the median ratio is zero.
    Strength: measures uniformity independently of the level.
    Limit: sales at a nominal price inflate it.
    Use: to check that similar properties are valued consistently.

    >>> round(df.regmetrics.dispersion("y", "p"), 3)
    0.14
    """
    return mean(abs(_RATIO - _MEDIAN)) / abs(_MEDIAN)


@FAMILY.metric(direction="closest", best=1, unit="ratio")
def prd() -> Formula:
    """Price-related differential: above 1, low-priced properties are relatively overvalued.

    Formula: mean(p / y) / (sum(p) / sum(y)).
    Undefined: when either sum is zero.
    Strength: simple and well established.
    Limit: a few expensive properties can dominate it.
    Use: as a first check for regressivity.

    >>> round(df.regmetrics.prd("y", "p"), 3)
    0.961
    """
    return mean(_RATIO) / (mean(predicted) / mean(actual))


@FAMILY.metric(direction="closest", best=0, unit="fraction")
def prb() -> Formula:
    """Price-related bias: the relative change in the ratio when value doubles.

    Formula: the slope of (r - m) / m on log2((p/m + y) / 2), with r = p / y and m = median(r).
    Undefined: when all values are the same, an actual is zero, or p/m + y is not positive.
    Strength: quantifies regressivity, and is more robust to outliers than PRD.
    Limit: detects only a linear trend.
    Use: with PRD; negative is regressive.

    >>> round(df.regmetrics.prb("y", "p"), 3)
    0.299
    """
    log2_value = f.log((predicted / _MEDIAN + actual) / 2) / math.log(2)
    return f.covariance(log2_value, _RATIO) / _MEDIAN / f.variance(log2_value)
