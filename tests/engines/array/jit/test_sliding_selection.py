"""The kernel for sliding order statistics, with guard pages."""

import numpy as np
import pytest

from frame_metrics.engines.array.jit.sliding_selection import select_sliding_keys


@pytest.mark.usefixtures("guarded_side")
@pytest.mark.parametrize("key_count", [1, 63, 64, 4095, 4096, 2**18 - 1, 2**18])
def test_select_sliding_keys_matches_sorting(key_count):
    generator = np.random.default_rng(key_count)
    keys = generator.permutation(key_count)
    # Short windows among many keys leave most words of every level empty.
    starts = np.sort(generator.integers(0, key_count, 200))
    stops = np.maximum.accumulate(np.minimum(starts + generator.integers(1, 9, 200), key_count))
    ranks = generator.integers(0, stops - starts)
    expected = [
        [*sorted(keys[start:stop]), key_count][rank : rank + 2]
        for start, stop, rank in zip(starts, stops, ranks, strict=True)
    ]
    assert select_sliding_keys(keys, starts, stops, ranks).T.tolist() == expected


@pytest.mark.parametrize("rank", [-1, 2])
def test_select_sliding_keys_rejects_rank_outside_window(rank):
    with pytest.raises(ValueError, match="outside its window"):
        select_sliding_keys(np.arange(3), np.array([1]), np.array([3]), np.array([rank]))
