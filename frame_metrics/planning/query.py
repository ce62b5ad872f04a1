"""The query specification: the metrics, columns and options of a call, without any data."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from typing import Literal, get_args

from frame_metrics.errors import format_value, require_choice, require_distinct
from frame_metrics.formula import Formula, column, mean
from frame_metrics.formula.roles import (
    Binding,
    compute_rounding_margin,
    is_model_specific,
    with_baseline_roles,
)
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.aggregation import Aggregation, Engine
from frame_metrics.planning.bound_plans import bind_plans, find_plan_columns
from frame_metrics.planning.column_names import (
    Columns,
    ComputedKey,
    get_label,
    get_stored_columns,
    is_list_like,
    omit_none,
    to_list,
    validate_column_name,
)
from frame_metrics.planning.outputs import AVERAGING_WEIGHT, ValueName, ValuePart
from frame_metrics.planning.plan import Plan, build_averaging_plan, build_plan
from frame_metrics.planning.semantics import Semantics
from frame_metrics.planning.time_semantics import TimeSemantics
from frame_metrics.planning.times import parse_step

type Missing = Literal["drop", "raise"]
type KeepOrDrop = Literal["keep", "drop"]

DEFAULT_METRICS = ("a20", "rmse", "mae", "mape", "wmape", "bias", "r2")
_OPTION_CHOICES = {
    "missing": get_args(Missing.__value__),
    "engine": get_args(Engine.__value__),
    "leading_zeros": get_args(KeepOrDrop.__value__),
    "undefined": get_args(KeepOrDrop.__value__),
}
_SINGLE_COLUMN_OPTIONS = (
    "weight",
    "order_by",
    "cutoff",
    "average_weight",
    "model",
    "quantile_level",
    "sample_id",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class QueryOptions:
    """The options that every scoring call accepts. `train` is data, so the backend holds it."""

    weight: Hashable | None = None
    missing: Missing = "drop"
    engine: Engine = "auto"
    series: Columns | None = None
    order_by: Hashable | None = None
    cutoff: Hashable | None = None
    step: str | float | None = None
    leading_zeros: KeepOrDrop = "keep"
    undefined: KeepOrDrop = "keep"
    average_over: Columns | None = None
    average_weight: Hashable | None = None
    sum_to: Columns | None = None
    model: Hashable | None = None
    quantile_level: Hashable | None = None
    sample_id: Hashable | None = None
    forecast_unit: Columns | None = None

    def __post_init__(self) -> None:
        for option, choices in _OPTION_CHOICES.items():
            require_choice(option, getattr(self, option), choices)
        for option in _SINGLE_COLUMN_OPTIONS:
            if getattr(self, option) is not None:
                validate_column_name(option, getattr(self, option))
        if self.cutoff is not None and self.order_by is None:
            raise ValueError(
                f"cutoff={format_value(self.cutoff)} needs order_by=, the time column that the "
                "cutoff is compared with"
            )
        if self.step not in (None, "row") and self.order_by is None:
            raise ValueError(
                f"step={format_value(self.step)} needs order_by=, the time column that the step "
                "applies to"
            )
        if self.average_weight is not None and self.average_over is None:
            raise ValueError(
                f"average_weight={format_value(self.average_weight)} needs average_over=, the "
                "keys of the groups to average"
            )
        self._validate_long_forecasts()

    def _validate_long_forecasts(self) -> None:
        if self.quantile_level is not None and self.sample_id is not None:
            raise ValueError(
                f"quantile_level={format_value(self.quantile_level)} cannot be combined with "
                f"sample_id={format_value(self.sample_id)}; a row is a quantile or a sample"
            )
        if self.quantile_level is None and self.sample_id is None:
            if self.forecast_unit is not None:
                raise ValueError(
                    f"forecast_unit={format_value(self.forecast_unit)} needs quantile_level= or "
                    "sample_id=, the column that tells the rows of a forecast apart"
                )
        elif not self.forecast_keys:
            raise ValueError(
                "a row per quantile or sample needs forecast_unit=, the columns that identify one "
                "forecast of a model; series=, order_by= and cutoff= are its default"
            )

    @property
    def forecast_keys(self) -> list[Hashable]:
        """The columns that identify one forecast of a model; empty unless it has several rows."""
        if self.quantile_level is None and self.sample_id is None:
            return []
        keys = to_list(self.forecast_unit)
        if self.forecast_unit is None:
            keys = to_list(self.series) + omit_none(self.order_by, self.cutoff)
        return [key for key in keys if key != self.model]

    @property
    def averaging_keys(self) -> list[Hashable]:
        """The keys of the groups that are scored separately and then averaged."""
        is_over_series = isinstance(self.average_over, str) and self.average_over == "series"
        if is_over_series and self.series is not None:
            return to_list(self.series) + omit_none(self.cutoff)
        return to_list(self.average_over)

    def get_finest_keys(self, keys: Sequence[Hashable]) -> list[Hashable]:
        """Return the keys of the groups that are aggregated directly from rows."""
        return list(dict.fromkeys([*keys, *self.averaging_keys]))

    def get_series_keys(self, keys: Sequence[Hashable]) -> list[Hashable]:
        """Return the keys that identify a series. Without `series`, each group is one series.

        The cutoff and keys computed from time never identify a series.
        """
        candidates = self.get_finest_keys(keys) if self.series is None else to_list(self.series)
        cutoff = omit_none(self.cutoff)
        return [
            key
            for key in candidates
            if key not in cutoff and not (isinstance(key, ComputedKey) and key.is_time)
        ]

    def get_timeline_keys(self, keys: Sequence[Hashable]) -> list[Hashable]:
        """Return the keys that partition lags: the series and the cutoff."""
        return self.get_series_keys(keys) + omit_none(self.cutoff)


OPTION_DEFAULTS = {option.name: option.default for option in fields(QueryOptions)} | {"train": None}


@dataclass(frozen=True, eq=False)
class QuerySpec(QueryOptions):
    """The metrics to compute for one or more models.

    Attributes:
        actual: One column of actual values, or one for each model.
        predicted: The column of predictions of each model.
        metrics: The metrics, by output name.
        has_train: Whether scales are computed from training data.
        with_std: Whether to add the standard deviation of the averaged groups.
        baseline: A column of reference predictions. Each model is then scored on the rows that it
            shares with the baseline, and each metric gains the value parts "baseline",
            "difference" and "sum".
        also_required: Further columns in which a missing value makes the row missing.
        auxiliaries: Further aggregates over roles, to which no missing-value rule is applied.
        epsilons: The machine epsilon of each column with less precision than float64.
        pivoted_columns: The metrics' own columns that `model=` has split into one for each model,
            and the statistics of each model's quantiles or samples.
        quantile_levels: The levels of the input's quantiles, or those at which its samples are
            scored. Empty for point forecasts.
        carried_violations: After `sum_to`, the violations whose row counts the totals carry.
    """

    actual: Columns
    predicted: Columns
    metrics: Mapping[str, Metric]
    _: KW_ONLY
    has_train: bool = False
    with_std: bool = False
    baseline: Hashable | None = None
    also_required: Sequence[Hashable] = ()
    auxiliaries: Mapping[str, Formula] = field(default_factory=dict)
    epsilons: Mapping[Hashable, float] = field(default_factory=dict)
    pivoted_columns: frozenset[Hashable] = frozenset()
    quantile_levels: tuple[float, ...] = ()
    carried_violations: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        labels = list(map(get_label, self.models))
        require_distinct(labels, "predicted names the column {} twice; a dict can name each model")
        if self.cutoff is not None and self.plan.scales_by_scored_rows:
            raise ValueError(
                f"with cutoff={format_value(self.cutoff)}, a scaled metric needs train=, the "
                "training data up to each cutoff"
            )

    @cached_property
    def bindings(self) -> list[Binding]:
        """For each model, the column of each role."""
        return [
            Binding(
                actual,
                predicted,
                self.weight,
                self.baseline,
                self.order_by,
                self.cutoff,
                self._compute_rounding_margin(actual, predicted),
                self.pivoted_columns,
                self.carried_violations is not None,
                self._compute_rounding_margin(actual, self.baseline),
            )
            for actual, predicted in self._pair_columns()
        ]

    def _pair_columns(self) -> list[tuple[Hashable, Hashable]]:
        """Return the actual and the predicted column of each model."""
        for parameter, argument in (("actual", self.actual), ("predicted", self.predicted)):
            # A Series or an expression is data, not a list of names.
            if type(argument).__name__ in ("Series", "Expr"):
                validate_column_name(parameter, argument)
        actuals = to_list(self.actual)
        models = to_list(self.predicted)
        if not actuals or not models:
            raise ValueError("actual and predicted must each name at least one column")
        if not is_list_like(self.actual):
            actuals *= len(models)
        if len(actuals) != len(models):
            raise ValueError(
                f"actual and predicted differ in length: {len(actuals)} and {len(models)} columns; "
                "pass one actual column, or one for each prediction"
            )
        for name in actuals + models:
            validate_column_name("a column", name)
        return list(zip(actuals, models, strict=True))

    def _compute_rounding_margin(self, *columns: Hashable) -> float:
        return compute_rounding_margin(max(self.epsilons.get(name, 0) for name in columns))

    @cached_property
    def formulas(self) -> dict[ValueName, Formula]:
        """The formula of each output value, before the semantics are applied."""
        formulas: dict[ValueName, Formula] = {
            name: metric.formula for name, metric in self.metrics.items()
        }
        if self.baseline is not None:
            for name, metric in self.metrics.items():
                baseline_formula = with_baseline_roles(metric.formula, self.pivoted_columns)
                formulas[ValuePart("baseline", name)] = baseline_formula
                formulas[ValuePart("difference", name)] = metric.formula - baseline_formula
                formulas[ValuePart("sum", name)] = metric.formula + baseline_formula
        if self.average_weight is not None:
            formulas[AVERAGING_WEIGHT] = mean(column(self.average_weight, skip_missing=False))
        return formulas

    @cached_property
    def semantics(self) -> Semantics:
        """The missing-value, weight and time rules that the options select."""
        # Totals have unique keys, and a missing time is a key like any other unless a lag reads it.
        needs_valid_times = self.carried_violations is None or any(
            map(self.needs_time_order, self.metrics)
        )
        time_semantics = TimeSemantics(
            is_panel=self.series is not None and needs_valid_times,
            has_cutoff=self.cutoff is not None,
            step=parse_step(self.step),
            allow_uneven=self.step == "row",
        )
        semantics = Semantics(
            is_weighted=self.weight is not None,
            raise_on_missing=self.missing == "raise",
            has_train=self.has_train,
            drop_undefined=self.undefined == "drop",
            drop_leading_zeros=self.leading_zeros == "drop",
            time_semantics=None if self.order_by is None else time_semantics,
            also_required=tuple(map(column, self.also_required)),
            carried_violations=self.carried_violations,
        )
        if self.baseline is None:
            return semantics
        model_roles = semantics.get_required_roles(self.formulas.values())
        baseline_roles = [with_baseline_roles(role, self.pivoted_columns) for role in model_roles]
        return copy.replace(semantics, also_required=(*model_roles, *baseline_roles))

    @cached_property
    def plan(self) -> Plan:
        """The plan over roles, which all models share."""
        return build_plan(
            self.semantics, tuple(self.formulas.items()), tuple(self.auxiliaries.items())
        )

    @cached_property
    def plans(self) -> Sequence[Plan]:
        """For each model, the plan bound to its columns."""
        return bind_plans(self.plan, self.bindings)

    @property
    def averaging_plan(self) -> Plan:
        """The plan that averages the scores of the averaging groups."""
        return build_averaging_plan(self.plan, self.undefined == "drop", self.with_std)

    @property
    def models(self) -> list[Hashable]:
        return [binding.predicted for binding in self.bindings]

    @property
    def is_ordered(self) -> bool:
        """Whether the plan contains lags or scales, which require time order."""
        return bool(self.plan.time_windows)

    @cached_property
    def numeric_columns(self) -> list[Hashable]:
        return find_plan_columns(self.plans)

    @property
    def training_value_columns(self) -> list[Hashable]:
        return find_plan_columns(self.plans, in_training_data=True)

    @property
    def key_columns(self) -> list[Hashable]:
        """The columns that the options use as keys or times."""
        return [*to_list(self.series), *self.averaging_keys, *omit_none(self.order_by, self.cutoff)]

    def get_required_columns(self, keys: Sequence[Hashable] = ()) -> list[Hashable]:
        """Return every column that must exist to score by `keys`."""
        return get_stored_columns([*self.numeric_columns, *self.key_columns, *keys])

    def get_training_columns(self, keys: Sequence[Hashable] = ()) -> list[Hashable]:
        """Return every column that the training data must have to score by `keys`."""
        value_columns = self.training_value_columns
        if not value_columns:
            return []
        key_columns = self.get_series_keys(keys) + omit_none(self.order_by)
        return get_stored_columns(value_columns + key_columns)

    def needs_time_order(self, metric_name: str) -> bool:
        """Return whether the named metric contains lags or scales."""
        return bool(plan_metric(self.metrics[metric_name]).time_windows)

    def with_baseline(self, baseline: Hashable) -> QuerySpec:
        validate_column_name("baseline", baseline)
        return copy.replace(self, baseline=baseline)

    def with_shared_rows(self) -> QuerySpec:
        """Return the query restricted to the rows that every model predicted."""
        model_roles = [
            node.value
            for node in self.semantics.get_required_roles(self.formulas.values())
            if is_model_specific(node.value, self.pivoted_columns)
        ]
        columns = [binding.get_column(role) for binding in self.bindings for role in model_roles]
        return copy.replace(self, also_required=columns)

    def select_models(self, indices: Sequence[int]) -> QuerySpec:
        """Return the query for only the models at `indices`."""
        bindings = [self.bindings[index] for index in indices]
        return copy.replace(
            self,
            actual=[binding.actual for binding in bindings],
            predicted=[binding.predicted for binding in bindings],
        )

    def to_aggregation(self, keys: Sequence[Hashable] = ()) -> Aggregation:
        """Return the work that a backend executes to score this query by `keys`."""
        return self._build_aggregation(keys) if keys else self._ungrouped_aggregation

    @cached_property
    def _ungrouped_aggregation(self) -> Aggregation:
        """Cached, because a loop over small frames reuses one query."""
        return self._build_aggregation(())

    def _build_aggregation(self, keys: Sequence[Hashable]) -> Aggregation:
        averaging_keys = self.averaging_keys
        return Aggregation(
            role_plan=self.plan,
            plans=self.plans,
            keys=keys,
            averaging_keys=averaging_keys,
            averaging_plan=self.averaging_plan if averaging_keys else None,
            series_keys=self.get_series_keys(keys) if self.is_ordered else (),
            order_by=self.order_by,
            cutoff=self.cutoff,
            engine=self.engine,
        )


def plan_metric(metric: Metric) -> Plan:
    """Return the plan over roles of one metric, under the default options."""
    return build_plan(Semantics(), ((metric.name, metric.formula),))
