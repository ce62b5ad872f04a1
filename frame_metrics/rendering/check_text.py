"""A check and its failures in words, without the syntax of its options."""

from frame_metrics.checks.check import FRESHNESS, MISSING_SHARE, SCORED_ROWS
from frame_metrics.checks.results import CheckResult, Failure, FailureKind, format_days_in_words
from frame_metrics.evaluation.dimension_scores import SegmentIndex
from frame_metrics.history.windows import ReferenceWindow
from frame_metrics.rendering.escaping import truncate_middle
from frame_metrics.rendering.metric_text import format_metric_title
from frame_metrics.rendering.numbers import is_percentage
from frame_metrics.rendering.segment_text import (
    find_segment,
    format_duration,
    format_key_titles,
    format_period,
    format_segment_location,
)
from frame_metrics.report.data import ReportData
from frame_metrics.report.requirements import Requirement
from frame_metrics.report.trend import Trend

MAX_MESSAGE_LENGTH = 300
_COUNT_TITLES = {
    SCORED_ROWS.name: "The number of scored rows",
    MISSING_SHARE.name: "The share of rows with a missing value",
    FRESHNESS.name: "The age of the latest scored period",
}


def _get_title(report: ReportData, name: str) -> tuple[str, bool]:
    """Return the title of a checked metric, and whether its values are shown as percentages."""
    if (metric := report.metrics.get(name)) is None:
        return _COUNT_TITLES.get(name, name), name == MISSING_SHARE.name
    return format_metric_title(name, metric), is_percentage(metric)


def _format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.12g}%"


def describe_check(report: ReportData, result: CheckResult) -> str:
    """Describe a check, as in "WMAPE must be at most 35% in each region"."""
    requirement = report.requirements.get(result.check)
    if requirement is None:  # a file of an earlier release
        return result.check
    title, as_percentage = _get_title(report, result.metric)
    demands = _list_demands(requirement, as_percentage, result.metric == FRESHNESS.name)
    clauses = [f"{title} must {' and '.join(demands)}"]
    if requirement.totals:
        clauses.append(f"on totals by {format_key_titles(requirement.totals)}")
    if requirement.model is not None:
        clauses.append(f"for {requirement.model}")
    if requirement.by:
        clauses.append(f"in each {format_key_titles(requirement.by)}")
    if requirement.min_rows:
        clauses.append(f"with at least {requirement.min_rows:,} rows")
    if requirement.as_of is not None:
        clauses.append(f"as of {requirement.as_of}")
    remarks = [
        template.format(_format_percentage(fraction))
        for template, fraction in (
            ("up to {} of predictions may be missing", requirement.max_missing),
            ("up to {} of actuals may be missing", requirement.max_missing_actuals),
            ("only a violation that is significant at {} fails", requirement.sure),
        )
        if fraction is not None
    ]
    return "; ".join([" ".join(clauses), *remarks])


def _list_demands(requirement: Requirement, as_percentage: bool, is_in_days: bool) -> list[str]:
    def format_bound(bound: float) -> str:
        if is_in_days:
            return format_days_in_words(bound)
        return _format_percentage(bound) if as_percentage else f"{bound:,.15g}"

    demands = []
    bounds = [
        f"{side} {format_bound(bound)}"
        for side, bound in (("at least", requirement.min), ("at most", requirement.max))
        if bound is not None
    ]
    if bounds:
        window = requirement.window
        span = "" if window is None else f" over the last {format_duration(window)}"
        demands.append(f"be {' and '.join(bounds)}{span}")
    if requirement.reference is not None:
        margin = abs(requirement.allowed_worsening)
        size = f"{100 * margin:g} percentage points" if as_percentage else f"{margin:g}"
        if requirement.is_relative:
            size = _format_percentage(margin)
        relation = "no worse"
        if margin:
            is_gain = requirement.allowed_worsening < 0
            relation = f"at least {size} better" if is_gain else f"at most {size} worse"
        demands.append(f"be {relation} than that of {requirement.reference}")
    if requirement.drift is not None:
        dates = ReferenceWindow("drift", requirement.drift).dates
        reference = " to ".join(dates) or f"the previous {format_duration(requirement.drift)}"
        size = f" by more than {_format_percentage(requirement.min_change)}"
        demands.append(f"not drift{size if requirement.min_change else ''} from {reference}")
    return demands


def format_failure(report: ReportData, trend: Trend, result: CheckResult, failure: Failure) -> str:
    """Format a failure with the metric's title and unit, and with bins and periods in words."""
    title, as_percentage = _get_title(report, failure.metric)
    subject = failure.predicted
    if failure.segment:
        segments, index = find_segment(report, failure.dimension, failure.segment)
        if failure.is_unsegmented and not segments.is_unsegmented:
            segments = SegmentIndex(segments.dimension, segments.labels, columns=[])
        subject += f" {format_segment_location(segments, index)}"

    def format_label(label: str) -> str:
        point = trend.periods_by_label.get(label)
        return label if point is None else format_period(point, trend.every)

    requirement = report.requirements.get(result.check)
    is_bound = failure.kind in (FailureKind.BELOW_MINIMUM, FailureKind.ABOVE_MAXIMUM)
    if is_bound and requirement is not None and (window := requirement.window) is not None:
        reference_name = failure.reference_name.replace(window, format_duration(window), 1)
        failure = failure._replace(reference_name=reference_name)
    period = format_label(failure.period)
    failure = failure._replace(
        segment=period if failure.segment == failure.period else failure.segment,
        period=period,
        onset=format_label(failure.onset),
    )
    text = f"{title} {failure.format_reason(as_percentage=as_percentage, name_options=False)}"
    return truncate_middle(f"{subject}: {text}" if subject else text, MAX_MESSAGE_LENGTH)
