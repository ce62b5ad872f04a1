"""`df.regmetrics.table`: its values, its ranks and its output formats."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.metrics.registry import resolve_metric
from frame_metrics.rendering.escaping import FIGURE_SPACE
from frame_metrics.rendering.metric_text import format_metric_title
from frame_metrics.rendering.numbers import NumberFormat
from frame_metrics.rendering.table import BestMarkerNote, Cell, Table
from tests.catalogue import create_sample_frame
from tests.report.helpers import ParsedPage

MARKUP_LABELS = [
    "[a]",
    "*b",
    r"\input{x} 50% & $a_b^c$ #~",
    "<script>|</script>",
    "a--b",
    "\x1b[31m",
]


@pytest.fixture
def markup_table():
    frame = pd.DataFrame({"y": 1.0, "a_b": np.arange(6.0), "<i>": 2, "k_%": MARKUP_LABELS})
    metrics = {"R&D": "bias", "r2": "r2"}
    return frame.regmetrics.table("y", ["a_b", "<i>"], metrics=metrics, by="k_%")


def get_best_columns(table):
    return [[index for index, cell in enumerate(row) if cell.is_best] for row in table.rows]


def test_table_formats_columns_and_marks_the_best_by_direction(backend_interface):
    data = {"y": [10.0] * 4, "low": [8, 8, 9, 9], "high": [11, 11, 14, 14], "k": list("aabb")}
    table = backend_interface.create_accessor(data).table(
        "y", ["low", "high"], metrics=["a10", "mae", "bias", "mean_actual"], by="k"
    )
    assert table.to_markdown().splitlines() == [
        "| k | Model | n | A10 | MAE | Bias | Mean actual |",
        "| :-- | :-- | --: | --: | --: | --: | --: |",
        "| a | low | 2 | 0.0% | 2.00 | −2.00 | 10.0 |",
        "|  | high | 2 | **100.0%** | **1.00** | **1.00** | 10.0 |",
        "| b | low | 2 | **100.0%** | **1.00** | **−1.00** | 10.0 |",
        "|  | high | 2 | 0.0% | 4.00 | 4.00 | 10.0 |",
        "",
        "Bold marks the best.",
    ]


def test_table_over_folds_gives_the_mean_and_sample_standard_deviation(backend_interface):
    data = create_sample_frame(0, 600).with_columns(
        fold=pl.col("t") % 3, half=pl.format("h{}", pl.col("t") // 300)
    )
    table = backend_interface.create_accessor(data).table(
        "y", ["p", "q"], metrics="rmse", by="half", over="fold", digits=5
    )
    folds = data.to_pandas().regmetrics.rmse("y", ["p", "q"], by=["half", "fold"]).groupby("half")
    statistics = zip(folds.mean().to_numpy().flat, folds.std().to_numpy().flat, strict=True)
    expected = [(f"{mean:.5f}", f"± {std:.5f}") for mean, std in statistics]
    cells = [row[-1] for row in table.rows]
    assert [(cell.text, cell.suffix.replace(FIGURE_SPACE, "")) for cell in cells] == expected
    assert len({len(cell.suffix) for cell in cells}) == 1


@pytest.mark.parametrize("over", [None, "k"])
def test_table_intervals_match_evaluate(over):
    data = create_sample_frame(0, 600, 8)
    table = data.regmetrics.table("y", "p", metrics="mae", ci=0.9, over=over, digits=4)
    expected = data.regmetrics.evaluate(
        "y", "p", metrics="mae", ci=0.9, average_over=over, folds=over
    )
    low, high = expected.select("mae_low", "mae_high").row(0)
    assert table.rows[0][1].suffix == f"[{low:.4f}, {high:.4f}]"
    assert "90% confidence" in table.note


def test_table_ranks_models_on_shared_rows():
    data = pl.DataFrame(
        {"y": [10.0] * 4, "partial": [12, 12, None, None], "full": [11, 11, 30, 30]}
    )
    table = data.regmetrics.table("y", ["partial", "full"], metrics="mae")
    assert get_best_columns(table) == [[], [2]]
    assert "on the 2 rows" in table.note
    different_actuals = data.regmetrics.table(["y", "partial"], ["partial", "full"], metrics="mae")
    assert get_best_columns(different_actuals) == [[], []]


def test_table_ranks_totals_on_shared_rows():
    data = pl.DataFrame({"y": 10.0, "partial": [12, 12, None], "full": [11, 11, 30], "k": 1})
    table = data.regmetrics.table("y", ["partial", "full"], metrics="mae", sum_to="k")
    assert [row[-1] for row in table.rows] == [Cell("4.00"), Cell("2.00", is_best=True)]


def test_table_gives_ties_one_rank_and_ranks_undefined_last():
    data = pd.DataFrame({"y": [1.0, 2, 3], "a": [2, 3, 4], "b": [0, 1, 2], "flat": 9})
    table = data.regmetrics.table("y", ["a", "b", "flat"], metrics=["mae", "pearson"], ranks=True)
    assert [row[1].suffix for row in table.rows] == ["(1)", "(1)", "(3)"]
    assert [row[-1].text for row in table.rows] == ["1.50", "1.50", "3.00"]
    assert table.rows[2][2] == Cell("undefined")


def test_table_escapes_markup_in_every_format(markup_table, tmp_path):
    markup_table.to_html(tmp_path / "table.html")
    page = ParsedPage((tmp_path / "table.html").read_text("ascii"))
    assert not {"script", "i"} & page.tags
    assert all(label in page.text for label in (*MARKUP_LABELS[:5], "R&D", "R²"))
    markdown = markup_table.to_markdown()
    assert not any(markup in markdown for markup in ("<script>", ">|<", "\x1b", " *b"))
    latex = markup_table.to_latex()
    assert all(escaped in latex for escaped in (r"k\_\%", "{[}a{]}", r"\textbackslash{}input"))
    assert "\x1b" not in repr(markup_table)


def test_table_renders_one_cell_in_each_format():
    cell = Cell("1", suffix="± 2", subtext="0 to 3", is_best=True, outcome="failed")
    notes = ["Bold marks in user text.", BestMarkerNote("the best")]
    table = Table([Cell("k"), Cell("v")], [[Cell("a"), cell]], notes=notes)
    assert "| a | **1** ± 2 (0 to 3) FAILED |" in table.to_markdown()
    assert r"a & \textbf{1} $\pm$ 2 (0 to 3) FAILED" in table.to_latex()
    assert '<td class="failed"><b>1</b> &#177; 2<small>0 to 3</small></td>' in table.to_html()
    assert repr(table).splitlines()[1:] == [
        "a  *1 ± 2",
        "Bold marks in user text. * marks the best.",
    ]


@pytest.mark.parametrize(
    ("metric", "values", "expected"),
    [
        ("rmse", [651.04, 1234.5678], ["651", "1,235"]),
        ("rmse", [0.012345, 0.5], ["0.0123", "0.5000"]),
        ("rmse", [1.234e-7, 0], ["1.23e-07", "0.00e+00"]),
        ("r2", [0.99996, 0.9], ["0.99996", "0.90000"]),
        ("a20", [0.9996, 1], ["99.96%", "100.00%"]),
        ("bias", [-1e-9, 20, 30], ["0.0", "20.0", "30.0"]),
        ("mape", [np.inf, np.nan], ["infinite", "undefined"]),
    ],
)
def test_number_format_selects_decimals_for_a_column(metric, values, expected):
    number_format = NumberFormat.from_values(resolve_metric(metric), values)
    assert list(map(number_format.format_value, values)) == expected


@pytest.mark.parametrize(
    ("specification", "name", "expected"),
    [
        ("adjusted_r2(n_features=3)", None, "Adjusted R² (n features 3)"),
        ("smape", None, "sMAPE"),
        ("d2_tweedie(power=1)", None, "D² Tweedie (power 1)"),
        ("max_error", None, "Max error"),
        ("mae", "my_error", "my_error"),
    ],
)
def test_format_metric_title_formats_only_built_in_names(specification, name, expected):
    metric = resolve_metric(specification)
    assert format_metric_title(name or metric.name, metric) == expected


def test_table_formats_bins_in_words():
    data = pl.DataFrame({"y": [1e3, 1e6, 2e6], "p": 1})
    table = data.regmetrics.table("y", "p", metrics="mae", by=fm.bins("y", [2500, 1.4e6]))
    assert [row[0].text for row in table.rows] == ["up to 2,500", "2,500 to 1.4M", "over 1.4M"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"digits": {"rmes": 1}}, "did you mean 'rmse'"),
        ({"digits": -1}, "0 to 15"),
        ({"over": "k", "average_over": "k"}, "average_over"),
        ({"by": "t"}, "more than 1,000 segments"),
    ],
)
def test_table_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        create_sample_frame(0, 1200).regmetrics.table("y", "p", **options)


def test_table_of_an_empty_frame_has_only_a_header():
    frame = create_sample_frame(0, 10).head(0)
    table = frame.regmetrics.table("y", ["p", "q"], by="k", over="t", ranks=True)
    assert table.rows == []
    assert all("RMSE" in text for text in (table.to_latex(), table.to_html(), repr(table)))
