"""Render about one screen of a report as lines for a terminal."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from frame_metrics.evaluation.labels import format_first_items
from frame_metrics.rendering.check_text import format_failure
from frame_metrics.rendering.escaping import align_columns, escape_unprintable, get_display_width
from frame_metrics.rendering.notes import create_score_notes
from frame_metrics.rendering.segment_tables import create_model_tables
from frame_metrics.rendering.summary import (
    format_scope,
    format_summary,
    format_verdict,
)
from frame_metrics.rendering.table import Table, render_text
from frame_metrics.report.data import ReportData
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.trend import Trend

_LINE_WIDTH = 100
_MAX_TABLE_ROWS = 10
_MIN_TABLE_COLUMNS = 2
_MAX_FAILURES_PER_CHECK = 5
_MAX_NOTES = 4
_INDENT = " " * 8
_OUTCOME_LABELS = {
    "passed": "passed",
    "not evaluated": "not evaluated",
    "warned": "warned",
    "failed": "FAILED",
}
_OUTCOME_STYLES = {
    "passed": "green",
    "not evaluated": "yellow",
    "warned": "yellow",
    "failed": "red",
}


class Line(NamedTuple):
    """Printable text without escape codes. `style` is empty, "dim" or the name of a color."""

    text: str
    style: str = ""


def format_columns(
    header: Sequence[str], rows: Iterable[Sequence[str]], left_count: int
) -> list[str]:
    """Align plain strings in columns: the first `left_count` to the left, the rest to the right."""
    return align_columns(
        [list(map(escape_unprintable, row)) for row in [header, *rows]], left_count
    )


@np.errstate(all="ignore")
def render_terminal(report: ReportData) -> list[Line]:
    """Render the verdict, the summary, the checks, the overall scores and the first notes."""
    focus = ReportFocus(report)
    trend = Trend(focus)
    lines = []
    if report.checks:
        style = _OUTCOME_STYLES[report.checks_by_outcome[0].outcome]
        lines.append(Line(f"{format_verdict(report)}.", style))
    lines += _wrap_text(format_summary(focus, trend))
    lines += _wrap_text(format_scope(report, trend), "dim")
    if report.checks:
        lines += [Line(""), *_render_checks(report, trend)]
    lines += [Line(""), *_render_truncated_table(create_model_tables(focus)[0])]
    notes = create_score_notes(report)
    lines += [Line(note, "dim") for note in notes[:_MAX_NOTES]]
    if len(notes) > _MAX_NOTES:
        lines.append(Line(f"Write an .html or .md file to see all {len(notes)} notes.", "dim"))
    return [Line(escape_unprintable(text), style) for text, style in lines]


def _wrap_text(text: str, style: str = "") -> list[Line]:
    wrapped = textwrap.wrap(escape_unprintable(text), _LINE_WIDTH, break_on_hyphens=False)
    return [Line(line, style) for line in wrapped]


def _render_checks(report: ReportData, trend: Trend) -> list[Line]:
    lines = []
    for result in report.checks_by_outcome:
        heading = f"{_OUTCOME_LABELS[result.outcome]}  {result.check}"
        lines.append(Line(heading, _OUTCOME_STYLES[result.outcome]))
        failures = format_first_items(
            result.failures, _MAX_FAILURES_PER_CHECK, partial(format_failure, report, trend, result)
        )
        lines += [Line(_INDENT + failure) for failure in failures]
        lines += [Line(_INDENT + note, "dim") for note in result.notes]
    return lines


def _render_truncated_table(table: Table) -> list[Line]:
    """Render the first rows of `table`, and as many columns as fit in a line."""
    for column_count in range(len(table.header), _MIN_TABLE_COLUMNS - 1, -1):
        rows = [row[:column_count] for row in table.rows[:_MAX_TABLE_ROWS]]
        texts = render_text(replace(table, header=table.header[:column_count], rows=rows))
        if max(map(get_display_width, texts)) <= _LINE_WIDTH:
            break
    lines = [Line(text) for text in texts]
    if column_count < len(table.header) or len(table.rows) > _MAX_TABLE_ROWS:
        lines.append(Line("The table is truncated; the report's files have all values.", "dim"))
    return lines
