"""Run-time counterparts of the types that `generated.pyi` declares for type checkers.

`api.methods` adds one method per metric to each of the `*Metrics` classes.
"""

from typing import TypedDict


class CommonOptions(TypedDict, total=False):
    """The options of every call on a frame."""


class ArrayOptions(TypedDict, total=False):
    """The options of `evaluate` on arrays."""


class ExpressionOptions(TypedDict, total=False):
    """The options of every call on a Polars expression."""


class FrameMetrics[Scalar, ByKey, ByModel, Table]:
    """The metric methods of a frame. The type parameters are the result types, by shape."""


class SeriesMetrics[Table]:
    """The metric methods of a Series."""


class ExpressionMetrics:
    """The metric methods of a Polars expression."""
