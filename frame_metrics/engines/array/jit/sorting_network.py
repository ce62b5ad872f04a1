"""Sort the rows of a matrix with a sorting network, one row in each SIMD lane, and reduce them.

A network compares the same positions whatever the values are, so it has no branches, and one
instruction serves several rows.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.jit.compiler import JitKernel
from frame_metrics.engines.array.jit.ir import IRBuilder, Pointer, Value

# Several registers wide, so that loading the positions of a comparison is a small part of it.
_LANES = 16
_CACHE_LINE_BYTES = 64


class SortedRowSums(NamedTuple):
    """Reductions of each row's values x, less its center c. A NaN in a row makes `abs_sums` NaN.

    Attributes:
        abs_sums: The sum of |x - c|.
        weighted_sums: The sum of weights[i] * (x_(i) - c), over the values in ascending order.
        order_statistics: The value x_(i) for each requested rank i, by [rank, row].
    """

    abs_sums: Array
    weighted_sums: Array
    order_statistics: Array


@lru_cache(maxsize=16)
def build_network(width: int) -> Array:
    """Return the pairs of positions that Batcher's merge exchange compares (Knuth, 5.2.2M)."""
    pairs = [np.empty((0, 2), np.intp)]
    top_bit = 1 << (width - 1).bit_length() >> 1
    bit = top_bit
    while bit:
        merge_bit = top_bit
        selected_bit = 0
        distance = bit
        while distance:
            positions = np.arange(width - distance)
            positions = positions[positions & bit == selected_bit]
            pairs.append(np.column_stack([positions, positions + distance]))
            distance = merge_bit - bit
            merge_bit >>= 1
            selected_bit = bit
        bit >>= 1
    return np.concatenate(pairs).astype(np.int32)


@JitKernel
def _sort_and_reduce(
    builder: IRBuilder,
    row_count: Value,
    width: Value,
    matrix: Pointer,
    centers: Pointer,
    weights: Pointer,
    offset_count: Value,
    offsets: Pointer,
    store_offsets: Pointer,
    rank_count: Value,
    ranks: Pointer,
    vectors: Pointer,
    output_stride: Value,
    output: Pointer,
) -> None:
    """`vectors` holds position i of every lane at `i * _LANES`. `offsets` index it in pairs.

    `store_offsets` equals `offsets`. If LLVM knew that, it would turn each minimum into a masked
    store, which makes the kernel several times as slow on AMD processors.
    """
    zero = builder.to_value(0.0, _LANES)

    with builder.for_range(0, row_count, _LANES) as first_row:
        with builder.for_range(0, _LANES) as lane:
            row = (first_row + lane).minimum(row_count - 1)  # Lanes beyond the last row repeat it.
            row_values = matrix + row * width
            lane_values = vectors + lane
            with builder.for_range(0, width) as position:
                lane_values[position * _LANES] = row_values[position]
            lane_values[width * _LANES] = centers[row]

        # The network does not preserve NaN, so this sum, which detects it, comes first.
        center = vectors.load_floats(width * _LANES, _LANES)
        abs_sum = builder.make_variable(zero)
        with builder.for_range(0, width) as position:
            abs_sum.store(abs_sum + abs(vectors.load_floats(position * _LANES, _LANES) - center))

        with builder.for_range(0, offset_count, 2) as index:
            low = vectors.load_floats(offsets[index], _LANES)
            high = vectors.load_floats(offsets[index + 1], _LANES)
            vectors[store_offsets[index]] = low.minimum(high)
            vectors[store_offsets[index + 1]] = low.maximum(high)

        weighted_sum = builder.make_variable(zero)
        with builder.for_range(0, width) as position:
            deviations = vectors.load_floats(position * _LANES, _LANES) - center
            weighted_sum.store(weighted_sum + deviations * weights[position].splat(_LANES))
        output[first_row] = abs_sum.load()
        output[first_row + output_stride] = weighted_sum.load()
        with builder.for_range(0, rank_count) as index:
            order_statistic = vectors.load_floats(ranks[index] * _LANES, _LANES)
            output[first_row + (index + 2) * output_stride] = order_statistic


def reduce_sorted_rows(
    matrix: Array, centers: Array, weights: Array, ranks: Array
) -> SortedRowSums:
    """Reduce each row of `matrix`, which is not modified. `ranks` must be below its width."""
    row_count, width = matrix.shape
    offsets = build_network(width).ravel() * _LANES
    # A vector that straddles two cache lines takes twice as long to store.
    buffer = np.empty((width + 2) * _LANES)
    vectors = buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize :]
    output = np.empty((2 + len(ranks), row_count + _LANES))
    _sort_and_reduce(
        row_count,
        width,
        np.ascontiguousarray(matrix, np.float64),
        np.ascontiguousarray(centers, np.float64),
        np.ascontiguousarray(weights, np.float64),
        len(offsets),
        offsets,
        offsets,
        len(ranks),
        np.ascontiguousarray(ranks, np.int64),
        vectors,
        output.shape[1],
        output,
    )
    return SortedRowSums(output[0, :row_count], output[1, :row_count], output[2:, :row_count])
