"""Every built-in metric with valid options, and seeded frames on which all of them run."""

import numpy as np
import polars as pl

from frame_metrics.metrics.registry import definitions
from frame_metrics.planning.query import plan_metric

# A value for each option that some metric requires. Column names are those of the frames below.
_REQUIRED_OPTION_VALUES = {
    "tolerance": 0.15,
    "quantile": 0.8,
    "n_features": 2,
    "power": 1.5,
    "baseline": "lo",
    "lower": "lo",
    "upper": "hi",
    "level": 0.8,
    "columns": ["lo", "p", "hi"],
    "quantiles": [0.1, 0.5, 0.9],
    "std": "lo",
}
# These have defaults, but a frame with one row per forecast needs them.
_WIDE_FORM_OPTIONS = ("lower", "upper", "columns", "quantiles")


def _get_required_options(definition):
    return {
        name: _REQUIRED_OPTION_VALUES[name]
        for name, parameter in definition.parameters.items()
        if parameter.default is parameter.empty or name in _WIDE_FORM_OPTIONS
    }


METRIC_OPTIONS = {
    name: _get_required_options(definition)
    for name, definition in definitions.items()
    if definition.is_built_in and name != "sample_crps"  # it has its own tests, on samples
}
ALL_METRICS = {name: definitions[name](**options) for name, options in METRIC_OPTIONS.items()}
# The metrics that need a time order, because they use lags, scales or cumulative sums.
ORDERED_METRICS = {
    name: metric for name, metric in ALL_METRICS.items() if plan_metric(metric).time_windows
}
UNORDERED_METRICS = {
    name: metric for name, metric in ALL_METRICS.items() if name not in ORDERED_METRICS
}


def create_sample_frame(seed, rows=240, segments=4, missing_fraction=0.0):
    """Create a frame of typical data.

    Its columns are positive actuals with ties (y), two models (p, q), a prediction interval (lo,
    hi), weights (w), a segment key (k) and shuffled distinct times (t). Missing values are NaN in
    y and w, and null in p.
    """
    generator = np.random.default_rng(seed)
    actual = generator.lognormal(1.5, 0.6, rows).round(1) + 0.1
    predicted = (actual * generator.lognormal(0.03, 0.25, rows)).round(2)
    columns = {
        "y": actual,
        "p": predicted,
        "q": actual * generator.lognormal(0, 0.4, rows),
        "lo": predicted * 0.8,
        "hi": predicted * 1.3,
        "w": generator.integers(1, 5, rows).astype(float),
    }
    for name in ("y", "p", "w"):
        columns[name] = np.where(generator.random(rows) < missing_fraction, np.nan, columns[name])
    columns["k"] = generator.integers(0, segments, rows)
    columns["t"] = generator.permutation(rows)
    return pl.DataFrame(columns).with_columns(pl.col("p").fill_nan(None))


def create_edge_case_frame(seed, rows=1200):
    """Create segments of about three rows, with signed zeros, ties, infinities, NaN and null.

    The columns are those of `create_sample_frame`, except q.
    """
    generator = np.random.default_rng(seed)
    values = [0.0, -0.0, 1, 1, 2, 2, 3.5, 0.1, 0.1, -1.37, -2.51, 7, np.inf, -np.inf, np.nan, None]
    weights = [0, 1, 1, 0.1, 0.3, None]

    def draw_column(choices):
        indices = generator.integers(0, len(choices), rows)
        return pl.Series(choices, dtype=pl.Float64).gather(indices)

    columns = {name: draw_column(values) for name in ("y", "p", "lo", "hi")}
    columns["w"] = draw_column(weights)
    columns["k"] = generator.integers(0, rows // 3, rows)
    columns["t"] = generator.permutation(rows)
    return pl.DataFrame(columns)
