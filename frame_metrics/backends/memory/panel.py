"""Indexing of panel data: sorts each series by time, and matches it with its training series."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.frame import Frame
from frame_metrics.backends.key_matching import match_key_rows
from frame_metrics.engines import Array
from frame_metrics.engines.array.sorting import (
    GroupPermutation,
    has_interleaved_prefix,
    sort_rows_by_group,
)
from frame_metrics.engines.array.time_series import (
    InterleavedSeriesIndex,
    SeriesIndex,
    TrainingData,
)
from frame_metrics.engines.threads import map_blocks
from frame_metrics.planning.aggregation import Aggregation
from frame_metrics.planning.time_semantics import UNEVEN_RATIO, TimeViolation


class Panel(NamedTuple):
    """The series in time order, and their training data.

    `absent_violations` names the violations that indexing has ruled out, which need no count.
    """

    series_index: SeriesIndex
    training_data: TrainingData | None
    absent_violations: frozenset[str]


class _TimeDeltaRange(NamedTuple):
    """The extremes of the time between consecutive rows of a series."""

    minimum: float
    maximum: float


def index_panel(frame: Frame, aggregation: Aggregation) -> Panel:
    series_index, absent_in_frame = _index_series(frame, aggregation.timeline_keys, aggregation)
    training_frame = frame.training_data
    if training_frame is None or not aggregation.training_value_columns:
        return Panel(series_index, None, frozenset(absent_in_frame))

    keys = aggregation.series_keys
    training_index, absent_in_training = _index_series(training_frame, keys, aggregation)
    absent: set[str] = {*absent_in_frame, *(violation.in_train for violation in absent_in_training)}
    permutation = series_index.permutation
    first_rows = _get_rows(permutation, permutation.bounds[:-1])
    last_training_rows = _get_rows(
        training_index.permutation, training_index.permutation.bounds[1:] - 1
    )

    # For each series, the position of its training series, or -1.
    if keys:
        matches = match_key_rows(
            frame.get_keys(keys).take(first_rows),
            training_frame.get_keys(keys).take(last_training_rows),
        )
    else:
        matches = np.full(len(first_rows), len(last_training_rows) - 1)
    code_count = 1 if series_index.series_codes is None else series_index.series_codes.group_count
    training_code_by_series = np.full(code_count, -1)
    training_codes = np.append(training_index.permutation.codes, -1)
    training_code_by_series[permutation.codes] = training_codes[matches]

    cutoff_by_series = None
    if aggregation.cutoff is not None:
        cutoffs = frame.get_times(aggregation.cutoff)[first_rows]
        cutoff_by_series = np.zeros(code_count, cutoffs.dtype)
        cutoff_by_series[permutation.codes] = cutoffs
        if not np.isnan(cutoffs).any():
            absent.add(TimeViolation.MISSING_CUTOFF)
    elif series_index.times is not None and training_index.times is not None:
        has_match = matches >= 0
        training_ends = training_index.times[last_training_rows[matches[has_match]]]
        starts = series_index.times[first_rows[has_match]]
        if not has_match.any() or (training_ends < starts).all():
            absent.add(TimeViolation.OVERLAPS_TRAIN)

    training_data = TrainingData(
        training_frame, training_index, training_code_by_series, cutoff_by_series
    )
    return Panel(series_index, training_data, frozenset(absent))


def _get_rows(permutation: GroupPermutation, positions: Array) -> Array:
    """Return the original row indices of `positions` in the permuted order."""
    return positions if permutation.order is None else permutation.order[positions]


def _index_series(
    frame: Frame, keys: Sequence[Hashable], aggregation: Aggregation
) -> tuple[SeriesIndex, list[TimeViolation]]:
    """Return the rows sorted by series and time, and the violations that no series has."""
    engine = aggregation.engine
    codes = frame.group_by(keys, engine).codes
    if aggregation.order_by is None:
        if codes is not None and frame.row_count and has_interleaved_prefix(codes):
            return InterleavedSeriesIndex(codes, None, engine), []
        return SeriesIndex(
            lambda: sort_rows_by_group(codes, frame.row_count, engine), codes, None
        ), []

    times = frame.get_times(aggregation.order_by)
    has_missing_times = times.dtype.kind in "fmM" and len(times) > 0 and np.isnan(times.min())
    ticks = times.view(np.int64) if times.dtype.kind in "mM" else times
    if has_missing_times:
        ticks = np.nan_to_num(ticks, nan=-np.inf)

    permutation = sort_rows_by_group(codes, frame.row_count, engine)
    deltas = _compute_delta_range(permutation, ticks) if permutation.order is None else None
    if deltas is None or deltas.minimum <= 0:  # The rows are not known to be in time order.
        permutation = permutation.sort_within_groups(ticks)
        deltas = _compute_delta_range(permutation, permutation.apply(ticks))

    series_index = SeriesIndex(lambda: permutation, codes, times)
    if deltas.minimum > 0 and not has_missing_times:
        absent = [TimeViolation.AMBIGUOUS]
        if deltas.maximum <= UNEVEN_RATIO * deltas.minimum:
            absent.append(TimeViolation.UNEVEN)
        return series_index, absent
    series_index.ambiguous_series = _find_ambiguous_series(permutation, times)
    return series_index, []


def _find_ambiguous_series(permutation: GroupPermutation, times: Array) -> Array:
    """Return the codes of the series that have a repeated or missing time."""
    sorted_times = permutation.apply(times)
    is_repeated = np.append(False, sorted_times[1:] == sorted_times[:-1])
    is_repeated[permutation.bounds[:-1]] = False
    code_by_row = permutation.repeat_per_row(permutation.codes)
    return np.unique(code_by_row[is_repeated | np.isnan(sorted_times)])


def _compute_delta_range(permutation: GroupPermutation, ticks: Array) -> _TimeDeltaRange:
    """Compute the range of time deltas within series. `ticks` are in the permuted order."""
    dtype = np.result_type(ticks.dtype, np.int64)
    empty_range = (np.inf, -np.inf)

    def compute_block_range(rows: slice) -> tuple[float, float]:
        deltas = np.subtract(ticks[1:][rows], ticks[:-1][rows], dtype=dtype)
        first, last = np.searchsorted(permutation.bounds, [rows.start + 1, rows.stop + 1])
        between_series = permutation.bounds[first:last] - 1 - rows.start
        deltas = np.delete(deltas, between_series)
        return (deltas.min(), deltas.max()) if len(deltas) else empty_range

    ranges = np.array([empty_range, *map_blocks(compute_block_range, max(len(ticks) - 1, 0))])
    return _TimeDeltaRange(float(np.nan_to_num(ranges[:, 0].min())), float(ranges[:, 1].max()))
