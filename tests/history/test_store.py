"""Adding to a history: replacement, conflicts and incompatible settings."""

import pickle

import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.evaluation import shared_scans
from frame_metrics.history import period_file, recording
from frame_metrics.metrics.registry import definitions
from tests.history.helpers import get_date, make_daily_report, make_daily_rows, select_days
from tests.interfaces import assert_close


def test_add_replaces_stored_period(history):
    rows = make_daily_rows(3)
    with_late_values = rows.with_columns(
        y=pl.when(pl.col("ds") < get_date(2)).then("y"), state=pl.lit(None, str)
    )
    undated = rows.with_columns(ds=pl.lit(None, pl.Date))
    for run in (with_late_values, rows, rows, select_days(rows, 2, 2), rows.clear(), undated):
        history.add(make_daily_report(run, by="state"))
    expected = rows.regmetrics.evaluate("y", "p", by="state")
    assert history.evaluate(by="state")["n"].tolist() == expected["n"].to_list()
    file_names = sorted(path.name for path in history.path.glob("*.parquet"))
    assert file_names == [f"{get_date(day_index)}.parquet" for day_index in range(3)]


@pytest.mark.parametrize("options", [{}, {"average_over": "dept"}, {"metrics": "medae"}])
def test_add_rejects_run_with_part_of_a_period(backend_interface, history, options):
    monday = make_daily_rows(1)
    tuesday = monday.with_columns(ds=get_date(1))

    def add_weekly(rows):
        frame = backend_interface.create_frame(rows)
        history.add(make_daily_report(frame, every="1w", history=history, **options))

    add_weekly(monday)
    with pytest.raises(ValueError, match=r"2026-06-01\.parquet.* lacks the earliest time\. "):
        add_weekly(tuesday)
    add_weekly(pl.concat([monday, tuesday]))
    with pytest.raises(ValueError, match="lacks the latest time, 30 of the rows"):
        add_weekly(monday)
    assert history.evaluate()[["n", "n_missing"]].to_numpy().sum() == 60


@pytest.mark.parametrize(
    ("transform", "options", "conflict"),
    [
        (lambda rows: rows[1:], {}, "1 of the rows"),
        (lambda rows: rows.with_columns(y=pl.lit(None, float)), {}, r"\d+ of the actuals"),
        (lambda rows: rows.with_columns(q=pl.lit(None, float)), {}, r"\d+ of the predictions"),
        (lambda rows: rows.with_columns(state=pl.lit("CA")), {}, "the segment TX of state"),
        (lambda rows: rows, {"predicted": "p"}, "the model q"),
        (lambda rows: rows, {"metrics": "rmse"}, "the metric wmape"),
        (lambda rows: rows, {"by": None}, "the dimension state"),
    ],
)
def test_add_discards_stored_data_only_with_overwrite(history, transform, options, conflict):
    rows = make_daily_rows(2)
    second_day = select_days(rows, 1, 1)
    default_options = {"predicted": ["p", "q"], "by": "state"}
    history.add(make_daily_report(second_day, **default_options))
    stored = history.evaluate(by="state")
    rerun_rows = pl.concat([select_days(rows, 0, 0), transform(second_day)])
    rerun = make_daily_report(rerun_rows, **default_options | options)
    with pytest.raises(ValueError, match=rf"2026-06-02\.parquet.* lacks {conflict}\. "):
        history.add(rerun)
    assert history.evaluate(by="state").equals(stored)
    history.add(rerun, overwrite=True)
    assert history.evaluate()["n"].tolist() == rerun.overall.scored_counts[0].tolist()


def test_add_allows_corrected_predictions_to_empty_a_bin(history):
    key = fm.bins("p", [500])
    for scale in (1000, 1):
        history.add(make_daily_report(make_daily_rows(1).with_columns(pl.col("p") * scale), by=key))
    assert history.evaluate(by=key)["p"].dropna().tolist() == ["(-inf, 500]"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "w"}, "weight was None and is 'w'"),
        ({"every": "1w"}, "every was '1d' and is '1w'"),
        ({"time": "due"}, "time was 'ds' and is 'due'"),
        ({"undefined": "drop"}, "undefined was 'keep' and is 'drop'"),
        ({"metrics": {"wmape": "mape"}}, "wmape was wmape and is mape"),
    ],
)
def test_add_and_report_reject_changed_settings(history, options, message):
    rows = make_daily_rows(2).with_columns(due="ds")
    history.add(make_daily_report(rows))
    with pytest.raises(ValueError, match=message):
        history.add(make_daily_report(rows, **options))
    with pytest.raises(ValueError, match=message):
        make_daily_report(rows, history=history, **options)


def test_evaluate_rejects_incompatible_stored_periods(history):
    history.add(make_daily_report(make_daily_rows(1)))
    weighted = make_daily_report(select_days(make_daily_rows(2), 1, 1), weight="w").run_periods
    period_file.write_period_file(history.path / "2026-06-02.parquet", {None: weighted})
    with pytest.raises(ValueError, match="incompatible: weight"):
        history.evaluate()


def test_evaluate_uses_only_latest_version_of_unregistered_custom_metric(history):
    rows = make_daily_rows(4)
    for power, first_day in ((1, 0), (2, 2)):

        @fm.metric(direction="lower", best=0)
        def custom_loss(power=power):
            return fm.formula.mean(abs(fm.formula.error) ** power)

        run = select_days(rows, first_day, first_day + 1)
        history.add(make_daily_report(run, metrics=custom_loss))
        del definitions["custom_loss"]
    with pytest.warns(fm.HistoryWarning, match="metric custom_loss in 2"):
        result = history.evaluate()
    assert_close(result["custom_loss"], [select_days(rows, 2, 3).regmetrics.mse("y", "p")])


def test_add_requires_report_with_periods(history, tmp_path):
    rows = make_daily_rows(1)
    with pytest.raises(TypeError, match="not a DataFrame"):
        history.add(rows)
    from_json = fm.read_report(make_daily_report(rows).write(tmp_path / "a.json"))
    for report in (from_json, make_daily_report(rows, every=None)):
        with pytest.raises(ValueError, match="time= and every="):
            history.add(report)


def test_record_periods_rescans_large_input_only_for_a_history(history, monkeypatch):
    monkeypatch.setattr(recording, "MAX_OPTIONAL_SCAN_ROWS", 0)
    from_shared_scan = make_daily_report(make_daily_rows(3), by="state")
    history.add(pickle.loads(pickle.dumps(from_shared_scan)))

    monkeypatch.setattr(shared_scans, "_MIN_ROWS_TO_ESTIMATE", 0)
    monkeypatch.setattr(shared_scans, "_MAX_JOINT_SEGMENTS", 1)
    rows = make_daily_rows(3, seed=1)
    with pytest.raises(ValueError, match="for state; pass history="):
        history.add(make_daily_report(rows, by="state"))
    history.add(make_daily_report(rows, by="state", history=history), overwrite=True)
    expected = rows.regmetrics.wmape("y", "p", by="state")
    assert_close(history.evaluate(by="state")["wmape"], expected["wmape"])


def test_history_requires_parent_directory(tmp_path):
    path = tmp_path / "volume" / "runs"
    rows = make_daily_rows(1)
    with pytest.raises(FileNotFoundError, match="parent directory"):
        make_daily_report(rows, history=path)
    path.parent.mkdir()
    history = fm.History(path)
    path.parent.rmdir()
    with pytest.raises(FileNotFoundError, match="parent directory"):
        history.add(make_daily_report(rows))
    assert not path.parent.exists()
