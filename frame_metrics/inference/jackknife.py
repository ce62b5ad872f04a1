"""Jackknife influence values of clusters and time blocks, computed from aggregate state.

The jackknife influence of a group of rows is the segment's value minus its value without that
group. Rows are aggregated once into cells, the finest groups: one for each combination of segment,
averaging group, cluster and time block. Deleting a group then only subtracts its state.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Frame, Keys
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.engines.program import get_aggregate_program
from frame_metrics.engines.state import (
    AggregateState,
    GroupReducer,
    finalize_state,
    get_reduction_value,
    map_state,
    merge_state,
    subtract_partial,
)
from frame_metrics.engines.threads import map_blocks, map_parallel, partition_rows
from frame_metrics.evaluation.execution import compute_scores, compute_state
from frame_metrics.evaluation.row_level import evaluate_row_expressions
from frame_metrics.formula.graph import Formula, make_node
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import Role, make_role_node
from frame_metrics.inference.aggregation import (
    broadcast_group_sums,
    broadcast_groups,
    build_auxiliary_query,
    group_by_code_pairs,
    group_rows,
    nest_groups,
    sum_by_group,
    with_explicit_series,
)
from frame_metrics.inference.confidence import Dependence
from frame_metrics.inference.estimands import Estimand
from frame_metrics.inference.time_blocks import MAX_BLOCKS, TimeBlocks, compute_time_blocks
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import DerivedName
from frame_metrics.planning.outputs import AVERAGING_WEIGHT, Outputs, ValueName
from frame_metrics.planning.query import QuerySpec

_BASE_BLOCK_KEY = DerivedName("time block", None)
_AVERAGING_WEIGHT_METRIC = "frame_metrics averaging weight"


def map_over_cells[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], cell_count: int
) -> list[Result]:
    """Apply `function`, which reads `cell_count` cells, to `items`; in parallel for many cells."""
    if len(partition_rows(cell_count)) == 1:
        return list(map(function, items))
    return map_parallel(function, items)


@dataclass(frozen=True, eq=False)
class GroupedState:
    """The state of some elements, and the merged state of the groups that contain them."""

    elements: AggregateState
    groups: GroupReducer
    merged: AggregateState

    @staticmethod
    def from_elements(elements: AggregateState, groups: GroupReducer) -> GroupedState:
        def merge_reduction(reduction: Formula) -> AggregateState:
            return merge_state({reduction: elements[reduction]}, groups)

        # Co-moments take longest, so they start first.
        reductions = sorted(elements, key=lambda reduction: reduction.op is not Op.COMOMENT)
        merged: AggregateState = {}
        for part in map_over_cells(merge_reduction, reductions, len(groups.group_codes)):
            merged |= part
        return GroupedState(elements, groups, merged)


@dataclass(frozen=True, eq=False)
class MergeableStatistic:
    """An aggregate expression of sums and co-moments, and the sum that counts its rows."""

    formula: Formula
    row_count: Formula

    @property
    def formulas(self) -> tuple[Formula, Formula]:
        return self.formula, self.row_count

    def compute_row_fractions(self, state: GroupedState) -> Array:
        """Return each element's fraction of the rows of its group, or 0 if that has none."""
        [row_counts] = finalize_state([self.row_count], state.elements)
        [group_row_counts] = finalize_state([self.row_count], state.merged)
        row_counts /= broadcast_groups(np.maximum(group_row_counts, 1), state.groups)
        return np.asarray(row_counts)

    def compute_leave_one_out(self, state: GroupedState, rows: slice = slice(None)) -> Array:
        """Return, for each element in `rows`, the value of its group without that element.

        Sums are rescaled to the group's full row count, so that a total remains comparable.
        """
        program = get_aggregate_program(self.formula)
        reductions = [*program.inputs, self.row_count]
        elements = map_state(
            {reduction: state.elements[reduction] for reduction in reductions},
            lambda values: values[rows],
        )
        merged = map_state(
            {reduction: state.merged[reduction] for reduction in reductions},
            lambda values: broadcast_groups(values, state.groups, rows),
        )
        remainders = {
            reduction: subtract_partial(merged[reduction], partials)
            for reduction, partials in elements.items()
        }
        scale = get_reduction_value(merged[self.row_count]) / remainders[self.row_count]
        [values] = program([remainders[reduction] * scale for reduction in program.inputs])
        return np.broadcast_to(values, scale.shape)

    def compute_jackknife_influence(self, state: GroupedState) -> Array:
        """Return, for each element of `state`, its group's value minus the leave-one-out value."""
        [group_values] = finalize_state([self.formula], state.merged)
        influence = np.empty(len(state.groups.group_codes))

        def compute_block(rows: slice) -> None:
            values = broadcast_groups(group_values, state.groups, rows)
            np.subtract(values, self.compute_leave_one_out(state, rows), out=influence[rows])

        map_blocks(compute_block, len(influence))
        return influence


@dataclass(frozen=True, eq=False)
class Cells:
    """The groups that contain each cell. Every group lies within one segment.

    Attributes:
        segments: The segments.
        scored_groups: The groups on which the metric is evaluated: the averaging groups with
            `average_over`, and otherwise the segments.
        clusters: The clusters; the segments if there are no cluster columns.
        blocks: The time blocks, sorted by segment and then by time, if there is a time column.
    """

    segments: GroupReducer
    scored_groups: GroupReducer
    clusters: GroupReducer
    blocks: GroupReducer | None = None

    def __len__(self) -> int:
        return len(self.segments.group_codes)

    def get_segments(self, groups: GroupReducer) -> GroupReducer:
        """Map each of `groups` to its segment."""
        return nest_groups(groups, self.segments)

    @cached_property
    def cluster_segments(self) -> GroupReducer:
        return self.get_segments(self.clusters)

    @cached_property
    def block_segments(self) -> GroupReducer:
        assert self.blocks is not None
        return self.get_segments(self.blocks)


class Fractions(NamedTuple):
    """The fraction of a segment's rows or averaging weight in each cell, cluster and block."""

    by_cell: Array
    by_cluster: Array
    by_block: Array | None

    @staticmethod
    def from_cell_fractions(by_cell: Array, cells: Cells) -> Fractions:
        by_block = None if cells.blocks is None else sum_by_group(by_cell, cells.blocks)
        return Fractions(by_cell, sum_by_group(by_cell, cells.clusters), by_block)


class JackknifeInfluence(NamedTuple):
    """The influence of groups of rows on one estimand of one model.

    Attributes:
        cell_influence: Each cell's first-order influence, which is additive over cells.
        fractions: The sizes of the groups.
        cluster_influence: Each cluster's delete-one-cluster jackknife influence.
    """

    cell_influence: Array
    fractions: Fractions
    cluster_influence: Array


class ModelCells(NamedTuple):
    """One model's cells, their aggregate state, and its horizons as in `TimeBlocks`."""

    model_index: int
    cells: Cells
    state: AggregateState
    relative_horizons: Array | None


class CellTable(NamedTuple):
    """The cells at the base block width, which all models share, and each model's state."""

    keys: Keys
    cells: Cells
    states: Sequence[AggregateState]
    time_blocks: TimeBlocks | None

    def iterate_models(self) -> Iterator[ModelCells]:
        """Yield each model's cells, merged to the block width of each segment."""
        for index, state in enumerate(self.states):
            if self.time_blocks is None:
                yield ModelCells(index, self.cells, state, None)
            else:
                cells, merged_state = self._merge_blocks(state, self.time_blocks.shifts[index])
                yield ModelCells(
                    index, cells, merged_state, self.time_blocks.relative_horizons[index]
                )

    def _merge_blocks(self, state: AggregateState, shifts: Array) -> tuple[Cells, AggregateState]:
        segments = self.cells.segments
        scored_groups = self.cells.scored_groups
        clusters = self.cells.clusters
        key_frame = Frame.from_columns(self.keys.adapter, self.keys.columns)
        base_indices = key_frame.to_numpy(_BASE_BLOCK_KEY, np.int64)
        block_indices = base_indices >> broadcast_groups(shifts, segments)
        blocks = group_by_code_pairs(segments.group_codes, block_indices + 1)  # -1 is missing
        if not shifts.any():
            return Cells(segments, scored_groups, clusters, blocks), state
        series = group_by_code_pairs(scored_groups.group_codes, clusters.group_codes)
        wide_cells = group_by_code_pairs(series.group_codes, blocks.group_codes)
        groupings = (segments, scored_groups, clusters, blocks)
        cells = Cells(*(nest_groups(wide_cells, groups) for groups in groupings))
        return cells, merge_state(state, wide_cells)


class Jackknife:
    """Computes the jackknife influence values of a query's estimands."""

    def __init__(
        self,
        backend: Backend,
        query: QuerySpec,
        keys: Sequence[Hashable],
        estimands: Mapping[ValueName, Estimand],
        dependence: Dependence,
    ) -> None:
        self._backend = backend
        self._query = query
        self._keys = keys
        self._cluster_columns = dependence.cluster_columns
        self._group_scores = None
        if query.averaging_keys:
            self._group_scores = _score_averaging_groups(backend, query, keys)
        # Without time blocks, the influence on an average follows from the group scores alone.
        self._statistics: Mapping[ValueName, MergeableStatistic] = {}
        if self._group_scores is None or dependence.time_columns:
            self._backend, self._statistics = _linearize_estimands(backend, query, keys, estimands)

    def aggregate_cells(
        self, time_column: Hashable | None, max_blocks: int = MAX_BLOCKS
    ) -> CellTable:
        """Aggregate the rows into cells, with time blocks unless `time_column` is None."""
        query = self._query
        time_blocks = None
        if time_column is not None:
            time_blocks = compute_time_blocks(
                self._backend, query, self._keys, time_column, max_blocks
            )
        key_table, cell_count, states = self._compute_cell_states(time_blocks)

        def group_cells(names: Sequence[Hashable]) -> GroupReducer:
            return group_rows(key_table, cell_count, names, query.engine)

        segments = group_cells(self._keys)
        scored_groups = segments
        if query.averaging_keys:
            scored_groups = group_cells(query.get_finest_keys(self._keys))
        cells = Cells(segments, scored_groups, group_cells([*self._keys, *self._cluster_columns]))
        return CellTable(key_table, cells, states, time_blocks)

    def _compute_cell_states(
        self, time_blocks: TimeBlocks | None
    ) -> tuple[Keys, int, Sequence[AggregateState]]:
        """Return the keys of the cells, their number, and each model's state."""
        group_scores = self._group_scores
        if group_scores is not None and time_blocks is None:
            return group_scores.keys, len(group_scores), [{} for _ in group_scores.by_model]
        backend = self._backend
        cell_keys = [*self._query.get_finest_keys(self._keys), *self._cluster_columns]
        if time_blocks is not None:
            backend = backend.with_computed_keys({_BASE_BLOCK_KEY: time_blocks.base_index})
            cell_keys.append(_BASE_BLOCK_KEY)
        aggregates = [
            formula for statistic in self._statistics.values() for formula in statistic.formulas
        ]
        query = build_auxiliary_query(self._query, self._keys, aggregates)
        state = compute_state(backend, query, list(dict.fromkeys(cell_keys)), validate=False)
        return state.keys, len(state), state.by_model

    def prepare_influence(self, model: ModelCells) -> Callable[[ValueName], JackknifeInfluence]:
        """Return a thread-safe function from an estimand's name to one model's influence values.

        What the estimands have in common is computed here, once.
        """
        if self._group_scores is None:
            return _prepare_pooled_influence(self._statistics, model)
        group_outputs = self._group_scores.by_model[model.model_index]
        return _prepare_average_influence(self._statistics, model, group_outputs)


def _score_averaging_groups(
    backend: Backend, query: QuerySpec, keys: Sequence[Hashable]
) -> ScoreTable:
    """Return the scores and weights of the groups that `average_over` averages."""
    metrics = dict(query.metrics)
    if query.average_weight is not None:
        metrics[_AVERAGING_WEIGHT_METRIC] = Metric.from_formula(query.formulas[AVERAGING_WEIGHT])
    group_query = copy.replace(
        with_explicit_series(query, keys), metrics=metrics, average_over=None, average_weight=None
    )
    return compute_scores(backend, group_query, query.get_finest_keys(keys), validate=False)


def _linearize_estimands(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    estimands: Mapping[ValueName, Estimand],
) -> tuple[Backend, dict[ValueName, MergeableStatistic]]:
    """Return a backend, and for each estimand a mergeable statistic with the same influence.

    An estimand that is not mergeable is replaced by the sum of its rows' influence values. These
    are added as a column, which requires an in-memory backend.
    """
    statistics = {}
    influence_functions: dict[Role, Formula] = {}
    for name, estimand in estimands.items():
        formula = estimand.differentiable_formula
        if not estimand.is_mergeable:
            column_template = f"frame_metrics influence {len(influence_functions)} of {{predicted}}"
            role = Role("attribute", column_template)
            influence_functions[role] = estimand.build_influence_function()
            formula = make_node(Op.SUM, make_role_node(role), estimand.row_filter)
        statistics[name] = MergeableStatistic(formula, estimand.row_count)
    if not influence_functions:
        return backend, statistics

    assert isinstance(backend, InMemoryBackend)
    frame = backend.frame
    values_by_model = evaluate_row_expressions(
        frame, query, query.get_finest_keys(keys), list(influence_functions.values())
    )
    columns = {
        binding.get_column(role): frame.adapter.create_series(values)
        for binding, model_values in zip(query.bindings, values_by_model, strict=True)
        for role, values in zip(influence_functions, model_values, strict=True)
    }
    return InMemoryBackend(frame.with_columns(columns)), statistics


def _compute_cell_influence(
    statistic: MergeableStatistic, cell_state: GroupedState, fractions: Array
) -> Array:
    """Return each cell's centered first-order influence on its group, given its row fraction."""
    influence = statistic.compute_jackknife_influence(cell_state)
    groups = cell_state.groups

    def rescale_block(rows: slice) -> None:
        block = influence[rows]
        # Deleting a fraction f of the rows changes a mean by 1 / (1 - f) times their influence.
        block *= 1 - fractions[rows]
        block[~(np.isfinite(block) & (fractions[rows] > 0))] = 0

    def center_block(rows: slice) -> None:
        influence[rows] -= fractions[rows] * broadcast_groups(totals, groups, rows)

    map_blocks(rescale_block, len(influence))
    totals = sum_by_group(influence, groups)
    map_blocks(center_block, len(influence))
    return influence


def _compute_row_fractions(
    statistics: Mapping[ValueName, MergeableStatistic], cell_state: GroupedState
) -> dict[Formula, Array]:
    """Return each cell's fraction of the rows of its group, for each distinct row count."""
    by_row_count = {statistic.row_count: statistic for statistic in statistics.values()}
    return {
        row_count: statistic.compute_row_fractions(cell_state)
        for row_count, statistic in by_row_count.items()
    }


def _prepare_pooled_influence(
    statistics: Mapping[ValueName, MergeableStatistic], model: ModelCells
) -> Callable[[ValueName], JackknifeInfluence]:
    """Prepare the influence values on statistics of all the rows of a segment."""
    cells = model.cells
    by_cluster = GroupedState.from_elements(model.state, cells.clusters).merged
    cluster_state = GroupedState.from_elements(by_cluster, cells.cluster_segments)
    cell_state = GroupedState(model.state, cells.segments, cluster_state.merged)
    fractions_by_row_count = {
        row_count: Fractions.from_cell_fractions(by_cell, cells)
        for row_count, by_cell in _compute_row_fractions(statistics, cell_state).items()
    }

    def compute_influence(name: ValueName) -> JackknifeInfluence:
        statistic = statistics[name]
        fractions = fractions_by_row_count[statistic.row_count]
        cluster_influence = statistic.compute_jackknife_influence(cluster_state)
        if cells.blocks is None:  # each cell is a cluster
            cell_influence = broadcast_groups(cluster_influence, cells.clusters)
        else:
            cell_influence = _compute_cell_influence(statistic, cell_state, fractions.by_cell)
        return JackknifeInfluence(cell_influence, fractions, cluster_influence)

    return compute_influence


def _prepare_average_influence(
    statistics: Mapping[ValueName, MergeableStatistic],
    model: ModelCells,
    group_outputs: Outputs[Array],
) -> Callable[[ValueName], JackknifeInfluence]:
    """Prepare the influence values on the means of the averaging groups' scores."""
    cells = model.cells
    cell_state = GroupedState.from_elements(model.state, cells.scored_groups)
    fractions_by_row_count = _compute_row_fractions(statistics, cell_state)

    def compute_influence(name: ValueName) -> JackknifeInfluence:
        if name not in statistics:  # each cell is a whole averaging group
            return _compute_average_influence(group_outputs, name, cells, 0, 1)
        fractions = fractions_by_row_count[statistics[name].row_count]
        influence = _compute_cell_influence(statistics[name], cell_state, fractions)
        return _compute_average_influence(group_outputs, name, cells, influence, fractions)

    return compute_influence


def _compute_average_influence(
    group_outputs: Outputs[Array],
    name: ValueName,
    cells: Cells,
    within_group_influence: Array | float,
    within_group_fractions: Array | float,
) -> JackknifeInfluence:
    """Return the influence values on the weighted mean of the averaging groups' scores.

    A cell contributes its influence on its own group's score, plus its fraction of that score's
    deviation from the mean.
    """
    scores = group_outputs.values[name]
    segments = cells.get_segments(cells.scored_groups)
    weights = group_outputs.values.get(_AVERAGING_WEIGHT_METRIC, np.ones(len(scores)))
    weights = np.where(np.isfinite(scores) & (weights > 0), weights, 0)
    weights = np.nan_to_num(weights / broadcast_group_sums(weights, segments))
    # The shift makes the deviations of equal scores exactly zero, instead of rounding error.
    shifts = segments.reduce(Op.MAX, np.where(weights > 0, scores, np.nan))
    scores = np.where(weights > 0, scores - broadcast_groups(shifts, segments), 0)
    deviations = scores - broadcast_group_sums(weights * scores, segments)

    group_codes = cells.scored_groups.group_codes
    between_group_influence = within_group_fractions * deviations[group_codes]
    cell_influence = weights[group_codes] * (within_group_influence + between_group_influence)
    fractions = Fractions.from_cell_fractions(weights[group_codes] * within_group_fractions, cells)
    cluster_influence = sum_by_group(cell_influence, cells.clusters) / (1 - fractions.by_cluster)
    return JackknifeInfluence(cell_influence, fractions, cluster_influence)
