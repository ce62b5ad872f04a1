"""The public formula functions: columns, arithmetic, aggregate functions and window functions."""

from collections.abc import Hashable

from frame_metrics.errors import format_value
from frame_metrics.formula.graph import (
    ONE,
    UNDEFINED,
    Formula,
    Operand,
    apply_operation,
    is_present,
    make_node,
    require_condition,
    rewrite_nodes,
    to_numeric,
    where,
)
from frame_metrics.formula.operations import CALLS, Call, Function, Op
from frame_metrics.formula.roles import ACTUAL, PREDICTED, Role, make_role_node

# Each level of nested aggregate or window functions is a further pass over the rows, and a further
# level of recursion in the engines and in the influence functions.
MAX_NESTING_DEPTH = 32

actual = ACTUAL
predicted = PREDICTED
error = predicted - actual
residual = actual - predicted
undefined = UNDEFINED

# The default row filter. Every complete row satisfies it, so it excludes no further row.
_ALL_ROWS = is_present(actual)


def column(name: Hashable, *, skip_missing: bool = True) -> Formula:
    """The column `name`, in which `{predicted}` is replaced by the name of the model's column.

    A row where it is missing is excluded or, with `skip_missing=False`, makes the metric undefined.
    """
    return make_role_node(Role("required" if skip_missing else "attribute", name))


# Arithmetic


def sqrt(x: Operand) -> Formula:
    """The square root of `x`: undefined below zero."""
    return apply_operation(Op.SQRT, x)


def log(x: Operand) -> Formula:
    """The natural logarithm of `x`: -inf at zero, undefined below zero."""
    return apply_operation(Op.LOG, x)


def log1p(x: Operand) -> Formula:
    """`log(1 + x)`, accurate for `x` near zero."""
    return apply_operation(Op.LOG1P, x)


def exp(x: Operand) -> Formula:
    """The exponential function of `x`."""
    return apply_operation(Op.EXP, x)


def arctan(x: Operand) -> Formula:
    """The inverse tangent of `x`, in radians. It is not available on SQL backends."""
    return apply_operation(Op.ARCTAN, x)


def sign(x: Formula) -> Formula:
    """-1, 0 or 1, for a negative, zero or positive `x`."""
    return apply_operation(Op.SIGN, x)


def maximum(a: Formula, b: Operand) -> Formula:
    """The larger of `a` and `b`: undefined if either is undefined."""
    larger = apply_operation(Op.AT_LEAST, a, b)
    return where(is_present(b), larger, undefined) if isinstance(b, Formula) else larger


def minimum(a: Formula, b: Operand) -> Formula:
    """The smaller of `a` and `b`: undefined if either is undefined."""
    return -maximum(-a, -b)


def relative(miss: Formula, size: Formula) -> Formula:
    """The relative error `miss / size` of each row, with 0 / 0 defined as 0."""
    return where(miss == 0, 0, miss / to_divisor(size))


def to_divisor(term: Formula) -> Formula:
    """Replace -0.0 by 0.0 in `term`, so that a division by zero keeps the numerator's sign."""
    return term if term.op in (Op.ABS, Op.ADD) else where(term == 0, 0, term)


# Aggregate functions


def count(*, rows: Formula | None = None) -> Formula:
    """The number of rows that satisfy the condition `rows`, ignoring weights."""
    return _make_aggregate_call(Call(Function.COUNT), rows)


def total(term: Formula, *, rows: Formula | None = None) -> Formula:
    """The weighted sum of `term` over the rows that satisfy the condition `rows`."""
    return _make_aggregate_call(Call(Function.TOTAL), rows, _require_row_expression(term))


def mean(term: Formula, *, rows: Formula | None = None) -> Formula:
    """The weighted mean of `term` over the rows that satisfy the condition `rows`.

    The mean of a condition is the weighted fraction of the rows for which it is true.
    """
    return _make_aggregate_call(Call(Function.MEAN), rows, _require_row_expression(term))


def smallest(term: Formula, *, rows: Formula | None = None) -> Formula:
    """The minimum of `term` over the rows that satisfy the condition `rows`."""
    return _make_aggregate_call(Call(Function.MIN), rows, _require_row_expression(term))


def largest(term: Formula, *, rows: Formula | None = None) -> Formula:
    """The maximum of `term` over the rows that satisfy the condition `rows`."""
    return _make_aggregate_call(Call(Function.MAX), rows, _require_row_expression(term))


def quantile(
    term: Formula, share: float, *, interpolate: bool = True, rows: Formula | None = None
) -> Formula:
    """The exact quantile of `term` at level `share`, over the rows that satisfy `rows`.

    The method is linear interpolation or, with weights, the averaged inverted CDF. With
    `interpolate=False` it is the inverted CDF: the smallest value whose CDF is at least `share`.
    """
    if not 0 <= share <= 1:
        raise ValueError(f"quantile(): share must be from 0 to 1, got {format_value(share)}")
    function = Function.QUANTILE if interpolate else Function.DISCRETE_QUANTILE
    return _make_aggregate_call(Call(function, float(share)), rows, _require_row_expression(term))


def median(term: Formula, *, rows: Formula | None = None) -> Formula:
    """The quantile of `term` at level 0.5, over the rows that satisfy the condition `rows`."""
    return quantile(term, 0.5, rows=rows)


def covariance(a: Formula, b: Formula, *, ddof: int = 0, rows: Formula | None = None) -> Formula:
    """The weighted covariance of `a` and `b`, times n / (n - `ddof`).

    n is the number of rows that satisfy the condition `rows`. The result is exactly zero if `a` or
    `b` is constant, and undefined unless n > `ddof`.
    """
    population_covariance = _make_aggregate_call(
        Call(Function.COVARIANCE), rows, _require_row_expression(a), _require_row_expression(b)
    )
    if not ddof:
        return population_covariance
    n = count(rows=rows)
    return where(n > ddof, population_covariance * n / (n - ddof), undefined)


def variance(term: Formula, *, ddof: int = 0, rows: Formula | None = None) -> Formula:
    """The weighted variance of `term`. `ddof` and `rows` are as in `covariance`."""
    return covariance(term, term, ddof=ddof, rows=rows)


def std(term: Formula, *, ddof: int = 0, rows: Formula | None = None) -> Formula:
    """The weighted standard deviation of `term`. `ddof` and `rows` are as in `covariance`."""
    return sqrt(variance(term, ddof=ddof, rows=rows))


def correlation(a: Formula, b: Formula) -> Formula:
    """The weighted Pearson correlation of `a` and `b`: undefined if either is constant."""
    # Clipped, because rounding error can take a perfect correlation outside [-1, 1].
    return maximum(minimum(covariance(a, b) / (std(a) * std(b)), 1), -1)


# Window functions


def rank(term: Formula) -> Formula:
    """The midrank of each row's `term` in its segment, scaled to the range 0 to 1.

    It is the fraction of the weight with a smaller value, plus half of the fraction that ties.
    """
    return _make_window_call(Function.RANK, term)


def lag(term: Formula, steps: int = 1) -> Formula:
    """The value of `term` `steps` time steps earlier in the series.

    An aggregate function excludes the rows that have no such value.
    """
    if steps < 1:
        raise ValueError(f"lag(): steps must be at least 1, got {format_value(steps)}")

    def lag_column(node: Formula) -> Formula:
        if node.op in CALLS:
            raise TypeError(
                "lag(): term must be arithmetic on columns, "
                f"but it calls the aggregate or window function '{node.value.function}'"
            )
        if node.op is Op.ROLE:
            return make_node(Op.LAG, node, value=steps)
        if node.op is Op.LAG:
            # The argument has just become a lag itself; two lags combine into one.
            inner_lag = node.term
            return make_node(Op.LAG, inner_lag.term, value=inner_lag.value + node.value)
        return node

    return rewrite_nodes([_require_row_expression(term)], lag_column)[0]


def cumulative(term: Formula) -> Formula:
    """The cumulative sum of `term` within each series, including the current row."""
    return _make_window_call(Function.CUMULATIVE, term)


def history_mean(term: Formula) -> Formula:
    """The unweighted mean of `term` over each row's series: in `train`, if that is passed."""
    return _make_window_call(Function.HISTORY_MEAN, term)


def to_scale(term: Formula) -> Formula:
    """Mark `term` as a series' scale, which is undefined unless it is positive.

    `undefined="drop"` excludes the rows whose scale is undefined.
    """
    return _make_window_call(Function.SCALE, term)


def _make_aggregate_call(
    call: Call, rows: Formula | None, term: Formula = ONE, other: Formula = ONE
) -> Formula:
    row_filter = _ALL_ROWS if rows is None else require_condition(rows)
    return _validate_nesting(make_node(Op.AGGREGATE_CALL, row_filter, term, other, value=call))


def _make_window_call(function: Function, term: Formula) -> Formula:
    term = _require_row_expression(term)
    return _validate_nesting(make_node(Op.WINDOW_CALL, _ALL_ROWS, term, value=Call(function)))


def _require_row_expression(term: Operand) -> Formula:
    expression = to_numeric(term)
    if not expression.per_row:
        raise TypeError(
            "an aggregate or window function takes a row expression such as `abs(error)`, "
            f"got {format_value(term)}"
        )
    return expression


def _validate_nesting(call: Formula) -> Formula:
    if call.nesting_depth > MAX_NESTING_DEPTH:
        raise ValueError(
            f"the formula nests aggregate or window functions {call.nesting_depth} deep, and the "
            f"limit is {MAX_NESTING_DEPTH}; compute the inner values as a column first"
        )
    return call
