"""Quantiles in long form and samples: their reduction, validation and use with other options."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from tests.interfaces import assert_close, to_column_lists

LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]
UNIT = ["site", "day"]
QUANTILES = {"quantile_level": "level", "forecast_unit": UNIT}
SAMPLES = {"sample_id": "draw", "forecast_unit": UNIT}


def create_wide_forecasts():
    """Create 24 forecasts of each of two models, with a column for each of `LEVELS`."""
    generator = np.random.default_rng(0)
    rows = pl.DataFrame(
        {
            "site": np.repeat(["north", "south", "west"], 8),
            "day": np.tile(np.arange(8), 3),
            "y": generator.normal(20, 4, 24).round(),
            "w": generator.integers(1, 4, 24),
        }
    )
    frames = []
    for model, spread in (("a", 3), ("b", 9)):
        values = np.sort(generator.normal(20, spread, (24, len(LEVELS))).round(), axis=1)
        quantiles = dict(zip(map(str, LEVELS), values.T, strict=True))
        frames.append(rows.with_columns(model=pl.lit(model), **quantiles))
    return pl.concat(frames)


WIDE = create_wide_forecasts()
LONG = (
    WIDE.unpivot(list(map(str, LEVELS)), index=[*UNIT, "y", "w", "model"], variable_name="level")
    .cast({"level": pl.Float64})
    .sort("model", *UNIT, "level")
)
ONE_MODEL = LONG.filter(model="a")
GRID = {"columns": list(map(str, LEVELS)), "quantiles": LEVELS}
BOUNDS = {"lower": "0.05", "upper": "0.95", "level": 0.9}
WIDE_EQUIVALENTS = {
    "wis": fm.metrics.wis(**GRID),
    "wis_dispersion": fm.metrics.wis_dispersion(**GRID),
    "crps(quantiles=[0.25, 0.5])": fm.metrics.crps(columns=["0.25", "0.5"], quantiles=[0.25, 0.5]),
    "coverage(level=0.9)": fm.metrics.coverage(**BOUNDS),
    "interval_width(level=0.9)": fm.metrics.interval_width(**BOUNDS),
    "winkler(level=0.9)": fm.metrics.winkler(**BOUNDS),
    "pinball(quantile=0.75)": fm.metrics.multi_quantile_loss(columns=["0.75"], quantiles=[0.75]),
    "mae": "mae",
}


def evaluate(interface, data, metrics, predicted="value", **options):
    accessor = interface.create_accessor(data)
    return to_column_lists(accessor.evaluate("y", predicted, metrics=metrics, **options))


def compute_crps(actual, samples, is_fair=False):
    count = len(samples)
    pair_sum = abs(np.subtract.outer(samples, samples)).sum()
    return abs(np.subtract(samples, actual)).mean() - pair_sum / (2 * count * (count - is_fair))


def create_sample_lists(lengths):
    generator = np.random.default_rng(1)
    samples = [generator.normal(5, 2, length).tolist() for length in lengths]
    return pl.DataFrame({"y": generator.normal(5, 2, len(lengths)), "value": samples}).with_columns(
        site=pl.int_range(pl.len()) % 3, day=pl.int_range(pl.len())
    )


def test_evaluate_on_quantile_rows_equals_quantile_columns(backend_interface):
    options = {"model": "model", "by": "site", "weight": "w"}
    shuffled = LONG.sample(fraction=1, shuffle=True, seed=0)
    table = evaluate(backend_interface, shuffled, list(WIDE_EQUIVALENTS), **QUANTILES, **options)
    expected = WIDE.regmetrics.evaluate("y", "0.5", metrics=WIDE_EQUIVALENTS, **options)
    assert table["n"] == [8] * 6
    assert table["predicted"] == ["a", "b"] * 3
    for name in WIDE_EQUIVALENTS:
        assert_close(table[name], expected[name], message=name)


@pytest.mark.parametrize("dtype", [pl.String, pl.Float32])
def test_evaluate_counts_a_forecast_that_lacks_a_level_as_missing(backend_interface, dtype):
    table = evaluate(backend_interface, ONE_MODEL[1:].cast({"level": dtype}), "wis", **QUANTILES)
    assert (table["n"], table["n_missing"]) == ([23], [1])
    assert_close(table["wis"], [WIDE[1:24].regmetrics.wis("y", "0.5", **GRID)])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("level", 0.25, "level=0.25 more than once"),
        ("level", 1.5, "level=1.5, but a quantile level"),
        ("level", None, "level=None, but a quantile level"),
        ("y", -1.0, "y=-1.0"),
    ],
)
def test_evaluate_names_the_invalid_forecast(backend_interface, column, value, message):
    data = ONE_MODEL.clone()
    data[47, column] = value
    with pytest.raises(ValueError, match=rf"\(site='south', day=1\) has .*{message}"):
        evaluate(backend_interface, data, "wis", **QUANTILES)


def test_evaluate_rejects_a_key_that_differs_within_a_forecast(in_memory):
    data = ONE_MODEL.with_columns(tail=pl.col("level") > 0.9)
    with pytest.raises(ValueError, match="both tail=False and tail=True"):
        evaluate(in_memory, data, "wis", by="tail", **QUANTILES)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_evaluate_is_independent_of_the_block_size(in_memory, is_shuffled, request):
    data = LONG.sample(fraction=1, shuffle=is_shuffled, seed=1)
    expected = evaluate(in_memory, LONG, "wis", model="model", **QUANTILES)
    request.getfixturevalue("tiny_blocks")
    table = evaluate(in_memory, data, "wis", model="model", **QUANTILES)
    assert_close(table["wis"], expected["wis"])


def test_evaluate_reads_the_level_of_each_row_in_a_regular_layout(in_memory):
    expected = evaluate(in_memory, ONE_MODEL, "wis", **QUANTILES)["wis"]
    for data in (ONE_MODEL.reverse(), pl.concat([ONE_MODEL[:10], ONE_MODEL[10:].reverse()])):
        assert_close(evaluate(in_memory, data, "wis", **QUANTILES)["wis"], expected)
    repeated = ONE_MODEL.with_columns(pl.col("level").replace(0.05, 0.25))
    with pytest.raises(ValueError, match="more than once"):
        evaluate(in_memory, repeated, "mae", **QUANTILES)


@pytest.mark.parametrize("prefix", ["", "a name that is too long for a string view: "])
def test_evaluate_tells_forecasts_apart_by_text_keys(in_memory, prefix):
    data = ONE_MODEL.with_columns(pl.format(prefix + "{} {}", "site", "day").alias("id"), y=20.0)
    options = {"quantile_level": "level", "forecast_unit": "id"}
    expected = evaluate(in_memory, data, "wis", **QUANTILES)
    assert evaluate(in_memory, data, "wis", **options) == expected
    assert (
        to_column_lists(data.regmetrics.evaluate("y", "value", metrics="wis", **options))
        == expected
    )


def test_evaluate_scores_an_interval_without_a_median(in_memory):
    bounds = ONE_MODEL.filter(pl.col("level").is_in([0.05, 0.95]))
    table = evaluate(in_memory, bounds, "coverage(level=0.9)", **QUANTILES)
    assert_close(
        table["coverage(level=0.9)"], [WIDE[:24].regmetrics.coverage("y", "0.5", **BOUNDS)]
    )
    assert evaluate(in_memory, bounds, "mae", **QUANTILES)["n_missing"] == [24]


def test_evaluate_takes_the_unit_from_the_time_options(in_memory):
    options = {"series": "site", "order_by": "day"}
    table = evaluate(
        in_memory, ONE_MODEL, ["mase", "scaled_crps"], quantile_level="level", **options
    )
    assert_close(table["mase"], [WIDE[:24].regmetrics.mase("y", "0.5", **options)])


def test_evaluate_is_undefined_without_forecasts(in_memory):
    assert evaluate(in_memory, ONE_MODEL.clear(), "wis", **QUANTILES)["wis"] == [None]
    lists = create_sample_lists([2]).clear()
    assert lists.regmetrics.evaluate("y", "value", metrics="sample_crps")["n"].to_list() == [0]


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        ("wis", {}, "scores a distribution; pass quantile_level="),
        ("sample_crps", QUANTILES, "needs samples"),
        ("wis", {"quantile_level": "level"}, "needs forecast_unit="),
        ("mae", {"forecast_unit": UNIT}, "needs quantile_level= or sample_id="),
        ("wis", QUANTILES | SAMPLES, "cannot be combined"),
        ("wis", QUANTILES | {"by": "level"}, "differs within a forecast"),
        ("wis", QUANTILES | {"sum_to": "day"}, "sum"),
        ("wis(quantiles=[0.05, 0.5])", QUANTILES, "symmetric"),
        ("coverage", QUANTILES, "only level="),
    ],
)
def test_evaluate_rejects_inconsistent_options(metric, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ONE_MODEL.regmetrics.evaluate("y", "value", metrics=metric, **options)


def test_evaluate_expands_a_family_to_the_metrics_of_the_input_form():
    def list_metrics(data, **options):
        return set(
            data.regmetrics.evaluate("y", "value", metrics="probabilistic", **options).columns
        )

    assert {"wis", "sample_crps"} & list_metrics(ONE_MODEL) == set()
    assert {"wis", "sample_crps"} & list_metrics(ONE_MODEL, **QUANTILES) == {"wis"}
    assert {"wis", "sample_crps"} <= list_metrics(create_sample_lists([3, 4]))


def test_compare_and_rank_models_pair_forecasts_by_their_unit():
    rows = LONG[5:].sample(fraction=1, shuffle=True, seed=2).regmetrics
    columns = WIDE[1:].regmetrics
    wide_options = {"model": "model", "series": UNIT, "cluster": "day"}
    options = {"model": "model", "cluster": "day", **QUANTILES}
    table = rows.compare("y", "value", baseline="b", metrics="wis", **options)
    expected = columns.compare(
        "y", "0.5", baseline="b", metrics=fm.metrics.wis(**GRID), **wide_options
    )
    assert_close(table["p_value"], expected["p_value"])
    ranking = rows.rank_models("y", "value", metric="wis", **options)
    expected = columns.rank_models("y", "0.5", metric=fm.metrics.wis(**GRID), **wide_options)
    assert_close(ranking["relative_skill"], expected["relative_skill"])


def test_report_checks_and_stores_metrics_of_quantile_rows(tmp_path):
    data = LONG.with_columns(date=pl.date(2026, 1, pl.col("day") + 1))
    report = data.regmetrics.report(
        "y",
        "value",
        metrics="wis",
        model="model",
        time="date",
        every="1d",
        checks=["coverage(level=0.5)>=0.99", "wis baseline=b"],
        **QUANTILES,
    )
    assert list(report.metrics) == ["wis", "coverage(level=0.5)"]
    assert [result.passed for result in report.checks] == [False, True]
    history = fm.History(tmp_path / "runs")
    history.add(report)
    expected = WIDE.regmetrics.evaluate("y", "0.5", metrics=fm.metrics.wis(**GRID), model="model")
    assert_close(to_column_lists(history.evaluate())["wis"], expected["wis"])


@pytest.mark.parametrize("lengths", [[6] * 30, [2, 9, 3, 40, 2, 7] * 5])
@pytest.mark.parametrize("is_long", [False, True])
def test_evaluate_on_samples_matches_the_pairwise_definition(any_frame, lengths, is_long):
    data = lists = create_sample_lists(lengths)
    options = {}
    if is_long:
        data = lists.explode("value").with_columns(draw=pl.int_range(pl.len()).over("day"))
        data = data.sample(fraction=1, shuffle=True, seed=0)
        options = SAMPLES
    metrics = ["sample_crps", "sample_crps(estimator='fair')", "mae", "interval_width(level=0.5)"]
    if any_frame.kind == "cluster":
        with pytest.raises(TypeError, match=r"cannot score samples|scores a distribution"):
            evaluate(any_frame, data, metrics, **options)
        return
    table = evaluate(any_frame, data, metrics, **options)
    expected = [
        [
            compute_crps(actual, samples),
            compute_crps(actual, samples, is_fair=True),
            abs(np.median(samples) - actual),
            np.subtract(*np.quantile(samples, [0.75, 0.25])),
        ]
        for actual, samples in lists.select("y", "value").rows()
    ]
    assert table["n"] == [30]
    assert_close([table[name][0] for name in metrics], np.mean(expected, axis=0))


@pytest.mark.usefixtures("tiny_blocks")
def test_sample_crps_skips_missing_samples_and_counts_empty_forecasts(in_memory):
    samples = [[1, None, 4], None, [], [math.nan], [2, 2, 2]] * 40
    data = pl.DataFrame({"y": 3.0, "value": pl.Series(samples, dtype=pl.List(pl.Float64))})
    table = evaluate(in_memory, data, "sample_crps")
    assert (table["n"], table["n_missing"]) == ([80], [120])
    assert_close(table["sample_crps"], [(compute_crps(3, [1, 4]) + 1) / 2])


def test_sample_metrics_agree_between_the_engines():
    generator = np.random.default_rng(4)
    samples = generator.normal(size=(21, 10))
    samples[[2, 5, 5], [0, 3, 9]] = np.nan
    samples[7, 1] = np.inf
    actual = np.append(generator.normal(size=19), [np.nan, np.inf])
    metrics = ["sample_crps(estimator='fair')", "wis", "mae"]
    options = {"metrics": metrics, "by": np.arange(21)}
    compiled = fm.evaluate(actual, samples, engine="compiled", **options)
    expected = fm.evaluate(actual, samples, engine="numpy", **options)
    for name in ["n", *metrics]:
        assert_close(compiled[name], expected[name], message=name)


def test_sample_crps_rejects_a_repeated_sample_id(in_memory):
    data = create_sample_lists([2, 2]).explode("value").with_columns(draw=pl.Series([0, 1, 1, 1]))
    with pytest.raises(ValueError, match=r"\(site=1, day=1\) has draw=1 more than once"):
        evaluate(in_memory, data, "sample_crps", **SAMPLES)


def test_sample_crps_rejects_lists_of_text(in_memory):
    with pytest.raises(TypeError, match="not numbers"):
        evaluate(in_memory, {"y": [1], "value": [["1"]]}, "sample_crps")


@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame]
)
def test_sample_crps_reads_a_matrix_as_samples(convert):
    generator = np.random.default_rng(3)
    actual = generator.normal(size=7) + 1e9
    samples = generator.normal(size=(7, 5)) + 1e9
    original = samples.copy()
    expected = np.mean(list(map(compute_crps, actual, samples, strict=True)))
    assert fm.metrics.sample_crps(actual, convert(samples)) == pytest.approx(expected, rel=1e-12)
    models = {"a": convert(samples), "b": convert(samples[:, :1])}
    table = fm.evaluate(pl.Series(actual), models, metrics="sample_crps")
    assert_close(table["sample_crps"], [expected, abs(samples[:, 0] - actual).mean()])
    np.testing.assert_array_equal(samples, original)


def test_sample_crps_combines_with_models_keys_and_intervals(in_memory):
    lists = create_sample_lists([4] * 24)
    shifted = lists.with_columns(pl.col("value") + 1)
    data = pl.concat([lists.with_columns(m=pl.lit("a")), shifted.with_columns(m=pl.lit("b"))])
    table = evaluate(in_memory, data, "sample_crps", model="m", by="site", ci=0.9)
    wide = lists.with_columns(other=shifted["value"])
    expected = evaluate(in_memory, wide, "sample_crps", ["value", "other"], by="site", ci=0.9)
    for name in ("sample_crps", "sample_crps_low"):
        assert_close(table[name], expected[name])
