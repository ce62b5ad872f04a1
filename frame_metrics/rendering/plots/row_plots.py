"""Plots of a sample of rows: parity, tolerance curves, residual histograms and Q-Q plots."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgb
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from frame_metrics.engines import Array
from frame_metrics.rendering.numbers import format_compact, format_count
from frame_metrics.rendering.plots.axes import (
    DASHED,
    GUIDE_COLOR,
    TEXT_COLOR,
    THIN_LINE,
    Legend,
    escape_plot_text,
    get_marker,
    select_scale,
    set_number_ticks,
    set_square_limits,
    style_axes,
)
from frame_metrics.report.plot_data import ToleranceCurve
from frame_metrics.report.row_diagnostics import ModelSample

MAX_SCATTER_POINTS = 5_000
_MAX_VECTOR_POINTS = 300  # more points are drawn smaller, and rasterized to keep an SVG small
_DENSITY_BINS = 90  # per axis
_HISTOGRAM_QUANTILES = (0.005, 0.995)
_MIN_HISTOGRAM_BINS = 10
_MAX_HISTOGRAM_BINS = 60
_MAX_QQ_POINTS = 61
_MIN_QQ_PROBABILITY = 0.0005


def concatenate_finite_values(samples: Sequence[ModelSample]) -> Array:
    """Concatenate all finite actuals and predictions, to set common limits for parity plots."""
    arrays = [values for sample in samples for values in sample.finite_pairs]
    return np.concatenate(arrays) if arrays else np.empty(0)


def draw_parity(
    ax: Axes,
    samples: Sequence[ModelSample],
    colors: Sequence[str],
    *,
    axis_values: Array,
    tolerance: float | None = None,
    log: bool | None = None,
    annotations: Sequence[str] = (),
) -> Axes:
    """Draw predicted against actual, with lines of `annotations` in the upper left corner.

    The scale and the limits are selected for `axis_values`, so that panels can share them.
    """
    scale = select_scale(axis_values, log)
    diagonal = set_square_limits(ax, axis_values, scale)
    legend: Legend = []
    for index, (sample, color) in enumerate(zip(samples, colors, strict=True)):
        actual, predicted = sample.finite_pairs
        if len(actual) > MAX_SCATTER_POINTS and len(samples) == 1:
            _draw_density(ax, actual, predicted, diagonal, color)
        else:
            points = _draw_scatter(ax, actual, predicted, color, get_marker(index))
            legend.append((points, sample.model))
    ax.plot(diagonal, diagonal, color=TEXT_COLOR, linewidth=THIN_LINE)
    if tolerance is not None:
        for slope in (1 - tolerance, 1 + tolerance):
            ax.plot(diagonal, slope * diagonal, color=GUIDE_COLOR, linewidth=THIN_LINE, ls=DASHED)
        text = f"dashed: ±{100 * tolerance:g}%"
        ax.text(
            0.98, 0.03, text, transform=ax.transAxes, ha="right", color=GUIDE_COLOR, size="small"
        )
    if annotations:
        box = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 2}
        text = "\n".join(map(escape_plot_text, annotations))
        ax.text(0.04, 0.97, text, transform=ax.transAxes, va="top", size="small", bbox=box)
    suffix = "" if scale == "linear" else " (log scale)"
    return style_axes(
        ax, f"Actual{suffix}", f"Predicted{suffix}", legend if len(samples) > 1 else None
    )


def _draw_scatter(ax: Axes, actual: Array, predicted: Array, color: str, marker: str) -> Artist:
    """Draw a random subset of the points, more transparent the more there are."""
    count = len(actual)
    selected = np.random.default_rng(0).permutation(count)[:MAX_SCATTER_POINTS]
    return ax.scatter(
        actual[selected],
        predicted[selected],
        s=16 if count < _MAX_VECTOR_POINTS else 7,
        color=color,
        alpha=min(0.9, 0.2 + 100 / (count + 1)),
        marker=marker,
        linewidths=0 if marker in Line2D.filled_markers else THIN_LINE,
        rasterized=count > _MAX_VECTOR_POINTS,
    )


def _draw_density(ax: Axes, actual: Array, predicted: Array, diagonal: Array, color: str) -> None:
    """Draw a 2D histogram with a logarithmic color scale, on which a single row is visible."""
    transform = ax.xaxis.get_transform()
    low, high = transform.transform(diagonal[[0, -1]])
    edges = transform.inverted().transform(np.linspace(low, high, _DENSITY_BINS + 1))
    counts, _, _ = np.histogram2d(predicted, actual, [edges, edges])
    rgb = np.array(to_rgb(color))
    light_to_dark = [0.72 + 0.28 * rgb, rgb, 0.4 * rgb]
    ax.pcolormesh(
        edges,
        edges,
        np.ma.masked_equal(counts, 0),
        cmap=LinearSegmentedColormap.from_list("", light_to_dark),
        norm=LogNorm(1, max(counts.max(), 2)),
        rasterized=True,
    )


def draw_tolerance_curves(
    ax: Axes, curves: Sequence[ToleranceCurve], colors: Sequence[str], marked_tolerance: float
) -> Axes:
    """Draw the fraction of rows within each tolerance, with markers at `marked_tolerance`."""
    legend: Legend = []
    for index, (curve, color) in enumerate(zip(curves, colors, strict=True)):
        [line] = ax.plot(
            curve.tolerances,
            curve.fractions,
            color=color,
            marker=get_marker(index),
            markevery=curve.tolerances == marked_tolerance,
        )
        legend.append((line, curve.model))
    ax.axvline(marked_tolerance, color=GUIDE_COLOR, linewidth=THIN_LINE, linestyle=DASHED)
    ax.set(xlim=(0, curves[0].tolerances[-1]), ylim=(0, 1.02))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return style_axes(ax, "Tolerance, relative to the actual", "Rows within the tolerance", legend)


def draw_residuals(ax: Axes, samples: Sequence[ModelSample], colors: Sequence[str]) -> Axes:
    """Draw a ridgeline of histograms on one scale, each above its median and quartiles."""
    all_residuals = [sample.residuals for sample in samples]
    edges = _compute_histogram_edges(all_residuals)
    histograms = [
        np.histogram(residuals, edges)[0] / max(len(residuals), 1) for residuals in all_residuals
    ]
    row_height = 1.2 * (np.max(histograms) or 1)
    baselines = row_height * np.arange(len(samples))[::-1]
    rows = zip(all_residuals, histograms, baselines, colors, strict=True)
    for residuals, histogram, baseline, color in rows:
        ax.stairs(
            baseline + histogram, edges, baseline=baseline, color=color, fill=True, alpha=0.85
        )
        if len(residuals):
            quartiles = np.quantile(residuals, [0.25, 0.5, 0.75])
            heights = np.full(3, baseline - 0.06 * row_height)
            ax.plot(quartiles, heights, color=TEXT_COLOR, marker="o", markersize=3.5, markevery=[1])
        _mark_histogram_outliers(ax, residuals, edges, float(baseline + 0.55 * row_height), color)
    ax.axvline(0, color=GUIDE_COLOR, linewidth=THIN_LINE)
    set_number_ticks(ax.xaxis)
    is_single = len(samples) == 1
    style_axes(ax, "Residual (actual minus predicted)", "Share of rows" if is_single else "")
    if is_single:
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        labels = [escape_plot_text(sample.model, 26) for sample in samples]
        ax.set_yticks(baselines, labels, va="bottom")
        ax.tick_params(axis="y", length=0)
        ax.spines["left"].set_visible(False)
    return ax


def _mark_histogram_outliers(
    ax: Axes, residuals: Array, edges: Array, height: float, color: str
) -> None:
    """Draw an arrowhead at each edge that has rows beyond it, with their count and extreme."""
    sides = (
        (edges[0], residuals[residuals < edges[0]], "<", "left"),
        (edges[-1], residuals[residuals > edges[-1]], ">", "right"),
    )
    for edge, outliers, marker, alignment in sides:
        if not len(outliers):
            continue
        extreme = outliers[np.abs(outliers - edge).argmax()]
        ax.plot(edge, height, marker, color=color, markersize=5)
        ax.annotate(
            f"{format_count(len(outliers), 'row')}\nto {format_compact(extreme, 2)}",
            (edge, height),
            xytext=(5 if alignment == "left" else -5, 0),
            textcoords="offset points",
            ha=alignment,
            va="center",
            size="small",
            color=GUIDE_COLOR,
        )


def _compute_histogram_edges(all_residuals: Sequence[Array]) -> Array:
    """Compute equal bins over the central 99% of all residuals, by the square-root rule."""
    pooled = np.concatenate(all_residuals)
    low, high = np.quantile(pooled, _HISTOGRAM_QUANTILES) if len(pooled) else (0.0, 0.0)
    margin = max(1e-6 * max(abs(low), abs(high)), 1e-12)  # gives constant residuals a width
    target_count = 1.5 * np.sqrt(len(pooled) / len(all_residuals))
    bin_count = int(np.clip(target_count, _MIN_HISTOGRAM_BINS, _MAX_HISTOGRAM_BINS))
    return np.linspace(low - margin, high + margin, bin_count + 1)


def draw_qq(ax: Axes, samples: Sequence[ModelSample], colors: Sequence[str]) -> Axes:
    """Draw normal Q-Q plots of the residuals, each with the line through its quartiles."""
    legend: Legend = []
    normal = NormalDist()
    for index, (sample, color) in enumerate(zip(samples, colors, strict=True)):
        residuals = sample.residuals
        if len(residuals) < 2:
            continue
        max_z = -normal.inv_cdf(max(0.5 / len(residuals), _MIN_QQ_PROBABILITY))
        z_scores = np.linspace(-max_z, max_z, min(len(residuals), _MAX_QQ_POINTS))
        quantiles = np.quantile(residuals, list(map(normal.cdf, z_scores)), method="hazen")
        [points] = ax.plot(z_scores, quantiles, get_marker(index), color=color, markersize=3)
        legend.append((points, sample.model))
        lower_quartile, upper_quartile = np.quantile(residuals, [0.25, 0.75])
        slope = (upper_quartile - lower_quartile) / (2 * normal.inv_cdf(0.75))
        line = (lower_quartile + upper_quartile) / 2 + slope * z_scores
        ax.plot(z_scores, line, color=color, linewidth=THIN_LINE, linestyle=DASHED)
    _mark_qq_outliers(ax, samples)
    set_number_ticks(ax.yaxis)
    return style_axes(ax, "Normal quantile", "Residual", legend)


def _mark_qq_outliers(ax: Axes, samples: Sequence[ModelSample]) -> None:
    """Draw an arrowhead in an empty corner if any model has rows beyond that end of the y axis."""
    pooled = np.concatenate([sample.residuals for sample in samples])
    bottom, top = ax.get_ylim()
    for outliers, corner, marker in (
        (pooled[pooled < bottom], 0, "v"),
        (pooled[pooled > top], 1, "^"),
    ):
        if not len(outliers):
            continue
        extreme = outliers.max() if corner else outliers.min()
        position = (0.04, 0.97) if corner else (0.96, 0.03)
        ax.plot(*position, marker, color=GUIDE_COLOR, markersize=5, transform=ax.transAxes)
        ax.annotate(
            f"{format_count(len(outliers), 'point')} to {format_compact(extreme, 2)}",
            position,
            xycoords="axes fraction",
            xytext=(6 if corner else -6, 0),
            textcoords="offset points",
            ha="left" if corner else "right",
            va="center",
            size="small",
            color=GUIDE_COLOR,
        )
