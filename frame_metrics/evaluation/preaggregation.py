"""The `sum_to` option: one query sums the rows to totals, and a second one scores the totals."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from frame_metrics.backends.base import Backend
from frame_metrics.backends.dispatch import create_backend
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.layout import Layer, ResultLayout
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.backends.state import SegmentState
from frame_metrics.errors import format_value
from frame_metrics.formula.graph import UNDEFINED, Formula, all_of, is_present, make_node, where
from frame_metrics.formula.operations import TRAIN_WINDOWS, Op
from frame_metrics.formula.roles import ACTUAL, WEIGHT, Role, find_role_nodes
from frame_metrics.planning.column_names import (
    ComputedKey,
    get_label,
    is_name_or_computed_key,
    omit_none,
    to_list,
)
from frame_metrics.planning.computed_keys import HorizonKey, PeriodKey
from frame_metrics.planning.outputs import Outputs
from frame_metrics.planning.plan import Plan
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import (
    MISSING_ROWS,
    Violation,
    count_rows,
    make_carried_count,
    sum_carried_count,
)
from frame_metrics.planning.time_semantics import TimeViolation


class TotalsLayout(ResultLayout):
    """One row for each total. `sources` has each column's model index and auxiliary aggregate."""

    def __init__(self, sources: Mapping[Hashable, tuple[int, str]]) -> None:
        self._sources = sources
        self.column_names = list(sources)

    def build_layers[Item](self, by_model: Sequence[Outputs[Item]]) -> list[Layer[Item]]:
        values = {
            column: by_model[model_index].auxiliaries[name]
            for column, (model_index, name) in self._sources.items()
        }
        return [Layer({}, {}, values)]


class SubtotalsBackend(InMemoryBackend):
    """Replaces the rows by their sums at a finer level. Its columns are the keys of that level."""

    def __init__(self, state: SegmentState, plan: Plan) -> None:
        super().__init__(Frame.from_columns(state.keys.adapter, state.keys.columns))
        self._state = state
        self._plan = plan

    def roll_up(self, keys: Sequence[Hashable], layout: TotalsLayout) -> Backend:
        """Return the totals by `keys`, each of which is a column of this backend."""
        state = copy.replace(self._state, keys=self.frame.get_keys(keys))
        return create_backend(layout.build_table(state.roll_up(keys).finalize(self._plan)))


class PreAggregation:
    """The queries that sum rows to the `sum_to` keys of `query`, and that score those totals.

    Each model has its own total of the actual values, because each has its own incomplete rows.
    """

    def __init__(self, query: QuerySpec) -> None:
        if not all(map(is_name_or_computed_key, to_list(query.sum_to))):
            raise TypeError("sum_to takes names of columns, fm.period, fm.bins or fm.horizon")
        for name, metric in query.metrics.items():
            if not metric.supports_sum_to:
                raise ValueError(
                    f"sum_to is not supported for metric {name!r}: it reads quantiles, bounds or a "
                    "precomputed scale, which do not add up; remove it from metrics"
                )
        self._query = query
        self.keys = list(dict.fromkeys([*to_list(query.sum_to), *omit_none(query.cutoff)]))
        self._labels = list(map(get_label, self.keys))

    @property
    def training_keys(self) -> list[Hashable]:
        """The keys to sum the training data by, which has no cutoff and no horizon."""
        cutoff = omit_none(self._query.cutoff)
        return [key for key in self.keys if key not in cutoff and not isinstance(key, HorizonKey)]

    @property
    def _possible_violations(self) -> tuple[str, ...]:
        """The violations in rows whose counts each total must carry."""
        semantics = self._query.semantics
        violations = []
        if semantics.is_weighted:
            violations.append(Violation.INVALID_WEIGHT)
        if semantics.raise_on_missing:
            violations.append(Violation.MISSING_VALUE)
        if semantics.time_semantics is not None and semantics.time_semantics.is_panel:
            violations.append(Violation.DUPLICATE_ROW)
        return tuple(violations)

    def build_row_query(self) -> tuple[QuerySpec, TotalsLayout]:
        """Return the query that sums the rows, and the layout of the table of totals."""
        query = self._query
        semantics = query.semantics
        formulas = list(query.formulas.values())
        roles = [*semantics.get_required_roles(()), *find_role_nodes(formulas)]
        roles = [role for role in roles if role is not WEIGHT]
        row_filter = semantics.build_used_filter(formulas)
        totals = {
            str(role.value): _build_total(role, row_filter, semantics.is_weighted) for role in roles
        }
        missing_count = count_rows(~semantics.build_complete_filter(formulas))
        counts = {**query.auxiliaries, MISSING_ROWS: missing_count}
        if semantics.raise_on_missing:
            counts[Violation.MISSING_VALUE] = missing_count
        row_query = copy.replace(
            query,
            metrics={},
            auxiliaries=counts | totals,
            sum_to=None,
            average_over=None,
            average_weight=None,
        )

        auxiliary_by_role = {role.value: str(role.value) for role in roles}
        for name in [*counts, *self._possible_violations]:
            # Among the rows, a duplicate is counted as an ambiguous time.
            source = TimeViolation.AMBIGUOUS if name == Violation.DUPLICATE_ROW else name
            auxiliary_by_role[make_carried_count(name).value] = source
        return row_query, self._build_layout(auxiliary_by_role, range(len(query.bindings)))

    def build_training_query(self, filters: Sequence[Formula]) -> tuple[QuerySpec, TotalsLayout]:
        """Return the query that sums the training rows that satisfy `filters`, and its layout.

        A total with a missing row is missing, because its drop and recovery would inflate a scale.
        """
        query = self._query
        training_windows = (node for node in query.plan.nodes if node.op in TRAIN_WINDOWS)
        roles = [role for role in find_role_nodes(training_windows) if role.value.kind != "clock"]
        roles = [ACTUAL, *roles]
        is_weighted = query.weight is not None
        contributes = list(filters)
        if is_weighted:
            contributes.append(~(is_present(WEIGHT) & (WEIGHT == 0)))
        totals = {}
        for role in roles:
            is_valid = is_present(role)
            if is_weighted:
                is_valid = is_valid & is_present(WEIGHT) & (WEIGHT > 0)
            total = _build_total(role, all_of([is_valid, *filters]), is_weighted)
            missing_count = count_rows(all_of([~is_valid, *contributes]))
            totals[str(role.value)] = where(missing_count == 0, total, UNDEFINED)

        # Training data has no predictions, so each distinct actual column takes both roles.
        actuals = list(dict.fromkeys(binding.actual for binding in query.bindings))
        training_query = QuerySpec(actuals, actuals, {}, weight=query.weight, auxiliaries=totals)
        model_indices = [actuals.index(binding.actual) for binding in query.bindings]
        auxiliary_by_role = {role.value: str(role.value) for role in roles}
        return training_query, self._build_layout(auxiliary_by_role, model_indices)

    def _build_layout(
        self, auxiliary_by_role: Mapping[Role, str], model_indices: Sequence[int]
    ) -> TotalsLayout:
        """Return the layout that has the columns which `build_totals_query` reads."""
        bindings = self.build_totals_query().bindings
        return TotalsLayout(
            {
                binding.get_column(role): (model_index, auxiliary)
                for binding, model_index in zip(bindings, model_indices, strict=True)
                for role, auxiliary in auxiliary_by_role.items()
            }
        )

    def build_totals_query(self) -> QuerySpec:
        """Return the query that scores the totals. Their series are the keys other than time."""
        query = self._query
        time_column = get_totals_time_column(query.sum_to, query.order_by)
        periods = [key for key in self.keys if isinstance(key, PeriodKey)]
        self._validate_time_keys(time_column, has_periods=bool(periods))
        step = next((key.every for key in periods if key.column == time_column), query.step)
        time_labels = {time_column, query.cutoff}
        time_labels |= {
            key.label for key in self.keys if isinstance(key, ComputedKey) and key.is_time
        }

        actuals = []
        epsilons = dict(query.epsilons)
        for binding in query.bindings:
            actuals.append(f"{binding.actual} for {binding.predicted}")
            epsilons[actuals[-1]] = query.epsilons.get(binding.actual, 0)
        average_over: Any = query.average_over
        if not isinstance(average_over, str | None):
            average_over = self._replace_summed_keys(average_over)
        return copy.replace(
            query,
            actual=actuals,
            predicted=query.models,
            epsilons=epsilons,
            average_over=average_over,
            sum_to=None,
            carried_violations=self._possible_violations,
            weight=None,
            series=[label for label in self._labels if label not in time_labels],
            order_by=time_column,
            cutoff=None if time_column is None else query.cutoff,
            step=None if time_column is None else step,
            auxiliaries={name: sum_carried_count(name) for name in query.auxiliaries},
        )

    def _validate_time_keys(self, time_column: Hashable, has_periods: bool) -> None:
        query = self._query
        if time_column is None and (
            name := next(filter(query.needs_time_order, query.metrics), None)
        ):
            raise ValueError(
                f"{name} has lags or a scale, so sum_to must include order_by= or a period of it; "
                f"its keys are {format_value(self._labels)}"
            )
        if query.cutoff is not None and query.training_value_columns and has_periods:
            raise ValueError(
                "sum_to cannot include a period with both cutoff= and train=, because a period of "
                "train may extend past a cutoff; sum to the order_by column itself"
            )

    def translate_keys(self, by: object) -> object:
        """Return `by` as it applies to the totals, where each summed key is a stored column."""
        if not isinstance(by, ComputedKey | list | str):
            return by
        keys = self._replace_summed_keys(by)
        for key in [*keys, *self.build_totals_query().averaging_keys]:
            name = key.column if isinstance(key, ComputedKey) else key
            if isinstance(name, str) and name not in self._labels:
                raise ValueError(
                    f"totals have only the keys of sum_to; add {format_value(key)} to sum_to"
                )
        return keys

    def _replace_summed_keys(self, keys: object) -> list[Hashable]:
        return [
            key.label if isinstance(key, ComputedKey) and key in self.keys else key
            for key in to_list(keys)
        ]


def get_totals_time_column(sum_to: object, order_by: Hashable) -> Hashable:
    """Return the column that orders the totals in time, or None if they have none."""
    keys = [key for key in to_list(sum_to) if isinstance(key, Hashable)]
    periods = [key for key in keys if isinstance(key, PeriodKey)]
    time_column = periods[0].column if periods and order_by is None else order_by
    return time_column if time_column in map(get_label, keys) else None


def _build_total(role: Formula, row_filter: Formula, is_weighted: bool) -> Formula:
    """Return the sum of a role over the filtered rows, which is undefined if there are none."""
    if role.value.kind == "attribute":
        # An attribute is not weighted, and a missing value makes its total undefined.
        term = where(is_present(role), role, UNDEFINED)
    else:
        term = WEIGHT * role if is_weighted else role
    return where(count_rows(row_filter) > 0, make_node(Op.SUM, term, row_filter), UNDEFINED)
