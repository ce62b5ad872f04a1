"""The frame accessor: the shapes of its results, its input types and its errors."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from tests.catalogue import create_sample_frame
from tests.interfaces import assert_close, to_column_lists

DATA = {"y": [10, 20, 30, 40], "p": [11, 22, 33, 44], "q": [10, 20, 30, 48], "k": list("baba")}
MULTI_OUTPUT_DATA = {"y1": [0.5, -1.0, 7.0], "y2": [1, 1, -6], "p1": [0, -1, 8], "p2": [2, 2, -5]}


def test_metric_returns_pandas_shapes():
    accessor = pd.DataFrame(DATA).regmetrics
    index = pd.Index(["a", "b"], name="k")
    assert type(accessor.mae("y", "p")) is float
    pd.testing.assert_series_equal(
        accessor.mae("y", "p", by="k"), pd.Series([3.0, 2.0], index, name="mae")
    )
    assert accessor.mae("y", ["p", "q"]).to_dict() == {"p": 2.5, "q": 2}
    pd.testing.assert_frame_equal(
        accessor.mae("y", ["p", "q"], by="k"),
        pd.DataFrame({"p": [3.0, 2.0], "q": [4.0, 0.0]}, index),
    )
    assert accessor.within("y", "p", tolerance=0.05, by="k").name == "within(tolerance=0.05)"


def test_metric_returns_polars_shapes():
    accessor = pl.DataFrame(DATA).regmetrics
    assert type(accessor.mae("y", "p")) is float
    assert np.isnan(pl.DataFrame(DATA).clear().regmetrics.mae("y", "p"))
    assert to_column_lists(accessor.mae("y", "p", by="k")) == {"k": ["a", "b"], "mae": [3, 2]}
    assert to_column_lists(accessor.mae("y", ["p", "q"])) == {"p": [2.5], "q": [2]}


@pytest.mark.parametrize(
    "backend_interface", ["polars-lazy", "duckdb", "dask", "spark"], indirect=True
)
def test_metric_returns_lazy_frame_for_lazy_input(backend_interface):
    frame = backend_interface.create_frame(DATA)
    accessor = fm.regmetrics(frame)
    assert type(accessor.mae("y", "p")) is type(frame)
    assert to_column_lists(accessor.mae("y", "p")) == {"mae": [2.5]}
    expected = {"k": ["a", "b"], "p": [3, 2], "q": [4, 0]}
    assert to_column_lists(accessor.mae("y", ["p", "q"], by="k")) == expected
    assert to_column_lists(accessor.mae("y", ["p", "q"], multi_output=[3, 1])) == {"mae": [2.375]}


def test_evaluate_returns_row_per_segment_and_model(any_frame):
    table = any_frame.evaluate(DATA, ["MAE", fm.metrics.within(tolerance=0.05)], "k", ["q", "p"])
    assert table == {
        "k": ["a", "a", "b", "b"],
        "predicted": ["q", "p", "q", "p"],
        "n": [2] * 4,
        "n_missing": [0] * 4,
        "mae": [4, 3, 0, 2],
        "within(tolerance=0.05)": [0.5, 0, 1, 0],
    }


def test_evaluate_pairs_several_outputs(backend_interface):
    accessor = backend_interface.create_accessor(MULTI_OUTPUT_DATA)
    table = accessor.evaluate(["y1", "y2"], ["p1", "p2"], metrics="a20")
    assert_close(to_column_lists(table)["a20"], [2 / 3, 1 / 3])


@pytest.mark.parametrize(("multi_output", "expected"), [("mean", 0.5), ([3, 1], 7 / 12)])
def test_metric_averages_several_outputs(in_memory, multi_output, expected):
    accessor = in_memory.create_accessor(MULTI_OUTPUT_DATA)
    value = accessor.a20(["y1", "y2"], ["p1", "p2"], multi_output=multi_output)
    assert value == pytest.approx(expected)


def test_evaluate_accepts_special_characters_in_column_names(backend_interface):
    names = {"y": "a.b `c`", "p": 'p "x"; --', "q": "^.*$", "k": "my key"}
    accessor = backend_interface.create_accessor(
        {names[name]: values for name, values in DATA.items()}
    )
    models = [names["p"], names["q"]]
    table = to_column_lists(accessor.evaluate(names["y"], models, metrics="rae", by=names["k"]))
    assert table["predicted"][:2] == models
    assert_close(table["rae"], [0.3, 0.4, 0.2, 0])


def test_metric_accepts_object_and_boolean_columns():
    frame = pd.DataFrame({"y": [1, Decimal("2.5"), None, pd.NA], "p": [True, False, True, True]})
    assert frame.regmetrics.mae("y", "p") == 1.25


def test_metric_accepts_integer_column_names():
    assert pd.DataFrame([[1, 3]]).regmetrics.mae(0, 1) == 2


@pytest.mark.parametrize(
    "values", [["1", "2"], [dt.date(2024, 1, 1)] * 2, [dt.datetime(2024, 1, 1)] * 2]
)
def test_metric_rejects_non_numeric_column(backend_interface, values):
    with pytest.raises(TypeError, match="column 'p'"):
        backend_interface.create_accessor({"y": [1, 2], "p": values}).mae("y", "p")


# The method, its positional arguments, its keywords, and a pattern for the error message.
INVALID_CALLS = [
    ("mae", ("Y", "p"), {}, "'Y'; did you mean 'y'"),
    ("mae", ("y", "p"), {"by": "kk"}, "'kk'; did you mean 'k'"),
    ("rsme", (), {}, "did you mean 'rmse'"),
    ("evaluate", ("y", "p"), {"metrics": ["mapee"]}, "'mapee'; did you mean 'mape'"),
    ("mae", ("y", "p"), {"weights": "q"}, "did you mean 'weight'"),
    ("evaluate", ("y", "p"), {"metric": "mae"}, "did you mean 'metrics'"),
    ("evaluate", ("y", "p"), {"metrics": "within(tolerence=1)"}, "did you mean 'tolerance'"),
    ("evaluate", ("y", "p"), {"metrics": "mae(__import__('os'))"}, "cannot read the metric"),
    ("evaluate", ("y", "p"), {"metrics": ["mae", "MAE"]}, "'mae' twice"),
    ("within", ("y", "p"), {}, "option tolerance"),
    ("mape", ("y", "p"), {"zeros": "dorp"}, "did you mean 'drop'"),
    ("mae", ("y", "p"), {"engine": "nump"}, "did you mean 'numpy'"),
    ("residual_quantile", ("y", "p"), {"quantile": 90}, "quantile must be .* 0 to 1"),
    ("mae", (["y", "q"], ["p"]), {}, "differ in length: 2 and 1"),
    ("mae", ("y", ["p", "p"]), {}, "'p' twice"),
    ("mae", ("y", "p"), {"by": ["k", "k"]}, "'k' twice"),
    ("mae", ("y", ["p", "q"]), {"by": "q"}, "key 'q' clashes with an output column"),
    ("evaluate", ("y", "p"), {"metrics": {"n": "mae"}}, "two output columns"),
    ("mae", ("y", ["p", "q"]), {"multi_output": [1]}, "1 weights for 2 outputs"),
    ("mae", ("y", "p", "k"), {}, "options as keywords"),
    ("mae", ("y",), {}, "predicted is missing"),
    ("evaluate", ("y", "p"), {"actual": "y"}, "actual was passed twice"),
    ("mae", (pd.Series([1]), "p"), {}, "1 values for 4 rows|collect it"),
]


@pytest.mark.parametrize(
    ("method_name", "arguments", "keywords", "pattern"),
    INVALID_CALLS,
    ids=[pattern for *_, pattern in INVALID_CALLS],
)
@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_accessor_names_cause_of_error(frame_class, method_name, arguments, keywords, pattern):
    with pytest.raises((ValueError, TypeError, AttributeError), match=pattern):
        getattr(frame_class(DATA).regmetrics, method_name)(*arguments, **keywords)


def test_metric_rejects_duplicate_column_name():
    with pytest.raises(ValueError, match="more than one column named 'y'"):
        pd.DataFrame([[1, 2, 3]], columns=["y", "y", "p"]).regmetrics.mae("y", "p")


def test_evaluate_names_columns_by_canonical_metric_name():
    canonical_names = {
        "Huber(delta=1.0)": "huber",
        "within( TOLERANCE = 0.050 )": "within(tolerance=0.05)",
        "nrmse(normalize=iqr)": "nrmse(normalize='iqr')",
        "huber(delta=2.0)": "huber(delta=2)",
    }
    table = pl.DataFrame(DATA).regmetrics.evaluate("y", "p", metrics=list(canonical_names))
    assert table.columns[3:] == list(canonical_names.values())


def test_accessor_does_not_modify_frame(array_engine):
    frame = array_engine.create_frame(create_sample_frame(0).sort("k"))
    expected = to_column_lists(frame)
    for by in (None, "k"):
        frame.regmetrics.evaluate(
            "y", "p", metrics=["rpiq", "spearman", "mase"], by=by, engine=array_engine.engine
        )
    frame.regmetrics.report("y", "p", segments=["q"])
    assert to_column_lists(frame) == expected


ROW_DATA = {"y": [10.0, 0, 0, None, -4], "p": [12.0, 0, 1, 3, -5]}
ROW_VALUES = {
    "error": [2, 0, 1, None, -1],
    "abs_error": [2, 0, 1, None, 1],
    "pct_error": [0.2, 0, np.inf, None, 0.25],
    "abs_pct_error": [0.2, 0, np.inf, None, 0.25],
    "is_within": [True, True, False, None, False],
}


def test_row_column_returns_value_per_row(any_frame):
    accessor = any_frame.create_accessor(ROW_DATA)
    for name, expected in ROW_VALUES.items():
        result = getattr(accessor, name)("y", "p")
        table = result.to_frame() if hasattr(type(result), "to_frame") else result
        values = to_column_lists(table)[name]
        # A cluster returns the rows in any order.
        assert_close(np.sort(np.array(values, float)), np.sort(np.array(expected, float)))


@pytest.mark.parametrize("name", ROW_VALUES)
def test_row_expression_returns_value_per_row(name):
    table = pl.DataFrame(ROW_DATA).select(getattr(pl.col("y").regmetrics, name)("p"))
    assert table[name].to_list() == ROW_VALUES[name]
