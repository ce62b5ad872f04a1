"""Render a report as a self-contained HTML page or as a Markdown document."""

import base64
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from frame_metrics.evaluation.dimension_scores import DimensionScores
from frame_metrics.evaluation.labels import escape_control_characters
from frame_metrics.rendering import finding_tables, trend_tables
from frame_metrics.rendering.backtest_tables import create_level_grid
from frame_metrics.rendering.check_text import MAX_MESSAGE_LENGTH, describe_check, format_failure
from frame_metrics.rendering.escaping import escape_markdown, truncate_middle
from frame_metrics.rendering.full_tables import create_full_tables
from frame_metrics.rendering.metric_text import describe_metric, format_metric_title
from frame_metrics.rendering.notes import create_page_notes, create_score_notes
from frame_metrics.rendering.print_layout import split_for_print
from frame_metrics.rendering.segment_tables import (
    create_model_tables,
    create_segment_table,
    create_segment_tables,
)
from frame_metrics.rendering.summary import (
    format_scope,
    format_summary,
    format_verdict,
)
from frame_metrics.rendering.table import Table, render_html, render_markdown
from frame_metrics.report.config import SECTIONS
from frame_metrics.report.data import ReportData
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.trend import Trend
lazy from frame_metrics.rendering.figures import (
    create_diagnostic_figures,
    create_horizon_figures,
    create_trend_figures,
)

_MAX_FAILURES_PER_CHECK = 10
_MAX_PERIOD_ROWS = 8


class _CheckEntry(NamedTuple):
    check: str
    outcome: str
    failures: Sequence[str]
    omitted_failure_count: int
    notes: Sequence[str]


class _DefinitionEntry(NamedTuple):
    """`specification` is the metric with its options, if the user gave it another name."""

    title: str
    description: str
    formula: str
    specification: str


@np.errstate(all="ignore")
def render_page(report: ReportData) -> str:
    focus = ReportFocus(report)
    trend = Trend(focus)
    sections = _get_sections(report)

    trend_figures = create_trend_figures(focus, trend) if "time" in sections else []
    segment_tables: list[Table | None] = []
    if "segments" in sections:
        segment_tables += create_segment_tables(focus, focus.segment_scores)
        segment_tables.append(finding_tables.create_weak_segment_table(focus))
    segment_tables.append(finding_tables.create_worst_row_table(focus))
    diagnostic_figures, sample_note = create_diagnostic_figures(focus)

    environment = _create_environment(autoescape=True)
    environment.filters["table"] = lambda table: Markup(render_html(table))
    environment.filters["split_for_print"] = split_for_print
    script = environment.get_template("page.js").render()
    page = environment.get_template("page.html").render(
        _create_shared_context(focus, trend),
        model_count=len(focus.models),
        lead_note=finding_tables.describe_lead_interval(focus),
        trend_figures=trend_figures,
        window_note=trend_tables.describe_trend(focus),
        horizon_figures=create_horizon_figures(focus) if "horizons" in sections else [],
        trend_tables=_create_trend_tables(focus, trend) if trend_figures else [],
        segment_tables=[table for table in segment_tables if table is not None],
        full_tables=create_full_tables(focus, _select_dimensions(focus)),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
        diagnostic_figures=diagnostic_figures,
        sample_note=sample_note,
        notes=create_score_notes(report) + create_page_notes(report),
    )
    return "\n".join(map(escape_control_characters, page.split("\n")))


@np.errstate(all="ignore")
def render_markdown_document(report: ReportData) -> str:
    focus = ReportFocus(report)
    environment = _create_environment(autoescape=False)
    environment.finalize = _escape_markdown_output
    environment.filters["table"] = lambda table: Markup(render_markdown(table))
    document = environment.get_template("report.md").render(
        _create_shared_context(focus, Trend(focus)),
        segment_tables=create_segment_tables(focus, _select_dimensions(focus), show_shares=False),
        notes=create_score_notes(report),
    )
    return document + "\n"


def _get_sections(report: ReportData) -> tuple[str, ...]:
    return SECTIONS if report.sections is None else report.sections


def _select_dimensions(focus: ReportFocus) -> list[DimensionScores]:
    """Select the dimensions of the requested sections, with time last."""
    sections = _get_sections(focus.report)
    dimensions = focus.segment_scores if "segments" in sections else []
    if "time" in sections and focus.time_scores is not None:
        dimensions.append(focus.time_scores)
    return dimensions


def _create_environment(*, autoescape: bool) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("frame_metrics.rendering"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        autoescape=autoescape,
    )


def _escape_markdown_output(value: object) -> str:
    """Escape the value of a template expression, unless it is already rendered `Markup`."""
    return value if isinstance(value, Markup) else escape_markdown(str(value))


def _create_shared_context(focus: ReportFocus, trend: Trend) -> dict[str, object]:
    """Create the template variables that the page and the Markdown document have in common."""
    report = focus.report
    sections = _get_sections(report)
    model_tables = []
    if "models" in sections:
        model_tables = create_model_tables(focus)
        if reversals := finding_tables.create_reversal_table(focus):
            model_tables.append(reversals)
    level_grid = create_level_grid(focus) if "horizons" in sections else None
    checks = [
        _CheckEntry(
            check=describe_check(report, result),
            outcome=result.outcome,
            failures=[
                format_failure(report, trend, result, failure)
                for failure in result.failures[:_MAX_FAILURES_PER_CHECK]
            ],
            omitted_failure_count=max(len(result.failures) - _MAX_FAILURES_PER_CHECK, 0),
            notes=[truncate_middle(note, MAX_MESSAGE_LENGTH) for note in result.notes],
        )
        for result in report.checks_by_outcome
    ]
    definitions = [
        _DefinitionEntry(
            title=format_metric_title(name, metric),
            description=describe_metric(metric),
            formula=metric.get_doc_field("Formula"),
            specification="" if name == metric.name else format_metric_title(metric.name, metric),
        )
        for name, metric in report.metrics.items()
    ]
    return {
        "title": report.title,
        "sections": sections,
        "verdict": format_verdict(report),
        "scope": format_scope(report, trend),
        "summary": format_summary(focus, trend),
        "checks": checks,
        "model_tables": model_tables,
        "level_tables": [] if level_grid is None else [level_grid],
        "definitions": definitions,
    }


def _create_trend_tables(focus: ReportFocus, trend: Trend) -> list[Table]:
    tables = trend_tables.create_heat_maps(focus, trend)
    tables += trend_tables.create_decomposition_tables(focus, trend)
    if focus.time_scores is not None and len(focus.time_scores) > 1:
        tables.append(create_segment_table(focus, focus.time_scores, _MAX_PERIOD_ROWS))
    return tables
