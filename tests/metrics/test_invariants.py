"""Invariants that hold for every built-in metric, on seeded data."""

from itertools import batched

import numpy as np
import polars as pl
import pytest

from tests.catalogue import (
    ALL_METRICS,
    ORDERED_METRICS,
    UNORDERED_METRICS,
    create_edge_case_frame,
    create_sample_frame,
)
from tests.interfaces import REFERENCE, assert_close, to_column_lists

TOTAL_METRICS = {name for name, metric in ALL_METRICS.items() if metric.is_total}
ROW_COUNT_METRICS = {"adjusted_r2", "residual_std", "rpd"}
INTERPOLATED_METRICS = {"residual_quantile", "abs_error_quantile", "rpiq"}
METRICS_PER_QUERY = 12  # one query or kernel for all metrics would be slow to compile


def assert_defined_and_close(table, expected, names):
    for name in names:
        assert not np.isnan(np.array(expected[name], float)).any(), f"{name} is not exercised"
        assert_close(table[name], expected[name], message=name)


def get_supported_names(interface):
    """Return the names of the metrics that `interface` supports. SQL has no arctangent."""
    is_sql = interface.kind == "cluster" and interface.name != "dask"
    return [name for name in ALL_METRICS if not (is_sql and name == "maape")]


def evaluate_in_batches(interface, data, **options):
    table = {}
    for names in batched(get_supported_names(interface), METRICS_PER_QUERY, strict=False):
        table |= interface.evaluate(data, {name: ALL_METRICS[name] for name in names}, **options)
    return table


def assert_matches_reference(interface, by, weight):
    data = create_sample_frame(1, missing_fraction=0.05)
    options = {"by": by, "weight": weight, "order_by": "t"}
    table = evaluate_in_batches(interface, data, **options)
    expected = REFERENCE.evaluate(data, ALL_METRICS, **options)
    assert_defined_and_close(table, expected, get_supported_names(interface))


@pytest.mark.parametrize(("by", "weight"), [("k", None), (None, "w")])
def test_evaluate_matches_the_reference_with_keys_or_weights(interface, by, weight):
    assert_matches_reference(interface, by, weight)


@pytest.mark.slow
@pytest.mark.parametrize(("by", "weight"), [(None, None), ("k", "w")])
def test_evaluate_matches_the_reference_with_both_keys_and_weights_or_neither(local, by, weight):
    assert_matches_reference(local, by, weight)


@pytest.mark.slow
@pytest.mark.parametrize("weight", [None, "w"])
def test_evaluate_matches_the_reference_on_edge_case_values(interface, weight):
    if interface.name in ("spark", "dask") and weight:
        pytest.skip("slow, and DuckDB and pandas run the same code with weights")
    data = create_edge_case_frame(1)
    options = {"by": "k", "weight": weight, "order_by": "t"}
    table = evaluate_in_batches(interface, data, **options)
    expected = REFERENCE.evaluate(data, ALL_METRICS, **options)
    for name in get_supported_names(interface):
        assert_close(table[name], expected[name], atol=1e-9, message=name)


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("values", ["edge_cases", "outliers"])
def test_rolling_window_equals_evaluate_on_its_rows(values, weight, lazy):
    if values == "edge_cases":
        data = create_edge_case_frame(2, 300)
    else:  # an outlier must cause no more than a rounding error after it leaves the window
        scale = 1 + 1e6 * (pl.col("t") % 40 == 0)
        data = create_sample_frame(2, 300, missing_fraction=0.05).with_columns(
            pl.col("y", "p") * scale
        )
    data = data.sort("t")
    rows = pl.concat(data[max(end - 4, 0) : end + 1].with_columns(k=end) for end in range(300))
    expected = REFERENCE.evaluate(rows, ALL_METRICS, by="k", weight=weight)
    expressions = pl.col("y").regmetrics.evaluate("p", metrics=ALL_METRICS, weight=weight)
    windows = (data.lazy() if lazy else data).rolling("t", period="5i")
    table = to_column_lists(windows.agg(expressions))
    for name in ALL_METRICS:  # some values are square roots of a rounding error
        assert_close(table[name], expected[name], atol=1e-6, message=name)


@pytest.mark.slow
@pytest.mark.parametrize(("by", "weight"), [(None, None), ("k", None), (None, "w"), ("k", "w")])
def test_evaluate_is_independent_of_the_block_size(array_engine, by, weight, request):
    data = create_sample_frame(2, rows=400, missing_fraction=0.05)
    options = {"by": by, "weight": weight, "order_by": "t"}
    expected = REFERENCE.evaluate(data, ALL_METRICS, **options)
    request.getfixturevalue("tiny_blocks")  # only after the reference has run
    table = evaluate_in_batches(array_engine, data, **options)
    assert_defined_and_close(table, expected, ALL_METRICS)


@pytest.mark.slow
@pytest.mark.parametrize("segment_count", [1, 7, 70_000])
def test_evaluate_is_correct_across_default_block_and_thread_boundaries(
    array_engine, segment_count
):
    data = create_sample_frame(3, rows=300_001, segments=segment_count, missing_fraction=0.02)
    metrics = ["a20", "mae", "medae", "max_error", "rae", "r2", "mase"]
    options = {"by": None if segment_count == 1 else "k", "order_by": "t"}
    table = array_engine.evaluate(data, metrics, **options)
    expected = data.lazy().regmetrics.evaluate("y", "p", metrics=metrics, **options).collect()
    assert table["n"] == expected["n"].to_list()
    for name in metrics:
        assert_close(table[name], expected[name], message=name)


@pytest.fixture(params=[0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def seed(request):
    return request.param


@pytest.mark.parametrize("weight", [None, "w"])
def test_evaluate_by_key_equals_evaluate_on_each_segment(in_memory, seed, weight):
    data = create_sample_frame(seed, missing_fraction=0.05)
    segment_tables = [
        in_memory.evaluate(segment, ALL_METRICS, weight=weight)
        for segment in data.sort("k", maintain_order=True).partition_by("k")
    ]
    expected = {name: [table[name][0] for table in segment_tables] for name in ALL_METRICS}
    table = in_memory.evaluate(data, ALL_METRICS, by="k", weight=weight)
    assert_defined_and_close(table, expected, ALL_METRICS)


@pytest.mark.parametrize("weight", [None, "w"])
def test_evaluate_with_order_by_equals_evaluate_on_sorted_rows(in_memory, seed, weight):
    data = create_sample_frame(seed, missing_fraction=0.05)
    table = in_memory.evaluate(data, ALL_METRICS, by="k", weight=weight, order_by="t")
    expected = in_memory.evaluate(data.sort("t"), ALL_METRICS, by="k", weight=weight)
    assert_defined_and_close(table, expected, ALL_METRICS)


def test_evaluate_scales_only_totals_when_weights_are_rescaled(in_memory, seed):
    data = create_sample_frame(seed, missing_fraction=0.05)
    rescaled = data.with_columns(pl.col("w") * 0.1)
    table = in_memory.evaluate(rescaled, ALL_METRICS, by="k", weight="w")
    expected = in_memory.evaluate(data, ALL_METRICS, by="k", weight="w")
    assert_defined_and_close(table, expected, ALL_METRICS.keys() - TOTAL_METRICS)
    for name in TOTAL_METRICS:
        assert_close(table[name], np.array(expected[name]) * 0.1, message=name)


def test_evaluate_treats_a_zero_weight_as_a_dropped_row(in_memory, seed):
    data = create_sample_frame(seed).with_columns(pl.col("w") - 1)
    has_weight = pl.col("w") > 0
    corrupted = data.with_columns(p=pl.when(has_weight).then("p").otherwise(-np.inf))
    table = in_memory.evaluate(corrupted, UNORDERED_METRICS, by="k", weight="w")
    expected = in_memory.evaluate(data.filter(has_weight), UNORDERED_METRICS, by="k", weight="w")
    assert_defined_and_close(table, expected, [*UNORDERED_METRICS, "n"])


def test_evaluate_treats_a_zero_weight_as_a_missing_weight_for_ordered_metrics(in_memory, seed):
    data = create_sample_frame(seed).with_columns(pl.col("w") - 1)
    with_nulls = data.with_columns(pl.col("w").replace(0, None))
    table = in_memory.evaluate(data, ORDERED_METRICS, by="k", weight="w")
    expected = in_memory.evaluate(with_nulls, ORDERED_METRICS, by="k", weight="w")
    assert_defined_and_close(table, expected, ORDERED_METRICS)


def test_evaluate_treats_integer_weights_as_repeated_rows(in_memory, seed):
    data = create_sample_frame(seed)
    repeated = data[np.arange(len(data)).repeat(data["w"].cast(int))]
    table = in_memory.evaluate(data, UNORDERED_METRICS, by="k", weight="w")
    expected = in_memory.evaluate(repeated, UNORDERED_METRICS, by="k")
    names = UNORDERED_METRICS.keys() - ROW_COUNT_METRICS - INTERPOLATED_METRICS
    assert_defined_and_close(table, expected, names)


def test_evaluate_is_undefined_without_rows(in_memory):
    empty = create_sample_frame(0).clear()
    table = in_memory.evaluate(empty, ALL_METRICS)
    assert {name: table[name] for name in ALL_METRICS} == {name: [None] for name in ALL_METRICS}
    assert in_memory.evaluate(empty, ALL_METRICS, by="k", order_by="t")["n"] == []


def test_evaluate_stays_within_the_declared_range(seed):
    table = REFERENCE.evaluate(
        create_sample_frame(seed, rows=400, segments=80), ALL_METRICS, by="k"
    )
    for name, metric in ALL_METRICS.items():
        values = [value for value in table[name] if value is not None]
        low, high = metric.range
        assert low - 1e-12 <= min(values) <= max(values) <= high + 1e-12, name


def test_evaluate_gives_exact_predictions_the_best_value():
    exact = create_sample_frame(0).with_columns(p="y", lo="y", hi="y", sd=0.0)
    table = REFERENCE.evaluate(exact, ALL_METRICS | {"normal_crps": "normal_crps(std=sd)"})
    undefined_or_tied = {"error_gini", "iic", "relative_mae", "calibration"}
    for name, metric in ALL_METRICS.items():
        if metric.best is not None and name not in undefined_or_tied:
            assert_close(table[name], [metric.best], message=name)
