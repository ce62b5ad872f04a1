"""Seeded property tests of the counting sort and the quickselect, with guard pages."""

import numpy as np
import pytest

from frame_metrics.engines.array.columns import GroupCodes
from frame_metrics.engines.array.jit.counting_sort import sort_values_by_group
from frame_metrics.engines.array.jit.quickselect import select_order_statistics

pytestmark = pytest.mark.usefixtures("guarded_side", "tiny_blocks")

SEEDS = range(10)
LEVELS = np.array([[0.5], [0], [1], [0.1], [0.99]])
SPECIAL_VALUES = [-np.inf, -1, -0.0, 0, 1, np.inf, np.nan]
DISTRIBUTIONS = {
    "random": lambda rng, size: rng.normal(size=size),
    "ascending": lambda rng, size: np.arange(size, dtype=float),
    "descending": lambda rng, size: -np.arange(size, dtype=float),
    "organ pipe": lambda rng, size: np.abs(np.arange(size) - size / 2),
    "constant": lambda rng, size: np.ones(size),
    "ties and special values": lambda rng, size: rng.choice(SPECIAL_VALUES, size),
    "all NaN": lambda rng, size: np.full(size, np.nan),
}


def draw_codes(rng):
    """Draw groups of very different sizes, some of which are empty."""
    group_count = int(rng.integers(1, 20))
    probabilities = rng.dirichlet(np.full(group_count, 0.3))
    return GroupCodes(rng.choice(group_count, rng.integers(1, 250), p=probabilities), group_count)


def compute_ranks(counts):
    return (LEVELS * np.maximum(counts - 1, 0)).astype(np.intp)


def test_sort_values_by_group_matches_stable_argsort():
    for seed in SEEDS:
        codes = draw_codes(np.random.default_rng(seed))
        order, counts = sort_values_by_group(np.arange(len(codes.values)), codes, np.int64)
        np.testing.assert_array_equal(order, codes.values.argsort(kind="stable"))
        np.testing.assert_array_equal(
            counts, np.bincount(codes.values, minlength=codes.group_count)
        )


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_select_order_statistics_matches_sorting(distribution):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        codes = draw_codes(rng)
        values = DISTRIBUTIONS[distribution](rng, len(codes.values))
        original_values = values.copy()
        counts, lower, upper = select_order_statistics(values, codes, compute_ranks)

        np.testing.assert_array_equal(values, original_values)
        for group in range(codes.group_count):
            expected = np.sort(values[(codes.values == group) & ~np.isnan(values)])
            assert counts[group] == len(expected)
            padded = np.append(expected, np.inf) if len(expected) else np.full(2, np.nan)
            ranks = compute_ranks(len(expected))[:, 0]
            np.testing.assert_array_equal(lower[:, group], padded[ranks], f"{seed=}")
            np.testing.assert_array_equal(upper[:, group], padded[ranks + 1], f"{seed=}")


@pytest.mark.parametrize("rank", [-1, 3])
def test_select_order_statistics_rejects_rank_outside_group(rank):
    codes = GroupCodes(np.zeros(3, np.intp), 1)
    with pytest.raises(ValueError, match=f"rank {rank}"):
        select_order_statistics(np.ones(3), codes, lambda counts: np.array([[rank]]))
