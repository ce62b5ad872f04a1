"""Titles and descriptions of metrics."""

import math

from frame_metrics.metrics.registry import Metric
from frame_metrics.options import format_option_value
from frame_metrics.rendering.numbers import NumberFormat, is_percentage

_ACRONYMS = """a10 a20 a30 ccc crps iic js kge kl maape mae mape mase mda mpe mse msle msse nnse
nrmse nse prb prd rae rmse rmsle rmspe rmsse rpd rpiq rrse sae sse wis wmape linex u2"""
# The printed form of the words in the identifiers of built-in metrics, where it differs.
_WORD_TITLES = {word: word.upper() for word in _ACRONYMS.split()} | {
    "r2": "R²",
    "d2": "D²",
    "gini": "Gini",
    "huber": "Huber",
    "mdape": "MdAPE",
    "medae": "MedAE",
    "smape": "sMAPE",
    "tweedie": "Tweedie",
    "winkler": "Winkler",
}
# Titles that cannot be composed from the words of the identifier.
_METRIC_TITLES = {
    "actual_to_expected": "A/E",
    "dispersion": "COD",
    "pbias": "Relative bias",
    "pearson": "Pearson r",
    "pearson_r2": "Pearson r²",
    "theil_u2": "Theil's U2",
    "willmott_d": "Willmott's d",
}
# Predicates that follow a model's name, for metrics with default options.
_VALUE_TEMPLATES = {
    "a10": "is within 10% of the actual in {value} of cases",
    "a20": "is within 20% of the actual in {value} of cases",
    "a30": "is within 30% of the actual in {value} of cases",
    "mae": "has a mean absolute error of {value}",
    "rmse": "has a root mean squared error of {value}",
    "medae": "has a median absolute error of {value}",
    "max_error": "has a maximum absolute error of {value}",
    "mape": "has a mean absolute percentage error of {value}",
    "mdape": "has a median absolute percentage error of {value}",
    "wmape": "has a total absolute error of {value} of the total actual",
    "mase": "has a mean absolute error of {value} times that of the naive forecast in training",
    "dispersion": "deviates from its median ratio by {value} on average",
    "median_ratio": "has a median prediction of {value} times the actual",
    "actual_to_expected": "has an actual total of {value} times its predicted total",
}
_SIGNED_VALUE_TEMPLATES = {
    "bias": "is {magnitude} too {side} on average",
    "pbias": "has a total that is {magnitude} too {side}",
}


def format_metric_title(name: str, metric: Metric) -> str:
    """Format a built-in metric as "R²" or "Pinball (quantile 0.9)". Keep a user-chosen `name`."""
    identifier = metric.definition_name
    if not metric.is_built_in or name not in (metric.name, identifier):
        return name
    first_word, *other_words = identifier.split("_")
    words = [_WORD_TITLES.get(first_word, first_word.capitalize())]
    words += [_WORD_TITLES.get(word, word) for word in other_words]
    title = _METRIC_TITLES.get(identifier, " ".join(words))
    if name == identifier:
        return title
    options = [
        f"{len(value)} quantiles" if isinstance(value, tuple) else _format_option(option, value)
        for option, value in metric.options.items()
        if option != "columns"
    ]
    return f"{title} ({', '.join(options)})"


def _format_option(option: str, value: object) -> str:
    text = value if isinstance(value, str) else format_option_value(value)
    return f"{option.replace('_', ' ')} {text}"


def describe_metric_value(
    name: str, metric: Metric, value: float, number_format: NumberFormat
) -> str:
    """Return the predicate for a model, such as "has a mean absolute error of 12 (MAE)"."""
    title = format_metric_title(name, metric)
    if not math.isfinite(value):
        return f"has an {'undefined' if math.isnan(value) else 'infinite'} {title}"
    if metric.name in _SIGNED_VALUE_TEMPLATES and value != 0:
        predicate = _SIGNED_VALUE_TEMPLATES[metric.name].format(
            magnitude=number_format.format_value(abs(value)), side="low" if value < 0 else "high"
        )
        return f"{predicate} ({title})"
    text = number_format.format_value(value)
    if metric.name in _VALUE_TEMPLATES and value >= 0:
        return f"{_VALUE_TEMPLATES[metric.name].format(value=text)} ({title})"
    if metric.can_rank:
        return f"scores {text} on {title} ({describe_direction(metric)})"
    return f"scores {text} on {title}"


def describe_direction(metric: Metric) -> str:
    """Return "lower is better", "higher is better" or "0 is best"; empty if no value is best."""
    if not metric.can_rank:
        return ""
    if metric.direction != "closest":
        return f"{metric.direction} is better"
    best = metric.best or 0
    return f"{100 * best:g}% is best" if best and is_percentage(metric) else f"{best:g} is best"


def describe_metric(metric: Metric) -> str:
    """Return the summary line of the metric's docstring, and the unit in which it is shown."""
    return f"{metric.summary} Shown as a percentage." if is_percentage(metric) else metric.summary
