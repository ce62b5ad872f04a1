"""Interning, traversal, printing and pickling of the expression graph."""

import copy
import math
import pickle

import pytest

from frame_metrics.formula import actual, error, mean, predicted
from frame_metrics.formula.graph import (
    all_of,
    make_node,
    rewrite_nodes,
    split_conjunction,
    substitute_nodes,
    to_numeric,
    walk_nodes,
)
from frame_metrics.formula.operations import Op
from tests.formula.helpers import apply_contraction, apply_softsign


def test_make_node_interns_equal_structures():
    assert mean(abs(predicted - actual)) is mean(abs(error))
    assert to_numeric(math.nan) is to_numeric(float("nan"))
    assert to_numeric(0.0) is not to_numeric(-0.0)


@pytest.mark.parametrize(("op", "args"), [("summ", (actual, actual > 0)), (Op.SUM, (actual,))])
def test_make_node_rejects_an_unknown_operation_or_argument_count(op, args):
    with pytest.raises(TypeError, match="there is no operation"):
        make_node(op, *args)


def test_formula_exposes_its_arguments_by_name():
    total = make_node(Op.SUM, actual, actual > 0)
    assert total.term is actual
    assert total.row_filter is (actual > 0)
    assert not hasattr(total, "weight")


def test_formula_is_immutable():
    with pytest.raises(AttributeError, match="immutable"):
        error.value = 1


def test_formula_records_its_shape_and_depths():
    centred = actual - mean(actual)
    assert (centred.per_row, centred.nesting_depth) == (True, 1)
    assert (mean(centred).per_row, mean(centred).nesting_depth) == (False, 2)
    assert (actual.depth, abs(error).depth) == (0, 2)


def test_walk_nodes_returns_each_node_once_in_post_order():
    formula = error * abs(error)
    expected = [predicted, actual, error, abs(error), formula]
    assert list(map(id, walk_nodes([formula, error]))) == list(map(id, expected))


def test_walk_nodes_does_not_descend_below_stop():
    nodes = walk_nodes([abs(error)], stop=lambda node: node is error)
    assert list(map(id, nodes)) == [id(error), id(abs(error))]


def test_all_of_flattens_and_deduplicates():
    first, second, third = (actual > bound for bound in range(3))
    conjunction = all_of([first & second, third & first])
    assert conjunction is first & second & third
    assert len(split_conjunction(conjunction)) == 3


def test_substitute_nodes_replaces_the_outermost_match():
    [result] = substitute_nodes([error + actual], {error: error, actual: predicted})
    assert result is error + predicted


@pytest.mark.parametrize("build_formula", [apply_contraction, apply_softsign])
def test_large_formula_can_be_rewritten_printed_and_pickled(build_formula):
    formula = build_formula(actual, 1000)
    [rewritten] = rewrite_nodes([formula], lambda node: predicted if node is actual else node)
    assert rewritten is build_formula(predicted, 1000)
    assert len(repr(formula)) <= 1000
    assert pickle.loads(pickle.dumps(formula)) is formula
    assert copy.deepcopy(formula) is formula
