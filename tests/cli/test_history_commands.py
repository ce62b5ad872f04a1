"""`report --shard`, and the subcommands of `history`."""

import shlex
from pathlib import Path

import pytest

import frame_metrics as fm
from frame_metrics.cli.commands import ExitCode, run_command


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(arguments):
    return run_command(shlex.split(arguments))


def add_rows(prediction, options="--history runs"):
    rows = [f"2026-03-0{day},{store},10,{prediction}\n" for day in (1, 2) for store in (1, 2)]
    Path("rows.csv").write_text("day,store,y,p\n" + "".join(rows))
    columns = "--actual y --predicted p --by store --time day"
    return run(f"report rows.csv {columns} -m mae --every 1d {options}")


def test_restore_command_undoes_rerun_of_a_shard(capsys):
    for shard, prediction in (("eu", 11), ("us", 13), ("eu", 19)):
        assert add_rows(prediction, f"--history runs --shard {shard}") == ExitCode.PASSED
    capsys.readouterr()
    assert run("history versions runs") == ExitCode.PASSED
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["2026-03-01", "1", "eu"]
    assert run("history restore runs 2026-03-01 --shard eu") == ExitCode.PASSED
    assert fm.History("runs").evaluate(every="1d")["mae"].tolist() == [2, 6]


def test_history_commands_acknowledge_rename_and_prune(capsys):
    add_rows(11)
    for arguments in (
        "acknowledge runs 2026-03-02 --segment store=2 -m mae --new-level --note refit",
        "rename runs --column store=shop --model p=forecast --segment store 2 7",
        "prune runs --keep 1d",
        "acknowledgements runs",
    ):
        assert run(f"history {arguments}") == ExitCode.PASSED
    assert capsys.readouterr().out.split()[-4:] == ["shop=7", "mae", "True", "refit"]
    history = fm.History("runs")
    result = history.evaluate(by="shop")[["shop", "predicted", "n"]]
    assert result.to_numpy().tolist() == [["1", "forecast", 1], ["7", "forecast", 1]]
    assert run("history unacknowledge runs 2026-03-02") == ExitCode.PASSED
    assert history.list_acknowledgements().empty


@pytest.mark.parametrize(
    "arguments",
    ["prune absent --keep 1d", "prune runs", "rename runs --model p", "restore runs 2026-03-01"],
)
def test_history_commands_reject_invalid_arguments(arguments):
    add_rows(11)
    assert run(f"history {arguments}") == ExitCode.INVALID_INPUT


@pytest.mark.parametrize("options", ["--shard eu", "--history unmounted/runs"])
def test_report_command_rejects_invalid_history_options(options):
    assert add_rows(11, options) == ExitCode.INVALID_INPUT
