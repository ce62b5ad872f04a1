"""The command on a hubverse hub, and on other files with a row per quantile."""

import json
from pathlib import Path

import polars as pl
import pytest

from frame_metrics.cli.commands import run_command

HEADER = "reference_date,location,horizon,target_end_date,output_type,output_type_id,value\n"
ORACLE = """location,target_end_date,output_type,output_type_id,oracle_value
01,2026-01-03,quantile,NA,10
01,2026-01-03,sample,NA,10
01,2026-01-03,mean,NA,10
01,2026-01-03,pmf,low,1
01,2025-12-27,quantile,NA,99
"""
TIME_SERIES = """as_of,location,target_end_date,observation
2026-01-05,01,2026-01-03,4
2026-01-12,01,2026-01-03,10
"""


def format_submission(center):
    outputs = [
        ("quantile", 0.25, center - 1),
        ("quantile", 0.5, center),
        ("quantile", 0.75, center + 1),
        ("sample", "s1", center - 1),
        ("sample", "s2", center + 1),
        ("mean", "NA", center),
        ("pmf", "low", 0.3),
    ]
    tasks = ["2026-01-03,01,0,2026-01-03", "2026-01-03,01,1,2026-01-10"]
    return HEADER + "".join(
        f"{task},{kind},{label},{value}\n" for task in tasks for kind, label, value in outputs
    )


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "model-output/README.md": "# Submissions\n",
        "model-output/a-exact/2026-01-03-a-exact.csv": format_submission(10),
        "target-data/oracle-output.csv": ORACLE,
        "target-data/time-series.csv": TIME_SERIES,
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    high = pl.read_csv(
        format_submission(14).encode(),
        try_parse_dates=True,
        schema_overrides={"location": pl.String},
    )
    high.write_parquet("model-output/b-high/2026-01-03-b-high.parquet", mkdir=True)


def read_scores(capsys, *arguments):
    assert run_command(["report", *arguments, "-o", "-"]) == 0
    table = json.loads(capsys.readouterr().out)["table"]
    return [row for row in table if row["metric"] == table[0]["metric"]]


@pytest.mark.parametrize(
    ("arguments", "metric", "expected"),
    [
        (["--actuals", "target-data"], "wis", [1 / 3, 11 / 3]),
        (["--actuals", "target-data/time-series.csv"], "wis", [1 / 3, 11 / 3]),
        (["--actuals", "target-data", "--output-type", "sample"], "sample_crps", [0.5, 3.5]),
        (["--actuals", "target-data", "--output-type", "mean", "-m", "mae"], "mae", [0, 4]),
    ],
)
def test_report_reads_a_hub_by_output_type(capsys, arguments, metric, expected):
    rows = read_scores(capsys, "model-output", *arguments)
    assert [(row["predicted"], row["metric"], row["n"], row["n_missing"]) for row in rows] == [
        ("a-exact", metric, 1, 1),
        ("b-high", metric, 1, 1),
    ]
    assert [row["value"] for row in rows] == pytest.approx(expected)


def test_rank_reads_a_hub(capsys):
    assert run_command(["rank", "model-output", "--actuals", "target-data", "-o", "-"]) == 0
    ranking = json.loads(capsys.readouterr().out)
    assert [row["relative_skill"] for row in ranking] == pytest.approx([11**-0.5, 11**0.5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model-output"], "pass its target data as --actuals"),
        (["model-output", "--actuals", "target-data", "--output-type", "median"], "no row with"),
        (["target-data/time-series.csv", "--output-type", "mean"], "with the column output_type"),
        (["target-data/time-series.csv"], "Missing option '--actual'"),
    ],
)
def test_report_rejects_an_incomplete_hub(capsys, arguments, message):
    assert run_command(["report", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_report_counts_actuals_without_quantile_rows_as_missing(capsys):
    Path("in.csv").write_text("id,run,q,p\n1,a,0.25,1\n1,a,0.5,2\n1,a,0.75,3\n")
    Path("y.csv").write_text("id,y\n1,2\n2,5\n3,6\n")
    columns = ["--actual", "y", "--predicted", "p", "--quantile-level", "q"]
    [row] = read_scores(
        capsys, "in.csv", *columns, "--forecast-unit", "run", "--actuals", "y.csv", "--on", "id"
    )
    assert (row["n"], row["n_missing"], row["value"]) == (1, 2, pytest.approx(1 / 3))
