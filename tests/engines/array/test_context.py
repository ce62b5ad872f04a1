"""Deep and wide formulas on the array engine."""

import sys

import numpy as np
import pytest

from frame_metrics.engines.array.columns import ArrayColumnSource, GroupCodes, materialize_column
from frame_metrics.engines.array.context import ExecutionContext
from frame_metrics.engines.array.sorting import sort_rows_by_group
from frame_metrics.engines.array.time_series import SeriesIndex
from frame_metrics.formula.graph import is_present, make_node
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import make_column_node

ROW_COUNT = 12
DEPTH = sys.getrecursionlimit() + 100
CODES = GroupCodes(np.arange(ROW_COUNT) % 2, 2)
COLUMN = make_column_node(0)


@pytest.fixture(params=["numpy", "compiled"])
def engine(request):
    if request.param == "compiled":
        pytest.importorskip("llvmlite")
    return request.param


def evaluate_rows(expression, columns, engine):
    index = SeriesIndex(lambda: sort_rows_by_group(CODES, ROW_COUNT, engine), CODES, None)
    context = ExecutionContext(ArrayColumnSource(columns, ROW_COUNT), CODES, engine, index)
    return materialize_column(context.evaluate_row_expression(expression))


def reduce_by_group(op, term):
    return make_node(op, term, is_present(COLUMN))


def test_scan_evaluates_expression_deeper_than_recursion_limit(engine):
    term = COLUMN
    for _ in range(DEPTH):
        term = term + 1
    result = evaluate_rows(reduce_by_group(Op.MAX, term), [np.arange(ROW_COUNT)], engine)
    assert result.tolist() == [DEPTH + 10, DEPTH + 11] * 6


@pytest.mark.slow
def test_scan_evaluates_thousand_columns(engine):
    term = sum(map(make_column_node, range(1000)))
    columns = [np.full(ROW_COUNT, float(index)) for index in range(1000)]
    result = evaluate_rows(reduce_by_group(Op.SUM, term), columns, engine)
    assert result.tolist() == [6 * sum(range(1000))] * ROW_COUNT


@pytest.mark.slow
def test_context_evaluates_reductions_nested_deeper_than_recursion_limit(engine):
    aggregate = reduce_by_group(Op.MIN, COLUMN)
    for _ in range(DEPTH):
        aggregate = reduce_by_group(Op.MIN, COLUMN + aggregate)
    result = evaluate_rows(aggregate, [np.arange(ROW_COUNT) + 1], engine)
    assert result.tolist() == [DEPTH + 1, 2 * (DEPTH + 1)] * 6


def test_context_evaluates_windows_nested_deeper_than_recursion_limit():
    window = COLUMN
    for _ in range(DEPTH):
        window = make_node(Op.CUMULATIVE, window)
    last_rows_only = (np.arange(ROW_COUNT) >= ROW_COUNT - 2).astype(float)
    assert evaluate_rows(window, [last_rows_only], "numpy").tolist() == last_rows_only.tolist()


def test_scan_rejects_columns_of_different_lengths(engine):
    aggregate = reduce_by_group(Op.SUM, COLUMN + make_column_node(1))
    with pytest.raises(ValueError, match=r"\[5, 12\]"):
        evaluate_rows(aggregate, [np.zeros(ROW_COUNT), np.zeros(5)], engine)
