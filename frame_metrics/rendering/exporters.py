"""Write a report to a file atomically, in the format that the suffix selects."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

lazy import xlsxwriter

from frame_metrics.backends.pandas.adapter import PANDAS
from frame_metrics.checks.results import FAILURE_COLUMNS, Failure
from frame_metrics.errors import format_unknown_name, format_value, require_extra
from frame_metrics.rendering.atomic_write import write_atomically
from frame_metrics.rendering.integrations import to_junit
from frame_metrics.report.data import ReportData
from frame_metrics.report.json_schema import to_json
from frame_metrics.report.long_table import (
    COLUMNS,
    LABEL_COLUMNS,
    build_long_frame,
    count_long_rows,
    iterate_long_rows,
)
lazy from frame_metrics.rendering.documents import render_markdown_document, render_page

type SheetRow = Sequence[str | float]

# Limits of the xlsx format.
_MAX_SHEET_ROWS = 1_048_576
_MAX_CELL_LENGTH = 32_767
_LABEL_COLUMN_WIDTH = 20
# The start of a CSV cell that a spreadsheet would evaluate, except a negative number. It includes
# the apostrophe, so that the escaping is reversible.
_SPREADSHEET_FORMULA = re.compile(r"(?!-\d+(\.\d+)?$)[=+\-@\t\r']")


def write_report(report: ReportData, path: Path) -> Path:
    validate_output_path(path, report.input_paths)
    with write_atomically(path) as temporary_path:
        _WRITERS[path.suffix.lower()](report, temporary_path)
    return path


def validate_output_path(
    path: Path, input_paths: Iterable[Path], suffixes: Collection[str] = ()
) -> None:
    """Raise if `path` has an unsupported suffix, cannot be created, or is one of `input_paths`.

    `suffixes` defaults to the formats of a report.
    """
    suffixes = suffixes or _WRITERS
    suffix = path.suffix.lower()
    if suffix not in suffixes:
        raise ValueError(format_unknown_name("output format", path.suffix or path.name, suffixes))
    if suffix == ".xlsx":
        require_extra("xlsxwriter", "excel", "writing xlsx")
    if path.is_dir():
        raise IsADirectoryError(f"the output path {path} is a directory; pass a file name")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the output directory {path.parent} does not exist; create it")
    if path.exists() and any(other.exists() and path.samefile(other) for other in input_paths):
        raise ValueError(f"the output path {path} is also an input; write to another file")


def _write_html(report: ReportData, path: Path) -> None:
    path.write_text(render_page(report), encoding="utf-8")


def _write_markdown(report: ReportData, path: Path) -> None:
    path.write_text(render_markdown_document(report), encoding="utf-8")


def _write_json(report: ReportData, path: Path) -> None:
    path.write_text(to_json(report), encoding="utf-8")


def _write_junit(report: ReportData, path: Path) -> None:
    path.write_text(to_junit(report), encoding="utf-8")


def _write_csv(report: ReportData, path: Path) -> None:
    write_csv_rows(COLUMNS, iterate_long_rows(report.scores, report.metrics), path)


def write_csv_rows(header: Sequence[str], rows: Iterable[Sequence[object]], path: Path) -> None:
    """Write a CSV file in which no text can act as a spreadsheet formula."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_encode_csv_cell, header))
        writer.writerows(map(_encode_csv_cell, row) for row in rows)


def _encode_csv_cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _SPREADSHEET_FORMULA.match(value) else value
    return None if isinstance(value, float) and math.isnan(value) else value


def _write_parquet(report: ReportData, path: Path) -> None:
    # pandas writes through pyarrow, which unlike Polars is safe to use in a forked process.
    build_long_frame(report.scores, report.metrics, PANDAS).to_parquet(path, index=False)


def _write_xlsx(report: ReportData, path: Path) -> None:
    value_count = count_long_rows(report.scores, report.metrics)
    row_count = max(value_count, len(report.failures), len(report.warnings))
    if row_count >= _MAX_SHEET_ROWS:
        raise ValueError(
            f"{row_count:,} rows exceed the limit of an xlsx sheet; write .parquet or .csv instead"
        )
    check_rows = [
        (result.check, result.outcome, result.tested, "; ".join(result.notes))
        for result in report.checks
    ]
    # Built in memory: a ZipFile whose write to disk fails raises again when it is finalized.
    buffer = io.BytesIO()
    try:
        with xlsxwriter.Workbook(buffer, {"constant_memory": True}) as workbook:
            _add_sheet(workbook, "table", COLUMNS, iterate_long_rows(report.scores, report.metrics))
            _add_sheet(workbook, "checks", ["check", "result", "tested", "notes"], check_rows)
            _add_sheet(workbook, "failures", FAILURE_COLUMNS, map(_to_sheet_row, report.failures))
            if report.warnings:
                _add_sheet(
                    workbook, "warnings", FAILURE_COLUMNS, map(_to_sheet_row, report.warnings)
                )
    except xlsxwriter.exceptions.FileCreateError as error:
        raise OSError(f"cannot write the workbook: {error}") from None
    path.write_bytes(buffer.getvalue())


def _to_sheet_row(failure: Failure) -> SheetRow:
    fields = failure.to_dict()
    return [fields[column] for column in FAILURE_COLUMNS]


def _add_sheet(
    workbook: xlsxwriter.Workbook, name: str, header: Sequence[str], rows: Iterable[SheetRow]
) -> None:
    """Add a sheet in which every string is text, never a formula, and NaN is an empty cell."""
    sheet = workbook.add_worksheet(name)
    sheet.freeze_panes(1, 0)
    sheet.set_column(0, len(LABEL_COLUMNS) - 1, _LABEL_COLUMN_WIDTH)
    sheet.write_row(0, 0, header, workbook.add_format({"bold": True}))
    for row_index, row in enumerate(rows, 1):
        for column_index, value in enumerate(row):
            if isinstance(value, str) and len(value) > _MAX_CELL_LENGTH:
                raise ValueError(
                    f"the label {format_value(value)} is too long for an xlsx cell "
                    f"({_MAX_CELL_LENGTH:,} characters); write .parquet or .csv instead"
                )
            if isinstance(value, str) or math.isinf(value):
                sheet.write_string(row_index, column_index, str(value))
            elif not math.isnan(value):
                sheet.write_number(row_index, column_index, value)


_WRITERS: dict[str, Callable[[ReportData, Path], None]] = {
    ".html": _write_html,
    ".md": _write_markdown,
    ".json": _write_json,
    ".xml": _write_junit,
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
}
