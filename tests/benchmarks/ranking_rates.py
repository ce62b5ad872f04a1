"""Simulate how often the 95% model confidence set keeps equal models and excludes worse ones.

    python -m tests.benchmarks.ranking_rates [rows] [tasks] [arch]

The part `arch` needs that package. `BENCHMARK_SCALE` scales the number of runs.
"""

import numpy as np
import pandas as pd
lazy from arch.bootstrap import MCS

import frame_metrics as fm
from tests.benchmarks.timing import run_parts, scale_size
from tests.inference.ranking.simulations import (
    compute_membership,
    design_slow_component,
    simulate_models,
)
from tests.inference.simulations import (
    design_backtest,
    design_clusters,
    design_independent_rows,
    design_panel,
    design_single_series,
)

RUN_COUNT = scale_size(1000)
ARCH_RUN_COUNT = scale_size(200)
ARCH_RESAMPLE_COUNT = 500
EQUAL_SCALES = [1] * 6
METRICS = ["mae", "rmse", "r2"]


def print_row(*cells):
    texts = [cell if isinstance(cell, str) else f"{100 * cell:.1f}" for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*titles):
    print(f"\n| {' | '.join(titles)} |\n|---{'|--:' * (len(titles) - 1)}|")


def measure_rows():
    print_header("Rows", *METRICS)
    for design, target, missing_fraction in [
        (design_independent_rows(40), "normal", 0),
        (design_independent_rows(200), "heavy", 0),
        (design_independent_rows(200), "lognormal", 0),
        (design_independent_rows(200), "normal", 0.3),
        (design_clusters(8, 15), "normal", 0),
        (design_clusters(30, 8, size_sigma=1), "normal", 0),
        (design_single_series(24, 0.9), "normal", 0),
        (design_single_series(150, 0.6), "heavy", 0),
        (design_single_series(400, 0.9), "normal", 0),
        (design_backtest(60, 4), "normal", 0),
        (design_panel(15, 20, correlation=0.4), "normal", 0),
    ]:
        frame, models = simulate_models(design, EQUAL_SCALES, target, RUN_COUNT, seed=2)
        name = f"{design.name}, {target}"
        if missing_fraction:
            generator = np.random.default_rng(0)
            for model in models[:2]:
                frame.loc[generator.random(len(frame)) < missing_fraction, model] = np.nan
            name += f", two models lack {missing_fraction:.0%}"
        rates = [
            compute_membership(frame, models, metric, **design.options).all(axis=1).mean()
            for metric in METRICS
        ]
        print_row(name, *rates)


def measure_tasks():
    print_header("Tasks", "All kept", "Skill score covered", "Win rate covered")
    for task_count in (5, 10, 30, 100):
        run, task, model = np.indices((RUN_COUNT, task_count, len(EQUAL_SCALES))).reshape(3, -1)
        score = np.exp(0.2 * np.random.default_rng(0).standard_t(5, len(run)))
        scores = pd.DataFrame({"run": run, "task": task, "model": model, "score": score})
        table = fm.rank_scores(scores, by="run", baseline=0)
        others = table[table["predicted"] != 0]
        print_row(
            str(task_count),
            table.groupby("run")["in_mcs"].all().mean(),
            ((others["skill_score_low"] <= 0) & (others["skill_score_high"] >= 0)).mean(),
            ((table["win_rate_low"] <= 0.5) & (table["win_rate_high"] >= 0.5)).mean(),
        )


def compute_arch_p_values(frame, models):
    """Return arch's p-values for absolute errors by [run, model], with its default blocks."""
    errors = frame[models].to_numpy() - frame[["y"]].to_numpy()
    p_values = []
    for seed, losses in enumerate(np.abs(errors).reshape(frame["run"].nunique(), -1, len(models))):
        confidence_set = MCS(losses, size=0.05, reps=ARCH_RESAMPLE_COUNT, seed=seed)
        confidence_set.compute()
        p_values.append(confidence_set.pvalues["Pvalue"].sort_index().to_numpy())
    return np.array(p_values)


def compare_with_arch():
    print_header("One series", "All kept", "arch", "Power", "arch", "arch, same rate")
    for design, scale in [
        (design_single_series(250, 0), 1.4),
        (design_single_series(1000, 0), 1.2),
        (design_single_series(250, 0.5), 1.5),
        (design_single_series(1000, 0.5), 1.24),
        (design_single_series(500, 0.8), 1.55),
        (design_slow_component(1000, 0.97, 0.3), 1.3),
    ]:
        frame, models = simulate_models(design, EQUAL_SCALES, run_count=RUN_COUNT, seed=3)
        kept_rate = compute_membership(frame, models, "mae", **design.options).all(axis=1).mean()
        smallest = compute_arch_p_values(frame[frame["run"] < ARCH_RUN_COUNT], models).min(axis=1)
        frame, models = simulate_models(
            design, [1] * 3 + [scale] * 3, run_count=ARCH_RUN_COUNT, seed=4
        )
        power = 1 - compute_membership(frame, models, "mae", **design.options)[:, 3:].mean()
        worse_p_values = compute_arch_p_values(frame, models)[:, 3:]
        print_row(
            design.name,
            kept_rate,
            (smallest > 0.05).mean(),
            power,
            (worse_p_values <= 0.05).mean(),
            (worse_p_values <= np.quantile(smallest, 1 - kept_rate)).mean(),
        )


if __name__ == "__main__":
    run_parts({"rows": measure_rows, "tasks": measure_tasks, "arch": compare_with_arch})
