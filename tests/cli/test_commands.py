"""Exit codes, console output, the configuration file and the modules that a run loads."""

import os
import subprocess
import sys
import time

import polars as pl
import pytest

from frame_metrics.cli import console
from frame_metrics.cli.commands import root_command, run_command

CONTENT = "y,p,k,date\n1000.5,1002,NA,2024-01-13\n20,,007,2024-02-01\n30,31.5,007,2024-02-02\n"
COLUMN_OPTIONS = ["--actual", "y", "--predicted", "p", "--by", "k"]
OPTIONS = [*COLUMN_OPTIONS, "--time", "date", "--every", "1mo", "-m", "mae"]
PASSING_CHECK = "mae<=2 max_missing=50%"
FAILING_CHECK = "mae<=1"


@pytest.fixture
def input_path(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text(CONTENT)
    return path


def run_in_subprocess(input_path, *options, setup="", stdout=subprocess.PIPE):
    program = f"from frame_metrics.cli.commands import main\n{setup}\nmain()"
    arguments = [sys.executable, "-c", program, "report", input_path, *OPTIONS, *options]
    return subprocess.run(arguments, stdout=stdout, stderr=subprocess.PIPE, text=True)


def test_report_exits_with_0_if_checks_pass(input_path):
    assert run_command(["report", str(input_path), *OPTIONS, "--check", PASSING_CHECK]) == 0


def test_report_exits_with_1_and_writes_outputs_if_check_fails(input_path, tmp_path, capsys):
    output_path = tmp_path / "out.csv"
    options = [*OPTIONS, "--check", FAILING_CHECK, "-o", str(output_path)]
    assert run_command(["report", str(input_path), *options]) == 1
    assert pl.read_csv(output_path)["value"][0] == 1.5
    assert "p overall: MAE is 1.5" in capsys.readouterr().out


def test_report_prints_labels_without_markup_or_escape_codes(input_path, capsys):
    input_path.write_text(CONTENT.replace("NA", "[red]\x1b[2J"))
    assert run_command(["report", str(input_path), *OPTIONS, "--check", "mae<=0 by=k"]) == 1
    stdout = capsys.readouterr().out
    assert "[red]" in stdout
    assert "\x1b" not in stdout


@pytest.mark.parametrize(
    "options", [["-o", "in.csv"], ["-o", "x.pdf"], ["--check", "a20>=80"], ["--nope"], ["-m", "x"]]
)
def test_report_exits_with_2_for_invalid_option(input_path, monkeypatch, capsys, options):
    monkeypatch.chdir(input_path.parent)
    assert run_command(["report", str(input_path), *OPTIONS, *options]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert input_path.read_text() == CONTENT


def test_report_exits_with_3_for_internal_error(input_path, monkeypatch, capsys):
    def raise_internal_error(*_arguments):
        raise RuntimeError("unexpected")

    monkeypatch.setattr("frame_metrics.cli.report_command.open_inputs", raise_internal_error)
    assert run_command(["report", str(input_path), *OPTIONS]) == 3
    assert "Traceback" in capsys.readouterr().err


def test_report_parses_computed_keys(run_report):
    content = "y,p,c,t\n0,1,2024-01-01,2024-02-01\n0,3,2024-01-01,2024-03-01\n"
    keys = "--by 'horizon()' --by 'period(t,1y),bins(p,[2])'"
    assert run_report(f"a.csv --order-by t --cutoff c {keys}", {"a.csv": content}) == {
        "all": 2,
        "1": 1,
        "2": 3,
        "2024-01-01 / (-inf, 2]": 1,
        "2024-01-01 / (2, inf]": 3,
    }


CONFIG = """
inputs = "now.csv"
actual = "y"
predicted = "p"
metrics = { scaled = "mase" }
series = "id"
order_by = "t"
train = "past.csv"
outputs = ["out.csv"]
checks = [{ metric = "scaled", max = 0.9, by = "id" }]
"""


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "now.csv").write_text("y,p,id,t\n5,7,01,10\n5,4,02,10\n")
    (tmp_path / "past.csv").write_text("y,id,t\n1,01,9\n5,01,8\n1,02,8\n2,02,9\n")
    path = tmp_path / "nightly.toml"
    path.write_text(CONFIG)
    return path


def test_report_resolves_paths_against_config_directory(config_path):
    assert run_command(["report", "--config", str(config_path)]) == 1
    assert pl.read_csv(config_path.parent / "out.csv")["value"].to_list() == [0.75, 0.5, 1]


def test_report_overrides_config_with_command_line(config_path):
    assert run_command(["report", "--config", str(config_path), "--check", "scaled<=1"]) == 0


def test_report_suggests_key_for_unknown_setting(config_path, capsys):
    config_path.write_text(CONFIG.replace("order_by", "ordered_by"))
    assert run_command(["report", "--config", str(config_path)]) == 2
    assert "did you mean 'order_by'" in capsys.readouterr().err


def test_report_describes_every_option():
    options = root_command.commands["report"].params[1:]
    assert [option.name for option in options if not option.help] == []


def test_list_shows_required_options(capsys):
    assert run_command(["list"]) == 0
    assert "within(tolerance=)" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("check", "exit_code"), [(PASSING_CHECK, 0), (FAILING_CHECK, 1)])
def test_main_keeps_exit_code_if_pipe_is_closed(input_path, check, exit_code):
    read_end, write_end = os.pipe()
    os.close(read_end)
    process = run_in_subprocess(input_path, "--check", check, stdout=write_end)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (exit_code, "")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["xlsx", "parquet", None])
def test_main_reports_failed_write_in_one_line(input_path, tmp_path, suffix):
    pytest.importorskip("resource")
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))"
    options = ["-o", tmp_path / f"out.{suffix}"] if suffix else []
    with (tmp_path / "stdout").open("w") as stdout:
        process = run_in_subprocess(input_path, *options, setup=limit_file_size, stdout=stdout)
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1), process.stderr


@pytest.mark.slow
def test_main_does_not_import_unused_libraries(input_path):
    libraries = {"matplotlib", "scipy", "jinja2", "openpyxl"}
    setup = f"import atexit, sys; atexit.register(lambda: print({libraries} & set(sys.modules)))"
    assert run_in_subprocess(input_path, setup=setup).stdout.endswith("set()\n")


@pytest.mark.slow
def test_report_on_parquet_imports_neither_pandas_nor_pyarrow(tmp_path):
    path = tmp_path / "in.parquet"
    pl.read_csv(CONTENT.encode()).write_parquet(path)
    arguments = ["report", str(path), *COLUMN_OPTIONS, "-o", str(tmp_path / "out.csv")]
    program = f"""
import sys
from frame_metrics.cli.commands import run_command

assert run_command({arguments}) == 0
assert not {{"pandas", "pyarrow"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_show_progress_prints_only_on_terminal_after_delay(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with console.show_progress("Quick"):
        pass
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(console, "PROGRESS_DELAY_SECONDS", 0)
    with console.show_progress("Reading"):
        time.sleep(0.1)
    assert ("Reading, 0." in capsys.readouterr().err) == is_terminal
