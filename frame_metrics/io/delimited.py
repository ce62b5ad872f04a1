"""Reads delimited text with Arrow's CSV reader, which validates the cell count of every row."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.csv as pa_csv

from frame_metrics.engines.threads import THREAD_COUNT
from frame_metrics.io.columns import (
    MAX_HEADER_ROW,
    ROW_NUMBER,
    ColumnRoles,
    add_unrequested_columns,
)
from frame_metrics.io.files import read_line_blocks
from frame_metrics.io.numbers import NumberParser
from frame_metrics.io.options import ReadOptions

type _Table = pa.Table
type _InvalidRow = pa_csv.InvalidRow

MAX_COLUMNS = 100_000
MAX_MULTILINE_ROW_LENGTH = 1 << 20  # bytes

_PARSER_THREADS = min(THREAD_COUNT, 4)  # more would wait for the thread that spools the rows
_TRAILING_CELL = "frame_metrics trailing cell"
_CANDIDATE_DELIMITERS = ",;\t| "
_ALIGNMENT_SPACES = re.compile(rb"(?m)^ +| +$|(?<= ) +")
_NUMBER_PATTERN = r" *[-+.,\d]+(?:[eE][-+]?\d+)?"


class _Header(NamedTuple):
    cells: list[str]
    delimiter: str
    row_number: int
    last_line_number: int  # exceeds row_number if a quoted cell contains a line break
    row_width: int  # the cell count of a data row, which a trailing delimiter changes by one


class _HeaderScore(NamedTuple):
    """Evidence that a row is the header, in decreasing order of priority."""

    match_count: int
    has_width_of_next_row: bool
    has_explicit_delimiter: bool  # any delimiter other than a space
    cell_count: int


def read_delimited(
    path: Path,
    roles: ColumnRoles,
    partition_columns: Collection[str],
    options: ReadOptions,
    number_parser: NumberParser,
) -> Iterator[pa.Table]:
    """Yield batches of text cells, with the `delimiter` in their schema metadata.

    Once `number_parser` knows the decimal mark, plain numbers are parsed along with the rows.
    """
    blocks = read_line_blocks(path, options.encoding)
    first_block = next(blocks, b"")
    if not first_block.strip():
        return
    lines = list(islice(io.BytesIO(first_block), 2 * MAX_HEADER_ROW))
    header = _detect_header([line.decode() for line in lines], roles, options.delimiter)
    if len(header.cells) > MAX_COLUMNS:
        raise ValueError(f"the header has more than {MAX_COLUMNS:,} columns")
    cells = header.cells[: header.row_width]
    names_by_index = add_unrequested_columns(
        roles.match_header(cells, partition_columns), len(cells)
    )
    if header.row_width > len(cells):
        names_by_index[len(cells)] = _TRAILING_CELL

    header_length = sum(map(len, lines[: header.last_line_number]))
    blocks = chain([first_block[header_length:]], blocks)
    if header.delimiter == " ":
        blocks = (_ALIGNMENT_SPACES.sub(b"", block) for block in blocks)
    yield from _BlockParser(header, names_by_index, roles, number_parser).parse_blocks(blocks)


def _detect_header(lines: list[str], roles: ColumnRoles, delimiter: str | None) -> _Header:
    """Return the first row and delimiter with the highest `_HeaderScore`."""
    candidates = []
    line_indices = range(len(lines[:MAX_HEADER_ROW]))
    for line_index, candidate in product(line_indices, delimiter or _CANDIDATE_DELIMITERS):
        remaining_lines = lines[line_index:]
        if candidate == " ":
            remaining_lines = [line.strip(" \n") for line in remaining_lines]
        reader = csv.reader(remaining_lines, delimiter=candidate, skipinitialspace=True)
        try:
            cells = next(reader)
        except csv.Error:  # a title line need not be valid CSV
            continue
        last_line_number = line_index + reader.line_num
        next_cells = cells
        with suppress(csv.Error):
            next_cells = next(filter(any, reader), cells)
        shorter, longer = sorted([cells, next_cells], key=len)
        has_trailing_delimiter = longer[len(shorter) :] == [""]
        row_width = len(next_cells if has_trailing_delimiter else cells)
        header = _Header(cells, candidate, line_index + 1, last_line_number, row_width)
        score = _HeaderScore(
            match_count=roles.count_matches(cells[:MAX_COLUMNS]),
            has_width_of_next_row=row_width == len(next_cells) > 1,
            has_explicit_delimiter=candidate != " ",
            cell_count=len(cells),
        )
        candidates.append((score, header))
        matches_all_columns = score.match_count == len(roles.columns)
        if matches_all_columns and score.has_width_of_next_row and score.has_explicit_delimiter:
            break
    if not candidates:
        return _Header(cells=[], delimiter=",", row_number=1, last_line_number=1, row_width=0)
    _, header = max(candidates, key=lambda candidate: candidate[0])
    return header


class _ParsedBlock(NamedTuple):
    """The result for one block of lines. Row numbers are 1-based and relative to the block."""

    text: bytes
    table: _Table | None  # None if there is an invalid row
    blank_row_numbers: list[int]  # the rows that `table` omits
    invalid_row: _InvalidRow | None
    unfinished_row: bytes  # the text of a last row that ends inside quotes


class _BlockParser:
    """Parses blocks of whole lines in parallel, assuming that each starts outside quotes.

    A block that follows an unfinished row is parsed again, together with that row.
    """

    def __init__(
        self,
        header: _Header,
        names_by_index: dict[int, str],
        roles: ColumnRoles,
        number_parser: NumberParser,
    ) -> None:
        self._header = header
        self._number_parser = number_parser
        self._names = list(names_by_index.values())
        self._all_names = [
            names_by_index.get(index, f"{ROW_NUMBER} {index}") for index in range(header.row_width)
        ]
        self._number_names = set(roles.numbers)
        self._has_plain_numbers = True
        # Appended to a block with quotes. It has too many cells, both as a row of its own and as
        # the end of a quoted cell, so Arrow passes it to the handler with any unfinished row.
        self._sentinel = 'end of block"' + header.delimiter * header.row_width

    def parse_blocks(self, blocks: Iterator[bytes]) -> Iterator[pa.Table]:
        """Yield the rows of each block, with the column `ROW_NUMBER`."""
        last_row_number = self._header.row_number
        unfinished_row = b""
        with ThreadPoolExecutor(_PARSER_THREADS) as executor:
            for block in executor.map(self._parse_block, blocks, buffersize=_PARSER_THREADS + 1):
                if unfinished_row:
                    block = self._parse_block(unfinished_row + block.text)
                yield self._build_batch(block, last_row_number)
                assert block.table is not None
                last_row_number += len(block.table) + len(block.blank_row_numbers)
                unfinished_row = block.unfinished_row
                if len(unfinished_row) > MAX_MULTILINE_ROW_LENGTH:
                    raise ValueError(
                        f"row {last_row_number + 1} has a quote that is not closed within 1 MB"
                    )
        if unfinished_row:
            raise ValueError(
                f"row {last_row_number + 1} has a quote that is never closed; check whether the "
                "file is truncated"
            )

    def _parse_block(self, text: bytes) -> _ParsedBlock:
        decimal_mark = self._number_parser.known_mark
        if decimal_mark is not None and self._has_plain_numbers:
            try:
                return self._read_csv(text, decimal_mark)
            except pa.ArrowInvalid:  # `NumberParser` accepts more formats, and names the row
                self._has_plain_numbers = False
        return self._read_csv(text, decimal_mark=None)

    def _read_csv(self, text: bytes, decimal_mark: str | None) -> _ParsedBlock:
        """Parse `text` with Arrow. Without `decimal_mark`, the numbers stay text."""
        blank_row_numbers: list[int] = []
        invalid_rows: list[pa_csv.InvalidRow] = []
        unfinished_row = b""

        def handle_invalid_row(row: pa_csv.InvalidRow) -> str:
            nonlocal unfinished_row
            if row.text.endswith(self._sentinel):
                unfinished_row = row.text.removesuffix(self._sentinel).encode()
            elif row.text.strip(f" \t\x1a{self._header.delimiter}"):  # 0x1A ends a DOS file
                invalid_rows.append(row)
                return "error"
            else:
                blank_row_numbers.append(row.number)
            return "skip"

        has_quotes = b'"' in text
        data = text + f"{self._sentinel}\n".encode() if has_quotes or not text else text
        float_names = self._number_names if decimal_mark else ()
        types = {name: pa.float64() if name in float_names else pa.string() for name in self._names}
        try:
            table = pa_csv.read_csv(
                pa.py_buffer(data),
                pa_csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=self._all_names
                ),
                pa_csv.ParseOptions(
                    delimiter=self._header.delimiter,
                    quote_char='"' if has_quotes else False,
                    newlines_in_values=has_quotes,
                    ignore_empty_lines=False,
                    invalid_row_handler=handle_invalid_row,
                ),
                pa_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=types,
                    include_columns=self._names,
                    null_values=[""],
                    strings_can_be_null=True,
                    decimal_point=decimal_mark or ".",
                ),
            )
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise
            return _ParsedBlock(text, None, [], invalid_rows[0], b"")
        return _ParsedBlock(text, table, blank_row_numbers, None, unfinished_row)

    def _build_batch(self, block: _ParsedBlock, row_offset: int) -> pa.Table:
        """Validate the rows of `block`, and number them as in the file."""
        if (row := block.invalid_row) is not None:
            raise self._build_cell_count_error(row_offset + row.number, row.actual_columns)
        assert block.table is not None
        row_count = len(block.table) + len(block.blank_row_numbers)
        row_numbers = np.arange(row_offset + 1, row_offset + 1 + row_count)
        if block.blank_row_numbers:
            row_numbers = np.delete(row_numbers, np.array(block.blank_row_numbers) - 1)
        table = block.table.append_column(ROW_NUMBER, pl.Series(row_numbers).to_arrow())
        if _TRAILING_CELL in self._names:
            has_text = pl.Series(table[_TRAILING_CELL]).str.strip_chars() != ""
            if has_text.any():
                row_number = row_numbers[has_text.arg_true()[0]]
                raise self._build_cell_count_error(row_number, self._header.row_width)
            table = table.drop_columns(_TRAILING_CELL)
        if b'"' in block.text:
            self._validate_multiline_cells(table)
        return table.replace_schema_metadata({"delimiter": self._header.delimiter})

    def _build_cell_count_error(self, row_number: int, cell_count: int) -> ValueError:
        header_count = len(self._header.cells)
        row_width = self._header.row_width
        reference, expected_count = "the header", header_count
        if row_width not in (header_count, cell_count):
            reference, expected_count = "the first row", row_width
        counts = f"cells than {reference} ({cell_count}, expected {expected_count})"
        if cell_count < expected_count:
            return ValueError(
                f"row {row_number} has fewer {counts}; check whether the file is truncated"
            )
        fix = "quote the cells that contain the delimiter"
        if row_number == self._header.row_number + 1 and cell_count == expected_count + 1:
            fix += ", or write the file from R with row.names=FALSE"
        return ValueError(f"row {row_number} has more {counts}; {fix}")

    def _validate_multiline_cells(self, table: pa.Table) -> None:
        """Raise if two unbalanced quotes merged several rows into one cell.

        The merged row has a valid cell count. It is detected by a line break in the cell that is
        preceded by the remaining cells of one row and followed by the leading cells of the next.
        """
        delimiter = f"\\x{ord(self._header.delimiter):02x}"
        patterns = [
            _NUMBER_PATTERN if name in self._number_names else f"[^\n{delimiter}]*"
            for name in self._all_names
        ]
        text_names = {field.name for field in table.schema if field.type == pa.string()}
        for index, name in enumerate(self._all_names):
            if name not in text_names:
                continue
            cells = table[name].combine_chunks()
            _validity, _offsets, characters = cells.buffers()
            if characters is None or b"\n" not in characters.to_pybytes():
                continue
            row_end = "".join(delimiter + pattern for pattern in patterns[index + 1 :])
            row_start = "".join(pattern + delimiter for pattern in patterns[:index])
            is_merged = pc.match_substring_regex(cells, f"{row_end}\n{row_start}")
            if len(row_numbers := table[ROW_NUMBER].filter(is_merged)):
                raise ValueError(
                    f"row {row_numbers[0].as_py()} has a quote that is closed in a later row; "
                    "remove or escape the quote"
                )
