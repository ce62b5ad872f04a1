"""Shards: merging, reruns, and the view of one shard."""

import polars as pl
import pytest

import frame_metrics as fm
from tests.history.helpers import assert_history_matches, make_daily_report, make_daily_rows
from tests.interfaces import assert_close

ROWS = make_daily_rows(3)
PARTS = {"eu": ROWS.filter(pl.col("dept") < 10), "us": ROWS.filter(pl.col("dept") >= 10)}


def add_shards(history, **options):
    for shard, rows in PARTS.items():
        history.add(make_daily_report(rows, history=history, **options), shard=shard)


@pytest.mark.parametrize("options", [{}, {"weight": "w"}])
def test_evaluate_merges_shards(history, options):
    metrics = ["wmape", "r2", "max_error", "a20"]
    add_shards(history, predicted=["p", "q"], by="state", metrics=metrics, **options)
    for by in (None, "state"):
        assert_history_matches(history, ROWS, ["p", "q"], metrics, by=by, **options)
    daily = ROWS.regmetrics.evaluate("y", ["p", "q"], by="ds", metrics="r2", **options)
    assert_close(history.evaluate(every="1d")["r2"], daily["r2"])
    history.report().to_json()


def test_add_replaces_only_its_own_shard(history):
    add_shards(history)
    corrected = PARTS["eu"].with_columns(pl.col("p") * 2)
    history.add(make_daily_report(corrected), shard="eu")
    assert_history_matches(history, pl.concat([corrected, PARTS["us"]]))
    assert_history_matches(fm.History(history.path, shard="us"), PARTS["us"])
    with pytest.raises(ValueError, match="1 of the rows"):
        history.add(make_daily_report(corrected[1:]), shard="eu")


def test_add_never_stores_whole_period_beside_shards(history):
    add_shards(history)
    with pytest.raises(ValueError, match="of the rows"):
        history.add(make_daily_report(PARTS["eu"]))
    history.add(make_daily_report(ROWS))
    assert_history_matches(history, ROWS)
    with pytest.raises(ValueError, match="as a whole"):
        history.add(make_daily_report(PARTS["eu"]), shard="eu")
    history.add(make_daily_report(PARTS["eu"]), shard="eu", overwrite=True)
    assert_history_matches(history, PARTS["eu"])


def test_evaluate_merges_shards_of_different_models(history):
    for model in "pq":
        history.add(make_daily_report(ROWS, model), shard=model)
    result = history.evaluate().set_index("predicted")
    assert_close(result["rmse"][["p", "q"]], [ROWS.regmetrics.rmse("y", name) for name in "pq"])


def test_evaluate_gives_unmergeable_metric_only_within_a_shard(history):
    add_shards(history, metrics="medae", by="dept")
    expected = ROWS.regmetrics.medae("y", "p", by=["dept", "ds"])
    assert_close(history.evaluate(by="dept", every="1d")["medae"], expected["medae"])
    with pytest.warns(fm.HistoryWarning, match="medae .* spans shards"):
        assert history.evaluate(every="1d")["medae"].isna().all()


def test_evaluate_reports_what_some_shards_lack(history):
    history.add(make_daily_report(PARTS["eu"], by="state"), shard="eu")
    first_day = PARTS["us"].filter(pl.col("ds") == pl.col("ds").min())
    history.add(make_daily_report(first_day, metrics="rmse"), shard="us")
    with pytest.warns(fm.HistoryWarning, match="metric wmape in 1 .* shard us in 2"):
        history.evaluate()
    with pytest.raises(ValueError, match="dimension state in all of its shards"):
        history.evaluate(by="state", end="2026-06-01")


def test_add_rejects_totals_that_may_span_shards(history, tmp_path):
    with pytest.raises(ValueError, match="partial totals"):
        add_shards(history, by="state", totals=[("state", "ds")])
    separated = fm.History(tmp_path / "separated")
    add_shards(separated, by="dept", totals=[("dept", "ds")])
    assert_history_matches(separated, ROWS, sum_to=["dept", "ds"])


def test_drift_check_compares_shard_with_itself(history):
    rows = make_daily_rows(16).with_columns(y=10.0, p=11.0)
    past, today = rows[:-30], rows[-30:]
    for shard in ("eu", "us"):
        history.add(make_daily_report(past), shard=shard)
    view = fm.History(history.path, shard="eu")
    assert make_daily_report(today, history=view, checks="n drift=14d").passed
    assert not make_daily_report(today, history=history, checks="n drift=14d").passed


@pytest.mark.parametrize("shard", ["", 3, "x" * 201])
def test_add_rejects_invalid_shard(history, shard):
    with pytest.raises(ValueError, match="shard must be"):
        history.add(make_daily_report(ROWS), shard=shard)
