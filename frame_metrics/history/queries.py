"""Queries over a window of a history: metric selection, grouping, and the result tables."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa

from frame_metrics.backends.frame import Keys
from frame_metrics.backends.pandas.adapter import PANDAS
from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.errors import format_unknown_name
from frame_metrics.evaluation.dimension_scores import (
    DimensionScores,
    KeyColumn,
    SegmentIndex,
    format_key_title,
)
from frame_metrics.history.decomposition import ChangeDecomposition
from frame_metrics.history.period_scores import (
    DimensionHistory,
    OmissionKind,
    PeriodScores,
    WindowOmission,
    factorize_keys,
)
from frame_metrics.history.serialization import get_score_column_name, serialize_keys
from frame_metrics.history.windows import (
    AbsentPeriodLabels,
    ClockPeriod,
    compute_start_times,
    find_enclosing_periods,
    format_period_label,
)
from frame_metrics.planning.bins import Bin
from frame_metrics.planning.clocks import ZoneClock
from frame_metrics.planning.column_names import validate_output_names
from frame_metrics.planning.computed_keys import PeriodKey
from frame_metrics.planning.times import Period

type _Columns = dict[Hashable, pd.Series | Array]


class SegmentGrouping(NamedTuple):
    """A dimension's segments, grouped by some of their keys.

    Attributes:
        group_indices: Each segment's group.
        keys: The groups' key values in sorted order, by result column.
    """

    group_indices: Array
    keys: Mapping[Hashable, pd.Series]

    @property
    def group_count(self) -> int:
        return int(self.group_indices.max(initial=0)) + 1


def group_segments(dimension: DimensionHistory, titles: Mapping[Hashable, str]) -> SegmentGrouping:
    """Group segments by the stored keys in `titles`, which maps a result column to a title."""
    columns = {name: _to_series(dimension.get_key_values(title)) for name, title in titles.items()}
    keys, group_indices = factorize_keys(
        Keys(PANDAS, columns), list(titles), len(dimension.segments)
    )
    return SegmentGrouping(group_indices, keys.columns)


def _to_series(values: Sequence[object]) -> pd.Series:
    """Convert key values to the dtype that `evaluate` would give them."""
    if bins := {value for value in values if isinstance(value, Bin)}:
        dtype = pd.CategoricalDtype([interval.label for interval in sorted(bins)], ordered=True)
        return pd.Series([None if value is None else str(value) for value in values], dtype=dtype)
    array = serialize_keys(values)
    if array.null_count and pa.types.is_integer(array.type):
        return pd.Series(values, dtype="Int64")
    series: pd.Series = array.to_pandas(date_as_object=False)
    return series


def select_metrics(
    scores: PeriodScores, dimension: DimensionHistory, requested: Sequence[str], *, must_merge: bool
) -> tuple[list[str], list[WindowOmission]]:
    """Resolve `requested` to stored names; by default, select all metrics that can be computed.

    Returns:
        The names, and an omission for each default metric that `must_merge` and cannot.
    """
    names = [_resolve_metric_name(scores, name) for name in requested] or list(scores.metrics)
    unmergeable = [
        name
        for name, version in dimension.metric_versions.items()
        if must_merge and version.formula is None and name in names
    ]
    if unmergeable and (requested or len(unmergeable) == len(names)):
        raise ValueError(
            f"{', '.join(unmergeable)} cannot be merged over periods or segments; "
            f'pass every="{scores.every}" for the value of each period'
        )
    omissions = [WindowOmission("merge", name, (), 0) for name in unmergeable]
    return [name for name in names if name not in unmergeable], omissions


def _resolve_metric_name(scores: PeriodScores, requested: str) -> str:
    """Match a stored name exactly, then in any case, and then a metric's specification."""
    if requested in scores.metrics:
        return requested
    by_specification = {metric.name.casefold(): name for name, metric in scores.metrics.items()}
    by_name = {name.casefold(): name for name in scores.metrics}
    name = (by_specification | by_name).get(requested.casefold())
    if name is None:
        raise ValueError(format_unknown_name("metric in this window:", requested, scores.metrics))
    return name


def find_omissions(
    scores: PeriodScores, dimension: DimensionHistory, metrics: Sequence[str], window: range
) -> list[WindowOmission]:
    """List the periods of `window` that lack rows, the dimension, a metric, a model or a shard."""
    stored_periods = {number for number in scores.periods if number in window}
    dimension_periods = dimension.periods & stored_periods
    absent_periods: dict[tuple[OmissionKind, str], Collection[int]] = {
        ("dimension", dimension.name): stored_periods - dimension_periods,
    }
    for metric in metrics:
        absent_periods["metric", metric] = dimension_periods - dimension.get_metric_periods(metric)
    for index, model in enumerate(dimension.models):
        model_periods = pd.unique(dimension.record_periods[dimension.record_models == index])
        absent_periods["model", model] = dimension_periods - set(model_periods)
    sharded_periods = {number for number in stored_periods if scores.shard_names.get(number)}
    shard_names = {name for number in sharded_periods for name in scores.shard_names[number]}
    for shard in sorted(shard_names):
        absent_periods["shard", shard] = [
            number for number in sharded_periods if shard not in scores.shard_names[number]
        ]
    omissions = []
    if any(len(scores.shard_names[number]) > 1 for number in sharded_periods):
        omissions = [
            WindowOmission("sharded", metric, (), 0)
            for metric in metrics
            if dimension.get_formula(metric) is None
            and np.isnan(dimension.columns[get_score_column_name(metric)]).any()
        ]

    period = scores.period
    if absent_labels := AbsentPeriodLabels(period, window, stored_periods):
        omissions.append(WindowOmission("rows", "", absent_labels, len(window)))
    return omissions + [
        WindowOmission(
            kind,
            name,
            [format_period_label(period, number) for number in sorted(numbers)],
            len(window),
        )
        for (kind, name), numbers in absent_periods.items()
        if numbers
    ]


def build_evaluation_frame(
    scores: PeriodScores,
    dimension: DimensionHistory,
    metrics: Sequence[str],
    grouping: SegmentGrouping,
    output_period: Period | None,
) -> pd.DataFrame:
    """Build the result of `evaluate`: a row for each group, output period and model with data."""
    if output_period is None:
        output_numbers = np.zeros(1, np.int64)
        record_outputs = np.zeros(len(dimension.record_periods), np.intp)
    else:
        stored_numbers = np.array(sorted(dimension.periods), np.int64)
        enclosing_numbers = find_enclosing_periods(scores.period, stored_numbers, output_period)
        output_numbers, output_indices = np.unique(enclosing_numbers, return_inverse=True)
        record_outputs = output_indices[np.searchsorted(stored_numbers, dimension.record_periods)]

    shape = grouping.group_count, len(output_numbers), len(dimension.models)
    record_groups = grouping.group_indices[dimension.record_segments]
    codes = np.ravel_multi_index((record_groups, record_outputs, dimension.record_models), shape)
    result_rows, used_codes = pd.factorize(codes, sort=True)
    reducer = GroupReducer(result_rows, len(used_codes))
    outputs = dimension.merge_records(metrics, np.arange(len(codes)), reducer)

    group_indices, period_indices, model_indices = np.unravel_index(used_codes, shape)
    columns: _Columns = {}
    if output_period is not None:
        starts = _build_start_series(output_period, output_numbers)
        columns[scores.time] = PANDAS.take(starts, period_indices)
    columns["predicted"] = PANDAS.take(PANDAS.create_series(dimension.models), model_indices)
    columns["n"] = outputs.counts.used.astype(np.int64)
    columns["n_missing"] = outputs.counts.missing.astype(np.int64)
    validate_output_names(list(columns), metrics)
    for metric in metrics:
        columns[metric] = outputs.values[metric]
    return _build_keyed_frame(grouping, group_indices, columns)


def _build_start_series(period: Period, numbers: Array) -> pd.Series:
    """Return the starts as `evaluate` does: in their zone, or as text if they have only offsets."""
    starts = period.compute_starts(numbers)
    series: pd.Series = PANDAS.create_nullable_series(starts, np.zeros(len(starts), bool))
    if not isinstance(period, ClockPeriod):
        return series
    if isinstance(period.clock, ZoneClock):
        return PANDAS.convert_from_utc(series, period.clock.zone)
    return PANDAS.create_series(list(map(str, compute_start_times(period, numbers.tolist()))))


def build_decomposition_frame(
    models: Sequence[str], grouping: SegmentGrouping, change: ChangeDecomposition
) -> pd.DataFrame:
    """Build the result of `explain`: a row for each group and model."""
    group_indices, model_indices = np.indices(change.mix.shape).reshape(2, -1)
    columns: _Columns = {
        "predicted": PANDAS.take(PANDAS.create_series(models), model_indices),
        "share_before": change.share_before.ravel(),
        "share": change.share.ravel(),
        "value_before": change.value_before.ravel(),
        "value": change.value.ravel(),
        "mix": change.mix.ravel(),
        "rate": change.rate.ravel(),
    }
    return _build_keyed_frame(grouping, group_indices, columns)


def _build_keyed_frame(
    grouping: SegmentGrouping, group_indices: Array, columns: _Columns
) -> pd.DataFrame:
    validate_output_names(list(grouping.keys), list(columns))
    keys = {name: PANDAS.take(values, group_indices) for name, values in grouping.keys.items()}
    return PANDAS.create_table(keys | columns)


def build_report_scores(
    scores: PeriodScores, dimensions: Sequence[DimensionHistory], metrics: Sequence[str]
) -> list[DimensionScores]:
    """Score each dimension over all periods, and then the first, overall one by period."""
    tables = []
    for dimension in dimensions:
        grouping = group_segments(dimension, {title: title for title in dimension.keys})
        key_order = np.argsort(grouping.group_indices, kind="stable")
        auxiliaries = {} if dimension.totals else scores.error_total_formulas
        table = dimension.merge_periods(metrics, scores.models, scores.periods, auxiliaries)
        tables.append(table.take(key_order))

    title = format_key_title(PeriodKey(scores.time, scores.every))
    starts: Sequence[object] = compute_start_times(scores.period, scores.periods)
    if scores.period.unit != "hour":
        starts = scores.period.compute_starts(np.array(scores.periods, np.int64)).tolist()
    time_index = SegmentIndex(
        title, scores.period_labels, is_time=True, columns=[KeyColumn(title, starts, scores.every)]
    )
    overall = dimensions[0]
    period_indices = np.searchsorted(scores.periods, overall.record_periods)
    tables.append(
        overall.merge_into_segments(
            metrics, scores.models, scores.periods, time_index, period_indices
        )
    )
    return tables
