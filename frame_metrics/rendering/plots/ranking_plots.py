"""The plot of a ranking: one line for each model, with the best of each segment at the top."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from frame_metrics.engines import Array
from frame_metrics.metrics.registry import Metric
from frame_metrics.rendering.plots.axes import (
    GRID_COLOR,
    GUIDE_COLOR,
    TEXT_COLOR,
    THIN_LINE,
    Legend,
    escape_plot_text,
    mask_infinite,
    set_number_ticks,
    style_axes,
)
from frame_metrics.report.plot_data import RankingPoints

_MAX_LABEL_LENGTH = 50


class _Lines(NamedTuple):
    """The segment and the model of each line of the plot, from the top."""

    segments: Array
    models: Array


def _list_lines(ranks: Array) -> _Lines:
    order = ranks.argsort(axis=1, kind="stable")
    segments, positions = np.nonzero(~np.isnan(np.take_along_axis(ranks, order, axis=1)))
    return _Lines(segments, order[segments, positions])


def draw_ranking(
    ax: Axes,
    points: RankingPoints,
    segment_labels: Sequence[str] | None,
    x_label: str,
    metric: Metric | None,
) -> Axes:
    """Draw each ranked model's point and interval. Members of the confidence set are filled."""
    ax.use_sticky_edges = False  # the band would otherwise remove the margin beside the best
    lines = _list_lines(points.ranks)
    positions = np.arange(len(lines.models))
    values = mask_infinite(points.values[lines])
    low, high = mask_infinite(points.low[lines]), mask_infinite(points.high[lines])
    ax.hlines(positions, low, high, color=GUIDE_COLOR, linewidth=1.2)

    legend: Legend = []
    if points.in_confidence_set is None:
        ax.plot(values, positions, "o", color=TEXT_COLOR)
    else:
        is_member = points.in_confidence_set[lines]
        for mask, fill, label in (
            (is_member, TEXT_COLOR, "In the model confidence set"),
            (~is_member, "white", "Excluded"),
        ):
            [markers] = ax.plot(
                values[mask], positions[mask], "o", color=TEXT_COLOR, markerfacecolor=fill
            )
            legend.append((markers, label))

    segments, starts, counts = np.unique(lines.segments, return_index=True, return_counts=True)
    for segment, start, count in zip(segments, starts, counts, strict=True):
        if start:
            ax.axhline(start - 0.5, color=GUIDE_COLOR, linewidth=THIN_LINE)
        if points.critical_differences is None or np.isnan(points.critical_differences[segment]):
            continue
        band = ax.barh(
            start + (count - 1) / 2,
            points.critical_differences[segment],
            height=count,
            left=np.nanmin(values[start : start + count]),
            color=GRID_COLOR,
            zorder=0,
        )
        if not any(label.startswith("Critical") for _, label in legend):
            suffix = f" ({points.critical_differences[segment]:.2f})" if len(segments) == 1 else ""
            legend.append((band[0], f"Critical difference{suffix}"))

    labels = [
        points.models[model]
        if segment_labels is None
        else f"{segment_labels[segment]}: {points.models[model]}"
        for segment, model in zip(*lines, strict=True)
    ]
    ax.set_yticks(positions, [escape_plot_text(label, _MAX_LABEL_LENGTH) for label in labels])
    ax.set_ylim(max(len(positions), 1) - 0.5, -0.5)
    set_number_ticks(ax.xaxis, metric)
    style_axes(ax, x_label, "", legend)
    ax.grid(False, axis="y")
    return ax
