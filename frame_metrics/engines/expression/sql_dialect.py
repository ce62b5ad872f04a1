"""The SQL dialect, built on Narwhals, with the relational operations that Narwhals lacks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import narwhals.stable.v2 as nw

from frame_metrics.engines.expression.dialect import Dialect
from frame_metrics.engines.expression.rewrites.native_aggregates import SqlAggregates
from frame_metrics.formula.graph import Formula, walk_nodes
from frame_metrics.formula.operations import Op

type Relation = nw.LazyFrame[Any]

# Narwhals has no expression for these.
_UNSUPPORTED_OPERATIONS = frozenset({Op.ARCTAN})


def to_relation(frame: Any) -> Relation:
    """Wrap a SQL engine's native frame in a Narwhals LazyFrame."""
    relation: Relation = nw.from_native(frame)
    return relation


def find_unsupported_operations(formula: Formula) -> set[Op]:
    """Return the operations in `formula` that have no SQL translation."""
    return {node.op for node in walk_nodes([formula]) if node.op in _UNSUPPORTED_OPERATIONS}


class SqlDialect(Dialect[nw.Expr, str]):
    """The base of each SQL engine's dialect. Column names are internal and need no quoting."""

    native_aggregates = SqlAggregates()

    def literal(self, value: float) -> nw.Expr:
        return nw.lit(value, nw.Float64)

    def column(self, column: str) -> nw.Expr:
        return nw.col(column)

    def to_float(self, value: nw.Expr) -> nw.Expr:
        return value.cast(nw.Float64)

    def when(self, test: nw.Expr, then: nw.Expr, otherwise: nw.Expr | None = None) -> nw.Expr:
        expression = nw.when(test).then(then)
        return expression if otherwise is None else expression.otherwise(otherwise)

    def over(self, value: nw.Expr, partition: Sequence[str], order: str | None = None) -> nw.Expr:
        return value.over(*partition, order_by=order)

    def count_true(self, condition: nw.Expr) -> nw.Expr:
        return self.when(condition, nw.lit(1)).count().cast(nw.Float64)

    def count_all_rows(self) -> nw.Expr:
        return nw.len().cast(nw.Float64)

    def aggregate_ties(
        self, extreme: Literal["min", "max"], value: nw.Expr, order: str, segment: Sequence[str]
    ) -> nw.Expr:
        return (value.min() if extreme == "min" else value.max()).over(*segment, order)

    def apply_operation(self, op: Op, *args: nw.Expr) -> nw.Expr:
        term = args[0]
        match op:
            case Op.DIV:
                # A division by zero raises or returns null in SQL, so IEEE 754 is emulated.
                return self.when(args[1] == 0, term * self.literal(math.inf), term / args[1])
            case Op.DIV_UNLESS_ZERO:
                return self.when(args[1] == 0, self.literal(math.nan), term / args[1])
            case Op.AT_LEAST:
                # GREATEST would ignore a null argument.
                return self.when(self.compare_values(Op.LT, term, args[1]), args[1], term)
            case Op.REPLACE:
                return self.when(term == args[1], args[2], term)
            case Op.FLOOR:
                # Spark's FLOOR returns an integer, which is 0 for NaN.
                return self.when(self.is_not_nan(term), self.to_float(term.floor()))
            case Op.SIGN:
                is_positive = self.compare_values(Op.LT, nw.lit(0), term)
                return self.when(
                    is_positive, self.literal(1), self.when(term < 0, self.literal(-1), term)
                )
            case Op.LOG1P:
                # Goldberg (1991), theorem 4: the rounding error of 1 + x cancels in this ratio.
                rounded = (term + 1) - 1
                corrected = (term + 1).log() * self.apply_operation(Op.DIV, term, rounded)
                return self.when((rounded == 0) | (term == self.literal(math.inf)), term, corrected)
        return super().apply_operation(op, *args)

    def join(
        self,
        left: Relation,
        right: Relation,
        keys: Sequence[str],
        how: Literal["left", "inner"] = "left",
    ) -> Relation:
        """Join on `keys`, matching null with null as a group-by does."""
        if not keys:
            return left.join(right, how="cross")
        right_names = {key: f"{key}_right" for key in keys}
        condition = " AND ".join(f"{key} IS NOT DISTINCT FROM {right_names[key]}" for key in keys)
        joined = self._join_on_condition(left, right.rename(right_names), condition, how)
        return joined.drop(*right_names.values())

    def _join_on_condition(
        self, left: Relation, right: Relation, condition: str, how: str
    ) -> Relation:
        """Join on `condition`, which is SQL text. A dialect overrides this method or `join`."""
        raise NotImplementedError

    def sort(self, frame: Relation, keys: Sequence[str]) -> Relation:
        """Sort `frame` by `keys` in ascending order, with nulls last."""
        return frame.sort(*keys, nulls_last=True)

    def stack_layers(
        self, frame: Relation, keys: Sequence[str], layers: Sequence[Mapping[str, nw.Expr]]
    ) -> Relation:
        """Repeat each row once per layer, adding that layer's columns, such as one model's values.

        All layers have the same column names. The result is sorted by `keys`, then by layer.
        """
        if len(layers) == 1:
            frame = frame.with_columns(**layers[0])
            return self.sort(frame, keys) if keys else frame
        indices = {f"layer{index}": nw.lit(index) for index in range(len(layers))}
        repeated = frame.with_columns(**indices).unpivot(
            list(indices), index=frame.columns, variable_name="layer_name", value_name="layer"
        )
        return self.sort(self.select_layers(repeated, layers), [*keys, "layer"])

    def select_layers(self, frame: Relation, layers: Sequence[Mapping[str, nw.Expr]]) -> Relation:
        """Add to each row the columns of the layer whose index is in its column "layer"."""
        columns = {
            name: _select_by_layer([layer[name] for layer in layers], 0) for name in layers[0]
        }
        return frame.with_columns(**columns)


def _select_by_layer(values: Sequence[nw.Expr], first_index: int) -> nw.Expr:
    """Select the value of each row's layer by binary search, which keeps the expression shallow."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    lower = _select_by_layer(values[:half], first_index)
    upper = _select_by_layer(values[half:], first_index + half)
    return nw.when(nw.col("layer") < first_index + half).then(lower).otherwise(upper)
