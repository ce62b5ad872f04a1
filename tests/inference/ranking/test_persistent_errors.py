"""The model confidence set on one series that is about as long as its errors' memory."""

import pytest

from tests.inference.ranking.simulations import compute_membership, simulate_models
from tests.inference.simulations import design_single_series


@pytest.mark.slow
@pytest.mark.parametrize("length", [24, 60])
def test_rank_models_keeps_two_equal_models_with_persistent_errors(length):
    design = design_single_series(length, 0.9)
    frame, models = simulate_models(design, [1, 1], run_count=2000, seed=6)
    assert compute_membership(frame, models, "a20", **design.options).all(axis=1).mean() > 0.935
