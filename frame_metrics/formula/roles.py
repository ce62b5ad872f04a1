"""Roles, which are placeholders for columns, and bindings, which map roles to a model's columns.

A formula over roles contains none of the caller's column names, so all models share one plan.
"""

import math
import operator
import sys
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from frame_metrics.formula.graph import (
    Formula,
    apply_operation,
    make_node,
    rewrite_nodes,
    to_numeric,
    walk_nodes,
    where,
)
from frame_metrics.formula.operations import Op

type TimeUnit = Literal["instant", "hour", "day", "month"]

# Folding these on constants adds the rounding margin to a tolerance once, instead of once per row.
_CONSTANT_FOLDS = frozendict({Op.ADD: operator.add, Op.MUL: operator.mul})

MAX_EXACT_INTEGER = 2.0**53  # in float64
# Within this many steps of the origin, the rounding error of a time is below 1e-6 of a step.
_MAX_PRECISE_STEP_COUNT = 2.0**32


class Role(NamedTuple):
    """A placeholder for a column.

    Attributes:
        kind: "actual", "predicted", "weight" and "cutoff" are the columns of those arguments.
            "clock" is the `order_by` column as a number; `name` is its `TimeUnit`.
            "required" is the column `name`; a row where it is missing is excluded.
            "attribute" is the column `name`; a missing value makes the metric undefined.
            "carried" is the auxiliary aggregate `name` of a pre-aggregated row's source rows.
        name: The parameter of `kind`, or None.
        of_baseline: Whether to read the baseline's column instead of the model's.
    """

    kind: Literal[
        "actual", "predicted", "weight", "clock", "cutoff", "required", "attribute", "carried"
    ]
    name: Hashable = None
    of_baseline: bool = False


@dataclass(frozen=True)
class TimeColumn:
    """The name of a virtual column: the times in `column` as numbers. Every backend provides it.

    The unit "instant" is microseconds since 1970 in UTC or, for a numeric column, its own values.
    The other units count whole hours, days or months since 1970 in local time.
    """

    column: Hashable
    unit: TimeUnit


class TimeRemainder(TimeColumn):
    """The name of a virtual column: each time minus its "instant", which is a float64.

    It is the fraction of a microsecond, or the rounding error of an integer above 2**53.
    """


def make_role_node(role: Role) -> Formula:
    """Return the row expression for the column that will be bound to `role`."""
    return make_node(Op.ROLE, value=role)


def make_column_node(name: Hashable) -> Formula:
    """Return the row expression for the column `name`."""
    # Nodes are shared between calls, so a NumPy scalar would show in the errors of later calls.
    return make_node(
        Op.COLUMN, value=name.item() if isinstance(name, np.str_ | np.number) else name
    )


ACTUAL = make_role_node(Role("actual"))
PREDICTED = make_role_node(Role("predicted"))
WEIGHT = make_role_node(Role("weight"))
TIME = make_role_node(Role("clock", "instant"))


def find_role_nodes(formulas: Iterable[Formula]) -> list[Formula]:
    """Return the distinct role nodes in `formulas`, in order of first use."""
    return [node for node in walk_nodes(formulas) if node.op is Op.ROLE]


def find_column_names(formulas: Iterable[Formula]) -> list[Hashable]:
    """Return the distinct names of the columns that bound formulas read, in order of first use."""
    return [node.value for node in walk_nodes(formulas) if node.op is Op.COLUMN]


def subtract_times(left: TimeColumn, right: TimeColumn) -> Formula:
    """Return the row expression for the difference of two times, at their full precision."""
    difference = make_column_node(left) - make_column_node(right)
    if left.unit != "instant":
        return difference
    return difference + (make_remainder_node(left) - make_remainder_node(right))


def make_remainder_node(time: TimeColumn) -> Formula:
    return make_column_node(TimeRemainder(time.column, time.unit))


def _restore_time_precision(node: Formula) -> Formula:
    """Add the remainder to a time delta, or to a time that is divided by a step.

    This applies to bound formulas, because a history identifies its state by those over roles.
    """
    time = node.left
    if time.op is not Op.COLUMN or type(time.value) is not TimeColumn:
        return node
    if time.value.unit != "instant":
        return node
    remainder = make_remainder_node(time.value)
    if node.op is Op.SUB and node.right.op is Op.LAG and node.right.term is time:
        return node + (remainder - make_node(Op.LAG, remainder, value=node.right.value))
    if node.op is Op.DIV and node.right.op is Op.CONSTANT:
        return _reduce_large_time(time, remainder, step=node.right.value) / node.right
    return node


def _reduce_large_time(time: Formula, remainder: Formula, step: float) -> Formula:
    """Reduce a time that is too large for `step` modulo a power of two, which is exact.

    In a series that crosses a multiple of the modulus, the result decreases. That is counted as
    two times in one step, so the series is not scored.
    """
    precise_range = step * _MAX_PRECISE_STEP_COUNT
    if precise_range >= 2.0**63:
        return time
    modulus = max(MAX_EXACT_INTEGER / 2, 2.0 ** math.ceil(math.log2(precise_range)))
    reduced = time - apply_operation(Op.FLOOR, time / modulus) * modulus + remainder
    return where(abs(time) >= max(modulus, MAX_EXACT_INTEGER), reduced, time)


def with_baseline_roles(formula: Formula, pivoted_columns: Collection[Hashable] = ()) -> Formula:
    """Return `formula` with the baseline's model-specific roles and rounding margin."""

    def replace_role(node: Formula) -> Formula:
        if node.op is Op.ROLE and is_model_specific(node.value, pivoted_columns):
            return make_role_node(node.value._replace(of_baseline=True))
        if node.op is Op.ROUNDING:
            return make_node(Op.ROUNDING, value="baseline")
        return node

    return rewrite_nodes([formula], replace_role)[0]


def is_model_specific(role: Role, pivoted_columns: Collection[Hashable] = ()) -> bool:
    """Return whether each model has its own column for `role`."""
    is_template = isinstance(role.name, str) and "{predicted}" in role.name
    return role.kind == "predicted" or is_template or role.name in pivoted_columns


def format_pivoted_name(column: Hashable, model: Hashable) -> str:
    """Return the name of `model`'s copy of `column` after a long frame is pivoted."""
    return f"{column} of {model}"


def compute_rounding_margin(epsilon: float = 0) -> float:
    """Return the relative margin of a tolerance, for columns with machine epsilon `epsilon`."""
    return max(4 * sys.float_info.epsilon, 2 * epsilon)


_FLOAT64_MARGIN = compute_rounding_margin()


@dataclass(frozen=True)
class Binding:
    """The column of each role, for one model. It is a cache key, so it holds no formula.

    Attributes:
        rounding: The rounding margin of a tolerance, or the name of the column that holds it.
        pivoted_columns: The columns of a long frame that were pivoted to one column per model.
        is_pre_aggregated: Whether the rows are totals, computed for `sum_to`.
        baseline_rounding: The rounding margin of the baseline's tolerance.
    """

    actual: Hashable
    predicted: Hashable
    weight: Hashable = None
    baseline: Hashable = None
    order_by: Hashable = None
    cutoff: Hashable = None
    rounding: float | Hashable = _FLOAT64_MARGIN
    pivoted_columns: frozenset[Hashable] = frozenset()
    is_pre_aggregated: bool = False
    baseline_rounding: float = _FLOAT64_MARGIN

    def get_column(self, role: Role) -> Hashable:
        """Return the name of the column that is bound to `role`."""
        column = self._get_source_column(role)
        if self.is_pre_aggregated and role.kind in (
            "predicted",
            "required",
            "attribute",
            "carried",
        ):
            # These totals differ by model, because they exclude that model's incomplete rows.
            return f"{column} summed for {self.predicted}"
        return column

    def bind_formulas(self, formulas: Iterable[Formula]) -> list[Formula]:
        """Replace each role in `formulas` by its column, and the rounding margin by its value."""
        return rewrite_nodes(formulas, self._bind_node)

    def _get_source_column(self, role: Role) -> Hashable:
        """Return the name of the column of `role` before pre-aggregation."""
        model = self.baseline if role.of_baseline else self.predicted
        match role:
            case Role("actual"):
                return self.actual
            case Role("weight"):
                return self.weight
            case Role("cutoff"):
                return TimeColumn(self.cutoff, "instant")
            case Role("predicted"):
                return model
            case Role("clock", "instant" | "hour" | "day" | "month" as unit):
                return TimeColumn(self.order_by, unit)
            case Role(name=name) if name in self.pivoted_columns:
                return format_pivoted_name(name, model)
            case Role(name=str(template)):
                return template.replace("{predicted}", str(model))
        return role.name

    def _bind_node(self, node: Formula) -> Formula:
        if node.op is Op.ROLE:
            return make_column_node(self.get_column(node.value))
        if node.op in _CONSTANT_FOLDS and node.left.op is node.right.op is Op.CONSTANT:
            return to_numeric(_CONSTANT_FOLDS[node.op](node.left.value, node.right.value))
        if node.op in (Op.SUB, Op.DIV):
            return _restore_time_precision(node)
        if node.op is Op.ROUNDING:
            if node.value == "baseline":
                return to_numeric(self.baseline_rounding)
            if isinstance(self.rounding, float):
                return to_numeric(self.rounding)
            return make_column_node(self.rounding)
        return node
