"""Periods across summer time, and runs in another time zone."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import frame_metrics as fm
from tests.interfaces import assert_close

ZONE = "America/Chicago"
FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1_hourly")  # in the format of 0.2.0


def make_hourly_rows(start, end, zone=ZONE, *, as_text=False):
    times = pd.date_range(start, end, freq="h", inclusive="left", tz=zone)
    rows = pd.DataFrame({"ds": times, "y": 10.0, "p": range(len(times))})
    return to_text(rows) if as_text else rows


def to_text(rows):
    return rows.assign(ds=[time.isoformat() for time in rows["ds"]])


def to_zone(rows, zone):
    return rows.assign(ds=rows["ds"].dt.tz_convert(zone))


def add_rows(history, rows, every="1h", overwrite=False, **options):
    report = rows.regmetrics.report(
        "y", "p", metrics="mae", time="ds", every=every, history=history, **options
    )
    history.add(report, overwrite=overwrite)
    return report


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(("day", "hour_count"), [("2025-11-02", 25), ("2025-03-09", 23)])
def test_add_stores_each_hour_of_a_transition_once(history, day, hour_count, as_text):
    start = pd.Timestamp(day)
    rows = make_hourly_rows(
        start - pd.Timedelta("2h"), start + pd.Timedelta("25h"), as_text=as_text
    )
    add_rows(history, rows[:4])  # ends with the first 01:00
    report = add_rows(history, rows[4:])
    assert report.timeline.period_labels[4:] == report.scores[-1].keys.labels

    for every in ("1h", "1d"):
        result = history.evaluate(every=every)
        expected = rows.regmetrics.evaluate("y", "p", by=fm.period("ds", every), metrics="mae")
        assert result["ds"].tolist() == expected["ds"].tolist()
        assert_close(result["mae"], expected["mae"])
    window = history.report(start=day, end=day)
    assert window.omissions == []
    assert len(window.scores[-1].keys) == hour_count
    assert history.evaluate(start=day, end=day)["mae"].item() == rows[2:-1].regmetrics.mae("y", "p")


def test_evaluate_selects_repeated_hour_by_its_offset(history):
    add_rows(history, make_hourly_rows("2025-11-02", "2025-11-02 03:00"))
    for offset, error in (("-05:00", 9), ("-06:00", 8)):
        hour = f"2025-11-02 01:00{offset}"
        assert history.evaluate(start=hour, end=hour)["mae"].item() == error


@pytest.mark.parametrize("as_of", ["2025-05-01T07:00", "2025-05-01T12:00+00:00"])
def test_freshness_of_hours_is_measured_between_instants(history, as_of):
    rows = make_hourly_rows("2025-05-01", "2025-05-01 04:00")
    for bound, expected in (("3h", True), ("2h", False)):
        assert (
            add_rows(history, rows, checks=f"freshness<={bound} as_of={as_of}").passed is expected
        )


def test_add_aligns_hours_and_totals_with_a_half_hour_zone(history):
    rows = make_hourly_rows("2025-05-01", "2025-05-01 04:00", "Asia/Kolkata")
    key = fm.period("ds", "1h")
    add_rows(history, rows, totals=[key])
    assert (history.path / "2025-04-30T1830Z.parquet").exists()
    for options in ({}, {"sum_to": key}):
        assert history.evaluate(every="2h", **options)["ds"].tolist() == rows["ds"][::2].tolist()


def test_add_replaces_hours_that_are_rerun_with_other_offsets(history):
    rows = make_hourly_rows("2025-05-01", "2025-05-01 04:00")
    add_rows(history, to_text(rows))
    add_rows(history, to_text(to_zone(rows, "UTC")))
    assert history.evaluate()["n"].item() == 4


def test_add_keeps_local_hours_of_a_history_without_zone(history):
    def add_without_history(rows):
        history.add(rows.regmetrics.report("y", "p", metrics="mae", time="ds", every="1h"))

    rows = make_hourly_rows("2025-11-01 23:00", "2025-11-02 03:00")
    add_rows(history, rows[:1].assign(ds=rows["ds"].dt.tz_localize(None)))
    add_without_history(rows[1:2])
    with pytest.raises(ValueError, match=r"hours were local times.*pass history="):
        add_without_history(rows[2:])  # it has two periods for 01:00
    add_rows(history, rows[2:])
    result = history.evaluate(every="1h")
    assert (result["ds"].dt.hour.tolist(), result["n"].tolist()) == ([23, 0, 1, 2], [1, 1, 2, 1])


def test_add_keeps_several_hours_aligned_when_offsets_change(history):
    for start, end in (
        ("2025-03-08", "2025-03-09"),
        ("2025-03-09", "2025-03-10"),
        ("2025-03-10", "2025-03-11"),
    ):
        add_rows(history, make_hourly_rows(start, end, as_text=True), "12h")
    assert history.evaluate(every="12h")["n"].tolist() == [12, 12, 11, 12, 12, 12]


def test_add_rejects_another_named_zone_but_accepts_an_alias(history):
    rows = make_hourly_rows("2025-05-01", "2025-05-03")
    add_rows(history, rows, "1d")
    add_rows(history, to_text(rows), "1d")  # does not erase the stored zone
    with pytest.raises(ValueError, match=f"time zone was '{ZONE}' and is 'UTC'"):
        add_rows(history, to_zone(rows, "UTC"), "1d", overwrite=True)
    add_rows(history, to_zone(rows, "CST6CDT"), "1d")
    assert history.evaluate()["n"].item() == 48


def test_add_rejects_day_whose_offsets_overlap_a_stored_day(history):
    add_rows(history, make_hourly_rows("2025-05-01", "2025-05-02", as_text=True), "1d")
    with pytest.raises(ValueError, match=r"overlap those in .*2025-05-01\.parquet"):
        add_rows(history, make_hourly_rows("2025-05-02", "2025-05-03", "UTC", as_text=True), "1d")


def test_add_accepts_days_with_rows_of_several_zones(history):
    for start, end in (("2025-05-01", "2025-05-02"), ("2025-05-02", "2025-05-03")):
        parts = [make_hourly_rows(start, end, zone, as_text=True) for zone in (ZONE, "Asia/Tokyo")]
        add_rows(history, pd.concat(parts), "1d")
    assert history.evaluate(every="1d")["n"].tolist() == [48, 48]


@pytest.mark.parametrize("reads_history", [False, True])
@pytest.mark.parametrize(("name", "zone"), [("naive", None), ("utc", "UTC"), ("zoned", ZONE)])
def test_add_merges_with_hours_of_format_1(tmp_path, name, zone, reads_history):
    history = fm.History(shutil.copytree(FORMAT_1_DIRECTORY / name, tmp_path / name))
    times = pd.date_range("2025-07-01 22:00", periods=8, freq="30min", tz=zone)
    rows = pd.DataFrame({"ds": times, "y": 10.0, "p": range(8)})  # the first four are stored
    options = {"history": history} if reads_history else {}
    history.add(
        rows[2:].regmetrics.report("y", "p", metrics="mae", time="ds", every="1h", **options)
    )
    hours = history.evaluate(every="1h")
    assert hours["ds"].dt.hour.tolist() == [22, 23, 0, 1]
    assert_close(hours["mae"], [9.5, 7.5, 5.5, 3.5])
    assert history.evaluate(every="1d")["n"].tolist() == [4, 4]
