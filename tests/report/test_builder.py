"""The dimensions and the long table of a report, on each kind of frame."""

import datetime as dt
import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.evaluation import dimensions, shared_scans
from frame_metrics.planning.bins import Bin
from frame_metrics.report.config import ReportConfig
from tests.catalogue import create_sample_frame
from tests.interfaces import assert_close, to_column_lists
from tests.report.helpers import COLUMNS, SMALL, ParsedPage, create_dated_frame


@pytest.mark.parametrize(
    ("metrics", "weight"), [(["a20", "r2", "max_error"], None), (["r2"], "w"), (["medae"], None)]
)
def test_report_matches_evaluate_in_every_dimension(backend_interface, metrics, weight):
    data = create_dated_frame()
    options = {"metrics": metrics, "weight": weight}
    frame = backend_interface.create_frame(data)
    report = fm.regmetrics(frame).report(
        "y", ["p", "q"], segments=["k", ("kind", "k")], time="date", every="1w", **options
    )
    assert type(report.table) is (pl.DataFrame if isinstance(frame, pl.LazyFrame) else type(frame))
    table = pl.DataFrame(to_column_lists(report.table))
    assert table.columns == COLUMNS
    keys_by_dimension = {
        "overall": None,
        "k": "k",
        "kind / k": ["kind", "k"],
        "date (1w)": pl.col("date").dt.truncate("1w"),
    }
    count_columns = ["predicted", "n", "n_missing"]
    for dimension, by in keys_by_dimension.items():
        expected = data.regmetrics.evaluate("y", ["p", "q"], by=by, **options)
        for name in metrics:
            rows = table.filter(dimension=dimension, metric=name)
            assert_close(rows["value"], expected[name])
            assert rows.select(count_columns).equals(expected.select(count_columns))
    expected_weeks = expected["date"].cast(pl.String).fill_null("(missing)")
    assert rows["segment"].to_list() == expected_weeks.to_list()


@pytest.mark.parametrize("every", ["6h", "1d", "1mo", "1q", "1y"])
@pytest.mark.parametrize("local", ["pandas-arrow", "polars", "polars-lazy"], indirect=True)
def test_report_periods_use_local_time(local, every):
    times = pl.datetime_range(dt.datetime(1969, 11, 30), dt.datetime(1970, 2, 3), "5h", eager=True)
    data = pl.DataFrame({"y": 0, "p": 1, "time": times.dt.replace_time_zone("Asia/Tokyo")})
    report = local.create_accessor(data).report("y", "p", metrics="sse", time="time", every=every)
    table = to_column_lists(report.table)
    expected = times.dt.truncate(every).value_counts().sort(times.name)
    label_format = "%F %H:00+09:00" if "h" in every else "%F"
    assert table["value"][1:] == expected["count"].to_list()
    assert table["segment"][1:] == expected[times.name].dt.to_string(label_format).to_list()


def test_report_bins_a_continuous_column(backend_interface):
    data = {
        "y": [0] * 101,
        "p": [1] * 101,
        "continuous": [*(np.arange(100) + 0.5), None],
        "discrete": [0.5, 1.0] * 50 + [0.5],
    }
    report = backend_interface.create_accessor(data).report(
        "y", "p", metrics="sse", segments=["continuous", "discrete"], bins=4
    )
    table = to_column_lists(report.table)
    bin_labels = ["(-inf, 25.2]", "(25.2, 50]", "(50, 74.8]", "(74.8, inf]"]
    assert table["segment"][1:] == [*bin_labels, "(missing)", "0.5", "1"]
    assert table["value"][1:] == [25, 25, 25, 25, 1, 51, 50]
    [key] = report.scores[1].keys.columns
    assert key.values[-2:] == [Bin(74.8, np.inf), None]


def test_report_gives_distinct_segments_distinct_labels():
    keys = {
        "a": ["x / y", "x", "x /", None, "(missing)", "", " ", 1, "1"],
        "b": ["z", "y / z", "y / z"] + ["z"] * 6,
    }
    frame = pd.DataFrame(keys | {"y": 0, "p": 1, "overall": "all"})
    report = frame.regmetrics.report("y", "p", metrics="mae", segments=["a", ("a", "b"), "overall"])
    assert len(report.table) == 1 + 9 + 9 + 1
    assert not report.table.duplicated(["dimension", "segment"]).any()


def test_report_labels_a_float32_by_its_shortest_representation(in_memory):
    data = pl.DataFrame({"y": 0, "p": 1, "k": [0.1, None]}).cast({"k": pl.Float32})
    report = in_memory.create_accessor(data).report("y", "p", metrics="mae", segments=["k"])
    assert list(report.table["segment"]) == ["all", "0.1", "(missing)"]


@pytest.mark.parametrize(
    ("extra_options", "column", "expected_column"),
    [
        ({}, "value", "mase"),
        ({"average_over": "series"}, "value", "mase"),
        ({"ci": 0.9}, "low", "mase_low"),
    ],
)
def test_report_applies_forecast_and_interval_options(
    in_memory, extra_options, column, expected_column
):
    data = create_dated_frame()
    options = {"metrics": ["mase", "mae"], "series": "k", "order_by": "t", **extra_options}
    report = in_memory.create_accessor(data).report("y", "p", by="kind", **options)
    expected = data.regmetrics.evaluate("y", "p", by="kind", **options)
    assert_close(to_column_lists(report.table)[column][2::2], expected[expected_column])


def test_report_rejects_too_many_segments(backend_interface, monkeypatch):
    monkeypatch.setattr(shared_scans, "MAX_SEGMENTS", 100)
    accessor = backend_interface.create_accessor(create_sample_frame(0))
    with pytest.raises(ValueError, match="t has more than 100 segments"):
        accessor.report("y", "p", metrics="medae", by="t")


def test_report_validates_rows_of_lazy_frames(backend_interface):
    with pytest.raises(ValueError, match=r"1 row.* missing value"):
        backend_interface.create_accessor(SMALL).report("y", "p", metrics="mae", missing="raise")


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64, pl.Float32, pl.Decimal(9, 0)])
def test_report_does_not_bin_integer_values_of_any_dtype(backend_interface, dtype):
    data = pl.DataFrame({"y": 0, "p": 1, "store": [*range(30), None]}).cast({"store": dtype})
    report = backend_interface.create_accessor(data).report("y", "p", metrics="mae", by="store")
    assert to_column_lists(report.table)["segment"] == ["all", *map(str, range(30)), "(missing)"]


def test_report_bins_a_column_with_a_non_integer_after_the_probed_rows(monkeypatch):
    monkeypatch.setattr(dimensions, "PROBE_ROW_COUNT", 25)
    frame = pl.DataFrame({"y": 0, "p": 1, "x": [*np.arange(30.0), 0.5]})
    assert len(frame.regmetrics.report("y", "p", metrics="mae", by="x").table) == 1 + 5


def test_report_pickles_without_referencing_its_input(backend_interface):
    frame = backend_interface.create_frame(create_dated_frame())
    options = {"by": "k", "time": "date", "every": "1w", "checks": "mae<=0", "row_ids": "t"}
    report = fm.regmetrics(frame).report("y", ["p", "q"], metrics=["mae", "r2"], **options)
    frame_reference = weakref.ref(frame)
    del frame
    gc.collect()
    assert frame_reference() is None
    restored = pickle.loads(pickle.dumps(report))
    assert restored.to_json() == report.to_json()
    pd.testing.assert_frame_equal(
        restored.run_periods.partitions[1].table.to_pandas(),
        report.run_periods.partitions[1].table.to_pandas(),
    )
    assert restored.diagnostics.worst_rows == report.diagnostics.worst_rows
    assert_close(to_column_lists(restored.table)["value"], to_column_lists(report.table)["value"])


@pytest.mark.parametrize(
    "reader",
    [
        "polars.scan_parquet",
        "duckdb.read_parquet",
        pytest.param("dask.dataframe.read_parquet", marks=pytest.mark.slow),
    ],
)
def test_report_renders_after_its_input_file_is_deleted(reader, tmp_path):
    module, _, function = reader.rpartition(".")
    data = create_dated_frame()
    path = tmp_path / "rows.parquet"
    data.write_parquet(path)
    frame = getattr(pytest.importorskip(module), function)(str(path))
    report = fm.regmetrics(frame).report("y", "p", metrics="mae", row_ids="t")
    path.unlink()
    assert "Worst rows" in report.html
    assert_close(to_column_lists(report.table)["value"], [data.regmetrics.mae("y", "p")])


def test_report_table_uses_the_duckdb_connection_of_its_input():
    connection = pytest.importorskip("duckdb").connect()
    connection.sql("CREATE TABLE sales AS SELECT 1 AS y, 3 AS p, 'a' AS k")
    table = fm.regmetrics(connection.table("sales")).report("y", "p", metrics="mae", by="k").table
    assert table.join(connection.table("sales"), "segment = k").select("value").fetchall() == [(2,)]
    table.create("scores")
    assert connection.sql("SHOW TABLES").fetchall() == [("sales",), ("scores",)]


def test_report_lists_worst_rows_only_with_row_ids(backend_interface):
    ids = [f"case-{number}" for number in range(200)]
    data = pl.DataFrame({"id": ids, "y": [*range(199), 7_654_321], "p": 100})
    accessor = backend_interface.create_accessor(data)
    assert accessor.report("y", "p", metrics="a20").diagnostics.worst_rows == []
    report = accessor.report("y", "p", metrics="a20", row_ids="id", sections=[])
    assert len(report.diagnostics.worst_rows) == 10
    assert "case-1997,654,321100-7,654,221" in ParsedPage(report.html).text


def test_config_merges_levels_that_differ_only_in_key_order():
    config = ReportConfig.from_options(totals=[("a", "b")], checks="mae<=1 totals=b,a by=a")
    assert config.levels == {("a", "b"): [(), ("a",)]}
    assert config.segment_columns == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": 1}, "bins .* got 1"),
        ({"every": "1d"}, "requires time"),
        ({"history": "unused"}, "requires time and every"),
        ({"checks": "mae drift=28d"}, "requires history"),
        ({"segments": [("a", "a")]}, "twice"),
        ({"sections": "partiy"}, "parity"),
    ],
)
def test_config_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        ReportConfig.from_options(**options)
