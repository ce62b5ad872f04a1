"""Ranks and relative skill. Tables, findings and the page take their winners and ties from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.estimates import MissingIntervalReason
from frame_metrics.inference.ranking.confidence_set import compute_confidence_set_p_values
from frame_metrics.inference.ranking.pair_tests import to_distance
from frame_metrics.inference.ranking.shared_rows import PairScores, PairTests, validate_pair_count
from frame_metrics.metrics.registry import Metric

type RatioBounds = tuple[float, float] | None

# Log ratios that agree to this many decimals are tied, whatever the order of their summation.
_TIE_DECIMALS = 12


class ConfidenceSet(NamedTuple):
    """The model confidence set, by [segment, model].

    A model with a value but without a test is a member, and has a `missing_reason`.
    """

    p_value: Array
    is_member: Array
    missing_reason: Array


@dataclass(frozen=True, eq=False)
class Ranking:
    """The standing of each model by one metric. The arrays are indexed by [segment, model].

    Attributes:
        unit_counts: The number of rows or tasks that the model has.
        coverage: Their fraction of the rows or tasks that any model has.
        values: The score on those rows, or the mean score over those tasks.
        ranks: From 1 for the best, or NaN. Ties get the minimum rank.
        relative_skill: The geometric mean of the model's ratios to every model, itself included.
        has_equal_coverage: For each segment, whether its models have the same rows or tasks. If
            not, `ranks` follows the paired comparisons, and need not be in the order of `values`.
        confidence_set: None without a confidence level.
        statistics: Further columns of the result by name, such as "skill_score".
    """

    unit_counts: Array
    coverage: Array
    values: Array
    ranks: Array
    relative_skill: Array
    has_equal_coverage: Array
    confidence_set: ConfidenceSet | None = None
    statistics: Mapping[str, Array] = frozendict()


def validate_ratio_bounds(bounds: object) -> RatioBounds:
    match bounds:
        case None:
            return None
        case [Real() as low, Real() as high] if 0 < float(low) <= 1 <= float(high) < np.inf:
            if low != high:
                return float(low), float(high)
    raise ValueError(
        f"ratio_bounds={format_value(bounds)} is invalid; pass two different finite numbers with "
        "0 < low <= 1 <= high, such as (0.01, 100)"
    )


def rank_losses(losses: Array) -> Array:
    """Rank `losses`, by [segment, model], from 1 for the lowest. Ties get the minimum rank."""
    order = losses.argsort(axis=1, kind="stable")
    ordered = np.take_along_axis(losses, order, axis=1)
    starts_tie = np.ones(losses.shape, bool)
    starts_tie[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    ordered_ranks = np.maximum.accumulate(starts_tie * np.arange(1, losses.shape[1] + 1), axis=1)
    ranks = np.empty(losses.shape)
    np.put_along_axis(ranks, order, ordered_ranks, axis=1)
    return np.where(np.isnan(losses), np.nan, ranks)


def compute_log_ratios(metric: Metric, values: Array, rivals: Array, bounds: RatioBounds) -> Array:
    """Return the log of the ratio of two scores' distances. Equal scores have the ratio 1."""
    with np.errstate(all="ignore"):
        distances = to_distance(metric, values)
        rival_distances = to_distance(metric, rivals)
        log_ratios = np.log(distances) - np.log(rival_distances)
    log_ratios[distances == rival_distances] = 0
    return _clip_log_ratios(log_ratios, bounds)


def _clip_log_ratios(log_ratios: Array, bounds: RatioBounds) -> Array:
    if bounds is None:
        return log_ratios
    low, high = bounds
    return np.asarray(np.clip(log_ratios, math.log(low), math.log(high)))


def average_over_rivals(pair_values: Array, is_compared: Array) -> Array:
    """Average `pair_values`, by [segment, i, j], over the j that i is compared with.

    The result is NaN for a model that is compared only with itself while other models exist.
    """
    counts = is_compared.sum(axis=2)
    is_isolated = (counts == 1) & ((counts > 0).sum(axis=1, keepdims=True) > 1)
    with np.errstate(invalid="ignore"):
        means = np.where(is_compared, pair_values, 0).sum(axis=2) / counts
    return np.asarray(np.where(is_isolated, np.nan, means))


def rank_by_skill(log_skill: Array, fallback_losses: Array, has_ratios: Array) -> Array:
    """Rank by relative skill in the segments where `has_ratios`, and elsewhere by the fallback."""
    return rank_losses(
        np.where(has_ratios[:, None], log_skill.round(_TIE_DECIMALS), fallback_losses)
    )


def build_confidence_set(
    tests: PairTests,
    is_worse: Array,
    has_value: Array,
    has_equal_coverage: Array,
    options: ConfidenceOptions,
) -> ConfidenceSet:
    """Return the set for the tests of the pairs in which both models have a value."""
    is_pair = has_value[:, :, None] & has_value[:, None, :]
    is_pair &= ~np.eye(has_value.shape[1], dtype=bool)
    p_values = compute_confidence_set_p_values(
        np.where(is_pair, tests.p_value, np.nan),
        is_worse,
        tests.variance,
        has_equal_coverage,
        options.seed,
    )
    p_values[has_value & ~is_pair.any(axis=2)] = 1  # the only model of its segment
    reasons = np.where(is_pair, tests.missing_reason, 0).max(axis=2, initial=0)
    reasons = np.where(has_value, reasons, MissingIntervalReason.NON_FINITE_VALUE)
    return ConfidenceSet(
        p_value=p_values,
        is_member=has_value & ~(p_values < 1 - options.level),
        missing_reason=np.where(np.isnan(p_values), reasons, 0),
    )


def rank_on_rows(
    pairs: PairScores,
    metric: Metric,
    confidence: ConfidenceOptions | None = None,
    baseline: int | None = None,
    bounds: RatioBounds = None,
) -> Ranking:
    """Rank the models of each segment, comparing each pair on the rows that both predicted."""
    shared_values = pairs.shared_values
    validate_pair_count(*shared_values.shape[:2])
    values = np.diagonal(shared_values, axis1=1, axis2=2)
    has_value = ~np.isnan(values)
    is_compared = ~np.isnan(shared_values) & has_value[:, :, None]
    is_compared = is_compared & is_compared.mT
    log_ratios = compute_log_ratios(metric, shared_values, shared_values.mT, bounds)
    log_skill = average_over_rivals(log_ratios, is_compared)
    losses = metric.to_loss(shared_values)

    ranks = rank_losses(metric.to_loss(values))
    if not pairs.has_equal_coverage.all():
        with np.errstate(invalid="ignore"):
            differences = np.where(losses == losses.mT, 0, losses - losses.mT)
        has_ratios = (np.isfinite(log_ratios) | ~is_compared).all(axis=(1, 2))
        paired_ranks = rank_by_skill(
            log_skill, average_over_rivals(differences, is_compared), has_ratios
        )
        ranks = np.where(pairs.has_equal_coverage[:, None], ranks, paired_ranks)

    statistics = {}
    if baseline is not None:
        baseline_ratios = np.where(is_compared[:, :, baseline], log_ratios[:, :, baseline], np.nan)
        statistics["skill_score"] = to_skill_score(baseline_ratios)
    confidence_set = None
    if confidence is not None and pairs.tests is not None:
        # An infinite loss has no variance, but needs no test to be worse than a finite one.
        is_decided = is_compared & (np.isinf(losses) != np.isinf(losses.mT))
        tests = pairs.tests._replace(
            p_value=np.where(is_decided, 0, np.where(is_compared, pairs.tests.p_value, np.nan))
        )
        confidence_set = build_confidence_set(
            tests, losses > losses.mT, has_value, pairs.has_equal_coverage, confidence
        )
        if baseline is not None:
            log_bounds = tests.log_ratio_bounds.copy()
            log_bounds[:, has_value[:, baseline], baseline] = 0
            high, low = to_skill_score(_clip_log_ratios(log_bounds, bounds))
            statistics |= {"skill_score_low": low, "skill_score_high": high}
    return Ranking(
        unit_counts=pairs.scores.scored_counts,
        coverage=pairs.coverage,
        values=values,
        ranks=ranks,
        relative_skill=np.exp(log_skill),
        has_equal_coverage=pairs.has_equal_coverage,
        confidence_set=confidence_set,
        statistics=statistics,
    )


def to_skill_score(log_ratios: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 - np.exp(log_ratios))
