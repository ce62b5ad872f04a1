"""Format numbers: individually, with a magnitude suffix, or with equal decimals in a column."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.metrics.registry import Metric

_MAGNITUDE_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
# Outside these magnitudes, a number is written in scientific notation.
_MIN_FIXED_POINT = 1e-4
_MAX_FIXED_POINT = 1e15
_MAX_TYPICAL_FIXED_POINT = 1e12  # the same for the typical value of a column
_MAX_DECIMALS = 6
_MAX_EXTRA_DECIMALS = 3


def is_percentage(metric: Metric) -> bool:
    return metric.unit in ("share", "fraction")


def format_number(value: float) -> str:
    """Format `value` with four significant digits, or with all digits of its integer part."""
    if math.isnan(value):
        return "undefined"
    if math.isinf(value):
        return "infinite" if value > 0 else "-infinite"
    if not _MIN_FIXED_POINT <= abs(value) < _MAX_FIXED_POINT:
        return f"{value:z.4g}"
    if value == round(value):
        return f"{value:,.0f}"
    decimals = max(3 - math.floor(math.log10(abs(value))), 0)
    return f"{value:,.{decimals}f}"


def format_compact(value: float, significant_digits: int = 10) -> str:
    """Format `value` with a magnitude suffix, such as 1.4M."""
    divisor, suffix = next(
        (entry for entry in _MAGNITUDE_SUFFIXES if entry[0] <= abs(value) < _MAX_FIXED_POINT),
        (1, ""),
    )
    rounded = float(f"{value / divisor:.{significant_digits}g}")
    return f"{rounded:z.12g}{suffix}"


def format_count(count: float, noun: str) -> str:
    """Format a count with a noun that has a regular plural, such as "1,200 rows"."""
    return f"{count:,.0f} {noun}" if count == 1 else f"{count:,.0f} {noun}s"


def format_heat_map_value(metric: Metric, value: float) -> str:
    """Format `value` in two or three digits without a percent sign; empty if it is undefined."""
    if math.isnan(value):
        return ""
    if math.isinf(value):
        return "∞"
    if is_percentage(metric):
        value *= 100
        if abs(value) < 1000:
            return f"{value:z.0f}"
    if 1 <= abs(value) < 1000:
        return f"{value:.1f}" if abs(value) < 9.95 else f"{value:.0f}"
    return format_compact(value, 2)


class NumberFormat(NamedTuple):
    """The format of the values in one column."""

    decimals: int
    is_percentage: bool = False
    is_scientific: bool = False

    @staticmethod
    def from_values(
        metric: Metric,
        values: Array | Sequence[float] | float,
        decimals: int | None = None,
        as_percentage: bool | None = None,
    ) -> NumberFormat:
        """Select the format for `values` of `metric`, unless `decimals` is given.

        The median magnitude gets three significant digits. A unitless metric gets enough decimals
        that no value rounds to the metric's best value. `as_percentage` overrides its unit.
        """
        if as_percentage is None:
            as_percentage = is_percentage(metric)
        if decimals is not None:
            return NumberFormat(decimals, as_percentage)
        scale = 100 if as_percentage else 1
        finite = np.ravel(values)[np.isfinite(np.ravel(values))]
        magnitudes = np.sort(np.abs(finite[finite != 0]))
        typical = float(magnitudes[(len(magnitudes) - 1) // 2]) * scale if len(magnitudes) else 1.0
        is_unitless = as_percentage or is_percentage(metric) or metric.unit in ("score", "ratio")
        if typical >= _MAX_TYPICAL_FIXED_POINT or (typical < _MIN_FIXED_POINT and not is_unitless):
            return NumberFormat(2, is_scientific=True)

        if as_percentage:
            decimals = 1 if typical < 1000 else 0
        elif is_unitless and typical < 10:
            decimals = 3
        else:
            decimals = max(2 - math.floor(math.log10(typical)), 0)
        if is_unitless and metric.best is not None and metric.direction != "closest":
            distances = np.abs(finite[finite != metric.best] - metric.best)
            min_distance = float(distances.min(initial=1)) * scale
            # A distance rounds away from zero if it exceeds half a unit in the last decimal.
            required_decimals = math.ceil(-math.log10(2 * min_distance) + 1e-9)
            decimals = min(max(decimals, required_decimals), _MAX_DECIMALS)
        return NumberFormat(decimals, as_percentage)

    @staticmethod
    def from_pair(metric: Metric, first: float, second: float) -> NumberFormat:
        """Select the format for two values, with extra decimals if that makes them differ."""
        base = NumberFormat.from_values(metric, [first, second])
        for extra_decimals in range(_MAX_EXTRA_DECIMALS + 1):
            candidate = base._replace(decimals=base.decimals + extra_decimals)
            if candidate.format_value(first) != candidate.format_value(second):
                return candidate
        return base

    def format_value(self, value: float) -> str:
        digits = self._format_digits(value)
        return f"{digits}%" if self.is_percentage and self._is_fixed_point(value) else digits

    def format_range(self, low: float, high: float) -> str:
        return f"{self.format_value(low)} to {self.format_value(high)}"

    def format_difference(self, value: float) -> str:
        """Format a signed difference. For percentages it is in points, without a unit."""
        digits = self._format_digits(value)
        is_shown_as_positive = value > 0 and digits != self._format_digits(0)
        return f"+{digits}" if is_shown_as_positive else digits

    def _is_fixed_point(self, value: float) -> bool:
        return not self.is_scientific and abs(value) < _MAX_FIXED_POINT

    def _format_digits(self, value: float) -> str:
        if not math.isfinite(value):
            return format_number(value)
        if not self._is_fixed_point(value):
            return f"{value:.2e}"
        return f"{100 * value if self.is_percentage else value:z,.{self.decimals}f}"
