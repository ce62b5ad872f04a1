"""Resolves computed keys against the data: quantile bin edges, clocks and horizon steps."""

import copy
from collections.abc import Hashable, Sequence

import numpy as np

from frame_metrics import formula
from frame_metrics.backends.base import Backend
from frame_metrics.engines import Array
from frame_metrics.errors import build_non_numeric_error
from frame_metrics.evaluation.time_validation import (
    has_utc_offsets,
    validate_comparable_times,
    validate_horizon_time_zones,
)
from frame_metrics.formula.roles import Binding, TimeColumn, TimeRemainder, TimeUnit
from frame_metrics.planning.bins import round_bin_edges
from frame_metrics.planning.clocks import Clock, OffsetClock, ZoneClock
from frame_metrics.planning.column_names import get_source_columns
from frame_metrics.planning.column_types import NUMBER_KINDS, DTypeKind
from frame_metrics.planning.computed_keys import BinsKey, HorizonKey, PeriodKey
from frame_metrics.planning.query import QueryOptions
from frame_metrics.planning.semantics import Semantics
from frame_metrics.planning.time_semantics import TimeStep
from frame_metrics.planning.times import infer_step, parse_step, validate_date_column, validate_step


def resolve_keys(
    keys: Sequence[Hashable], backend: Backend, options: QueryOptions
) -> list[Hashable]:
    """Validate each computed key in `keys`, and fill in the parts that depend on the call.

    Quantile bins, a horizon without `step`, and hours of text with UTC offsets each take one pass
    over the rows. Column names and keys that are already resolved are returned unchanged.
    """
    source_columns = get_source_columns(keys)
    resolved_keys = []
    for key in keys:
        match key:
            case PeriodKey(column=column):
                validate_date_column(column, backend.get_column_type(column), "a period")
                key = copy.replace(key, label_includes_length=source_columns.count(column) > 1)
                if key.period.unit == "hour" and key.clock is None and not key.follows_wall_clock:
                    key = copy.replace(key, clock=_find_clock(backend, key))
            case BinsKey(column=column, edges=int(bin_count)):
                key = BinsKey(column, _compute_quantile_edges(backend, column, bin_count))
            case HorizonKey(step=None):
                key = _resolve_horizon(backend, options)
        resolved_keys.append(key)
    return resolved_keys


def _find_clock(backend: Backend, key: PeriodKey) -> Clock | None:
    """Return the local clock of the key's column, or None if its times are not instants."""
    column_type = backend.get_column_type(key.column)
    if column_type.is_ordered_categorical:  # Its instants are the indices of its categories.
        return None
    if column_type.time_zone is not None:
        # A `tzinfo` of pandas is kept, because its name may not identify it.
        return ZoneClock(getattr(column_type.dtype, "tz", column_type.time_zone))
    if not has_utc_offsets(backend, key.column):
        return None
    times = backend.get_distinct([key.column])
    instants = times.get_times(key.column)
    offsets = (times.get_times(key.column, local=True) - instants).astype("m8[m]").view(np.int64)
    is_present = ~np.isnat(instants)
    offsets = offsets[is_present]
    # Offsets are observed per period, so that a period's start has the offset of its own rows.
    period = key.period.align_to_offset(int(offsets.min()))
    starts = period.compute_starts(period.compute_numbers(instants[is_present]))
    return OffsetClock.from_observations(starts, offsets)


def _compute_quantile_edges(
    backend: Backend, column: Hashable, bin_count: int
) -> tuple[float, ...]:
    """Compute the inner edges of `bin_count` equal-frequency bins. Tied edges are merged."""
    column_type = backend.get_column_type(column)
    if not column_type.is_numeric and column_type.kind is not DTypeKind.OBJECT:
        raise build_non_numeric_error(column, column_type.dtype)
    quantiles = backend.aggregate_columns(
        {str(index): _build_quantile(column, index / bin_count) for index in range(1, bin_count)}
    )
    return tuple(round_bin_edges(np.concatenate(list(quantiles.values.values()))))


def _build_quantile(column: Hashable, level: float) -> formula.Formula:
    """Build the reduction for a quantile of the non-missing values of `column`."""
    quantile = Semantics().lower_formula(formula.quantile(formula.actual, level))
    [bound_quantile] = Binding(actual=column, predicted=column).bind_formulas([quantile])
    return bound_quantile


def _resolve_horizon(backend: Backend, options: QueryOptions) -> HorizonKey:
    time = options.order_by
    cutoff = options.cutoff
    if cutoff is None or options.step == "row":
        raise ValueError("horizon() needs cutoff= and order_by=, and a step other than 'row'")
    time_type = backend.get_column_type(time)
    validate_comparable_times(backend, cutoff, backend, time)
    validate_step(options.step, time, time_type)
    step = parse_step(options.step) or _infer_horizon_step(backend, time, cutoff)
    if step.unit != "instant":
        validate_horizon_time_zones(backend, time, cutoff)
    return HorizonKey(time, cutoff, step)


def _infer_horizon_step(backend: Backend, time: Hashable, cutoff: Hashable) -> TimeStep:
    """Infer the step from the spacing of the times or, for a single time, from its cutoffs."""
    pairs = backend.get_distinct([time, cutoff])
    times = pairs.get_times(time)
    has_several_times = len(np.unique(times[~np.isnan(times)])) > 1
    columns = [time] if has_several_times else [time, cutoff]

    def read_times(unit: TimeUnit, name_type: type[TimeColumn] = TimeColumn) -> Array:
        return np.concatenate([pairs.to_numpy(name_type(column, unit)) for column in columns])

    instants = read_times("instant")
    remainders = read_times("instant", TimeRemainder)
    if remainders.any():
        instants = instants - np.nanmin(instants) + remainders
    is_numeric = backend.get_column_type(time).kind in NUMBER_KINDS
    return infer_step(instants, None if is_numeric else read_times("day"))
