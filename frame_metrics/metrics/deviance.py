"""Errors on a log scale, deviances and divergences. A row outside the domain is never skipped."""

import math

from frame_metrics.formula import (
    Formula,
    actual,
    error,
    log,
    log1p,
    maximum,
    mean,
    minimum,
    predicted,
    sqrt,
    total,
    undefined,
    where,
)
from frame_metrics.metrics.registry import MetricFamily
from frame_metrics.options import Power

FAMILY = MetricFamily("deviance")

_IS_NON_NEGATIVE = (actual >= 0) & (predicted >= 0)


def _compute_xlogy(x: Formula, y: Formula) -> Formula:
    """Return x * log(y), defined as 0 at x = 0."""
    return where(x == 0, 0, x * log(y))


def _compute_log_factorial(x: Formula) -> Formula:
    """Return log(x!) by Stirling's series for (x + 8)!, which is accurate to 1e-13."""
    z = x + 9
    rising_factorial = (x + 1) * (x + 2) * (x + 3) * (x + 4) * (x + 5) * (x + 6) * (x + 7) * (x + 8)
    r = 1 / z**2
    correction = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / z
    return (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + correction - log(rising_factorial)


def compute_unit_deviance(estimate: Formula, power: float) -> Formula:
    """Return each row's Tweedie unit deviance of the actual from `estimate`."""
    y = actual
    p = estimate
    if power == 0:
        return (y - p) ** 2
    if power == 1:
        half_deviance = _compute_xlogy(y, y / abs(p)) - y + p  # abs converts -0.0 to 0.0
    elif power == 2:
        half_deviance = log(p / y) + y / p - 1
    else:
        a = 1 - power
        b = 2 - power
        half_deviance = maximum(y, 0) ** b / (a * b) - where(y == 0, 0, y * p**a) / a + p**b / b
    if power < 0:
        is_in_domain = p > 0
    elif power < 2:
        is_in_domain = (y >= 0) & (p >= 0)
    else:
        is_in_domain = (y > 0) & (p > 0)
    return where(is_in_domain, where(y == p, 0, 2 * half_deviance), undefined)


@FAMILY.metric(direction="lower", best=0)
def msle() -> Formula:
    """Mean squared logarithmic error.

    Formula: mean((log1p(p) - log1p(y))²).
    Undefined: if any value is -1 or less.
    Strength: measures ratios, yet accepts zeros.
    Limit: depends on the units for values near 1 and below.
    Use: as a loss for counts that span orders of magnitude; report RMSLE.

    >>> round(df.regmetrics.msle("y", "p"), 3)
    0.042
    """
    # |log1p(p) - log1p(y)| is rewritten with one logarithm, which halves the cost.
    lower = minimum(actual, predicted)
    return mean(where(lower > -1, log1p(abs(error) / (1 + lower)) ** 2, undefined))


@FAMILY.metric(direction="lower", best=0)
def rmsle() -> Formula:
    """Root mean squared logarithmic error.

    Formula: sqrt(mean((log1p(p) - log1p(y))²)).
    Undefined: if any value is -1 or less.
    Strength: roughly a typical relative error, and it accepts zeros.
    Limit: penalizes under-prediction more than equal over-prediction.
    Use: for sales, prices and counts with a long right tail.

    >>> round(df.regmetrics.rmsle("y", "p"), 3)
    0.206
    """
    return sqrt(msle().formula)


@FAMILY.metric(direction="lower", best=0)
def tweedie_deviance(*, power: Power) -> Formula:
    """Mean Tweedie deviance: power 0 is MSE, 1 Poisson and 2 gamma.

    Formula: 2 * mean(y^(2-k) / ((1-k)(2-k)) - y * p^(1-k) / (1-k) + p^(2-k) / (2-k)), k = power.
    Undefined: if p <= 0 (power < 0), a value is negative (power >= 1) or zero (power >= 2).
    Strength: the true mean minimizes it, and the variance may grow with the mean.
    Limit: values for different powers cannot be compared.
    Use: with a power between 1 and 2 for claim costs and other amounts with many zeros.

    >>> round(df.regmetrics.tweedie_deviance("y", "p", power=1.5), 3)
    0.452
    """
    return mean(compute_unit_deviance(predicted, power))


@FAMILY.metric(direction="lower", best=0)
def poisson_deviance() -> Formula:
    """Mean Poisson deviance.

    Formula: 2 * mean(y * log(y/p) - y + p). Predicting 0 for a positive count makes it infinite.
    Undefined: if any value is negative.
    Strength: suits a variance that grows with the mean, and accepts zero actuals.
    Limit: has no interpretable unit.
    Use: for counts and frequencies, with exposure as the weight.

    >>> round(df.regmetrics.poisson_deviance("y", "p"), 3)
    4.592
    """
    return mean(compute_unit_deviance(predicted, 1))


@FAMILY.metric(direction="lower", best=0)
def gamma_deviance() -> Formula:
    """Mean gamma deviance.

    Formula: 2 * mean(log(p/y) + y/p - 1).
    Undefined: if any value is zero or negative.
    Strength: depends only on ratios, and the true mean minimizes it.
    Limit: very sensitive to predictions near zero.
    Use: for claim sizes and durations.

    >>> round(df.regmetrics.gamma_deviance("y", "p"), 3)
    0.048
    """
    return mean(compute_unit_deviance(predicted, 2))


@FAMILY.metric(direction="lower", range=(-math.inf, math.inf))
def poisson_log_loss() -> Formula:
    """Mean negative log-likelihood of the actuals under Poisson rates p.

    Formula: mean(p - y * log(p) + log(y!)).
    Undefined: if any value is negative.
    Strength: comparable with the likelihoods of other count models.
    Limit: not zero for exact predictions, so it differs between data sets.
    Use: to choose between models of the same counts.

    >>> round(df.regmetrics.poisson_log_loss("y", "p"), 3)
    5.636
    """
    loss = predicted - _compute_xlogy(actual, predicted) + _compute_log_factorial(actual)
    return mean(where(_IS_NON_NEGATIVE, loss, undefined))


@FAMILY.metric(direction="lower")
def cross_entropy() -> Formula:
    """Cross-entropy of the predicted shares against the actual ones, in nats.

    Formula: -sum(y * log(p)).
    Undefined: if any value is negative.
    Strength: the usual loss for a predicted distribution.
    Limit: meaningful only when each column sums to 1 in the segment.
    Use: when a segment's rows are the parts of one whole, such as market shares.

    >>> round((df / df.sum()).regmetrics.cross_entropy("y", "p"), 3)
    1.583
    """
    return -total(where(_IS_NON_NEGATIVE, _compute_xlogy(actual, predicted), undefined))


@FAMILY.metric(direction="lower", best=0, range=(-math.inf, math.inf))
def kl_divergence() -> Formula:
    """Kullback-Leibler divergence of the predicted shares from the actual ones, in nats.

    Formula: sum(y * log(y/p)).
    Undefined: if any value is negative.
    Strength: zero only when the shares are the same.
    Limit: can be negative unless each column sums to 1; infinite if p = 0 where y > 0.
    Use: when a segment's rows are the parts of one whole.

    >>> round((df / df.sum()).regmetrics.kl_divergence("y", "p"), 3)
    0.017
    """
    return total(
        where(_IS_NON_NEGATIVE, _compute_xlogy(actual, actual / abs(predicted)), undefined)
    )


@FAMILY.metric(direction="lower", best=0)
def js_divergence() -> Formula:
    """Jensen-Shannon divergence between the predicted and the actual shares, in nats.

    Formula: sum(y * log(y/m) + p * log(p/m)) / 2, with m = (y + p) / 2.
    Undefined: if any value is negative.
    Strength: symmetric, and finite at zeros.
    Limit: at most log(2) only when each column sums to 1.
    Use: in place of `kl_divergence` when some shares are zero.

    >>> round((df / df.sum()).regmetrics.js_divergence("y", "p"), 3)
    0.004
    """
    mixture = (actual + predicted) / 2
    divergence = _compute_xlogy(actual, actual / mixture) + _compute_xlogy(
        predicted, predicted / mixture
    )
    return total(where(_IS_NON_NEGATIVE, divergence, undefined)) / 2
