"""The tasks that run on Dask workers.

Dask requires string column names, so a projected partition names each column by its index in a
list of our names.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from frame_metrics.backends.base import RowValidator
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.key_matching import compute_stable_hash
from frame_metrics.backends.memory.aggregation import (
    average_scores,
    create_context,
    score_finest_groups,
)
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.backends.memory.batches import aggregate_batches
from frame_metrics.backends.pandas.adapter import PANDAS
from frame_metrics.backends.pandas.backend import wrap_pandas_table
from frame_metrics.backends.repeatability import Checksums, compute_checksums
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState
from frame_metrics.engines.array.columns import materialize_column
from frame_metrics.formula import Formula
from frame_metrics.formula.roles import make_column_node
from frame_metrics.planning.aggregation import Aggregation
from frame_metrics.planning.plan import Plan
from frame_metrics.planning.time_semantics import TimeViolation

TARGET_PARTITION_COLUMN = "target_partition"


def to_frame(partition: pd.DataFrame, columns: Sequence[Hashable]) -> Frame:
    """Return a projected partition as a frame with the names `columns`."""
    series = {name: partition.iloc[:, index] for index, name in enumerate(columns)}
    return Frame.from_columns(PANDAS, series)


def build_projection(
    columns: Sequence[Hashable], computed_keys: Mapping[Hashable, Formula]
) -> Callable[[pd.DataFrame], pd.DataFrame]:
    """Return a function that projects one of the user's partitions to `columns`."""

    def project_partition(partition: pd.DataFrame) -> pd.DataFrame:
        frame = wrap_pandas_table(partition).with_computed_keys(computed_keys)
        series = {
            str(index): frame.get_column(name).reset_index(drop=True)
            for index, name in enumerate(columns)
        }
        return pd.DataFrame(series, copy=False)

    return project_partition


def assign_target_partitions(
    partition: pd.DataFrame, keys: Sequence[str], partition_count: int
) -> pd.DataFrame:
    """Add the partition that each row is shuffled to: a hash of its key values, not their dtype."""
    row_hashes = np.zeros(len(partition), np.uint64)
    for key in keys:
        distinct, indices = PANDAS.factorize(partition[key])
        hashes = np.array(list(map(compute_stable_hash, PANDAS.to_labels(distinct))), np.int64)
        key_hashes = hashes.view(np.uint64)[materialize_column(indices, np.intp)]
        row_hashes = pd.util.hash_array(row_hashes + key_hashes)
    targets = (row_hashes % np.uint64(partition_count)).astype(np.int64)
    return partition.assign(**{TARGET_PARTITION_COLUMN: targets})


class AggregationTasks:
    """The tasks of one aggregation. They are methods, because Dask would unpack a dataclass.

    Lags and scales need whole series, and the aggregation needs whole segments or none. So
    `add_time_windows` first stores each lag and scale as a column, which the other tasks read.
    """

    def __init__(self, aggregation: Aggregation, validator: RowValidator | None) -> None:
        self.aggregation = aggregation
        self.columns = aggregation.columns
        self._validator = validator
        windows = dict.fromkeys(node for plan in aggregation.plans for node in plan.time_windows)
        self.window_columns = {
            window: f"frame_metrics window {index}" for index, window in enumerate(windows)
        }
        inputs = {window: make_column_node(name) for window, name in self.window_columns.items()}
        plans = [plan.with_inputs(inputs) for plan in aggregation.plans]
        self._unordered_aggregation = copy.replace(aggregation, plans=plans)

    def add_time_windows(
        self, partition: pd.DataFrame, training_partition: pd.DataFrame | None
    ) -> pd.DataFrame:
        """Add a column for each lag and scale to a partition that holds whole series."""
        aggregation = self.aggregation
        frame = to_frame(partition, self.columns)
        if training_partition is not None:
            training_frame = to_frame(training_partition, aggregation.training_columns)
            frame = frame.with_training_data(training_frame)
        context, plans = create_context(frame, aggregation)
        if self._validator is not None and _counts_time_violations(plans[0]):
            scores = score_finest_groups(frame, aggregation)
            self._validator.validate_times(scores, InMemoryBackend(frame))
        values = {}
        for plan in plans:
            values.update(context.compute_time_windows(plan))
        # `plans` omits the windows of violations that the exact times rule out. NaN counts none.
        return partition.assign(
            **{
                name: materialize_column(values[window]) if window in values else np.nan
                for window, name in self.window_columns.items()
            }
        )

    def compute_state(self, partition: pd.DataFrame) -> SegmentState:
        batches = [self._to_frame(partition)]
        return aggregate_batches(lambda: batches, self._unordered_aggregation)

    def compute_checksums(self, partition: pd.DataFrame) -> Checksums:
        return compute_checksums(self._to_frame(partition), self.aggregation.numeric_columns)

    def merge_states(self, *states: SegmentState) -> SegmentState:
        aggregation = self.aggregation
        return SegmentState.concatenate(states).roll_up(aggregation.finest_keys, aggregation.engine)

    def finalize_state(self, state: SegmentState) -> ScoreTable:
        return self.combine_scores(state.finalize(self.aggregation.role_plan))

    def score_partition(self, partition: pd.DataFrame) -> ScoreTable:
        """Score a partition that holds whole groups of the finest keys."""
        return score_finest_groups(self._to_frame(partition), self._unordered_aggregation)

    def combine_scores(self, *group_scores: ScoreTable) -> ScoreTable:
        return average_scores(ScoreTable.concatenate(group_scores), self.aggregation)

    def _to_frame(self, partition: pd.DataFrame) -> Frame:
        return to_frame(partition, [*self.columns, *self.window_columns.values()])


def _counts_time_violations(plan: Plan) -> bool:
    """Return whether `plan` has a time violation count that is not the constant zero."""
    auxiliaries = plan.named_outputs.auxiliaries
    return any(
        name in auxiliaries and auxiliaries[name].args
        for violation in TimeViolation
        for name in (violation, violation.in_train)
    )
