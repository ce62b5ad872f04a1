"""The margins, deviations and metric families of `evaluate`, and `worst_rows`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from tests.catalogue import create_sample_frame
from tests.interfaces import assert_close, to_column_lists

DATA = {
    "y": [10, 20, 30, 40, 50],
    "p": [11, 22, 33, 44, 40],
    "k": ["b", "a", "b", "a", None],
    "j": [1, 1, 2, 1, 2],
}


def test_evaluate_places_margins_after_their_segments(backend_interface):
    accessor = backend_interface.create_accessor(DATA)
    table = to_column_lists(
        accessor.evaluate("y", "p", metrics=["mae", "medae"], by=["k", "j"], margins=True)
    )
    assert table["k"] == ["a", "a", "b", "b", "b", None, None, "All"]
    assert list(map(str, table["j"])) == ["1", "All", "1", "2", "All", "2", "All", "All"]
    assert table["n"] == [2, 2, 1, 1, 2, 1, 1, 5]
    assert table["mae"] == [3, 3, 1, 3, 2, 10, 10, 4]
    assert table["medae"][-1] == 3


def test_evaluate_computes_intervals_of_margins_for_each_model():
    accessor = create_sample_frame(0).regmetrics
    options = {"metrics": ["mae", "r2"], "ci": 0.9}
    table = accessor.evaluate("y", ["p", "q"], by="k", margins="Total", **options)
    assert table["k"].to_list()[-3:] == ["3", "Total", "Total"]
    assert table[-2:].drop("k").equals(accessor.evaluate("y", ["p", "q"], **options))


def test_evaluate_keeps_lags_within_series_in_margins():
    frame = pd.DataFrame({"k": list("aabb"), "y": [1, 2, 100, 110], "p": [2, 3, 105, 115]})
    table = frame.regmetrics.evaluate("y", "p", metrics="mase", by="k", margins=True)
    assert table["mase"].tolist() == [1, 0.5, 0.75]


def test_evaluate_follows_groupby_order_in_margins():
    grouped = pd.DataFrame(DATA).groupby(["k", "j"], sort=False)
    table = grouped.regmetrics.evaluate("y", "p", margins=True)
    assert table["k"].tolist() == ["b", "a", "a", "b", "b", "All"]
    assert table["j"].tolist() == [1, 1, "All", 2, "All", "All"]


def test_evaluate_rejects_margin_label_that_is_a_key_value():
    with pytest.raises(ValueError, match="'k' has the value 'a'"):
        pd.DataFrame(DATA).regmetrics.evaluate("y", "p", by="k", margins="a")


def test_evaluate_adds_no_margin_without_keys():
    assert len(pd.DataFrame(DATA).regmetrics.evaluate("y", "p", margins=True)) == 1


def test_evaluate_computes_std_of_averaged_scores(backend_interface):
    frame = create_sample_frame(0, segments=5).with_columns(half=pl.col("t") % 2)
    options = {"metrics": "rmse", "by": "half", "average_over": "k", "std": True}
    table = to_column_lists(backend_interface.create_accessor(frame).evaluate("y", "p", **options))
    fold_scores = frame.to_pandas().regmetrics.rmse("y", "p", by=["half", "k"]).groupby("half")
    assert_close(table["rmse"], fold_scores.mean())
    assert_close(table["rmse_std"], fold_scores.std())


def test_evaluate_returns_undefined_std_for_one_group():
    accessor = pl.DataFrame(DATA).regmetrics
    table = accessor.evaluate("y", "p", metrics="mae", by="j", average_over="j", std=True)
    assert table["mae_std"].to_list() == [None, None]


@pytest.mark.parametrize(
    ("options", "fragment"), [({}, "average_over"), ({"average_over": "j", "ci": 0.9}, "ci=0.9")]
)
def test_evaluate_rejects_std_with_invalid_options(options, fragment):
    with pytest.raises(ValueError, match=fragment):
        pl.DataFrame(DATA).regmetrics.evaluate("y", "p", std=True, **options)


@pytest.mark.parametrize("backend_interface", ["duckdb"], indirect=True)
def test_evaluate_expands_family_to_metrics_of_backend(backend_interface):
    accessor = backend_interface.create_accessor(DATA)
    columns = set(accessor.evaluate("y", "p", metrics=["percentage", "forecast"]).columns)
    assert "mape" in columns
    assert columns.isdisjoint({"maape", "mase"})


def test_compare_expands_family_to_rankable_metrics():
    table = create_sample_frame(0).regmetrics.compare("y", "p", baseline="q", metrics="totals")
    assert table["metric"].to_list() == ["actual_to_expected"]


def test_evaluate_and_report_expand_family_to_metrics_with_intervals():
    accessor = create_sample_frame(0).regmetrics
    columns = accessor.evaluate("y", "p", metrics="error", ci=0.9).columns
    assert "mae_low" in columns
    assert "max_error" not in columns
    assert "max_error" not in accessor.report("y", "p", metrics="error", ci=0.9).metrics


def test_report_omits_lagged_family_members_without_series():
    accessor = create_sample_frame(0).regmetrics
    report = accessor.report("y", "p", metrics=["mae", "forecast"], segments="k")
    assert list(report.metrics) == ["mae"]


def test_evaluate_builds_calibration_table(backend_interface):
    frame = create_sample_frame(0).with_columns(pl.col("p") + pl.col("t") / 1e5)
    edges = [3, 5, 8]
    options = {"metrics": "totals", "weight": "w", "by": fm.bins("p", edges)}
    table = to_column_lists(backend_interface.create_accessor(frame).evaluate("y", "p", **options))

    actual, predicted, weight = (frame[name].to_numpy() for name in ("y", "p", "w"))
    bin_indices = np.searchsorted(edges, predicted)
    actual_totals = np.bincount(bin_indices, weight * actual)
    predicted_totals = np.bincount(bin_indices, weight * predicted)
    weight_totals = np.bincount(bin_indices, weight)
    assert_close(table["mean_actual"], actual_totals / weight_totals)
    assert_close(table["actual_to_expected"], actual_totals / predicted_totals)
    assert_close(table["total_weight"], weight_totals)


def test_evaluate_builds_calibration_table_from_arrays():
    predicted = np.arange(100.0)
    actual = 2 * predicted
    deciles = fm.bins("prediction", 10)
    table = fm.evaluate(actual, predicted, metrics="totals", by=deciles, margins=True)
    assert table["n"].tolist() == [10] * 10 + [100]
    assert table["mean_actual"].tolist() == [*range(9, 200, 20), 99]
    crossed = fm.evaluate(actual, predicted, by=[fm.bins("prediction", 2), predicted % 2])
    assert crossed["n"].tolist() == [25] * 4


def test_worst_rows_returns_largest_errors(backend_interface):
    accessor = backend_interface.create_accessor(DATA)
    table = to_column_lists(accessor.worst_rows("y", "p", n=2, row_ids="k"))
    table.pop("row", None)
    assert table == {
        "k": [None, "a"],
        "actual": [50, 40],
        "predicted": [40, 44],
        "error": [-10, 4],
        "pct_error": [-0.2, 0.1],
    }


def test_worst_rows_identifies_rows_by_index_or_position():
    data = {"y": [1, 100, None, 10], "p": [2, 110, 999, 15]}
    frame = pd.DataFrame(data, index=list("wxyz"))
    assert frame.regmetrics.worst_rows("y", "p").index.tolist() == ["x", "z", "w"]
    assert frame[2:3].regmetrics.worst_rows("y", "p").empty
    table = pl.DataFrame(data).regmetrics.worst_rows("y", data["p"], relative=True)
    assert table["row"].to_list() == [0, 3, 1]


def test_worst_rows_rejects_non_positive_n():
    with pytest.raises(ValueError, match="n must be"):
        pd.DataFrame(DATA).regmetrics.worst_rows("y", "p", n=0)
