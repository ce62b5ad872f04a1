"""Translates rewritten formulas into a library's expressions, through its dialect."""

from collections.abc import Callable, Mapping

import polars as pl
lazy import narwhals.stable.v2 as nw

from frame_metrics.engines.expression.dialect import Dialect
from frame_metrics.engines.expression.rewrites.balancing import balance_chains
from frame_metrics.engines.expression.rewrites.null_masks import NULLABLE
from frame_metrics.engines.expression.staging import get_translated_args, is_square
from frame_metrics.formula.graph import ONE, Formula, make_node
from frame_metrics.formula.operations import CONDITIONS, REDUCTIONS, WINDOWS, Op


class Lowering[Expression: (pl.Expr, nw.Expr), Column]:
    """A memoized translation from formulas to expressions. Call it with a formula.

    It recurses once per level of a formula, so the caller must balance or stage a deep one.

    Attributes:
        expressions: The expression of each input, and of each node translated so far.
        staged: The nodes whose expression reads a column that an earlier stage computed.
    """

    def __init__(
        self,
        dialect: Dialect[Expression, Column],
        inputs: Mapping[Formula, Expression],
        lower_window: Callable[[Formula], Expression] | None = None,
    ) -> None:
        """`lower_window` translates the windows that are not in `inputs`."""
        self._dialect: Dialect[Expression, Column] = dialect
        self._lower_window: Callable[[Formula], Expression] | None = lower_window
        self.expressions: dict[Formula, Expression] = dict(inputs)
        self.staged: set[Formula] = set()

    def __call__(self, formula: Formula) -> Expression:
        if formula not in self.expressions:
            self.expressions[formula] = self._lower_node(formula)
        return self.expressions[formula]

    def lower_row_operand(self, formula: Formula) -> Expression:
        """Translate an operand of a row expression.

        There, null excludes a row from an aggregate, so an undefined aggregate becomes NaN.
        """
        if formula.per_row or formula.op is Op.CONSTANT or formula.op in CONDITIONS:
            return self(formula)
        return self._dialect.null_to_nan(self(formula))

    def lower_reduction(self, reduction: Formula) -> Expression:
        """Translate `reduction` into an aggregate, even if it is in `expressions`."""
        if reduction.op is Op.COUNT and reduction.row_filter is ONE:
            return self._dialect.count_all_rows()
        if reduction.op is Op.COUNT:
            return self._dialect.count_true(self._lower_test(reduction.row_filter))
        term = reduction.term
        if reduction.op is Op.MEAN and (condition := unwrap_indicator(term)) is not None:
            return self._dialect.average_condition(self(term if term in self.staged else condition))
        terms = map(self.lower_row_operand, get_translated_args(reduction))
        return self._dialect.build_aggregate(reduction, *terms)

    def _lower_node(self, node: Formula) -> Expression:
        dialect = self._dialect
        if node.op is Op.CONSTANT:
            return dialect.literal(node.value)
        if node.op in REDUCTIONS:
            return self.lower_reduction(node)
        if node.op in WINDOWS:
            assert self._lower_window is not None
            return self._lower_window(node)
        if node.op in CONDITIONS and node.op is not Op.NOT:
            # Null becomes false, so that the negation of the condition is true.
            test = self._lower_test(node)
            return test if node.value == NULLABLE else test.fill_null(False)
        if node.op is Op.WHERE:
            _, then, otherwise = self._lower_args(node)
            return dialect.when(self._lower_test(node.test), then, otherwise)
        if node.op is Op.MASKED:
            return dialect.when(
                self._lower_test(node.row_filter), self.lower_row_operand(node.term)
            )
        if is_square(node):
            return dialect.square(self._lower_args(node)[0])
        return dialect.apply_operation(node.op, *self._lower_args(node))

    def _lower_args(self, node: Formula) -> list[Expression]:
        return list(map(self.lower_row_operand if node.per_row else self, node.args))

    def _lower_test(self, condition: Formula) -> Expression:
        """Translate `condition` into an expression that may be null instead of false."""
        if condition in self.staged or condition.op is Op.NOT:
            return self(condition)
        if condition.op in (Op.AND, Op.OR):
            return self._dialect.apply_operation(
                condition.op, *map(self._lower_test, condition.args)
            )
        if condition.op is Op.PRESENT:
            return self._dialect.is_not_nan(self(condition.term))
        if condition.value == NULLABLE or condition.right.op is Op.CONSTANT:
            return self._dialect.apply_operation(condition.op, *self._lower_args(condition))
        return self._dialect.compare_values(condition.op, *self._lower_args(condition))


def lower_row_expression[Expression: (pl.Expr, nw.Expr), Column](
    dialect: Dialect[Expression, Column], formula: Formula, inputs: Mapping[Formula, Expression]
) -> Expression:
    """Translate arithmetic on the columns `inputs` into one expression, with null for NaN."""
    [balanced] = balance_chains([formula])
    return dialect.nan_to_null(Lowering(dialect, inputs)(balanced))


def unwrap_indicator(term: Formula) -> Formula | None:
    """If `term` is a condition converted to 1 or 0, return the condition with the same mask."""
    if term.op is Op.MASKED and term.term.op is Op.NUMBER:
        return make_node(Op.MASKED, term.term.test, term.row_filter)
    return term.test if term.op is Op.NUMBER else None
