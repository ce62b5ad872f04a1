"""The text at the top of the page, the Markdown and the terminal output."""

import math

from frame_metrics.evaluation.error_totals import ErrorTotals
from frame_metrics.evaluation.labels import format_name_list, format_percentage
from frame_metrics.planning.column_names import to_list
from frame_metrics.rendering.escaping import truncate_middle
from frame_metrics.rendering.metric_text import describe_metric_value, format_metric_title
from frame_metrics.rendering.numbers import (
    NumberFormat,
    format_count,
)
from frame_metrics.rendering.score_tables import format_relative_skill
from frame_metrics.rendering.segment_text import (
    format_condition,
    format_dimension,
    format_period,
    format_segment_location,
    format_time_span,
    is_monthly,
    is_single_unit,
    join_words,
)
from frame_metrics.report.data import ReportData
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.outliers import BadSegment
from frame_metrics.report.summary import (
    AnalyzedModel,
    BestModel,
    Change,
    ModelScore,
    NoBadSegment,
    NoChange,
    Statement,
    TiedModels,
    UntestedChange,
    summarize_report,
)
from frame_metrics.report.trend import Trend

_MAX_NAMED_SEGMENTS = 3
# Predictions are too high or too low if at least three quarters of the error is on that side.
_MIN_NET_ERROR_FRACTION = 0.5
_PAIRED_ROWS = ", with each pair compared on the rows that both predicted"


def format_verdict(report: ReportData) -> str:
    """Summarize the check outcomes, with the fraction of missing predictions if it is not zero."""
    outcomes = [result.outcome for result in report.checks]
    if not outcomes:
        return "No checks were set"
    total = len(outcomes)
    failed_count = outcomes.count("failed")
    warned_count = outcomes.count("warned")
    skipped_count = outcomes.count("not evaluated")
    if skipped_count == total:
        verdict = "The check was not evaluated" if total == 1 else "No check was evaluated"
    elif total == 1:
        verdict = f"The check {outcomes[0]}"
    elif failed_count and warned_count:
        verdict = f"{failed_count} of {total} checks failed and {warned_count} warned"
    elif failed_count:
        verdict = f"{failed_count} of {total} checks failed"
    elif warned_count:
        verdict = f"{warned_count} of {total} checks warned"
    elif skipped_count:
        verdict = f"{total - skipped_count} of {total} checks passed"
    else:
        verdict = f"All {total} checks passed"
    if 0 < skipped_count < total:
        verdict += f"; {skipped_count} {'was' if skipped_count == 1 else 'were'} not evaluated"
    missing_fraction = max(result.missing for result in report.checks)
    if not missing_fraction:
        return verdict
    qualifier = "up to " if len(report.models) > 1 else ""
    return (
        f"{verdict}, with {qualifier}{format_percentage(missing_fraction)} of predictions missing"
    )


def format_scope(report: ReportData, trend: Trend) -> str:
    """State the number of rows, the actual column, the time span, the weights and the level."""
    options = report.options or {}
    rows = format_count(report.overall.scored_counts.max(), "row")
    actuals = list(dict.fromkeys(to_list(options.get("actual"))))
    parts = [f"{rows} of {format_name_list(actuals)}" if actuals else rows]
    if trend.run_periods:
        span = format_time_span(trend.run_periods[0], trend.run_periods[-1], trend.every)
        # The rows need not cover the whole of a first or last period that spans several days.
        is_exact = is_single_unit(trend.every) or len(trend.run_periods) == 1
        parts.append(span if is_exact else f"in the periods from {span}")
    for option, verb in (("weight", "weighted by"), ("average_over", "averaged over")):
        if columns := to_list(options.get(option)):
            parts.append(f"{verb} {', '.join(map(str, columns))}")
    scope = f"{', '.join(parts)}."
    if report.ci:
        scope += f" Ranges are {100 * report.ci:g}% confidence intervals."
    return scope


def format_summary(focus: ReportFocus, trend: Trend) -> str:
    statements = summarize_report(focus, trend)
    return " ".join(_format_statement(focus, statement) for statement in statements)


def _format_statement(focus: ReportFocus, statement: Statement) -> str:
    match statement:
        case ModelScore(model, value):
            return f"{truncate_middle(model)} {_describe_value(focus, value)}."
        case TiedModels(models, _, is_relative=True):
            names = format_name_list(list(map(truncate_middle, models)))
            return f"{names} are tied for first{_PAIRED_ROWS}."
        case TiedModels(models, value):
            names = format_name_list(list(map(truncate_middle, models)))
            rows = _describe_ranked_rows(focus)
            return f"{names} are tied for first{rows}: each {_describe_value(focus, value)}."
        case BestModel():
            return _format_best_model(focus, statement) + _format_confidence_set(focus, statement)
        case AnalyzedModel(model, leader):
            return (
                f"This summary reports changes and segments only for {truncate_middle(model)}, "
                f"which has the most check failures, and not for {truncate_middle(leader)}."
            )
        case Change():
            return _format_change(focus, statement)
        case BadSegment():
            return _format_bad_segment(focus, statement)
        case NoChange(first, last, every, dimensions):
            *scopes, last_scope = [
                "overall",
                *(f"by {format_dimension(key)}" for key in dimensions),
            ]
            scope = f", {', '.join(scopes)} or {last_scope}" if scopes else ""
            horizons = ", comparing like horizons" if focus.report.is_backtest else ""
            return (
                f"No significant change was found in {_format_subject(focus)} from "
                f"{format_time_span(first, last, every)}{scope}{horizons}."
            )
        case UntestedChange(lacks_horizons=True):
            return "Change over time was not tested, because the scores by horizon are not known."
        case UntestedChange():
            return "Too few periods have comparable scores to test for a change over time."
        case NoBadSegment(tested, untested):
            sentences = []
            if tested:
                names = " or by ".join(map(format_dimension, tested))
                model = f" for {truncate_middle(focus.model_name)}" if len(focus.models) > 1 else ""
                sentences.append(
                    f"By {names}, no segment is significantly worse than the others{model}."
                )
            if untested:
                names = " or by ".join(map(format_dimension, untested))
                sentences.append(f"The differences by {names} were not tested for significance.")
            return " ".join(sentences)


def _describe_value(
    focus: ReportFocus, value: float, number_format: NumberFormat | None = None
) -> str:
    number_format = number_format or NumberFormat.from_values(focus.metric, value)
    return describe_metric_value(focus.metric_name, focus.metric, value, number_format)


def _describe_ranked_rows(focus: ReportFocus) -> str:
    is_shared = focus.report.is_ranked_on_subset and not focus.is_ranked_by_pairs
    return " on the rows that every model predicted" if is_shared else ""


def _format_subject(focus: ReportFocus) -> str:
    """Name the primary metric, and the focus model if there are several models."""
    title = format_metric_title(focus.metric_name, focus.metric)
    return f"{truncate_middle(focus.model_name)}'s {title}" if len(focus.models) > 1 else title


def _format_confidence_set(focus: ReportFocus, best: BestModel) -> str:
    """Name the models that are statistically tied with the best, or say that there are none."""
    if not best.confidence_set:
        return " The lead was not tested for significance."
    if list(best.confidence_set) == [best.model]:
        return " The lead is statistically significant."
    names = join_words([truncate_middle(model) for model in best.confidence_set])
    if best.model not in best.confidence_set:
        return f" In paired tests, however, the best is among {names}."
    return f" The lead is not statistically significant: {names} are tied for best."


def _format_best_model(focus: ReportFocus, best: BestModel) -> str:
    text = f"{truncate_middle(best.model)} ranks first of {len(focus.models)} models"
    runner_up = truncate_middle(best.runner_up)
    if not best.is_relative:
        number_format = NumberFormat.from_pair(focus.metric, best.value, best.runner_up_value)
        text += (
            f"{_describe_ranked_rows(focus)}: it "
            f"{_describe_value(focus, best.value, number_format)}, compared with "
            f"{number_format.format_value(best.runner_up_value)} for {runner_up}."
        )
    elif math.isfinite(best.value + best.runner_up_value):
        text += (
            f"{_PAIRED_ROWS}: its relative skill by "
            f"{format_metric_title(focus.metric_name, focus.metric)} is "
            f"{format_relative_skill(best.value)}, compared with "
            f"{format_relative_skill(best.runner_up_value)} for {runner_up}."
        )
    else:
        text += f"{_PAIRED_ROWS}."
    return text


def _format_change(focus: ReportFocus, change: Change) -> str:
    incident = change.incident
    segments = incident.segments
    number_format = NumberFormat.from_pair(focus.metric, incident.value, incident.reference)
    value, reference = map(number_format.format_value, (incident.value, incident.reference))
    span = format_time_span(change.first, change.last, change.every)
    if len(incident.periods) == 1 and (change.every is None or is_single_unit(change.every)):
        time = f"In {span}" if is_monthly(change.every) else f"On {span}"
    elif change.is_ongoing:
        time = f"Since {format_period(change.first, change.every)}"
    else:
        time = f"From {span}"
    location = format_segment_location(segments, incident.segment_index)
    others = "before" if change.is_ongoing else "in the other periods"
    if focus.report.is_backtest:
        others = f"at the same horizons {others}"
    verb = "has been" if time.startswith("Since") else "was"
    average = "" if incident.is_pooled else "an average of "
    # If only the bias was significant, the metric is a description and not a finding.
    comparison = "worse" if incident.is_bias_only else "significantly worse"
    text = (
        f"{time}, {_format_subject(focus)} {verb} {comparison} {location}: "
        f"{average}{value}, compared with {reference} {others}."
    )
    if direction := describe_error_direction(incident.totals):
        adverb = "significantly " if incident.is_bias_only else ""
        text += f" Those predictions are {adverb}{direction}."
    if incident.other_count:
        count = format_count(incident.other_count, "other segment")
        text += f" By {format_dimension(segments)}, {count} also changed significantly."
    return text


def _format_bad_segment(focus: ReportFocus, segment: BadSegment) -> str:
    segments = segment.segments
    location = format_segment_location(segments, segment.segment_index)
    overall = float(focus.get_values(focus.report.overall)[0])
    number_format = NumberFormat.from_pair(focus.metric, segment.value, overall)
    value, overall_value = map(number_format.format_value, (segment.value, overall))
    direction = describe_error_direction(segment.totals)
    if segment.is_worse:
        text = (
            f"{_format_subject(focus)} is significantly worse {location} than elsewhere: "
            f"{value}, compared with {overall_value} overall."
        )
        text += f" Those predictions are {direction}." if direction else ""
    else:
        owner = f"{truncate_middle(focus.model_name)}'s" if len(focus.models) > 1 else "The"
        text = f"{owner} predictions {location} are {direction}."
    if segment.others:
        names = [
            format_condition(segments, index) for index in segment.others[:_MAX_NAMED_SEGMENTS]
        ]
        if omitted_count := len(segment.others) - len(names):
            names.append(f"{omitted_count:,} more")
        text += f" Also significant: {'; '.join(names)}."
    return text


def describe_error_direction(totals: ErrorTotals[float]) -> str:
    """Return "too high: 3.0 times the actual total", or nothing if errors of both signs cancel."""
    if not abs(totals.error) >= _MIN_NET_ERROR_FRACTION * totals.absolute_error > 0:
        return ""
    side = "too high" if totals.error > 0 else "too low"
    if not 0 < totals.actual == totals.absolute_actual:
        return side
    fraction = totals.error / totals.actual
    if fraction >= 1:
        return f"{side}: {1 + fraction:,.1f} times the actual total"
    position = "above" if fraction > 0 else "below"
    return f"{side}: {format_percentage(abs(fraction))} {position} the actual total"
