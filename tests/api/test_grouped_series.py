"""The groupby and windows of a Series, `transform`, and named aggregation."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm


@pytest.fixture
def frame():
    """Rows that are sorted neither by key nor by time, with a missing key and a missing actual."""
    generator = np.random.default_rng(3)
    days = pd.to_timedelta([9, 0, 3, 1, 12, 2, 8, 4, 13, 10], "D")
    frame = pd.DataFrame(
        generator.uniform(1, 9, (10, 3)), pd.Timestamp("2025-01-01") + days, ["y", "p", "w"]
    )
    frame.iloc[2, 0] = np.nan
    frame["k"] = ["b", "a", "b", None, "a", "c", "a", "b", "c", "a"]
    frame["j"] = [2, 1] * 5
    frame["e"] = (frame["p"] - frame["y"]).abs()
    return frame


GROUPINGS = {
    "key": lambda frame, name: frame.groupby("k")[name],
    "keys": lambda frame, name: frame.groupby(["k", "j"], sort=False, dropna=False)[name],
    "values": lambda frame, name: frame[name].groupby(frame["j"].to_numpy()),
    "grouper": lambda frame, name: frame[name].groupby(pd.Grouper(freq="2D")),
    "resample": lambda frame, name: frame[name].resample("2D"),
    "resample selection": lambda frame, name: frame.resample("2D")[name],
}
WINDOWS = {
    "rolling": lambda frame, name: frame[name].rolling(3, min_periods=2),
    "expanding": lambda frame, name: frame[name].expanding(),
    "grouped rolling": lambda frame, name: frame.groupby("k")[name].rolling(2),
    "rolling selection": lambda frame, name: frame.groupby("k").rolling(2)[name],
    "grouped resample": lambda frame, name: frame.groupby("k")[name].resample("5D"),
    "grouped resample selection": lambda frame, name: frame.groupby("k").resample("5D")[name],
}


@pytest.mark.parametrize("name", GROUPINGS | WINDOWS)
def test_grouped_series_metric_matches_pandas(frame, name):
    group = (GROUPINGS | WINDOWS)[name]
    expected = group(frame, "e").mean().rename("mae")
    for predicted in (frame["p"], frame["p"].to_numpy()):
        scores = group(frame, "y").regmetrics.mae(predicted)
        pd.testing.assert_series_equal(scores, expected, check_freq=False)

    weight = frame["w"].where(frame["e"].notna())
    weighted = frame.assign(w=weight, e=frame["e"] * weight)
    table = fm.regmetrics(group(frame, "y")).evaluate(
        frame["p"], metrics="mae", weight=frame["w"].to_numpy()
    )
    np.testing.assert_allclose(
        table["mae"], group(weighted, "e").mean() / group(weighted, "w").mean()
    )


@pytest.mark.parametrize("name", ["grouper", "resample", "resample selection"])
def test_grouped_series_metric_skips_row_without_time(frame, name):
    frame.index = frame.index.where(frame["k"].notna())
    scores = GROUPINGS[name](frame, "y").regmetrics.mae(frame["p"])
    expected = GROUPINGS[name](frame, "e").mean().rename("mae")
    pd.testing.assert_series_equal(scores, expected, check_freq=False)


def test_grouped_series_mase_follows_time_index(frame):
    expected = frame.rename_axis("t").groupby("j").regmetrics.mase("y", "p", order_by="t")
    pd.testing.assert_series_equal(frame.groupby("j")["y"].regmetrics.mase(frame["p"]), expected)


def test_grouped_series_rejects_values_if_original_order_is_lost(frame):
    accessor = frame.groupby(pd.Grouper(key="j", sort=True))["y"].regmetrics
    ordered = frame.sort_values("j", kind="stable")
    for call in (
        lambda: accessor.mae(frame["p"].to_numpy()),
        lambda: accessor.mae(frame["p"].reset_index(drop=True)),
        lambda: accessor.mae(ordered["p"], weight=frame["w"].to_numpy()),
    ):
        with pytest.raises(TypeError, match="may have sorted"):
            call()


def test_grouped_series_rejects_resampling_on_absent_column(frame):
    resampler = frame.reset_index(names="t").groupby("k").resample("2D", on="t")["y"]
    with pytest.raises(TypeError, match="on='t'"):
        resampler.regmetrics.mae(frame["p"].to_numpy())


@pytest.mark.parametrize("group", GROUPINGS.values(), ids=GROUPINGS)
def test_transform_matches_pandas_in_row_order(frame, group):
    expected = group(frame, "e").transform("mean").reindex(frame.index).rename("mae")
    scores = group(frame, "y").regmetrics.transform(frame["p"], metric="mae")
    pd.testing.assert_series_equal(scores, expected)


def test_transform_broadcasts_segments_of_frame(frame):
    expected = frame.groupby("k", dropna=False)["e"].transform("mean")
    polars_frame = pl.from_pandas(frame)
    for table in (frame, polars_frame):
        scores = table.regmetrics.transform("y", "p", metric="mae", by="k")
        assert scores.name == "mae"
        np.testing.assert_allclose(scores, expected)
        overall = table.regmetrics.transform("y", "p", metric="mae")
        np.testing.assert_allclose(overall, [frame["e"].mean()] * len(frame))
        binned = table.regmetrics.transform("y", "p", metric="mae", by=fm.bins("w", [5]))
        np.testing.assert_allclose(binned, frame.groupby(frame["w"] > 5)["e"].transform("mean"))
    grouped = frame.groupby("k").regmetrics.transform("y", "p", metric="mae")
    np.testing.assert_allclose(grouped, expected.where(frame["k"].notna()))
    assert frame[:0].regmetrics.transform("y", "p", metric="mae", by="k").empty


def test_transform_rejects_calls_without_one_score_per_row(frame):
    for table, predicted, options, pattern in [
        (frame.rolling(2), "p", {}, "not supported on rolling"),
        (pl.from_pandas(frame).lazy(), "p", {}, r"\.over\("),
        (frame, ["p", "w"], {}, "one column"),
        (frame, "p", {"sum_to": "k"}, "sum_to"),
    ]:
        with pytest.raises(TypeError, match=pattern):
            table.regmetrics.transform("y", predicted, metric="mae", **options)


def test_make_aggfunc_works_in_named_aggregation(frame):
    table = frame.groupby("k").agg(
        rows=("y", "size"),
        plain=("y", fm.make_aggfunc("mae", frame["p"])),
        weighted=("y", fm.make_aggfunc(fm.metrics.mae, frame["p"][::-1], weight=frame["w"])),
    )
    accessor = frame.groupby("k").regmetrics
    np.testing.assert_allclose(table["plain"], accessor.mae("y", "p"))
    np.testing.assert_allclose(table["weighted"], accessor.mae("y", "p", weight="w"))


def test_make_aggfunc_rejects_predictions_without_matching_labels(frame):
    with pytest.raises(TypeError, match="pandas Series"):
        fm.make_aggfunc("mae", "p")
    with pytest.raises(ValueError, match="repeated labels"):
        fm.make_aggfunc("mae", frame.set_index("j")["p"])
    with pytest.raises(ValueError, match="lacks the label"):
        frame.groupby("k").agg(mae=("y", fm.make_aggfunc("mae", frame["p"].iloc[1:])))
