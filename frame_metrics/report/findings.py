"""The significance tests of a report with confidence intervals."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores, label_scores
from frame_metrics.evaluation.dimensions import Dimension
from frame_metrics.evaluation.levels import AggregationLevel
from frame_metrics.inference.comparison import (
    Comparison,
    Verdict,
    apply_holm_correction,
    compute_comparison,
    compute_paired_estimates,
)
from frame_metrics.inference.complement import compute_excess_p_value, estimate_complements
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.estimates import Estimate, MissingIntervalReason
from frame_metrics.inference.intervals import compute_intervals
from frame_metrics.inference.weak_segments import MAX_FEATURES, WeakSegment, find_weak_segments
from frame_metrics.planning.column_names import get_source_columns
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.time_semantics import AMBIGUOUS_TIME
from frame_metrics.report.ranking import Standings

_MAX_LISTED_DIFFERENCES = 8
_MAX_LISTED_SEGMENTS = 100
_SEARCH_SAMPLE_SIZE = 200_000  # for the weak-segment search on a frame that is not in memory
_MIN_WEAK_SEGMENT_ROWS = 30


class Difference(NamedTuple):
    """A significant difference in one segment.

    `values` are those of the winner and the loser, and `interval` is of winner minus loser.
    """

    dimension: str
    segment: str
    winner: str
    loser: str
    values: tuple[float, float]
    interval: tuple[float, float]


class Differences(NamedTuple):
    """Comparisons of the first model with each other one, in every segment.

    Of the `tried` comparisons, `clear` are significant after Holm's correction. `shown` lists the
    first of those.
    """

    shown: Sequence[Difference]
    clear: int
    tried: int


class Lead(NamedTuple):
    """The best model against the rival with the largest p-value, on the rows of both.

    `difference` is the best model's value minus the rival's, and `interval` is its confidence
    interval. `is_real` is true if the best model is alone in the model confidence set.
    """

    best: str
    rival: str
    difference: float
    interval: tuple[float, float]
    is_real: bool


class SegmentTest(NamedTuple):
    """A segment's `value` against that of all other rows, `rest`.

    `p_value` is unadjusted, and `is_worse` is the result after Holm's correction.
    """

    segment: str
    value: float
    rest: float
    p_value: float
    is_worse: bool


class ComplementTests(NamedTuple):
    """The numbers of `tested` and significantly `worse` segments of one dimension."""

    dimension: str
    tested: int
    worse: int
    listed: Sequence[SegmentTest]


class IntervalWarning(NamedTuple):
    """Why a confidence interval is missing (`is_blank`), or else why it may be too narrow."""

    dimension: str
    segment: str
    model: str
    metric: str
    is_blank: bool
    reason: str


class SkippedTest(NamedTuple):
    """What was not tested, such as "3 of 40 segments of store", and why."""

    subject: str
    reason: str


class Findings(NamedTuple):
    """Test results for the first metric. Segments are tested for `model`, by index.

    A field is None if its test was not run. `against_rest` and `doubts` list the 100 worst segments
    of each dimension, worst first, and the 100 latest periods; `against_rest` also has every other
    significant segment. `weak_sample` is the number of rows that were searched for `weak`, if they
    are a sample.
    """

    differences: Differences | None = None
    weak: Sequence[WeakSegment] | None = None
    weak_sample: int | None = None
    best_lead: Lead | None = None
    against_rest: Sequence[ComplementTests] = []
    doubts: Sequence[IntervalWarning] = []
    untested: Sequence[SkippedTest] = []
    model: int = 0


class _ScoredDimension(NamedTuple):
    """A dimension, its scores with estimates, and the indices of the segments to list."""

    dimension: Dimension
    scores: DimensionScores
    listed: list[int]

    def select_model(self, index: int) -> _ScoredDimension:
        scores = self.scores
        selected = replace(scores, by_model=[scores.by_model[index]], models=[scores.models[index]])
        return self._replace(scores=selected)


def compute_findings(
    level: AggregationLevel,
    query: QuerySpec,
    confidence: ConfidenceOptions,
    standings: Standings | None,
    model_index: int,
) -> Findings:
    """Run every applicable test. The scores of `level` must include the estimates of `ci`.

    `standings` are the overall ones, or None if the models are not ranked. Segments are tested for
    the model at `model_index`.
    """
    backend = level.dimension_set.backend
    name, metric = next(iter(query.metrics.items()))
    dimensions = []
    for dimension, scores in zip(level.dimension_set.dimensions, level.scores, strict=True):
        losses = metric.to_loss(scores.by_model[model_index].values[name])
        listed = _select_listed_segments(losses, dimension.is_time)
        dimensions.append(_ScoredDimension(dimension, scores, listed))
    warnings = [warning for scored in dimensions for warning in _list_warnings(query, scored)]
    if not metric.can_rank:
        reason = "the first metric has no best value"
        return Findings(doubts=warnings, untested=[SkippedTest("models and segments", reason)])

    query = replace(query, metrics={name: metric})
    of_model = [scored.select_model(model_index) for scored in dimensions]
    findings = _test_segments(backend, query.select_models([model_index]), confidence, of_model)
    if len({binding.actual for binding in query.bindings}) > 1:
        skipped = SkippedTest("the differences between models", "their actual columns differ")
        findings = findings._replace(untested=[skipped, *findings.untested])
    elif len(query.models) > 1:
        findings = findings._replace(
            differences=_test_differences(backend, query, confidence, dimensions),
            best_lead=_test_lead(backend, query, confidence, standings),
        )
    return findings._replace(doubts=warnings, model=model_index)


def _select_listed_segments(losses: Array, is_time: bool) -> list[int]:
    indices = np.argsort(-losses, kind="stable")[:_MAX_LISTED_SEGMENTS].tolist()
    if is_time:
        indices += range(len(losses))[-_MAX_LISTED_SEGMENTS:]
    return list(dict.fromkeys(indices))


def _list_warnings(query: QuerySpec, scored: _ScoredDimension) -> Iterator[IntervalWarning]:
    scores = scored.scores
    for model, outputs in zip(scores.models, scores.by_model, strict=True):
        for name, metric in query.metrics.items():
            estimate = Estimate.from_outputs(outputs, name)
            has_dominant_units = estimate.has_dominant_units(metric)
            for index in scored.listed:
                missing_reason = MissingIntervalReason(estimate.missing_reason[index])
                if missing_reason or has_dominant_units[index]:
                    yield IntervalWarning(
                        dimension=scored.dimension.name,
                        segment=scores.keys.labels[index],
                        model=model,
                        metric=name,
                        is_blank=bool(missing_reason),
                        reason=missing_reason.description or "a few rows dominate this score",
                    )


# Segments against their complements


def _test_segments(
    backend: Backend,
    query: QuerySpec,
    confidence: ConfidenceOptions,
    dimensions: Sequence[_ScoredDimension],
) -> Findings:
    """Test each segment against its complement, and search for weak segments."""
    [metric] = query.metrics.values()
    segmented = [scored for scored in dimensions if scored.dimension.keys]
    if not segmented:
        return Findings()
    if metric.is_total and not query.averaging_keys:
        reason = "the first metric is a total, which grows with the number of rows"
        return Findings(untested=[SkippedTest("the segments", reason)])
    tests, skipped = _test_complements(backend, query, confidence, segmented)
    if reason_to_skip := _get_reason_to_skip_search(backend, query, dimensions[0].scores):
        skipped.append(SkippedTest("ranges and pairs of the segment columns", reason_to_skip))
        return Findings(against_rest=tests, untested=skipped)
    weak, sample_size = _search_weak_segments(backend, query, confidence, dimensions)
    return Findings(weak=weak, weak_sample=sample_size, against_rest=tests, untested=skipped)


def compute_segment_tests(
    backend: Backend,
    query: QuerySpec,
    confidence: ConfidenceOptions,
    dimensions: Sequence[Dimension],
) -> list[ComplementTests]:
    """Test the segments for a query's one model and metric, listing only the significant ones."""
    scored = []
    for dimension in dimensions:
        scores = compute_intervals(backend, query, dimension.keys, confidence)
        labeled = label_scores(scores, query.models, dimension.name)
        scored.append(_ScoredDimension(dimension, labeled, []))
    tests, _ = _test_complements(backend, query, confidence, scored)
    return tests


def _test_complements(
    backend: Backend,
    query: QuerySpec,
    confidence: ConfidenceOptions,
    dimensions: Sequence[_ScoredDimension],
) -> tuple[list[ComplementTests], list[SkippedTest]]:
    """Test whether each segment is worse than the other rows, with Holm's correction over all."""
    [(name, metric)] = query.metrics.items()
    estimates = [Estimate.from_outputs(scored.scores.by_model[0], name) for scored in dimensions]
    complement_values = []
    all_p_values = []
    with np.errstate(all="ignore"):
        for scored, estimate in zip(dimensions, estimates, strict=True):
            complement = estimate_complements(backend, query, scored.dimension.keys, estimate)
            complement_values.append(complement.value)
            all_p_values.append(compute_excess_p_value(metric, estimate, complement))
    all_rejections = _apply_joint_correction(all_p_values, confidence.level)

    tests = []
    skipped: list[SkippedTest] = []
    results = zip(
        dimensions, estimates, complement_values, all_p_values, all_rejections, strict=True
    )
    for scored, estimate, complement_value, p_values, is_worse in results:
        is_tested = ~np.isnan(p_values)
        listed = [
            SegmentTest(
                segment=scored.scores.keys.labels[index],
                value=float(estimate.value[index]),
                rest=float(complement_value[index]),
                p_value=float(p_values[index]),
                is_worse=bool(is_worse[index]),
            )
            for index in dict.fromkeys([*scored.listed, *np.flatnonzero(is_worse).tolist()])
            if is_tested[index]
        ]
        dimension = scored.dimension.name
        tests.append(ComplementTests(dimension, int(is_tested.sum()), int(is_worse.sum()), listed))
        codes, counts = np.unique(estimate.missing_reason[~is_tested], return_counts=True)
        for code, count in zip(codes, counts, strict=True):
            subject = f"{count:,} of {len(p_values):,} {_describe_segments(scored)}"
            reason = MissingIntervalReason(code).description or "the other rows have no score"
            skipped.append(SkippedTest(subject, reason))
    return tests, skipped


def _describe_segments(scored: _ScoredDimension) -> str:
    """Return "periods", or a phrase such as "segments of state and store"."""
    if scored.dimension.is_time:
        return "periods"
    names = dict.fromkeys(map(str, get_source_columns(scored.dimension.columns)))
    return f"segments of {' and '.join(names)}"


def _apply_joint_correction(p_values: Sequence[Array], level: float) -> list[Array]:
    """Apply Holm's correction to all arrays together; return a rejection mask for each."""
    offsets = np.cumsum([len(array) for array in p_values])[:-1]
    return np.split(apply_holm_correction(np.concatenate(p_values), level), offsets)


def _get_reason_to_skip_search(
    backend: Backend, query: QuerySpec, overall: DimensionScores
) -> str | None:
    [name] = query.metrics
    if query.averaging_keys:
        return "the search pools rows, but the report averages the scores of groups"
    if not np.isfinite(overall.get_values(name)[0, 0]):
        return "the overall score is undefined or infinite"
    has_lags = any(window is not AMBIGUOUS_TIME for window in query.plan.time_windows)
    if has_lags and not isinstance(backend, InMemoryBackend):
        return "the first metric requires complete series, but the search uses a sample"
    return None


def _search_weak_segments(
    backend: Backend,
    query: QuerySpec,
    confidence: ConfidenceOptions,
    dimensions: Sequence[_ScoredDimension],
) -> tuple[list[WeakSegment], int | None]:
    """Search the columns of all dimensions. Also return the sample size, if rows were sampled."""
    columns = get_source_columns(key for scored in dimensions for key in scored.dimension.columns)
    features = list(dict.fromkeys(columns))[:MAX_FEATURES]
    counts = dimensions[0].scores.by_model[0].counts
    total_rows = int(counts.complete[0] + counts.missing[0])
    if isinstance(backend, InMemoryBackend):
        frame = backend.frame
    else:
        required = query.get_required_columns([*features, *confidence.get_cluster_columns(query)])
        frame = backend.sample_rows(required, _SEARCH_SAMPLE_SIZE, total_rows)
    weak = find_weak_segments(frame, query, features, confidence, min_rows=_MIN_WEAK_SEGMENT_ROWS)
    return weak, frame.row_count if frame.row_count < total_rows else None


# Models against each other


def _compare_models(
    backend: Backend,
    paired_query: QuerySpec,
    keys: Sequence[Hashable],
    confidence: ConfidenceOptions,
) -> Comparison:
    estimates = compute_paired_estimates(backend, paired_query, keys, confidence)
    return compute_comparison(estimates, paired_query, confidence.level)


def _test_lead(
    backend: Backend, query: QuerySpec, confidence: ConfidenceOptions, standings: Standings | None
) -> Lead | None:
    """Compare the first model of `standings` with the rival that is hardest to tell from it."""
    if standings is None or np.isnan(standings.ranks).all():
        return None
    [ranks] = standings.ranks
    best = int(np.nanargmin(ranks))
    tied = [index for index in np.flatnonzero(standings.is_marked[0]).tolist() if index != best]
    ranked = [index for index in np.flatnonzero(~np.isnan(ranks)).tolist() if index != best]
    rivals = tied or ranked or [index for index in range(len(ranks)) if index != best]
    paired = query.select_models(rivals).with_baseline(query.models[best])
    comparison = _compare_models(backend, paired, [], confidence)
    is_rival_worse = comparison.verdict == Verdict.WORSE
    p_values = np.where(is_rival_worse, np.nan_to_num(comparison.p_value, nan=1), 1).ravel()
    rival = int(p_values.argmax())
    index = 0, rival, 0
    # The comparison is the rival minus the best model, so the signs are reversed.
    return Lead(
        best=str(query.models[best]),
        rival=str(paired.models[rival]),
        difference=-float(comparison.difference[index]),
        interval=(-float(comparison.high[index]), -float(comparison.low[index])),
        is_real=bool(ranked) and not tied,
    )


def _test_differences(
    backend: Backend,
    query: QuerySpec,
    confidence: ConfidenceOptions,
    dimensions: Sequence[_ScoredDimension],
) -> Differences:
    """Compare every other model with the first in every segment, with Holm's correction."""
    baseline = query.models[0]
    paired = query.select_models(range(1, len(query.models))).with_baseline(baseline)
    comparisons = [
        _compare_models(backend, paired, scored.dimension.keys, confidence) for scored in dimensions
    ]
    # The segments of all dimensions are concatenated; row 0 is the overall segment.
    p_values = np.concatenate([comparison.p_value[..., 0] for comparison in comparisons])
    verdicts = np.concatenate([comparison.verdict[..., 0] for comparison in comparisons])
    offsets = np.cumsum([0, *(len(comparison.p_value) for comparison in comparisons)])
    rows, models = np.nonzero(apply_holm_correction(p_values, confidence.level))
    # List the overall differences first, then those where the baseline loses, then by p-value.
    order = np.lexsort([p_values[rows, models], verdicts[rows, models], rows > 0])

    listed = []
    for position in order[:_MAX_LISTED_DIFFERENCES]:
        dimension_index = int(np.searchsorted(offsets, rows[position], side="right")) - 1
        listed.append(
            _create_difference(
                dimensions[dimension_index].scores,
                comparisons[dimension_index],
                segment=rows[position] - offsets[dimension_index],
                challenger=models[position],
            )
        )
    return Differences(listed, clear=len(rows), tried=int((~np.isnan(p_values)).sum()))


def _create_difference(
    scores: DimensionScores, comparison: Comparison, *, segment: int, challenger: int
) -> Difference:
    """Convert one comparison. `challenger` indexes the models after the first, the baseline."""
    baseline_name, *challenger_names = scores.models
    index = segment, challenger, 0
    value = float(comparison.value[index])
    baseline_value = float(comparison.baseline[index])
    low = float(comparison.low[index])
    high = float(comparison.high[index])
    location = scores.keys.dimension, scores.keys.labels[segment]
    name = challenger_names[challenger]
    if comparison.verdict[index] == Verdict.BETTER:
        return Difference(*location, name, baseline_name, (value, baseline_value), (low, high))
    return Difference(*location, baseline_name, name, (baseline_value, value), (-high, -low))
