"""Numeric bins: the interval type, its label, and the rounding of quantile edges."""

import math
from typing import Any, NamedTuple

import numpy as np
lazy from numpy.typing import NDArray

# An edge is rounded to a multiple of a power of ten that is at most 1/25 of the distance to the
# nearest other edge. It therefore moves by at most 2% of that distance.
_EDGE_RESOLUTION_DIVISOR = 25
# From this magnitude on, `repr` writes a float with an exponent.
_MIN_EXPONENT_NOTATION = 1e16


class Bin(NamedTuple):
    """The half-open interval (low, high]. The outer bins have an infinite edge."""

    low: float
    high: float

    @property
    def label(self) -> str:
        """The label in results, such as `(2, 10]`. Reports and histories store it."""
        return f"({format_exact_number(self.low)}, {format_exact_number(self.high)}]"

    def __str__(self) -> str:
        return self.label


def format_exact_number(value: float) -> str:
    """Format `value` with the fewest digits that round-trip, and without a trailing ".0"."""
    if value.is_integer() and abs(value) < _MIN_EXPONENT_NOTATION:
        return str(int(value))
    return repr(value)


def round_bin_edges(quantiles: NDArray[Any]) -> list[float]:
    """Return the distinct finite `quantiles`, rounded so that bin labels are short and exact."""
    edges = np.unique(quantiles[np.isfinite(quantiles)])
    if len(edges) < 2:
        return [float(edge) for edge in edges]
    widths = np.diff(edges)
    left_distances = np.append(widths[0], widths)
    right_distances = np.append(widths, widths[-1])
    rounded_edges = []
    for edge, distance in zip(edges, np.minimum(left_distances, right_distances), strict=True):
        decimals = -math.floor(math.log10(distance / _EDGE_RESOLUTION_DIVISOR))
        rounded_edges.append(round(float(edge), decimals))
    return rounded_edges
