"""The state columns of a partition: how each one merges, and its readable name in a file.

In memory and in format 1, a state column is named by the digest of its aggregate. Format 2 names it
for its content, and its header maps that name back to the digest.
"""

import re
from collections.abc import Hashable, Iterator
from functools import cache, lru_cache

from frame_metrics.evaluation.error_totals import build_error_total_formulas
from frame_metrics.formula import (
    Formula,
    actual,
    column,
    error,
    largest,
    predicted,
    relative,
    total,
)
from frame_metrics.formula.graph import ONE, is_present, make_node
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import WEIGHT, TimeColumn
from frame_metrics.history.period_scores import Partition, PeriodScores
from frame_metrics.history.serialization import (
    SerializedFormula,
    deserialize_formula,
    get_state_column_name,
    serialize_formula,
)
from frame_metrics.planning.plan import find_reductions
from frame_metrics.planning.semantics import Semantics

_PREFIXES = frozendict({Op.SUM: "sum", Op.MIN: "min", Op.MAX: "max", Op.COMOMENT: "comoment"})


def build_time_span_formulas(time_column: Hashable, is_categorical: bool) -> dict[str, Formula]:
    """Return the aggregates for the earliest and latest time, which reveal a truncated period.

    A categorical column is read in hours: its "instant" is a category's index, which differs
    between runs.
    """
    time = column(
        TimeColumn(time_column, "hour" if is_categorical else "instant"), skip_missing=False
    )
    return {
        "earliest time": make_node(Op.MIN, time, is_present(time)),
        "latest time": make_node(Op.MAX, time, is_present(time)),
    }


def _iter_time_span_formulas(time_column: Hashable) -> Iterator[tuple[str, Formula]]:
    for unit, is_categorical in (("time", False), ("hour", True)):
        for aggregate in build_time_span_formulas(time_column, is_categorical).values():
            yield f"{_PREFIXES[aggregate.op]}_{unit}", aggregate


def get_time_span_columns(time_column: Hashable) -> dict[str, str]:
    """Return the state columns "min_time", "max_time", "min_hour" and "max_hour" by those names."""
    return {
        name: get_state_column_name(aggregate)
        for name, aggregate in _iter_time_span_formulas(time_column)
    }


def find_aggregates(scores: PeriodScores, partition: Partition) -> list[Formula]:
    """Return the aggregates that `partition` can hold, as `deserialize_formula` builds them."""
    is_weighted = scores.options.get("weight") is not None
    auxiliaries = [
        *build_error_total_formulas(is_weighted).values(),
        *(aggregate for _, aggregate in _iter_time_span_formulas(scores.time)),
    ]
    formulas = [
        *(version.formula for version in partition.metric_versions.values() if version.formula),
        *map(serialize_formula, auxiliaries),
    ]
    return list(find_reductions(list(map(deserialize_formula, formulas))))


@cache
def _get_standard_names(is_weighted: bool) -> dict[str, str]:
    """Return the names of the aggregates that many metrics share."""
    formulas = {
        "sum_actual": total(actual),
        "sum_abs_actual": total(abs(actual)),
        "sum_predicted": total(predicted),
        "sum_error": total(error),
        "sum_abs_error": total(abs(error)),
        "sum_squared_error": total(error**2),
        "sum_abs_pct_error": total(relative(abs(error), abs(actual))),
        "max_abs_error": largest(abs(error)),
    }
    semantics = Semantics(is_weighted)
    is_used = semantics.build_used_filter()
    terms = {"sum_weight": WEIGHT, "sum_rows": ONE} if is_weighted else {"sum_weight": ONE}
    names = {
        get_state_column_name(make_node(Op.SUM, term, is_used)): name
        for name, term in terms.items()
    }
    for name, formula in formulas.items():
        for aggregate in find_reductions([semantics.lower_formula(formula)]):
            if name.startswith(_PREFIXES[aggregate.op]):
                names[get_state_column_name(aggregate)] = name
    return names


def build_readable_names(partition: Partition, time_column: str) -> dict[str, str]:
    """Return the readable name of each aggregate in `partition`, by its state column.

    An aggregate without a standard name is named after the first metric that reads it, and its
    digest. A name therefore never has two meanings in a dimension.
    """
    # The totals of weighted rows are themselves unweighted, so `weight` does not tell.
    is_weighted = not _get_standard_names(True).keys().isdisjoint(partition.table.schema.names)
    names = _get_standard_names(is_weighted) | {
        state_column: name for name, state_column in get_time_span_columns(time_column).items()
    }
    for metric, version in sorted(partition.metric_versions.items()):
        identifier = "_".join(re.findall(r"[a-z0-9]+", metric.lower()))
        for aggregate in _find_stored_aggregates(version.formula):
            state_column = aggregate.term.value
            digest = state_column.split()[-1]
            names.setdefault(state_column, f"{_PREFIXES[aggregate.op]}_{identifier}_{digest}")
    return names


@lru_cache(maxsize=256)  # every period of a run has the same formulas
def _find_stored_aggregates(steps: SerializedFormula | None) -> list[Formula]:
    return [] if steps is None else list(find_reductions([deserialize_formula(steps)]))
