"""The `.regmetrics` accessor of a frame of any backend, and of pandas' groupby and windows."""

import os
from collections.abc import Hashable, Mapping, Sequence
from copy import replace
from typing import Any, Unpack

from frame_metrics.api.generated import CommonOptions, FrameMetrics
from frame_metrics.api.methods import Accessor, add_generated_methods, expand_options
from frame_metrics.api.pipeline import MetricSelection, prepare_call, validate_ungrouped
from frame_metrics.api.row_columns import RowColumn
from frame_metrics.backends.dispatch import create_backend
from frame_metrics.evaluation.broadcast import broadcast_scores
from frame_metrics.evaluation.inputs import Inputs, normalize_inputs
from frame_metrics.evaluation.layouts import MultiOutput, SingleMetricLayout
from frame_metrics.evaluation.pipeline import compute_result
from frame_metrics.evaluation.validation import validate_query
from frame_metrics.evaluation.worst_rows import build_worst_rows_table
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.evaluation_table import build_evaluation_table
from frame_metrics.metrics.registry import Metric, MetricLike, MetricsLike, resolve_metric
from frame_metrics.planning.column_names import Columns, to_list, validate_column_name
from frame_metrics.planning.query import DEFAULT_METRICS, OPTION_DEFAULTS
lazy from frame_metrics.api.history import History
lazy from frame_metrics.api.plots import PlotAccessor
lazy from frame_metrics.api.report import Report
lazy from frame_metrics.api.report_call import ReportCall
lazy from frame_metrics.checks.check import Check
lazy from frame_metrics.inference.comparison import build_comparison_table
lazy from frame_metrics.inference.ranking.standings import RatioBounds, validate_ratio_bounds
lazy from frame_metrics.inference.ranking.tables import build_ranking_table, rank_query
lazy from frame_metrics.inference.weak_segments import build_weak_segments_table
lazy from frame_metrics.rendering.score_tables import create_printed_table
lazy from frame_metrics.rendering.table import Table as PrintedTable
lazy from frame_metrics.report.tabulation import compute_table_scores

# These replace the rows, so their scores cannot be broadcast to the input's rows.
_RESHAPING_OPTIONS = ("model", "sum_to", "quantile_level", "sample_id", "forecast_unit")
TRANSFORM_OPTION_DEFAULTS = {
    name: default for name, default in OPTION_DEFAULTS.items() if name not in _RESHAPING_OPTIONS
}


class FrameAccessor[Scalar, ByKey, ByModel, Table](
    FrameMetrics[Scalar, ByKey, ByModel, Table], Accessor
):
    """Regression and forecast metrics on the columns of a frame. `fm.catalog()` lists them."""

    def __init__(self, frame: object) -> None:
        self._frame = frame

    @expand_options(OPTION_DEFAULTS)
    def evaluate(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        metrics: MetricsLike = DEFAULT_METRICS,
        by: object = None,
        ci: float | None = None,
        cluster: Columns | None = None,
        folds: Columns | None = None,
        seed: int = 0,
        margins: bool | str = False,
        std: bool = False,
        **options: Unpack[CommonOptions],
    ) -> Table:
        """Compute several metrics, as a table with one row per segment and model.

        The columns are the keys, `predicted`, `n`, `n_missing` and one per metric. `ci` adds
        `<metric>_low` and `<metric>_high`; see docs/uncertainty.md.
        """
        confidence = ConfidenceOptions.from_arguments(ci, cluster, seed, folds)
        selection = MetricSelection([metrics], needs_intervals=confidence is not None)
        backend, query = prepare_call(
            self._frame, actual, predicted, selection, options, by, cluster, folds
        )
        if std:
            if not query.averaging_keys:
                raise ValueError("std=True needs average_over; set average_over, or omit std")
            if confidence is not None:
                raise ValueError(f"std=True cannot be combined with ci={ci}; omit one of them")
            query = replace(query, with_std=True)
        table: Table = build_evaluation_table(backend, query, by, confidence, margins)
        return table

    @expand_options(OPTION_DEFAULTS)
    def compare(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        baseline: Inputs | None = None,
        metrics: MetricsLike = DEFAULT_METRICS,
        by: object = None,
        ci: float = 0.95,
        cluster: Columns | None = None,
        folds: Columns | None = None,
        seed: int = 0,
        **options: Unpack[CommonOptions],
    ) -> Table:
        """Test each model against `baseline`, or each pair of models, on their common rows.

        `low`, `high` and `p_value` apply to a single comparison. `verdict` ("better", "worse" or
        "unclear") is corrected for multiple comparisons over all rows of the table.
        """
        backend, query = prepare_call(
            self._frame,
            actual,
            predicted,
            MetricSelection([metrics], needs_intervals=True, needs_ranking=True),
            {**options, "baseline": baseline},
            by,
            cluster,
            folds,
            compares_models=True,
        )
        confidence = ConfidenceOptions(ci, cluster, seed, folds)
        table: Table = build_comparison_table(backend, query, by, confidence)
        return table

    @expand_options(OPTION_DEFAULTS)
    def rank_models(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        metric: MetricLike = "rmse",
        by: object = None,
        task: Columns | None = None,
        baseline: Inputs | None = None,
        ratio_bounds: RatioBounds = None,
        ci: float | None = 0.95,
        cluster: Columns | None = None,
        folds: Columns | None = None,
        seed: int = 0,
        **options: Unpack[CommonOptions],
    ) -> Table:
        """Rank the models in each segment, and find those statistically tied with the best.

        The table has one row per segment and model, best first. Each pair of models is compared
        on the rows or tasks that both have. See docs/ranking.md.
        """
        confidence = ConfidenceOptions.from_arguments(ci, cluster, seed, folds)
        bounds = validate_ratio_bounds(ratio_bounds)
        resolved = resolve_metric(metric)
        backend, query = normalize_inputs(
            self._frame,
            actual,
            predicted,
            {resolved.label: resolved},
            {**options, "baseline": baseline},
            by,
            task,
            cluster,
            folds,
        )
        table: Table = build_ranking_table(rank_query(backend, query, by, task, confidence, bounds))
        return table

    @expand_options(OPTION_DEFAULTS, scope="single_model")
    def weak_segments(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        features: Columns,
        categorical: Columns | None = None,
        metric: MetricLike | None = None,
        min_rows: int = 30,
        ci: float = 0.95,
        cluster: Columns | None = None,
        seed: int = 0,
        **options: Unpack[CommonOptions],
    ) -> Table:
        """Find conditions on one or two features under which a model is significantly worse.

        The table has one row per condition, worst first.
        """
        selection = MetricSelection([] if metric is None else [[metric]])
        backend, query = prepare_call(
            self._frame, actual, predicted, selection, options, features, cluster
        )
        validate_column_name("predicted", query.predicted)
        confidence = ConfidenceOptions(ci, cluster, seed)
        validate_ungrouped(backend, "weak_segments")
        table: Table = build_weak_segments_table(
            backend, query, features, confidence, min_rows, categorical
        )
        return table

    @expand_options(OPTION_DEFAULTS)
    def report(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        metrics: MetricsLike = DEFAULT_METRICS,
        segments: object = None,
        by: object = None,
        bins: int | Mapping[Hashable, int] = 5,
        time: Hashable | None = None,
        every: str | None = None,
        totals: object = None,
        history: History | str | os.PathLike[str] | None = None,
        checks: Sequence[Check | str] | Check | str = (),
        ci: float | None = None,
        cluster: Columns | None = None,
        folds: Columns | None = None,
        seed: int = 0,
        row_ids: Columns | None = None,
        title: str = "Model report",
        sections: str | Sequence[str] | None = None,
        **options: Unpack[CommonOptions],
    ) -> Report:
        """Score each segment and period, run the checks, and return a `Report`.

        See docs/reports.md.
        """
        normalize_names = create_backend(self._frame).normalize_names
        call = ReportCall.from_arguments(
            actual,
            predicted,
            [metrics],
            options,
            segments=normalize_names(segments),
            by=normalize_names(by),
            bins=bins,
            time=time,
            every=every,
            totals=normalize_names(totals),
            history=history,
            checks=checks,
            ci=ci,
            cluster=cluster,
            folds=folds,
            seed=seed,
            row_ids=normalize_names(row_ids),
            title=title,
            sections=sections,
        )
        return call.run(self._frame)

    @expand_options(TRANSFORM_OPTION_DEFAULTS, scope="single_model")
    def transform(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        metric: MetricLike,
        by: object = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """Return a Series with the score of each row's segment, like pandas' `transform`."""
        resolved = resolve_metric(metric)
        metrics = {resolved.label: resolved}
        backend, query = normalize_inputs(self._frame, actual, predicted, metrics, options, by)
        validate_column_name("predicted", query.predicted)
        return broadcast_scores(backend, query, by)

    @expand_options({}, scope="single_model")
    def worst_rows(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        n: int = 10,
        row_ids: Columns | None = None,
        relative: bool = False,
    ) -> Table:
        """Return the `n` rows with the largest errors.

        A pandas result keeps their index. A Polars DataFrame has their positions in `row`.
        """
        backend, query = normalize_inputs(self._frame, actual, predicted, {}, {})
        validate_column_name("predicted", query.predicted)
        validate_ungrouped(backend, "worst_rows")
        id_columns = to_list(backend.normalize_names(row_ids))
        table: Table = build_worst_rows_table(backend, query, id_columns, n, relative)
        return table

    @expand_options(OPTION_DEFAULTS)
    def table(
        self,
        actual: Inputs,
        predicted: Inputs,
        *,
        metrics: MetricsLike = DEFAULT_METRICS,
        by: object = None,
        over: Columns | None = None,
        ci: float | None = None,
        cluster: Columns | None = None,
        folds: Columns | None = None,
        seed: int = 0,
        ranks: bool = False,
        digits: int | Mapping[str, int] | None = None,
        percent: str | Sequence[str] | Mapping[str, bool] = (),
        overall: bool = False,
        **options: Unpack[CommonOptions],
    ) -> PrintedTable:
        """Format the scores for publication, with the best value of each metric in bold.

        The result has `to_latex`, `to_docx`, `to_html` and `to_markdown`. See docs/presenting.md.
        """
        if over is not None:
            if options.get("average_over") is not None:
                raise ValueError("over cannot be combined with average_over; omit average_over")
            options["average_over"] = over
        selection = MetricSelection([metrics], needs_intervals=ci is not None)
        backend, query = prepare_call(
            self._frame, actual, predicted, selection, options, by, cluster, folds
        )
        if folds is None and ci is not None and over is not None:
            folds = query.averaging_keys
        confidence = ConfidenceOptions.from_arguments(ci, cluster, seed, folds)
        query = replace(query, with_std=over is not None and ci is None)
        scores = compute_table_scores(backend, query, by, confidence)
        if overall and not scores.key_names:
            raise ValueError("overall=True requires by; without it, the table is already overall")
        pooled = compute_table_scores(backend, query, None, confidence) if overall else None
        labels = [
            label for item in (predicted, metrics) if isinstance(item, Mapping) for label in item
        ]
        return create_printed_table(
            scores, pooled, ranks=ranks, digits=digits, percent=percent, labels=labels
        )

    @property
    def plot(self) -> PlotAccessor:
        """Plot methods that return matplotlib Axes, such as `plot.parity("y", "yhat")`."""
        validate_ungrouped(create_backend(self._frame), "plot")
        return PlotAccessor(self._frame)

    def _score_metric(
        self,
        metric: Metric,
        actual: Inputs,
        predicted: Inputs,
        *,
        by: object = None,
        multi_output: MultiOutput = "raw_values",
        **options: Unpack[CommonOptions],
    ) -> object:
        metrics = {metric.label: metric}
        backend, query = normalize_inputs(self._frame, actual, predicted, metrics, options, by)
        return compute_result(backend, query, by, SingleMetricLayout(query, multi_output))

    def _compute_row_column(self, column: RowColumn, actual: Inputs, predicted: Inputs) -> object:
        backend, query = normalize_inputs(self._frame, actual, predicted, {}, {})
        validate_column_name("actual", query.actual)
        validate_column_name("predicted", query.predicted)
        [binding] = validate_query(backend, query).bindings
        expression = column.bind_expression(binding)
        return backend.compute_row_values(column.name, expression, column.is_condition)


add_generated_methods(FrameAccessor, FrameMetrics, OPTION_DEFAULTS)
