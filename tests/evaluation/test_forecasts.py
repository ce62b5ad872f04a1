"""Scaled metrics on panels, with training data, cutoffs and averaging, against plain loops."""

import numpy as np
import polars as pl
import pytest

from tests.catalogue import ORDERED_METRICS, create_sample_frame
from tests.interfaces import REFERENCE, assert_close

SERIES = ["store", "sku"]
PANEL_OPTIONS = {"series": SERIES, "order_by": "t"}
SEASON = 2
SEASONAL_METRICS = {"mase": f"mase(season={SEASON})", "rmsse": f"rmsse(season={SEASON})"}


def create_panel():
    """Return shuffled (scored, train) frames: 4 and 12 times of six series, two with a null key."""
    generator = np.random.default_rng(0)
    rows = [
        {"store": store, "sku": sku, "t": time, "y": generator.gamma(3, 2 * (sku + 1))}
        for store in ("a", "b", None)
        for sku in (0, 1)
        for time in range(16)
    ]
    errors = generator.normal(0, 2, len(rows))
    frame = pl.DataFrame(rows).with_columns(fold=pl.col("t") % 2, p=pl.col("y") + errors)
    frame = frame.sample(fraction=1, shuffle=True, seed=0)
    is_scored = pl.col("t") >= 12
    return frame.filter(is_scored), frame.filter(~is_scored).drop("p", "fold")


def compute_scale(row, train, power):
    """Compute the seasonal naive error of the series of `row`, up to its cutoff if it has one."""
    series = train.filter(pl.col("store").eq_missing(row["store"]), sku=row["sku"])
    if "cutoff" in row:
        series = series.filter(pl.col("t") <= row["cutoff"])
    actuals = series.sort("t")["y"].to_numpy()
    return np.mean(np.abs(actuals[SEASON:] - actuals[:-SEASON]) ** power)


def compute_expected_scores(scored, train, by):
    absolute_scales = pl.Series([compute_scale(row, train, 1) for row in scored.to_dicts()])
    squared_scales = pl.Series([compute_scale(row, train, 2) for row in scored.to_dicts()])
    error = pl.col("p") - pl.col("y")
    return (
        scored.with_columns(mase=error.abs() / absolute_scales, msse=error**2 / squared_scales)
        .group_by(by)
        .agg(mase=pl.col("mase").mean(), rmsse=pl.col("msse").mean().sqrt())
        .sort(by, nulls_last=True)
    )


def assert_scores_close(result, expected, metrics=SEASONAL_METRICS):
    for name in metrics:
        assert_close(result[name], expected[name], message=name)


@pytest.mark.parametrize("by", ["store", "fold"])
def test_evaluate_scales_each_series_by_its_training_rows(any_frame, by):
    scored, train = create_panel()
    result = any_frame.evaluate(scored, SEASONAL_METRICS, by, train=train, **PANEL_OPTIONS)
    assert_scores_close(result, compute_expected_scores(scored, train, by))


def test_evaluate_scales_by_scored_rows_without_train(interface):
    scored, _ = create_panel()
    result = interface.evaluate(scored, SEASONAL_METRICS, "sku", **PANEL_OPTIONS)
    assert_scores_close(result, compute_expected_scores(scored, scored, "sku"))


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("order_by", [None, "t"])
@pytest.mark.parametrize("first_time", [0, 2**62])  # float64 cannot separate times near 2**62
def test_evaluate_gives_same_scores_for_interleaved_series(array_engine, order_by, first_time):
    data = create_sample_frame(3, rows=600, segments=7, missing_fraction=0.05)
    data = data.with_columns(pl.col("t") + first_time)
    data[0, "y"] = np.inf
    data[0, "p"] = np.inf
    metrics = ORDERED_METRICS | {"seasonal": "mase(season=5)", "too long": "mase(season=99)"}
    expected = REFERENCE.evaluate(data.sort("k", "t"), metrics, "k")
    result = array_engine.evaluate(data.sort("t"), metrics, "k", order_by=order_by, step="row")
    assert_scores_close(result, expected, metrics)


def create_interleaved_series():
    """Create two series in time order, with enough rows for several blocks."""
    row_indices = np.arange(80_000)
    times = row_indices // 2
    return pl.DataFrame({"k": row_indices % 2, "t": times, "y": times, "p": times + 3})


def test_mase_sorts_out_of_order_rows_in_last_block(array_engine):
    data = create_interleaved_series()
    first_rows_last = pl.concat([data[2:], data[:2]])
    assert array_engine.compute_values(first_rows_last, "mase", by="k", order_by="t") == [3, 3]


def test_mase_raises_for_duplicate_time_in_last_block(array_engine):
    data = create_interleaved_series()
    with pytest.raises(ValueError, match=r"t=39999 .* k=1"):
        array_engine.compute_values(pl.concat([data, data[-1]]), "mase", by="k", order_by="t")


def test_evaluate_accepts_train_sorted_by_time(array_engine):
    scored, train = (frame.sort("t") for frame in create_panel())
    result = array_engine.evaluate(scored, SEASONAL_METRICS, "sku", train=train, **PANEL_OPTIONS)
    assert_scores_close(result, compute_expected_scores(scored, train, "sku"))


def test_evaluate_uses_segments_as_series_by_default(backend_interface):
    scored, train = create_panel()
    result = backend_interface.evaluate(scored, SEASONAL_METRICS, SERIES, order_by="t", train=train)
    assert_scores_close(result, compute_expected_scores(scored, train, SERIES))


def test_evaluate_scales_by_train_up_to_cutoff(any_frame):
    scored, train = create_panel()
    scored = pl.concat(scored.with_columns(cutoff=pl.lit(time, pl.Int64)) for time in (5, 9))
    result = any_frame.evaluate(
        scored, SEASONAL_METRICS, "cutoff", train=train, cutoff="cutoff", **PANEL_OPTIONS
    )
    assert_scores_close(result, compute_expected_scores(scored, train, "cutoff"))


@pytest.mark.parametrize("cutoff", [None, "cutoff"])
def test_mase_is_undefined_for_series_absent_from_train(backend_interface, cutoff):
    scored, train = create_panel()
    scored = scored.with_columns(cutoff=11)
    train = train.filter(pl.col("store").ne_missing("b") | (pl.col("sku") == 0))
    values = backend_interface.compute_values(
        scored, "mase", by="store", train=train, cutoff=cutoff, **PANEL_OPTIONS
    )
    assert [value is None for value in values] == [False, True, False]


def test_mase_uses_scale_column(interface):
    data = {"y": [1] * 4, "p": [3] * 4, "s": [1, 4, 0, None], "k": [0, 0, 1, 2]}
    assert interface.compute_values(data, "mase(scale='s')", by="k") == [1.25, None, None]


def test_evaluate_computes_lags_before_dropping_incomplete_rows(interface):
    data = {"y": [10, 20, 40, 80], "p": [15, 25, None, 35]}
    result = interface.evaluate(data, ["mase", "mda", "periods_in_stock"])
    assert_close(result["mase"], [(55 / 3) / 25])
    assert result["mda"] == [0.5]
    assert result["periods_in_stock"] == [5 + 10 - 35]


def test_average_over_scores_each_series_first(any_frame):
    scored, train = create_panel()
    result = any_frame.evaluate(
        scored, SEASONAL_METRICS, "store", train=train, average_over="series", **PANEL_OPTIONS
    )
    series_scores = compute_expected_scores(scored, train, SERIES)
    assert_scores_close(result, series_scores.group_by("store", maintain_order=True).mean())
    assert result["n"] == [8, 8, 8]


FOLDS = {
    "y": [0] * 4,
    "p": [1, 3, 8, None],
    "q": [1, 1, 2, 6],
    "fold": [0, 0, 1, 2],
    "fold_weight": [1, 1, 3, 0],
}


def test_average_over_is_undefined_with_undefined_group(backend_interface):
    values = backend_interface.compute_values(
        FOLDS, "medae", predicted=["p", "q"], average_over="fold"
    )
    assert values == [None, 3]


def test_average_weight_weights_each_group(backend_interface):
    values = backend_interface.compute_values(
        FOLDS, "mae", predicted="q", average_over="fold", average_weight="fold_weight"
    )
    assert_close(values, [1.75])


@pytest.mark.parametrize("weight", [-1, None])
def test_average_weight_raises_for_invalid_weight(in_memory, weight):
    data = {"y": [0, 0], "p": [1, 2], "fold": [0, 1], "fold_weight": [weight, 1]}
    with pytest.raises(ValueError, match=r"'fold_weight'.*negative"):
        in_memory.compute_values(data, "mae", average_over="fold", average_weight="fold_weight")


def test_mase_raises_or_is_undefined_for_duplicate_time(interface):
    data = {"y": [1, 2, 4, 1, 2], "p": [1, 3, 4, 2, 3], "t": [1, 2, 2, 1, 2], "k": list("aaabb")}
    if interface.raises_for_invalid_times:
        with pytest.raises(ValueError, match=r"repeats t=2 .* k=a"):
            interface.compute_values(data, "mase", by="k", order_by="t")
    else:
        assert interface.compute_values(data, "mase", by="k", order_by="t") == [None, 1]


@pytest.mark.parametrize(
    ("corrupt", "error_type", "message"),
    [
        (lambda train: train.drop("sku"), ValueError, r"train .*'sku'"),
        (lambda train: pl.concat([train, train[:1]]), ValueError, r"train repeats t=\d+ .* store="),
        (
            lambda train: train.with_columns(pl.col("t").replace(3, None)),
            ValueError,
            "'t' is missing in train",
        ),
        (lambda train: train.cast({"sku": pl.String}), TypeError, r"'sku' holds .* in train"),
    ],
    ids=["absent key", "duplicate time", "missing time", "key dtype"],
)
def test_mase_raises_for_invalid_train(in_memory, corrupt, error_type, message):
    scored, train = create_panel()
    with pytest.raises(error_type, match=message):
        in_memory.compute_values(scored, "mase", train=corrupt(train), **PANEL_OPTIONS)


@pytest.mark.parametrize("backend_interface", ["duckdb", "dask", "spark"], indirect=True)
def test_evaluate_requires_order_by_on_unordered_backend(backend_interface):
    accessor = backend_interface.create_accessor({"y": [1], "p": [1]})
    with pytest.raises(ValueError, match=r"mda.* order_by="):
        accessor.evaluate("y", "p", metrics=["mae", "mda"])


def test_coverage_expands_predicted_template_for_each_model(backend_interface):
    data = {
        "y": [1, 5],
        "p": [1, 1],
        "q": [2, 2],
        "p-lo": [0, 0],
        "p-hi": [2, 2],
        "q-lo": [0, 0],
        "q-hi": [9, 9],
    }
    metric = "coverage(lower='{predicted}-lo', upper='{predicted}-hi')"
    assert backend_interface.compute_values(data, metric, predicted=["p", "q"]) == [0.5, 1]


def test_cutoff_raises_for_other_kind_of_time(backend_interface):
    scored, train = create_panel()
    integer = pl.col("t")
    naive = integer.cast(pl.Datetime("us"))
    cutoffs_and_times = [(naive, integer), (integer, naive)]
    if backend_interface.name != "spark":  # Spark gives every datetime the session's time zone
        cutoffs_and_times.append((naive, naive.dt.replace_time_zone("America/New_York")))
    for cutoff, time in cutoffs_and_times:
        with pytest.raises(TypeError, match="the same kind of time"):
            backend_interface.compute_values(
                scored.with_columns(cutoff=cutoff, t=time),
                "mase",
                train=train.with_columns(t=time),
                cutoff="cutoff",
                **PANEL_OPTIONS,
            )
