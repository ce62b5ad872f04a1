"""Execution of an aggregation on an in-memory frame, with the array engine."""

from collections.abc import Iterator, Sequence

import numpy as np

from frame_metrics.backends.frame import Frame, Keys
from frame_metrics.backends.memory.panel import index_panel
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.backends.state import SegmentState, take_state
from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import ArrayColumnSource
from frame_metrics.engines.array.context import ExecutionContext
from frame_metrics.engines.array.sparse import SparseExecutor, StackedState
from frame_metrics.engines.state import AggregateState, finalize_state, get_reduction_value
from frame_metrics.planning.aggregation import Aggregation
from frame_metrics.planning.bound_plans import MIN_TEMPLATE_MODELS, LazyPlans, drop_auxiliaries
from frame_metrics.planning.outputs import Outputs
from frame_metrics.planning.plan import Plan

# For many models and few groups, finalizing each model costs more than its arithmetic.
_MIN_STACKED_MODELS = 4
_MAX_STACKED_GROUPS = 1024


def create_context(
    frame: Frame, aggregation: Aggregation
) -> tuple[ExecutionContext, Sequence[Plan]]:
    """Group the rows by the finest keys and by series, and return each model's plan to run.

    The returned plans omit the violation counts that indexing the series has shown to be zero.
    """
    codes = frame.group_by(aggregation.finest_keys, aggregation.engine).codes
    if not aggregation.is_ordered:
        return ExecutionContext(frame, codes, aggregation.engine), aggregation.plans
    panel = index_panel(frame, aggregation)
    plans = drop_auxiliaries(aggregation.plans, panel.absent_violations)
    context = ExecutionContext(
        frame, codes, aggregation.engine, panel.series_index, panel.training_data
    )
    return context, plans


def find_nonempty_codes(plan: Plan, state: AggregateState) -> Array:
    """Return the group codes that have at least one row."""
    counts = plan.named_outputs.counts
    return np.flatnonzero(finalize_state([counts.complete + counts.missing], state)[0])


def _iter_stacked_states(executor: SparseExecutor, plans: Sequence[Plan]) -> Iterator[StackedState]:
    """Yield the state of those models that are cheaper to scan together than one by one."""
    if isinstance(plans, LazyPlans):
        for template in plans.templates:
            if len(template.mappings) >= MIN_TEMPLATE_MODELS:
                yield from executor.iter_stacked_states(template)


def aggregate_frame_state(frame: Frame, aggregation: Aggregation) -> SegmentState:
    """Compute the state by the finest keys, in no particular order."""
    context, model_plans = create_context(frame, aggregation)
    segments = frame.group_by(aggregation.finest_keys, aggregation.engine)
    group_count = 1 if segments.codes is None else segments.codes.group_count
    executor = SparseExecutor(context)
    results = {}
    for stack in _iter_stacked_states(executor, model_plans):
        shape = len(stack.model_indices), group_count
        indices_by_model = np.arange(np.prod(shape)).reshape(shape)
        for index, indices in zip(stack.model_indices, indices_by_model, strict=True):
            results[index] = stack.plan, take_state(stack.state, indices)
    for index in range(len(model_plans)):
        if index not in results:
            results[index] = model_plans[index], executor.compute_state(model_plans[index])

    plans = [results[index][0] for index in range(len(results))]
    states = [results[index][1] for index in range(len(results))]
    codes, keys = segments.get_distinct_keys(find_nonempty_codes(plans[0], states[0]), sort=False)
    if len(codes) < group_count:
        states = [take_state(state, codes) for state in states]
    return SegmentState.from_bound_states(keys, plans, states)


def score_finest_groups(frame: Frame, aggregation: Aggregation) -> ScoreTable:
    """Compute the scores by the finest keys, before any averaging."""
    context, model_plans = create_context(frame, aggregation)
    segments = frame.group_by(aggregation.finest_keys, aggregation.engine)
    group_count = 1 if segments.codes is None else segments.codes.group_count
    executor = SparseExecutor(context)
    by_model: dict[int, Outputs[Array]] = {}
    for plan, model_indices, state in _iter_stacked_states(executor, model_plans):
        shape = len(plan.outputs), len(model_indices), group_count
        values = finalize_state(plan.outputs, state).reshape(shape).swapaxes(0, 1)
        by_model.update(zip(model_indices, map(plan.named_outputs.with_items, values), strict=True))

    remaining = [index for index in range(len(model_plans)) if index not in by_model]
    plans = [model_plans[index] for index in remaining]
    states = map(executor.compute_state, plans)
    if len(plans) >= _MIN_STACKED_MODELS and group_count <= _MAX_STACKED_GROUPS:
        outputs = _finalize_models_together(aggregation.role_plan, plans, list(states))
    else:
        outputs = [
            plan.named_outputs.with_items(finalize_state(plan.outputs, state))
            for plan, state in zip(plans, states, strict=True)
        ]
    by_model.update(zip(remaining, outputs, strict=True))
    return ScoreTable.from_group_codes(segments, [by_model[index] for index in sorted(by_model)])


def _finalize_models_together(
    role_plan: Plan, plans: Sequence[Plan], states: Sequence[AggregateState]
) -> list[Outputs[Array]]:
    """Evaluate `role_plan` once, on the stacked states of the bound `plans`."""
    zeros = np.zeros_like(states[0][plans[0].named_outputs.counts.used])
    stacked = {
        reduction: np.stack(
            [
                # A plan omits a violation count that is known to be zero.
                get_reduction_value(state.get(plan.reductions_by_role[reduction], zeros))
                for plan, state in zip(plans, states, strict=True)
            ]
        )
        for reduction in role_plan.reductions_by_role
    }
    outputs = finalize_state(role_plan.outputs, stacked)  # [output, model, group]
    return list(map(role_plan.named_outputs.with_items, outputs.swapaxes(0, 1)))


def average_scores(group_scores: ScoreTable, aggregation: Aggregation) -> ScoreTable:
    """Average the scores of the finest groups within each segment, if the aggregation averages."""
    if aggregation.averaging_plan is None:
        return group_scores
    segments = group_scores.keys.group_by(aggregation.keys, aggregation.engine)
    by_model = []
    for outputs in group_scores.by_model:
        source = ArrayColumnSource(list(outputs), len(group_scores))
        context = ExecutionContext(source, segments.codes, aggregation.engine)
        plan = aggregation.averaging_plan
        by_model.append(plan.named_outputs.with_items(context.evaluate_plan(plan)))
    return ScoreTable.from_group_codes(segments, by_model)


def create_empty_scores(keys: Keys, aggregation: Aggregation) -> ScoreTable:
    """Return scores without segments, from which a lazy result infers its schema."""
    plan = aggregation.averaging_plan or aggregation.role_plan
    outputs = plan.named_outputs.map(lambda _: np.empty(0))
    return ScoreTable(keys.take(np.empty(0, np.intp)), [outputs] * len(aggregation.plans))
