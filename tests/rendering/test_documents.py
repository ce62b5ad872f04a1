"""The HTML page, the Markdown document and the terminal output of a report."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.evaluation import shared_scans
from frame_metrics.rendering.segment_tables import create_segment_tables
from frame_metrics.rendering.terminal import render_terminal
from frame_metrics.rendering.trend_tables import create_decomposition_tables, create_heat_maps
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.trend import Trend
from tests.catalogue import create_sample_frame
from tests.report.helpers import (
    DAILY_OPTIONS,
    ParsedPage,
    create_dated_frame,
    create_incident_frame,
    get_header_text,
)
from tests.report.simulations import Scenario, simulate_sales

MARKUP_LABELS = ["<script>alert(1)</script>", "=1+2", "$a_{b$", "[x](http://a)|b", "\x1b[31m"]


def render_markdown(report, directory):
    return report.write(directory / "report.md").read_text("utf-8")


def get_figure_titles(html):
    return re.findall(r'role="img" aria-label="(.*?)"', html)


def get_segment_table(report):
    focus = ReportFocus(report)
    [table] = create_segment_tables(focus, focus.segment_scores)
    return table


def get_heat_map(report):
    focus = ReportFocus(report)
    [table] = create_heat_maps(focus, Trend(focus))
    return table


@pytest.mark.slow
def test_documents_escape_markup_in_labels(tmp_path):
    model = "$\\bad{$ <script>"
    frame = pd.DataFrame({"y": 1.0, model: np.arange(5.0), "<b>k</b>": MARKUP_LABELS})
    report = frame.regmetrics.report(
        "y", model, time="<b>k</b>", checks="mae<=0 by='<b>k</b>'", title=MARKUP_LABELS[0]
    )
    page = ParsedPage(report.html)
    assert report.html.count("<script") == 1
    assert all(label in page.text for label in (*MARKUP_LABELS[:4], model))
    markdown = render_markdown(report, tmp_path)
    assert not any(markup in markdown for markup in ("<script>", "[x](", ")|b", "\x1b"))


@pytest.mark.slow
def test_documents_and_errors_escape_control_characters(tmp_path):
    name = "a\x1b[31m\x07\x9b\u202e"
    key = f"k{name}"
    frame = pl.DataFrame({"y": [1, 2], name: 5, key: name})
    check = fm.Check(name, max=0, by=key)
    report = frame.regmetrics.report(
        "y", name, metrics={name: "mae"}, title=name, row_ids=key, checks=check
    )
    with pytest.raises(fm.ChecksFailedError) as raised:
        report.raise_for_checks()
    terminal = " ".join(line.text for line in render_terminal(report))
    for text in (report.html, render_markdown(report, tmp_path), terminal, str(raised.value)):
        assert "x1b" in text
        assert not re.search("[\x1b\x07\x9b\u202e]", text)


@pytest.mark.slow
def test_page_is_complete_valid_and_self_contained(backend_interface):
    data = create_dated_frame().with_columns(
        y=pl.when(pl.col("t") == 5).then(0).otherwise("y"), p=pl.col("p").fill_null(999)
    )
    options = {"time": "date", "every": "1w", "checks": "a20>=0.99", "metrics": ["a20", "mape"]}
    accessor = backend_interface.create_accessor(data)
    html = accessor.report("y", ["p", "q"], by="k", row_ids="t", **options).html
    page = ParsedPage(html)
    assert page.headings == [
        "The check failed", "Model comparison", "Scores over time", "Error breakdown",
        "All segments", "Diagnostics", "Data notes", "Definitions",
    ]  # fmt: skip
    assert all(link.startswith(("#", "data:")) for link in page.links)
    for fragment in ("is zero in 1 row.", "MAPE is infinite", "999", "Tolerance curve"):
        assert fragment in page.text
    assert all(" d=" in path for path in re.findall("<path[^>]*>", html))
    ids = re.findall(r' id="(.*?)"', html)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#([^")]+)', html)) <= set(ids)


@pytest.mark.parametrize(
    ("offset", "fragment"), [(9, "is statistically significant"), (0.01, "is not statistically")]
)
def test_page_states_the_significance_of_the_lead(offset, fragment):
    noise = np.random.default_rng(0).normal(100, 1, (3, 400))
    frame = pd.DataFrame({"y": noise[0], "p": noise[1], "q": noise[2] + offset})
    report = frame.regmetrics.report("y", ["q", "p"], metrics="mae", ci=0.95)
    text = get_header_text(report)
    assert f"{report.findings.best_lead.best} ranks first" in text
    assert fragment in text
    assert "check" not in text


def test_page_shows_an_incident_in_the_summary_and_the_trend_tables():
    report = create_incident_frame().regmetrics.report("y", "p", **DAILY_OPTIONS)
    text = get_header_text(report)
    assert "56 rows of y, 1 Jun 2026 to 28 Jun 2026." in text
    assert re.search(r"Since 22 Jun 2026.*state TX.*40\.0%.*10\.0%.*too high: 40\.0% above", text)
    shades = [cell.fill for cell in get_heat_map(report).rows[0][1:]]
    assert shades == pytest.approx([0] * 21 + [1] * 7)
    focus = ReportFocus(report)
    [decomposition] = create_decomposition_tables(focus, Trend(focus))
    assert [cell.text for cell in decomposition.rows[0]] == ["TX", "10.0%", "40.0%", "0.0", "+15.0"]


def test_page_shows_no_analysis_without_a_significant_change():
    sales = simulate_sales(Scenario(), np.random.default_rng(0))
    report = sales.regmetrics.report("y", "p", metrics="wmape", by="store", time="day", every="1d")
    focus = ReportFocus(report)
    assert create_heat_maps(focus, Trend(focus)) == []
    assert create_decomposition_tables(focus, Trend(focus)) == []
    assert "No significant change" in get_header_text(report)


def test_page_of_a_history_lists_the_largest_contributors(tmp_path):
    sales = simulate_sales(Scenario(store_count=60, day_count=3), np.random.default_rng(0))
    size = pl.when(pl.col("store") % 15 == 1).then(100).otherwise(1)
    sales = sales.with_columns(pl.col("y", "p") * size)
    report = sales.regmetrics.report("y", "p", metrics="mape", by="store", time="day", every="1d")
    history = fm.History(tmp_path)
    history.add(report)
    table = get_segment_table(history.report())
    assert {"1", "16", "31", "46"} <= {row[0].text for row in table.rows}
    assert table.rows == get_segment_table(report).rows


def test_markdown_describes_checks_and_keys_in_words(tmp_path):
    frame = create_incident_frame(70).assign(store="store 273", month=lambda rows: rows["ds"])
    frame.loc[0, "p"] = np.nan
    report = frame.regmetrics.report(
        "y",
        "p",
        metrics=["wmape", "pbias"],
        segments=[("state", "store")],
        time="month",
        every="1mo",
        history=tmp_path / "history",
        checks=["pbias drift=24mo", "wmape<=11% by=state,store max_missing=1%"],
    )
    text = render_markdown(report, tmp_path)
    for fragment in ("the previous 24 months", "at most 11%", "state TX, store 273", "Jul 2026"):
        assert fragment in text
    assert not re.search(r"24mo|1mo|=|max\\?_missing|2026-07", text)
    assert render_markdown(fm.read_report(report.write(tmp_path / "report.json")), tmp_path).count(
        "must"
    ) == text.count("must")


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        ("1w", "in the periods from 1 Jun 2026 to 28 Jun 2026"),
        ("1mo", "Jun 2026."),
        ("1q", "Apr 2026 to Jun 2026"),
        ("12h", "1 Jun 2026 00:00 to 28 Jun 2026 00:00"),
    ],
)
def test_page_formats_the_time_span_by_period_length(every, expected):
    report = create_incident_frame().regmetrics.report("y", "p", time="ds", every=every)
    assert f"rows of y, {expected}" in get_header_text(report)


@pytest.mark.parametrize("incident", ["drift", "undefined value", "missing segment"])
def test_heat_map_marks_the_period_of_each_kind_of_failure(incident, tmp_path):
    frame = create_incident_frame(35)
    history = fm.History(tmp_path)
    history.add(frame[frame["ds"] < "2026-06-29"].regmetrics.report("y", "p", **DAILY_OPTIONS))
    run = frame[frame["ds"] == "2026-06-29"]
    if incident == "undefined value":
        run = run.assign(y=[10.0, 0.0])
    elif incident == "missing segment":
        run = run[run["state"] == "CA"]
    report = run.regmetrics.report(
        "y", "p", history=history, checks="wmape drift=28d by=state", **DAILY_OPTIONS
    )
    failed_row, passed_row = get_heat_map(report).rows
    assert failed_row[0].text == "TX"
    assert [cell.outcome for cell in failed_row] == ["failed", *[""] * 28, "failed"]
    assert not any(cell.outcome for cell in passed_row)


def test_segment_table_has_shares_key_order_and_outcomes(backend_interface):
    data = {"y": [1e6, 1e6, 2e6], "p": [1.1e6, 1.1e6, 2.8e6], "w": [1, 3, 2]}
    check = fm.Check("mape", max=0.2, by=fm.bins("y", [1.4e6]))
    report = backend_interface.create_accessor(data).report(
        "y", "p", metrics="mape", weight="w", checks=check
    )
    table = get_segment_table(report)
    assert [[cell.text for cell in row] for row in table.rows] == [
        ["up to 1.4M", "10.0%", "2", "50.0%", "20.0%"],
        ["over 1.4M", "40.0%", "1", "50.0%", "80.0%"],
    ]
    assert [row[1].outcome for row in table.rows] == ["", "failed"]
    assert re.search("p in y over 1.4M: MAPE is 40%.* 20%", get_header_text(report))


def test_segment_table_does_not_treat_a_string_as_a_bin():
    frame = pd.DataFrame({"y": 1, "p": [2, 9], "k (bins)": ["(1, 2]", "(2, 3]"]})
    table = get_segment_table(frame.regmetrics.report("y", "p", metrics="mae", by="k (bins)"))
    assert table.header[0].text == "k (bins)"
    assert [row[0].text for row in table.rows] == ["(2, 3]", "(1, 2]"]


def test_segment_table_keeps_the_order_of_ordered_categories():
    sizes = pd.Categorical(["small", "large"], ["small", "large"], ordered=True)
    frame = pd.DataFrame({"y": 1, "p": [2, 9], "size": sizes})
    table = get_segment_table(frame.regmetrics.report("y", "p", metrics="mae", by="size"))
    assert [row[0].text for row in table.rows] == list(sizes)


def test_page_shows_enough_digits_to_distinguish_a_value_from_its_bound():
    report = pd.DataFrame({"y": [1], "p": 1.20004}).regmetrics.report("y", "p", checks="mape<=20%")
    assert re.search(r"MAPE is 20\.004%.* 20%", get_header_text(report))


@pytest.mark.slow
def test_default_metrics_start_with_rmse_when_most_actuals_are_zero():
    actual = np.random.default_rng(0).poisson(0.1, 500)
    frame = pd.DataFrame({"y": actual, "zero": 0, "rate": 0.1})
    report = frame.regmetrics.report("y", ["zero", "rate"], ci=0.95)
    assert "rate ranks first" in get_header_text(report)
    assert report.findings.best_lead.best == "rate"
    assert get_figure_titles(report.html) == ["Calibration"]
    explicit = frame.regmetrics.report("y", "zero", metrics=["a20", "rmse"])
    assert list(explicit.metrics) == ["a20", "rmse"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({}, None),
        ({"checks": "a20>=0.1"}, "dashed: ±20%"),
        ({"metrics": {"my name": "within(tolerance=0.05)"}}, "dashed: ±5%"),
    ],
)
def test_page_plots_a_tolerance_only_if_one_is_requested(options, expected_text):
    html = create_sample_frame(0, 100).regmetrics.report("y", "p", **options).html
    assert ("Tolerance curve" in html) == (expected_text is not None)
    assert expected_text is None or expected_text in html


@pytest.mark.slow
def test_page_contains_only_the_selected_sections():
    accessor = create_sample_frame(0, 100).regmetrics
    html = accessor.report("y", "p", by="k", sections=["tolerance", "qq"]).html
    assert ParsedPage(html).headings == ["Diagnostics"]
    assert get_figure_titles(html) == ["Tolerance curve", "Normal Q-Q plot"]


@pytest.mark.slow
def test_page_of_a_large_report_is_small_and_states_its_limits(backend_interface, monkeypatch):
    monkeypatch.setattr(shared_scans, "SAMPLE_SIZE", 6000)
    accessor = backend_interface.create_accessor(create_sample_frame(0, 30_000, 3000))
    html = accessor.report("y", "p", metrics="mae", by="k").html
    assert len(html.encode()) < 1e6
    assert "From a random sample of" in html
    assert "15 of 3,000 segments" in html


@pytest.mark.slow
def test_page_with_intervals_shows_findings_and_skipped_tests():
    data = create_sample_frame(0, 4000).with_columns(
        p=pl.when(pl.col("k") == 2).then(pl.col("y") * 3).otherwise("p"),
        k=pl.when(pl.col("t") < 2).then(99).otherwise("k"),
    )
    check = fm.Check("mae", max=0, predicted="p")  # makes p the focus model
    report = data.regmetrics.report("y", ["q", "p"], metrics="mae", by="k", ci=0.95, checks=check)
    text = ParsedPage(report.html).text
    fragments = ["2significantly worse", "k is 2", "is reversed", "No interval: ", "tested: 1 of"]
    assert [fragment for fragment in fragments if fragment not in text] == []


def test_markdown_and_terminal_start_with_the_same_summary(tmp_path):
    frame = create_incident_frame()
    report = frame.regmetrics.report("y", "p", checks="wmape<=0.2 by=ds", **DAILY_OPTIONS)
    verdict, summary, *other_lines = render_terminal(report)
    assert verdict == ("The check failed.", "red")
    assert "40.0%" in summary.text
    assert len(other_lines) <= 22
    markdown_summary = render_markdown(report, tmp_path).splitlines()[2]
    assert markdown_summary.startswith(f"**{verdict.text}** {summary.text}")


def test_terminal_truncates_a_table_to_the_line_width():
    frame = pd.DataFrame({"y": [1.0, 2], "p": 3})
    metrics = {f"a_long_metric_name_{number}": "mae" for number in range(8)}
    lines = render_terminal(frame.regmetrics.report("y", "p", metrics=metrics))
    assert max(len(line.text) for line in lines) <= 100
    assert "truncated" in lines[-1].text


@pytest.mark.slow
@pytest.mark.parametrize("actual", [[], [1.0], [0.0] * 9, [np.nan] * 9, [np.inf, -1, 2] * 3])
@pytest.mark.parametrize("metrics", [["wmape", "r2"], "mean_actual"])
def test_documents_render_for_degenerate_data(actual, metrics, tmp_path):
    frame = pd.DataFrame({"y": actual, "p": actual[::-1], "q": 1.0}, dtype=float)
    times = pd.Timestamp("2026-01-01") + pd.to_timedelta(frame.index // 2, "h")
    frame = frame.assign(state=frame.index % 2, ds=times.where(frame.index != 3))
    options = DAILY_OPTIONS | {"metrics": metrics, "every": "1h"}
    report = frame.regmetrics.report("y", ["p", "q"], **options)
    restored = fm.read_report(report.write(tmp_path / "report.json"))
    texts = [
        ParsedPage(report.html).text,
        ParsedPage(restored.html).text,
        render_markdown(report, tmp_path),
        " ".join(line.text for line in render_terminal(report)),
    ]
    for text in texts:
        assert "row" in text
        assert not re.search(r"\bnan\b", text)
