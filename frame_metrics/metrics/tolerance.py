"""The fraction of predictions within a tolerance of the actual."""

from frame_metrics.formula import Formula, actual, error, mean, predicted
from frame_metrics.formula.row_expressions import (
    ROUNDING,
    RelativeTo,
    is_error_at_most,
    is_within,
    make_zero_filter,
)
from frame_metrics.metrics.registry import MetricFamily
from frame_metrics.options import Factor, NonNegative, Zeros

FAMILY = MetricFamily("tolerance")


@FAMILY.metric(direction="higher", best=1, unit="share")
def within(
    *, tolerance: NonNegative, relative_to: RelativeTo = "actual", zeros: Zeros = "keep"
) -> Formula:
    """Share of predictions within a relative tolerance of the actual, boundary included.

    Formula: mean(|e| <= tolerance * |y|); with relative_to="predicted", of |p|.
    Undefined: with no rows.
    Strength: easy to interpret, and an outlier counts as only one row.
    Limit: ignores the size of errors outside the tolerance. A zero actual matches only zero.
    Use: when a contract or an industry convention specifies the tolerance.

    >>> round(df.regmetrics.within("y", "p", tolerance=0.05), 3)
    0.4
    """
    return mean(is_within(tolerance, relative_to), rows=make_zero_filter(zeros))


@FAMILY.metric(direction="higher", best=1, unit="share")
def a10(*, relative_to: RelativeTo = "actual", zeros: Zeros = "keep") -> Formula:
    """Share of predictions within 10% of the actual.

    Formula: mean(|e| <= 0.1 * |y|).
    Undefined: with no rows.
    Strength: discriminates between accurate models whose A20 is near 1.
    Limit: ignores the size of errors outside the tolerance.
    Use: for automated valuations, where it is also called PPE10.

    >>> round(df.regmetrics.a10("y", "p"), 3)
    0.6
    """
    return within(tolerance=0.1, relative_to=relative_to, zeros=zeros).formula


@FAMILY.metric(direction="higher", best=1, unit="share")
def a20(*, relative_to: RelativeTo = "actual", zeros: Zeros = "keep") -> Formula:
    """Share of predictions within 20% of the actual.

    Formula: mean(|e| <= 0.2 * |y|); relative_to="predicted" gives 0.8 <= y/p <= 1.2.
    Undefined: with no rows.
    Strength: unitless, robust to outliers, and easy to explain.
    Limit: discontinuous: errors of 21% and 200% count the same. Strict for actuals near zero.
    Use: as the primary metric for positive quantities, with an error magnitude such as RMSE.

    >>> round(df.regmetrics.a20("y", "p"), 3)
    0.6
    """
    return within(tolerance=0.2, relative_to=relative_to, zeros=zeros).formula


@FAMILY.metric(direction="higher", best=1, unit="share")
def a30(*, relative_to: RelativeTo = "actual", zeros: Zeros = "keep") -> Formula:
    """Share of predictions within 30% of the actual.

    Formula: mean(|e| <= 0.3 * |y|).
    Undefined: with no rows.
    Strength: still informative for noisy targets.
    Limit: ignores the size of errors outside the tolerance.
    Use: where 30% is the accepted tolerance, as for P30 in kidney-function estimates.

    >>> round(df.regmetrics.a30("y", "p"), 3)
    0.8
    """
    return within(tolerance=0.3, relative_to=relative_to, zeros=zeros).formula


@FAMILY.metric(direction="higher", best=1, unit="share")
def within_absolute(*, tolerance: NonNegative) -> Formula:
    """Share of predictions within an absolute tolerance of the actual, boundary included.

    Formula: mean(|e| <= tolerance).
    Undefined: with no rows.
    Strength: works for zero and negative actuals.
    Limit: one tolerance does not suit actuals of very different magnitudes.
    Use: for minutes, degrees and other scales with a natural tolerance.

    >>> round(df.regmetrics.within_absolute("y", "p", tolerance=10), 3)
    0.6
    """
    return mean(is_error_at_most(tolerance + 0.5 * ROUNDING * (abs(actual) + tolerance)))


@FAMILY.metric(direction="higher", best=1, unit="share")
def within_factor(*, factor: Factor = 2) -> Formula:
    """Share of predictions within a factor of the actual, two-fold by default.

    Formula: mean(1/factor <= p/y <= factor); an exact prediction of zero counts as within.
    Undefined: with no rows.
    Strength: symmetric in the ratio: double and half count the same.
    Limit: a prediction with the wrong sign is never within the factor.
    Use: for quantities that span orders of magnitude, such as doses and concentrations.

    >>> round(df.regmetrics.within_factor("y", "p", factor=1.25), 3)
    0.8
    """
    ratio = predicted / actual
    max_ratio = factor * (1 + ROUNDING)
    return mean((error == 0) | ((ratio * max_ratio >= 1) & (ratio <= max_ratio)))
