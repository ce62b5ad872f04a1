"""The unit of work that a backend executes: bound plans, and the keys to group by."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from frame_metrics.formula.graph import Formula, is_present
from frame_metrics.formula.roles import find_column_names, make_column_node
from frame_metrics.planning.bound_plans import find_plan_columns
from frame_metrics.planning.column_names import get_stored_columns, omit_none
from frame_metrics.planning.outputs import Outputs, RowCounts, ValueName
from frame_metrics.planning.plan import Plan
from frame_metrics.planning.semantics import count_rows

type Engine = Literal["auto", "numpy", "compiled"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Aggregation:
    """A group-by over named columns. It refers to no metric and no user option.

    Attributes:
        role_plan: The plan over roles, which finalizes the state of any model.
        plans: For each model, `role_plan` bound to that model's columns.
        keys: The columns that identify a segment of the result.
        averaging_keys: Further keys. Rows are first aggregated by `finest_keys`, and
            `averaging_plan` then averages those groups within each segment.
        averaging_plan: None if there are no `averaging_keys`.
        series_keys: The columns that identify a series, in the rows and in the training data.
        order_by: The time column of lags and scales. Without it, they follow the row order.
        cutoff: The column of forecast origins. Lags restart at each cutoff.
        engine: How the array engine runs its scans.
    """

    role_plan: Plan
    plans: Sequence[Plan]
    keys: Sequence[Hashable] = ()
    averaging_keys: Sequence[Hashable] = ()
    averaging_plan: Plan | None = None
    series_keys: Sequence[Hashable] = ()
    order_by: Hashable | None = None
    cutoff: Hashable | None = None
    engine: Engine = "auto"

    @cached_property
    def finest_keys(self) -> list[Hashable]:
        """The keys of the groups that are aggregated directly from rows."""
        return list(dict.fromkeys([*self.keys, *self.averaging_keys]))

    @property
    def timeline_keys(self) -> list[Hashable]:
        """The keys that partition lags: the series and the cutoff."""
        return [*self.series_keys, *omit_none(self.cutoff)]

    @property
    def is_ordered(self) -> bool:
        """Whether the plans contain lags or scales, which require time order."""
        return bool(self.plans[0].time_windows)

    @property
    def numeric_columns(self) -> list[Hashable]:
        return find_plan_columns(self.plans)

    @property
    def training_value_columns(self) -> list[Hashable]:
        return find_plan_columns(self.plans, in_training_data=True)

    @property
    def columns(self) -> list[Hashable]:
        """Every column that is read from the rows."""
        names = [*self.numeric_columns, *self.finest_keys]
        if self.is_ordered:
            names += [*self.timeline_keys, *omit_none(self.order_by)]
        return get_stored_columns(names)

    @property
    def training_columns(self) -> list[Hashable]:
        """Every column that is read from the training data."""
        value_columns = self.training_value_columns
        if not value_columns:
            return []
        return get_stored_columns([*value_columns, *self.series_keys, *omit_none(self.order_by)])


def is_streamable(plan: Plan) -> bool:
    """Return whether `plan` can run on batches of rows, reading them once for each pass."""
    return plan.needs_only_scans and not plan.time_windows


def plan_column_formulas(formulas: Mapping[str, Formula]) -> Plan:
    """Return a plan whose values are `formulas`, which must read at least one named column.

    Every plan counts rows, so that a backend can tell which groups are empty. This plan counts
    the rows with and without a value in the first column.
    """
    has_value = is_present(make_column_node(find_column_names(formulas.values())[0]))
    present_count = count_rows(has_value)
    counts = RowCounts(used=present_count, missing=count_rows(~has_value), complete=present_count)
    values = dict[ValueName, Formula](formulas.items())
    return Plan.from_outputs(Outputs(counts, values, {}))
