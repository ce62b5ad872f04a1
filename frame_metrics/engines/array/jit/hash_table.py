"""Allocate and grow the JIT hash table, and encode a column with it on several threads.

See `hash_kernel` for the memory layout and the key format.
"""

from typing import NamedTuple, NoReturn

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.arrow import STRING_VIEW_DTYPE, StringColumn
from frame_metrics.engines.array.columns import (
    Chunk,
    ChunkedColumn,
    Column,
    GroupCodes,
    iter_aligned_blocks,
    read_native_block,
)
from frame_metrics.engines.array.jit.compiler import Static
from frame_metrics.engines.array.jit.hash_kernel import (
    EMPTY_BUCKET,
    ENTRY_DTYPE,
    HEADER_DTYPE,
    MAX_CACHED_KEYS,
    STAGED_KEY_DTYPE,
    STAGING_ROWS,
    TEXT_MASKS,
    KeyInput,
    KeyReader,
    RowRange,
    TableMemory,
    assign_codes,
    read_entry_key,
    read_integer_key,
    read_offsets_key,
    read_view_key,
)
from frame_metrics.engines.threads import iter_blocks, map_blocks, map_parallel, partition_rows

INITIAL_KEY_CAPACITY = 2048  # A power of two, as the number of buckets must be.
INITIAL_TEXT_BYTES = 1 << 16
_GROWTH_FACTOR = 4
# A low load factor avoids collisions, which matters more than size while the table is in cache.
_BUCKETS_PER_KEY_IN_CACHE = 8
_BUCKETS_PER_KEY = 4
_BLOCK_SCALE = 2
_NO_TEXT_BUFFERS = np.empty(0, np.int64)


class HashTable:
    """Assigns the codes 0, 1, 2, ... to distinct keys in order of first occurrence.

    The table copies its keys, so it does not depend on the input after a call. It is not
    thread-safe.
    """

    def __init__(self) -> None:
        self._has_long_strings = False
        self._staging = np.zeros(STAGING_ROWS, STAGED_KEY_DTYPE)
        self._allocate(INITIAL_KEY_CAPACITY, INITIAL_TEXT_BYTES)

    def _allocate(self, key_capacity: int, text_bytes: int) -> None:
        """Replace the memory of the table by empty arrays."""
        is_in_cache = key_capacity <= MAX_CACHED_KEYS
        buckets_per_key = _BUCKETS_PER_KEY_IN_CACHE if is_in_cache else _BUCKETS_PER_KEY
        self._buckets = np.full(key_capacity * buckets_per_key, EMPTY_BUCKET, np.int32)
        self._entries = np.zeros(key_capacity, ENTRY_DTYPE)
        self._text = np.empty(text_bytes, np.uint8)
        self._header = np.zeros((), HEADER_DTYPE)
        self._header["key_capacity"] = key_capacity
        self._header["text_cursor"] = self._text.ctypes.data
        self._header["text_end"] = self._text.ctypes.data + text_bytes

    def __len__(self) -> int:
        return int(self._header["key_count"])

    def __reduce__(self) -> NoReturn:
        raise TypeError("a HashTable contains raw addresses, so it cannot be pickled or copied")

    @property
    def first_rows(self) -> Array:
        """For each code, the index of the row in which its key first occurred."""
        return self._entries["first_row"][: len(self)]

    @property
    def integer_keys(self) -> Array:
        """For each code, its key. Valid only for a table of integers."""
        return self._entries["high_word"][: len(self)]

    def encode(self, keys: Column | StringColumn, rows: slice) -> Array:
        """Return the int32 codes of `keys[rows]`, inserting the keys that are new."""
        codes = np.empty(rows.stop - rows.start, np.int32)
        if isinstance(keys, StringColumn):
            self._encode_strings(keys, rows, codes)
        else:
            self._encode_integers(keys, rows, codes)
        return codes

    def merge(self, other: HashTable) -> Array:
        """Insert the keys of `other`, and return the code in this table for each of its codes."""
        self._has_long_strings |= other._has_long_strings
        return self._insert_entries(other._entries[: len(other)])

    def _encode_integers(self, keys: Column, rows: slice, codes: Array) -> None:
        for block in iter_aligned_blocks(rows, [keys], _BLOCK_SCALE):
            values, validity_mask = read_native_block(keys, block)
            values = values.astype(np.int64, copy=False)
            key_input = KeyInput(values, _NO_TEXT_BUFFERS, TEXT_MASKS, validity_mask)
            block_codes = codes[block.start - rows.start : block.stop - rows.start]
            self._assign_codes(read_integer_key, key_input, block_codes, block.start)

    def _encode_strings(self, keys: StringColumn, rows: slice, codes: Array) -> None:
        start = 0
        for block in keys.iter_blocks(rows):  # `block` keeps the text buffers alive.
            has_views = block.descriptors.dtype == STRING_VIEW_DTYPE
            read_key = read_view_key if has_views else read_offsets_key
            values = block.descriptors.view(np.int64) if has_views else block.descriptors
            key_input = KeyInput(values, block.buffer_addresses, TEXT_MASKS, block.validity_mask)
            block_codes = codes[start : start + block.row_count]
            self._assign_codes(read_key, key_input, block_codes, rows.start + start)
            start += block.row_count

    def _insert_entries(self, entries: Array) -> Array:
        """Insert `entries`, whose text the caller keeps alive, and return their codes."""
        previous_count = len(self)
        codes = np.empty(len(entries), np.int32)
        key_input = KeyInput(entries.view(np.int64), _NO_TEXT_BUFFERS, TEXT_MASKS, None)
        self._assign_codes(read_entry_key, key_input, codes, row_offset=0)
        # The kernel recorded indices into `entries`. Translate them to the original rows.
        new_first_rows = self.first_rows[previous_count:]
        new_first_rows[:] = entries["first_row"][new_first_rows]
        return codes

    def _assign_codes(
        self, read_key: KeyReader, keys: KeyInput[Array], codes: Array, row_offset: int
    ) -> None:
        """Run the kernel until `codes` is filled, resolving the cause of each early return."""
        next_row = 0
        while True:
            next_row = assign_codes(
                Static(read_key),
                Static(self._has_long_strings),
                keys,
                TableMemory(self._buckets, len(self._buckets) - 1, self._entries, self._header),
                RowRange(next_row, len(codes), row_offset),
                codes,
                self._staging,
            )
            if next_row == len(codes):
                return
            if len(self) == len(self._entries):
                used_text_bytes = int(self._header["text_cursor"]) - self._text.ctypes.data
                text_bytes = max(len(self._text), _GROWTH_FACTOR * used_text_bytes)
                self._rehash(_GROWTH_FACTOR * len(self._entries), text_bytes)
            elif self._has_long_strings:
                self._rehash(len(self._entries), _GROWTH_FACTOR * len(self._text))
            else:
                self._has_long_strings = True

    def _rehash(self, key_capacity: int, text_bytes: int) -> None:
        """Move all keys to larger arrays. They are reinserted in order, so no code changes."""
        old_entries = self._entries[: len(self)]
        old_text = self._text  # `old_entries` points into this array until it is reinserted.
        self._allocate(key_capacity, text_bytes)
        self._insert_entries(old_entries)
        del old_text


class _EncodedPartition(NamedTuple):
    table: HashTable
    codes: Array
    # Whether the table has keys beyond the shared prefix, whose codes differ between partitions.
    has_local_codes: bool


def hash_encode(keys: Column | StringColumn) -> GroupCodes:
    """Encode a non-empty column with one table per thread, and merge the tables into the first."""
    first, *others = map_parallel(
        lambda rows: _encode_partition(keys, rows), partition_rows(len(keys))
    )
    chunks = [Chunk(first.codes)]
    for partition in others:
        codes = partition.codes
        if partition.has_local_codes:
            codes = _remap_codes(codes, first.table.merge(partition.table))
        chunks.append(Chunk(codes))
    representative_rows = first.table.first_rows.copy()
    return GroupCodes(
        ChunkedColumn(chunks), len(first.table), representative_rows=representative_rows
    )


def _encode_partition(keys: Column | StringColumn, partition: slice) -> _EncodedPartition:
    """Encode `keys[partition]` with a new table.

    Every table starts with the same prefix of the column. With few distinct keys, all threads then
    assign the same codes, and no remapping is needed. The codes use the narrowest unsigned dtype,
    because the page faults of new memory cost as much as hashing.
    """
    table = HashTable()
    table.encode(keys, slice(0, min(MAX_CACHED_KEYS, partition.start)))
    shared_key_count = len(table)
    codes = np.empty(partition.stop - partition.start, np.uint8)
    for rows in iter_blocks(partition, scale=_BLOCK_SCALE):
        block_codes = table.encode(keys, rows)
        start = rows.start - partition.start
        required_dtype = np.min_scalar_type(len(table))
        if required_dtype != codes.dtype:
            wider_codes = np.empty(len(codes), required_dtype)
            wider_codes[:start] = codes[:start]
            codes = wider_codes
        codes[start : start + len(block_codes)] = block_codes
    return _EncodedPartition(table, codes, has_local_codes=len(table) > shared_key_count)


def _remap_codes(codes: Array, mapping: Array) -> Array:
    """Return `mapping[codes]`, overwriting `codes` if the result has the same dtype."""
    dtype = np.min_scalar_type(mapping.max())
    remapped = codes if dtype == codes.dtype else np.empty(len(codes), dtype)

    def remap_block(rows: slice) -> None:
        remapped[rows] = mapping.take(codes[rows])

    map_blocks(remap_block, len(codes))
    return remapped
