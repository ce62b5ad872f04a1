"""Lags by time, and the validation of time columns and training data."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from tests.interfaces import assert_close

PANEL_OPTIONS = {"series": "k", "order_by": "t"}
DAYS_WITHOUT_MARCH_11 = [offset for offset in range(28) if offset != 10]


def create_dates(day_offsets):
    return [dt.date(2024, 3, 1) + dt.timedelta(days=offset) for offset in day_offsets]


def create_weekly_panel(day_offsets):
    """Create two shuffled series with an error of 2, in which each weekday rises by 1 a week."""
    actuals = [10.0 * (offset % 7) + offset // 7 for offset in day_offsets]
    series = pl.DataFrame({"t": create_dates(day_offsets), "y": actuals})
    panel = pl.concat(series.with_columns(p=pl.col("y") + 2, k=key) for key in (0, 1))
    return panel.sample(fraction=1, shuffle=True, seed=0)


def assert_time_violation(interface, message, data, metric, **options):
    """Assert a ValueError or, from a lazy result, an undefined value. A report always raises."""
    if interface.raises_for_invalid_times:
        with pytest.raises(ValueError, match=message):
            interface.compute_values(data, metric, **options)
    else:
        assert interface.compute_values(data, metric, **options) == [None]
    if interface.kind in ("lazy", "cluster"):
        if "train" in options:
            options["train"] = interface.create_frame(options["train"])
        with pytest.raises(ValueError, match=message):
            interface.create_accessor(data).report("y", "p", metrics=metric, **options)


def test_seasonal_lag_requires_step_for_uneven_times(interface):
    data = create_weekly_panel(DAYS_WITHOUT_MARCH_11)
    message = r"frame .* t=2024-03-10 to 2024-03-12 .* k=[01].*step="
    assert_time_violation(interface, message, data, "mase(season=7)", **PANEL_OPTIONS)


def test_lag_of_one_accepts_uneven_times(interface):
    data = create_weekly_panel(DAYS_WITHOUT_MARCH_11)
    [value] = interface.compute_values(data, "mase", **PANEL_OPTIONS)
    assert value > 0


def test_step_keeps_season_across_absent_day(interface):
    data = create_weekly_panel(DAYS_WITHOUT_MARCH_11)
    assert_close(interface.compute_values(data, "mase(season=7)", step="1d", **PANEL_OPTIONS), [2])


def test_step_row_lags_by_rows(interface):
    data = create_weekly_panel(DAYS_WITHOUT_MARCH_11)
    renumbered = data.with_columns(t=pl.col("t").rank("dense").cast(int))
    values = interface.compute_values(data, "mase(season=7)", step="row", **PANEL_OPTIONS)
    assert_close(values, interface.compute_values(renumbered, "mase(season=7)", **PANEL_OPTIONS))
    assert values[0] < 1


def test_seasonal_scale_requires_step_for_uneven_train(backend_interface):
    data = create_weekly_panel([28, 29])
    options = PANEL_OPTIONS | {"train": create_weekly_panel(DAYS_WITHOUT_MARCH_11)}
    assert_time_violation(
        backend_interface, r"train .* t=2024-03-10", data, "mase(season=7)", **options
    )
    assert_close(
        backend_interface.compute_values(data, "mase(season=7)", step="1d", **options), [2]
    )


# Twelve evenly spaced times for each step. Both datetime ranges cross a daylight saving change.
EVEN_TIMES_BY_STEP = {
    "1mo": pl.date_range(dt.date(2023, 1, 31), dt.date(2023, 12, 31), "1mo", eager=True),
    "1d": pl.datetime_range(
        dt.datetime(2024, 3, 25), dt.datetime(2024, 4, 5), "1d", time_zone="Europe/Oslo", eager=True
    ),
    "1h": pl.datetime_range(
        dt.datetime(2024, 10, 27),
        dt.datetime(2024, 10, 27, 10),
        "1h",
        time_zone="Europe/Oslo",
        eager=True,
    ),
    0.1: pl.Series(np.cumsum([0.1] * 12)),
    5: pl.Series(range(3, 63, 5)),
}


def assert_lags_follow_step(interface, step):
    """Assert one score for even times without `step`, and for an absent row with it."""
    data = pl.DataFrame({"t": EVEN_TIMES_BY_STEP[step], "y": range(12), "p": range(6, 18)})
    assert interface.compute_values(data, "mase(season=3)", order_by="t") == [2]
    uneven = data.filter(pl.col("y") != 5)
    assert interface.compute_values(uneven, "mase(season=3)", order_by="t", step=step) == [2]


@pytest.mark.parametrize("step", EVEN_TIMES_BY_STEP)
def test_step_lags_by_time(local, step):
    assert_lags_follow_step(local, step)


@pytest.mark.parametrize("step", ["1mo", "1h", 0.1])
@pytest.mark.parametrize("backend_interface", ["duckdb", "spark"], indirect=True)
def test_step_lags_by_time_in_sql(backend_interface, step):
    assert_lags_follow_step(backend_interface, step)


def test_step_rejects_two_times_in_one_step(interface):
    data = create_weekly_panel(range(9))
    assert_time_violation(interface, "one step='1w'", data, "mase", step="1w", **PANEL_OPTIONS)


@pytest.mark.parametrize(
    ("step", "error_type", "message"),
    [(1, TypeError, r"step=1 .* 't'"), ("daily", ValueError, "'daily'"), (0, ValueError, "step=0")],
)
def test_step_raises_unless_it_suits_dates(in_memory, step, error_type, message):
    data = create_weekly_panel(range(3))
    with pytest.raises(error_type, match=message):
        in_memory.compute_values(data, "mase", by="k", order_by="t", step=step)


def test_train_must_end_before_scored_times_without_cutoff(backend_interface):
    train = pl.DataFrame({"t": range(1, 8), "y": [10.0, 11, 12, 13, 50, 10, None]})
    data = pl.DataFrame({"t": [5, 6], "y": [50.0, 10], "p": [40.0, 20], "cutoff": 4})
    options = {"order_by": "t", "train": train}
    assert_time_violation(backend_interface, "reaches t=5.*cutoff=", data, "mase", **options)
    assert backend_interface.compute_values(data, "mase", cutoff="cutoff", **options) == [10]
    # The training row at t=7 has no actual, so it does not overlap.
    later = data.with_columns(pl.col("t") + 2)
    assert_close(backend_interface.compute_values(later, "mase", **options), [10 / 16])


def test_cutoff_must_not_be_missing_even_with_undefined_drop(backend_interface):
    train = pl.DataFrame({"t": [1, 2, 3], "y": [1, 2, 3]})
    data = pl.DataFrame({"t": [4, 5], "y": 0, "p": [1, 9], "origin": [3, None]})
    options = {"order_by": "t", "train": train, "cutoff": "origin", "undefined": "drop"}
    assert_time_violation(backend_interface, "'origin' is missing", data, "mase", **options)


def test_series_rejects_duplicate_time_for_metric_without_lags(interface):
    data = pl.DataFrame({"k": 1, "t": [1, 2, 2], "y": 5.0, "p": [5, 9, 9], "cutoff": [0, 0, 1]})
    assert_time_violation(interface, "repeats t=2.*cutoff=", data, "mae", **PANEL_OPTIONS)
    if interface.kind != "expression":
        values = interface.compute_values(data, "mae", cutoff="cutoff", **PANEL_OPTIONS)
        assert_close(values, [8 / 3])


# Series c is constant in TRAIN, and series d is absent from it, so neither has a scale.
TRAIN = pl.DataFrame(
    {"k": list("aaabbbccc"), "t": [1, 2, 3] * 3, "y": [1, 2, 3, 91, 92, 93, 7, 7, 7]}
)
FORECASTS = pl.DataFrame({"k": list("abcd"), "t": 4, "y": 0, "p": [2, 4, 90, 90]})


def test_train_requires_series(in_memory):
    with pytest.raises(ValueError, match=r"train=.*series=\[\]"):
        in_memory.compute_values(FORECASTS, "mase", train=TRAIN)
    assert in_memory.compute_values(FORECASTS[:1], "mase", train=TRAIN[:3], series=[]) == [2]


def test_report_requires_series_for_lags_with_segments(in_memory):
    with pytest.raises(ValueError, match=r"segments.*series="):
        in_memory.create_accessor(FORECASTS).report("y", "p", metrics="mase", segments="k")


def test_mase_is_undefined_with_series_without_scale(backend_interface):
    assert backend_interface.compute_values(FORECASTS, "mase", train=TRAIN, **PANEL_OPTIONS) == [
        None
    ]


@pytest.mark.parametrize("average_over", [None, "series"])
def test_undefined_drop_counts_series_without_scale(backend_interface, average_over):
    options = PANEL_OPTIONS | {"train": TRAIN, "average_over": average_over}
    result = backend_interface.evaluate(FORECASTS, ["mase", "mae"], undefined="drop", **options)
    assert (result["mase"], result["mae"]) == ([3], [46.5])
    assert (result["n"], result["n_missing"]) == ([2], [2])


def test_undefined_drop_omits_constant_series_without_train(interface):
    data = TRAIN.with_columns(p=pl.col("y") + 2)
    assert interface.compute_values(data, "mase", undefined="drop", **PANEL_OPTIONS) == [2]


def test_undefined_drop_counts_undefined_averaging_groups(backend_interface):
    data = {"y": [1, 3, 5, 5, 5], "p": [2, 3, 1, 1, 1], "fold": [0, 0, 1, 1, 1]}
    result = backend_interface.evaluate(data, "r2", average_over="fold", undefined="drop")
    assert (result["r2"], result["n"], result["n_missing"]) == ([0.5], [2], [3])


INTERMITTENT = pl.DataFrame({"t": range(9), "y": [0, 0, None, 0, 0, 2, 0, 2, 4], "cutoff": 7})


def test_leading_zeros_drop_starts_scale_at_first_nonzero_actual(interface):
    data = INTERMITTENT.with_columns(p=pl.col("y") + 4)
    options = {"order_by": "t", "leading_zeros": "drop"}
    assert interface.compute_values(data, "rmsse", **options) == [2]
    assert interface.compute_values(data, "scaled_sae", **options) == [16]


@pytest.mark.parametrize("cutoff", [None, "cutoff"])
def test_leading_zeros_drop_applies_to_train(any_frame, cutoff):
    data = INTERMITTENT.with_columns(t=pl.col("t") + 9, p=pl.col("y") + 4)
    options = {"order_by": "t", "leading_zeros": "drop", "train": INTERMITTENT, "cutoff": cutoff}
    assert any_frame.compute_values(data, "rmsse", **options) == [2]


def test_order_by_sorts_iso_dates(backend_interface):
    dates = ["2024-10-01", "2024-08-01", "2024-09-01", "2024-11-01"]
    data = {"y": [30, 10, 20, 40], "p": [35, 15, 25, 45], "t": dates}
    assert backend_interface.compute_values(data, "mase", order_by="t") == [0.5]
    assert backend_interface.compute_values(data, "mase(season=2)", order_by="t") == [0.25]


def test_order_by_sorts_iso_datetimes_by_instant(backend_interface):
    times_of_day = ["02:50:00+01:00", "02:30:00+02:00", "02:10:00+01:00", "03:00:00Z"]
    times = [f"2024-10-27T{time_of_day}" for time_of_day in times_of_day]
    data = {"y": [30, 10, 20, 40], "p": [35, 15, 25, 45], "t": times}
    assert backend_interface.compute_values(data, "mase", order_by="t") == [0.5]


def test_order_by_raises_for_other_date_formats(in_memory):
    data = {"y": [30, 10, 20], "p": [35, 15, 25], "t": ["10/1/2024", "8/1/2024", "9/1/2024"]}
    with pytest.raises(TypeError, match="no time order"):
        in_memory.compute_values(data, "mase", order_by="t")


def test_cutoff_requires_utc_offset_if_times_have_one(backend_interface):
    naive_times = [f"2024-01-01T{hour:02}:00:00" for hour in range(8)]
    train = pl.DataFrame({"t": naive_times, "y": [0, 1, 2, 3, 100, 200, 300, 400]})
    train = train.with_columns(pl.col("t") + "+09:00")
    data = train[4:6].with_columns(p=pl.col("y") + 2, origin=pl.lit(naive_times[3]))
    options = {"order_by": "t", "cutoff": "origin", "series": []}

    naive_frames = [data]
    if backend_interface.name != "spark":  # Spark gives every datetime the session's time zone
        naive_frames.append(data.with_columns(pl.col("origin").str.to_datetime()))
    message = r"'origin' .* without a time zone .* with a time zone"
    for frame in naive_frames:
        with pytest.raises(TypeError, match=message):
            backend_interface.compute_values(frame, "mase", train=train, **options)
        with pytest.raises(TypeError, match=message):
            backend_interface.compute_values(frame, "mae", by=fm.horizon(), step="1h", **options)

    with_offset = data.with_columns(pl.col("origin") + "+09:00")
    assert backend_interface.compute_values(with_offset, "mase", train=train, **options) == [2]


def test_order_by_raises_for_strings_with_and_without_utc_offset(backend_interface):
    message = "with and without a UTC offset"
    mixed = {"y": [1, 2], "p": [2, 3], "t": ["2024-01-01T09:00:00+09:00", "2024-01-01T05:00:00"]}
    with pytest.raises(ValueError, match=message):
        backend_interface.compute_values(mixed, "mase", order_by="t")
    uniform = mixed | {"t": ["2024-02-01T09:00:00+09:00", "2024-02-02T09:00:00+09:00"]}
    with pytest.raises(ValueError, match=message):
        backend_interface.compute_values(uniform, "mase", order_by="t", train=mixed, series=[])


@pytest.mark.parametrize(("season", "expected"), [(1, 1), (2, 0.5)])
def test_expression_orders_categorical_lexically(season, expected):
    months = pl.Series(["2024-03", "2024-01", "2024-04", "2024-02"], dtype=pl.Categorical)
    data = pl.DataFrame({"t": months, "y": [3, 1, 4, 2], "p": [4, 2, 5, 3]})
    mase = pl.col("y").regmetrics.mase("p", order_by="t", season=season)
    assert data.select(mase).item() == expected


def test_grouper_key_is_distinct_from_column_of_same_name():
    dates = pd.to_datetime(create_dates([0, 0, 0, 1]))
    frame = pd.DataFrame({"date": dates, "y": 10, "p": [10, 10, 10, 18]})
    by_month = pd.Grouper(key="date", freq="MS")
    assert frame.regmetrics.mae("y", "p", by=by_month, average_over="date").tolist() == [4]
    with pytest.raises(ValueError, match="computed key 'date'"):
        frame.regmetrics.mase("y", "p", by=by_month, train=frame)
