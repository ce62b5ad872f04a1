"""Row-level access to an in-memory frame, for estimators that need more than aggregates."""

from collections.abc import Hashable, Sequence

from frame_metrics.backends.frame import Frame
from frame_metrics.backends.memory.aggregation import create_context
from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import GroupCodes, materialize_column
from frame_metrics.engines.array.context import ExecutionContext
from frame_metrics.engines.state import AggregateState
from frame_metrics.formula import Formula
from frame_metrics.planning.plan import Plan
from frame_metrics.planning.query import QuerySpec


def evaluate_row_expressions(
    frame: Frame, query: QuerySpec, keys: Sequence[Hashable], expressions: Sequence[Formula]
) -> list[list[Array]]:
    """Compute row expressions over roles. The result is indexed [model][expression][row].

    An expression may contain reductions, which are taken within the finest groups of `query` by
    `keys`, and the lags and scales of the query's metrics.
    """
    context, plans = create_context(frame, query.to_aggregation(keys))
    by_model = []
    for binding, plan in zip(query.bindings, plans, strict=True):
        context.compute_state(plan)
        by_model.append(
            [
                materialize_column(context.evaluate_row_expression(expression))
                for expression in binding.bind_formulas(expressions)
            ]
        )
        context.release_model_state()
    return by_model


class SubsetAggregator:
    """Aggregates one model's plan over arbitrary subsets and groupings of the rows.

    Lags and scales are computed once, over the whole series, and do not depend on the subset.
    """

    def __init__(self, context: ExecutionContext, plan: Plan) -> None:
        self._context = context
        self.plan = plan

    @staticmethod
    def from_query(frame: Frame, query: QuerySpec) -> SubsetAggregator:
        """Create an aggregator over all rows, for a query with one model."""
        context, [plan] = create_context(frame, query.to_aggregation())
        return SubsetAggregator(context, plan)

    def take(self, rows: Array) -> SubsetAggregator:
        """Return an aggregator over a copy of `rows`."""
        return SubsetAggregator(self._context.select_rows(rows, self.plan), self.plan)

    def aggregate_state(self, codes: Array, group_count: int) -> AggregateState:
        """Compute the state of each group. `codes` has each row's group, below `group_count`."""
        context = self._context.with_codes(GroupCodes(codes, group_count), self.plan)
        return context.compute_state(self.plan)
