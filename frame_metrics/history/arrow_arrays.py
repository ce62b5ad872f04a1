"""Conversions to and from Arrow arrays that do not import pandas.

`pa.array` and `to_numpy` import pandas if it is installed, which would delay every page of a Polars
frame. These functions exchange buffers instead, for the types that a recording consists of.
"""

from collections.abc import Sequence

import numpy as np
lazy import pyarrow as pa

from frame_metrics.engines import Array


def to_arrow_array(values: Array) -> pa.Array:
    """Convert a one-dimensional array. NaN remains NaN, and does not become null."""
    if values.dtype.kind not in "iuf":
        return pa.array(values)
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_arrow_strings(values: Sequence[str]) -> pa.Array:
    encoded = [value.encode() for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers).cast(pa.string())


def to_numpy_array(column: pa.ChunkedArray) -> Array:
    """Convert a column, with NaN for null. The result may be a read-only view."""
    is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if column.null_count or not is_numeric or not len(column):
        return np.asarray(column.to_numpy())
    return np.from_dlpack(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
