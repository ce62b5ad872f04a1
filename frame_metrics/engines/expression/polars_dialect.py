"""The Polars dialect: the operations that Polars translates differently, or faster."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import polars as pl

from frame_metrics.engines.expression.dialect import Dialect
from frame_metrics.engines.expression.rewrites.native_aggregates import PolarsAggregates
from frame_metrics.formula.graph import Formula
from frame_metrics.formula.operations import Op

_NULL = pl.lit(None)
_NAN = pl.lit(math.nan)
_INFINITY = pl.lit(math.inf)
_TWO = pl.lit(2)


@lru_cache(maxsize=256)
def _parse_literal(text: str) -> pl.Expr:
    """Return a cached literal, as building one costs more than building five operations.

    The key is text, so that -0.0 differs from 0.0.
    """
    return pl.lit(float(text), pl.Float64)


class PolarsDialect(Dialect[pl.Expr, pl.Expr]):
    native_aggregates = PolarsAggregates()

    def literal(self, value: float) -> pl.Expr:
        return _parse_literal(repr(float(value)))

    def column(self, column: pl.Expr) -> pl.Expr:
        return column

    def to_float(self, value: pl.Expr) -> pl.Expr:
        return value.cast(pl.Float64)

    def when(self, test: pl.Expr, then: pl.Expr, otherwise: pl.Expr | None = None) -> pl.Expr:
        return pl.when(test).then(then).otherwise(_NULL if otherwise is None else otherwise)

    def over(
        self, value: pl.Expr, partition: Sequence[pl.Expr], order: pl.Expr | None = None
    ) -> pl.Expr:
        if not partition and order is None:
            return value
        return value.over(partition or None, order_by=order)

    def count_true(self, condition: pl.Expr) -> pl.Expr:
        return condition.sum().cast(pl.Float64)

    def count_all_rows(self) -> pl.Expr:
        return pl.len().cast(pl.Float64)

    def aggregate_ties(
        self,
        extreme: Literal["min", "max"],
        value: pl.Expr,
        order: pl.Expr,
        segment: Sequence[pl.Expr],
    ) -> pl.Expr:
        # `over(order)` would be wrong: it would evaluate `value` itself within each tie.
        return self.over(value.sort().gather(order.rank(extreme) - 1), segment)

    def apply_operation(self, op: Op, *args: pl.Expr) -> pl.Expr:
        match op:
            case Op.AT_LEAST:
                return args[0].clip(args[1])
            case Op.REPLACE:
                return args[0].replace(args[1], args[2])
            case Op.NAN_TO_INFINITY:
                return args[0].replace(_NAN, _INFINITY)
            case Op.DIV_UNLESS_ZERO:
                return args[0] / args[1].replace(self.literal(0), _NAN)
        return super().apply_operation(op, *args)

    def square(self, value: pl.Expr) -> pl.Expr:
        return value**_TWO

    def average_condition(self, condition: pl.Expr) -> pl.Expr:
        return condition.mean()

    def is_not_nan(self, value: pl.Expr) -> pl.Expr:
        return value.is_not_nan()

    def nan_to_null(self, value: pl.Expr) -> pl.Expr:
        return value.replace(_NAN, _NULL)  # `fill_nan` would compute `value` twice.

    def build_aggregate(self, reduction: Formula, *terms: pl.Expr) -> pl.Expr:
        if reduction.op is Op.CORRELATION:
            return pl.corr(terms[0], terms[1])
        if reduction.op is Op.COVARIANCE and len(terms) == 2:
            # An infinite covariance comes from an infinite term, for which it is undefined.
            covariance = pl.cov(terms[0], terms[1], ddof=0)
            return covariance.replace(math.inf, math.nan).replace(-math.inf, math.nan)
        return super().build_aggregate(reduction, *terms)

    def build_window(
        self,
        window: Formula,
        args: Sequence[pl.Expr],
        segment: Sequence[pl.Expr],
        series: Sequence[pl.Expr],
        time: pl.Expr | None,
    ) -> pl.Expr:
        if window.op is Op.TIME_LAG:
            return self.over(_build_time_lag(args[0], args[1], window.value), series)
        return super().build_window(window, args, segment, series, time)


def _build_time_lag(term: pl.Expr, ticks: pl.Expr, distance: float) -> pl.Expr:
    """Return `term` at the row exactly `distance` ticks earlier, or null, by binary search."""
    ticks = ticks.fill_null(-math.inf)
    sorted_ticks = ticks.sort()
    lagged_ticks = ticks - distance
    indices = sorted_ticks.search_sorted(lagged_ticks, "left")
    is_match = sorted_ticks.gather(indices) == lagged_ticks
    return pl.when(is_match).then(term.sort_by(ticks).gather(indices))


POLARS_DIALECT = PolarsDialect()
