"""Simulated predictions, with many independent runs as the segments of one frame.

The models p and q are equally accurate. A design specifies the dependence between rows, and a
target specifies the distribution of the actuals and errors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, special


class Design(NamedTuple):
    """The key columns of one run, and the scoring options that declare its dependence.

    `draw_noise(generator, run_count)` returns noise with unit variance and that dependence,
    indexed by run and row. `draw_levels` does so for the level of the actual, which is otherwise
    independent between rows.
    """

    name: str
    keys: dict
    options: dict
    draw_noise: Callable
    draw_levels: Callable | None = None


def _draw_ar1(generator, shape, correlation):
    """Draw stationary AR(1) series with unit variance along the last axis."""
    innovations = generator.normal(size=shape) * (1 - correlation**2) ** 0.5
    innovations[..., 0] = generator.normal(size=shape[:-1])
    return signal.lfilter([1], [1, -correlation], innovations)


def design_independent_rows(row_count):
    def draw_noise(generator, run_count):
        return generator.normal(size=(run_count, row_count))

    return Design(f"{row_count:,} rows", {"t": np.arange(row_count)}, {}, draw_noise)


def design_clusters(cluster_count, mean_size, correlation=0.5, size_sigma=0.0):
    """`correlation` is the intraclass correlation. Sizes are lognormal with `size_sigma`."""
    sizes = np.exp(size_sigma * special.ndtri((np.arange(cluster_count) + 0.5) / cluster_count))
    cluster = np.arange(cluster_count).repeat(np.ceil(mean_size * sizes / sizes.mean()).astype(int))

    def draw_noise(generator, run_count):
        cluster_effects = generator.normal(size=(run_count, cluster_count))[:, cluster]
        row_effects = generator.normal(size=cluster_effects.shape)
        return correlation**0.5 * cluster_effects + (1 - correlation) ** 0.5 * row_effects

    noun = "unequal clusters" if size_sigma else "clusters"
    name = f"{cluster_count} {noun} of {mean_size}"
    return Design(name, {"c": cluster}, {"cluster": "c"}, draw_noise)


def design_single_series(length, correlation):
    def draw_noise(generator, run_count):
        return _draw_ar1(generator, (run_count, length), correlation)

    name = f"{length:,} times, AR {correlation}"
    return Design(name, {"t": np.arange(length)}, {"order_by": "t"}, draw_noise)


def design_backtest(cutoff_count, horizon, stride=1, series_count=1, common_fraction=0.3):
    """Forecasts of a random walk: an error is the sum of the innovations since its cutoff.

    Several series share `common_fraction` of the variance of their innovations.
    """
    series, cutoff_index, step = np.indices((series_count, cutoff_count, horizon)).reshape(3, -1)
    cutoff = cutoff_index * stride
    time = cutoff + step + 1

    def draw_noise(generator, run_count):
        shocks = generator.normal(size=(run_count, series_count, time.max() + 1))
        if series_count > 1:
            common_shocks = generator.normal(size=shocks[:, :1].shape)
            shocks = common_fraction**0.5 * common_shocks + (1 - common_fraction) ** 0.5 * shocks
        walk = shocks.cumsum(axis=2)
        return (walk[:, series, time] - walk[:, series, cutoff]) / ((horizon + 1) / 2) ** 0.5

    name = f"{cutoff_count} {'cutoffs' if cutoff_count > 1 else 'cutoff'} of {horizon} steps"
    if stride > 1:
        name += f", {stride} apart"
    keys = {"t": time, "cutoff": cutoff}
    options = {"order_by": "t", "cutoff": "cutoff"}
    if series_count > 1:
        name += f", {series_count} series, {common_fraction:.0%} dates"
        keys["s"] = series
        options["series"] = ["run", "s"]
    return Design(name, keys, options, draw_noise)


def design_panel(
    series_count, length, series_fraction=0.2, date_fraction=0.2, correlation=0.0, averaged=False
):
    """The two fractions are the parts of the variance due to series effects and date effects."""
    series, time = np.indices((series_count, length)).reshape(2, -1)

    def draw_noise(generator, run_count):
        date_effects = _draw_ar1(generator, (run_count, 1, length), correlation)
        series_effects = generator.normal(size=(run_count, series_count, 1))
        row_effects = _draw_ar1(generator, (run_count, series_count, length), correlation)
        noise = (
            date_effects * date_fraction**0.5
            + series_effects * series_fraction**0.5
            + row_effects * (1 - series_fraction - date_fraction) ** 0.5
        )
        return noise.reshape(run_count, -1)

    def draw_levels(generator, run_count):
        return generator.normal(size=(run_count, series_count))[:, series]

    name = (
        f"{series_count} series of {length}, "
        f"{series_fraction:.0%} series, {date_fraction:.0%} dates"
    )
    options = {"series": ["run", "s"], "order_by": "t"}
    if correlation:
        name += f", AR {correlation}"
    if averaged:
        name += ", averaged"
        options["average_over"] = "series"
    has_series_levels = series_count > 2 and not averaged
    keys = {"s": series, "t": time}
    return Design(name, keys, options, draw_noise, draw_levels if has_series_levels else None)


# Each target takes standard normal arrays: the level of the actual, the noise that is common to
# the models, and each model's own noise. It returns the actuals and each model's predictions.


def _draw_normal(generator, level, common_noise, model_noises):
    actual = 100 + 25 * level
    return actual, [actual + 15 * (common_noise + noise) / 2**0.5 for noise in model_noises]


def _draw_heavy_tailed(generator, level, common_noise, model_noises):
    """Errors follow Student's t with 5 degrees of freedom."""
    actual = 100 + 25 * level
    scale = (3 / generator.chisquare(5, level.shape)) ** 0.5
    return actual, [actual + 15 * scale * (common_noise + noise) / 2**0.5 for noise in model_noises]


def _draw_lognormal(generator, level, common_noise, model_noises):
    actual = np.exp(level + 0.3 * common_noise)
    return actual, [np.exp(level + 0.2 * noise) for noise in model_noises]


def _draw_tweedie(generator, level, common_noise, model_noises):
    """Compound Poisson-gamma actuals, of which about 40% are zero."""
    mean = np.exp(0.5 * level)
    actual = generator.gamma(2 * generator.poisson(mean * np.exp(0.4 * common_noise)), 0.5)
    return actual, [mean * np.exp(0.3 * noise) for noise in model_noises]


def _draw_zero_inflated(generator, level, common_noise, model_noises):
    """Counts, of which about 80% are zero."""
    mean = np.exp(0.5 * level)
    actual = (common_noise > 0.84) * (1.0 + generator.poisson(2 * mean))
    return actual, [0.6 * mean * np.exp(0.3 * noise) for noise in model_noises]


TARGETS = {
    "normal": _draw_normal,
    "heavy": _draw_heavy_tailed,
    "lognormal": _draw_lognormal,
    "Tweedie": _draw_tweedie,
    "zero-heavy": _draw_zero_inflated,
}


def simulate_runs(design, target="normal", run_count=1000, seed=0):
    """Return a pandas frame with the design's keys and the columns run, y, p and q."""
    generator = np.random.default_rng(seed)
    common_noise, *model_noises = (design.draw_noise(generator, run_count) for _ in range(3))
    if design.draw_levels is None:
        level = generator.normal(size=common_noise.shape)
    else:
        level = design.draw_levels(generator, run_count)
    y, (p, q) = TARGETS[target](generator, level, common_noise, model_noises)
    columns = {name: np.tile(values, run_count) for name, values in design.keys.items()}
    columns["run"] = np.arange(run_count).repeat(y.shape[1])
    return pd.DataFrame(columns | {"y": y.ravel(), "p": p.ravel(), "q": q.ravel()})


def measure_coverage(data, metrics, true_values=None, **options):
    """Return, for each metric, the fraction of runs whose 95% interval contains the true value.

    Runs without an interval are not counted; the fraction is NaN if no run has one.
    `true_values` defaults to the values on all runs together.
    """
    if true_values is None:
        scoring_options = {
            name: value for name, value in options.items() if name not in ("cluster", "folds")
        }
        true_values = data.regmetrics.evaluate("y", "p", metrics=metrics, **scoring_options).iloc[0]
    table = data.regmetrics.evaluate("y", "p", metrics=metrics, by="run", ci=0.95, **options)
    coverage = {}
    for name in metrics:
        true_value = true_values[name]
        is_covered = (table[f"{name}_low"] <= true_value) & (true_value <= table[f"{name}_high"])
        coverage[name] = is_covered[table[f"{name}_low"].notna()].mean()
    return coverage


def measure_rejection_rate(data, metric, **options):
    """Return the fraction of runs in which p and q differ at the 5% significance level."""
    table = data.regmetrics.compare("y", "p", baseline="q", metrics=metric, by="run", **options)
    return (table["p_value"] < 0.05).mean()
