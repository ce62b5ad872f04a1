"""The covariance, correlation and quantile aggregates of Polars and SQL, with their workarounds."""

import math
from typing import Protocol

from frame_metrics.formula.graph import ONE, UNDEFINED, Formula, make_node, where
from frame_metrics.formula.operations import Op
from frame_metrics.planning.quantiles import build_inverted_cdf
from frame_metrics.planning.semantics import count_rows

# The sum of the squares of smaller magnitudes cannot overflow a float64.
_MAX_VARIANCE_INPUT = 1e140


class NativeAggregates(Protocol):
    """Builds a library's unweighted aggregates. None means that the library has no such one."""

    def build_covariance(self, a: Formula, b: Formula, row_filter: Formula) -> Formula | None:
        """Return the population covariance of `a` and `b`, computed in one pass."""

    def build_correlation(self, a: Formula, b: Formula, row_filter: Formula) -> Formula | None:
        """Return the Pearson correlation of `a` and `b`, computed in one pass."""

    def build_quantile(
        self, term: Formula, row_filter: Formula, level: float, interpolate: bool
    ) -> Formula:
        """Return the quantile by linear interpolation, or else by the inverted CDF."""


class PolarsAggregates:
    def build_covariance(self, a: Formula, b: Formula, row_filter: Formula) -> Formula | None:
        return make_node(Op.COVARIANCE, a, b, row_filter)

    def build_correlation(self, a: Formula, b: Formula, row_filter: Formula) -> Formula | None:
        return make_node(Op.CORRELATION, a, b, row_filter)

    def build_quantile(
        self, term: Formula, row_filter: Formula, level: float, interpolate: bool
    ) -> Formula:
        def make_quantile(method: str) -> Formula:
            return make_node(Op.QUANTILE, term, row_filter, value=(level, method))

        if not interpolate:
            return make_quantile("equiprobable")
        if level == 0.5:
            return make_quantile("midpoint")
        # Linear interpolation can return NaN next to an infinity, where the midpoint is right.
        if term.op is Op.ABS:
            return make_node(Op.NAN_TO_INFINITY, make_quantile("linear"))
        return make_node(Op.COALESCE, make_quantile("linear"), make_quantile("midpoint"))


class SqlAggregates:
    def build_covariance(self, a: Formula, b: Formula, row_filter: Formula) -> Formula | None:
        if a is not b:
            return None
        # DuckDB raises if a variance overflows, so such rows make the result undefined instead.
        bounded = make_node(Op.MASKED, a, abs(a) < _MAX_VARIANCE_INPUT)
        variance = make_node(Op.COVARIANCE, bounded, bounded, row_filter)
        # The test for a constant needs both extremes too. NaN is the maximum in SQL.
        is_in_range = (make_node(Op.MAX, a, row_filter) < _MAX_VARIANCE_INPUT) & (
            -make_node(Op.MIN, a, row_filter) < _MAX_VARIANCE_INPUT
        )
        return where(is_in_range, variance, UNDEFINED)

    def build_correlation(self, a: Formula, b: Formula, row_filter: Formula) -> Formula | None:
        return None

    def build_quantile(
        self, term: Formula, row_filter: Formula, level: float, interpolate: bool
    ) -> Formula:
        if not interpolate:
            return build_inverted_cdf(term, ONE, level, row_filter)
        quantile = make_node(Op.QUANTILE, term, row_filter, value=(level, "linear"))
        if term.op is Op.ABS:
            return quantile
        # Spark interpolates NaN between -inf and a finite value, where the result is -inf.
        has_finite_value = count_rows(row_filter & (abs(term) < math.inf)) > 0
        return make_node(Op.COALESCE, quantile, where(has_finite_value, -math.inf, UNDEFINED))
