"""Tables of a report's significance tests and of its worst rows.

The tests are of the report's first metric. Each `create_*` function returns None if it has no rows.
"""

import numpy as np

from frame_metrics.metrics.registry import Metric
from frame_metrics.rendering.escaping import truncate_middle
from frame_metrics.rendering.metric_text import format_metric_title
from frame_metrics.rendering.numbers import NumberFormat, format_number, is_percentage
from frame_metrics.rendering.segment_text import find_segment, format_condition
from frame_metrics.rendering.table import Cell, Table
from frame_metrics.report.focus import ReportFocus

_MAX_CONDITION_LENGTH = 160


def _get_tested_metric(focus: ReportFocus) -> tuple[Metric, str]:
    """Return the metric that the findings are of, and its title."""
    name, metric = next(iter(focus.report.metrics.items()))
    return metric, format_metric_title(name, metric)


def describe_lead_interval(focus: ReportFocus) -> str:
    """Describe the confidence interval of the best model's lead; empty if there is none."""
    if not focus.is_ranked:
        return ""
    lead = focus.report.findings.best_lead
    if lead is None or np.isnan(lead.interval).any():
        return ""
    metric, title = _get_tested_metric(focus)
    number_format = NumberFormat.from_values(metric, lead.difference)
    low, high = map(number_format.format_difference, lead.interval)
    unit = " percentage points" if is_percentage(metric) else ""
    return (
        f"The confidence interval for the {title} of {lead.best} minus that of {lead.rival} is "
        f"{low} to {high}{unit}."
    )


def create_reversal_table(focus: ReportFocus) -> Table | None:
    """List the segments in which a model is significantly better than one that ranks above it."""
    differences = focus.report.findings.differences
    if differences is None:
        return None
    ranks = dict(zip(focus.models, focus.overall_ranks, strict=True))
    reversals = [
        difference
        for difference in differences.shown
        if ranks[difference.winner] > ranks[difference.loser]
    ]
    if not reversals:
        return None
    metric, title = _get_tested_metric(focus)
    all_values = np.array([reversal.values for reversal in reversals])
    number_format = NumberFormat.from_values(metric, all_values)
    rows = []
    for reversal in reversals:
        segment = find_segment(focus.report, reversal.dimension, reversal.segment)
        winner_value, loser_value = map(number_format.format_value, reversal.values)
        rows.append(
            [
                Cell(format_condition(*segment)),
                Cell(winner_value, subtext=reversal.winner, is_best=True),
                Cell(loser_value, subtext=reversal.loser),
            ]
        )
    note = (
        f"Of {differences.tried:,} comparisons with {focus.models[0]} by {title} on shared rows, "
        f"{differences.clear:,} are significant after Holm's correction."
    )
    header = [Cell("Segment"), Cell("Better"), Cell("Worse")]
    return Table(header, rows, title="Segments where the ranking is reversed", notes=[note])


def create_weak_segment_table(focus: ReportFocus) -> Table | None:
    findings = focus.report.findings
    if not findings.weak:
        return None
    metric, title = _get_tested_metric(focus)
    all_values = np.array([(segment.value, segment.rest) for segment in findings.weak])
    number_format = NumberFormat.from_values(metric, all_values)
    rows = [
        [
            Cell(truncate_middle(segment.description or segment.condition, _MAX_CONDITION_LENGTH)),
            Cell(
                number_format.format_value(segment.value),
                subtext=number_format.format_range(segment.low, segment.high),
            ),
            Cell(number_format.format_value(segment.rest)),
            Cell(f"{segment.n:,}"),
        ]
        for segment in findings.weak
    ]
    notes = []
    if findings.weak_sample is not None:
        notes.append(f"From a random sample of {findings.weak_sample:,} rows.")
    return Table(
        header=[Cell("Condition"), Cell(title), Cell("Other rows"), Cell("Rows")],
        rows=rows,
        title="Weak segments",
        introduction=(
            f"Conditions under which {focus.models[findings.model]} is significantly worse "
            "than on the other rows."
        ),
        notes=notes,
    )


def create_worst_row_table(focus: ReportFocus) -> Table | None:
    diagnostics = focus.report.diagnostics
    if not diagnostics.worst_rows:
        return None
    rows = []
    for ids, actual, predicted in diagnostics.worst_rows:
        numbers = [Cell(format_number(value)) for value in (actual, predicted, predicted - actual)]
        rows.append([Cell(", ".join(map(truncate_middle, ids))), *numbers])
    titles = [", ".join(diagnostics.id_columns), "Actual", "Predicted", "Error"]
    return Table(
        header=list(map(Cell, titles)),
        rows=rows,
        title="Worst rows",
        introduction=f"The largest absolute errors of {truncate_middle(focus.model_name)}.",
    )
