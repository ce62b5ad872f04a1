"""Encode key columns as integer group codes.

Encoding can cost more than the metrics themselves, so the cheapest valid method is selected:

- Direct encoding, for integers in a narrow range: the code is the key minus a constant.
- Direct encoding followed by compaction, for a wider range in which many codes would be unused.
- Hashing, for all other keys.
"""

from collections.abc import Callable
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
lazy import pandas as pd

from frame_metrics.engines import Array
from frame_metrics.engines.array.arrow import ArrowStreamExporter, StringColumn
from frame_metrics.engines.array.columns import (
    Column,
    GroupCodes,
    LazyColumn,
    iter_aligned_blocks,
    materialize_column,
    take_lazily,
)
from frame_metrics.engines.array.dispatch import should_compile
from frame_metrics.engines.threads import iter_blocks, map_blocks, map_parallel, partition_rows
from frame_metrics.planning.aggregation import Engine
lazy from frame_metrics.engines.array.jit.hash_table import hash_encode

# The number of leading rows from which the range of an integer key is guessed.
_PROBE_ROWS = 1024
# A minimum up to this value is treated as 0, so that the keys serve as codes without a subtraction.
_MAX_NEGLIGIBLE_MINIMUM = 8
# If more than this fraction of the codes is used, renumbering them does not pay off.
_MAX_COMPACTED_FRACTION = 0.8
# Finding a minimum and maximum is cheap per row, so it uses larger blocks and partitions.
_RANGE_SCAN_SCALE = 8
# The size of the first batch in the search for representative rows.
_MIN_SEARCH_ROWS = 4096
_SEARCH_ROWS_PER_CODE = 8

# Lower bounds for hashing without the JIT, in the work units of `dispatch`.
_INTEGER_HASH_COST_PER_ROW = 4
_STRING_HASH_COST_PER_ROW = 12


def encode_integers(keys: Column, engine: Engine) -> GroupCodes:
    """Encode an integer column that has no nulls."""
    row_count = len(keys)
    if not row_count:
        return GroupCodes(np.empty(0, np.intp), 0, is_key_ordered=True)
    probe = keys[0 : min(row_count, _PROBE_ROWS)]
    if int(probe.max()) - int(probe.min()) > _get_max_direct_range(row_count):
        return _hash_integers(keys, engine)  # Saves the pass of `find_integer_range`.
    minimum, maximum = find_integer_range(keys)
    return _encode_bounded_integers(keys, minimum, maximum, engine)


def find_integer_range(keys: Column) -> tuple[int, int]:
    """Return the minimum and maximum of `keys`. A small positive minimum is returned as 0."""
    probe_minimum = keys[0 : min(len(keys), _PROBE_ROWS)].min()
    may_start_at_zero = 0 <= probe_minimum <= _MAX_NEGLIGIBLE_MINIMUM

    def find_block_range(block: Array) -> tuple[int, int]:
        if may_start_at_zero and block.dtype.isnative:
            # One reduction suffices: viewed as unsigned, any negative key has the top bit set.
            unsigned_maximum = int(block.view(f"u{block.itemsize}").max())
            if unsigned_maximum < 2 ** (8 * block.itemsize - 1):
                return 0, unsigned_maximum
        return int(block.min()), int(block.max())

    def find_block_ranges(partition: slice) -> list[tuple[int, int]]:
        blocks = iter_aligned_blocks(partition, [keys], _RANGE_SCAN_SCALE)
        return [find_block_range(keys[rows]) for rows in blocks]

    partitions = partition_rows(len(keys), scale=_RANGE_SCAN_SCALE)
    minima, maxima = zip(*chain(*map_parallel(find_block_ranges, partitions)), strict=True)
    minimum = min(minima)
    return (0 if 0 <= minimum <= _MAX_NEGLIGIBLE_MINIMUM else minimum), max(maxima)


def encode_directly(keys: Column, first_key: int, group_count: int) -> GroupCodes:
    """Return the codes `keys - first_key`, all of which must be in `range(group_count)`."""

    def subtract_first_key(rows: slice) -> Array:
        return keys[rows].astype(np.intp, copy=False) - first_key

    values = LazyColumn(len(keys), subtract_first_key) if first_key else keys
    return GroupCodes(values, group_count, is_key_ordered=True, first_key=first_key)


def _get_max_direct_range(row_count: int) -> int:
    """Return the widest key range for which a lookup table is cheaper than hashing."""
    return 4 * row_count + 1024


def _get_max_uncompacted_range(row_count: int) -> int:
    """Return the key range below which carrying unused codes is cheaper than finding them."""
    return min(row_count // 16 + 256, 1 << 17)


def _encode_bounded_integers(
    keys: Column, minimum: int, maximum: int, engine: Engine
) -> GroupCodes:
    row_count = len(keys)
    key_range = maximum - minimum
    if key_range > _get_max_direct_range(row_count) or maximum >= 2**63:
        return _hash_integers(keys, engine)
    codes = encode_directly(keys, minimum, key_range + 1)
    return codes if key_range < _get_max_uncompacted_range(row_count) else _compact_codes(codes)


def _compact_codes(codes: GroupCodes) -> GroupCodes:
    """Find a representative row for each code, and renumber the codes if many are unused."""
    row_count = len(codes.values)

    def record_row_numbers(partition: slice) -> Array:
        # Row numbers start at 1, so that 0 marks an unused code.
        table = np.zeros(codes.group_count, np.min_scalar_type(row_count))
        for rows in iter_blocks(partition):
            table[codes.read_block(rows)] = np.arange(
                rows.start + 1, rows.stop + 1, dtype=table.dtype
            )
        return table

    # Each thread writes to its own table, to avoid contention for cache lines.
    partitions = partition_rows(row_count, min_rows=codes.group_count // 4)
    row_numbers = reduce(np.maximum, map_parallel(record_row_numbers, partitions))
    used_codes = np.flatnonzero(row_numbers != 0)
    if len(used_codes) > _MAX_COMPACTED_FRACTION * codes.group_count:
        return codes._replace(representative_rows=row_numbers.astype(np.intp) - 1)
    new_codes = np.zeros(codes.group_count, np.min_scalar_type(len(used_codes)))
    new_codes[used_codes] = np.arange(len(used_codes))
    return GroupCodes(
        take_lazily(new_codes, LazyColumn(row_count, codes.read_block)),
        len(used_codes),
        is_key_ordered=True,
        representative_rows=row_numbers[used_codes].astype(np.intp) - 1,
    )


def _hash_integers(keys: Column, engine: Engine) -> GroupCodes:
    if should_compile(
        "hash integers", engine, row_count=len(keys), cost_per_row=_INTEGER_HASH_COST_PER_ROW
    ):
        return hash_encode(keys)
    return encode_objects(materialize_column(keys, np.int64))


def encode_strings(
    keys: ArrowStreamExporter, row_count: int, engine: Engine, fallback: Callable[[], GroupCodes]
) -> GroupCodes:
    """Hash a string or binary column in its Arrow memory, or call `fallback` without the JIT."""
    if row_count and should_compile(
        "hash strings", engine, row_count=row_count, cost_per_row=_STRING_HASH_COST_PER_ROW
    ):
        return hash_encode(StringColumn(keys))
    return fallback()


def encode_objects(keys: Any) -> GroupCodes:
    """Encode any NumPy or pandas array with the hash table of pandas."""
    indices, distinct_keys = pd.factorize(keys)
    codes = GroupCodes(indices, len(distinct_keys))
    is_missing = indices < 0
    return add_missing_code(codes, is_missing) if is_missing.any() else codes


def add_missing_code(codes: GroupCodes, is_missing: Column) -> GroupCodes:
    """Append one code, and assign it to the rows where `is_missing` is true."""

    def read_block(rows: slice) -> Array:
        return np.where(is_missing[rows], codes.group_count, codes.read_block(rows))

    values = LazyColumn(len(is_missing), read_block)
    return GroupCodes(values, codes.group_count + 1, codes.is_key_ordered)


def ravel_code_pairs(outer: GroupCodes, inner: GroupCodes, stride: int) -> LazyColumn:
    """Return `outer * stride + inner` for each row."""

    def read_block(rows: slice) -> Array:
        block = outer.read_block(rows) * stride
        block += inner.read_block(rows)
        return block

    return LazyColumn(len(outer.values), read_block)


def combine_codes(outer: GroupCodes, inner: GroupCodes, engine: Engine) -> GroupCodes:
    """Encode the composite key (`outer`, `inner`)."""
    pairs = ravel_code_pairs(outer, inner, inner.group_count)
    codes = _encode_bounded_integers(pairs, 0, outer.group_count * inner.group_count - 1, engine)
    is_key_ordered = codes.is_key_ordered and outer.is_key_ordered and inner.is_key_ordered
    return codes._replace(is_key_ordered=is_key_ordered, first_key=None)


def find_representative_rows(codes: GroupCodes, used_codes: Array) -> Array:
    """Return one row index for each of `used_codes`, which must be in ascending order.

    Rows are read in batches of doubling size, until every code has been seen.
    """
    if codes.representative_rows is not None:
        if len(used_codes) == codes.group_count:
            return codes.representative_rows
        return np.asarray(codes.representative_rows[used_codes])
    row_count = len(codes.values)
    representative_rows = np.full(codes.group_count, -1)
    batch_start = 0
    batch_rows = max(_MIN_SEARCH_ROWS, _SEARCH_ROWS_PER_CODE * len(used_codes))
    if isinstance(codes.values, np.ndarray):
        # A strided sample finds sorted keys, the last of which occurs only at the end.
        sample_rows = np.arange(0, row_count, row_count // batch_rows + 1)
        representative_rows[codes.values[sample_rows].astype(np.intp)] = sample_rows

    def record_rows(block: slice) -> None:
        rows = slice(batch_start + block.start, batch_start + block.stop)
        representative_rows[codes.read_block(rows)] = np.arange(rows.start, rows.stop)

    while batch_start < row_count and (representative_rows[used_codes] < 0).any():
        map_blocks(record_rows, min(batch_rows, row_count - batch_start))
        batch_start += batch_rows
        batch_rows *= 2
    return np.asarray(representative_rows[used_codes])


def find_used_codes(codes: GroupCodes) -> Array:
    """Return the codes that at least one row has, in ascending order."""
    if codes.representative_rows is not None:
        return np.flatnonzero(codes.representative_rows >= 0)
    is_used = np.zeros(codes.group_count, bool)

    def mark_block(rows: slice) -> None:
        is_used[codes.read_block(rows)] = True

    map_blocks(mark_block, len(codes.values))
    return np.flatnonzero(is_used)
