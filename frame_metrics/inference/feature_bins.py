"""Binning of the features of the weak-segment search, and the candidate conditions on each."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import timedelta
from itertools import combinations
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.frame import Frame
from frame_metrics.engines import Array
from frame_metrics.planning.bins import format_exact_number, round_bin_edges
from frame_metrics.planning.column_types import DTypeKind

MAX_CATEGORIES = 250  # so that a bin index, including that of missing values, fits in a uint8
# The quantile levels of the bin edges. They are denser in the tails, where models tend to fail.
_EDGE_LEVELS = (0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975)

# From the sample rows' category codes and the number of codes, to each category's split score.
type CategoryScorer = Callable[[Array, int], Array]


class ConditionText(NamedTuple):
    """A condition as an expression, such as "k == 2", and in words, such as "k is 2"."""

    expression: str
    words: str


class BinnedFeature(NamedTuple):
    """A binned column and its candidate conditions, each of which is a range of bins.

    Attributes:
        row_bins: Each row's bin index.
        ranges: One row for each condition, with its first and last bin (inclusive). Range 0
            covers all bins, and so is no restriction.
        format_bins: Formats the condition with a given first and last bin.
        ordered_bin_count: The number of leading bins that are ordered; 0 for categories.
    """

    row_bins: Array
    ranges: Array
    format_bins: Callable[[int, int], ConditionText]
    ordered_bin_count: int

    @property
    def bin_count(self) -> int:
        return int(self.ranges[0, 1]) + 1

    def build_membership_matrix(self) -> Array:
        """Return the matrix, indexed by range and bin, that is 1 where the range has the bin."""
        bins = np.arange(self.bin_count)
        return np.asarray((self.ranges[:, :1] <= bins) & (bins <= self.ranges[:, 1:]), np.float64)

    def build_row_mask(self, range_index: int) -> Array:
        first_bin, last_bin = self.ranges[range_index]
        return np.asarray((first_bin <= self.row_bins) & (self.row_bins <= last_bin))

    def format_condition(self, range_index: int) -> ConditionText:
        return self.format_bins(*self.ranges[range_index])

    def is_overlapping_or_adjacent(self, left_index: int, right_index: int) -> bool:
        """Whether two ranges share a bin, or are both ordered and have no bin between them."""
        left_first, left_last = self.ranges[left_index]
        right_first, right_last = self.ranges[right_index]
        tolerance = 1 if max(left_last, right_last) < self.ordered_bin_count else 0
        return bool(left_first <= right_last + tolerance and right_first <= left_last + tolerance)


def bin_feature(
    frame: Frame,
    name: Hashable,
    sample_rows: Array,
    score_categories: CategoryScorer,
    *,
    is_categorical: bool,
) -> BinnedFeature:
    """Bin the column `name`, with edges or categories taken from the row indices `sample_rows`."""
    values = None if is_categorical else _get_ordered_values(frame, name)
    if values is None:
        return _bin_categories(frame, name, sample_rows, score_categories)
    if values.dtype.kind == "m":
        seconds = values / np.timedelta64(1, "s")
        return _bin_numbers(name, seconds, sample_rows, _format_duration, np.unique)
    if values.dtype.kind == "M":
        times = values.astype("M8[s]")
        seconds = np.where(np.isnat(times), np.nan, times.view(np.int64))
        return _bin_numbers(name, seconds, sample_rows, _format_timestamp, np.unique)
    numbers = values.astype(np.float64, copy=False)
    return _bin_numbers(name, numbers, sample_rows, format_exact_number, round_bin_edges)


def _get_ordered_values(frame: Frame, name: Hashable) -> Array | None:
    """Return a column of numbers, times or durations as an array, and None for any other."""
    column_type = frame.adapter.get_column_type(frame.get_column(name))
    if column_type.is_categorical or column_type.kind is DTypeKind.BOOLEAN:
        return None
    with suppress(TypeError):
        return frame.to_numpy(name)
    with suppress(TypeError):
        return frame.get_times(name, local=True)
    return None


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=seconds))


def _format_timestamp(seconds: float) -> str:
    return str(np.datetime_as_string(np.datetime64(int(seconds), "s"), unit="auto"))


def _bin_numbers(
    name: Hashable,
    values: Array,
    sample_rows: Array,
    format_number: Callable[[float], str],
    select_edges: Callable[[Array], Array | list[float]],
) -> BinnedFeature:
    """Bin numbers into right-closed intervals, followed by one bin for missing values.

    `select_edges` converts sample quantiles to distinct edges. A column of few distinct integers
    may hold labels, so each of its values gets its own bin.
    """
    sample = values[sample_rows]
    finite_sample = np.sort(sample[np.isfinite(sample)])
    quantiles = finite_sample
    if len(finite_sample):
        quantiles = finite_sample[(np.array(_EDGE_LEVELS) * len(finite_sample)).astype(np.intp)]
    distinct = np.unique(sample[~np.isnan(sample)])
    is_discrete = (
        len(distinct) <= MAX_CATEGORIES
        and (distinct == distinct.round()).all()
        and np.isin(values[~np.isnan(values)], distinct).all()
    )
    edges = distinct[:-1] if is_discrete else np.array(select_edges(quantiles), np.float64)
    missing_bin = len(edges) + 1
    row_bins = np.where(np.isnan(values), missing_bin, np.searchsorted(edges, values))

    # Ranges of several bins start and stop at quantiles. Each single bin is a range too.
    inner_boundaries = np.searchsorted(edges, quantiles) + 1 if is_discrete else range(missing_bin)
    boundaries = sorted({0, missing_bin, *inner_boundaries})
    ranges = {(start, stop - 1) for start, stop in combinations(boundaries, 2)}
    ranges |= {(index, index) for index in range(missing_bin + 1)}

    def format_bins(first_bin: int, last_bin: int) -> ConditionText:
        if first_bin == missing_bin:
            return _format_equality(name, None)
        if is_discrete and first_bin == last_bin:
            return _format_equality(name, format_number(float(distinct[first_bin])))
        lower = format_number(float(edges[first_bin - 1])) if first_bin > 0 else None
        upper = format_number(float(edges[last_bin])) if last_bin < len(edges) else None
        return _format_range(name, lower, upper)

    all_ranges = np.array([(0, missing_bin), *sorted(ranges)])
    return BinnedFeature(row_bins.astype(np.uint8), all_ranges, format_bins, missing_bin)


def _format_equality(
    name: Hashable, value: str | None, *, is_quoted: bool = False
) -> ConditionText:
    if value is None:
        return ConditionText(f"{name} is missing", f"{name} is missing")
    return ConditionText(f"{name} == {repr(value) if is_quoted else value}", f"{name} is {value}")


def _format_range(name: Hashable, lower: str | None, upper: str | None) -> ConditionText:
    if lower is None and upper is None:
        return ConditionText(f"{name} is not missing", f"{name} is not missing")
    if lower is None:
        return ConditionText(f"{name} <= {upper}", f"{name} is up to {upper}")
    if upper is None:
        return ConditionText(f"{name} > {lower}", f"{name} is over {lower}")
    return ConditionText(f"{lower} < {name} <= {upper}", f"{name} is over {lower}, up to {upper}")


def _bin_categories(
    frame: Frame, name: Hashable, sample_rows: Array, score_categories: CategoryScorer
) -> BinnedFeature:
    """Give a bin to each of up to `MAX_CATEGORIES` categories, followed by one for all others.

    If there are more, half of the bins go to the highest split scores, and the remaining bins to
    the most frequent categories.
    """
    segments = frame.group_by([name], "auto")
    assert segments.codes is not None
    code_count = segments.codes.group_count
    row_codes = segments.get_row_codes()
    sorted_codes, categories = segments.get_distinct_keys()
    sample_codes = row_codes[sample_rows]
    priorities = np.bincount(sample_codes, minlength=code_count)[sorted_codes]
    if len(sorted_codes) > MAX_CATEGORIES and len(sample_rows):
        scores = score_categories(sample_codes, code_count)[sorted_codes]
        worst_indices = np.argsort(-scores, kind="stable")[: MAX_CATEGORIES // 2]
        priorities[worst_indices[scores[worst_indices] > 0]] += len(sample_rows)
    selected_indices = np.sort(np.argsort(-priorities, kind="stable")[:MAX_CATEGORIES])
    labels = categories.take(selected_indices).get_labels(name)
    other_bin = len(selected_indices)
    bin_by_code = np.full(code_count, other_bin, np.uint8)
    bin_by_code[sorted_codes[selected_indices]] = np.arange(other_bin)

    def format_bins(first_bin: int, last_bin: int) -> ConditionText:
        label = labels[first_bin]
        if label is None:
            return _format_equality(name, None)
        return _format_equality(name, str(label), is_quoted=isinstance(label, str))

    ranges = np.array([(0, other_bin), *((index, index) for index in range(other_bin))])
    return BinnedFeature(bin_by_code[row_codes], ranges, format_bins, 0)
