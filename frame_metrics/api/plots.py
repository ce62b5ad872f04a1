"""`df.regmetrics.plot`: matplotlib figures of scores and rows. See docs/presenting.md."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
from matplotlib.axes import Axes
lazy from matplotlib import pyplot

from frame_metrics.api.generated import CommonOptions
from frame_metrics.api.methods import expand_options
from frame_metrics.backends.dispatch import create_backend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.errors import format_value
from frame_metrics.evaluation.dimension_scores import DimensionScores, label_scores
from frame_metrics.evaluation.dimensions import Segmentation, resolve_dimensions
from frame_metrics.evaluation.distributions import find_distribution_form
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.evaluation.inputs import Inputs, normalize_inputs
from frame_metrics.evaluation.labels import KEY_SEPARATOR, get_non_missing_mask
from frame_metrics.evaluation.pipeline import prepare_query
from frame_metrics.inference.confidence import ConfidenceOptions, get_no_interval_reason
from frame_metrics.metrics import crossing_rate, normal_crps, within
from frame_metrics.metrics.registry import Metric, MetricLike, MetricsLike, resolve_metrics
from frame_metrics.planning.column_names import (
    Columns,
    ComputedKey,
    DerivedName,
    get_label,
    to_list,
)
from frame_metrics.planning.query import OPTION_DEFAULTS, QuerySpec
from frame_metrics.rendering.colors import assign_colors
from frame_metrics.rendering.metric_text import format_metric_title
from frame_metrics.rendering.numbers import NumberFormat
from frame_metrics.rendering.plots import (
    distribution_plots,
    ranking_plots,
    row_plots,
    score_plots,
    time_series,
)
from frame_metrics.rendering.plots.axes import Curve, create_curves, escape_plot_text
from frame_metrics.rendering.score_tables import format_relative_title
from frame_metrics.rendering.segment_text import format_condition, format_segment, has_natural_order
from frame_metrics.report import distribution_data, plot_data
from frame_metrics.report.row_diagnostics import ModelSample, sample_model_rows, sample_segment_rows
from frame_metrics.report.tabulation import compute_displayed_scores
from frame_metrics.report.trend import list_time_points

_MAX_PANELS = 36
_FEATURE_BIN_COUNT = 10
# Figure sizes in inches.
_WIDE_SIZE = (6.4, 3.6)
_SQUARE_SIZE = (4.4, 4.4)
_TAYLOR_SIZE = (4.8, 4.8)
_CATEGORY_WIDTH = 0.2
_PANEL_SIDE = 3.2
_HISTOGRAM_HEIGHT = 0.6
_BAR_HEIGHT = 0.3
_RANKING_LINE_HEIGHT = 0.28
_RANKING_MARGIN_HEIGHT = 1.2


class PlotAccessor:
    """Each method draws on `ax`, or on a new figure, and returns the Axes."""

    def __init__(self, frame: object) -> None:
        self._frame = frame

    @expand_options(OPTION_DEFAULTS)
    def parity(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        by: object = None,
        tolerance: float | None = 0.2,
        log: bool | None = None,
        metrics: MetricsLike | None = ("r2", "rmse"),
        ax: Axes | Sequence[Axes] | None = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """Plot predicted against actual, in one panel per segment and model, with their scores.

        Several panels are returned as an array of Axes. All models share a single `ax`.
        """
        if tolerance is not None:
            within(tolerance=tolerance)  # validates `tolerance`
        resolved = resolve_metrics(metrics) if metrics else {}
        backend, query = normalize_inputs(self._frame, actual, predicted, resolved, options, by)
        backend, query, keys = prepare_query(backend, query, by)
        scores = compute_displayed_scores(backend, query, keys, None)
        colors = _assign_model_colors(query)
        is_shared = isinstance(ax, Axes) and len(colors) > 1
        panels = _get_panels(ax, len(scores), 1 if is_shared else len(colors))
        samples = sample_segment_rows(backend, query, scores)
        all_samples = [sample for segment_samples in samples for sample in segment_samples]
        draw = partial(
            row_plots.draw_parity,
            axis_values=row_plots.concatenate_finite_values(all_samples),
            tolerance=tolerance,
            log=log,
        )
        if is_shared:
            return draw(panels[0], samples[0], colors)

        segments = label_scores(scores, query.models).keys
        indices = np.ndindex(len(scores), len(colors))
        for panel, (segment, model) in zip(panels, indices, strict=True):
            sample = samples[segment][model]
            annotations = _format_annotations(scores, resolved, segment, model)
            draw(panel, [sample], [colors[model]], annotations=annotations)
            title = sample.model
            if not segments.is_unsegmented:
                title += f", {format_segment(segments, segment)}"
            panel.set_title(escape_plot_text(title))
        return panels[0] if len(panels) == 1 else np.array(panels, object)

    @expand_options(OPTION_DEFAULTS)
    def tolerance(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot the share of rows within each relative tolerance up to 100%: the REC curve."""
        samples, colors = self._sample_rows(actual, predicted, options)
        marked = plot_data.DEFAULT_TOLERANCE
        curves = plot_data.compute_tolerance_curves(samples, marked)
        return row_plots.draw_tolerance_curves(_get_axes(ax), curves, colors, marked)

    @expand_options(OPTION_DEFAULTS)
    def residuals(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot each model's histogram of the central 99% of the residuals, with the quartiles."""
        samples, colors = self._sample_rows(actual, predicted, options)
        width, min_height = _WIDE_SIZE
        size = width, max(min_height, _HISTOGRAM_HEIGHT * len(samples))
        return row_plots.draw_residuals(_get_axes(ax, size), samples, colors)

    @expand_options(OPTION_DEFAULTS)
    def qq(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot the quantiles of the residuals against those of a normal distribution."""
        samples, colors = self._sample_rows(actual, predicted, options)
        return row_plots.draw_qq(_get_axes(ax), samples, colors)

    @expand_options(OPTION_DEFAULTS)
    def calibration(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        bins: int | Sequence[float] = 10,
        ci: float | None = None,
        cluster: Columns | None = None,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot the mean actual against the mean prediction, by bin of each model's predictions."""
        backend, query = normalize_inputs(self._frame, actual, predicted, {}, options, cluster)
        backend, query, _ = prepare_query(backend, query)
        confidence = ConfidenceOptions.from_arguments(ci, cluster, 0)
        curves = [
            plot_data.compute_calibration(backend, query.select_models([index]), bins, confidence)
            for index in range(len(query.models))
        ]
        colors = _assign_model_colors(query)
        return score_plots.draw_calibration(_get_axes(ax, _SQUARE_SIZE), curves, colors)

    @expand_options(OPTION_DEFAULTS)
    def by(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        by: object,
        metric: MetricLike = "mae",
        ci: float | None = 0.95,
        cluster: Columns | None = None,
        sort: bool | None = None,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot a metric by segment with confidence intervals. A continuous column gets ten bins."""
        backend, query = normalize_inputs(
            self._frame, actual, predicted, resolve_metrics([metric]), options, by, cluster
        )
        backend, query, keys = prepare_query(backend, query, by)
        if not keys:
            raise ValueError("plot.by requires by; pass the column or key for the x axis")
        if len(keys) == 1 and not isinstance(keys[0], ComputedKey | DerivedName):
            segmentation = Segmentation([tuple(keys)], _FEATURE_BIN_COUNT)
            dimension_set = resolve_dimensions(backend, segmentation, [], query)
            backend = dimension_set.backend
            keys = list(dimension_set.dimensions[-1].keys)
        [(name, resolved)] = query.metrics.items()
        confidence = None
        if not get_no_interval_reason(resolved):
            confidence = ConfidenceOptions.from_arguments(ci, cluster, 0)
        scores = label_scores(
            compute_displayed_scores(backend, query, keys, confidence), query.models
        )
        is_ordered = len(keys) == 1 and (
            isinstance(keys[0], ComputedKey) or backend.get_column_type(keys[0]).is_continuous
        )
        if sort is None:
            sort = not is_ordered and not has_natural_order(scores.keys)
        if sort:
            scores = _sort_worst_first(scores, name, resolved)
        min_width, height = _WIDE_SIZE
        return score_plots.draw_segment_scores(
            _get_axes(ax, (max(min_width, _CATEGORY_WIDTH * len(scores)), height)),
            _create_metric_curves(scores, name),
            [format_segment(scores.keys, index) for index in range(len(scores))],
            resolved,
            x_label=KEY_SEPARATOR.join(str(get_label(key)) for key in keys),
            y_label=format_metric_title(name, resolved),
            connect_points=is_ordered and not sort,
        )

    @expand_options(OPTION_DEFAULTS)
    def ranking(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        metric: MetricLike = "rmse",
        by: object = None,
        task: Columns | None = None,
        ci: float | None = 0.95,
        cluster: Columns | None = None,
        folds: Columns | None = None,
        seed: int = 0,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot the models best first, with intervals, and mark the model confidence set.

        With `task`, it plots mean ranks and the critical difference. If the models predicted
        different rows, it plots their relative skill.
        """
        confidence = ConfidenceOptions.from_arguments(ci, cluster, seed, folds)
        metrics = resolve_metrics([metric])
        backend, query = normalize_inputs(
            self._frame, actual, predicted, metrics, options, by, task, cluster, folds
        )
        points = plot_data.compute_ranking_points(backend, query, by, task, confidence)
        [(name, resolved)] = metrics.items()
        title = format_metric_title(name, resolved)
        x_labels = {
            "value": title,
            "relative_skill": format_relative_title(name, resolved),
            "mean_rank": f"Mean rank by {title}",
        }
        segments = points.segments
        labels = [format_segment(segments, index) for index in range(len(segments))]
        size = _WIDE_SIZE[0], _RANKING_MARGIN_HEIGHT + _RANKING_LINE_HEIGHT * points.ranks.size
        return ranking_plots.draw_ranking(
            _get_axes(ax, size),
            points,
            None if segments.is_unsegmented else labels,
            x_labels[points.quantity],
            resolved if points.quantity == "value" else None,
        )

    @expand_options(OPTION_DEFAULTS)
    def taylor(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot a Taylor diagram: each model's standard deviation, correlation and centered RMSE."""
        backend, query = normalize_inputs(self._frame, actual, predicted, {}, options)
        points = plot_data.compute_taylor_points(backend, query)
        colors = _assign_model_colors(query)
        return score_plots.draw_taylor_diagram(_get_axes(ax, _TAYLOR_SIZE), points, colors)

    @expand_options(OPTION_DEFAULTS)
    def trend(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        time: Hashable,
        every: str | None = None,
        metric: MetricLike = "a20",
        ci: float | None = None,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot a metric by period."""
        backend, query = normalize_inputs(
            self._frame, actual, predicted, resolve_metrics([metric]), options, time
        )
        backend, query, _ = prepare_query(backend, query)
        confidence = ConfidenceOptions.from_arguments(ci, None, 0)
        segmentation = Segmentation(time=time, every=every)
        scores = plot_data.score_periods(backend, query, segmentation, confidence)
        scores = scores.take(np.flatnonzero(get_non_missing_mask(scores.keys.labels)))
        [(name, resolved)] = query.metrics.items()
        return time_series.draw_trend(
            _get_axes(ax),
            list_time_points(scores.keys),
            _create_metric_curves(scores, name),
            resolved,
            format_metric_title(name, resolved),
        )

    @expand_options(OPTION_DEFAULTS, scope="distribution")
    def forecast(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        time: Hashable,
        every: str | None = None,
        by: object = None,
        level: float | Sequence[float] | None = None,
        columns: Sequence[str] | None = None,
        quantiles: Sequence[float] | None = None,
        std: str | None = None,
        ax: Axes | Sequence[Axes] | None = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """Plot the total of the actual and of each model's predictions by period.

        The totals are over the rows that have the actual and all predictions. In a period without
        such a row, each total is over the rows that have its column. Probabilistic forecasts also
        get bands. If a period has several forecasts, a band is the sum of their bounds, which is
        not an interval of the total.

        With `cutoff`, each actual counts once, against the mean of its predictions. With `by`,
        each segment has a panel, and several panels are returned as an array of Axes.
        """
        metrics = resolve_metrics(["total_predicted", "total_actual"])
        distribution_metrics = _select_distribution_metrics(columns, quantiles, std)
        form = find_distribution_form(create_backend(self._frame), predicted, options)
        if form or level is not None or any(item is not None for item in (columns, quantiles, std)):
            metrics |= distribution_metrics
        backend, query = normalize_inputs(
            self._frame, actual, predicted, metrics, options, time, by
        )
        keys = tuple(to_list(by))
        if time in keys:
            raise ValueError(f"by must not include the time column {format_value(time)}; remove it")
        segmentation = Segmentation([keys], bins=0, time=time, every=every)
        forecast = distribution_data.compute_forecast_bands(
            backend, query, segmentation, distribution_data.find_quantiles(query), to_list(level)
        )
        models = list(map(str, query.models))
        curves = dict(enumerate(zip(models, assign_colors(models), strict=True)))
        y_label = f"Total {query.bindings[0].actual}"
        parts = distribution_data.split_forecast(forecast) if keys else []
        if not parts:
            [panel] = [_get_axes(None)] if ax is None else _get_panels(ax, 1, 1)
            return distribution_plots.draw_forecast_bands(panel, forecast, curves, y_label)
        panels = _get_panels(ax, len(parts), 1)
        for panel, (segment, part) in zip(panels, parts, strict=True):
            distribution_plots.draw_forecast_bands(panel, part, curves, y_label)
            panel.set_title(escape_plot_text(format_condition(segment, 0)))
        return panels[0] if len(panels) == 1 else np.array(panels, object)

    @expand_options(OPTION_DEFAULTS, scope="distribution")
    def pit(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        columns: Sequence[str] | None = None,
        quantiles: Sequence[float] | None = None,
        std: str | None = None,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot each model's histogram of the probability integral transform: flat if calibrated.

        The bins lie between the forecast's deciles or, without those, between its quantiles.
        """
        scores = self._score_distribution(actual, predicted, columns, quantiles, std, options)
        models = range(len(scores.models))
        return distribution_plots.draw_pit(
            _get_axes(ax), scores, models, assign_colors(scores.models)
        )

    @expand_options(OPTION_DEFAULTS, scope="distribution")
    def coverage(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        columns: Sequence[str] | None = None,
        quantiles: Sequence[float] | None = None,
        std: str | None = None,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot the observed against the nominal coverage of each central interval."""
        scores = self._score_distribution(actual, predicted, columns, quantiles, std, options)
        models = range(len(scores.models))
        if not len(scores.interval_levels):
            raise ValueError(
                "plot.coverage needs a central interval; pass quantiles such as 0.1 and 0.9"
            )
        colors = assign_colors(scores.models)
        return distribution_plots.draw_coverage(_get_axes(ax, _SQUARE_SIZE), scores, models, colors)

    @expand_options(OPTION_DEFAULTS, scope="distribution")
    def wis(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        columns: Sequence[str] | None = None,
        quantiles: Sequence[float] | None = None,
        std: str | None = None,
        ax: Axes | None = None,
        **options: Unpack[CommonOptions],
    ) -> Axes:
        """Plot each model's WIS as a stacked bar of dispersion, over- and underprediction."""
        scores = self._score_distribution(actual, predicted, columns, quantiles, std, options)
        models = range(len(scores.models))
        if scores.wis_components is None:
            raise ValueError(
                "plot.wis needs levels that are symmetric about 0.5; select them with quantiles="
            )
        width, min_height = _WIDE_SIZE
        size = width, max(min_height, _BAR_HEIGHT * len(models))
        return distribution_plots.draw_wis_components(_get_axes(ax, size), scores, models)

    def _score_distribution(
        self,
        actual: Inputs,
        predicted: Inputs,
        columns: Sequence[str] | None,
        quantiles: Sequence[float] | None,
        std: str | None,
        options: CommonOptions,
    ) -> distribution_data.DistributionScores:
        metrics = _select_distribution_metrics(columns, quantiles, std)
        backend, query = normalize_inputs(self._frame, actual, predicted, metrics, options)
        predicted_quantiles = distribution_data.find_quantiles(query)
        return distribution_data.compute_distribution_scores(backend, query, predicted_quantiles)

    def _sample_rows(
        self, actual: Inputs, predicted: Inputs, options: CommonOptions
    ) -> tuple[list[ModelSample], list[str]]:
        """Return each model's row sample and color."""
        backend, query = normalize_inputs(self._frame, actual, predicted, {}, options)
        backend, query, _ = prepare_query(backend, query)
        samples = sample_model_rows(backend, query, compute_scores(backend, query))
        return samples, _assign_model_colors(query)


def _select_distribution_metrics(
    columns: Sequence[str] | None, quantiles: Sequence[float] | None, std: str | None
) -> dict[str, Metric]:
    """Return a metric that reads the distribution, so that normalization keeps its columns."""
    if std is None:
        return {"this plot": crossing_rate(columns=columns, quantiles=quantiles)}
    if columns is not None or quantiles is not None:
        raise ValueError("std cannot be combined with columns or quantiles; omit one of them")
    return {"this plot": normal_crps(std=std)}


def _get_axes(ax: Axes | None, size: tuple[float, float] = _WIDE_SIZE) -> Axes:
    if ax is None:
        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    return ax


def _get_panels(
    ax: Axes | Sequence[Axes] | None, segment_count: int, model_count: int
) -> list[Axes]:
    """Return the user's Axes, or create a grid with a row per segment and a column per model."""
    count = segment_count * model_count
    if not 0 < count <= _MAX_PANELS:
        raise ValueError(
            f"a figure has 1 to {_MAX_PANELS} panels, but by and predicted require {count}"
        )
    if ax is not None:
        panels = list(np.ravel(np.array(ax, object)))
        if len(panels) != count:
            raise ValueError(f"ax has {len(panels)} Axes for {count} panels; pass one per panel")
        return panels
    if segment_count > 1 and model_count > 1:
        column_count = model_count
    else:  # a single row or column wraps
        column_count = 2 if count == 4 else min(count, 3)
    row_count = math.ceil(count / column_count)
    side = _PANEL_SIDE if count > 1 else _SQUARE_SIZE[0]
    figure = pyplot.figure(figsize=(column_count * side, row_count * side), layout="constrained")
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _assign_model_colors(query: QuerySpec) -> list[str]:
    return assign_colors(list(map(str, query.models)))


def _sort_worst_first(scores: DimensionScores, name: str, metric: Metric) -> DimensionScores:
    """Sort by the models' mean loss, or by their mean value if the metric has no best value."""
    values = scores.get_values(name)
    losses = metric.to_loss(values) if metric.can_rank else values
    with np.errstate(invalid="ignore"):
        means = np.nansum(losses, axis=1) / (~np.isnan(losses)).sum(axis=1)
    return scores.take(np.argsort(-means, kind="stable"))


def _create_metric_curves(scores: DimensionScores, name: str) -> list[Curve]:
    colors = assign_colors(scores.models)
    return create_curves(scores.models, colors, scores.get_values(name), *scores.get_interval(name))


def _format_annotations(
    scores: ScoreTable, metrics: dict[str, Metric], segment: int, model: int
) -> list[str]:
    """Format the scores and the row count of one panel, with the same decimals in all panels."""
    lines = []
    for name, metric in metrics.items():
        values = scores.get_values(name)
        text = NumberFormat.from_values(metric, values).format_value(values[segment, model])
        lines.append(f"{format_metric_title(name, metric)} = {text}")
    if lines:
        lines.append(f"n = {scores.scored_counts[segment, model]:,.0f}")
    return lines
