"""The result of `evaluate`, optionally with confidence intervals and margins (subtotal rows)."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Keys
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.evaluation.layouts import LongLayout
from frame_metrics.evaluation.pipeline import compute_result, prepare_query
from frame_metrics.inference.aggregation import group_rows, with_explicit_series
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.estimates import Estimate
from frame_metrics.inference.intervals import NOTE_COLUMN, build_note_column, compute_intervals
from frame_metrics.planning.column_names import DerivedName, get_label, validate_output_names
from frame_metrics.planning.outputs import Outputs, RowCounts
from frame_metrics.planning.query import QuerySpec

_DEFAULT_MARGIN_LABEL = "All"


def build_evaluation_table(
    backend: Backend,
    query: QuerySpec,
    by: object,
    confidence: ConfidenceOptions | None,
    margins: bool | str,
) -> Any:
    """Return the long table of scores. It is lazy only without `confidence` and `margins`."""
    if confidence is not None:
        layout = LongLayout(query, ["low", "high"])
    else:
        layout = LongLayout(query, ["std"] if query.with_std else [])
    if confidence is None and not margins:
        return compute_result(backend, query, by, layout)

    backend, query, keys = prepare_query(backend, query, by)
    note_columns = [] if confidence is None else [NOTE_COLUMN]
    validate_output_names(keys, [*layout.column_names, *note_columns])
    scores = backend.arrange_segments(compute_intervals(backend, query, keys, confidence))
    if margins and keys:
        label = margins if isinstance(margins, str) else _DEFAULT_MARGIN_LABEL
        scores = _add_margins(scores, backend, query, keys, label, confidence)

    adapter = scores.keys.adapter
    columns = layout.build_columns(scores)
    if confidence is not None:
        reasons = {name: _get_missing_reasons(scores, name) for name in query.metrics}
        columns |= build_note_column(reasons, adapter)
    return backend.convert_result(adapter.create_table(columns))


def _get_missing_reasons(scores: ScoreTable, name: str) -> Array:
    """Return a metric's `MissingIntervalReason` codes in table order: by segment, then model."""
    reasons = scores.stack_models(
        lambda outputs: Estimate.from_outputs(outputs, name).missing_reason
    )
    return reasons.ravel()


def _add_margins(
    segments: ScoreTable,
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    label: str,
    confidence: ConfidenceOptions | None,
) -> ScoreTable:
    """Insert a subtotal after the segments that share a prefix of `keys`, and a grand total.

    A margin row has `label` as the value of each key that it pools.
    """
    query = with_explicit_series(query, keys)
    tables = [segments]
    sort_positions = [np.arange(len(segments))]
    for prefix_length in reversed(range(len(keys))):
        margin = compute_intervals(backend, query, keys[:prefix_length], confidence)
        last_segments = _find_last_segments(segments, margin)
        # A pandas groupby may have dropped all the segments of a subtotal.
        included_rows = np.flatnonzero((last_segments >= 0) | (prefix_length == 0))
        tables.append(margin.take(included_rows))
        sort_positions.append(last_segments[included_rows])

    key_columns: dict[Hashable, object] = {
        DerivedName(index, get_label(key)): _build_label_column(backend, tables, key, label)
        for index, key in enumerate(keys)
    }
    outputs_by_model = [
        _concatenate_outputs(model_outputs)
        for model_outputs in zip(*(table.by_model for table in tables), strict=True)
    ]
    combined = ScoreTable(Keys(segments.keys.adapter, key_columns), outputs_by_model)
    return combined.take(np.concatenate(sort_positions).argsort(kind="stable"))


def _find_last_segments(segments: ScoreTable, margin: ScoreTable) -> Array:
    """Return, for each row of `margin`, the index of the last segment that it pools, or -1."""
    all_keys = Keys.concatenate([margin.keys, segments.keys])
    groups = group_rows(all_keys, len(margin) + len(segments), list(all_keys.columns), "auto")
    margin_codes, segment_codes = np.split(groups.group_codes, [len(margin)])
    last_indices = np.full(groups.group_count, -1)
    np.maximum.at(last_indices, segment_codes, np.arange(len(segments)))
    return np.asarray(last_indices[margin_codes])


def _build_label_column(
    backend: Backend, tables: Sequence[ScoreTable], key: Hashable, label: str
) -> object:
    """Concatenate the values of `key`, as objects in pandas and as strings in other libraries."""
    values: list[Hashable] = []
    for table in tables:
        if key not in table.keys.columns:
            values += [label] * len(table)
            continue
        key_values = [
            None if value is None else backend.normalize_label(value)
            for value in table.keys.decode().get_labels(key)
        ]
        if label in key_values:
            raise ValueError(
                f"the key {format_value(get_label(key))} has the value {format_value(label)}, "
                "which is also the margin label; pass another label as margins="
            )
        values += key_values
    return tables[0].keys.adapter.create_series(values)


def _concatenate_outputs(parts: Sequence[Outputs[Array]]) -> Outputs[Array]:
    """Concatenate the row counts and the values that all `parts` have."""
    counts = RowCounts(*map(np.concatenate, zip(*(part.counts for part in parts), strict=True)))
    values = {
        name: np.concatenate([part.values[name] for part in parts])
        for name in parts[0].values
        if all(name in part.values for part in parts)
    }
    return Outputs(counts, values, {})
