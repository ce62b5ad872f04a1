"""Intervals are independent of the backend, the seed, the row order and the other segments."""

import numpy as np
import polars as pl
import pytest

from frame_metrics.backends.polars import lazy as polars_lazy
from tests.interfaces import assert_close, to_column_lists

MERGEABLE_METRICS = ["a20", "wmape", "r2"]
DEPENDENCE_OPTIONS = {
    "rows": {"weight": "w"},
    "clusters": {"cluster": "store"},
    "time": {"order_by": "day"},
    "panel": {"series": ["k", "store"], "order_by": "day"},
    "averaged": {"series": ["k", "store"], "order_by": "day", "average_over": "series"},
    "folds": {"folds": "store"},
}


def create_panel(day_count=70):
    """Return three segments of eight stores. The last segment has a quarter of the days."""
    generator = np.random.default_rng(0)
    k, store, day = np.indices((3, 8, day_count)).reshape(3, -1)
    y = generator.gamma(9, 10, len(k))
    store_errors = generator.normal(0, 10 + store, (2, len(k)))
    p, q = y + store_errors + generator.normal(0, 8, day_count)[day]
    data = pl.DataFrame({"k": k, "store": store, "day": day, "y": y, "p": p, "q": q})
    data = data.with_columns(
        pl.col("day").cast(pl.Date),
        p=pl.when(pl.Series(generator.random(len(k)) > 0.03)).then("p"),
        w=pl.Series(generator.random(len(k))),
    )
    return data.filter((k < 2) | (day < day_count // 4))


def assert_tables_close(result, expected):
    result_columns = to_column_lists(result)
    expected_columns = to_column_lists(expected)
    assert list(result_columns) == list(expected_columns)
    for name, values in expected_columns.items():
        assert None not in values, name
        if isinstance(values[0], str):
            assert result_columns[name] == values
        else:
            assert_close(result_columns[name], values, rtol=1e-6, message=name)


@pytest.mark.parametrize("dependence", DEPENDENCE_OPTIONS)
def test_evaluate_gives_the_same_intervals_on_every_backend(backend_interface, dependence):
    if backend_interface.name == "spark" and dependence not in ("rows", "panel"):
        pytest.skip("slow, and the queries are the same as for DuckDB")
    data = create_panel()
    options = {"metrics": MERGEABLE_METRICS, "by": "k", "ci": 0.9, **DEPENDENCE_OPTIONS[dependence]}
    table = backend_interface.create_accessor(data).evaluate("y", "p", **options)
    assert type(table) is type(backend_interface.create_frame(data))
    assert_tables_close(table, data.regmetrics.evaluate("y", "p", **options))


def test_compare_gives_the_same_table_on_every_backend(backend_interface):
    data = create_panel()
    options = {"metrics": ["mae", "bias"], "by": "k", "order_by": "day"}
    assert_tables_close(
        backend_interface.create_accessor(data).compare("y", ["p", "q"], **options),
        data.regmetrics.compare("y", ["p", "q"], **options),
    )


@pytest.mark.parametrize("backend_interface", ["polars-lazy", "duckdb", "dask"], indirect=True)
@pytest.mark.parametrize("metric", ["medae", "rae", "spearman", "mase"])
def test_evaluate_gives_multi_pass_metrics_the_same_intervals_out_of_core(
    backend_interface, metric
):
    data = create_panel()
    options = {"metrics": metric, "by": "k", "ci": 0.9}
    if metric == "mase":
        options |= DEPENDENCE_OPTIONS["panel"]
    assert_tables_close(
        backend_interface.create_accessor(data).evaluate("y", "p", **options),
        data.regmetrics.evaluate("y", "p", **options),
    )


@pytest.mark.parametrize("backend_interface", ["duckdb", "dask"], indirect=True)
def test_evaluate_rejects_clusters_for_an_unmergeable_metric_out_of_core(backend_interface):
    accessor = backend_interface.create_accessor(create_panel())
    with pytest.raises(ValueError, match=r"'medae'.*independent rows"):
        accessor.evaluate("y", "p", metrics=["mae", "medae"], ci=0.9, cluster="store")


@pytest.mark.parametrize("backend_interface", ["duckdb", "dask"], indirect=True)
def test_weak_segments_rejects_an_out_of_core_backend(backend_interface):
    with pytest.raises(TypeError, match="pandas or Polars frame"):
        backend_interface.create_accessor(create_panel()).weak_segments("y", "p", features="k")


@pytest.fixture
def streaming_only(monkeypatch):
    """Stream LazyFrames in small batches, and make collecting their rows fail."""
    monkeypatch.setattr(polars_lazy, "BATCH_ROWS", 200)
    monkeypatch.setattr(polars_lazy.LazyPolarsBackend, "collect", None)


@pytest.mark.usefixtures("streaming_only")
@pytest.mark.parametrize("method", ["evaluate", "compare"])
@pytest.mark.parametrize("dependence", ["rows", "clusters", "time"])
def test_accessor_method_streams_a_lazy_frame_for_intervals(method, dependence):
    data = create_panel()
    options = {"by": "k", "ci": 0.9, **DEPENDENCE_OPTIONS[dependence]}
    assert_tables_close(
        getattr(data.lazy().regmetrics, method)("y", ["p", "q"], **options),
        getattr(data.regmetrics, method)("y", ["p", "q"], **options),
    )


@pytest.mark.usefixtures("streaming_only")
@pytest.mark.parametrize("dependence", ["rows", "clusters", "time"])
@pytest.mark.slow
def test_report_streams_a_lazy_frame_for_intervals(dependence):
    data = create_panel()
    options = {"by": "k", "ci": 0.9, **DEPENDENCE_OPTIONS[dependence]}
    table = data.lazy().regmetrics.report("y", "p", **options).table
    expected = data.regmetrics.report("y", "p", **options).table
    assert_close(table["low"], expected["low"], rtol=1e-6)


@pytest.mark.parametrize("dependence", DEPENDENCE_OPTIONS)
def test_evaluate_is_independent_of_seed_row_order_and_other_segments(dependence):
    data = create_panel(200)
    options = {"metrics": [*MERGEABLE_METRICS, "medae", "spearman"], "by": "k", "ci": 0.9}
    options |= DEPENDENCE_OPTIONS[dependence]
    expected = data.regmetrics.evaluate("y", "p", **options)
    for k in (0, 2):
        segment = data.filter(k=k).sample(fraction=1, shuffle=True, seed=0)
        table = segment.regmetrics.evaluate("y", "p", seed=7, **options)
        assert_tables_close(table, expected.filter(k=k))
