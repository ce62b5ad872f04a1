"""Decomposes mergeable metrics to columns that can be rolled up, and expressions over them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import narwhals.stable.v2 as nw

from frame_metrics.engines.expression.lowering import Lowering
from frame_metrics.engines.expression.sql_dialect import SqlDialect
from frame_metrics.formula.graph import (
    UNDEFINED,
    Formula,
    make_node,
    substitute_nodes,
    where,
)
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import make_column_node
from frame_metrics.planning.plan import Plan, find_reductions

type Merge = Literal["sum", "min", "max"]

_MERGES: Mapping[Op, Merge] = frozendict({Op.SUM: "sum", Op.MIN: "min", Op.MAX: "max"})
# Rolling up a co-moment subtracts squared means. Below this ratio of the range of the values to
# their magnitude, that would lose more than half of the digits.
_MIN_RELATIVE_RANGE = 1e-4


@dataclass(frozen=True, eq=False)
class Component:
    """An aggregate of a segment, and the function that merges it across segments."""

    formula: Formula
    merge: Merge


@dataclass(frozen=True, eq=False)
class Decomposition:
    """The components by column name, and each output as a formula over the merged columns."""

    components: dict[str, Component]
    outputs: dict[str, Formula]

    def lower_outputs(self, dialect: SqlDialect) -> dict[str, nw.Expr]:
        """Return each output as one aggregate expression over the columns, with null for NaN."""
        inputs = {
            make_column_node(name): getattr(nw.col(name), component.merge)()
            for name, component in self.components.items()
        }
        lowering = Lowering(dialect, inputs)
        return {name: dialect.nan_to_null(lowering(value)) for name, value in self.outputs.items()}


def decompose_plan(plan: Plan, value_names: Sequence[str]) -> Decomposition:
    """Decompose a mergeable plan. A column is named after the first output that reads it."""
    counts = plan.named_outputs.counts
    components = {"n": Component(counts.used, "sum"), "n_missing": Component(counts.missing, "sum")}
    column_names = {component.formula: name for name, component in components.items()}
    column_counts: Counter[str] = Counter()

    def add_column(prefix: str, formula: Formula, merge: Merge) -> Formula:
        if formula not in column_names:
            column_counts[prefix] += 1
            column_names[formula] = f"{prefix}_{merge}_{column_counts[prefix]}"
            components[column_names[formula]] = Component(formula, merge)
        return make_column_node(column_names[formula])

    outputs = {}
    for name in value_names:
        value = plan.named_outputs.values[name]
        merged = {
            reduction: _merge_comoment(reduction, partial(add_column, name))
            if reduction.op is Op.COMOMENT
            else add_column(name, reduction, _MERGES[reduction.op])
            for reduction in find_reductions([value])
        }
        [outputs[name]] = substitute_nodes([value], merged)
    return Decomposition(components, outputs)


def _merge_comoment(comoment: Formula, add_column: Callable[[Formula, Merge], Formula]) -> Formula:
    """Return the co-moment of merged segments: that within them plus that between their means."""
    a, b, weight, row_filter = comoment.args
    total_weight = make_node(Op.SUM, weight, row_filter)
    total_a = make_node(Op.SUM, weight * a, row_filter)
    total_b = make_node(Op.SUM, weight * b, row_filter)
    products = where(total_weight > 0, comoment + total_a * total_b / total_weight, 0)
    merged_totals = add_column(total_a, "sum") * add_column(total_b, "sum")
    result = add_column(products, "sum") - merged_totals / add_column(total_weight, "sum")
    for term in dict.fromkeys([a, b]):
        minimum = add_column(make_node(Op.MIN, term, row_filter), "min")
        maximum = add_column(make_node(Op.MAX, term, row_filter), "max")
        is_accurate = maximum - minimum > _MIN_RELATIVE_RANGE * abs(maximum)
        result = where(is_accurate, result, where(maximum - minimum == 0, 0, UNDEFINED))
    return result
