"""Empirical influence functions, derived from a formula by the delta method.

A row's influence is its first-order contribution to an aggregate expression. On independent rows,
the sum of the squared centred influences estimates the variance of the aggregate, and the sum of
their cubes gives its skewness.

Every function takes formulas from `Semantics.lower_formula`, and returns formulas.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import combinations_with_replacement

from frame_metrics.formula.derivatives import add_terms, differentiate, multiply_terms
from frame_metrics.formula.graph import (
    ONE,
    ZERO,
    Formula,
    all_of,
    apply_operation,
    make_node,
    substitute_nodes,
    to_numeric,
    walk_nodes,
    where,
)
from frame_metrics.formula.operations import REDUCTIONS, Op, OpKind
from frame_metrics.planning.plan import find_reductions
from frame_metrics.planning.quantiles import Quantile, expand_weighted_quantiles
from frame_metrics.planning.semantics import count_rows

# A product with more factors is not split: repeated squaring has exponentially many.
_MAX_FACTORS = 32


def compute_gradient(aggregate: Formula) -> dict[Formula, Formula]:
    """Return the nonzero partial derivatives of `aggregate`, by outermost reduction."""
    gradient = {}
    for reduction in find_reductions([aggregate]):
        derivative = differentiate(aggregate, reduction)
        if derivative is not ZERO:
            gradient[reduction] = derivative
    return gradient


def is_mergeable(aggregate: Formula) -> bool:
    """Return whether `aggregate` is arithmetic on sums and co-moments of a single pass."""
    return all(
        reduction.op in (Op.SUM, Op.COMOMENT) and not _find_estimated_inputs(reduction)
        for reduction in find_reductions([aggregate])
    )


def is_linear(aggregate: Formula) -> bool:
    """Return whether an unweighted `aggregate` is a linear combination of means and totals."""

    def is_row_count(reduction: Formula) -> bool:
        return reduction.op is Op.SUM and reduction.term is ONE

    derivatives = [
        derivative
        for reduction, derivative in compute_gradient(aggregate).items()
        if not is_row_count(reduction)
    ]
    return is_mergeable(aggregate) and all(map(is_row_count, find_reductions(derivatives)))


def build_effective_sample_size(aggregate: Formula, weight: Formula) -> Formula:
    """Return the smallest of Kish's effective sample sizes of the reductions in `aggregate`."""
    sizes = []
    for row_filter in dict.fromkeys(
        reduction.row_filter for reduction in compute_gradient(aggregate)
    ):
        if weight is ONE:
            sizes.append(count_rows(row_filter))
        else:
            total_weight = make_node(Op.SUM, weight, row_filter)
            sizes.append(total_weight**2 / make_node(Op.SUM, weight**2, row_filter))
    if not sizes:
        return ZERO
    return reduce(lambda left, right: where(left < right, left, right), sizes)


def build_tie_standard_error(aggregate: Formula) -> Formula:
    """Return the standard error that ties in quantiles add to that from the influences."""
    terms = []
    for reduction, derivative in compute_gradient(aggregate).items():
        if quantile := Quantile.from_reduction(reduction):
            terms.append(abs(derivative) * quantile.build_tie_standard_error())
    return add_terms(terms)


# The influence as a row expression


@lru_cache(maxsize=256)
def build_influence(aggregate: Formula) -> Formula:
    """Return each row's influence on `aggregate`, up to an additive constant per segment.

    The result contains only primitives.
    """
    influence = add_terms(
        multiply_terms(derivative, _build_reduction_influence(reduction))
        for reduction, derivative in compute_gradient(aggregate).items()
    )
    return expand_weighted_quantiles([influence])[0]


def _build_reduction_influence(reduction: Formula) -> Formula:
    """Return a row's direct influence on `reduction`, plus that through its estimated inputs."""
    direct_influence = _build_direct_influence(reduction)
    if direct_influence is ZERO:
        return ZERO
    terms = [direct_influence]
    for estimate in _find_estimated_inputs(reduction):
        if estimate.op is Op.MIDRANK:
            terms.append(_build_influence_through_rank(direct_influence, estimate))
        else:
            terms.append(_build_influence_through_aggregate(reduction, estimate))
    return add_terms(terms)


def _find_estimated_inputs(reduction: Formula) -> list[Formula]:
    """Return the nested aggregates and ranks that `reduction` reads, which depend on other rows."""

    def is_aggregate(node: Formula) -> bool:
        return not node.per_row and node.op.kind is not OpKind.CONDITION

    def is_estimate(node: Formula) -> bool:
        if is_aggregate(node):
            return any(inner.op in REDUCTIONS for inner in walk_nodes([node]))
        return node.op is Op.MIDRANK

    inputs = walk_nodes(
        reduction.args, stop=lambda node: is_aggregate(node) or node.op.kind is OpKind.WINDOW
    )
    return list(filter(is_estimate, inputs))


def _build_direct_influence(reduction: Formula) -> Formula:
    """Return a row's influence on `reduction` with its estimated inputs held constant."""
    if quantile := Quantile.from_reduction(reduction):
        return quantile.build_sparsity() * quantile.build_level_influence()
    if reduction.op is Op.SUM:
        return where(reduction.row_filter, reduction.term, 0)
    if reduction.op is Op.COMOMENT:
        term_deviation = reduction.term - _build_mean(reduction.term, reduction)
        other_deviation = reduction.other - _build_mean(reduction.other, reduction)
        product = multiply_terms(reduction.weight, term_deviation * other_deviation)
        return where(reduction.row_filter, product, 0)
    return ZERO  # A minimum or maximum, which here only clips the rounding error of a mean.


def _build_mean(term: Formula, comoment: Formula) -> Formula:
    """Return the mean of `term` with the weight and row filter of `comoment`."""
    total = make_node(Op.SUM, multiply_terms(comoment.weight, term), comoment.row_filter)
    return total / make_node(Op.SUM, comoment.weight, comoment.row_filter)


def _build_influence_through_aggregate(reduction: Formula, aggregate: Formula) -> Formula:
    """Return a row's influence on `reduction` through the nested `aggregate`, by the chain rule.

    The derivative is a central difference over one standard error of `aggregate`. A symbolic
    derivative would be zero where `aggregate` is the threshold of a condition.
    """
    influence = build_influence(aggregate)
    if influence is ZERO:
        return ZERO
    variance = make_node(Op.COMOMENT, influence, influence, ONE, abs(influence) > 0)
    step = apply_operation(Op.SQRT, variance) / 2
    # Mapping a node to itself holds it constant, even if it contains `aggregate`.
    constants = {node: node for node in _find_estimated_inputs(reduction) if not node.per_row}
    [above] = substitute_nodes([reduction], constants | {aggregate: aggregate + step})
    [below] = substitute_nodes([reduction], constants | {aggregate: aggregate + -step})
    return where(step > 0, (above - below) / (2 * step), 0) * influence


def _build_influence_through_rank(direct_influence: Formula, rank: Formula) -> Formula:
    """Return a row's influence through `rank`: it adds its weight to the rank of larger rows.

    The derivative is a central difference with the mean weight as its step.
    """
    step = make_node(Op.SUM, rank.weight, rank.row_filter) / count_rows(rank.row_filter)
    constants = {reduction: reduction for reduction in find_reductions([direct_influence])}
    [above] = substitute_nodes([direct_influence], constants | {rank: rank + step})
    [below] = substitute_nodes([direct_influence], constants | {rank: rank + -step})
    derivative = (above - below) / (2 * step)
    # A descending midrank, weighted by the derivative, sums the derivative over the larger rows.
    # It is marked, because the weights of any other midrank are non-negative.
    sum_over_larger = make_node(Op.MIDRANK, -rank.term, derivative, rank.row_filter, value="signed")
    return where(rank.row_filter, multiply_terms(rank.weight, sum_over_larger), 0)


def with_scale_influence(aggregate: Formula) -> Formula:
    """Add to each sum's term the row's influence through the scale of its series.

    The added terms sum to zero over a series, so the value is unchanged on whole series.
    """
    sums = [reduction for reduction in compute_gradient(aggregate) if reduction.op is Op.SUM]
    return substitute_nodes([aggregate], {total: _add_scale_terms(total) for total in sums})[0]


def _add_scale_terms(total: Formula) -> Formula:
    inputs = walk_nodes([total.term], stop=lambda node: node.op.kind is not OpKind.ARITHMETIC)
    scales = [node for node in inputs if node.op is Op.SERIES_MEAN]
    if not scales:
        return total
    row_filter = total.row_filter
    for scale in scales:
        row_filter = row_filter | scale.row_filter
    terms = [where(total.row_filter, total.term, 0)]
    for scale in scales:
        derivative = where(total.row_filter, differentiate(total.term, scale), 0)
        mean_derivative = make_node(Op.SERIES_MEAN, derivative, row_filter)
        scale_row_fraction = make_node(Op.SERIES_MEAN, to_numeric(scale.row_filter), row_filter)
        influence = mean_derivative / scale_row_fraction * (scale.term - scale)
        terms.append(where(scale.row_filter, influence, 0))
    return make_node(Op.SUM, add_terms(terms), row_filter)


# Power sums of the influences


@dataclass(frozen=True, eq=False)
class PowerSums:
    """The sums of the first three powers of the influences. Iteration yields the fields in order.

    A `gross` sum adds the absolute values of the same terms, so it measures their cancellation.
    """

    first: Formula
    second: Formula
    third: Formula
    gross_second: Formula
    gross_third: Formula

    @classmethod
    def from_terms(
        cls, first: Sequence[Formula], second: Sequence[Formula], third: Sequence[Formula]
    ) -> PowerSums:
        """Add up the terms of each power sum."""
        return cls(
            first=_sum_pairwise(first),
            second=_sum_pairwise(second),
            third=_sum_pairwise(third),
            gross_second=_sum_pairwise([abs(term) for term in second]),
            gross_third=_sum_pairwise([abs(term) for term in third]),
        )

    def __iter__(self) -> Iterator[Formula]:
        return iter((self.first, self.second, self.third, self.gross_second, self.gross_third))


@dataclass(frozen=True, eq=False)
class _Monomial:
    """A term of the influence: an aggregate `coefficient` times the row expressions `factors`."""

    coefficient: Formula
    factors: tuple[Formula, ...]
    row_filter: Formula


def build_power_sums(influence: Formula, row_filter: Formula) -> PowerSums:
    """Return the power sums of `influence`, which need a pass after its nested aggregates."""
    square = influence * influence
    return PowerSums.from_terms(
        [make_node(Op.SUM, influence, row_filter)],
        [make_node(Op.SUM, square, row_filter)],
        [make_node(Op.SUM, square * influence, row_filter)],
    )


@lru_cache(maxsize=256)
def build_one_pass_power_sums(aggregate: Formula) -> PowerSums:
    """Return the power sums for a mergeable `aggregate`, computed in the same pass as its value.

    The powers are expanded into raw moments, so they suffer cancellation for a co-moment of terms
    whose means are far from zero.
    """
    monomials = _expand_influence(aggregate)
    return PowerSums.from_terms(*(_expand_power_sum(monomials, power) for power in (1, 2, 3)))


@lru_cache(maxsize=256)
def build_square_concentration(aggregate: Formula, single_pass: bool) -> Formula:
    """Return the largest Herfindahl index of the terms of a sum of squares in `aggregate`.

    It is the kurtosis of the values that are squared, divided by the row count: about 3 / n for
    normal values, and 1 if one row dominates. It is 0 without a sum of squares.
    """
    concentration = ZERO
    for reduction in filter(_is_sum_of_squares, compute_gradient(aggregate)):
        if single_pass:
            power_sums = build_one_pass_power_sums(reduction)
        else:
            power_sums = build_power_sums(_build_direct_influence(reduction), reduction.row_filter)
        index = power_sums.second / reduction**2
        concentration = where(index > concentration, index, concentration)
    return concentration


def _is_sum_of_squares(reduction: Formula) -> bool:
    """Return whether `reduction` is a variance, or sums a square that may be weighted or scaled."""
    if reduction.op is Op.COMOMENT:
        return reduction.term is reduction.other
    if reduction.op is not Op.SUM:
        return False
    products = walk_nodes([reduction.term], stop=lambda node: node.op not in (Op.MUL, Op.DIV))
    return any(node.op is Op.MUL and node.left is node.right for node in products)


def _expand_influence(aggregate: Formula) -> list[_Monomial]:
    """Expand the influence on a mergeable `aggregate` so that no row expression is nested."""
    monomials: list[_Monomial] = []
    for reduction, derivative in compute_gradient(aggregate).items():
        row_filter = reduction.row_filter
        if reduction.op is Op.SUM:
            monomials.append(_Monomial(derivative, _split_product(reduction.term), row_filter))
            continue
        # A co-moment: w (a - mean_a) (b - mean_b), multiplied out.
        weight = _split_product(reduction.weight)
        a = _split_product(reduction.term)
        b = _split_product(reduction.other)
        mean_a = _build_mean(reduction.term, reduction)
        mean_b = _build_mean(reduction.other, reduction)
        monomials += [
            _Monomial(derivative, weight + a + b, row_filter),
            _Monomial(-derivative * mean_b, weight + a, row_filter),
            _Monomial(-derivative * mean_a, weight + b, row_filter),
            _Monomial(derivative * mean_a * mean_b, weight, row_filter),
        ]
    return _combine_like_terms(monomials)


def _combine_like_terms(monomials: Sequence[_Monomial]) -> list[_Monomial]:
    groups: dict[tuple[int, ...], list[_Monomial]] = {}
    for monomial in monomials:
        key = (id(monomial.row_filter), *sorted(map(id, monomial.factors)))
        groups.setdefault(key, []).append(monomial)
    combined = []
    for group in groups.values():
        coefficient = add_terms(monomial.coefficient for monomial in group)
        combined.append(_Monomial(coefficient, group[0].factors, group[0].row_filter))
    return combined


def _split_product(term: Formula) -> tuple[Formula, ...]:
    """Return the factors of `term` other than 1, from left to right, with repeats."""
    factors = []
    stack = [term]
    for _ in range(2 * _MAX_FACTORS):  # A product of n factors has 2n - 1 nodes.
        node = stack.pop()
        if node.op is Op.MUL:
            stack += [node.right, node.left]
        elif node is not ONE:
            factors.append(node)
        if not stack:
            return tuple(factors)
    return (term,)


def _expand_power_sum(monomials: Sequence[_Monomial], power: int) -> list[Formula]:
    """Expand the row sum of (sum of `monomials`) ** `power` by the multinomial theorem."""
    # Sorting the factors in one fixed order makes equal products the same node.
    nodes = walk_nodes(
        node for monomial in monomials for node in (*monomial.factors, monomial.row_filter)
    )
    indices = {node: index for index, node in enumerate(nodes)}
    terms = []
    for selection in combinations_with_replacement(monomials, power):
        exponents = Counter(factor for monomial in selection for factor in monomial.factors)
        product = ONE
        for factor in sorted(exponents, key=indices.__getitem__):
            # Every power of an indicator equals the indicator.
            for _ in range(1 if factor.op is Op.NUMBER else exponents[factor]):
                product = multiply_terms(product, factor)

        repeat_counts = Counter(selection).values()
        coefficient = to_numeric(
            math.factorial(power) / math.prod(map(math.factorial, repeat_counts))
        )
        for monomial in selection:
            coefficient = multiply_terms(coefficient, monomial.coefficient)

        row_filters = [monomial.row_filter for monomial in selection]
        row_filter = all_of(sorted(row_filters, key=indices.__getitem__))
        terms.append(coefficient * make_node(Op.SUM, product, row_filter))
    return terms


def _sum_pairwise(terms: Sequence[Formula]) -> Formula:
    """Return the sum of `terms` as a balanced tree."""
    half = len(terms) // 2
    if half == 0:
        return add_terms(terms)
    return _sum_pairwise(terms[:half]) + _sum_pairwise(terms[half:])
