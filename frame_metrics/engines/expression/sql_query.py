"""Compiles formulas to one SQL query: windows, a join for each earlier pass, and a group-by.

Every column has an internal name, so no engine has to parse one of the caller's.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import narwhals.stable.v2 as nw

from frame_metrics.engines.expression.lowering import Lowering
from frame_metrics.engines.expression.rewrites.null_masks import (
    NULLABLE,
    apply_null_masks,
    reuse_masks_for_counts,
)
from frame_metrics.engines.expression.rewrites.primitives import rewrite_primitives
from frame_metrics.engines.expression.sql_dialect import Relation, SqlDialect
from frame_metrics.engines.expression.staging import plan_stages, validate_stage_count
from frame_metrics.engines.program import is_row_input
from frame_metrics.formula.graph import (
    ONE,
    UNDEFINED,
    Formula,
    make_node,
    rewrite_nodes,
    walk_nodes,
    where,
)
from frame_metrics.formula.operations import COMPARISONS, REDUCTIONS, TRAIN_WINDOWS, WINDOWS, Op
from frame_metrics.formula.roles import TimeColumn, make_remainder_node
from frame_metrics.planning.plan import find_reductions, schedule_passes
from frame_metrics.planning.semantics import to_series_aggregate

# Each stage is a projection, and building the query takes time quadratic in their number.
MAX_STAGES = 200
# Each pass joins the query with an aggregate of itself, which doubles the size of the query. The
# confidence interval of a built-in metric needs up to 6.
MAX_PASSES = 10
# The translation of an operation can repeat its arguments, so larger expressions are staged.
_MAX_INLINE_SIZE = 5
# The checksums of two scans of the same rows differ only by the rounding error of their order.
_CHECKSUM_TOLERANCE = 1e-9
# A checksum omits larger magnitudes, which would hide every other value or overflow.
_MAX_CHECKSUM_TERM = 1e19


def _should_stage(use_count: int, size: int) -> bool:
    # SQL engines do not eliminate common subexpressions inside CASE.
    return (use_count > 1 and size > 0) or size > _MAX_INLINE_SIZE


def _get_size(node: Formula) -> int:
    """Return the size that `node` adds to an expression; a division of a quotient is staged.

    The translation of a division repeats its numerator, so a chain of them doubles at each step.
    A comparison of columns and constants is cheaper to repeat than to stage.
    """
    if node.op in COMPARISONS and node.value == NULLABLE:
        return 0
    return _MAX_INLINE_SIZE if node.op is Op.DIV and node.left.op is Op.DIV else 1


def build_checksum(column: Formula) -> Formula:
    """Return the reduction that sums the magnitudes of `column`, which is always finite."""
    magnitude = abs(column)
    return make_node(Op.SUM, magnitude, magnitude < _MAX_CHECKSUM_TERM)


def _generate_column_names() -> Iterator[str]:
    return (f"t{index}" for index in itertools.count())


@dataclass(eq=False)
class SqlQuery:
    """Builds a query on `frame`, adding a column for each window and nested aggregate.

    Attributes:
        columns: The column of `frame` for each column node.
        keys: The columns that identify a segment.
        series: The columns that identify a series, including `cutoff`.
        time: The column that orders a series.
        cutoff: The column with the last time of the training data that a row's scale may use.
        train: The query on the training data.
        temporary_names: Yields the names of added columns.
    """

    dialect: SqlDialect
    frame: Relation
    columns: Mapping[Formula, str]
    keys: Sequence[str]
    series: Sequence[str] = ()
    time: str | None = None
    cutoff: str | None = None
    train: SqlQuery | None = None
    temporary_names: Iterator[str] = field(default_factory=_generate_column_names)

    def __post_init__(self) -> None:
        inputs = {node: nw.col(name) for node, name in self.columns.items()}
        self._row_lowering = Lowering(self.dialect, inputs)

    def aggregate_formulas(self, formulas: Sequence[Formula]) -> tuple[Relation, list[nw.Expr]]:
        """Return a frame with one row per segment, and an expression on it for each formula.

        Raises:
            ValueError: The formulas exceed `MAX_PASSES` or `MAX_STAGES`.
        """
        _validate_pass_count(formulas)
        if self.train is not None:
            formulas = rewrite_nodes(formulas, self._refine_train_overlap)
        is_single_series = set(self.series) == set(self.keys)
        native = rewrite_primitives(
            tuple(formulas), self.dialect.native_aggregates, is_single_series
        )
        if train_windows := [node for node in walk_nodes(native) if node.op in TRAIN_WINDOWS]:
            self._add_train_windows(train_windows)
        return self._aggregate_native(list(map(self._guard_rescans, native)), self.keys)

    def _refine_train_overlap(self, node: Formula) -> Formula:
        """Decide `time <= last training time` by the remainders, if the two are equal floats."""
        if node.op is not Op.LE or node.right.op is not Op.TRAIN_MAX:
            return node
        time, last_time = node.args
        if last_time.term is not time or not isinstance(time.value, TimeColumn):
            return node
        remainder = make_remainder_node(time.value)
        if self.train is None or remainder not in self.train.columns:
            return node
        row_filter = last_time.row_filter
        is_last = row_filter & (time == make_node(Op.SERIES_MAX, time, row_filter))
        last_remainder = make_node(Op.TRAIN_MAX, remainder, is_last)
        return (time < last_time) | (node & (remainder <= last_remainder))

    def _guard_rescans(self, formula: Formula) -> Formula:
        """Make `formula` undefined if it scans `frame` twice, and the scans return other rows.

        The engine evaluates a source again for each side of a join, so a sample is drawn again.
        """
        scored_nodes = walk_nodes([formula], stop=lambda node: node.op in TRAIN_WINDOWS)
        if not any(map(_needs_self_join, scored_nodes)):
            return formula
        row_checksum = ONE
        for column in self.columns:
            if not isinstance(column.value, TimeColumn):
                magnitude = abs(column)
                row_checksum += where(magnitude < _MAX_CHECKSUM_TERM, magnitude, 0)
        every_row = row_checksum > 0
        checksum = make_node(Op.SUM, row_checksum, every_row)
        # Nested in a reduction, the same node is computed by the earlier scan.
        earlier_checksum = make_node(Op.MAX, checksum, every_row)
        is_equal = abs(checksum - earlier_checksum) <= _CHECKSUM_TOLERANCE * checksum
        return where((checksum > 0) & ~is_equal, UNDEFINED, formula)

    def _aggregate_native(
        self, formulas: Sequence[Formula], keys: Sequence[str]
    ) -> tuple[Relation, list[nw.Expr]]:
        """Like `aggregate_formulas`, for formulas in native operations, grouped by `keys`."""
        formulas = reuse_masks_for_counts(*apply_null_masks(*formulas))
        segments, reduction_columns = self._group_rows(find_reductions(formulas), keys)
        lowering = Lowering(self.dialect, reduction_columns)
        segments = self._add_stages(segments, lowering, formulas, reduction_columns.__contains__)
        return segments, [lowering(formula) for formula in formulas]

    def _group_rows(
        self, reductions: Sequence[Formula], keys: Sequence[str]
    ) -> tuple[Relation, dict[Formula, nw.Expr]]:
        """Return the group-by of one pass, and its column for each reduction."""
        self._add_inputs([arg for reduction in reductions for arg in reduction.args])
        names = {reduction: next(self.temporary_names) for reduction in reductions}
        aggregates = [
            self._row_lowering.lower_reduction(reduction).alias(name)
            for reduction, name in names.items()
        ]
        if keys:
            segments = self.frame.group_by(*keys).agg(*aggregates)
        else:
            segments = self.frame.select(aggregates)
        return segments, {reduction: nw.col(name) for reduction, name in names.items()}

    def _add_inputs(self, terms: Sequence[Formula]) -> None:
        """Add the windows, nested aggregates and staged subexpressions that `terms` read."""
        inputs = [node for node in walk_nodes(terms, stop=is_row_input) if is_row_input(node)]
        available = self._row_lowering.expressions
        for node in inputs:
            if node.op in WINDOWS and node not in available:
                self._add_window(node)
        reductions = find_reductions(node for node in inputs if not node.per_row)
        if pending := [reduction for reduction in reductions if reduction not in available]:
            segments, reduction_columns = self._group_rows(pending, self.keys)
            self.frame = self.dialect.join(self.frame, segments, self.keys)
            available.update(reduction_columns)
        self.frame = self._add_stages(self.frame, self._row_lowering, terms, self._has_column)

    def _has_column(self, node: Formula) -> bool:
        return node in self._row_lowering.staged or node.op in WINDOWS or node.op in REDUCTIONS

    def _add_stages(
        self,
        frame: Relation,
        lowering: Lowering[nw.Expr, str],
        roots: Sequence[Formula],
        is_input: Callable[[Formula], bool],
    ) -> Relation:
        """Add to `frame` a column for each staged subexpression, and make `lowering` read it."""
        stages = plan_stages(roots, _should_stage, is_input=is_input, get_cost=_get_size)
        validate_stage_count(stages, MAX_STAGES, "SQL")
        for stage in stages:
            names = {node: next(self.temporary_names) for node in stage}
            frame = frame.with_columns(lowering(node).alias(name) for node, name in names.items())
            lowering.expressions.update({node: nw.col(name) for node, name in names.items()})
            lowering.staged.update(stage)
        return frame

    def _add_column(self, expression: nw.Expr) -> str:
        """Add `expression` to `frame` and return the name of its column."""
        name = next(self.temporary_names)
        self.frame = self.frame.with_columns(expression.alias(name))
        return name

    def _add_window(self, window: Formula) -> None:
        self._add_inputs(window.args)
        args = [self._add_column(self._row_lowering.lower_row_operand(arg)) for arg in window.args]
        if window.op is Op.TIME_LAG:
            term, ticks = args
            name = self._add_time_lag(term, ticks, window.value)
        else:
            # A window needs a partition key, so a constant column replaces an empty list.
            segment = self.keys or [self._add_column(nw.lit(0))]
            series = self.series or [self._add_column(nw.lit(0))]
            name = self._add_column(
                self.dialect.build_window(window, args, segment, series, self.time)
            )
        self._row_lowering.expressions[window] = nw.col(name)

    def _add_time_lag(self, term: str, ticks: str, distance: float) -> str:
        """Add `term` at `distance` ticks earlier, by a self-join, and return its column's name."""
        name = next(self.temporary_names)
        keys = [*self.series, ticks]
        # Grouped, so that the join does not multiply the rows that have a duplicate time.
        lagged = self.frame.group_by(*keys).agg(nw.col(term).max().alias(name))
        lagged = lagged.with_columns(nw.col(ticks) + distance)
        self.frame = self.dialect.join(self.frame, lagged, keys)
        return name

    def _add_train_windows(self, windows: Sequence[Formula]) -> None:
        """Add `windows` over the training data.

        `cutoff` limits the rows of a mean. A maximum, which validates times, reads all rows.
        """
        assert self.train is not None
        train = replace(self.train, temporary_names=self.temporary_names)
        train._add_inputs([arg for window in windows for arg in window.args])
        limited = []
        unlimited = []
        for window in windows:
            if self.cutoff and window.op is Op.TRAIN_MEAN:
                limited.append(window)
            else:
                unlimited.append(window)
        if unlimited:
            self._join_train_aggregates(train, unlimited, train.series)
        if limited and self.cutoff and train.time:
            cutoffs = self.frame.select(*self.series).unique()
            rows_by_cutoff = self.dialect.join(train.frame, cutoffs, train.series, "inner")
            train.frame = rows_by_cutoff.filter(nw.col(train.time) <= nw.col(self.cutoff))
            self._join_train_aggregates(train, limited, self.series)

    def _join_train_aggregates(
        self, train: SqlQuery, windows: Sequence[Formula], keys: Sequence[str]
    ) -> None:
        aggregates = [to_series_aggregate(window) for window in windows]
        series, values = train._aggregate_native(aggregates, keys)
        names = [next(self.temporary_names) for _ in windows]
        series = series.select(*keys, **dict(zip(names, values, strict=True)))
        self.frame = self.dialect.join(self.frame, series, keys)
        for window, name in zip(windows, names, strict=True):
            self._row_lowering.expressions[window] = self.dialect.null_to_nan(nw.col(name))


def _needs_self_join(node: Formula) -> bool:
    """Return whether `node` is a lag by time, or reads an aggregate of the rows in each row."""
    if node.op is Op.TIME_LAG:
        return True
    reads_rows = node.per_row or node.op in REDUCTIONS
    return reads_rows and any(not arg.per_row and arg.nesting_depth for arg in node.args)


def _validate_pass_count(formulas: Sequence[Formula]) -> None:
    if all(formula.nesting_depth <= MAX_PASSES for formula in formulas):
        return
    pass_count = len(schedule_passes(walk_nodes(formulas)))
    if pass_count > MAX_PASSES:
        raise ValueError(
            f"the formula is too deep for SQL: its nested aggregates need {pass_count} passes over "
            f"the rows, and the limit is {MAX_PASSES}; simplify it, or evaluate it on a pandas or "
            "Polars frame"
        )
