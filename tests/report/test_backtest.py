"""Reports and plots of backtests and hierarchies."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.rendering.backtest_tables import create_level_grid
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.summary import Change, NoChange, UntestedChange
from frame_metrics.report.trend import Trend
from tests.report.helpers import ParsedPage
from tests.report.simulations import summarize

PANEL = {"series": "store", "order_by": "ds", "cutoff": "cutoff"}
DAILY = {"metrics": "mae", "time": "ds", "every": "1d", **PANEL}


def create_backtest(cutoff_count=20, horizon_count=12, store_count=6):
    """Return daily cutoffs. The error of `p` and `twin` grows with the horizon; `flat`'s is 9."""
    rng = np.random.default_rng(0)
    cutoff, step, store = np.indices((cutoff_count, horizon_count, store_count)).reshape(3, -1)
    day = cutoff + step + 1
    actual = 100.0 + day + store
    start = np.datetime64("2026-03-01")
    return pd.DataFrame(
        {
            "store": store,
            "state": np.where(store < 3, "CA", "TX"),
            "cutoff": start + cutoff.astype("m8[D]"),
            "ds": start + day.astype("m8[D]"),
            "y": actual,
            **{name: actual + rng.normal(0, 2 * (step + 1)) for name in ("p", "twin")},
            "flat": actual + rng.normal(0, 9, len(day)),
        }
    )


def get_actual_totals(frame):
    return frame.drop_duplicates(["store", "ds"]).groupby("ds")["y"].sum().to_numpy()


def test_summarize_report_compares_like_horizons(backend_interface):
    accessor = backend_interface.create_accessor(pl.from_pandas(create_backtest()))
    _, change, _ = summarize(accessor.report("y", "p", by="state", **DAILY))
    assert isinstance(change, NoChange)


def test_summarize_report_finds_an_incident_in_a_backtest():
    frame = create_backtest()
    frame.loc[(frame["state"] == "TX") & frame["ds"].between("2026-03-14", "2026-03-17"), "p"] -= 80
    change, *_ = summarize(frame.regmetrics.report("y", "p", by="state", **DAILY))
    assert isinstance(change, Change)
    assert (change.first.label, change.last.label) == ("2026-03-14", "2026-03-17")
    assert change.incident.segments.labels[change.incident.segment_index] == "TX"
    assert change.incident.totals.error < 0


def test_summarize_report_does_not_test_a_stored_backtest_for_change(tmp_path):
    report = create_backtest().regmetrics.report("y", "p", **DAILY)
    restored = fm.read_report(report.write(tmp_path / "report.json"))
    assert summarize(restored)[1] == UntestedChange(lacks_horizons=True)


@pytest.mark.parametrize("series", ["store", None])
def test_totals_count_each_actual_once(series):
    frame = create_backtest(5, 3)
    options = PANEL | {"series": series}
    report = frame.regmetrics.report("y", "p", metrics="mae", time="ds", every="1d", **options)
    actual, predicted = Trend(ReportFocus(report)).compute_totals()
    mean_predictions = frame.groupby(["ds", "store"])["p"].mean().groupby("ds").sum().to_numpy()
    assert actual == pytest.approx(get_actual_totals(frame))
    assert predicted[:, 0] == pytest.approx(mean_predictions)
    lines = frame.regmetrics.plot.forecast("y", "p", time="ds", **options).lines
    assert lines[0].get_ydata() == pytest.approx(actual)
    assert lines[1].get_ydata() == pytest.approx(mean_predictions)


def test_plot_forecast_draws_a_panel_for_each_segment(backend_interface):
    frame = create_backtest(5, 3)
    frame.loc[frame["ds"] == frame["ds"].max(), "y"] = np.nan
    accessor = backend_interface.create_accessor(pl.from_pandas(frame))
    panels = accessor.plot.forecast("y", "p", time="ds", by="state", **PANEL)
    assert [panel.get_title() for panel in panels] == ["state CA", "state TX"]
    for panel, (_, rows) in zip(panels, frame.groupby("state"), strict=True):
        actual, predicted = (line.get_ydata() for line in panel.lines)
        assert actual[:-1] == pytest.approx(get_actual_totals(rows)[:-1])
        assert np.isnan(actual[-1])
        assert predicted[-1] == pytest.approx(rows["p"][rows["y"].isna()].sum())


def test_create_level_grid_has_the_ranking_of_each_level_and_horizon():
    frame = create_backtest()
    models = ["p", "twin", "flat"]
    totals = [("state", "ds"), ("state", fm.period("ds", "1w"))]
    report = frame.regmetrics.report("y", models, totals=totals, **DAILY)
    grid = create_level_grid(ReportFocus(report))
    assert [cell.text for cell in grid.header] == [
        "Horizon", "Individual rows", "Totals by state and ds",
        "Totals by state and week of ds",
    ]  # fmt: skip
    assert [row[0].text for row in grid.rows] == [*map(str, range(1, 13)), "All"]
    for column, sum_to in ((1, None), (2, ["state", "ds", fm.horizon()])):
        ranking = frame.regmetrics.rank_models(
            "y", models, metric="mae", by=fm.horizon(), sum_to=sum_to, **PANEL
        )
        for row, (_, ranked) in zip(grid.rows, ranking.groupby("horizon"), strict=False):
            best, *tied = ranked["predicted"][ranked["in_mcs"]]
            assert row[column].text == best
            assert row[column].subtext.removeprefix("tied with ") == ", ".join(tied)
    assert grid.rows[-2][1].text == "flat"
    assert grid.rows[0][3].text == ""


@pytest.mark.slow
def test_page_has_a_view_of_a_backtest_and_of_a_hierarchy():
    frame = create_backtest(8, 3)
    page = ParsedPage(frame.regmetrics.report("y", "p", sections="horizons", **DAILY).html)
    assert page.headings == ["Horizons and levels"]
    assert "MAE by horizon" in page.text
    report = frame.regmetrics.report("y", ["p", "flat"], totals=["state"], sections="horizons")
    assert ParsedPage(report.html).headings == ["Levels"]
