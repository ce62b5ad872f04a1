"""Periods, bins and horizons as keys, on every backend."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from tests.interfaces import assert_close, to_column_lists

BACKTEST_OPTIONS = {"order_by": "t", "cutoff": "cutoff"}


def to_datetime64(values):
    """Convert dates and datetimes alike, because pandas stores a date as a datetime."""
    return [None if value is None else np.datetime64(value, "m") for value in values]


def create_backtest(cutoffs, get_time):
    """Create three forecasts per cutoff. The error of each equals its horizon."""
    return pl.DataFrame(
        {"cutoff": cutoff, "t": get_time(cutoff, horizon), "y": 0, "p": horizon}
        for cutoff in cutoffs
        for horizon in (1, 2, 3)
    )


def add_days(time, day_count):
    return time + dt.timedelta(days=day_count)


def add_months(date, month_count):
    return pl.Series([date]).dt.offset_by(f"{month_count}mo")[0]


def create_string_backtest(cutoff, time_zone, cutoff_time_zone):
    """Create a backtest from one local midnight to the next three, with ISO 8601 strings."""
    return (
        create_backtest([cutoff], add_days)
        .with_columns(pl.col("cutoff", "t").dt.replace_time_zone(time_zone))
        .with_columns(pl.col("cutoff").dt.convert_time_zone(cutoff_time_zone))
        .with_columns(pl.col("cutoff", "t").dt.to_string("%FT%T%:z"))
    )


BACKTESTS = {
    "numbers": create_backtest([10, 20], lambda cutoff, steps: cutoff + 5 * steps),
    "tenths": create_backtest([0.1, 0.2], lambda cutoff, steps: round(cutoff + steps / 10, 1)),
    "days": create_backtest([dt.date(2024, 2, 27)], add_days),
    "weeks": create_backtest(
        [dt.date(2024, 1, 7)], lambda cutoff, steps: add_days(cutoff, 7 * steps)
    ),
    "four weeks": create_backtest(
        [dt.date(2024, 1, 7)], lambda cutoff, steps: add_days(cutoff, 28 * steps)
    ),
    "months": create_backtest([dt.date(2023, 1, 1), dt.date(2023, 12, 1)], add_months),
    "month ends": create_backtest([dt.date(2024, 1, 31)], add_months),
    "quarters": create_backtest(
        [dt.date(2024, 1, 1)], lambda cutoff, steps: add_months(cutoff, 3 * steps)
    ),
    "hours": create_backtest(
        [dt.datetime(2024, 1, 1, 22)], lambda cutoff, steps: cutoff + dt.timedelta(hours=steps)
    ),
}


@pytest.mark.parametrize("every", ["6h", "1w", "1q"])
def test_period_is_labelled_by_its_start(backend_interface, every):
    times = pl.datetime_range(dt.datetime(1969, 12, 20), dt.datetime(1970, 1, 9), "7h", eager=True)
    data = pl.DataFrame({"y": 0, "p": 1, "at": [*times, None]})  # a keyword in SQL
    result = backend_interface.evaluate(data, "sse", by=fm.period("at", every))
    expected = data.group_by(pl.col("at").dt.truncate(every)).len().sort("at", nulls_last=True)
    assert to_datetime64(result["at"]) == to_datetime64(expected["at"])
    assert result["sse"] == expected["len"].to_list()


def test_period_names_include_length_for_repeated_column(backend_interface):
    data = {"y": [0, 0], "p": [1, 2], "t": [dt.date(2024, 1, 31), dt.date(2024, 2, 1)]}
    result = backend_interface.evaluate(
        data, "mae", by=[fm.period("t", "1w"), fm.period("t", "1mo")]
    )
    assert to_datetime64(result["t (1w)"]) == to_datetime64(["2024-01-29", "2024-01-29"])
    assert to_datetime64(result["t (1mo)"]) == to_datetime64(["2024-01-01", "2024-02-01"])


def test_bins_sort_by_edge_with_missing_last(backend_interface):
    data = {"y": [0] * 6, "p": [1, 2, 10, 11, 200, 7], "x": [-5.0, 2, 10, 10.5, 200, None]}
    result = backend_interface.evaluate(data, "sae", by=fm.bins("x", [2, 10, 100]))
    assert result["x"] == ["(-inf, 2]", "(2, 10]", "(10, 100]", "(100, inf]", None]
    assert result["sae"] == [3, 10, 11, 200, 7]


def test_bins_split_at_quantiles_of_non_missing_values(backend_interface):
    data = {"y": [0] * 8, "p": [0] * 8, "x": [1.0, 2, 10, 11, 200, 7, None, np.nan]}
    result = backend_interface.evaluate(data, "sae", by=fm.bins("x", 2))
    assert result["x"] == ["(-inf, 8.5]", "(8.5, inf]", None]
    assert result["n"] == [3, 3, 2]


@pytest.mark.parametrize("spacing", BACKTESTS)
@pytest.mark.parametrize("backend_interface", ["pandas", "polars-lazy", "duckdb"], indirect=True)
def test_horizon_infers_step_from_spacing(backend_interface, spacing):
    result = backend_interface.evaluate(
        BACKTESTS[spacing], "mae", by=fm.horizon(), **BACKTEST_OPTIONS
    )
    assert result["horizon"] == result["mae"] == [1, 2, 3]


def test_horizon_uses_explicit_step(backend_interface):
    data = BACKTESTS["quarters"]
    result = backend_interface.evaluate(
        data, "mae", by=fm.horizon(), step="1mo", **BACKTEST_OPTIONS
    )
    assert result["horizon"] == [3, 6, 9]


@pytest.mark.parametrize("step", [None, "1d"])
def test_horizon_accepts_string_offsets_that_keep_the_date(backend_interface, step):
    across_daylight_saving = create_string_backtest(
        dt.datetime(2024, 10, 26), "Europe/London", "Europe/London"
    )
    cutoff_in_utc = create_string_backtest(dt.datetime(2024, 1, 1), "America/New_York", "UTC")
    for data in (across_daylight_saving, cutoff_in_utc):
        result = backend_interface.evaluate(
            data, "mae", by=fm.horizon(), step=step, **BACKTEST_OPTIONS
        )
        assert result["horizon"] == [1, 2, 3]


@pytest.mark.parametrize("step", [None, "1d"])
def test_horizon_raises_for_string_offsets_that_change_the_date(backend_interface, step):
    data = create_string_backtest(dt.datetime(2024, 1, 1), "Europe/Berlin", "UTC")
    with pytest.raises(ValueError, match=r"'t' .* UTC\+1 and 'cutoff' in UTC\+0"):
        backend_interface.evaluate(data, "mae", by=fm.horizon(), step=step, **BACKTEST_OPTIONS)


def test_horizon_does_not_split_series_for_scale(in_memory):
    train = pl.DataFrame({"t": [0, 5, 10, 15, 20], "y": [0, 2, 4, 6, 8]})
    values = in_memory.compute_values(
        BACKTESTS["numbers"], "mase", by=fm.horizon(), train=train, **BACKTEST_OPTIONS
    )
    assert_close(values, [0.5, 1, 1.5])


def test_report_accepts_computed_keys_as_segments(in_memory):
    segments = [fm.horizon(), (fm.period("t", "1y"), fm.bins("p", [1]))]
    report = in_memory.create_accessor(BACKTESTS["months"]).report(
        "y", "p", metrics="mae", segments=segments, **BACKTEST_OPTIONS
    )
    table = to_column_lists(report.table)
    assert table["dimension"][1::3] == ["horizon", "t (1y) / p (bins)", "t (1y) / p (bins)"]
    assert table["segment"][1:5] == ["1", "2", "3", "2023-01-01 / (-inf, 1]"]


def test_report_accepts_computed_key_in_check(in_memory):
    report = in_memory.create_accessor(BACKTESTS["months"]).report(
        "y", "p", checks="huber(delta=9)<=4 by=horizon()", **BACKTEST_OPTIONS
    )
    [failure] = report.failures
    assert (failure.dimension, failure.segment) == ("horizon", "3")


@pytest.mark.parametrize(
    ("key", "error_type", "message"),
    [
        (fm.period("p", "1d"), TypeError, "dates or times, and 'p'"),
        (fm.bins("t", 2), TypeError, "'t' .* not numbers"),
        (fm.bins("t", [2]), TypeError, "'t' .* not numbers"),
        (fm.horizon(), ValueError, "cutoff="),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend_interface", ["polars", "polars-lazy", "duckdb"], indirect=True)
def test_resolve_keys_raises_for_unsuitable_column(backend_interface, key, error_type, message):
    with pytest.raises(error_type, match=message):
        backend_interface.create_accessor(BACKTESTS["days"]).mae("y", "p", by=key)
