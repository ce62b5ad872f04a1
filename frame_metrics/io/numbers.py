"""Parses text as numbers. An unparsable cell is an error, never a missing value."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import polars as pl
lazy import pyarrow as pa

from frame_metrics.errors import format_value
from frame_metrics.io.columns import (
    ROW_NUMBER,
    describe_invalid_cell,
    select_column,
    validate_cells,
)

_MISSING_PATTERN = r"(?i)^(|na|n/a|#n/a|nan|null|none|<na>|nat|\\n)$"
_OTHER_MARK = {".": ",", ",": "."}
# Thousands separators besides "." and ",": two apostrophes and three kinds of space.
_GROUP_SEPARATORS = "'\u2019 \u00a0\u202f"
_MARK_SAMPLE_CELLS = 1000  # searched first, which usually determines the decimal mark


def strip_missing(text: pl.Expr) -> pl.Expr:
    """Strip the whitespace around `text`, and replace missing-value markers with null."""
    stripped = text.str.strip_chars()
    return pl.when(~stripped.str.contains(_MISSING_PATTERN)).then(stripped)


def strip_zero_fraction(text: pl.Expr) -> pl.Expr:
    """Rewrite "1.0" and "1,00" as "1", and leave other text unchanged."""
    return text.str.replace(r"^(-?\d+)[.,]00?$", "$1")


def parse_integer(text: pl.Expr) -> pl.Expr:
    """Parse `text` as Int64; null where it is not an integer."""
    return text.cast(pl.Int64, strict=False)


def parse_number(text: pl.Expr, decimal_mark: str) -> pl.Expr:
    """Parse `text` as Float64, allowing thousands separators; null where it is not a number."""
    separator = f"[{_OTHER_MARK[decimal_mark]}{_GROUP_SEPARATORS}]"
    text = text.str.strip_chars().str.replace("−", "-", literal=True)
    # Groups of three digits, or India's groups of two before the last three.
    groups = rf"(\d{{0,2}}({separator}\d{{3}})*|\d?({separator}\d\d)+){separator}\d{{3}}"
    is_grouped = text.str.contains(rf"^[-+]?[1-9]{groups}(\{decimal_mark}\d*)?$")
    text = pl.when(is_grouped).then(text.str.replace_all(separator, "")).otherwise(text)
    if decimal_mark == ",":
        text = pl.when(~text.str.contains(".", literal=True)).then(text.str.replace(",", "."))
    return text.cast(pl.Float64, strict=False)


class NumberParser:
    """Parses the numbers of a set of files with one decimal mark.

    The first cell that is a number with only one of the marks determines it. Until then, cells
    such as "1,234" stay text, and `resolve_mark` gives the mark to parse them with.

    Attributes:
        known_mark: The decimal mark, once it is given or determined.
    """

    def __init__(self, known_mark: str | None) -> None:
        self.known_mark = known_mark
        self._hint = "correct it, or set --decimal or --na"
        self._default_mark = "."
        self._ambiguous_cells: dict[str, str] = {}  # the first that contains each mark
        self._unexpected_cell: str | None = None  # the first with a mark unusual for its file

    def parse_columns(
        self, table: pa.Table, names: Sequence[str], path: Path
    ) -> dict[str, pa.ChunkedArray]:
        """Parse the text columns `names` of a batch of `path` as float64, unless ambiguous."""
        if not names:
            return {}
        if self.known_mark is None:
            delimiter = (table.schema.metadata or {}).get(b"delimiter")
            self._default_mark = "," if delimiter == b";" else "."
            cells = pl.DataFrame(table.select([ROW_NUMBER, *names]))
            if any(cells[name].str.contains("[.,]").any() for name in names):
                self._detect_mark(cells, names, path)
                if self.known_mark is None:
                    return {name: table[name] for name in names}
        return {name: self._parse_column(table.select([ROW_NUMBER, name]), name) for name in names}

    def resolve_mark(self) -> str:
        """Return the decimal mark, after all files are read. Raise if it is ambiguous."""
        if self.known_mark is not None:
            return self.known_mark
        if self._unexpected_cell or len(self._ambiguous_cells) > 1:
            cell = self._unexpected_cell or self._ambiguous_cells[","]
            raise ValueError(f"{cell} has an ambiguous decimal mark; set --decimal to . or ,")
        return next(iter(self._ambiguous_cells), self._default_mark)

    def _detect_mark(self, cells: pl.DataFrame, names: Sequence[str], path: Path) -> None:
        """Select the mark that can parse the first cell that only one mark can parse."""
        texts = cells.select(pl.concat_list(map(select_column, names)).explode().alias("text"))
        is_point_number, is_comma_number = (
            parse_number(pl.col("text"), mark).is_not_null() for mark in ".,"
        )
        for rows in (texts.head(_MARK_SAMPLE_CELLS), texts):
            decisive = rows.filter(is_point_number != is_comma_number).head(1)
            if not decisive.is_empty():
                self.known_mark = "." if decisive.select(is_point_number).item() else ","
                self._hint += (
                    f" (the decimal mark is {self.known_mark!r}, from "
                    f"{format_value(decisive.item())} in {path})"
                )
                return
        for name in names:
            self._parse_column(cells.select(ROW_NUMBER, select_column(name)).to_arrow(), name)
            for mark in ".,":
                has_mark = select_column(name).str.contains(mark, literal=True)
                if cell := describe_invalid_cell(cells.lazy(), name, has_mark):
                    self._ambiguous_cells.setdefault(mark, f"{path}: {cell}")
                    if mark != self._default_mark:
                        self._unexpected_cell = self._unexpected_cell or f"{path}: {cell}"

    def _parse_column(self, table: pa.Table, name: str) -> pa.ChunkedArray:
        mark = self.known_mark or "."
        if mark == ".":
            with suppress(pa.ArrowInvalid):  # Arrow's cast is several times faster
                return table[name].cast(pa.float64())
        cells = pl.DataFrame(table)
        values = cells.select(parse_number(select_column(name), mark)).to_series()
        validate_cells(
            cells.filter(values.is_null()).lazy(),
            name,
            strip_missing(select_column(name)).is_not_null(),
            f"is not a number; {self._hint}",
        )
        return values.to_arrow()
