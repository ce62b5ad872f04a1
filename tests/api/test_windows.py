"""pandas' windows and resampling: each score equals that of its rows, at pandas' own index."""

import numpy as np
import pandas as pd
import pytest

from frame_metrics.backends.memory import windows
from tests.catalogue import UNORDERED_METRICS, create_edge_case_frame, create_sample_frame
from tests.interfaces import assert_close

METRICS = ["r2", "a20", "max_error", "pearson", "medae"]


@pytest.fixture(params=["numpy", pytest.param("compiled", marks=pytest.mark.slow)])
def engine(request):
    if request.param == "compiled":
        pytest.importorskip("llvmlite")
    return request.param


def to_timed_frame(polars_frame):
    """Convert to pandas, with uneven times in `t`, positions in `row`, and a shuffled index."""
    generator = np.random.default_rng(0)
    row_count = len(polars_frame)
    hours = generator.choice([0, 1, 1, 2, 30], row_count).cumsum()
    frame = polars_frame.to_pandas().assign(
        t=pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"), row=np.arange(row_count)
    )
    return frame.set_axis(generator.permutation(row_count))


def score_windows_separately(frame, window, metrics, **options):
    """Score the rows that pandas' own `apply` passes for each window, as one segment each."""
    window_rows = []

    def record_window(rows):
        window_rows.append(rows.copy())
        return len(window_rows)

    window_ids = window["row"].apply(record_window, raw=True)
    rows = frame.iloc[np.concatenate(window_rows).astype(int)].reset_index(drop=True)
    rows["window"] = np.arange(1, len(window_rows) + 1).repeat(list(map(len, window_rows)))
    table = rows.regmetrics.evaluate("y", "p", metrics=metrics, by="window", **options)
    return table.set_index("window").reindex(window_ids).set_axis(window_ids.index)


class AlternatingIndexer(pd.api.indexers.BaseIndexer):
    """Expanding windows at even rows and single rows at odd ones, so the starts are not sorted."""

    def get_window_bounds(self, num_values, min_periods, center, closed, step):
        rows = np.arange(num_values)
        return rows * (rows % 2), rows + 1


FORWARD_INDEXER = pd.api.indexers.FixedForwardWindowIndexer(window_size=4)
WINDOWS = {
    "fixed": lambda frame: frame.rolling(5),
    "one": lambda frame: frame.rolling(1),
    "long": lambda frame: frame.rolling(50, min_periods=3),
    "too long": lambda frame: frame.rolling(500, min_periods=1),
    "centred": lambda frame: frame.rolling(6, center=True, min_periods=2),
    "both": lambda frame: frame.rolling(4, closed="both"),
    "left": lambda frame: frame.rolling(4, closed="left", min_periods=1),
    "neither": lambda frame: frame.rolling(2, closed="neither", min_periods=1),
    "step": lambda frame: frame.rolling(5, step=7),
    "time": lambda frame: frame.set_index("t").rolling("12h"),
    "time left": lambda frame: frame.set_index("t").rolling("1D", closed="left", center=True),
    "time neither": lambda frame: frame.set_index("t").rolling("2h", closed="neither"),
    "time both": lambda frame: frame.set_index("t").rolling("4h", closed="both", center=True),
    "time descending": lambda frame: frame.assign(t=frame["t"].array[::-1]).rolling("9h", on="t"),
    "unordered bounds": lambda frame: frame.rolling(AlternatingIndexer(), min_periods=1),
    "on": lambda frame: frame.rolling("2D", on="t", min_periods=4),
    "forward": lambda frame: frame.rolling(FORWARD_INDEXER),
    "expanding": lambda frame: frame.expanding(3),
    "grouped": lambda frame: frame.groupby("k").rolling(4, min_periods=2),
    "grouped centred": lambda frame: (
        frame.reset_index(drop=True)
        .groupby("k", sort=False)
        .rolling(6, min_periods=1, center=True, closed="left")
    ),
    "grouped time": lambda frame: frame.set_index("t").groupby("k", sort=False).rolling("3D"),
    "grouped twice": lambda frame: frame.groupby(["k", frame["q"] > 4]).expanding(),
    "missing key": lambda frame: frame.groupby(frame["k"].where(frame["k"] > 0)).rolling(3),
}


@pytest.mark.parametrize("create_window", WINDOWS.values(), ids=WINDOWS)
def test_rolling_follows_pandas_options(create_window, engine, tiny_blocks):
    frame = to_timed_frame(create_sample_frame(0, 130))
    expected = score_windows_separately(frame, create_window(frame), METRICS)
    table = create_window(frame).regmetrics.evaluate("y", "p", metrics=METRICS, engine=engine)
    for name in METRICS:
        assert_close(table[name], expected[name], message=name)
    with_errors = frame.assign(mae=(frame["p"] - frame["y"]).abs())
    pd.testing.assert_series_equal(
        create_window(frame).regmetrics.mae("y", "p"), create_window(with_errors)["mae"].mean()
    )


@pytest.mark.slow
@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("window_name", ["fixed", "time", "grouped", "expanding"])
@pytest.mark.parametrize(
    "polars_frame",
    [create_edge_case_frame(2, 200), create_sample_frame(2, 200, missing_fraction=0.2)],
)
def test_rolling_matches_separate_windows_for_every_metric(polars_frame, window_name, weight):
    frame = to_timed_frame(polars_frame).assign(k=pd.col("k") % 3)
    window = WINDOWS[window_name](frame)
    window.min_periods = 1
    expected = score_windows_separately(frame, window, UNORDERED_METRICS, weight=weight)
    table = window.regmetrics.evaluate(
        "y", "p", metrics=UNORDERED_METRICS, weight=weight, engine="numpy"
    )
    for name in ["n", "n_missing", *UNORDERED_METRICS]:
        # Some values are the square root of a rounding error.
        assert_close(table[name], expected[name], atol=1e-6, message=name)


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("window_name", ["time", "expanding", "grouped"])
def test_rolling_skips_missing_values(window_name, weight, engine, tiny_blocks):
    frame = to_timed_frame(create_sample_frame(3, 130, missing_fraction=0.3))
    frame["y"] = frame["y"].mask(frame["row"] < 25) + 1e7  # A shift must be a value of the window.
    frame["p"] += 1e7
    window = WINDOWS[window_name](frame)
    window.min_periods = 1
    expected = score_windows_separately(frame, window, METRICS, weight=weight)
    table = window.regmetrics.evaluate("y", "p", metrics=METRICS, weight=weight, engine=engine)
    for name in ["n", "n_missing", *METRICS]:
        assert_close(table[name], expected[name], message=name)


def test_expanding_variance_is_accurate_if_first_row_is_outlier(engine):
    generator = np.random.default_rng(4)
    frame = pd.DataFrame(generator.normal(size=(60_000, 2)), columns=["y", "p"])
    frame.loc[0, "y"] = 1e5 / 3
    result = frame.expanding().regmetrics.explained_variance("y", "p", engine=engine).iloc[-1]
    assert result == pytest.approx(frame.regmetrics.explained_variance("y", "p"), abs=1e-12)


def test_expanding_quantiles_have_no_size_limit():
    frame = pd.DataFrame(np.random.default_rng(5).normal(size=(50_000, 2)), columns=["y", "p"])
    assert len(frame) ** 2 / 2 > windows.MAX_RESCANNED_ROWS
    expected = (frame["p"] - frame["y"]).abs().expanding().median()
    assert_close(frame.expanding().regmetrics.medae("y", "p"), expected)


def test_rolling_counts_complete_rows_for_min_periods():
    frame = pd.DataFrame({"y": [1, None, 3, 4, 5], "p": [2, 2, 5, 7, 9]})
    assert_close(frame.rolling(2).regmetrics.mae("y", "p"), [None, None, None, 2.5, 3.5])
    incomplete = frame.assign(y=np.nan).rolling(2, min_periods=0)
    table = incomplete.regmetrics.evaluate("y", "p", metrics=METRICS)
    assert table["n_missing"].tolist() == [1, 2, 2, 2, 2]
    assert table[METRICS].isna().all(axis=None)


@pytest.mark.parametrize("window_name", ["fixed", "long", "time", "time left"])
@pytest.mark.parametrize("outlier", [1e18, np.inf])
def test_rolling_has_no_rounding_error_after_outlier_leaves(window_name, outlier, engine):
    def score_later_windows(frame):
        return WINDOWS[window_name](frame).regmetrics.r2("y", "p", engine=engine)[70:]

    frame = to_timed_frame(create_sample_frame(0, 200, missing_fraction=0.05))
    with_outlier = frame.assign(y=frame["y"].mask(frame["row"] == 20, outlier))
    expected = score_later_windows(frame)
    assert expected.notna().any()
    pd.testing.assert_series_equal(score_later_windows(with_outlier), expected, check_exact=True)


def test_rolling_r2_is_undefined_for_constant_actuals():
    frame = pd.DataFrame({"y": [7, 0.1, 0.1, 0.1, 0.1], "p": 1})
    assert frame.rolling(3).regmetrics.r2("y", "p").notna().tolist() == [0, 0, 1, 0, 0]


def test_rolling_r2_is_accurate_with_low_weight_outlier():
    frame = pd.DataFrame(
        {"y": [1e9, 1, 2, 3] * 5, "p": [1e9, 1, 2, 4] * 5, "w": [1e-30, 1, 1, 1] * 5}
    )
    assert_close(frame.rolling(4).regmetrics.r2("y", "p", weight="w")[3:], [0.5] * 17)


def test_rolling_takes_lags_and_scales_from_whole_series():
    frame = pd.DataFrame(
        {"k": list("ababab"), "y": [1, 10, 2, 20, 3, 30], "p": [2, 10, 2, 25, 6, 35]}
    )
    train = pd.DataFrame({"k": list("aabb"), "y": [0, 2, 0, 5]})
    accessor = frame.groupby("k").rolling(2).regmetrics
    assert_close(accessor.mase("y", "p"), [None, 0.5, 1.5, None, 0.25, 0.5])
    assert_close(accessor.mase("y", "p", train=train), [None, 0.25, 0.75, None, 0.5, 1])


def test_rolling_returns_pandas_shapes():
    frame = to_timed_frame(create_sample_frame(0, 20))
    by_model = frame.rolling(3).regmetrics.mae("y", {"p": "p", "values": frame["p"].to_numpy()})
    assert by_model.index.equals(frame.index)
    assert by_model["p"].equals(by_model["values"])

    table = frame.rolling("1D", on="t").regmetrics.evaluate("y", ["p", "q"], metrics="mae")
    assert list(table) == ["t", "predicted", "n", "n_missing", "mae"]
    assert table.index.equals(frame.index.repeat(2))

    grouped = frame.groupby("k", as_index=False).rolling(2)
    assert list(grouped.regmetrics.mae("y", "p")) == ["k", "mae"]
    for window_name in ("fixed", "time", "grouped"):
        assert WINDOWS[window_name](frame[:0]).regmetrics.evaluate("y", "p", metrics=METRICS).empty


@pytest.mark.parametrize(
    ("method_name", "options", "pattern"),
    [
        ("mae", {"weight": "w"}, "1 weights in 'w'"),
        ("mae", {"by": "k"}, "no by="),
        ("mae", {"sum_to": "k"}, "no sum_to="),
        ("evaluate", {"ci": 0.9}, "no intervals"),
        ("compare", {"baseline": "q"}, "no intervals"),
        ("report", {}, "on the frame itself"),
        ("spearman", {}, "'spearman' rescans"),
    ],
)
def test_rolling_rejects_unsupported_call(monkeypatch, method_name, options, pattern):
    frame = to_timed_frame(create_sample_frame(0, 20))
    frame["w"] = frame["w"].mask(frame["row"] == 5, -1)
    monkeypatch.setattr(windows, "MAX_RESCANNED_ROWS", 50)
    with pytest.raises((TypeError, ValueError), match=pattern):
        getattr(frame.rolling(3).regmetrics, method_name)("y", "p", **options)


def test_series_rolling_rejects_column_names():
    with pytest.raises(TypeError, match="takes only predicted"):
        pd.Series([1.0, 2.0, 3.0]).rolling(3).regmetrics.mae("y", "p")


RESAMPLERS = {
    "index": lambda frame: frame.set_index("t").resample("D"),
    "on": lambda frame: frame.resample("7h", on="t", closed="right", label="right", offset="1h"),
    "weeks": lambda frame: frame.set_index(["k", "t"]).resample("W", level="t"),
    "zone": lambda frame: frame.set_index("t").tz_localize("Asia/Tokyo").resample("MS"),
    "grouped": lambda frame: frame.set_index("t").groupby("k").resample("5D"),
    "grouped on": lambda frame: frame.groupby("k", sort=False).resample("30h", on="t"),
}


@pytest.mark.parametrize("resample", RESAMPLERS.values(), ids=RESAMPLERS)
def test_resample_follows_pandas_options(resample):
    frame = to_timed_frame(create_sample_frame(0, 130, missing_fraction=0.05))
    frame = frame.sample(frac=1, random_state=0).reset_index(drop=True)
    frame["mae"] = (frame["p"] - frame["y"]).abs()
    accessor = resample(frame).regmetrics
    expected = resample(frame)["mae"].mean()
    pd.testing.assert_series_equal(accessor.mae("y", frame["p"].to_numpy()), expected)
    table = accessor.evaluate("y", "p", metrics="mae", ci=0.9)
    assert table["n"].tolist() == resample(frame)["mae"].count().tolist()


def test_resample_omits_missing_times_and_empty_groups():
    times = pd.to_datetime(["2024-01-03", None, "2024-01-01", "2024-01-04"])
    keys = pd.Categorical(list("aaac"), list("abc"))
    frame = pd.DataFrame({"t": times, "k": keys, "y": [1, 2, 3, 4], "p": [2, 4, 6, 8]})
    scores = frame.groupby("k", observed=False).resample("D", on="t").regmetrics.mae("y", "p")
    assert_close(scores, [3, None, 1, 4])
    assert scores.index.get_level_values("k").tolist() == list("aaac")
    assert frame[:0].resample("D", on="t").regmetrics.mae("y", "p").empty


def test_windows_align_values_with_rows_sorted_by_grouper():
    frame = to_timed_frame(create_sample_frame(0, 40)).sample(frac=1, random_state=0)
    frame = frame.set_index("t").rename_axis(None)
    grouped = frame.groupby(pd.Grouper(freq="3D"))
    for accessor in (grouped.rolling(2).regmetrics, grouped.resample("D").regmetrics):
        assert accessor.mae("y", frame["p"].to_numpy()).equals(accessor.mae("y", "p"))
    frame["mae"] = (frame["p"] - frame["y"]).abs()
    rolling = frame.groupby(pd.Grouper(freq="3D")).rolling(2)
    pd.testing.assert_series_equal(rolling.regmetrics.mae("y", "p"), rolling["mae"].mean())


def test_windows_reject_unlabelled_values_if_grouper_may_sort():
    frame = to_timed_frame(create_sample_frame(0, 40)).set_index("t")
    grouped = frame.groupby(pd.Grouper(key="k", sort=True))
    for target in (grouped, grouped.rolling(2), grouped.resample("D")):
        with pytest.raises(TypeError, match="may have sorted"):
            target.regmetrics.mae("y", frame["p"].to_numpy())
