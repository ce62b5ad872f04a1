"""One-sided margins of error, with which a check that has `sure` tests for significance."""

from dataclasses import dataclass, replace

import numpy as np

from frame_metrics.checks.evaluator import CheckTarget
from frame_metrics.engines import Array
from frame_metrics.inference.comparison import compute_comparison, compute_paired_estimates
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.estimates import Estimate
from frame_metrics.inference.intervals import compute_intervals
from frame_metrics.inference.student_t import compute_critical_value
from frame_metrics.planning.outputs import ValuePart
from frame_metrics.planning.query import QuerySpec


@dataclass(frozen=True, eq=False)
class ErrorMarginEstimator:
    """Computes margins by [segment, model]: zero without `sure`, and NaN without an interval.

    Attributes:
        confidence: The report's clustering and resampling options, if it has `ci`.
    """

    query: QuerySpec
    confidence: ConfidenceOptions | None

    def compute_value_margins(self, target: CheckTarget) -> tuple[Array | float, Array | float]:
        """Return the distances from each value to its lower and its upper confidence bound."""
        if target.check.sure is None:
            return 0.0, 0.0
        query = replace(self.query, metrics={target.metric_name: target.metric})
        confidence = self._get_corrected_confidence(target, target.check.sure)
        backend = target.level.dimension_set.backend
        scores = compute_intervals(backend, query, target.dimension.keys, confidence)
        low, high = scores.get_interval(target.metric_name)
        with np.errstate(all="ignore"):
            return target.values - low, high - target.values

    def compute_worsening_margins(self, target: CheckTarget) -> Array | float:
        """Return the margin of error of each model's worsening against the check's baseline."""
        if target.check.sure is None:
            return 0.0
        metric = target.metric
        query = replace(self.query, metrics={target.metric_name: metric})
        query = query.with_baseline(target.check.baseline)
        confidence = self._get_corrected_confidence(target, target.check.sure)
        backend = target.level.dimension_set.backend
        scores = compute_paired_estimates(backend, query, target.dimension.keys, confidence)
        comparison = compute_comparison(scores, query, confidence.level)
        lower_margins: Array = (comparison.difference - comparison.low)[..., 0]
        upper_margins: Array = (comparison.high - comparison.difference)[..., 0]
        if metric.direction != "closest":
            return lower_margins if metric.direction == "lower" else upper_margins

        # On opposite sides of the best value, the worsening is a function of the sum of the two
        # values instead of their difference.
        sum_margins = []
        for outputs in scores.by_model:
            estimate = Estimate.from_outputs(outputs, ValuePart("sum", target.metric_name))
            critical_value = compute_critical_value(estimate.degrees_of_freedom, confidence.level)
            sum_margins.append(estimate.standard_error * critical_value)
        side_products = (comparison.value - metric.best) * (comparison.baseline - metric.best)
        return np.where(
            side_products[..., 0] < 0,
            np.stack(sum_margins, axis=1),
            np.maximum(lower_margins, upper_margins),
        )

    def _get_corrected_confidence(self, target: CheckTarget, sure: float) -> ConfidenceOptions:
        """Apply the Bonferroni correction over the check's segments, models and requirements."""
        check = target.check
        requirement_count = sum(
            setting is not None for setting in (check.min, check.max, check.baseline)
        )
        test_count = max(int(target.scope.sum()), 1) * requirement_count
        level = 1 - 2 * (1 - sure) / test_count  # a two-sided interval, for a one-sided test
        if self.confidence is None:
            return ConfidenceOptions(level)
        return replace(self.confidence, level=level)
