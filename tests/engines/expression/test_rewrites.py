"""Balancing and staging, which keep expressions shallow and free of repeated subexpressions."""

from frame_metrics.engines.expression.rewrites.balancing import MAX_CHAIN_LENGTH, balance_chains
from frame_metrics.engines.expression.rewrites.native_aggregates import PolarsAggregates
from frame_metrics.engines.expression.rewrites.null_masks import (
    apply_null_masks,
    reuse_masks_for_counts,
)
from frame_metrics.engines.expression.rewrites.primitives import rewrite_primitives
from frame_metrics.engines.expression.staging import plan_stages
from frame_metrics.formula import actual, error
from frame_metrics.formula.graph import ONE, all_of, split_conjunction, walk_nodes
from frame_metrics.formula.operations import Op
from frame_metrics.metrics.registry import resolve_metrics
from frame_metrics.planning.plan import find_reductions
from frame_metrics.planning.query import QuerySpec
from tests.formula.helpers import apply_contraction


def test_balance_chains_keeps_a_short_chain():
    formula = sum(range(MAX_CHAIN_LENGTH - 1), abs(error))
    assert balance_chains([formula])[0] is formula


def test_balance_chains_gives_logarithmic_depth_and_keeps_the_operand_order():
    conditions = [actual > bound for bound in range(1024)]
    [balanced] = balance_chains([all_of(conditions)])
    assert balanced.depth == 11
    assert list(map(id, split_conjunction(balanced))) == list(map(id, conditions))


def test_balance_chains_does_not_expand_a_shared_subexpression():
    formula = actual
    for _ in range(100):
        formula = formula + formula
    assert len(walk_nodes(balance_chains([formula]))) == 101


def test_plan_stages_orders_shared_subexpressions_by_dependency():
    shared = abs(error) + error
    stages = plan_stages([shared / abs(shared)], lambda use_count, cost: use_count > 1)
    assert [list(map(id, stage)) for stage in stages] == [[id(error)], [id(shared)]]


def test_plan_stages_limits_the_depth():
    formula = apply_contraction(actual, 100)
    stages = plan_stages([formula], lambda use_count, cost: False, max_depth=50)
    assert len(stages) == formula.depth // 50


def test_reuse_masks_for_counts_counts_the_masked_column():
    plan = QuerySpec("y", "p", resolve_metrics("mae")).plans[0]
    masked = apply_null_masks(*plan.outputs)
    counts = find_reductions(reuse_masks_for_counts(*masked)[:2])
    assert {count.op for count in counts} == {Op.COUNT, Op.COUNT_VALUES}
    assert all(count.row_filter is ONE for count in counts)


def test_rewrite_primitives_shares_the_mean_absolute_error():
    plan = QuerySpec("y", "p", resolve_metrics(["mae", "wmape"])).plans[0]
    values = tuple(plan.named_outputs.values.values())
    reductions = find_reductions(rewrite_primitives(values, PolarsAggregates(), True))
    assert [reduction.op for reduction in reductions] == [Op.MEAN, Op.MEAN]
