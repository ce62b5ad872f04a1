"""Escape, truncate and align user-supplied text for each output format."""

import html
import re
import unicodedata
from collections.abc import Sequence

from frame_metrics.evaluation.labels import escape_control_characters

FIGURE_SPACE = "\u2007"  # as wide as a digit
MINUS_SIGN = "\u2212"

_TRUNCATED_TAIL_LENGTH = 20
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, LaTeX would parse these as an argument of the preceding line break.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        FIGURE_SPACE: r"\hphantom{0}",
        MINUS_SIGN: "$-$",
        "²": r"\textsuperscript{2}",
        "±": r"$\pm$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
    }
)
# A colon or a dot is special only where it could start an autolink.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=//)|(?<=www)\.")


def escape_html(text: str) -> str:
    return html.escape(escape_control_characters(text))


def escape_latex(text: str) -> str:
    escaped = escape_control_characters(text).translate(_LATEX_ESCAPES)
    return re.sub("-(?=-)", "-{}", escaped)  # prevents the ligatures for dashes


def escape_markdown(text: str) -> str:
    single_line = escape_control_characters(re.sub(r"\s+", " ", text))
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", single_line)


def escape_unprintable(text: str) -> str:
    """Replace every unprintable character by its escape sequence, for output to a terminal."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def truncate_middle(text: str, max_length: int = 80) -> str:
    """Shorten `text` to `max_length`, keeping its end, where similar labels often differ."""
    if len(text) <= max_length:
        return text
    head_length = max_length - _TRUNCATED_TAIL_LENGTH - 1
    return f"{text[:head_length]}…{text[-_TRUNCATED_TAIL_LENGTH:]}"


def get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    wide_count = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    combining_count = sum(unicodedata.category(character) == "Mn" for character in text)
    return len(text) + wide_count - combining_count


def align_columns(rows: Sequence[Sequence[str]], left_count: int) -> list[str]:
    """Pad `rows` to lines: the first `left_count` columns left-aligned, the rest right-aligned."""
    widths = [max(map(get_display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, (text, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - get_display_width(text))
            cells.append(text + padding if index < left_count else padding + text)
        lines.append("  ".join(cells).rstrip())
    return lines
