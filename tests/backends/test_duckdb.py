"""Results on DuckDB do not depend on the connection's catalog or settings."""

import datetime as dt
import functools
import re

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import frame_metrics as fm

duckdb = pytest.importorskip("duckdb")

from frame_metrics.backends.sql.duckdb import NARWHALS_FUNCTIONS  # noqa: E402
from tests.catalogue import ALL_METRICS  # noqa: E402

pytestmark = pytest.mark.slow

ROW_COUNT = 24
CALLS = {
    "evaluate": lambda accessor: accessor.evaluate(
        "y", ["p", "q"], by="group", metrics=["mape", "r2", "rmsle", "medae"]
    ),
    "zero denominator": lambda accessor: accessor.wmape("y", "p", by="y"),
    "zero base": lambda accessor: accessor.tweedie_deviance("y", "p", by="p", power=3),
    "intervals": lambda accessor: accessor.evaluate("y", "p", by="group", metrics=["mae"], ci=0.9),
    "computed keys": lambda accessor: accessor.mae(
        "y",
        "p",
        by=[fm.period("time", "5h"), fm.period("text", "1mo"), fm.bins("q", [0])],
    ),
    "lags": lambda accessor: accessor.mase("y", "p", series="group", order_by="text", step="row"),
    "worst_rows": lambda accessor: accessor.worst_rows("y", "q", n=3, row_ids=["group", "time"]),
    "report": lambda accessor: accessor.report("y", "p", metrics=["mae"], by="group").table,
}


def create_relation(setup_sql=None):
    generator = np.random.default_rng(0)
    start = dt.datetime(2024, 1, 25)
    frame = pl.DataFrame(
        {
            "y": [np.nan, *generator.integers(0, 5, ROW_COUNT - 1).astype(float)],
            "p": generator.integers(0, 5, ROW_COUNT),
            "q": generator.normal(size=ROW_COUNT),
            "group": ["a, 'b'", "A, 'B'", None, "NULL"] * (ROW_COUNT // 4),
            "time": [start + dt.timedelta(hours=13 * index) for index in range(ROW_COUNT)],
        }
    ).with_columns(text=pl.col("time").dt.strftime("%Y-%m-%dT%H:%M:%S+02:00"))
    connection = duckdb.connect()
    connection.from_arrow(frame.to_arrow()).create("predictions")
    if setup_sql is not None:
        connection.execute(setup_sql)
    return connection.table("predictions")


@functools.cache
def compute_results(setup_sql=None):
    accessor = fm.regmetrics(create_relation(setup_sql))
    return {name: call(accessor).pl() for name, call in CALLS.items()}


def create_macros(*signatures):
    return "; ".join(f"CREATE MACRO {signature} AS 7" for signature in signatures)


@pytest.mark.parametrize(
    "setup_sql",
    [
        "CREATE TABLE rows AS SELECT 1; CREATE TABLE report AS SELECT 1; "
        "CREATE TEMP VIEW frame_metrics_view AS SELECT 1; CREATE TABLE probe AS SELECT 1",
        create_macros("nullif(a, b)", "epoch_us(a)", "epoch(a)", "year(a)", "to_hours(a)"),
        "SET default_order = 'DESC'; SET default_null_order = 'NULLS_FIRST'; "
        "SET integer_division = true; SET ieee_floating_point_ops = false; "
        "SET TimeZone = 'Asia/Tokyo'; SET default_collation = 'nocase'; "
        "SET preserve_identifier_case = false; SET python_enable_replacements = false",
        "SET enable_external_access = false; SET preserve_insertion_order = false",
    ],
    ids=["tables", "macros", "settings", "no external access"],
)
def test_accessor_ignores_catalog_and_settings(setup_sql):
    expected = compute_results()
    for name, result in compute_results(setup_sql).items():
        assert_frame_equal(result, expected[name])


def test_period_of_zoned_column_follows_session_time_zone_without_casts():
    connection = duckdb.connect()
    connection.execute("SET TimeZone = 'Asia/Tokyo'; SET disable_timestamptz_casts = true")
    relation = connection.sql("SELECT 1e0 AS y, 3e0 AS p, TIMESTAMPTZ '2024-01-01 20:00Z' AS time")
    result = fm.regmetrics(relation).mae("y", "p", by=fm.period("time", "1d"))
    assert result.fetchall() == [(dt.date(2024, 1, 2), 2.0)]


@pytest.mark.parametrize("name", ["abs", "mean", "count", "isnan"])
def test_accessor_raises_for_redefined_builtin(name):
    accessor = fm.regmetrics(create_relation(create_macros(f"{name}(a)")))
    with pytest.raises(ValueError, match=f"macro '{name}'"):
        accessor.mae("y", "p")


def test_accessor_accepts_redefined_builtin_that_query_does_not_call():
    accessor = fm.regmetrics(create_relation(create_macros("exp(a, b)")))
    assert_frame_equal(accessor.wmape("y", "p", by="y").pl(), compute_results()["zero denominator"])


def test_narwhals_functions_lists_every_unqualified_function():
    accessor = fm.regmetrics(create_relation())
    called = set()
    for metric in ALL_METRICS.values():
        try:
            result = accessor.evaluate("y", "p", metrics=[metric], order_by="time", by="group")
        except ValueError, KeyError:  # The metric needs other columns, or does not run in SQL.
            continue
        sql = result.sql_query().replace(f'"{metric.name}"', "value")
        called |= set(re.findall(r'(?<![\w."])"?([a-z_0-9]+)"?\(', sql))
    window_functions = {"lag", "rank", "row_number"}  # A macro with OVER is a binder error.
    assert "abs" in called
    unlisted = called - window_functions - NARWHALS_FUNCTIONS.keys()
    assert not unlisted


def test_view_of_result_survives_reordered_columns():
    connection = duckdb.connect()
    connection.execute('CREATE TABLE t AS SELECT 10e0 AS "y ""1"".x", 8e0 AS p')
    result = fm.regmetrics(connection.table("t")).mape('y "1".x', "p")
    connection.execute(f"CREATE VIEW scores AS {result.sql_query()}")
    connection.execute('CREATE OR REPLACE TABLE t AS SELECT p, "y ""1"".x" FROM t')
    assert connection.table("scores").fetchall() == [(0.2,)]


def test_accessor_distinguishes_names_that_differ_in_case():
    relation = duckdb.connect().sql('SELECT 10e0 AS y, 8e0 AS "Y"')
    assert fm.regmetrics(relation).mape("y", "Y").fetchall() == [(0.2,)]
