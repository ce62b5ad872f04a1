"""The descriptions of parameters and metrics that `help()`, the command and the manual show."""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from frame_metrics.metrics.registry import definitions

_STD_DESCRIPTION = (
    "The column of predicted standard deviations. `{predicted}` is replaced with the model's "
    "column name."
)

# A key is a parameter name. "scope.name" overrides it for one method, metric or accessor,
# or for the "single_model" methods.
PARAMETER_DESCRIPTIONS = {
    # Inputs
    "actual": "The true values: a column name, values or an expression. A list gives several "
    "outputs.",
    "predicted": "The predictions: a column name, values or an expression. A list, a Polars "
    "selector or a dict of named models gives several models.",
    "expression.predicted": "The predictions: a column name or an expression. A list, a selector "
    "or a dict gives several models, and appends each model's name to the output name.",
    "function.actual": "The true values. A table, a 2-D array or a list of arrays gives several "
    "outputs. The options that name a column on a frame take its values here.",
    "series.predicted": "The predicted values. A list or a dict of them gives several models.",
    "single_model.actual": "The true values of one output.",
    "single_model.predicted": "The predictions of one model.",
    # Options of every metric
    "by": "The grouping keys: names, `fm.period`, `fm.bins`, `fm.horizon`, or whatever the "
    "group-by of pandas or Polars takes. Each segment is scored separately.",
    "multi_output": 'For several outputs: "raw_values" returns each score, "mean" their mean, and '
    "a list of weights their weighted mean.",
    "weight": "The column of row weights, which must be finite and non-negative.",
    "missing": '"drop" excludes incomplete rows and counts them in `n_missing`; "raise" raises an '
    "error.",
    "engine": 'The engine for in-memory frames: "auto", "numpy" or "compiled". Results differ only '
    "by rounding.",
    "series": "The columns that identify a time series, or [] for a single series. Lags and scales "
    "are computed within each series. By default, each segment is a series.",
    "order_by": "The column that defines the time order. By default, the row order.",
    "series.order_by": "The values that define the time order. By default, the time index of a "
    "pandas Series, or else the row order.",
    "cutoff": "For backtests, the column with the last time that each forecast could observe. "
    "Scales use `train` up to that time. Requires `order_by`.",
    "step": 'The time between consecutive rows, which lags then follow: a number, or "1h", "1d", '
    '"1w", "1mo" and the like. "row" counts rows, even if their times are uneven.',
    "leading_zeros": '"drop" computes a scale from the first non-zero actual of each series; '
    '"keep" from its first row.',
    "undefined": '"keep" makes a segment undefined if a series has no scale or a score in '
    '`average_over` is undefined; "drop" excludes those rows and counts them in `n_missing`.',
    "average_over": '"series", or the columns of groups such as folds. Each group is scored, and '
    "the scores are averaged. By default, the rows are pooled.",
    "average_weight": "The column with the weight of each group in `average_over`.",
    "sum_to": "The keys by which actuals and predictions are summed before they are scored.",
    "model": "For long-form predictions, the column with the model name of each row.",
    "quantile_level": "For a row per quantile, the column of its level, from 0 to 1. Point metrics "
    "use the median.",
    "sample_id": "For a row per sample, the column that tells a forecast's samples apart.",
    "forecast_unit": "With `quantile_level` or `sample_id`, the columns that identify one forecast "
    "of a model. By default, `series`, `order_by` and `cutoff`.",
    "train": "The training data that scales are computed from: a frame of the same library with "
    "the actual, `series` and `order_by` columns. By default, the scored rows.",
    "series.train": "The training values of one series, for computing the scale. They are in time "
    "order, unless they have a time index.",
    # Options of specific metrics
    "a": "The asymmetry. A positive value penalizes over-prediction exponentially, and a negative "
    "value under-prediction.",
    "relative_mae.baseline": "The column with the predictions of the baseline model.",
    "columns": "The columns of predicted quantiles, one per entry of `quantiles`. `{predicted}` in "
    "a name is replaced with the model's column name. Omit it for a row per quantile, or samples.",
    "ddof": "The delta degrees of freedom: variances and covariances divide by n - ddof.",
    "delta": "The absolute error at which the loss changes from quadratic to linear.",
    "estimator": '"empirical" scores the distribution of the samples; "fair" is unbiased for the '
    "distribution that they were drawn from.",
    "factor": "The largest accepted ratio of prediction to actual, or of actual to prediction.",
    "level": "The nominal coverage of the interval, such as 0.8. Without `lower` and `upper`, it "
    "selects the central interval of quantiles in long form, or of samples.",
    "lower": "The column of lower bounds. `{predicted}` is replaced with the model's column name.",
    "upper": "The column of upper bounds. `{predicted}` is replaced with the model's column name.",
    "n_features": "The number of predictors in the model, excluding the intercept.",
    "normalize": 'The statistic of the actuals to divide by: "mean", "range", "std" or "iqr".',
    "power": "The Tweedie power: 0 is normal, 1 is Poisson and 2 is gamma. Values between 0 and 1 "
    "are invalid.",
    "quantile": "The quantile level, from 0 to 1.",
    "quantiles": "The quantile level of each entry of `columns`, from 0 to 1. Without `columns`, "
    "the levels to score: by default all of the input's, or 23 levels for samples.",
    "relative_to": 'The value that the tolerance is a fraction of: "actual" or "predicted".',
    "scale": "The column with a precomputed scale, which replaces the error of the naive forecast. "
    "For `msse` and `rmsse`, it is a mean squared error.",
    "season": "The lag of the naive forecast that defines the scale, such as 7 for daily data with "
    "weekly seasonality.",
    "normal_crps.std": _STD_DESCRIPTION,
    "normal_log_score.std": _STD_DESCRIPTION,
    "tolerance": "The largest accepted relative error, such as 0.05 for 5%.",
    "within_absolute.tolerance": "The largest accepted absolute error, in the actual's units.",
    "version": "2009 compares standard deviations, and 2012 coefficients of variation.",
    "zeros": '"keep" scores the rows whose actual is zero; "drop" excludes them.',
    # Tables and inference
    "metrics": 'Metric names, objects from `fm.metrics`, family names, "all", or a dict that names '
    "the output columns. A family expands to the metrics that the call supports.",
    "metric": "One metric: a name or an object from `fm.metrics`.",
    "ci": "The confidence level of the intervals, such as 0.95.",
    "cluster": "The columns whose equal values mark dependent rows, for intervals. [] declares the "
    "rows independent. By default, dependence follows `series` and `order_by`.",
    "folds": 'The columns of a cross-validation, such as ["repeat", "fold"], for intervals. The '
    "last column is the fold. With one column, repeats are detected from the actuals.",
    "seed": "The random seed of the search for weak segments. Intervals do not depend on it.",
    "margins": 'True adds subtotal rows and an overall row, with "All" for each pooled key. A '
    "string replaces that label.",
    "std": "True adds `<metric>_std`, the sample standard deviation of the scores that "
    "`average_over` averages. It cannot be combined with `ci`.",
    "baseline": "The predictions to compare each model with. By default, all pairs are compared.",
    "rank_models.baseline": "The predictions that `skill_score` refers to. They are ranked too.",
    "rank_models.ci": "The confidence level of the model confidence set and the intervals, or None "
    "for neither.",
    "rank_models.seed": "The random seed of the confidence set's draws and of the bootstrap over "
    "tasks.",
    "task": "The columns that identify a task, such as a data set. Each task is scored separately, "
    "and counts as one observation.",
    "ratio_bounds": "The limits that each ratio of two scores is clipped to, such as (0.01, 100). "
    "By default, ratios are not clipped.",
    "features": "The columns to search for conditions.",
    "categorical": "The numeric or date features whose values are labels, such as postal codes. "
    "Each value is then a condition, and ranges are not tried.",
    "min_rows": "The minimum number of rows in a segment.",
    "weak_segments.metric": "The metric. By default, WMAPE if errors grow with the magnitude of "
    "the actual, and otherwise MAE.",
    "n": "The number of rows to return.",
    "relative": "True ranks the rows by percentage error, and False by absolute error.",
    "worst_rows.row_ids": "Further columns to include in the result.",
    "over": "The fold columns of a cross-validation. Each cell shows the mean and standard "
    "deviation over the folds, or with `ci` the interval of the mean.",
    "ranks": "True adds the rank of each score and the mean rank of each model.",
    "digits": "The number of decimals, or a dict of them by metric. By default, three significant "
    "digits.",
    "percent": "The names of metrics to show as percentages, or a dict of booleans by name, in "
    "which False shows a fraction.",
    "overall": "True adds the scores of all rows below those of the segments.",
    # Reports
    "segments": "The dimensions to score: each is a column, or a tuple of columns to cross.",
    "report.by": "One more dimension, added to `segments`.",
    "bins": "The number of quantile bins for a continuous segment column, or a dict of them by "
    "column. 0 disables binning.",
    "time": "The time column.",
    "every": 'The period length: "1h", "1d", "1w", "1mo", "1q", "1y" or a multiple. By default, '
    "each distinct value of `time` is a period.",
    "totals": "The aggregation levels to score: each is a key, or a tuple of keys, by which the "
    "rows are summed first.",
    "history": "The `History`, or its directory, that drift checks compare with.",
    "checks": 'The checks to run: `Check` objects, or text such as "a20>=0.8".',
    "row_ids": "The columns that identify a row. With them, the page lists the largest errors.",
    "title": "The title of the page.",
    "sections": 'The sections of the page, such as ["models", "segments"].',
    # Plots
    "ax": "The matplotlib Axes to draw on. By default, a new figure is created.",
    "parity.ax": "One Axes per panel, or a single Axes that the models share. By default, a new "
    "figure is created.",
    "parity.metrics": "The metrics to print in each panel, or None.",
    "parity.tolerance": "The relative error of the tolerance band, or None for no band.",
    "ranking.ci": "The confidence level of the intervals and the model confidence set, or None.",
    "ranking.seed": "The random seed of the confidence set's draws.",
    "log": "True for logarithmic axes and False for linear axes. By default, chosen from the data.",
    "distribution.std": "For normal forecasts, the column of predicted standard deviations.",
    "forecast.level": "The nominal coverage of each band. By default, 0.5 and 0.9 if the quantiles "
    "have them, or else that of the widest interval.",
    "by.sort": "True sorts the segments worst first, and False by key. By default, only "
    "categories without a natural order are sorted worst first.",
    "calibration.bins": "The number of bins of the prediction, or their edges.",
}

PARAMETER_HEADING = "Args:\n"

_CUSTOM_OPTION_DESCRIPTION = "An option of this custom metric."

# Matches one line of wrapped text. `textwrap` would add milliseconds to the package's import.
_WRAPPED_LINE = re.compile(r"\S.{0,75}(?= |$)")


def _describe_parameter(name: str, scopes: Iterable[str]) -> str:
    """Return the description of parameter `name` in the first of `scopes` that overrides it."""
    for scope in scopes:
        if description := PARAMETER_DESCRIPTIONS.get(f"{scope}.{name}"):
            return description
    return PARAMETER_DESCRIPTIONS[name]


def format_parameters(names: Iterable[str], scopes: tuple[str, ...]) -> str:
    """Format the entries for `names` in the parameter section of a docstring."""
    return "".join(_format_entry(name, _describe_parameter(name, scopes)) for name in names)


def format_custom_options(names: Iterable[str]) -> str:
    """Format the entries for the options of a custom metric, which the table does not cover."""
    return "".join(_format_entry(name, _CUSTOM_OPTION_DESCRIPTION) for name in names)


def append_parameter_section(docstring: str | None, entries: str) -> str:
    """Append `entries` to `docstring` as its `Args:` section."""
    return f"{(docstring or '').rstrip()}\n\n{PARAMETER_HEADING}{entries}"


@cache
def _format_entry(name: str, description: str) -> str:
    lines = _WRAPPED_LINE.findall(f"{name}: {description}")
    return "    " + "\n        ".join(lines) + "\n"


class MetricSummary(NamedTuple):
    """One row of `frame-metrics list`."""

    usage: str  # the name with its required options, such as "within(tolerance=)"
    family: str
    direction: str
    description: str


def summarize_metrics() -> list[MetricSummary]:
    """Return a summary of each registered metric, sorted by family and name."""
    summaries = []
    for definition in sorted(definitions.values(), key=lambda item: (item.family, item.name)):
        required_options = [
            f"{name}="
            for name, parameter in definition.parameters.items()
            if parameter.default is parameter.empty
        ]
        usage = definition.name
        if required_options:
            usage += f"({', '.join(required_options)})"
        is_targeted = definition.direction == "closest"
        direction = f"near {definition.best}" if is_targeted else definition.direction
        summaries.append(MetricSummary(usage, definition.family, direction, definition.summary))
    return summaries
