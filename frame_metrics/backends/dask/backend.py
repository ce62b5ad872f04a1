"""The backend for a Dask DataFrame: it aggregates each partition and merges the states."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import batched
from typing import Any, Self

import dask
import dask.dataframe as dd
import pandas as pd
from dask.dataframe.utils import make_meta
from dask.delayed import Delayed

from frame_metrics.backends.base import (
    NO_LIMIT,
    Backend,
    ResultConverter,
    RowValidator,
    validate_segment_count,
)
from frame_metrics.backends.dask.tasks import (
    TARGET_PARTITION_COLUMN,
    AggregationTasks,
    assign_target_partitions,
    build_projection,
    to_frame,
)
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.layout import ResultLayout
from frame_metrics.backends.memory.aggregation import create_empty_scores
from frame_metrics.backends.memory.forecasts import reduce_forecasts
from frame_metrics.backends.memory.pivot import pivot_frame
from frame_metrics.backends.memory.sampling import select_top_rows
from frame_metrics.backends.pandas.adapter import PANDAS
from frame_metrics.backends.pandas.backend import PandasBackend
from frame_metrics.backends.repeatability import ReadingVerifier, merge_checksums
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState
from frame_metrics.formula import Formula
from frame_metrics.formula.roles import find_column_names
from frame_metrics.planning.aggregation import Aggregation
from frame_metrics.planning.column_names import get_stored_columns
from frame_metrics.planning.column_types import ColumnType
from frame_metrics.planning.forecasts import ForecastReduction
from frame_metrics.planning.pivot import ModelPivot

# The number of states that each task of the tree reduction merges.
_MERGE_FAN_IN = 8


class _DaskConverter(ResultConverter):
    def convert_table(self, table: pd.DataFrame) -> dd.DataFrame:
        return dd.from_pandas(table, npartitions=1)


class DaskBackend(Backend):
    """Builds task graphs. Rows are shuffled only for lags and for metrics that do not merge."""

    name = "Dask"
    has_row_order = False
    result_converter = _DaskConverter(PANDAS)

    def __init__(self, frame: dd.DataFrame) -> None:
        self._frame = frame
        # An eager backend without rows, which answers questions about the schema.
        self._empty_backend = PandasBackend(make_meta(frame))
        self._computed_keys: dict[Hashable, Formula] = {}
        # Shared with the derived backends, so that it sees every graph of one call.
        self._verifier = ReadingVerifier(self.name)

    def has_column(self, name: Hashable) -> bool:
        return self._empty_backend.has_column(name)

    def get_column_type(self, name: Hashable) -> ColumnType:
        return self._empty_backend.get_column_type(name)

    def wrap_frame(self, frame: object) -> Self:
        if isinstance(frame, pd.DataFrame):
            return type(self)(dd.from_pandas(frame, npartitions=1))
        if not isinstance(frame, dd.DataFrame):
            raise TypeError(f"train must be a Dask or pandas frame, not {type(frame).__name__}")
        return type(self)(frame)

    def with_computed_keys(self, keys: Mapping[Hashable, Formula]) -> Self:
        backend = copy.copy(self)
        backend._empty_backend = self._empty_backend.with_computed_keys(keys)
        backend._computed_keys = {**self._computed_keys, **keys}
        return backend

    def pivot_models(self, pivot: ModelPivot) -> Self:
        def pivot_partition(partition: pd.DataFrame) -> object:
            return pivot_frame(to_frame(partition, pivot.input_columns), pivot).to_table()

        return self._pivot_partitions(pivot_partition, pivot.input_columns, pivot.shared_columns)

    def _pivot_quantiles(self, reduction: ForecastReduction) -> Self:
        def pivot_partition(partition: pd.DataFrame) -> object:
            forecasts = reduce_forecasts(to_frame(partition, reduction.input_columns), reduction)
            return PANDAS.create_table(forecasts.get_keys(reduction.output_columns).columns)

        return self._pivot_partitions(pivot_partition, reduction.input_columns, reduction.unit)

    def _pivot_partitions(
        self,
        pivot_partition: Callable[[pd.DataFrame], object],
        columns: Sequence[Hashable],
        row_keys: Sequence[Hashable],
    ) -> Self:
        """Move the rows with equal `row_keys` to one partition, and pivot each partition."""
        long_frame = self._project_columns(columns)
        keys = [name for name in row_keys if not self.get_column_type(name).is_continuous]
        shuffled = _shuffle_by_keys(long_frame, columns, keys, long_frame.npartitions)
        meta = pivot_partition(make_meta(long_frame))
        return self.wrap_frame(shuffled.map_partitions(pivot_partition, meta=meta))

    def aggregate(self, aggregation: Aggregation, max_segments: float = NO_LIMIT) -> ScoreTable:
        scores: ScoreTable = self._compute_verified(aggregation, _delay_scores)
        validate_segment_count(len(scores), max_segments)
        return scores

    def aggregate_state(
        self, aggregation: Aggregation, max_segments: float = NO_LIMIT
    ) -> SegmentState:
        state: SegmentState = self._compute_verified(aggregation, _delay_state)
        validate_segment_count(len(state), max_segments)
        return state

    def get_first_rows(self, columns: Sequence[Hashable], row_count: int) -> Frame:
        first_partition = self._project_columns(columns).partitions[0]
        head = first_partition.map_partitions(lambda partition: partition[:row_count])
        return to_frame(head.compute(), columns)

    def sample_rows(self, columns: Sequence[Hashable], sample_size: int, total_rows: int) -> Frame:
        frame = self._project_columns(columns)
        if total_rows > sample_size:
            frame = frame.sample(frac=sample_size / total_rows, random_state=0)
        return to_frame(frame.compute(), columns)

    def get_top_rows(
        self, expression: Formula, columns: Sequence[Hashable], row_count: int
    ) -> Frame:
        required = list(dict.fromkeys([*columns, *find_column_names([expression])]))

        def select_candidates(partition: pd.DataFrame) -> Frame:
            return select_top_rows([to_frame(partition, required)], expression, required, row_count)

        partitions = self._project_columns(required).to_delayed()
        candidates = dask.compute(*map(dask.delayed(select_candidates), partitions))
        return select_top_rows(candidates, expression, columns, row_count)

    def compute_result(
        self, aggregation: Aggregation, layout: ResultLayout, validator: RowValidator
    ) -> dd.DataFrame:
        empty_keys = self._empty_backend.frame.get_keys(aggregation.keys)
        meta = layout.build_table(create_empty_scores(empty_keys, aggregation))
        tasks = AggregationTasks(aggregation, validator)
        scores = _delay_scores(tasks, self._delay_partitions(tasks))
        return dd.from_delayed([dask.delayed(layout.build_table)(scores)], meta, verify_meta=False)

    def compute_row_values(
        self, name: str, expression: Formula, as_condition: bool
    ) -> dd.DataFrame:
        def compute_partition(partition: pd.DataFrame) -> object:
            return PandasBackend(partition).compute_row_values(name, expression, as_condition)

        meta = compute_partition(make_meta(self._frame))
        return self._frame.map_partitions(compute_partition, meta=meta)

    def _project_columns(self, columns: Sequence[Hashable]) -> dd.DataFrame:
        """Return `columns`, each named by its index."""
        computed_keys = {
            name: self._computed_keys[name] for name in columns if name in self._computed_keys
        }
        stored = get_stored_columns([*columns, *find_column_names(computed_keys.values())])
        frame = self._frame[[name for name in stored if name in self._frame.columns]]
        project = build_projection(columns, computed_keys)
        return frame.map_partitions(project, meta=project(make_meta(frame)), enforce_metadata=False)

    def _prepare_partitions(self, tasks: AggregationTasks) -> dd.DataFrame:
        """Return the columns that the aggregation reads, followed by its lags and scales."""
        aggregation = tasks.aggregation
        frame = self._project_columns(tasks.columns)
        if not aggregation.is_ordered:
            return frame
        keys = aggregation.series_keys
        partitions = _shuffle_by_keys(frame, tasks.columns, keys, frame.npartitions).to_delayed()
        training_partitions = [None] * len(partitions)
        training_columns = aggregation.training_columns
        if self.training_data is not None and training_columns:
            training_frame = self.training_data._project_columns(training_columns)
            training_partitions = _shuffle_by_keys(
                training_frame, training_columns, keys, frame.npartitions
            ).to_delayed()
        with_windows = [
            dask.delayed(tasks.add_time_windows)(partition, training_partition)
            for partition, training_partition in zip(partitions, training_partitions, strict=True)
        ]
        meta = make_meta(frame).assign(**dict.fromkeys(tasks.window_columns.values(), 0.0))
        return dd.from_delayed(with_windows, meta, verify_meta=False)

    def _delay_partitions(self, tasks: AggregationTasks) -> list[Delayed]:
        """Return the prepared partitions, each with whole groups unless their state merges."""
        aggregation = tasks.aggregation
        frame = self._prepare_partitions(tasks)
        if not aggregation.role_plan.is_mergeable:
            keys = aggregation.finest_keys
            frame = _shuffle_by_keys(frame, tasks.columns, keys, frame.npartitions)
        return list(frame.to_delayed())

    def _compute_verified(
        self, aggregation: Aggregation, delay: Callable[[AggregationTasks, list[Delayed]], Delayed]
    ) -> Any:
        """Compute the result of `delay`, and raise if an earlier graph read other rows."""
        tasks = AggregationTasks(aggregation, None)
        partitions = self._delay_partitions(tasks)
        checksums = map(dask.delayed(tasks.compute_checksums), partitions)
        result, *parts = dask.compute(delay(tasks, partitions), *checksums)
        self._verifier.verify_checksums(merge_checksums(parts))
        return result


def _delay_state(tasks: AggregationTasks, partitions: list[Delayed]) -> Delayed:
    states: list[Delayed] = list(map(dask.delayed(tasks.compute_state), partitions))
    while len(states) > 1:
        groups = batched(states, _MERGE_FAN_IN, strict=False)
        states = [dask.delayed(tasks.merge_states)(*group) for group in groups]
    return states[0]


def _delay_scores(tasks: AggregationTasks, partitions: list[Delayed]) -> Delayed:
    if tasks.aggregation.role_plan.is_mergeable:
        return dask.delayed(tasks.finalize_state)(_delay_state(tasks, partitions))
    group_scores = map(dask.delayed(tasks.score_partition), partitions)
    return dask.delayed(tasks.combine_scores)(*group_scores)


def _shuffle_by_keys(
    frame: dd.DataFrame, columns: Sequence[Hashable], keys: Sequence[Hashable], partition_count: int
) -> dd.DataFrame:
    """Move all rows with equal `keys` to one partition. `frame` is a projection to `columns`."""
    if not keys:
        return frame.repartition(npartitions=1)
    key_columns = [str(columns.index(key)) for key in keys]
    meta = make_meta(frame).assign(**{TARGET_PARTITION_COLUMN: 0})
    frame = frame.map_partitions(assign_target_partitions, key_columns, partition_count, meta=meta)
    frame = frame.shuffle(TARGET_PARTITION_COLUMN, npartitions=partition_count, ignore_index=True)
    return frame.drop(columns=TARGET_PARTITION_COLUMN)
