"""Metrics that need time order. See docs/forecasts.md for series, training data and cutoffs."""

from frame_metrics import formula as f
from frame_metrics.formula import Formula, actual, error, lag, mean, predicted, sign, sqrt, total
from frame_metrics.formula.functions import to_scale
from frame_metrics.formula.row_expressions import abs_error
from frame_metrics.metrics.registry import MetricFamily
from frame_metrics.options import Name, OptionalName, Steps

FAMILY = MetricFamily("forecast")


def compute_naive_scale(season: int, scale: str | None, *, squared: bool = False) -> Formula:
    """Return each row's scale: the mean error of the seasonal naive forecast on its series."""
    if scale is not None:
        return to_scale(f.column(scale, skip_missing=False))
    naive_error = actual - lag(actual, season)
    return to_scale(f.history_mean(naive_error**2 if squared else abs(naive_error)))


@FAMILY.metric(direction="lower", best=0, unit="ratio")
def mase(*, season: Steps = 1, scale: OptionalName = None) -> Formula:
    """Mean absolute scaled error: below 1 is better than the in-sample naive forecast.

    Formula: mean(|e| / s); s is the series' mean |y[t] - y[t-season]|, or the column `scale`.
    Undefined: when a series has no history, or a scale of zero.
    Strength: unitless and defined for zero actuals, so it averages across series.
    Limit: without train=, the scale comes from the scored rows, which may be few.
    Use: as the default for many series of different sizes.

    >>> round(df.regmetrics.mase("y", "p"), 3)
    0.45
    """
    return mean(abs_error / compute_naive_scale(season, scale))


@FAMILY.metric(direction="lower", best=0, unit="ratio")
def msse(*, season: Steps = 1, scale: OptionalName = None) -> Formula:
    """Mean squared scaled error.

    Formula: mean(e² / s); s is the series' mean (y[t] - y[t-season])², or the column `scale`.
    Undefined: when a series has no history, or a scale of zero.
    Strength: unitless; the mean minimizes it.
    Limit: dominated by the largest errors.
    Use: as a loss across series; report RMSSE.

    >>> round(df.regmetrics.msse("y", "p"), 3)
    0.33
    """
    return mean(error**2 / compute_naive_scale(season, scale, squared=True))


@FAMILY.metric(direction="lower", best=0, unit="ratio")
def rmsse(*, season: Steps = 1, scale: OptionalName = None) -> Formula:
    """Root mean squared scaled error.

    Formula: sqrt(MSSE). A `scale` column holds the mean squared difference, not its root.
    Undefined: when a series has no history, or a scale of zero.
    Strength: unlike MASE, it does not reward forecasting zero for sparse demand.
    Limit: dominated by the largest errors.
    Use: for intermittent demand; with leading_zeros="drop", the M5 competition's measure.

    >>> round(df.regmetrics.rmsse("y", "p"), 3)
    0.574
    """
    return sqrt(msse(season=season, scale=scale).formula)


@FAMILY.metric(direction="lower", best=0, unit="ratio")
def relative_mae(*, baseline: Name) -> Formula:
    """Ratio of the MAE to a baseline's MAE, on the rows that both predicted.

    Formula: mean(|e|) / mean(|baseline - y|).
    Undefined: when the baseline is exact.
    Strength: a paired comparison: below 1 is better than the baseline on the same rows.
    Limit: uninformative if the baseline is poor.
    Use: to measure the improvement over the model in production.

    >>> round(df.assign(old=130).regmetrics.relative_mae("y", "p", baseline="old"), 3)
    0.529
    """
    return mean(abs_error) / mean(abs(f.column(baseline) - actual))


@FAMILY.metric(direction="lower", best=0, unit="ratio")
def theil_u2() -> Formula:
    """Theil's U2: below 1 is better than the no-change forecast.

    Formula: sqrt(sum((e[t] / y[t-1])²) / sum(((y[t] - y[t-1]) / y[t-1])²)).
    Undefined: with no steps, no change at all, or a change from zero.
    Strength: compares with the naive forecast on the same steps.
    Limit: steps from small values dominate it.
    Use: for one-step forecasts of positive economic series.

    >>> round(df.regmetrics.theil_u2("y", "p"), 3)
    0.485
    """
    previous = lag(actual)
    model_loss = total(f.relative(error, abs(previous)) ** 2)
    naive_loss = total(f.relative(actual - previous, abs(previous)) ** 2)
    # A change from zero makes naive_loss infinite; dividing by 0 makes the result undefined.
    return sqrt(model_loss / f.where(naive_loss == float("inf"), 0, naive_loss))


@FAMILY.metric(direction="higher", best=1, unit="share")
def mda() -> Formula:
    """Mean directional accuracy: the share of steps whose direction was predicted correctly.

    Formula: mean(sign(p[t] - y[t-1]) == sign(y[t] - y[t-1])); no change is a direction.
    Undefined: with no steps.
    Strength: measures the direction, which determines a decision to buy or sell.
    Limit: ignores the size of changes, and a steady trend inflates it.
    Use: for one-step forecasts.

    >>> round(df.regmetrics.mda("y", "p"), 3)
    1.0
    """
    return mean(sign(predicted - lag(actual)) == sign(actual - lag(actual)))


@FAMILY.metric(direction="higher", best=1, unit="share")
def change_agreement() -> Formula:
    """Share of steps in which the predictions and the actuals change in the same direction.

    Formula: mean(sign(p[t] - p[t-1]) == sign(y[t] - y[t-1])); no change is a direction.
    Undefined: with no steps.
    Strength: unlike MDA, invariant to a constant bias.
    Limit: ignores the level and the size of changes.
    Use: for the shape of a forecast over many steps.

    >>> round(df.regmetrics.change_agreement("y", "p"), 3)
    1.0
    """
    return mean(sign(predicted - lag(predicted)) == sign(actual - lag(actual)))


@FAMILY.metric(direction="closest", best=0)
def periods_in_stock() -> Formula:
    """Unit-periods that ordering to the forecast would leave in stock; negative for shortage.

    Formula: sum over t of (e[1] + ... + e[t]); a weight multiplies its period's stock.
    Undefined: with no rows.
    Strength: reflects the duration of an error as well as its size.
    Limit: grows with the square of the horizon, and surplus cancels shortage.
    Use: for the bias of intermittent demand forecasts.

    >>> round(df.regmetrics.periods_in_stock("y", "p"), 3)
    -15.0
    """
    return total(f.cumulative(error))


@FAMILY.metric(direction="closest", best=0)
def scaled_periods_in_stock() -> Formula:
    """Periods in stock, in units of the series' mean demand.

    Formula: sum over t of (e[1] + ... + e[t]) / m; m is the series' mean y in its history.
    Undefined: when a series has no history, or a mean of zero or less.
    Strength: comparable across series.
    Limit: still grows with the horizon.
    Use: to average periods in stock over series.

    >>> round(df.regmetrics.scaled_periods_in_stock("y", "p"), 3)
    -0.114
    """
    return total(f.cumulative(error) / to_scale(f.history_mean(actual)))


@FAMILY.metric(direction="lower", best=0)
def scaled_sae() -> Formula:
    """Total absolute error, in units of the series' mean demand.

    Formula: sum(|e| / m); m is the series' mean y in its history.
    Undefined: when a series has no history, or a mean of zero or less.
    Strength: interpretable as the error in periods of mean demand.
    Limit: grows with the horizon.
    Use: for sparse series, whose differences are a poor scale.

    >>> round(df.regmetrics.scaled_sae("y", "p"), 3)
    0.682
    """
    return total(abs_error / to_scale(f.history_mean(actual)))
