"""Scores of rolling and expanding windows, which overlap where segments do not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from frame_metrics.backends.frame import Frame
from frame_metrics.backends.memory.aggregation import create_context
from frame_metrics.engines import Array
from frame_metrics.engines.array.accumulators import get_accumulator_layout
from frame_metrics.engines.array.columns import (
    ArrayColumnSource,
    GroupCodes,
    materialize_column,
    take_lazily,
)
from frame_metrics.engines.array.context import ExecutionContext
from frame_metrics.engines.array.order_statistics import group_quantiles_by_input
from frame_metrics.engines.array.rolling.batch import WindowBatch
from frame_metrics.engines.array.rolling.bounds import VariableWindows, WindowBounds
from frame_metrics.engines.array.rolling.dispatch import create_batches
from frame_metrics.engines.array.rolling.quantiles import compute_window_quantiles
from frame_metrics.engines.program import get_aggregate_program
from frame_metrics.engines.state import AggregateState, Comoment, get_reduction_value
from frame_metrics.engines.threads import map_parallel
from frame_metrics.formula.graph import ONE, UNDEFINED, Formula, substitute_nodes, walk_nodes, where
from frame_metrics.formula.operations import MERGEABLE, TIME_WINDOWS, WINDOWS, Op
from frame_metrics.formula.roles import make_column_node
from frame_metrics.planning.aggregation import Aggregation, Engine
from frame_metrics.planning.outputs import Outputs, RowCounts, ValueName
from frame_metrics.planning.plan import Plan

# A metric with ranks, weighted quantiles or two passes rescans the rows of each window. These bound
# the total work and the size of each copy.
MAX_RESCANNED_ROWS = 1_000_000_000
_RESCAN_BATCH_ROWS = 1 << 21
# A co-moment about a shift that exceeds the one about the mean by this factor has lost about six
# of its sixteen digits to cancellation.
_MAX_CANCELLATION_RATIO = 1e6


@dataclass(frozen=True, eq=False)
class Windows:
    """The windows over a frame.

    Attributes:
        bounds: The start and stop of each window, as positions in `row_order`.
        min_rows: The number of complete rows below which a window's value is undefined.
        row_order: The rows in window order, or None for the frame's own order.
        group_bounds: With a `row_order`, the position at which each group starts, and the length.
    """

    bounds: WindowBounds
    min_rows: int
    row_order: Array | None = None
    group_bounds: Array | None = None


def score_windows(
    frame: Frame,
    aggregation: Aggregation,
    windows: Windows,
    count_names: Mapping[ValueName, str],
    with_counts: bool,
) -> list[Outputs[Array]]:
    """Compute each model's values for each window, and its row counts if `with_counts`.

    Lags and scales are computed first, over whole series. `count_names` has, for each value, the
    auxiliary aggregate that counts the rows which are complete for it.
    """
    context, plans = create_context(frame, aggregation)
    by_model = []
    for plan in plans:
        context.compute_time_windows(plan)
        inputs, outputs = _prepare_outputs(plan, frozendict(count_names), windows.min_rows)
        columns = [materialize_column(context.evaluate_row_expression(node)) for node in inputs]
        if windows.row_order is not None:
            columns = [
                materialize_column(take_lazily(column, windows.row_order)) for column in columns
            ]
        by_model.append(
            _compute_outputs(outputs, columns, windows.bounds, with_counts, aggregation.engine)
        )
        context.release_model_state()
    return by_model


@lru_cache(maxsize=128)
def _prepare_outputs(
    plan: Plan, count_names: Mapping[ValueName, str], min_rows: int
) -> tuple[list[Formula], Outputs[Formula]]:
    """Return the inputs of `plan`, and its outputs with each input replaced by its index.

    A value is undefined with fewer than `min_rows` complete rows.
    """
    inputs = [node for node in walk_nodes(plan.outputs, stop=_is_input) if _is_input(node)]
    auxiliaries = plan.named_outputs.auxiliaries
    guarded_values = {
        name: where(auxiliaries[count_names[name]] >= min_rows, value, UNDEFINED)
        for name, value in plan.named_outputs.values.items()
    }
    outputs = plan.named_outputs.with_values(guarded_values)
    indexed_inputs = {node: make_column_node(index) for index, node in enumerate(inputs)}
    return inputs, outputs.with_items(substitute_nodes(outputs, indexed_inputs))


def _is_input(node: Formula) -> bool:
    return node.op is Op.COLUMN or node.op in TIME_WINDOWS


def _compute_outputs(
    outputs: Outputs[Formula],
    columns: list[Array],
    bounds: WindowBounds,
    with_counts: bool,
    engine: Engine,
) -> Outputs[Array]:
    """Compute `outputs`, whose column nodes are indices into `columns`, for each window."""
    incremental = {
        name: formula for name, formula in outputs.values.items() if _is_incremental(formula)
    }
    others = {name: formula for name, formula in outputs.values.items() if name not in incremental}
    values: dict[ValueName, Array] = {}
    if others:
        variable_bounds = bounds.to_variable()
        _validate_rescan_size(variable_bounds, metric_name=str(next(iter(others))))
        rescanned = _rescan_windows(list(others.values()), columns, variable_bounds, engine)
        values.update(zip(others, rescanned, strict=True))

    count_formulas = list(outputs.counts) if with_counts else []
    results = _slide_windows([*incremental.values(), *count_formulas], columns, bounds, engine)
    values.update(zip(incremental, results[: len(incremental)], strict=True))
    if with_counts:
        counts = results[len(incremental) :]
    else:
        counts = np.broadcast_to(np.nan, (len(outputs.counts), len(bounds)))
    return Outputs(RowCounts(*counts), {name: values[name] for name in outputs.values}, {})


def _build_plan(formulas: Sequence[Formula]) -> Plan:
    """Return a plan whose values are `formulas`. Its row counts repeat the first, at no cost."""
    counts = RowCounts(formulas[0], formulas[0], formulas[0])
    values: dict[ValueName, Formula] = {
        str(index): formula for index, formula in enumerate(formulas)
    }
    return Plan.from_outputs(Outputs(counts, values, {}))


@lru_cache(maxsize=512)
def _is_incremental(formula: Formula) -> bool:
    """Return whether `formula` needs only mergeable reductions and quantiles of row values."""
    plan = _build_plan([formula])
    if len(plan.passes) != 1 or any(node.op in WINDOWS for node in plan.nodes):
        return False
    return all(node.op in MERGEABLE or node.op is Op.QUANTILE for node in plan.passes[0])


def _slide_windows(
    formulas: Sequence[Formula], columns: list[Array], bounds: WindowBounds, engine: Engine
) -> Array:
    """Compute formulas for which `_is_incremental` is true, indexed by [formula, window]."""
    values = np.empty((len(formulas), len(bounds)))
    if not values.size:
        return values
    has_cancellation = np.zeros(len(bounds), bool)
    finalize = get_aggregate_program(*formulas)
    quantiles = _compute_quantiles(finalize.inputs, columns, bounds, engine)
    layout = get_accumulator_layout(*(node for node in finalize.inputs if node not in quantiles))
    inputs = [columns[node.value] for node in layout.program.inputs]

    def compute_batch(batch: WindowBatch) -> None:
        state = batch.compute_state(layout, inputs)
        state |= {node: column[batch.window_indices] for node, column in quantiles.items()}
        reductions = [get_reduction_value(state[reduction]) for reduction in finalize.inputs]
        for formula_values, batch_values in zip(values, finalize(reductions), strict=True):
            formula_values[batch.window_indices] = batch_values
        for mask in _detect_cancellation(state):
            has_cancellation[batch.window_indices] |= mask

    map_parallel(compute_batch, create_batches(bounds, layout, inputs, engine))
    if has_cancellation.any():
        variable_bounds = bounds.to_variable()
        affected = VariableWindows(
            variable_bounds.starts[has_cancellation], variable_bounds.stops[has_cancellation]
        )
        values[:, has_cancellation] = _rescan_windows(formulas, columns, affected, engine)
    return values


def _compute_quantiles(
    reductions: Sequence[Formula], columns: list[Array], bounds: WindowBounds, engine: Engine
) -> dict[Formula, Array]:
    """Return the value in each window of the quantiles among `reductions`."""
    values_by_quantile: dict[Formula, Array] = {}
    context = ExecutionContext(ArrayColumnSource(columns, len(columns[0])), None, engine)
    for masked_term, quantiles in group_quantiles_by_input(reductions).items():
        values = compute_window_quantiles(
            context.evaluate_row_expression(masked_term),
            [quantile.value for quantile in quantiles],
            bounds.to_variable(),
            engine,
        )
        values_by_quantile.update(zip(quantiles, values, strict=True))
    return values_by_quantile


def _detect_cancellation(state: AggregateState) -> list[Array]:
    """For each weighted co-moment, flag the windows whose shift is an outlier of little weight."""
    return [
        comoment.weight * np.abs(comoment.offset_a * comoment.offset_b)
        > _MAX_CANCELLATION_RATIO * np.abs(comoment.value)
        for reduction, comoment in state.items()
        if isinstance(comoment, Comoment) and reduction.weight is not ONE
    ]


def _validate_rescan_size(bounds: VariableWindows, metric_name: str) -> None:
    row_count = int((bounds.stops - bounds.starts).sum())
    if row_count > MAX_RESCANNED_ROWS:
        raise ValueError(
            f"metric {metric_name!r} rescans each window, and the windows hold {row_count:,} rows "
            f"in total, over the limit of {MAX_RESCANNED_ROWS:,}; use shorter windows, step=, or "
            "a metric that does not rescan, such as mae or an unweighted medae"
        )


def _rescan_windows(
    formulas: Sequence[Formula], columns: list[Array], bounds: VariableWindows, engine: Engine
) -> Array:
    """Compute any formulas by copying each window's rows into a segment of its own."""
    plan = _build_plan(formulas)
    values = np.empty((len(formulas), len(bounds)))
    lengths = bounds.stops - bounds.starts
    offsets = lengths.cumsum() - lengths
    batch_starts = np.flatnonzero(np.diff(offsets // _RESCAN_BATCH_ROWS, prepend=-1))
    for start, stop in pairwise([*batch_starts.tolist(), len(bounds)]):
        codes = np.arange(stop - start).repeat(lengths[start:stop])
        shifts = bounds.starts[start:stop] - (offsets[start:stop] - offsets[start])
        rows = np.arange(len(codes)) + shifts.take(codes)
        source = ArrayColumnSource([column.take(rows) for column in columns], len(rows))
        group_codes = GroupCodes(codes, stop - start, is_key_ordered=True)
        outputs = ExecutionContext(source, group_codes, engine).evaluate_plan(plan)
        values[:, start:stop] = outputs[len(RowCounts._fields) :]
    return values
