"""The methods that return one value per row, shared by all accessors."""

from collections.abc import Callable
from dataclasses import dataclass

from frame_metrics import formula
from frame_metrics.formula import Formula, row_expressions
from frame_metrics.formula.operations import CONDITIONS
from frame_metrics.formula.roles import Binding
from frame_metrics.metrics import within
from frame_metrics.planning.semantics import Semantics


@dataclass(frozen=True, eq=False)
class RowColumn:
    """A row expression over roles, and the name of its output column."""

    name: str
    expression: Formula

    @property
    def is_condition(self) -> bool:
        return self.expression.op in CONDITIONS

    def bind_expression(self, binding: Binding) -> Formula:
        """Return the expression on the columns of `binding`, undefined on incomplete rows."""
        [bound] = binding.bind_formulas([Semantics().mask_incomplete_rows(self.expression)])
        return bound


def error() -> Formula:
    """The error of each row: predicted - actual."""
    return formula.error


def abs_error() -> Formula:
    """The absolute error of each row: |predicted - actual|."""
    return row_expressions.abs_error


def pct_error() -> Formula:
    """The relative error of each row, as a fraction: (predicted - actual) / actual."""
    return row_expressions.pct_error


def abs_pct_error() -> Formula:
    """The absolute relative error of each row, as a fraction: |predicted - actual| / |actual|."""
    return row_expressions.abs_pct_error


def is_within(
    *, tolerance: float = 0.2, relative_to: row_expressions.RelativeTo = "actual"
) -> Formula:
    """Whether the relative error of each row is within `tolerance`; missing if it is incomplete."""
    within(tolerance=tolerance, relative_to=relative_to)  # validates the options
    return row_expressions.is_within(tolerance, relative_to)


ROW_FUNCTIONS: list[Callable[..., Formula]] = [
    error,
    abs_error,
    pct_error,
    abs_pct_error,
    is_within,
]
