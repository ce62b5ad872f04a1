"""Critical values and tail probabilities of Student's t distribution."""

import math
from statistics import NormalDist

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from frame_metrics.engines import Array

# Fisher's expansion has four correct digits from this many degrees of freedom per unit of z**2.
_MIN_EXPANSION_RATIO = 4
# Degrees of freedom are rounded to this many decimals, so that SciPy sees few distinct values.
_DEGREES_OF_FREEDOM_DECIMALS = 2


def compute_normal_critical_value(level: float) -> float:
    """Return the two-sided critical value of the standard normal distribution."""
    return -NormalDist().inv_cdf((1 - level) / 2)


def compute_critical_value(degrees_of_freedom: Array, level: float) -> Array:
    """Return the two-sided critical value of Student's t at the confidence `level`.

    Importing SciPy takes longer than most calls, so Fisher's expansion in powers of
    1 / degrees_of_freedom is used wherever it is accurate.
    """
    z = compute_normal_critical_value(level)
    needs_exact = degrees_of_freedom < _MIN_EXPANSION_RATIO * z**2
    inverse = 1 / np.where(needs_exact, np.inf, degrees_of_freedom)
    first_order = (z**2 + 1) / 4
    second_order = (5 * z**4 + 16 * z**2 + 3) / 96
    third_order = (3 * z**6 + 19 * z**4 + 17 * z**2 - 15) / 384
    correction = inverse * (first_order + inverse * (second_order + inverse * third_order))
    critical_values = np.asarray(z * (1 + correction))
    if needs_exact.any():
        rounded = np.round(degrees_of_freedom[needs_exact], _DEGREES_OF_FREEDOM_DECIMALS)
        distinct, indices = np.unique(rounded, return_inverse=True)
        critical_values[needs_exact] = -stdtrit(distinct, (1 - level) / 2)[indices]
    return critical_values


def compute_upper_tail_probability(t_statistic: Array, degrees_of_freedom: Array) -> Array:
    """Return the one-sided p-value P(T > t_statistic)."""
    is_undefined = np.isnan(t_statistic) | np.isnan(degrees_of_freedom)
    if is_undefined.all():  # Nothing can be tested, so SciPy is not imported.
        return np.full(is_undefined.shape, np.nan)
    return np.asarray(stdtr(degrees_of_freedom, -t_statistic))


def is_upper_tail_below(t_statistic: Array, degrees_of_freedom: Array, probability: float) -> Array:
    """Test whether P(T > t_statistic) < `probability`, for one-dimensional arrays.

    Bounds on Mills' ratio decide all but the cases near the threshold, without importing SciPy.
    """
    t, nu = t_statistic, degrees_of_freedom
    log_gamma = np.vectorize(math.lgamma, otypes=[float])
    with np.errstate(all="ignore"):
        valid_nu = np.where(nu > 0, nu, np.nan)
        log_scale = log_gamma((valid_nu + 1) / 2) - log_gamma(valid_nu / 2) - np.log(np.pi * nu) / 2
        upper = np.exp(log_scale - (nu - 1) / 2 * np.log1p(t**2 / nu)) / t
        lower = upper * (1 - nu / ((nu + 2) * t**2))
    is_below = np.asarray((t > 0) & (upper < probability))
    is_undecided = ~is_below & ~((t > 0) & (lower >= probability))
    if is_undecided.any():
        p_values = compute_upper_tail_probability(t[is_undecided], nu[is_undecided])
        is_below[is_undecided] = p_values < probability
    return is_below
