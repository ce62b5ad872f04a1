"""The accessors and the period axis of the score table."""

import numpy as np
import pytest

from frame_metrics.backends.score_table import PeriodAxis, ScoreTable
from frame_metrics.evaluation.dimension_scores import KeyColumn, SegmentIndex
from frame_metrics.planning.outputs import Outputs, RowCounts


def create_table(values, periods=None):
    """Create a table of one model and the segments a and b, with `values` as its MAE."""
    counts = np.ones(len(values))
    outputs = Outputs(RowCounts(counts, 0 * counts, counts), {"mae": np.array(values)}, {})
    keys = SegmentIndex("k", ["a", "b"], columns=[KeyColumn("k", ["a", "b"])])
    return ScoreTable(keys, [outputs], ["p"], periods)


@pytest.fixture
def period_table():
    """Segment a has the periods 7 and 9, and segment b only period 9."""
    return create_table([1.0, 2.0, 3.0], PeriodAxis(np.array([7, 9, 9]), np.array([0, 0, 1])))


def test_take_selects_segments_with_their_keys():
    table = create_table([1.0, 2.0]).take(np.array([1]))
    assert table.keys.labels == table.keys.columns[0].values == ["b"]
    assert table.get_values("mae").tolist() == [[2]]


def test_take_with_a_period_axis_keeps_all_keys(period_table):
    table = period_table.take(np.array([2]))
    assert table.keys.labels == ["a", "b"]
    assert (table.periods.numbers.tolist(), table.periods.segments.tolist()) == ([9], [1])


def test_get_interval_is_nan_without_intervals():
    assert np.isnan(create_table([1.0, 2.0]).get_interval("mae")).all()


def test_to_period_grid_fills_absent_rows_with_nan(period_table):
    grid = period_table.to_period_grid(period_table.get_values("mae"), [7, 8, 9])
    np.testing.assert_array_equal(grid[..., 0], [[1, np.nan], [np.nan, np.nan], [2, 3]])


def test_to_period_grid_keeps_segments_without_rows(period_table):
    table = period_table.take(np.array([0]))
    assert table.to_period_grid(table.get_values("mae"), [7]).shape == (1, 2, 1)
