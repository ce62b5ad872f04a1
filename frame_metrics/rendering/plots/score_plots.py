"""Plots of scores: calibration, a metric by segment, and the Taylor diagram."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from frame_metrics.metrics.registry import Metric
from frame_metrics.rendering.plots.axes import (
    DASHED,
    GRID_COLOR,
    GUIDE_COLOR,
    TEXT_COLOR,
    THIN_LINE,
    Curve,
    Legend,
    get_marker,
    mask_infinite,
    set_category_ticks,
    set_number_ticks,
    set_square_limits,
    style_axes,
)
from frame_metrics.report.plot_data import CalibrationCurve, TaylorPoint

_MIN_LOG_SCALE_RATIO = 20  # of the largest to the smallest mean of a calibration plot
_MEAN_MARKER_AREA = 30
_CORRELATION_TICKS = (0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.99)
_ARC_POINTS = 200
_ARC_LABEL_INDEX = 140


def draw_calibration(ax: Axes, curves: Sequence[CalibrationCurve], colors: Sequence[str]) -> Axes:
    """Draw the mean actual against the mean prediction, with areas proportional to the weights."""
    values = np.concatenate(
        [
            array
            for curve in curves
            for array in (curve.predicted, curve.actual, curve.low, curve.high)
        ]
    )
    values = values[np.isfinite(values)]
    is_log = len(values) > 0 and 0 < _MIN_LOG_SCALE_RATIO * values.min() < values.max()
    diagonal = set_square_limits(ax, values, "log" if is_log else "linear")
    ax.plot(diagonal, diagonal, color=TEXT_COLOR, linewidth=THIN_LINE)
    legend: Legend = []
    for index, (curve, color) in enumerate(zip(curves, colors, strict=True)):
        predicted = mask_infinite(curve.predicted)
        actual = mask_infinite(curve.actual)
        weights = np.nan_to_num(mask_infinite(curve.weight))
        areas = _MEAN_MARKER_AREA * weights * len(weights) / (weights.sum() or 1)
        ax.vlines(predicted, curve.low, curve.high, color=color, linewidth=1)
        ax.plot(predicted, actual, color=color, linewidth=1, alpha=0.5)
        points = ax.scatter(
            predicted, actual, areas, color=color, marker=get_marker(index), zorder=3
        )
        legend.append((points, curve.model))
    suffix = " (log scale)" if is_log else ""
    return style_axes(ax, f"Mean prediction{suffix}", f"Mean actual{suffix}", legend)


def draw_segment_scores(
    ax: Axes,
    curves: Sequence[Curve],
    segment_labels: Sequence[str],
    metric: Metric,
    *,
    x_label: str,
    y_label: str,
    connect_points: bool,
) -> Axes:
    """Draw each model's value and confidence interval, side by side within each segment."""
    spacing = min(0.14, 0.6 / len(curves))
    legend: Legend = []
    for index, curve in enumerate(curves):
        positions = np.arange(len(segment_labels)) + (index - (len(curves) - 1) / 2) * spacing
        [line] = ax.plot(
            positions,
            curve.values,
            color=curve.color,
            linestyle="-" if connect_points else "",
            linewidth=1,
            marker=get_marker(index),
            markersize=4.5,
        )
        ax.vlines(positions, curve.low, curve.high, color=curve.color, linewidth=1.2)
        legend.append((line, curve.model))
    if metric.direction == "closest" and metric.best is not None:
        ax.axhline(metric.best, color=TEXT_COLOR, linewidth=THIN_LINE, zorder=1)
    ax.set_xlim(-0.5, max(len(segment_labels), 1) - 0.5)
    set_category_ticks(ax, segment_labels)
    set_number_ticks(ax.yaxis, metric)
    style_axes(ax, x_label, y_label, legend if len(curves) > 1 else None)
    ax.grid(False, axis="x")
    return ax


def draw_taylor_diagram(ax: Axes, points: Sequence[TaylorPoint], colors: Sequence[str]) -> Axes:
    """Draw a Taylor diagram.

    A point's radius is the relative standard deviation, and the cosine of its angle is the
    correlation. Its distance from the actual, at (1, 0), is the relative centered RMSE.
    """
    stds = mask_infinite(np.array([point.relative_std for point in points]))
    correlations = mask_infinite(np.array([point.correlation for point in points]))
    radius = max(1.25, 1.1 * np.nan_to_num(stds).max())
    is_semicircle = bool((correlations < 0).any())
    _draw_correlation_grid(ax, radius, is_semicircle)
    _draw_rmse_arcs(ax, radius, is_semicircle)

    [star] = ax.plot(1, 0, "*", color=TEXT_COLOR, markersize=11, clip_on=False)
    legend: Legend = [(star, "Actual")]
    cosines = np.where(stds == 0, 0, correlations)  # a constant has no correlation
    x_values = stds * cosines
    y_values = stds * np.sqrt(1 - cosines**2)
    for index, (point, color) in enumerate(zip(points, colors, strict=True)):
        [marker] = ax.plot(
            x_values[index], y_values[index], get_marker(index), color=color, clip_on=False
        )
        legend.append((marker, point.model))

    limit = 1.12 * radius
    ax.set(xlim=(-limit if is_semicircle else 0, limit), ylim=(0, limit), aspect=1)
    ax.spines["bottom"].set_bounds(-radius if is_semicircle else 0, radius)
    ax.spines["left"].set_bounds(0, radius)
    ax.spines["left"].set_visible(not is_semicircle)
    ticks = [tick for tick in MaxNLocator(5).tick_values(0, radius) if tick <= radius]
    ax.set(xticks=ticks, yticks=[] if is_semicircle else ticks)
    style_axes(ax, "Standard deviation, relative to the actual's", "", legend)
    ax.grid(False)
    return ax


def _draw_correlation_grid(ax: Axes, radius: float, is_semicircle: bool) -> None:
    """Draw the outer arc, the arc of the actual's standard deviation, and the correlation rays."""
    angles = np.linspace(0, np.pi if is_semicircle else np.pi / 2, _ARC_POINTS)
    ax.plot(
        radius * np.cos(angles), radius * np.sin(angles), color=GUIDE_COLOR, linewidth=THIN_LINE
    )
    ax.plot(
        np.cos(angles), np.sin(angles), color=GUIDE_COLOR, linewidth=THIN_LINE, linestyle=DASHED
    )
    correlations = set(_CORRELATION_TICKS)
    if is_semicircle:
        correlations.update(-correlation for correlation in _CORRELATION_TICKS)
    for correlation in correlations:
        x = radius * correlation
        y = radius * np.sqrt(1 - correlation**2)
        ax.plot([0, x], [0, y], color=GRID_COLOR, linewidth=THIN_LINE, zorder=0)
        _draw_grid_label(ax, 1.055 * x, 1.04 * y, correlation)
    ax.text(0.8 * radius, 0.8 * radius, "Correlation", rotation=-45, ha="center", va="center")


def _draw_rmse_arcs(ax: Axes, radius: float, is_semicircle: bool) -> None:
    """Draw arcs of equal centered RMSE around the actual, clipped to the diagram."""
    angles = np.linspace(0, np.pi, _ARC_POINTS)
    for rmse in MaxNLocator(5, steps=[1, 2.5, 5]).tick_values(0, 0.8 * radius)[1:]:
        x = 1 + rmse * np.cos(angles)
        y = rmse * np.sin(angles)
        is_inside = (np.hypot(x, y) <= radius) & (is_semicircle | (x >= 0))
        ax.plot(np.where(is_inside, x, np.nan), y, color=GUIDE_COLOR, linewidth=0.6, linestyle=":")
        if is_inside[_ARC_LABEL_INDEX]:
            label = _draw_grid_label(ax, x[_ARC_LABEL_INDEX], y[_ARC_LABEL_INDEX], rmse)
            label.set_backgroundcolor("white")


def _draw_grid_label(ax: Axes, x: float, y: float, value: float) -> Text:
    return ax.text(x, y, f"{value:g}", size="small", color=GUIDE_COLOR, ha="center", va="center")
