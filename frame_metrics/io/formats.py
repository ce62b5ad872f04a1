"""Selects the reader for a file's format, and reads Parquet and Arrow IPC."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

import polars as pl
lazy import pyarrow as pa

from frame_metrics.errors import require_extra
from frame_metrics.io.columns import ROW_NUMBER, ColumnRoles, add_unrequested_columns
from frame_metrics.io.delimited import read_delimited
from frame_metrics.io.files import STANDARD_INPUT, get_partition_values, open_binary
from frame_metrics.io.json_text import read_json
from frame_metrics.io.numbers import NumberParser
from frame_metrics.io.options import ReadOptions
lazy from frame_metrics.io.workbook import read_workbook

type _ColumnSelector = Callable[[pl.LazyFrame], pl.LazyFrame]

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# The formats that spreadsheets write, which can contain empty rows and total rows.
SPREADSHEET_SUFFIXES = (*DELIMITED_SUFFIXES, ".xlsx")
TEXT_SUFFIXES = (*SPREADSHEET_SUFFIXES, *JSON_SUFFIXES)
_PARQUET_SUFFIXES = (".parquet", ".pq")
_ARROW_SUFFIXES = (".arrow", ".arrows", ".ipc", ".feather")

_ARROW_STREAM_MARKER = b"\xff\xff\xff\xff"


def detect_suffix(path: Path) -> str:
    """Return the suffix of the file's format; for standard input, by its first bytes."""
    if path != STANDARD_INPUT:
        return Path(path.name.lower().removesuffix(".gz")).suffix
    first_bytes = open_binary(path).peek(4)[:4]
    if first_bytes == _ARROW_STREAM_MARKER:
        return ".arrows"
    return ".json" if first_bytes[:1] in b"[{" else ".csv"


def open_file(
    path: Path,
    suffix: str,
    roles: ColumnRoles,
    options: ReadOptions,
    number_parser: NumberParser,
    includes_unrequested: bool,
) -> Iterator[pa.Table] | pl.LazyFrame:
    """Open the columns in `roles` under their requested names.

    The other columns are included for a spreadsheet, or with `includes_unrequested`.

    Returns:
        A LazyFrame if the file can be scanned repeatedly and its numbers need no parsing.
        Otherwise a single-pass iterator of batches, which also have the column `ROW_NUMBER`.
    """
    partition_columns = list(get_partition_values(path, roles))
    if suffix in DELIMITED_SUFFIXES:
        return read_delimited(path, roles, partition_columns, options, number_parser)
    if suffix in JSON_SUFFIXES:
        return read_json(path, roles, partition_columns, options, includes_unrequested)
    if suffix == ".xlsx":
        require_extra("openpyxl", "excel", "reading xlsx")
        return read_workbook(path, roles, partition_columns, options)
    if suffix in _PARQUET_SUFFIXES + _ARROW_SUFFIXES:
        select = partial(_select_columns, roles, partition_columns, includes_unrequested)
        return _open_columnar_file(path, suffix, roles, select)
    supported = [*DELIMITED_SUFFIXES, *JSON_SUFFIXES, *_PARQUET_SUFFIXES, *_ARROW_SUFFIXES, ".xlsx"]
    raise ValueError(f"unsupported file suffix {suffix!r}; use one of {', '.join(supported)}")


def _open_columnar_file(
    path: Path, suffix: str, roles: ColumnRoles, select: _ColumnSelector
) -> Iterator[pa.Table] | pl.LazyFrame:
    if path == STANDARD_INPUT or _is_arrow_stream(path):
        return _read_arrow_streams(path, select)
    scan = pl.scan_parquet if suffix in _PARQUET_SUFFIXES else pl.scan_ipc
    frame = scan(path, glob=False)
    if frame.select(pl.len()).collect().item() == 0:
        return iter(())
    frame = select(frame)
    if any(frame.collect_schema().get(name) == pl.String for name in roles.numbers):
        batches = (
            frame.with_row_index(ROW_NUMBER, 1).cast({pl.Categorical: pl.String}).collect_batches()
        )
        return (batch.to_arrow() for batch in batches)
    return frame


def _is_arrow_stream(path: Path) -> bool:
    with open_binary(path) as stream:
        return stream.read(len(_ARROW_STREAM_MARKER)) == _ARROW_STREAM_MARKER


def _read_arrow_streams(path: Path, select: _ColumnSelector) -> Iterator[pa.Table]:
    """Read streams until the end of the input, which can be several concatenated streams."""
    first_row_number = 1
    first_schema = None
    with open_binary(path) as stream:
        while stream.peek(1):
            for batch in pa.ipc.open_stream(stream):
                frame = select(pl.DataFrame(batch).lazy()).cast({pl.Categorical: pl.String})
                first_schema = first_schema or frame.collect_schema()
                if frame.collect_schema() != first_schema:
                    raise ValueError(
                        f"row {first_row_number} starts a stream with other columns or types; "
                        "write each stream to its own file"
                    )
                yield frame.with_row_index(ROW_NUMBER, first_row_number).collect().to_arrow()
                first_row_number += len(batch)


def _select_columns(
    roles: ColumnRoles,
    partition_columns: Collection[str],
    includes_unrequested: bool,
    frame: pl.LazyFrame,
) -> pl.LazyFrame:
    header = frame.collect_schema().names()
    names_by_index = roles.match_header(header, partition_columns)
    if includes_unrequested:
        names_by_index = add_unrequested_columns(names_by_index, len(header))
    return frame.select(pl.nth(index).alias(name) for index, name in names_by_index.items())
