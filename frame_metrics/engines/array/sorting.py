"""Sort rows by group and within groups, and apply NumPy operations to many groups at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import (
    Column,
    GroupCodes,
    LazyColumn,
    materialize_column,
    take_lazily,
)
from frame_metrics.engines.array.dispatch import should_compile
from frame_metrics.engines.threads import map_blocks, map_parallel
from frame_metrics.planning.aggregation import Engine
lazy from frame_metrics.engines.array.jit.counting_sort import sort_values_by_group

_VALUES_PER_MATRIX = 1 << 16
# Groups share a matrix if their lengths differ by less than a factor of 2 ** (1 / 3), or 26%.
_LENGTH_CLASSES_PER_DOUBLING = 3
# From this length on, one NumPy call per group is cheaper than building a padded matrix.
_MIN_UNBATCHED_GROUP_ROWS = 1 << 11
_INTERLEAVING_PROBE_ROWS = 4096
# The stable sort of NumPy is a radix sort for integers of up to 16 bits.
_MAX_RADIX_SORT_GROUPS = 1 << 16
# A lower bound for the NumPy sort, in the work units of `dispatch`.
_SORT_COST_PER_ROW = 8


def _to_ordered_integers(floats: Array) -> Array:
    """Map floats to int64 monotonically, with -0.0 equal to 0.0 and all NaNs equal and largest."""
    canonical = np.add(floats, 0.0, dtype=np.float64)  # Copies, and converts -0.0 to 0.0.
    canonical[canonical != canonical] = abs(np.nan)
    bits = canonical.view(np.int64)
    # Negative floats sort in reverse as integers, so invert all of their bits except the sign.
    bits ^= (bits >> 63) & np.iinfo(np.int64).max
    return bits


def to_integer_keys(floats: Column) -> Column:
    """Convert a float column to integers that have the same equality and order, for grouping."""
    return LazyColumn(len(floats), lambda rows: _to_ordered_integers(floats[rows]))


def argsort_rows(matrix: Array) -> tuple[Array, Array]:
    """Sort each row of `matrix` stably, with NaN last.

    Each key's high bits and its column index are packed into one 64-bit word. Sorting those words
    is about three times as fast as `np.argsort`.

    Returns:
        The sorting indices into the flattened matrix, and the sorted keys. For a float matrix, the
        keys are integers with the same equality and order as the floats.
    """
    keys = _to_ordered_integers(matrix) if matrix.dtype.kind == "f" else matrix
    width = keys.shape[1]
    minimum = int(keys.min())
    index_bits = width.bit_length()
    key_bits = (int(keys.max()) - minimum).bit_length()
    dropped_bits = max(key_bits + index_bits - 64, 0)

    packed = keys.astype(np.uint64)
    packed -= np.uint64(minimum % 2**64)
    packed >>= np.uint64(dropped_bits)
    packed <<= np.uint64(index_bits)
    packed |= np.arange(width, dtype=np.uint64)
    packed.sort(axis=1)

    order = packed.view(np.int64)
    order &= (1 << index_bits) - 1
    order += np.arange(0, keys.size, width)[:, None]
    sorted_keys = keys.take(order)
    if (sorted_keys[:, 1:] >= sorted_keys[:, :-1]).all():
        return order, sorted_keys
    # Some keys differ only in the dropped bits. A stable sort is fast on nearly sorted input.
    correction = sorted_keys.argsort(kind="stable")
    return np.take_along_axis(order, correction, 1), np.take_along_axis(sorted_keys, correction, 1)


@dataclass(frozen=True)
class GroupPermutation:
    """A row order in which the rows of each non-empty group are contiguous.

    Attributes:
        order: The row indices in sorted order, or None if the rows are already in that order.
        bounds: Group `i` occupies the sorted positions `bounds[i]:bounds[i + 1]`.
        codes: The group code of group `i`.
    """

    order: Array | None
    bounds: Array
    codes: Array

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.bounds)

    def apply(self, values: Array) -> Array:
        """Permute `values` from row order to sorted order."""
        if self.order is None:
            return values
        return materialize_column(take_lazily(values, self.order), values.dtype)

    def apply_inverse(self, sorted_values: Array) -> Array:
        """Permute `sorted_values` back to row order."""
        order = self.order
        if order is None:
            return sorted_values
        values = np.empty_like(sorted_values)

        def scatter_block(positions: slice) -> None:
            values[order[positions]] = sorted_values[positions]

        map_blocks(scatter_block, len(order))
        return values

    def repeat_per_row(self, group_values: Array) -> Array:
        """Repeat the value of each group for its rows, in sorted order."""
        return np.repeat(group_values, self.lengths)

    def sort_within_groups(self, sort_keys: Array) -> GroupPermutation:
        """Return the permutation that also sorts each group by `sort_keys`, which has no NaN."""
        grouped_keys = self.apply(sort_keys)
        is_ascending = grouped_keys[1:] >= grouped_keys[:-1]
        is_ascending[self.bounds[1:-1] - 1] = True  # Pairs that span two groups.
        if is_ascending.all():
            return self
        order = np.empty(len(sort_keys), np.intp)
        padding = grouped_keys.max()  # The sort is stable, so the padding stays last.

        def sort_batch(batch: GroupBatch) -> None:
            positions, _ = argsort_rows(batch.gather(grouped_keys, padding))
            matrix_row_starts = np.arange(0, positions.size, positions.shape[1])[:, None]
            positions += batch.starts - matrix_row_starts
            positions = positions[batch.validity_mask]
            batch.scatter(order, positions if self.order is None else self.order.take(positions))

        self.process_batches(sort_batch)
        return GroupPermutation(order, self.bounds, self.codes)

    def compute_cumulative_sums(self, sorted_values: Array) -> Array:
        """Return the cumulative sums within each group, in sorted order.

        Each group is summed separately, so that rounding errors do not carry over between groups.
        """
        sums = np.empty(len(sorted_values))

        def sum_batch(batch: GroupBatch) -> None:
            if batch.lengths[0, 0] < _MIN_UNBATCHED_GROUP_ROWS:
                matrix = batch.gather(sorted_values, 0).cumsum(axis=1)
                batch.scatter(sums, matrix[batch.validity_mask])
                return
            for start, length in zip(batch.starts.flat, batch.lengths.flat, strict=True):
                positions = slice(start, start + length)
                np.cumsum(sorted_values[positions], out=sums[positions])

        self.process_batches(sum_batch)
        return sums

    def process_batches(self, function: Callable[[GroupBatch], None]) -> None:
        """Call `function` on batches that cover each group once, in parallel for large inputs."""

        def process_batch(group_indices: Array) -> None:
            function(GroupBatch(self, group_indices))

        batches = list(self._iter_similar_groups())
        if self.bounds[-1] > _VALUES_PER_MATRIX:
            map_parallel(process_batch, batches)
            return
        with np.errstate(all="ignore"):
            for group_indices in batches:
                process_batch(group_indices)

    def _iter_similar_groups(self) -> Iterator[Array]:
        """Yield the indices of groups of similar length, whose matrix needs little padding."""
        length_classes = (np.log2(self.lengths) * _LENGTH_CLASSES_PER_DOUBLING).astype(np.uint8)
        for length_class in np.flatnonzero(np.bincount(length_classes)):
            group_indices = np.flatnonzero(length_classes == length_class)
            batch_size = max(1, _VALUES_PER_MATRIX // int(self.lengths[group_indices[0]]))
            for start in range(0, len(group_indices), batch_size):
                yield group_indices[start : start + batch_size]


class GroupBatch:
    """Some groups of a `GroupPermutation`, laid out as the rows of a right-padded matrix.

    `starts` and `lengths` are column vectors, with the sorted position and the size of each group.
    """

    def __init__(self, permutation: GroupPermutation, group_indices: Array) -> None:
        self.group_indices = group_indices
        self.starts = permutation.bounds[group_indices, None]
        self.lengths = permutation.lengths[group_indices, None]
        self._column_indices = np.arange(self.lengths.max())

    @cached_property
    def validity_mask(self) -> Array:
        """False for the matrix elements that are padding."""
        return np.asarray(self._column_indices < self.lengths)

    def gather(self, sorted_values: Array, padding: float) -> Array:
        """Copy the groups from `sorted_values` into a new matrix."""
        width = len(self._column_indices)
        if self.starts[-1, 0] + width <= len(sorted_values):
            matrix: Array = sliding_window_view(sorted_values, width)[self.starts[:, 0]]
        else:
            matrix = sorted_values.take(self.starts + self._column_indices, mode="clip")
        matrix[~self.validity_mask] = padding
        return matrix

    def scatter(self, output: Array, values: Array) -> None:
        """Write `values`, a matrix indexed by `validity_mask`, to its sorted positions."""
        indices = self.group_indices
        if indices[-1] - indices[0] == len(indices) - 1:  # The groups are adjacent.
            output[self.starts[0, 0] : self.starts[-1, 0] + self.lengths[-1, 0]] = values
        else:
            output[(self.starts + self._column_indices)[self.validity_mask]] = values


def has_interleaved_prefix(codes: GroupCodes) -> bool:
    """Return whether some group occurs in more than one run within the first rows."""
    prefix = codes.read_block(slice(0, min(len(codes.values), _INTERLEAVING_PROBE_ROWS)))
    run_count = np.count_nonzero(prefix[1:] != prefix[:-1]) + 1
    return bool(run_count > len(np.unique(prefix)))


def sort_rows_by_group(
    codes: GroupCodes | None, row_count: int, engine: Engine
) -> GroupPermutation:
    """Return a stable permutation that makes each group contiguous."""
    if row_count == 0:
        return GroupPermutation(None, np.array([0]), np.zeros(0, np.intp))
    if codes is None:
        return GroupPermutation(None, np.array([0, row_count]), np.zeros(1, np.intp))
    if not has_interleaved_prefix(codes):
        run_starts, run_codes = _find_runs(codes, row_count)
        if len(run_codes) <= codes.group_count and np.bincount(run_codes).max() == 1:
            return GroupPermutation(None, np.append(run_starts, row_count), run_codes)
    if should_compile(
        "counting sort", engine, row_count=row_count, cost_per_row=_SORT_COST_PER_ROW
    ):
        row_indices = LazyColumn(row_count, lambda rows: np.arange(rows.start, rows.stop))
        order, counts = sort_values_by_group(row_indices, codes, np.int64)
    else:
        order, counts = _argsort_codes(codes)
    used_codes = np.flatnonzero(counts)
    return GroupPermutation(order, np.append(0, np.cumsum(counts[used_codes])), used_codes)


def _find_runs(codes: GroupCodes, row_count: int) -> tuple[Array, Array]:
    """Return the first row and the code of each run of equal codes."""

    def find_block_runs(rows: slice) -> tuple[Array, Array]:
        first_row = max(rows.start - 1, 0)  # Overlaps the previous block by one row.
        block = codes.values[first_row : rows.stop]
        starts = np.flatnonzero(block[1:] != block[:-1]) + 1
        if rows.start == 0:
            starts = np.append(0, starts)
        return starts + first_row, block[starts].astype(np.intp)

    run_starts, run_codes = zip(*map_blocks(find_block_runs, row_count), strict=True)
    return np.concatenate(run_starts), np.concatenate(run_codes)


def _argsort_codes(codes: GroupCodes) -> tuple[Array, Array]:
    """Return the stable sorting order of the rows and the row count of each code, with NumPy."""
    values = materialize_column(codes.values, np.intp)
    counts = np.bincount(values, minlength=codes.group_count)
    if codes.group_count <= _MAX_RADIX_SORT_GROUPS:
        narrow_values = values.astype(np.min_scalar_type(codes.group_count - 1))
        return narrow_values.argsort(kind="stable"), counts
    order, _ = argsort_rows(values[None])
    return order[0], counts
