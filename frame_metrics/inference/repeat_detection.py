"""Detection of repeated cross-validation from tied actuals, when no column names the repeat.

Each repeat scores the same rows again, so r repeats multiply the multiplicity of every actual by r.
A false detection only widens an interval.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Frame
from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.formula.graph import Formula, apply_operation, make_node, where
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import ACTUAL, make_column_node
from frame_metrics.inference.aggregation import (
    compute_aggregates,
    count_by_group,
    group_by_code_pairs,
    group_rows,
    nest_groups,
    sum_by_group,
)
from frame_metrics.planning.column_names import DerivedName
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows

_HASH_KEY = DerivedName("hash of the actual", None)
_HASH_MULTIPLIER = 2**20 * (1 + math.sqrt(5)) / 2
_HASH_CODE_COUNT = 2**30
# Beyond the larger of these limits, the actuals are sampled by hash, which preserves their ties.
_MAX_ROWS = 1_000_000
_MAX_ROWS_PER_SEGMENT = 20_000

# With fewer rows in a repeat, equal multiplicities more likely come from a balanced design.
_MIN_ROWS_PER_REPEAT = 20
# The probability that all multiplicities share a divisor by chance must be below this.
_MAX_CHANCE_PROBABILITY = 0.01
# Natural ties give one multiplicity above 1 to a third of the distinct actuals at most.
_MIN_MODE_FRACTION = 0.6
# Actuals that lie in fewer folds than this on average are duplicates within a fold, not repeats.
_MIN_FOLDS_PER_ACTUAL = 1.25
# Test sets overlap if the tied pairs within folds are below this fraction of their expected
# number, and if that deficit is at least this many Poisson standard deviations.
_MAX_WITHIN_FOLD_RATIO = 0.9
_MIN_DEFICIT_Z_SCORE = 3


class Repeats(NamedTuple):
    """The repeats of each segment.

    Attributes:
        repeat_count: How often a row is scored; 1 without repeats. It is fractional for random
            splits, whose test sets overlap.
        reuses_labels: Whether every repeat uses the same fold labels. Otherwise each label is
            one split.
    """

    repeat_count: Array
    reuses_labels: Array


class _Ties(NamedTuple):
    """The row count of each combination of segment, actual and fold, and its three groupings."""

    row_counts: Array
    segments: GroupReducer
    actuals: GroupReducer
    folds: GroupReducer


def detect_repeats(
    backend: Backend, query: QuerySpec, keys: Sequence[Hashable], fold_column: Hashable
) -> Repeats:
    """Estimate the repeats that `fold_column` leaves undeclared, with the segments in key order."""
    ties = _count_ties(backend, query.select_models([0]), keys, fold_column)
    segments = nest_groups(ties.actuals, ties.segments)
    multiplicities = sum_by_group(ties.row_counts, ties.actuals).astype(np.int64)
    row_count = sum_by_group(multiplicities, segments)
    distinct_count = count_by_group(segments)

    divisor = _compute_gcd(multiplicities, segments) / _compute_gcd(ties.row_counts, ties.segments)
    is_improbable = divisor ** (1 - distinct_count) < _MAX_CHANCE_PROBABILITY
    # The mode also holds if a repeat is incomplete.
    mode = _find_dominant_multiplicity(multiplicities, segments)
    repeat_count = np.where(is_improbable, divisor, mode)
    spans_folds = count_by_group(ties.segments) >= _MIN_FOLDS_PER_ACTUAL * distinct_count
    has_repeats = spans_folds & (row_count >= _MIN_ROWS_PER_REPEAT * repeat_count)
    repeat_count = np.where(has_repeats, repeat_count, 1)

    label_count = count_by_group(nest_groups(ties.folds, ties.segments))
    overlap_count = _estimate_overlap(ties, multiplicities, segments)
    # An actual of multiplicity r is one row, which cannot occur twice in one split.
    is_one_row = (multiplicities == repeat_count[segments.group_codes])[ties.actuals.group_codes]
    reuses_labels = (
        (sum_by_group(is_one_row & (ties.row_counts > 1), ties.segments) > 0)
        | (label_count <= repeat_count)
        | ((label_count < 2 * repeat_count) & (overlap_count == 1))
    )
    # Folds that are stratified by a discrete actual look like test sets of nearly all the rows.
    has_random_splits = (repeat_count == 1) & (2 * overlap_count <= label_count + 1)
    return Repeats(
        repeat_count=np.where(has_random_splits, overlap_count, repeat_count),
        reuses_labels=reuses_labels & (repeat_count > 1),
    )


def _count_ties(
    backend: Backend, query: QuerySpec, keys: Sequence[Hashable], fold_column: Hashable
) -> _Ties:
    """Count the rows by segment, hash of the actual and fold."""
    is_finite = abs(ACTUAL) < math.inf
    row_count = count_rows(is_finite)
    extremes = [make_node(op, ACTUAL, is_finite) for op in (Op.MIN, Op.MAX)]
    summary = compute_aggregates(backend, query, keys, [row_count, *extremes])
    row_limit = max(_MAX_ROWS, _MAX_ROWS_PER_SEGMENT * summary.segment_count)
    [binding] = query.bindings
    hash_code = _build_hash_code(
        make_column_node(binding.actual),
        np.concatenate([summary.values[extreme][0] for extreme in extremes]),
        sample_fraction=row_limit / max(summary.values[row_count].sum(), row_limit),
    )
    columns = list(dict.fromkeys([*keys, fold_column, _HASH_KEY]))
    backend = backend.with_computed_keys({_HASH_KEY: hash_code})
    table = compute_aggregates(backend, query, columns, [row_count])

    hash_codes = Frame.from_columns(table.keys.adapter, table.keys.columns).to_numpy(
        _HASH_KEY, np.int64
    )
    is_sampled = hash_codes >= 0
    segments = group_rows(table.keys, table.segment_count, keys, query.engine)
    labels = group_rows(table.keys, table.segment_count, [fold_column], query.engine)
    segment_codes = segments.group_codes[is_sampled]
    return _Ties(
        row_counts=table.values[row_count][0][is_sampled].astype(np.int64),
        segments=GroupReducer(segment_codes, segments.group_count),
        actuals=group_by_code_pairs(segment_codes, hash_codes[is_sampled]),
        folds=group_by_code_pairs(segment_codes, labels.group_codes[is_sampled]),
    )


def _build_hash_code(actual: Formula, extremes: Array, sample_fraction: float) -> Formula:
    """Return a multiplicative hash of `actual`, or -1 if it is not finite or not sampled."""
    extremes = extremes[np.isfinite(extremes)]
    minimum = float(extremes.min(initial=0))
    span = float(extremes.max(initial=0)) - minimum or 1.0
    scaled = (actual - minimum) / span * _HASH_MULTIPLIER
    fractional_part = scaled - apply_operation(Op.FLOOR, scaled)
    is_sampled = (abs(actual) < math.inf) & (fractional_part < float(sample_fraction))
    return where(is_sampled, apply_operation(Op.FLOOR, fractional_part * _HASH_CODE_COUNT), -1)


def _compute_gcd(counts: Array, groups: GroupReducer) -> Array:
    """Return the greatest common divisor of the integers in each group; 1 for an empty group."""
    divisors = np.zeros(groups.group_count, np.int64)
    np.gcd.at(divisors, groups.group_codes, counts)
    return np.maximum(divisors, 1)


def _find_dominant_multiplicity(multiplicities: Array, segments: GroupReducer) -> Array:
    """Return the multiplicity that most distinct actuals of a segment have, or else 1."""
    classes = group_by_code_pairs(segments.group_codes, multiplicities)
    class_sizes = count_by_group(classes)[classes.group_codes]
    min_sizes = np.maximum(_MIN_MODE_FRACTION * count_by_group(segments), _MIN_ROWS_PER_REPEAT)
    is_dominant = class_sizes >= min_sizes[segments.group_codes]
    modes = np.ones(segments.group_count)
    modes[segments.group_codes[is_dominant]] = multiplicities[is_dominant]
    return modes


def _estimate_overlap(ties: _Ties, multiplicities: Array, segments: GroupReducer) -> Array:
    """Return the mean number of test sets that contain a scored row, or 1 if they are disjoint.

    Distinct rows are tied as often within a fold as between folds. The excess of tied pairs
    between folds is therefore due to rows that are scored more than once.
    """

    def count_pairs(sizes: Array, groups: GroupReducer) -> Array:
        return sum_by_group(sizes * (sizes - 1.0) / 2, groups)

    row_count = sum_by_group(multiplicities, segments)
    fold_sizes = sum_by_group(ties.row_counts, ties.folds)
    within_fraction = count_pairs(fold_sizes, nest_groups(ties.folds, ties.segments)) / (
        row_count * (row_count - 1) / 2
    )
    tied_pairs = count_pairs(multiplicities, segments)
    within_pairs = count_pairs(ties.row_counts, ties.segments)
    expected_pairs = tied_pairs * within_fraction
    has_overlap = (within_pairs < _MAX_WITHIN_FOLD_RATIO * expected_pairs) & (
        expected_pairs - within_pairs > _MIN_DEFICIT_Z_SCORE * np.sqrt(expected_pairs)
    )
    excess_pairs = tied_pairs - within_pairs / within_fraction
    return np.asarray(np.where(has_overlap, 1 + 2 * excess_pairs / row_count, 1))
