"""Renders docs/api.md from the signatures and docstrings of the public API."""

import inspect
import re
from annotationlib import Format
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple, TypeAliasType

import frame_metrics as fm
from frame_metrics.api.arrays import ARRAY_OPTION_DEFAULTS
from frame_metrics.api.expression import EXPRESSION_OPTION_DEFAULTS, ExpressionAccessor
from frame_metrics.api.frame import FrameAccessor
from frame_metrics.api.plots import PlotAccessor
from frame_metrics.api.series import SeriesAccessor
from frame_metrics.planning.query import OPTION_DEFAULTS
from frame_metrics.rendering.table import Table
from tests.generate.common import BUILT_IN_DEFINITIONS, NOTICE, format_options, join_lines

_MAX_SIGNATURE_WIDTH = 100
_INPUT_NAMES = ("actual", "predicted")

_INTRODUCTION = f"""<!-- {NOTICE} -->
# API reference

Every public function, class and method, with its parameters. `fm` is `frame_metrics`. `help()`
shows the same descriptions. For an introduction, see [Scoring](usage.md).

- [Metrics](#metrics): [common options](#common-options), [metric options](#metric-options)
- Accessors: [frames](#frame-accessor), [plots](#plots), [Series](#series-accessor),
  [expressions](#expression-accessor)
- [Functions](#functions), [classes](#classes) and [formula functions](#formula-functions)
- The command: `frame-metrics report --help`, and [its page](command.md)
"""

_METRICS_INTRODUCTION = """## Metrics

Each metric can be called in these forms. The [metric reference](metrics.md) has the formulas.

```python
df.regmetrics.mase(actual, predicted, **metric_options, **options)
y.regmetrics.mase(predicted, **metric_options, **options)  # a Series of actuals
pl.col("y").regmetrics.mase(predicted, **metric_options, **options)
fm.metrics.mase(actual, predicted, **metric_options, **options)  # arrays
fm.metrics.mase(**metric_options)  # returns an fm.Metric
```
"""

# The members that users call on each class. Any other member is internal to the package.
_PUBLIC_MEMBERS = {
    "Check": ["parse"],
    "History": [
        "add",
        "evaluate",
        "explain",
        "report",
        "restore",
        "list_versions",
        "acknowledge",
        "unacknowledge",
        "list_acknowledgements",
        "rename",
        "prune",
    ],
    "Report": [
        "table",
        "passed",
        "verdict",
        "failures",
        "warnings",
        "html",
        "raise_for_checks",
        "flat",
        "to_json",
        "write",
    ],
}
_TABLE_METHODS = ["to_latex", "to_docx", "to_html", "to_markdown"]
_USER_CONSTRUCTED_CLASSES = ("Check", "History")


def render_api_reference():
    return join_lines(
        [
            _INTRODUCTION,
            *_render_metrics(),
            *_render_accessor("Frame accessor", "df.regmetrics", FrameAccessor, OPTION_DEFAULTS),
            *_render_accessor("Plots", "df.regmetrics.plot", PlotAccessor, OPTION_DEFAULTS),
            *_render_accessor("Series accessor", "y.regmetrics", SeriesAccessor, {}),
            *_render_accessor(
                "Expression accessor",
                "expr.regmetrics",
                ExpressionAccessor,
                EXPRESSION_OPTION_DEFAULTS,
            ),
            *_render_functions(),
            *_render_classes(),
            *_render_formula_functions(),
        ]
    )


class Docstring(NamedTuple):
    description: str
    parameters: dict[str, str]


def parse_docstring(member):
    """Split the docstring of `member` into its parameters or attributes, and the remaining text."""
    text = (inspect.getdoc(member) or "") + "\n"
    section = re.search(r"^(?:Args|Parameters|Attributes):\n((?:    .+\n)+)", text, re.MULTILINE)
    if section is None:
        return Docstring(text.strip(), {})
    entries = re.findall(r"^    (\w+): (.+\n(?:        .+\n)*)", section[1], re.MULTILINE)
    parameters = {name: " ".join(description.split()) for name, description in entries}
    return Docstring(text.replace(section[0], "").strip(), parameters)


def _render_table(header, rows):
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for row in rows:
        cells = [cell.replace("|", "\\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return [*lines, ""]


def _render_metrics():
    common = parse_docstring(FrameAccessor.mae).parameters
    input_rows = [[f"`{name}`", common[name]] for name in _INPUT_NAMES]
    common_rows = [
        [f"`{name}`", f"`{default!r}`", common[name]]
        for name, default in ARRAY_OPTION_DEFAULTS.items()
    ]
    expression_options = ", ".join(f"`{name}`" for name in EXPRESSION_OPTION_DEFAULTS)

    descriptions = defaultdict(dict)
    names_by_options = defaultdict(list)
    for definition in BUILT_IN_DEFINITIONS:
        link = f"[{definition.name}](metrics.md#{definition.name})"
        names_by_options[format_options(definition)].append(link)
        documented = parse_docstring(getattr(FrameAccessor, definition.name)).parameters
        for name in definition.parameters:
            descriptions[name].setdefault(documented[name], definition.name)
    signature_rows = [
        [", ".join(links), f"`{options}`" if options else "None"]
        for options, links in names_by_options.items()
    ]
    option_rows = [
        [f"`{name}`" if index == 0 else f"`{name}` of `{metric_name}`", description]
        for name in sorted(descriptions)
        for index, (description, metric_name) in enumerate(descriptions[name].items())
    ]
    return [
        _METRICS_INTRODUCTION,
        *_render_table(["Parameter", "Description"], input_rows),
        "### Common options\n",
        "On arrays and Series, an option that names a column takes the column's values.",
        "In the methods below, `**options` excludes `by` and `multi_output`.",
        f"Expressions take only {expression_options}.\n",
        *_render_table(["Option", "Default", "Description"], common_rows),
        "### Metric options\n",
        *_render_table(["Metrics", "Options"], signature_rows),
        *_render_table(["Option", "Description"], option_rows),
    ]


def _get_parameters(function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]


def _format_signature(name, parameters):
    signature = inspect.Signature(parameters).format(max_width=_MAX_SIGNATURE_WIDTH - len(name))
    return f"{name}{signature}"


def _render_member(name, member, *, level=3, common_options=()):
    """Render a function or property. `common_options` are abbreviated as `**options`."""
    docstring = parse_docstring(member)
    assert docstring.description, f"{name} is public and has no docstring"
    heading = f"{'#' * level} `{name}`\n"
    if isinstance(member, property | cached_property):
        return [heading, f"{docstring.description}\n"]

    all_parameters = _get_parameters(member)
    parameters = [item for item in all_parameters if item.name not in common_options]
    rows = [
        [f"`{parameter.name}`", docstring.parameters[parameter.name]]
        for parameter in parameters
        if parameter.name in docstring.parameters and parameter.name not in _INPUT_NAMES
    ]
    if len(parameters) < len(all_parameters):
        parameters.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
    signature = _format_signature(name, parameters)
    lines = [heading, f"```python\n{signature}\n```\n", f"{docstring.description}\n"]
    if rows:
        lines += _render_table(["Parameter", "Description"], rows)
    return lines


def _render_accessor(title, prefix, accessor_class, common_options):
    lines = [f"## {title}\n", f"{parse_docstring(accessor_class).description}\n"]
    lines.append("The inputs are passed as for a [metric](#metrics).")
    if common_options:
        lines.append("`**options` stands for the [common options](#common-options).")
    lines.append("")
    for name, member in vars(accessor_class).items():
        if not name.startswith("_"):
            lines += _render_member(f"{prefix}.{name}", member, common_options=common_options)
    return lines


def _render_functions():
    lines = ["## Functions\n"]
    for name in fm.__all__:
        if inspect.isroutine(member := getattr(fm, name)):
            lines += _render_member(f"fm.{name}", member)
    return lines


def _render_classes():
    lines = ["## Classes\n"]
    for name in fm.__all__:
        public_class = getattr(fm, name)
        if not inspect.isclass(public_class):
            continue
        if name in _USER_CONSTRUCTED_CLASSES:
            lines += _render_member(f"fm.{name}", public_class)
        else:
            lines += [f"### `fm.{name}`\n", f"{parse_docstring(public_class).description}\n"]
        for member_name in _PUBLIC_MEMBERS.get(name, []):
            member = getattr(public_class, member_name)
            lines += _render_member(f"{name}.{member_name}", member, level=4)

    lines += ["### `Table`\n", "The result of `df.regmetrics.table`.\n"]
    for method_name in _TABLE_METHODS:
        lines += _render_member(f"Table.{method_name}", getattr(Table, method_name), level=4)
    return lines


def _render_formula_functions():
    rows = []
    constants = []
    for name in fm.formula.__all__:
        member = getattr(fm.formula, name)
        if isinstance(member, fm.Formula):
            constants.append(f"`{name}`")
        elif inspect.isfunction(member):
            signature = f"{name}{inspect.Signature(_get_parameters(member))}"
            rows.append([f"`{signature}`", " ".join(inspect.getdoc(member).split())])
    option_types = [
        f"`{name}`"
        for name, member in vars(fm.options).items()
        if isinstance(member, TypeAliasType) and not name.startswith("_")
    ]
    return [
        "## Formula functions\n",
        "Custom metrics are written with these names from `fm.formula`.",
        f"The row expressions are {', '.join(constants)}.\n",
        *_render_table(["Function", "Description"], rows),
        "Annotate an option with one of these types from `fm.options` to validate its values:",
        f"{', '.join(option_types)}.",
    ]
