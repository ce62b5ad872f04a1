"""Quantile and interval forecasts. `{predicted}` in a column name expands to the model's column."""

from collections.abc import Sequence
from dataclasses import dataclass

from frame_metrics.formula import (
    Formula,
    actual,
    column,
    maximum,
    mean,
    predicted,
    predicted_quantile,
    undefined,
    where,
)
from frame_metrics.formula.distributions import ALL_QUANTILES
from frame_metrics.metrics.forecast import compute_naive_scale
from frame_metrics.metrics.registry import MetricFamily
from frame_metrics.options import (
    Level,
    OptionalLevel,
    OptionalName,
    OptionalNames,
    OptionalProbabilities,
    OptionalProbability,
    Probability,
    Steps,
)

FAMILY = MetricFamily("probabilistic")


def compute_pinball_loss(estimate: Formula, quantile: float) -> Formula:
    """Return each row's pinball loss of `estimate` at the level `quantile`."""
    residual = actual - estimate
    return where(residual >= 0, quantile * residual, (quantile - 1) * residual)


@dataclass(frozen=True, eq=False)
class PredictedQuantile:
    level: float
    value: Formula


def select_quantiles(
    columns: Sequence[str] | None, levels: Sequence[float] | None
) -> list[PredictedQuantile]:
    """Return the quantiles in `columns` or, without those, the forecast's own at `levels`.

    Without either, the result is a placeholder, and `planning.forecasts.bind_levels` builds the
    metric again once the levels of the input are known.
    """
    if levels is None:
        if columns is not None:
            raise TypeError("columns needs the level of each column; pass quantiles=")
        return [PredictedQuantile(0.5, column(ALL_QUANTILES))]
    if columns is None:
        return [PredictedQuantile(level, predicted_quantile(level)) for level in levels]
    if len(columns) != len(levels):
        raise ValueError(
            f"columns and quantiles differ in length: {len(columns)} and {len(levels)}; "
            "pass one quantile level for each column"
        )
    return list(map(PredictedQuantile, levels, map(column, columns), strict=True))


def _compute_multi_quantile_loss(
    columns: Sequence[str] | None, levels: Sequence[float] | None
) -> Formula:
    """Return each row's pinball loss, averaged over the quantiles."""
    quantiles = select_quantiles(columns, levels)
    first_loss, *other_losses = (
        compute_pinball_loss(quantile.value, quantile.level) for quantile in quantiles
    )
    return sum(other_losses, first_loss) / len(quantiles)


def _select_bounds(
    lower: str | None, upper: str | None, level: float | None
) -> tuple[Formula, Formula]:
    """Return the columns `lower` and `upper` or, without them, the central interval at `level`."""
    if lower is not None and upper is not None:
        return column(lower), column(upper)
    if lower is not None or upper is not None or level is None:
        raise TypeError(
            "an interval needs its bounds; pass both lower= and upper=, or only level= for "
            "quantiles in long form or samples"
        )
    return predicted_quantile((1 - level) / 2), predicted_quantile((1 + level) / 2)


def _compute_width(low: Formula, high: Formula) -> Formula:
    """Return each row's interval width; undefined for crossed bounds, which would lower a loss."""
    return where(low <= high, high - low, undefined)


def _compute_interval_score(lower: str | None, upper: str | None, level: float) -> Formula:
    """Return each row's Winkler interval score."""
    low, high = _select_bounds(lower, upper, level)
    distance_outside = maximum(low - actual, 0) + maximum(actual - high, 0)
    return _compute_width(low, high) + 2 / (1 - level) * distance_outside


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def pinball(*, quantile: Probability = 0.5) -> Formula:
    """Pinball loss of a predicted quantile.

    Formula: mean(max(q * (y - p), (q - 1) * (y - p))).
    Undefined: with no rows.
    Strength: a proper scoring rule: the true quantile minimizes it.
    Limit: values for different quantiles cannot be compared.
    Use: for quantile forecasts, and for unequal costs of over- and under-prediction.

    >>> round(df.regmetrics.pinball("y", "p", quantile=0.9), 3)
    7.4
    """
    return mean(compute_pinball_loss(predicted, quantile))


@FAMILY.metric(direction="lower", best=0, unit="ratio", scores_quantiles=True)
def scaled_pinball(
    *, quantile: Probability = 0.5, season: Steps = 1, scale: OptionalName = None
) -> Formula:
    """Pinball loss on the scale of MASE.

    Formula: mean(pinball loss / s), with s as for MASE.
    Undefined: when a series has no history, or a scale of zero.
    Strength: averages across series.
    Limit: hard to interpret in isolation.
    Use: for one quantile over many series.

    >>> round(df.regmetrics.scaled_pinball("y", "p", quantile=0.9), 3)
    0.185
    """
    return mean(compute_pinball_loss(predicted, quantile) / compute_naive_scale(season, scale))


@FAMILY.metric(direction="closest", best="quantile", unit="share", scores_quantiles=True)
def calibration(*, quantile: Probability = 0.5) -> Formula:
    """Share of actuals at or below a predicted quantile. `quantile` only sets the best value.

    Formula: mean(y <= p).
    Undefined: with no rows.
    Strength: directly tests the nominal level of the quantile.
    Limit: a constant can be well calibrated; ties inflate it for count data.
    Use: with the pinball loss.

    >>> round(df.regmetrics.calibration("y", "p", quantile=0.9), 3)
    0.6
    """
    return mean(actual <= predicted)


@FAMILY.metric(direction="closest", best="level", unit="share", scores_quantiles=True)
def coverage(
    *, lower: OptionalName = None, upper: OptionalName = None, level: OptionalProbability = None
) -> Formula:
    """Share of actuals inside an interval, bounds included. `level` is its nominal coverage.

    Formula: mean(lower <= y <= upper).
    Undefined: with no rows, or if any bounds cross.
    Strength: directly tests the nominal level of the interval.
    Limit: a wide enough interval always covers.
    Use: with `interval_width`.

    >>> bands = df.assign(lo=df.p - 20, hi=df.p + 20)
    >>> round(bands.regmetrics.coverage("y", "p", lower="lo", upper="hi"), 3)
    0.6
    """
    low, high = _select_bounds(lower, upper, level)
    return mean(where(low <= high, (low <= actual) & (actual <= high), undefined))


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def interval_width(
    *, lower: OptionalName = None, upper: OptionalName = None, level: OptionalLevel = None
) -> Formula:
    """Mean width of an interval.

    Formula: mean(upper - lower).
    Undefined: with no rows, or if any bounds cross.
    Strength: measures the sharpness of the intervals.
    Limit: does not use the actuals.
    Use: to choose between intervals that have the same coverage.

    >>> bands = df.assign(lo=df.p - 20, hi=df.p + 20)
    >>> round(bands.regmetrics.interval_width("y", "p", lower="lo", upper="hi"), 3)
    40.0
    """
    return mean(_compute_width(*_select_bounds(lower, upper, level)))


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def winkler(*, lower: OptionalName = None, upper: OptionalName = None, level: Level) -> Formula:
    """Winkler's interval score: the width, plus a penalty for actuals outside.

    Formula: mean(upper - lower + 2 / (1 - level) * the distance from y to the interval).
    Undefined: with no rows, or if any bounds cross.
    Strength: a proper scoring rule: the true central interval minimizes it.
    Limit: at high levels, a few actuals outside the interval dominate it.
    Use: to rank interval forecasts with one number.

    >>> bands = df.assign(lo=df.p - 20, hi=df.p + 20)
    >>> round(bands.regmetrics.winkler("y", "p", lower="lo", upper="hi", level=0.8), 3)
    110.0
    """
    return mean(_compute_interval_score(lower, upper, level))


@FAMILY.metric(direction="lower", best=0, unit="ratio", scores_quantiles=True)
def scaled_winkler(
    *,
    lower: OptionalName = None,
    upper: OptionalName = None,
    level: Level,
    season: Steps = 1,
    scale: OptionalName = None,
) -> Formula:
    """Winkler's score on the scale of MASE: the MSIS of the M4 competition.

    Formula: mean(interval score / s), with s as for MASE.
    Undefined: when a series has no history or a scale of zero, or if any bounds cross.
    Strength: averages across series.
    Limit: hard to interpret in isolation.
    Use: for intervals over many series.

    >>> bands = df.assign(lo=df.p - 20, hi=df.p + 20)
    >>> round(bands.regmetrics.scaled_winkler("y", "p", lower="lo", upper="hi", level=0.8), 3)
    2.75
    """
    return mean(_compute_interval_score(lower, upper, level) / compute_naive_scale(season, scale))


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def multi_quantile_loss(
    *, columns: OptionalNames = None, quantiles: OptionalProbabilities = None
) -> Formula:
    """Pinball loss, averaged over several predicted quantiles.

    Formula: the mean over quantiles of each column's pinball loss.
    Undefined: with no rows.
    Strength: scores a whole distribution.
    Limit: depends on which quantiles are given.
    Use: for models that predict a set of quantiles.

    >>> grid = dict(columns=["lo", "p", "hi"], quantiles=[0.1, 0.5, 0.9])
    >>> bands = df.assign(lo=df.p - 20, hi=df.p + 20)
    >>> round(bands.regmetrics.multi_quantile_loss("y", "p", **grid), 3)
    6.667
    """
    return mean(_compute_multi_quantile_loss(columns, quantiles))


@FAMILY.metric(direction="lower", best=0, unit="ratio", scores_quantiles=True)
def scaled_multi_quantile_loss(
    *,
    columns: OptionalNames = None,
    quantiles: OptionalProbabilities = None,
    season: Steps = 1,
    scale: OptionalName = None,
) -> Formula:
    """Multi-quantile loss on the scale of MASE.

    Formula: mean(multi-quantile loss / s), with s as for MASE.
    Undefined: when a series has no history, or a scale of zero.
    Strength: averages across series.
    Limit: depends on which quantiles are given.
    Use: for distributions over many series.

    >>> grid = dict(columns=["lo", "p", "hi"], quantiles=[0.1, 0.5, 0.9])
    >>> bands = df.assign(lo=df.p - 20, hi=df.p + 20)
    >>> round(bands.regmetrics.scaled_multi_quantile_loss("y", "p", **grid), 3)
    0.167
    """
    return mean(
        _compute_multi_quantile_loss(columns, quantiles) / compute_naive_scale(season, scale)
    )


@FAMILY.metric(direction="lower", best=0, unit="actual", scores_quantiles=True)
def crps(*, columns: OptionalNames = None, quantiles: OptionalProbabilities = None) -> Formula:
    """Continuous ranked probability score, estimated from quantiles.

    Formula: 2 * the multi-quantile loss.
    Undefined: with no rows.
    Strength: in the actual's units, and comparable with a point forecast's MAE.
    Limit: accurate only with many evenly spaced quantiles.
    Use: for predicted quantiles at any levels. For levels symmetric about 0.5, it equals `wis`.

    >>> grid = dict(columns=["lo", "p", "hi"], quantiles=[0.25, 0.5, 0.75])
    >>> round(df.assign(lo=df.p - 20, hi=df.p + 20).regmetrics.crps("y", "p", **grid), 3)
    17.333
    """
    return 2 * mean(_compute_multi_quantile_loss(columns, quantiles))


@FAMILY.metric(direction="lower", best=0, unit="fraction", scores_quantiles=True)
def scaled_crps(
    *, columns: OptionalNames = None, quantiles: OptionalProbabilities = None
) -> Formula:
    """CRPS as a fraction of the mean absolute actual.

    Formula: CRPS / mean(|y|).
    Undefined: when every actual is zero.
    Strength: unitless, and needs no training data.
    Limit: large series dominate it.
    Use: as the WMAPE of predicted distributions.

    >>> grid = dict(columns=["lo", "p", "hi"], quantiles=[0.25, 0.5, 0.75])
    >>> round(df.assign(lo=df.p - 20, hi=df.p + 20).regmetrics.scaled_crps("y", "p", **grid), 3)
    0.131
    """
    return crps(columns=columns, quantiles=quantiles).formula / mean(abs(actual))
