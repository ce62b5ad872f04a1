"""A query over a window equals scoring the window's rows, or reports what it omits."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from tests.catalogue import METRIC_OPTIONS
from tests.history.helpers import get_date, make_daily_report, make_daily_rows, select_days
from tests.interfaces import assert_close, to_column_lists, to_pandas

DEFAULT_METRICS = ["wmape", "rmse"]  # of make_daily_report


def assert_tables_close(actual, expected):
    actual_columns = to_column_lists(actual)
    expected_columns = to_column_lists(expected)
    assert list(actual_columns) == list(expected_columns)
    for name, values in expected_columns.items():
        if any(isinstance(value, float) for value in values):
            assert_close(actual_columns[name], values, message=name)
        else:
            assert actual_columns[name] == values, name


def evaluate_rows(rows, predicted="p", **options):
    return to_pandas(rows).regmetrics.evaluate(
        "y", predicted, **{"metrics": DEFAULT_METRICS} | options
    )


@pytest.mark.slow
def test_evaluate_equals_scores_of_rows(backend_interface, history):
    rows = make_daily_rows(10)
    options = {"metrics": ["wmape", "rmse", "r2", "max_error", "a20"], "weight": "w"}
    segments = ["state", ("state", "dept")]
    for run in (select_days(rows, 0, 6), select_days(rows, 7, 9)):
        frame = backend_interface.create_frame(run)
        history.add(
            make_daily_report(frame, ["p", "q"], segments=segments, history=history, **options)
        )
    for by in (None, "state", ["dept", "state"], "dept"):
        expected = evaluate_rows(select_days(rows, 5, 9), ["p", "q"], by=by, **options)
        assert_tables_close(history.evaluate(by=by, last="5d"), expected)


@pytest.mark.slow
def test_evaluate_merges_or_omits_every_built_in_metric(history):
    rows = make_daily_rows(4).with_columns(pl.col("y", "p").fill_null(5))
    metrics = [name for name, required in METRIC_OPTIONS.items() if not required]
    options = {"metrics": metrics, "series": []}
    for day_index in range(4):
        history.add(make_daily_report(select_days(rows, day_index, day_index), **options))
    with pytest.warns(fm.HistoryWarning, match="medae is omitted"):
        merged = history.evaluate()
    merged_metrics = list(merged.columns[3:])
    assert {"r2", "kge", "prd", "max_error"} <= set(merged_metrics)
    assert {"medae", "spearman", "mase", "mda"}.isdisjoint(merged_metrics)
    assert_tables_close(merged, evaluate_rows(rows, metrics=merged_metrics))
    assert_tables_close(
        history.evaluate(last="1d"), evaluate_rows(select_days(rows, 3, 3), **options)
    )


def test_evaluate_gives_unmergeable_metric_only_by_period(backend_interface, history):
    rows = make_daily_rows(3)
    metrics = ["mae", "medae"]
    frame = backend_interface.create_frame(rows)
    history.add(make_daily_report(frame, by="state", history=history, metrics=metrics))
    with pytest.raises(ValueError, match=r'medae cannot be merged.*every="1d"'):
        history.evaluate(metrics="medae")
    assert_tables_close(
        history.evaluate(by="state", every="1d"),
        evaluate_rows(rows, by=["state", "ds"], metrics=metrics),
    )
    assert_tables_close(
        history.evaluate(by="state", metrics="mae"), evaluate_rows(rows, by="state", metrics="mae")
    )


def test_evaluate_merges_metric_scaled_by_train(history):
    rows = make_daily_rows(12, rows_per_day=1).with_columns(pl.col("y", "p").fill_null(5), id=1)
    options = {"metrics": "mase", "series": "id", "order_by": "ds", "train": rows[:8]}
    for day_index in range(8, 12):
        history.add(make_daily_report(rows[day_index], **options))
    assert_tables_close(history.evaluate(), rows[8:].regmetrics.evaluate("y", "p", **options))


def test_evaluate_does_not_merge_averaged_metrics(history):
    history.add(make_daily_report(make_daily_rows(2), average_over="dept"))
    with pytest.raises(ValueError, match="wmape, rmse cannot be merged"):
        history.evaluate()


@pytest.fixture(scope="module")
def forty_days():
    return make_daily_rows(40, rows_per_day=5)


@pytest.fixture(scope="module")
def daily_history(tmp_path_factory, forty_days):
    history = fm.History(tmp_path_factory.mktemp("daily"))
    history.add(make_daily_report(forty_days))
    return history


@pytest.mark.parametrize("every", [None, "1w", "1mo"])
@pytest.mark.parametrize(
    ("window", "first_day", "last_day"),
    [
        ({}, 0, 39),
        ({"last": "2w"}, 26, 39),
        ({"last": "3d", "end": "2026-06-10"}, 7, 9),
        ({"start": get_date(3), "end": pd.Timestamp(get_date(20))}, 3, 20),
        ({"end": "2026-06"}, 0, 29),
    ],
)
def test_evaluate_selects_window(daily_history, forty_days, window, first_day, last_day, every):
    by = None if every is None else fm.period("ds", every)
    expected = evaluate_rows(select_days(forty_days, first_day, last_day), by=by)
    assert_tables_close(daily_history.evaluate(every=every, **window), expected)


def test_evaluate_accepts_period_key_of_time_column(history):
    rows = make_daily_rows(14)
    history.add(make_daily_report(rows, by="state"))
    by = ["state", fm.period("ds", "1w")]
    assert_tables_close(history.evaluate(by=by), evaluate_rows(rows, by=by))


def test_evaluate_supports_hourly_periods_and_orders_bins(history):
    hours = pl.datetime(2026, 6, 1) + pl.duration(hours=pl.int_range(48))
    rows = make_daily_rows(1, rows_per_day=48).with_columns(ds=hours)
    key = fm.bins("q", [5, 20, 100])
    history.add(make_daily_report(rows, every="6h", by=key))
    expected = evaluate_rows(rows.filter(pl.col("ds") >= dt.datetime(2026, 6, 2)), by=key)
    assert_tables_close(history.evaluate(start="2026-06-02", end="2026-06-02", by=key), expected)
    assert_tables_close(history.evaluate(last="1d", by=key), expected)


def test_evaluate_accepts_column_named_like_bins(history):
    rows = make_daily_rows(2).rename({"state": "state (bins)"})
    history.add(make_daily_report(rows, by="state (bins)"))
    assert_tables_close(history.evaluate(by="state (bins)"), evaluate_rows(rows, by="state (bins)"))


def test_evaluate_rejects_empty_history(history):
    with pytest.raises(ValueError, match="is empty"):
        history.evaluate()


@pytest.fixture(scope="module")
def weekly_history(tmp_path_factory):
    history = fm.History(tmp_path_factory.mktemp("weekly"))
    history.add(make_daily_report(make_daily_rows(35), every="1w", segments=["state", "q"]))
    return history


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last": "3d"}, "last=3d.*7 days"),
        ({"last": "soon"}, "last must be a duration"),
        ({"start": "1 June"}, "start must be a date"),
        ({"start": "2027-01-01"}, "from 2026-06-01 to 2026-06-29"),
        ({"last": "1w", "start": "2026-06-01"}, "not both"),
        ({"every": "1mo"}, "every= would split"),
        ({"by": "stat"}, "did you mean 'state'"),
        ({"by": "q"}, "unknown dimension"),  # quantile bins differ between runs
        ({"metrics": "wmap"}, "did you mean 'wmape'"),
    ],
)
def test_evaluate_rejects_invalid_options(weekly_history, options, message):
    with pytest.raises(ValueError, match=message):
        weekly_history.evaluate(**options)


@pytest.fixture
def extended_history(history):
    """Day 2 is absent. The model q, the metric wmape and the dimension state start on day 3."""
    rows = make_daily_rows(6)
    history.add(make_daily_report(select_days(rows, 0, 1), metrics="mae"))
    later_rows = select_days(rows, 3, 5)
    history.add(make_daily_report(later_rows, ["p", "q"], metrics=["mae", "wmape"], by="state"))
    return history


def test_evaluate_uses_periods_that_have_each_value_and_warns(extended_history):
    rows = make_daily_rows(6)
    stored = rows.filter(pl.col("ds") != get_date(2)).regmetrics
    later = select_days(rows, 3, 5).regmetrics
    with pytest.warns(fm.HistoryWarning, match="rows in 1 .*wmape in 2 .*model q in 2 "):
        result = extended_history.evaluate()
    assert_close(result["mae"], [stored.mae("y", "p"), later.mae("y", "q")])
    assert_close(result["wmape"], [later.wmape("y", "p"), later.wmape("y", "q")])
    with pytest.warns(fm.HistoryWarning, match="dimension state in 2"):
        result = extended_history.evaluate(by="state")
    assert_close(result["mae"], later.evaluate("y", ["p", "q"], by="state")["mae"])


def test_report_lists_omissions(extended_history):
    first_days = ["2026-06-01", "2026-06-02"]
    assert extended_history.report().omissions == [
        ("rows", "", ["2026-06-03"], 6),
        ("metric", "wmape", first_days, 6),
        ("model", "q", first_days, 6),
        ("dimension", "state", first_days, 6),
    ]


@pytest.mark.slow
def test_report_shows_omissions_on_page(extended_history):
    note = "lacks the dimension state in 2 of the window&#39;s 6 periods (2026-06-01 to 2026-06-02)"
    assert note in extended_history.report().html


def test_to_score_table_has_period_axis_and_nan_for_absent_values(extended_history):
    timeline = extended_history.report().timeline
    table = timeline.get_dimension("overall").to_score_table(["wmape"], ["p", "q"])
    values = table.to_period_grid(table.get_values("wmape"), timeline.periods)[:, 0]
    row_counts = table.to_period_grid(table.scored_counts, timeline.periods)[:, 0]
    expected = evaluate_rows(select_days(make_daily_rows(6), 3, 5), ["p", "q"], by="ds")
    assert_close(values[2:].ravel(), expected["wmape"])
    assert np.isnan(values[:2]).all()
    assert np.isnan(row_counts[:2]).tolist() == [[False, True]] * 2


def test_evaluate_matches_segments_across_key_dtypes(history):
    rows = make_daily_rows(3)
    runs = [
        select_days(rows, 0, 0),
        to_pandas(select_days(rows, 1, 1).cast({"dept": pl.Float32})),
        select_days(rows, 2, 2).cast({"dept": pl.UInt8}),
    ]
    for run in runs:
        history.add(make_daily_report(run, by="dept"))
    assert_tables_close(history.evaluate(by="dept"), evaluate_rows(rows, by="dept"))


@pytest.mark.slow
def test_report_equals_report_on_rows(history, tmp_path):
    rows = make_daily_rows(8).with_columns(pl.col("p").fill_null(1))
    options = {"predicted": ["p", "q"], "segments": ["state", "dept"]}
    history.add(make_daily_report(rows, **options))
    report = history.report(last="5d")
    assert_tables_close(report.table, make_daily_report(select_days(rows, 3, 7), **options).table)
    assert "rows that every model predicted" in pickle.loads(pickle.dumps(report)).html
    assert_tables_close(fm.read_report(report.write(tmp_path / "a.json")).table, report.table)


def test_queries_do_not_enumerate_enormous_window(history):
    rows = make_daily_rows(4)
    for day in (0, 2, 3):
        history.add(make_daily_report(select_days(rows, day, day), by="state"))
    absent_count = (dt.date.max - dt.date.min).days + 1 - 3
    with pytest.warns(fm.HistoryWarning, match=f"{absent_count:,} of .*0001-01-01 to 9999-12-31"):
        result = history.evaluate(start="0001-01-01", end="9999-12-31")
    with pytest.warns(fm.HistoryWarning, match=f"1 of .*{get_date(1)}"):
        assert result.equals(history.evaluate())
    with pytest.warns(fm.HistoryWarning, match=f"0001-01-01 to {get_date(1)}"):
        history.explain("wmape", by="state", last="1d", against=f"0001-01-01..{get_date(2)}")
