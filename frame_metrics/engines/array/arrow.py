"""View Arrow memory as NumPy arrays without copying, through the Arrow C stream interface.

The three C structs are declared with ctypes because importing a library for them would slow a first
call. On a Polars frame, the `new_process` benchmarks "first call, 10M rows, 100 string keys"
and "varied: 10% missing" take 50 to 80 ms in all. Importing pyarrow would add about 30 ms of CPU
time, and nanoarrow about 12 ms.

Two rules keep this module memory-safe:

- Every callback is a `PYFUNCTYPE`, which keeps the GIL. A `CFUNCTYPE` would release it, and the
  producer's `release` may free a Python object, such as the NumPy array behind a Polars buffer.
- An `_ArrowArray` owns its buffers and releases them when it is garbage-collected. Each NumPy view
  and each table of raw addresses is stored together with a reference to its owner.
"""

import ctypes
from collections.abc import Iterator, Mapping
from ctypes import POINTER, PYFUNCTYPE, byref, c_char_p, c_int, c_int64, c_void_p
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import Chunk, ChunkedColumn, Column, iter_chunk_slices

STRING_VIEW_DTYPE = np.dtype("V16")
# In the offset layout, the hash kernel reads up to this many bytes from the start of any string.
_STRING_READ_BYTES = 16

# Buffer indices, from the Arrow columnar format.
_VALIDITY_BUFFER = 0
_VALUES_BUFFER = 1  # Numbers, string offsets or string views.
_FIRST_TEXT_BUFFER = 2

# The dtype of the values buffer, by Arrow format string.
_NUMERIC_DTYPES: Mapping[bytes, DTypeLike] = {
    b"c": np.int8,
    b"s": np.int16,
    b"i": np.int32,
    b"l": np.int64,
    b"C": np.uint8,
    b"S": np.uint16,
    b"I": np.uint32,
    b"L": np.uint64,
    b"e": np.float16,
    b"f": np.float32,
    b"g": np.float64,
}
_STRING_DTYPES: Mapping[bytes, DTypeLike] = {
    b"u": np.int32,  # string
    b"z": np.int32,  # binary
    b"U": np.int64,  # large_string
    b"Z": np.int64,  # large_binary
    b"vu": STRING_VIEW_DTYPE,  # string_view
    b"vz": STRING_VIEW_DTYPE,  # binary_view
}

_ReleaseCallback = PYFUNCTYPE(None, c_void_p)
_ReadCallback = PYFUNCTYPE(c_int, c_void_p, c_void_p)
_get_capsule_pointer = PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ArrowStreamExporter(Protocol):
    """An object that exports one column, such as a Polars Series or a pyarrow ChunkedArray."""

    def __arrow_c_stream__(self) -> object: ...


class _OwnedStruct(ctypes.Structure):
    """A struct that the producer fills and the consumer must release exactly once."""

    # A class attribute, because module globals may already be cleared at interpreter shutdown.
    _get_address = staticmethod(ctypes.addressof)

    def __del__(self) -> None:
        if self.release:
            self.release(self._get_address(self))


class _ArrowSchema(_OwnedStruct):
    _fields_ = (
        ("format", c_char_p),
        ("name", c_void_p),
        ("metadata", c_void_p),
        ("flags", c_int64),
        ("n_children", c_int64),
        ("children", c_void_p),
        ("dictionary", c_void_p),
        ("release", _ReleaseCallback),
        ("private_data", c_void_p),
    )


class _ArrowArray(_OwnedStruct):
    _fields_ = (
        ("length", c_int64),
        ("null_count", c_int64),
        ("offset", c_int64),
        ("n_buffers", c_int64),
        ("n_children", c_int64),
        ("buffers", POINTER(c_void_p)),
        ("children", c_void_p),
        ("dictionary", c_void_p),
        ("release", _ReleaseCallback),
        ("private_data", c_void_p),
    )


class _ArrowArrayStream(ctypes.Structure):
    """A stream that is borrowed from its capsule. The capsule's destructor releases it."""

    _fields_ = (
        ("get_schema", _ReadCallback),
        ("get_next", _ReadCallback),
        ("get_last_error", PYFUNCTYPE(c_char_p, c_void_p)),
        ("release", _ReleaseCallback),
        ("private_data", c_void_p),
    )

    def read_into(self, output: _ArrowSchema | _ArrowArray) -> None:
        """Fill `output` with the schema or the next array, or raise the producer's error."""
        callback = self.get_schema if isinstance(output, _ArrowSchema) else self.get_next
        if error_code := callback(byref(self), byref(output)):
            message = (self.get_last_error(byref(self)) or b"").decode(errors="replace")
            raise OSError(error_code, f"cannot read the Arrow stream of a column: {message}")


class _BufferView:
    """Exposes one buffer to NumPy, read-only. As the base of the view, it keeps `owner` alive."""

    def __init__(self, owner: _ArrowArray, buffer_index: int, dtype: DTypeLike, size: int) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "data": (owner.buffers[buffer_index], True),
            "typestr": np.dtype(dtype).str,
            "shape": (size,),
            "version": 3,
        }


def _import_arrays(
    exporter: ArrowStreamExporter, supported_dtypes: Mapping[bytes, DTypeLike]
) -> tuple[list[_ArrowArray], DTypeLike]:
    """Return the non-empty arrays of `exporter` and the dtype of their values buffer."""
    capsule = exporter.__arrow_c_stream__()  # Must outlive `stream`; the arrays are independent.
    stream = _ArrowArrayStream.from_address(_get_capsule_pointer(capsule, b"arrow_array_stream"))
    schema = _ArrowSchema()
    stream.read_into(schema)
    if schema.dictionary or schema.format not in supported_dtypes:
        actual = "a dictionary-encoded column" if schema.dictionary else repr(schema.format)
        raise TypeError(f"expected an Arrow format in {list(supported_dtypes)}, got {actual}")
    arrays: list[_ArrowArray] = []
    while True:
        array = _ArrowArray()
        stream.read_into(array)
        if not array.release:  # A released array marks the end of the stream.
            return arrays, supported_dtypes[schema.format]
        if array.length:
            arrays.append(array)


def _view_chunk(array: _ArrowArray, dtype: DTypeLike, value_count: int) -> Chunk:
    """View the validity bitmap and `value_count` values of `array`, starting at its offset."""
    values = np.asarray(_BufferView(array, _VALUES_BUFFER, dtype, array.offset + value_count))
    bitmap = None
    if array.null_count and array.buffers[_VALIDITY_BUFFER]:
        byte_count = (array.offset + array.length + 7) // 8
        bitmap = np.asarray(_BufferView(array, _VALIDITY_BUFFER, np.uint8, byte_count))
    return Chunk(values[array.offset :], bitmap, array.offset)


def read_numeric_column(exporter: ArrowStreamExporter) -> Column:
    """View an integer or floating-point column that has at least one row."""
    arrays, dtype = _import_arrays(exporter, _NUMERIC_DTYPES)
    chunks = [_view_chunk(array, dtype, array.length) for array in arrays]
    if len(chunks) == 1 and chunks[0].validity_bitmap is None:
        return chunks[0].values
    return ChunkedColumn(chunks)


class StringBlock(NamedTuple):
    """Consecutive strings of one chunk.

    Attributes:
        row_count: The number of strings.
        descriptors: At least `row_count` string views, or at least `row_count + 1` offsets.
        buffer_addresses: The raw addresses of the text buffers that `descriptors` refer to.
        validity_mask: False for each null, or None if there are no nulls.
        owner: The object that keeps the memory at `buffer_addresses` alive.
    """

    row_count: int
    descriptors: Array
    buffer_addresses: Array
    validity_mask: Array | None
    owner: object


class _StringChunk(NamedTuple):
    """Like `StringBlock`, with the validity bitmap still packed."""

    row_count: int
    descriptors: Chunk
    buffer_addresses: Array
    owner: object


def _view_string_chunks(array: _ArrowArray, dtype: DTypeLike) -> list[_StringChunk]:
    """View a string array such that the hash kernel never reads beyond a buffer.

    Arrow does not guarantee padding. In the offset layout, the strings that start within the last
    `_STRING_READ_BYTES` bytes of text therefore become a second chunk, backed by a padded copy.
    """
    text_buffers = array.buffers[_FIRST_TEXT_BUFFER : array.n_buffers]
    addresses = np.array([address or 0 for address in text_buffers], np.int64)
    if dtype is STRING_VIEW_DTYPE:
        views = _view_chunk(array, dtype, array.length)
        return [_StringChunk(array.length, views, addresses, array)]

    chunk = _view_chunk(array, dtype, array.length + 1)
    offsets = chunk.values
    text_end = int(offsets[-1])
    # A key of the same dtype avoids converting all offsets.
    split_row = int(offsets.searchsorted(offsets.dtype.type(text_end - _STRING_READ_BYTES)))
    copy_start = int(offsets[split_row])
    padded_copy = np.zeros(2 * _STRING_READ_BYTES, np.uint8)
    ctypes.memmove(padded_copy.ctypes.data, int(addresses[0]) + copy_start, text_end - copy_start)
    return [
        _StringChunk(split_row, chunk, addresses, array),
        _StringChunk(
            row_count=array.length - split_row,
            descriptors=Chunk(
                offsets[split_row:], chunk.validity_bitmap, chunk.bit_offset + split_row
            ),
            # Rebased, so that the original offsets point into the copy.
            buffer_addresses=np.array([padded_copy.ctypes.data - copy_start], np.int64),
            owner=(array, padded_copy),
        ),
    ]


class StringColumn:
    """A string or binary column in any Arrow layout, as input for the JIT hash table."""

    def __init__(self, exporter: ArrowStreamExporter) -> None:
        arrays, dtype = _import_arrays(exporter, _STRING_DTYPES)
        self._chunks = [
            chunk
            for array in arrays
            for chunk in _view_string_chunks(array, dtype)
            if chunk.row_count
        ]
        self._chunk_bounds = [0, *accumulate(chunk.row_count for chunk in self._chunks)]

    def __len__(self) -> int:
        return self._chunk_bounds[-1]

    def iter_blocks(self, rows: slice) -> Iterator[StringBlock]:
        """Yield one block for each chunk that overlaps `rows`."""
        for index, chunk_rows in iter_chunk_slices(self._chunk_bounds, rows):
            chunk = self._chunks[index]
            yield StringBlock(
                row_count=chunk_rows.stop - chunk_rows.start,
                descriptors=chunk.descriptors.values[chunk_rows.start :],
                buffer_addresses=chunk.buffer_addresses,
                validity_mask=chunk.descriptors.unpack_validity(chunk_rows),
                owner=chunk.owner,
            )
