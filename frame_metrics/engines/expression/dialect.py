"""The translation of single operations that Polars and SQL expressions have in common.

In these expressions, both null and NaN mean undefined.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import polars as pl
lazy import narwhals.stable.v2 as nw

from frame_metrics.engines.expression.rewrites.native_aggregates import NativeAggregates
from frame_metrics.formula.graph import Formula
from frame_metrics.formula.operations import Op

# The method of an expression for each operation. Polars and Narwhals use the same names.
_METHOD_NAMES = frozendict(
    {
        Op.ADD: "__add__",
        Op.SUB: "__sub__",
        Op.MUL: "__mul__",
        Op.DIV: "__truediv__",
        Op.POW: "__pow__",
        Op.ABS: "abs",
        Op.SIGN: "sign",
        Op.FLOOR: "floor",
        Op.SQRT: "sqrt",
        Op.LOG: "log",
        Op.LOG1P: "log1p",
        Op.EXP: "exp",
        Op.ARCTAN: "arctan",
        Op.AND: "__and__",
        Op.OR: "__or__",
        Op.NOT: "__invert__",
        Op.LT: "__lt__",
        Op.LE: "__le__",
        Op.EQ: "__eq__",
        Op.SUM: "sum",
        Op.MEAN: "mean",
        Op.MIN: "min",
        Op.MAX: "max",
    }
)


def _call_method[Expression: (pl.Expr, nw.Expr)](
    op: Op, receiver: Expression, *args: Expression
) -> Expression:
    result: Expression = getattr(receiver, _METHOD_NAMES[op])(*args)
    return result


class Dialect[Expression: (pl.Expr, nw.Expr), Column](ABC):
    """Builds a library's expression for one operation at a time.

    `Column` is the type of a window's arguments and keys: an expression in Polars, a name in SQL.
    """

    native_aggregates: NativeAggregates

    @abstractmethod
    def literal(self, value: float) -> Expression:
        """Return a float64 constant."""

    @abstractmethod
    def column(self, column: Column) -> Expression:
        """Return the expression that reads `column`."""

    @abstractmethod
    def to_float(self, value: Expression) -> Expression:
        """Cast `value` to float64."""

    @abstractmethod
    def when(
        self, test: Expression, then: Expression, otherwise: Expression | None = None
    ) -> Expression:
        """Return `then` where `test` is true, and elsewhere `otherwise`, which defaults to null."""

    @abstractmethod
    def over(
        self, value: Expression, partition: Sequence[Column], order: Column | None = None
    ) -> Expression:
        """Evaluate `value` as a window, partitioned by `partition` and sorted by `order`."""

    @abstractmethod
    def count_true(self, condition: Expression) -> Expression:
        """Return the number of rows for which `condition` is true, as a float64."""

    @abstractmethod
    def count_all_rows(self) -> Expression:
        """Return the number of rows, as a float64."""

    @abstractmethod
    def aggregate_ties(
        self,
        extreme: Literal["min", "max"],
        value: Expression,
        order: Column,
        segment: Sequence[Column],
    ) -> Expression:
        """Return the minimum or maximum of `value` over a segment's rows with an equal `order`.

        `value` must be non-decreasing in `order`.
        """

    def apply_operation(self, op: Op, *args: Expression) -> Expression:
        """Apply an arithmetic operation or a condition to `args`."""
        match op:
            case Op.NUMBER:
                return self.to_float(*args)
            case Op.NAN_TO_NULL:
                return self.nan_to_null(*args)
            case Op.COALESCE:
                value, fallback = args
                return self.nan_to_null(value).fill_null(fallback)
        return _call_method(op, *args)

    def square(self, value: Expression) -> Expression:
        return value * value

    def average_condition(self, condition: Expression) -> Expression:
        """Return the fraction of the non-null rows for which `condition` is true."""
        return self.to_float(condition).mean()

    def is_not_nan(self, value: Expression) -> Expression:
        return ~value.is_nan()

    def nan_to_null(self, value: Expression) -> Expression:
        return self.when(self.is_not_nan(value), value)

    def null_to_nan(self, value: Expression) -> Expression:
        return value.fill_null(self.literal(math.nan))

    def compare_values(self, op: Op, left: Expression, right: Expression) -> Expression:
        """Apply `LT`, `LE` or `EQ` so that it is not true for NaN, which sorts above infinity."""
        if op is Op.EQ:
            return left == self.nan_to_null(right)
        return right.is_between(left, self.literal(math.inf), "right" if op is Op.LT else "both")

    def build_aggregate(self, reduction: Formula, *terms: Expression) -> Expression:
        """Apply `reduction` to `terms`, which are null on the rows outside its filter."""
        if reduction.op is Op.COUNT_VALUES:
            return self.to_float(terms[0].count())
        if reduction.op is Op.QUANTILE:
            return terms[0].quantile(*reduction.value)
        if reduction.op is Op.COVARIANCE:
            return terms[0].var(ddof=0)
        return _call_method(reduction.op, terms[0])

    def build_window(
        self,
        window: Formula,
        args: Sequence[Column],
        segment: Sequence[Column],
        series: Sequence[Column],
        time: Column | None,
    ) -> Expression:
        """Apply `window` to `args`, partitioned by the keys `segment` or `series`."""
        if window.op is Op.INVALID_TIME:
            assert time is not None
            is_duplicate = self.over(self.column(time).count(), [*series, time]) > 1
            return self.to_float(self.column(time).is_null() | is_duplicate)
        term = self.column(args[0])
        match window.op:
            case Op.LAG:
                return self.over(term.shift(window.value), series, time)
            case Op.CUMULATIVE:
                return self.over(term.cum_sum(), series, time)
            case Op.SERIES_MEAN | Op.SERIES_MAX:
                masked = self.when(self.column(args[1]), term)
                aggregate = masked.mean() if window.op is Op.SERIES_MEAN else masked.max()
                return self.null_to_nan(self.over(aggregate, series))
            case Op.RUNNING_SUM:
                return self.over(term.cum_sum(), segment, args[1])
            case Op.AVERAGE_RANK:
                return self.over(self.to_float(term.rank("average")), segment)
            case Op.TIE_MIN:
                return self.aggregate_ties("min", term, args[1], segment)
            case Op.TIE_MAX:
                return self.aggregate_ties("max", term, args[1], segment)
        raise AssertionError(f"window operation '{window.op}' has no translation")
