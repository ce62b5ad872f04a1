"""The `.regmetrics` accessor of a pandas or Polars Series, which holds the actuals."""

from typing import Any, Unpack

from frame_metrics.api import arrays
from frame_metrics.api.arrays import ARRAY_OPTION_DEFAULTS, Predictions, create_accessor
from frame_metrics.api.generated import ArrayOptions, SeriesMetrics
from frame_metrics.api.methods import Accessor, add_generated_methods, expand_options
from frame_metrics.api.row_columns import RowColumn
from frame_metrics.backends.column_values import Values
from frame_metrics.evaluation.inputs import normalize_arrays
from frame_metrics.metrics.registry import MetricDefinition, MetricLike, MetricsLike
from frame_metrics.planning.query import DEFAULT_METRICS


class SeriesAccessor[Table](SeriesMetrics[Table], Accessor):
    """Regression and forecast metrics against the actuals in a Series: `y.regmetrics.a20(p)`.

    A Series' groupby, windows and resampler have it too. An option that names a column on a frame
    takes the column's values here, and a time index is the default of `order_by`.
    """

    def __init__(self, actual: Any) -> None:
        self._actual = actual

    def evaluate(
        self,
        predicted: Predictions,
        *,
        metrics: MetricsLike = DEFAULT_METRICS,
        **options: Unpack[ArrayOptions],
    ) -> Table:
        """Compute several metrics, as a table with one row per segment and model.

        `metrics` and `options` are those of `df.regmetrics.evaluate`, with values instead of
        column names.
        """
        table: Table = arrays.evaluate(self._actual, predicted, metrics=metrics, **options)
        return table

    def compare(
        self, predicted: Predictions, *, baseline: Values | None = None, **options: object
    ) -> Table:
        """Test each model against `baseline`, or each pair of models, on their common rows.

        `baseline` is values, or a key of `predicted`. `options` are those of
        `df.regmetrics.compare`, with values instead of column names.
        """
        inputs = normalize_arrays(self._actual, predicted, {**options, "baseline": baseline})
        accessor = create_accessor(inputs)
        table: Table = accessor.compare(inputs.actual, inputs.predicted, **inputs.options)
        return table

    def rank_models(self, predicted: Predictions, **options: object) -> Table:
        """Rank the models, and find those that are statistically tied with the best.

        `options` are those of `df.regmetrics.rank_models`, with values instead of column names.
        """
        inputs = normalize_arrays(self._actual, predicted, options)
        accessor = create_accessor(inputs)
        table: Table = accessor.rank_models(inputs.actual, inputs.predicted, **inputs.options)
        return table

    def transform(self, predicted: Values, *, metric: MetricLike, **options: object) -> Any:
        """Return a Series with the score of each row's segment.

        `metric` and `options` are those of `df.regmetrics.transform`, with values instead of
        column names.
        """
        inputs = normalize_arrays(self._actual, predicted, options)
        accessor = create_accessor(inputs)
        return accessor.transform(inputs.actual, inputs.predicted, metric=metric, **inputs.options)

    @expand_options({}, scope="single_model")
    def worst_rows(self, predicted: Values, *, n: int = 10, relative: bool = False) -> Table:
        """Return the `n` rows with the largest errors."""
        inputs = normalize_arrays(self._actual, predicted)
        accessor = create_accessor(inputs)
        table: Table = accessor.worst_rows(inputs.actual, inputs.predicted, n=n, relative=relative)
        return table

    def _score_metric(
        self, definition: MetricDefinition[...], predicted: Predictions, **options: object
    ) -> object:
        return arrays.score_arrays(definition, self._actual, predicted, **options)

    def _compute_row_column(self, column: RowColumn, predicted: Values) -> object:
        inputs = normalize_arrays(self._actual, predicted)
        return create_accessor(inputs)._compute_row_column(column, inputs.actual, inputs.predicted)


# `score_arrays` binds the metric's options, because some of them are values, not column names.
add_generated_methods(
    SeriesAccessor, SeriesMetrics, ARRAY_OPTION_DEFAULTS, scope="series", binds_options=False
)
