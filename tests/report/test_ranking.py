"""Tables, findings, the page and the plot agree with `rank_models`."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import frame_metrics as fm
from frame_metrics.inference.comparison import adjust_p_values
from frame_metrics.rendering.segment_tables import create_model_tables
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.summary import summarize_report
from frame_metrics.report.trend import Trend

MODELS = ["skipper", "sharp", "rival", "blunt"]


def create_frame(*, has_equal_coverage=False):
    """`skipper` has twice the error of `sharp` and `rival`, and omits the largest store."""
    generator = np.random.default_rng(1)
    store = np.arange(600) % 3
    scale = np.where(store == 2, 1 if has_equal_coverage else 300, 1)
    errors = generator.normal(size=(4, 600)) * scale * np.array([[2], [1], [1], [4]])
    frame = pd.DataFrame(dict(zip(MODELS, errors, strict=True))).assign(y=0.0, store=store)
    if not has_equal_coverage:
        frame.loc[store == 2, "skipper"] = np.nan
    return frame


def get_marked_cells(table):
    titles = [cell.text for cell in table.header]
    return {
        (row[0].text, title)
        for row in table.rows
        for title, cell in zip(titles, row, strict=True)
        if cell.is_best
    }


def test_table_marks_the_model_confidence_set():
    table = create_frame(has_equal_coverage=True).regmetrics.table(
        "y", MODELS, metrics="mae", ci=0.95
    )
    assert get_marked_cells(table) == {("sharp", "MAE"), ("rival", "MAE")}
    assert "95% model confidence set" in table.note


def test_table_marks_relative_skill_if_the_rows_differ():
    accessor = create_frame().regmetrics
    best = accessor.rank_models("y", MODELS, metric="mae").iloc[0]
    table = accessor.table("y", MODELS, metrics="mae", ranks=True)
    assert get_marked_cells(table) == {(best["predicted"], "Relative MAE")}
    *_, value, relative = table.rows[MODELS.index(best["predicted"])]
    assert (value.suffix, relative.suffix) == ("", "(1)")
    assert relative.text == f"{best['relative_skill']:.3f}"


def test_table_shows_two_models_on_their_shared_rows():
    frame = create_frame()
    options = {"metrics": "mae", "ci": 0.9}
    table = frame.regmetrics.table("y", MODELS[:2], **options)
    expected = frame.dropna().regmetrics.table("y", MODELS[:2], **options)
    assert [row[-1] for row in table.rows] == [row[-1] for row in expected.rows]


@pytest.mark.parametrize("has_equal_coverage", [True, False])
def test_report_agrees_with_rank_models_also_after_json(has_equal_coverage, tmp_path):
    accessor = create_frame(has_equal_coverage=has_equal_coverage).regmetrics
    expected = accessor.rank_models("y", MODELS, metric="mae")
    members = expected["predicted"][expected["in_mcs"]].tolist()
    assert sorted(members) == ["rival", "sharp"]
    original = accessor.report("y", MODELS, metrics="mae", by="store", ci=0.95)
    original.write(tmp_path / "report.json")
    for report in (original, fm.read_report(tmp_path / "report.json")):
        lead = report.findings.best_lead
        assert ([lead.best, lead.rival], lead.is_real) == (members, False)
        focus = ReportFocus(report)
        statement, *_ = summarize_report(focus, Trend(focus))
        assert (statement.model, list(statement.confidence_set)) == (members[0], members)
        [table] = create_model_tables(focus)
        title = "MAE" if has_equal_coverage else "Relative MAE"
        assert get_marked_cells(table) == {(model, title) for model in members}
        assert sum(focus.count_segment_wins(report.scores[1])) == 3
        assert "model confidence set" in report.html


def test_adjust_p_values_is_holms_procedure():
    adjusted = adjust_p_values(np.array([0.04, np.nan, 0.01, 0.03, 0.9]))
    assert adjusted == pytest.approx([0.09, np.nan, 0.04, 0.09, 0.9], nan_ok=True)


def test_compare_verdict_follows_the_adjusted_p_value():
    table = create_frame().regmetrics.compare("y", MODELS, metrics="mae")
    assert ((table["adjusted_p_value"] <= 0.05) == (table["verdict"] != "unclear")).all()
    assert table["adjusted_p_value"].tolist() == adjust_p_values(table["p_value"].values).tolist()


@pytest.mark.parametrize(
    ("has_equal_coverage", "task", "column"),
    [(True, None, "value"), (False, None, "relative_skill"), (True, "fold", "mean_rank")],
)
def test_plot_ranking_draws_the_quantity_that_ranks(has_equal_coverage, task, column):
    accessor = (
        create_frame(has_equal_coverage=has_equal_coverage)
        .assign(fold=np.arange(600) // 50)
        .regmetrics
    )
    expected = accessor.rank_models("y", MODELS, task=task).sort_values(column)
    ax = accessor.plot.ranking("y", MODELS, task=task, ax=Figure().add_subplot())
    assert [label.get_text() for label in ax.get_yticklabels()] == expected["predicted"].tolist()
    members, excluded = (line.get_xdata() for line in ax.lines)
    assert members == pytest.approx(expected[column][expected["in_mcs"]].values)
    assert excluded == pytest.approx(expected[column][~expected["in_mcs"]].values)
    assert len(ax.patches) == (task is not None)
    intervals = [segment for segment in ax.collections[0].get_segments() if len(segment)]
    assert len(intervals) == (4 if column == "value" else 0)
