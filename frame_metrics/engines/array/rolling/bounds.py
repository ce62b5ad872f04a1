"""The rows that each window covers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.threads import map_blocks


@dataclass(frozen=True, eq=False)
class VariableWindows:
    """Arbitrary windows: window `i` covers the rows `starts[i]:stops[i]`.

    JIT kernels do not check the bounds, so `0 <= starts[i] <= stops[i] <= row count` must hold.
    """

    starts: Array
    stops: Array

    def __len__(self) -> int:
        return len(self.starts)

    def to_variable(self) -> VariableWindows:
        return self

    @cached_property
    def is_monotonic(self) -> bool:
        """Whether neither bound ever decreases from one window to the next."""
        return not any((bounds[1:] < bounds[:-1]).any() for bounds in (self.starts, self.stops))

    def iter_slices(self, min_windows: int) -> Iterator[slice]:
        """Split the windows into consecutive slices of at least `min_windows`, except the last.

        Adjacent slices both read the rows in which they overlap. A slice has at least twice as
        many windows as the next window has rows, which keeps the total work linear.
        """
        start = 0
        while start < len(self):
            stop = start + min_windows
            while stop < len(self) and stop - start < 2 * (self.stops[stop] - self.starts[stop]):
                stop += stop - start
            yield slice(start, min(stop, len(self)))
            start = stop

    def crop(self, window_indices: slice) -> tuple[slice, VariableWindows]:
        """Return the rows that some windows span, and those windows relative to the first row."""
        starts = self.starts[window_indices]
        stops = self.stops[window_indices]
        rows = slice(int(starts.min()), int(stops.max()))
        return rows, VariableWindows(starts - rows.start, stops - rows.start)


@dataclass(frozen=True)
class FixedWindows:
    """One window per row: window `i` covers `size` rows from row `i + offset`, within the frame.

    `VariableWindows` can express these too. The benchmark `habits windows` needs this
    layout, which reads the rows without copying them: it is over twice as fast with NumPy alone.
    """

    row_count: int
    offset: int
    size: int

    def __len__(self) -> int:
        return self.row_count

    def to_variable(self) -> VariableWindows:
        return self.clip_to_groups(np.array([0, self.row_count]))

    def clip_to_groups(self, group_bounds: Array) -> VariableWindows:
        """Limit each window to the group of its row. Group `i` starts at `group_bounds[i]`."""
        starts = np.empty(self.row_count, np.intp)
        stops = np.empty(self.row_count, np.intp)

        def clip_block(rows: slice) -> None:
            first_group = group_bounds.searchsorted(rows.start, "right") - 1
            bounds = group_bounds[first_group : group_bounds.searchsorted(rows.stop) + 1]
            row_counts = np.diff(bounds.clip(rows.start, rows.stop))
            group_starts = bounds[:-1].repeat(row_counts)
            group_stops = bounds[1:].repeat(row_counts)
            unclipped = np.arange(rows.start + self.offset, rows.stop + self.offset)
            unclipped.clip(group_starts, group_stops, out=starts[rows])
            unclipped += self.size
            unclipped.clip(group_starts, group_stops, out=stops[rows])

        map_blocks(clip_block, self.row_count)
        return VariableWindows(starts, stops)


@dataclass(frozen=True)
class ExpandingWindows:
    """One window per row: window `i` covers the rows `0:i + 1`.

    `VariableWindows` can express these too, but would read each row several times. The benchmark
    `windows` needs this layout.
    """

    row_count: int

    def __len__(self) -> int:
        return self.row_count

    def to_variable(self) -> VariableWindows:
        return VariableWindows(np.zeros(self.row_count, np.intp), np.arange(1, self.row_count + 1))


type WindowBounds = VariableWindows | FixedWindows | ExpandingWindows
