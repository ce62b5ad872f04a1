"""The backend for a Polars LazyFrame: Polars reads batches, and the array engine scans them."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, Self, cast

import polars as pl

from frame_metrics.backends.base import (
    NO_LIMIT,
    Backend,
    ResultConverter,
    RowValidator,
    validate_segment_count,
)
from frame_metrics.backends.column_values import ColumnReference
from frame_metrics.backends.frame import Frame, Keys
from frame_metrics.backends.layout import ResultLayout
from frame_metrics.backends.memory.aggregation import average_scores, create_empty_scores
from frame_metrics.backends.memory.backend import InMemoryBackend, KeyValues
from frame_metrics.backends.memory.batches import aggregate_batches
from frame_metrics.backends.memory.forecasts import reduce_forecasts
from frame_metrics.backends.memory.pivot import pivot_frame
from frame_metrics.backends.memory.sampling import BatchSampler, select_top_rows
from frame_metrics.backends.polars.adapter import POLARS
from frame_metrics.backends.polars.backend import PolarsBackend, expand_keys, to_lazy_frame
from frame_metrics.backends.polars.row_order import has_defined_order
from frame_metrics.backends.repeatability import ReadingVerifier
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState
from frame_metrics.engines.expression.polars_expressions import to_polars_expressions
from frame_metrics.engines.threads import THREAD_COUNT
from frame_metrics.errors import build_non_numeric_error
from frame_metrics.formula import Formula
from frame_metrics.formula.roles import find_column_names, make_column_node
from frame_metrics.planning.aggregation import Aggregation, is_streamable
from frame_metrics.planning.column_names import get_stored_columns
from frame_metrics.planning.column_types import ColumnType
from frame_metrics.planning.forecasts import ForecastReduction
from frame_metrics.planning.pivot import ModelPivot

# Half of the threads, and at most four, scan a batch while Polars reads the next one.
_SCAN_THREADS = min(max(THREAD_COUNT // 2, 1), 4)
BATCH_ROWS = _SCAN_THREADS * (1 << 18)


class LazyPolarsBackend(Backend):
    """Streams the rows in batches. Only quantiles, ranks and lags collect their columns."""

    name = "a LazyFrame"
    is_streaming = True
    result_converter = ResultConverter(POLARS)

    def __init__(self, lazy_frame: pl.LazyFrame) -> None:
        schema = lazy_frame.collect_schema()
        self._lazy_frame = lazy_frame
        # An eager backend without rows, which answers questions about the schema.
        self._empty_backend = PolarsBackend(pl.DataFrame(schema=schema))
        # Columns are selected by index, because Polars reads a name such as ^a$ as a pattern.
        self._expressions: dict[Hashable, pl.Expr] = {
            name: pl.nth(index) for index, name in enumerate(schema)
        }
        self._computed_keys: dict[Hashable, Formula] = {}
        # Shared with the derived backends, so that it sees every reading of one call.
        self._verifier = ReadingVerifier(self.name)

    @cached_property
    def has_row_order(self) -> bool:  # type: ignore[override]
        return has_defined_order(self._lazy_frame)

    def has_column(self, name: Hashable) -> bool:
        return self._empty_backend.has_column(name)

    def get_column_type(self, name: Hashable) -> ColumnType:
        return self._empty_backend.get_column_type(name)

    def expand_expression(self, expression: pl.Expr) -> list[Any]:
        return self._empty_backend.expand_expression(expression)

    def resolve_native_keys(self, by: object) -> tuple[Self, list[Hashable]]:
        keys = expand_keys(self._lazy_frame, by)
        backend = copy.copy(self)
        backend._empty_backend, names = self._empty_backend.resolve_native_keys(by)
        backend._expressions = self._expressions | {
            name: key.values
            for name, key in zip(names, keys, strict=True)
            if isinstance(key, KeyValues)
        }
        return backend, names

    def wrap_frame(self, frame: object) -> Self:
        return type(self)(to_lazy_frame(frame))

    def with_columns(self, columns: Mapping[Hashable, Any]) -> Self:
        if not all(isinstance(values, pl.Expr | ColumnReference) for values in columns.values()):
            raise TypeError(
                "a LazyFrame takes column names and Polars expressions; collect it to pass values"
            )
        backend = copy.copy(self)
        backend._empty_backend = self._empty_backend.with_columns(columns)
        backend._expressions = dict(self._expressions)
        for name, values in columns.items():
            is_reference = isinstance(values, ColumnReference)
            expression = self._expressions[values.name] if is_reference else values
            backend._expressions[name] = expression.alias(str(name))
        return backend

    def with_computed_keys(self, keys: Mapping[Hashable, Formula]) -> Self:
        backend = copy.copy(self)
        backend._empty_backend = self._empty_backend.with_computed_keys(keys)
        backend._computed_keys = {**self._computed_keys, **keys}
        return backend

    def pivot_models(self, pivot: ModelPivot) -> Self:
        @cache
        def read_wide_frame() -> Frame:
            return pivot_frame(self._collect_columns(pivot.input_columns), pivot)

        schema = pivot_frame(self._empty_backend.frame, pivot).to_table().schema
        wide_backend = _PivotedLazyBackend(schema, read_wide_frame)
        wide_backend.has_row_order = self.has_row_order
        return cast(Self, wide_backend)

    def reduce_forecasts(self, reduction: ForecastReduction) -> Self:
        def reduce_rows(rows: Frame) -> Keys:
            return reduce_forecasts(rows, reduction).get_keys(reduction.output_columns)

        @cache
        def read_forecasts() -> Frame:
            if reduction.id_column is None:  # Each row is a forecast, so batches are independent.
                batches = self._iter_batches(reduction.input_columns)
                forecasts = Keys.concatenate(list(map(reduce_rows, batches)))
            else:
                forecasts = reduce_rows(self._collect_columns(reduction.input_columns))
            return Frame.from_columns(POLARS, forecasts.columns)

        schema = POLARS.create_table(reduce_rows(self._empty_backend.frame).columns).schema
        reduced_backend = _PivotedLazyBackend(schema, read_forecasts)
        reduced_backend.has_row_order = self.has_row_order
        return cast(Self, reduced_backend)

    def aggregate(self, aggregation: Aggregation, max_segments: float = NO_LIMIT) -> ScoreTable:
        if not is_streamable(aggregation.role_plan):
            return self._collect_backend(aggregation).aggregate(aggregation, max_segments)
        max_groups = NO_LIMIT if aggregation.averaging_keys else max_segments
        state = self.aggregate_state(aggregation, max_groups)
        scores = average_scores(state.finalize(aggregation.role_plan), aggregation)
        validate_segment_count(len(scores), max_segments)
        return scores

    def aggregate_state(
        self, aggregation: Aggregation, max_segments: float = NO_LIMIT
    ) -> SegmentState:
        if not is_streamable(aggregation.role_plan):
            return self._collect_backend(aggregation).aggregate_state(aggregation, max_segments)
        read_batches = partial(self._iter_batches, aggregation.columns)
        return aggregate_batches(read_batches, aggregation, max_segments)

    def aggregate_state_and_sample(
        self, aggregation: Aggregation, sample_size: int, max_segments: float = NO_LIMIT
    ) -> tuple[SegmentState, Frame | None]:
        if not is_streamable(aggregation.role_plan):
            return super().aggregate_state_and_sample(aggregation, sample_size, max_segments)
        samplers: list[BatchSampler] = []

        def read_and_sample_batches() -> Iterator[Frame]:
            sampler = BatchSampler(get_stored_columns(aggregation.numeric_columns), sample_size)
            samplers.append(sampler)
            for batch in self._iter_batches(aggregation.columns):
                sampler.add_batch(batch)
                yield batch

        state = aggregate_batches(read_and_sample_batches, aggregation, max_segments)
        return state, samplers[0].build_sample()

    def get_first_rows(self, columns: Sequence[Hashable], row_count: int) -> Frame:
        projection, stored_columns = self._project_columns(columns)
        return self._to_frame(projection.head(row_count).collect(), stored_columns, columns)

    def sample_rows(self, columns: Sequence[Hashable], sample_size: int, total_rows: int) -> Frame:
        sampler = BatchSampler(columns, sample_size)
        for batch in self._iter_batches(columns):
            sampler.add_batch(batch)
        return sampler.build_sample()

    def get_top_rows(
        self, expression: Formula, columns: Sequence[Hashable], row_count: int
    ) -> Frame:
        batches = self._iter_batches([*columns, *find_column_names([expression])])
        return select_top_rows(batches, expression, columns, row_count)

    def collect(self, columns: Sequence[Hashable], training_columns: Sequence[Hashable]) -> Frame:
        frame = self._collect_columns(columns)
        if self.training_data is None or not training_columns:
            return frame
        return frame.with_training_data(self.training_data._collect_columns(training_columns))

    def compute_result(
        self, aggregation: Aggregation, layout: ResultLayout, validator: RowValidator
    ) -> pl.LazyFrame:
        empty_keys = self._empty_backend.frame.get_keys(aggregation.keys)
        schema = layout.build_table(create_empty_scores(empty_keys, aggregation)).schema

        def compute_table() -> pl.DataFrame:
            table: pl.DataFrame = layout.build_table(self._forget_readings().aggregate(aggregation))
            return table

        return pl.defer(compute_table, schema=schema)

    def _forget_readings(self) -> Self:
        """Return the backend for one execution of a lazy result, whose source may have changed."""
        backend = copy.copy(self)
        backend._verifier = ReadingVerifier(self.name)
        if self.training_data is not None:
            backend.training_data = self.training_data._forget_readings()
        return backend

    def compute_row_values(
        self, name: str, expression: Formula, as_condition: bool
    ) -> pl.LazyFrame:
        inputs = {}
        for column in find_column_names([expression]):
            column_type = self.get_column_type(column)
            if not column_type.is_numeric:
                raise build_non_numeric_error(column, column_type.dtype)
            inputs[make_column_node(column)] = self._expressions[column].cast(pl.Float64)
        [values] = to_polars_expressions([expression], inputs)
        return self._lazy_frame.select((values == 1 if as_condition else values).alias(name))

    def convert_result(self, table: pl.DataFrame) -> pl.LazyFrame:
        return table.lazy()

    def _project_columns(self, columns: Sequence[Hashable]) -> tuple[pl.LazyFrame, list[Hashable]]:
        """Return a query for the stored columns that `columns` need, and their names in order."""
        key_inputs = find_column_names(self._select_computed_keys(columns).values())
        stored_columns = get_stored_columns(
            name for name in [*columns, *key_inputs] if name not in self._computed_keys
        )
        expressions = []
        for index, name in enumerate(stored_columns):
            self.get_column_type(name)  # Raises for an unknown column.
            expression = self._expressions[name]
            # Rename only where required: a renaming step buffers batches of its own.
            expressions.append(
                expression if isinstance(name, str) else expression.alias(f"frame_metrics {index}")
            )
        return self._lazy_frame.select(expressions), stored_columns

    def _select_computed_keys(self, columns: Sequence[Hashable]) -> dict[Hashable, Formula]:
        return {name: self._computed_keys[name] for name in columns if name in self._computed_keys}

    def _to_frame(
        self, table: pl.DataFrame, stored_columns: list[Hashable], columns: Sequence[Hashable]
    ) -> Frame:
        """Name the series of a projected table, and add the computed keys among `columns`."""
        frame = Frame.from_columns(POLARS, dict(zip(stored_columns, table, strict=True)))
        return frame.with_computed_keys(self._select_computed_keys(columns))

    def _iter_batches(self, columns: Sequence[Hashable]) -> Iterator[Frame]:
        """Yield the batches of `columns`. An empty input yields one empty batch."""
        projection, stored_columns = self._project_columns(columns)
        batches = (
            self._to_frame(table, stored_columns, columns)
            for table in projection.collect_batches(chunk_size=BATCH_ROWS)
        )
        is_empty = True
        for batch in self._verifier.verify_batches(batches, stored_columns):
            is_empty = False
            yield batch
        if is_empty:
            empty_table = pl.DataFrame(schema=projection.collect_schema())
            yield self._to_frame(empty_table, stored_columns, columns)

    def _collect_columns(self, columns: Sequence[Hashable]) -> Frame:
        projection, stored_columns = self._project_columns(columns)
        # The streaming engine's joins return another row order in each run.
        table = projection.collect(engine="in-memory")
        frames = [self._to_frame(table, stored_columns, columns)]
        [frame] = self._verifier.verify_batches(frames, stored_columns)
        return frame

    def _collect_backend(self, aggregation: Aggregation) -> InMemoryBackend:
        return InMemoryBackend(self.collect(aggregation.columns, aggregation.training_columns))


class _PivotedLazyBackend(LazyPolarsBackend):
    """A LazyFrame after a pivot, whose rows are collected when they are first needed."""

    def __init__(self, schema: pl.Schema, read_wide_frame: Callable[[], Frame]) -> None:
        super().__init__(pl.LazyFrame(schema=schema))
        self._read_wide_frame = read_wide_frame

    def wrap_frame(self, frame: object) -> Self:
        return cast(Self, LazyPolarsBackend(to_lazy_frame(frame)))

    def get_first_rows(self, columns: Sequence[Hashable], row_count: int) -> Frame:
        return InMemoryBackend(self._collect_columns(columns)).get_first_rows(columns, row_count)

    def _iter_batches(self, columns: Sequence[Hashable]) -> Iterator[Frame]:
        yield self._collect_columns(columns)

    def _collect_columns(self, columns: Sequence[Hashable]) -> Frame:
        return self._read_wide_frame().with_computed_keys(self._select_computed_keys(columns))
