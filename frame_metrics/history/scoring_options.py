"""The options that affect scores, as JSON data, to detect whether two runs are comparable."""

from collections.abc import Iterable, Mapping

from frame_metrics.errors import format_value
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import is_list_like, to_list
from frame_metrics.planning.query import QuerySpec, plan_metric

type OptionValue = str | float | list[str] | None
type ScoringOptions = Mapping[str, OptionValue]

# The options that affect only metrics with lags or scales.
_TIME_SERIES_OPTIONS = frozenset({"series", "order_by", "cutoff", "step", "leading_zeros", "train"})


def serialize_options(query: QuerySpec) -> ScoringOptions:
    """Return the options that affect scores; "actual" lists one column for each model.

    The keys are stored in history files and in the report's JSON.
    """
    options = {
        "weight": query.weight,
        "series": None if query.series is None else to_list(query.series),
        "order_by": query.order_by,
        "cutoff": query.cutoff,
        "step": query.step,
        "leading_zeros": query.leading_zeros,
        "undefined": query.undefined,
        "average_over": query.averaging_keys or None,
        "average_weight": query.average_weight,
        "sum_to": query.sum_to,
        "model": query.model,
        "actual": [binding.actual for binding in query.bindings],
        "train": query.has_train,
    }
    return {name: _serialize_option_value(value) for name, value in options.items()}


def _serialize_option_value(value: object) -> OptionValue:
    if is_list_like(value):
        return [str(item) for item in to_list(value)]
    return value if isinstance(value, str | int | float | None) else str(value)


def describe_option_changes(
    previous: ScoringOptions, current: ScoringOptions, metrics: Iterable[Metric]
) -> list[str]:
    """Describe each changed option that affects `metrics`, except "actual", which is per model."""
    ignored_options = {"actual"}
    if not any(plan_metric(metric).time_windows for metric in metrics):
        ignored_options |= _TIME_SERIES_OPTIONS
    return [
        describe_change(name, previous.get(name), current.get(name))
        for name in {**previous, **current}
        if name not in ignored_options and previous.get(name) != current.get(name)
    ]


def describe_change(option: str, previous_value: object, current_value: object) -> str:
    """Return a clause such as "weight was None and is 'w'"."""
    return f"{option} was {format_value(previous_value)} and is {format_value(current_value)}"
