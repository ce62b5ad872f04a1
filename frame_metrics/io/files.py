"""Expands input patterns to paths, and opens a path as bytes or as blocks of text."""

import codecs
import glob
import gzip
import io
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import cast
from urllib.parse import unquote

lazy import pyarrow as pa

from frame_metrics.io.columns import ColumnRoles, normalize_name

STANDARD_INPUT = Path("-")
BLOCK_SIZE = 4 << 20  # bytes
MAX_LINE_LENGTH = 16 << 20  # bytes

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# The transaction log of each table format, as a glob pattern in the table's root directory.
_TABLE_LOGS = {"Delta": "_delta_log", "Iceberg": "metadata/*.metadata.json*", "Hudi": ".hoodie"}


def expand_paths(patterns: Iterable[str]) -> list[Path]:
    """Return the distinct files that the file names, directories and glob `patterns` match."""
    paths_by_target: dict[Path, Path] = {}
    for pattern in patterns:
        paths = _expand_pattern(pattern)
        if not paths:
            raise FileNotFoundError(f"no file matches {pattern}")
        paths_by_target |= {path.resolve(): path for path in sorted(paths)}
    return list(paths_by_target.values())


def _expand_pattern(pattern: str) -> list[Path]:
    path = Path(pattern)
    if path == STANDARD_INPUT or (os.path.exists(pattern) and not path.is_dir()):  # noqa: PTH110
        return [path]
    # The longest prefix that exists is literal, even if it contains glob characters.
    prefix = next(filter(Path.exists, [path, *path.parents]), Path(path.anchor))
    escaped = Path(glob.escape(str(prefix)), path.relative_to(prefix))
    matches = glob.glob(str(escaped), recursive=True) if pattern else []  # noqa: PTH207
    visited_directories: set[Path] = set()
    paths = [file for match in matches for file in _iter_files(Path(match), visited_directories)]
    _validate_no_table_log(paths)
    return paths


def _iter_files(path: Path, visited_directories: set[Path]) -> Iterator[Path]:
    """Yield `path` or the files below it, following links. A broken link is yielded as a file."""
    if not path.is_dir():
        yield path
    elif (target := path.resolve()) not in visited_directories:
        visited_directories.add(target)
        for child in sorted(path.iterdir()):
            if not _is_metadata(child.name):
                yield from _iter_files(child, visited_directories)


def _validate_no_table_log(paths: Iterable[Path]) -> None:
    """Raise if a path is in a table whose log, not its directory, defines the current rows."""
    parents = {path.parent for path in paths}
    directories = {ancestor for parent in parents for ancestor in (parent.resolve() / "_").parents}
    for directory, (table_format, log) in product(sorted(directories), _TABLE_LOGS.items()):
        if any(directory.glob(log)):
            raise ValueError(
                f"{directory} is a table in {table_format} format, whose files include removed "
                "rows; export its current rows to Parquet, or score it as a LazyFrame in Python"
            )


def _is_metadata(name: str) -> bool:
    """Return whether `name` is a hidden file or a marker such as Spark's `_SUCCESS`."""
    return name.startswith(("_", ".")) and "=" not in name


def get_partition_values(path: Path, roles: ColumnRoles) -> dict[str, str | None]:
    """Return the requested key columns that Hive-style directories (`region=north`) define."""
    values: dict[str, str | None] = {}
    for directory_name in path.parent.parts:
        if "=" in directory_name:
            name, value = map(unquote, directory_name.split("=", 1))
            values[normalize_name(name)] = None if value == _HIVE_NULL else value
    return {
        name: values[normalize_name(name)]
        for name in roles.columns
        if name not in roles.numbers and normalize_name(name) in values
    }


def open_binary(path: Path) -> io.BufferedReader | gzip.GzipFile:
    """Open `path` or standard input for reading, decompressing a `.gz` file."""
    if path == STANDARD_INPUT:
        return cast("io.BufferedReader", sys.stdin.buffer)
    if path.suffix.lower() == ".gz":
        return gzip.open(path)
    return path.open("rb")


def read_line_blocks(
    path: Path, encoding: str | None, *, limit_line_length: bool = True
) -> Iterator[bytes]:
    """Yield the text of `path` as UTF-8, in blocks of whole lines that end with LF.

    The text stays in bytes, which Arrow parses without a copy.
    """
    with open_binary(path) as file:
        stream = pa.transcoding_input_stream(pa.PythonFile(file, "r"), encoding or "utf-8", "utf-8")
        chunk = stream.read(BLOCK_SIZE).removeprefix(codecs.BOM_UTF8)
        if b"\0" in chunk[:4]:  # UTF-16 without a byte order mark is also valid UTF-8
            raise UnicodeError
        line_parts: list[bytes] = []
        line_length = 0
        while chunk:
            next_chunk = stream.read(BLOCK_SIZE)
            # A CR at the end of the chunk can be the first half of a CRLF.
            end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
            if end and next_chunk:
                yield _normalize_lines(b"".join([*line_parts, memoryview(chunk)[:end]]))
                line_parts = [chunk[end:]]
            else:
                line_parts.append(chunk)
            line_length = len(chunk) - end if end else line_length + len(chunk)
            if limit_line_length and line_length > MAX_LINE_LENGTH:
                raise ValueError(f"a line exceeds the limit of {MAX_LINE_LENGTH >> 20} MB")
            chunk = next_chunk
        if last_block := b"".join(line_parts):
            yield _normalize_lines(last_block.removesuffix(b"\n") + b"\n")


def _normalize_lines(block: bytes) -> bytes:
    """Validate `block` as UTF-8, and translate its line endings to LF."""
    if not block.isascii():
        block.decode()
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
