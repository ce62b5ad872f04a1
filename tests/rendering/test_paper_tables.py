"""Tables for papers: LaTeX that fits, Word documents, overall rows and percentages."""

import re
import subprocess

import docx
import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.rendering.cells import partition_columns
from tests.catalogue import create_sample_frame
from tests.rendering.programs import find_program
from tests.rendering.test_table import MARKUP_LABELS

SIX_METRICS = ["a20", "rmse", "mae", "mape", "bias", "r2"]


def get_texts(table):
    return [[cell.text for cell in row] for row in table.rows]


def create_price_frame(scale):
    generator = np.random.default_rng(0)
    actual = scale * generator.uniform(1, 3, 300)
    models = {name: actual * generator.normal(0.98, 0.2, 300) for name in ("p", "q")}
    region = np.where(np.arange(300) < 150, "North West Mountains", "South")
    return pd.DataFrame({"y": actual, **models, "region": region, "fold": np.arange(300) % 5})


def list_latex_tables():
    long_names = {"gradient_boosting_with_monotone_constraints_v2": "p", "Random forest": "q"}
    long_titles = [
        "explained_variance",
        "d2_absolute_error",
        "max_error",
        "pbias",
        "pearson",
        "mse",
    ]
    option_sets = [{}, {"ci": 0.95}, {"over": "fold", "ranks": True}]
    option_sets.append({"ci": 0.95, "by": "region", "ranks": True, "overall": True})
    for scale in (1, 1e3, 1e6):
        accessor = create_price_frame(scale).regmetrics
        for options in option_sets:
            yield accessor.table("y", ["p", "q"], metrics=SIX_METRICS, **options)
        yield accessor.table("y", long_names, metrics=long_titles, by="region")
    frame = pd.DataFrame({"y": 1.0, "a_b": np.arange(6.0), "<i>": 2, "k_%": MARKUP_LABELS})
    models = {"a_b": "a_b", fm.Latex(r"[1] Ridge, $\alpha_1$"): "<i>"}
    yield frame.regmetrics.table("y", models, metrics={"R&D": "bias", "r2": "r2"}, by="k_%")


@pytest.mark.slow
def test_to_latex_compiles_and_fits_the_text_width(tmp_path):
    pdflatex = find_program("pdflatex")
    body = []
    for index, table in enumerate(list_latex_tables()):
        body += [table.to_latex(caption="5% of R&D", label=f"tab:a_{index}"), table.to_latex()]
        body += [rf"\begin{{minipage}}{{250pt}}\indent{table.to_latex(width=250)}\end{{minipage}}"]
        body += [r"\clearpage"]
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    document = "\n\n".join([preamble, *body, r"\end{document}"])
    (tmp_path / "paper.tex").write_text(
        document.replace(r"\begin{minipage}", r"\noindent\begin{minipage}")
    )
    command = [pdflatex, "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout
    assert re.findall(r"Overfull \\hbox.*", process.stdout) == []


def test_to_latex_keeps_every_value_and_label_in_a_split_table():
    table = create_price_frame(1e6).regmetrics.table("y", "p", metrics=SIX_METRICS, ci=0.9)
    latex = table.to_latex(width=200)
    assert latex.count(r"\begin{tabular}") == latex.count("\np & ") > 1
    for cell in table.rows[0][2:4]:
        assert latex.count(cell.text) == latex.count(cell.suffix[1:-1]) == 1


def test_to_latex_puts_the_note_below_the_table():
    latex = create_price_frame(1).regmetrics.table("y", ["p", "q"]).to_latex(caption="Errors")
    assert r"\caption{Errors}" in latex
    assert latex.index("Bold marks") > latex.rindex(r"\end{tabular}")


@pytest.mark.parametrize("width", [0.5, "8cm", float("nan")])
def test_to_latex_rejects_an_invalid_width(width):
    with pytest.raises(ValueError, match="width must be a number of points"):
        create_price_frame(1).regmetrics.table("y", "p").to_latex(width=width)


def test_latex_labels_are_unescaped_only_in_latex(in_memory):
    accessor = in_memory.create_accessor({"y": [1.0, 2], "p": [2.0, 2], "q": [0.0, 4]})
    models = {fm.Latex(r"$\ell_1$", "Lasso"): "p", "$x_1$": "q"}
    table = accessor.table("y", models, metrics={fm.Latex("$E_1$"): "mae"})
    latex = table.to_latex(caption=fm.Latex(r"As in \cite{a}"))
    assert all(code in latex for code in (r"$\ell_1$", "$E_1$", r"\cite{a}", r"\$x\_1\$"))
    assert "| Lasso |" in table.to_markdown()
    assert r"\$E\_1\$" in accessor.table("y", "p", metrics={"$E_1$": "mae"}).to_latex()


def test_partition_columns_balances_blocks_and_repeats_labels():
    assert partition_columns([2, 1, 1, 1, 1, 1, 1], 1, 7) == [[0, 1, 2, 3], [0, 4, 5, 6]]
    assert partition_columns([2, 9, 1], 1, 7) == [[0, 1], [0, 2]]
    assert partition_columns([2], 1, 1) == [[0]]


def test_to_docx_writes_a_table_with_its_caption_and_note(tmp_path):
    frame = pd.DataFrame({"y": 1.0, "p": 2.0, "q": 4.0, "k": ["<w:p/>&", "\x1b"]})
    table = frame.regmetrics.table("y", ["p", "q"], metrics="mae", by="k", ranks=True)
    document = docx.Document(table.to_docx(tmp_path / "table.docx", caption="R&D"))
    [word_table] = document.tables
    rows = [[cell.text for cell in row.cells] for row in word_table.rows]
    assert rows[0] == ["k", "Model", "n", "MAE"]
    assert rows[3:] == [["<w:p/>&", "p", "1", "1.00 (1)"], ["", "q", "1", "3.00 (2)"]]
    bold = [[run.bold for run in word_table.cell(row, 3).paragraphs[0].runs] for row in (3, 4)]
    assert bold == [[True, None], [None, None]]
    assert [paragraph.text for paragraph in document.paragraphs] == ["R&D", table.note]


def test_to_html_ignores_the_display_limits_of_pandas():
    table = create_sample_frame(0, 200).regmetrics.table("y", ["p", "q"], by="t")
    with pd.option_context("styler.render.max_elements", 4, "display.max_rows", 2):
        assert table.to_html().count("<tr") == 401
        assert table.to_latex().count(" q & ") >= 200


@pytest.mark.parametrize("options", [{}, {"ci": 0.9}, {"over": "fold"}, {"weight": "w"}])
@pytest.mark.parametrize("models", [["p"], ["p", "q"], ["p", "q", "partial"]])
def test_table_overall_rows_equal_the_table_without_by(models, options):
    frame = create_sample_frame(0, 300, 3).with_columns(
        fold=pl.col("t") // 60, partial=pl.when(pl.col("t") % 7 > 0).then(pl.col("p") + 1)
    )
    arguments = {"metrics": ["mae", "r2"], "digits": 4, "ranks": True, **options}
    table = frame.regmetrics.table("y", models, by="k", overall=True, **arguments)
    by_segment = frame.regmetrics.table("y", models, by="k", **arguments)
    expected = frame.regmetrics.table("y", models, **arguments)
    start = len(by_segment.rows)
    assert table.rows[:start] == by_segment.rows
    assert [row[-2:] for row in table.rows[start:]] == [row[-2:] for row in expected.rows]
    assert table.rows[start][0].text == "Overall"
    assert table.rules[-1] == start


def test_table_percent_overrides_the_unit_of_a_metric():
    accessor = pd.DataFrame({"y": [10.0, 20], "p": [11.0, 25]}).regmetrics
    table = accessor.table("y", "p", metrics=["r2", "a20"], percent="r2")
    assert get_texts(table) == [["p", "48.0%", "50.0%"]]
    table = accessor.table("y", "p", metrics=["r2", "a20"], percent={"a20": False})
    assert get_texts(table) == [["p", "0.480", "0.500"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"percent": "rmes"}, "did you mean 'rmse'"), ({"overall": True}, "overall=True requires by")],
)
def test_table_rejects_invalid_overall_and_percent(options, message):
    with pytest.raises(ValueError, match=message):
        create_sample_frame(0, 20).regmetrics.table("y", "p", **options)
