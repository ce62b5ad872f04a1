"""The colors of models."""

from collections.abc import Sequence

# Six colors of the Okabe-Ito palette, which is safe for color-blind readers, and two darker ones.
_PREFERRED_COLORS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#5D3A9B",
    "#7F6A4F",
)
# For plots of more than eight models, in which markers and line styles differ too.
_ADDITIONAL_COLORS = (
    "#C2185B", "#7CB518", "#00BFB3", "#8C1C13", "#A48AFB", "#1B5E20",
    "#FF8A80", "#0D1B8C", "#C9BB00", "#D633E0", "#8D99A6", "#0B5563",
)  # fmt: skip
PALETTE = _PREFERRED_COLORS + _ADDITIONAL_COLORS

_assigned_colors: dict[str, str] = {}


def get_palette_color(model_index: int) -> str:
    return PALETTE[model_index % len(PALETTE)]


def assign_colors(models: Sequence[str]) -> list[str]:
    """Return each model's color from earlier plots of this process, or assign the least used one.

    A model gets a new color if an earlier entry of `models` has the same one.
    """
    colors: list[str] = []
    for model in models:
        if model not in _assigned_colors or _assigned_colors[model] in colors:
            in_plot = colors + [
                _assigned_colors[name] for name in models if name in _assigned_colors
            ]
            _assigned_colors[model] = _select_least_used_color(in_plot)
        colors.append(_assigned_colors[model])
    return colors


def _select_least_used_color(colors_in_plot: list[str]) -> str:
    all_colors = list(_assigned_colors.values())
    return min(
        PALETTE,
        key=lambda color: (
            colors_in_plot.count(color),
            color in _ADDITIONAL_COLORS,
            all_colors.count(color),
        ),
    )
