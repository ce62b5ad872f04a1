"""The scores of each pair of models on the rows that both predicted.

Models that predicted all the rows of each segment in which they occur are scored together, once.
Only a model with some rows missing needs further scans.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.evaluation.pipeline import PreparedQuery
from frame_metrics.evaluation.pivot import has_unambiguous_pairing, validate_pairing
from frame_metrics.formula.graph import all_of
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.estimates import MissingIntervalReason
from frame_metrics.inference.ranking.pair_tests import ModelSubset, QueryPreparer, run_pair_tests
from frame_metrics.planning.pivot import AMBIGUOUS_PAIRING_COLUMN
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows

# The limit on segments times models squared. A test needs about 200 bytes for each.
MAX_PAIR_COUNT = 20_000_000


class PairTests(NamedTuple):
    """The paired tests, by [segment, i, j]. See `PairTestResults`."""

    p_value: Array
    variance: Array
    missing_reason: Array
    log_ratio_bounds: Array

    @staticmethod
    def create_untested(segment_count: int, model_count: int) -> PairTests:
        shape = segment_count, model_count, model_count
        return PairTests(
            p_value=np.full(shape, np.nan),
            variance=np.zeros(shape),
            missing_reason=np.full(shape, MissingIntervalReason.TOO_FEW_ROWS, np.int8),
            log_ratio_bounds=np.full((2, segment_count, model_count), np.nan),
        )


@dataclass(frozen=True, eq=False)
class PairScores:
    """One metric for each model, and for each pair of models.

    Attributes:
        prepared: The query of all models.
        scores: Each model's scores on all of its own rows.
        shared_values: By [segment, i, j], the value of i on the rows that j predicted too. It is
            not meaningful where j has no value.
        coverage: By [segment, model], the model's fraction of the rows that any model predicted.
        has_equal_coverage: For each segment, whether all of its models have the same rows.
    """

    prepared: PreparedQuery
    scores: ScoreTable
    shared_values: Array
    coverage: Array
    has_equal_coverage: Array
    tests: PairTests | None = None


def validate_pair_count(segment_count: int, model_count: int) -> None:
    if segment_count * model_count**2 > MAX_PAIR_COUNT:
        raise ValueError(
            f"ranking {model_count:,} models in {segment_count:,} segments exceeds the limit of "
            f"{MAX_PAIR_COUNT:,} for segments times models squared; use fewer models, or coarser "
            "keys in by"
        )


def broadcast_to_pairs(values: Array) -> Array:
    """Return `values`, by [segment, model], as shared values. No memory is allocated."""
    return np.broadcast_to(values[:, :, None], (*values.shape, values.shape[1]))


def score_pairs(
    backend: Backend,
    query: QuerySpec,
    prepare: QueryPreparer,
    confidence: ConfidenceOptions | None = None,
    baseline: int | None = None,
) -> PairScores:
    """Score the only metric of `query`, and with `confidence` test every pair.

    `prepare` applies `prepare_query` on `backend` to a query for some of the models. Raises
    `AmbiguousPairingError` if the rows of a long frame have to be paired, but cannot be.
    """
    [name] = query.metrics
    prepared = prepare(query)
    scores = compute_scores(*prepared)
    values = scores.get_values(name)
    coverage, is_partial = _measure_coverage(prepared, scores, query.sum_to is not None)
    has_equal_coverage = np.ones(len(scores), bool)
    if len(query.models) == 1 or not len(scores):
        tests = None if confidence is None else PairTests.create_untested(*values.shape)
        return PairScores(
            prepared, scores, broadcast_to_pairs(values), coverage, has_equal_coverage, tests
        )
    if confidence is None and not is_partial.any():
        return PairScores(
            prepared, scores, broadcast_to_pairs(values), coverage, has_equal_coverage
        )

    validate_pair_count(*values.shape)
    if backend.has_column(AMBIGUOUS_PAIRING_COLUMN) and (
        confidence is not None or not has_unambiguous_pairing(backend, query)
    ):
        validate_pairing(backend, query)
    shared_values = broadcast_to_pairs(values).copy()
    tests = None if confidence is None else PairTests.create_untested(*values.shape)
    row_counts = scores.scored_counts
    missing_counts = scores.missing_counts
    for models, subset in _iterate_subsets(query, prepare, prepared, scores, is_partial):
        left = models[subset.left]
        right = models[subset.right]
        subset_values = subset.scores.get_values(name)
        shared_values[:, left, right] = subset_values[:, subset.left]
        shared_values[:, right, left] = subset_values[:, subset.right]
        if subset.scores is not scores:
            # With `sum_to`, the same totals may consist of fewer rows.
            has_fewer_rows = (subset.scores.scored_counts != row_counts[:, models]) | (
                subset.scores.missing_counts != missing_counts[:, models]
            )
            is_uneven = has_fewer_rows[:, subset.left] | has_fewer_rows[:, subset.right]
            have_values = ~np.isnan(values[:, left]) & ~np.isnan(values[:, right])
            has_equal_coverage &= ~(is_uneven & have_values).any(axis=1)
        if confidence is not None and tests is not None:
            _record_tests(tests, models, subset, confidence, baseline)
    return PairScores(prepared, scores, shared_values, coverage, has_equal_coverage, tests)


def _measure_coverage(
    prepared: PreparedQuery, scores: ScoreTable, has_totals: bool
) -> tuple[Array, Array]:
    """Return the coverage, and for each model whether it has only some rows of some segment."""
    backend, query, keys = prepared
    row_counts = scores.scored_counts
    may_lack_rows = (row_counts > 0) & (scores.missing_counts > 0)
    if not may_lack_rows.any():
        return (row_counts > 0).astype(np.float64), may_lack_rows.any(axis=0)

    is_used = query.semantics.build_used_filter(query.formulas.values())
    filters = [binding.bind_formulas([is_used])[0] for binding in query.bindings]
    formulas = {str(index): count_rows(row_filter) for index, row_filter in enumerate(filters)}
    formulas["any"] = count_rows(~all_of(~row_filter for row_filter in filters))
    *own_counts, any_counts = backend.aggregate_columns(formulas, keys).values.values()
    coverage = np.stack(own_counts, axis=1) / np.maximum(any_counts, 1)[:, None]
    lacks_rows = may_lack_rows if has_totals else may_lack_rows & (coverage < 1)
    return coverage, lacks_rows.any(axis=0)


def _iterate_subsets(
    query: QuerySpec,
    prepare: QueryPreparer,
    prepared: PreparedQuery,
    scores: ScoreTable,
    is_partial: Array,
) -> Iterator[tuple[Array, ModelSubset]]:
    """Yield subsets that contain each pair of models once, with the indices of their models."""
    if not is_partial.any():
        left, right = np.triu_indices(len(is_partial), 1)
        yield np.arange(len(is_partial)), ModelSubset(query, prepare, prepared, scores, left, right)
        return

    def score_subset(
        models: list[int], required: list[int], pairs: tuple[Array, ...]
    ) -> tuple[Array, ModelSubset]:
        subset_query = query.select_models(models)
        if required:
            columns = query.select_models(required).with_shared_rows().also_required
            subset_query = copy.replace(subset_query, also_required=columns)
        subset_prepared = prepare(subset_query)
        subset_scores = compute_scores(*subset_prepared)
        subset = ModelSubset(subset_query, prepare, subset_prepared, subset_scores, *pairs)
        return np.array(models), subset

    complete = np.flatnonzero(~is_partial).tolist()
    partial = np.flatnonzero(is_partial).tolist()
    count = len(complete)
    if count > 1:
        yield score_subset(complete, [], np.triu_indices(count, 1))
    if count:
        for model in partial:
            yield score_subset(
                [*complete, model], [model], (np.arange(count), np.full(count, count))
            )
    for pair in combinations(partial, 2):
        yield score_subset(list(pair), list(pair), np.triu_indices(2, 1))


def _record_tests(
    tests: PairTests,
    models: Array,
    subset: ModelSubset,
    confidence: ConfidenceOptions,
    baseline: int | None,
) -> None:
    """Test the pairs of `subset`, whose models have the indices `models` in `tests`."""
    left = models[subset.left]
    right = models[subset.right]
    rivals = np.concatenate([subset.left[right == baseline], subset.right[left == baseline]])
    local_baseline = models.tolist().index(baseline) if len(rivals) else None
    *results, bounds = run_pair_tests(subset, confidence, local_baseline)
    for matrix, values in zip(tests[:-1], results, strict=True):
        matrix[:, left, right] = values
        matrix[:, right, left] = values
    if isinstance(bounds, np.ndarray):
        tests.log_ratio_bounds[:, :, models[rivals]] = bounds[:, :, rivals]
