"""Rankings over tasks, such as the data sets of a benchmark. Each task is one observation."""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtr
lazy from scipy.stats import studentized_range

from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.estimates import (
    MIN_TASKS,
    RELATIVE_ROUNDING_ERROR,
    MissingIntervalReason,
)
from frame_metrics.inference.ranking.confidence_set import MIN_SIMULATED_DEGREES_OF_FREEDOM
from frame_metrics.inference.ranking.shared_rows import PairTests, validate_pair_count
from frame_metrics.inference.ranking.standings import (
    Ranking,
    RatioBounds,
    average_over_rivals,
    build_confidence_set,
    compute_log_ratios,
    rank_by_skill,
    to_skill_score,
)
from frame_metrics.inference.student_t import compute_critical_value, compute_upper_tail_probability
from frame_metrics.metrics.registry import Metric

RESAMPLE_COUNT = 2000
# More tasks are pooled at random into this many batches, which are resampled in their stead.
_MAX_RESAMPLED_UNITS = 500


class TaskScores(NamedTuple):
    """The scores of every task, with the tasks sorted by segment.

    Attributes:
        shared_values: By [task, i, j], as in `PairScores`.
        has_equal_coverage: For each task, whether its models have the same rows.
        segments: The segment of each task.
    """

    shared_values: Array
    has_equal_coverage: Array
    segments: GroupReducer

    def sum_by_segment(self, values: Array) -> Array:
        """Sum `values`, whose first axis is the task, over the tasks of each segment."""
        codes = self.segments.group_codes
        if not len(codes):
            return np.zeros((self.segments.group_count, *values.shape[1:]))
        starts = np.searchsorted(codes, np.arange(self.segments.group_count))
        return np.asarray(np.add.reduceat(values, starts, axis=0, dtype=np.float64))


class _PairSums(NamedTuple):
    """Sums over the tasks that two models have, by [segment, i, j].

    The outcome of a task is 1 if i has the larger loss, -1 if j has, and 0 for a tie.
    """

    task_count: Array
    log_ratio: Array
    squared_deviation: Array  # of the log ratio from its mean
    outcome: Array
    squared_outcome: Array


class _TaskTerms(NamedTuple):
    """The numerator and denominator of a statistic, by [task, model]."""

    numerator: Array
    denominator: Array


def rank_on_tasks(
    tasks: TaskScores,
    metric: Metric,
    confidence: ConfidenceOptions | None = None,
    baseline: int | None = None,
    bounds: RatioBounds = None,
) -> Ranking:
    """Rank the models of each segment, comparing each pair on the tasks that both have."""
    validate_pair_count(tasks.segments.group_count, tasks.shared_values.shape[1])
    values = np.diagonal(tasks.shared_values, axis1=1, axis2=2)
    has_task = ~np.isnan(values)
    task_counts = tasks.sum_by_segment(has_task)
    has_value = task_counts > 0
    with np.errstate(all="ignore"):
        sums, wins, skill = _sum_pairs(tasks, metric, baseline, bounds)
        is_compared = sums.task_count > 0
        log_skill = average_over_rivals(sums.log_ratio / sums.task_count, is_compared)
        has_ratios = np.isfinite(sums.log_ratio).all(axis=(1, 2))
        coverage = task_counts / np.maximum(tasks.sum_by_segment(has_task.any(axis=1)), 1)[:, None]
        has_equal_coverage = ((coverage == 1) | ~has_value).all(axis=1)
        has_equal_coverage &= tasks.sum_by_segment(~tasks.has_equal_coverage) == 0

        statistics = {}
        if skill is not None:
            log_ratio, *log_bounds = _estimate_ratio(tasks, skill, confidence)
            statistics["skill_score"] = to_skill_score(log_ratio)
            if log_bounds:
                high, low = map(to_skill_score, log_bounds)
                statistics |= {"skill_score_low": low, "skill_score_high": high}
        win_rate, *win_bounds = _estimate_ratio(tasks, wins, confidence)
        rival_counts = has_value.sum(axis=1, keepdims=True) - 1
        # This is the mean of the ranks if every model has every task.
        mean_ranks = 1 + rival_counts * (1 - win_rate)
        statistics["mean_rank"] = np.where(has_value & (rival_counts == 0), 1, mean_ranks)
        statistics["win_rate"] = win_rate
        if confidence is not None:
            # Every resample of a perfect record is the same, so that gets the exact binomial bound.
            compared_counts = tasks.sum_by_segment(wins.denominator > 0)
            exact_low = ((1 - confidence.level) / 2) ** (1 / compared_counts)
            low, high = win_bounds
            statistics["win_rate_low"] = np.where(low == 1, exact_low, low)
            statistics["win_rate_high"] = np.where(high == 0, 1 - exact_low, high)

        confidence_set = None
        if confidence is not None:
            tests, is_worse = _test_pairs(sums, has_ratios)
            confidence_set = build_confidence_set(
                tests, is_worse, has_value, has_equal_coverage, confidence
            )
        return Ranking(
            unit_counts=task_counts,
            coverage=coverage,
            values=tasks.sum_by_segment(np.where(has_task, values, 0)) / task_counts,
            ranks=rank_by_skill(log_skill, statistics["mean_rank"], has_ratios),
            relative_skill=np.exp(log_skill),
            has_equal_coverage=has_equal_coverage,
            confidence_set=confidence_set,
            statistics=statistics,
        )


def _sum_pairs(
    tasks: TaskScores, metric: Metric, baseline: int | None, bounds: RatioBounds
) -> tuple[_PairSums, _TaskTerms, _TaskTerms | None]:
    """Return the sums of each pair, and the terms of the win rates and of the skill scores."""
    shared_values = tasks.shared_values
    task_count, model_count, _ = shared_values.shape
    has_task = ~np.isnan(np.diagonal(shared_values, axis1=1, axis2=2))
    sums = np.empty((len(_PairSums._fields), tasks.segments.group_count, model_count, model_count))
    wins = _TaskTerms(*np.empty((2, task_count, model_count)))
    skill = None
    for model in range(model_count):  # keeps the memory at tasks times models
        values = shared_values[:, :, model]
        rivals = shared_values[:, model, :]
        is_shared = ~np.isnan(values) & ~np.isnan(rivals) & has_task & has_task[:, model, None]
        log_ratios = np.where(is_shared, compute_log_ratios(metric, values, rivals, bounds), 0)
        losses = metric.to_loss(values)
        rival_losses = metric.to_loss(rivals)
        outcomes = is_shared * ((losses > rival_losses) * 1.0 - (losses < rival_losses))

        counts = tasks.sum_by_segment(is_shared)
        totals = tasks.sum_by_segment(log_ratios)
        deviations = np.where(
            is_shared, log_ratios - (totals / counts)[tasks.segments.group_codes], 0
        )
        sums[:, :, :, model] = (
            counts,
            totals,
            *map(tasks.sum_by_segment, (deviations**2, outcomes, outcomes**2)),
        )
        rival_counts = is_shared.sum(axis=1) - is_shared[:, model]
        wins.numerator[:, model] = (rival_counts + outcomes.sum(axis=1)) / 2
        wins.denominator[:, model] = rival_counts
        if model == baseline:
            skill = _TaskTerms(log_ratios, is_shared.astype(np.float64))
    return _PairSums(*sums), wins, skill


def _test_pairs(sums: _PairSums, has_ratios: Array) -> tuple[PairTests, Array]:
    """Return the tests, and whether i is worse than j.

    The test is a paired t test of the log ratios or, in a segment without ratios, a sign test.
    """
    count = sums.task_count
    # The two directions of a pair differ only if `ratio_bounds` is asymmetric.
    mean = (sums.log_ratio - sums.log_ratio.mT) / 2 / count
    squares = np.maximum(sums.squared_deviation, sums.squared_deviation.mT)
    t_variance = squares / (count * (count - 1))
    t_statistic = np.abs(mean) / np.sqrt(t_variance + RELATIVE_ROUNDING_ERROR**2)
    t_p_value = 2 * compute_upper_tail_probability(t_statistic, count - 1)
    # The normal approximation, with a continuity correction.
    sign_statistic = np.maximum(np.abs(sums.outcome) - 1, 0) / np.sqrt(sums.squared_outcome)
    sign_p_value = 2 * ndtr(-np.nan_to_num(sign_statistic))

    uses_ratios = has_ratios[:, None, None]
    has_tasks = count >= MIN_TASKS
    is_precise = count - 1 >= MIN_SIMULATED_DEGREES_OF_FREEDOM
    tests = PairTests(
        p_value=np.where(has_tasks, np.where(uses_ratios, t_p_value, sign_p_value), np.nan),
        variance=np.where(uses_ratios & is_precise, t_variance, np.nan),
        missing_reason=np.where(has_tasks, 0, MissingIntervalReason.TOO_FEW_TASKS),
        log_ratio_bounds=np.empty(0),
    )
    return tests, np.where(uses_ratios, mean, sums.outcome) > 0


def _estimate_ratio(
    tasks: TaskScores, terms: _TaskTerms, confidence: ConfidenceOptions | None
) -> list[Array]:
    """Return the ratio of the sums of `terms` and, with `confidence`, its two bounds."""
    estimate = tasks.sum_by_segment(terms.numerator) / tasks.sum_by_segment(terms.denominator)
    if confidence is None:
        return [estimate]
    counts = tasks.sum_by_segment(terms.denominator > 0)
    has_interval = (counts >= MIN_TASKS) & np.isfinite(estimate)
    tail_probabilities = _compute_expanded_tail(np.maximum(counts, MIN_TASKS), confidence.level)
    bounds = np.full((2, *estimate.shape), np.nan)
    sizes = np.bincount(tasks.segments.group_codes, minlength=len(estimate))
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes[has_interval.any(axis=1)]).tolist():
        units, multiplicities = _draw_resamples(size, confidence.seed)
        for segment in np.flatnonzero((sizes == size) & has_interval.any(axis=1)):
            rows = slice(starts[segment], starts[segment] + size)
            numerator, denominator = (
                units.reduce_rows(values[rows]).T @ multiplicities for values in terms
            )
            bounds[:, segment] = _get_percentiles(
                numerator / denominator, tail_probabilities[segment]
            )
    return [estimate, *np.where(has_interval, bounds, np.nan)]


class _ResampledUnits(NamedTuple):
    """The unit of each task of a segment: the task itself, or a random batch of tasks."""

    codes: Array

    def reduce_rows(self, values: Array) -> Array:
        if len(values) <= _MAX_RESAMPLED_UNITS:
            return values
        sums = np.zeros((_MAX_RESAMPLED_UNITS, values.shape[1]))
        np.add.at(sums, self.codes, values)
        return sums


def _draw_resamples(task_count: int, seed: int) -> tuple[_ResampledUnits, Array]:
    """Return the units, and how often each is drawn, by [unit, resample]."""
    generator = np.random.default_rng(seed)
    unit_count = min(task_count, _MAX_RESAMPLED_UNITS)
    draws = generator.integers(unit_count, size=(unit_count, RESAMPLE_COUNT))
    cells = draws * RESAMPLE_COUNT + np.arange(RESAMPLE_COUNT)
    multiplicities = np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape)
    units = _ResampledUnits(generator.permutation(task_count) % unit_count)
    return units, multiplicities.astype(np.float64)


def _compute_expanded_tail(task_counts: Array, level: float) -> Array:
    """Return the tail probability of the expanded percentile interval.

    For a normal mean, that interval is as wide as Student's. The plain one is too narrow for few
    tasks.
    """
    critical_values = compute_critical_value(task_counts - 1, level)
    return np.asarray(ndtr(-critical_values * np.sqrt(task_counts / (task_counts - 1))))


def _get_percentiles(resamples: Array, tail_probabilities: Array) -> Array:
    """Return both tails of `resamples`, by [model, resample], ignoring undefined resamples."""
    ordered = np.sort(resamples, axis=1)  # NaN is last
    last = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
    offsets = np.rint(tail_probabilities * last).astype(np.intp)
    return np.asarray(ordered[np.arange(len(ordered)), [offsets, last - offsets]])


def compute_critical_difference(model_count: int, task_count: int, level: float) -> float:
    """Return the difference of two mean ranks at which Nemenyi's test rejects their equality."""
    quantile = float(studentized_range.ppf(level, model_count, np.inf)) / math.sqrt(2)
    return quantile * math.sqrt(model_count * (model_count + 1) / (6 * task_count))
