"""Resolution of the metric that each check names, against the metrics of a report."""

from collections.abc import Mapping, Sequence

from frame_metrics.checks.check import Check, get_bare_name, get_count_metric
from frame_metrics.errors import format_value
from frame_metrics.metrics.registry import Metric, MetricLike, resolve_metric


def resolve_check_metrics(
    metrics: Mapping[str, Metric], checks: Sequence[Check]
) -> tuple[dict[str, Metric], list[tuple[str, Metric]]]:
    """Match each check to one of a report's `metrics`, adding those that only a check names.

    Returns:
        The extended metrics, and each check's metric with its name in the report.
    """
    all_metrics = dict(metrics)
    checked_metrics = []
    for check in checks:
        if (name := _find_report_name(metrics, check.metric)) is not None:
            metric = metrics[name]
        elif (count_metric := get_count_metric(check.metric)) is not None:
            metric = count_metric
            name = metric.name
        else:
            metric = resolve_metric(check.metric)
            name = _add_metric(all_metrics, metric)
        check.validate_for_metric(metric)
        checked_metrics.append((name, metric))
    return all_metrics, checked_metrics


def _add_metric(metrics: dict[str, Metric], metric: Metric) -> str:
    """Add `metric` unless it is present under any name, and return its name."""
    for name, existing in metrics.items():
        if existing.name == metric.name:
            return name
    name = f"{metric.name}()" if metric.name in metrics else metric.name
    metrics.setdefault(name, metric)
    return name


def _find_report_name(metrics: Mapping[str, Metric], requested: MetricLike) -> str | None:
    """Match an alias that the report gives to a metric, or else a bare name with any options."""
    text = requested.strip() if isinstance(requested, str) else ""
    bare_name = get_bare_name(requested)
    aliases = [name for name, metric in metrics.items() if name != metric.name]
    if text in aliases:
        return text
    matches = [alias for alias in aliases if alias.casefold() == text.casefold()]
    if not matches:
        first_names: dict[str, str] = {}  # by specification, for a metric that is listed twice
        for name, metric in metrics.items():
            if metric.definition_name.casefold() == bare_name:
                first_names.setdefault(metric.name, name)
        matches = list(first_names.values())
    if len(matches) > 1:
        choices = [
            name if name in aliases or metrics[name].options else f"{name}()" for name in matches
        ]
        raise ValueError(
            f"the check's metric {format_value(text or bare_name)} matches several of the report's "
            f"metrics; write {' or '.join(sorted(choices))}"
        )
    return matches[0] if matches else None
