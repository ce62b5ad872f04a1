"""The operations of the expression graph, with the kind and the argument names of each.

A formula passes through three levels:

1. A metric is written with roles and function calls (`ROLE`, `AGGREGATE_CALL`, `WINDOW_CALL`).
2. The planner lowers these to columns and primitives, which every engine implements.
3. The expression engine rewrites the primitives as the native operations of Polars or SQL.

Arithmetic and conditions appear at every level.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple, Self


class OpKind(Enum):
    """The shape of an operation's result."""

    CONSTANT = auto()
    COLUMN = auto()
    ARITHMETIC = auto()  # A number, which is per row if any argument is.
    CONDITION = auto()  # A Boolean, which is per row if any argument is.
    REDUCTION = auto()  # One number per segment.
    WINDOW = auto()  # One number per row, computed from other rows of its segment or series.


class Op(StrEnum):
    """An operation. A `row_filter` argument is the condition that selects the rows it reads."""

    kind: OpKind
    arguments: tuple[str, ...]

    def __new__(cls, name: str, kind: OpKind, arguments: str = "") -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.kind = kind
        member.arguments = tuple(arguments.split())
        return member

    CONSTANT = "constant", OpKind.CONSTANT  # value: a float
    COLUMN = "column", OpKind.COLUMN  # value: the column name

    ADD = "add", OpKind.ARITHMETIC, "left right"
    SUB = "sub", OpKind.ARITHMETIC, "left right"
    MUL = "mul", OpKind.ARITHMETIC, "left right"
    DIV = "div", OpKind.ARITHMETIC, "left right"
    POW = "pow", OpKind.ARITHMETIC, "left right"
    AT_LEAST = "at_least", OpKind.ARITHMETIC, "left right"  # left, clipped below at right
    ABS = "abs", OpKind.ARITHMETIC, "term"
    SIGN = "sign", OpKind.ARITHMETIC, "term"
    FLOOR = "floor", OpKind.ARITHMETIC, "term"
    SQRT = "sqrt", OpKind.ARITHMETIC, "term"
    LOG = "log", OpKind.ARITHMETIC, "term"
    LOG1P = "log1p", OpKind.ARITHMETIC, "term"
    EXP = "exp", OpKind.ARITHMETIC, "term"
    ARCTAN = "arctan", OpKind.ARITHMETIC, "term"
    NUMBER = "number", OpKind.ARITHMETIC, "test"  # 1 if the condition is true, else 0
    WHERE = "where", OpKind.ARITHMETIC, "test then otherwise"

    LT = "lt", OpKind.CONDITION, "left right"
    LE = "le", OpKind.CONDITION, "left right"
    EQ = "eq", OpKind.CONDITION, "left right"
    AND = "and", OpKind.CONDITION, "left right"
    OR = "or", OpKind.CONDITION, "left right"
    NOT = "not", OpKind.CONDITION, "test"
    PRESENT = "present", OpKind.CONDITION, "term"  # neither null nor NaN

    # High-level operations, which the planner replaces before an engine runs.
    ROLE = "role", OpKind.COLUMN  # value: a Role
    ROUNDING = "rounding", OpKind.CONSTANT  # the rounding margin of a tolerance
    AGGREGATE_CALL = "aggregate_call", OpKind.REDUCTION, "row_filter term other"  # value: a Call
    WINDOW_CALL = "window_call", OpKind.WINDOW, "row_filter term"  # value: a Call
    WEIGHTED_QUANTILE = "weighted_quantile", OpKind.REDUCTION, "term weight level row_filter"

    # Primitives.
    SUM = "sum", OpKind.REDUCTION, "term row_filter"
    MIN = "min", OpKind.REDUCTION, "term row_filter"
    MAX = "max", OpKind.REDUCTION, "term row_filter"
    # The weighted sum of the products of both terms' deviations from their means.
    COMOMENT = "comoment", OpKind.REDUCTION, "term other weight row_filter"
    QUANTILE = "quantile", OpKind.REDUCTION, "term row_filter"  # value: (level, interpolation)
    # The weight of the rows with a smaller term, plus half of the weight of the ties.
    MIDRANK = "midrank", OpKind.WINDOW, "term weight row_filter"
    RUNNING_SUM = "running_sum", OpKind.WINDOW, "term order"  # within a segment, sorted by order
    LAG = "lag", OpKind.WINDOW, "term"  # value: the distance in rows
    TIME_LAG = "time_lag", OpKind.WINDOW, "term order"  # value: the distance in units of order
    CUMULATIVE = "cumulative", OpKind.WINDOW, "term"  # within a series, in time order
    SERIES_MEAN = "series_mean", OpKind.WINDOW, "term row_filter"
    SERIES_MAX = "series_max", OpKind.WINDOW, "term row_filter"
    TRAIN_MEAN = "train_mean", OpKind.WINDOW, "term row_filter"  # over the series' training data
    TRAIN_MAX = "train_max", OpKind.WINDOW, "term row_filter"
    AMBIGUOUS_TIME = "ambiguous_time", OpKind.WINDOW  # the series has a duplicate or missing time

    # Native operations of the expression engine.
    COUNT = "count", OpKind.REDUCTION, "row_filter"
    COUNT_VALUES = "count_values", OpKind.REDUCTION, "term row_filter"  # those that are not null
    MEAN = "mean", OpKind.REDUCTION, "term row_filter"
    MEAN_COMOMENT = "mean_comoment", OpKind.REDUCTION, "term other row_filter"
    COVARIANCE = "covariance", OpKind.REDUCTION, "term other row_filter"
    CORRELATION = "correlation", OpKind.REDUCTION, "term other row_filter"
    AVERAGE_RANK = "average_rank", OpKind.WINDOW, "term"  # from 1, with ties averaged
    TIE_MIN = "tie_min", OpKind.WINDOW, "term order"  # over the rows with an equal order
    TIE_MAX = "tie_max", OpKind.WINDOW, "term order"
    INVALID_TIME = "invalid_time", OpKind.WINDOW  # this row's time is duplicate or missing
    MASKED = "masked", OpKind.ARITHMETIC, "term row_filter"  # null outside the filter
    NAN_TO_NULL = "nan_to_null", OpKind.ARITHMETIC, "term"
    NAN_TO_INFINITY = "nan_to_infinity", OpKind.ARITHMETIC, "term"
    COALESCE = "coalesce", OpKind.ARITHMETIC, "term otherwise"  # replaces null and NaN
    REPLACE = "replace", OpKind.ARITHMETIC, "term old new"
    DIV_UNLESS_ZERO = "div_unless_zero", OpKind.ARITHMETIC, "left right"  # NaN if right is 0
    SCALED_SUM = "scaled_sum", OpKind.ARITHMETIC, "left right"  # a sum divided by a series' scale


class Function(StrEnum):
    """The function of an `AGGREGATE_CALL` or `WINDOW_CALL` node."""

    COUNT = auto()
    TOTAL = auto()
    MEAN = auto()
    CLIPPED_MEAN = auto()  # A mean clipped to the range of its term, so exact for a constant.
    MIN = auto()
    MAX = auto()
    QUANTILE = auto()
    DISCRETE_QUANTILE = auto()
    COVARIANCE = auto()

    RANK = auto()
    CUMULATIVE = auto()
    HISTORY_MEAN = auto()
    SCALE = auto()


class Call(NamedTuple):
    """The value of an `AGGREGATE_CALL` or `WINDOW_CALL` node. Only a quantile has a `level`."""

    function: Function
    level: float | None = None


CONDITIONS = frozenset(op for op in Op if op.kind is OpKind.CONDITION)
REDUCTIONS = frozenset(op for op in Op if op.kind is OpKind.REDUCTION)
WINDOWS = frozenset(op for op in Op if op.kind is OpKind.WINDOW)
CALLS = frozenset({Op.AGGREGATE_CALL, Op.WINDOW_CALL})
COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ})
# Reductions whose states over disjoint sets of rows can be merged.
MERGEABLE = frozenset({Op.SUM, Op.MIN, Op.MAX, Op.COMOMENT})
LAGS = frozenset({Op.LAG, Op.TIME_LAG})
TRAIN_WINDOWS = frozenset({Op.TRAIN_MEAN, Op.TRAIN_MAX})
# Windows that are partitioned by series rather than by segment.
TIME_WINDOWS = (
    LAGS | TRAIN_WINDOWS | {Op.CUMULATIVE, Op.SERIES_MEAN, Op.SERIES_MAX, Op.AMBIGUOUS_TIME}
)
