import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import frame_metrics as fm
from frame_metrics.cli.commands import run_command

PREDICTIONS = "rows.csv --actual y --predicted a --predicted =b"


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    y = generator.normal(50, 5, 120)
    errors = generator.normal(size=(3, 120)) * [[1], [1.1], [4]]
    frame = pd.DataFrame(dict(zip(["a", "=b", "naive"], y + errors, strict=True)))
    frame = frame.assign(y=y, k=np.arange(120) % 2, store=np.arange(120) // 15)
    frame.to_csv("rows.csv", index=False)
    return frame


def run_rank(command_line):
    return run_command(["rank", *shlex.split(command_line)])


def test_rank_writes_the_table_of_rank_models(frame, capsys):
    outputs = "-o out.parquet -o out.csv -o out.md -o out.html -o out.tex -o out.json"
    assert run_rank(f"{PREDICTIONS} --baseline naive -m mae --by k --cluster store {outputs}") == 0
    expected = frame.regmetrics.rank_models(
        "y", ["a", "=b"], baseline="naive", metric="mae", by="k", cluster="store"
    )
    table = pd.read_parquet("out.parquet").astype({"k": int})  # keys are read as labels
    pd.testing.assert_frame_equal(table, expected, check_dtype=False)
    assert set(pd.read_csv("out.csv")["predicted"]) == {"a", "'=b", "naive"}
    assert "**a**" in Path("out.md").read_text("utf-8")
    printed = capsys.readouterr().out
    assert "*a" in printed
    assert "*naive" not in printed


def test_rank_reads_scores_and_prints_json(frame, capsys):
    scores = frame.regmetrics.evaluate("y", ["a", "naive"], metrics="r2", by="store")
    scores.to_csv("scores.csv", index=False)
    options = "--model predicted --task store --direction higher --best 1 --ratio-bounds 0.1 10"
    assert run_rank(f"scores.csv --score r2 {options} --no-ci -o -") == 0
    expected = fm.rank_scores(
        scores,
        score="r2",
        model="predicted",
        task="store",
        direction="higher",
        best=1,
        ratio_bounds=(0.1, 10),
        ci=None,
    )
    table = pd.DataFrame(json.loads(capsys.readouterr().out))
    pd.testing.assert_frame_equal(table, expected, check_dtype=False)


@pytest.mark.usefixtures("frame")
@pytest.mark.parametrize(
    ("command_line", "fragment"),
    [
        ("rows.csv --actual y", "--predicted"),
        (f"{PREDICTIONS} --direction higher", "--score"),
        ("rows.csv --score a --weight y", "--weight"),
        (f"{PREDICTIONS} -o rows.csv", "also an input"),
        (f"{PREDICTIONS} -o out.xml", ".xml"),
        (f"{PREDICTIONS} --check mae<=1", "--check"),
    ],
)
def test_rank_rejects_invalid_options(command_line, fragment, capsys):
    assert run_rank(command_line) == 2
    assert fragment in capsys.readouterr().err
