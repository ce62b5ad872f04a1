"""Text, ticks, scales and legends that all plots share."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator, NullLocator

from frame_metrics.engines import Array
from frame_metrics.evaluation.labels import escape_control_characters
from frame_metrics.metrics.registry import Metric
from frame_metrics.rendering.escaping import truncate_middle
from frame_metrics.rendering.numbers import format_compact, is_percentage

type Legend = list[tuple[Artist, str]]
type Scale = Literal["linear", "log", "symlog"]

TEXT_COLOR = "#1d2530"
GUIDE_COLOR = "#5b6572"
GRID_COLOR = "#e6e9ed"
FAILURE_COLOR = "#b92b22"
DASHED = (0, (4, 3))
THIN_LINE = 0.8

# Markers and line styles distinguish models in grayscale print, and where colors are similar.
_MARKERS = (
    "o",
    "s",
    "^",
    "D",
    "v",
    "<",
    ">",
    "P",
    "X",
    "d",
    "p",
    "h",
    "+",
    "x",
    "1",
    "2",
    "3",
    "4",
    "H",
    "*",
)
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_SOLID_LINES = 6
_MAX_AXIS_LABEL_LENGTH = 60
_MIN_SLANTED_TICK_PITCH = 22  # in points; closer labels are vertical
_TICK_LINE_SPACING = 1.3
_MAX_TICK_LABEL_LENGTH = 30
_MIN_COMPACT_TICK = 1e4
_MIN_VALUES_FOR_LOG_SCALE = 20
# Approximate text widths at the default font size, for deciding whether labels fit.
_LEGEND_CHARACTERS_PER_INCH = 13 / 0.85
_TICK_CHARACTERS_PER_INCH = 14
_LEGEND_HANDLE_CHARACTERS = 5


class Curve(NamedTuple):
    """One model's values along the x axis, with the bounds of their confidence intervals."""

    model: str
    color: str
    values: Array
    low: Array
    high: Array


def create_curves(
    models: Sequence[str],
    colors: Sequence[str],
    values: Array,
    low: Array | None = None,
    high: Array | None = None,
) -> list[Curve]:
    """Create a curve for each model from arrays indexed by [x, model]."""
    if low is None or high is None:
        low = high = np.full(values.shape, np.nan)
    return [
        Curve(model, color, *(mask_infinite(array[:, index]) for array in (values, low, high)))
        for index, (model, color) in enumerate(zip(models, colors, strict=True))
    ]


def mask_infinite(values: Array) -> Array:
    """Replace infinite values by NaN, which matplotlib draws as a break in the line."""
    return np.where(np.isfinite(values), values, np.nan)


def escape_plot_text(text: str, max_length: int = 40) -> str:
    """Truncate `text` and escape dollar signs, which would start matplotlib's math mode."""
    return truncate_middle(escape_control_characters(text), max_length).replace("$", r"\$")


def get_marker(model_index: int) -> str:
    return _MARKERS[model_index % len(_MARKERS)]


def get_line_style(model_index: int, model_count: int) -> str:
    if model_count <= _MAX_SOLID_LINES:
        return "-"
    return _LINE_STYLES[model_index % len(_LINE_STYLES)]


def style_axes(ax: Axes, x_label: str, y_label: str, legend: Legend | None = None) -> Axes:
    """Set the axis labels, the grid and the legend."""
    ax.set(
        xlabel=escape_plot_text(x_label, _MAX_AXIS_LABEL_LENGTH),
        ylabel=escape_plot_text(y_label, _MAX_AXIS_LABEL_LENGTH),
        axisbelow=True,
    )
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color=GRID_COLOR, linewidth=THIN_LINE)
    if legend:
        _add_legend(ax, legend)
    return ax


def _add_legend(ax: Axes, legend: Legend) -> None:
    """Put the legend above the axes, where it covers no data, in as many columns as fit."""
    # matplotlib omits a label that starts with an underscore.
    labels = [
        f" {escape_plot_text(label)}" if label.startswith("_") else escape_plot_text(label)
        for _, label in legend
    ]
    width_inches = ax.figure.bbox.width / ax.figure.dpi * ax.get_position().width
    available = int(_LEGEND_CHARACTERS_PER_INCH * width_inches)
    widths = [len(label) + _LEGEND_HANDLE_CHARACTERS for label in labels]
    ax.legend(
        [handle for handle, _ in legend],
        labels,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(labels) if sum(widths) <= available else max(1, available // max(widths)),
        frameon=False,
        borderaxespad=0.2,
        borderpad=0,
        handlelength=1.3 if len(labels) <= _MAX_SOLID_LINES else 2,
        handletextpad=0.5,
        columnspacing=1.2,
    )


def set_number_ticks(axis: Axis, metric: Metric | None = None) -> None:
    """Put ticks at round numbers, formatted as percentages if `metric` is one."""

    def format_tick(value: float, _position: object) -> str:
        if metric is not None and is_percentage(metric):
            return f"{100 * value:z,.10g}%"
        if np.abs(axis.get_view_interval()).max() >= _MIN_COMPACT_TICK:
            return format_compact(value)
        return f"{round(value, 14):z,.10g}"

    axis.set_major_formatter(FuncFormatter(format_tick))
    if axis.get_scale() == "linear":
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        axis.set_major_locator(_create_log_locator(math.log10(high / low)))
    axis.set_minor_locator(NullLocator())


def _create_log_locator(decade_count: float) -> Locator:
    """Create a locator with fewer ticks per decade the more decades the axis spans."""
    if decade_count > 3:
        return LogLocator(subs=(1,), numticks=7)
    if decade_count > 1.5:
        return LogLocator(subs=(1, 3), numticks=7)
    if decade_count >= 0.7:
        return LogLocator(subs=(1, 2, 5), numticks=7)
    return MaxNLocator(4)


def set_category_ticks(ax: Axes, labels: Sequence[str]) -> None:
    """Label every position 0, 1, ... of the x axis, rotated and smaller if they would overlap."""
    positions = np.arange(len(labels))
    texts = [escape_plot_text(label, _MAX_TICK_LABEL_LENGTH) for label in labels]
    width_inches = ax.bbox.width / ax.figure.dpi
    pitch = 72 * width_inches / max(len(labels), 1)
    available = _TICK_CHARACTERS_PER_INCH * width_inches
    if (max(map(len, texts), default=0) + 1) * len(texts) <= available:
        ax.set_xticks(positions, texts)
    elif pitch >= _MIN_SLANTED_TICK_PITCH:
        ax.set_xticks(positions, texts, rotation=35, ha="right", rotation_mode="anchor")
    else:
        default_size = FontProperties(size=rcParams["xtick.labelsize"]).get_size_in_points()
        size = max(min(default_size, pitch / _TICK_LINE_SPACING), 1)
        ax.set_xticks(positions, texts, rotation=90, size=size)


def select_scale(values: Array, log: bool | None) -> Scale:
    """Select the scale for `values`.

    With `log=None`, it is logarithmic if the lower 75% of the values span under 20% of the range.
    """
    if log is None and len(values) >= _MIN_VALUES_FOR_LOG_SCALE:
        minimum, upper_quartile, maximum = np.quantile(values, [0, 0.75, 1])
        log = bool(upper_quartile - minimum < (maximum - minimum) / 5)
    if not log or not values.any():
        return "linear"
    return "log" if values.min() > 0 else "symlog"


def set_square_limits(ax: Axes, values: Array, scale: Scale) -> Array:
    """Give both axes the same scale and limits around `values`; return points on the diagonal."""
    options = {}
    if scale == "symlog":
        # Linear around zero, up to the power of ten above the first decile of the magnitudes.
        first_decile = np.quantile(np.abs(values[values != 0]), 0.1)
        options = {"linthresh": 10.0 ** math.ceil(math.log10(first_decile)), "linscale": 0.6}
    ax.set_xscale(scale, **options)
    ax.set_yscale(scale, **options)
    transform = ax.xaxis.get_transform()
    extent = [values.min(), values.max()] if len(values) else [0, 1]
    low, high = transform.transform(np.array(extent))
    margin = 0.04 * (high - low) or 0.1 * max(abs(high), 1)
    diagonal = transform.inverted().transform(np.linspace(low - margin, high + margin, 200))
    ax.set(xlim=diagonal[[0, -1]], ylim=diagonal[[0, -1]], box_aspect=1)
    set_number_ticks(ax.xaxis)
    set_number_ticks(ax.yaxis)
    return np.asarray(diagonal)
