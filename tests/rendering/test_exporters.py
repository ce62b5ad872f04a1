"""Writing a report's table to CSV, Parquet and xlsx files."""

import csv

import pandas as pd
import polars as pl
import pytest

from frame_metrics.rendering import exporters
from tests.interfaces import assert_close
from tests.report.helpers import COLUMNS, create_non_finite_report


@pytest.fixture
def formula_report():
    frame = pd.DataFrame({"y": 1.0, "p": 2.0, "k": ["=1+2", "-5", "'x"]})
    return frame.regmetrics.report("y", "p", checks="mae<=0 by=k")


@pytest.mark.parametrize(
    ("file_name", "read"), [("table.csv", pl.read_csv), ("table.parquet", pl.read_parquet)]
)
def test_write_preserves_values_exactly(file_name, read, tmp_path):
    report = create_non_finite_report()
    table = read(report.write(tmp_path / file_name))
    assert table.columns == COLUMNS
    assert_close(table["value"], report.table["value"], rtol=0, atol=0)


def test_write_csv_escapes_spreadsheet_formulas(formula_report, tmp_path):
    with formula_report.write(tmp_path / "table.csv").open(encoding="utf-8") as file:
        assert {row["segment"] for row in csv.DictReader(file)} == {"all", "'=1+2", "-5", "''x"}


def test_write_xlsx_stores_labels_as_strings(formula_report, tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    workbook = openpyxl.load_workbook(formula_report.write(tmp_path / "table.xlsx"))
    for sheet in ("table", "failures"):
        cells = [cell for row in workbook[sheet] for cell in row if cell.value == "=1+2"]
        assert {cell.data_type for cell in cells} == {"s"}


def test_write_keeps_the_existing_file_on_error(tmp_path, monkeypatch):
    path = tmp_path / "report.csv"
    path.write_text("existing")
    monkeypatch.setattr(exporters, "_encode_csv_cell", lambda value: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        create_non_finite_report().write(path)
    assert path.read_text() == "existing"
    assert list(tmp_path.iterdir()) == [path]


def test_write_keeps_the_permissions_of_the_existing_file(tmp_path):
    path = tmp_path / "report.csv"
    path.touch()
    path.chmod(0o640)
    assert create_non_finite_report().write(path).stat().st_mode & 0o777 == 0o640
