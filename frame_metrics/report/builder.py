"""Build a report: score the dimensions and totals, run the checks, and compute the findings."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Frame
from frame_metrics.checks.metric_resolution import resolve_check_metrics
from frame_metrics.checks.references import PreviousReport
from frame_metrics.checks.runner import CheckRunner, list_history_windows
from frame_metrics.evaluation.dimension_scores import DimensionScores
from frame_metrics.evaluation.dimensions import resolve_dimensions, validate_dimension_names
from frame_metrics.evaluation.error_totals import build_error_total_formulas
from frame_metrics.evaluation.execution import cache_rows
from frame_metrics.evaluation.labels import OVERALL_DIMENSION
from frame_metrics.evaluation.levels import AggregationLevel, presum_rows, score_totals_level
from frame_metrics.evaluation.missing_values import (
    count_undefined_values,
    with_missing_value_counts,
)
from frame_metrics.evaluation.pivot import has_unambiguous_pairing
from frame_metrics.evaluation.shared_scans import limit_segments, score_dimensions
from frame_metrics.evaluation.validation import validate_query
from frame_metrics.history.period_scores import PeriodScores
from frame_metrics.history.recording import Recording, record_periods
from frame_metrics.history.scoring_options import serialize_options
from frame_metrics.history.state_columns import build_time_span_formulas
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.intervals import compute_intervals
from frame_metrics.inference.ranking.shared_rows import MAX_PAIR_COUNT
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.query import DEFAULT_METRICS, QuerySpec
from frame_metrics.report.backtest import compute_backtest, is_about_horizons
from frame_metrics.report.config import ReportConfig
from frame_metrics.report.data import ReportData
from frame_metrics.report.distribution_data import compute_distribution_diagnostics
from frame_metrics.report.findings import Findings, compute_findings
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.json_schema import from_json
from frame_metrics.report.ranking import Standings, compute_standings
from frame_metrics.report.requirements import Requirement
from frame_metrics.report.row_diagnostics import (
    ZERO_INFLATED_FRACTION,
    ModelSample,
    RowDiagnostics,
    compute_zero_fraction,
    list_worst_rows,
    sample_model_rows,
)
from frame_metrics.report.screening import (
    TIE_CONFIDENCE,
    Screening,
    can_pair_rows,
    can_screen,
    load_rows,
    screen_segments,
    with_time_dependence,
)

_PLOTTED_HISTORY_PERIODS = 28  # stored periods that the page shows before those of the run
# The default metrics that lead when many actuals are zero. A constant prediction of zero can have
# the best A20, MAPE and MAE on such data, but not the best RMSE.
_ZERO_INFLATED_METRIC_ORDER = ("rmse", "bias", "r2", "wmape", "mae")


def build_report(backend: Backend, query: QuerySpec, config: ReportConfig) -> ReportData:
    """Compute everything that a report holds. The result needs no further access to `backend`."""
    config = _with_clock_of_history(backend, config)
    has_default_metrics = tuple(query.metrics) == DEFAULT_METRICS
    metrics, checked_metrics = resolve_check_metrics(query.metrics, config.checks)
    query = _with_explicit_series(backend, replace(query, metrics=metrics), config)
    previous_reports = {
        check.previous: _read_previous_report(Path(check.previous))
        for check in config.checks
        if check.previous is not None
    }

    row_level, sampled_rows = _score_rows(backend, query, config)
    row_backend = row_level.dimension_set.backend
    samples = sample_model_rows(row_backend, row_level.query, row_level.raw_scores[0], sampled_rows)
    if has_default_metrics:
        metrics = _order_default_metrics(metrics, samples)
        row_level = _with_metric_order(row_level, metrics)
    query = replace(row_level.query, auxiliaries={})
    levels = {frozenset[Hashable](): row_level} | _score_totals(backend, query, config)
    scores = _collect_scores(list(levels.values()))

    recording, stored_periods = _record_periods(list(levels.values()), config)
    runner = CheckRunner(
        backend=backend,
        query=query,
        levels=levels,
        confidence=config.confidence,
        baselines=list(map(str, config.baselines)),
        previous_reports=previous_reports,
        recording=recording,
        stored_periods=stored_periods,
        acknowledgements=[] if config.history is None else config.history.read_acknowledgements(),
    )
    check_results = tuple(
        runner.run_check(check, name, metric)
        for check, (name, metric) in zip(config.checks, checked_metrics, strict=True)
    )

    shared_scores = _score_shared_rows(backend, row_level)
    standings = _compute_standings(row_level, shared_scores, config.confidence)
    missing_stats = [stats for level in levels.values() for stats in level.missing_stats]
    unscored = []
    for level in levels.values():
        unscored += [groups for groups in level.unscored if groups not in unscored]
    distribution, bands = compute_distribution_diagnostics(backend, query, config.segmentation)
    report = ReportData(
        title=config.title,
        scores=scores,
        metrics=metrics,
        checks=check_results,
        ci=None if config.confidence is None else float(config.confidence.level),
        requirements={
            result.check: Requirement.from_check(check)
            for result, check in zip(check_results, config.checks, strict=True)
        },
        options=serialize_options(query),
        shared_scores=scores if shared_scores is row_level.scores else shared_scores,
        standings=standings,
        undefined=count_undefined_values(metrics, missing_stats),
        unscored=unscored,
        recording=recording,
        stored_periods=stored_periods,
        sections=config.sections,
        diagnostics=RowDiagnostics(
            samples=samples,
            id_columns=list(map(str, config.row_ids)),
            worst_rows=[],
        ),
        distribution=distribution,
        bands=bands,
        input_paths=tuple(config.previous_paths),
    )
    return _with_findings(report, backend, list(levels.values()), config)


def _with_findings(
    report: ReportData, backend: Backend, levels: Sequence[AggregationLevel], config: ReportConfig
) -> ReportData:
    """Add what depends on the focus model, which the scores and the checks have determined."""
    focus = ReportFocus(report)
    name = focus.metric_name
    row_level = levels[0]
    query = replace(row_level.query, auxiliaries={})
    confidence = config.confidence
    is_ranked = report.shared_scores is not None and focus.is_ranked
    segmented = [
        dimension
        for dimension, scores in zip(
            row_level.dimension_set.dimensions, row_level.scores, strict=True
        )
        if len(scores) > 1 and not dimension.is_time
    ]
    dimensions = [dimension for dimension in segmented if not is_about_horizons(dimension, query)]
    screening = Screening(
        horizon_dimensions=[item.name for item in segmented if item not in dimensions]
    )
    findings = Findings()
    standings = focus.overall_standings
    if confidence is not None:
        tested = report.standings.get(OVERALL_DIMENSION)
        findings = compute_findings(row_level, query, confidence, tested, focus.model_index)
    elif (is_ranked or dimensions) and can_screen(
        query, name, row_level.missing_stats[0].row_counts.max()
    ):
        loaded = load_rows(backend, query, config.columns)
        query = with_time_dependence(query, config.segmentation.period, focus.time_scores)
        tests = screen_segments(loaded, query, name, focus.model_index, dimensions)
        screening = screening._replace(segment_tests=tests)
        if is_ranked and len(query.models) ** 2 <= MAX_PAIR_COUNT and can_pair_rows(backend, query):
            confidence = TIE_CONFIDENCE
            standings = compute_standings(loaded, query, name, [], confidence)
            [is_member] = standings.is_marked
            members = [focus.models[index] for index in focus.ranked_models if is_member[index]]
            screening = screening._replace(confidence_set=members)

    diagnostics = report.diagnostics
    if config.row_ids:
        worst_rows = list_worst_rows(
            row_level.dimension_set.backend,
            row_level.query.select_models([focus.model_index]),
            config.row_ids,
        )
        diagnostics = diagnostics._replace(worst_rows=worst_rows)
    return replace(
        report,
        findings=findings,
        screening=screening,
        backtest=compute_backtest(
            backend, levels, name, confidence, standings if is_ranked else None
        ),
        diagnostics=diagnostics,
    )


def _with_clock_of_history(backend: Backend, config: ReportConfig) -> ReportConfig:
    """Number periods of hours by local time if the history does."""
    key = config.segmentation.period
    if config.history is None or key is None or not backend.has_column(key.column):
        return config
    time_zone = backend.get_column_type(key.column).time_zone
    if not config.history.follows_wall_clock(key.period, time_zone):
        return config
    return replace(config, segmentation=replace(config.segmentation, follows_wall_clock=True))


def _read_previous_report(path: Path) -> PreviousReport:
    report = from_json(path)
    return PreviousReport(report.scores, report.metrics, report.options)


def _with_explicit_series(backend: Backend, query: QuerySpec, config: ReportConfig) -> QuerySpec:
    """Set `series` for time-ordered metrics, so that lags do not depend on the dimension."""
    if query.series is not None or not query.is_ordered:
        return query
    series_keys = query.get_series_keys([])
    if query.get_series_keys(config.segment_columns) != series_keys:
        name = next(filter(query.needs_time_order, query.metrics))
        raise ValueError(
            f"metric {name} in a report with segments requires series; pass the columns that "
            "identify a series, or series=[] for a single series"
        )
    return replace(validate_query(backend, query), series=series_keys)


def _score_rows(
    backend: Backend, query: QuerySpec, config: ReportConfig
) -> tuple[AggregationLevel, Frame | None]:
    """Score the rows in every dimension. Also return a row sample, if a scan drew one."""
    columns = config.columns
    for baseline in config.baselines:
        columns += query.with_baseline(baseline).get_required_columns()
    if config.confidence is not None:
        columns += config.confidence.get_cluster_columns(query)
    dimension_set = resolve_dimensions(
        cache_rows(backend, query, columns), config.segmentation, config.checked_by, query
    )

    auxiliaries = {}
    if config.segment_columns or config.segmentation.time is not None:
        auxiliaries = build_error_total_formulas(query.weight is not None)
    period = config.segmentation.period
    if period is not None:
        is_categorical = backend.get_column_type(period.column).is_categorical
        auxiliaries |= build_time_span_formulas(period.column, is_categorical)
    query = replace(query, auxiliaries=auxiliaries)
    query = validate_query(dimension_set.backend, query, dimension_set.keys)
    query = with_missing_value_counts(query)

    if config.confidence is None:
        results = score_dimensions(dimension_set, query, period, draw_sample=True)
        return AggregationLevel(
            dimension_set, query, results.scores, results.states
        ), results.sample
    scores = []
    for dimension in dimension_set.dimensions:
        with limit_segments(dimension) as limit:
            scores.append(
                compute_intervals(
                    dimension_set.backend, query, dimension.keys, config.confidence, limit
                )
            )
    return AggregationLevel(dimension_set, query, scores), None


def _order_default_metrics(
    metrics: dict[str, Metric], samples: Sequence[ModelSample]
) -> dict[str, Metric]:
    if compute_zero_fraction(samples) < ZERO_INFLATED_FRACTION:
        return metrics
    return {name: metrics[name] for name in (*_ZERO_INFLATED_METRIC_ORDER, *metrics)}


def _with_metric_order(level: AggregationLevel, metrics: Mapping[str, Metric]) -> AggregationLevel:
    if list(metrics) == list(level.query.metrics):
        return level  # keeps the plans that the query has cached
    return replace(level, query=replace(level.query, metrics=metrics))


def _score_totals(
    backend: Backend, query: QuerySpec, config: ReportConfig
) -> dict[frozenset[Hashable], AggregationLevel]:
    period = config.segmentation.period
    presummed = presum_rows(backend, query, list(config.levels))
    return {
        frozenset(keys): score_totals_level(presummed, query, keys, segments, period)
        for keys, segments in config.levels.items()
    }


def _collect_scores(levels: Sequence[AggregationLevel]) -> list[DimensionScores]:
    """List the score tables of all levels, with the time dimension last."""
    tables = [table for level in levels for table in level.scores]
    validate_dimension_names([table.keys.dimension for table in tables])
    return sorted(tables, key=lambda table: table.keys.is_time)


def _record_periods(
    levels: Sequence[AggregationLevel], config: ReportConfig
) -> tuple[Recording | None, PeriodScores | None]:
    """Record the run by period, and read the stored periods that its checks and its page need."""
    period = config.segmentation.period
    if period is None:
        return None, None
    is_required = config.history is not None or any(check.is_freshness for check in config.checks)
    recording = record_periods(levels, period, is_required=is_required)
    if config.history is None or recording.period_scores is None:
        return recording, None
    windows = list_history_windows(config.checks, recording.period_scores.period)
    stored_periods = config.history.read_reference_periods(
        recording.period_scores, windows, _PLOTTED_HISTORY_PERIODS
    )
    return recording, stored_periods


def _compute_standings(
    level: AggregationLevel,
    shared_scores: Sequence[DimensionScores] | None,
    confidence: ConfidenceOptions | None,
) -> dict[str, Standings]:
    """Return `ReportData.standings`. Only the overall segment gets a confidence set."""
    query = level.query
    name = next((name for name, metric in query.metrics.items() if metric.can_rank), None)
    if name is None or shared_scores is None or len(query.models) == 1:
        return {}
    is_paired = shared_scores is not level.scores and len(query.models) > 2
    standings = {}
    for dimension, scores in zip(level.dimension_set.dimensions, level.scores, strict=True):
        tested = None if dimension.keys else confidence
        is_within_limit = len(scores) * len(query.models) ** 2 <= MAX_PAIR_COUNT
        if (is_paired or tested is not None) and is_within_limit:
            standings[scores.keys.dimension] = compute_standings(
                level.dimension_set.backend, query, name, list(dimension.keys), tested
            )
    return standings


def _score_shared_rows(
    backend: Backend, level: AggregationLevel
) -> Sequence[DimensionScores] | None:
    """Score the rows that every model predicted, by which the models are ranked.

    Return `level.scores` if all models have the same rows, and None if they cannot be ranked.
    """
    query = replace(level.query, auxiliaries={})
    if len({binding.actual for binding in query.bindings}) > 1:
        return None
    overall_stats = level.missing_stats[0]
    if len(query.models) == 1 or not any(
        overall_stats.compute_missing_fraction(metric).any() for metric in query.metrics.values()
    ):
        return level.scores
    if not has_unambiguous_pairing(backend, query):
        return None
    query = query.with_shared_rows()
    raw_scores = score_dimensions(level.dimension_set, query).scores
    if np.array_equal(raw_scores[0].scored_counts, level.raw_scores[0].scored_counts):
        return level.scores
    return AggregationLevel(level.dimension_set, query, raw_scores).scores
