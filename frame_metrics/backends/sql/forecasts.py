"""The queries that pivot quantiles in long form to one row per forecast, and validate them.

They run on a relation with the keys and other per-forecast columns, the values, and `LEVEL_INDEX`.
"""

import operator
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce

import narwhals.stable.v2 as nw

from frame_metrics.engines.expression.sql_dialect import Relation
from frame_metrics.planning.forecasts import ForecastReduction

LEVEL_INDEX = "level_index"
_INVALID_LEVEL = -1


def build_level_index(
    reduction: ForecastReduction, level: nw.Expr, values: Sequence[nw.Expr]
) -> nw.Expr:
    """Return each row's index in the distinct levels. `level` is a double or a string."""
    index_by_level = reduction.index_by_level
    cases = [
        nw.when(level == (label if isinstance(label, str) else float(label))).then(  # type: ignore[arg-type]
            nw.lit(index_by_level[item])
        )
        for label, item in (reduction.levels or {}).items()
    ]
    # A row with neither a level nor a value stands for an actual that has no forecast.
    is_empty = reduce(operator.and_, (value.is_null() for value in values), level.is_null())
    otherwise = nw.when(is_empty).then(nw.lit(len(index_by_level))).otherwise(_INVALID_LEVEL)
    return nw.coalesce(*cases, otherwise) if cases else otherwise


def find_invalid_forecasts(rows: Relation, unit: Sequence[str], shared: Sequence[str]) -> Relation:
    """Return the keys of forecasts with an invalid or repeated level, or two sets of `shared`."""
    extremes = [nw.col("repeats").max(), nw.col(LEVEL_INDEX).min()]
    return (
        rows.group_by(*shared, LEVEL_INDEX)
        .agg(repeats=nw.len())
        .group_by(*shared)
        .agg(*extremes)
        .group_by(*unit)
        .agg(*extremes, variants=nw.len())
        .filter(
            (nw.col("repeats") > 1)
            | (nw.col("variants") > 1)
            | (nw.col(LEVEL_INDEX) == _INVALID_LEVEL)
        )
        .select(*unit)
    )


def pivot_quantiles(
    rows: Relation,
    reduction: ForecastReduction,
    shared: Sequence[str],
    value_aliases: Mapping[Hashable, str],
) -> Relation:
    """Return `shared` and the outputs of `reduction`, in that order."""
    index_by_level = reduction.index_by_level
    absent_index = len(index_by_level) + 1
    quantiles = {
        f"o{index}": nw.when(
            nw.col(LEVEL_INDEX) == index_by_level.get(statistic.level, absent_index)
        ).then(nw.col(value_aliases[column]))
        for index, (column, statistic) in enumerate(reduction.outputs.values())
    }
    grouped = rows.with_columns(**quantiles).group_by(*shared).agg(nw.col(*quantiles).max())
    return grouped.select(*shared, *quantiles)
