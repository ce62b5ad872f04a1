"""The history's format: column names, and the stored forms of keys, formulas and metrics.

Every string that is hashed is spelled out in this module, and the header in `period_file`, so that
renaming a class, a field or an enum member cannot change a stored byte. Changing one of these
strings changes the format.

An aggregate's column is named by a digest of its expression graph, so the same aggregate has the
same name in every run. The formula that finalizes a metric is stored beside its aggregates, so a
history can score a window without the metric's code and can detect a redefined metric.
"""

import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
lazy import pyarrow as pa

from frame_metrics.engines import Array
from frame_metrics.engines.state import AggregateState, Comoment
from frame_metrics.evaluation.dimension_scores import BINS_SUFFIX
from frame_metrics.evaluation.labels import format_key
from frame_metrics.formula.distributions import ForecastStatistic
from frame_metrics.formula.graph import UNDEFINED, Formula, make_node, to_numeric, walk_nodes
from frame_metrics.formula.operations import MERGEABLE, REDUCTIONS, Op
from frame_metrics.formula.roles import Role, TimeColumn, make_column_node
from frame_metrics.history.arrow_arrays import to_arrow_array, to_arrow_strings
from frame_metrics.metrics.registry import Metric, definitions
from frame_metrics.planning.bins import Bin

# Steps in evaluation order. A step is an operation's name, followed by a state column's name (for
# an aggregate), a number as text (for a constant), or the indices of earlier steps.
type SerializedFormula = tuple[tuple[str | int, ...], ...]

_KEY_COLUMN_PREFIX = "key "
_SCORE_COLUMN_PREFIX = "score "
_STATE_COLUMN_PREFIX = "state "
COUNT_COLUMNS = ("n", "n_missing", "n_rows", "n_actual", "n_predicted")
_FIXED_COLUMNS = frozenset({"period", "dimension", "segment", "predicted", *COUNT_COLUMNS})
_DIGEST_LENGTH = 12

_OPERATION_NAMES = frozendict(
    {
        Op.CONSTANT: "constant",
        Op.COLUMN: "column",
        Op.ROLE: "role",
        Op.ROUNDING: "rounding",
        Op.ADD: "add",
        Op.SUB: "sub",
        Op.MUL: "mul",
        Op.DIV: "div",
        Op.POW: "pow",
        Op.AT_LEAST: "at_least",
        Op.ABS: "abs",
        Op.SIGN: "sign",
        Op.FLOOR: "floor",
        Op.SQRT: "sqrt",
        Op.LOG: "log",
        Op.LOG1P: "log1p",
        Op.EXP: "exp",
        Op.ARCTAN: "arctan",
        Op.NUMBER: "number",
        Op.WHERE: "where",
        Op.LT: "lt",
        Op.LE: "le",
        Op.EQ: "eq",
        Op.AND: "and",
        Op.OR: "or",
        Op.NOT: "not",
        Op.PRESENT: "present",
        Op.SUM: "sum",
        Op.MIN: "min",
        Op.MAX: "max",
        Op.COMOMENT: "comoment",
        Op.LAG: "lag",
        Op.TIME_LAG: "clock_lag",
        Op.CUMULATIVE: "cumulative",
        Op.SERIES_MEAN: "series_mean",
        Op.SERIES_MAX: "series_max",
        Op.TRAIN_MEAN: "train_mean",
        Op.TRAIN_MAX: "train_max",
        Op.AMBIGUOUS_TIME: "ambiguous_time",
    }
)
_OPERATIONS_BY_NAME = frozendict({name: op for op, name in _OPERATION_NAMES.items()})

# The counts of invalid rows that a total carries from its rows, by their enum values.
_VIOLATION_NAMES: Mapping[object, str] = frozendict(
    {
        "bad weight": "<Fault.BAD_WEIGHT: 'bad weight'>",
        "gap": "<Fault.GAP: 'gap'>",
        "repeated row": "<Fault.REPEATED_ROW: 'repeated row'>",
    }
)


def get_key_column_name(title: str) -> str:
    return _KEY_COLUMN_PREFIX + title


def is_key_column(name: str) -> bool:
    return name.startswith(_KEY_COLUMN_PREFIX)


def get_score_column_name(metric: str) -> str:
    """Return the metric's name, with a prefix if it could collide with another column."""
    prefixes = _KEY_COLUMN_PREFIX, _SCORE_COLUMN_PREFIX, _STATE_COLUMN_PREFIX
    if metric.casefold() in _FIXED_COLUMNS or metric.startswith(prefixes):
        return _SCORE_COLUMN_PREFIX + metric
    return metric


def get_state_column_name(aggregate: Formula) -> str:
    """Return the name of an aggregate's column: a Merkle hash of its expression graph."""
    digests: dict[int, str] = {}
    for expression in walk_nodes([aggregate]):
        operation = _OPERATION_NAMES[expression.op]
        arguments = [digests[id(argument)] for argument in expression.args]
        text = f"({operation!r}, {arguments!r}, {_serialize_node_value(expression.value)})"
        digests[id(expression)] = hashlib.sha256(text.encode()).hexdigest()
    return _STATE_COLUMN_PREFIX + digests[id(aggregate)][:_DIGEST_LENGTH]


def _serialize_node_value(value: object) -> str:
    """Return the hashed text of a role, a time column, or a literal such as a column's name."""
    if isinstance(value, Role):
        if value.kind == "carried" and value.name in _VIOLATION_NAMES:
            name = _VIOLATION_NAMES[value.name]
        else:
            name = _serialize_node_value(value.name)
        return f"Role(kind={value.kind!r}, name={name}, of_baseline={value.of_baseline!r})"
    if isinstance(value, ForecastStatistic):
        return f"Statistic(kind={value.kind!r}, level={value.level!r})"
    if isinstance(value, TimeColumn):
        return f"Clock(column={value.column!r}, unit={value.unit!r})"
    return repr(value)


def serialize_formula(formula: Formula) -> SerializedFormula:
    """Return the steps that compute a lowered formula from its aggregates."""
    expressions = walk_nodes([formula], stop=lambda expression: expression.op in REDUCTIONS)
    indices = {id(expression): index for index, expression in enumerate(expressions)}
    steps = []
    for expression in expressions:
        arguments: Sequence[str | int]
        if expression.op in REDUCTIONS:
            arguments = [get_state_column_name(expression)]
        elif expression.op is Op.CONSTANT:
            arguments = [repr(expression.value)]
        else:
            arguments = [indices[id(argument)] for argument in expression.args]
        steps.append((_OPERATION_NAMES[expression.op], *arguments))
    return tuple(steps)


def deserialize_formula(steps: SerializedFormula) -> Formula:
    """Rebuild a formula in which each aggregate's argument names its state column."""
    expressions: list[Formula] = []
    for operation, *arguments in steps:
        op = _OPERATIONS_BY_NAME[str(operation)]
        if op in MERGEABLE:
            expression = make_node(op, *[make_column_node(arguments[0])] * len(op.arguments))
        elif op is Op.CONSTANT:
            expression = to_numeric(float(arguments[0]))
        else:
            expression = make_node(op, *(expressions[int(index)] for index in arguments))
        expressions.append(expression)
    return expressions[-1]


def serialize_state(name: str, state: Array | Comoment) -> dict[str, Array]:
    """Return the columns that store the aggregate `name`: six for a co-moment, otherwise one."""
    if not isinstance(state, Comoment):
        return {name: state}
    return {
        f"{name} value": state.value,
        f"{name} weight": state.weight,
        f"{name} anchor_a": state.shift_a,
        f"{name} offset_a": state.offset_a,
        f"{name} anchor_b": state.shift_b,
        f"{name} offset_b": state.offset_b,
    }


def deserialize_state(
    aggregates: Sequence[Formula], columns: Mapping[str, Array], rows: Array
) -> AggregateState:
    """Read `rows` of the state for aggregates of a formula from `deserialize_formula`."""
    state: AggregateState = {}
    for aggregate in aggregates:
        name = aggregate.term.value
        if aggregate.op is Op.COMOMENT:
            state[aggregate] = Comoment(
                value=columns[f"{name} value"][rows],
                weight=columns[f"{name} weight"][rows],
                shift_a=columns[f"{name} anchor_a"][rows],
                offset_a=columns[f"{name} offset_a"][rows],
                shift_b=columns[f"{name} anchor_b"][rows],
                offset_b=columns[f"{name} offset_b"][rows],
            )
        else:
            state[aggregate] = columns[name][rows]
    return state


def serialize_keys(values: Sequence[object]) -> pa.Array:
    """Return key values in their own type, or as labels if they have no common scalar type."""
    value_types = set(map(type, values))
    with suppress(pa.ArrowException, OverflowError, TypeError):
        if value_types == {str}:
            return to_arrow_strings(list(map(str, values)))
        if value_types == {int}:
            return to_arrow_array(np.array(values, np.int64))
        array = pa.array(values)
        if not pa.types.is_nested(array.type):
            return array
    return pa.array([None if value is None else format_key(value) for value in values], pa.string())


def is_binned_key(title: str) -> bool:
    """Return whether a stored key holds bins, which format 1 marks by a suffix of its title."""
    return title.endswith(BINS_SUFFIX)


def deserialize_keys(title: str, values: list[object]) -> list[object]:
    """Return a stored key's typed values. Format 1 stores a bin as the text "(low, high]"."""
    if is_binned_key(title):
        with suppress(ValueError):  # the user's own column may have a name with that suffix
            return [None if value is None else _deserialize_bin(str(value)) for value in values]
    return values


def _deserialize_bin(text: str) -> Bin:
    low, high = text[1:-1].split(",")
    return Bin(float(low), float(high))


def serialize_metric(name: str, metric: Metric) -> dict[str, object]:
    """Return a metric's description as JSON data. The report's JSON uses the same form."""
    return {
        "name": name,
        "spelling": metric.name,
        "direction": metric.direction,
        "best": metric.best,
        "range": [_serialize_range_limit(limit) for limit in metric.range],
        "unit": metric.unit,
        "definition": metric.doc,
        "definition_name": metric.definition_name,
        "is_built_in": metric.is_built_in,
        "options": {
            option: _serialize_metric_option(value) for option, value in metric.options.items()
        },
    }


def _serialize_metric_option(value: object) -> object:
    if isinstance(value, tuple):
        return list(map(_serialize_metric_option, value))
    is_finite_float = isinstance(value, float) and math.isfinite(value)
    return value if is_finite_float or isinstance(value, str | int | None) else str(value)


def _deserialize_metric_option(stored: Any) -> Hashable:
    return tuple(map(_deserialize_metric_option, stored)) if isinstance(stored, list) else stored


def _serialize_range_limit(limit: float) -> float | str:
    if math.isinf(limit):
        return "Infinity" if limit > 0 else "-Infinity"
    return limit


def deserialize_metric(stored: Mapping[str, Any]) -> Metric:
    """Rebuild a metric's description. Its formula is not stored, and is left undefined."""
    low, high = map(float, stored["range"])
    # Without the optional keys, only a built-in metric with default options is recognized.
    definition = definitions.get(stored["spelling"])
    is_built_in = definition is not None and definition.is_built_in
    options = stored.get("options", {})
    return Metric(
        name=stored["spelling"],
        formula=UNDEFINED,
        direction=stored["direction"],
        best=stored["best"],
        range=(low, high),
        unit=stored["unit"],
        doc=stored["definition"],
        definition_name=stored.get("definition_name", stored["spelling"] if is_built_in else ""),
        options=frozendict(
            {name: _deserialize_metric_option(value) for name, value in options.items()}
        ),
        is_built_in=stored.get("is_built_in", is_built_in),
    )
