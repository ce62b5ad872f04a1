"""The `regmetrics` namespace of a Polars expression, which computes the actuals."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import replace
from functools import lru_cache
from typing import Any, NamedTuple, Unpack

import polars as pl

from frame_metrics.api.generated import ExpressionMetrics, ExpressionOptions
from frame_metrics.api.methods import Accessor, add_generated_methods, expand_options
from frame_metrics.api.row_columns import RowColumn
from frame_metrics.backends.polars.backend import split_keys
from frame_metrics.engines.expression.polars_dialect import POLARS_DIALECT
from frame_metrics.engines.expression.polars_expressions import to_polars_expressions
from frame_metrics.errors import format_value, require_distinct
from frame_metrics.evaluation.distributions import require_point_metrics
from frame_metrics.formula import Formula
from frame_metrics.formula.roles import (
    Binding,
    TimeColumn,
    TimeRemainder,
    compute_rounding_margin,
    find_column_names,
    make_column_node,
)
from frame_metrics.metrics.registry import Metric, MetricsLike, resolve_metrics
from frame_metrics.planning.column_names import DerivedName
from frame_metrics.planning.column_types import ColumnType
from frame_metrics.planning.plan import bind_plan
from frame_metrics.planning.query import DEFAULT_METRICS, OPTION_DEFAULTS, QuerySpec

type Input = str | pl.Expr
type Models = (
    Input | list[str] | list[pl.Expr] | list[Input] | tuple[Input, ...] | Mapping[str, Input]
)

EXPRESSION_OPTION_DEFAULTS = {
    name: OPTION_DEFAULTS[name]
    for name in ("weight", "missing", "series", "order_by", "step", "leading_zeros", "undefined")
}

# The formulas are planned over placeholder columns, so that they are cached across expressions.
# The label of each placeholder is the parameter that it stands for.
_ACTUAL = DerivedName("expression", "actual")
_PREDICTED = DerivedName("expression", "predicted")
_WEIGHT = DerivedName("expression", "weight")
_ORDER_BY = DerivedName("expression", "order_by")
_ROUNDING_MARGIN = DerivedName("expression", "rounding")

_FLOAT64_MARGIN = POLARS_DIALECT.literal(compute_rounding_margin())
# In increasing order of the margin, so that the last match is the least precise type.
_NARROW_FLOAT_MARGINS = [
    (
        pl.selectors.by_dtype(dtype),
        POLARS_DIALECT.literal(compute_rounding_margin(ColumnType.from_dtype(dtype).epsilon)),
    )
    for dtype in (pl.Float32, pl.Float16)
]


class ExpressionAccessor(ExpressionMetrics, Accessor):
    """Metrics as native expressions, for select, group_by, over, rolling and group_by_dynamic."""

    def __init__(self, actual: pl.Expr) -> None:
        self._actual = actual

    @expand_options(EXPRESSION_OPTION_DEFAULTS, scope="expression")
    def evaluate(
        self,
        predicted: Models,
        *,
        metrics: MetricsLike = DEFAULT_METRICS,
        **options: Unpack[ExpressionOptions],
    ) -> list[pl.Expr]:
        """Return one expression per model and metric, named `mae`, or `mae_xgb` for a list.

        A selector gives one expression, which Polars expands to an output per model and metric.
        """
        resolved = resolve_metrics(metrics)
        if isinstance(predicted, Mapping):
            return self._build_model_expressions(predicted, resolved, options)
        if not isinstance(predicted, list | tuple) and not _is_selection(predicted):
            return self._build_expressions(predicted, resolved, options)
        models = list(predicted) if isinstance(predicted, list | tuple) else [predicted]
        if any(map(_is_selection, models)):
            return [self._build_selection_expression(models, resolved, options)]
        return self._build_model_expressions(_name_models(models), resolved, options)

    def _build_selection_expression(
        self, models: Sequence[Input], metrics: Mapping[str, Metric], options: ExpressionOptions
    ) -> pl.Expr:
        """Build the expressions when Polars plans the query, which is when it knows the columns."""
        inputs = [_to_expression("predicted", model) for model in models]
        are_columns = all(model.meta.is_column_selection() for model in inputs)
        self._build_expressions(self._actual, metrics, options)  # raises for an invalid option now

        def build_scores(fields: pl.Expr, dtype: Any) -> pl.Expr:
            names = [field.name for field in dtype.fields]
            named = {name: name if are_columns else fields.struct.field(name) for name in names}
            return pl.struct(self._build_model_expressions(named, metrics, options))

        return pl.struct(inputs).pipe_with_dtype(build_scores).struct.unnest()

    def _build_model_expressions(
        self, models: Mapping[str, Input], metrics: Mapping[str, Metric], options: ExpressionOptions
    ) -> list[pl.Expr]:
        if not models:
            raise ValueError("predicted is empty; pass at least one model")
        if any(map(_is_selection, models.values())):
            raise ValueError("each value of the dict predicted must be one column, not a selector")
        return [
            expression.alias(f"{expression.meta.output_name()}_{model_name}")
            for model_name, model in models.items()
            for expression in self._build_expressions(model, metrics, options)
        ]

    def _build_expressions(
        self, predicted: Input, metrics: Mapping[str, Metric], options: ExpressionOptions
    ) -> list[pl.Expr]:
        weight = options.get("weight")
        order_by = options.get("order_by")
        series = options.get("series")
        series_keys = [_to_expression("series", key) for key in split_keys(series)]
        placeholders = {
            "weight": None if weight is None else _WEIGHT,
            "order_by": None if order_by is None else _ORDER_BY,
            "series": None if series is None else (),
        }
        # A name is kept, because it replaces `{predicted}` in the options of a metric.
        model = predicted if isinstance(predicted, str) else _PREDICTED
        formulas, columns = _plan_formulas(
            tuple(metrics.items()), model, **{**options, **placeholders}
        )
        arguments = {
            _ACTUAL: self._actual,
            _PREDICTED: predicted,
            _WEIGHT: weight,
            _ORDER_BY: order_by,
        }
        inputs = _InputResolver(arguments, options.get("step")).resolve_columns(columns)
        time = None if order_by is None else _to_expression("order_by", order_by)
        expressions = to_polars_expressions(formulas, inputs, series_keys, time)
        return [
            expression.alias(name) for name, expression in zip(metrics, expressions, strict=True)
        ]

    def _score_metric(
        self, metric: Metric, predicted: Models, **options: Unpack[ExpressionOptions]
    ) -> pl.Expr:
        expressions = self.evaluate(predicted, metrics=metric, **options)
        if len(expressions) == 1:
            return expressions[0]
        return pl.struct(expressions).struct.unnest()

    def _compute_row_column(self, column: RowColumn, predicted: Input) -> pl.Expr:
        formula = column.bind_expression(Binding(_ACTUAL, _PREDICTED, rounding=_ROUNDING_MARGIN))
        resolver = _InputResolver({_ACTUAL: self._actual, _PREDICTED: predicted})
        inputs = resolver.resolve_columns(find_column_names([formula]))
        [expression] = to_polars_expressions([formula], inputs)
        if column.is_condition:
            expression = expression.cast(pl.Boolean)
        return expression.alias(column.name)


@lru_cache(maxsize=256, typed=True)
def _plan_formulas(
    metrics: tuple[tuple[str, Metric], ...], model: Hashable, /, **options: Any
) -> tuple[list[Formula], list[Hashable]]:
    """Return the planned formula of each metric, and the columns that the formulas read."""
    require_point_metrics(dict(metrics))
    query = QuerySpec(_ACTUAL, model, dict(metrics), **options)
    binding = replace(query.bindings[0], rounding=_ROUNDING_MARGIN)
    formulas = list(bind_plan(query.plan, binding).named_outputs.values.values())
    return formulas, find_column_names(formulas)


class _InputResolver(NamedTuple):
    """Maps the columns of planned formulas to expressions. `arguments` is by placeholder."""

    arguments: Mapping[DerivedName, object]
    step: object = None

    def resolve_columns(self, names: Iterable[Hashable]) -> dict[Formula, pl.Expr]:
        """Return a Float64 expression for the formula node of each column."""
        return {make_column_node(name): self._resolve_float_column(name) for name in names}

    def _resolve_float_column(self, name: Hashable) -> pl.Expr:
        if name == _ROUNDING_MARGIN:
            return _select_rounding_margin(
                self._resolve_column(_ACTUAL), self._resolve_column(_PREDICTED)
            )
        # Multiplication widens any numeric type and raises for text, which a cast would parse.
        return self._resolve_column(name) * POLARS_DIALECT.literal(1)

    def _resolve_column(self, name: Hashable) -> pl.Expr:
        if isinstance(name, TimeRemainder):
            return _to_time_remainders(self._resolve_column(name.column))
        if isinstance(name, TimeColumn):
            return _to_time_numbers(self._resolve_column(name.column), name.unit, self.step)
        if isinstance(name, DerivedName):
            return _to_expression(name.label, self.arguments[name])
        return _to_expression("a column option", name)


def _to_expression(parameter: Hashable, argument: object) -> pl.Expr:
    if isinstance(argument, pl.Expr):
        return argument
    if isinstance(argument, str):
        return pl.col(argument)
    if isinstance(argument, pl.Series):
        return pl.lit(argument)
    raise TypeError(
        f"{parameter} must be a column name or an expression, not {format_value(argument)}"
    )


def _is_selection(model: object) -> bool:
    return isinstance(model, pl.Expr) and model.meta.has_multiple_outputs()


def _name_models(models: Sequence[Input]) -> Mapping[str, Input]:
    names = [
        model if isinstance(model, str) else _to_expression("predicted", model).meta.output_name()
        for model in models
    ]
    require_distinct(list(names), "predicted has two models named {}; pass a dict to name them")
    return dict(zip(names, models, strict=True))


def _select_rounding_margin(actual: pl.Expr, predicted: pl.Expr) -> pl.Expr:
    """Select the tolerance margin by dtype. Polars folds it to a constant during planning."""
    actual_dtype = pl.dtype_of(actual)
    predicted_dtype = pl.dtype_of(predicted)
    margin = _FLOAT64_MARGIN
    for selector, narrow_margin in _NARROW_FLOAT_MARGINS:
        is_narrow = actual_dtype.matches(selector) | predicted_dtype.matches(selector)
        margin = POLARS_DIALECT.when(is_narrow, narrow_margin, margin)
    return margin


def _to_time_numbers(time: pl.Expr, unit: str, step: object) -> pl.Expr:
    """Convert `time` to numbers in `unit`. Its dtype is unknown unless `step` is a duration."""
    if unit == "month":
        return time.dt.year().cast(pl.Int64) * 12 + time.dt.month()
    if unit == "day":
        return time.dt.date().to_physical()
    if isinstance(step, str) and step != "row":
        return time.dt.epoch("us")
    is_categorical = pl.dtype_of(time).matches(pl.selectors.by_dtype(pl.Categorical))
    physical = time.to_physical().cast(pl.Float64)
    return pl.when(is_categorical).then(time.rank("dense")).otherwise(physical)


def _to_time_remainders(time: pl.Expr) -> pl.Expr:
    """Return the rounding error of the physical integers of `time` in float64."""
    integers = time.to_physical().cast(pl.Int128, strict=False)
    return (integers - integers.cast(pl.Float64).cast(pl.Int128, strict=False)).fill_null(0)


add_generated_methods(
    ExpressionAccessor, ExpressionMetrics, EXPRESSION_OPTION_DEFAULTS, scope="expression"
)
