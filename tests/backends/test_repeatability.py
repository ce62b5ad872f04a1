"""Lazy sources whose rows, or whose row order, change between readings."""

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.backends.polars import lazy


def test_lazy_lags_after_join_equal_eager_lags():
    left = pl.DataFrame({"k": np.arange(200_000), "y": np.arange(200_000.0) ** 2})
    right = pl.DataFrame({"k": np.arange(400_000)[::-1], "p": 0.0})
    result = left.lazy().join(right.lazy(), on="k", how="left").regmetrics.mase("y", "p")
    expected = left.with_columns(p=0.0).regmetrics.mase("y", "p")
    assert result.collect().item() == pytest.approx(expected)


def test_lazy_lags_need_order_by_after_group_by():
    rows = pl.LazyFrame({"t": [1, 2, 3], "y": [1.0, 3.0, 5.0], "p": [2.0, 4.0, 6.0]})
    totals = rows.group_by("t").sum()
    for unordered in (totals, rows.unique(), rows.sort("t").unique().filter(pl.col("y") > 0)):
        with pytest.raises(ValueError, match="order_by"):
            unordered.regmetrics.mase("y", "p")
    for ordered in (
        totals.sort("t"),
        rows.group_by("t", maintain_order=True).sum(),
        rows.join(totals, on="t", how="left"),
    ):
        assert ordered.regmetrics.mase("y", "p").collect().item() == 0.5
    assert totals.regmetrics.mase("y", "p", order_by="t").collect().item() == 0.5


def create_changing_source():
    """Return a LazyFrame that has the same number of rows, but other values, in each reading."""
    generator = np.random.default_rng(0)
    return pl.defer(
        lambda: pl.DataFrame({"y": generator.random(40), "p": generator.random(40)}),
        schema={"y": pl.Float64, "p": pl.Float64},
    )


def test_lazy_two_pass_metric_rejects_changed_values(monkeypatch):
    monkeypatch.setattr(lazy, "BATCH_ROWS", 16)
    with pytest.raises(Exception, match="returned other rows"):
        create_changing_source().regmetrics.rae("y", "p").collect()


def test_lazy_report_rejects_changed_values():
    with pytest.raises(ValueError, match="returned other rows"):
        create_changing_source().regmetrics.report("y", "p", segments=["p"])


def test_lazy_result_can_be_collected_again_after_its_source_changes():
    result = create_changing_source().regmetrics.mae("y", "p")
    assert result.collect().item() != result.collect().item()


REPEATED_READINGS = {
    "interval": lambda accessor: accessor.evaluate("y", "p", metrics="medae", ci=0.95),
    "comparison": lambda accessor: accessor.compare("y", "p", baseline="b", order_by="b"),
    "report": lambda accessor: accessor.report("y", "p", metrics="medae", segments=["k"]),
    "averages": lambda accessor: accessor.report("y", "p", average_over="k", segments=["k"]),
}


@pytest.mark.parametrize("call", REPEATED_READINGS)
def test_sql_call_rejects_a_sample_of_fixed_size(call):
    with pytest.importorskip("duckdb").connect() as connection:
        connection.execute(
            "CREATE TABLE t AS SELECT range % 3 AS k, sqrt(range) AS y, ln(range + 1) AS p, "
            "cos(range) AS b FROM range(5000)"
        )
        sample = connection.sql("SELECT * FROM t ORDER BY random() LIMIT 60")
        with pytest.raises(ValueError, match="returned other rows"):
            REPEATED_READINGS[call](fm.regmetrics(sample))


def test_sql_accessor_can_be_reused_after_its_table_changes():
    with pytest.importorskip("duckdb").connect() as connection:
        connection.execute("CREATE TABLE t AS SELECT 1.0 AS y, 2.0 AS p")
        accessor = fm.regmetrics(connection.table("t"))
        accessor.report("y", "p")
        connection.execute("INSERT INTO t VALUES (3, 5)")
        assert accessor.report("y", "p").scores[0].by_model[0].values["mae"] == [1.5]


@pytest.mark.slow
@pytest.mark.parametrize("call", REPEATED_READINGS)
def test_dask_call_rejects_changed_values(call):
    dd = pytest.importorskip("dask.dataframe")
    generator = np.random.default_rng(0)
    rows = pl.DataFrame({"k": np.arange(60) % 3, "y": np.arange(60.0), "p": 1.0, "b": 2.0})
    source = dd.from_pandas(rows.to_pandas(), npartitions=2).map_partitions(
        lambda partition: partition.assign(p=generator.random(len(partition)))
    )
    # A distributed worker would get a copy of the generator, and so draw the same values each time.
    in_process = {"scheduler": "synchronous", "dataframe.shuffle.method": "tasks"}
    with (
        pytest.importorskip("dask").config.set(in_process),
        pytest.raises(ValueError, match="returned other rows"),
    ):
        REPEATED_READINGS[call](fm.regmetrics(source))
