"""Plots over time: a metric by period, and the actual and predicted totals."""

import datetime as dt
from collections.abc import Collection, Sequence

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from frame_metrics.engines import Array
from frame_metrics.metrics.registry import Metric
from frame_metrics.rendering.plots.axes import (
    FAILURE_COLOR,
    TEXT_COLOR,
    Curve,
    Legend,
    create_curves,
    escape_plot_text,
    get_line_style,
    get_marker,
    set_number_ticks,
    style_axes,
)
from frame_metrics.rendering.segment_text import to_datetime, to_number
from frame_metrics.report.distribution_data import IntervalBand
from frame_metrics.report.trend import TimePoint

_MAX_LABELED_PERIODS = 4  # up to this many periods get one tick each, with their label
_MAX_MARKED_POINTS = 40
_BAND_OPACITY = 0.18
# Tick formats for years, months, days, hours, minutes and seconds, and for the first tick of the
# next larger unit.
_DATE_FORMATS = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%S.%f"]
_ROLLOVER_FORMATS = ["", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M"]


def draw_trend(
    ax: Axes,
    periods: Sequence[TimePoint],
    curves: Sequence[Curve],
    metric: Metric,
    y_label: str = "",
    failed_periods: Collection[str] = (),
) -> Axes:
    """Draw a metric by period, shading the periods whose labels are in `failed_periods`."""
    positions = _set_time_axis(ax, periods)
    legend = _draw_curves(ax, positions, curves)
    is_failed = np.array([period.label in failed_periods for period in periods], bool)
    half_width = np.diff(positions).min() / 2 if len(positions) > 1 else 0.5
    bands = [
        ax.axvspan(
            position - half_width,
            position + half_width,
            color=FAILURE_COLOR,
            alpha=0.13,
            linewidth=0,
            zorder=0,
        )
        for position in positions[is_failed]
    ]
    if bands:
        legend.append((bands[0], "Failed"))
    set_number_ticks(ax.yaxis, metric)
    return style_axes(ax, "", y_label, legend)


def draw_totals(
    ax: Axes,
    periods: Sequence[TimePoint],
    actual: Array,
    curves: Sequence[Curve],
    y_label: str = "",
    bands: Sequence[IntervalBand] = (),
) -> Axes:
    """Draw the actual total and each model's predicted total by period, with its `bands`."""
    positions = _set_time_axis(ax, periods)
    actual_curves = create_curves(["Actual"], [TEXT_COLOR], actual[:, None])
    legend = _draw_curves(ax, positions, [*actual_curves, *curves])
    actual_line, _ = legend[0]
    actual_line.set_zorder(3)
    legend += _draw_bands(ax, positions, bands, [curve.color for curve in curves])
    set_number_ticks(ax.yaxis)
    return style_axes(ax, "", y_label, legend)


def _draw_bands(
    ax: Axes, positions: Array, bands: Sequence[IntervalBand], colors: Sequence[str]
) -> Legend:
    """Shade `bands`, narrowest first. They overlap, so a narrower one is darker."""
    legend: Legend = []
    for index, band in enumerate(bands):
        for low, high, color in zip(band.low.T, band.high.T, colors, strict=True):
            ax.fill_between(positions, low, high, color=color, alpha=_BAND_OPACITY, linewidth=0)
        percentage = f"{100 * band.level:g}%"
        label = f"Sum of {percentage} bounds" if band.is_summed else f"{percentage} interval"
        opacity = 1 - (1 - _BAND_OPACITY) ** (len(bands) - index)
        color = colors[0] if len(colors) == 1 else TEXT_COLOR
        legend.append((Patch(color=color, alpha=opacity, linewidth=0), label))
    return legend


def _set_time_axis(ax: Axes, periods: Sequence[TimePoint]) -> Array:
    """Set the ticks, and return each period's x coordinate.

    Numbers and dates are placed to scale, so that missing periods are visible.
    """
    if len(periods) > _MAX_LABELED_PERIODS:
        numbers = [to_number(period.value) for period in periods]
        if None not in numbers:
            return np.array(numbers)
        times = [to_datetime(period.value) for period in periods]
        if all(time is not None and time.tzinfo is not None for time in times):
            # One UTC offset for the whole axis, so that a repeated hour keeps its position.
            aware_times = list(filter(None, times))
            zone = dt.timezone(aware_times[-1].utcoffset() or dt.timedelta())
            times = [time.astimezone(zone).replace(tzinfo=None) for time in aware_times]
        if all(time is not None and time.tzinfo is None for time in times):
            locator = dates.AutoDateLocator(minticks=3, maxticks=7)
            formatter = dates.ConciseDateFormatter(
                locator, formats=_DATE_FORMATS, zero_formats=_ROLLOVER_FORMATS, show_offset=False
            )
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(formatter)
            return np.asarray(dates.date2num(np.array(times, "M8[us]")))
    tick_count = min(len(periods), _MAX_LABELED_PERIODS)
    ticks = np.unique(np.linspace(0, len(periods) - 1, tick_count).round().astype(int))
    ax.set_xticks(ticks, [escape_plot_text(periods[index].label) for index in ticks])
    return np.arange(len(periods))


def _draw_curves(ax: Axes, positions: Array, curves: Sequence[Curve]) -> Legend:
    legend: Legend = []
    for index, (model, color, values, low, high) in enumerate(curves):
        # Without a marker, a point between two undefined values would be invisible.
        has_markers = len(values) <= _MAX_MARKED_POINTS or np.isnan(values).any()
        [line] = ax.plot(
            positions,
            values,
            color=color,
            linestyle=get_line_style(index, len(curves)),
            marker=get_marker(index) if has_markers else None,
            markersize=3,
        )
        if not np.isnan(low).all():
            ax.fill_between(positions, low, high, color=color, alpha=0.15, linewidth=0)
        legend.append((line, model))
    return legend
