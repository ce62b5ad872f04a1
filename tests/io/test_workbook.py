"""xlsx workbooks, whose cells have types, formulas and merged ranges."""

import datetime as dt
import zipfile
from contextlib import closing

import pandas as pd
import pytest

openpyxl = pytest.importorskip("openpyxl")
xlsxwriter = pytest.importorskip("xlsxwriter")

lazy from frame_metrics.io.openpyxl_compat import UNCALCULATED, MergedRange, SheetReader  # noqa: E402


def save_rows(*rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save("a.xlsx")


def save_formula(cached_value):
    """Save y = 2 and a formula for p, as a writer without a formula engine does."""
    with xlsxwriter.Workbook("a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["y", "p", "unused"])
        sheet.write_row(1, 0, [2, None, "=A2"])
        sheet.write_formula(1, 1, "=A2*5", None, cached_value)


@pytest.mark.parametrize("options", ["", "--decimal ,"])
def test_report_does_not_reparse_stored_numbers(run_report, options):
    save_rows(["y", "p"], [1.125, 2], [3, "3,5"], [], [1, "n/a"])
    assert run_report(f"a.xlsx {options}") == {"all": 0.6875}


def test_report_applies_date_format_only_to_text_cells(run_report):
    save_rows(["y", "p", "t"], [1, 2, dt.datetime(2024, 1, 2)], [1, 4, "2024-01-03"])
    scores = run_report("a.xlsx --time t --every 1mo --date-format %Y-%d-%m")
    assert scores == {"all": 2, "2024-01-01": 1, "2024-03-01": 3}


def test_report_rejects_uncalculated_formula(run_report):
    save_rows(["y", "p"], [10, 11], [20, "=A3*5"])
    assert "column 'p', row 3, has a formula" in run_report("a.xlsx")
    save_formula(cached_value=0)
    assert "column 'p', row 2, has a formula" in run_report("a.xlsx")


def test_report_reads_cached_formula_value(run_report):
    save_formula(cached_value=10)
    assert run_report("a.xlsx") == {"all": 8}


def test_report_reads_cached_zero_after_recalculation(run_report):
    save_formula(cached_value=0)
    with zipfile.ZipFile("a.xlsx") as source, zipfile.ZipFile("saved.xlsx", "w") as target:
        for name in source.namelist():  # Excel removes this flag when it saves
            target.writestr(name, source.read(name).replace(b' fullCalcOnLoad="1"', b""))
    assert run_report("saved.xlsx") == {"all": 2}


def test_report_copies_merged_label_to_its_rows(run_report):
    frame = pd.DataFrame({"g": list("aabb"), "k": [1, 2, 1, 2], "y": 0, "p": [0, 10, 1, 1]})
    frame.set_index(["g", "k"]).to_excel("a.xlsx")
    assert run_report("a.xlsx --by g") == {"all": 3, "a": 5, "b": 1}


def test_report_copies_merged_value_to_its_columns(run_report):
    with xlsxwriter.Workbook("a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["country", "city", "y", "p"])
        sheet.merge_range("A2:B3", "Monaco")
        sheet.write_row("C2", [1, 7])
        sheet.merge_range("C3:D3", 5)
        sheet.merge_range("A4:D4", "Source: survey")
    scores = run_report("a.xlsx --by city")
    assert scores["Monaco"] == scores["all"] == 3


def test_report_rejects_error_cell(run_report):
    save_rows(["Report"], [], ["g", "y", "p"], ["a", 1, "#DIV/0!"])
    assert "'#DIV/0!' in column 'p', row 4" in run_report("a.xlsx")


def test_report_rejects_total_row(run_report):
    save_rows(["g", "y", "p"], ["a", 0.1, 1.1], ["b", 0.2, 3.2], ["Total", 0.1 + 0.2, 1.1 + 3.2])
    assert "row 4 is a row of totals" in run_report("a.xlsx")


def test_report_requires_sheet_if_several_match(run_report):
    with pd.ExcelWriter("a.xlsx") as writer:
        pd.DataFrame({"y": [1], "p": [2]}).to_excel(writer, sheet_name="one")
        pd.DataFrame({"y": [1], "p": [3]}).to_excel(writer, sheet_name="two")
    assert "set --sheet" in run_report("a.xlsx")
    assert run_report("a.xlsx --sheet two") == {"all": 2}


def test_report_limits_uncompressed_size(run_report, monkeypatch):
    monkeypatch.setattr("frame_metrics.io.workbook.MAX_UNCOMPRESSED_BYTES", 1000)
    save_rows(["y", "p"], [1, 2])
    assert "limit of 1,000" in run_report("a.xlsx")


# Contract tests for the private APIs of openpyxl that `openpyxl_compat` uses.


def read_sheet(path):
    with closing(openpyxl.load_workbook(path, read_only=True)) as workbook:
        reader = SheetReader(workbook, workbook.sheetnames[0])
        return dict(reader.read_rows()), reader.merged_ranges


@pytest.mark.parametrize("date_1904", [False, True])
def test_sheet_reader_returns_values_of_public_reader(tmp_path, date_1904):
    path = tmp_path / "a.xlsx"
    with xlsxwriter.Workbook(path, {"date_1904": date_1904}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(2, 1, ["shared string", 1, 2.5, True])
        date_format = workbook.add_format({"num_format": "yyyy-mm-dd hh:mm"})
        sheet.write_datetime(2, 5, dt.datetime(2024, 1, 2, 3), date_format)
        sheet.write_number(2, 6, 1.5, workbook.add_format({"num_format": "[h]:mm"}))
        sheet.write_formula(2, 7, "=C3*7", None, 7)

    public_row = openpyxl.load_workbook(path, data_only=True).active[3][1:]
    expected = [(cell.column - 1, cell.value) for cell in public_row]
    assert [value for _, value in expected] == [
        "shared string",
        1,
        2.5,
        True,
        dt.datetime(2024, 1, 2, 3),
        dt.timedelta(hours=36),
        7,
    ]
    assert read_sheet(path) == ({3: expected}, [])


def test_sheet_reader_marks_formula_without_cached_value(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append([0, "=A1+1"])
    workbook.save(tmp_path / "a.xlsx")
    rows, _ = read_sheet(tmp_path / "a.xlsx")
    assert rows == {1: [(0, 0), (1, UNCALCULATED)]}


def test_sheet_reader_returns_merged_ranges(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["B2"] = "label"
    workbook.active.merge_cells("B2:C4")
    workbook.save(tmp_path / "a.xlsx")
    _, merged_ranges = read_sheet(tmp_path / "a.xlsx")
    assert merged_ranges == [MergedRange(row_numbers=range(2, 5), column_indices=range(1, 3))]
