"""The cells of a table, their estimated widths, and the partition of columns that are too wide."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

type Row = Sequence[Cell]

# Advance widths of Computer Modern in em, rounded up within each class of characters.
_CHARACTER_WIDTHS = {
    character: width
    for characters, width in {
        ".,:;!'|[]il": 0.28,
        " jf-": 0.34,
        "()Itrs": 0.4,
        "aceogz/*_²\u20070123456789": 0.5,
        "bdhknpquvxyJS": 0.56,
        "%m#": 0.84,
        "M": 0.92,
        "W": 1.03,
    }.items()
    for character in characters
}
_DEFAULT_CHARACTER_WIDTH = 0.78
BOLD_WIDTH_FACTOR = 1.16


class Cell(NamedTuple):
    """One cell of a table.

    Attributes:
        suffix: Follows `text` on the same line if the table fits, and is never bold.
        subtext: A second line in HTML, in parentheses in other formats, absent in plain text.
        outcome: "failed" or "warned" if the value violated a check.
        fill: From 0 to 1, the length of a bar or the shade of a heat map in HTML.
        color: The color of a marker before the text in HTML.
    """

    text: str
    suffix: str = ""
    subtext: str = ""
    is_best: bool = False
    outcome: str = ""
    fill: float | None = None
    color: str = ""

    @property
    def annotation(self) -> str:
        """What follows `text` in a format that has no styles."""
        subtext = f"({self.subtext})" if self.subtext else ""
        return " ".join(filter(None, [self.suffix, subtext, self.outcome.upper()]))


def estimate_text_width(text: str) -> float:
    """Estimate the width of `text` in em."""
    return sum(map(_get_character_width, text))


def _get_character_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF":
        return 1.0
    return _CHARACTER_WIDTHS.get(character, _DEFAULT_CHARACTER_WIDTH)


def partition_columns(
    widths: Sequence[float], label_column_count: int, max_width: float
) -> list[list[int]]:
    """Partition the value columns into the fewest blocks within `max_width`, of similar lengths.

    Each block is a list of column indices that starts with the label columns.
    """
    available = max_width - sum(widths[:label_column_count])

    def fill_blocks(max_length: int) -> list[list[int]]:
        blocks: list[list[int]] = [[]]
        used = 0.0
        for index in range(label_column_count, len(widths)):
            if blocks[-1] and (used + widths[index] > available or len(blocks[-1]) == max_length):
                blocks.append([])
                used = 0.0
            blocks[-1].append(index)
            used += widths[index]
        return blocks

    greedy = fill_blocks(len(widths))
    balanced = fill_blocks(-((label_column_count - len(widths)) // len(greedy)))
    return [[*range(label_column_count), *block] for block in min(balanced, greedy, key=len)]
