"""Estimands: the values of a query that need a standard error, and the type of their variance."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.engines import Array
from frame_metrics.formula.graph import Formula
from frame_metrics.formula.operations import Op
from frame_metrics.inference.aggregation import group_rows
from frame_metrics.planning import influence
from frame_metrics.planning.outputs import ValueName, ValuePart
from frame_metrics.planning.quantiles import Quantile
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows


@dataclass(frozen=True, eq=False)
class Estimand:
    """A metric's value, or a difference or sum of two models' values, as lowered formulas.

    Attributes:
        metric_name: The key of the metric in the query.
        formula: The value, as an aggregate expression.
        differentiable_formula: The same value, rewritten so that its influence function includes
            each row's effect on the scale of its series.
        row_filter: The condition that a row contributes to the value.
        quantile: Set if the value is a single quantile, whose interval uses order statistics.
    """

    metric_name: str
    formula: Formula
    differentiable_formula: Formula
    row_filter: Formula
    quantile: Quantile | None

    @property
    def row_count(self) -> Formula:
        return count_rows(self.row_filter)

    @property
    def is_mergeable(self) -> bool:
        """Whether the value can be computed from merged sums and co-moments."""
        return influence.is_mergeable(self.differentiable_formula)

    def build_influence_function(self) -> Formula:
        """Return each row's influence on the value; for a quantile, on its level."""
        if self.quantile is not None:
            return self.quantile.build_level_influence()
        return influence.build_influence(self.differentiable_formula)


class VarianceEstimate(NamedTuple):
    """The sampling distribution of an estimand, as arrays with one element per segment.

    `skewness` is that of the estimate, not of the rows. `unit_count` is the number of rows,
    clusters or time blocks from which it was estimated.
    """

    variance: Array
    degrees_of_freedom: Array
    skewness: Array
    unit_count: Array

    def where(self, condition: Array, other: VarianceEstimate) -> VarianceEstimate:
        """Select this estimate in the segments where `condition` is true, and `other` elsewhere."""
        return VarianceEstimate(
            *(np.where(condition, left, right) for left, right in zip(self, other, strict=True))
        )


def build_estimands(
    backend: Backend, query: QuerySpec, keys: Sequence[Hashable]
) -> dict[ValueName, Estimand]:
    """Return each metric's value or, if the query has a baseline, the values that are tested."""
    has_random_scales = query.plan.scales_by_scored_rows and _has_whole_series(backend, query, keys)
    estimands = {}
    for name, metric_name in _get_metric_names(query).items():
        formula = query.formulas[name]
        lowered = query.semantics.lower_formula(formula)
        quantile = None
        if formula.op is Op.AGGREGATE_CALL and not query.averaging_keys:
            quantile = Quantile.from_reduction(next(iter(influence.compute_gradient(lowered))))
        estimands[name] = Estimand(
            metric_name=metric_name,
            formula=lowered,
            differentiable_formula=(
                influence.with_scale_influence(lowered) if has_random_scales else lowered
            ),
            row_filter=query.semantics.build_row_filter(formula),
            quantile=quantile,
        )
    return estimands


def _get_metric_names(query: QuerySpec) -> dict[ValueName, str]:
    """Map the name of each estimand to the name of its metric."""
    if query.baseline is None:
        return {name: name for name in query.metrics}
    names: dict[ValueName, str] = {ValuePart("difference", name): name for name in query.metrics}
    for name, metric in query.metrics.items():
        if metric.direction == "closest":  # see `comparison._compare_metric`
            names[ValuePart("sum", name)] = name
    return names


def _has_whole_series(backend: Backend, query: QuerySpec, keys: Sequence[Hashable]) -> bool:
    """Whether each series lies in one segment, so that its scale depends on that segment only."""
    series_keys = query.get_series_keys(keys)
    combined_keys = list(dict.fromkeys([*series_keys, *query.get_finest_keys(keys)]))
    if combined_keys == series_keys:
        return True
    combinations = backend.get_distinct(combined_keys)
    series = group_rows(
        combinations.get_keys(series_keys), combinations.row_count, series_keys, query.engine
    )
    return series.group_count == combinations.row_count
