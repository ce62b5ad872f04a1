"""Operations along each series in time order: lags, cumulative sums and cutoff searches."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import NamedTuple, override

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import (
    Column,
    ColumnSource,
    GroupCodes,
    LazyColumn,
    broadcast_to_rows,
    materialize_column,
)
from frame_metrics.engines.array.dispatch import should_compile
from frame_metrics.engines.array.sorting import GroupPermutation, sort_rows_by_group
from frame_metrics.planning.aggregation import Engine
lazy from frame_metrics.engines.array.jit.time_series import (
    compute_interleaved_cumulative_sum,
    compute_interleaved_lag,
)

# A lower bound for permuting a column there and back with NumPy, in the work units of `dispatch`.
_PERMUTATION_COST_PER_ROW = 10


class SeriesIndex:
    """The order of a frame's rows by series and then by time.

    Attributes:
        series_codes: The series of each row, or None for a single series.
        times: The time of each row, or None if row order is time order.
        ambiguous_series: The codes of the series that have a duplicate or missing time.
    """

    def __init__(
        self,
        compute_permutation: Callable[[], GroupPermutation],
        series_codes: GroupCodes | None,
        times: Array | None,
    ) -> None:
        self._compute_permutation = compute_permutation
        self.series_codes = series_codes
        self.times = times
        self.ambiguous_series: Iterable[int] = ()

    @cached_property
    def permutation(self) -> GroupPermutation:
        """Sorts the rows by series and time. Computed on first use."""
        return self._compute_permutation()

    @property
    def _series_count(self) -> int:
        return 1 if self.series_codes is None else self.series_codes.group_count

    def compute_lag(self, column: Column, steps: int) -> Column:
        """For each row, return the value `steps` rows earlier in its series, or NaN."""
        sorted_values = self.permutation.apply(materialize_column(column))
        series_starts = self.permutation.bounds[:-1]

        def shift_block(positions: slice) -> Array:
            block = np.full(positions.stop - positions.start, np.nan)
            source = sorted_values[max(positions.start - steps, 0) : max(positions.stop - steps, 0)]
            block[len(block) - len(source) :] = source
            block[_find_leading_offsets(series_starts, positions, steps)] = np.nan
            return block

        lagged = LazyColumn(len(sorted_values), shift_block)
        if self.permutation.order is None:
            return lagged
        return self.permutation.apply_inverse(materialize_column(lagged))

    def compute_time_lag(self, column: Column, ticks: Column, distance: float) -> Array:
        """For each row, return the value exactly `distance` ticks earlier in its series, or NaN."""
        permutation = self.permutation
        # Complex numbers sort lexicographically, so one binary search finds (series, time) pairs.
        keys = np.empty(len(ticks), np.complex128)
        keys.real = permutation.repeat_per_row(np.arange(len(permutation.codes)))
        keys.imag = np.nan_to_num(permutation.apply(materialize_column(ticks)), nan=-np.inf)
        sorted_values = permutation.apply(materialize_column(column))

        def look_up_block(positions: slice) -> Array:
            lagged_keys = keys[positions] - distance * 1j
            matches = keys.searchsorted(lagged_keys)
            return np.asarray(
                np.where(keys[matches] == lagged_keys, sorted_values[matches], np.nan)
            )

        return permutation.apply_inverse(materialize_column(LazyColumn(len(keys), look_up_block)))

    def compute_cumulative_sum(self, column: Column) -> Array:
        """For each row, return the sum of its series up to and including that row."""
        permutation = self.permutation
        sorted_values = permutation.apply(materialize_column(column))
        return permutation.apply_inverse(permutation.compute_cumulative_sums(sorted_values))

    def flag_ambiguous_rows(self, row_count: int) -> Column:
        """Return 1 for every row of the series in `ambiguous_series`, and 0 for the others."""
        flags = np.zeros(self._series_count)
        flags[list(self.ambiguous_series)] = 1
        return broadcast_to_rows(flags, self.series_codes, row_count)

    def find_last_positions(self, series_codes: Array, cutoffs: Array) -> Array:
        """Return the sorted position of the last row with `time <= cutoff` in each given series.

        The result is -1 where there is no such row, or where the code in `series_codes` is -1.
        All series are searched at once by a vectorized binary search.
        """
        assert self.times is not None
        permutation = self.permutation
        sorted_times = permutation.apply(self.times)
        # The extra element is an empty range, which the code -1 selects.
        starts, stops = np.zeros((2, self._series_count + 1), np.intp)
        starts[permutation.codes] = permutation.bounds[:-1]
        stops[permutation.codes] = permutation.bounds[1:]
        low = starts[series_codes]
        high = stops[series_codes]
        while (is_searching := low < high).any():
            middle = (low + high) // 2
            is_within_cutoff = sorted_times.take(middle, mode="clip") <= cutoffs
            low = np.where(is_searching & is_within_cutoff, middle + 1, low)
            high = np.where(is_within_cutoff, high, middle)
        return np.where(low > starts[series_codes], low - 1, -1)


def _find_leading_offsets(series_starts: Array, block: slice, steps: int) -> Array:
    """Return the offsets within `block` of the first `steps` rows of each series."""
    first, last = np.searchsorted(series_starts, [block.start, block.stop], side="right")
    starts = series_starts[max(first - 1, 0) : last] - block.start
    stops = np.minimum(starts + steps, np.append(starts[1:], block.stop - block.start))
    starts = np.maximum(starts, 0)
    lengths = np.maximum(stops - starts, 0)
    # Concatenate `range(start, stop)` for all series without a Python loop.
    output_starts = np.cumsum(lengths) - lengths
    return np.asarray(np.repeat(starts - output_starts, lengths) + np.arange(lengths.sum()))


class InterleavedSeriesIndex(SeriesIndex):
    """Series whose rows are interleaved but each in time order, as in a panel stored by date.

    The JIT kernels keep a small state per series and need no sort.
    """

    def __init__(self, series_codes: GroupCodes, times: Array | None, engine: Engine) -> None:
        row_count = len(series_codes.values)
        compute_permutation = partial(sort_rows_by_group, series_codes, row_count, engine)
        super().__init__(compute_permutation, series_codes, times)
        self._codes = series_codes
        self._engine = engine

    def _should_compile(self) -> bool:
        return should_compile(
            "interleaved series",
            self._engine,
            row_count=len(self._codes.values),
            cost_per_row=_PERMUTATION_COST_PER_ROW,
        )

    @override
    def compute_lag(self, column: Column, steps: int) -> Column:
        ring_buffer_size = self._codes.group_count * steps
        if ring_buffer_size <= len(column) and self._should_compile():
            return compute_interleaved_lag(column, self._codes, steps)
        return super().compute_lag(column, steps)

    @override
    def compute_cumulative_sum(self, column: Column) -> Array:
        if self._should_compile():
            return compute_interleaved_cumulative_sum(column, self._codes)
        return super().compute_cumulative_sum(column)


class TrainingData(NamedTuple):
    """The `train` frame, and its relation to the scored rows.

    Attributes:
        source: The columns of the training data.
        series_index: The time order of the training rows.
        series_mapping: For each series code of the scored rows, its code in `series_index`, or -1.
        cutoffs: For each series code of the scored rows, the last training time to include.
    """

    source: ColumnSource
    series_index: SeriesIndex
    series_mapping: Array
    cutoffs: Array | None
