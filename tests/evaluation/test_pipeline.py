"""The preparation pipeline and eager execution, called without an accessor."""

import pytest

from frame_metrics.backends.dispatch import create_backend
from frame_metrics.errors import UnknownColumnError
from frame_metrics.evaluation.execution import compute_scores, compute_state
from frame_metrics.evaluation.pipeline import prepare_query
from frame_metrics.metrics.registry import resolve_metrics
from frame_metrics.planning.query import QuerySpec
from tests.evaluation.retail_data import FORECASTS, WEEK
from tests.interfaces import REFERENCE, assert_close

METRICS = resolve_metrics(["mae"])


def test_prepare_query_runs_every_step_in_one_call(backend_interface):
    long = FORECASTS.unpivot(["p", "q"], index=["item", "state", "ds", "y"], variable_name="name")
    options = {"sum_to": ["state", "ds"], "average_over": WEEK}
    query = QuerySpec("y", "value", METRICS, model="name", **options)
    scores = compute_scores(
        *prepare_query(create_backend(backend_interface.create_frame(long)), query, "state")
    )
    assert scores.keys.get_labels("state") == ["a", "b"]
    for model, outputs in zip("pq", scores.by_model, strict=True):
        by_week = REFERENCE.compute_values(
            FORECASTS, "mae", predicted=model, by=["state", WEEK], sum_to=["state", "ds"]
        )
        assert_close(outputs.values["mae"], [sum(by_week[:2]) / 2, sum(by_week[2:]) / 2])


def test_prepare_query_is_idempotent(backend_interface):
    query = QuerySpec("y", "p", METRICS, average_over=WEEK)
    backend = create_backend(backend_interface.create_frame(FORECASTS))
    first = prepare_query(backend, query, ["state", WEEK])
    second = prepare_query(*first)
    assert second.query is first.query
    assert second.keys == first.keys
    assert_close(
        compute_scores(*second).by_model[0].values["mae"],
        compute_scores(*first).by_model[0].values["mae"],
    )


@pytest.mark.parametrize("function", [prepare_query, compute_scores, compute_state])
def test_entry_point_validates_columns(function):
    with pytest.raises(UnknownColumnError, match="'absent'"):
        function(create_backend(FORECASTS.lazy()), QuerySpec("y", "absent", METRICS))


def test_compute_scores_raises_for_invalid_rows_only_if_validating(backend_interface):
    data = {"y": [1, 2], "p": [2, 4], "w": [-1, 1], "k": [0, 1]}
    backend = create_backend(backend_interface.create_frame(data))
    query = QuerySpec("y", "p", METRICS, weight="w")
    with pytest.raises(ValueError, match="weights in 'w'"):
        compute_scores(backend, query, ["k"])
    [outputs] = compute_scores(backend, query, ["k"], validate=False).by_model
    assert_close(outputs.values["mae"], [None, 2])
