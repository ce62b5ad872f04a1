"""The result layouts of `evaluate` and of a single metric."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from numbers import Real
from typing import Any, Literal

import numpy as np

from frame_metrics.backends.layout import Layer, ResultLayout
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.errors import format_value, require_choice
from frame_metrics.planning.column_names import get_label, is_list_like, to_list
from frame_metrics.planning.outputs import Outputs, ValueName, ValuePart
from frame_metrics.planning.query import QuerySpec

type MultiOutput = Literal["raw_values", "mean"] | Sequence[float]


class LongLayout(ResultLayout):
    """One row for each segment and model, and one column for each metric and each of `parts`."""

    def __init__(self, query: QuerySpec, parts: Sequence[str] = ()) -> None:
        self._model_labels = list(map(get_label, query.models))
        # A list, so that a duplicate column name is kept for validation to find.
        self._value_columns: list[tuple[str, ValueName]] = []
        for name in query.metrics:
            self._value_columns.append((name, name))
            self._value_columns += [(f"{name}_{part}", ValuePart(part, name)) for part in parts]
        value_names = [column for column, _ in self._value_columns]
        self.column_names = ["predicted", "n", "n_missing", *value_names]

    def build_layers[Item](self, by_model: Sequence[Outputs[Item]]) -> list[Layer[Item]]:
        return [
            Layer(
                labels={"predicted": model_label},
                counts={"n": outputs.counts.used, "n_missing": outputs.counts.missing},
                values={column: outputs.values[name] for column, name in self._value_columns},
            )
            for model_label, outputs in zip(self._model_labels, by_model, strict=True)
        ]


class SingleMetricLayout(ResultLayout):
    """One row for each segment, and one column for each model or one for their weighted mean."""

    is_single_metric = True

    def __init__(self, query: QuerySpec, multi_output: MultiOutput) -> None:
        [self._metric_name] = query.metrics
        self._weights = _normalize_output_weights(multi_output, len(query.bindings))
        self.has_model_columns = is_list_like(query.predicted) and self._weights is None
        if self.has_model_columns:
            self.column_names = list(map(get_label, query.models))
        else:
            self.column_names = [self._metric_name]

    def build_layers[Item](self, by_model: Sequence[Outputs[Item]]) -> list[Layer[Item]]:
        values: list[Any] = [outputs.values[self._metric_name] for outputs in by_model]
        if self._weights is not None:
            with np.errstate(all="ignore"):
                terms = [
                    value * weight
                    for value, weight in zip(values, self._weights, strict=True)
                    if weight
                ]
                values = [reduce(operator.add, terms)]
        return [Layer({}, {}, dict(zip(self.column_names, values, strict=True)))]

    def build_result(self, scores: ScoreTable) -> Any:
        [layer] = self.build_layers(scores.by_model)
        return scores.keys.adapter.create_metric_result(
            scores.keys, layer.values, self._metric_name, self.has_model_columns
        )


def _normalize_output_weights(multi_output: MultiOutput, output_count: int) -> list[float] | None:
    """Return weights that sum to one, or None if the outputs are not averaged."""
    if isinstance(multi_output, str):
        require_choice("multi_output", multi_output, ("raw_values", "mean"))
        return None if multi_output == "raw_values" else [1 / output_count] * output_count
    weights = to_list(multi_output)
    if len(weights) != output_count:
        raise ValueError(f"multi_output has {len(weights)} weights for {output_count} outputs")
    are_valid = all(
        isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights
    )
    if not are_valid or not any(weights):
        raise ValueError(
            f"multi_output={format_value(weights)} is invalid: the weights must be finite, not "
            "negative and not all zero"
        )
    total_weight = sum(weights)
    return [float(weight / total_weight) for weight in weights]
