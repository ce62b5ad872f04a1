"""The kernel of the hash table that assigns consecutive codes to integer and string keys.

The table uses open addressing with linear probing. `hash_table.HashTable` owns its memory:

    buckets: int32[2**k]      entries: ENTRY_DTYPE[capacity]                text: uint8[]
    +----+                    +----------+-----------+---------+-----------+
    | -1 |  empty      code 0 | low_word | high_word | address | first_row |
    |  1 |-----------> code 1 | low_word | high_word | address | first_row |
    | -1 |                    +----------+-----------+----|----+-----------+
    |  0 |                    |  unused from header["key_count"] on        |
    +----+                    +---------------------------|----------------+
                                                          v  (long strings only)
                                            | string | string | free ...   |
                                     header["text_cursor"] ---^            ^--- header["text_end"]

A key is two little-endian 64-bit words. The lowest byte of `low_word` is its tag:

    key                    low_word                             high_word
    integer                0                                    the integer
    null                   -2 (tag 254)                         0
    short string, view     length (4 bytes), text bytes 0-3     text bytes 4-11    length <= 12
    short string, offsets  length (1 byte), text bytes 0-6      text bytes 7-14    length <= 15
    long string            255 (1 byte), length (7 bytes)       hash of the text

Unused text bytes are zero. Keys are equal if both words are equal and, for long strings, the text
is equal too. One table must receive only integers, only views or only offsets.

Code for long strings is generated only once such a string has occurred, because it is slower to
compile and to run. The kernel never allocates: it returns early, and the caller grows the table.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.jit.compiler import JitKernel
from frame_metrics.engines.array.jit.ir import IRBuilder, Pointer, RecordPointer, Value


def _make_record_dtype(*field_names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in field_names])


HEADER_DTYPE = _make_record_dtype("key_count", "key_capacity", "text_cursor", "text_end")
ENTRY_DTYPE = _make_record_dtype("low_word", "high_word", "address", "first_row")
# A key of the current tile that has been read and hashed, but not yet looked up.
STAGED_KEY_DTYPE = _make_record_dtype("low_word", "high_word", "address", "bucket")

EMPTY_BUCKET = -1
# Rows are processed in tiles, with two short loops over each, so that their cache misses overlap.
TILE_ROWS = 256
# Up to this many keys, the table is assumed to fit in cache.
MAX_CACHED_KEYS = 4096

_ENTRY_PREFETCH_DISTANCE_ROWS = 16
_TEXT_PREFETCH_DISTANCE_ROWS = 8
_INPUT_PREFETCH_DISTANCE_BYTES = 2048
# Prefetching reads staged keys beyond the end of the tile.
STAGING_ROWS = TILE_ROWS + _ENTRY_PREFETCH_DISTANCE_ROWS

_WORD_BYTES = 8
_KEY_BYTES = 2 * _WORD_BYTES
_TAG_BITS = 8
_TAG_MASK = 0xFF
_LONG_STRING_TAG = 0xFF
_NULL_LOW_WORD = -2  # A view cannot start with this word, as its length would be negative.
_MAX_SHORT_OFFSETS_BYTES = _KEY_BYTES - 1
_MAX_SHORT_VIEW_BYTES = 12

# The int32 fields of the Arrow view of a long string. Field 1 is a prefix of the text.
_VIEW_LENGTH = 0
_VIEW_BUFFER_INDEX = 2
_VIEW_OFFSET = 3

# Odd constants with well-mixed bits, as signed integers. The first is 2**64 / the golden ratio.
_FIBONACCI_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_SECOND_HASH_SEED = 0xC2B2AE3D27D4EB4F - 2**64


def _build_text_masks() -> Array:
    """For each length from 0 to 16, mask the bytes of a short key that contain text."""
    masks = np.zeros((_KEY_BYTES + 1, _KEY_BYTES), np.uint8)
    for length in range(_KEY_BYTES + 1):
        masks[length, 1 : 1 + length] = 0xFF  # Byte 0 is the tag.
    return masks.view(np.int64)


TEXT_MASKS = _build_text_masks()


class KeyInput[Buffer](NamedTuple):
    """The keys to encode. The `KeyReader` defines the format of `values`."""

    values: Buffer
    text_buffer_addresses: Buffer
    text_masks: Buffer  # Always `TEXT_MASKS`.
    validity_mask: Buffer | None


class TableMemory[Buffer, Records, Integer](NamedTuple):
    """The arrays of the table. See the diagram in the module docstring."""

    buckets: Buffer
    bucket_mask: Integer  # The number of buckets minus 1.
    entries: Records
    header: Records


class RowRange[Integer](NamedTuple):
    """The rows `start:stop` of a `KeyInput`. Row `i` is recorded as `first_row = i + offset`."""

    start: Integer
    stop: Integer
    offset: Integer


class _Key(NamedTuple):
    """A key in registers. `address` is meaningful only for a long string."""

    low_word: Value
    high_word: Value
    address: Value

    @classmethod
    def from_record(cls, record: RecordPointer) -> _Key:
        return cls(record["low_word"], record["high_word"], record["address"])

    def store_into(self, record: RecordPointer) -> None:
        record["low_word"] = self.low_word
        record["high_word"] = self.high_word
        record["address"] = self.address

    def is_long_string(self) -> Value:
        return (self.low_word & _TAG_MASK).equals(_LONG_STRING_TAG)

    def extract_long_length(self) -> Value:
        return self.low_word >> _TAG_BITS


class _RawKey(NamedTuple):
    """The result of a `KeyReader`.

    Attributes:
        key: The key, unless `is_long` is true. In that case it equals no key of a short string.
        is_long: Whether the row is a long string. None if the reader has no such case.
        locate_text: Emits the code for the address and the length of a long string.
    """

    key: _Key
    is_long: Value | None = None
    locate_text: Callable[[], tuple[Value, Value]] | None = None


# Emits the code that reads the key of one row.
type KeyReader = Callable[[KeyInput[Pointer], Value], _RawKey]


def read_integer_key(keys: KeyInput[Pointer], row: Value) -> _RawKey:
    """Read from an int64 array."""
    zero = row.coerce(0)
    return _RawKey(_Key(low_word=zero, high_word=keys.values[row], address=zero))


def read_entry_key(keys: KeyInput[Pointer], row: Value) -> _RawKey:
    """Read from the entries of a table, viewed as int64. Long strings are already hashed."""
    return _RawKey(_Key.from_record(RecordPointer(keys.values, ENTRY_DTYPE) + row))


def read_view_key(keys: KeyInput[Pointer], row: Value) -> _RawKey:
    """Read from Arrow string views, viewed as int64. The view of a short string is its key."""
    words = keys.values + row * 2
    fields = words.reinterpret(np.int32)

    def locate_text() -> tuple[Value, Value]:
        buffer_address = keys.text_buffer_addresses[fields[_VIEW_BUFFER_INDEX]]
        return buffer_address + fields[_VIEW_OFFSET], fields[_VIEW_LENGTH]

    key = _Key(low_word=words[0], high_word=words[1], address=row.coerce(0))
    return _RawKey(key, fields[_VIEW_LENGTH] > _MAX_SHORT_VIEW_BYTES, locate_text)


def read_offsets_key(keys: KeyInput[Pointer], row: Value) -> _RawKey:
    """Read from Arrow string offsets. It loads 15 bytes of text, however short the string is."""
    start = keys.values[row]
    length = keys.values[row + 1] - start
    address = keys.text_buffer_addresses[0] + start
    tag = length.minimum(_MAX_SHORT_OFFSETS_BYTES + 1)
    masks = keys.text_masks + tag * 2
    low_word = ((_load_word(address) << _TAG_BITS) & masks[0]) | tag
    high_word = _load_word(address + (_WORD_BYTES - 1)) & masks[1]
    key = _Key(low_word, high_word, address=row.coerce(0))
    return _RawKey(key, length > _MAX_SHORT_OFFSETS_BYTES, lambda: (address, length))


def _load_word(address: Value) -> Value:
    return address.to_pointer(np.int64)[0]


def _hash_words(first: Value, second: Value) -> Value:
    return (first ^ _FIBONACCI_MULTIPLIER).multiply_and_fold(second ^ _SECOND_HASH_SEED)


def _iter_word_offsets(builder: IRBuilder, length: Value) -> Iterator[tuple[Value, Value]]:
    """Yield byte offsets of pairs of words that cover a long string and stay within it.

    The caller's loop body is emitted twice: inside a generated loop over 16-byte steps, and after
    it for the last two words, which may overlap the earlier ones.
    """
    with builder.for_range(0, length - _KEY_BYTES, _KEY_BYTES) as offset:
        yield offset, offset + _WORD_BYTES
    yield (length - _KEY_BYTES).maximum(0), length - _WORD_BYTES


@JitKernel
def assign_codes(
    builder: IRBuilder,
    read_key: KeyReader,
    supports_long_strings: bool,
    keys: KeyInput[Pointer],
    table: TableMemory[Pointer, RecordPointer, Value],
    rows: RowRange[Value],
    codes: Pointer,
    staging: RecordPointer,
) -> None:
    """Write the code of each row to `codes`, inserting new keys into `table`.

    Returns the first row that was not encoded. That is less than `rows.stop` if the entries or the
    text are full, or if the row is a long string and `supports_long_strings` is false.
    """
    emitter = _HashEmitter(builder, read_key, supports_long_strings, keys, table, rows.offset)
    with builder.for_range(rows.start, rows.stop, TILE_ROWS) as tile_start:
        tile_stop = (tile_start + TILE_ROWS).minimum(rows.stop)
        if supports_long_strings:
            emitter.encode_tile_with_prefetching(tile_start, tile_stop, codes, staging)
        else:
            emitter.encode_tile_optimistically(tile_start, tile_stop, codes)
    builder.emit_return(rows.stop)


class _HashEmitter:
    """Emits the IR of `assign_codes`."""

    def __init__(
        self,
        builder: IRBuilder,
        read_key: KeyReader,
        supports_long_strings: bool,
        keys: KeyInput[Pointer],
        table: TableMemory[Pointer, RecordPointer, Value],
        row_offset: Value,
    ) -> None:
        self._builder = builder
        self._read_key = read_key
        self._supports_long_strings = supports_long_strings
        self._keys = keys
        self._table = table
        self._row_offset = row_offset

    def encode_tile_optimistically(self, start: Value, stop: Value, codes: Pointer) -> None:
        """Check only the home bucket of each key, and then probe for the keys that were not there.

        The first loop has no data-dependent branch, so the CPU overlaps its cache misses.
        """
        builder = self._builder
        code_union = builder.make_variable(0)  # The OR of all codes: negative after any miss.
        with builder.for_range(start, stop) as row:
            key = self._load_key(row)
            candidate = self._table.buckets[self._compute_home_bucket(key)]
            # An empty bucket is compared with entry 0, and gives EMPTY_BUCKET either way.
            is_match = self._matches_entry(key, candidate.maximum(0))
            code = is_match.select(candidate, EMPTY_BUCKET)
            codes[row] = code
            code_union.store(code_union | code)
        with (
            builder.if_then(code_union < 0),
            builder.for_range(start, stop) as row,
            builder.if_then(codes[row] < 0),
        ):
            key = self._load_key(row, return_if_long=True)
            codes[row] = self._find_or_insert(key, self._compute_home_bucket(key), row)

    def encode_tile_with_prefetching(
        self, start: Value, stop: Value, codes: Pointer, staging: RecordPointer
    ) -> None:
        """Hash all keys first, so that the buckets, entries and text can be prefetched."""
        builder = self._builder
        with builder.for_range(start, stop) as row:
            key = self._load_key(row)
            staged = staging + (row - start)
            bucket = self._compute_home_bucket(key)
            self._table.buckets.prefetch(bucket)
            key.store_into(staged)
            staged["bucket"] = bucket
        with builder.for_range(start, stop) as row:
            staged = staging + (row - start)
            with builder.if_then(self._table.header["key_count"] > MAX_CACHED_KEYS):
                self._prefetch_later_keys(staged)
            codes[row] = self._find_or_insert(_Key.from_record(staged), staged["bucket"], row)

    def _prefetch_later_keys(self, staged: RecordPointer) -> None:
        """Prefetch the entry of one later row, and the text of a nearer one.

        Beyond the end of the tile, `staged` holds zeros or the bucket indices of an earlier tile.
        Those are in bounds, because the number of buckets never decreases.
        """
        buckets = self._table.buckets
        entries = self._table.entries
        far_code = buckets[staged[_ENTRY_PREFETCH_DISTANCE_ROWS, "bucket"]]
        near_code = buckets[staged[_TEXT_PREFETCH_DISTANCE_ROWS, "bucket"]]
        entries.prefetch(far_code)
        entries[near_code.maximum(0), "address"].to_pointer(np.int64).prefetch(0)

    def _load_key(self, row: Value, *, return_if_long: bool = False) -> _Key:
        """Return the key of `row`.

        Without support for long strings, such a string gives a key that is in no table, or makes
        the kernel return if `return_if_long` is true.
        """
        key, is_long, locate_text = self._read_key(self._keys, row)
        if self._keys.validity_mask is not None:
            is_valid = self._keys.validity_mask[row] > 0
            key = _Key(
                low_word=is_valid.select(key.low_word, _NULL_LOW_WORD),
                high_word=is_valid.select(key.high_word, 0),
                address=key.address,
            )
            if is_long is not None:
                is_long = is_long & is_valid  # The view of a null may point anywhere.
        if is_long is None or locate_text is None:
            return key
        if self._supports_long_strings:
            return self._hash_if_long(key, is_long, locate_text)
        if return_if_long:
            with self._builder.if_then(is_long):
                self._builder.emit_return(row)
        return key

    def _hash_if_long(
        self, short_key: _Key, is_long: Value, locate_text: Callable[[], tuple[Value, Value]]
    ) -> _Key:
        builder = self._builder
        low_word = builder.make_variable(short_key.low_word)
        high_word = builder.make_variable(short_key.high_word)
        address = builder.make_variable(short_key.address)
        with builder.if_then(is_long):
            text, length = locate_text()
            low_word.store((length << _TAG_BITS) | _LONG_STRING_TAG)
            address.store(text)
            high_word.store(0)
            # The text of later rows usually follows in the same buffer.
            text.to_pointer(np.uint8).prefetch(_INPUT_PREFETCH_DISTANCE_BYTES)
            for first_offset, second_offset in _iter_word_offsets(builder, length):
                first_word = high_word + _load_word(text + first_offset)
                high_word.store(_hash_words(first_word, _load_word(text + second_offset)))
        return _Key(low_word.load(), high_word.load(), address.load())

    def _compute_home_bucket(self, key: _Key) -> Value:
        """Apply Fibonacci hashing, which takes the well-mixed upper half of a product."""
        product = _hash_words(key.low_word, key.high_word) * _FIBONACCI_MULTIPLIER
        return (product >> 32) & self._table.bucket_mask

    def _matches_entry(self, key: _Key, code: Value) -> Value:
        """Return whether `key` equals the key of the entry `code`."""
        builder = self._builder
        entry = self._table.entries + code
        differing_bits = builder.make_variable(
            (entry["low_word"] ^ key.low_word) | (entry["high_word"] ^ key.high_word)
        )
        if self._supports_long_strings:
            with builder.if_then(key.is_long_string() & differing_bits.equals(0)):
                entry_text = entry["address"]
                for offsets in _iter_word_offsets(builder, key.extract_long_length()):
                    for offset in offsets:
                        key_word = _load_word(key.address + offset)
                        entry_word = _load_word(entry_text + offset)
                        differing_bits.store(differing_bits | (key_word ^ entry_word))
        return differing_bits.equals(0)

    def _find_or_insert(self, key: _Key, home_bucket: Value, row: Value) -> Value:
        """Return the code of `key` by linear probing. It ends, as some bucket is always empty."""
        builder = self._builder
        buckets = self._table.buckets
        bucket = builder.make_variable(home_bucket)
        code = builder.make_variable(0)
        with builder.while_true() as break_if:
            code.store(buckets[bucket])
            with builder.if_then(code < 0):
                code.store(self._append_entry(key, row))
                buckets[bucket] = code
            break_if(self._matches_entry(key, code))
            bucket.store((bucket + 1) & self._table.bucket_mask)
        return code

    def _append_entry(self, key: _Key, row: Value) -> Value:
        """Store `key` and return its code. If the table is full, make the kernel return."""
        builder = self._builder
        header = self._table.header
        code = header["key_count"]
        text_cursor = header["text_cursor"]
        is_full = header["key_count"] >= header["key_capacity"]
        text_length = key.is_long_string().select(key.extract_long_length(), 0)
        if self._supports_long_strings:
            is_full |= text_cursor + text_length > header["text_end"]
        with builder.if_then(is_full):
            builder.emit_return(row)

        if self._supports_long_strings:
            with builder.for_range(0, text_length, _WORD_BYTES) as next_offset:
                # The last word is moved back so that it ends with the string.
                offset = next_offset.minimum(text_length - _WORD_BYTES)
                word = _load_word(key.address + offset)
                (text_cursor + offset).to_pointer(np.int64)[0] = word
            header["text_cursor"] = text_cursor + text_length
        entry = self._table.entries + code
        first_row = row + self._row_offset
        key._replace(address=text_cursor).store_into(entry)
        entry["first_row"] = first_row
        header["key_count"] = code + 1
        return code
