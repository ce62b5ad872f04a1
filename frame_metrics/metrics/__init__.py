"""The built-in metrics: `a20(y, p)` scores data, and `within(tolerance=0.05)` sets options."""

from frame_metrics.metrics import (  # noqa: F401 (importing a family registers its metrics)
    agreement,
    deviance,
    distribution,
    error,
    fit,
    forecast,
    percentage,
    probabilistic,
    tolerance,
    totals,
    valuation,
)
from frame_metrics.metrics.aliases import describe_alias, format_unknown_metric
from frame_metrics.metrics.registry import definitions

# Type checkers read the generated __init__.pyi instead.
globals().update(definitions)
__all__ = sorted(definitions)


def __getattr__(name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    # `from ... import` replaces the message of an AttributeError, but not of an ImportError.
    error_type = ImportError if describe_alias(name) else AttributeError
    raise error_type(format_unknown_metric(name, __all__))
