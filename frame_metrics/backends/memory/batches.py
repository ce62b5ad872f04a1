"""Aggregation of a stream of batches, in memory proportional to the number of segments."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import NO_LIMIT, validate_segment_count
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.memory.aggregation import aggregate_frame_state, find_nonempty_codes
from frame_metrics.backends.memory.key_encoder import BatchKeyEncoder
from frame_metrics.backends.state import SegmentState, take_state
from frame_metrics.engines.array.accumulators import get_accumulator_layout
from frame_metrics.engines.array.context import ExecutionContext
from frame_metrics.engines.array.dispatch import can_compile
from frame_metrics.engines.array.scan import IncrementalScan
from frame_metrics.engines.state import AggregateState
from frame_metrics.formula.graph import ONE, Formula
from frame_metrics.formula.operations import Op
from frame_metrics.planning.aggregation import Aggregation
from frame_metrics.planning.plan import Plan, find_reductions

# The reader of the batches uses processors too, so each scan thread needs this many times its
# usual minimum of rows.
_ROWS_PER_THREAD_FACTOR = 4


def aggregate_batches(
    read_batches: Callable[[], Iterable[Frame]],
    aggregation: Aggregation,
    max_segments: float = NO_LIMIT,
) -> SegmentState:
    """Compute the state of a streamable aggregation by its finest keys, sorted by them.

    `read_batches` must yield at least one batch, which may be empty. It is called again for each
    further pass.
    """
    batches = iter(read_batches())
    first_batches = list(islice(batches, 2))
    if len(first_batches) == 1:
        state = aggregate_frame_state(first_batches[0], aggregation)
    else:
        readings = chain([chain(first_batches, batches)], (read_batches() for _ in count()))
        state = _BatchAggregator(first_batches[0], aggregation, max_segments).run(readings)
    validate_segment_count(len(state), max_segments)
    return state.take(state.keys.argsort()) if aggregation.finest_keys else state


class _ModelScan(NamedTuple):
    """A scan for one model, and the state of that model's earlier passes, which it extends."""

    scan: IncrementalScan
    state: AggregateState


class _BatchAggregator:
    """Runs plans pass by pass. Each reading of the batches feeds the scans of all models."""

    def __init__(self, first_batch: Frame, aggregation: Aggregation, max_segments: float) -> None:
        self._plans = aggregation.plans
        self._has_keys = bool(aggregation.finest_keys)
        self._max_segments = max_segments
        self._use_jit = aggregation.engine != "numpy" and can_compile()
        self._encoder = BatchKeyEncoder(first_batch, aggregation.finest_keys, self._use_jit)
        self._code_count = 0

    def run(self, readings: Iterator[Iterable[Frame]]) -> SegmentState:
        states: list[AggregateState] = [{} for _ in self._plans]
        for pass_index in range(max(len(plan.passes) for plan in self._plans)):
            scans = [
                _ModelScan(self._create_scan(plan, pass_index), state)
                for plan, state in zip(self._plans, states, strict=True)
                if pass_index < len(plan.passes)
            ]
            while scans:
                self._scan_batches(scans, next(readings), is_first_reading=not states[0])
                scans = _collect_scans(scans)
        if self._has_keys:
            codes = find_nonempty_codes(self._plans[0], states[0])
        else:
            codes = np.zeros(1, np.intp)
        states = [take_state(state, codes) for state in states]
        return SegmentState.from_bound_states(self._encoder.decode(codes), self._plans, states)

    def _create_scan(self, plan: Plan, pass_index: int) -> IncrementalScan:
        """Create the scan of one pass. It also counts rows, to compare with the first reading."""
        layout = get_accumulator_layout(*plan.passes[pass_index], *_find_row_counts(plan))
        return IncrementalScan(layout, self._use_jit)

    def _scan_batches(
        self, scans: Sequence[_ModelScan], batches: Iterable[Frame], is_first_reading: bool
    ) -> None:
        for batch in batches:
            codes = self._encoder.encode(batch)
            if codes is not None:
                if not is_first_reading and codes.group_count != self._code_count:
                    raise build_changed_rows_error()
                self._code_count = codes.group_count
                min_segment_count = codes.group_count - self._encoder.max_unused_codes
                validate_segment_count(min_segment_count, self._max_segments)
            for scan, state in scans:
                context = ExecutionContext(batch, codes, "numpy", initial_state=state)
                scan.add_batch(context.get_scan_inputs(scan.layout), codes, _ROWS_PER_THREAD_FACTOR)


def _collect_scans(scans: Sequence[_ModelScan]) -> list[_ModelScan]:
    """Store each scan's result in its state, and return the rescans that cancellation requires."""
    rescans = []
    for scan, state in scans:
        pass_state, rescan = scan.collect_state()
        for reduction, values in pass_state.items():
            is_recount = reduction in state and reduction.op is Op.SUM and reduction.term is ONE
            if is_recount and not np.array_equal(values, state[reduction]):
                raise build_changed_rows_error()
        state.update(pass_state)
        if rescan is not None:
            rescans.append(_ModelScan(rescan, state))
    return rescans


def _find_row_counts(plan: Plan) -> list[Formula]:
    first_pass = set(plan.passes[0])
    counts = find_reductions(plan.named_outputs.counts)
    return [reduction for reduction in counts if reduction in first_pass]


def build_changed_rows_error() -> ValueError:
    return ValueError(
        "these metrics read the LazyFrame twice, and the later reading returned other rows; "
        "collect the frame first"
    )
