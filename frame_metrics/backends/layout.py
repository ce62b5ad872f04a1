"""The interface of result layouts, which arrange outputs as columns: arrays or SQL expressions."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from frame_metrics.backends.frame import Keys
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.planning.column_names import get_label
from frame_metrics.planning.outputs import Outputs


class Layer[Item](NamedTuple):
    """One result row for each segment. A table lists the row of each layer within each segment.

    Attributes:
        labels: Constant columns, such as the model's name.
        counts: Integer columns.
        values: Floating-point columns.
    """

    labels: Mapping[str, Hashable]
    counts: Mapping[str, Item]
    values: Mapping[Hashable, Item]


class ResultLayout(ABC):
    """The arrangement of scores in a result.

    Attributes:
        column_names: The columns that follow the keys.
        is_single_metric: Whether pandas shows the result with the keys as its index.
        has_model_columns: Whether a single metric has one column for each model.
    """

    column_names: list[Hashable]
    is_single_metric = False
    has_model_columns = False

    @abstractmethod
    def build_layers[Item](self, by_model: Sequence[Outputs[Item]]) -> list[Layer[Item]]: ...

    def build_columns(self, scores: ScoreTable) -> dict[Hashable, Any]:
        """Return the columns of the flat table, keys first."""
        layers = self.build_layers(scores.by_model)
        adapter = scores.keys.adapter
        columns = build_key_columns(scores.keys, len(scores), len(layers))
        for name in layers[0].labels:
            labels = adapter.create_series([layer.labels[name] for layer in layers])
            columns[name] = adapter.take(labels, np.tile(np.arange(len(layers)), len(scores)))
        for name in layers[0].counts:
            columns[name] = _interleave([layer.counts[name] for layer in layers]).astype(np.int64)
        for value_name in layers[0].values:
            columns[value_name] = _interleave([layer.values[value_name] for layer in layers])
        return columns

    def build_table(self, scores: ScoreTable) -> Any:
        """Return a flat table in the library of the score keys."""
        return scores.keys.adapter.create_table(self.build_columns(scores))

    def build_result(self, scores: ScoreTable) -> Any:
        """Return the result for an eager frame, which may be a scalar or a series."""
        return self.build_table(scores)


def build_key_columns(keys: Keys, segment_count: int = 0, repeats: int = 1) -> dict[Hashable, Any]:
    """Return the decoded keys by output name, for a table with `repeats` rows for each segment."""
    if repeats != 1:
        keys = keys.take(np.arange(segment_count).repeat(repeats))
    return {
        f"key_{index}" if get_label(name) is None else get_label(name): values
        for index, (name, values) in enumerate(keys.decode().columns.items())
    }


def _interleave(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1).ravel()
