"""The backend for a Spark DataFrame."""

from collections.abc import Sequence

import polars as pl
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import expr

from frame_metrics.backends.base import ResultConverter
from frame_metrics.backends.sql.backend import SessionConverter
from frame_metrics.backends.sql.text_backend import NANOSECONDS_PATTERN, EpochUnit, SqlTextBackend
from frame_metrics.engines.expression.sql_dialect import Relation, SqlDialect, to_relation
from frame_metrics.formula.roles import TimeUnit
from frame_metrics.planning.column_types import ColumnType, DTypeKind
from frame_metrics.planning.times import UTC_OFFSET_PATTERN


class _SparkDialect(SqlDialect):
    def _join_on_condition(
        self, left: Relation, right: Relation, condition: str, how: str
    ) -> Relation:
        return to_relation(left.to_native().join(right.to_native(), expr(condition), how))


class _SparkConverter(SessionConverter[SparkSession]):
    def convert_table(self, table: pl.DataFrame) -> DataFrame:
        return self.session.createDataFrame(table.to_arrow(compat_level=pl.CompatLevel.oldest()))


class SparkBackend(SqlTextBackend[DataFrame]):
    name = "Spark"
    dialect = _SparkDialect()

    @property
    def result_converter(self) -> ResultConverter:
        return _SparkConverter(self._native_frame.sparkSession)

    def _rename_columns(self, frame: DataFrame, names: Sequence[str]) -> DataFrame:
        return frame.toDF(*names)

    def _select_sql(self, frame: DataFrame, expressions: Sequence[str]) -> DataFrame:
        return frame.selectExpr(*expressions)

    def _sample(self, frame: DataFrame, sample_size: int, total_rows: int) -> DataFrame:
        return frame.sample(fraction=sample_size / total_rows, seed=0)

    def _build_time_number_sql(self, column: str, unit: TimeUnit, column_type: ColumnType) -> str:
        if column_type.kind is DTypeKind.DURATION:
            return f"unix_micros(timestamp_micros(0) + {column})"
        local_time = f"CAST({column} AS TIMESTAMP_NTZ)"
        day = f"unix_date(CAST({local_time} AS DATE))"
        match unit:
            case "hour":
                return f"{day} * 24 + hour({local_time})"
            case "day":
                return day
            case "month":
                return f"(year({local_time}) - 1970) * 12 + month({local_time}) - 1"
        if column_type.kind is DTypeKind.DATETIME_TZ:
            return f"unix_micros({column})"
        naive_instant = f"timestampdiff(MICROSECOND, TIMESTAMP_NTZ '1970-01-01', {local_time})"
        if column_type.kind is not DTypeKind.STRING:
            return naive_instant
        utc_instant = f"unix_micros(CAST({column} AS TIMESTAMP))"
        return f"if({column} RLIKE '{UTC_OFFSET_PATTERN}', {utc_instant}, {naive_instant})"

    def _build_microsecond_fraction_sql(self, column: str, column_type: ColumnType) -> str | None:
        if column_type.kind is not DTypeKind.STRING:
            return None
        digits = f"regexp_extract({column}, '{NANOSECONDS_PATTERN}', 1)"
        return f"CAST(concat('0.', {digits}, '0') AS DECIMAL(4, 4))"

    def _build_epoch_offset_sql(self, count: str, unit: EpochUnit) -> str:
        if unit == "instant":
            return f"timestamp_micros({count})"
        timestamp = f"timestampadd({unit}, {count}, TIMESTAMP_NTZ '1970-01-01')"
        return timestamp if unit in ("hour", "minute") else f"CAST({timestamp} AS DATE)"
