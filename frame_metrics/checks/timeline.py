"""The run and its history as arrays by period, shared by the checks that look at periods."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from frame_metrics.checks.evaluator import CheckTarget, find_pending_periods
from frame_metrics.engines import Array
from frame_metrics.history.acknowledgements import (
    AcknowledgedPeriods,
    Acknowledgement,
    find_acknowledged_periods,
)
from frame_metrics.history.period_scores import (
    ACTUAL_COUNT,
    PREDICTION_COUNT,
    DimensionHistory,
    PeriodScores,
)
from frame_metrics.history.serialization import get_score_column_name
from frame_metrics.planning.times import Period

# The number of consecutive periods in which a segment may have rows but no actuals.
MAX_LATE_PERIODS = 3

# The lengths of the calendar's cycles in each unit: a day and a week, a week, and a year.
_CYCLE_LENGTHS = frozendict(hour=(24, 168), day=(7,), month=(12,))


class PeriodGrids:
    """One dimension as arrays by [period, segment, model], with NaN where there are no rows.

    Attributes:
        numbers: The period numbers, ascending.
        run_indices: The index in `numbers` of each period of the run.
    """

    def __init__(
        self, dimension: DimensionHistory, models: Sequence[str], run_periods: Sequence[int]
    ) -> None:
        self.dimension = dimension
        self.numbers = np.array(sorted({*dimension.periods, *run_periods}), np.int64)
        self.run_indices = np.searchsorted(self.numbers, run_periods)
        self._shape = len(self.numbers), len(dimension.segments), len(models)
        self._records, model_indices = dimension.select_records(dimension.periods, models)
        period_indices = np.searchsorted(self.numbers, dimension.record_periods[self._records])
        self._cells = np.ravel_multi_index(
            (period_indices, dimension.record_segments[self._records], model_indices), self._shape
        )

    def read_column(self, name: str) -> Array:
        grid = np.full(self._shape, np.nan)
        grid.reshape(-1)[self._cells] = self.dimension.columns[name][self._records]
        return grid

    def read_metric(self, name: str) -> Array:
        """Return a metric's values, with NaN in a period that has another version of it."""
        grid = self.read_column(get_score_column_name(name))
        grid[~np.isin(self.numbers, list(self.dimension.get_metric_periods(name)))] = np.nan
        return grid

    @cached_property
    def scored_counts(self) -> Array:
        return self.read_column("n")

    @cached_property
    def row_counts(self) -> Array:
        return self.read_column("n_rows")

    @cached_property
    def actual_counts(self) -> Array:
        return self.read_column(ACTUAL_COUNT)

    @cached_property
    def prediction_counts(self) -> Array:
        return self.read_column(PREDICTION_COUNT)

    @cached_property
    def is_pending_period(self) -> Array:
        """By period of the run, whether neither it nor a later one has an actual."""
        return find_pending_periods((self.actual_counts[self.run_indices] > 0).any(axis=(1, 2)))

    @cached_property
    def is_overdue(self) -> Array:
        """Where actuals are absent, as they were in all `MAX_LATE_PERIODS` periods before."""
        is_late = self.actual_counts == 0
        is_overdue = is_late.copy()
        is_overdue[:MAX_LATE_PERIODS] = False
        for lag in range(1, MAX_LATE_PERIODS + 1):
            is_overdue[lag:] &= is_late[:-lag]
        is_overdue[self.run_indices[self.is_pending_period]] = False
        return np.asarray(is_overdue)

    @cached_property
    def is_pending(self) -> Array:
        """Where a period of the run has rows, and all of their actuals may still arrive."""
        return np.asarray(((self.actual_counts == 0) & ~self.is_overdue)[self.run_indices])

    def find_segment_indices(self, labels: Sequence[str]) -> Array:
        """Return the index of each label among the segments; -1 if none of its rows has a time."""
        indices = {label: index for index, label in enumerate(self.dimension.segments)}
        return np.array([indices.get(label, -1) for label in labels], np.intp)


@dataclass(frozen=True, eq=False)
class Timeline:
    """The periods of the run, which replace any stored version of themselves, and the history's."""

    run: PeriodScores
    stored: PeriodScores | None
    acknowledgements: Sequence[Acknowledgement]
    _grids: dict[str, PeriodGrids] = field(default_factory=dict)

    @cached_property
    def scores(self) -> PeriodScores:
        return self.run.with_stored_periods(self.stored)

    def get_grids(self, target: CheckTarget) -> PeriodGrids:
        name = target.dimension.name
        if name not in self._grids:
            dimension = self.scores.get_dimension(name)
            self._grids[name] = PeriodGrids(dimension, target.models, self.run.periods)
        return self._grids[name]

    def find_acknowledged(self, target: CheckTarget, numbers: Array) -> AcknowledgedPeriods:
        dimension = self.get_grids(target).dimension
        return find_acknowledged_periods(
            self.acknowledgements, dimension, target.metric_name, numbers
        )

    def find_excused_segments(self, target: CheckTarget) -> Array | bool:
        """Return by [segment of the run, 1] where one of the run's periods is acknowledged."""
        if not self.acknowledgements:
            return False
        acknowledged = self.find_acknowledged(target, np.array(self.run.periods, np.int64))
        is_excused = np.append(acknowledged.is_acknowledged.any(axis=0), False)
        indices = self.get_grids(target).find_segment_indices(target.scores.keys.labels)
        return np.asarray(is_excused[indices, None])


def list_cycle_lengths(period: Period) -> list[int]:
    """Return the calendar cycles that consist of several whole periods, in periods, ascending."""
    return [
        length // period.length
        for length in _CYCLE_LENGTHS[period.unit]
        if length > period.length and length % period.length == 0
    ]
