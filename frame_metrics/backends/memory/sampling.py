"""Selection of a few rows from many: a stratified random sample, or the top k by an expression."""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from frame_metrics.backends.frame import Frame, Keys
from frame_metrics.engines import Array
from frame_metrics.engines.threads import map_blocks
from frame_metrics.formula import Formula
from frame_metrics.formula.roles import find_column_names


def sample_indices(row_count: int, sample_size: int, seed: int = 0) -> Array:
    """Return up to `sample_size` ascending row indices, one from each of as many equal strata."""
    if row_count <= sample_size or not sample_size:
        return np.arange(min(row_count, sample_size))
    bounds = np.arange(sample_size + 1) * row_count // sample_size
    offsets = np.random.default_rng(seed).random(sample_size) * np.diff(bounds)
    return bounds[:-1] + offsets.astype(np.intp)


class BatchSampler:
    """Samples rows from a stream of batches of unknown total length.

    Each batch contributes the rows that it would if it were the last. `build_sample` then thins
    each contribution to the batch's final fraction of all rows.
    """

    def __init__(self, columns: Sequence[Hashable], sample_size: int) -> None:
        self._columns = columns
        self._sample_size = sample_size
        self._batch_samples: list[Frame] = []
        self._batch_offsets = [0]

    def add_batch(self, batch: Frame) -> None:
        rows_seen = self._batch_offsets[-1] + batch.row_count
        self._batch_offsets.append(rows_seen)
        quota = math.ceil(self._sample_size * batch.row_count / max(rows_seen, 1))
        rows = sample_indices(batch.row_count, quota, seed=rows_seen)
        self._batch_samples.append(batch.take(self._columns, rows))

    def build_sample(self) -> Frame:
        total_rows = max(self._batch_offsets[-1], 1)
        quotas = np.diff(np.array(self._batch_offsets) * self._sample_size // total_rows)
        selected = []
        offset = 0
        for batch_sample, quota in zip(self._batch_samples, quotas.tolist(), strict=True):
            selected.append(offset + sample_indices(batch_sample.row_count, quota, seed=offset))
            offset += batch_sample.row_count
        candidates = _concatenate_frames(self._batch_samples, self._columns)
        return candidates.take(self._columns, np.concatenate(selected))


def select_top_rows(
    batches: Iterable[Frame], expression: Formula, columns: Sequence[Hashable], row_count: int
) -> Frame:
    """Return the rows with the largest values of `expression`, in descending order."""
    required = list(dict.fromkeys([*columns, *find_column_names([expression])]))
    top_by_batch = [
        batch.take(required, _find_top_indices(batch, expression, row_count)) for batch in batches
    ]
    candidates = _concatenate_frames(top_by_batch, required)
    return candidates.take(required, _find_top_indices(candidates, expression, row_count))


def _find_top_indices(frame: Frame, expression: Formula, row_count: int) -> Array:
    """Return the indices of the `row_count` largest values that are not NaN, largest first."""
    column = frame.evaluate_lazily(expression)

    def find_block_candidates(block: slice) -> Array:
        values = column[block]
        defined = np.flatnonzero(~np.isnan(values))
        pivot_index = min(row_count, len(defined) - 1)
        top = defined[np.argpartition(-values[defined], pivot_index)[:row_count]]
        return np.stack([top + block.start, values[top]])

    indices, values = np.hstack([np.empty((2, 0)), *map_blocks(find_block_candidates, len(column))])
    return np.asarray(indices[np.lexsort([indices, -values])[:row_count]], np.intp)


def _concatenate_frames(frames: Sequence[Frame], columns: Sequence[Hashable]) -> Frame:
    keys = Keys.concatenate([frame.get_keys(columns) for frame in frames])
    return Frame.from_columns(keys.adapter, keys.columns)
