"""Renaming of columns, models and segment values in stored periods and acknowledgements."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

lazy import pyarrow as pa

from frame_metrics.errors import format_unknown_name, format_value
from frame_metrics.evaluation.dimension_scores import format_key_title
from frame_metrics.evaluation.labels import (
    KEY_SEPARATOR,
    format_distinct_keys,
    format_key,
    format_totals_dimension_name,
)
from frame_metrics.history.acknowledgements import Acknowledgement
from frame_metrics.history.period_scores import DimensionSpec, Partition, PeriodScores
from frame_metrics.history.scoring_options import OptionValue
from frame_metrics.history.serialization import get_key_column_name, serialize_keys
from frame_metrics.history.shards import merge_records
from frame_metrics.history.state_columns import get_time_span_columns
from frame_metrics.planning.computed_keys import BinsKey, PeriodKey, parse_key

_COLUMN_OPTIONS = frozenset(
    {"weight", "series", "order_by", "cutoff", "average_over", "average_weight"}
    | {"sum_to", "model", "actual"}
)


@dataclass
class Renaming:
    """Replaces old names with new ones, and records which of the old names occur.

    Attributes:
        columns: The new name of each column.
        models: The new name of each model.
        segments: For the old title of a key, the new value for each old label.
    """

    columns: Mapping[str, str]
    models: Mapping[str, str]
    segments: Mapping[str, Mapping[str, Hashable]]
    _known_columns: set[str] = field(default_factory=set)
    _known_models: set[str] = field(default_factory=set)
    _known_labels: dict[str, set[str]] = field(default_factory=dict)

    def validate_names_occurred(self) -> None:
        """Raise ValueError for an old name that was in none of the renamed periods."""
        groups = [
            ("column", self.columns, self._known_columns),
            ("model", self.models, self._known_models),
            ("segment key", self.segments, set(self._known_labels)),
            *(
                (f"value of {title}", labels, self._known_labels.get(title, set()))
                for title, labels in self.segments.items()
            ),
        ]
        for kind, names, known_names in groups:
            if unknown_names := sorted(set(names) - known_names):
                raise ValueError(
                    format_unknown_name(
                        f"{kind} in the history:", unknown_names[0], sorted(known_names)
                    )
                )

    def rename_period(self, scores: PeriodScores) -> PeriodScores:
        time = self._rename_column(scores.time)
        model_names = {model: self._rename_model(scores, model) for model in scores.models}
        models = list(model_names.values())
        partitions = [
            self._rename_partition(partition, model_names, scores.time, time)
            for partition in scores.partitions
        ]
        dimensions = [partition.dimension for partition in partitions]
        for kind, names in [
            ("models", models),
            ("dimensions", [dimension.name for dimension in dimensions]),
            *(("keys", dimension.keys) for dimension in dimensions),
        ]:
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise ValueError(
                    f"period {scores.period_labels[0]} would have two {kind} named "
                    f"{format_value(duplicates[0])}; choose a name that it does not use"
                )
        options = {
            name: self._rename_option(value) if name in _COLUMN_OPTIONS else value
            for name, value in scores.options.items()
        }
        renamed = replace(scores, time=time, options=options, models=models)
        partitions = [self._merge_equal_segments(renamed, item) for item in partitions]
        return replace(renamed, partitions=partitions)

    def rename_acknowledgement(self, entry: Acknowledgement) -> Acknowledgement:
        segment = {}
        for title, label in entry.segment.items():
            new_values = self.segments.get(title, {})
            new_label = format_key(new_values[label]) if label in new_values else label
            segment[self._rename_title(title)] = new_label
        return entry._replace(segment=segment)

    def _rename_column(self, name: str) -> str:
        self._known_columns.add(name)
        return self.columns.get(name, name)

    def _rename_model(self, scores: PeriodScores, name: str) -> str:
        """Without the option `model`, a model's name is that of its column."""
        self._known_models.add(name)
        is_column = scores.options.get("model") is None
        return self.models.get(name, self._rename_column(name) if is_column else name)

    def _rename_option(self, value: OptionValue) -> OptionValue:
        if isinstance(value, list):
            return [self._rename_key(text) for text in value]
        return self._rename_key(value) if isinstance(value, str) else value

    def _rename_key(self, text: str) -> str:
        """Rename the column in a key's stored form, such as "ds" or "period(ds, 1w)"."""
        key = parse_key(text)
        if isinstance(key, PeriodKey | BinsKey):
            return repr(replace(key, column=self._rename_column(str(key.column))))
        return self._rename_column(text)

    def _rename_title(self, title: str) -> str:
        """Rename the column in a stored title, such as "price", "price (bins)" or "ds (1w)"."""
        prefix, separator, suffix = title.rpartition(" (")
        self._known_columns.add(prefix or title)
        for old_name, new_name in self.columns.items():
            old_title = format_key_title(old_name)
            if old_title in (title, prefix):
                self._known_columns.add(old_name)
                new_title = format_key_title(new_name)
                return new_title if old_title == title else new_title + separator + suffix
        return title

    def _rename_partition(
        self, partition: Partition, model_names: Mapping[str, str], old_time: str, new_time: str
    ) -> Partition:
        old = partition.dimension
        keys = tuple(map(self._rename_title, old.keys))
        totals = tuple(map(self._rename_title, old.totals))
        spec = DimensionSpec(format_totals_dimension_name(totals, keys), keys, totals)

        columns = {name: partition.table[name] for name in partition.table.schema.names}
        columns["predicted"] = _map_strings(columns["predicted"], model_names)
        if not self.segments.keys().isdisjoint(old.keys):
            columns |= self._rename_segments(partition)
        for title in old.keys:
            self._known_labels.setdefault(title, set())
        old_names = [*map(get_key_column_name, old.keys), *get_time_span_columns(old_time).values()]
        new_names = [*map(get_key_column_name, keys), *get_time_span_columns(new_time).values()]
        names = dict(zip(old_names, new_names, strict=True))
        table = pa.table({names.get(name, name): values for name, values in columns.items()})
        return partition._replace(dimension=spec, table=table)

    def _rename_segments(self, partition: Partition) -> dict[str, pa.Array]:
        """Return the new key columns, and the segment labels that follow from them."""
        columns = {}
        label_columns = []
        for title in partition.dimension.keys:
            name = get_key_column_name(title)
            encoded = partition.table[name].combine_chunks().dictionary_encode("encode")
            values = encoded.dictionary.to_pylist()
            if title in self.segments:
                labels = list(map(format_key, values))
                self._known_labels.setdefault(title, set()).update(labels)
                values = list(map(self.segments[title].get, labels, values, strict=True))
                values = [_to_key_type(value, encoded.dictionary.type) for value in values]
                columns[name] = serialize_keys(values).take(encoded.indices)
            label_columns.append(_format_labels(values).take(encoded.indices).to_pylist())
        segments = map(KEY_SEPARATOR.join, zip(*label_columns, strict=True))
        return columns | {"segment": pa.array(segments, pa.string())}

    def _merge_equal_segments(self, scores: PeriodScores, partition: Partition) -> Partition:
        """Merge the segments that now have the same value in one period."""
        if not self.segments:
            return partition
        records = partition.table.group_by(["segment", "predicted"], use_threads=False)
        if len(records.aggregate([])) == len(partition.table):
            return partition
        unmergeable = [name for name, item in partition.metric_versions.items() if not item.formula]
        if partition.dimension.totals or unmergeable:
            raise ValueError(
                f"period {scores.period_labels[0]} would have two segments of "
                f"{partition.dimension.name} with one value, and "
                f"{', '.join(unmergeable) or 'their totals'} cannot be merged; "
                "choose a value that the period does not use"
            )
        return merge_records(scores, [partition])


def _to_key_type(value: object, key_type: pa.DataType) -> object:
    """Convert text to a key's type if that keeps its label, as "7" does for integers."""
    if isinstance(value, str) and not pa.types.is_string(key_type):
        with suppress(pa.ArrowException):
            converted = pa.scalar(value).cast(key_type).as_py()
            if format_key(converted) == value:
                return converted
    return value


def _map_strings(values: pa.ChunkedArray, replacements: Mapping[str, str]) -> pa.Array:
    encoded = values.combine_chunks().dictionary_encode()
    distinct = [replacements[value] for value in encoded.dictionary.to_pylist()]
    return pa.array(distinct, pa.string()).take(encoded.indices)


def _format_labels(values: Sequence[object]) -> pa.Array:
    distinct = list(dict.fromkeys(values))
    labels = dict(zip(distinct, format_distinct_keys(distinct), strict=True))
    return pa.array([labels[value] for value in values], pa.string())
