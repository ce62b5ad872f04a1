"""Inputs on which the backends could disagree: time zones, precision, and unrepeatable sources."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import frame_metrics as fm
from tests.interfaces import INTERFACES, assert_close, to_column_lists

NANOSECONDS = 1_800_000_000_000_000_000


@pytest.fixture
def frame_interface(interface):
    if interface.kind == "expression" or interface.name == "pandas-groupby":
        pytest.skip("needs the accessor of a frame")
    return interface


@pytest.fixture
def connection():
    with pytest.importorskip("duckdb").connect() as connection:
        yield connection


def create_hourly_frame(start, zone, row_count=6, every="1h"):
    """Return one row for each step from `start` in UTC, whose error is its row number."""
    times = pd.date_range(start, periods=row_count, freq=every, tz="UTC").tz_convert(zone)
    return pl.DataFrame({"t": pl.Series(times), "y": 0.0, "p": np.arange(row_count, dtype=float)})


def to_offset_text(frame):
    return frame.with_columns(pl.col("t").dt.to_string("%F %T%:z"))


def test_period_separates_repeated_hour(frame_interface):
    frame = create_hourly_frame("2024-10-26 23:00", "Europe/Berlin")
    result = frame_interface.evaluate(frame, "mae", by=fm.period("t", "1h"))
    assert result["mae"] == [0, 1, 2, 3, 4, 5]
    assert [start.timestamp() for start in result["t"]] == frame["t"].dt.epoch("s").to_list()


def test_period_of_offset_text_keeps_each_offset(frame_interface):
    frame = to_offset_text(create_hourly_frame("2024-04-06 14:30", "Australia/Adelaide"))
    frame = pl.concat([frame, pl.DataFrame({"t": "", "y": 0.0, "p": 9.0})])
    result = frame_interface.evaluate(frame, "mae", by=fm.period("t", "1h"))
    assert result["t"] == [*frame["t"][:6], None]
    assert result["mae"] == [0, 1, 2, 3, 4, 5, 9]


def test_days_of_hourly_totals_follow_local_time(frame_interface):
    frame = to_offset_text(create_hourly_frame("2024-10-26 21:00", "Europe/Berlin", 27))
    result = frame_interface.evaluate(
        frame, "mae", by=fm.period("t", "1d"), sum_to=fm.period("t", "1h"), order_by="t"
    )
    assert result["n"] == [1, 25, 1]


@pytest.mark.parametrize("name", ["pandas", "pandas-arrow", "polars", "polars-lazy"])
@pytest.mark.parametrize(
    ("zone", "expected_hours"), [("Asia/Kolkata", [0, 8, 16]), ("America/Denver", [1, 9, 17])]
)
def test_period_of_several_hours_is_aligned_with_standard_time(name, zone, expected_hours):
    frame = create_hourly_frame("2024-07-01", zone, 96, "30min")
    result = INTERFACES[name][0].evaluate(frame, "mae", by=fm.period("t", "8h"))
    assert sorted({start.hour for start in result["t"]}) == expected_hours
    assert {start.minute for start in result["t"]} == {0}
    assert set(result["n"][1:-1]) == {16}


def test_hourly_totals_have_a_scale_across_a_clock_change(frame_interface):
    frame = create_hourly_frame("2024-10-26 20:00", "Europe/Berlin", 20, "30min")
    frame = frame.with_columns(y=pl.col("p"), p=pl.col("p") + 1)
    options = {"sum_to": fm.period("t", "1h"), "order_by": "t", "train": frame[:16]}
    assert_close(frame_interface.compute_values(frame[16:], "mase", **options), [0.5])


@pytest.mark.parametrize("zone", [None, "America/Lima"])
def test_hourly_scale_omits_partial_hours_of_train(frame_interface, zone):
    frame = create_hourly_frame("2024-03-01", zone, 28, "15min")
    frame = frame.with_columns(y=pl.col("p"), p=pl.col("p") + 2)
    options = {"sum_to": fm.period("t", "1h"), "order_by": "t", "train": frame[2:19]}
    assert_close(frame_interface.compute_values(frame[20:], "mase", **options), [0.5])
    with pytest.raises(ValueError, match="share the period"):
        frame_interface.compute_values(frame[19:], "mase", **options)


def test_sum_to_keeps_missing_time_as_a_key(frame_interface):
    days = [dt.date(2025, 3, 3), dt.date(2025, 3, 4), None, None]
    frame = pl.DataFrame({"t": days, "y": 0.0, "p": [1.0, 2.0, 4.0, 5.0]})
    accessor = frame_interface.create_accessor(frame)
    result = accessor.evaluate("y", "p", metrics="mae", sum_to=fm.period("t", "1w"))
    assert to_column_lists(result)["mae"] == [6]


def test_sum_to_rejects_missing_time_for_a_lag():
    days = [dt.date(2025, 3, 3), dt.date(2025, 3, 4), None]
    frame = pl.DataFrame({"t": days, "y": [1.0, 2.0, 4.0], "p": 1.0})
    with pytest.raises(ValueError, match="missing"):
        frame.regmetrics.mase("y", "p", sum_to=fm.period("t", "1d"))


def test_d2_pinball_rejects_sum_to():
    frame = pl.DataFrame({"k": [1, 1, 2], "y": [1.0, 2.0, 4.0], "p": 1.0})
    with pytest.raises(ValueError, match="sum_to"):
        frame.regmetrics.d2_pinball("y", "p", quantile=0.9, sum_to="k")


@pytest.mark.parametrize("dtype", ["integer", "datetime", "text"])
def test_order_by_keeps_nanoseconds(frame_interface, dtype):
    if (frame_interface.name, dtype) == ("spark", "datetime"):
        pytest.skip("Spark's timestamps end at microseconds")
    times = pl.Series([NANOSECONDS + offset for offset in (3, 1, 4, 2)])
    if dtype != "integer":
        times = times.cast(pl.Datetime("ns"))
    if dtype == "text":
        times = times.dt.to_string("%F %T%.9f")
    frame = pl.DataFrame({"t": times, "y": [4.0, 1.0, 7.0, 2.0], "p": [5.0, 2.0, 8.0, 3.0]})
    assert_close(frame_interface.compute_values(frame, "mase", order_by="t"), [0.5])


def test_period_contains_its_last_nanosecond(connection):
    times = pl.Series([-1, 86_400 * 10**9 - 1]).cast(pl.Datetime("ns"))
    relation = connection.from_arrow(pl.DataFrame({"t": times, "y": 0, "p": 1}).to_arrow())
    result = fm.regmetrics(relation).mae("y", "p", by=fm.period("t", "1d")).fetchall()
    assert [row[0] for row in result] == [dt.date(1969, 12, 31), dt.date(1970, 1, 1)]


@pytest.mark.parametrize("dtype", [pl.Datetime("ns"), pl.Duration("ns"), pl.Int64])
def test_labels_keep_nanoseconds(dtype):
    keys = pl.Series([NANOSECONDS + 1, NANOSECONDS + 2]).cast(dtype)
    frame = pl.DataFrame({"k": keys, "y": 0.0, "p": 1.0})
    polars_labels, pandas_labels = (
        list(rows.regmetrics.evaluate("y", "p", by="k", margins=True)["k"])
        for rows in (frame, frame.to_pandas())
    )
    assert [label[-1] for label in polars_labels[:2]] == ["1", "2"]
    assert [str(label)[-1] for label in pandas_labels[:2]] == ["1", "2"]


def test_negative_zero_key_is_zero(frame_interface):
    frame = pl.DataFrame({"k": [-0.0, -0.0, 1.5], "y": 0.0, "p": 1.0})
    assert list(map(str, frame_interface.evaluate(frame, "mae", by="k")["k"])) == ["0.0", "1.5"]


@pytest.mark.parametrize("entries", [["x", None, "x", "w"], [7, None, 7, 5], [0.0, None, -0.0, -1]])
def test_arrow_dictionary_is_grouped_by_value(entries):
    chunks = [
        pa.DictionaryArray.from_arrays([0, 1, 2], entries),
        pa.DictionaryArray.from_arrays([0, None], entries[::-1]),
    ]
    keys = pd.arrays.ArrowExtensionArray(pa.chunked_array(chunks))
    frame = pd.DataFrame({"k": keys, "y": 0.0, "p": [1.0, 10.0, 3.0, 5.0, 20.0]})
    result = to_column_lists(frame.regmetrics.evaluate("y", "p", metrics="mae", by="k"))
    assert result["k"] == [entries[3], entries[0], None]
    assert result["mae"] == [5, 2, 15]


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float16])
@pytest.mark.parametrize("options", [{}, {"sum_to": "k"}])
def test_pivot_keeps_tolerance_margin(frame_interface, dtype, options):
    if dtype == pl.Float16 and frame_interface.name not in ("pandas", "polars", "polars-lazy"):
        pytest.skip("no float16")
    frame = pl.DataFrame(
        {"k": 1, "m": ["a", "b"], "y": 1.0, "p": pl.Series([1.2, 1.3], dtype=dtype)}
    )
    accessor = frame_interface.create_accessor(frame)
    result = accessor.evaluate("y", "p", metrics="a20", model="m", **options)
    assert to_column_lists(result)["a20"] == [1, 0]


@pytest.mark.parametrize(("model", "baseline"), [("narrow", "wide"), ("wide", "narrow")])
def test_compare_uses_the_tolerance_margin_of_each_column(model, baseline):
    narrow = np.float32([1.2])
    frame = pl.DataFrame({"y": 1.0, "narrow": narrow, "wide": narrow.astype(np.float64)})
    result = frame.regmetrics.compare("y", model, baseline=baseline, metrics="a20")
    expected = {"narrow": 1, "wide": 0}
    assert result.select("value", "baseline").row(0) == (expected[model], expected[baseline])


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_report_reads_empty_text_as_a_missing_time(frame_interface, dtype):
    if (frame_interface.name, dtype) == ("spark", pl.Categorical):
        pytest.skip("no categorical type")
    times = pl.Series(["2025-05-01", "", None, ""], dtype=dtype)
    frame = pl.DataFrame({"t": times, "y": 0.0, "p": [1.0, 2.0, 3.0, 9.0]})
    report = frame_interface.create_accessor(frame).report("y", "p", metrics="medae", time="t")
    scores = report.scores[-1]
    assert scores.keys.labels == ["2025-05-01", "(missing)"]
    assert_close(scores.by_model[0].values["medae"], [1, 3])


@pytest.mark.parametrize("metric", ["rae", "pearson"])
def test_sql_two_pass_metric_is_undefined_if_scans_differ(connection, metric):
    source = "SELECT range AS p, random() AS y FROM range(50)"
    accessor = fm.regmetrics(connection.sql(source))
    result = to_column_lists(accessor.evaluate("y", "p", metrics=[metric, "mae"]))
    assert result[metric] == [None]
    assert result["n"] == [50]


@pytest.mark.parametrize("weight", [None, "w"])
def test_spearman_interval_with_ties_does_not_depend_on_row_order(connection, weight):
    generator = np.random.default_rng(5)
    frame = pl.DataFrame({name: generator.integers(1, 5, 60) for name in ("y", "p", "w")})
    options = {"metrics": "spearman", "ci": 0.95, "weight": weight}
    expected = frame.regmetrics.evaluate("y", "p", **options)
    relation = connection.from_arrow(frame.reverse().to_arrow())
    result = to_column_lists(fm.regmetrics(relation).evaluate("y", "p", **options))
    for bound in ("spearman_low", "spearman_high"):
        assert_close(result[bound], expected[bound])


@pytest.mark.parametrize("metric", ["rmse", "mae", "bias", "wmape", "smape", "r2"])
@pytest.mark.parametrize("fill_value", [1e20, -9.97e36, 1e13])
def test_polars_rolling_recovers_after_fill_value(metric, fill_value):
    generator = np.random.default_rng(1)
    frame = pl.DataFrame({name: generator.random(60) + 1 for name in ("y", "p", "w")})
    frame[3, "y"] = fill_value
    frame[5, "y"] = fill_value / 7
    frame = frame.with_row_index("t")
    for weight in (None, "w"):
        score = pl.col("y").regmetrics.evaluate("p", metrics=metric, weight=weight)
        result = frame.rolling("t", period="6i").agg(score)[metric]
        expected = [frame[end - 6 : end].select(score).item() for end in range(6, 61)]
        assert_close(result[5:], expected)
