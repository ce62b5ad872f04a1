"""The dimensions of a report: which keys segment the rows, including automatic bins and periods."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from typing import NamedTuple

from frame_metrics.backends.base import Backend, TooManySegmentsError
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.errors import format_unknown_name, format_value, require_distinct
from frame_metrics.evaluation.dimension_scores import format_key_title
from frame_metrics.evaluation.labels import KEY_SEPARATOR, OVERALL_DIMENSION
from frame_metrics.evaluation.pipeline import add_keys
from frame_metrics.formula.graph import apply_operation
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import make_column_node
from frame_metrics.planning.column_names import (
    ComputedKey,
    TimeTextName,
    TupleName,
    omit_none,
    to_list,
    validate_column_name,
)
from frame_metrics.planning.column_types import DTypeKind
from frame_metrics.planning.computed_keys import MAX_BINS, BinsKey, PeriodKey, bins
from frame_metrics.planning.query import QueryOptions
from frame_metrics.planning.semantics import count_rows
from frame_metrics.planning.times import Period

type KeyTuple = tuple[Hashable, ...]
type BinCounts = int | Mapping[Hashable, int]

DEFAULT_BIN_COUNT = 5
MAX_DISCRETE_VALUES = 20  # a numeric column with no more distinct values is never binned
PROBE_ROW_COUNT = 50_000  # leading rows that are read to estimate the cardinality of a key


class Dimension(NamedTuple):
    """One way to segment the rows, by the user's `columns`, which were resolved to `keys`.

    A dimension `is_stable` if its segments mean the same in every run, so a history can store it.
    """

    name: str
    columns: KeyTuple
    keys: KeyTuple
    is_time: bool = False
    is_stable: bool = False


@dataclass(frozen=True)
class Segmentation:
    """The requested dimensions. Each entry of `segments` has the columns of one dimension."""

    segments: Sequence[KeyTuple] = ()
    bins: BinCounts = DEFAULT_BIN_COUNT
    time: Hashable | None = None
    every: str | None = None
    follows_wall_clock: bool = False  # see `PeriodKey`

    def __post_init__(self) -> None:
        for columns in self.segments:
            for column in columns:
                validate_column_name("segments", column)
            require_distinct(list(columns), "an entry of segments lists the column {} twice")
        bin_counts = self.bins.values() if isinstance(self.bins, Mapping) else [self.bins]
        for count in bin_counts:
            if not isinstance(count, Integral) or not (count == 0 or 2 <= int(count) <= MAX_BINS):
                raise ValueError(
                    f"bins must be an integer from 2 to {MAX_BINS}, or 0 to disable binning; "
                    f"got {format_value(count)}"
                )
        if self.every is not None and self.time is None:
            raise ValueError(
                f"every={format_value(self.every)} requires time; pass the column of dates as time"
            )

    @property
    def period(self) -> PeriodKey | None:
        if self.every is None:
            return None
        Period.parse(self.every)  # validates `every`
        return PeriodKey(self.time, self.every, follows_wall_clock=self.follows_wall_clock)


@dataclass(frozen=True)
class DimensionSet:
    """Resolved dimensions, the overall one first, and a backend that has all of their keys."""

    backend: Backend
    dimensions: Sequence[Dimension]

    @property
    def keys(self) -> list[Hashable]:
        return get_distinct_keys(self.dimensions)

    def get_dimension(self, by: object) -> Dimension:
        """Return the last dimension whose columns or keys are `by`."""
        columns = tuple(to_list(by))
        return next(
            dimension
            for dimension in reversed(self.dimensions)
            if columns in (dimension.columns, dimension.keys)
        )


def get_distinct_keys(dimensions: Sequence[Dimension]) -> list[Hashable]:
    return list(dict.fromkeys(key for dimension in dimensions for key in dimension.keys))


def normalize_segments(segments: object, by: object = None) -> list[KeyTuple]:
    """Convert `segments` and `by` to one tuple of columns per dimension."""
    entries = [segments] if isinstance(segments, tuple | TupleName) else to_list(segments)
    return [tuple(to_list(entry)) for entry in [*entries, by]]


def count_distinct(frame: Frame, column: Hashable) -> int:
    distinct, _ = frame.adapter.factorize(frame.get_column(column))
    return len(distinct)


def resolve_dimensions(
    backend: Backend,
    segmentation: Segmentation,
    checked_by: Sequence[object],
    options: QueryOptions,
) -> DimensionSet:
    """Resolve the overall dimension, the requested ones, those in `checked_by`, and time."""
    time_key = segmentation.time if segmentation.every is None else segmentation.period
    keys_by_columns = _apply_bins(backend, segmentation, checked_by, time_key)
    unresolved = list(dict.fromkeys(omit_none(*chain(*keys_by_columns.values()), time_key)))
    backend, resolved_keys = add_keys(backend, unresolved, options)
    resolved = dict(zip(unresolved, resolved_keys, strict=True))

    dimensions = [
        Dimension(
            name=KEY_SEPARATOR.join(map(format_key_title, columns)) or OVERALL_DIMENSION,
            columns=columns,
            keys=tuple(resolved[key] for key in keys),
            is_stable=all(key.has_fixed_edges for key in keys if isinstance(key, BinsKey)),
        )
        for columns, keys in keys_by_columns.items()
    ]
    if time_key is not None:
        name = format_key_title(time_key)
        key = resolved[time_key]
        if not isinstance(key, ComputedKey):
            backend, key = _mask_empty_times(backend, key)
        dimensions.append(Dimension(name, (segmentation.time,), (key,), is_time=True))
    validate_dimension_names([dimension.name for dimension in dimensions])
    return DimensionSet(backend, dimensions)


def _mask_empty_times(backend: Backend, column: Hashable) -> tuple[Backend, Hashable]:
    """Return a backend and its key for the time `column`, in which empty text is missing."""
    if backend.get_column_type(column).kind is not DTypeKind.STRING:
        return backend, column
    key = TimeTextName("time", column)
    return backend.with_computed_keys({key: make_column_node(column)}), key


def validate_dimension_names(names: Sequence[str]) -> None:
    require_distinct(list(names), "two dimensions are named {}; remove one, or rename its column")


def _apply_bins(
    backend: Backend, segmentation: Segmentation, checked_by: Sequence[object], time_key: Hashable
) -> dict[KeyTuple, list[Hashable]]:
    """Map the columns of each dimension except time to keys, binning continuous columns."""
    requested = [columns for columns in segmentation.segments if columns != (time_key,)]
    checked = [tuple(to_list(by)) for by in checked_by]
    checked = [columns for columns in checked if columns not in ((time_key,), (segmentation.time,))]
    dimensions = list(dict.fromkeys([(), *requested, *checked]))

    explicit_counts = segmentation.bins if isinstance(segmentation.bins, Mapping) else {}
    all_columns = list(dict.fromkeys(chain(*dimensions)))
    for column in explicit_counts:
        if column not in all_columns:
            raise ValueError(format_unknown_name("segment in bins:", column, all_columns))

    binned_keys: dict[Hashable, Hashable] = {}

    def select_key(column: Hashable, is_checked: bool) -> Hashable:
        # A bin could hide a failing segment, so a check is binned only on explicit request.
        if isinstance(column, ComputedKey) or (is_checked and column not in explicit_counts):
            return column
        if column not in binned_keys:
            count = _select_bin_count(backend, column, segmentation.bins)
            binned_keys[column] = bins(column, count) if count else column
        return binned_keys[column]

    return {
        columns: [select_key(column, columns in checked) for column in columns]
        for columns in dimensions
    }


def _select_bin_count(backend: Backend, column: Hashable, requested: BinCounts) -> int:
    """Return the number of quantile bins for `column`, or 0 to segment by its distinct values."""
    if isinstance(requested, Mapping) and column in requested:
        return requested[column]
    if requested == 0 or not _is_continuous(backend, column):
        return 0
    return DEFAULT_BIN_COUNT if isinstance(requested, Mapping) else requested


def _is_continuous(backend: Backend, column: Hashable) -> bool:
    """Test whether `column` has a non-integer value and over `MAX_DISCRETE_VALUES` distinct ones.

    Each condition is tested on the first rows, and on all rows only if those do not prove it.
    """
    if not backend.get_column_type(column).is_continuous:
        return False
    first_rows = backend.get_first_rows([column], PROBE_ROW_COUNT)
    if not (
        _has_non_integer(InMemoryBackend(first_rows), column) or _has_non_integer(backend, column)
    ):
        return False
    if count_distinct(first_rows, column) > MAX_DISCRETE_VALUES:
        return True
    try:
        backend.get_distinct([column], MAX_DISCRETE_VALUES)
    except TooManySegmentsError:
        return True
    return False


def _has_non_integer(backend: Backend, column: Hashable) -> bool:
    values = make_column_node(column)
    count = count_rows(apply_operation(Op.FLOOR, values) < values)
    return bool(backend.aggregate_columns({"count": count}).values["count"].any())
