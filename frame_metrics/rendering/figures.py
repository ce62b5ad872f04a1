"""The figures of the page, as inline SVG."""

import io
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores
from frame_metrics.evaluation.labels import get_non_missing_mask
from frame_metrics.planning.query import DEFAULT_METRICS
from frame_metrics.rendering.backtest_tables import format_level
from frame_metrics.rendering.colors import get_palette_color
from frame_metrics.rendering.escaping import truncate_middle
from frame_metrics.rendering.metric_text import describe_direction, format_metric_title
from frame_metrics.rendering.plots import distribution_plots, row_plots, score_plots, time_series
from frame_metrics.rendering.plots.axes import GUIDE_COLOR, TEXT_COLOR, Curve, create_curves
from frame_metrics.report.data import ReportData
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.plot_data import (
    DEFAULT_TOLERANCE,
    compute_sample_calibrations,
    compute_tolerance_curves,
)
from frame_metrics.report.row_diagnostics import (
    ZERO_INFLATED_FRACTION,
    ModelSample,
    compute_zero_fraction,
)
from frame_metrics.report.trend import Trend, list_time_points

_SVG_DPI = 72  # the resolution at which the SVG backend measures text
_WIDE_INCHES = (5.0, 2.7)
_SQUARE_INCHES = (3.4, 3.4)
_TREND_FIGURE_COUNT = 2
_MAX_HORIZON_FIGURES = 4
_MAX_PERIODS = 400
_MAX_PARITY_ZERO_FRACTION = 0.5
_FIXED_TOLERANCES = {"a10": 0.1, "a20": 0.2, "a30": 0.3}
_ERROR_LABEL = "Error (predicted minus actual)"
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9.5,
    "text.color": TEXT_COLOR,
    "axes.edgecolor": "#aab2bd",
    "axes.labelcolor": GUIDE_COLOR,
    "xtick.color": GUIDE_COLOR,
    "ytick.color": GUIDE_COLOR,
}


class SvgFigure(NamedTuple):
    title: str
    caption: str
    svg: Markup


class _Plot(NamedTuple):
    title: str
    caption: str
    draw: Callable[[Axes], object]


def create_trend_figures(focus: ReportFocus, trend: Trend) -> list[SvgFigure]:
    """Plot the totals by period if they are known, and the primary or failed metrics."""
    if len(trend.periods) < 2:
        return []
    latest = slice(-_MAX_PERIODS, None)
    periods = trend.periods[latest]
    caption = f"The latest {_MAX_PERIODS} periods." if len(trend.periods) > _MAX_PERIODS else ""
    models = _get_plotted_models(focus)
    names = [focus.models[model] for model in models]
    colors = list(map(get_palette_color, models))

    def select_curves(*arrays: Array) -> list[Curve]:
        return create_curves(names, colors, *(array[latest, models] for array in arrays))

    plots = []
    actual, predicted = trend.compute_totals()
    if np.isfinite(actual).sum() > 1:
        curves = select_curves(predicted)
        draw = partial(
            time_series.draw_totals, periods=periods, actual=actual[latest], curves=curves
        )
        plots.append(_Plot("Actual and predicted totals", caption, draw))
    metrics = focus.report.metrics
    candidates = dict.fromkeys([focus.metric_name, focus.get_failed_metric(), *metrics])
    for name in list(candidates)[: _TREND_FIGURE_COUNT - len(plots)]:
        metric = metrics[name]
        draw = partial(
            time_series.draw_trend,
            periods=periods,
            curves=select_curves(*trend.get_overall_values(name)),
            metric=metric,
            failed_periods=trend.failed_periods,
        )
        title = format_metric_title(name, metric)
        if metric.can_rank:
            title += f", {describe_direction(metric)}"
        plots.append(_Plot(title, caption, draw))
    return _render_figures(plots, _WIDE_INCHES, "trend")


def create_horizon_figures(focus: ReportFocus) -> list[SvgFigure]:
    """Plot the primary metric against the horizon, for the first levels that have horizons."""
    models = _get_plotted_models(focus)
    names = [focus.models[model] for model in models]
    colors = list(map(get_palette_color, models))
    title = format_metric_title(focus.metric_name, focus.metric)
    levels = focus.report.backtest.levels

    def draw_level(ax: Axes, scores: DimensionScores) -> None:
        values = scores.get_values(focus.metric_name)[get_non_missing_mask(scores.keys.labels)]
        curves = create_curves(names, colors, values[:, models])
        time_series.draw_trend(ax, list_time_points(scores.keys), curves, focus.metric, title)
        ax.set_xlabel("Horizon")
        if isinstance(locator := ax.xaxis.get_major_locator(), MaxNLocator):
            locator.set_params(integer=True)

    plots = [
        _Plot(
            f"{title} by horizon",
            f"{format_level(level)}." if len(levels) > 1 else "",
            partial(draw_level, scores=level.by_horizon),
        )
        for level in levels
        if level.by_horizon is not None and len(level.by_horizon) > 1
    ]
    return _render_figures(plots[:_MAX_HORIZON_FIGURES], _WIDE_INCHES, "horizons")


def create_diagnostic_figures(focus: ReportFocus) -> tuple[list[SvgFigure], str]:
    """Plot the row sample. Also return a note on the rows and models that the plots omit."""
    report = focus.report
    all_samples = report.diagnostics.samples
    if not all_samples:
        return [], ""
    models = [
        model for model in _get_plotted_models(focus) if len(all_samples[model].residuals) > 1
    ]
    if not models:
        return [], ""
    samples = [all_samples[model] for model in models]
    sections = _select_default_sections(report) if report.sections is None else report.sections
    plots = _create_diagnostic_plots(
        samples, list(map(get_palette_color, models)), sections, _find_requested_tolerance(report)
    )
    plots[:0] = _create_distribution_plots(report, models, sections)
    notes = []
    sample_size = len(samples[0].actual)
    if sample_size < samples[0].population_size:
        subject = "From" if report.distribution is None else "Plots of point forecasts are from"
        notes.append(f"{subject} a random sample of {sample_size:,} rows.")
    if len(samples) < len(all_samples):
        notes.append(f"Showing {len(samples)} of {len(all_samples)} models.")
    return _render_figures(plots, _SQUARE_INCHES, "rows"), " ".join(notes)


def _get_plotted_models(focus: ReportFocus) -> list[int]:
    """Return the indices of the displayed models, best first."""
    return [model for model in focus.ranked_models if model in focus.displayed_models]


def _find_requested_tolerance(report: ReportData) -> float | None:
    """Return the tolerance of the first such metric that the user named in `metrics` or a check."""
    has_default_metrics = set(list(report.metrics)[: len(DEFAULT_METRICS)]) == set(DEFAULT_METRICS)
    checked = {result.metric for result in report.checks}
    for name, metric in report.metrics.items():
        if has_default_metrics and name in DEFAULT_METRICS and name not in checked:
            continue
        if metric.definition_name in _FIXED_TOLERANCES:
            return _FIXED_TOLERANCES[metric.definition_name]
        tolerance = metric.options.get("tolerance")
        if metric.definition_name == "within" and isinstance(tolerance, int | float):
            return tolerance
    return None


def _select_default_sections(report: ReportData) -> list[str]:
    """Select the informative plots. If many actuals are zero, only means of rows are."""
    zero_fraction = compute_zero_fraction(report.diagnostics.samples)
    if report.distribution is not None:
        return ["pit", "coverage", "wis", "intervals", "parity"]
    sections = ["calibration"]
    if zero_fraction < _MAX_PARITY_ZERO_FRACTION:
        sections.append("parity")
    if zero_fraction < ZERO_INFLATED_FRACTION:
        sections.append("residuals")
    if _find_requested_tolerance(report) is not None:
        sections.append("tolerance")
    return sections


def _create_distribution_plots(
    report: ReportData, models: Sequence[int], sections: Collection[str]
) -> list[_Plot]:
    scores = report.distribution
    if scores is None or np.isnan(scores.pit_densities).all():
        return []
    colors = list(map(get_palette_color, models))
    plots = []
    if "pit" in sections:
        draw = partial(distribution_plots.draw_pit, scores=scores, models=models, colors=colors)
        caption = "Flat if calibrated; a U shape means that the intervals are too narrow."
        plots.append(_Plot("PIT histogram", caption, draw))
    if "coverage" in sections and len(scores.interval_levels):
        draw = partial(
            distribution_plots.draw_coverage, scores=scores, models=models, colors=colors
        )
        plots.append(_Plot("Coverage", "Below the diagonal, intervals cover too rarely.", draw))
    if "wis" in sections and scores.wis_components is not None:
        draw = partial(distribution_plots.draw_wis_components, scores=scores, models=models)
        plots.append(_Plot("Components of WIS", "On each model's own forecasts.", draw))
    forecast = report.bands
    if "intervals" in sections and forecast and forecast.bands and len(forecast.totals.actual) > 1:
        curves = {models[0]: (scores.models[models[0]], colors[0])}
        draw = partial(distribution_plots.draw_forecast_bands, forecast=forecast, curves=curves)
        is_summed = forecast.bands[0].is_summed
        caption = "Summed bounds are not an interval of the total." if is_summed else ""
        plots.append(_Plot("Forecast intervals", caption, draw))
    return plots


def _create_diagnostic_plots(
    samples: Sequence[ModelSample],
    colors: Sequence[str],
    sections: Collection[str],
    tolerance: float | None,
) -> list[_Plot]:
    plots = []
    draw: Callable[[Axes], object]
    if "parity" in sections:
        axis_values = row_plots.concatenate_finite_values(samples)
        for sample, color in zip(samples, colors, strict=True):
            caption = "Above the diagonal, the prediction is too high."
            if len(sample.residuals) > row_plots.MAX_SCATTER_POINTS:
                caption += " Darker cells have more rows."
            draw = partial(
                row_plots.draw_parity,
                samples=[sample],
                colors=[color],
                axis_values=axis_values,
                tolerance=tolerance,
            )
            plots.append(_Plot(truncate_middle(sample.model), caption, draw))
    if "calibration" in sections:
        draw = partial(_draw_calibration, samples=samples, colors=colors)
        caption = "Means by size of the prediction. Above the diagonal, predictions are too high."
        plots.append(_Plot("Calibration", caption, draw))
    if "tolerance" in sections:
        marked = DEFAULT_TOLERANCE if tolerance is None else tolerance
        draw = partial(
            row_plots.draw_tolerance_curves,
            curves=compute_tolerance_curves(samples, marked),
            colors=colors,
            marked_tolerance=marked,
        )
        caption = "The share of rows whose relative error is within each tolerance."
        plots.append(_Plot("Tolerance curve", caption, draw))
    if "residuals" in sections:
        draw = partial(_draw_errors, samples=samples, colors=colors)
        caption = "The central 99% of rows. Above zero, the prediction is too high."
        plots.append(_Plot("Errors", caption, draw))
    if "qq" in sections:
        draw = partial(_draw_error_quantiles, samples=samples, colors=colors)
        caption = "Normal errors would follow the dashed line. Above zero is too high."
        plots.append(_Plot("Normal Q-Q plot", caption, draw))
    return plots


# On the page, the larger side of every plot is a prediction that is too high. These three plots
# have the opposite convention when they stand alone, so their inputs are exchanged.


def _draw_calibration(ax: Axes, samples: Sequence[ModelSample], colors: Sequence[str]) -> None:
    curves = [
        curve._replace(predicted=curve.actual, actual=curve.predicted)
        for curve in compute_sample_calibrations(samples)
    ]
    score_plots.draw_calibration(ax, curves, colors)
    ax.set(xlabel=ax.get_ylabel(), ylabel=ax.get_xlabel())


def _draw_errors(ax: Axes, samples: Sequence[ModelSample], colors: Sequence[str]) -> None:
    row_plots.draw_residuals(ax, _negate_residuals(samples), colors).set_xlabel(_ERROR_LABEL)


def _draw_error_quantiles(ax: Axes, samples: Sequence[ModelSample], colors: Sequence[str]) -> None:
    row_plots.draw_qq(ax, _negate_residuals(samples), colors).set_ylabel(_ERROR_LABEL)


def _negate_residuals(samples: Sequence[ModelSample]) -> list[ModelSample]:
    return [sample._replace(actual=sample.predicted, predicted=sample.actual) for sample in samples]


def _render_figures(
    plots: Sequence[_Plot], size: tuple[float, float], id_prefix: str
) -> list[SvgFigure]:
    return [
        SvgFigure(plot.title, plot.caption, _render_svg(plot, size, f"{id_prefix} {index}"))
        for index, plot in enumerate(plots)
    ]


def _render_svg(plot: _Plot, size: tuple[float, float], id_salt: str) -> Markup:
    """Render an `<svg>` element. `id_salt` must be unique in the page, to make its ids unique."""
    buffer = io.StringIO()
    # The browser renders the text, so warnings about glyphs that matplotlib lacks do not apply.
    with (
        style.context(["default", _STYLE | {"svg.hashsalt": id_salt}]),
        warnings.catch_warnings(action="ignore"),
    ):
        layout_engine = ConstrainedLayoutEngine()
        figure = Figure(figsize=size, dpi=_SVG_DPI, layout=layout_engine)
        FigureCanvasSVG(figure)
        plot.draw(figure.subplots())
        # With a layout engine still set, `savefig` would draw the figure twice.
        layout_engine.execute(figure)
        figure.set_layout_engine(None)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(buffer, format="svg", dpi=150, metadata=no_metadata)
    # Convert matplotlib's standalone document to valid inline HTML.
    document = buffer.getvalue()
    svg = document[document.index("<svg") :]
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # group ids are unsalted and unreferenced
    svg = re.sub(r"<path(?![^>]* d=)[^>]*/>", "", svg)  # a line without points
    return Markup(svg.replace('<style type="text/css">', "<style>"))
