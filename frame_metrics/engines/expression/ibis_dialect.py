"""The SQL dialect for Ibis tables.

An unbound table can be compiled for any database, so each translation is valid on all supported
ones. It must not depend on whether NaN sorts above infinity or is unordered, on whether a domain
error raises, or on a native quantile, which several databases approximate.
"""

import datetime as dt
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, override

import ibis
import ibis.expr.operations as ops
import narwhals.stable.v2 as nw

from frame_metrics.engines.expression.rewrites.native_aggregates import SqlAggregates
from frame_metrics.engines.expression.sql_dialect import Relation, SqlDialect, to_relation
from frame_metrics.formula.graph import ONE, Formula, apply_operation, make_node, where
from frame_metrics.formula.operations import Op
from frame_metrics.planning.quantiles import build_inverted_cdf
from frame_metrics.planning.semantics import count_rows

LAYER_COLUMN = "layer"

# PostgreSQL and BigQuery raise for an exponential outside this range.
_MAX_EXPONENT = math.log(sys.float_info.max)
_MIN_EXPONENT = -745.0
# Every float64 of at least this magnitude is an integer.
_MIN_INTEGRAL_MAGNITUDE = 2.0**52


class _PortableAggregates(SqlAggregates):
    def __init__(self, has_stable_variance: bool) -> None:
        self._has_stable_variance = has_stable_variance

    @override
    def build_covariance(self, a: Formula, b: Formula, row_filter: Formula) -> Formula | None:
        return super().build_covariance(a, b, row_filter) if self._has_stable_variance else None

    @override
    def build_quantile(
        self, term: Formula, row_filter: Formula, level: float, interpolate: bool
    ) -> Formula:
        if not interpolate:
            return build_inverted_cdf(term, ONE, level, row_filter)
        rank = make_node(Op.RUNNING_SUM, where(row_filter, 1, 0), where(row_filter, term, math.inf))
        target_rank = (count_rows(row_filter) - 1) * level + 1
        low = make_node(Op.MAX, term, row_filter & (rank - target_rank <= 0))
        high = make_node(Op.MIN, term, row_filter & (target_rank - rank <= 0))
        fraction = target_rank - apply_operation(Op.FLOOR, target_rank)
        return where(low == high, low, low * (1 - fraction) + high * fraction)


class IbisDialect(SqlDialect):
    """Without `has_stable_variance`, a variance takes two passes instead of calling VAR_POP."""

    def __init__(self, *, has_stable_variance: bool) -> None:
        self.native_aggregates = _PortableAggregates(has_stable_variance)

    @override
    def is_not_nan(self, value: nw.Expr) -> nw.Expr:
        return value <= self.literal(math.inf)

    @override
    def apply_operation(self, op: Op, *args: nw.Expr) -> nw.Expr:
        term = args[0]
        match op:
            case Op.FLOOR:
                # Ibis casts the result to a 64-bit integer.
                small_term = self.when(term.abs() < self.literal(_MIN_INTEGRAL_MAGNITUDE), term)
                return self.to_float(small_term.floor()).fill_null(self.nan_to_null(term))
            case Op.EXP:
                overflows = self.compare_values(Op.LT, self.literal(_MAX_EXPONENT), term)
                bounded = self.when(term < _MIN_EXPONENT, self.literal(0), term.exp())
                return self.when(overflows, self.literal(math.inf), bounded)
            case Op.POW:
                exponent = args[1]
                is_complex = (term < 0) & (exponent != self.apply_operation(Op.FLOOR, exponent))
                power = self.when(is_complex, self.literal(math.nan), term**exponent)
                return self.when((term == 0) & (exponent < 0), self.literal(math.inf), power)
        return super().apply_operation(op, *args)

    @override
    def join(
        self,
        left: Relation,
        right: Relation,
        keys: Sequence[str],
        how: Literal["left", "inner"] = "left",
    ) -> Relation:
        left_table = left.to_native()
        right_table = right.to_native()
        conditions = [
            condition for key in keys for condition in _match_key(left_table[key], right_table[key])
        ]
        joined = left_table.join(right_table, conditions, how=how if keys else "cross")
        added_columns = [name for name in right_table.columns if name not in keys]
        return to_relation(joined.select(*left_table.columns, *added_columns))

    @override
    def stack_layers(
        self, frame: Relation, keys: Sequence[str], layers: Sequence[Mapping[str, nw.Expr]]
    ) -> Relation:
        """The result is not sorted, because only the ORDER BY of the outermost query is binding."""
        if len(layers) == 1:
            return frame.with_columns(**layers[0])
        indices = ibis.array(list(range(len(layers)))).unnest()
        repeated = to_relation(frame.to_native().mutate(**{LAYER_COLUMN: indices}))
        return self.select_layers(repeated, layers)


def _match_key(left: Any, right: Any) -> list[Any]:
    """Return conditions under which two keys are equal or both null.

    PostgreSQL cannot hash IS NOT DISTINCT FROM, so it would compare each row with each segment.
    """
    dtype = left.type()
    placeholder: object
    if dtype.is_numeric():
        placeholder = 0
    elif dtype.is_string():
        placeholder = ""
    elif dtype.is_date():
        placeholder = dt.date(1970, 1, 1)
    elif dtype.is_timestamp():
        placeholder = ibis.literal("1970-01-01 00:00:00").cast(dtype)
    else:
        return [left.identical_to(right)]
    return [
        left.fill_null(placeholder) == right.fill_null(placeholder),
        left.isnull().ifelse(1, 0) == right.isnull().ifelse(1, 0),
    ]


def enforce_float_arithmetic(table: ibis.Table) -> ibis.Table:
    """Rewrite the operations that Ibis would compile to decimal arithmetic or an invalid cast."""

    def rewrite_node(node: Any, new_arguments: Mapping[str, Any] | None) -> Any:
        if new_arguments:
            node = node.copy(**new_arguments)
        match node:
            case ops.Log(base=ops.Literal(value=math.e)):
                return ops.Ln(node.arg)
            case ops.Cast() if node.arg.dtype.is_boolean() and node.to.is_floating():
                return ops.Cast(ops.Cast(node.arg, "int32"), node.to)
            case ops.SearchedCase() if node.dtype.is_floating() and all(
                isinstance(branch, ops.Literal) for branch in (*node.results, node.default)
            ):
                return ops.Cast(node, node.dtype)  # In SQL, 1.0 is a decimal.
        return node

    return table.op().replace(rewrite_node).to_expr()
