"""Renders docs/metrics.md, docs/what-runs-where.md and docs/migration.md."""

import re
from collections import defaultdict
from importlib import import_module

from frame_metrics.engines.expression.sql_dialect import find_unsupported_operations
from frame_metrics.metrics.aliases import load_alias_tables
from frame_metrics.planning.aggregation import is_streamable
from frame_metrics.planning.query import QuerySpec
from tests.catalogue import ALL_METRICS
from tests.generate.common import (
    BUILT_IN_DEFINITIONS,
    FAMILIES,
    NOTICE,
    format_options,
    get_family_definitions,
    join_lines,
)

_REFERENCE_INTRODUCTION = f"""<!-- {NOTICE} -->
# Metric reference

In the formulas, y is the actual, p the prediction, e = p - y the error, and n the row count. Means
and sums are weighted if `weight` is given. Every metric is undefined for an empty input. The
[API reference](api.md#metric-options) describes each option. The examples use this frame:
"""

_SUPPORT_INTRODUCTION = f"""<!-- {NOTICE} -->
# What runs where

In-memory frames and Polars expressions support every metric, except that expressions take no
samples or quantiles in long form. `sample_crps` runs on pandas, Polars and LazyFrames.
[Larger data](larger-data.md) defines
the execution modes of the other backends.

| LazyFrame | Spark, DuckDB, Ibis | Dask | Metrics |
|---|---|---|---|"""

_MIGRATION_INTRODUCTION = f"""<!-- {NOTICE} -->
# Coming from another library

Each table lists the equivalent of every regression metric in one library. The tests compare the
rows of the Python libraries with the installed versions, and fail if a metric has no row. If you
request a metric by one of these names, the error message names the equivalent.

The notes omit the differences that apply to every metric:

- Results are fractions, never percentages, and the error is predicted minus actual.
- Incomplete rows are excluded and counted. A row outside a metric's domain is never skipped.
- An undefined result is NaN or null. No epsilon or substitute value is used.

See [the rules](rules.md) for details.
"""


def render_metric_reference():
    example_frame = re.search(">>> (df = .*)", BUILT_IN_DEFINITIONS[0].__doc__)[1]
    lines = [_REFERENCE_INTRODUCTION, f"```python\n{example_frame}\n```\n"]
    for family in FAMILIES:
        names = [definition.name for definition in get_family_definitions(family)]
        lines.append(f"- **{family}**: " + ", ".join(f"[{name}](#{name})" for name in names))
    for family in FAMILIES:
        description = import_module(f"frame_metrics.metrics.{family}").__doc__
        lines += [f"\n## {family.capitalize()} metrics\n", description]
        for definition in get_family_definitions(family):
            lines += _render_metric(definition)
    return join_lines(lines)


def _render_metric(definition):
    summary, fields, example = definition.description.split("\n\n")
    _frame_line, *example_lines = example.splitlines()
    lines = [f"\n### {definition.name}\n", f"{_escape_markdown(summary)}\n"]
    if definition.parameters:
        lines.append(f"- Options: `{format_options(definition)}`")
    lines += [f"- {_escape_markdown(field)}" for field in fields.splitlines()]
    return [*lines, "\n```pycon", *example_lines, "```"]


def _escape_markdown(text):
    return re.sub(r"([*|<])", r"\\\1", text)


def render_backend_support():
    names_by_modes = defaultdict(list)
    for name, metric in ALL_METRICS.items():
        query = QuerySpec("y", "p", {name: metric})
        modes = _get_lazy_mode(query), _get_sql_mode(query, metric), _get_dask_mode(query)
        names_by_modes[modes].append(f"`{name}`")
    rows = [
        f"| {' | '.join(modes)} | {', '.join(sorted(names))} |"
        for modes, names in sorted(names_by_modes.items())
    ]
    return join_lines([_SUPPORT_INTRODUCTION, *rows])


def _get_lazy_mode(query):
    if not is_streamable(query.plan):
        return "holds columns"
    return "streams" if query.plans[0].is_mergeable else "two passes"


def _get_sql_mode(query, metric):
    if find_unsupported_operations(metric.formula):
        return "not supported"
    return "needs `order_by`" if query.is_ordered else "yes"


def _get_dask_mode(query):
    if query.is_ordered:
        return "shuffles; needs `order_by`"
    return "merges" if query.plans[0].is_mergeable else "shuffles"


def render_migration_guide():
    lines = [_MIGRATION_INTRODUCTION]
    for source, (introduction, aliases) in load_alias_tables().items():
        heading = "In papers" if source == "papers" else source
        lines += [f"## {heading}\n", f"{introduction}\n", "| Name | Equivalent | Notes |"]
        lines.append("|---|---|---|")
        for names, equivalent, note in aliases:
            formatted_names = ", ".join(f"`{name}`" for name in names)
            lines.append(f"| {formatted_names} | {equivalent} | {note}".rstrip() + " |")
        lines.append("")
    return join_lines(lines)
