"""The backend protocol, with one test body for every backend."""

import pickle

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.backends.base import TooManySegmentsError
from frame_metrics.backends.dispatch import create_backend
from frame_metrics.backends.state import SegmentState
from frame_metrics.errors import UnknownColumnError
from frame_metrics.formula.graph import is_present, make_node, where
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import make_column_node
from frame_metrics.metrics.registry import resolve_metrics
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows
from tests.catalogue import create_sample_frame
from tests.interfaces import assert_close, to_column_lists

DATA = pl.DataFrame(
    {
        "x": [4.0, None, 1.0, 8.0, None, 2.0],
        "group": ["b", "c", "a", None, "a", "b"],
        "id": [0, 1, 2, 3, 4, 5],
    }
)
X = make_column_node("x")


@pytest.fixture
def backend(backend_interface):
    return create_backend(backend_interface.create_frame(DATA))


def get_values(frame, name):
    return frame.get_keys([name]).get_labels(name)


def test_aggregate_columns_returns_every_group_in_key_order(backend):
    formulas = {"sum": make_node(Op.SUM, X, is_present(X)), "missing": count_rows(~is_present(X))}
    aggregates = backend.aggregate_columns(formulas, ["group"])
    assert aggregates.keys.get_labels("group") == ["a", "b", "c", None]
    assert aggregates.values["sum"].tolist() == [1, 6, 0, 8]
    assert aggregates.values["missing"].tolist() == [1, 0, 1, 0]


def test_aggregate_columns_returns_one_segment_without_keys(backend):
    aggregates = backend.aggregate_columns({"max": make_node(Op.MAX, X, is_present(X))})
    assert aggregates.values["max"].tolist() == [8]


def test_aggregate_columns_raises_for_unknown_column(backend):
    with pytest.raises(UnknownColumnError, match="'absent'"):
        backend.aggregate_columns({"rows": count_rows(X > 0)}, ["absent"])


def test_get_distinct_returns_sorted_values_with_missing_last(backend):
    assert get_values(backend.get_distinct(["group"]), "group") == ["a", "b", "c", None]


def test_get_distinct_raises_above_max_segments(backend):
    assert backend.get_distinct(["group"], max_segments=4).row_count == 4
    with pytest.raises(TooManySegmentsError):
        backend.get_distinct(["group"], max_segments=3)


def test_with_computed_keys_adds_column_to_new_backend_only(backend):
    keyed = backend.with_computed_keys({"is_large": where(X > 3, 1, 0)})
    assert keyed.has_column("is_large")
    assert not backend.has_column("is_large")
    assert get_values(keyed.get_distinct(["is_large"]), "is_large") == [0, 1]


def test_get_top_rows_skips_missing_values(backend):
    assert sorted(get_values(backend.get_top_rows(X, ["id"], 2), "id")) == [0, 3]
    assert sorted(get_values(backend.get_top_rows(X, ["id"], 9), "id")) == [0, 2, 3, 5]


def test_get_first_rows_returns_at_most_row_count(backend):
    assert backend.get_first_rows(["id"], 2).row_count == 2


def test_sample_rows_is_reproducible(backend_interface):
    backend = create_backend(backend_interface.create_frame({"id": np.arange(1000)}))
    first, second = (get_values(backend.sample_rows(["id"], 100, 1000), "id") for _ in range(2))
    assert sorted(first) == sorted(second)
    assert 60 < len(set(first)) == len(first) < 140


def test_aggregate_state_merges_across_column_names_after_pickling(backend_interface):
    data = create_sample_frame(0)
    metrics = resolve_metrics(["r2", "max_error"])
    query = QuerySpec("y", "p", metrics)
    parts = [
        (data[:100], query),
        (data[100:].rename({"y": "sold", "p": "planned"}), QuerySpec("sold", "planned", metrics)),
    ]
    states = []
    for rows, part_query in parts:
        backend = create_backend(backend_interface.create_frame(rows))
        state = backend.aggregate_state(part_query.to_aggregation(["k"]))
        states.append(pickle.loads(pickle.dumps(state)))
    [outputs] = SegmentState.concatenate(states).roll_up(["k"]).finalize(query.plan).by_model
    expected = to_column_lists(fm.regmetrics(data).evaluate("y", "p", metrics=metrics, by="k"))
    for name in metrics:
        assert_close(outputs.values[name], expected[name])
