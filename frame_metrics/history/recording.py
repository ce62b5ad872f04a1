"""Recording of a run by period, from the state of its scans or from additional scans."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
lazy import pyarrow as pa

from frame_metrics.backends.base import TooManySegmentsError
from frame_metrics.backends.frame import Keys
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState
from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import format_key_title, format_segment_labels
from frame_metrics.evaluation.dimensions import Dimension
from frame_metrics.evaluation.error_totals import build_error_total_formulas
from frame_metrics.evaluation.execution import compute_scores, compute_state
from frame_metrics.evaluation.labels import OVERALL_DIMENSION
from frame_metrics.evaluation.levels import AggregationLevel
from frame_metrics.evaluation.missing_values import MissingValueStats
from frame_metrics.formula.graph import Formula, walk_nodes
from frame_metrics.formula.operations import TIME_WINDOWS, TRAIN_WINDOWS
from frame_metrics.history.arrow_arrays import to_arrow_array, to_arrow_strings, to_numpy_array
from frame_metrics.history.period_scores import (
    DimensionSpec,
    MetricVersion,
    Partition,
    PeriodScores,
    factorize_keys,
)
from frame_metrics.history.scoring_options import serialize_options
from frame_metrics.history.serialization import (
    get_key_column_name,
    get_score_column_name,
    get_state_column_name,
    serialize_formula,
    serialize_keys,
    serialize_state,
)
from frame_metrics.history.state_columns import build_time_span_formulas
from frame_metrics.history.time_zones import get_named_zone
from frame_metrics.planning.column_names import MISSING_CODE
from frame_metrics.planning.computed_keys import PeriodKey
from frame_metrics.planning.plan import Plan, find_reductions
from frame_metrics.planning.query import QuerySpec

MAX_SEGMENT_PERIODS = 10_000_000  # (segment, period) pairs in one dimension of one run
# Up to this many rows in memory, additional scans are cheap enough to run without a history.
MAX_OPTIONAL_SCAN_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class _DimensionRecording:
    """One dimension by period.

    Attributes:
        state: The state of the metrics that merge. It may be keyed by additional columns.
        scores: The scores, if they cannot all be finalized from `state`.
    """

    query: QuerySpec
    dimension: Dimension
    totals: tuple[Hashable, ...]
    state: SegmentState | None
    scores: ScoreTable | None = None


@dataclass(frozen=True, eq=False)
class Recording:
    """A run's stable dimensions by period, and the names of those that were not recorded."""

    period: PeriodKey
    dimensions: Sequence[_DimensionRecording]
    omitted_dimensions: Sequence[str]
    time_zone: str | None

    @cached_property
    def period_scores(self) -> PeriodScores | None:
        """The recording in the history's layout; built on first use, as few reports need it."""
        if OVERALL_DIMENSION in self.omitted_dimensions:
            return None
        query = self.dimensions[0].query
        partitions = [_build_partition(recorded, self.period) for recorded in self.dimensions]
        periods = sorted(partitions[0].periods)
        clock = self.period.clock
        utc_offsets = {}
        if clock is not None:
            starts = self.period.period.compute_starts(np.array(periods, np.int64))
            utc_offsets = dict(zip(periods, clock.compute_offsets(starts).tolist(), strict=True))
        return PeriodScores(
            time=str(self.period.column),
            every=self.period.every,
            time_zone=get_named_zone(self.time_zone),
            phase=None if clock is None else self.period.period.phase,
            utc_offsets=utc_offsets,
            options=serialize_options(query),
            models=list(map(str, query.models)),
            metrics=query.metrics,
            periods=periods,
            partitions=partitions,
        )


def record_periods(
    levels: Sequence[AggregationLevel], period: PeriodKey, *, is_required: bool
) -> Recording:
    """Record each stable dimension of `levels`, the first of which is that of the rows.

    A dimension whose scan was not keyed by period needs another scan. Unless `is_required`, it is
    omitted if the input is large or not in memory.
    """
    row_level = levels[0]
    [resolved_period] = row_level.dimension_set.dimensions[-1].keys  # it has the column's clock
    assert isinstance(resolved_period, PeriodKey)
    can_rescan = is_required or (
        isinstance(row_level.dimension_set.backend, InMemoryBackend)
        and row_level.missing_stats[0].row_counts.max() <= MAX_OPTIONAL_SCAN_ROWS
    )
    recorded = []
    omitted_dimensions = []
    for level in levels:
        for dimension in level.dimension_set.dimensions:
            if not dimension.is_stable:
                continue
            if dimension in level.states:
                state = level.states[dimension]
                recorded.append(_DimensionRecording(level.query, dimension, level.totals, state))
            elif can_rescan:
                recorded.append(_scan_by_period(level, dimension, period))
            else:
                omitted_dimensions.append(dimension.name)
    time_type = row_level.dimension_set.backend.get_column_type(period.column)
    return Recording(resolved_period, recorded, omitted_dimensions, time_type.time_zone)


def _get_keys_with_period(dimension: Dimension, period: PeriodKey) -> list[Hashable]:
    return list(dict.fromkeys([period, *dimension.keys]))


def _scan_by_period(
    level: AggregationLevel, dimension: Dimension, period: PeriodKey
) -> _DimensionRecording:
    backend = level.dimension_set.backend
    query = level.query
    keys = _get_keys_with_period(dimension, period)
    try:
        if query.plan.is_mergeable and not query.averaging_keys:
            state = compute_state(backend, query, keys, max_segments=MAX_SEGMENT_PERIODS)
            return _DimensionRecording(query, dimension, level.totals, state)
        scores = compute_scores(backend, query, keys, max_segments=MAX_SEGMENT_PERIODS)
    except TooManySegmentsError:
        raise ValueError(
            f"dimension {dimension.name} has more than {MAX_SEGMENT_PERIODS:,} (segment, period) "
            "pairs; add fewer periods at a time"
        ) from None

    mergeable_metrics = {name: query.metrics[name] for name in _get_mergeable_formulas(query)}
    if not mergeable_metrics and dimension.name != OVERALL_DIMENSION:
        return _DimensionRecording(query, dimension, level.totals, None, scores)
    state_query = replace(query, metrics=mergeable_metrics, average_over=None, average_weight=None)
    state = compute_state(backend, state_query, keys)
    return _DimensionRecording(query, dimension, level.totals, state, scores)


def _get_mergeable_formulas(query: QuerySpec) -> dict[str, Formula]:
    """Return the lowered formula of each metric whose separately scored periods merge exactly."""
    if query.averaging_keys:
        return {}
    formulas = {}
    for name in query.metrics:
        plan = _plan_single_metric(query, name, keep_time_order=query.needs_time_order(name))
        if plan.is_mergeable and not _depends_on_other_periods(query, name):
            formulas[name] = plan.named_outputs.values[name]
    return formulas


def _plan_single_metric(query: QuerySpec, name: str, *, keep_time_order: bool) -> Plan:
    """Plan one metric without the guards against input that the report has already rejected."""
    query = replace(query, metrics={name: query.metrics[name]}, missing="drop", auxiliaries={})
    if not keep_time_order:
        query = replace(query, order_by=None, cutoff=None, step=None)
    return query.plan


def _depends_on_other_periods(query: QuerySpec, name: str) -> bool:
    """Return whether a metric has a lag or a scale over the scored rows, rather than `train`."""
    plan = _plan_single_metric(query, name, keep_time_order=False)
    expressions = walk_nodes(plan.outputs, stop=lambda expression: expression.op in TRAIN_WINDOWS)
    return any(expression.op in TIME_WINDOWS - TRAIN_WINDOWS for expression in expressions)


def _build_partition(recorded: _DimensionRecording, period: PeriodKey) -> Partition:
    query = recorded.query
    dimension = recorded.dimension
    formulas = _get_mergeable_formulas(query)

    state = None
    state_columns = {}
    if recorded.state is not None:
        state = recorded.state.roll_up(_get_keys_with_period(dimension, period), query.engine)
        stored_formulas = list(formulas.values())
        if not recorded.totals:
            stored_formulas += _get_row_auxiliaries(query, dimension, period)
        state_columns = _build_state_columns(state, stored_formulas)
    if recorded.scores is not None:
        scores = recorded.scores.take(recorded.scores.keys.argsort())  # the order of the state
    else:
        assert state is not None
        scores = state.finalize(query.plan)

    numeric_columns = _build_score_columns(query, scores) | state_columns
    table = _build_table(query, dimension, scores.keys, period, numeric_columns)
    serialized = {name: serialize_formula(formula) for name, formula in formulas.items()}
    return Partition(
        dimension=DimensionSpec(
            name=dimension.name,
            keys=tuple(map(format_key_title, dimension.columns)),
            totals=tuple(map(format_key_title, recorded.totals)),
        ),
        metric_versions={
            name: MetricVersion(metric.name, serialized.get(name))
            for name, metric in query.metrics.items()
        },
        periods=frozenset(np.unique(to_numpy_array(table["period"])).tolist()),
        table=table,
    )


def _get_row_auxiliaries(
    query: QuerySpec, dimension: Dimension, period: PeriodKey
) -> list[Formula]:
    """Return the page's error totals and, overall, the time span that reveals a partial period."""
    names = list(build_error_total_formulas(query.weight is not None))
    if dimension.name == OVERALL_DIMENSION:
        names += build_time_span_formulas(period.column, is_categorical=False)
    return [query.auxiliaries[name] for name in names]


def _build_state_columns(state: SegmentState, formulas: Sequence[Formula]) -> dict[str, Array]:
    """Return the state that `formulas` read, as arrays indexed by [segment, model]."""
    columns = {}
    for aggregate in find_reductions(formulas):
        state_column = get_state_column_name(aggregate)
        by_model = [
            serialize_state(state_column, model_state[aggregate]) for model_state in state.by_model
        ]
        for name in by_model[0]:
            columns[name] = np.stack([model_columns[name] for model_columns in by_model], axis=1)
    return columns


def _build_score_columns(query: QuerySpec, scores: ScoreTable) -> dict[str, Array]:
    """Return the counts and the metrics' values, as arrays indexed by [segment, model]."""
    missing_stats = MissingValueStats(query, scores)
    counts = {
        "n": scores.scored_counts,
        "n_missing": scores.missing_counts,
        "n_rows": missing_stats.row_counts,
        "n_actual": missing_stats.actual_counts,
        "n_predicted": missing_stats.prediction_counts,
    }
    columns = {name: values.astype(np.int64) for name, values in counts.items()}
    for name in query.metrics:
        columns[get_score_column_name(name)] = scores.get_values(name)
    return columns


def _build_table(
    query: QuerySpec,
    dimension: Dimension,
    keys: Keys,
    period: PeriodKey,
    numeric_columns: dict[str, Array],
) -> pa.Table:
    """Build a partition's table, with a row for each model. Rows without a time are dropped."""
    period_numbers = np.asarray(keys.columns[period].to_numpy(), np.int64)
    dated_rows = np.flatnonzero(period_numbers != MISSING_CODE)
    model_count = len(query.models)
    source_rows = dated_rows.repeat(model_count)
    model_indices = to_arrow_array(np.tile(np.arange(model_count), len(dated_rows)))
    segment_keys, segment_indices = factorize_keys(keys, dimension.keys, len(period_numbers))
    record_segments = to_arrow_array(segment_indices[source_rows])

    columns = {
        "period": to_arrow_array(period_numbers[source_rows]),
        "segment": to_arrow_strings(format_segment_labels(segment_keys)).take(record_segments),
        "predicted": to_arrow_strings(list(map(str, query.models))).take(model_indices),
    }
    decoded_keys = segment_keys.decode()
    for column, key in zip(dimension.columns, dimension.keys, strict=True):
        key_values = serialize_keys(decoded_keys.get_labels(key))
        columns[get_key_column_name(format_key_title(column))] = key_values.take(record_segments)
    for name, values in numeric_columns.items():
        columns[name] = to_arrow_array(values[dated_rows].ravel())
    return pa.table(columns)
