"""The Parquet file of one period, with all of its shards. docs/history.md specifies the format."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from frame_metrics.history.period_scores import (
    DimensionSpec,
    MetricVersion,
    Partition,
    PeriodScores,
)
from frame_metrics.history.serialization import (
    COUNT_COLUMNS,
    deserialize_metric,
    get_key_column_name,
    get_score_column_name,
    is_key_column,
    serialize_metric,
)
from frame_metrics.history.state_columns import build_readable_names
from frame_metrics.planning.times import Period

FORMAT_NAME = "frame-metrics history"
FORMAT_VERSION = 2
_METADATA_KEY = b"frame_metrics"
_IDENTITY_COLUMNS = ("period", "shard", "dimension")

type DimensionFilter = Callable[[DimensionSpec], bool]
# The scores of one period by shard. A period that was added as a whole has only the shard None.
type Shards = Mapping[str | None, PeriodScores]
# By shard and dimension, the name in the file of each column that has another name in memory.
type _FileColumns = Mapping[tuple[str | None, str], Mapping[str, str]]


class DamagedFileError(ValueError):
    """A period file is unreadable, or contradicts its own header."""


class PeriodFile(NamedTuple):
    format_version: int
    shards: Shards


def format_period_name(scores: PeriodScores, number: int) -> str:
    """Return a file's stem: "2026-07-01", "2026-07-01T1300Z", or "2026-07-01T13" in local time."""
    [start] = scores.period.compute_starts(np.array([number]))
    if scores.phase is not None:
        return str(np.datetime_as_string(start, "m")).replace(":", "") + "Z"
    return str(np.datetime_as_string(start, "h" if scores.period.unit == "hour" else "D"))


def parse_period_names(names: list[str], period: Period) -> list[int]:
    """Return the period number for each result of `format_period_name`."""
    times = [f"{name[:-3]}:{name[-3:-1]}" if name.endswith("Z") else name for name in names]
    return list(period.compute_numbers(np.array(times, "M8[m]")).tolist())


def write_period_file(path: Path, shards: Shards) -> None:
    """Write one period to `path`, with a row group for each shard and dimension."""
    settings = next(iter(shards.values()))
    [number] = settings.periods
    [start] = settings.period.compute_starts(np.array([number]))
    ordered_shards = sorted(shards.items(), key=lambda item: item[0] or "")
    partitions = [
        (shard, scores, partition)
        for shard, scores in ordered_shards
        for partition in scores.partitions
    ]
    file_columns = _get_file_columns(shards)
    tables = [
        _serialize_partition(
            scores, partition, shard, start, file_columns[shard, partition.dimension.name]
        )
        for shard, scores, partition in partitions
    ]
    try:
        combined = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowTypeError as error:
        raise ValueError(
            f"the shards of period {settings.period_labels[0]} have keys of different types "
            f"({error}); convert each key column to one type"
        ) from None
    header: dict[str, object] = {
        "format": FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "period": format_period_name(settings, number),
        "time": settings.time,
        "every": settings.every,
        "time_zone": settings.time_zone,
        "shards": [
            _serialize_shard(shard, scores, file_columns) for shard, scores in ordered_shards
        ],
    }
    if settings.phase is not None:
        header |= {"phase": settings.phase, "utc_offset": settings.utc_offsets[number]}
    schema = combined.schema.with_metadata({_METADATA_KEY: json.dumps(header)})
    dictionary_columns = [*_IDENTITY_COLUMNS, "predicted"]
    with (
        path.open("wb") as file,
        pq.ParquetWriter(
            file, schema, use_dictionary=dictionary_columns, write_page_checksum=True
        ) as writer,
    ):
        offset = 0
        for table in tables:
            writer.write_table(combined.slice(offset, len(table)), len(table))
            offset += len(table)


def _get_file_columns(shards: Shards) -> _FileColumns:
    state_names = {}
    column_names = {}
    for shard, scores in shards.items():
        for partition in scores.partitions:
            key = shard, partition.dimension.name
            state_names[key] = _get_state_names(partition, scores.time)
            column_names[key] = partition.table.schema.names
    reserved_names = {"shard"}.union(*(names.values() for names in state_names.values()))
    return {
        key: state_names[key]
        | {name: f"score {name}" for name in names if name.casefold() in reserved_names}
        for key, names in column_names.items()
    }


def _get_state_names(partition: Partition, time_column: str) -> dict[str, str]:
    readable_names = build_readable_names(partition, time_column)
    state_names = {}
    for name in partition.table.schema.names:
        words = name.split(" ")  # a co-moment's columns have a field name after the digest
        if readable_name := readable_names.get(" ".join(words[:2])):
            state_names[name] = "_".join([readable_name, *words[2:]])
    return state_names


def _serialize_partition(
    scores: PeriodScores,
    partition: Partition,
    shard: str | None,
    start: np.datetime64,
    file_columns: Mapping[str, str],
) -> pa.Table:
    table = partition.table.drop_columns("period")
    start_type = None if scores.phase is None else pa.timestamp("us", "UTC")
    columns = {
        "period": pa.array(np.full(len(table), start), start_type),
        "shard": pa.repeat(pa.scalar(shard, pa.string()), len(table)),
        "dimension": pa.repeat(partition.dimension.name, len(table)),
    }
    score_columns = set(map(get_score_column_name, scores.metrics))
    for name in table.schema.names:
        values = table[name]
        if name in score_columns:  # an undefined score is stored as null, as SQL expects
            values = pa.array(values.to_numpy(), from_pandas=True)
        columns[file_columns.get(name, name)] = values
    return pa.table(columns)


def _serialize_shard(
    shard: str | None, scores: PeriodScores, file_columns: _FileColumns
) -> dict[str, object]:
    return {
        "name": shard,
        "options": scores.options,
        "models": scores.models,
        "metrics": [serialize_metric(name, metric) for name, metric in scores.metrics.items()],
        "failed": scores.failed_checks.get(scores.periods[0], []),
        "dimensions": [
            {
                "name": partition.dimension.name,
                "keys": partition.dimension.keys,
                "totals": partition.dimension.totals,
                "row_count": len(partition.table),
                "columns": dict(file_columns[shard, partition.dimension.name]),
                "recipes": {
                    name: version.formula for name, version in partition.metric_versions.items()
                },
            }
            for partition in scores.partitions
        ],
    }


def read_period_file(path: Path, dimension_filter: DimensionFilter = lambda _: True) -> PeriodFile:
    """Read one period, with the partitions of the dimensions that pass `dimension_filter`."""
    try:
        with path.open("rb") as file:
            parquet_file = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
            metadata = parquet_file.metadata.metadata or {}
            if _METADATA_KEY not in metadata:
                raise ValueError(f"it lacks the metadata key {_METADATA_KEY.decode()}")
            header = json.loads(metadata[_METADATA_KEY])
            version = header["format_version"] if header["format"] == FORMAT_NAME else None
            if isinstance(version, int) and 1 <= version <= FORMAT_VERSION:
                period_name, _, _ = path.name.partition(".")
                if version == 1:
                    header = _upgrade_format_1_header(header, period_name)
                if header["period"] != period_name:
                    raise ValueError(f"it holds the period {header['period']}")
                return PeriodFile(version, _read_shards(parquet_file, header, dimension_filter))
    except FileNotFoundError, PermissionError:
        raise
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise DamagedFileError(
            f"{path} is not a valid history file ({error}); restore an earlier version, or add its "
            "period again with overwrite=True or --overwrite-history"
        ) from None
    raise ValueError(
        f"{path} has history format {version!r}, but this version of frame-metrics reads only "
        f"formats up to {FORMAT_VERSION}"
    )


def _upgrade_format_1_header(header: Mapping[str, Any], period_name: str) -> dict[str, Any]:
    """Format 1 has no shards, time zone or readable names."""
    shards = [{**header, "name": None}]
    return {**header, "period": period_name, "time_zone": None, "shards": shards}


def _read_shards(
    parquet_file: pq.ParquetFile, header: Mapping[str, Any], dimension_filter: DimensionFilter
) -> Shards:
    phase = header.get("phase")
    period = Period.parse(header["every"])._replace(phase=phase or 0)
    [number] = parse_period_names([header["period"]], period)
    reader = _PartitionReader(parquet_file, has_shards=header["format_version"] > 1)
    shards = {}
    for shard in header["shards"]:
        metrics = {stored["name"]: deserialize_metric(stored) for stored in shard["metrics"]}
        partitions = []
        for stored in shard["dimensions"]:
            spec = DimensionSpec(stored["name"], tuple(stored["keys"]), tuple(stored["totals"]))
            if not dimension_filter(spec):
                continue
            metric_versions = {
                name: MetricVersion(
                    metrics[name].name, None if steps is None else tuple(map(tuple, steps))
                )
                for name, steps in stored["recipes"].items()
            }
            table = reader.read_table(shard["name"], spec, metrics, stored.get("columns", {}))
            if not table or len(table) != stored.get("row_count", len(table)):
                raise ValueError(f"dimension {spec.name} has the wrong number of rows")
            table = table.append_column("period", pa.repeat(number, len(table)))
            partitions.append(Partition(spec, metric_versions, frozenset({number}), table))
        shards[shard["name"]] = PeriodScores(
            time=header["time"],
            every=header["every"],
            time_zone=header["time_zone"],
            phase=phase,
            utc_offsets={} if phase is None else {number: header["utc_offset"]},
            options=shard["options"],
            models=shard["models"],
            metrics=metrics,
            periods=[number],
            partitions=partitions,
            failed_checks={number: shard["failed"]} if shard["failed"] else {},
        )
    return shards


class _PartitionReader:
    """Selects rows by their values, because another tool may have regrouped or reordered them."""

    def __init__(self, parquet_file: pq.ParquetFile, *, has_shards: bool) -> None:
        self._file = parquet_file
        self._identity_columns = _IDENTITY_COLUMNS if has_shards else ("period", "dimension")
        self._columns: list[str] = parquet_file.schema_arrow.names

    def read_table(
        self,
        shard: str | None,
        spec: DimensionSpec,
        metrics: Iterable[str],
        file_columns: Mapping[str, str],
    ) -> pa.Table:
        key_columns = set(map(get_key_column_name, spec.keys))
        required_columns = {*COUNT_COLUMNS, *key_columns, *file_columns.values()}
        if absent_columns := required_columns.difference(self._columns):
            raise ValueError(f"it lacks the column {min(absent_columns)}")
        expected = {"dimension": spec.name}
        if shard is not None:
            expected["shard"] = shard
        row_groups = [
            index
            for index in range(self._file.num_row_groups)
            if all(self._may_contain(index, name, value) for name, value in expected.items())
        ]
        columns = [name for name in self._columns if name in key_columns or not is_key_column(name)]
        table = self._file.read_row_groups(row_groups, columns, use_threads=False)
        for name, value in expected.items():
            is_match = pc.equal(table[name].cast(pa.string()), value)
            if not pc.all(is_match).as_py():
                table = table.filter(is_match)
        if len(table["period"].unique()) > 1:
            raise ValueError("it holds several periods")

        memory_names = {file_column: name for name, file_column in file_columns.items()}
        stored_columns = {*key_columns, *map(get_score_column_name, metrics)}
        result = {}
        for file_column in columns:
            name = memory_names.get(file_column, file_column)
            # A column of only nulls may belong to another dimension or shard.
            is_own = name in stored_columns and file_columns.get(name, name) == file_column
            is_used = is_own or table[file_column].null_count < len(table)
            if is_used and file_column not in self._identity_columns:
                result[name] = table[file_column]
        for name in ("segment", "predicted"):
            result[name] = result[name].cast(pa.string())
        return pa.table(result)

    def _may_contain(self, row_group: int, name: str, value: str) -> bool:
        column_index = self._columns.index(name)
        statistics = self._file.metadata.row_group(row_group).column(column_index).statistics
        if statistics is None or not statistics.has_min_max:
            return True
        return bool(statistics.min <= value <= statistics.max)
