"""The semantics of missing values, weights and undefined results.

`Semantics` lowers a metric's formula to primitives, in which these rules are explicit row filters
and guards. The engines then do only arithmetic, in which NaN means undefined. For example,
`mean(abs(error))` with weights is lowered to

    used = is_present(actual) & is_present(predicted) & is_present(weight) & (weight > 0)
    sum(weight * abs(error), used) / sum(weight, used)

A history names its stored state by digests of the lowered reductions. Changing their structure,
even the order of operands, changes the history format (see `history.serialization`).
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

from frame_metrics.formula.graph import (
    ONE,
    UNDEFINED,
    Formula,
    all_of,
    apply_operation,
    is_present,
    make_node,
    rewrite_nodes,
    split_conjunction,
    substitute_nodes,
    to_numeric,
    walk_nodes,
    where,
)
from frame_metrics.formula.operations import LAGS, REDUCTIONS, TIME_WINDOWS, Call, Function, Op
from frame_metrics.formula.roles import (
    ACTUAL,
    PREDICTED,
    WEIGHT,
    Role,
    find_role_nodes,
    make_role_node,
)
from frame_metrics.planning.outputs import Outputs, RowCounts, ValueName
from frame_metrics.planning.quantiles import lower_quantile
from frame_metrics.planning.time_semantics import TimeSemantics

# The name of the carried count of the incomplete rows that pre-aggregation excluded.
MISSING_ROWS = "missing rows"


class Violation(StrEnum):
    """Invalid input. An eager query raises for it; in a lazy one it makes the segment undefined.

    The value names the auxiliary that counts the invalid rows, and is part of the history format.
    """

    INVALID_WEIGHT = "bad weight"
    MISSING_VALUE = "gap"
    DUPLICATE_ROW = "repeated row"
    INVALID_AVERAGING_WEIGHT = "bad member weight"


def count_rows(row_filter: Formula) -> Formula:
    """Return the reduction that counts the rows that satisfy `row_filter`."""
    return make_node(Op.SUM, ONE, row_filter)


def make_carried_count(name: str) -> Formula:
    """Return the column of pre-aggregated rows that holds their source rows' auxiliary `name`."""
    return make_role_node(Role("carried", name))


def sum_carried_count(name: str) -> Formula:
    """Return the sum of the carried count `name` over a segment's pre-aggregated rows."""
    carried_count = make_carried_count(name)
    return make_node(Op.SUM, carried_count, is_present(carried_count))


def to_series_aggregate(window: Formula) -> Formula:
    """Convert a series or training window (a mean or maximum) to an aggregate of one series."""
    if window.op in (Op.SERIES_MAX, Op.TRAIN_MAX):
        return make_node(Op.MAX, window.term, window.row_filter)
    return make_node(Op.SUM, window.term, window.row_filter) / count_rows(window.row_filter)


def is_defined(term: Formula) -> Formula:
    """Return `is_present(term)`, marked to say that one failing row makes the result undefined.

    The expression engine may remove a filter with this mark, as it cannot affect a defined result.
    """
    return make_node(Op.PRESENT, term, value="defined")


def is_invalid_weight(weight: Formula) -> Formula:
    """Return the condition that `weight` is negative or infinite."""
    return (weight < 0) | (weight == math.inf)


@dataclass(frozen=True)
class Semantics:
    """The options of a query that affect how formulas are lowered. It is a cache key.

    Attributes:
        is_weighted: Whether `weight` is set.
        raise_on_missing: Whether an incomplete row is a violation (`missing="raise"`).
        has_train: Whether scales are computed from training data.
        drop_undefined: Whether rows with an undefined scale are excluded (`undefined="drop"`).
        drop_leading_zeros: Whether a scale starts at its series' first nonzero actual.
        time_semantics: The time options, if `order_by` is set.
        also_required: Further role nodes that must be present for a row to be complete.
        carried_violations: The violations that pre-aggregated rows count for their source rows, or
            None if the rows are not pre-aggregated.
    """

    is_weighted: bool = False
    raise_on_missing: bool = False
    has_train: bool = False
    drop_undefined: bool = False
    drop_leading_zeros: bool = False
    time_semantics: TimeSemantics | None = None
    also_required: tuple[Formula, ...] = field(default=(), compare=False)
    carried_violations: tuple[str, ...] | None = None
    # Compared and hashed instead of `also_required`, because `==` does not compare formulas.
    _also_required_roles: tuple[Role, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        roles = tuple(node.value for node in self.also_required)
        object.__setattr__(self, "_also_required_roles", roles)

    # Row filters

    def get_required_roles(self, formulas: Iterable[Formula]) -> list[Formula]:
        """Return the role nodes that must be present for a row to be complete."""
        weights = [WEIGHT] if self.is_weighted else []
        columns = [node for node in find_role_nodes(formulas) if node.value.kind == "required"]
        return [ACTUAL, PREDICTED, *weights, *self.also_required, *columns]

    def build_complete_filter(self, formulas: Iterable[Formula] = ()) -> Formula:
        """Return the condition that a row has every value that `formulas` require."""
        return all_of(map(is_present, self.get_required_roles(formulas)))

    def build_used_filter(self, formulas: Iterable[Formula] = ()) -> Formula:
        """Return the condition that a row is complete and has a positive weight."""
        is_complete = self.build_complete_filter(formulas)
        return is_complete & (WEIGHT > 0) if self.is_weighted else is_complete

    def build_scale_filters(self, formulas: Iterable[Formula]) -> list[Formula]:
        """Return, for each scale in `formulas`, the condition that it is defined for a row."""
        filters = []
        for formula in formulas:
            for scale in filter(_is_scale, walk_nodes([formula], stop=_is_scale)):
                lower_node = partial(self._lower_node, is_used=self.build_used_filter([formula]))
                filters.append(is_present(rewrite_nodes([scale], lower_node)[0]))
        return filters

    def build_row_filter(self, formula: Formula) -> Formula:
        """Return the condition that a row contributes to the value of `formula`."""
        return all_of([self.build_used_filter([formula]), *self._build_drop_filters([formula])])

    def mask_incomplete_rows(self, term: Formula) -> Formula:
        """Return the row expression `term`, made undefined on incomplete rows."""
        return where(self.build_complete_filter([term]), term, UNDEFINED)

    def _build_drop_filters(self, formulas: Iterable[Formula]) -> list[Formula]:
        """Return the filters that `undefined="drop"` adds."""
        return self.build_scale_filters(formulas) if self.drop_undefined else []

    # Outputs

    def build_outputs(self, named_formulas: Mapping[ValueName, Formula]) -> Outputs[Formula]:
        """Return the row counts, each formula's guarded value, and the count of each violation."""
        formulas = list(named_formulas.values())
        lowered = [self.lower_formula(formula) for formula in formulas]
        values = map(self._guard_value, formulas, lowered, strict=True)
        return Outputs(
            self._build_row_counts(formulas),
            dict(zip(named_formulas, values, strict=True)),
            self._build_violation_counts(formulas, lowered),
        )

    def _build_row_counts(self, formulas: Sequence[Formula]) -> RowCounts[Formula]:
        is_complete = self.build_complete_filter(formulas)
        is_used = self.build_used_filter(formulas)
        if self.drop_undefined:
            scale_filters = self.build_scale_filters(formulas)
            is_complete = all_of([is_complete, *scale_filters])
            is_used = all_of([is_used, *scale_filters])
        complete_count = count_rows(is_complete)
        if self.carried_violations is None:
            missing_count = count_rows(~is_complete)
        else:
            # Pre-aggregation has already excluded and counted the incomplete source rows.
            dropped_count = count_rows(self.build_complete_filter(formulas)) - complete_count
            missing_count = sum_carried_count(MISSING_ROWS) + dropped_count
        return RowCounts(count_rows(is_used), missing_count, complete_count)

    def _guard_value(self, formula: Formula, lowered: Formula) -> Formula:
        """Make `lowered` undefined in a segment that has no rows or has a violation."""
        has_rows = count_rows(self.build_row_filter(formula)) > 0
        violation_counts = self._build_violation_counts([formula], [lowered])
        is_valid = all_of([has_rows, *(count == 0 for count in violation_counts.values())])
        return where(is_valid, lowered, UNDEFINED)

    def _build_violation_counts(
        self, formulas: Sequence[Formula], lowered: Sequence[Formula]
    ) -> dict[str, Formula]:
        """Return the row count of each violation that is possible for these formulas."""
        counts: dict[str, Formula] = {}
        if self.is_weighted:
            counts[Violation.INVALID_WEIGHT] = count_rows(
                is_present(WEIGHT) & is_invalid_weight(WEIGHT)
            )
        if self.raise_on_missing:
            counts[Violation.MISSING_VALUE] = count_rows(~self.build_complete_filter(formulas))
        if self.time_semantics is not None:
            for name, row_filter in self.time_semantics.build_violation_filters(lowered).items():
                counts[name] = count_rows(self.build_used_filter() & row_filter)
        for name in self.carried_violations or ():
            counts[name] = sum_carried_count(name)
        return counts

    # Lowering

    def lower_formula(self, formula: Formula) -> Formula:
        """Lower the function calls in `formula`, without guards for empty or invalid segments.

        A weighted quantile remains one node, so that inference can recognize it. `Plan` expands it.
        """
        lower_node = partial(
            self._lower_node,
            is_used=self.build_used_filter([formula]),
            drop_filters=self._build_drop_filters([formula]),
        )
        return rewrite_nodes(rewrite_nodes([formula], _clip_nested_means), lower_node)[0]

    def _lower_node(
        self, node: Formula, is_used: Formula, drop_filters: Sequence[Formula] = ()
    ) -> Formula:
        """Lower one node, whose arguments are already lowered."""
        match node.op:
            case Op.ROLE if node.value.kind == "attribute":
                # An aggregate would skip a null, whereas a NaN makes it undefined.
                return where(is_present(node), node, UNDEFINED)
            case Op.LAG if self.time_semantics is not None:
                return self.time_semantics.lower_lag(node)
            case Op.AGGREGATE_CALL | Op.WINDOW_CALL:
                row_filter = all_of([is_used, node.row_filter, *_build_lag_filters(node.args)])
                if _is_scale(node):
                    return self._lower_scale(node, row_filter)
                weight = WEIGHT if self.is_weighted else ONE
                return _lower_call(node, weight, all_of([row_filter, *drop_filters]))
        return node

    def _lower_scale(self, call: Formula, row_filter: Formula) -> Formula:
        """Lower a call of `to_scale` or `history_mean`."""
        term = call.term
        if call.value.function is Function.SCALE:
            return where(term > 0, term, UNDEFINED)
        if self.has_train:
            mean = make_node(Op.TRAIN_MEAN, term, _build_train_filter(term))
        else:
            mean = make_node(Op.SERIES_MEAN, term, row_filter)
        if not self.drop_leading_zeros:
            return mean
        has_started = make_node(Op.CUMULATIVE, to_numeric(abs(ACTUAL) > 0)) > 0
        return substitute_nodes([mean], {ACTUAL: where(has_started, ACTUAL, UNDEFINED)})[0]


def _is_scale(node: Formula) -> bool:
    return node.op is Op.WINDOW_CALL and node.value.function in (
        Function.SCALE,
        Function.HISTORY_MEAN,
    )


def _lower_call(call: Formula, weight: Formula, row_filter: Formula) -> Formula:
    """Lower any function call but a scale. `weight` is `ONE` if the query is unweighted."""
    term = call.term
    total_weight = make_node(Op.SUM, weight, row_filter)
    total = make_node(Op.SUM, term if weight is ONE else weight * term, row_filter)
    match call.value.function:
        case Function.COUNT:
            return count_rows(row_filter)
        case Function.TOTAL:
            return total
        case Function.MEAN:
            return total / total_weight
        case Function.CLIPPED_MEAN:
            defined_filter = _exclude_undefined(row_filter, term)
            low = make_node(Op.MIN, term, defined_filter)
            high = make_node(Op.MAX, term, defined_filter)
            clipped_below = apply_operation(Op.AT_LEAST, total / total_weight, low)
            return -apply_operation(Op.AT_LEAST, -clipped_below, -high)
        case Function.COVARIANCE:
            return make_node(Op.COMOMENT, term, call.other, weight, row_filter) / total_weight
        case Function.CUMULATIVE:
            return make_node(Op.CUMULATIVE, where(row_filter, term, 0))
    return _lower_order_statistic(call, weight, row_filter)


def _lower_order_statistic(call: Formula, weight: Formula, row_filter: Formula) -> Formula:
    """Lower a rank, minimum, maximum or quantile. One undefined row makes the result undefined."""
    term = call.term
    function, level = call.value
    defined_filter = _exclude_undefined(row_filter, term)

    def guard_aggregate(aggregate: Formula) -> Formula:
        guarded = where(count_rows(row_filter) > 0, aggregate, UNDEFINED)
        if defined_filter is row_filter:
            return guarded
        return where(count_rows(row_filter & ~is_defined(term)) == 0, guarded, UNDEFINED)

    match function:
        case Function.RANK:
            midrank = make_node(Op.MIDRANK, term, weight, defined_filter)
            total_weight = make_node(Op.SUM, weight, row_filter)
            return make_node(Op.DIV, midrank, guard_aggregate(total_weight))
        case Function.MIN:
            return guard_aggregate(make_node(Op.MIN, term, defined_filter))
        case Function.MAX:
            return guard_aggregate(make_node(Op.MAX, term, defined_filter))
    interpolate = function is Function.QUANTILE
    return guard_aggregate(
        lower_quantile(term, level, weight, defined_filter, interpolate=interpolate)
    )


def _exclude_undefined(row_filter: Formula, term: Formula) -> Formula:
    """Restrict `row_filter` to rows where `term` is not NaN, which engines sort differently."""
    if is_present(term) in set(split_conjunction(row_filter)):
        return row_filter
    return row_filter & is_defined(term)


def _clip_nested_means(node: Formula) -> Formula:
    """Clip the means that a row expression reads, so that `x - mean(x)` is 0 for a constant x."""

    def clip_mean(inner: Formula) -> Formula:
        if inner.op is Op.AGGREGATE_CALL and inner.value.function is Function.MEAN:
            return make_node(inner.op, *inner.args, value=Call(Function.CLIPPED_MEAN))
        return inner

    if not node.per_row:
        return node
    args = [arg if arg.per_row else rewrite_nodes([arg], clip_mean)[0] for arg in node.args]
    return make_node(node.op, *args, value=node.value)


def _find_row_inputs(terms: Iterable[Formula]) -> list[Formula]:
    """Return the roles, time windows and reductions that `terms` read directly."""

    def is_input(node: Formula) -> bool:
        return node.op in TIME_WINDOWS or node.op in REDUCTIONS or node.op is Op.ROLE

    return [node for node in walk_nodes(terms, stop=is_input) if is_input(node)]


def _build_lag_filters(terms: Iterable[Formula]) -> list[Formula]:
    """Return, for each lag that `terms` read, the condition that the lagged value exists."""
    return [is_present(node) for node in _find_row_inputs(terms) if node.op in LAGS]


def _build_train_filter(term: Formula) -> Formula:
    """Return the condition that a row of the training data has every input of `term`."""
    unsupported = REDUCTIONS | (TIME_WINDOWS - LAGS)
    if any(node.op in unsupported for node in walk_nodes([term])):
        raise TypeError(
            "history_mean(): with train=, term must be arithmetic on columns and their lags; "
            "remove the aggregate and window functions from it"
        )
    return all_of(map(is_present, _find_row_inputs([term])))
