"""The command and the Python API give the same report for the same arguments."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from frame_metrics.cli.commands import run_command
from frame_metrics.metrics.registry import definitions
from tests.catalogue import ALL_METRICS, create_sample_frame

FAMILIES = sorted(
    {definition.family for definition in definitions.values() if definition.is_built_in}
)
FRAME = create_sample_frame(0, rows=120).with_columns(
    repeat=pl.int_range(pl.len()) % 2, fold=pl.int_range(pl.len()) % 5
)

# Each scenario has the command's options and the equivalent keywords.
SCENARIOS = {
    "plain": ("", {}),
    "intervals": ("--ci 0.95", {"ci": 0.95}),
    "segments": ("--by k --weight w", {"segments": ["k"], "weight": "w"}),
    "panel": (
        "--by k --series k --order-by t",
        {"segments": ["k"], "series": "k", "order_by": "t"},
    ),
    "cutoff": ("--order-by t --cutoff fold", {"order_by": "t", "cutoff": "fold"}),
}


@pytest.fixture
def assert_reports_agree(tmp_path, capsys):
    """Assert that both entry points give equal tables, or the same error."""
    input_path = tmp_path / "input.parquet"
    output_path = tmp_path / "output.parquet"
    FRAME.write_parquet(input_path)

    def assert_agreement(metrics, command_options, keywords):
        arguments = ["report", str(input_path), "--actual", "y", "--predicted", "p"]
        for metric in metrics:
            arguments += ["-m", metric]
        exit_code = run_command([*arguments, *command_options.split(), "-o", str(output_path)])
        stderr = capsys.readouterr().err
        try:
            expected = FRAME.regmetrics.report("y", "p", metrics=metrics, **keywords).table
        except ValueError as error:
            assert (exit_code, stderr) == (2, f"error: {error}\n")
            return None
        assert exit_code == 0, stderr
        assert_frame_equal(pl.read_parquet(output_path), expected)
        return expected

    return assert_agreement


@pytest.mark.parametrize(
    "scenario",
    [
        "plain",
        "intervals",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("segments", "panel", "cutoff")),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_report_agrees_with_python_for_family(assert_reports_agree, family, scenario):
    # MAE keeps the call valid if no member of the family supports the scenario.
    assert assert_reports_agree(["mae", family], *SCENARIOS[scenario]) is not None


@pytest.mark.slow
def test_report_agrees_with_python_for_every_metric(assert_reports_agree):
    specifications = [metric.name for metric in ALL_METRICS.values()]
    table = assert_reports_agree(specifications, *SCENARIOS["panel"])
    assert set(table["metric"]) == {metric.label for metric in ALL_METRICS.values()}


def test_report_omits_family_members_without_interval(assert_reports_agree):
    table = assert_reports_agree(["error"], *SCENARIOS["intervals"])
    assert "mae" in table["metric"]
    assert "max_error" not in table["metric"]


def test_report_agrees_with_python_on_error(assert_reports_agree):
    assert assert_reports_agree(["max_error"], *SCENARIOS["intervals"]) is None


def test_report_agrees_with_python_for_folds(assert_reports_agree):
    keywords = {"ci": 0.95, "folds": ["repeat", "fold"]}
    table = assert_reports_agree(["mae"], "--ci 0.95 --folds repeat --folds fold", keywords)
    expected = FRAME.regmetrics.evaluate("y", "p", metrics="mae", **keywords)
    assert table["high"].to_list() == pytest.approx(expected["mae_high"].to_list())
