"""Row expressions for probabilistic forecasts: statistics of one forecast, and the normal CDF.

A forecast's quantiles or samples are reduced to statistics when the input is normalized. Each
statistic is a column of its own from then on, so no engine knows about distributions.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from frame_metrics.errors import format_value
from frame_metrics.formula.functions import column, exp, minimum
from frame_metrics.formula.graph import Formula, to_numeric, where
from frame_metrics.formula.roles import find_role_nodes

type StatisticKind = Literal[
    "quantile", "all quantiles", "sample count", "sample absolute error", "sample mean difference"
]

# Levels are rounded, so that (1 - 0.9) / 2 is the level 0.05.
_LEVEL_DECIMALS = 10
# The rational approximation 5666 of Hart et al. (1968), highest power first.
_TAIL_NUMERATOR = (
    0.0352624965998911, 0.700383064443688, 6.37396220353165, 33.912866078383, 112.079291497871,
    221.213596169931, 220.206867912376,
)  # fmt: skip
_TAIL_DENOMINATOR = (
    0.0883883476483184, 1.75566716318264, 16.064177579207, 86.7807322029461, 296.564248779674,
    637.333633378831, 793.826512519948, 440.413735824752,
)  # fmt: skip
_MAX_STANDARD_SCORE = 40  # The tail probability beyond it is 0 in float64.


@dataclass(frozen=True)
class ForecastStatistic:
    """The name of a column that input normalization computes from each forecast.

    Attributes:
        kind: "all quantiles" is a placeholder, until the levels of the input are known. The
            strings are part of the history format.
        level: The level of a "quantile".
    """

    kind: StatisticKind
    level: float | None = None

    def __str__(self) -> str:
        return self.kind if self.level is None else f"{self.kind} {self.level!r}"

    @staticmethod
    def from_level(level: float) -> ForecastStatistic:
        return ForecastStatistic("quantile", round_level(level))

    @property
    def needs_samples(self) -> bool:
        return self.kind not in ("quantile", "all quantiles")


ALL_QUANTILES = ForecastStatistic("all quantiles")
SAMPLE_COUNT = ForecastStatistic("sample count")
SAMPLE_ABS_ERROR = ForecastStatistic("sample absolute error")
SAMPLE_MEAN_DIFFERENCE = ForecastStatistic("sample mean difference")

# The number m of a forecast's samples x.
sample_count = column(SAMPLE_COUNT)
# The mean of |x - actual| over a forecast's samples.
sample_abs_error = column(SAMPLE_ABS_ERROR)
# Gini's mean difference: the mean of |x_i - x_j| over all m * m pairs of a forecast's samples.
sample_mean_difference = column(SAMPLE_MEAN_DIFFERENCE)


def round_level(level: float) -> float:
    return round(float(level), _LEVEL_DECIMALS)


def find_statistics(formulas: Iterable[Formula]) -> list[ForecastStatistic]:
    """Return the distinct statistics that `formulas` read, in order of first use."""
    names = (node.value.name for node in find_role_nodes(formulas))
    return list(dict.fromkeys(name for name in names if isinstance(name, ForecastStatistic)))


def predicted_quantile(level: float) -> Formula:
    """Each forecast's quantile at `level`, for quantiles in long form and for samples."""
    if not 0 <= level <= 1:
        raise ValueError(
            f"predicted_quantile(): level must be from 0 to 1, got {format_value(level)}"
        )
    return column(ForecastStatistic.from_level(level))


def normal_pdf(z: Formula) -> Formula:
    """The density of the standard normal distribution at `z`."""
    return exp(-0.5 * z**2) / math.sqrt(2 * math.pi)


def normal_cdf(z: Formula) -> Formula:
    """The standard normal distribution function at `z`, with an absolute error below 1e-14."""
    # Polars and SQL have no error function, so it is written in the primitives that they have.
    distance = minimum(abs(z), _MAX_STANDARD_SCORE)
    numerator = _evaluate_polynomial(_TAIL_NUMERATOR, distance)
    tail = exp(-0.5 * distance**2) * numerator / _evaluate_polynomial(_TAIL_DENOMINATOR, distance)
    return where(z > 0, 1 - tail, tail)


def _evaluate_polynomial(coefficients: Sequence[float], x: Formula) -> Formula:
    """Apply Horner's rule to `coefficients`, highest power first."""
    result = to_numeric(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result
