"""Quantiles as formulas: their lowering, standard errors and confidence bounds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

from frame_metrics.formula.derivatives import multiply_terms
from frame_metrics.formula.graph import (
    ONE,
    UNDEFINED,
    Formula,
    Operand,
    apply_operation,
    make_node,
    rewrite_nodes,
    to_numeric,
    where,
)
from frame_metrics.formula.operations import Op

# A cumulative weight within this relative distance of its target counts as equal to the target.
_WEIGHT_TOLERANCE = 1e-12
# The density at a quantile is not estimated with fewer effective rows than this in a tail.
_MIN_TAIL_ROWS = 3
# At level 1, rounding error could leave the cumulative weight below its target on every row.
_MAX_LEVEL = 1 - 1e-9


def lower_quantile(
    term: Formula, level: float, weight: Formula, row_filter: Formula, *, interpolate: bool
) -> Formula:
    """Return the reductions that compute `formula.quantile`. `weight` is `ONE` if unweighted."""
    if level in (0, 1):
        return make_node(Op.MAX if level == 1 else Op.MIN, term, row_filter)
    level_below = level * (1 - _WEIGHT_TOLERANCE)
    level_above = level * (1 + _WEIGHT_TOLERANCE)
    if weight is ONE:
        value = (level if interpolate else level_below, interpolate)
        return make_node(Op.QUANTILE, term, row_filter, value=value)
    low = _make_weighted_quantile(term, weight, level_below, row_filter)
    if not interpolate:
        return low
    # The averaged inverted CDF. The two values differ only if the CDF equals the level exactly.
    high = _make_weighted_quantile(term, weight, level_above, row_filter)
    return low / 2 + high / 2


def _make_weighted_quantile(
    term: Formula, weight: Formula, level: Operand, row_filter: Formula
) -> Formula:
    return make_node(Op.WEIGHTED_QUANTILE, term, weight, to_numeric(level), row_filter)


def expand_weighted_quantiles(formulas: Iterable[Formula]) -> list[Formula]:
    """Replace each `WEIGHTED_QUANTILE` node by primitives, as the last step before an engine."""

    def expand_node(node: Formula) -> Formula:
        if node.op is not Op.WEIGHTED_QUANTILE:
            return node
        return build_inverted_cdf(node.term, node.weight, node.level, node.row_filter)

    return rewrite_nodes(formulas, expand_node)


def build_inverted_cdf(
    term: Formula, weight: Formula, level: Operand, row_filter: Formula
) -> Formula:
    """Return, in primitives, the smallest `term` whose weighted CDF is at least `level`."""
    cumulative_weight = make_node(
        Op.RUNNING_SUM, where(row_filter, weight, 0), where(row_filter, term, math.inf)
    )
    target_weight = level * make_node(Op.SUM, weight, row_filter)
    return make_node(Op.MIN, term, row_filter & (target_weight - cumulative_weight <= 0))


@dataclass(frozen=True, eq=False)
class Quantile:
    """A weighted or unweighted quantile reduction, with formulas for its sampling error.

    Attributes:
        value: The reduction itself.
        weight: The row weight, which is `ONE` if the quantile is unweighted.
    """

    value: Formula
    term: Formula
    level: float
    weight: Formula
    row_filter: Formula

    @classmethod
    def from_reduction(cls, reduction: Formula) -> Quantile | None:
        """Describe a reduction from `Semantics.lower_formula`; None if it is not a quantile."""
        if reduction.op is Op.QUANTILE:
            level, _ = reduction.value
            return cls(reduction, reduction.term, level, ONE, reduction.row_filter)
        if reduction.op is Op.WEIGHTED_QUANTILE:
            level = reduction.level.value
            return cls(reduction, reduction.term, level, reduction.weight, reduction.row_filter)
        return None

    @property
    def effective_sample_size(self) -> Formula:
        """Kish's effective sample size: sum(w)² / sum(w²)."""
        squared_weight = multiply_terms(self.weight, self.weight)
        return self._total_weight**2 / make_node(Op.SUM, squared_weight, self.row_filter)

    def build_level_influence(self) -> Formula:
        """Return each row's influence on the fraction of the weight above the quantile.

        A row that equals the quantile counts half. The result contains only primitives.
        """
        side = apply_operation(Op.SIGN, self.term - self.value)
        indicator = where(self.term == self.value, 0, side) / 2
        indicator_sum = make_node(Op.SUM, multiply_terms(self.weight, indicator), self.row_filter)
        deviation = indicator - indicator_sum / self._total_weight
        influence = multiply_terms(self.weight, deviation) / self._total_weight
        return expand_weighted_quantiles([where(self.row_filter, influence, 0)])[0]

    def build_sparsity(self) -> Formula:
        """Return the reciprocal of the density at the quantile, by Woodruff's method.

        It is a central difference of the quantile function, and undefined with too few tail rows.
        """
        bandwidth = self._bandwidth
        low = self._build_quantile_at(self.level - bandwidth)
        high = self._build_quantile_at(self.level + bandwidth)
        has_enough_rows = self.effective_sample_size * self._tail_fraction >= _MIN_TAIL_ROWS
        return where(has_enough_rows, (high - low) / (2 * bandwidth), UNDEFINED)

    def build_tie_standard_error(self) -> Formula:
        """Return the standard error that ties add, as a tied quantile changes in discrete steps."""
        is_tied = self.row_filter & (self.term == self.value)
        tied_fraction = make_node(Op.SUM, self.weight, is_tied) / self._total_weight
        # The row that is the quantile does not count as a tie.
        excess = apply_operation(Op.AT_LEAST, tied_fraction - 1 / self.effective_sample_size, 0)
        max_excess = 2 * self._bandwidth
        return self.build_sparsity() * where(excess > max_excess, max_excess, excess) / 2

    def build_confidence_bounds(
        self, sample_size: Formula, confidence_level: float
    ) -> list[Formula]:
        """Return the two order statistics that bound the quantile, for any distribution.

        `sample_size` is the number of independent rows. A bound is infinite if it is too small.
        """
        rank_from_bottom = _build_bound_rank(self.level, sample_size, confidence_level)
        rank_from_top = _build_bound_rank(1 - self.level, sample_size, confidence_level)
        low = self._build_quantile_at((rank_from_bottom - 0.5) / sample_size)
        high = self._build_quantile_at(1 - (rank_from_top - 0.5) / sample_size)
        return [
            where(rank_from_bottom >= 1, low, -math.inf),
            where(rank_from_top >= 1, high, math.inf),
        ]

    @property
    def _total_weight(self) -> Formula:
        return make_node(Op.SUM, self.weight, self.row_filter)

    @property
    def _tail_fraction(self) -> float:
        return min(self.level, 1 - self.level)

    @property
    def _bandwidth(self) -> Formula:
        """Two binomial standard errors of the level, limited to the smaller tail."""
        level_variance = self.level * (1 - self.level) / self.effective_sample_size
        bandwidth = 2 * apply_operation(Op.SQRT, level_variance)
        return where(bandwidth > self._tail_fraction, self._tail_fraction, bandwidth)

    def _build_quantile_at(self, level: Formula) -> Formula:
        clipped_level = where(level > _MAX_LEVEL, _MAX_LEVEL, level)
        return _make_weighted_quantile(self.term, self.weight, clipped_level, self.row_filter)


def _build_bound_rank(level: float, sample_size: Formula, confidence_level: float) -> Formula:
    """Return the rank of the lower confidence bound of the quantile at `level`, or 0 if none.

    The rank is a quantile of Binomial(`sample_size`, `level`), by the Cornish-Fisher expansion
    with a continuity correction.
    """
    tail_probability = (1 - confidence_level) / 2
    z = -NormalDist().inv_cdf(tail_probability)
    margin = z * apply_operation(Op.SQRT, sample_size * level * (1 - level))
    skewness_correction = (z**2 - 1) * (1 - 2 * level) / 6
    rank = apply_operation(Op.FLOOR, sample_size * level - margin + skewness_correction + 0.5)
    # There is no bound if even the smallest row is too likely to lie above the quantile.
    is_unbounded = sample_size * math.log1p(-level) > math.log(tail_probability)
    return where(is_unbounded, 0, apply_operation(Op.AT_LEAST, rank, 1))
