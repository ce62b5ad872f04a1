"""The `sum_to` option, compared with totals that are computed in plain Polars."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from tests.evaluation.retail_data import FORECASTS, INCOMPLETE_FORECASTS, START_DATE, TRAIN, WEEK
from tests.interfaces import REFERENCE, assert_close, to_column_lists

PANEL_OPTIONS = {"series": "item", "order_by": "ds"}
BERLIN_MIDNIGHT = pl.col("ds").cast(pl.Datetime).dt.replace_time_zone("Europe/Berlin")


def sum_by_state_and_week(frame, model):
    groups = frame.drop_nulls(["y", model]).group_by("state", pl.col("ds").dt.truncate("1w"))
    return groups.agg(pl.col("y").sum(), p=pl.col(model).sum())


def compute_weekly_mase(interface, frame, train, **options):
    options = PANEL_OPTIONS | {"sum_to": ["state", WEEK]} | options
    return interface.compute_values(frame, "mase", train=train, **options)


def test_sum_to_excludes_each_models_incomplete_rows_from_both_sums(backend_interface):
    data = INCOMPLETE_FORECASTS
    metrics = ["wmape", "pbias", "medae"]
    result = backend_interface.evaluate(data, metrics, "state", ["p", "q"], sum_to=["state", WEEK])
    for index, model in enumerate("pq"):
        expected = REFERENCE.evaluate(sum_by_state_and_week(data, model), metrics, "state")
        for name in ("n", *metrics):
            assert_close(result[name][index::2], expected[name])
        row_scores = REFERENCE.evaluate(data, "mae", "state", model)
        assert result["n_missing"][index::2] == row_scores["n_missing"]


def test_sum_to_skips_total_without_complete_row(in_memory):
    data = {"y": [1, 2, 5, None], "p": [2, 2, None, 4], "k": list("aabb"), "w": [1, 3, 1, 1]}
    result = in_memory.evaluate(data, "mape", sum_to="k", weight="w")
    assert (result["n"], result["n_missing"], result["mape"]) == ([1], [2], [1 / 7])


@pytest.mark.parametrize("keys", [[], ["state"], ["item"]])
def test_sum_to_gives_wrmsse_of_plain_loop(backend_interface, keys):
    train = TRAIN.with_columns(y=pl.when(pl.col("ds") > START_DATE).then("y").otherwise(0))
    scores = []
    weights = []
    for key, rows in FORECASTS.group_by(keys or pl.lit(0)):
        training_rows = train.filter(**dict(zip(keys, key, strict=True))) if keys else train
        training_totals = training_rows.group_by("ds").agg(pl.sum("y")).sort("ds")["y"]
        scale = np.mean(np.diff(np.trim_zeros(training_totals.to_numpy(), "f")) ** 2)
        totals = rows.group_by("ds").agg(pl.col("y", "p", "sales").sum())
        scores.append(np.sqrt(((totals["p"] - totals["y"]) ** 2).mean() / scale))
        weights.append(totals["sales"].mean())
    result = backend_interface.compute_values(
        FORECASTS,
        "rmsse",
        sum_to=[*keys, "ds"],
        order_by="ds",
        train=train,
        leading_zeros="drop",
        average_over="series",
        average_weight="sales",
    )
    assert_close(result, [np.average(scores, weights=weights)])


@pytest.mark.slow
def test_sum_to_matches_hierarchicalforecast():
    utils = pytest.importorskip("hierarchicalforecast.utils")
    frame = FORECASTS.with_columns(pl.col("item").cast(pl.String), all=pl.lit("all"))
    levels = [["all"], ["all", "state"], ["all", "state", "item"]]
    totals, _, ids_by_level = utils.aggregate(frame.to_pandas(), levels, target_cols=["y", "p"])
    for keys, ids in zip(levels, ids_by_level.values(), strict=True):
        rows = totals[totals["unique_id"].isin(ids)]
        expected = np.sqrt(((rows["p"] - rows["y"]) ** 2).mean())
        assert frame.regmetrics.rmse("y", "p", sum_to=[*keys, "ds"]) == pytest.approx(expected)


def test_compare_sums_only_shared_rows(in_memory):
    options = {"baseline": "q", "metrics": "mae"}
    accessor = in_memory.create_accessor(INCOMPLETE_FORECASTS)
    result = to_column_lists(accessor.compare("y", "p", sum_to="ds", **options))
    totals = INCOMPLETE_FORECASTS.drop_nulls().group_by("ds").agg(pl.col("y", "p", "q").sum())
    expected = totals.regmetrics.compare("y", "p", **options)
    for name in ("value", "baseline", "n"):
        assert_close(result[name], expected[name])


@pytest.mark.parametrize(
    ("invalid_column", "options", "message"),
    [
        ({"w": [1, -1, 1]}, {"weight": "w"}, "negative or infinite"),
        ({"p": [1, None, 1]}, {"missing": "raise"}, "missing value"),
        ({"t": [1, 1, 1]}, {"series": "k", "order_by": "t"}, "t=1"),
    ],
)
def test_sum_to_propagates_invalid_row_to_its_total(
    backend_interface, invalid_column, options, message
):
    data = {"y": [1, 2, 3], "p": [2, 2, 5], "k": [0, 0, 1]} | invalid_column
    if backend_interface.raises_for_invalid_rows or (
        backend_interface.name == "dask" and "t" in invalid_column
    ):
        with pytest.raises(ValueError, match=message):
            backend_interface.compute_values(data, "mae", sum_to="k", by="k", **options)
    else:
        assert backend_interface.compute_values(data, "mae", sum_to="k", by="k", **options) == [
            None,
            2,
        ]


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        ("pinball(quantile=0.9)", {}, "do not add up"),
        ("coverage(lower='p', upper='q')", {}, "do not add up"),
        ("mase(scale='sales')", {}, "do not add up"),
        ("mase", {}, "order_by="),
        ("mae", {"by": "item"}, "add 'item'"),
        ("mae", {"by": fm.bins("y", 2)}, r"add bins\(y, 2\)"),
    ],
)
def test_sum_to_raises_for_unsupported_metric_or_key(metric, options, message):
    with pytest.raises(ValueError, match=message):
        REFERENCE.compute_values(FORECASTS, metric, sum_to="state", **options)


def test_sum_to_raises_for_expression():
    with pytest.raises(TypeError, match="sum_to takes names"):
        FORECASTS.regmetrics.mae("y", "p", sum_to=pl.col("ds").dt.month())


def test_sum_to_keeps_float32_rounding_margin(backend_interface):
    frame = pl.DataFrame({"k": [1, 2, 3], "y": [0.5, 1.5, 2.5], "p": [0.6, 1.8, 3]})
    frame = frame.cast({pl.Float64: pl.Float32})
    assert backend_interface.compute_values(frame, "a20", sum_to="k") == [1]


def test_evaluate_all_omits_metrics_that_options_rule_out():
    on_totals = FORECASTS.regmetrics.evaluate("y", "p", metrics="all", sum_to="state")
    assert {"mae", "mase", "pinball"} & set(on_totals.columns) == {"mae"}
    backtest = FORECASTS.with_columns(cutoff=TRAIN["ds"].max()).regmetrics
    without_train = backtest.evaluate("y", "p", metrics="all", cutoff="cutoff", **PANEL_OPTIONS)
    assert "mase" not in without_train.columns


def test_sum_to_accepts_horizon_key():
    backtest = FORECASTS.with_columns(cutoff=TRAIN["ds"].max()).regmetrics
    options = {"by": fm.horizon(), "cutoff": "cutoff", "train": TRAIN, **PANEL_OPTIONS}
    result = backtest.mase("y", "p", sum_to=["state", "ds", fm.horizon()], **options)
    assert result.equals(backtest.mase("y", "p", sum_to=["state", "ds"], **options))


def test_sum_to_applies_weight_expression_to_train():
    train = TRAIN.with_columns(sales=pl.col("item") + 1)
    options = {"train": train, "sum_to": ["state", "ds"], **PANEL_OPTIONS}
    result = FORECASTS.regmetrics.mase("y", "p", weight=pl.col("sales") * 2, **options)
    assert result == pytest.approx(FORECASTS.regmetrics.mase("y", "p", weight="sales", **options))


def test_sum_to_accepts_arrays():
    keys = [FORECASTS["state"], FORECASTS["ds"]]
    result = fm.metrics.mae(FORECASTS["y"], FORECASTS["p"], sum_to=keys, by=FORECASTS["state"])
    assert result.equals(FORECASTS.regmetrics.mae("y", "p", sum_to=["state", "ds"], by="state"))


def test_sum_to_accepts_bins_of_prediction(backend_interface):
    rows = {"y": [1, 4, 5, 9], "p": [2, 2, 6, 6], "q": [1, 1, 1, 1]}
    bins = fm.bins("p", [3])
    result = backend_interface.evaluate(rows, "bias", bins, ["p", "q"], sum_to=bins)
    assert result["predicted"] == ["p", "q", "p", "q"]
    assert result["bias"] == [-1, -3, -2, -12]
    accessor = backend_interface.create_accessor(rows)
    failures = accessor.report("y", ["p", "q"], checks="mae<=1 totals=bins(p,[3])").failures
    assert [(failure.predicted, failure.value) for failure in failures] == [("q", 7.5), ("p", 1.5)]


@pytest.mark.parametrize("sum_to", [None, ["state", WEEK]])
def test_average_over_accepts_period(backend_interface, sum_to):
    frame = FORECASTS[3:]
    by_week = REFERENCE.compute_values(frame, "rmse", by=WEEK, sum_to=sum_to)
    result = backend_interface.compute_values(frame, "rmse", average_over=WEEK, sum_to=sum_to)
    assert_close(result, [np.mean(by_week)])


def test_sum_to_sums_train_to_same_periods(backend_interface):
    expected = REFERENCE.compute_values(
        sum_by_state_and_week(FORECASTS, "p"),
        "mase(season=2)",
        series="state",
        order_by="ds",
        train=sum_by_state_and_week(TRAIN.with_columns(p="y"), "p"),
    )
    result = backend_interface.compute_values(
        FORECASTS, "mase(season=2)", train=TRAIN, sum_to=["state", WEEK], **PANEL_OPTIONS
    )
    assert_close(result, expected)


def test_sum_to_excludes_partial_training_periods(backend_interface):
    day = (pl.col("ds") - START_DATE).dt.total_days()
    expected = compute_weekly_mase(REFERENCE, FORECASTS, TRAIN.filter(day.is_between(7, 48)))
    result = compute_weekly_mase(backend_interface, FORECASTS, TRAIN.filter(day.is_between(6, 50)))
    assert_close(result, expected)
    assert compute_weekly_mase(REFERENCE, FORECASTS, TRAIN.filter(day <= 48)) != expected


def test_sum_to_treats_short_month_as_complete(in_memory):
    days = pl.date_range(dt.date(2023, 2, 1), dt.date(2023, 5, 31), eager=True)
    rows = pl.DataFrame({"ds": days}).with_columns(y=1, p=2)
    month = fm.period("ds", "1mo")
    result = in_memory.compute_values(rows[89:], "mase", train=rows[:89], sum_to=month)
    assert_close(result, [31 / ((3 + 1) / 2)])


@pytest.mark.parametrize("column", ["y", "w"])
def test_sum_to_skips_training_total_with_missing_value(backend_interface, column):
    frame = pl.DataFrame({"t": 6, "y": [1, 1], "p": [2, 4], "w": 1})
    train = pl.DataFrame({"t": np.arange(6).repeat(2), "y": np.arange(12) // 2 + 100, "w": 1})
    train = train.with_columns(pl.when(pl.int_range(12) != 5).then(column))
    zero_weight_rows = pl.DataFrame({"t": [0, 4], "y": None, "w": 0}, train.schema)
    options = {"sum_to": "t", "order_by": "t"}
    weighted = backend_interface.compute_values(
        frame, "mase", train=pl.concat([train, zero_weight_rows]), weight="w", **options
    )
    assert weighted == [4 / 2]
    assert backend_interface.compute_values(frame, "mase", train=train, **options) == [4 / 2]


def test_sum_to_raises_for_repeated_training_time(backend_interface):
    with pytest.raises(ValueError, match=r"train.* ds=2024-01-01 .*item=0"):
        compute_weekly_mase(backend_interface, FORECASTS, pl.concat([TRAIN, TRAIN[:1]]))


def test_sum_to_raises_for_period_shared_with_train(backend_interface):
    with pytest.raises(ValueError, match="1mo from 2024-02-01"):
        compute_weekly_mase(backend_interface, FORECASTS, TRAIN, sum_to=fm.period("ds", "1mo"))


def test_calendar_keys_raise_for_two_time_zones(in_memory):
    frame = FORECASTS.with_columns(BERLIN_MIDNIGHT)
    in_utc = pl.col("ds").dt.convert_time_zone("UTC")
    train = TRAIN.with_columns(BERLIN_MIDNIGHT).with_columns(in_utc)
    with pytest.raises(TypeError, match=r"Europe/Berlin.*train.*UTC"):
        compute_weekly_mase(in_memory, frame, train)
    backtest = frame.with_columns(c=in_utc.min())
    with pytest.raises(TypeError, match=r"Europe/Berlin.*'c'.*UTC"):
        in_memory.compute_values(backtest, "mae", by=fm.horizon(), order_by="ds", cutoff="c")


def test_sum_to_requires_same_utc_offset_in_training_text(backend_interface):
    def format_times(rows, time_zone):
        times = BERLIN_MIDNIGHT.dt.convert_time_zone(time_zone)
        return rows.with_columns(times.dt.to_string("%FT%T%:z"))

    # Five weeks later, the forecasts are in summer time and most of the training data is not.
    frame = FORECASTS.with_columns(pl.col("ds").dt.offset_by("5w"))
    train = TRAIN.with_columns(pl.col("ds").dt.offset_by("5w"))
    text_frame = format_times(frame, "Europe/Berlin")
    result = compute_weekly_mase(
        backend_interface, text_frame, format_times(train, "Europe/Berlin")
    )
    assert_close(result, compute_weekly_mase(REFERENCE, frame, train))
    with pytest.raises(ValueError, match=r"UTC\+2.*train.*UTC\+0"):
        compute_weekly_mase(backend_interface, text_frame, format_times(train, "UTC"))
