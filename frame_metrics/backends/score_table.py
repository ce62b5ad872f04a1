"""The score table: row counts and metric values by segment and model, and optionally by period."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from frame_metrics.backends.frame import Keys, Segments
from frame_metrics.engines import Array
from frame_metrics.engines.threads import map_parallel, partition_rows
from frame_metrics.planning.outputs import Outputs, ValueName, ValuePart


class SegmentKeys(Protocol):
    """Identifies the segments of a score table."""

    def take(self, indices: Array, /) -> Self: ...


class PeriodAxis(NamedTuple):
    """The period number and the segment index of each row of a score table.

    The layout is sparse: a segment has a row only for the periods in which it has data.
    """

    numbers: Array
    segments: Array


@dataclass(frozen=True, eq=False)
class ScoreTable[KeyType: SegmentKeys = Keys]:
    """Each model's row counts, metric values and auxiliary aggregates, as one array per output.

    A backend returns a table whose `keys` are series of its own library. Reports, checks and the
    history use the same table with labeled keys and the names of the `models`.

    A row of the table is a segment, in the order of `keys`. With `periods`, a row is one segment
    in one period.
    """

    keys: KeyType
    by_model: Sequence[Outputs[Array]]
    models: Sequence[str] = ()
    periods: PeriodAxis | None = None

    @staticmethod
    def from_group_codes(segments: Segments, by_code: Sequence[Outputs[Array]]) -> ScoreTable:
        """Build a table from outputs indexed by group code: non-empty segments, sorted by key."""
        codes = segments.codes
        if codes is None:
            return ScoreTable(segments.keys, by_code)
        counts = by_code[0].counts
        order, keys = segments.get_distinct_keys(np.flatnonzero(counts.complete + counts.missing))
        if codes.is_key_ordered and len(order) == codes.group_count:
            return ScoreTable(keys, by_code)
        return ScoreTable(keys, [_take_rows(outputs, order) for outputs in by_code])

    @staticmethod
    def concatenate(tables: Sequence[ScoreTable]) -> ScoreTable:
        """Concatenate tables that have no segment in common, and sort the result by key."""
        if len(tables) == 1:
            return tables[0]
        by_model = [
            parts[0].with_items(map(np.concatenate, zip(*parts, strict=True)))
            for parts in zip(*(table.by_model for table in tables), strict=True)
        ]
        combined = ScoreTable(Keys.concatenate([table.keys for table in tables]), by_model)
        return combined.take(combined.keys.argsort())

    def __len__(self) -> int:
        return len(self.by_model[0].counts.used)

    def take(self, rows: Array) -> Self:
        """Select rows by index."""
        by_model = [_take_rows(outputs, rows) for outputs in self.by_model]
        if self.periods is None:
            return replace(self, keys=self.keys.take(rows), by_model=by_model)
        periods = PeriodAxis(self.periods.numbers[rows], self.periods.segments[rows])
        return replace(self, by_model=by_model, periods=periods)

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.by_model[0].values if isinstance(name, str)]

    @property
    def scored_counts(self) -> Array:
        """The number of input rows that were scored, indexed by [row, model]."""
        return self.stack_models(lambda outputs: outputs.counts.used)

    @property
    def missing_counts(self) -> Array:
        """The number of input rows dropped for a missing value, indexed by [row, model]."""
        return self.stack_models(lambda outputs: outputs.counts.missing)

    def stack_models(self, select: Callable[[Outputs[Array]], Array]) -> Array:
        """Stack one output of every model into an array indexed by [row, model]."""
        return np.stack([select(outputs) for outputs in self.by_model], axis=1)

    def get_values(self, name: ValueName) -> Array:
        """Return the values of a metric, indexed by [row, model]."""
        return self.stack_models(lambda outputs: outputs.values[name])

    def get_interval(self, name: str) -> tuple[Array, Array]:
        """Return the lower and upper confidence bounds of a metric; NaN if none were computed."""
        low = ValuePart("low", name)
        if low not in self.by_model[0].values:
            undefined = np.full((len(self), len(self.by_model)), np.nan)
            return undefined, undefined
        return self.get_values(low), self.get_values(ValuePart("high", name))

    def has_auxiliary(self, name: str) -> bool:
        return name in self.by_model[0].auxiliaries

    def get_auxiliary(self, name: str) -> Array:
        """Return an auxiliary aggregate, indexed by [row, model]."""
        return self.stack_models(lambda outputs: outputs.auxiliaries[name])

    def to_period_grid(self, values: Array, periods: Sequence[int]) -> Array:
        """Scatter `values`, indexed by [row, model], to an array of [period, segment, model].

        `periods` are period numbers in ascending order. A cell without a row is NaN.
        """
        assert self.periods is not None
        assert isinstance(self.keys, Sized)
        numbers, segments = self.periods
        grid = np.full((len(periods), len(self.keys), values.shape[1]), np.nan)
        rows = np.flatnonzero(np.isin(numbers, periods))
        grid[np.searchsorted(periods, numbers[rows]), segments[rows]] = values[rows]
        return grid


def _take_rows(outputs: Outputs[Array], rows: Array) -> Outputs[Array]:
    indices = rows.astype(np.intp, copy=False)
    if len(partition_rows(len(indices))) == 1:
        return outputs.map(lambda array: array.take(indices))
    return outputs.with_items(map_parallel(lambda array: array.take(indices), list(outputs)))
