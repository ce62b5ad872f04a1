"""Run the passes of a plan on in-memory columns and group codes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.accumulators import AccumulatorLayout, get_accumulator_layout
from frame_metrics.engines.array.columns import (
    ArrayColumnSource,
    Column,
    ColumnSource,
    GroupCodes,
    LazyColumn,
    broadcast_to_rows,
    materialize_column,
)
from frame_metrics.engines.array.order_statistics import (
    compute_midranks,
    compute_quantiles,
    group_quantiles_by_input,
)
from frame_metrics.engines.array.scan import scan_columns
from frame_metrics.engines.array.sorting import GroupPermutation, sort_rows_by_group
from frame_metrics.engines.array.time_series import SeriesIndex, TrainingData
from frame_metrics.engines.program import get_row_program
from frame_metrics.engines.state import AggregateState, finalize_state
from frame_metrics.formula.graph import ONE, UNDEFINED, Formula, walk_nodes, where
from frame_metrics.formula.operations import (
    LAGS,
    REDUCTIONS,
    TIME_WINDOWS,
    TRAIN_WINDOWS,
    WINDOWS,
    Op,
)
from frame_metrics.planning.aggregation import Engine
from frame_metrics.planning.plan import Plan, find_reductions
from frame_metrics.planning.semantics import to_series_aggregate

_WINDOWS_KEPT_BETWEEN_MODELS = LAGS | TRAIN_WINDOWS


class ExecutionContext:
    """Grouped rows, with a cache of the reductions and window columns computed on them.

    Args:
        source: The columns.
        codes: The group of each row, or None for a single group.
        engine: Selects NumPy or JIT kernels.
        series_index: The time order of the rows. Required for time windows.
        training_data: Required for windows over the training data.
        initial_state: Reductions computed elsewhere, such as in an earlier pass over batches.
        initial_windows: Window columns computed elsewhere, such as on a superset of the rows.
    """

    def __init__(
        self,
        source: ColumnSource,
        codes: GroupCodes | None,
        engine: Engine,
        series_index: SeriesIndex | None = None,
        training_data: TrainingData | None = None,
        initial_state: AggregateState | None = None,
        initial_windows: Mapping[Formula, Column] = frozendict(),
    ) -> None:
        self.source = source
        self.codes = codes
        self.engine = engine
        self._series_index = series_index
        self._training_data = training_data
        self._window_columns: dict[Formula, Column] = dict(initial_windows)
        self._state: AggregateState = dict(initial_state or {})

    def with_codes(self, codes: GroupCodes | None, plan: Plan) -> ExecutionContext:
        """Return the same rows in other groups. The time windows of `plan` keep their values."""
        windows = self.compute_time_windows(plan)
        return ExecutionContext(self.source, codes, self.engine, initial_windows=windows)

    def select_rows(self, row_indices: Array, plan: Plan) -> ExecutionContext:
        """Return some rows as a single group. The time windows of `plan` keep their values."""
        columns = {
            name: materialize_column(self.source.get_numeric_column(name)).take(row_indices)
            for name in plan.columns
        }
        windows = {
            window: materialize_column(column).take(row_indices)
            for window, column in self.compute_time_windows(plan).items()
        }
        source = ArrayColumnSource(columns, len(row_indices))
        return ExecutionContext(source, None, self.engine, initial_windows=windows)

    @property
    def series_codes(self) -> GroupCodes | None:
        """The series of each row, or None for a single series."""
        return None if self._series_index is None else self._series_index.series_codes

    def compute_time_windows(self, plan: Plan) -> dict[Formula, Column]:
        """Return the column of each lag, cumulative sum and per-series scale in `plan`."""
        return self.compute_windows(plan.time_windows)

    def compute_windows(self, windows: Sequence[Formula]) -> dict[Formula, Column]:
        """Return the column of each of `windows`, which must include their nested time windows."""
        self._compute_train_windows(windows)
        return {window: self._get_input_column(window) for window in windows}

    def evaluate_plan(self, plan: Plan) -> Array:
        """Return the outputs of `plan`, indexed by [output, group code]."""
        return finalize_state(plan.outputs, self.compute_state(plan))

    def compute_state(self, plan: Plan) -> AggregateState:
        """Return the state of every reduction in `plan`."""
        self._compute_train_windows(plan.time_windows)
        for reductions in plan.passes:
            self._compute_reductions(reductions)
        return {node: self._state[node] for reductions in plan.passes for node in reductions}

    def release_model_state(self) -> None:
        """Drop the cached results of one model, so that memory does not grow with the models."""
        self._state = {}
        self._window_columns = {
            window: column
            for window, column in self._window_columns.items()
            if window.op in _WINDOWS_KEPT_BETWEEN_MODELS
        }

    def evaluate_row_expression(self, expression: Formula) -> Column:
        """Return the value of `expression` for each row, as a lazy column where possible."""
        program = get_row_program(expression)
        inputs = [self._get_input_column(node) for node in program.inputs]
        if inputs and not program.instructions:
            return inputs[0]

        def compute_block(rows: slice) -> Array:
            [values] = program([np.asarray(column[rows], np.float64) for column in inputs])
            return np.broadcast_to(values, rows.stop - rows.start)

        return LazyColumn(self.source.row_count, compute_block)

    def get_scan_inputs(self, layout: AccumulatorLayout) -> list[Column]:
        """Return a column for each input of `layout.program`."""
        return [self._get_input_column(node) for node in layout.program.inputs]

    def _get_input_column(self, node: Formula) -> Column:
        """Return the column of a source column, a window or a broadcast aggregate expression."""
        if node.op is Op.COLUMN:
            return self.source.get_numeric_column(node.value)
        self._compute_dependencies(node)
        if node.per_row:
            return self._window_columns[node]
        [group_values] = finalize_state([node], self._state)
        return broadcast_to_rows(group_values, self.codes, self.source.row_count)

    def _is_cached(self, node: Formula) -> bool:
        return node in self._state or node in self._window_columns

    def _compute_dependencies(self, root: Formula) -> None:
        """Compute the uncached reductions and windows in `root`, innermost first.

        Each then finds its own inputs cached, so the call depth does not grow with their nesting.
        Reductions at the same nesting depth share one scan.
        """
        depths: dict[Formula, int] = {}
        pending_by_depth: defaultdict[int, list[Formula]] = defaultdict(list)
        for node in walk_nodes([root], self._is_cached):
            if self._is_cached(node):
                depths[node] = 0
                continue
            depths[node] = max((depths[operand] for operand in node.args), default=0)
            if node.op in REDUCTIONS or node.op in WINDOWS:
                depths[node] += 1
                pending_by_depth[depths[node]].append(node)
        for depth in sorted(pending_by_depth):
            nodes = pending_by_depth[depth]
            self._compute_reductions([node for node in nodes if node.op in REDUCTIONS])
            for node in nodes:
                if node.op in WINDOWS:
                    self._window_columns[node] = self._compute_window(node)

    def _compute_reductions(self, reductions: Sequence[Formula]) -> None:
        """Cache `reductions`, with one scan and one selection per distinct quantile input."""
        mergeable = [reduction for reduction in reductions if reduction.op is not Op.QUANTILE]
        if mergeable:
            self._state |= self._scan_reductions(mergeable, self.codes)
        for masked_term, quantiles in group_quantiles_by_input(reductions).items():
            values = compute_quantiles(
                self.evaluate_row_expression(masked_term),
                [quantile.value for quantile in quantiles],
                self.codes,
                lambda: self._permutation,
                self.engine,
            )
            self._state.update(zip(quantiles, values, strict=True))

    def _scan_reductions(
        self, reductions: Sequence[Formula], codes: GroupCodes | None
    ) -> AggregateState:
        layout = get_accumulator_layout(*reductions)
        return scan_columns(layout, self.get_scan_inputs(layout), codes, self.engine)

    @cached_property
    def _permutation(self) -> GroupPermutation:
        return sort_rows_by_group(self.codes, self.source.row_count, self.engine)

    def _materialize_expression(self, expression: Formula) -> Array:
        return materialize_column(self.evaluate_row_expression(expression))

    def _compute_window(self, window: Formula) -> Column:
        if window.op in TIME_WINDOWS:
            return self._compute_time_window(window)
        if window.op is Op.MIDRANK:
            weights = None if window.weight is ONE else self._materialize_expression(window.weight)
            values = self._materialize_expression(where(window.row_filter, window.term, UNDEFINED))
            return compute_midranks(values, weights, self._permutation)
        assert window.op is Op.RUNNING_SUM
        permutation = self._permutation.sort_within_groups(
            self._materialize_expression(window.order)
        )
        sorted_values = permutation.apply(self._materialize_expression(window.term))
        return permutation.apply_inverse(permutation.compute_cumulative_sums(sorted_values))

    def _compute_time_window(self, window: Formula) -> Column:
        index = self._series_index
        assert index is not None
        if window.op is Op.LAG:
            return index.compute_lag(self.evaluate_row_expression(window.term), window.value)
        if window.op is Op.TIME_LAG:
            ticks = self.evaluate_row_expression(window.order)
            values = self.evaluate_row_expression(window.term)
            return index.compute_time_lag(values, ticks, window.value)
        if window.op is Op.CUMULATIVE:
            return index.compute_cumulative_sum(self.evaluate_row_expression(window.term))
        if window.op is Op.AMBIGUOUS_TIME:
            return index.flag_ambiguous_rows(self.source.row_count)
        [series_values] = self._aggregate_by_series([window], index.series_codes)
        return broadcast_to_rows(series_values, index.series_codes, self.source.row_count)

    def _aggregate_by_series(
        self, windows: Sequence[Formula], series_codes: GroupCodes | None
    ) -> Array:
        """Evaluate per-series means and maxima in one scan, indexed by [window, series code]."""
        aggregates = [to_series_aggregate(window) for window in windows]
        state = self._scan_reductions(find_reductions(aggregates), series_codes)
        return finalize_state(aggregates, state)

    def _compute_train_windows(self, time_windows: Sequence[Formula]) -> None:
        """Cache those of `time_windows` that aggregate the training data of each series."""
        windows = [
            window
            for window in time_windows
            if window.op in TRAIN_WINDOWS and window not in self._window_columns
        ]
        if not windows:
            return
        assert self._training_data is not None and self._series_index is not None
        series_codes = self._series_index.series_codes
        values_by_window = self._aggregate_training_data(windows, self._training_data)
        for window, series_values in values_by_window.items():
            column = broadcast_to_rows(series_values, series_codes, self.source.row_count)
            self._window_columns[window] = column

    def _aggregate_training_data(
        self, windows: Sequence[Formula], train: TrainingData
    ) -> dict[Formula, Array]:
        """Return each window's value for each scored series, or NaN if it has no training rows.

        With cutoffs, a mean includes only the training rows up to the cutoff of its series.
        """
        index = train.series_index
        context = ExecutionContext(train.source, index.series_codes, self.engine, index)
        series_values: dict[Formula, Array] = {}
        # Both lookups use -1 for "no training rows", which selects the appended NaN.
        truncated_means = [window for window in windows if window.op is Op.TRAIN_MEAN]
        if train.cutoffs is not None and truncated_means:
            last_positions = index.find_last_positions(train.series_mapping, train.cutoffs)
            for window in truncated_means:
                expanding_means = context._compute_expanding_mean(window, index)
                series_values[window] = np.append(expanding_means, np.nan)[last_positions]
        if remaining := [window for window in windows if window not in series_values]:
            aggregates = context._aggregate_by_series(remaining, index.series_codes)
            for window, values in zip(remaining, aggregates, strict=True):
                series_values[window] = np.append(values, np.nan)[train.series_mapping]
        return series_values

    def _compute_expanding_mean(self, window: Formula, index: SeriesIndex) -> Array:
        """Return the mean of `window.term` up to each row, in the sorted order of `index`."""

        def accumulate(term: Formula) -> Array:
            values = self._materialize_expression(where(window.row_filter, term, 0))
            return index.permutation.compute_cumulative_sums(index.permutation.apply(values))

        with np.errstate(all="ignore"):
            return np.asarray(accumulate(window.term) / accumulate(ONE))
