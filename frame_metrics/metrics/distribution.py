"""Scores of a whole predictive distribution: from quantiles, from samples, or normal."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Literal

from frame_metrics.errors import format_value
from frame_metrics.formula import (
    Formula,
    actual,
    column,
    error,
    log,
    maximum,
    mean,
    normal_cdf,
    normal_pdf,
    sample_abs_error,
    sample_count,
    sample_mean_difference,
    undefined,
    where,
)
from frame_metrics.formula.derivatives import add_terms
from frame_metrics.formula.distributions import round_level
from frame_metrics.metrics.probabilistic import (
    FAMILY,
    PredictedQuantile,
    compute_pinball_loss,
    select_quantiles,
)
from frame_metrics.options import Name, OptionalNames, OptionalProbabilities


@dataclass(frozen=True, eq=False)
class WisComponents:
    """The row expressions that add up to the weighted interval score."""

    dispersion: Formula
    overprediction: Formula
    underprediction: Formula


def are_symmetric(levels: Sequence[float]) -> bool:
    """Return whether the ascending `levels` are the bounds of central intervals, or the median."""
    return [round_level(1 - level) for level in reversed(levels)] == list(map(round_level, levels))


def _sort_quantiles(quantiles: Sequence[PredictedQuantile]) -> list[PredictedQuantile]:
    return sorted(quantiles, key=lambda quantile: quantile.level)


def _sort_symmetric_quantiles(quantiles: Sequence[PredictedQuantile]) -> list[PredictedQuantile]:
    ascending = _sort_quantiles(quantiles)
    levels = [quantile.level for quantile in ascending]
    if not are_symmetric(levels):
        raise ValueError(
            f"wis needs quantile levels that are symmetric about 0.5, not {format_value(levels)}; "
            "select symmetric ones with quantiles=, or use crps, which takes any levels"
        )
    return ascending


def compute_wis_components(quantiles: Sequence[PredictedQuantile]) -> WisComponents:
    """Return each row's components, as defined by Bracher, Ray, Gneiting and Reich (2021)."""
    ascending = _sort_symmetric_quantiles(quantiles)
    widths = []
    excesses = []
    shortfalls = []
    for lower, upper in zip(ascending, reversed(ascending), strict=True):
        if lower.level > 0.5:
            break
        weight = 0.5 if lower is upper else 1  # The median is an interval with half the weight.
        widths.append(lower.level * (upper.value - lower.value))
        excesses.append(weight * maximum(lower.value - actual, 0))
        shortfalls.append(weight * maximum(actual - upper.value, 0))
    scale = 2 / len(ascending)
    return WisComponents(*(scale * add_terms(terms) for terms in (widths, excesses, shortfalls)))


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def wis(*, columns: OptionalNames = None, quantiles: OptionalProbabilities = None) -> Formula:
    """Weighted interval score of the central intervals and the median.

    Formula: 2 * the mean over quantiles of the pinball loss, for levels symmetric about 0.5.
    Undefined: with no rows.
    Strength: the score of forecast hubs; it equals `crps` on the same quantiles.
    Limit: depends on which quantiles are given, and large actuals dominate it.
    Use: to rank quantile forecasts.

    >>> grid = dict(columns=["lo", "p", "hi"], quantiles=[0.25, 0.5, 0.75])
    >>> round(df.assign(lo=df.p - 20, hi=df.p + 20).regmetrics.wis("y", "p", **grid), 3)
    17.333
    """
    ascending = _sort_symmetric_quantiles(select_quantiles(columns, quantiles))
    losses = [compute_pinball_loss(quantile.value, quantile.level) for quantile in ascending]
    return mean(2 / len(losses) * add_terms(losses))


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def wis_dispersion(
    *, columns: OptionalNames = None, quantiles: OptionalProbabilities = None
) -> Formula:
    """The part of WIS that comes from the widths of the intervals.

    Formula: mean(2 / L * the sum over intervals of lower level * (upper - lower)), for L quantiles.
    Undefined: with no rows.
    Strength: measures sharpness in the units of WIS.
    Limit: does not use the actuals. It is not `dispersion`, which is the valuation metric COD.
    Use: with `wis_overprediction` and `wis_underprediction`; the three add up to `wis`.

    >>> grid = dict(columns=["lo", "p", "hi"], quantiles=[0.25, 0.5, 0.75])
    >>> bands = df.assign(lo=df.p - 20, hi=df.p + 20)
    >>> round(bands.regmetrics.wis_dispersion("y", "p", **grid), 3)
    6.667
    """
    return mean(compute_wis_components(select_quantiles(columns, quantiles)).dispersion)


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def wis_overprediction(
    *, columns: OptionalNames = None, quantiles: OptionalProbabilities = None
) -> Formula:
    """The part of WIS that comes from actuals below the intervals.

    Formula: mean(2 / L * (the sum of max(lower - y, 0) + max(median - y, 0) / 2)), for L quantiles.
    Undefined: with no rows.
    Strength: shows how much of WIS is due to forecasts that are too high.
    Limit: any forecast that is low enough scores 0.
    Use: with `wis_dispersion` and `wis_underprediction`; the three add up to `wis`.

    >>> grid = dict(columns=["lo", "p", "hi"], quantiles=[0.25, 0.5, 0.75])
    >>> bands = df.assign(lo=df.p - 20, hi=df.p + 20)
    >>> round(bands.regmetrics.wis_overprediction("y", "p", **grid), 3)
    7.0
    """
    return mean(compute_wis_components(select_quantiles(columns, quantiles)).overprediction)


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def wis_underprediction(
    *, columns: OptionalNames = None, quantiles: OptionalProbabilities = None
) -> Formula:
    """The part of WIS that comes from actuals above the intervals.

    Formula: mean(2 / L * (the sum of max(y - upper, 0) + max(y - median, 0) / 2)), for L quantiles.
    Undefined: with no rows.
    Strength: shows how much of WIS is due to forecasts that are too low.
    Limit: any forecast that is high enough scores 0.
    Use: with `wis_dispersion` and `wis_overprediction`; the three add up to `wis`.

    >>> grid = dict(columns=["lo", "p", "hi"], quantiles=[0.25, 0.5, 0.75])
    >>> bands = df.assign(lo=df.p - 20, hi=df.p + 20)
    >>> round(bands.regmetrics.wis_underprediction("y", "p", **grid), 3)
    3.667
    """
    return mean(compute_wis_components(select_quantiles(columns, quantiles)).underprediction)


@FAMILY.metric(direction="lower", best=0, unit="share", scores_quantiles=True)
def crossing_rate(
    *, columns: OptionalNames = None, quantiles: OptionalProbabilities = None
) -> Formula:
    """Share of forecasts whose quantiles are out of order.

    Formula: mean(some quantile is below that of a lower level).
    Undefined: with no rows.
    Strength: finds invalid distributions, which `wis` and `crps` score without an error.
    Limit: does not measure how far the quantiles cross.
    Use: as a check on models that fit each quantile separately.

    >>> grid = dict(columns=["lo", "p"], quantiles=[0.1, 0.5])
    >>> df.assign(lo=100).regmetrics.crossing_rate("y", "p", **grid)
    0.2
    """
    values = [quantile.value for quantile in _sort_quantiles(select_quantiles(columns, quantiles))]
    pairs = list(pairwise(values)) or [(values[0], values[0])]  # One quantile never crosses.
    return mean(reduce(operator.or_, (higher < lower for lower, higher in pairs)))


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def sample_crps(*, estimator: Literal["empirical", "fair"] = "empirical") -> Formula:
    """Continuous ranked probability score of each forecast's samples.

    Formula: mean(mean|x - y| - sum|x_i - x_j| / (2 m²)), for m samples x; "fair" has 2 m (m - 1).
    Undefined: with no rows; with "fair", also if a forecast has a single sample.
    Strength: a proper scoring rule in the actual's units; it is the MAE for a single sample.
    Limit: "empirical" is biased upwards for few samples, so use "fair" if their number differs.
    Use: for ensembles and posterior draws.

    >>> draws = df.assign(samples=[[p - 20, p, p + 20] for p in df.p])
    >>> round(draws.regmetrics.sample_crps("y", "samples"), 3)
    15.111
    """
    spread = sample_mean_difference / 2
    if estimator == "fair":
        spread = spread * sample_count / (sample_count - 1)
    # Both estimators are non-negative, but rounding can take their difference below zero.
    return mean(maximum(sample_abs_error - spread, 0))


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def normal_crps(*, std: Name) -> Formula:
    """Continuous ranked probability score of a normal distribution with the prediction as its mean.

    Formula: mean(|e| * (2 * cdf(z) - 1) + std * (2 * pdf(z) - 1 / sqrt(pi))), with z = |e| / std.
    Undefined: with no rows, or if any std is negative.
    Strength: exact, and in the actual's units; it is the MAE where std is 0.
    Limit: assumes a normal predictive distribution.
    Use: for Gaussian processes and other models that predict a mean and a standard deviation.

    >>> round(df.assign(sd=20).regmetrics.normal_crps("y", "p", std="sd"), 3)
    14.049
    """
    scale = column(std)
    z = abs(error) / scale
    sharpness = scale * (2 * normal_pdf(z) - 1 / math.sqrt(math.pi))
    score = abs(error) * (2 * normal_cdf(z) - 1) + sharpness
    return mean(where(scale > 0, score, where(scale == 0, abs(error), undefined)))


@FAMILY.metric(direction="lower", scores_quantiles=True)
def normal_log_score(*, std: Name) -> Formula:
    """Negative log density of a normal distribution with the prediction as its mean.

    Formula: mean(log(std) + log(2 * pi) / 2 + (e / std)^2 / 2).
    Undefined: with no rows, or unless every std is positive.
    Strength: a proper scoring rule; the negative log-likelihood per row.
    Limit: one overconfident forecast can dominate it, and it depends on the actual's units.
    Use: to compare likelihood-based models on the same data.

    >>> round(df.assign(sd=20).regmetrics.normal_log_score("y", "p", std="sd"), 3)
    4.677
    """
    scale = column(std)
    score = log(scale) + math.log(2 * math.pi) / 2 + (error / scale) ** 2 / 2
    return mean(where(scale > 0, score, undefined))
