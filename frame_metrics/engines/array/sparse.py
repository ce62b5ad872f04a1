"""Sparse columns, and the execution of a plan on only the rows that a model has.

After a pivot, each model has a column with values in its own rows only. Scanning all rows for each
model would take time proportional to rows times models. The rows of small models are also stacked
and scanned together, with the model as a further key, because each scan has a fixed cost.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from frame_metrics.engines import Array, threads
from frame_metrics.engines.array.columns import (
    ArrayColumnSource,
    GroupCodes,
    LazyColumn,
    materialize_column,
)
from frame_metrics.engines.array.context import ExecutionContext
from frame_metrics.engines.array.sorting import sort_rows_by_group
from frame_metrics.engines.array.time_series import SeriesIndex
from frame_metrics.engines.state import AggregateState, map_state
from frame_metrics.formula.graph import ONE, Formula, is_present, split_conjunction, walk_nodes
from frame_metrics.formula.operations import REDUCTIONS, TIME_WINDOWS, WINDOWS, Op
from frame_metrics.formula.roles import find_column_names, make_column_node
from frame_metrics.planning.aggregation import plan_column_formulas
from frame_metrics.planning.bound_plans import ColumnMapping, PlanTemplate
from frame_metrics.planning.plan import Plan, find_reductions

# With more rows, copying a dense model into a stack costs more than its own scan saves.
_MAX_STACKED_DENSE_ROWS = 8192
_SERIES_AGGREGATES = (Op.SERIES_MEAN, Op.SERIES_MAX)


class SparseColumn(LazyColumn):
    """A column that has `values` at the ascending indices `row_indices`, and NaN elsewhere."""

    def __init__(self, row_count: int, row_indices: Array, values: Array) -> None:
        self._row_count = row_count
        self.row_indices = row_indices
        self.values = values

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        stored = slice(*self.row_indices.searchsorted([start, stop]))
        block = np.full(stop - start, np.nan)
        block[self.row_indices[stored] - start] = self.values[stored]
        return block

    def take(self, row_indices: Array) -> Array:
        """Return the values at `row_indices`, in time that does not depend on the column length."""
        if row_indices is self.row_indices:
            return self.values
        if not len(self.values):
            return np.full(len(row_indices), np.nan)
        offsets = self.row_indices.searchsorted(row_indices)
        is_stored = self.row_indices.take(offsets, mode="clip") == row_indices
        return np.where(is_stored, self.values.take(offsets, mode="clip"), np.nan)


class StackedState(NamedTuple):
    """The state of `plan` for the models at `model_indices`, ordered by model and then by group."""

    plan: Plan
    model_indices: list[int]
    state: AggregateState


@dataclass(frozen=True, eq=False)
class _SplitPlan:
    """A plan that can run on only the rows where `has_value` is true.

    Attributes:
        shared_reductions: Reductions over all rows, such as the count of invalid weights.
        shared_windows: Time windows over all rows, such as lags of the actual.
    """

    plan: Plan
    has_value: Formula
    shared_reductions: list[Formula]
    shared_windows: list[Formula]


class _ModelRows(NamedTuple):
    model_index: int
    mapping: ColumnMapping
    rows: Array


class SparseExecutor:
    """Runs the plans of several models on one context, skipping the rows that a model lacks."""

    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self._group_count = 1 if context.codes is None else context.codes.group_count
        self._dense_columns: dict[Hashable, Array] = {}
        self._shared_windows: dict[Formula, Array] = {}
        self._shared_state: AggregateState = {}

    def compute_state(self, plan: Plan) -> AggregateState:
        """Return the state of at least the outermost reductions in `plan`."""
        columns = {name: self._context.source.get_numeric_column(name) for name in plan.columns}
        stored_rows = {
            name: column.row_indices
            for name, column in columns.items()
            if isinstance(column, SparseColumn)
        }
        if stored_rows:
            name = min(stored_rows, key=lambda name: len(stored_rows[name]))
            if (split := _split_plan(plan, name, stored_rows)) is not None:
                return self._scan_stack(split, [_ModelRows(0, {}, stored_rows[name])])
        state = self._context.compute_state(plan)
        self._context.release_model_state()
        return state

    def iter_stacked_states(self, template: PlanTemplate) -> Iterator[StackedState]:
        """Yield the state of the sparse and the small models of `template`, and skip the others."""
        [model_columns, *_] = template.mappings.values()
        split = _split_plan(template.plan, template.predicted, model_columns)
        if split is None:
            return
        for stack in self._batch_models(self._iter_model_rows(template)):
            model_indices = [model.model_index for model in stack]
            yield StackedState(template.plan, model_indices, self._scan_stack(split, stack))

    def _iter_model_rows(self, template: PlanTemplate) -> Iterator[_ModelRows]:
        source = self._context.source
        is_small = source.row_count <= _MAX_STACKED_DENSE_ROWS
        all_rows = np.arange(source.row_count) if is_small else None
        for index, mapping in template.mappings.items():
            column = source.get_numeric_column(mapping[template.predicted])
            rows = column.row_indices if isinstance(column, SparseColumn) else all_rows
            if rows is not None:
                yield _ModelRows(index, mapping, rows)

    def _batch_models(self, models: Iterable[_ModelRows]) -> Iterator[list[_ModelRows]]:
        """Fill one block at a time. No block splits a model, so equal models get equal sums."""
        stack: list[_ModelRows] = []
        stack_size = 0
        for model in models:
            size = max(len(model.rows), self._group_count)
            if stack and stack_size + size > threads.BLOCK_ROWS:
                yield stack
                stack = []
                stack_size = 0
            stack.append(model)
            stack_size += size
        if stack:
            yield stack

    def _scan_stack(self, split: _SplitPlan, stack: Sequence[_ModelRows]) -> AggregateState:
        """Run the plan on the rows of each model, and count its other rows as missing."""
        context = self._create_stack_context(split, stack)
        skipped_counts = np.tile(self._group_sizes, len(stack)) - _count_group_rows(context)
        state: dict[Formula, Any] = context.compute_state(split.plan)
        own_state = {
            node: values + skipped_counts if _counts_rows_without(node, split.has_value) else values
            for node, values in state.items()
        }
        shared_state = self._compute_shared_state(split.shared_reductions)
        return own_state | map_state(shared_state, lambda values: np.tile(values, len(stack)))

    def _create_stack_context(
        self, split: _SplitPlan, stack: Sequence[_ModelRows]
    ) -> ExecutionContext:
        rows = np.concatenate([model.rows for model in stack])
        stack_indices = np.arange(len(stack)).repeat([len(model.rows) for model in stack])
        columns = {}
        for name in split.plan.columns:
            if name in stack[0].mapping:
                parts = [self._take_rows(model.mapping[name], model.rows) for model in stack]
                columns[name] = np.concatenate(parts)
            else:
                columns[name] = self._take_rows(name, rows)

        codes = None
        if self._context.codes is not None or len(stack) > 1:
            row_codes = stack_indices * self._group_count + self._row_codes.take(rows)
            codes = GroupCodes(row_codes, len(stack) * self._group_count)
        engine = self._context.engine
        if engine == "auto" and stack[0].mapping and len(rows) <= threads.BLOCK_ROWS:
            engine = "numpy"  # A change of engine between stacks would change the rounding.
        series_index = None
        if len(split.shared_windows) < len(split.plan.time_windows):
            series_index = self._index_stacked_series(rows, stack_indices)
        windows = self._compute_shared_windows(split.shared_windows)
        return ExecutionContext(
            ArrayColumnSource(columns, len(rows)),
            codes,
            engine,
            series_index,
            initial_windows={window: values.take(rows) for window, values in windows.items()},
        )

    def _index_stacked_series(self, rows: Array, stack_indices: Array) -> SeriesIndex:
        """Treat each model's part of a series as a series. The index has no time order."""
        pair_codes = stack_indices
        if (series_codes := self._context.series_codes) is not None:
            pair_codes = stack_indices * series_codes.group_count + self._row_series.take(rows)
        pairs, row_codes = np.unique(pair_codes, return_inverse=True)
        codes = GroupCodes(row_codes, max(len(pairs), 1))
        return SeriesIndex(lambda: sort_rows_by_group(codes, len(rows), "numpy"), codes, None)

    def _compute_shared_windows(self, windows: list[Formula]) -> Mapping[Formula, Array]:
        if pending := [window for window in windows if window not in self._shared_windows]:
            for window, column in self._context.compute_windows(pending).items():
                self._shared_windows[window] = materialize_column(column)
        return {window: self._shared_windows[window] for window in windows}

    def _compute_shared_state(self, reductions: list[Formula]) -> AggregateState:
        if pending := [node for node in reductions if node not in self._shared_state]:
            plan = plan_column_formulas({str(index): node for index, node in enumerate(pending)})
            self._shared_state |= self._context.compute_state(plan)
        return {node: self._shared_state[node] for node in reductions}

    def _take_rows(self, name: Hashable, rows: Array) -> Array:
        if name not in self._dense_columns:
            column = self._context.source.get_numeric_column(name)
            if isinstance(column, SparseColumn):
                return column.take(rows)
            self._dense_columns[name] = materialize_column(column)
        return np.asarray(self._dense_columns[name].take(rows))

    @cached_property
    def _row_codes(self) -> Array:
        if self._context.codes is None:
            return np.zeros(self._context.source.row_count, np.int8)
        return materialize_column(self._context.codes.values, np.intp)

    @cached_property
    def _row_series(self) -> Array:
        assert self._context.series_codes is not None
        return materialize_column(self._context.series_codes.values, np.intp)

    @cached_property
    def _group_sizes(self) -> Array:
        return _count_group_rows(self._context)


def _count_group_rows(context: ExecutionContext) -> Array:
    if context.codes is None:
        return np.array([context.source.row_count])
    row_codes = materialize_column(context.codes.values, np.intp)
    return np.bincount(row_codes, minlength=context.codes.group_count)


def _split_plan(
    plan: Plan, required_column: Hashable, model_columns: Collection[Hashable]
) -> _SplitPlan | None:
    """Return None if `plan` reads `model_columns` in a row that lacks `required_column`."""

    def is_shared(node: Formula) -> bool:
        return not any(name in model_columns for name in find_column_names([node]))

    has_value = is_present(make_column_node(required_column))
    shared_windows = list(filter(is_shared, plan.time_windows))
    for window in set(plan.time_windows).difference(shared_windows):
        if window.op not in _SERIES_AGGREGATES or not _requires(window.row_filter, has_value):
            return None
    shared_reductions = [
        reduction
        for reduction in find_reductions(plan.outputs)
        if not _ignores_rows_without(reduction, has_value, set(shared_windows))
    ]
    if not all(map(is_shared, shared_reductions)):
        return None
    return _SplitPlan(plan, has_value, shared_reductions, shared_windows)


def _requires(row_filter: Formula, condition: Formula) -> bool:
    return any(operand is condition for operand in split_conjunction(row_filter))


def _counts_rows_without(reduction: Formula, condition: Formula) -> bool:
    """Return whether `reduction` is a count that includes every row where `condition` is false."""
    if reduction.op is not Op.SUM or reduction.term is not ONE:
        return False
    row_filter = reduction.row_filter
    return row_filter.op is Op.NOT and _requires(row_filter.args[0], condition)


def _ignores_rows_without(
    reduction: Formula, condition: Formula, shared_windows: set[Formula]
) -> bool:
    """Return whether `reduction` at most counts the rows where `condition` is false."""
    for node in walk_nodes([reduction], stop=lambda node: node in shared_windows):
        if node is reduction and _counts_rows_without(node, condition):
            continue
        if node.op in REDUCTIONS or node.op is Op.MIDRANK:
            if not _requires(node.row_filter, condition):
                return False
        elif node.op in WINDOWS and node.op not in TIME_WINDOWS:
            return False
    return True
