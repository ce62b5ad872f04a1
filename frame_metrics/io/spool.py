"""Stores batches from a single-pass reader, so that they can be scanned repeatedly."""

import os
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import polars as pl
from polars.io.plugins import register_io_source
lazy import pyarrow as pa

from frame_metrics.io.columns import ROW_NUMBER, select_column
from frame_metrics.io.numbers import parse_number

MAX_BYTES_IN_MEMORY = 32 << 20


class SpooledBatch(NamedTuple):
    offset: int  # in bytes, from the start of the spool
    byte_count: int
    row_count: int
    first_row_number: int


class Spool:
    """An anonymous temporary file with one Arrow IPC stream per batch.

    It is scanned through an I/O plugin, because Polars' IPC scan would map the whole file.
    """

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._read_lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    @property
    def byte_count(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def write_batch(self, table: pa.Table) -> SpooledBatch:
        """Append `table`, which must have rows. Consecutive row numbers are not stored."""
        row_count = len(table)
        first_row_number = table[ROW_NUMBER][0].as_py()
        if table[ROW_NUMBER][-1].as_py() == first_row_number + row_count - 1:
            table = table.drop_columns(ROW_NUMBER)
        offset = self.byte_count
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write(table)
        try:
            byte_count = self._file.write(sink.getvalue())
        except OSError as error:
            raise OSError(
                f"cannot write the rows to a temporary file; set TMPDIR to another directory: "
                f"{error}"
            ) from None
        return SpooledBatch(offset, byte_count, row_count, first_row_number)

    def scan_batches(
        self, batches: Iterable[SpooledBatch], number_columns: Collection[str], decimal_mark: str
    ) -> pl.LazyFrame:
        """Return a LazyFrame of `batches`, parsing any `number_columns` that are still text."""
        read_batches = partial(self._read_batches, list(batches), number_columns, decimal_mark)
        if self.byte_count <= MAX_BYTES_IN_MEMORY:
            return pl.concat(read_batches()).lazy()
        return register_io_source(read_batches, schema=next(read_batches()).schema)

    def _read_batches(
        self,
        batches: list[SpooledBatch],
        number_columns: Collection[str],
        decimal_mark: str,
        columns: list[str] | None = None,
        predicate: pl.Expr | None = None,
        row_limit: int | None = None,
        _batch_size: int | None = None,
    ) -> Iterator[pl.DataFrame]:
        """Yield `batches`. The parameters from `columns` on are those of a Polars I/O source."""
        for batch in batches:
            with self._read_lock:
                self._file.seek(batch.offset)
                data = self._file.read(batch.byte_count)
            table = pa.ipc.open_stream(data).read_all()
            names = columns or sorted({*table.column_names, ROW_NUMBER})
            frame = pl.DataFrame({name: _decode_column(table, name, batch) for name in names})
            for name in number_columns:
                if frame.schema.get(name) == pl.String:
                    numbers = parse_number(select_column(name), decimal_mark)
                    frame = frame.with_columns(numbers.alias(name))
            frame = frame[:row_limit]
            yield frame if predicate is None else frame.filter(predicate)
            if row_limit is not None:
                row_limit -= len(frame)
                if row_limit == 0:
                    return


def _decode_column(table: pa.Table, name: str, batch: SpooledBatch) -> pl.Series:
    if name not in table.column_names:
        start = batch.first_row_number
        return pl.int_range(start, start + batch.row_count, eager=True)
    if not pa.types.is_dictionary(table[name].type):
        values = pl.Series(table[name])
        return values.cast(pl.Int64) if name == ROW_NUMBER else values
    encoded = table[name].combine_chunks()
    return pl.Series(encoded.dictionary).gather(pl.Series(encoded.indices))
