"""The only module that uses private APIs of openpyxl. Contract tests pin what it relies on.

The public API returns either the formulas or their cached values, and reports merged ranges only
if the whole workbook is loaded. The private streaming parser provides all three in one pass.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

import openpyxl
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

# The value of a formula cell that has no cached result.
UNCALCULATED = object()


class MergedRange(NamedTuple):
    row_numbers: range  # 1-based
    column_indices: range  # 0-based


class SheetReader:
    """Streams one sheet of a workbook that was opened with `read_only=True`."""

    def __init__(self, workbook: openpyxl.Workbook, sheet_name: str) -> None:
        self._parser = _CellParser(workbook, sheet_name)

    def read_rows(self) -> Iterator[tuple[int, list[tuple[int, object]]]]:
        """Yield each stored row's 1-based number and its cells as (0-based column, value)."""
        yield from self._parser.parse()

    @property
    def merged_ranges(self) -> list[MergedRange]:
        """The merged ranges, which are available after `read_rows` is exhausted."""
        if not self._parser.merged_cells:
            return []
        return [
            MergedRange(
                range(merged.min_row, merged.max_row + 1), range(merged.min_col - 1, merged.max_col)
            )
            for merged in self._parser.merged_cells.mergeCell
        ]


class _CellParser(WorkSheetParser):  # type: ignore[misc]
    def __init__(self, workbook: openpyxl.Workbook, sheet_name: str) -> None:
        sheet = workbook[sheet_name]
        super().__init__(
            sheet._get_source(),
            sheet._shared_strings,
            data_only=True,
            epoch=workbook.epoch,
            date_formats=workbook._date_formats,
            timedelta_formats=workbook._timedelta_formats,
        )
        # A writer without a formula engine caches 0 or nothing, and sets this flag. The public
        # `workbook.calculation` cannot be used, because it defaults an absent flag to true.
        workbook_xml = workbook._archive.read("xl/workbook.xml")
        self._requests_calculation = bool(re.search(rb'fullCalcOnLoad="(1|true)"', workbook_xml))

    def parse_cell(self, element: Element) -> tuple[int, object]:
        cell = super().parse_cell(element)
        value = cell["value"]
        if self._requests_calculation:
            lacks_result = value in (0, None)
        else:
            is_text_result = element.get("t") == "str"  # an empty string is parsed as None
            lacks_result = value is None and not is_text_result
        if lacks_result and element.find(FORMULA_TAG) is not None:
            value = UNCALCULATED
        return cell["column"] - 1, value
