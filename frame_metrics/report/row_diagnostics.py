"""The individual rows that a report retains: a bounded random sample, and the worst rows."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.evaluation import shared_scans
from frame_metrics.evaluation.dimension_scores import format_key_column
from frame_metrics.evaluation.labels import format_key
from frame_metrics.evaluation.worst_rows import find_worst_rows
from frame_metrics.formula.graph import to_numeric
from frame_metrics.formula.row_expressions import abs_error
from frame_metrics.planning.column_names import omit_none
from frame_metrics.planning.query import QuerySpec

WORST_ROW_COUNT = 10
ZERO_INFLATED_FRACTION = 0.2  # of zero actuals, from which relative errors stop being informative


class ModelSample(NamedTuple):
    """A model's scored rows in the sample, out of `population_size` scored rows in total."""

    model: str
    actual: Array
    predicted: Array
    weight: Array
    population_size: int

    @property
    def finite_pairs(self) -> tuple[Array, Array]:
        """The actuals and predictions of the rows in which both are finite."""
        is_finite = np.isfinite(self.actual) & np.isfinite(self.predicted)
        return self.actual[is_finite], self.predicted[is_finite]

    @property
    def residuals(self) -> Array:
        """Actual minus predicted, for the finite pairs."""
        actual, predicted = self.finite_pairs
        return np.asarray(actual - predicted)


class WorstRow(NamedTuple):
    ids: Sequence[str]
    actual: float
    predicted: float


class RowDiagnostics(NamedTuple):
    """A sample for each model, and the focus model's worst rows, identified by `id_columns`."""

    samples: Sequence[ModelSample] = ()
    id_columns: Sequence[str] = ()
    worst_rows: Sequence[WorstRow] = ()


def compute_zero_fraction(samples: Sequence[ModelSample]) -> float:
    """Compute the fraction of sampled actuals that are zero; the maximum over the models."""
    fractions = [float((sample.actual == 0).mean()) for sample in samples if len(sample.actual)]
    return max(fractions, default=0)


def sample_model_rows(
    backend: Backend, query: QuerySpec, overall: ScoreTable, rows: Frame | None = None
) -> list[ModelSample]:
    """Return a sample for each model, from `rows` if a scan has already drawn them."""
    if rows is None:
        rows = _draw_rows(backend, query, overall)
    return _split_by_model(rows, query, overall.scored_counts[0])


def sample_segment_rows(
    backend: Backend, query: QuerySpec, scores: ScoreTable
) -> list[list[ModelSample]]:
    """Draw one sample of all rows, and split it by the segments of `scores` and by model."""
    rows = _draw_rows(backend, query, scores)
    keys = list(scores.keys.columns)
    row_labels = [np.array(format_key_column(rows.get_keys(keys), key), object) for key in keys]
    segment_labels = [format_key_column(scores.keys, key) for key in keys]
    samples = []
    for segment, population_sizes in enumerate(scores.scored_counts):
        is_in_segment = np.ones(rows.row_count, bool)
        for of_rows, of_segments in zip(row_labels, segment_labels, strict=True):
            is_in_segment &= of_rows == of_segments[segment]
        samples.append(_split_by_model(rows, query, population_sizes, is_in_segment))
    return samples


def list_worst_rows(
    backend: Backend, query: QuerySpec, id_columns: Sequence[Hashable]
) -> list[WorstRow]:
    """List the rows with the first model's largest absolute errors, in descending order."""
    binding = query.bindings[0]
    rows = find_worst_rows(backend, query, id_columns, WORST_ROW_COUNT, abs_error)
    actuals = rows.to_numpy(binding.actual).tolist()
    predictions = rows.to_numpy(binding.predicted).tolist()
    id_values = [rows.get_keys([column]).get_labels(column) for column in id_columns]
    worst_rows = [
        WorstRow(list(map(format_key, ids)), actual, predicted)
        for actual, predicted, *ids in zip(actuals, predictions, *id_values, strict=True)
    ]
    return sorted(worst_rows, key=lambda row: (-abs(row.predicted - row.actual), row))


def _draw_rows(backend: Backend, query: QuerySpec, scores: ScoreTable) -> Frame:
    columns = []
    for binding in query.bindings:
        columns += omit_none(binding.actual, binding.predicted, binding.weight)
    columns = list(dict.fromkeys([*columns, *scores.keys.columns]))
    counts = scores.by_model[0].counts
    total_rows = int(np.sum(counts.complete + counts.missing))
    return backend.sample_rows(columns, shared_scans.SAMPLE_SIZE, total_rows)


def _split_by_model(
    rows: Frame, query: QuerySpec, population_sizes: Array, row_mask: Array | bool = True
) -> list[ModelSample]:
    """Select for each model the rows within `row_mask` that it is scored on."""
    used_filter = to_numeric(query.semantics.build_used_filter())
    weights = np.ones(rows.row_count) if query.weight is None else rows.to_numpy(query.weight)
    samples = []
    for binding, population_size in zip(query.bindings, population_sizes, strict=True):
        [bound_filter] = binding.bind_formulas([used_filter])
        is_selected = (rows.evaluate(bound_filter) == 1) & row_mask
        samples.append(
            ModelSample(
                model=str(binding.predicted),
                actual=rows.to_numpy(binding.actual)[is_selected],
                predicted=rows.to_numpy(binding.predicted)[is_selected],
                weight=weights[is_selected],
                population_size=int(population_size),
            )
        )
    return samples
