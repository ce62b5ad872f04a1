"""The examples in the manual run, its links resolve, and generated files are current."""

import doctest
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from frame_metrics.cli.commands import run_command
from frame_metrics.metrics.registry import definitions
from tests.catalogue import ALL_METRICS

ROOT = Path(__file__).parents[1]
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if path.name != "metrics.md"
]


def run_examples(text, name, namespace):
    test = doctest.DocTestParser().get_doctest(text, namespace, name, name, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    with pd.option_context("display.width", 120, "display.max_columns", 20):
        result = doctest.DocTestRunner(optionflags=flags).run(test)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("name", [*ALL_METRICS, "sample_crps"])
def test_metric_docstring_has_all_fields_and_a_passing_example(name):
    doc = definitions[name].__doc__
    headings = re.findall(r"^(\w+): ", doc, re.MULTILINE)
    assert headings == ["Range", "Best", "Formula", "Undefined", "Strength", "Limit", "Use"]
    run_examples(doc, name, {"pd": pd})


def find_examples(page):
    return re.findall(r"```pycon\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=lambda page: page.name)
def test_page_examples_produce_documented_output(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs/examples", tmp_path / "docs/examples")
    monkeypatch.chdir(tmp_path)
    run_examples("\n".join(find_examples(page)), page.name, {"__name__": "example"})


def find_anchors(page):
    """Return the anchors that GitHub generates for a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_page_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8"))
    for relative_path, anchor in links:
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        if anchor:
            assert anchor in find_anchors(target), f"{relative_path}#{anchor}"


@pytest.mark.slow
def test_readme_command_writes_report(tmp_path):
    config = ROOT / "docs/examples/diamonds.toml"
    page = tmp_path / "report.html"
    assert run_command(["report", "--config", str(config), "-o", str(page)]) == 0
    assert "94.6%" in page.read_text(encoding="utf-8")


@pytest.mark.slow
def test_generated_files_are_current():
    from tests.generate import GENERATED

    for path, generate in GENERATED.items():
        assert (ROOT / path).read_text(encoding="utf-8") == generate(), (
            "run python -m tests.generate"
        )


@pytest.mark.slow
def test_stubs_give_mypy_the_result_types(tmp_path):
    pytest.importorskip("mypy")
    program = """
from typing import assert_type
import pandas as pd, polars as pl, frame_metrics as fm
scores = fm.regmetrics(pl.DataFrame())
assert_type(scores.a20("y", "p", weight="w"), float)
assert_type(scores.within("y", ["p"], tolerance=0.1, by="k"), pl.DataFrame)
assert_type(fm.regmetrics(pd.DataFrame()).mae("y", "p", by="k"), "pd.Series[float]")
assert_type(fm.regmetrics(pl.LazyFrame()).evaluate("y", "p"), pl.LazyFrame)
assert_type(fm.regmetrics(pl.col("y")).rmse("p"), pl.Expr)
assert_type(scores.a20(pl.col("y") * 2, [1.0, 2.0], weight=pl.Series([1, 2])), float)
assert_type(fm.metrics.within([1.0], [2.0], tolerance=0.1, weight=[1]), float)
assert_type(fm.metrics.within(tolerance=0.1), fm.Metric)
assert_type(fm.evaluate([1.0], {"a": [2.0]}, metrics=[fm.metrics.a20], ci=0.9), pd.DataFrame)
assert_type(fm.regmetrics(pl.Series([1.0])).r2([2.0]), float)
fm.metrics.mae([1.0], [2.0], wieght=[1])  # type: ignore[call-overload]
scores.mae("y", "p", wieght="w")  # type: ignore[call-overload]
"""
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert process.returncode == 0, process.stdout.decode()
