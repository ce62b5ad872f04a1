"""The computed keys `period`, `bins` and `horizon`, and the parser for their string forms.

A key's `repr` is its string form, which histories store and `parse_key` reads. The parts of a key
that depend on the data are filled in by `evaluation.key_resolution`.
"""

import ast
import datetime as dt
import math
import re
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
lazy from numpy.typing import NDArray

from frame_metrics.errors import format_value
from frame_metrics.formula.graph import Formula, apply_operation, is_present, where
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import TimeColumn, make_column_node, subtract_times
from frame_metrics.planning.bins import Bin
from frame_metrics.planning.clocks import Clock, OffsetClock, ZoneClock, to_local_datetimes
from frame_metrics.planning.column_names import (
    MISSING_CODE,
    ComputedKey,
    split_top_level_commas,
    to_list,
    validate_column_name,
)
from frame_metrics.planning.time_semantics import TimeStep
from frame_metrics.planning.times import Period

MAX_BINS = 100
# A lead time that exceeds a whole number of steps by less than this fraction of a step is rounding
# error, as in (0.4 - 0.1) / 0.1, and is not rounded up.
_HORIZON_TOLERANCE = 1e-6
# Far longer than `MAX_BINS` edges at full precision. It bounds the time spent in `literal_eval`.
_MAX_EDGES_TEXT_LENGTH = 10_000

_KEY_CALL = re.compile(r"\s*(?P<function>period|bins|horizon)\((?P<arguments>.*)\)\s*", re.DOTALL)
_KEY_CALL_START = re.compile(r"\b(period|bins|horizon)\(")


@dataclass(frozen=True)
class PeriodKey(ComputedKey):
    """The calendar period that contains each time. Its code is the period's number.

    Its value is the period's start.

    Attributes:
        label_includes_length: Whether another key of the same call uses the same column.
        clock: For a period of hours over times with a zone or UTC offsets, their local clock. The
            periods then follow the instant, and are aligned with standard time.
        follows_wall_clock: Whether the key never gets a `clock`, so that hours are numbered by
            their local time, as in a history of format 1.
    """

    column: Hashable
    every: str
    label_includes_length: bool = field(default=False, compare=False)
    clock: Clock | None = field(default=None, compare=False)
    follows_wall_clock: bool = field(default=False, compare=False)
    is_time = True

    def __repr__(self) -> str:
        return f"period({self.column}, {self.every})"

    @property
    def label(self) -> Hashable:
        return f"{self.column} ({self.every})" if self.label_includes_length else self.column

    @property
    def period(self) -> Period:
        period = Period.parse(self.every)
        return period if self.clock is None else period.align_to_offset(self.clock.standard_offset)

    @property
    def code_expression(self) -> Formula:
        if self.clock is None:
            return self.period.build_number_expression(self.column)
        return self.period.build_instant_number_expression(self.column)

    @property
    def time_zone(self) -> str | dt.tzinfo | None:
        return self.clock.zone if isinstance(self.clock, ZoneClock) else None

    def decode(self, codes: NDArray[Any]) -> NDArray[Any]:
        """Return the starts. With an `OffsetClock` they are text: no dtype has several offsets."""
        if not isinstance(self.clock, OffsetClock):
            return self.period.compute_starts(codes)
        return np.array(list(map(str, self.to_values(codes))), object)

    def to_values(self, codes: NDArray[Any]) -> Sequence[Hashable]:
        if self.clock is None:
            return super().to_values(codes)
        is_missing = codes == MISSING_CODE
        starts = self.period.compute_starts(codes[~is_missing])
        values = np.full(len(codes), None, object)
        values[~is_missing] = to_local_datetimes(self.clock, starts)
        return list(values)


@dataclass(frozen=True)
class BinsKey(ComputedKey):
    """The bin that contains each number. Its code is the bin's index, and its value a `Bin`.

    `edges` holds the inner edges or, until the key is resolved, the number of quantile bins.
    """

    column: Hashable
    edges: int | tuple[float, ...]

    def __repr__(self) -> str:
        edges = self.edges if isinstance(self.edges, int) else list(self.edges)
        return f"bins({self.column}, {edges})"

    @property
    def has_fixed_edges(self) -> bool:
        """Whether the edges are known, rather than quantiles that are still to be computed."""
        return not isinstance(self.edges, int)

    @property
    def bins(self) -> list[Bin]:
        """The bin of each code."""
        edges = [-math.inf, *self._inner_edges, math.inf]
        return [Bin(low, high) for low, high in pairwise(edges)]

    @property
    def bins_by_label(self) -> dict[str, Bin]:
        """The bins in ascending order, by the label that results and stored files show."""
        return {interval.label: interval for interval in self.bins}

    @property
    def categories(self) -> list[str]:
        return [interval.label for interval in self.bins]

    @property
    def code_expression(self) -> Formula:
        values = make_column_node(self.column)
        bin_index = sum(values > edge for edge in self._inner_edges)
        return where(is_present(values), bin_index, MISSING_CODE)

    def to_values(self, codes: NDArray[Any]) -> list[Bin | None]:
        intervals = self.bins
        return [None if code == MISSING_CODE else intervals[code] for code in codes.tolist()]

    @property
    def _inner_edges(self) -> tuple[float, ...]:
        assert not isinstance(self.edges, int), "resolve_keys computes the edges of quantile bins"
        return self.edges


@dataclass(frozen=True)
class HorizonKey(ComputedKey):
    """The number of steps from `cutoff` to the time in `column`, rounded up.

    That number is both its code and its value. The fields are None until the key is resolved.
    """

    column: Hashable = None
    cutoff: Hashable = None
    step: TimeStep | None = None
    is_time = True

    def __repr__(self) -> str:
        return "horizon()"

    @property
    def label(self) -> Hashable:
        return "horizon"

    @property
    def code_expression(self) -> Formula:
        assert self.step is not None, "resolve_keys sets the step of a horizon"
        time = TimeColumn(self.column, self.step.unit)
        cutoff = TimeColumn(self.cutoff, self.step.unit)
        # ceil(x) is -floor(-x); formulas have no ceiling operation.
        negated_steps = subtract_times(cutoff, time) / self.step.length + _HORIZON_TOLERANCE
        step_count = -apply_operation(Op.FLOOR, negated_steps)
        return where(is_present(step_count), step_count, MISSING_CODE)


def period(column: Hashable, every: str) -> ComputedKey:
    """Create a key that groups rows by the calendar period of their time.

    Days and longer periods follow local time, and weeks start on Monday. Periods of hours follow
    the instant, so a repeated hour is two periods. Results show each period's start.

    Parameters:
        column: The name of a column of dates, datetimes or ISO 8601 strings.
        every: The period length: "1h", "1d", "1w", "1mo", "1q", "1y" or a multiple.
    """
    validate_column_name("period", column)
    Period.parse(every)  # raises for an invalid length
    return PeriodKey(column, every)


def bins(column: Hashable, edges: int | Sequence[float] = 5) -> ComputedKey:
    """Create a key that groups rows into bins of a numeric column.

    A bin includes its upper edge. The outer bins are unbounded, so every number is in a bin.

    Parameters:
        column: The name of a numeric column.
        edges: The number of quantile bins (2 to 100), or the edges in increasing order.
    """
    validate_column_name("bins", column)
    if not isinstance(edges, Integral):
        return BinsKey(column, _normalize_edges(edges))
    if not 2 <= int(edges) <= MAX_BINS:
        raise ValueError(f"bins takes 2 to {MAX_BINS} bins, not edges={format_value(edges)}")
    return BinsKey(column, int(edges))


def _normalize_edges(edges: object) -> tuple[float, ...]:
    """Validate explicit bin edges, and return the finite ones as floats."""
    values = to_list(edges)
    are_numbers = all(isinstance(value, Real) for value in values)
    if not are_numbers or not all(low < high for low, high in pairwise(values)):
        raise ValueError(
            f"edges={format_value(edges)} is invalid; "
            "bins takes a number of bins, or strictly increasing numbers"
        )
    inner_edges = tuple(float(value) for value in values if abs(value) <= sys.float_info.max)
    if not 0 < len(inner_edges) < MAX_BINS:
        raise ValueError(f"bins takes 1 to {MAX_BINS - 1} finite edges, not {len(inner_edges)}")
    return inner_edges


def horizon() -> ComputedKey:
    """Create a key that groups forecasts by the number of steps from `cutoff` to `order_by`.

    The first forecast has horizon 1. The step is the call's `step`, or else is inferred from the
    spacing of the times in `order_by`.
    """
    return HorizonKey()


def parse_keys(text: str) -> list[Hashable]:
    """Parse comma-separated keys, such as `state,period(ds,1w),bins(price,[10,100])`."""
    has_computed_key = _KEY_CALL_START.search(text) is not None
    parts = split_top_level_commas(text) if has_computed_key else text.split(",")
    return [parse_key(part) for part in parts]


def parse_key(text: str) -> Hashable:
    """Parse the string form of a computed key. Any other text is returned as a column name."""
    call = _KEY_CALL.fullmatch(text)
    if call is None:
        return text
    first, _, second = call["arguments"].partition(",")
    column = _strip_quotes(first)
    argument = _strip_quotes(second)
    match call["function"]:
        case "horizon" if not call["arguments"].strip():
            return horizon()
        case "period" if column and argument:
            return period(column, argument)
        case "bins" if column and (edges := _parse_edges(argument)) is not None:
            return bins(column, edges)
    raise ValueError(
        f"invalid key {format_value(text)}; use a column name, period(COLUMN,1w), "
        "bins(COLUMN,10), bins(COLUMN,[10,100]) or horizon()"
    )


def _strip_quotes(text: str) -> str:
    return text.strip().strip("'\"")


def _parse_edges(text: str) -> Any:
    """Return the value of a Python literal, or None if `text` is not one."""
    if len(text) > _MAX_EDGES_TEXT_LENGTH:
        return None
    try:
        return ast.literal_eval(text)
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        return None
