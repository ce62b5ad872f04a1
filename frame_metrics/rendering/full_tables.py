"""The page's table of every segment of a dimension, which page.js makes searchable and sortable.

Each table is in the page twice: as HTML, for one model, and as an array of the values of all
models. The script reads every label from the HTML, so the embedded data holds no text of the user.
"""

import base64
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores
from frame_metrics.evaluation.error_totals import TOTAL_ABSOLUTE_ERROR
from frame_metrics.rendering.escaping import escape_html, truncate_middle
from frame_metrics.rendering.metric_text import format_metric_title
from frame_metrics.rendering.numbers import NumberFormat, format_count
from frame_metrics.rendering.segment_text import (
    format_dimension,
    format_full_segment,
    has_natural_order,
)
from frame_metrics.report.focus import Outcome, ReportFocus

MAX_DIMENSION_SEGMENTS = 20_000
MAX_PAGE_SEGMENTS = 100_000
MAX_PAGE_SCORES = 1_000_000  # 11 MB in Base64
_MAX_STATIC_SCORES = 20_000  # of the HTML tables together, beyond the first metric of each
_MAX_STATIC_METRICS = 6
_MAX_LABEL_LENGTH = 300
_MAX_ORDERED_SEGMENTS = 31  # more segments start worst first, even if they have a natural order
_CONTRIBUTOR_DIVISOR = 5  # over the limit, one row in five is for the segments with the most error


class FullTable(NamedTuple):
    """The template variables of one dimension.

    Attributes:
        models: The embedded models, starting with the focus model.
        metric_titles: The embedded metrics, starting with the primary metric.
        static_titles, static_rows: The HTML table: some metrics, then the row counts and shares.
        layout: JSON with the number formats, the key order and the check outcomes.
        values: Base64 of little-endian doubles, indexed by [measure, model, row].
    """

    dimension: str
    extent: str
    models: Sequence[str]
    metric_titles: Sequence[str]
    static_titles: Sequence[str]
    static_rows: Markup
    notes: Sequence[str]
    layout: str
    values: Markup


class _Measure(NamedTuple):
    """A metric, a count or a share. `values` is indexed by [row, model]."""

    title: str
    values: Array
    number_format: NumberFormat


class _Selection(NamedTuple):
    """The embedded models and metrics, and the number of metrics in the HTML."""

    models: Sequence[int]
    metric_names: Sequence[str]
    static_metric_count: int


def create_full_tables(
    focus: ReportFocus, dimensions: Sequence[DimensionScores]
) -> list[FullTable]:
    dimensions = [scores for scores in dimensions if len(scores) > 1]
    row_counts = _allocate_rows([len(scores) for scores in dimensions])
    selection = _select_scores(focus, max(sum(row_counts), 1))
    return [
        _create_full_table(focus, scores, row_count, selection)
        for scores, row_count in zip(dimensions, row_counts, strict=True)
    ]


def _allocate_rows(segment_counts: Sequence[int]) -> list[int]:
    """Divide the page's limit evenly. What a small dimension leaves goes to the larger ones."""
    row_counts = [0] * len(segment_counts)
    remaining = MAX_PAGE_SEGMENTS
    for position, index in enumerate(np.argsort(segment_counts, kind="stable").tolist()):
        quota = remaining // (len(segment_counts) - position)
        row_counts[index] = min(segment_counts[index], MAX_DIMENSION_SEGMENTS, quota)
        remaining -= row_counts[index]
    return row_counts


def _select_scores(focus: ReportFocus, row_count: int) -> _Selection:
    """Keep within `MAX_PAGE_SCORES`, by omitting the last metrics and then the worst models."""
    column_count = MAX_PAGE_SCORES // row_count
    models = list(dict.fromkeys([focus.model_index, *focus.ranked_models]))[:column_count]
    names = list(dict.fromkeys([focus.metric_name, *focus.report.metrics]))
    names = names[: column_count // len(models)]
    static_count = min(1 + _MAX_STATIC_SCORES // row_count, _MAX_STATIC_METRICS, len(names))
    return _Selection(models, names, static_count)


def _create_full_table(
    focus: ReportFocus, scores: DimensionScores, row_count: int, selection: _Selection
) -> FullTable:
    segments = scores.keys
    shares = _compute_error_shares(scores)
    indices, order = _select_rows(focus, scores, shares, row_count)
    grid = np.ix_(indices, selection.models)
    metrics = []
    for name in selection.metric_names:
        metric = focus.report.metrics[name]
        values = scores.get_values(name)[grid]
        title = truncate_middle(format_metric_title(name, metric))
        metrics.append(_Measure(title, values, NumberFormat.from_values(metric, values)))
    others = [_Measure("Rows", scores.scored_counts[grid], NumberFormat(0))]
    if shares is not None:
        share_format = NumberFormat(max(len(str(len(scores))) - 1, 1), is_percentage=True)
        others.append(_Measure("Share of error", shares[grid], share_format))

    outcomes = _locate_outcomes(focus, scores, indices, selection)
    layout = {
        "formats": [measure.number_format for measure in metrics + others],
        "keyOrder": indices.tolist(),
        "outcomes": {",".join(map(str, cell)): outcome for cell, outcome in outcomes.items()},
    }
    array = np.array([measure.values.T for measure in metrics + others], "<f8")
    static = metrics[: selection.static_metric_count] + others
    static_outcomes = {
        (metric, row): outcome
        for (metric, model, row), outcome in outcomes.items()
        if model == 0 and metric < selection.static_metric_count
    }
    labels = [_format_label(scores, index) for index in indices.tolist()]
    noun = "period" if segments.is_time else "segment"
    extent = format_count(len(scores), noun)
    return FullTable(
        dimension=format_dimension(segments),
        extent=f"all {extent}" if row_count == len(scores) else f"{row_count:,} of {extent}",
        models=[truncate_middle(focus.models[model]) for model in selection.models],
        metric_titles=[measure.title for measure in metrics],
        static_titles=[measure.title for measure in static],
        static_rows=_render_static_rows(labels, static, static_outcomes),
        notes=[
            order,
            *_describe_outcomes(set(outcomes.values())),
            *_describe_limits(focus, len(scores) - row_count, noun, selection),
        ],
        layout=json.dumps(layout, separators=(",", ":")),
        values=Markup(base64.b64encode(array.tobytes()).decode()),
    )


def _compute_error_shares(scores: DimensionScores) -> Array | None:
    if not scores.has_auxiliary(TOTAL_ABSOLUTE_ERROR):
        return None
    sums = scores.get_auxiliary(TOTAL_ABSOLUTE_ERROR)
    shares = np.asarray(sums / sums.sum(axis=0))
    return shares if np.isfinite(shares).all() else None


def _select_rows(
    focus: ReportFocus, scores: DimensionScores, shares: Array | None, row_count: int
) -> tuple[Array, str]:
    """Return the indices of `row_count` segments in their initial order, and its description."""
    segments = scores.keys
    count = len(segments)
    is_short_sequence = count <= _MAX_ORDERED_SEGMENTS and has_natural_order(segments)
    if segments.is_time:
        order = np.arange(count)[::-1]
        description = "The initial order is latest first."
    elif is_short_sequence or not focus.metric.can_rank:
        order = np.arange(count)
        description = ""
    else:
        order = np.argsort(-focus.metric.to_loss(focus.get_values(scores)), kind="stable")
        title = format_metric_title(focus.metric_name, focus.metric)
        owner = f" of {truncate_middle(focus.model_name)}" if len(focus.models) > 1 else ""
        description = f"The initial order is worst first by {title}{owner}."
    if row_count == count:
        return order, description

    priority = np.zeros(count, np.intp)
    if shares is not None:
        largest_first = np.argsort(-shares[:, focus.model_index])
        priority[largest_first[: row_count // _CONTRIBUTOR_DIVISOR]] = 1
    violating = {item.segment for item in focus.outcomes if item.dimension == segments.dimension}
    priority[[label in violating for label in segments.labels]] = 2
    return order[np.sort(np.argsort(-priority[order], kind="stable")[:row_count])], description


def _locate_outcomes(
    focus: ReportFocus, scores: DimensionScores, indices: Array, selection: _Selection
) -> dict[tuple[int, int, int], Outcome]:
    """Map the (metric, model, row) positions of the values that violated a check to outcomes."""
    segments = scores.keys
    rows = {segments.labels[index]: row for row, index in enumerate(indices.tolist())}
    models = {focus.models[model]: position for position, model in enumerate(selection.models)}
    metrics = {name: position for position, name in enumerate(selection.metric_names)}
    return {
        (metrics[address.metric], models[address.model], rows[address.segment]): outcome
        for address, outcome in focus.outcomes.items()
        if address.dimension == segments.dimension
        and address.segment in rows
        and address.model in models
        and address.metric in metrics
    }


def _format_label(scores: DimensionScores, index: int) -> str:
    """Format a segment. A long label keeps more text than elsewhere, so that a search finds it."""
    return truncate_middle(format_full_segment(scores.keys, index), _MAX_LABEL_LENGTH)


def _render_static_rows(
    labels: Sequence[str], measures: Sequence[_Measure], outcomes: dict[tuple[int, int], Outcome]
) -> Markup:
    """Render the first model's rows by column, without the cost of a `Cell` for each value."""
    columns = [
        [f"<td>{text}</td>" for text in map(number_format.format_value, values[:, 0].tolist())]
        for _, values, number_format in measures
    ]
    for (column, row), outcome in outcomes.items():
        columns[column][row] = f'<td class="{outcome}"' + columns[column][row].removeprefix("<td")
    return Markup(
        "".join(
            f"<tr><th>{escape_html(label)}</th>{''.join(cells)}</tr>"
            for label, *cells in zip(labels, *columns, strict=True)
        )
    )


def _describe_outcomes(outcomes: set[Outcome]) -> list[str]:
    notes = {"failed": "✕ marks a failed check.", "warned": "! marks a warning."}
    return [note for outcome, note in notes.items() if outcome in outcomes]


def _describe_limits(
    focus: ReportFocus, omitted_count: int, noun: str, selection: _Selection
) -> list[str]:
    notes = []
    if omitted_count:
        notes.append(
            f"This table omits {format_count(omitted_count, noun)}, because a page holds up to "
            f"{MAX_DIMENSION_SEGMENTS:,} per table and {MAX_PAGE_SEGMENTS:,} in all. Those that "
            "violated a check are kept first."
        )
    metric_count = len(focus.report.metrics)
    if len(selection.metric_names) < metric_count or len(selection.models) < len(focus.models):
        notes.append(
            f"This table has {len(selection.metric_names)} of "
            f"{format_count(metric_count, 'metric')} and {len(selection.models)} of "
            f"{format_count(len(focus.models), 'model')}, because a page holds up to "
            f"{MAX_PAGE_SCORES:,} scores."
        )
    if notes:
        notes.append("The report's CSV and Parquet files have every score.")
    return notes
