"""The command as a pipeline's gate: exit codes, JSON on standard output, and custom metrics."""

import json
from pathlib import Path

import polars as pl
import pytest

from frame_metrics.cli.commands import run_command
from frame_metrics.metrics.registry import definitions
from tests.checks.helpers import SMALL_DATA

COMMAND = ["report", "in.csv", "--actual", "y", "--predicted", "q", "-m", "mae"]


@pytest.fixture(autouse=True)
def input_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame(SMALL_DATA).write_csv("in.csv")


def test_report_prints_only_json_to_standard_output(capsys):
    assert run_command([*COMMAND, "--check", "mae<=1", "-o", "-", "-o", "checks.xml"]) == 1
    output = capsys.readouterr()
    assert json.loads(output.out)["table"][0]["value"] == 9.6
    assert "FAILED" in output.err
    assert sorted(path.name for path in Path().iterdir()) == ["checks.xml", "in.csv"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--weight", "absent", "-o", "checks.xml"],
        ["--unknown-flag", "--output=checks.xml"],
        ["--seed", "text", "-o", "checks.xml"],
        ["--config", "job.toml"],
    ],
)
def test_report_removes_earlier_junit_file_after_invalid_input(arguments):
    Path("job.toml").write_text("checks = ['mae<']\noutputs = ['checks.xml']")
    assert run_command([*COMMAND, "--check", "mae<=99", "-o", "checks.xml"]) == 0
    assert run_command([*COMMAND, *arguments]) == 2
    assert not Path("checks.xml").exists()


def test_report_keeps_other_xml_file_after_invalid_input():
    Path("pom.xml").write_text("<project/>")
    assert run_command([*COMMAND, "--weight", "absent", "-o", "pom.xml"]) == 2
    assert Path("pom.xml").exists()


def test_report_exits_with_zero_after_warning(capsys):
    assert run_command([*COMMAND, "--check", "mae<=1 severity=warn"]) == 0
    assert "warned  mae <= 1" in capsys.readouterr().out


def test_report_checks_metric_from_metrics_file(capsys):
    Path("custom.py").write_text(
        "import frame_metrics as fm\n"
        "@fm.metric(direction='lower', best=0)\n"
        "def overshoot(cost: float = 1):\n"
        "    return fm.formula.mean(cost * fm.formula.maximum(fm.formula.error, 0))\n"
    )
    Path("job.toml").write_text("checks = ['overshoot(cost=2)<=19']")
    try:
        assert run_command([*COMMAND, "--config", "job.toml", "--metrics-file", "custom.py"]) == 1
    finally:
        definitions.pop("overshoot")
    assert "overshoot(cost=2) is 19.2" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["1 / 0", "raise SystemExit(0)", "def"])
def test_report_exits_with_two_if_metrics_file_raises(source, capsys):
    Path("custom.py").write_text(source)
    assert run_command([*COMMAND, "--metrics-file", "custom.py"]) == 2
    assert "custom.py" in capsys.readouterr().err


def test_report_does_not_run_metrics_file_named_in_config(capsys):
    Path("custom.py").write_text("open('executed', 'w').close()")
    Path("job.toml").write_text("metrics_file = 'custom.py'")
    assert run_command([*COMMAND, "--config", "job.toml"]) == 2
    assert "command line" in capsys.readouterr().err
    assert not Path("executed").exists()
