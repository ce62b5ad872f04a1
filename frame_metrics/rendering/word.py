"""Write a table as a Word document, with the three rules of a journal's table."""

from collections.abc import Collection, Sequence
from pathlib import Path

import docx
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Pt
from docx.table import _Cell as WordCell  # documented under this name

from frame_metrics.evaluation.labels import escape_control_characters
from frame_metrics.rendering.cells import Cell, Row

_FONT_SIZE = Pt(9)
# In eighths of a point.
_HEAVY_RULE = 8
_LIGHT_RULE = 4


def write_docx(
    path: Path,
    rows: Sequence[Row],
    label_column_count: int,
    rules: Collection[int],
    caption: str | None,
    note: str,
) -> None:
    """Write `rows`, of which the first is the header. `rules` are indices of the other rows."""
    document = docx.Document()
    document.core_properties.author = ""
    document.core_properties.comments = ""
    if caption is not None:
        paragraph = document.add_paragraph(escape_control_characters(caption), "Caption")
        paragraph.paragraph_format.keep_with_next = True
    table = document.add_table(len(rows), len(rows[0]))
    top_rules = {index + 1: _LIGHT_RULE for index in (0, *rules)} | {0: _HEAVY_RULE}
    for row_index, (word_row, row) in enumerate(zip(table.rows, rows, strict=True)):
        borders = {"top": top_rules[row_index]} if row_index in top_rules else {}
        if row_index == len(rows) - 1:
            borders["bottom"] = _HEAVY_RULE
        for index, (word_cell, cell) in enumerate(zip(word_row.cells, row, strict=True)):
            _fill_cell(word_cell, cell, is_label=index < label_column_count)
            _set_borders(word_cell, borders)
    # python-docx has no API for borders, or for repeating the header on each page.
    table.rows[0]._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))
    if note:
        document.add_paragraph().add_run(escape_control_characters(note)).font.size = _FONT_SIZE
    document.save(str(path))


def _fill_cell(word_cell: WordCell, cell: Cell, *, is_label: bool) -> None:
    [paragraph] = word_cell.paragraphs
    paragraph.alignment = WD_ALIGN_PARAGRAPH.LEFT if is_label else WD_ALIGN_PARAGRAPH.RIGHT
    paragraph.paragraph_format.space_before = Pt(1)
    paragraph.paragraph_format.space_after = Pt(1)
    runs = [paragraph.add_run(escape_control_characters(cell.text))]
    runs[0].bold = cell.is_best or None
    if cell.annotation:
        runs.append(paragraph.add_run(escape_control_characters(f" {cell.annotation}")))
    for run in runs:
        run.font.size = _FONT_SIZE


def _set_borders(word_cell: WordCell, size_by_edge: dict[str, int]) -> None:
    if not size_by_edge:
        return
    borders = OxmlElement("w:tcBorders")
    for edge, size in size_by_edge.items():
        borders.append(OxmlElement(f"w:{edge}", {qn("w:val"): "single", qn("w:sz"): str(size)}))
    word_cell._tc.get_or_add_tcPr().append(borders)
