"""The variance of an estimand on independent rows, by the delta method.

The variance is the centered sum of the rows' squared influence values, and the skewness follows
from their cubes. These power sums are computed in the same scan as the metrics.
"""

import copy
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.engines.state import finalize_state
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.formula.graph import ONE, ZERO, Formula
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import WEIGHT
from frame_metrics.inference.aggregation import name_auxiliaries
from frame_metrics.inference.estimands import Estimand, VarianceEstimate
from frame_metrics.planning import influence
from frame_metrics.planning.outputs import Outputs, ValueName
from frame_metrics.planning.plan import find_reductions
from frame_metrics.planning.query import QuerySpec

# The assumed rounding error of a power sum, relative to the sum of its terms' magnitudes.
_RELATIVE_ROUNDING_ERROR = 16 * sys.float_info.epsilon
# A skewness whose rounding error may exceed this is treated as lost to cancellation.
_MAX_SKEWNESS_ERROR = 1e-3


class RowVariance(NamedTuple):
    """An estimand's variance if the rows are independent.

    Attributes:
        estimate: The variance; its `unit_count` is Kish's effective sample size.
        tie_standard_error: What ties at a quantile add, in quadrature, under any dependence.
        has_cancellation: Whether rounding made the skewness of some segment unusable.
        square_concentration: See `influence.build_square_concentration`. It is 0 for a difference.
    """

    estimate: VarianceEstimate
    tie_standard_error: Array
    has_cancellation: bool
    square_concentration: Array | float = 0.0


@dataclass(frozen=True, eq=False)
class _VarianceFormulas:
    """The aggregate expressions from which a `RowVariance` is computed."""

    row_count: Formula
    effective_sample_size: Formula
    tie_standard_error: Formula
    square_concentration: Formula
    power_sums: influence.PowerSums

    def to_list(self) -> list[Formula]:
        return [
            self.row_count,
            self.effective_sample_size,
            self.tie_standard_error,
            self.square_concentration,
            *self.power_sums,
        ]


def compute_scores_and_row_variances(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    estimands: Mapping[ValueName, Estimand],
    max_segments: float,
) -> tuple[ScoreTable, list[dict[ValueName, RowVariance]]]:
    """Return the scores and each model's variances.

    One pass suffices unless a co-moment's power sums cancel, as for data far from zero. The
    query then runs again with centered influence values, which takes two passes.
    """
    scores, variances_by_model = _run_query(
        backend, query, keys, estimands, max_segments, single_pass=True
    )
    needs_centering = any(
        variances[name].has_cancellation and _has_comoment(estimand)
        for variances in variances_by_model
        for name, estimand in estimands.items()
    )
    if needs_centering:
        return _run_query(backend, query, keys, estimands, max_segments, single_pass=False)
    return scores, variances_by_model


def _has_comoment(estimand: Estimand) -> bool:
    return any(reduction.op is Op.COMOMENT for reduction in find_reductions([estimand.formula]))


def _run_query(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    estimands: Mapping[ValueName, Estimand],
    max_segments: float,
    *,
    single_pass: bool,
) -> tuple[ScoreTable, list[dict[ValueName, RowVariance]]]:
    """Run `query` with the reductions of the variances as additional auxiliary aggregates."""
    formulas_by_name = {
        name: _build_formulas(estimand, query, single_pass) for name, estimand in estimands.items()
    }
    auxiliary_names = name_auxiliaries(
        find_reductions(
            formula for formulas in formulas_by_name.values() for formula in formulas.to_list()
        )
    )
    auxiliaries = {name: reduction for reduction, name in auxiliary_names.items()}
    extended_query = copy.replace(query, auxiliaries={**query.auxiliaries, **auxiliaries})
    scores = compute_scores(backend, extended_query, keys, max_segments=max_segments)

    outputs_by_model = []
    variances_by_model = []
    for outputs in scores.by_model:
        sums = {reduction: outputs.auxiliaries[name] for reduction, name in auxiliary_names.items()}
        variances_by_model.append(
            {name: _compute_variance(formulas, sums) for name, formulas in formulas_by_name.items()}
        )
        requested = {
            name: outputs.auxiliaries[name] for name in query.plan.named_outputs.auxiliaries
        }
        # The arrays are views of one buffer. Copying them releases the power sums.
        outputs_by_model.append(Outputs(outputs.counts, outputs.values, requested).map(np.copy))
    return ScoreTable(scores.keys, outputs_by_model), variances_by_model


def _build_formulas(estimand: Estimand, query: QuerySpec, single_pass: bool) -> _VarianceFormulas:
    single_pass = single_pass and estimand.is_mergeable
    if single_pass:
        power_sums = influence.build_one_pass_power_sums(estimand.differentiable_formula)
    else:
        power_sums = influence.build_power_sums(
            estimand.build_influence_function(), estimand.row_filter
        )
    weight = ONE if query.weight is None else WEIGHT
    # The order statistics that bound a single quantile already account for ties.
    tied_formula = estimand.formula if estimand.quantile is None else ONE
    concentration = ZERO
    if query.baseline is None:
        concentration = influence.build_square_concentration(estimand.formula, single_pass)
    return _VarianceFormulas(
        row_count=estimand.row_count,
        effective_sample_size=influence.build_effective_sample_size(estimand.formula, weight),
        tie_standard_error=influence.build_tie_standard_error(tied_formula),
        square_concentration=concentration,
        power_sums=power_sums,
    )


def _compute_variance(formulas: _VarianceFormulas, sums: Mapping[Formula, Array]) -> RowVariance:
    """Convert raw power sums of the influence values to a variance and a skewness."""
    row_count, sample_size, tie_standard_error, concentration, *power_sums = finalize_state(
        formulas.to_list(), sums
    )
    first_sum, second_sum, third_sum, second_magnitude, third_magnitude = power_sums
    mean = first_sum / row_count
    rounding_error = _RELATIVE_ROUNDING_ERROR * (second_magnitude - np.abs(second_sum))
    centered_squares = np.maximum(second_sum - mean * first_sum, 0) + rounding_error
    centered_cubes = third_sum - 3 * mean * second_sum + 2 * mean**2 * first_sum
    cubed_scale = centered_squares * np.sqrt(centered_squares)
    is_cancelled = _RELATIVE_ROUNDING_ERROR * third_magnitude > _MAX_SKEWNESS_ERROR * cubed_scale
    estimate = VarianceEstimate(
        variance=centered_squares * sample_size / (sample_size - 1),
        degrees_of_freedom=sample_size - 1,
        skewness=np.where(is_cancelled, 0, np.nan_to_num(centered_cubes / cubed_scale)),
        unit_count=sample_size.copy(),
    )
    # Two rows have no skewness to lose.
    has_cancellation = bool((is_cancelled & (row_count > 2)).any())
    concentration = np.clip(np.nan_to_num(concentration), 0, 1)
    return RowVariance(estimate, tie_standard_error.copy(), has_cancellation, concentration)
