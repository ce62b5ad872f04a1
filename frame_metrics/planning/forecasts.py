"""The reduction of quantiles or samples to one row per forecast, as a backend executes it."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from frame_metrics.formula import predicted, predicted_quantile
from frame_metrics.formula.distributions import ALL_QUANTILES, ForecastStatistic, round_level
from frame_metrics.formula.graph import substitute_nodes
from frame_metrics.metrics.registry import Metric, definitions
from frame_metrics.planning.aggregation import Engine

# The levels at which samples are scored as quantiles: those of the COVID-19 and FluSight hubs.
DEFAULT_LEVELS = (0.01, 0.025, *(round_level(step / 20) for step in range(1, 20)), 0.975, 0.99)


class StatisticSource(NamedTuple):
    """The column of quantiles or samples, and the statistic of it that fills one new column."""

    column: Hashable
    statistic: ForecastStatistic


@dataclass(frozen=True, eq=False)
class ForecastReduction:
    """The columns of a frame with one row per forecast, and the input columns that they come from.

    Attributes:
        actuals: The column of actuals for each column of quantiles or samples.
        outputs: The source of each new column. A new column replaces an input of the same name.
        shared_columns: The columns with one value per forecast, which are copied unchanged.
        unit: In long form, the keys of a forecast. They are among `shared_columns`.
        id_column: In long form, the column of quantile levels or sample ids. None if each row
            holds a list of samples.
        levels: For quantiles, the level of each valid value in `id_column`. None for samples.
    """

    actuals: Mapping[Hashable, Hashable]
    outputs: Mapping[Hashable, StatisticSource]
    shared_columns: Sequence[Hashable] = ()
    unit: Sequence[Hashable] = ()
    id_column: Hashable = None
    levels: Mapping[object, float] | None = None
    engine: Engine = "auto"

    @property
    def value_columns(self) -> list[Hashable]:
        """The columns of quantiles or samples."""
        return list(self.actuals)

    @property
    def input_columns(self) -> list[Hashable]:
        id_columns = [] if self.id_column is None else [self.id_column]
        return list(dict.fromkeys([*self.shared_columns, *id_columns, *self.actuals]))

    @property
    def output_columns(self) -> list[Hashable]:
        return [*self.shared_columns, *self.outputs]

    @property
    def index_by_level(self) -> dict[float | None, int]:
        """The index of each distinct level, in ascending order."""
        levels = sorted(set((self.levels or {}).values()))
        return {level: index for index, level in enumerate(levels)}

    def get_statistics(self, column: Hashable) -> dict[Hashable, ForecastStatistic]:
        """Return the statistic of each new column that is computed from `column`."""
        return {
            name: source.statistic
            for name, source in self.outputs.items()
            if source.column == column
        }


def parse_level(label: object) -> float | None:
    """Return the quantile level that a number or its text stands for, or None if it is invalid."""
    try:
        level = float(str(label))
    except ValueError:
        return None
    return round_level(level) if 0 <= level <= 1 else None


@lru_cache(maxsize=256)
def bind_levels(metric: Metric, levels: tuple[float, ...]) -> Metric:
    """Return `metric` for forecasts with quantiles at `levels`. Its name does not change."""
    definition = definitions.get(metric.definition_name.casefold())
    if definition is None or not metric.scores_quantiles:
        return metric
    if ALL_QUANTILES in metric.statistics:
        formula = definition.with_options({**metric.options, "quantiles": levels}).formula
    elif "quantile" in definition.parameters:  # The prediction is that quantile, not the median.
        level = metric.options.get("quantile", definition.parameters["quantile"].default)
        quantile = predicted_quantile(float(str(level)))
        [formula] = substitute_nodes([metric.formula], {predicted: quantile})
    else:
        return metric
    return copy.replace(metric, formula=formula)
