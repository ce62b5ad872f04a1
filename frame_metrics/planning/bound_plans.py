"""The plans of many models, which are bound to each model's columns only on request.

Binding a plan takes about a millisecond, which is longer than scoring a small model. Models that
differ only in their column names share one template instead.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, overload

from frame_metrics.formula.roles import PREDICTED, Binding, find_role_nodes
from frame_metrics.planning.plan import Plan, bind_plan, drop_zero_auxiliaries

MIN_TEMPLATE_MODELS = 8
_PLACEHOLDER_MODEL = "frame_metrics placeholder model"

# Maps each model-specific column of a template to the column of one model.
type ColumnMapping = Mapping[Hashable, Hashable]


class PlanTemplate(NamedTuple):
    """A plan that is bound to a placeholder model.

    Attributes:
        predicted: The placeholder's column of predictions.
        mappings: The columns of each model that the template stands for, by model index.
    """

    plan: Plan
    predicted: Hashable
    mappings: dict[int, ColumnMapping]


@dataclass(frozen=True, eq=False)
class LazyPlans(Sequence[Plan]):
    """`role_plan` bound to each of `bindings`, with the `zero_auxiliaries` replaced by 0."""

    role_plan: Plan
    bindings: Sequence[Binding]
    zero_auxiliaries: frozenset[str] = frozenset()
    _plans: dict[int, Plan] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.bindings)

    @overload
    def __getitem__(self, index: int) -> Plan: ...
    @overload
    def __getitem__(self, index: slice) -> list[Plan]: ...
    def __getitem__(self, index: int | slice) -> Plan | list[Plan]:
        if isinstance(index, slice):
            return [self[model_index] for model_index in range(len(self))[index]]
        if index not in self._plans:
            self._plans[index] = self._bind_plan(self.bindings[index])
        return self._plans[index]

    def _bind_plan(self, binding: Binding) -> Plan:
        plan = bind_plan(self.role_plan, binding)
        return drop_zero_auxiliaries(plan, self.zero_auxiliaries) if self.zero_auxiliaries else plan

    @cached_property
    def templates(self) -> list[PlanTemplate]:
        """One template for each set of models that have the same shared columns and margins."""
        roles = [node.value for node in find_role_nodes(self.role_plan.outputs)]
        indices_by_placeholder: dict[Binding, list[int]] = {}
        for index, binding in enumerate(self.bindings):
            placeholder = copy.replace(binding, predicted=_PLACEHOLDER_MODEL)
            indices_by_placeholder.setdefault(placeholder, []).append(index)

        templates = []
        for placeholder, indices in indices_by_placeholder.items():
            model_roles = {
                placeholder.get_column(role): role
                for role in roles
                if placeholder.get_column(role) != self.bindings[indices[0]].get_column(role)
            }
            mappings: dict[int, ColumnMapping] = {
                index: {
                    name: self.bindings[index].get_column(role)
                    for name, role in model_roles.items()
                }
                for index in indices
            }
            predicted = placeholder.get_column(PREDICTED.value)
            templates.append(PlanTemplate(self._bind_plan(placeholder), predicted, mappings))
        return templates


def bind_plans(role_plan: Plan, bindings: Sequence[Binding]) -> Sequence[Plan]:
    """Return `role_plan` bound to each model's columns; lazily if there are many models."""
    if len(bindings) >= MIN_TEMPLATE_MODELS:
        return LazyPlans(role_plan, bindings)
    return [bind_plan(role_plan, binding) for binding in bindings]


def drop_auxiliaries(plans: Sequence[Plan], zero_names: frozenset[str]) -> Sequence[Plan]:
    """Apply `drop_zero_auxiliaries` to each of `plans`."""
    if isinstance(plans, LazyPlans):
        return LazyPlans(plans.role_plan, plans.bindings, plans.zero_auxiliaries | zero_names)
    return [drop_zero_auxiliaries(plan, zero_names) for plan in plans]


def find_plan_columns(plans: Sequence[Plan], *, in_training_data: bool = False) -> list[Hashable]:
    """Return the distinct numeric columns that `plans` read, in order of first use."""

    def get_columns(plan: Plan) -> list[Hashable]:
        return plan.train_columns if in_training_data else plan.columns

    if not isinstance(plans, LazyPlans):
        return list(dict.fromkeys(name for plan in plans for name in get_columns(plan)))
    columns_by_model = {
        index: [mapping.get(name, name) for name in get_columns(template.plan)]
        for template in plans.templates
        for index, mapping in template.mappings.items()
    }
    return list(
        dict.fromkeys(name for index in range(len(plans)) for name in columns_by_model[index])
    )
