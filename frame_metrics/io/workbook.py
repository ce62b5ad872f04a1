"""Reads one sheet of an xlsx workbook, preserving the cells stored as numbers and dates."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl  # unlike faster readers, it distinguishes an error cell from an empty cell
import pyarrow as pa

from frame_metrics.errors import format_unknown_name
from frame_metrics.io.columns import (
    MAX_HEADER_ROW,
    ROW_NUMBER,
    TYPED_PREFIX,
    ColumnRoles,
    add_unrequested_columns,
)
from frame_metrics.io.openpyxl_compat import UNCALCULATED, SheetReader
from frame_metrics.io.options import ReadOptions

MAX_UNCOMPRESSED_BYTES = 2 << 30

type _Rows = dict[int, dict[int, Any]]  # cell values by row number and column index


class _Header(NamedTuple):
    sheet_name: str
    row_number: int
    cells: list[str]
    match_count: int

    @property
    def score(self) -> tuple[int, bool]:
        """The number of requested columns, then whether the row has several values."""
        return self.match_count, sum(map(bool, self.cells)) > 1


def read_workbook(
    path: Path, roles: ColumnRoles, partition_columns: Collection[str], options: ReadOptions
) -> Iterator[pa.Table]:
    """Yield the sheet as one batch of text columns and `TYPED_PREFIX` columns."""
    _validate_size(path)
    with (
        warnings.catch_warnings(action="ignore"),  # openpyxl warns about unsupported styles
        closing(openpyxl.load_workbook(path, read_only=True)) as workbook,
    ):
        header = _detect_header(workbook, roles, options.sheet)
        if header is None:
            return
        names_by_index = add_unrequested_columns(
            roles.match_header(header.cells, partition_columns), len(header.cells)
        )
        number_indices = {index for index, name in names_by_index.items() if name in roles.numbers}
        rows = _read_data_rows(workbook, header, names_by_index, number_indices)
    yield _build_table(rows, names_by_index, roles)


def _validate_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        raise ValueError(
            f"the uncompressed size of {byte_count:,} bytes exceeds the limit of "
            f"{MAX_UNCOMPRESSED_BYTES:,}; save the sheet as CSV"
        )


def _detect_header(
    workbook: openpyxl.Workbook, roles: ColumnRoles, requested_sheet: str | None
) -> _Header | None:
    """Return the first row of any sheet with the highest score, or None if all are empty."""
    sheet_names = [sheet.title for sheet in workbook.worksheets]
    if requested_sheet is not None:
        if requested_sheet not in sheet_names:
            raise ValueError(format_unknown_name("sheet", requested_sheet, sheet_names))
        sheet_names = [requested_sheet]

    candidates = []
    for sheet_name in sheet_names:
        leading_rows = islice(SheetReader(workbook, sheet_name).read_rows(), MAX_HEADER_ROW)
        for row_number, values in leading_rows:
            texts = {index: text for index, value in values if (text := _format_cell(value))}
            if texts:
                cells = [texts.get(index, "") for index in range(max(texts) + 1)]
                candidates.append(
                    _Header(sheet_name, row_number, cells, roles.count_matches(cells))
                )
    if not candidates:
        return None

    header = max(candidates, key=lambda candidate: candidate.score)
    tied_sheets = [
        candidate.sheet_name
        for candidate in candidates
        if candidate.score == header.score and candidate.sheet_name != header.sheet_name
    ]
    if header.match_count and tied_sheets:
        raise ValueError(
            f"the sheets {header.sheet_name!r} and {tied_sheets[0]!r} both have the requested "
            "columns; set --sheet"
        )
    return header


def _read_data_rows(
    workbook: openpyxl.Workbook,
    header: _Header,
    column_indices: Collection[int],
    number_indices: Collection[int],
) -> _Rows:
    """Read the rows below `header`, copying the value of a merged range to each of its cells."""
    reader = SheetReader(workbook, header.sheet_name)
    rows = {
        row_number: dict(values)
        for row_number, values in reader.read_rows()
        if row_number > header.row_number
    }
    max_row_number = max(rows, default=0)
    for row_numbers, merged_indices in reader.merged_ranges:
        if row_numbers.start not in rows:
            continue
        value = rows[row_numbers.start].get(merged_indices.start)
        # A note or a heading that spans the table leaves the numbers of its row empty.
        excluded_indices = number_indices if isinstance(value, str) else ()
        cells = {
            index: value
            for index in column_indices
            if index in merged_indices and index not in excluded_indices
        }
        for row_number in range(row_numbers.start, min(row_numbers.stop, max_row_number + 1)):
            if row_number in rows:
                rows[row_number] |= cells
    return rows


def _build_table(rows: _Rows, names_by_index: dict[int, str], roles: ColumnRoles) -> pa.Table:
    text_columns = {}
    typed_columns: dict[str, list[Any]] = {}
    for index, name in names_by_index.items():
        values = [row.get(index) for row in rows.values()]
        if name in roles.columns and UNCALCULATED in values:
            row_number = list(rows)[values.index(UNCALCULATED)]
            raise ValueError(
                f"column {name!r}, row {row_number}, has a formula without a calculated value; "
                "open the workbook in Excel and save it"
            )
        if name in roles.numbers:
            numbers, values = _split_by_type(values, (int, float))
            # Arrow rejects integers above 2**53 in a float column.
            typed_columns[TYPED_PREFIX + name] = [
                None if number is None else float(number) for number in numbers
            ]
        elif name in roles.times:
            typed_columns[TYPED_PREFIX + name], values = _split_by_type(values, (datetime,))
        text_columns[name] = pa.array(map(_format_cell, values), pa.string())
    return pa.table(text_columns | typed_columns | {ROW_NUMBER: list(rows)})


def _split_by_type(values: list[Any], types: tuple[type, ...]) -> tuple[list[Any], list[Any]]:
    """Return the values of exactly `types` and the other values, both padded with None."""
    matching = [value if type(value) in types else None for value in values]
    remaining = [None if type(value) in types else value for value in values]
    return matching, remaining


def _format_cell(value: object) -> str | None:
    if value in (None, "", UNCALCULATED):
        return None
    if isinstance(value, datetime) and value.time() == time.min:
        return value.date().isoformat()
    return str(value)
