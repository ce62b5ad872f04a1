"""The DuckDB backend. Its results do not depend on the connection's catalog or settings.

The one exception is documented: periods of a TIMESTAMPTZ column follow the session's time zone.
"""

import math
import re
import uuid
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from types import FunctionType
from typing import override

import duckdb
import narwhals.stable.v2 as nw
import polars as pl
from duckdb import DuckDBPyRelation

from frame_metrics.backends.base import ResultConverter
from frame_metrics.backends.sql.backend import SessionConverter
from frame_metrics.backends.sql.text_backend import NANOSECONDS_PATTERN, EpochUnit, SqlTextBackend
from frame_metrics.engines.expression.sql_dialect import Relation, SqlDialect, to_relation
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import TimeUnit
from frame_metrics.planning.column_types import ColumnType, DTypeKind
from frame_metrics.planning.times import UTC_OFFSET_PATTERN

# A user's macro takes precedence over a built-in function, unless the call names this schema.
_BUILTIN = "system.main"
# Narwhals cannot qualify a function name. These are the functions that it calls for our queries,
# each with arguments on which a redefinition is detected.
NARWHALS_FUNCTIONS = {
    "abs": "min(x)",
    "add": "min(x), max(x)",
    "count": "x",
    "exp": "min(x)",
    "floor": "min(x)",
    "isnan": "CAST('NaN' AS DOUBLE)",
    "log": "max(x)",
    "max": "x",
    "mean": "x",
    "min": "x",
    "multiply": "min(x), max(x)",
    "pow": "max(x), min(x)",
    "quantile_cont": "x, 0.3",
    "sqrt": "max(x)",
    "subtract": "min(x), max(x)",
    "sum": "x",
    "var_pop": "x",
}
_PROBE_SQL = "SELECT {} FROM (VALUES (-2.25e0), (0.5e0), (8.125e0), (NULL)) AS probe(x)".format(
    " AND ".join(
        f"{name}({arguments}) = {_BUILTIN}.{name}({arguments})"
        for name, arguments in NARWHALS_FUNCTIONS.items()
    )
)


def _generate_unique_name() -> str:
    return f"frame_metrics_{uuid.uuid4().hex}"


def _run_sql(relation: DuckDBPyRelation, sql: str) -> DuckDBPyRelation:
    """Return the relation for `sql` on the connection of `relation`, which is not public."""
    result = relation.query(_generate_unique_name(), sql)
    assert result is not None
    return result


def _find_redefined_functions(relation: DuckDBPyRelation) -> set[str]:
    """Return the names in `NARWHALS_FUNCTIONS` that the user's catalog redefines."""
    # Listing the catalog takes about 30 ms, so a constant query decides whether it is needed.
    try:
        if _run_sql(relation, _PROBE_SQL).fetchall() == [(True,)]:
            return set()
    except duckdb.BinderException, duckdb.ConversionException:
        pass
    sql = f"SELECT function_name FROM {_BUILTIN}.duckdb_functions() WHERE NOT internal"
    user_functions = {name.lower() for (name,) in _run_sql(relation, sql).fetchall()}
    return user_functions & NARWHALS_FUNCTIONS.keys()


class _DuckDBDialect(SqlDialect):
    @override
    def apply_operation(self, op: Op, *args: nw.Expr) -> nw.Expr:
        result = super().apply_operation(op, *args)
        if op is Op.POW:
            # With `ieee_floating_point_ops` off, DuckDB raises for zero to a negative power.
            base, exponent = args
            return self.when((base == 0) & (exponent < 0), self.literal(math.inf), result)
        return result

    def _join_on_condition(
        self, left: Relation, right: Relation, condition: str, how: str
    ) -> Relation:
        left_native = left.to_native().set_alias("left_table")
        right_native = right.to_native().set_alias("right_table")
        return to_relation(left_native.join(right_native, condition, how))

    @override
    def sort(self, frame: Relation, keys: Sequence[str]) -> Relation:
        # Narwhals omits ASC, so its order would follow the setting `default_order`.
        order = ", ".join(f"{key} ASC NULLS LAST" for key in keys)
        return to_relation(frame.to_native().order(order))


class _DuckDBConverter(SessionConverter[DuckDBPyRelation]):
    """Converts a table to a relation on the connection of the relation `session`."""

    def convert_table(self, table: pl.DataFrame) -> DuckDBPyRelation:
        can_scan_sql = (
            f"SELECT {_BUILTIN}.current_setting('python_enable_replacements') "
            f"AND {_BUILTIN}.current_setting('enable_external_access')"
        )
        [(can_scan,)] = _run_sql(self.session, can_scan_sql).fetchall()
        relation = self._scan_table(table) if can_scan else self._inline_table(table)
        return relation.set_alias("report")

    def _scan_table(self, table: pl.DataFrame) -> DuckDBPyRelation:
        """Read `table` without a copy, by a replacement scan under a name that no table has."""
        name = _generate_unique_name()
        # A replacement scan looks the name up in the calling function's globals.
        run_sql = FunctionType(_run_sql.__code__, globals() | {name: table.to_arrow()})
        relation: DuckDBPyRelation = run_sql(self.session, f"SELECT * FROM {name}")
        return relation

    def _inline_table(self, table: pl.DataFrame) -> DuckDBPyRelation:
        """Write `table` as SQL literals, for a connection that may not scan Python objects."""
        with duckdb.connect(config={"threads": 1}) as scratch:  # One thread keeps the row order.
            source = scratch.from_arrow(table.to_arrow())
            lists = [f"CAST(list(#{index + 1}) AS VARCHAR)" for index in range(table.width)]
            [texts] = source.aggregate(", ".join(lists)).fetchall()
            dtypes = list(map(str, source.types))
        columns = [
            f"{_BUILTIN}.unnest(CAST({duckdb.ConstantExpression(text)} AS {dtype}[])) "
            f"AS {_quote_identifier(name)}"
            for name, text, dtype in zip(table.columns, texts, dtypes, strict=True)
        ]
        return _run_sql(self.session, f"SELECT {', '.join(columns)}")


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _build_column_references(frame: DuckDBPyRelation) -> list[str]:
    """Refer to each column by name, so that a view stays valid if its table's columns move.

    SQL cannot distinguish names that differ only in case. Only a query has such names, not a
    table, so their positions are fixed.
    """
    counts = Counter(name.lower() for name in frame.columns)
    return [
        _quote_identifier(name) if counts[name.lower()] == 1 else f"#{position}"
        for position, name in enumerate(frame.columns, 1)
    ]


class DuckDBBackend(SqlTextBackend[DuckDBPyRelation]):
    name = "DuckDB"
    dialect = _DuckDBDialect()

    @cached_property
    def _relation(self) -> Relation:
        reads_parquet = "parquet" in self._native_frame.explain().casefold()
        columns = []
        for reference, name, dtype in zip(
            _build_column_references(self._native_frame),
            self._aliases.values(),
            self._native_frame.types,
            strict=True,
        ):
            column = reference
            if dtype.id == "varchar":
                # Keys are compared by value, whatever the setting `default_collation`.
                column = f'{column} COLLATE "binary"'
            elif reads_parquet and dtype.id in ("float", "double"):
                # Parquet statistics omit NaN, so the optimizer would conclude that there is none.
                column = f"TRY({column})"
            columns.append(f"{column} AS {name}")
        return to_relation(self._select_sql(self._native_frame, columns))

    @cached_property
    def _redefined_functions(self) -> set[str]:
        return _find_redefined_functions(self._native_frame)

    def _validate_native_query(self, frame: DuckDBPyRelation) -> None:
        for name in sorted(self._redefined_functions):
            if re.search(rf'(?<![\w.])"?{name}"?\(', frame.sql_query()):
                raise ValueError(
                    f"the DuckDB connection redefines the built-in function {name}(), which this "
                    f"query calls; rename or drop the macro {name!r}"
                )

    @property
    def result_converter(self) -> ResultConverter:
        # Unlike a SELECT, the result of EXPLAIN holds no reference to the input relation.
        return _DuckDBConverter(_run_sql(self._native_frame, "EXPLAIN SELECT 1"))

    def _rename_columns(self, frame: DuckDBPyRelation, names: Sequence[str]) -> DuckDBPyRelation:
        columns = [
            f"{reference} AS {_quote_identifier(name)}"
            for reference, name in zip(_build_column_references(frame), names, strict=True)
        ]
        return self._select_sql(frame, columns)

    def _select_sql(self, frame: DuckDBPyRelation, expressions: Sequence[str]) -> DuckDBPyRelation:
        return frame.project(", ".join(expressions))

    def _sample(
        self, frame: DuckDBPyRelation, sample_size: int, total_rows: int
    ) -> DuckDBPyRelation:
        numbered = frame.project("*, row_number() OVER () AS row_index")
        return numbered.filter(f"{_BUILTIN}.hash(row_index) % {total_rows} < {sample_size}")

    def _build_time_number_sql(self, column: str, unit: TimeUnit, column_type: ColumnType) -> str:
        if unit == "instant" and column_type.is_categorical:
            return f"{_BUILTIN}.enum_code({column})"
        if _has_nanosecond_unit(column_type):
            # A cast would round, and could move a time into the next period.
            whole = f"{_BUILTIN}.epoch_ns({column}) - {_build_nanoseconds_sql(column)}"
            column = f"{_BUILTIN}.make_timestamp(({whole}) // 1000)"
        if unit == "instant" and column_type.kind is not DTypeKind.STRING:
            return f"{_BUILTIN}.epoch_us({column})"
        if column_type.kind is DTypeKind.DATETIME_TZ:
            # A CAST would fail under the setting `disable_timestamptz_casts`.
            local_time = f"{_BUILTIN}.timezone({_BUILTIN}.current_setting('TimeZone'), {column})"
        else:
            local_time = f"CAST({column} AS TIMESTAMP)"
        match unit:
            case "instant":
                return (
                    f"CASE WHEN {_BUILTIN}.regexp_matches({column}, '{UTC_OFFSET_PATTERN}') "
                    f"THEN {_BUILTIN}.epoch_us(CAST({column} AS TIMESTAMPTZ)) "
                    f"ELSE {_BUILTIN}.epoch_us({local_time}) END"
                )
            case "hour":
                return f"{_BUILTIN}.floor({_BUILTIN}.epoch({local_time}) / 3600)"
            case "day":
                return f"{_BUILTIN}.floor({_BUILTIN}.epoch({local_time}) / 86400)"
            case "month":
                years = f"{_BUILTIN}.year({local_time}) - 1970"
                return f"({years}) * 12 + {_BUILTIN}.month({local_time}) - 1"

    def _build_microsecond_fraction_sql(self, column: str, column_type: ColumnType) -> str | None:
        if _has_nanosecond_unit(column_type):
            return f"CAST({_build_nanoseconds_sql(column)} AS SMALLINT) * 0.001"
        if column_type.kind is not DTypeKind.STRING or column_type.is_categorical:
            return None
        digits = f"{_BUILTIN}.regexp_extract({column}, '{NANOSECONDS_PATTERN}', 1)"
        return f"CAST('0.' || {digits} || '0' AS DECIMAL(4, 4))"

    def _build_epoch_offset_sql(self, count: str, unit: EpochUnit) -> str:
        if unit == "instant":
            return f"{_BUILTIN}.make_timestamptz({count})"
        timestamp = f"TIMESTAMP '1970-01-01' + {_BUILTIN}.to_{unit}s({count})"
        return timestamp if unit in ("hour", "minute") else f"CAST({timestamp} AS DATE)"


def _has_nanosecond_unit(column_type: ColumnType) -> bool:
    is_naive = column_type.kind is DTypeKind.DATETIME
    return is_naive and getattr(column_type.dtype, "time_unit", None) == "ns"


def _build_nanoseconds_sql(column: str) -> str:
    """Return SQL for the nanoseconds past the microsecond: 0 to 999, also before 1970."""
    return f"({_BUILTIN}.epoch_ns({column}) % 1000 + 1000) % 1000"
