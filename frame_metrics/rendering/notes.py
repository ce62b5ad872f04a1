"""Notes on the data: excluded rows, undefined values, and tests that were not run."""

from collections.abc import Iterator

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import find_dimension
from frame_metrics.evaluation.labels import (
    OVERALL_DIMENSION,
    format_listed_label,
    format_name_list,
    format_percentage,
)
from frame_metrics.evaluation.missing_values import UndefinedCause, UndefinedCount, UnscoredGroups
from frame_metrics.history.period_scores import WindowOmission
from frame_metrics.metrics.registry import Metric
from frame_metrics.rendering.escaping import truncate_middle
from frame_metrics.rendering.metric_text import format_metric_title
from frame_metrics.rendering.numbers import format_count
from frame_metrics.rendering.segment_text import format_dimension, join_words
from frame_metrics.report.data import ReportData
from frame_metrics.report.row_diagnostics import (
    ZERO_INFLATED_FRACTION,
    ModelSample,
    compute_zero_fraction,
)

# Metrics of the error relative to each row's actual. They have the option `zeros`.
_RELATIVE_ERROR_METRICS = ("a10", "a20", "a30", "within", "mape", "mdape", "mpe", "rmspe")


def create_score_notes(report: ReportData) -> list[str]:
    """Create the notes that follow from the scores, for every output format."""
    notes = list(_describe_excluded_rows(report))
    for name, metric in report.metrics.items():
        notes += _describe_non_finite_values(report, name, metric)
    notes += [_describe_unscored_groups(report, groups) for groups in report.unscored]
    notes += [_describe_omission(report, omission) for omission in report.omissions]
    return notes


def create_page_notes(report: ReportData) -> list[str]:
    """Create the notes on the row sample, and on plots and tests that the page lacks."""
    notes = [*_describe_zero_actuals(report)]
    for sample in report.diagnostics.samples:
        is_infinite = np.isinf(sample.actual) | np.isinf(sample.predicted)
        if is_infinite.any():
            rows = _estimate_row_count(sample, is_infinite)
            notes.append(f"{sample.model}: the plots omit {rows} with an infinite value.")
    notes += _describe_untested_changes(report)
    notes += [f"Not tested: {test.subject}; {test.reason}." for test in report.findings.untested]
    return notes


def _format_metric_name(report: ReportData, name: str) -> str:
    metric = report.metrics.get(name)
    return name if metric is None else format_metric_title(name, metric)


def _format_dimension_name(report: ReportData, name: str) -> str:
    table = find_dimension(report.scores, name)
    return name if table is None else format_dimension(table.keys)


def _describe_omission(report: ReportData, omission: WindowOmission) -> str:
    if omission.kind == "dimension":
        omission = omission._replace(name=_format_dimension_name(report, omission.name))
    elif omission.kind in ("metric", "merge", "sharded"):
        omission = omission._replace(name=_format_metric_name(report, omission.name))
    return str(omission)


def _describe_excluded_rows(report: ReportData) -> Iterator[str]:
    overall = report.overall
    counts = zip(report.models, overall.scored_counts[0], overall.missing_counts[0], strict=True)
    for model, scored_count, missing_count in counts:
        if missing_count:
            rows = format_count(missing_count, "row")
            percentage = format_percentage(missing_count / (scored_count + missing_count))
            yield f"{model}: excluded {rows} ({percentage}) with a missing value."


def _describe_non_finite_values(report: ReportData, name: str, metric: Metric) -> Iterator[str]:
    values = np.concatenate([table.get_values(name).ravel() for table in report.scores])
    title = format_metric_title(name, metric)
    total = format_count(len(values), "value")
    if undefined_count := np.isnan(values).sum():
        causes = [
            _describe_cause(metric, count) for count in report.undefined if count.metric == name
        ]
        yield " ".join([f"{title} is undefined for {undefined_count:,} of {total}.", *causes])
    if infinite_count := np.isinf(values).sum():
        cause = "an error at a zero actual" if metric.unit == "fraction" else "an overflow"
        yield (
            f"{title} is infinite for {infinite_count:,} of {total}. Possible causes are {cause} "
            "and an infinite input."
        )


def _describe_cause(metric: Metric, count: UndefinedCount) -> str:
    text = f"For {count.value_count:,}, {count.cause}."
    if count.cause is UndefinedCause.FORMULA and (condition := metric.get_doc_field("Undefined")):
        return f"{text} It is undefined {condition}"
    return text


def _describe_unscored_groups(report: ReportData, groups: UnscoredGroups) -> str:
    title = _format_metric_name(report, groups.metric)
    if groups.kind == "series":
        subject = f"{groups.group_count:,} series without training data or with a scale of zero"
    else:
        subject = f"{format_count(groups.group_count, 'averaging group')} with an undefined value"
    if groups.keys != OVERALL_DIMENSION:
        labels = [truncate_middle(format_listed_label(label)) for label in groups.names]
        names = format_name_list(labels, groups.group_count)
        subject += f" ({format_listed_label(groups.keys)}: {names})"
    if groups.is_dropped:
        return f"{title}: excluded {format_count(groups.row_count, 'row')} of {subject}."
    return f"{title}: found {subject}, which makes each score that includes one undefined."


def _describe_zero_actuals(report: ReportData) -> Iterator[str]:
    affected_metrics = [
        format_metric_title(name, metric)
        for name, metric in report.metrics.items()
        if metric.definition_name in _RELATIVE_ERROR_METRICS and "zeros" not in metric.options
    ]
    samples = report.diagnostics.samples
    zero_fraction = compute_zero_fraction(samples)
    if not affected_metrics or not zero_fraction:
        return
    sample = max(samples, key=lambda sample: (sample.actual == 0).sum())
    note = (
        f"The actual is zero in {_estimate_row_count(sample, sample.actual == 0)}. For "
        f"{join_words(affected_metrics)}, a nonzero prediction there has an infinite relative "
        "error."
    )
    if zero_fraction >= ZERO_INFLATED_FRACTION:
        note += " A constant prediction of zero could rank first by these metrics."
    yield note


def _estimate_row_count(sample: ModelSample, mask: Array) -> str:
    """Count the rows in `mask`; extrapolate to two significant digits if they are a sample."""
    if len(mask) >= sample.population_size:
        return format_count(mask.sum(), "row")
    estimate = float(f"{mask.mean() * sample.population_size:.2g}")
    return f"about {format_count(estimate, 'row')}"


def _describe_untested_changes(report: ReportData) -> Iterator[str]:
    has_time = any(table.keys.is_time for table in report.scores)
    has_segments = len(report.scores) > 2
    if report.is_backtest or not (has_time and has_segments):
        return
    if report.recording is None:
        if report.diagnostics.samples:  # computed from rows, not read from a file or a history
            yield "Segments were not tested for a change, because the report has no period length."
    elif omitted := report.recording.omitted_dimensions:
        names = format_name_list([_format_dimension_name(report, name) for name in omitted])
        yield (
            f"The segments of {names} were not tested for a change: that takes "
            "another scan of the rows, which runs only for a report with a history."
        )
