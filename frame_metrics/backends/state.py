"""The aggregate state of segments, which merges across batches, partitions and keys."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from frame_metrics.backends.frame import Keys
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.engines.state import (
    AggregateState,
    GroupReducer,
    combine_states,
    finalize_state,
    get_reduction_value,
    map_state,
    merge_state,
)
from frame_metrics.planning.aggregation import Engine
from frame_metrics.planning.plan import Plan


def take_state(state: AggregateState, indices: Array) -> AggregateState:
    """Return the state of the groups at `indices`."""
    return map_state(state, lambda values: values[indices])


@dataclass(frozen=True, eq=False)
class SegmentState:
    """Each model's reductions for each segment.

    Reductions are keyed by their formula over roles, so they contain no column name. Until
    `roll_up` is called, segments may be in any order and may repeat.
    """

    keys: Keys
    by_model: Sequence[AggregateState]

    @staticmethod
    def from_bound_states(
        keys: Keys, plans: Sequence[Plan], states: Sequence[AggregateState]
    ) -> SegmentState:
        """Build from the state of each model's bound plan.

        A violation count that the plan omits, because it is known to be zero, is filled in.
        """
        zeros = np.zeros_like(states[0][plans[0].named_outputs.counts.used])
        by_model = [
            {
                role_reduction: state.get(bound_reduction, zeros)
                for role_reduction, bound_reduction in plan.reductions_by_role.items()
            }
            for plan, state in zip(plans, states, strict=True)
        ]
        return SegmentState(keys, by_model)

    @staticmethod
    def concatenate(parts: Sequence[SegmentState]) -> SegmentState:
        keys = Keys.concatenate([part.keys for part in parts])
        states_by_model = zip(*(part.by_model for part in parts), strict=True)
        by_model = [combine_states(states, np.concatenate) for states in states_by_model]
        return SegmentState(keys, by_model)

    def __len__(self) -> int:
        return len(get_reduction_value(next(iter(self.by_model[0].values()))))

    def take(self, indices: Array) -> SegmentState:
        by_model = [take_state(state, indices) for state in self.by_model]
        return SegmentState(self.keys.take(indices), by_model)

    def roll_up(self, names: Sequence[Hashable], engine: Engine = "auto") -> SegmentState:
        """Merge the segments that are equal in the keys `names`, and sort them by those keys."""
        segments = self.keys.group_by(names, engine)
        used_codes, keys = segments.get_distinct_keys()
        if segments.codes is None:
            reducer = GroupReducer(np.zeros(len(self), np.intp), 1)
        else:
            reducer = GroupReducer(segments.get_row_codes(), segments.codes.group_count)
        by_model = [take_state(merge_state(state, reducer), used_codes) for state in self.by_model]
        return SegmentState(keys, by_model)

    def finalize(self, plan: Plan) -> ScoreTable:
        """Compute the outputs of a plan over roles. Each segment must occur once."""
        by_model = [
            plan.named_outputs.with_items(finalize_state(plan.outputs, state))
            for state in self.by_model
        ]
        return ScoreTable(self.keys, by_model)
