import csv
import shlex
from pathlib import Path

import pytest

from frame_metrics.cli.commands import run_command
from frame_metrics.io import dataset, files, spool

DEFAULT_OPTIONS = {"--actual": "y", "--predicted": "p", "-m": "mae"}


@pytest.fixture
def run_report(tmp_path, monkeypatch, capsys):
    """Write `contents` by file name in an empty directory, and run `frame-metrics report`.

    The function returns the values by segment or, for exit code 2, the one-line error message.
    """
    monkeypatch.chdir(tmp_path)

    def run(command_line, contents=None):
        for name, content in (contents or {}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        arguments = shlex.split(command_line)
        for option, default in DEFAULT_OPTIONS.items():
            if option not in arguments:
                arguments += [option, default]
        exit_code = run_command(["report", *arguments, "-o", "scores.csv"])
        stderr = capsys.readouterr().err
        if exit_code == 2:
            [message] = stderr.splitlines()
            return message
        assert exit_code == 0, stderr
        with Path("scores.csv").open(encoding="utf-8-sig", newline="") as table:
            return {row["segment"]: float(row["value"] or "nan") for row in csv.DictReader(table)}

    return run


@pytest.fixture(params=["in memory", pytest.param("streamed", marks=pytest.mark.slow)])
def input_size(request, monkeypatch):
    """Also run as for a large input: in many blocks, through a temporary file, as a LazyFrame."""
    if request.param == "streamed":
        monkeypatch.setattr(files, "BLOCK_SIZE", 200)
        monkeypatch.setattr(spool, "MAX_BYTES_IN_MEMORY", 1)
        monkeypatch.setattr(dataset, "MAX_CELLS_IN_MEMORY", 0)
