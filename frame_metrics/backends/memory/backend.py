"""The backend for an in-memory `Frame`, which the pandas and Polars backends extend."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from frame_metrics.backends.base import (
    NO_LIMIT,
    Backend,
    ResultConverter,
    RowValidator,
    validate_segment_count,
)
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.layout import ResultLayout
from frame_metrics.backends.memory.aggregation import (
    aggregate_frame_state,
    average_scores,
    score_finest_groups,
)
from frame_metrics.backends.memory.forecasts import reduce_forecasts
from frame_metrics.backends.memory.pivot import pivot_frame
from frame_metrics.backends.memory.runs import find_period
from frame_metrics.backends.memory.sampling import sample_indices, select_top_rows
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState
from frame_metrics.engines import Array
from frame_metrics.engines.array.encoding import find_used_codes
from frame_metrics.formula import Formula
from frame_metrics.planning.aggregation import Aggregation
from frame_metrics.planning.column_names import DerivedName
from frame_metrics.planning.column_types import ColumnType
from frame_metrics.planning.forecasts import ForecastReduction
from frame_metrics.planning.pivot import ModelPivot


@dataclass(eq=False)
class KeyValues:
    """A key that was passed as values or as an expression, not as the name of a column."""

    label: Hashable
    values: Any


class InMemoryBackend(Backend):
    """Aggregates `frame` with the array engine. Subclasses add their library's own arguments."""

    name = "an in-memory frame"

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        if frame.training_data is not None:
            self.training_data = InMemoryBackend(frame.training_data)  # type: ignore[assignment]

    def has_column(self, name: Hashable) -> bool:
        return self.frame.has_loaded_column(name)

    def get_column_type(self, name: Hashable) -> ColumnType:
        return self.frame.get_column_type(name)

    def wrap_frame(self, frame: object) -> Self:
        raise TypeError(f"train must be a frame of the same library, not {type(frame).__name__}")

    def with_training_backend(self, training_data: Self | None) -> Self:
        backend = super().with_training_backend(training_data)
        training_frame = None if training_data is None else training_data.frame
        backend.frame = self.frame.with_training_data(training_frame)
        return backend

    def with_computed_keys(self, keys: Mapping[Hashable, Formula]) -> Self:
        return self._with_frame(self.frame.with_computed_keys(keys))

    def pivot_models(self, pivot: ModelPivot) -> Self:
        wide_frame = pivot_frame(self.frame, pivot)
        return self.wrap_frame(self.frame.adapter.create_table({}))._with_frame(wide_frame)

    def reduce_forecasts(self, reduction: ForecastReduction) -> Self:
        frame = reduce_forecasts(self.frame, reduction)
        if reduction.id_column is None:  # The rows are those of the user's table.
            return self._with_frame(frame)
        return self.wrap_frame(self.frame.adapter.create_table({}))._with_frame(frame)

    def _with_frame(self, frame: Frame) -> Self:
        backend = copy.copy(self)
        backend.frame = frame
        return backend

    def _with_series(self, columns: Mapping[Hashable, object]) -> Self:
        return self._with_frame(self.frame.with_columns(columns))

    def _add_key_values(self, keys: Sequence[Hashable | KeyValues]) -> tuple[Self, list[Hashable]]:
        """Return a backend with a column for each `KeyValues`, and the name of every key."""
        names: list[Hashable] = []
        columns: dict[Hashable, object] = {}
        for index, key in enumerate(keys):
            if isinstance(key, KeyValues):
                names.append(DerivedName(index, key.label))
                columns[names[-1]] = key.values
            else:
                names.append(key)
        return (self._with_series(columns) if columns else self), names

    def aggregate(self, aggregation: Aggregation, max_segments: float = NO_LIMIT) -> ScoreTable:
        self._validate_segment_count(aggregation, max_segments)
        return average_scores(score_finest_groups(self.frame, aggregation), aggregation)

    def aggregate_state(
        self, aggregation: Aggregation, max_segments: float = NO_LIMIT
    ) -> SegmentState:
        self._validate_segment_count(aggregation, max_segments)
        return aggregate_frame_state(self.frame, aggregation)

    def _validate_segment_count(self, aggregation: Aggregation, max_segments: float) -> None:
        """Raise before the scan, which would allocate state for every segment."""
        if self.frame.row_count <= max_segments:
            return
        codes = self.frame.group_by(aggregation.keys, aggregation.engine).codes
        if codes is not None and codes.group_count > max_segments:
            validate_segment_count(len(find_used_codes(codes)), max_segments)

    def get_distinct(self, columns: Sequence[Hashable], max_segments: float = NO_LIMIT) -> Frame:
        """Needs no scan, and leaves the group codes in the frame's cache."""
        segments = self.frame.group_by(columns, "auto")
        used_codes = None if segments.codes is None else find_used_codes(segments.codes)
        validate_segment_count(1 if used_codes is None else len(used_codes), max_segments)
        _, keys = segments.get_distinct_keys(used_codes)
        return Frame.from_columns(keys.adapter, keys.columns)

    def get_distinct_levels(self, column: Hashable, max_count: int) -> Frame:
        period = find_period(self.frame, column)
        rows = self.frame if period is None else self.get_first_rows([column], period)
        return InMemoryBackend(rows).get_distinct([column], max_count)

    def get_first_rows(self, columns: Sequence[Hashable], row_count: int) -> Frame:
        return self.frame.take(columns, np.arange(min(row_count, self.frame.row_count)))

    def sample_rows(self, columns: Sequence[Hashable], sample_size: int, total_rows: int) -> Frame:
        return self.frame.take(columns, sample_indices(self.frame.row_count, sample_size))

    def get_top_rows(
        self, expression: Formula, columns: Sequence[Hashable], row_count: int
    ) -> Frame:
        return select_top_rows([self.frame], expression, columns, row_count)

    def collect(self, columns: Sequence[Hashable], training_columns: Sequence[Hashable]) -> Frame:
        return self.frame

    def compute_result(
        self, aggregation: Aggregation, layout: ResultLayout, validator: RowValidator
    ) -> Any:
        scores = self.aggregate(aggregation)
        validator.validate_rows(scores, self)
        return layout.build_result(self.arrange_segments(scores))

    def compute_row_values(self, name: str, expression: Formula, as_condition: bool) -> Any:
        return self.frame.adapter.create_series(self.frame.evaluate(expression))

    def create_row_column(self, name: str, values: Array) -> Any:
        """Return one float for each row as a native column `name`. NaN is missing."""
        return self.frame.adapter.create_series(values)

    @property
    def result_converter(self) -> ResultConverter:
        return ResultConverter(self.frame.adapter)

    def with_row_labels(self, table: Any, rows: Array) -> Any:
        """Add the library's row identifiers to a table that describes the input rows `rows`."""
        return table
