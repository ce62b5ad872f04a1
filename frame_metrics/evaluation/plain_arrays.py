"""A fast path that scores plain NumPy arrays without building a frame.

On a cross-validation fold of 1,000 rows, building the frame takes about ten times as long as
scoring it. `tests.benchmarks.habits` measures this path.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from frame_metrics.engines.array.columns import ArrayColumnSource
from frame_metrics.engines.array.context import ExecutionContext
from frame_metrics.engines.array.dispatch import MAX_SMALL_INPUT_ROWS
from frame_metrics.engines.array.scan import SmallInputEvaluator
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_types import ColumnType
from frame_metrics.planning.plan import Plan
from frame_metrics.planning.query import QuerySpec

# Each column is named by its index in the list of arrays.
_ACTUAL = 0
_PREDICTED = 1
_WEIGHT = 2

_NUMERIC_DTYPE_KINDS = "fiub"


def try_score_arrays(
    metric: Metric, actual: object, predicted: object, weight: object = None
) -> float | None:
    """Return the value of `metric`, or None if the call needs the general path.

    The general path handles every other input type, and raises the error for invalid rows.
    """
    arrays = _to_aligned_arrays(
        (actual, predicted) if weight is None else (actual, predicted, weight)
    )
    if arrays is None:
        return None
    plan = _build_plan(metric, *[array.dtype for array in arrays])
    if plan is None:
        return None

    row_count = len(arrays[0])
    outputs = None
    if 0 < row_count <= MAX_SMALL_INPUT_ROWS and plan.is_mergeable:
        outputs = _get_small_input_evaluator(plan).evaluate(arrays)
    if outputs is None:
        context = ExecutionContext(ArrayColumnSource(arrays, row_count), None, "auto")
        outputs = context.evaluate_plan(plan)[len(plan.named_outputs.counts) :, 0].tolist()
    value, *violation_counts = outputs
    return None if any(violation_counts) else float(value)


def _to_aligned_arrays(inputs: Sequence[Any]) -> list[NDArray[Any]] | None:
    """Return 1-D arrays of equal length, or None. pandas Series must have equal indexes."""
    arrays = []
    index = None
    for values in inputs:
        # The first test avoids importing pandas. Subclasses, such as masked arrays, are excluded.
        if type(values) is not np.ndarray and type(values) is pd.Series:
            if index is not None and not index.equals(values.index):
                return None
            index = values.index
            values = values.values
        if type(values) is not np.ndarray or values.shape != (len(inputs[0]),):
            return None
        arrays.append(values)
    return arrays


@lru_cache(maxsize=256)
def _build_plan(metric: Metric, *dtypes: np.dtype[np.generic]) -> Plan | None:
    """Return the plan, or None unless it reads exactly these numeric columns and has no lags."""
    if any(dtype.kind not in _NUMERIC_DTYPE_KINDS for dtype in dtypes):
        return None
    epsilons: dict[Hashable, float] = {
        index: ColumnType.from_dtype(dtype).epsilon for index, dtype in enumerate(dtypes)
    }
    weight = _WEIGHT if _WEIGHT in epsilons else None
    query = QuerySpec(_ACTUAL, _PREDICTED, {metric.name: metric}, weight=weight, epsilons=epsilons)
    if set(query.numeric_columns) != epsilons.keys() or query.is_ordered:
        return None
    return query.plans[0]


@lru_cache(maxsize=256)
def _get_small_input_evaluator(plan: Plan) -> SmallInputEvaluator:
    return SmallInputEvaluator(plan.outputs[len(plan.named_outputs.counts) :])
