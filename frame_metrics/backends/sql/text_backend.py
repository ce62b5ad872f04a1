"""The base of the SQL backends that write times and decoded keys as SQL text."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

from frame_metrics.backends.sql.backend import ExactInstant, NativeFrame, SqlBackend
from frame_metrics.backends.time_conversion import INTEGER_SPLIT_MODULUS
from frame_metrics.engines.expression.sql_dialect import Relation, to_relation
from frame_metrics.formula.roles import TimeColumn, TimeRemainder, TimeUnit
from frame_metrics.planning.clocks import OffsetClock, format_utc_offset
from frame_metrics.planning.column_names import MISSING_CODE, ComputedKey
from frame_metrics.planning.column_types import NUMBER_KINDS, ColumnType, DTypeKind
from frame_metrics.planning.computed_keys import PeriodKey
from frame_metrics.planning.times import MINUTES_PER_HOUR

_NAN_SQL = "CAST('NaN' AS DOUBLE)"
# Group 1 has the digits of a time string that follow the microseconds.
NANOSECONDS_PATTERN = "[.][0-9]{6}([0-9]{1,3})"

type EpochUnit = TimeUnit | Literal["minute"]


class SqlTextBackend[Native: NativeFrame](SqlBackend[Native]):
    """For an engine whose frames accept expressions in its own SQL."""

    @abstractmethod
    def _select_sql(self, frame: Native, expressions: Sequence[str]) -> Native:
        """Select expressions that are written in SQL."""

    @abstractmethod
    def _build_time_number_sql(self, column: str, unit: TimeUnit, column_type: ColumnType) -> str:
        """Return SQL for a column of times, dates or text as a count of `unit` since the epoch."""

    @abstractmethod
    def _build_epoch_offset_sql(self, count: str, unit: EpochUnit) -> str:
        """Return SQL for the time `count` units after the epoch.

        It is a date for days and months, a timestamp for hours and minutes, and a timestamp with
        a time zone for the microseconds of an "instant".
        """

    def _build_microsecond_fraction_sql(self, column: str, column_type: ColumnType) -> str | None:
        """Return SQL for the decimal fraction that an "instant" omits, if the type has one."""
        return None

    def _append_time_columns(self, time_columns: Mapping[str, TimeColumn]) -> Relation:
        expressions = [
            f"{self._build_time_column_sql(time_column)} AS {alias}"
            for alias, time_column in time_columns.items()
        ]
        return to_relation(self._select_sql(self._relation.to_native(), ["*", *expressions]))

    def _has_time_remainder(self, name: Hashable) -> bool:
        sql = self._build_time_remainder_sql(self._get_alias(name), self.get_column_type(name))
        return sql is not None

    def _build_time_column_sql(self, time_column: TimeColumn) -> str:
        column = self._get_alias(time_column.column)
        column_type = self.get_column_type(time_column.column)
        if isinstance(time_column, TimeRemainder):
            return self._build_time_remainder_sql(column, column_type) or "0"
        if column_type.kind in NUMBER_KINDS:
            return column
        if column_type.kind is DTypeKind.STRING:
            column = _build_null_if_sql(column, "''")  # Empty text is a missing time.
        sql = self._build_time_number_sql(column, time_column.unit, column_type)
        if isinstance(time_column, ExactInstant) and (
            fraction := self._build_microsecond_fraction_sql(column, column_type)
        ):
            return f"{sql} + {fraction}"
        return sql

    def _build_time_remainder_sql(self, column: str, column_type: ColumnType) -> str | None:
        if column_type.kind is not DTypeKind.INTEGER:
            return self._build_microsecond_fraction_sql(column, column_type)
        low_bits = f"({column} % {INTEGER_SPLIT_MODULUS})"
        return f"CAST({column} - {low_bits} AS DOUBLE) - CAST({column} AS DOUBLE) + {low_bits}"

    def _select_result(
        self,
        rows: Relation,
        key_aliases: Mapping[Hashable, str],
        unchanged: Sequence[str],
        values: Sequence[str],
    ) -> Native:
        selection = [self._build_key_sql(key, alias) for key, alias in key_aliases.items()]
        selection += unchanged
        selection += [f"{_build_null_if_sql(alias, _NAN_SQL)} AS {alias}" for alias in values]
        return self._select_sql(rows.to_native(), selection)

    def _build_key_sql(self, key: Hashable, alias: str) -> str:
        """Return SQL that selects a key, with a computed key's codes decoded."""
        if not isinstance(key, ComputedKey):
            return alias
        sql = _build_null_if_sql(alias, str(MISSING_CODE))
        if key.categories is not None:
            # A bin's label consists of numbers and brackets, so it needs no escaping.
            cases = (f"WHEN {code} THEN '{label}'" for code, label in enumerate(key.categories))
            sql = f"CASE {sql} {' '.join(cases)} END"
        elif isinstance(key, PeriodKey):
            sql = self._build_period_start_sql(key, sql)
        return f"{sql} AS {alias}"

    def _build_period_start_sql(self, key: PeriodKey, number: str) -> str:
        """Return SQL for the start of the period `number`, with the type of `PeriodKey.decode`."""
        period = key.period
        if key.clock is None:
            count = f"CAST({number} * {period.length} - {period.offset} AS INTEGER)"
            return self._build_epoch_offset_sql(count, period.unit)
        minutes = f"({number} * {period.length * MINUTES_PER_HOUR} - {period.phase})"
        if not isinstance(key.clock, OffsetClock):
            return self._build_epoch_offset_sql(f"{minutes} * 60000000", "instant")

        def build_text_sql(offset: int) -> str:
            count = f"CAST({minutes} + ({offset}) AS INTEGER)"
            local_time = self._build_epoch_offset_sql(count, "minute")
            return f"CAST({local_time} AS STRING) || '{format_utc_offset(offset)}'"

        *earlier_texts, last_text = map(build_text_sql, key.clock.offsets)
        cases = [
            f"WHEN {minutes} < {transition} THEN {text}"
            for transition, text in zip(key.clock.transitions, earlier_texts, strict=True)
        ]
        return f"CASE {' '.join(cases)} ELSE {last_text} END" if cases else last_text


def _build_null_if_sql(column: str, value: str) -> str:
    """Return NULLIF as a CASE expression, which a user's macro cannot redefine."""
    return f"CASE WHEN {column} <> {value} THEN {column} END"
