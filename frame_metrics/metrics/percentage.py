"""Errors relative to the actual, as fractions. `zeros="drop"` excludes zero actuals."""

import math

from frame_metrics.formula import (
    Formula,
    actual,
    arctan,
    error,
    mean,
    median,
    predicted,
    relative,
    sqrt,
    total,
)
from frame_metrics.formula.row_expressions import (
    abs_error,
    abs_pct_error,
    make_zero_filter,
    pct_error,
)
from frame_metrics.metrics.registry import MetricFamily
from frame_metrics.options import Zeros

FAMILY = MetricFamily("percentage")


@FAMILY.metric(direction="lower", best=0, unit="fraction")
def mape(*, zeros: Zeros = "keep") -> Formula:
    """Mean absolute percentage error, as a fraction.

    Formula: mean(|e / y|). An error on a zero actual makes it infinite.
    Undefined: with no rows, or an infinite actual.
    Strength: unitless and widely known.
    Limit: unbounded for actuals near zero, and favors under-prediction.
    Use: for actuals well above zero; otherwise WMAPE or MASE.

    >>> round(df.regmetrics.mape("y", "p"), 3)
    0.14
    """
    return mean(abs_pct_error, rows=make_zero_filter(zeros))


@FAMILY.metric(direction="lower", best=0, range=(0, 2), unit="fraction")
def smape(*, zeros: Zeros = "keep") -> Formula:
    """Symmetric mean absolute percentage error, from 0 to 2.

    Formula: mean(2 * |e| / (|y| + |p|)).
    Undefined: with no rows, or an infinite value.
    Strength: bounded, also at zero.
    Limit: any error on a zero actual scores 2, and under-prediction is penalized more.
    Use: to compare with the M3 and M4 competitions, which give 100 times this.

    >>> round(df.regmetrics.smape("y", "p"), 3)
    0.148
    """
    return 2 * mean(relative(abs_error, abs(actual) + abs(predicted)), rows=make_zero_filter(zeros))


@FAMILY.metric(direction="lower", best=0, unit="fraction")
def wmape(*, zeros: Zeros = "keep") -> Formula:
    """Total absolute error as a fraction of the total actual; also called WAPE.

    Formula: sum(|e|) / sum(|y|).
    Undefined: when every actual is zero.
    Strength: accepts zero actuals, and large actuals have more weight.
    Limit: insensitive to poor predictions of small actuals.
    Use: for demand and revenue.

    >>> round(df.regmetrics.wmape("y", "p"), 3)
    0.136
    """
    return total(abs_error, rows=make_zero_filter(zeros)) / total(
        abs(actual), rows=make_zero_filter(zeros)
    )


@FAMILY.metric(direction="closest", best=0, unit="fraction")
def mpe(*, zeros: Zeros = "keep") -> Formula:
    """Mean percentage error; positive means over-prediction of positive actuals.

    Formula: mean(e / y). An error on a zero actual makes it infinite.
    Undefined: with no rows, or errors of both signs on zero actuals.
    Strength: a unitless measure of bias.
    Limit: small actuals dominate it, and signs cancel.
    Use: when each row's relative bias matters equally; otherwise `pbias`.

    >>> round(df.regmetrics.mpe("y", "p"), 3)
    -0.01
    """
    return mean(pct_error, rows=make_zero_filter(zeros))


@FAMILY.metric(direction="closest", best=0, unit="fraction")
def pbias(*, zeros: Zeros = "keep") -> Formula:
    """The error of the total, as a fraction of the actual total.

    Formula: sum(e) / sum(y). It is positive if the predicted total is too high.
    Undefined: when the actuals sum to zero.
    Strength: accepts zero actuals, and is comparable across segments.
    Limit: unstable if actuals cancel. The sign is hydroGOF's; hydroeval and Moriasi reverse it.
    Use: for forecast bias in planning, and water balance in hydrology.

    >>> round(df.regmetrics.pbias("y", "p"), 3)
    0.03
    """
    return total(error, rows=make_zero_filter(zeros)) / total(actual, rows=make_zero_filter(zeros))


@FAMILY.metric(direction="lower", best=0, unit="fraction")
def mdape(*, zeros: Zeros = "keep") -> Formula:
    """Median absolute percentage error, as a fraction.

    Formula: median(|e / y|).
    Undefined: with no rows, or an infinite actual.
    Strength: robust to a few zero actuals or outliers.
    Limit: ignores the largest half of the errors.
    Use: for the typical error of price estimates.

    >>> round(df.regmetrics.mdape("y", "p"), 3)
    0.1
    """
    return median(abs_pct_error, rows=make_zero_filter(zeros))


@FAMILY.metric(direction="lower", best=0, range=(0, math.pi / 2))
def maape(*, zeros: Zeros = "keep") -> Formula:
    """Mean arctangent absolute percentage error, in radians.

    Formula: mean(arctan(|e / y|)).
    Undefined: with no rows, or an infinite actual.
    Strength: close to MAPE for small errors, and finite at zero.
    Limit: an angle is hard to explain, and it saturates for large errors.
    Use: for intermittent demand.

    >>> round(df.regmetrics.maape("y", "p"), 3)
    0.137
    """
    return mean(arctan(abs_pct_error), rows=make_zero_filter(zeros))


@FAMILY.metric(direction="lower", best=0, unit="fraction")
def rmspe(*, zeros: Zeros = "keep") -> Formula:
    """Root mean squared percentage error, as a fraction.

    Formula: sqrt(mean((e / y)²)). An error on a zero actual makes it infinite.
    Undefined: with no rows, or an infinite actual.
    Strength: unitless, and sensitive to large relative errors.
    Limit: one small actual can dominate it.
    Use: for actuals well above zero.

    >>> round(df.regmetrics.rmspe("y", "p"), 3)
    0.186
    """
    return sqrt(mean(abs_pct_error**2, rows=make_zero_filter(zeros)))
