"""Scores and mergeable state by dimension, period, segment and model.

A run and a history both produce `PeriodScores`. Its partitions hold Arrow tables in the layout of
the stored files; `DimensionHistory` reads them as score tables, merging state where it is asked to.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np
lazy import pyarrow as pa

from frame_metrics.backends.frame import Keys
from frame_metrics.backends.score_table import PeriodAxis, ScoreTable
from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer, finalize_state, merge_state
from frame_metrics.evaluation.dimension_scores import (
    BINS_SUFFIX,
    DimensionScores,
    KeyColumn,
    SegmentIndex,
)
from frame_metrics.evaluation.error_totals import build_error_total_formulas
from frame_metrics.formula import Formula
from frame_metrics.history.arrow_arrays import to_arrow_array, to_numpy_array
from frame_metrics.history.scoring_options import ScoringOptions
from frame_metrics.history.serialization import (
    SerializedFormula,
    deserialize_formula,
    deserialize_keys,
    deserialize_state,
    get_key_column_name,
    get_score_column_name,
    is_binned_key,
    serialize_formula,
)
from frame_metrics.history.time_zones import build_clock
from frame_metrics.history.windows import ClockPeriod, format_period_label
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import to_list
from frame_metrics.planning.outputs import Outputs, RowCounts
from frame_metrics.planning.plan import find_reductions
from frame_metrics.planning.times import Period

type OmissionKind = Literal["rows", "dimension", "metric", "model", "shard", "merge", "sharded"]
type _ArrowTable = pa.Table  # a field annotated with the lazy name itself would import pyarrow

# Auxiliaries of `DimensionHistory.to_score_table`: the rows with an actual, and those with both an
# actual and a prediction. They are stored in columns of the same names.
ACTUAL_COUNT = "n_actual"
PREDICTION_COUNT = "n_predicted"


class DimensionSpec(NamedTuple):
    """A dimension's name, the titles of its segment keys, and those of its totals' keys."""

    name: str
    keys: tuple[str, ...]
    totals: tuple[str, ...]


class MetricVersion(NamedTuple):
    """How a metric was computed. Only periods with equal versions are combined.

    Attributes:
        specification: The metric's canonical name, with its options.
        formula: The steps from aggregate state to value; None if the periods do not merge.
    """

    specification: str
    formula: SerializedFormula | None


class Partition(NamedTuple):
    """Some periods of one dimension.

    `table` has a row for each period, segment and model, in ascending order of period. Its column
    "period" holds period numbers; docs/history.md lists the others.
    """

    dimension: DimensionSpec
    metric_versions: Mapping[str, MetricVersion]
    periods: frozenset[int]
    table: _ArrowTable

    def select_period(self, number: int) -> Partition:
        start, stop = np.searchsorted(self.table["period"].to_numpy(), [number, number + 1])
        return self._replace(periods=frozenset({number}), table=self.table[start:stop])


class WindowOmission(NamedTuple):
    """Something that a window of a history leaves out.

    Attributes:
        kind: "metric", "model", "dimension" or "shard" if some periods do not have `name`; "rows"
            if they were never stored; "merge" if the metric `name` is omitted because it does not
            merge; "sharded" if, for that reason, it is undefined in segments that span shards.
        name: The metric, model, dimension or shard.
        period_labels: The affected periods.
        window_length: The number of periods in the window.
    """

    kind: OmissionKind
    name: str
    period_labels: Sequence[str]
    window_length: int

    def __str__(self) -> str:
        if self.kind == "merge":
            return f"{self.name} is omitted because it cannot be merged over periods"
        if self.kind == "sharded":
            return f"{self.name} cannot be merged, so it is undefined where a segment spans shards"
        subject = "rows" if self.kind == "rows" else f"the {self.kind} {self.name}"
        first, last = self.period_labels[0], self.period_labels[-1]
        span = first if first == last else f"{first} to {last}"
        return (
            f"the history lacks {subject} in {len(self.period_labels):,} of the window's "
            f"{self.window_length:,} periods ({span})"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class PeriodScores:
    """The scores and state of some periods, with the settings that produced them.

    Attributes:
        time: The name of the time column.
        every: The length of a period, such as "1d".
        time_zone: The IANA time zone that defines the periods; None if the times name none.
        phase: For hours that follow the instant, `Period.phase`; None for local time.
        utc_offsets: If `phase` is set, the UTC offset in minutes at the start of each period.
        periods: The period numbers, ascending.
        partitions: The data; the overall dimension comes first.
        failed_checks: The descriptions of the checks that each period failed.
        shard_names: The shards that were merged into each stored period.
    """

    time: str
    every: str
    time_zone: str | None = None
    phase: int | None = None
    utc_offsets: Mapping[int, int] = field(default_factory=dict)
    options: ScoringOptions
    models: Sequence[str]
    metrics: Mapping[str, Metric]
    periods: Sequence[int]
    partitions: Sequence[Partition]
    failed_checks: Mapping[int, Sequence[str]] = field(default_factory=dict)
    shard_names: Mapping[int, Sequence[str]] = field(default_factory=dict)

    @cached_property
    def period(self) -> Period:
        period = Period.parse(self.every)
        if self.phase is None:
            return period
        period = period._replace(phase=self.phase)
        if not self.utc_offsets:  # a run without periods
            return period
        return ClockPeriod.from_period(
            period, build_clock(period, self.time_zone, self.utc_offsets)
        )

    @cached_property
    def period_labels(self) -> list[str]:
        period = self.period
        return [format_period_label(period, number) for number in self.periods]

    @property
    def dimensions(self) -> list[str]:
        return list(dict.fromkeys(partition.dimension.name for partition in self.partitions))

    @property
    def actual_columns(self) -> dict[str, str]:
        """The column of actuals of each model."""
        return dict(zip(self.models, to_list(self.options["actual"]), strict=True))

    @property
    def error_total_formulas(self) -> dict[str, Formula]:
        """The error totals, which are NaN in the periods and dimensions that did not store them."""
        return build_error_total_formulas(self.options.get("weight") is not None)

    @cached_property
    def _dimension_cache(self) -> dict[str, DimensionHistory]:
        return {}

    def get_dimension(self, name: str) -> DimensionHistory:
        if name not in self._dimension_cache:
            self._dimension_cache[name] = DimensionHistory(
                [partition for partition in self.partitions if partition.dimension.name == name]
            )
        return self._dimension_cache[name]

    def select_period(self, number: int) -> PeriodScores:
        partitions = [
            partition.select_period(number)
            for partition in self.partitions
            if number in partition.periods
        ]
        utc_offsets = {} if self.phase is None else {number: self.utc_offsets[number]}
        return replace(self, periods=[number], partitions=partitions, utc_offsets=utc_offsets)

    def with_wall_clock(self) -> PeriodScores:
        """Number a run's hours by local time, unless two would coincide or not align with it."""
        if self.phase is None:
            return self
        offsets = np.array([self.utc_offsets[number] for number in self.periods], "m8[m]")
        local_starts = self.period.compute_starts(np.array(self.periods, np.int64)) + offsets
        local_period = Period.parse(self.every)
        numbers = local_period.compute_numbers(local_starts)
        is_aligned = np.array_equal(local_period.compute_starts(numbers), local_starts)
        if not is_aligned or (np.diff(numbers) <= 0).any():
            return self
        new_numbers = dict(zip(self.periods, numbers.tolist(), strict=True))
        partitions = []
        for partition in self.partitions:
            table = partition.table
            column = numbers[np.searchsorted(self.periods, table["period"].to_numpy())]
            table = table.drop_columns("period").append_column("period", pa.array(column))
            periods = frozenset(new_numbers[number] for number in partition.periods)
            partitions.append(partition._replace(periods=periods, table=table))
        return replace(
            self,
            phase=None,
            utc_offsets={},
            periods=numbers.tolist(),
            partitions=partitions,
            failed_checks={
                new_numbers[number]: item for number, item in self.failed_checks.items()
            },
        )

    def with_stored_periods(self, stored: PeriodScores | None) -> PeriodScores:
        """Add the periods of `stored`, for the dimensions that this run has."""
        if stored is None:
            return self
        dimensions = self.dimensions
        stored_partitions = [
            partition for partition in stored.partitions if partition.dimension.name in dimensions
        ]
        return replace(
            self,
            utc_offsets={**stored.utc_offsets, **self.utc_offsets},
            periods=sorted({*stored.periods, *self.periods}),
            partitions=[*stored_partitions, *self.partitions],
            failed_checks={**stored.failed_checks, **self.failed_checks},
        )


class DimensionHistory:
    """The partitions of one dimension, concatenated.

    A record is one row of a partition: one period, segment and model. Segments are identified by
    their labels. A metric is defined by the latest period that has it.

    Attributes:
        periods: The numbers of the periods that have this dimension.
        segments: The segments' labels.
        models: The models' names.
        record_periods: Each record's period number.
        record_segments: Each record's index in `segments`.
        record_models: Each record's index in `models`.
        columns: The numeric columns by stored name, with a value for each record.
    """

    def __init__(self, partitions: Sequence[Partition]) -> None:
        self._partitions = sorted(
            partitions, key=lambda partition: max(partition.periods, default=0)
        )
        self._tables = [partition.table for partition in self._partitions]
        self.name, self.keys, self.totals = self._partitions[-1].dimension
        self.metric_versions: dict[str, MetricVersion] = {}
        for partition in self._partitions:
            self.metric_versions.update(partition.metric_versions)
        self.periods = frozenset[int]().union(*(partition.periods for partition in partitions))
        self.segments, self.record_segments = self._encode_strings("segment")
        self.models, self.record_models = self._encode_strings("predicted")
        self.record_periods = np.concatenate(
            [to_numpy_array(table["period"]) for table in self._tables]
        )
        self.columns: Mapping[str, Array] = _ConcatenatedColumns(self._tables)

    def _encode_strings(self, column: str) -> tuple[list[str], Array]:
        """Return a column's distinct values, and each record's index among them."""
        chunks = [chunk for table in self._tables for chunk in table[column].chunks]
        encoded = pa.chunked_array(chunks, pa.string()).combine_chunks().dictionary_encode()
        indices = to_numpy_array(pa.chunked_array([encoded.indices]))
        return encoded.dictionary.to_pylist(), indices.astype(np.intp)

    def get_key_values(self, title: str) -> list[object]:
        """Return each segment's value of one key, in the type that its latest period stored."""
        latest_records = np.zeros(len(self.segments), np.intp)
        latest_records[self.record_segments] = np.arange(len(self.record_segments))
        values = np.empty(len(self.segments), object)
        offset = 0
        for table in self._tables:
            rows = latest_records - offset
            segments = np.flatnonzero((rows >= 0) & (rows < len(table)))
            if len(segments):
                stored = table[get_key_column_name(title)].take(to_arrow_array(rows[segments]))
                values[segments] = np.fromiter(stored.to_pylist(), object, len(segments))
            offset += len(table)
        return deserialize_keys(title, list(values))

    @cached_property
    def segment_index(self) -> SegmentIndex:
        columns = [
            KeyColumn(
                name=title.removesuffix(BINS_SUFFIX),
                values=self.get_key_values(title),
                is_ordered=is_binned_key(title),
            )
            for title in self.keys
        ]
        return SegmentIndex(self.name, self.segments, columns=columns, totals=self.totals)

    def get_metric_periods(self, metric: str) -> frozenset[int]:
        """Return the periods that have the latest version of `metric`."""
        periods: set[int] = set()
        if (version := self.metric_versions.get(metric)) is not None:
            for partition in self._partitions:
                if partition.metric_versions.get(metric) == version:
                    periods |= partition.periods
        return frozenset(periods)

    def get_formula(self, metric: str) -> Formula | None:
        """Return a metric's formula over the state; None if it is absent or does not merge."""
        version = self.metric_versions.get(metric)
        if version is None or version.formula is None:
            return None
        return deserialize_formula(version.formula)

    def select_records(
        self, periods: Collection[int], models: Sequence[str]
    ) -> tuple[Array, Array]:
        """Return the records of `periods` and `models`, and each one's index in `models`."""
        indices = [models.index(model) if model in models else -1 for model in self.models]
        model_indices = np.array(indices, np.intp)[self.record_models]
        is_selected = np.isin(self.record_periods, list(periods)) & (model_indices >= 0)
        records = np.flatnonzero(is_selected)
        return records, model_indices[records]

    def evaluate_formulas(
        self, formulas: Sequence[Formula], records: Array, reducer: GroupReducer
    ) -> Array:
        """Merge the state of `records` by group, and return each formula's value for each group."""
        state = deserialize_state(find_reductions(formulas), self.columns, records)
        return finalize_state(formulas, merge_state(state, reducer))

    def merge_records(
        self, metrics: Sequence[str], records: Array, reducer: GroupReducer
    ) -> Outputs[Array]:
        """Return the counts and metrics of each group of `records`.

        A metric's value comes from the periods that have its latest version. A metric that does
        not merge requires at most one record in each group.
        """

        def sum_counts(column: str) -> Array:
            counts = self.columns[column][records]
            return np.bincount(reducer.group_codes, counts, reducer.group_count)

        metrics_by_periods = defaultdict(list)
        for metric in metrics:
            metrics_by_periods[self.get_metric_periods(metric)].append(metric)
        values: dict[str, Array] = {}
        for periods, names in metrics_by_periods.items():
            has_metrics = np.isin(self.record_periods[records], list(periods))
            subset_reducer = GroupReducer(reducer.group_codes[has_metrics], reducer.group_count)
            values |= self._merge_metrics(names, records[has_metrics], subset_reducer)
        missing_counts = sum_counts("n_missing")
        counts = RowCounts(sum_counts("n"), missing_counts, sum_counts("n_rows") - missing_counts)
        return Outputs(counts, {metric: values[metric] for metric in metrics}, {})

    def _merge_metrics(
        self, metrics: Sequence[str], records: Array, reducer: GroupReducer
    ) -> dict[str, Array]:
        values = {}
        formulas = {}
        for metric in metrics:
            if (formula := self.get_formula(metric)) is not None:
                formulas[metric] = formula
            else:
                stored_values = self.columns[get_score_column_name(metric)][records]
                values[metric] = np.full(reducer.group_count, np.nan)
                values[metric][reducer.group_codes] = stored_values
        if formulas:
            merged_values = self.evaluate_formulas(list(formulas.values()), records, reducer)
            values.update(zip(formulas, merged_values, strict=True))
        return values

    def merge_into_segments(
        self,
        metrics: Sequence[str],
        models: Sequence[str],
        periods: Collection[int],
        index: SegmentIndex,
        record_targets: Array,
        auxiliaries: Mapping[str, Formula] = frozendict(),
    ) -> DimensionScores:
        """Merge the records of `periods` into the segments of `index` that they target.

        `auxiliaries` are lowered formulas to finalize from the merged state.
        """
        records, model_indices = self.select_records(periods, models)
        shape = len(models), len(index.labels)
        group_codes = np.ravel_multi_index((model_indices, record_targets[records]), shape)
        reducer = GroupReducer(group_codes, shape[0] * shape[1])
        outputs = replace(
            self.merge_records(metrics, records, reducer),
            auxiliaries=self._evaluate_auxiliaries(auxiliaries, records, reducer),
        )
        by_model = _split_by_model(outputs.map(lambda values: values.reshape(shape)), len(models))
        return ScoreTable(index, by_model, models)

    def merge_periods(
        self,
        metrics: Sequence[str],
        models: Sequence[str],
        periods: Collection[int],
        auxiliaries: Mapping[str, Formula] = frozendict(),
    ) -> DimensionScores:
        """Return the scores of each of `segments`, pooled over `periods`."""
        return self.merge_into_segments(
            metrics, models, periods, self.segment_index, self.record_segments, auxiliaries
        )

    def to_score_table(
        self,
        metrics: Sequence[str],
        models: Sequence[str],
        auxiliaries: Mapping[str, Formula] = frozendict(),
    ) -> DimensionScores:
        """Return the stored scores of each period and segment, as a table with a period axis.

        Every output, including the counts, is NaN where a model has no record.

        Args:
            metrics: The names of the metrics. A period with another version of one gives NaN.
            models: The models, in the order of the result.
            auxiliaries: Lowered formulas to finalize from each record's state. The result has
                these, `ACTUAL_COUNT` and `PREDICTION_COUNT`.
        """
        records, model_indices = self.select_records(self.periods, models)
        segment_count = max(len(self.segments), 1)
        cell_codes = self.record_periods * segment_count + self.record_segments
        distinct_codes, row_indices = np.unique(cell_codes, return_inverse=True)

        def scatter_records(values: Array) -> Array:
            table = np.full((len(models), len(distinct_codes)), np.nan)
            table[model_indices, row_indices[records]] = values[records]
            return table

        outputs = self._read_outputs(metrics, auxiliaries).map(scatter_records)
        period_axis = PeriodAxis(*np.divmod(distinct_codes, segment_count))
        by_model = _split_by_model(outputs, len(models))
        return ScoreTable(self.segment_index, by_model, models, period_axis)

    def _read_outputs(
        self, metrics: Sequence[str], auxiliaries: Mapping[str, Formula]
    ) -> Outputs[Array]:
        """Return the counts, metrics and auxiliaries of every record."""
        columns = self.columns
        missing_counts = columns["n_missing"]
        counts = RowCounts(columns["n"], missing_counts, columns["n_rows"] - missing_counts)
        values = {}
        for metric in metrics:
            has_metric = np.isin(self.record_periods, list(self.get_metric_periods(metric)))
            values[metric] = np.where(has_metric, columns[get_score_column_name(metric)], np.nan)
        auxiliary_values = {name: columns[name] for name in (ACTUAL_COUNT, PREDICTION_COUNT)}
        records = np.arange(len(self.record_periods))
        reducer = GroupReducer(records, len(records))
        auxiliary_values |= self._evaluate_auxiliaries(auxiliaries, records, reducer)
        return Outputs(counts, dict(values.items()), auxiliary_values)

    def _evaluate_auxiliaries(
        self, auxiliaries: Mapping[str, Formula], records: Array, reducer: GroupReducer
    ) -> dict[str, Array]:
        if not auxiliaries:
            return {}
        # The round trip replaces each aggregate's arguments with the name of its column.
        formulas = [
            deserialize_formula(serialize_formula(formula)) for formula in auxiliaries.values()
        ]
        values = self.evaluate_formulas(formulas, records, reducer)
        return dict(zip(auxiliaries, values, strict=True))


def factorize_keys(keys: Keys, names: Sequence[Hashable], row_count: int) -> tuple[Keys, Array]:
    """Return the sorted distinct values of the keys `names`, and each row's index among them."""
    segments = keys.group_by(names, "numpy")
    used_codes, distinct_keys = segments.get_distinct_keys()
    if segments.codes is None:
        return distinct_keys, np.zeros(row_count, np.intp)
    indices_by_code = np.zeros(segments.codes.group_count, np.intp)
    indices_by_code[used_codes] = np.arange(len(used_codes))
    return distinct_keys, indices_by_code[segments.get_row_codes()]


def _split_by_model(outputs: Outputs[Array], model_count: int) -> list[Outputs[Array]]:
    """Split outputs whose first axis is the model."""
    return [outputs.map(itemgetter(model_index)) for model_index in range(model_count)]


class _ConcatenatedColumns(dict[str, Array]):
    """Numeric columns of several tables, concatenated on first use; NaN where a table has none."""

    def __init__(self, tables: Sequence[pa.Table]) -> None:
        self._tables = tables

    def __missing__(self, name: str) -> Array:
        chunks = [
            to_numpy_array(table[name])
            if name in table.schema.names
            else np.full(len(table), np.nan)
            for table in self._tables
        ]
        self[name] = np.concatenate(chunks, dtype=np.float64)
        return self[name]
