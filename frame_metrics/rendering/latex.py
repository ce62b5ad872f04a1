"""Render a table in LaTeX, within a given width. The output requires only booktabs."""

import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from frame_metrics.rendering.cells import (
    BOLD_WIDTH_FACTOR,
    Cell,
    Row,
    estimate_text_width,
    partition_columns,
)
from frame_metrics.rendering.escaping import escape_latex

ARTICLE_TEXT_WIDTH = 345.0  # in pt, at a font size of 10 pt

_PARAGRAPH_INDENT = 15.0  # precedes a bare tabular
_MAX_LABEL_FRACTION = 0.45  # of the width, for all label columns, if labels are wrapped
_MAX_HEADER_CHARACTERS = 10
_MAX_UNBROKEN_CHARACTERS = 8
_LATEX_MARKUP = re.compile(r"[${}^_]|(?<=\\[A-Za-z])[A-Za-z]+|\\")


class Latex(str):
    r"""A caption, or a label of a model or metric, that `to_latex` writes without escaping.

    `source` is the LaTeX code. Other formats show `text`, which defaults to `source`:
    `fm.Latex(r"Ridge, $\alpha = 1$", "Ridge, alpha = 1")`.
    """

    source: str

    def __new__(cls, source: str, text: str | None = None) -> Self:
        instance = super().__new__(cls, source if text is None else text)
        instance.source = source
        return instance


class _Layout(NamedTuple):
    """`em` and `padding`, on each side of a column, are in pt. `size` is a font size command."""

    size: str = ""
    em: float = 10.0
    padding: float = 6.0
    wraps_text: bool = False
    stacks_annotations: bool = False


# In order of preference. Smaller sizes of Computer Modern are relatively wider.
_LAYOUTS = (
    _Layout(),
    _Layout(padding=4, wraps_text=True),
    _Layout(r"\small", 9.25, 3, wraps_text=True),
    _Layout(r"\small", 9.25, 3, wraps_text=True, stacks_annotations=True),
    _Layout(r"\footnotesize", 8.5, 2, wraps_text=True, stacks_annotations=True),
)
# For a table that fits in no layout, and is split into blocks of columns.
_SPLIT_LAYOUT = _LAYOUTS[-2]


class _Box(NamedTuple):
    """LaTeX code, and its estimated width in pt."""

    code: str
    width: float


class LatexRenderer:
    """Renders `header` and `rows`. `sources` maps a cell's text to its LaTeX code."""

    def __init__(
        self,
        header: Row,
        rows: Sequence[Row],
        label_column_count: int,
        rules: Collection[int],
        sources: Mapping[str, str],
    ) -> None:
        self._header = header
        self._rows = rows
        self._label_count = label_column_count
        self._rules = set(rules)
        self._sources = sources

    def render_float(self, width: float, caption: str | None, label: str | None, note: str) -> str:
        """Render a floating `table`, with the caption above and the note below."""
        code = caption.source if isinstance(caption, Latex) else escape_latex(caption or "")
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{code}}}"]
        if label is not None:
            lines.append(rf"\label{{{label}}}")
        # The standard document classes leave no space below a caption.
        lines += [r"\smallskip", *self._render_tabulars(width)]
        if note:
            lines.append(rf"\par\smallskip{{\footnotesize {escape_latex(note)}\par}}")
        return "\n".join([*lines, r"\end{table}", ""])

    def render_bare(self, width: float) -> str:
        return "\n".join([*self._render_tabulars(width - _PARAGRAPH_INDENT), ""])

    def _render_tabulars(self, width: float) -> list[str]:
        """Use the first layout that fits, or else several tabulars that repeat the labels."""
        for layout in (*_LAYOUTS, _SPLIT_LAYOUT):
            rows = self._typeset_rows(layout, width)
            columns = zip(*(line for row in rows for line in row), strict=True)
            widths = [max(box.width for box in column) + 2 * layout.padding for column in columns]
            if sum(widths) <= width:
                break
        lines: list[str] = []
        for block in partition_columns(widths, self._label_count, width):
            if lines:
                lines.append(r"\par\medskip")
            lines += self._render_tabular(rows, block)
        if layout is _LAYOUTS[0]:
            return lines
        settings = rf"\begingroup{layout.size}\setlength{{\tabcolsep}}{{{layout.padding:g}pt}}%"
        return [settings, *lines[:-1], lines[-1] + r"\endgroup"]

    def _render_tabular(self, rows: Sequence[list[list[_Box]]], block: Sequence[int]) -> list[str]:
        alignments = "".join("l" if index < self._label_count else "r" for index in block)
        lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
        for row_index, row in enumerate(rows, -1):  # the header is row -1
            if row_index in self._rules:
                lines.append(r"\midrule")
            first, *others = ([line[index].code for index in block] for line in row)
            lines += [" & ".join(codes) + r" \\" for codes in [first, *filter(any, others)]]
            if row_index == -1:
                lines.append(r"\midrule")
        return [*lines, r"\bottomrule", r"\end{tabular}"]

    def _typeset_rows(self, layout: _Layout, width: float) -> list[list[list[_Box]]]:
        """Return the boxes by [row, line, column], starting with the header."""
        max_label_width = _MAX_LABEL_FRACTION * width / max(self._label_count, 1)
        rows = []
        for row in [self._header, *self._rows]:
            line = []
            second_line = [_Box("", 0)] * len(row)
            for index, cell in enumerate(row):
                is_value = index >= self._label_count and row is not self._header
                if is_value and layout.stacks_annotations:
                    second_line[index] = _typeset_text(cell.annotation, layout)
                    cell = Cell(cell.text, is_best=cell.is_best)
                box = self._typeset_cell(cell, layout)
                if layout.wraps_text and index < self._label_count:
                    box = self._wrap_label(cell, box, layout, max_label_width)
                elif layout.wraps_text and not is_value and cell.text not in self._sources:
                    box = _wrap_header(cell, layout)
                line.append(box)
            rows.append([line, second_line])
        return rows

    def _typeset_cell(self, cell: Cell, layout: _Layout) -> _Box:
        code, width = _typeset_text(cell.text, layout)
        if source := self._sources.get(cell.text):
            # The braces keep a leading "[" or "*" from being an argument of the line break.
            code = f"{{{source}}}"
            width = _typeset_text(_LATEX_MARKUP.sub("", source), layout).width
        if cell.is_best:
            code = rf"\textbf{{{code}}}"
            width *= BOLD_WIDTH_FACTOR
        annotation = _typeset_text(f" {cell.annotation}" if cell.annotation else "", layout)
        return _Box(code + annotation.code, width + annotation.width)

    def _wrap_label(self, cell: Cell, box: _Box, layout: _Layout, max_width: float) -> _Box:
        if box.width <= max_width:
            return box
        code = box.code
        if cell.text not in self._sources and not cell.is_best and not cell.annotation:
            code = " ".join(_allow_breaks(word, layout, max_width) for word in cell.text.split(" "))
        return _Box(rf"\parbox[t]{{{max_width:.0f}pt}}{{\raggedright {code}\strut}}", max_width)


def _typeset_text(text: str, layout: _Layout) -> _Box:
    return _Box(escape_latex(text), layout.em * estimate_text_width(text))


def _allow_breaks(word: str, layout: _Layout, max_width: float) -> str:
    """Escape `word`. If it exceeds `max_width`, allow breaks after underscores and in long runs."""
    if _typeset_text(word, layout).width <= max_width:
        return escape_latex(word)
    parts = re.findall(rf"[^_]{{1,{_MAX_UNBROKEN_CHARACTERS}}}_?|_", word)
    return r"\allowbreak{}".join(map(escape_latex, parts))


def _wrap_header(cell: Cell, layout: _Layout) -> _Box:
    text = f"{cell.text} {cell.annotation}"
    lines = textwrap.wrap(text, _MAX_HEADER_CHARACTERS, break_long_words=False) or [""]
    boxes = [_typeset_text(line, layout) for line in lines]
    if len(boxes) == 1:
        return boxes[0]
    code = r"\\".join(box.code for box in boxes)
    return _Box(rf"\shortstack[r]{{{code}}}", max(box.width for box in boxes))
