"""The forms that `by` accepts, and the dtypes of the keys in a result."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.catalogue import create_sample_frame
from tests.interfaces import assert_close, to_column_lists, to_pandas

DATA = {"y": [10, 20, 30, 40], "p": [11, 22, 33, 44], "k": list("baba")}
NOON_UTC = pl.Series([dt.datetime(2024, 1, day, 12) for day in (1, 2)]).dt.replace_time_zone("UTC")
# Pairs of key columns with equal values and different dtypes.
EQUAL_KEYS = {
    "integer and float": (pl.Series([1, 2]), pl.Series([1.0, 2.0])),
    "signed and unsigned": (
        pl.Series([2**62, 2**62 + 1]),
        pl.Series([2**62, 2**62 + 1], dtype=pl.UInt64),
    ),
    "two time zones": (NOON_UTC, NOON_UTC.dt.convert_time_zone("Asia/Tokyo")),
    "date and midnight": (NOON_UTC.dt.date(), NOON_UTC.dt.date().cast(pl.Datetime("us"))),
    "string and categorical": (pl.Series(["a", "b"]), pl.Series(["a", "b"], dtype=pl.Categorical)),
}


@pytest.fixture
def pandas_frame():
    """A frame with date, text and categorical keys, a named index, and the absolute error."""
    frame = to_pandas(create_sample_frame(0, rows=60))
    frame["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame["t"] ** 2 // 20, "D")
    frame["text"] = np.where(frame["t"] % 7 == 0, None, np.where(frame["t"] % 2, "x", "a"))
    frame["grade"] = pd.Categorical(frame["t"] % 3, [5, 2, 1, 0])
    frame.index = pd.Index(frame["t"].to_numpy() % 5, name="fold")
    return frame.assign(absolute_error=(frame["p"] - frame["y"]).abs())


def assert_series_and_keys_equal(result, expected):
    """Compare the index as columns, because a MultiIndex can store a missing key in two ways."""
    pd.testing.assert_frame_equal(result.reset_index(), expected.reset_index())


def test_by_groups_nan_with_null_and_negative_zero_with_zero(any_frame):
    data = {"y": [0] * 4, "p": [1, 3, 5, 7], "k": [float("nan"), None, 0.0, -0.0]}
    result = any_frame.evaluate(data, "mae", by="k")
    assert result["k"] == [0, None]
    assert result["mae"] == [6, 2]


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize(
    "keys",
    [
        pd.Categorical(np.arange(400), np.arange(400)[::-1], ordered=True),
        pd.array(np.arange(400), "Int16"),
        pd.date_range("2024", periods=400, tz="Europe/Oslo"),
        pd.Series(np.arange(400).astype(str), dtype=object),
    ],
    ids=["categorical", "nullable", "zoned", "object"],
)
def test_by_keeps_dtype_of_many_keys(keys):
    frame = pd.DataFrame({"y": 0, "p": np.arange(400), "k": keys})
    result = frame.regmetrics.evaluate("y", "p", metrics="mae", by="k")
    pd.testing.assert_series_equal(result["k"], frame["k"].sort_values(ignore_index=True))


def test_by_keeps_dtype_and_order_of_pandas_categories():
    keys = pd.Categorical(["b", None, "c", "b"], ["unused", "c", "b"])
    result = pd.DataFrame(DATA | {"k": keys}).regmetrics.mae("y", "p", by="k")
    assert result.index.dtype == keys.dtype
    assert result.tolist() == [3, 2.5, 2]


@pytest.mark.parametrize(
    ("dtype", "expected"), [(pl.Enum(["z", "b", "a"]), [2, 3]), (pl.Categorical, [3, 2])]
)
def test_by_keeps_dtype_and_order_of_polars_categories(dtype, expected):
    frame = pl.DataFrame(DATA).cast({"k": dtype})
    result = frame.regmetrics.mae("y", "p", by="k")
    assert result["k"].dtype == dtype
    assert result["mae"].to_list() == expected
    assert_frame_equal(frame.lazy().regmetrics.mae("y", "p", by="k").collect(), result)


@pytest.mark.parametrize(
    "create_keys",
    [
        lambda frame: "fold",
        lambda frame: ["text", "fold"],
        lambda frame: frame["y"] > 4,
        lambda frame: frame["t"].to_numpy() % 4,
        lambda frame: lambda label: label // 2,
        lambda frame: [pd.Grouper(key="date", freq="MS"), "k"],
        lambda frame: [pd.Grouper(key="date", freq="W"), pd.Grouper(level="fold")],
    ],
    ids=["level", "names", "series", "array", "function", "grouper", "groupers"],
)
def test_by_accepts_pandas_groupby_arguments(pandas_frame, create_keys):
    groupby = pandas_frame.groupby(create_keys(pandas_frame), dropna=False)
    expected = groupby["absolute_error"].mean().rename("mae")
    result = pandas_frame.regmetrics.mae("y", "p", by=create_keys(pandas_frame))
    assert_series_and_keys_equal(result, expected)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_by_accepts_polars_expressions(is_lazy):
    frame = pl.DataFrame(DATA).lazy() if is_lazy else pl.DataFrame(DATA)
    result = frame.regmetrics.mae("y", "p", by=[pl.col("y") > 10, pl.col("k").str.to_uppercase()])
    expected = {"y": [False, True, True], "k": ["B", "A", "B"], "mae": [1, 3, 3]}
    assert to_column_lists(result) == expected


def test_by_forms_same_groups_in_second_pass(backend_interface):
    start = dt.datetime(2024, 10, 27, 0, 30, tzinfo=dt.UTC)  # 02:30 occurs twice in Oslo.
    hours = pl.Series([start, start + dt.timedelta(hours=1)]).dt.convert_time_zone("Europe/Oslo")
    data = pl.DataFrame({"y": [1, 2, 4, 9], "p": [2, 2, 3, 3], "zero": [-0.0, 0.0] * 2})
    data = data.with_columns(hour=hours.gather([0, 0, 1, 1]))
    assert_close(backend_interface.compute_values(data, "rae", by="zero"), [0.8])
    result = backend_interface.evaluate(data, "rae", by="hour")
    assert result["n"] == [2, 2]
    assert result["rae"] == [1, 1.4]


@pytest.mark.parametrize("backend_interface", ["duckdb", "spark"], indirect=True)
def test_by_raises_for_sql_name_that_differs_only_in_case(backend_interface):
    with pytest.raises(ValueError, match="named 'mae'"):
        backend_interface.create_accessor({"y": [1], "p": [1], "MAE": [1]}).mae("y", "p", by="MAE")


@pytest.mark.parametrize(
    "by", ["text", "grade", ["text", "grade"], "fold", pd.Grouper(key="date", freq="W")]
)
@pytest.mark.parametrize("options", [{}, {"sort": False}, {"dropna": False}, {"observed": False}])
def test_groupby_applies_its_options(pandas_frame, by, options):
    groupby = pandas_frame.groupby(by, **options)
    expected = groupby["absolute_error"].mean().rename("mae")
    assert_series_and_keys_equal(groupby.regmetrics.mae("y", "p"), expected)


def test_groupby_accepts_level(pandas_frame):
    assert len(pandas_frame.groupby(level=0).regmetrics.mae("y", "p")) == 5


def test_groupby_applies_function_to_given_level():
    frame = pd.DataFrame({"g": list("aabc"), "k": [1, 2, 1, 1], "y": 0, "p": [1, 1, 3, 5]})
    groupby = frame.set_index(["g", "k"]).groupby(lambda label: label == "a", level="g")
    assert groupby.regmetrics.mae("y", "p").tolist() == [4, 1]


def test_groupby_returns_flat_table_without_as_index():
    result = pd.DataFrame(DATA).groupby("k", as_index=False, sort=False).regmetrics.mae("y", "p")
    assert to_column_lists(result) == {"k": ["b", "a"], "mae": [2, 3]}


@pytest.mark.parametrize("case", EQUAL_KEYS)
def test_train_matches_series_by_key_value(backend_interface, case):
    if backend_interface.name == "spark" and case not in ("integer and float", "two time zones"):
        pytest.skip("Spark has no unsigned integers or categories, and gives every time a zone")
    keys, training_keys = EQUAL_KEYS[case]
    train = pl.DataFrame(
        {"k": training_keys.gather([0, 0, 1, 1]), "t": [1, 2] * 2, "y": [0, 1, 0, 4]}
    )
    data = pl.DataFrame({"k": keys, "t": 3, "y": 0, "p": 4})
    assert backend_interface.compute_values(data, "mase", by="k", order_by="t", train=train) == [
        4,
        1,
    ]


def test_train_raises_for_incomparable_key_dtype(backend_interface):
    data = pl.DataFrame({"k": [1], "t": 3, "y": 0, "p": 4})
    train = data.cast({"k": pl.String})
    with pytest.raises(TypeError, match=r"'k'.* train"):
        backend_interface.compute_values(data, "mase", by="k", order_by="t", train=train)
