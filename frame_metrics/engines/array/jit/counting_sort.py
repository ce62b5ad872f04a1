"""A stable, multithreaded counting sort of a column by group code."""

import numpy as np
from numpy.typing import DTypeLike

from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import Column, GroupCodes
from frame_metrics.engines.array.jit.compiler import JitKernel
from frame_metrics.engines.array.jit.ir import IRBuilder, Pointer, Value
from frame_metrics.engines.threads import iter_blocks, map_parallel, partition_rows

# A cursor is prefetched earlier than the output, because the output address depends on it.
_CURSOR_PREFETCH_DISTANCE_ROWS = 32
_OUTPUT_PREFETCH_DISTANCE_ROWS = 16
_WORDS_PER_CACHE_LINE = 8


@JitKernel
def _count_codes(builder: IRBuilder, row_count: Value, codes: Pointer, counts: Pointer) -> None:
    with builder.for_range(0, row_count) as row:
        counts[codes[row]] += 1


@JitKernel
def _scatter_words(
    builder: IRBuilder,
    row_count: Value,
    codes: Pointer,
    words: Pointer,
    cursors: Pointer,
    output: Pointer,
) -> None:
    """Write each word to `output` at the cursor of its group, and advance that cursor."""

    def load_later_code(row: Value, distance: int) -> Value:
        return codes[(row + distance).minimum(row_count - 1)]

    with builder.for_range(0, row_count) as row:
        cursors.prefetch(load_later_code(row, _CURSOR_PREFETCH_DISTANCE_ROWS))
        later_position = cursors[load_later_code(row, _OUTPUT_PREFETCH_DISTANCE_ROWS)]
        output.prefetch(later_position + _WORDS_PER_CACHE_LINE)
        cursor = cursors + codes[row]
        position = cursor[0]
        word = words[row]
        next_position = position + 1
        output[position] = word
        cursor[0] = next_position


def sort_values_by_group(
    values: Column, codes: GroupCodes, dtype: DTypeLike
) -> tuple[Array, Array]:
    """Return `values` sorted by code as the 8-byte `dtype`, and the row count of each code."""
    partitions = partition_rows(len(values), min_rows=codes.group_count)

    def count_partition(partition: slice) -> Array:
        counts = np.zeros(codes.group_count, np.int64)
        for rows in iter_blocks(partition):
            _count_codes(rows.stop - rows.start, codes.read_block(rows), counts)
        return counts

    counts_by_partition = np.array(map_parallel(count_partition, partitions))
    group_counts = counts_by_partition.sum(axis=0)
    group_starts = np.cumsum(group_counts) - group_counts
    output = np.empty(len(values), np.int64)

    def scatter_partition(index: int) -> None:
        # Within each group, a partition writes after the rows of all earlier partitions.
        cursors = group_starts + counts_by_partition[:index].sum(axis=0)
        for rows in iter_blocks(partitions[index]):
            words = np.ascontiguousarray(values[rows], dtype).view(np.int64)
            _scatter_words(len(words), codes.read_block(rows), words, cursors, output)

    map_parallel(scatter_partition, range(len(partitions)))
    return output.view(dtype), group_counts
