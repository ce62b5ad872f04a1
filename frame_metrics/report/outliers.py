"""The segments of a report that are significantly worse than the others, or biased unlike them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores, SegmentIndex
from frame_metrics.evaluation.error_totals import ErrorTotals, get_error_totals
from frame_metrics.inference.anomalies import MIN_COMPARED_SEGMENTS, find_outliers
from frame_metrics.inference.control_limits import VarianceStabilizer
from frame_metrics.report.focus import ReportFocus

_FALSE_ALARM_RATE = 0.002  # nominal, for each of the two funnel tests over all dimensions
_MIN_OUTLIER_ROWS = 10
# A biased segment's net error is at least these fractions of its absolute error and of its volume.
_MIN_NET_ERROR_FRACTION = 0.8
_MIN_RELATIVE_BIAS = 0.1


class SegmentFlags(NamedTuple):
    """The focus model's significant segments in one dimension, as masks.

    `is_tested` tells whether the primary metric was tested in the dimension at all.
    """

    is_worse: Array
    is_biased: Array
    is_tested: bool


class BadSegment(NamedTuple):
    """A flagged segment's primary metric. `others` index the dimension's other flagged segments."""

    segments: SegmentIndex
    segment_index: int
    value: float
    is_worse: bool
    is_biased: bool
    totals: ErrorTotals[float]
    others: Sequence[int]


def list_tested_dimensions(focus: ReportFocus) -> list[DimensionScores]:
    """List the dimensions of rows, except those in which errors are expected to differ."""
    excluded = focus.report.screening.horizon_dimensions
    return [
        table
        for table in focus.segment_scores
        if len(table) > 1 and not table.keys.totals and table.keys.dimension not in excluded
    ]


@np.errstate(all="ignore")
def flag_segments(focus: ReportFocus, table: DimensionScores) -> SegmentFlags:
    """Combine the tests on rows, if the report has them, with funnel tests of the scores."""
    is_worse, is_biased = np.zeros((2, len(table)), bool)
    dimensions = list_tested_dimensions(focus)
    is_comparable = any(table is dimension for dimension in dimensions)
    rate = _FALSE_ALARM_RATE / max(len(dimensions), 1)
    row_counts = focus.get_row_counts(table)
    is_large = is_comparable & (row_counts >= _MIN_OUTLIER_ROWS)
    totals = get_error_totals(table, focus.model_index)
    sizes = np.stack([row_counts, totals.absolute_actual], axis=1)

    # The difference over the sum is bounded, so a small actual total gives no extreme value.
    biases = totals.error / (2 * totals.absolute_actual + totals.error)
    is_compared = is_large & np.isfinite(biases) & (totals.actual == totals.absolute_actual)
    is_compared &= totals.actual > 0
    if is_compared.sum() >= MIN_COMPARED_SEGMENTS:
        is_biased[is_compared] = find_outliers(
            biases[is_compared], sizes[is_compared], rate, is_two_sided=True
        )
        is_biased &= np.abs(totals.error) >= np.maximum(
            _MIN_NET_ERROR_FRACTION * totals.absolute_error, _MIN_RELATIVE_BIAS * totals.actual
        )

    tests = focus.get_segment_tests(table.keys.dimension)
    is_tested = tests is not None and tests.tested > 0
    if tests is not None:
        labels = {test.segment for test in tests.listed if test.is_worse}
        is_worse = np.array([label in labels for label in table.keys.labels], bool)

    metric = focus.metric
    values = focus.get_values(table)
    is_compared = is_large & np.isfinite(values)
    if not metric.can_rank or metric.is_total or is_compared.sum() < MIN_COMPARED_SEGMENTS:
        return SegmentFlags(is_worse, is_biased, is_tested)
    values = values[is_compared]
    transform = VarianceStabilizer.from_reference(metric, values)
    is_worse[is_compared] |= find_outliers(
        transform.apply(values), sizes[is_compared], rate, is_two_sided=transform.is_two_sided
    ) & (metric.to_loss(values) > metric.to_loss(np.median(values)))
    return SegmentFlags(is_worse, is_biased, is_tested=True)


def iterate_bad_segments(focus: ReportFocus) -> Iterator[BadSegment]:
    """Yield the worst flagged segment of each dimension. A biased one precedes all others."""
    for table in list_tested_dimensions(focus):
        flags = flag_segments(focus, table)
        values = focus.get_values(table)
        order = np.lexsort([-focus.metric.to_loss(values), ~flags.is_biased])
        if flagged := order[(flags.is_worse | flags.is_biased)[order]].tolist():
            index, *others = flagged
            totals = get_error_totals(table, focus.model_index)
            yield BadSegment(
                segments=table.keys,
                segment_index=index,
                value=float(values[index]),
                is_worse=bool(flags.is_worse[index]),
                is_biased=bool(flags.is_biased[index]),
                totals=ErrorTotals(*(float(sums[index]) for sums in totals)),
                others=others,
            )
