"""The backend protocol: the operations that evaluation needs from a frame of any library.

A backend is immutable and knows no metric or query option. To add one, implement the abstract
methods of `Backend` (or of `SqlBackend`) and select the class in `dispatch.create_backend`.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import polars as pl

from frame_metrics.backends.frame import DataFrameAdapter, Frame, Keys
from frame_metrics.backends.layout import ResultLayout
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState
from frame_metrics.engines import Array
from frame_metrics.formula.graph import ONE, Formula, is_present
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import find_column_names, make_column_node
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.aggregation import Aggregation, plan_column_formulas
from frame_metrics.planning.column_names import DerivedName, to_list
from frame_metrics.planning.column_types import ColumnType
from frame_metrics.planning.forecasts import ForecastReduction
from frame_metrics.planning.pivot import ModelPivot
from frame_metrics.planning.semantics import count_rows

NO_LIMIT = math.inf
_CONSTANT_COLUMN = DerivedName("constant", None)


class TooManySegmentsError(ValueError):
    """An aggregation has more segments than its `max_segments`."""


def validate_segment_count(segment_count: int, max_segments: float) -> None:
    if segment_count > max_segments:
        raise TooManySegmentsError(f"there are more than {max_segments:,} segments")


class Aggregates(NamedTuple):
    """The result of `Backend.aggregate_columns`: for each formula, one value for each segment."""

    keys: Keys
    values: dict[str, Array]


class RowValidator(Protocol):
    """Raises for the violations that scores have counted, on the backend that holds the rows."""

    def validate_rows(self, scores: ScoreTable, backend: Backend) -> None:
        """Raise for a violation of any kind."""

    def validate_times(self, scores: ScoreTable, backend: Backend) -> None:
        """Raise for a violation in the time column."""


class ResultConverter:
    """Converts a small table, built with `adapter`, to the frame type of a backend.

    It holds no rows of the input, so a report can keep it.
    """

    def __init__(self, adapter: DataFrameAdapter[Any, Any]) -> None:
        self.adapter = adapter

    def convert_table(self, table: Any) -> Any:
        return table


class Backend(ABC):
    """A frame of any library, with optional training data.

    Attributes:
        name: The kind of frame, for error messages.
        training_data: The `train=` frame, as a backend of the same library.
        has_row_order: Whether the order of the rows is defined.
        is_streaming: Whether each aggregation reads the input again, in batches.
        is_grouped: Whether the frame brings its own keys, as a pandas groupby does.
        is_rolling: Whether its segments are overlapping windows.
        validates_utc_offsets: Whether it raises for time text of which only part has an offset.
    """

    name: str
    training_data: Self | None = None
    has_row_order = True
    is_streaming = False
    is_grouped = False
    is_rolling = False
    validates_utc_offsets = True

    # Schema

    @abstractmethod
    def has_column(self, name: Hashable) -> bool: ...

    @abstractmethod
    def get_column_type(self, name: Hashable) -> ColumnType:
        """Return the type of a column. Raise unless exactly one column has that name."""

    def find_unsupported_operations(self, formula: Formula) -> set[Op]:
        return set()

    def supports_metric(self, metric: Metric) -> bool:
        return not self.find_unsupported_operations(metric.formula)

    # Arguments in the library's own notation

    def normalize_names[Names](self, names: Names) -> Names:
        """Return `names` with each tuple that names a single column marked as a `TupleName`."""
        return names

    def normalize_label(self, label: Hashable) -> Hashable:
        """Return `label` as a valid column name of this library."""
        return str(label)

    def expand_expression(self, expression: pl.Expr) -> list[Any]:
        """Return the outputs of a Polars expression: column names, or (label, expression) pairs."""
        raise TypeError(f"a Polars expression needs a Polars frame, not {self.name}")

    def resolve_native_keys(self, by: object) -> tuple[Self, list[Hashable]]:
        """Return a backend with a column for each Series or expression in `by`, and all names."""
        return self, to_list(by)

    # Derived backends

    @abstractmethod
    def wrap_frame(self, frame: object) -> Self:
        """Return the backend for another frame of this library. Raise for any other type."""

    def with_training_data(self, train: object) -> Self:
        """Return this backend with the native frame `train`, if that is not None."""
        return self if train is None else self.with_training_backend(self.wrap_frame(train))

    def with_training_backend(self, training_data: Self | None) -> Self:
        backend = copy.copy(self)
        backend.training_data = training_data
        return backend

    def with_columns(self, columns: Mapping[Hashable, object]) -> Self:
        """Add columns that are given as values, native expressions or `ColumnReference`s."""
        raise TypeError(
            f"{self.name} takes the names of its columns, not values or expressions; add them to "
            "the frame first"
        )

    @abstractmethod
    def with_computed_keys(self, keys: Mapping[Hashable, Formula]) -> Self:
        """Add integer columns that are given as row expressions over named columns.

        The expression of a `TimeTextName` is its source column, and its column is text.
        """

    @abstractmethod
    def pivot_models(self, pivot: ModelPivot) -> Self:
        """Return the rows in wide form, with one column of predictions for each model."""

    def reduce_forecasts(self, reduction: ForecastReduction) -> Self:
        """Return one row per forecast, with the statistics of its quantiles or samples."""
        if reduction.levels is None:
            raise TypeError(
                f"{self.name} cannot score samples; collect them to a pandas or Polars frame, or "
                "compute their quantiles and pass quantile_level="
            )
        return self._pivot_quantiles(reduction)

    def _pivot_quantiles(self, reduction: ForecastReduction) -> Self:
        raise TypeError(
            f"{self.name} does not support quantile_level=; pass columns= to the metric"
        )

    # Aggregation

    @abstractmethod
    def aggregate(self, aggregation: Aggregation, max_segments: float = NO_LIMIT) -> ScoreTable:
        """Compute the scores, sorted by key. A segment with a violation has undefined values."""

    @abstractmethod
    def aggregate_state(
        self, aggregation: Aggregation, max_segments: float = NO_LIMIT
    ) -> SegmentState:
        """Compute the state of a mergeable aggregation, by its finest keys."""

    def aggregate_state_and_sample(
        self, aggregation: Aggregation, sample_size: int, max_segments: float = NO_LIMIT
    ) -> tuple[SegmentState, Frame | None]:
        """Compute the state and, if that saves a scan, a sample of the numeric columns."""
        return self.aggregate_state(aggregation, max_segments), None

    def aggregate_columns(
        self,
        formulas: Mapping[str, Formula],
        keys: Sequence[Hashable] = (),
        *,
        max_segments: float = NO_LIMIT,
        series: Sequence[Hashable] = (),
        order_by: Hashable | None = None,
        cutoff: Hashable | None = None,
    ) -> Aggregates:
        """Compute reductions over named columns, by `keys`. No missing-value rule is added.

        Each reduction must read a column or a window. `series`, `order_by` and `cutoff` partition
        and order the windows.
        """
        backend = self
        planned_formulas = formulas
        if not find_column_names(formulas.values()):
            # A scan needs at least one input column.
            backend = self.with_computed_keys({_CONSTANT_COLUMN: ONE})
            row_count = count_rows(is_present(make_column_node(_CONSTANT_COLUMN)))
            planned_formulas = {"": row_count, **formulas}
        plan = plan_column_formulas(planned_formulas)
        aggregation = Aggregation(
            role_plan=plan,
            plans=[plan],
            keys=keys,
            series_keys=series,
            order_by=order_by,
            cutoff=cutoff,
        )
        for name in aggregation.columns:
            backend.get_column_type(name)  # Raises for an unknown column.
        scores = backend.aggregate(aggregation, max_segments)
        [outputs] = scores.by_model
        return Aggregates(scores.keys, {name: outputs.values[name] for name in formulas})

    def get_distinct(self, columns: Sequence[Hashable], max_segments: float = NO_LIMIT) -> Frame:
        """Return the distinct rows of `columns`, sorted with missing values last."""
        keys = self.aggregate_columns({}, columns, max_segments=max_segments).keys
        return Frame.from_columns(keys.adapter, keys.columns)

    def get_distinct_levels(self, column: Hashable, max_count: int) -> Frame:
        """Like `get_distinct`, for a column that usually repeats a short sequence of values."""
        return self.get_distinct([column], max_count)

    # Rows

    @abstractmethod
    def get_first_rows(self, columns: Sequence[Hashable], row_count: int) -> Frame: ...

    @abstractmethod
    def sample_rows(self, columns: Sequence[Hashable], sample_size: int, total_rows: int) -> Frame:
        """Return a reproducible random sample of about `sample_size` of the `total_rows` rows."""

    @abstractmethod
    def get_top_rows(
        self, expression: Formula, columns: Sequence[Hashable], row_count: int
    ) -> Frame:
        """Return the rows with the largest values of a row expression, in any order."""

    def collect(self, columns: Sequence[Hashable], training_columns: Sequence[Hashable]) -> Frame:
        """Return all rows in memory, with at least those columns."""
        raise TypeError(f"weak_segments needs a pandas or Polars frame, not {self.name}")

    # Results in the library's own types

    @abstractmethod
    def compute_result(
        self, aggregation: Aggregation, layout: ResultLayout, validator: RowValidator
    ) -> Any:
        """Return the scores in `layout`, as a native object that is lazy if the input is.

        An eager backend calls `validator`. A lazy one may leave the affected values undefined.
        """

    @abstractmethod
    def compute_row_values(self, name: str, expression: Formula, as_condition: bool) -> Any:
        """Return a row expression as a native column `name`, boolean if `as_condition`."""

    @property
    @abstractmethod
    def result_converter(self) -> ResultConverter: ...

    def convert_result(self, table: Any) -> Any:
        """Convert a small table, built with the adapter of the score keys, to the native type."""
        return self.result_converter.convert_table(table)

    def arrange_segments(self, scores: ScoreTable) -> ScoreTable:
        """Return the segments that the library's own group-by would show, in its order."""
        return scores
