"""Plots of probabilistic forecasts: the PIT histogram, coverage, and the components of WIS."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from frame_metrics.evaluation.labels import get_non_missing_mask
from frame_metrics.rendering.plots.axes import (
    DASHED,
    TEXT_COLOR,
    THIN_LINE,
    Legend,
    create_curves,
    escape_plot_text,
    get_marker,
    mask_infinite,
    set_number_ticks,
    style_axes,
)
from frame_metrics.rendering.plots.time_series import draw_totals
from frame_metrics.report.distribution_data import DistributionScores, ForecastBands
from frame_metrics.report.trend import list_time_points

# The label and the color of each field of `WisComponents`. They differ in lightness, for print.
_COMPONENT_STYLES = (
    ("Dispersion", "#c3c9d1"),
    ("Overprediction", "#b0631a"),
    ("Underprediction", "#24405c"),
)
_MAX_MODEL_LABEL_LENGTH = 22


def draw_pit(
    ax: Axes, scores: DistributionScores, models: Sequence[int], colors: Sequence[str]
) -> Axes:
    """Draw the density of the probability integral transform of the `models`, by index."""
    ax.axhline(1, color=TEXT_COLOR, linewidth=THIN_LINE, linestyle=DASHED)
    legend: Legend = []
    for model, color in zip(models, colors, strict=True):
        densities = scores.pit_densities[:, model]
        steps = ax.stairs(densities, scores.pit_edges, baseline=None, color=color, linewidth=1.6)
        legend.append((steps, scores.models[model]))
    ax.set_xlim(0, 1)
    ax.set_ylim(bottom=0)
    set_number_ticks(ax.yaxis)
    return style_axes(ax, "Quantile level of the actual", "Density", legend)


def draw_coverage(
    ax: Axes, scores: DistributionScores, models: Sequence[int], colors: Sequence[str]
) -> Axes:
    """Draw the observed against the nominal coverage of the central intervals."""
    ax.plot([0, 1], [0, 1], color=TEXT_COLOR, linewidth=THIN_LINE, linestyle=DASHED)
    legend: Legend = []
    for index, (model, color) in enumerate(zip(models, colors, strict=True)):
        [line] = ax.plot(
            scores.interval_levels,
            scores.coverages[:, model],
            color=color,
            linewidth=1,
            marker=get_marker(index),
            markersize=4,
            clip_on=False,
        )
        legend.append((line, scores.models[model]))
    ax.set(xlim=(0, 1), ylim=(0, 1), box_aspect=1)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return style_axes(ax, "Nominal coverage", "Observed coverage", legend)


def draw_wis_components(ax: Axes, scores: DistributionScores, models: Sequence[int]) -> Axes:
    """Draw a stacked bar for each of `models`, with the lowest WIS at the top."""
    assert scores.wis_components is not None
    all_components = mask_infinite(scores.wis_components)
    order = np.array(models)[np.argsort(all_components[:, models].sum(axis=0), kind="stable")]
    positions = np.arange(len(order))
    starts = np.zeros(len(order))
    legend: Legend = []
    for widths, (label, color) in zip(all_components[:, order], _COMPONENT_STYLES, strict=True):
        bars = ax.barh(positions, widths, 0.6, starts, color=color)
        legend.append((bars[0], label))
        starts = starts + widths
    labels = [escape_plot_text(scores.models[model], _MAX_MODEL_LABEL_LENGTH) for model in order]
    ax.set_yticks(positions, labels)
    ax.set_ylim(len(order) - 0.5, -0.5)
    set_number_ticks(ax.xaxis)
    style_axes(ax, "Weighted interval score", "", legend)
    ax.grid(False, axis="y")
    return ax


def draw_forecast_bands(
    ax: Axes,
    forecast: ForecastBands,
    curves: Mapping[int, tuple[str, str]],
    y_label: str = "",
) -> Axes:
    """Draw totals and bands by period. `curves` has the name and color of each model, by index."""
    totals = forecast.totals
    is_dated = get_non_missing_mask(totals.periods.labels)
    cells = np.ix_(np.flatnonzero(is_dated), list(curves))
    names, colors = zip(*curves.values(), strict=True)
    return draw_totals(
        ax,
        list_time_points(totals.periods),
        totals.actual[is_dated],
        create_curves(names, colors, totals.predicted[cells]),
        y_label,
        [band._replace(low=band.low[cells], high=band.high[cells]) for band in forecast.bands],
    )
