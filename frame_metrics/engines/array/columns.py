"""Columns that are read one block of rows at a time, and the group codes of their rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from frame_metrics.engines import Array
from frame_metrics.engines.threads import iter_blocks, map_blocks

# With shorter chunks on average, concatenating them is cheaper than processing each one separately.
_MIN_ALIGNED_CHUNK_ROWS = 1 << 13


class LazyColumn:
    """A column whose blocks are computed by `read_block` on access and are not stored."""

    def __init__(self, row_count: int, read_block: Callable[[slice], Array]) -> None:
        self._row_count = row_count
        self._read_block = read_block

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, rows: slice) -> Array:
        return self._read_block(rows)


class MaskedBlock[Buffer = Array](NamedTuple):
    """Values in their storage dtype. They are unspecified where `validity_mask` is false."""

    values: Buffer
    validity_mask: Buffer | None


class Chunk(NamedTuple):
    """Values with an optional Arrow validity bitmap, in which row 0 is bit `bit_offset`."""

    values: Array
    validity_bitmap: Array | None = None
    bit_offset: int = 0

    def unpack_validity(self, rows: slice) -> Array | None:
        """Return the boolean validity mask of `rows`, or None if the chunk has no bitmap."""
        if self.validity_bitmap is None:
            return None
        first_byte, first_bit = divmod(self.bit_offset + rows.start, 8)
        bit_count = first_bit + rows.stop - rows.start
        bits = np.unpackbits(self.validity_bitmap[first_byte:], count=bit_count, bitorder="little")
        return bits[first_bit:].view(bool)


class ChunkedColumn:
    """A numeric column of one or more chunks, which may have nulls. Slicing reads a null as NaN."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        self.has_nulls = any(chunk.validity_bitmap is not None for chunk in chunks)
        self.chunk_bounds = [0, *accumulate(len(chunk.values) for chunk in chunks)]

    def __len__(self) -> int:
        return self.chunk_bounds[-1]

    def __getitem__(self, rows: slice) -> Array:
        values, validity_mask = self.read_masked(rows)
        return values if validity_mask is None else np.where(validity_mask, values, np.nan)

    def read_masked(self, rows: slice) -> MaskedBlock:
        """Return `rows` in the storage dtype. Values within a single chunk are not copied."""
        chunk_slices = [
            (self._chunks[index], chunk_rows)
            for index, chunk_rows in iter_chunk_slices(self.chunk_bounds, rows)
        ]
        if not chunk_slices:
            return MaskedBlock(self._chunks[0].values[:0], None)
        values = _concatenate([chunk.values[chunk_rows] for chunk, chunk_rows in chunk_slices])
        if not self.has_nulls:
            return MaskedBlock(values, None)
        masks = []
        for chunk, chunk_rows in chunk_slices:
            mask = chunk.unpack_validity(chunk_rows)
            masks.append(
                np.ones(chunk_rows.stop - chunk_rows.start, bool) if mask is None else mask
            )
        return MaskedBlock(values, _concatenate(masks))


type Column = Array | LazyColumn | ChunkedColumn


class GroupCodes(NamedTuple):
    """The group of each row, as an integer code.

    Attributes:
        values: The code of each row. JIT kernels use it as an index without a bounds check, so it
            must be in `range(group_count)`.
        group_count: The number of codes, including any that no row uses.
        is_key_ordered: Whether sorting by code also sorts by key.
        representative_rows: A row index for each code, if encoding produced them as a by-product.
        first_key: The key of code 0, if each code is an integer key minus a constant.
    """

    values: Column
    group_count: int
    is_key_ordered: bool = False
    representative_rows: Array | None = None
    first_key: int | None = None

    def read_block(self, rows: slice) -> Array:
        """Return the codes of `rows` as a contiguous index array."""
        return np.ascontiguousarray(self.values[rows], dtype=np.intp)


class ColumnSource(Protocol):
    """The interface of an in-memory frame that the array engine requires."""

    @property
    def row_count(self) -> int: ...

    def get_numeric_column(self, name: Hashable) -> Column: ...


class ArrayColumnSource(NamedTuple):
    """A `ColumnSource` over a mapping or a sequence of arrays."""

    columns: Any
    row_count: int

    def get_numeric_column(self, name: Hashable) -> Column:
        return np.asarray(self.columns[name])


def _concatenate(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def iter_chunk_slices(chunk_bounds: Sequence[int], rows: slice) -> Iterator[tuple[int, slice]]:
    """Yield the index of each chunk that overlaps `rows`, and the overlap relative to the chunk."""
    first_chunk = bisect_right(chunk_bounds, rows.start) - 1
    for index in range(first_chunk, bisect_left(chunk_bounds, rows.stop)):
        chunk_start = chunk_bounds[index]
        start = max(rows.start, chunk_start)
        stop = min(rows.stop, chunk_bounds[index + 1])
        yield index, slice(start - chunk_start, stop - chunk_start)


def iter_aligned_blocks(rows: slice, columns: Sequence[Column], scale: int) -> Iterator[slice]:
    """Like `iter_blocks`, but also split at the bounds of long chunks, to avoid copying."""
    bounds = {rows.start, rows.stop}
    for column in columns:
        if not isinstance(column, ChunkedColumn):
            continue
        if len(column) > _MIN_ALIGNED_CHUNK_ROWS * len(column.chunk_bounds):
            bounds.update(bound for bound in column.chunk_bounds if rows.start < bound < rows.stop)
    for start, stop in pairwise(sorted(bounds)):
        yield from iter_blocks(slice(start, stop), scale=scale)


def read_native_block(column: Column, rows: slice) -> MaskedBlock:
    """Return `rows` as a JIT kernel reads them: contiguous, native-endian and of a machine type."""
    if isinstance(column, ChunkedColumn):
        values, validity_mask = column.read_masked(rows)
    else:
        values = column[rows]
        validity_mask = None
    dtype = values.dtype.newbyteorder("=")
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):  # float16 and longdouble
        dtype = np.dtype(np.float64)
    return MaskedBlock(np.ascontiguousarray(values, dtype), validity_mask)


def materialize_column(column: Column, dtype: DTypeLike = np.float64) -> Array:
    """Return `column` as one array. It may be the user's own array, so do not modify it."""
    if isinstance(column, np.ndarray):
        return column.astype(dtype, copy=False)
    values = np.empty(len(column), dtype)

    def copy_block(rows: slice) -> None:
        values[rows] = column[rows]

    map_blocks(copy_block, len(column))
    return values


def take_lazily(values: Array, indices: Column) -> LazyColumn:
    """Return `values[indices]` as a lazy column."""
    return LazyColumn(len(indices), lambda rows: values.take(indices[rows]))


def broadcast_to_rows(group_values: Array, codes: GroupCodes | None, row_count: int) -> Column:
    """Return the value of each row's group. `codes=None` means a single group."""
    if codes is None:
        return LazyColumn(row_count, lambda rows: np.full(rows.stop - rows.start, group_values[0]))
    return take_lazily(group_values, codes.values)
