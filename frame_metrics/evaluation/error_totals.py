"""Weighted sums of errors and actuals by segment, computed in the same scan as the metrics."""

from typing import NamedTuple

import numpy as np

from frame_metrics.backends.score_table import ScoreTable, SegmentKeys
from frame_metrics.engines import Array
from frame_metrics.formula import Formula, actual, error
from frame_metrics.formula.graph import make_node
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import WEIGHT
from frame_metrics.planning.semantics import Semantics

# Names of the auxiliary aggregates. A history stores them under column digests.
TOTAL_ABSOLUTE_ERROR = "total absolute error"
TOTAL_ABSOLUTE_ACTUAL = "total absolute actual"
TOTAL_ACTUAL = "total actual"
TOTAL_ERROR = "total error"


class ErrorTotals[Item](NamedTuple):
    """The sums of some rows. A sum that is not known is NaN."""

    actual: Item
    error: Item
    absolute_actual: Item
    absolute_error: Item


def get_error_totals[KeyType: SegmentKeys](
    table: ScoreTable[KeyType], model_index: int
) -> ErrorTotals[Array]:
    """Return one model's sums in each row of `table`."""
    auxiliaries = table.by_model[model_index].auxiliaries
    unknown = np.full(len(table), np.nan)
    names = (TOTAL_ACTUAL, TOTAL_ERROR, TOTAL_ABSOLUTE_ACTUAL, TOTAL_ABSOLUTE_ERROR)
    return ErrorTotals(*(auxiliaries.get(name, unknown) for name in names))


def build_error_total_formulas(is_weighted: bool) -> dict[str, Formula]:
    """Build the sums that give a segment's or a period's share of the error, and its direction.

    Common metrics already need most of these sums, and the plan computes each only once.
    """
    expressions = {
        TOTAL_ABSOLUTE_ERROR: abs(error),
        TOTAL_ABSOLUTE_ACTUAL: abs(actual),
        TOTAL_ACTUAL: actual,
        TOTAL_ERROR: error,
    }
    row_filter = Semantics(is_weighted).build_used_filter()
    return {
        name: make_node(Op.SUM, WEIGHT * expression if is_weighted else expression, row_filter)
        for name, expression in expressions.items()
    }
