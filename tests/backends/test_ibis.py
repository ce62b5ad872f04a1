"""Ibis tables give the values of pandas: on PostgreSQL, on DuckDB, and as SQL on ClickHouse."""

import datetime as dt
import math

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import frame_metrics as fm
from tests.interfaces import to_column_lists

ibis = pytest.importorskip("ibis")

from frame_metrics.backends.sql.ibis import DATABASES  # noqa: E402

pytestmark = pytest.mark.slow

SPECIAL_ROWS = {
    "zeros": [(0, 0), (0, 1), (0, 0)],
    "negative": [(-2, 1), (3, -4), (1, 1)],
    "infinite": [(1, math.inf), (2, math.inf), (3, 4)],
    "missing": [(math.nan, 1), (None, 2), (1, math.nan)],
    "constant": [(0.1, 0.1), (0.1, 0.3), (0.1, 0.2)],
    "large errors": [(1, 900), (900, 1), (5, 6)],
    "large offset": [(1e9 + 1, 1e9 + 2), (1e9 + 3, 1e9 + 2), (1e9 + 4, 1e9 + 4)],
}
CALLS = {
    "domain errors": lambda accessor: accessor.evaluate(
        "y", "p", by="group", metrics=["mape", "a20", "rmsle", "log_cosh", "max_error", "r2"]
    ),
    "powers": lambda accessor: accessor.tweedie_deviance("y", "p", by="group", power=1.5),
    "order statistics": lambda accessor: accessor.evaluate(
        "y", "p", by="group", metrics=["medae", "spearman"]
    ),
    "models and weights": lambda accessor: accessor.evaluate(
        "y", ["p", "count"], weight="count", metrics=["wmape"], by=fm.period("time", "1mo")
    ),
    "computed keys": lambda accessor: accessor.mae(
        "y", "p", by=[fm.period("time", "1w"), fm.bins("count", [2, 10])]
    ),
    "lags": lambda accessor: accessor.mase(
        "y", "p", by="group", series="group", order_by="time", step="row"
    ),
}


@pytest.fixture(scope="module")
def rows():
    generator = np.random.default_rng(0)
    records = [(group, *pair) for group, pairs in SPECIAL_ROWS.items() for pair in pairs]
    records += [(group, *generator.uniform(1, 9, 2)) for group in ["", None] * 8]
    frame = pl.DataFrame(records, {"group": pl.String, "y": float, "p": float}, orient="row")
    start = dt.datetime(2024, 1, 25, microsecond=700_000)
    return frame.with_columns(
        count=generator.integers(1, 15, len(frame)),
        time=pl.Series([start + dt.timedelta(hours=13 * index) for index in range(len(frame))]),
    )


def assert_same_table(actual, expected):
    actual, expected = (pl.DataFrame(to_column_lists(table)) for table in (actual, expected))
    assert_frame_equal(actual, expected, check_dtypes=False, rel_tol=1e-6, abs_tol=1e-12)


def create_unbound_table(rows):
    return ibis.table(ibis.Schema.from_polars(rows.schema), "predictions")


@pytest.mark.parametrize("name", CALLS)
def test_accessor_matches_polars(warehouse, rows, name):
    result = CALLS[name](warehouse.create_accessor(rows))
    assert isinstance(result, ibis.Table)
    assert_same_table(result, CALLS[name](fm.regmetrics(rows)))


@pytest.mark.parametrize("name", CALLS)
def test_to_sql_of_unbound_table_compiles_and_runs_on_clickhouse(rows, name, tmp_path):
    chdb_session = pytest.importorskip("chdb.session")
    result = CALLS[name](fm.regmetrics(create_unbound_table(rows)))
    queries = {dialect: ibis.to_sql(result, dialect=dialect, pretty=False) for dialect in DATABASES}
    path = tmp_path / "predictions.arrow"
    rows.write_ipc(path, compat_level=pl.CompatLevel.oldest())
    view = f"CREATE OR REPLACE VIEW predictions AS SELECT * FROM file('{path}', Arrow)"
    with chdb_session.Session() as session:
        session.query(view)
        table = pl.from_arrow(session.query(queries["clickhouse"], "ArrowTable"))
    assert_same_table(table, CALLS[name](fm.regmetrics(rows)))


def test_evaluate_intervals_match_polars(warehouse, rows):
    rows = rows.tail(16)
    options = {"metrics": ["mae"], "by": "group", "ci": 0.9}
    result = warehouse.create_accessor(rows).evaluate("y", "p", **options)
    assert_same_table(result, rows.regmetrics.evaluate("y", "p", **options))


def test_period_of_zoned_column_is_in_utc(warehouse, rows):
    rows = rows.tail(4).with_columns(pl.col("time").dt.replace_time_zone("UTC"))
    key = fm.period("time", "6h")
    result = warehouse.create_accessor(rows).mae("y", "p", by=key)
    assert_same_table(result, rows.regmetrics.mae("y", "p", by=key))


@pytest.mark.filterwarnings("ignore:fetch_arrow_table")  # Ibis calls it.
def test_accessor_skips_nan_in_parquet(tmp_path):
    path = tmp_path / "rows.parquet"
    pl.DataFrame({"y": [1.0, math.nan, 3.0], "p": 2.0}).write_parquet(path, use_pyarrow=True)
    table = ibis.duckdb.connect().read_parquet(path)
    assert to_column_lists(fm.regmetrics(table).mae("y", "p")) == {"mae": [1.0]}


def test_accessor_raises_for_database_without_nan():
    table = ibis.sqlite.connect().create_table("rows", schema={"y": "float64", "p": "float64"})
    with pytest.raises(TypeError, match="sqlite"):
        fm.regmetrics(table).mae("y", "p")


def test_accessor_raises_if_unbound_table_must_be_read(rows):
    with pytest.raises(ValueError, match="no connection"):
        fm.regmetrics(create_unbound_table(rows)).mae("y", "p", by=fm.bins("p", 4))
