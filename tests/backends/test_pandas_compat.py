"""Contract tests of the undocumented pandas attributes that `compat` reads."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from frame_metrics.backends.pandas import compat


@pytest.fixture
def table():
    """Rows that are sorted neither by group nor by time, with one missing group."""
    times = pd.to_datetime(["2024-01-03", "2024-01-01", "2024-01-04", "2024-01-02"])
    return pd.DataFrame({"group": ["b", "a", "b", None], "time": times, "y": [1.0, 2.0, 3.0, 4.0]})


def test_get_groupby_options_returns_arguments(table):
    groupby = table.groupby("group", as_index=False, sort=False, observed=False, dropna=False)
    assert compat.get_groupby_options(groupby) == ("group", None, False, False, False, False)
    assert compat.get_groupby_options(table.groupby(level=0)) == (None, 0, True, True, True, True)


def test_get_frame_returns_rows_of_groupby_window_and_resampler(table):
    for grouped in (table.groupby("group"), table.rolling(2), table.resample("D", on="time")):
        assert sorted(compat.get_frame(grouped)["y"]) == [1, 2, 3, 4]
    assert isinstance(compat.get_frame(table["y"].rolling(2)), pd.Series)


def test_get_series_returns_series_or_selected_column(table):
    grouped = table.set_index("time").groupby("group")
    for selected in (grouped["y"], grouped.rolling(2)["y"], grouped.resample("D")["y"]):
        assert compat.get_series(selected).tolist() == [1, 2, 3, 4]
    for whole in (grouped, grouped.rolling(2), grouped.resample("D"), table.rolling(2)[["y"]]):
        assert compat.get_series(whole) is None


def test_get_grouping_codes_select_time_bins_despite_missing_time(table):
    table.loc[2, "time"] = pd.NaT
    grouping = compat.get_grouping(table.groupby(pd.Grouper(key="time", freq="2D")))
    assert grouping.levels[0].day.tolist() == [1, 3]
    assert grouping.codes[0].tolist() == [-1, 0, 0, 1]


def test_get_grouping_describes_groups_of_groupby_and_its_windows(table):
    for grouped in (table.groupby("group"), table.groupby("group").rolling(2)):
        grouping = compat.get_grouping(grouped)
        assert grouping.names == ["group"]
        assert [level.tolist() for level in grouping.levels] == [["a", "b"]]
        assert [codes.tolist() for codes in grouping.codes] == [[1, 0, 1, -1]]
        assert [rows.tolist() for rows in grouping.rows_by_group] == [[1], [0, 2]]
        assert grouping.sort_order is None


def test_get_grouping_returns_none_for_ungrouped_windows(table):
    assert compat.get_grouping(table.assign(_grouper=1).rolling(2)) is None


def test_grouping_sort_order_gives_original_rows(table):
    groupby = table.groupby(pd.Grouper(key="time", freq="D"))
    sort_order = compat.get_grouping(groupby).sort_order
    assert sort_order.tolist() == [1, 3, 0, 2]
    pd.testing.assert_frame_equal(compat.get_frame(groupby), table.take(sort_order))


@pytest.mark.parametrize("as_index", [True, False])
def test_has_keys_as_index_returns_groupby_argument(table, as_index):
    window = table.groupby("group", as_index=as_index).rolling(2)
    assert compat.has_keys_as_index(window) is as_index


def test_get_window_indexer_gives_bounds_that_pandas_uses(table):
    window = table[["y"]].rolling(3, min_periods=1, center=True)
    indexer = compat.get_window_indexer(window)
    starts, stops = indexer.get_window_bounds(len(table), 1, True, None, None)
    sums = [table["y"].iloc[start:stop].sum() for start, stop in zip(starts, stops, strict=True)]
    assert indexer.window_size == 3
    assert sums == window.sum()["y"].tolist()


def test_is_time_window_indexer_accepts_only_ungrouped_durations(table):
    table = table.sort_values("time")
    indexer = compat.get_window_indexer(table.rolling("2D", on="time"))
    assert compat.is_time_window_indexer(indexer)
    assert indexer.index_array.dtype == np.int64
    assert indexer.window_size == indexer.index_array[2] - indexer.index_array[0]
    for window in (
        table.expanding(),
        table.rolling(2),
        table.groupby("group").rolling("2D", on="time"),
    ):
        assert not compat.is_time_window_indexer(compat.get_window_indexer(window))


def test_get_resampler_groupby_returns_groupby_if_any(table):
    groupby = compat.get_resampler_groupby(table.groupby("group").resample("D", on="time"))
    assert compat.get_grouping(groupby).names == ["group"]
    assert compat.get_resampler_groupby(table.resample("D", on="time")) is None


def test_get_resampler_sort_order_gives_original_rows(table):
    resampler = table.resample("D", on="time")
    sort_order = compat.get_resampler_sort_order(resampler)
    pd.testing.assert_frame_equal(compat.get_frame(resampler), table.take(sort_order))
    assert (
        compat.get_resampler_sort_order(table.sort_values("time").resample("D", on="time")) is None
    )


def test_to_index_grouper_bins_index_like_resampler(table):
    resampler = table.resample("2D", on="time", closed="right")
    grouper = compat.get_time_grouper(resampler)
    sizes = table.set_index("time").groupby(compat.to_index_grouper(grouper)).size()
    pd.testing.assert_series_equal(sizes, resampler.size())
    assert grouper.key == "time"


@pytest.mark.parametrize(
    "values",
    [
        pd.to_datetime(["2024-01-01", "2024-01-02", None], utc=True),
        pd.to_timedelta(["1h", "2h", None]),
        pd.PeriodIndex(["2024-01", "2024-02", None], freq="M"),
    ],
)
def test_get_time_integers_preserves_order(values):
    earlier, later, missing = compat.get_time_integers(values.array)
    assert missing == np.iinfo(np.int64).min < earlier < later


def test_get_time_integers_returns_none_for_other_arrays():
    assert compat.get_time_integers(pd.array([1, 2])) is None


def test_only_compat_reads_private_attributes():
    pattern = re.compile(
        r"\.(_grouper|_indexer|_timegrouper|_as_index|_get_window_indexer|obj|asi8)\b"
    )
    for path in Path(compat.__file__).parents[1].rglob("*.py"):
        if path.name != "compat.py":
            assert not pattern.search(path.read_text(encoding="utf-8")), path
