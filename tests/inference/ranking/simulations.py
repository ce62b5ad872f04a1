"""Simulated predictions of many models, with independent runs as the segments of one frame."""

import numpy as np
import pandas as pd

import frame_metrics  # noqa: F401
from tests.inference.simulations import TARGETS, Design, design_single_series


def simulate_models(design, error_scales, target="normal", run_count=1000, seed=0):
    """Return a frame with the design's keys, run, y and a column for each model, and the models.

    Each of `error_scales` multiplies the noise that is particular to one model.
    """
    generator = np.random.default_rng(seed)
    common_noise = design.draw_noise(generator, run_count)
    noises = [scale * design.draw_noise(generator, run_count) for scale in error_scales]
    if design.draw_levels is None:
        level = generator.normal(size=common_noise.shape)
    else:
        level = design.draw_levels(generator, run_count)
    actual, predictions = TARGETS[target](generator, level, common_noise, noises)
    models = {f"m{index}": values.ravel() for index, values in enumerate(predictions)}
    columns = {name: np.tile(values, run_count) for name, values in design.keys.items()}
    columns["run"] = np.arange(run_count).repeat(actual.shape[1])
    return pd.DataFrame(columns | {"y": actual.ravel()} | models), list(models)


def design_slow_component(length, correlation, fraction):
    """One series of white noise, with `fraction` of its variance from an AR(1) process."""
    series = design_single_series(length, correlation)

    def draw_noise(generator, run_count):
        white = generator.normal(size=(run_count, length))
        slow = series.draw_noise(generator, run_count)
        return (1 - fraction) ** 0.5 * white + fraction**0.5 * slow

    name = f"{length:,} times, {fraction:.0%} AR {correlation}"
    return Design(name, series.keys, series.options, draw_noise)


def compute_membership(frame, models, metric, **options):
    """Return whether each model is in the 95% model confidence set, by [run, model]."""
    table = frame.regmetrics.rank_models("y", models, metric=metric, by="run", **options)
    return table.pivot(index="run", columns="predicted", values="in_mcs")[models].to_numpy(bool)
