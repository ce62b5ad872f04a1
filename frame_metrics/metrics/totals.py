"""Actual versus expected. Grouped by bins of the prediction, these form a calibration table."""

import math

from frame_metrics.formula import Formula, actual, mean, predicted, total
from frame_metrics.formula.graph import is_present
from frame_metrics.metrics.registry import MetricFamily

FAMILY = MetricFamily("totals")


@FAMILY.metric(direction="none", unit="actual")
def mean_actual() -> Formula:
    """Mean of the actuals, on the rows that were scored.

    Formula: mean(y).
    Undefined: with no rows.
    Strength: excludes the same rows as the other metrics.
    Limit: describes the data, not the model.
    Use: with `mean_predicted`, by segment.

    >>> round(df.regmetrics.mean_actual("y", "p"), 3)
    132.0
    """
    return mean(actual)


@FAMILY.metric(direction="none", unit="actual")
def mean_predicted() -> Formula:
    """Mean of the predictions, on the rows that were scored.

    Formula: mean(p).
    Undefined: with no rows.
    Strength: excludes the same rows as the other metrics.
    Limit: does not measure accuracy.
    Use: with `mean_actual`, by segment.

    >>> round(df.regmetrics.mean_predicted("y", "p"), 3)
    136.0
    """
    return mean(predicted)


@FAMILY.metric(direction="none", unit="actual")
def total_actual() -> Formula:
    """Sum of the actuals, on the rows that were scored.

    Formula: sum(y), weighted by row.
    Undefined: with no rows.
    Strength: additive: the segments sum to the overall value.
    Limit: describes the data, not the model.
    Use: to show the volume of each segment.

    >>> round(df.regmetrics.total_actual("y", "p"), 3)
    660.0
    """
    return total(actual)


@FAMILY.metric(direction="none", unit="actual")
def total_predicted() -> Formula:
    """Sum of the predictions, on the rows that were scored.

    Formula: sum(p), weighted by row.
    Undefined: with no rows.
    Strength: additive: the segments sum to the overall value.
    Limit: does not measure accuracy.
    Use: with `total_actual`.

    >>> round(df.regmetrics.total_predicted("y", "p"), 3)
    680.0
    """
    return total(predicted)


@FAMILY.metric(direction="closest", best=1, unit="ratio")
def actual_to_expected() -> Formula:
    """Ratio of the actual total to the predicted total; above 1 means under-prediction.

    Formula: sum(y) / sum(p), weighted by row.
    Undefined: when the predictions sum to zero.
    Strength: equals the factor that would calibrate the predicted total.
    Limit: errors of opposite sign cancel.
    Use: for claims and deaths, with rates as the columns and exposure as the weight.

    >>> round(df.regmetrics.actual_to_expected("y", "p"), 3)
    0.971
    """
    return total(actual) / total(predicted)


@FAMILY.metric(direction="none", range=(0, math.inf))
def total_weight() -> Formula:
    """Sum of the weights of the rows that were scored; without weights, their number.

    Formula: sum(w).
    Undefined: with no rows.
    Strength: additive: the segments sum to the overall value.
    Limit: describes the data, not the model.
    Use: to show the exposure behind each segment's score.

    >>> round(df.regmetrics.total_weight("y", "p"), 3)
    5.0
    """
    return total(is_present(actual))
