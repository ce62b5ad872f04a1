"""The backend for an Ibis table, which may be bound to a database or unbound."""

import copy
import datetime as dt
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import batched
from typing import Any, Self, override

import ibis
import narwhals.stable.v2 as nw
import polars as pl
from ibis.common.exceptions import IbisError

from frame_metrics.backends.base import ResultConverter
from frame_metrics.backends.sql.backend import SessionConverter, SqlBackend
from frame_metrics.backends.sql.sums import decompose_plan
from frame_metrics.backends.time_conversion import INTEGER_SPLIT_MODULUS
from frame_metrics.engines.expression.ibis_dialect import (
    LAYER_COLUMN,
    IbisDialect,
    enforce_float_arithmetic,
)
from frame_metrics.engines.expression.sql_dialect import Relation, to_relation
from frame_metrics.errors import format_value
from frame_metrics.formula.graph import Formula, walk_nodes
from frame_metrics.formula.operations import Function, Op
from frame_metrics.formula.roles import TimeColumn, TimeRemainder
from frame_metrics.planning.column_names import (
    MISSING_CODE,
    ComputedKey,
    get_label,
    validate_output_names,
)
from frame_metrics.planning.column_types import DTypeKind
from frame_metrics.planning.computed_keys import PeriodKey
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.times import MINUTES_PER_HOUR

# The databases that have float64 with NaN and infinity, by their names in Ibis.
DATABASES = ("bigquery", "clickhouse", "databricks", "duckdb", "postgres", "snowflake", "trino")
# Those whose VAR_POP is known to avoid catastrophic cancellation.
_STABLE_VARIANCE_DATABASES = ("databricks", "duckdb", "postgres", "trino")
_ONE_PASS_DIALECT = IbisDialect(has_stable_variance=True)
_TWO_PASS_DIALECT = IbisDialect(has_stable_variance=False)

_EPOCH = dt.date(1970, 1, 1)
# Fibonacci hashing of row numbers. The product of two values below the modulus fits in an int64.
_HASH_MODULUS = 2**31
_HASH_MULTIPLIER = 1_327_217_885


class _IbisConverter(SessionConverter[None]):
    def convert_table(self, table: pl.DataFrame) -> ibis.Table:
        typed = table.cast({pl.Null: pl.String, pl.Categorical: pl.String, pl.Enum: pl.String})
        return ibis.memtable(typed.to_arrow(compat_level=pl.CompatLevel.oldest()))


class IbisBackend(SqlBackend[ibis.Table]):
    """`database` is the name of the target database, or None if the query must suit all of them."""

    name = "Ibis"

    def __init__(self, frame: ibis.Table) -> None:
        super().__init__(frame)
        try:
            database = frame.get_backend().name
        except IbisError:
            database = None
        self._is_bound = database is not None
        self._set_database(database)

    def _set_database(self, database: str | None) -> None:
        if database is not None and database not in DATABASES:
            raise TypeError(
                f"cannot score an Ibis table on {database}; use one of {', '.join(DATABASES)}, or "
                "fetch the rows with to_polars()"
            )
        self.database = database
        is_stable = database in _STABLE_VARIANCE_DATABASES
        self.dialect = _ONE_PASS_DIALECT if is_stable else _TWO_PASS_DIALECT

    def with_database(self, database: str | None) -> Self:
        backend = copy.copy(self)
        backend._set_database(database)
        if database == "duckdb" != self.database:
            backend._relation = to_relation(_hide_statistics(self._relation.to_native()))
        return backend

    @override
    def wrap_frame(self, frame: object) -> Self:
        if not isinstance(frame, ibis.Table):
            raise TypeError(f"train must be an Ibis table too, not {type(frame).__name__}")
        return type(self)(frame).with_database(self.database)

    @override
    def find_unsupported_operations(self, formula: Formula) -> set[Op]:
        operations = super().find_unsupported_operations(formula)
        # Ties need a window that is partitioned by a float, which BigQuery rejects.
        if self.database == "bigquery" and any(
            node.op is Op.WINDOW_CALL and node.value.function is Function.RANK
            for node in walk_nodes([formula])
        ):
            return operations | {Op.MIDRANK}
        return operations

    @property
    def result_converter(self) -> ResultConverter:
        return _IbisConverter(None)

    @cached_property
    def _relation(self) -> Relation:
        table = self._rename_columns(self._native_frame, list(self._aliases.values()))
        return to_relation(_hide_statistics(table) if self.database == "duckdb" else table)

    @override
    def _select_key(self, name: Hashable) -> nw.Expr:
        key = nw.col(self._get_alias(name))
        if not self._schema[self._get_alias(name)].is_float():
            return key
        return nw.when(key == 0).then(key.abs()).otherwise(self.dialect.nan_to_null(key))

    def _rename_columns(self, frame: ibis.Table, names: Sequence[str]) -> ibis.Table:
        return frame.select(
            [frame[old].name(new) for old, new in zip(frame.columns, names, strict=True)]
        )

    def _sample(self, frame: ibis.Table, sample_size: int, total_rows: int) -> ibis.Table:
        numbered = frame.mutate(row_index=ibis.row_number())
        row_hash = numbered["row_index"] % _HASH_MODULUS * _HASH_MULTIPLIER % _HASH_MODULUS
        return numbered.filter(row_hash < _HASH_MODULUS * sample_size // total_rows)

    @override
    def _fetch_table(self, relation: Relation) -> pl.DataFrame:
        if not self._is_bound:
            raise ValueError(
                "this call reads values from the table, which has no connection; use explicit bin "
                "edges and one column for each model, or pass a table of a connected database"
            )
        return pl.DataFrame(enforce_float_arithmetic(relation.to_native()).to_pyarrow())

    @override
    def _finish_result(self, frame: ibis.Table, names: Sequence[str]) -> ibis.Table:
        return self._rename_columns(enforce_float_arithmetic(frame), names)

    def _has_time_remainder(self, name: Hashable) -> bool:
        return self.get_column_type(name).kind is DTypeKind.INTEGER

    def _append_time_columns(self, time_columns: Mapping[str, TimeColumn]) -> Relation:
        table = self._relation.to_native()
        numbers = {
            alias: _build_time_number(
                table[self._get_alias(time_column.column)], time_column, self.database
            )
            for alias, time_column in time_columns.items()
        }
        return to_relation(table.mutate(**numbers))

    def _select_result(
        self,
        rows: Relation,
        key_aliases: Mapping[Hashable, str],
        unchanged: Sequence[str],
        values: Sequence[str],
    ) -> ibis.Table:
        masked = {alias: self.dialect.nan_to_null(nw.col(alias)) for alias in values}
        table = (rows.with_columns(**masked) if masked else rows).to_native()
        sort_columns = [*key_aliases.values(), *({LAYER_COLUMN} & set(table.columns))]
        keys = {
            f"{alias}_label": _decode_key(key, table[alias]) for key, alias in key_aliases.items()
        }
        table = table.select(*sort_columns, *unchanged, *values, **keys)
        if sort_columns:
            table = table.order_by([table[name].asc(nulls_first=False) for name in sort_columns])
        return table.select(*keys, *unchanged, *values)

    def compute_sums(
        self, query: QuerySpec, keys: Sequence[Hashable]
    ) -> tuple[ibis.Table, ibis.Table]:
        """Return the components of a mergeable query, and the values that they roll up to.

        The second table aggregates an unbound table that has the schema of the first.
        """
        aggregation = query.to_aggregation(keys)
        decomposition = decompose_plan(aggregation.role_plan, list(query.metrics))
        role_formulas = [component.formula for component in decomposition.components.values()]
        formulas = [
            formula
            for binding in query.bindings
            for formula in binding.bind_formulas(role_formulas)
        ]
        sql_query = self._build_sql_query(aggregation)
        relation, values = sql_query.aggregate_formulas(formulas)
        aliases = [f"o{index}" for index in range(len(role_formulas) + 1)]
        layers = []
        for model, model_values in zip(
            query.models, batched(values, len(role_formulas), strict=True), strict=True
        ):
            counts = [count.cast(nw.Int64) for count in model_values[:2]]
            columns = [nw.lit(str(get_label(model)), nw.String), *counts, *model_values[2:]]
            layers.append(dict(zip(aliases, columns, strict=True)))
        rows = self.dialect.stack_layers(relation, sql_query.keys, layers)
        key_aliases = dict(zip(aggregation.keys, sql_query.keys, strict=True))
        names = ["predicted", *decomposition.components]
        validate_output_names(aggregation.keys, names)
        # NaN stays in the sums, because a roll-up would skip a null.
        sums = self._finish_result(
            self._select_result(rows, key_aliases, aliases, []),
            [*(str(get_label(key)) for key in aggregation.keys), *names],
        )
        stored = to_relation(ibis.table(dict.fromkeys(decomposition.components, "float64"), "sums"))
        rolled_up = stored.select(**decomposition.lower_outputs(self.dialect))
        return sums, enforce_float_arithmetic(rolled_up.to_native())


def _hide_statistics(table: ibis.Table) -> ibis.Table:
    """Wrap floats in DuckDB's TRY. Parquet statistics omit NaN, so its optimizer assumes none."""

    def wrap_column(column: Any) -> Any:
        dtype = column.type()
        declare = ibis.udf.scalar.builtin(name="try", signature=((dtype,), dtype))
        return declare(lambda value: value)(column)

    floats = [name for name, dtype in table.schema().items() if dtype.is_floating()]
    return table.mutate(**{name: wrap_column(table[name]) for name in floats}) if floats else table


def _build_time_number(times: Any, time_column: TimeColumn, database: str | None) -> Any:
    """Return `times` as a count of the unit of `time_column` since the epoch."""
    dtype = times.type()
    if isinstance(time_column, TimeRemainder):
        if not dtype.is_integer():
            return ibis.literal(0)
        low_bits = times.cast("int64") % INTEGER_SPLIT_MODULUS
        return (times - low_bits).cast("float64") - times.cast("float64") + low_bits
    if dtype.is_numeric():
        return times
    if not (dtype.is_date() or dtype.is_timestamp()):
        raise TypeError(
            f"time column {format_value(time_column.column)} has the type {dtype}, which Ibis "
            "cannot read as times on every database; cast it to a date or a timestamp"
        )
    if time_column.unit == "month":
        return (times.year() - _EPOCH.year) * 12 + times.month() - 1
    dates = times if dtype.is_date() else times.date()
    days = dates.delta(ibis.literal(_EPOCH), unit="day").cast("float64")
    if time_column.unit == "day":
        return days
    hours = days * 24 if dtype.is_date() else days * 24 + times.hour()
    if time_column.unit == "hour":
        return hours
    if dtype.is_date():
        return hours * 3600e6
    if dtype.timezone is None:
        seconds = (hours * 60 + times.minute()) * 60 + times.second()
    else:
        seconds = times.truncate("s").epoch_seconds().cast("float64")
    if database not in (None, "databricks"):
        return seconds * 1e6 + times.microsecond()
    # Ibis cannot extract microseconds on Databricks.
    digits = times.cast("string").re_extract("[.]([0-9]+)", 1).fill_null("")
    return seconds * 1e6 + (digits + "000000").substr(0, 6).cast("float64")


def _decode_key(key: Hashable, codes: Any) -> Any:
    """Return the values that results show for a key, with the types of `ComputedKey.decode`."""
    if not isinstance(key, ComputedKey):
        return codes
    if key.categories is not None:
        return codes.cases(*enumerate(key.categories))
    codes = codes.nullif(MISSING_CODE)
    if not isinstance(key, PeriodKey):
        return codes
    period = key.period
    if key.clock is not None:
        minutes = codes * (period.length * MINUTES_PER_HOUR) - period.phase
        utc_epoch = ibis.literal("1970-01-01 00:00:00+00:00").cast("timestamp('UTC')")
        return utc_epoch + minutes.cast("int32").as_interval("m")
    count = (codes * period.length - period.offset).cast("int32")
    if period.unit == "month":
        months = count + _EPOCH.year * 12
        return ibis.date(months // 12, months % 12 + 1, 1)
    epoch = ibis.literal(_EPOCH).cast("timestamp")
    if period.unit == "hour":
        return epoch + count.as_interval("h")
    return (epoch + count.as_interval("D")).date()
