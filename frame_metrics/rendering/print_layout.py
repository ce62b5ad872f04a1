"""Split a table of the page that is wider than paper, which cannot scroll."""

from dataclasses import replace

from frame_metrics.rendering.cells import (
    BOLD_WIDTH_FACTOR,
    Cell,
    estimate_text_width,
    partition_columns,
)
from frame_metrics.rendering.table import Table

# Widths are in em of the printed tables, and follow the print rules of page.css.
_PAPER_WIDTH = 71.0  # A4 without its margins
_CELL_PADDING = 0.7
_MAX_LABEL_WIDTH = 14.0  # longer labels wrap
_OUTCOME_MARKER_WIDTH = 1.2
_FONT_WIDTH_FACTOR = 1.28  # DejaVu Sans, the widest common system font, over Computer Modern


def split_for_print(table: Table) -> list[Table]:
    """Return blocks of columns that each fit the paper; an empty list if `table` fits whole."""
    widths = []
    for index, (header, *cells) in enumerate(zip(table.header, *table.rows, strict=True)):
        header_words = f"{header.text} {header.subtext}".split()
        width = max(
            BOLD_WIDTH_FACTOR * max(map(estimate_text_width, header_words), default=0),
            max(map(_estimate_cell_width, cells), default=0),
        )
        width *= _FONT_WIDTH_FACTOR
        if index < table.label_column_count:
            width = min(width, _MAX_LABEL_WIDTH)
        widths.append(width + _CELL_PADDING)
    blocks = partition_columns(widths, table.label_column_count, _PAPER_WIDTH)
    if len(blocks) == 1:
        return []
    return [
        replace(
            table,
            header=[table.header[index] for index in block],
            rows=[[row[index] for index in block] for row in table.rows],
        )
        for block in blocks
    ]


def _estimate_cell_width(cell: Cell) -> float:
    """Estimate the width of a cell whose subtext can wrap."""
    width = estimate_text_width(f"{cell.text} {cell.suffix}".rstrip())
    if cell.is_best:
        width *= BOLD_WIDTH_FACTOR
    if cell.outcome or cell.color:
        width += _OUTCOME_MARKER_WIDTH
    return max([width, *map(estimate_text_width, cell.subtext.split())])
