"""The typed statements of a report's summary, and the trend that they are derived from."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.rendering.segment_tables import create_segment_tables
from frame_metrics.rendering.summary import format_summary
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.summary import (
    AnalyzedModel,
    BestModel,
    Change,
    ModelScore,
    NoBadSegment,
    NoChange,
    TiedModels,
    UntestedChange,
)
from frame_metrics.report.trend import Trend
from tests.report.helpers import DAILY_OPTIONS, create_incident_frame
from tests.report.simulations import (
    SCENARIOS,
    Scenario,
    has_false_claim,
    is_incident_named,
    plant_incident,
    simulate_sales,
    summarize,
    summarize_sales,
)


def get_summary_text(report):
    focus = ReportFocus(report)
    return format_summary(focus, Trend(focus))


def get_segment_label(statement):
    return statement.segments.labels[statement.segment_index]


def test_summarize_report_names_the_best_model_and_tests_its_lead():
    noise = np.random.default_rng(0).normal(100, 1, (3, 400))
    frame = pd.DataFrame(
        {"y": noise[0], "worst": noise[0] + 9, "best": noise[1], "near": noise[2] + 0.1}
    )
    [statement] = summarize(frame.regmetrics.report("y", ["worst", "best"], metrics="mae", ci=0.95))
    mae = np.abs(noise[1] - noise[0]).mean()
    assert (statement.model, statement.runner_up) == ("best", "worst")
    assert (statement.value, statement.runner_up_value) == pytest.approx((mae, 9))
    assert statement.lead.difference == pytest.approx(mae - 9)
    assert statement.lead.is_real

    report = frame.regmetrics.report("y", ["worst", "best", "near"], metrics="mae", ci=0.95)
    [statement] = summarize(report)
    assert not statement.lead.is_real


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ("a", ModelScore("a", 1)),
        (["c", "a"], BestModel("a", 1, "c", 3, lead=None)),
        (["c", "a", "b"], TiedModels(["a", "b"], 1)),
    ],
)
def test_summarize_report_selects_the_statement_by_ranking(models, expected):
    frame = pd.DataFrame({"y": [1.0], "a": 2, "b": 0, "c": 4})
    [statement] = summarize(frame.regmetrics.report("y", models, metrics="mae"))
    assert vars(statement) | {"confidence_set": ()} == vars(expected) | {"confidence_set": ()}


def test_summarize_report_names_the_tied_set_of_rank_models_without_ci(backend_interface, tmp_path):
    noise = np.random.default_rng(0).normal(100, 1, (4, 400))
    data = {"y": noise[0], "far": noise[1] + 9, "a": noise[2], "b": noise[3]}
    models = ["far", "a", "b"]
    report = backend_interface.create_accessor(pl.DataFrame(data)).report(
        "y", models, metrics="mae"
    )
    ranking = pd.DataFrame(data).regmetrics.rank_models("y", models, metric="mae")
    [statement] = summarize(report)
    assert list(statement.confidence_set) == ranking["predicted"][ranking["in_mcs"]].tolist()
    assert set(statement.confidence_set) == {"a", "b"}
    assert summarize(fm.read_report(report.write(tmp_path / "report.json"))) == [statement]


def test_summarize_report_does_not_claim_an_untested_lead(monkeypatch):
    monkeypatch.setattr("frame_metrics.report.screening.MAX_SCREENED_ROWS", 10)
    frame = pd.DataFrame({"y": np.arange(40.0), "a": 1, "b": 2, "k": [0, 1] * 20})
    report = frame.regmetrics.report("y", ["a", "b"], metrics="mae", by="k")
    best, segments = summarize(report)
    assert not best.confidence_set
    assert (len(segments.tested), len(segments.untested)) == (0, 1)
    assert get_summary_text(report).count("not tested") == 2


def test_summarize_report_says_that_stationary_errors_have_no_finding():
    sales = simulate_sales(Scenario(), np.random.default_rng(0))
    assert list(map(type, summarize_sales(sales, "wmape"))) == [ModelScore, NoChange, NoBadSegment]


def test_summarize_report_does_not_test_a_few_periods():
    sales = simulate_sales(Scenario(day_count=4), np.random.default_rng(0))
    assert UntestedChange(lacks_horizons=False) in summarize_sales(sales, "wmape")


@pytest.mark.parametrize("max_rows", [10, 10**6])
@pytest.mark.parametrize("metric", ["wmape", "rmse", "a20"])
def test_summarize_report_names_the_one_store_where_the_leader_is_too_high(
    metric, max_rows, monkeypatch
):
    monkeypatch.setattr("frame_metrics.report.screening.MAX_SCREENED_ROWS", max_rows)
    sales = simulate_sales(Scenario(store_count=400, rows_per_day=1), np.random.default_rng(1))
    size = (pl.col("store") % 20 + 1) ** 2  # store 260 is among the smallest
    sales = sales.with_columns(pl.col("y", "p") * size).with_columns(
        first=pl.col("p") * 1.5,
        p=pl.when(pl.col("store") == 260).then(pl.col("p") * 3).otherwise("p"),
    )
    report = sales.regmetrics.report("y", ["first", "p"], metrics=metric, by="store")
    segment, best = summarize(report)
    assert (get_segment_label(segment), best.model) == ("260", "p")
    [table] = create_segment_tables(ReportFocus(report), report.scores[1:])
    assert ("260", True) in [(row[0].text, "too high" in row[0].subtext) for row in table.rows]
    assert segment.totals.error / segment.totals.actual == pytest.approx(2, abs=0.2)
    assert "too high" in get_summary_text(report)


def test_summarize_report_locates_an_incident(backend_interface):
    accessor = backend_interface.create_accessor(pl.from_pandas(create_incident_frame()))
    change, _ = summarize(accessor.report("y", "p", **DAILY_OPTIONS))
    assert (change.first.label, change.last.label) == ("2026-06-22", "2026-06-28")
    assert change.is_ongoing
    assert get_segment_label(change.incident) == "TX"
    assert (change.incident.reference, change.incident.value) == pytest.approx((0.1, 0.4))
    assert change.incident.totals.error == 28


@pytest.mark.parametrize("metric", ["medae", "sae", "max_error"])
def test_summarize_report_averages_periods_that_cannot_be_pooled(metric):
    options = DAILY_OPTIONS | {"metrics": metric}
    change, _ = summarize(create_incident_frame().regmetrics.report("y", "p", **options))
    assert not change.incident.is_pooled
    assert change.first.label == "2026-06-22"
    assert (change.incident.reference, change.incident.value) == (1, 4)


def test_summarize_report_dates_one_bad_month_in_every_store():
    sales = simulate_sales(Scenario(day_count=365, rows_per_day=1), np.random.default_rng(2))
    factor = pl.when(pl.col("day").dt.month() == 7).then(0.6).otherwise(1)
    report = sales.with_columns(pl.col("p") * factor).regmetrics.report(
        "y", "p", metrics="wmape", by="store", time="day", every="1mo"
    )
    change, *_ = summarize(report)
    assert change.first.label == change.last.label == "2026-07-01"
    assert change.incident.segments.is_unsegmented
    text = get_summary_text(report)
    assert text.startswith("In Jul 2026")
    assert "too low" in text


def test_summarize_report_says_that_only_the_failing_model_was_analyzed():
    frame = create_incident_frame().rename(columns={"p": "leader"}).assign(weak=16.0)
    models = ["leader", "weak"]
    report = frame.regmetrics.report("y", models, checks="wmape<=0.5", **DAILY_OPTIONS)
    _, analyzed, no_change, _ = summarize(report)
    assert analyzed == AnalyzedModel("weak", "leader")
    assert isinstance(no_change, NoChange)
    text = get_summary_text(report)
    assert "not for leader" in text
    assert "in weak's WMAPE" in text

    statements = summarize(frame.regmetrics.report("y", models, **DAILY_OPTIONS))
    assert [type(statement) for statement in statements] == [Change, BestModel]


def test_summarize_report_ignores_an_immaterial_change():
    frame = create_incident_frame()
    frame["p"] = 11 + (frame["p"] - 11) / 300
    statements = summarize(frame.regmetrics.report("y", "p", **DAILY_OPTIONS))
    assert not any(isinstance(statement, Change) for statement in statements)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["12 stores, 10 rows a day", "400 stores, 1 row a day"])
def test_summarize_report_meets_its_error_rates(name):
    seeds = range(40)
    assert np.mean([has_false_claim(SCENARIOS[name], seed) for seed in seeds]) <= 0.05
    assert np.mean([is_incident_named(SCENARIOS[name], seed) for seed in seeds]) >= 0.95


@pytest.mark.slow
def test_summarize_report_prefers_a_change_in_the_run_to_a_larger_one_before_it(tmp_path):
    sales = simulate_sales(Scenario(), np.random.default_rng(3))
    sales = plant_incident(plant_incident(sales, 1, 6, 9), 2, 27, 2)
    options = {"metrics": "mae", "by": "store", "time": "day", "every": "1d"}
    run, earlier = (
        sales.filter((pl.col("day") == pl.col("day").max()) == is_run) for is_run in (True, False)
    )
    history = fm.History(tmp_path)
    history.add(earlier.regmetrics.report("y", "p", **options))
    change, *_ = summarize(run.regmetrics.report("y", "p", history=history, **options))
    assert (get_segment_label(change.incident), change.first.label) == ("2", "2026-06-28")
    change, *_ = summarize(history.report())
    assert (get_segment_label(change.incident), change.first.label) == ("1", "2026-06-07")
    assert change.incident.totals.error > 0


@pytest.mark.slow
def test_trend_includes_the_history_of_a_run(tmp_path):
    frame = create_incident_frame(35)
    history = fm.History(tmp_path)
    history.add(frame[frame["ds"] < "2026-06-29"].regmetrics.report("y", "p", **DAILY_OPTIONS))
    report = frame[frame["ds"] == "2026-06-29"].regmetrics.report(
        "y", "p", history=history, checks="wmape drift=28d by=state", **DAILY_OPTIONS
    )
    trend = Trend(ReportFocus(report))
    actual, predicted = trend.compute_totals()
    assert actual.tolist() == [20] * 29
    assert predicted[:, 0].tolist() == [22] * 28 + [25]
    assert trend.failed_periods == {"2026-06-29"}
    assert not any(isinstance(statement, NoChange) for statement in summarize(report))
    assert "Actual and predicted totals" in history.report().html
