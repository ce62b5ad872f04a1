"""Differences of times that float64 cannot represent: nanoseconds, and integers above 2**53."""

import polars as pl
import pytest

import frame_metrics as fm
from tests.interfaces import assert_close, to_column_lists

ORIGIN = 1_800_000_000_000_000_037
SEASONAL_MASE = fm.metrics.mase(season=2)
TIME_TYPES = ["integer", "datetime", "text"]


def create_times(offsets, time_type="integer", origin=ORIGIN):
    times = pl.Series([origin + offset for offset in offsets])
    if time_type != "integer":
        times = times.cast(pl.Datetime("ns"))
    return times.dt.to_string("%F %T%.9f") if time_type == "text" else times


def create_frame(steps, spacing, time_type="integer", origin=ORIGIN):
    """Return rows whose actual is their number of steps, and whose error is 1."""
    times = create_times([step * spacing for step in steps], time_type, origin)
    frame = pl.DataFrame({"t": times, "y": pl.Series(steps, dtype=pl.Float64)})
    return frame.with_columns(p=pl.col("y") + 1).reverse()


def skip_unsupported(interface, time_type="integer", *, needs_frame=False):
    if (interface.name, time_type) == ("spark", "datetime"):
        pytest.skip("Spark's timestamps end at microseconds")
    if interface.kind == "expression" and time_type == "text":
        pytest.skip("an expression takes no time text")
    if needs_frame and (interface.kind == "expression" or interface.name == "pandas-groupby"):
        pytest.skip("needs the accessor of a frame")


@pytest.mark.parametrize("time_type", TIME_TYPES)
def test_seasonal_lag_accepts_even_nanoseconds(interface, time_type):
    skip_unsupported(interface, time_type)
    frame = create_frame(range(24), 100, time_type)
    assert_close(interface.compute_values(frame, SEASONAL_MASE, order_by="t"), [0.5])


@pytest.mark.parametrize("time_type", ["integer", "datetime"])
def test_seasonal_lag_rejects_uneven_nanoseconds(time_type):
    frame = create_frame([0, 1, 2, 4, 5], 3, time_type)
    with pytest.raises(ValueError, match="skips from"):
        frame.regmetrics.mase("y", "p", season=2, order_by="t")
    assert frame.select(pl.col("y").regmetrics.mase("p", season=2, order_by="t")).item() is None


@pytest.mark.parametrize(("origin", "step"), [(ORIGIN, 1), (-ORIGIN, 1000), (ORIGIN, 10**9)])
def test_step_lags_large_integers(interface, origin, step):
    frame = create_frame([0, 1, 2, 5, 6, 7, 8, 13], step, origin=origin)
    values = interface.compute_values(frame, SEASONAL_MASE, order_by="t", step=step)
    assert_close(values, [0.5])


def test_step_rejects_large_integers_that_it_cannot_reduce():
    frame = create_frame(range(6), 1, origin=2**60 - 200)
    frame = pl.concat([frame, create_frame([400, 401], 1, origin=2**60 - 200)])
    with pytest.raises(ValueError, match="subtract the first time"):
        frame.regmetrics.mase("y", "p", order_by="t", step=1)


@pytest.mark.parametrize(
    ("time_type", "step"), [("integer", 30), *((time_type, None) for time_type in TIME_TYPES)]
)
def test_horizon_counts_steps_of_nanoseconds(interface, time_type, step):
    skip_unsupported(interface, time_type, needs_frame=True)
    frame = create_frame([1, 2, 3, 40], 30, time_type)
    frame = frame.with_columns(cutoff=create_times([0] * 4, time_type))
    options = {"order_by": "t", "cutoff": "cutoff", "step": step}
    result = interface.evaluate(frame, "mae", by=fm.horizon(), **options)
    assert result["horizon"] == [1, 2, 3, 40]


@pytest.mark.parametrize("time_type", TIME_TYPES)
def test_train_may_end_a_nanosecond_before_the_scored_rows(interface, time_type):
    skip_unsupported(interface, time_type, needs_frame=True)
    frame = create_frame(range(10), 1, time_type)
    values = interface.compute_values(frame[:4], SEASONAL_MASE, order_by="t", train=frame[4:])
    assert_close(values, [0.5])


@pytest.mark.parametrize("time_type", ["integer", "datetime"])
def test_sql_scale_is_undefined_if_train_overlaps_by_a_nanosecond(time_type):
    duckdb = pytest.importorskip("duckdb")
    frame = create_frame(range(10), 1, time_type)
    with duckdb.connect() as connection:
        scored, train = (connection.from_arrow(rows.to_arrow()) for rows in (frame[:4], frame[3:]))
        result = fm.regmetrics(scored).mase("y", "p", order_by="t", train=train)
        assert to_column_lists(result)["mase"] == [None]
