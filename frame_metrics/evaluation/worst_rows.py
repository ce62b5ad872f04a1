"""The rows with the largest errors."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from frame_metrics import options
from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Frame
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.evaluation.validation import validate_query
from frame_metrics.formula import Formula, error
from frame_metrics.formula.graph import UNDEFINED, where
from frame_metrics.formula.row_expressions import abs_error, abs_pct_error, pct_error
from frame_metrics.planning.column_names import DerivedName, validate_output_names
from frame_metrics.planning.query import QuerySpec

_ROW_INDEX_COLUMN = DerivedName("worst rows", "row")
_ERROR_COLUMNS = {"error": error, "pct_error": pct_error}


def find_worst_rows(
    backend: Backend,
    query: QuerySpec,
    id_columns: Sequence[Hashable],
    row_count: int,
    error_expression: Formula,
) -> Frame:
    """Return the first model's `row_count` scored rows with the largest `error_expression`.

    The frame is in descending order, and has `id_columns`, the actual, the prediction and any
    weight.
    """
    binding = query.bindings[0]
    masked_error = where(query.semantics.build_used_filter(), error_expression, UNDEFINED)
    [sort_expression] = binding.bind_formulas([masked_error])
    columns = [*id_columns, binding.actual, binding.predicted]
    if query.weight is not None:
        columns.append(binding.weight)
    columns = list(dict.fromkeys(columns))
    frame = backend.get_top_rows(sort_expression, columns, row_count)
    return frame.take(columns, np.argsort(-frame.evaluate(sort_expression), kind="stable"))


def build_worst_rows_table(
    backend: Backend,
    query: QuerySpec,
    id_columns: Sequence[Hashable],
    row_count: int,
    relative: bool,
) -> Any:
    """Return the result of `worst_rows`. Rows of an in-memory frame keep their index labels."""
    options.validate_option("n", row_count, options.Steps)
    validate_output_names(id_columns, ["actual", "predicted", *_ERROR_COLUMNS])
    query = validate_query(backend, query, id_columns)
    selected_columns = list(id_columns)
    if isinstance(backend, InMemoryBackend):
        backend = backend.with_columns({_ROW_INDEX_COLUMN: np.arange(backend.frame.row_count)})
        selected_columns.append(_ROW_INDEX_COLUMN)
    error_expression = abs_pct_error if relative else abs_error
    frame = find_worst_rows(backend, query, selected_columns, row_count, error_expression)

    [binding] = query.bindings
    columns = {
        **frame.get_keys(id_columns).columns,
        "actual": frame.get_column(binding.actual),
        "predicted": frame.get_column(binding.predicted),
    }
    expressions = binding.bind_formulas(_ERROR_COLUMNS.values())
    for name, expression in zip(_ERROR_COLUMNS, expressions, strict=True):
        columns[name] = frame.evaluate(expression)
    table = frame.adapter.create_table(columns)
    if isinstance(backend, InMemoryBackend):
        return backend.with_row_labels(table, frame.to_numpy(_ROW_INDEX_COLUMN, np.intp))
    return backend.convert_result(table)
