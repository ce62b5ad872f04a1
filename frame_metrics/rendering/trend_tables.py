"""Tables of changes over time: heat maps by segment and period, and mix and rate effects."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.history.period_scores import DimensionHistory
from frame_metrics.rendering.metric_text import describe_direction, format_metric_title
from frame_metrics.rendering.numbers import NumberFormat, format_heat_map_value, is_percentage
from frame_metrics.rendering.segment_text import (
    format_dimension,
    format_period_heading,
    format_segment,
    format_time_span,
)
from frame_metrics.rendering.table import Cell, Table
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.trend import MetricChange, SegmentChanges, Trend, compute_finite_median

_MAX_DIMENSIONS = 3
_MAX_HEAT_MAP_PERIODS = 31
_MAX_HEAT_MAP_SEGMENTS = 12
_MAX_DECOMPOSITION_SEGMENTS = 5
# The darkest shade needs a loss above the median by at least this fraction of the typical median.
_MIN_FULL_SHADE_EXCESS = 0.5


def describe_trend(focus: ReportFocus) -> str:
    """Name the model of the tables, and say how the charts treat a backtest."""
    notes = []
    if focus.report.is_backtest:
        notes.append(
            "The totals count each actual once, against the mean of its predictions. The scores "
            "of a period depend on which horizons it has."
        )
    if len(focus.models) > 1:
        notes.append(f"The tables show {focus.model_name}.")
    return " ".join(notes)


def _select_dimensions(focus: ReportFocus, trend: Trend) -> list[DimensionHistory]:
    """Select the dimensions in which to analyze a change. Without a finding there are none."""
    report = focus.report
    names = {
        failure.dimension for failure in [*report.failures, *report.warnings] if failure.period
    }
    if (incident := trend.change.incident) is not None:
        names.add(incident.segments.dimension)
    dimensions = [item for item in trend.dimensions if item.name in names]
    if names and not dimensions:  # the change is overall
        dimensions = trend.dimensions
    return dimensions[:_MAX_DIMENSIONS]


def create_decomposition_tables(focus: ReportFocus, trend: Trend) -> list[Table]:
    """Create a table of mix and rate effects for each dimension in which a change decomposes."""
    if (incident := trend.change.incident) is None:
        return []
    first, last = (trend.periods[incident.periods[index]] for index in (0, -1))
    span = format_time_span(first, last, trend.every)
    tables = []
    for changes in map(trend.decompose_incident, _select_dimensions(focus, trend)):
        if changes is not None and np.isfinite(changes.mix_and_rate).all():
            tables.append(_create_decomposition_table(focus, changes, span))
    if tables:
        note = (
            f"Rate is the effect of the change in a segment's own "
            f"{format_metric_title(focus.metric_name, focus.metric)}, and mix is the effect of the "
            "change in its share. They sum to the overall change."
        )
        tables[0] = replace(tables[0], notes=[note])
    return tables


def _create_decomposition_table(focus: ReportFocus, changes: SegmentChanges, span: str) -> Table:
    effects = changes.mix_and_rate
    largest_first = np.argsort(-np.abs(effects).sum(axis=1), kind="stable")
    displayed, others = np.split(largest_first, [_MAX_DECOMPOSITION_SEGMENTS])
    displayed_values = np.append(changes.before[displayed], changes.after[displayed])
    value_format = NumberFormat.from_values(focus.metric, displayed_values)
    effect_format = NumberFormat.from_values(focus.metric, np.abs(effects).max())

    def create_row(label: str, change: MetricChange | None, row_effects: Array) -> list[Cell]:
        values = ["", ""] if change is None else list(map(value_format.format_value, change))
        return list(map(Cell, [label, *values, *map(effect_format.format_difference, row_effects)]))

    rows = []
    for index in displayed:
        change = MetricChange(changes.before[index], changes.after[index])
        rows.append(create_row(format_segment(changes.segments, index), change, effects[index]))
    if len(others):
        rows.append(create_row(f"{len(others):,} more", None, effects[others].sum(axis=0)))
    rows.append(create_row("All", changes.overall, effects.sum(axis=0)))

    dimension = format_dimension(changes.segments)
    unit = "points" if effect_format.is_percentage else ""
    header = [Cell(dimension), Cell("Other", subtext="periods"), Cell("These", subtext="periods")]
    header += [Cell("Mix", subtext=unit), Cell("Rate", subtext=unit)]
    title = f"Change in {format_metric_title(focus.metric_name, focus.metric)} by {dimension}"
    return Table(header, rows, title=title, introduction=f"{span}, against the other periods.")


def create_heat_maps(focus: ReportFocus, trend: Trend) -> list[Table]:
    if len(trend.periods) < 2:
        return []
    return [_create_heat_map(focus, trend, item) for item in _select_dimensions(focus, trend)]


def _select_periods(trend: Trend) -> slice:
    """Select the latest periods, or those around the onset of an earlier change."""
    start = max(len(trend.periods) - _MAX_HEAT_MAP_PERIODS, 0)
    if (incident := trend.change.incident) is not None and not trend.failed_periods:
        start = min(start, max(incident.periods[0] - _MAX_HEAT_MAP_PERIODS // 2, 0))
    return slice(start, start + _MAX_HEAT_MAP_PERIODS)


def _create_heat_map(focus: ReportFocus, trend: Trend, dimension: DimensionHistory) -> Table:
    """Show the first metric that failed in `dimension`, else the primary metric."""
    assert trend.every is not None
    metric_name = focus.get_failed_metric(dimension.name)
    metric = focus.report.metrics[metric_name]
    shown = _select_periods(trend)
    periods = trend.periods[shown]
    segments, grid = trend.get_segment_grid(dimension, metric_name)
    values = grid[shown, :, focus.model_index]
    median_losses = compute_finite_median(metric.to_loss(values))
    excess = np.nan_to_num(metric.to_loss(values) - median_losses, posinf=0).clip(0)

    failed_periods = _group_failed_periods(focus, dimension.name)
    has_passed = np.array([label not in failed_periods for label in segments.labels])
    priority = excess[-1]
    if (incident := trend.change.incident) is not None:
        is_in_incident = np.isin(np.arange(len(trend.periods))[shown], incident.periods)
        priority = excess[is_in_incident].sum(axis=0)
        if incident.segments.dimension == dimension.name:
            priority[incident.segment_index] = np.inf
    displayed = np.lexsort([-priority, has_passed])[:_MAX_HEAT_MAP_SEGMENTS]
    typical_loss = np.nan_to_num(np.abs(median_losses[displayed])).mean()
    full_shade = max(excess[:, displayed].max(), _MIN_FULL_SHADE_EXCESS * typical_loss) or 1

    rows = []
    for segment in displayed:
        failed = failed_periods.get(segments.labels[segment], set())
        cells = [Cell(format_segment(segments, segment), outcome="failed" if failed else "")]
        for index, period in enumerate(periods):
            cells.append(
                Cell(
                    format_heat_map_value(metric, values.item(index, segment)),
                    outcome="failed" if period.label in failed else "",
                    fill=excess[index, segment] / full_shade,
                )
            )
        rows.append(cells)

    dimension_title = format_dimension(segments)
    header = [Cell(dimension_title)]
    for period in periods:
        text, subtext = format_period_heading(period, trend.every)
        header.append(Cell(text, subtext=subtext))
    notes = []
    if metric.can_rank:
        notes.append(
            f"Darker cells are worse than the segment's median; {describe_direction(metric)}."
        )
    if len(displayed) < len(segments):
        notes.append(
            f"Showing {len(displayed)} of {len(segments):,} segments: those that failed a check, "
            "then those that worsened most."
        )
    if any(failed_periods.get(segments.labels[segment]) for segment in displayed):
        notes.append("Red marks a segment or period that failed a check.")
    if len(periods) < len(trend.periods):
        notes.append(f"Showing {len(periods)} of {len(trend.periods):,} periods.")
    unit = ", in percent," if is_percentage(metric) else ""
    title = f"{format_metric_title(metric_name, metric)}{unit} by {dimension_title} and period"
    return Table(header, rows, title=title, notes=notes, is_heat_map=True)


def _group_failed_periods(focus: ReportFocus, dimension: str) -> dict[str, set[str]]:
    """Map each segment in which the focus model failed to the period labels of its failures.

    The label is empty for a failure that is not of one period.
    """
    periods = defaultdict(set)
    for failure in focus.report.failures:
        if failure.dimension == dimension and failure.predicted == focus.model_name:
            periods[failure.segment].add(failure.period)
    return dict(periods)
