"""Row expressions that are shared by the metrics and the row-level columns."""

from typing import Literal

from frame_metrics.formula.functions import actual, error, predicted, relative
from frame_metrics.formula.graph import Formula, make_node
from frame_metrics.formula.operations import Op
from frame_metrics.options import Zeros

type RelativeTo = Literal["actual", "predicted"]

# The relative margin that is added to a tolerance. Without it, floating-point rounding puts about
# 40% of the decimal predictions that lie exactly on the boundary outside it. `Binding` sets the
# margin from the precision of the columns.
ROUNDING = make_node(Op.ROUNDING)

abs_error = abs(error)
pct_error = relative(error, actual)
abs_pct_error = relative(abs_error, abs(actual))


def is_error_at_most(limit: Formula) -> Formula:
    """Return the condition that the absolute error is finite and at most `limit`."""
    # inf - inf is NaN, so an infinite error fails even an infinite limit.
    return abs_error - limit <= 0


def is_within(tolerance: float, relative_to: RelativeTo = "actual") -> Formula:
    """Return the condition that the error relative to `relative_to` is at most `tolerance`."""
    magnitude = abs(actual if relative_to == "actual" else predicted)
    return is_error_at_most((tolerance + ROUNDING) * magnitude)


def make_zero_filter(zeros: Zeros) -> Formula | None:
    """Return the `rows=` condition for the option `zeros`, or None if it excludes no row."""
    return actual != 0 if zeros == "drop" else None
