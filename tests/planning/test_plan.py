"""Lowering, scheduling, caching and pickling of plans."""

import pickle

import numpy as np
import pytest

from frame_metrics.formula import actual, error, mean, median, quantile
from frame_metrics.formula.graph import ONE, is_present, make_node
from frame_metrics.formula.operations import CALLS, Op
from frame_metrics.formula.roles import PREDICTED, WEIGHT, Binding
from frame_metrics.planning.plan import bind_plan, build_plan, find_reductions
from frame_metrics.planning.quantiles import Quantile
from frame_metrics.planning.semantics import Semantics
from tests.formula.helpers import apply_contraction

WEIGHTED = Semantics(is_weighted=True)


def test_lower_formula_makes_weights_and_missing_values_explicit():
    is_used = is_present(actual) & is_present(PREDICTED) & is_present(WEIGHT) & (WEIGHT > 0)
    expected = make_node(Op.SUM, WEIGHT * error, is_used) / make_node(Op.SUM, WEIGHT, is_used)
    assert WEIGHTED.lower_formula(mean(error)) is expected


@pytest.mark.parametrize(
    ("formula", "pass_count", "is_mergeable"),
    [
        (mean(error), 1, True),
        (median(error), 1, False),
        (mean(abs(actual - mean(actual))), 2, False),
    ],
)
def test_build_plan_schedules_the_fewest_passes(formula, pass_count, is_mergeable):
    plan = build_plan(Semantics(), (("value", formula),))
    assert len(plan.passes) == pass_count
    assert plan.is_mergeable is is_mergeable


def test_build_plan_leaves_no_high_level_operation():
    plan = build_plan(WEIGHTED, (("value", median(abs(error - median(error)))),))
    bound_plan = bind_plan(plan, Binding("y", "p", "w"))
    assert not {node.op for node in bound_plan.nodes} & {*CALLS, Op.WEIGHTED_QUANTILE, Op.ROLE}
    assert set(bound_plan.columns) == {"y", "p", "w"}


def test_build_plan_and_bind_plan_are_cached_by_value():
    def build_bound_plan():
        plan = build_plan(Semantics(is_weighted=True), (("value", mean(error)),))
        return bind_plan(plan, Binding("y", "p", "w"))

    assert build_bound_plan() is build_bound_plan()


def test_bind_plan_agrees_with_bind_formulas_for_equal_names_of_another_type():
    plan = build_plan(Semantics(), (("value", mean(error)),))
    bind_plan(plan, Binding(np.int64(7), np.str_("numpy name")))
    binding = Binding(7, "numpy name")
    [expected] = binding.bind_formulas([plan.named_outputs.values["value"]])
    assert bind_plan(plan, binding).named_outputs.values["value"] is expected


def test_plan_pickles_in_linear_size():
    plan = build_plan(Semantics(), (("value", mean(apply_contraction(error, 400))),))
    node_count = len(plan.nodes)
    data = pickle.dumps(plan)
    assert len(data) < 100 * node_count
    assert pickle.loads(data).named_outputs.values["value"] is plan.named_outputs.values["value"]


@pytest.mark.parametrize(("semantics", "weight"), [(Semantics(), ONE), (WEIGHTED, WEIGHT)])
def test_quantile_from_reduction_describes_a_lowered_quantile(semantics, weight):
    reductions = find_reductions([semantics.lower_formula(quantile(error, 0.9, interpolate=False))])
    [result] = filter(None, map(Quantile.from_reduction, reductions))
    assert result.term is error
    assert result.weight is weight
    assert result.level == pytest.approx(0.9)
