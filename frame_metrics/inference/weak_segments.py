"""The search for weak segments: conditions on features under which a model is significantly worse.

The search uses sample splitting. Discovery rows rank the candidate conditions and independent
validation rows test the best few, so the number of candidates does not inflate the false discovery
rate. The rows of a confirmed segment are removed, and the search repeats until none is confirmed.
A segment is reported only if it is also worse than its complement, earlier segments included.
"""

import copy
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from frame_metrics import options
from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.engines import Array
from frame_metrics.engines.state import SubsetReducer, finalize_state, map_state, merge_state
from frame_metrics.errors import format_value, require_distinct
from frame_metrics.evaluation.execution import collect_rows, compute_scores
from frame_metrics.evaluation.pipeline import prepare_query
from frame_metrics.evaluation.row_level import SubsetAggregator
from frame_metrics.evaluation.validation import validate_query
from frame_metrics.formula.roles import TimeColumn
from frame_metrics.inference.aggregation import group_rows, with_explicit_series
from frame_metrics.inference.complement import Complement, compute_excess_p_value
from frame_metrics.inference.confidence import (
    MIN_UNITS,
    ConfidenceOptions,
    require_interval_support,
)
from frame_metrics.inference.estimates import RELATIVE_ROUNDING_ERROR, Estimate
from frame_metrics.inference.feature_bins import BinnedFeature, bin_feature
from frame_metrics.inference.intervals import compute_intervals
from frame_metrics.metrics.registry import resolve_metrics
from frame_metrics.planning.column_names import Columns, DerivedName, to_list
from frame_metrics.planning.outputs import Outputs, ValuePart
from frame_metrics.planning.query import QuerySpec

MAX_FEATURES = 60
MAX_ROUNDS = 25
_MAX_DISCOVERY_ROWS = 100_000
_TESTS_PER_ROUND = 3
# Above this fraction of the rows, it is the complement that is unusual.
_MAX_SEGMENT_FRACTION = 0.6
# The split score of a condition on two features is multiplied by the factor and then reduced by
# the penalty, so that an irrelevant second feature is not added. Chosen by simulation.
_PAIR_SCORE_FACTOR = 0.95
_PAIR_SCORE_PENALTY = 0.7
_MIN_STANDARD_DEVIATION = 1e-300  # prevents a division by zero
# Time is cut into this many spans, which alternate between discovery and validation.
_TIME_SPAN_COUNT = 8
# WMAPE is the default metric if errors grow faster than this power of the actual.
_ERROR_GROWTH_EXPONENT = 0.5

# The key that tells whether a row satisfies a condition, and its values.
_SIDE_KEY = DerivedName("side of a condition", None)
_OUTSIDE = 0
_INSIDE = 1
_EXCLUDED = 2

type Condition = frozendict[int, int]  # from a feature's index to the index of one of its ranges


class WeakSegment(NamedTuple):
    """One row of the result of `weak_segments`. `rest` is the value on all the other rows."""

    condition: str
    n: int
    value: float
    low: float
    high: float
    rest: float
    p_value: float
    description: str = ""  # the condition in words


class DiscoveryValidationSplit(NamedTuple):
    """Masks of two independent sets of rows. With a two-way split, some rows are in neither.

    `unit_codes` holds each row's cluster code and time code, for those that were used to split.
    """

    is_discovery: Array
    is_validation: Array
    unit_codes: list[Array]

    def has_enough_units(self, row_mask: Array) -> bool:
        """Whether the rows span enough clusters and times to be tested."""
        return all(
            np.count_nonzero(np.bincount(codes[row_mask])) >= MIN_UNITS for codes in self.unit_codes
        )


def split_rows(
    frame: Frame, query: QuerySpec, confidence: ConfidenceOptions
) -> DiscoveryValidationSplit:
    """Split the rows in half by cluster and by time if there are enough, and otherwise by row."""
    dependence = confidence.get_dependence(query)
    generator = np.random.default_rng(confidence.seed)
    discovery_masks = []
    unit_codes = []
    if columns := dependence.cluster_columns:
        clusters = group_rows(frame.get_keys(columns), frame.row_count, columns, query.engine)
        if clusters.group_count >= 2 * MIN_UNITS or not dependence.allows_row_fallback:
            is_discovery_cluster = generator.permutation(clusters.group_count) % 2 == 0
            discovery_masks.append(is_discovery_cluster[clusters.group_codes])
            unit_codes.append(clusters.group_codes)
    if dependence.time_columns:
        instants = frame.to_numpy(TimeColumn(query.order_by, "instant"))
        distinct_times, time_codes = np.unique(instants, return_inverse=True)
        if len(distinct_times) >= _TIME_SPAN_COUNT:
            span_indices = time_codes * _TIME_SPAN_COUNT // len(distinct_times)
            discovery_masks.append(span_indices % 2 == 0)
            unit_codes.append(time_codes)
    if not discovery_masks:
        discovery_masks.append(generator.integers(0, 2, frame.row_count, bool))
    return DiscoveryValidationSplit(
        np.all(discovery_masks, axis=0), ~np.any(discovery_masks, axis=0), unit_codes
    )


class _Candidate(NamedTuple):
    split_score: float
    condition: Condition


class _WeakSegmentSearch:
    """The search of one frame, for a query with one model and one metric."""

    def __init__(
        self,
        frame: Frame,
        query: QuerySpec,
        feature_names: Sequence[Hashable],
        confidence: ConfidenceOptions,
        min_rows: int,
        categorical_names: Collection[Hashable],
    ) -> None:
        [(self._metric_name, self._metric)] = query.metrics.items()
        self._frame = frame
        self._query = query
        self._confidence = confidence
        self._aggregator = SubsetAggregator.from_query(frame, query)
        self._split = split_rows(frame, query, confidence)
        self._discovery_rows = np.flatnonzero(self._split.is_discovery)
        if len(self._discovery_rows) > _MAX_DISCOVERY_ROWS:
            generator = np.random.default_rng(confidence.seed)
            sample = generator.choice(self._discovery_rows, _MAX_DISCOVERY_ROWS, replace=False)
            self._discovery_rows = np.sort(sample)
        self._min_discovery_rows = min_rows * len(self._discovery_rows) / max(frame.row_count, 1)
        self._features = [
            bin_feature(
                frame,
                name,
                self._discovery_rows,
                self._score_categories,
                is_categorical=name in categorical_names,
            )
            for name in feature_names
        ]

    def find_segments(self) -> Iterator[WeakSegment]:
        """Yield the confirmed segments, except those that only extend an earlier one."""
        if not len(self._discovery_rows):
            return
        is_remaining = np.ones(self._frame.row_count, bool)
        previous_conditions: list[Condition] = []
        for _ in range(MAX_ROUNDS):
            condition = self._run_round(is_remaining)
            if condition is None:
                return
            if not any(self._overlaps_previous(condition, other) for other in previous_conditions):
                segment = self._build_segment(condition)
                if segment.p_value < 1 - self._confidence.level:
                    yield segment
            previous_conditions.append(condition)
            is_remaining &= ~self._build_row_mask(condition)

    def _score_categories(self, codes: Array, code_count: int) -> Array:
        """Return each category's excess loss times sqrt(n) on the discovery rows; 0 if too few."""
        aggregator = self._aggregator.take(self._discovery_rows)
        outputs = aggregator.plan.named_outputs
        counts, values = finalize_state(
            [outputs.counts.used, outputs.values[self._metric_name]],
            aggregator.aggregate_state(codes.astype(np.intp), code_count),
        )
        losses = self._metric.to_loss(values)
        is_eligible = np.isfinite(losses) & (counts >= self._min_discovery_rows)
        mean_loss = (losses * counts)[is_eligible].sum() / counts[is_eligible].sum()
        return np.asarray(np.where(is_eligible, (losses - mean_loss) * np.sqrt(counts), 0))

    def _run_round(self, is_remaining: Array) -> Condition | None:
        """Return the first of the best candidates that is significant among the remaining rows."""
        discovery_rows = self._discovery_rows[is_remaining[self._discovery_rows]]
        is_validation = self._split.is_validation & is_remaining
        candidates = sorted(
            self._find_candidates(discovery_rows),
            key=lambda candidate: -candidate.split_score,
        )
        conditions = list(dict.fromkeys(candidate.condition for candidate in candidates))
        for condition in conditions[:_TESTS_PER_ROUND]:
            if self._is_confirmed(condition, is_validation):
                return self._simplify_condition(condition, is_validation)
        return None

    def _is_confirmed(self, condition: Condition, is_validation: Array) -> bool:
        return self._validate_condition(condition, is_validation) < 1 - self._confidence.level

    def _simplify_condition(self, condition: Condition, is_validation: Array) -> Condition:
        """Reduce a pair to its category, unless the other feature matters within that category."""
        if len(condition) == 1:
            return condition
        for feature_index, range_index in condition.items():
            if self._features[feature_index].ordered_bin_count:
                continue
            category: Condition = frozendict({feature_index: range_index})
            needs_pair = self._is_confirmed(
                condition, is_validation & self._build_row_mask(category)
            )
            if not needs_pair and self._is_confirmed(category, is_validation):
                return category
        return condition

    def _find_candidates(self, rows: Array) -> Iterator[_Candidate]:
        """Yield the condition with the highest split score on each pair of features.

        The best few categories of each categorical feature are candidates too.

        The split score is the two-sample z statistic of the loss inside against outside.
        """
        aggregator = self._aggregator.take(rows)
        standard_deviation = max(self._estimate_standard_deviation(rows), _MIN_STANDARD_DEVIATION)
        # A single feature is paired with an unrestricted copy of itself.
        for feature_indices in list(combinations(range(len(self._features)), 2)) or [(0, 0)]:
            first, second = (self._features[index] for index in feature_indices)
            if len(self._features) == 1:
                second = second._replace(ranges=second.ranges[:1])
            counts, values = self._score_range_pairs(aggregator, rows, first, second)
            inside_count, outside_count = counts
            inside_value, outside_value = values
            total_count = inside_count + outside_count
            excess_loss = self._metric.to_loss(inside_value) - self._metric.to_loss(outside_value)
            sample_size = inside_count * outside_count / total_count
            scores = excess_loss * np.sqrt(sample_size) / standard_deviation
            scores[1:, 1:] = _PAIR_SCORE_FACTOR * scores[1:, 1:] - _PAIR_SCORE_PENALTY
            is_eligible = (
                (inside_count >= self._min_discovery_rows)
                & (inside_count <= _MAX_SEGMENT_FRACTION * total_count)
                & (scores > 0)
            )
            scores = np.where(is_eligible, scores, 0)
            for feature_index, single_scores in zip(
                feature_indices, (scores[:, 0], scores[0]), strict=True
            ):
                yield from self._select_categories(feature_index, single_scores)
            if is_eligible.any():
                best = np.unravel_index(scores.argmax(), scores.shape)
                condition = frozendict(
                    (feature_index, int(range_index))
                    for feature_index, range_index in zip(feature_indices, best, strict=True)
                    if range_index != 0
                )
                yield _Candidate(scores[best], condition)

    def _select_categories(self, feature_index: int, scores: Array) -> Iterator[_Candidate]:
        """Yield the categories with the highest positive `scores`; none for an ordered feature."""
        if self._features[feature_index].ordered_bin_count:
            return
        for range_index in np.argsort(-scores, kind="stable")[:_TESTS_PER_ROUND].tolist():
            if scores[range_index] > 0:
                yield _Candidate(scores[range_index], frozendict({feature_index: range_index}))

    def _score_range_pairs(
        self, aggregator: SubsetAggregator, rows: Array, first: BinnedFeature, second: BinnedFeature
    ) -> tuple[Array, Array]:
        """Return row counts and values, indexed by (inside, outside) and each feature's range."""
        shape = first.bin_count, second.bin_count
        cell_codes = first.row_bins[rows].astype(np.intp) * second.bin_count + second.row_bins[rows]
        state = aggregator.aggregate_state(cell_codes, first.bin_count * second.bin_count)
        state = map_state(state, lambda values: values.reshape(shape))
        first_membership = first.build_membership_matrix()
        second_membership = second.build_membership_matrix().T

        def sum_inside_and_outside(cell_values: Array) -> Array:
            inside = first_membership @ cell_values @ second_membership
            return np.stack([inside, cell_values.sum() - inside])

        outputs = aggregator.plan.named_outputs
        formulas = [outputs.counts.used, outputs.values[self._metric_name]]
        if aggregator.plan.is_mergeable:
            merged_state = merge_state(state, SubsetReducer(sum_inside_and_outside, (0, 1)))
            counts, values = finalize_state(formulas, merged_state)
            return counts, values
        # The row-weighted mean of the cells' values is accurate enough to rank candidates.
        cell_counts, cell_values = finalize_state(formulas, state)
        weights = np.where(np.isfinite(cell_values), cell_counts, 0)
        weighted_sums = sum_inside_and_outside(weights * np.nan_to_num(cell_values))
        return sum_inside_and_outside(cell_counts), weighted_sums / sum_inside_and_outside(weights)

    def _estimate_standard_deviation(self, rows: Array) -> float:
        """Return the metric's standard error times sqrt(n), treating `rows` as independent."""
        sides = np.full(self._frame.row_count, _EXCLUDED)
        sides[rows] = _OUTSIDE
        outputs = self._estimate_sides(sides, ConfidenceOptions(0.95, cluster=[]))
        estimate = Estimate.from_outputs(outputs, self._metric_name).select_segment(0)
        return float(estimate.standard_error * np.sqrt(estimate.effective_row_count))

    def _validate_condition(self, condition: Condition, is_validation: Array) -> float:
        """Return the Bonferroni p-value on the validation rows; 1 if a side has too few units."""
        is_inside = self._build_row_mask(condition)
        side_masks = [is_validation & is_inside, is_validation & ~is_inside]
        if not all(mask.any() and self._split.has_enough_units(mask) for mask in side_masks):
            return 1
        sides = np.where(is_validation, is_inside, _EXCLUDED)
        return _TESTS_PER_ROUND * self._compute_p_value(
            self._estimate_sides(sides, self._confidence)
        )

    def _compute_p_value(self, outputs: Outputs[Array]) -> float:
        """Return the two-sided p-value of the inside against the outside."""
        metric = self._metric
        estimate = Estimate.from_outputs(outputs, self._metric_name)
        is_positive_loss = metric.direction == "lower" and metric.range == (0, math.inf)
        if is_positive_loss and metric.unit != "share" and (estimate.value[:_EXCLUDED] > 0).all():
            # The standard error of a loss grows with its value, which costs a small segment much
            # of its power on the linear scale.
            log_error = estimate.standard_error / estimate.value + RELATIVE_ROUNDING_ERROR
            estimate = estimate._replace(value=np.log(estimate.value), standard_error=log_error)
        outside = estimate.select_segment(_OUTSIDE)
        variance = outside.standard_error**2 + outside.compute_variance_floor(self._metric)
        complement = Complement(outside.value, variance, outside.degrees_of_freedom)
        inside = estimate.select_segment(_INSIDE)
        p_value = float(compute_excess_p_value(self._metric, inside, complement))
        return p_value if self._metric.direction == "closest" else 2 * p_value

    def _estimate_sides(self, sides: Array, confidence: ConfidenceOptions) -> Outputs[Array]:
        """Return the scores and intervals by the distinct values of `sides`, in ascending order."""
        side_column = self._frame.adapter.create_series(sides.astype(np.int32))
        backend = InMemoryBackend(self._frame.with_columns({_SIDE_KEY: side_column}))
        return compute_intervals(backend, self._query, [_SIDE_KEY], confidence).by_model[0]

    def _build_row_mask(self, condition: Condition) -> Array:
        masks = [
            self._features[feature_index].build_row_mask(range_index)
            for feature_index, range_index in condition.items()
        ]
        return np.asarray(np.all(masks, axis=0))

    def _overlaps_previous(self, condition: Condition, previous: Condition) -> bool:
        """Whether `condition` overlaps or borders `previous` on every feature of `previous`."""
        return all(
            index in condition
            and self._features[index].is_overlapping_or_adjacent(condition[index], range_index)
            for index, range_index in previous.items()
        )

    def _build_segment(
        self,
        condition: Condition,
    ) -> WeakSegment:
        """Score a confirmed condition on all rows, and test it against all the other rows.

        The validation rows give a p-value that is free of selection bias. The larger of that and
        the p-value on all rows is reported, so it never overstates the displayed difference.
        """
        validation_p_value = self._validate_condition(condition, self._split.is_validation)
        outputs = self._estimate_sides(self._build_row_mask(condition), self._confidence)
        name = self._metric_name
        texts = [
            self._features[feature_index].format_condition(range_index)
            for feature_index, range_index in condition.items()
        ]
        return WeakSegment(
            condition=" and ".join(text.expression for text in texts),
            description=" and ".join(text.words for text in texts),
            n=int(outputs.counts.used[_INSIDE]),
            value=outputs.values[name][_INSIDE],
            low=outputs.values[ValuePart("low", name)][_INSIDE],
            high=outputs.values[ValuePart("high", name)][_INSIDE],
            rest=outputs.values[name][_OUTSIDE],
            p_value=float(np.maximum(validation_p_value, self._compute_p_value(outputs))),
        )


def find_weak_segments(
    frame: Frame,
    query: QuerySpec,
    feature_names: Sequence[Hashable],
    confidence: ConfidenceOptions,
    min_rows: int,
    categorical_names: Collection[Hashable] = (),
) -> list[WeakSegment]:
    """Return the weak segments of one model and metric, by descending rows times excess loss."""
    [(name, metric)] = query.metrics.items()
    backend = InMemoryBackend(frame)
    query = with_explicit_series(validate_query(backend, query), [])
    [overall] = compute_scores(backend, query).by_model
    overall_value = overall.values[name][0]
    if overall.counts.used[0] and not np.isfinite(overall_value):
        raise ValueError(
            f"metric {format_value(metric.name)} is {overall_value} overall, so no segment can be "
            "worse; use another metric, or remove the rows that cause this"
        )
    with np.errstate(all="ignore"):
        search = _WeakSegmentSearch(
            frame, query, feature_names, confidence, min_rows, categorical_names
        )
        segments = list(search.find_segments())
    impacts = [
        (segment.n * (metric.to_loss(segment.value) - metric.to_loss(segment.rest)), segment)
        for segment in segments
    ]
    return [
        segment
        for impact, segment in sorted(impacts, reverse=True)
        if impact > 0 and segment.n >= min_rows
    ]


def _select_default_metric(frame: Frame, query: QuerySpec) -> str:
    """Return "wmape" if the errors grow with the magnitude of the actual, and otherwise "mae".

    With the other metric, the largest or smallest rows would always be the weakest segment.
    """
    [binding] = query.bindings
    actual = frame.to_numpy(binding.actual)
    predicted = frame.to_numpy(binding.predicted)
    is_finite = np.isfinite(actual) & np.isfinite(predicted)
    if not is_finite.any():
        return "mae"
    actual = actual[is_finite]
    predicted = predicted[is_finite]
    is_large = np.abs(predicted) > np.abs(predicted).mean()
    if is_large.all() or not is_large.any():
        return "mae"

    def compute_growth(values: Array) -> float:
        return float(np.abs(values[is_large]).mean() / np.abs(values[~is_large]).mean())

    with np.errstate(all="ignore"):
        error_growth = compute_growth(predicted - actual)
        actual_growth = compute_growth(actual)
    is_proportional = actual_growth > 1 and error_growth > actual_growth**_ERROR_GROWTH_EXPONENT
    return "wmape" if is_proportional else "mae"


def build_weak_segments_table(
    backend: Backend,
    query: QuerySpec,
    features: Columns,
    confidence: ConfidenceOptions,
    min_rows: int,
    categorical: Columns | None,
) -> Any:
    """Return the result of `weak_segments`. If `query` has no metric, MAE or WMAPE is selected."""
    feature_names = to_list(features)
    require_distinct(feature_names, "features names the column {} twice; remove the duplicate")
    if not 0 < len(feature_names) <= MAX_FEATURES:
        raise ValueError(f"features takes 1 to {MAX_FEATURES} columns, not {len(feature_names)}")
    categorical_names = to_list(categorical)
    for name in categorical_names:
        if name not in feature_names:
            raise ValueError(
                f"categorical names the column {format_value(name)}, which is not in "
                f"features={format_value(feature_names)}; add it to features"
            )
    if query.averaging_keys:
        raise ValueError(
            f"average_over={format_value(query.average_over)} is not supported by weak_segments, "
            "which pools rows; omit average_over"
        )
    options.validate_option("min_rows", min_rows, options.Count)
    require_interval_support(query)
    for metric in query.metrics.values():
        metric.require_ranking()

    backend, query, _ = prepare_query(backend, query)
    frame = collect_rows(backend, query, [*feature_names, *confidence.get_cluster_columns(query)])
    if not query.metrics:
        query = copy.replace(query, metrics=resolve_metrics(_select_default_metric(frame, query)))
    segments = find_weak_segments(
        frame, query, feature_names, confidence, min_rows, categorical_names
    )

    adapter = frame.adapter
    columns: dict[Hashable, Any] = {
        "condition": adapter.create_series([segment.condition for segment in segments]),
        "n": np.array([segment.n for segment in segments], np.int64),
    }
    for name in ("value", "low", "high", "rest", "p_value"):
        columns[name] = np.array([getattr(segment, name) for segment in segments], np.float64)
    columns["metric"] = adapter.create_series(list(query.metrics) * len(segments))
    return backend.convert_result(adapter.create_table(columns))
