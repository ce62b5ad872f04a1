"""The base of the SQL backends, which compile an aggregation to one query through Narwhals."""

import copy
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Protocol, Self

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from frame_metrics.backends.base import (
    NO_LIMIT,
    Backend,
    ResultConverter,
    RowValidator,
    validate_segment_count,
)
from frame_metrics.backends.frame import Frame, Keys
from frame_metrics.backends.layout import ResultLayout
from frame_metrics.backends.memory.forecasts import reduce_forecasts
from frame_metrics.backends.polars.adapter import POLARS
from frame_metrics.backends.repeatability import Checksum, ReadingVerifier
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.sql import forecasts
from frame_metrics.backends.state import SegmentState
from frame_metrics.engines import Array
from frame_metrics.engines.expression.lowering import lower_row_expression
from frame_metrics.engines.expression.sql_dialect import (
    Relation,
    SqlDialect,
    find_unsupported_operations,
    to_relation,
)
from frame_metrics.engines.expression.sql_query import SqlQuery, build_checksum
from frame_metrics.engines.state import AggregateState, Comoment
from frame_metrics.errors import (
    UnknownColumnError,
    build_non_numeric_error,
    format_unknown_name,
    require_distinct,
)
from frame_metrics.formula.graph import ONE, Formula, make_node, where
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import (
    TimeColumn,
    TimeRemainder,
    find_column_names,
    make_column_node,
)
from frame_metrics.planning.aggregation import Aggregation
from frame_metrics.planning.column_names import TimeTextName, get_label
from frame_metrics.planning.column_types import ColumnType
from frame_metrics.planning.forecasts import ForecastReduction
from frame_metrics.planning.outputs import Outputs
from frame_metrics.planning.pivot import AMBIGUOUS_PAIRING_COLUMN, ModelPivot


class ExactInstant(TimeColumn):
    """An instant that keeps its fraction of a microsecond, for sorting and comparing times."""


class NativeFrame(Protocol):
    @property
    def columns(self) -> Sequence[str]: ...


class SessionConverter[Session](ResultConverter):
    """Converts a table in the user's session. Once pickled, it returns the Polars table instead."""

    def __init__(self, session: Session) -> None:
        super().__init__(POLARS)
        self.session = session

    def __reduce__(self) -> tuple[type[ResultConverter], tuple[object]]:
        return ResultConverter, (self.adapter,)


class SqlBackend[Native: NativeFrame](Backend):
    """Builds queries on `_relation`, whose columns have generated aliases that need no quoting.

    A subclass sets `name` and `dialect`, and implements the abstract methods for its engine.
    """

    dialect: SqlDialect
    has_row_order = False
    validates_utc_offsets = False

    def __init__(self, frame: Native) -> None:
        require_distinct([*frame.columns], "the frame has more than one column named {}")
        self._native_frame = frame
        self._aliases: dict[Hashable, str] = {
            name: f"in{index}" for index, name in enumerate(frame.columns)
        }
        # Shared with the derived backends, so that it sees every query of one call.
        self._verifier = ReadingVerifier(self.name)

    # Engine-specific operations

    @abstractmethod
    def _rename_columns(self, frame: Native, names: Sequence[str]) -> Native:
        """Rename all columns by position. `names` may contain any character."""

    @abstractmethod
    def _sample(self, frame: Native, sample_size: int, total_rows: int) -> Native:
        """Select a reproducible Bernoulli sample. Further columns may be added."""

    @abstractmethod
    def _append_time_columns(self, time_columns: Mapping[str, TimeColumn]) -> Relation:
        """Return `_relation` with a numeric column for each of `time_columns`, by alias."""

    @abstractmethod
    def _has_time_remainder(self, name: Hashable) -> bool:
        """Return whether the type of a time column is more precise than its float64 instant."""

    @abstractmethod
    def _select_result(
        self,
        rows: Relation,
        key_aliases: Mapping[Hashable, str],
        unchanged: Sequence[str],
        values: Sequence[str],
    ) -> Native:
        """Select the decoded keys, the `unchanged` columns, and `values` with null for NaN."""

    def _validate_native_query(self, frame: Native) -> None:
        """Raise if the engine would not run a finished query as it is meant."""

    @cached_property
    def _relation(self) -> Relation:
        """Built on first use, because each step of a query costs about a millisecond."""
        return to_relation(self._rename_columns(self._native_frame, list(self._aliases.values())))

    @cached_property
    def _schema(self) -> Mapping[str, nw.dtypes.DType]:
        return self._relation.collect_schema()

    # Schema

    def has_column(self, name: Hashable) -> bool:
        return isinstance(name, Hashable) and name in self._aliases

    def get_column_type(self, name: Hashable) -> ColumnType:
        return ColumnType.from_dtype(self._schema[self._get_alias(name)])

    def find_unsupported_operations(self, formula: Formula) -> set[Op]:
        return find_unsupported_operations(formula)

    def _get_alias(self, name: Hashable) -> str:
        if not self.has_column(name):
            raise UnknownColumnError(format_unknown_name("column", name, self._aliases))
        return self._aliases[name]

    def _select_numeric(self, name: Hashable) -> nw.Expr:
        column_type = self.get_column_type(name)
        if not column_type.is_numeric:
            raise build_non_numeric_error(name, column_type.dtype)
        return nw.col(self._get_alias(name)).cast(nw.Float64)

    def _select_key(self, name: Hashable) -> nw.Expr:
        """Select a column to group by, with NaN as null and -0.0 as 0.0."""
        alias = self._get_alias(name)
        key = nw.col(alias)
        if not self._schema[alias].is_float():
            return key
        return nw.when(key == 0).then(key.abs()).otherwise(key.fill_nan(None))

    def _lower_row_expression(self, expression: Formula) -> nw.Expr:
        inputs = {
            make_column_node(name): self._select_numeric(name)
            for name in find_column_names([expression])
        }
        return lower_row_expression(self.dialect, expression, inputs)

    # Derived backends

    def wrap_frame(self, frame: object) -> Self:
        if not isinstance(frame, type(self._native_frame)):
            raise TypeError(f"train must be a {self.name} frame too, not {type(frame).__name__}")
        return type(self)(frame)

    def with_computed_keys(self, keys: Mapping[Hashable, Formula]) -> Self:
        if not keys:
            return self
        backend = self._with_time_columns(find_column_names(keys.values()))
        columns = {
            f"in{index}": backend._lower_computed_key(name, expression)
            for index, (name, expression) in enumerate(keys.items(), len(backend._schema))
        }
        return backend._with_appended_columns(backend._relation.with_columns(**columns), keys)

    def _lower_computed_key(self, name: Hashable, expression: Formula) -> nw.Expr:
        if isinstance(name, TimeTextName):
            text = nw.col(self._get_alias(name.label))
            return nw.when(text.cast(nw.String) != "").then(text)
        return self._lower_row_expression(expression).cast(nw.Int64)

    def _with_time_columns(self, names: Iterable[Hashable]) -> Self:
        """Add a numeric column for each `TimeColumn` among `names`."""
        time_columns = list(dict.fromkeys(name for name in names if isinstance(name, TimeColumn)))
        if not time_columns:
            return self
        relation = self._append_time_columns(
            {f"in{index}": name for index, name in enumerate(time_columns, len(self._schema))}
        )
        return self._with_appended_columns(relation, time_columns)

    def _with_appended_columns(self, relation: Relation, names: Iterable[Hashable]) -> Self:
        """Return this backend on `relation`, which has one further column for each of `names`."""
        backend = copy.copy(self)
        backend._relation = relation
        backend._schema = relation.collect_schema()
        new_aliases = list(backend._schema)[len(self._schema) :]
        backend._aliases = self._aliases | dict(zip(names, new_aliases, strict=True))
        return backend

    def pivot_models(self, pivot: ModelPivot) -> Self:
        model = self._get_alias(pivot.model_column)
        shared = {
            f"k{index}": self._select_key(name) for index, name in enumerate(pivot.shared_columns)
        }
        values = {
            f"o{index}": nw.when(nw.col(model) == source.model).then(
                nw.col(self._get_alias(source.column))
            )
            for index, source in enumerate(pivot.wide_columns.values())
        }
        occurrence = nw.col("one").cum_sum().over(*shared, model, order_by="one")
        is_ambiguous = (nw.len().over(*shared) > 1).cast(nw.Int32)
        wide = (
            self._relation.with_columns(**shared, one=nw.lit(1))
            .with_columns(occurrence=occurrence)
            .with_columns(**values)
            .group_by(*shared, "occurrence")
            .agg(nw.col(*values).max())
            .select(*shared, *values, is_ambiguous=is_ambiguous)
        )
        names = [*map(str, pivot.shared_columns), *pivot.wide_columns, AMBIGUOUS_PAIRING_COLUMN]
        return self.wrap_frame(self._rename_columns(wide.to_native(), names))

    def _pivot_quantiles(self, reduction: ForecastReduction) -> Self:
        aliases = {name: f"k{index}" for index, name in enumerate(reduction.input_columns)}
        selection = {alias: self._select_key(name) for name, alias in aliases.items()}
        for name in reduction.value_columns:
            self._select_numeric(name)  # Raises for a column that is not numeric.
        is_numeric = self.get_column_type(reduction.id_column).is_numeric
        level_index = forecasts.build_level_index(
            reduction,
            nw.col(aliases[reduction.id_column]).cast(nw.Float64 if is_numeric else nw.String),
            [nw.col(aliases[name]) for name in reduction.value_columns],
        )
        rows = self._relation.select(**selection).with_columns(
            level_index.alias(forecasts.LEVEL_INDEX)
        )
        unit = [aliases[name] for name in reduction.unit]
        shared = [aliases[name] for name in reduction.shared_columns]

        invalid = self.dialect.sort(forecasts.find_invalid_forecasts(rows, unit, shared), unit)
        if len(self._fetch_table(invalid.head(1))):
            # The in-memory reduction of that forecast's rows raises the error that describes it.
            table = self._fetch_table(self.dialect.join(rows, invalid.head(1), unit, "inner"))
            columns = {name: table[alias] for name, alias in aliases.items()}
            reduce_forecasts(Frame.from_columns(POLARS, columns), reduction)

        wide = forecasts.pivot_quantiles(rows, reduction, shared, aliases)
        names = list(map(str, reduction.output_columns))
        return self.wrap_frame(self._rename_columns(wide.to_native(), names))

    # Aggregation

    def aggregate(self, aggregation: Aggregation, max_segments: float = NO_LIMIT) -> ScoreTable:
        checksums = self._build_checksums(aggregation)
        relation, key_aliases, by_model, sums = self._build_scores(aggregation, checksums.values())
        expressions = [*(expression for outputs in by_model for expression in outputs), *sums]
        keys, arrays = self._fetch_segments(relation, key_aliases, expressions, max_segments)
        self._verify_checksums(checksums, arrays[-len(checksums) :])
        remaining = iter(arrays)
        return ScoreTable(keys, [outputs.with_items(remaining) for outputs in by_model])

    def aggregate_state(
        self, aggregation: Aggregation, max_segments: float = NO_LIMIT
    ) -> SegmentState:
        plans = aggregation.plans
        components = {
            reduction: _get_state_components(reduction)
            for plan in plans
            for reduction in plan.passes[0]
        }
        checksums = self._build_checksums(aggregation)
        formulas = list(dict.fromkeys(part for parts in components.values() for part in parts))
        formulas += checksums.values()
        sql_query = self._build_sql_query(aggregation)
        relation, expressions = sql_query.aggregate_formulas(formulas)
        key_aliases = dict(zip(aggregation.finest_keys, sql_query.keys, strict=True))
        keys, arrays = self._fetch_segments(relation, key_aliases, expressions, max_segments)
        self._verify_checksums(checksums, arrays[-len(checksums) :])
        values = dict(zip(formulas, arrays, strict=True))
        state: AggregateState = {}
        for reduction, parts in components.items():
            if reduction.op is Op.COMOMENT:
                state[reduction] = Comoment(*(values[part] for part in parts))
            else:
                state[reduction] = values[reduction]
        return SegmentState.from_bound_states(keys, plans, [state] * len(plans))

    def _build_checksums(self, aggregation: Aggregation) -> dict[str | None, Formula]:
        """Return the row count, under None, and a sum for each numeric input column."""
        checksums: dict[str | None, Formula] = {None: make_node(Op.COUNT, ONE)}
        for name in aggregation.numeric_columns:
            # A derived name is left out: it can stand for another expression in each backend.
            if isinstance(name, str):
                checksums[name] = build_checksum(make_column_node(name))
        return checksums

    def _verify_checksums(self, names: Iterable[str | None], sums: Array) -> None:
        """Compare `sums`, indexed [checksum, segment], with those of the call's earlier queries."""
        checksums: dict[Hashable, Checksum] = {}
        for name, total in zip(names, np.nansum(sums, axis=1).tolist(), strict=True):
            epsilon = 0 if name is None else self.get_column_type(name).epsilon
            checksums[name] = Checksum.from_sum(total, magnitude=total, epsilon=epsilon)
        self._verifier.verify_checksums(checksums)

    def _build_sql_query(self, aggregation: Aggregation) -> SqlQuery:
        """Return the query on the rows and the training data, grouped by the finest keys."""
        key_names = aggregation.finest_keys
        if aggregation.is_ordered:
            key_names = list(dict.fromkeys([*key_names, *aggregation.timeline_keys]))
        key_aliases = {name: f"k{index}" for index, name in enumerate(key_names)}
        series_aliases = {
            name: key_aliases[name] for name in aggregation.series_keys if name in key_aliases
        }
        order_by = aggregation.order_by if aggregation.is_ordered else None
        cutoff = aggregation.cutoff if aggregation.is_ordered else None

        # With the remainders, the training data may end just before the first scored time.
        training_columns = aggregation.training_value_columns
        remainders = []
        if TimeColumn(order_by, "instant") in training_columns and cutoff is None:
            remainders = self._find_time_remainders(order_by)

        columns = list(dict.fromkeys([*aggregation.numeric_columns, *remainders]))
        sql_query = self._select_inputs(columns, key_aliases, order_by, cutoff)
        sql_query.keys = [key_aliases[name] for name in aggregation.finest_keys]
        sql_query.series = list(series_aliases.values())
        if sql_query.cutoff is not None:
            sql_query.series = [*sql_query.series, sql_query.cutoff]
        if self.training_data is not None and training_columns:
            training_columns = list(dict.fromkeys([*training_columns, *remainders]))
            sql_query.train = self.training_data._select_inputs(
                training_columns, series_aliases, order_by, None
            )
            sql_query.train.series = list(series_aliases.values())
        return sql_query

    def _find_time_remainders(self, name: Hashable) -> list[Hashable]:
        """Return the remainder of a time column, unless its type makes that zero."""
        return [TimeRemainder(name, "instant")] if self._has_time_remainder(name) else []

    def _select_inputs(
        self,
        numeric_columns: Sequence[Hashable],
        key_aliases: Mapping[Hashable, str],
        order_by: Hashable | None,
        cutoff: Hashable | None,
    ) -> SqlQuery:
        """Return an ungrouped query on numeric columns, keys and times."""
        time_columns = {
            alias: ExactInstant(name, "instant")
            for alias, name in (("time", order_by), ("cutoff", cutoff))
            if name is not None
        }
        backend = self._with_time_columns([*numeric_columns, *time_columns.values()])
        inputs = {make_column_node(name): f"c{index}" for index, name in enumerate(numeric_columns)}
        selection = {alias: backend._select_numeric(node.value) for node, alias in inputs.items()}
        selection |= {alias: backend._select_key(name) for name, alias in key_aliases.items()}
        selection |= {alias: backend._select_key(name) for alias, name in time_columns.items()}
        return SqlQuery(
            self.dialect,
            backend._relation.select(**selection),
            inputs,
            keys=[],
            time=None if order_by is None else "time",
            cutoff=None if cutoff is None else "cutoff",
        )

    def _build_scores(
        self, aggregation: Aggregation, checksums: Iterable[Formula] = ()
    ) -> tuple[Relation, dict[Hashable, str], list[Outputs[nw.Expr]], list[nw.Expr]]:
        """Return a relation of segments, its key aliases, each model's outputs, and `checksums`."""
        sql_query = self._build_sql_query(aggregation)
        aliases = sql_query.keys[: len(aggregation.keys)]
        plans = aggregation.plans
        formulas = [formula for plan in plans for formula in plan.outputs]
        relation, values = sql_query.aggregate_formulas([*formulas, *checksums])
        if aggregation.averaging_plan is not None:
            # The averaging plan reads one model's outputs as columns named 0, 1, ...
            output_count = len(aggregation.role_plan.outputs)
            plans = [
                aggregation.averaging_plan.with_inputs(
                    {
                        make_column_node(index): make_column_node(offset + index)
                        for index in range(output_count)
                    }
                )
                for offset in range(0, len(formulas), output_count)
            ]
            group_values = {
                f"m{index}": self.dialect.null_to_nan(value) for index, value in enumerate(values)
            }
            inputs = {make_column_node(index): alias for index, alias in enumerate(group_values)}
            groups = relation.select(*sql_query.keys, **group_values)
            sums = [make_node(Op.SUM, node, node > 0) for node in list(inputs)[len(formulas) :]]
            relation, values = SqlQuery(self.dialect, groups, inputs, aliases).aggregate_formulas(
                [*(formula for plan in plans for formula in plan.outputs), *sums]
            )
        remaining = iter(values)
        by_model = [plan.named_outputs.with_items(remaining) for plan in plans]
        return relation, dict(zip(aggregation.keys, aliases, strict=True)), by_model, [*remaining]

    def _fetch_segments(
        self,
        relation: Relation,
        key_aliases: Mapping[Hashable, str],
        expressions: Sequence[nw.Expr],
        max_segments: float,
    ) -> tuple[Keys, Array]:
        """Return the sorted keys, and an array that is indexed [expression, segment]."""
        values = {
            f"o{index}": expression.cast(nw.Float64) for index, expression in enumerate(expressions)
        }
        relation = relation.select(*key_aliases.values(), **values)
        if max_segments != NO_LIMIT:
            relation = relation.head(int(max_segments) + 1)
        table = self._fetch_table(relation)
        validate_segment_count(len(table), max_segments)
        if key_aliases:
            table = table.sort(key_aliases.values(), nulls_last=True)
        keys = Keys(POLARS, {name: table[alias] for name, alias in key_aliases.items()})
        return keys, table.select(list(values)).to_numpy().T

    def _fetch_table(self, relation: Relation) -> pl.DataFrame:
        self._validate_native_query(relation.to_native())
        table: pl.DataFrame = relation.collect(backend="polars").to_native()
        return table

    # Rows

    def get_first_rows(self, columns: Sequence[Hashable], row_count: int) -> Frame:
        return self._fetch_frame(self._project_columns(columns).head(row_count), columns)

    def sample_rows(self, columns: Sequence[Hashable], sample_size: int, total_rows: int) -> Frame:
        relation = self._project_columns(columns)
        if total_rows > sample_size:
            relation = to_relation(self._sample(relation.to_native(), sample_size, total_rows))
        return self._fetch_frame(relation, columns)

    def get_top_rows(
        self, expression: Formula, columns: Sequence[Hashable], row_count: int
    ) -> Frame:
        relation = self._relation.select(
            *map(self._get_alias, columns), sort_value=self._lower_row_expression(expression)
        )
        top_rows = relation.drop_nulls("sort_value").top_k(row_count, by="sort_value")
        return self._fetch_frame(top_rows, columns)

    def _project_columns(self, columns: Sequence[Hashable]) -> Relation:
        return self._relation.select(*map(self._get_alias, columns))

    def _fetch_frame(self, relation: Relation, columns: Sequence[Hashable]) -> Frame:
        table = self._fetch_table(relation)
        return Frame.from_columns(POLARS, {name: table[self._get_alias(name)] for name in columns})

    # Results

    def compute_result(
        self, aggregation: Aggregation, layout: ResultLayout, validator: RowValidator
    ) -> Native:
        names = [str(name) for name in [*map(get_label, aggregation.keys), *layout.column_names]]
        require_distinct(
            [name.casefold() for name in names],
            "two output columns would be named {}, because SQL ignores letter case; rename one",
        )
        relation, key_aliases, by_model, _ = self._build_scores(aggregation)
        aliases = [f"o{index}" for index in range(len(layout.column_names))]
        layers = layout.build_layers(by_model)
        columns_by_layer = []
        for layer in layers:
            columns = [nw.lit(str(label), nw.String) for label in layer.labels.values()]
            columns += [count.cast(nw.Int64) for count in layer.counts.values()]
            columns += layer.values.values()
            columns_by_layer.append(dict(zip(aliases, columns, strict=True)))
        stacked = self.dialect.stack_layers(relation, list(key_aliases.values()), columns_by_layer)

        first_value = len(aliases) - len(layers[0].values)
        result = self._select_result(
            stacked, key_aliases, aliases[:first_value], aliases[first_value:]
        )
        return self._finish_result(result, names)

    def compute_row_values(self, name: str, expression: Formula, as_condition: bool) -> Native:
        values = self._lower_row_expression(expression)
        relation = self._relation.select(value=values == 1 if as_condition else values)
        return self._finish_result(relation.to_native(), [name])

    def _finish_result(self, frame: Native, names: Sequence[str]) -> Native:
        self._validate_native_query(frame)
        return self._rename_columns(frame, names)


def _get_state_components(reduction: Formula) -> list[Formula]:
    """Return the aggregates that make `reduction` mergeable: for a co-moment, its fields."""
    if reduction.op is not Op.COMOMENT:
        return [reduction]
    weight = reduction.weight
    row_filter = reduction.row_filter
    total_weight = make_node(Op.SUM, weight, row_filter)
    components = [where(total_weight > 0, reduction, 0), total_weight]
    for term in (reduction.term, reduction.other):
        minimum = make_node(Op.MIN, term, row_filter)
        maximum = make_node(Op.MAX, term, row_filter)
        weighted_term = term if weight is ONE else weight * term
        mean = make_node(Op.SUM, weighted_term, row_filter) / total_weight
        # The minimum is the shift. The mean of a constant is exactly the shift.
        components += [minimum, where(maximum > minimum, mean - minimum, 0)]
    return components
