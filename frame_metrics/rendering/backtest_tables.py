"""The grid of a backtest or a hierarchy: the best model and its ties, by level and horizon."""

import numpy as np

from frame_metrics.evaluation.dimension_scores import DimensionScores
from frame_metrics.evaluation.labels import format_name_list
from frame_metrics.rendering.colors import get_palette_color
from frame_metrics.rendering.escaping import truncate_middle
from frame_metrics.rendering.metric_text import format_metric_title
from frame_metrics.rendering.numbers import NumberFormat
from frame_metrics.rendering.segment_text import format_key_titles
from frame_metrics.rendering.table import Cell, Table
from frame_metrics.report.backtest import LevelScores
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.ranking import Standings
from frame_metrics.report.screening import TIE_CONFIDENCE

_MAX_HORIZON_ROWS = 60


def format_level(level: LevelScores) -> str:
    totals = level.overall.keys.totals
    return (
        truncate_middle(f"Totals by {format_key_titles(totals)}") if totals else "Individual rows"
    )


def create_level_grid(focus: ReportFocus) -> Table | None:
    """Create a table with a column for each level, and a row for each horizon in numeric order."""
    levels = focus.report.backtest.levels
    by_horizon = levels[0].by_horizon if levels else None
    if by_horizon is None and len(levels) < 2:
        return None
    labels = [] if by_horizon is None else by_horizon.keys.labels
    displayed = np.linspace(0, len(labels) - 1, min(len(labels), _MAX_HORIZON_ROWS)).round()
    displayed_labels = [labels[int(index)] for index in displayed]

    columns = [[*map(Cell, displayed_labels), Cell("All")]]
    for level in levels:
        overall_values = level.overall.get_values(focus.metric_name)
        number_format = NumberFormat.from_values(focus.metric, overall_values)
        cells = dict.fromkeys(displayed_labels, Cell(""))
        if (scores := level.by_horizon) is not None:
            for index, label in enumerate(scores.keys.labels):
                if label in cells:
                    standings = level.horizon_standings
                    cells[label] = _create_cell(focus, scores, standings, index, number_format)
        overall = _create_cell(focus, level.overall, level.standings, 0, number_format)
        columns.append([*cells.values(), overall])

    notes = _describe_cells(focus, levels[0].standings)
    if labels and any(level.by_horizon is None for level in levels):
        notes.append("A level whose totals span several times has no horizons.")
    if len(displayed_labels) < len(labels):
        notes.append(f"Showing {len(displayed_labels)} of {len(labels):,} horizons, evenly spaced.")
    axes = [name for name, count in (("level", len(levels) - 1), ("horizon", len(labels))) if count]
    return Table(
        header=[Cell("Horizon" if labels else ""), *(Cell(format_level(item)) for item in levels)],
        rows=list(zip(*columns, strict=True)),
        rules=[len(displayed_labels)] if labels else [],
        title=f"{format_metric_title(focus.metric_name, focus.metric)} by {' and '.join(axes)}",
        notes=notes,
    )


def _create_cell(
    focus: ReportFocus,
    scores: DimensionScores,
    standings: Standings | None,
    index: int,
    number_format: NumberFormat,
) -> Cell:
    values = scores.get_values(focus.metric_name)[index]
    if standings is None or np.isnan(standings.ranks[index]).all():
        return Cell(number_format.format_value(values[focus.model_index]))
    best, *others = np.argsort(standings.ranks[index], kind="stable").tolist()
    is_tied = standings.ranks[index] == standings.ranks[index, best]
    if standings.in_confidence_set is not None:
        is_tied = is_tied | standings.is_marked[index]
    tied = [truncate_middle(focus.models[model]) for model in others if is_tied[model]]
    return Cell(
        truncate_middle(focus.models[best]),
        suffix=number_format.format_value(values[best]),
        subtext=f"tied with {format_name_list(tied)}" if tied else "",
        color=get_palette_color(best),
    )


def _describe_cells(focus: ReportFocus, standings: Standings | None) -> list[str]:
    if standings is None:
        return [f"The values are those of {focus.model_name}."] if len(focus.models) > 1 else []
    note = "Each cell has the first-ranked model and its value."
    if standings.in_confidence_set is None:
        return [note, "Its lead was not tested for significance."]
    level = 100 * (focus.report.ci or TIE_CONFIDENCE.level)
    return [
        note,
        f"A tied model is not significantly worse than the best, at {level:g}% confidence.",
    ]
