"""The table model, with its renderers for HTML, Markdown and plain text."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from frame_metrics.errors import format_value, require_extra
from frame_metrics.evaluation.labels import escape_control_characters
from frame_metrics.rendering.atomic_write import write_atomically
from frame_metrics.rendering.cells import Cell, Row
from frame_metrics.rendering.escaping import (
    FIGURE_SPACE,
    MINUS_SIGN,
    align_columns,
    escape_html,
    escape_markdown,
)
from frame_metrics.rendering.latex import ARTICLE_TEXT_WIDTH, LatexRenderer
lazy from frame_metrics.rendering.word import write_docx

__all__ = [
    "BestMarkerNote",
    "Cell",
    "Row",
    "Table",
    "render_html",
    "render_markdown",
    "render_text",
]

type OutputPath = str | os.PathLike[str] | None

_MIN_LATEX_WIDTH = 100
# Style rules for a table outside the report's page. Each selector is scoped to the table's id.
_STANDALONE_STYLE = {
    "thead th": "border-top: 2px solid currentColor; border-bottom: 1px solid currentColor",
    "tr > *": "padding: .25em .7em; text-align: right; white-space: nowrap",
    "tr > .label": "text-align: left",
    "tbody th": "font-weight: normal",
    ".rule > *": "border-top: 1px solid currentColor",
    "tbody tr:last-child > *": "border-bottom: 2px solid currentColor",
    "caption": "caption-side: bottom; text-align: left; font-size: .85em; padding: .4em 0",
}


class BestMarkerNote(NamedTuple):
    """A note that explains the marker of best values, which depends on the output format."""

    subject: str


@dataclass(frozen=True, repr=False)
class Table:
    """A formatted table. `df.regmetrics.table` returns one, and a report's pages consist of them.

    Each `to_*` method of a text format returns the text, and also writes it if `path` is given.

    Attributes:
        label_column_count: The number of leading columns that identify the rows.
        rules: The indices of the rows that have a horizontal rule above them.
        title, introduction: Shown above the table in a report.
        notes: Sentences below the table.
        latex_sources: The LaTeX code of labels, by their text.
    """

    header: Row
    rows: Sequence[Row]
    label_column_count: int = 1
    rules: Sequence[int] = ()
    title: str = ""
    introduction: str = ""
    notes: Sequence[str | BestMarkerNote] = ()
    is_heat_map: bool = False
    latex_sources: Mapping[str, str] = frozendict()

    @property
    def note(self) -> str:
        """The notes as one paragraph."""
        return self._join_notes("Bold")

    def to_latex(
        self,
        path: OutputPath = None,
        *,
        caption: str | None = None,
        label: str | None = None,
        width: float = ARTICLE_TEXT_WIDTH,
    ) -> str:
        """Render a `tabular` for booktabs; with `caption` or `label`, a floating `table`.

        `caption` is plain text, unless it is an `fm.Latex`. A floating table has `note` below it.
        The layout fits `width`, in pt, which defaults to the text width of the `article` class.
        """
        if not isinstance(width, int | float) or not width >= _MIN_LATEX_WIDTH:
            raise ValueError(
                f"width must be a number of points, at least {_MIN_LATEX_WIDTH}, "
                f"got {format_value(width)}"
            )
        renderer = LatexRenderer(
            self.header, self.rows, self.label_column_count, self.rules, self.latex_sources
        )
        if caption is None and label is None:
            return _write_text(renderer.render_bare(width), path)
        return _write_text(renderer.render_float(width, caption, label, self.note), path)

    def to_docx(self, path: str | os.PathLike[str], *, caption: str | None = None) -> Path:
        """Write a Word document with the table and its note. Requires the `word` extra."""
        require_extra("docx", "word", "to_docx")
        rows = [self.header, *self.rows]
        with write_atomically(Path(path)) as temporary_path:
            write_docx(
                temporary_path, rows, self.label_column_count, self.rules, caption, self.note
            )
        return Path(path)

    def to_html(self, path: OutputPath = None) -> str:
        """Render a styled table to embed in a page."""
        table_id = "T_" + hashlib.sha256(ascii(self.rows).encode()).hexdigest()[:8]
        rules = [f"#{table_id} {{ border-collapse: collapse }}"]
        rules += [f"#{table_id} {name} {{ {css} }}" for name, css in _STANDALONE_STYLE.items()]
        table = render_html(self, table_id=table_id, caption=self.note)
        text = "\n".join(["<style>", *rules, "</style>", table, ""])
        # A fragment cannot declare its encoding, so it is limited to ASCII.
        return _write_text(text.encode("ascii", "xmlcharrefreplace").decode(), path)

    def to_markdown(self, path: OutputPath = None) -> str:
        """Render the table and its note in GitHub Flavored Markdown."""
        return _write_text(render_markdown(self) + "\n", path)

    def _join_notes(self, best_marker: str) -> str:
        return " ".join(
            note if isinstance(note, str) else f"{best_marker} marks {note.subject}."
            for note in self.notes
        )

    def _repr_html_(self) -> str:
        # These classes stop MathJax in a notebook from typesetting dollar signs in labels.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.to_html()}</div>'

    def __repr__(self) -> str:
        note = _escape_plain_text(self._join_notes("*"))
        return "\n".join([*render_text(self), note]).rstrip()


def render_html(table: Table, *, table_id: str = "", caption: str = "") -> str:
    """Render a `<table>` element. Its appearance comes from a style sheet."""

    def render_row(row: Row, *, is_header: bool = False, has_rule: bool = False) -> str:
        cells = []
        for index, cell in enumerate(row):
            is_label = index < table.label_column_count
            scope = "col" if is_header else "row" if is_label else ""
            cells.append(_render_html_cell(cell, scope, is_label, table.is_heat_map))
        return _render_element("tr", "".join(cells), {"class": "rule" if has_rule else ""})

    rules = set(table.rules)
    header = render_row(table.header, is_header=True)
    body = [render_row(row, has_rule=index in rules) for index, row in enumerate(table.rows)]
    lines = [f"<thead>{header}</thead>", "<tbody>", *body, "</tbody>"]
    if caption:
        lines.insert(0, f"<caption>{escape_html(caption)}</caption>")
    attributes = {"id": table_id, "class": "heat" if table.is_heat_map else ""}
    return _render_element("table", "\n".join(["", *lines, ""]), attributes)


def _render_html_cell(cell: Cell, scope: str, is_label: bool, is_heat_map: bool) -> str:
    """Render a header of the column or the row that `scope` names, or else a data cell."""
    content = _render_inline(cell, escape_html, "<b>{}</b>")
    if cell.color:
        content = _render_element("i", "", {"style": f"background:{cell.color}"}) + content
    if cell.subtext:
        content += f"<small>{escape_html(cell.subtext)}</small>"
    classes = ["label", cell.outcome] if is_label else [cell.outcome]
    attributes = {"class": " ".join(classes).strip(), "scope": scope}
    if cell.fill is not None:
        attributes["style"] = f"--{'heat' if is_heat_map else 'bar'}:{cell.fill:.2f}"
    return _render_element("th" if scope else "td", content, attributes)


def _render_element(tag: str, content: str, attributes: dict[str, str]) -> str:
    """Wrap the markup `content` in `tag`, omitting attributes with an empty value."""
    pairs = "".join(
        f' {name}="{escape_html(value)}"' for name, value in attributes.items() if value
    )
    return f"<{tag}{pairs}>{content}</{tag}>"


def render_markdown(table: Table) -> str:
    """Render a pipe table, followed by its note."""

    def render_row(row: Row) -> list[str]:
        return [
            _render_inline(cell._replace(suffix=cell.annotation), escape_markdown, "**{}**")
            for cell in row
        ]

    alignments = [
        ":--" if index < table.label_column_count else "--:" for index in range(len(table.header))
    ]
    rows = [render_row(table.header), alignments, *map(render_row, table.rows)]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    if table.notes:
        lines += ["", escape_markdown(table.note)]
    return "\n".join(lines)


def render_text(table: Table) -> list[str]:
    """Render aligned lines without the note. An asterisk marks the best values."""
    rows = [
        [_render_inline(cell, _escape_plain_text, "*{}") for cell in row]
        for row in [table.header, *table.rows]
    ]
    return align_columns(rows, table.label_column_count)


def _escape_plain_text(text: str) -> str:
    return escape_control_characters(text).replace(MINUS_SIGN, "-").replace(FIGURE_SPACE, " ")


def _render_inline(cell: Cell, escape: Callable[[str], str], best_template: str) -> str:
    """Render the text and the suffix of `cell`."""
    text = escape(cell.text)
    if cell.is_best:
        text = best_template.format(text)
    return f"{text} {escape(cell.suffix)}" if cell.suffix else text


def _write_text(text: str, path: OutputPath) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text
