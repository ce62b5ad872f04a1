"""Renders the type stubs of the methods and functions that are created at run time.

Metrics with the same options share one callable class, whose overloads give the result type for
each shape of the arguments.
"""

import inspect
from annotationlib import Format, get_annotations
from typing import NamedTuple

from frame_metrics.api.expression import EXPRESSION_OPTION_DEFAULTS
from frame_metrics.api.frame import FrameAccessor
from frame_metrics.api.row_columns import ROW_FUNCTIONS
from frame_metrics.evaluation.inputs import COLUMN_OPTIONS
from frame_metrics.options import parse_annotation
from frame_metrics.planning.query import QueryOptions
from tests.generate.common import BUILT_IN_DEFINITIONS, NOTICE, join_lines

_HEADER = f"""# {NOTICE}
# fmt: off
# ruff: noqa: E501
# mypy: disable-error-code="overload-overlap, overload-cannot-match"
from collections.abc import Hashable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
import pandas as pd
import polars as pl

from frame_metrics.api.expression import Input, Models
from frame_metrics.backends.column_values import Values
from frame_metrics.evaluation.inputs import Inputs
from frame_metrics.formula.row_expressions import RelativeTo
from frame_metrics.metrics.registry import Metric, MetricDefinition
from frame_metrics.planning.aggregation import Engine
from frame_metrics.planning.column_names import Columns
from frame_metrics.planning.query import KeepOrDrop, Missing

type _Vector = pd.Series[Any] | pl.Series | np.ndarray[tuple[int], Any] | Sequence[float]
type _OneColumn = str | int | pl.Expr | _Vector
type _Raw = Literal["raw_values"]
type _Mean = Literal["mean"] | Sequence[float]
"""

_RESULT_TYPES = "Scalar, ByKey, ByModel, Table"


class _Overload(NamedTuple):
    predicted: str
    keywords: str
    result: str


_FRAME_OVERLOADS = [
    _Overload("pl.selectors.Selector", "by: None = ..., multi_output: _Raw = ...", "ByModel"),
    _Overload("pl.selectors.Selector", "by: object, multi_output: _Raw = ...", "Table"),
    _Overload("_OneColumn", "by: None = ..., multi_output: _Raw | _Mean = ...", "Scalar"),
    _Overload("_OneColumn", "by: object, multi_output: _Raw | _Mean = ...", "ByKey"),
    _Overload("Inputs", "by: None = ..., multi_output: _Mean", "Scalar"),
    _Overload("Inputs", "by: object, multi_output: _Mean", "ByKey"),
    _Overload("Inputs", "by: None = ..., multi_output: _Raw = ...", "ByModel"),
    _Overload("Inputs", "by: object, multi_output: _Raw = ...", "Table"),
]
# On arrays, any result but a float has the library of the actual, which is not modelled.
_ARRAY_OVERLOADS = [
    _Overload("_Vector", "by: None = ...", "float"),
    _Overload("Values", "by: None = ..., multi_output: _Mean", "float"),
    _Overload("Values", "by: object = ..., multi_output: _Raw | _Mean = ...", "Any"),
]


def _format_option_parameters(definition, *, takes_values=False):
    """Return the annotated options of a metric. With `takes_values`, columns are arrays."""
    parameters = []
    for name, parameter in definition.parameters.items():
        option_type = parse_annotation(definition.option_types[name])
        hint = inspect.formatannotation(option_type.base_type)
        hint = hint.replace("collections.abc.", "").replace("'", '"')
        if option_type.allows_none:
            hint += " | None"
        if takes_values and definition.is_column_option(name):
            hint = "Values | None"
        default = "" if parameter.default is parameter.empty else " = ..."
        parameters.append(f"{name}: {hint}{default}")
    return tuple(parameters)


def _group_by_options():
    """Return, by metric name, the first metric that has the same options."""
    representatives = {}
    return {
        definition.name: representatives.setdefault(
            _format_option_parameters(definition), definition
        )
        for definition in BUILT_IN_DEFINITIONS
    }


def _format_class_name(prefix, representative):
    return prefix + representative.name.title().replace("_", "")


def _format_method(name, inputs, keywords, result, options_type=None):
    parameters = ["self", *inputs]
    if keywords:
        parameters += ["*", *keywords]
    if options_type is not None:
        parameters.append(f"**options: Unpack[{options_type}]")
    return f"    def {name}({', '.join(parameters)}) -> {result}: ..."


def _render_call_overloads(overloads, leading_inputs, options, options_type):
    lines = []
    for predicted, keywords, result in overloads:
        inputs = [*leading_inputs, f"predicted: {predicted}"]
        method = _format_method("__call__", inputs, [*options, keywords], result, options_type)
        lines += ["    @overload", method]
    return lines


def _render_row_methods(inputs, result):
    lines = []
    for function in ROW_FUNCTIONS:
        keywords = [
            f"{name}: {hint.removeprefix('row_expressions.')} = ..."
            for name, hint in get_annotations(function, format=Format.STRING).items()
            if name != "return"
        ]
        lines.append(_format_method(function.__name__, inputs, keywords, result))
    return lines


def _render_option_dicts():
    frame_options = get_annotations(QueryOptions, format=Format.STRING)
    frame_options |= {"train": "object", "weight": "Inputs"}

    array_options = {
        name: "object" if name in COLUMN_OPTIONS else hint for name, hint in frame_options.items()
    }
    evaluate_hints = get_annotations(inspect.unwrap(FrameAccessor.evaluate), format=Format.STRING)
    evaluate_options = {
        name: "object" if name in COLUMN_OPTIONS else hint
        for name, hint in evaluate_hints.items()
        if name not in ("actual", "predicted", "metrics", "options", "return")
    }

    expression_options = {name: frame_options[name] for name in EXPRESSION_OPTION_DEFAULTS}
    expression_options |= {
        "weight": "Input | None",
        "order_by": "Input | None",
        "series": "Input | Sequence[Input] | None",
    }

    lines = []
    for class_name, hints in {
        "CommonOptions": frame_options,
        "_ArrayMetricOptions": array_options,
        "ArrayOptions": array_options | evaluate_options,
        "ExpressionOptions": expression_options,
    }.items():
        lines.append(f"class {class_name}(TypedDict, total=False):")
        lines += [f"    {name}: {hint}" for name, hint in hints.items()]
        lines.append("")
    return lines


def _render_callable_classes(representative):
    """Render the types of a metric as a frame method, a Series method and a function."""
    options = _format_option_parameters(representative)
    array_options = _format_option_parameters(representative, takes_values=True)
    return [
        f"class {_format_class_name('_FrameLike', representative)}[{_RESULT_TYPES}]:",
        *_render_call_overloads(_FRAME_OVERLOADS, ["actual: Inputs"], options, "CommonOptions"),
        "",
        f"class {_format_class_name('_SeriesLike', representative)}:",
        *_render_call_overloads(_ARRAY_OVERLOADS, [], array_options, "_ArrayMetricOptions"),
        "",
        f"class {_format_class_name('FunctionLike', representative)}(MetricDefinition[...]):",
        "    @overload  # type: ignore[override]",
        _format_method("__call__", [], options, "Metric"),
        *_render_call_overloads(
            _ARRAY_OVERLOADS, ["actual: Values"], array_options, "_ArrayMetricOptions"
        ),
        "",
    ]


def render_accessor_stub():
    representatives = _group_by_options()
    lines = [_HEADER, *_render_option_dicts()]
    for representative in dict.fromkeys(representatives.values()):
        lines += _render_callable_classes(representative)

    lines.append(f"class FrameMetrics[{_RESULT_TYPES}]:")
    for name, representative in representatives.items():
        class_name = _format_class_name("_FrameLike", representative)
        lines.append(f"    {name}: {class_name}[{_RESULT_TYPES}]")
    lines += _render_row_methods(["actual: Inputs", "predicted: Inputs"], "Any")

    lines.append("\nclass SeriesMetrics[Table]:")
    for name, representative in representatives.items():
        lines.append(f"    {name}: {_format_class_name('_SeriesLike', representative)}")
    lines += _render_row_methods(["predicted: Values"], "Any")

    lines.append("\nclass ExpressionMetrics:")
    lines += _render_row_methods(["predicted: Input"], "pl.Expr")
    for definition in BUILT_IN_DEFINITIONS:
        options = _format_option_parameters(definition)
        lines.append(
            _format_method(
                definition.name, ["predicted: Models"], options, "pl.Expr", "ExpressionOptions"
            )
        )
    return join_lines(lines)


def render_metrics_stub():
    lines = [f"# {NOTICE}", "from frame_metrics.api import generated as _generated", ""]
    for name, representative in _group_by_options().items():
        lines.append(f"{name}: _generated.{_format_class_name('FunctionLike', representative)}")
    return join_lines(lines)
