"""Restoring, acknowledging, renaming and pruning."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import frame_metrics as fm
from frame_metrics.history.acknowledgements import NO_LEVEL_START, find_acknowledged_periods
from frame_metrics.history.store import HistoryStore
from tests.history.helpers import (
    assert_history_matches,
    get_date,
    make_daily_report,
    make_daily_rows,
    read_files,
)

ROWS = make_daily_rows(1)


def scale_predictions(factor):
    return ROWS.with_columns(pl.col("p") * factor)


def test_restore_returns_to_any_version(history):
    for factor in (1, 2, 3, 3):  # an identical rerun adds no version
        history.add(make_daily_report(scale_predictions(factor)))
    assert history.list_versions()["version"].tolist() == [1, 2]
    for version, factor in ((None, 2), (None, 3), (1, 1)):
        history.restore(get_date(0), version=version)
        assert_history_matches(history, scale_predictions(factor))
    with pytest.raises(ValueError, match="no replaced version 9"):
        history.restore(get_date(0), version=9)


def test_restore_keeps_other_shards(history):
    for shard, factor in (("eu", 1), ("us", 2), ("eu", 3), ("us", 4)):
        history.add(make_daily_report(scale_predictions(factor)), shard=shard)
    history.restore(get_date(0), shard="eu")
    expected = pl.concat([scale_predictions(1), scale_predictions(4)])
    assert_history_matches(history, expected)
    history.add(make_daily_report(ROWS), overwrite=True)
    history.restore(get_date(0))
    assert_history_matches(history, expected)


def test_restore_replaces_damaged_file(history):
    for factor in (1, 2):
        history.add(make_daily_report(scale_predictions(factor)))
    (history.path / "2026-06-01.parquet").write_bytes(b"")
    history.restore("2026-06-01")
    assert_history_matches(history, ROWS)


def find_masks(history, dimension_name, metric):
    store = HistoryStore(history)
    scores = store.read_window(store.resolve_window(None, None, None))
    dimension = scores.get_dimension(dimension_name)
    numbers = np.array(scores.periods)
    masks = find_acknowledged_periods(store.read_acknowledgements(), dimension, metric, numbers)
    return masks, dimension.segments, numbers


def test_acknowledge_covers_segments_that_can_contain_the_rows(history):
    history.add(make_daily_report(make_daily_rows(4), by="state"))
    history.acknowledge(get_date(1), get_date(2), segment={"state": "TX"}, metrics="rmse")
    masks, segments, _ = find_masks(history, "state", "rmse")
    assert np.argwhere(masks.is_excluded).tolist() == [
        [day, segments.index("TX")] for day in (1, 2)
    ]
    assert find_masks(history, "overall", "rmse")[0].is_acknowledged[:, 0].tolist() == [0, 1, 1, 0]
    assert not find_masks(history, "state", "wmape")[0].is_acknowledged.any()


def test_acknowledge_replaces_equal_scope_and_can_be_undone(history):
    history.add(make_daily_report(make_daily_rows(3)))
    history.acknowledge(get_date(1))
    history.acknowledge(get_date(1), new_level=True, note="new meter")
    assert history.list_acknowledgements()["note"].tolist() == ["new meter"]
    masks, _, numbers = find_masks(history, "overall", "n")
    assert masks.level_starts[:, 0].tolist() == [NO_LEVEL_START, numbers[1], numbers[1]]
    assert not masks.is_excluded.any()
    history.unacknowledge(get_date(1))
    assert history.list_acknowledgements().empty
    with pytest.raises(ValueError, match="no acknowledgement starts"):
        history.unacknowledge(get_date(1))


def test_acknowledge_on_a_shard_does_not_apply_to_other_shards(history):
    views = [fm.History(history.path, shard=shard) for shard in ("eu", "us")]
    for view in views:
        view.add(make_daily_report(ROWS))
    views[0].acknowledge(get_date(0))
    assert [len(view.list_acknowledgements()) for view in (*views, history)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment": {"stat": "TX"}}, "did you mean 'state'"),
        ({"segment": {"state": "NY"}}, "value of state"),
        ({"metrics": "wmap"}, "did you mean 'wmape'"),
        ({"end": "2026-05-01"}, "precedes"),
    ],
)
def test_acknowledge_rejects_unknown_scope(history, options, message):
    history.add(make_daily_report(ROWS, by="state"))
    with pytest.raises(ValueError, match=message):
        history.acknowledge(get_date(0), **options)


def test_rename_gives_files_that_a_renamed_run_would_write(history, tmp_path):
    def add_rows(target, rows, time, state, weight, actual, model):
        report = rows.regmetrics.report(
            actual,
            [model, "q"],
            time=time,
            every="1d",
            weight=weight,
            segments=[(state, "dept"), fm.bins(actual, [10])],
            totals=[(state, fm.period(time, "1d"))],
            history=target,
        )
        target.add(report)

    add_rows(history, ROWS, "ds", "state", "w", "y", "p")
    columns = {"ds": "day", "state": "region", "w": "units", "y": "sold"}
    segments = {"state": {"TX": "West / South"}, "dept": {11: "12"}}
    history.rename(columns=columns, models={"p": "forecast"}, segments=segments)

    expected = fm.History(tmp_path / "expected")
    renamed = ROWS.with_columns(
        pl.col("state").replace("TX", "West / South"), pl.col("dept").replace(11, 12)
    ).rename(columns | {"p": "forecast"})
    add_rows(expected, renamed, "day", "region", "units", "sold", "forecast")
    tables = [pl.read_parquet(item.path / "2026-06-01.parquet") for item in (history, expected)]
    assert_frame_equal(*tables)
    add_rows(history, renamed, "day", "region", "units", "sold", "forecast")


def test_rename_applies_to_versions_and_acknowledgements(history):
    for factor in (1, 2):
        history.add(make_daily_report(scale_predictions(factor), by="state"), shard="eu")
    history.acknowledge(get_date(0), segment={"state": "TX"})
    swap = {"TX": "CA", "CA": "TX"}
    history.rename(columns={"state": "region"}, segments={"state": swap})
    history.restore(get_date(0))
    assert_history_matches(
        history, ROWS.with_columns(region=pl.col("state").replace(swap)), by="region"
    )
    assert history.list_acknowledgements()["segment"].tolist() == ["region=CA"]


def test_rename_merges_segments_with_one_value(history):
    history.add(make_daily_report(ROWS, by="dept", metrics=["r2", "wmape"]))
    history.rename(segments={"dept": {8: 9}})
    merged = ROWS.with_columns(pl.col("dept").replace(8, 9))
    assert_history_matches(history, merged, metrics=["r2", "wmape"], by="dept")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "requires columns"),
        ({"columns": {"stat": "region"}}, "did you mean 'state'"),
        ({"models": {"r": "s"}}, "unknown model"),
        ({"models": {"p": "q"}}, "two models named 'q'"),
        ({"columns": {"state": "dept"}}, "two dimensions named 'dept'"),
        ({"segments": {"state": {"NY": "NJ"}}}, "value of state"),
        ({"segments": {"state": {"TX": "CA"}}}, "medae cannot be merged"),
    ],
)
def test_rename_changes_nothing_on_error(history, options, message):
    history.add(make_daily_report(ROWS, ["p", "q"], segments=["state", "dept"], metrics="medae"))
    files = read_files(history)
    with pytest.raises(ValueError, match=message):
        history.rename(**options)
    assert read_files(history) == files


def test_prune_applies_both_retentions(history):
    for seed in range(2):
        history.add(make_daily_report(make_daily_rows(4, seed)), overwrite=True)
    history.add(make_daily_report(ROWS.with_columns(ds=dt.date(2206, 6, 1))))
    files = read_files(history)
    expected = history.prune(keep="2d", keep_replaced="1d", dry_run=True)
    assert read_files(history) == files
    assert history.prune(keep="2d", keep_replaced="1d") == expected
    assert [path.name[:10] for path in expected] == ["2026-06-01", "2026-06-02"] * 2
    assert history.list_versions()["period"].tolist() == ["2026-06-03", "2026-06-04"]
    history.prune(keep_replaced="0d")
    assert history.list_versions().empty
    assert len(read_files(history)) == 3


@pytest.mark.parametrize("options", [{}, {"keep": "0d"}, {"keep_replaced": "soon"}])
def test_prune_rejects_invalid_retention(history, options):
    history.add(make_daily_report(ROWS))
    with pytest.raises(ValueError, match="keep"):
        history.prune(**options)
