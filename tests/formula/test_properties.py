"""Properties that are derived from the structure of a formula."""

import pytest

from frame_metrics.formula import (
    actual,
    count,
    cumulative,
    error,
    largest,
    log,
    mean,
    median,
    quantile,
    sqrt,
    std,
    total,
    variance,
)
from frame_metrics.formula.properties import (
    is_size_invariant,
    is_total,
    uses_cumulative_sum,
    uses_extreme_value,
)
from frame_metrics.planning.semantics import Semantics


@pytest.mark.parametrize(
    ("formula", "expected_total", "expected_invariant"),
    [
        (total(error), True, False),
        (count(), True, False),
        (sqrt(total(error**2)), True, False),
        (count() * log(mean(error**2)) + 2, True, False),
        (mean(error), False, True),
        (total(abs(error)) / total(abs(actual)), False, True),
        (variance(error, ddof=1), False, True),
        (median(error), False, True),
        (std(error) / sqrt(count()), False, False),
        (largest(error), False, False),
    ],
)
def test_size_dependence_is_the_same_before_and_after_lowering(
    formula, expected_total, expected_invariant
):
    for form in (
        formula,
        Semantics().lower_formula(formula),
        Semantics(is_weighted=True).lower_formula(formula),
    ):
        assert is_total(form) is expected_total
        assert is_size_invariant(form) is expected_invariant


def test_uses_extreme_value_detects_extremes_and_extreme_quantiles():
    assert uses_extreme_value(mean(error / largest(actual)))
    assert uses_extreme_value(quantile(error, 0))
    assert not uses_extreme_value(quantile(error, 0.99) + mean(error))


def test_uses_cumulative_sum_detects_the_window():
    assert uses_cumulative_sum(mean(abs(cumulative(error))))
    assert not uses_cumulative_sum(total(error))
