"""Plans: the lowered outputs of a query, with their reductions scheduled in passes over the rows.

Plans are cached and compare by identity, so a repeated query does no planning.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from frame_metrics.formula.graph import (
    ONE,
    UNDEFINED,
    ZERO,
    Formula,
    all_of,
    is_present,
    make_node,
    substitute_nodes,
    walk_nodes,
    where,
)
from frame_metrics.formula.operations import (
    MERGEABLE,
    REDUCTIONS,
    TIME_WINDOWS,
    TRAIN_WINDOWS,
    WINDOWS,
    Op,
)
from frame_metrics.formula.roles import Binding, find_column_names, make_column_node
from frame_metrics.planning.outputs import (
    AVERAGING_WEIGHT,
    Outputs,
    RowCounts,
    ValueName,
    ValuePart,
)
from frame_metrics.planning.quantiles import expand_weighted_quantiles
from frame_metrics.planning.semantics import Semantics, Violation, count_rows, is_invalid_weight

# Operations that need all of a segment's rows sorted by value.
_SORTING_OPERATIONS = (REDUCTIONS - MERGEABLE) | (WINDOWS - TIME_WINDOWS)


def find_reductions(aggregates: Iterable[Formula]) -> list[Formula]:
    """Return the outermost reductions in `aggregates`: those that their arithmetic reads."""
    nodes = walk_nodes(aggregates, stop=lambda node: node.op in REDUCTIONS)
    return [node for node in nodes if node.op in REDUCTIONS]


def schedule_passes(nodes: Iterable[Formula]) -> list[tuple[Formula, ...]]:
    """Group the reductions among `nodes`, which are in post-order, into the fewest passes.

    A reduction is in a later pass than every reduction that its arguments read.
    """
    passes: list[list[Formula]] = []
    passes_needed: dict[Formula, int] = {}
    for node in nodes:
        pass_count = max((passes_needed[arg] for arg in node.args), default=0)
        if node.op in REDUCTIONS:
            if pass_count == len(passes):
                passes.append([])
            passes[pass_count].append(node)
            pass_count += 1
        passes_needed[node] = pass_count
    return [tuple(reductions) for reductions in passes]


@dataclass(frozen=True, eq=False)
class Plan:
    """The aggregate expressions to compute for each segment, in primitives.

    A plan is built once over roles, and then bound to the columns of each model.

    Attributes:
        named_outputs: The aggregate expressions.
        reductions_by_role: Maps each outermost reduction over roles to its bound form in this
            plan. State is keyed by the former, so it does not depend on column names.
    """

    named_outputs: Outputs[Formula]
    reductions_by_role: Mapping[Formula, Formula]

    @classmethod
    def from_outputs(cls, outputs: Outputs[Formula]) -> Plan:
        """Build the plan for lowered `outputs`."""
        expanded = outputs.with_items(expand_weighted_quantiles(outputs))
        return cls(expanded, {reduction: reduction for reduction in find_reductions(expanded)})

    def __reduce__(self) -> tuple[type[Plan], tuple[Outputs[Formula], Mapping[Formula, Formula]]]:
        """Pickle without the cached `nodes`, each of which would repeat its whole subgraph."""
        return Plan, (self.named_outputs, self.reductions_by_role)

    @cached_property
    def outputs(self) -> tuple[Formula, ...]:
        return tuple(self.named_outputs)

    @cached_property
    def nodes(self) -> list[Formula]:
        """Every node of the plan, in post-order."""
        return walk_nodes(self.outputs)

    @cached_property
    def passes(self) -> list[tuple[Formula, ...]]:
        """The reductions of each pass over the rows, in execution order."""
        return schedule_passes(self.nodes)

    @cached_property
    def columns(self) -> list[Hashable]:
        """The names of the numeric columns that a bound plan reads."""
        return find_column_names(self.outputs)

    @cached_property
    def time_windows(self) -> list[Formula]:
        return [node for node in self.nodes if node.op in TIME_WINDOWS]

    @cached_property
    def train_columns(self) -> list[Hashable]:
        """The names of the numeric columns that a bound plan reads from the training data."""
        return find_column_names(node for node in self.nodes if node.op in TRAIN_WINDOWS)

    @cached_property
    def scales_by_scored_rows(self) -> bool:
        """Whether a scale is computed from the scored rows, rather than from training data."""
        return any(node.op is Op.SERIES_MEAN for node in self.time_windows)

    @cached_property
    def needs_only_scans(self) -> bool:
        """Whether, given the time windows, every pass is a scan of mergeable reductions."""
        return not any(node.op in _SORTING_OPERATIONS for node in self.nodes)

    @cached_property
    def is_mergeable(self) -> bool:
        """Whether, given the time windows, the states of partitions merge to that of all rows."""
        return len(self.passes) == 1 and self.needs_only_scans

    def with_inputs(self, replacements: Mapping[Formula, Formula]) -> Plan:
        """Return the plan with the subexpressions in `replacements` replaced."""
        return self._transform_formulas(lambda formulas: substitute_nodes(formulas, replacements))

    def _transform_formulas(self, transform: Callable[[Iterable[Formula]], list[Formula]]) -> Plan:
        reductions = transform(self.reductions_by_role.values())
        return Plan(
            self.named_outputs.with_items(transform(self.outputs)),
            dict(zip(self.reductions_by_role, reductions, strict=True)),
        )


@lru_cache(maxsize=512)
def build_plan(
    semantics: Semantics,
    values: tuple[tuple[ValueName, Formula], ...],
    auxiliaries: tuple[tuple[str, Formula], ...] = (),
) -> Plan:
    """Build the plan over roles. `semantics` lowers `values`; `auxiliaries` are already lowered."""
    outputs = semantics.build_outputs(dict(values))
    all_auxiliaries = {**outputs.auxiliaries, **dict(auxiliaries)}
    return Plan.from_outputs(Outputs(outputs.counts, outputs.values, all_auxiliaries))


@lru_cache(maxsize=1024)
def bind_plan(plan: Plan, binding: Binding) -> Plan:
    """Bind a plan over roles to the columns of one model."""
    return plan._transform_formulas(binding.bind_formulas)


@lru_cache(maxsize=256)
def drop_zero_auxiliaries(plan: Plan, zero_names: frozenset[str]) -> Plan:
    """Replace the auxiliaries in `zero_names`, which are known to be zero, by the constant 0."""
    auxiliaries = plan.named_outputs.auxiliaries
    return plan.with_inputs({auxiliaries[name]: ZERO for name in auxiliaries if name in zero_names})


@lru_cache(maxsize=64)
def build_averaging_plan(plan: Plan, drop_undefined: bool, with_std: bool = False) -> Plan:
    """Build the plan that averages the results of `plan` over the groups of `average_over`.

    Its input has one row per averaging group, and the outputs of `plan` as the columns 0, 1, 2...
    It sums the counts and the auxiliaries, and takes the weighted mean of each value.

    A group with an undefined value makes the mean undefined, unless its weight is zero or
    `drop_undefined` is set; the rows of a dropped group count as missing. `with_std` adds each
    value's sample standard deviation, as its part "std".
    """
    groups = plan.named_outputs.with_items(map(make_column_node, itertools.count()))
    sums = groups.map(lambda column: make_node(Op.SUM, column, is_present(column)))
    group_values = dict(groups.values)
    auxiliaries = dict(sums.auxiliaries)

    weight = group_values.pop(AVERAGING_WEIGHT, ONE)
    is_included = groups.counts.used + groups.counts.missing > 0
    if weight is not ONE:
        is_invalid = (groups.counts.used > 0) & (~is_present(weight) | is_invalid_weight(weight))
        auxiliaries[Violation.INVALID_AVERAGING_WEIGHT] = count_rows(is_invalid)
        is_included = is_included & (weight != 0)
        weight = where(weight > 0, weight, UNDEFINED)

    values: dict[ValueName, Formula] = {}
    for name, value in group_values.items():
        row_filter = is_included & is_present(value) if drop_undefined else is_included
        total_weight = make_node(Op.SUM, weight, row_filter)
        values[name] = make_node(Op.SUM, weight * value, row_filter) / total_weight
        if with_std:
            group_count = count_rows(row_filter)
            sum_of_squares = make_node(Op.COMOMENT, value, value, weight, row_filter)
            variance = sum_of_squares / total_weight * group_count / (group_count - 1)
            values[ValuePart("std", name)] = where(
                is_present(values[name]), variance**0.5, UNDEFINED
            )

    counts = sums.counts
    if drop_undefined and group_values:
        is_dropped = ~all_of(map(is_present, group_values.values()))
        dropped_count = make_node(Op.SUM, groups.counts.used, is_dropped)
        counts = RowCounts(
            used=counts.used - dropped_count,
            missing=counts.missing + dropped_count,
            complete=counts.complete - dropped_count,
        )
    return Plan.from_outputs(Outputs(counts, values, auxiliaries))
