"""Simulate the coverage of 95% intervals, and the power and false positive rates of the tests.

python -m tests.benchmarks.coverage [tuned] [fresh] [cases] [ratios] [power] [alarms] [codes]
"""

import numpy as np
import pandas as pd
from scipy import stats

import frame_metrics  # noqa: F401
from tests.benchmarks.timing import run_parts, scale_size
from tests.inference.simulations import (
    design_backtest,
    design_clusters,
    design_independent_rows,
    design_panel,
    design_single_series,
    measure_coverage,
    measure_rejection_rate,
    simulate_runs,
)

INTERVAL_METRICS = ["a20", "mae", "rmse", "wmape", "bias", "r2", "medae"]
COMPARISON_METRICS = ["a20", "mae", "rmse"]
RUN_COUNT = scale_size(2000)
ALARM_RUN_COUNT = scale_size(200)
CHI_SQUARED_CRITICAL_VALUE = 3.841  # At the 5% level, with 1 degree of freedom.

# Pairs of a design and a target distribution, which were used to choose the method's constants.
TUNING_SETTINGS = [
    (design_independent_rows(30), "normal"),
    (design_independent_rows(300), "heavy"),
    (design_independent_rows(10), "lognormal"),
    (design_independent_rows(20), "lognormal"),
    (design_independent_rows(30), "lognormal"),
    (design_independent_rows(300), "lognormal"),
    (design_clusters(4, 30), "normal"),
    (design_clusters(20, 20, size_sigma=1), "normal"),
    (design_single_series(100, 0.8), "normal"),
    (design_single_series(100, 0.95), "normal"),
    (design_single_series(24, 0.9), "normal"),
    (design_backtest(100, 12), "normal"),
    (design_backtest(30, 12), "normal"),
    (design_backtest(14, 12), "normal"),
    (design_backtest(1, 24), "normal"),
    (design_backtest(1, 24, series_count=10), "normal"),
    (design_backtest(3, 12, series_count=10), "normal"),
    (design_panel(50, 28), "normal"),
    (design_panel(50, 8, 0, 0.3, 0.5), "normal"),
]
# These were not used to choose the constants.
HELD_OUT_SETTINGS = [
    (design_independent_rows(60), "Tweedie"),
    (design_independent_rows(150), "zero-heavy"),
    (design_independent_rows(800), "lognormal"),
    (design_independent_rows(50), "lognormal"),
    (design_clusters(12, 15, correlation=0.3), "Tweedie"),
    (design_clusters(60, 8, correlation=0.7, size_sigma=0.7), "lognormal"),
    (design_single_series(16, 0.75), "heavy"),
    (design_single_series(60, 0.6), "normal"),
    (design_single_series(200, 0.97), "normal"),
    (design_single_series(180, 0.4), "lognormal"),
    (design_single_series(365, 0.7), "zero-heavy"),
    (design_single_series(730, 0.93), "heavy"),
    (design_backtest(52, 8), "Tweedie"),
    (design_backtest(150, 5), "lognormal"),
    (design_backtest(12, 14, stride=7), "normal"),
    (design_panel(2, 150, 0, 0.4, 0.6), "Tweedie"),
    (design_panel(12, 52, 0.3, 0.1, 0.4), "zero-heavy"),
    (design_panel(80, 14, 0.1, 0.3), "lognormal"),
    (design_panel(25, 40, 0.1, 0.15, 0.6, averaged=True), "heavy"),
]


def print_row(*cells):
    """Print a Markdown row. A float is a fraction, and is printed as a whole percentage."""
    texts = [f"{100 * cell:.0f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def print_coverage(settings):
    print_row("Rows", "Target", *INTERVAL_METRICS, "False positives")
    for design, target in settings:
        data = simulate_runs(design, target, RUN_COUNT, seed=1)
        false_positive_rate = max(
            measure_rejection_rate(data, metric, **design.options) for metric in COMPARISON_METRICS
        )
        coverages = measure_coverage(data, INTERVAL_METRICS, **design.options).values()
        print_row(design.name, target, *coverages, f"{100 * false_positive_rate:.1f}")


def simulate_cross_validation(run_count, row_count, repeat_count, fold_count, seed=0):
    """Return out-of-fold predictions of two equally good linear models, each on one feature."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(2, run_count, row_count))
    y = features.sum(axis=0) + rng.normal(size=(run_count, row_count))
    frames = []
    for repeat in range(repeat_count):
        fold = rng.permutation(row_count) % fold_count
        is_training_row = (fold[:, None] != fold).astype(float)
        # Least squares through the origin, fitted for each row on the other folds.
        p, q = (
            feature * ((feature * y) @ is_training_row) / ((feature * feature) @ is_training_row)
            for feature in features
        )
        columns = {
            "run": np.arange(run_count).repeat(row_count),
            "fold": np.tile(fold, run_count),
            "repeat": repeat,
            "y": y.ravel(),
            "p": p.ravel(),
            "q": q.ravel(),
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def print_special_case(name, data, metric, true_values=None, **options):
    [coverage] = measure_coverage(data, [metric], true_values, **options).values()
    print_row(name, coverage, f"{100 * measure_rejection_rate(data, metric, **options):.1f}")


def print_special_cases():
    """Print the coverage and the false positive rate in cases that are hard for the method."""
    rng = np.random.default_rng(1)
    run = np.arange(RUN_COUNT).repeat(100)
    p_noise, q_noise, increments = rng.normal(size=(3, len(run)))
    random_walk = increments.reshape(RUN_COUNT, -1).cumsum(axis=1).ravel()
    p_counts, q_counts = rng.poisson(3, (2, len(run)))

    def create_frame(**columns):
        return pd.DataFrame(columns | {"run": run})

    data = create_frame(y=100, p=100 + 9.2 * p_noise, q=100 + 9.2 * q_noise, w=np.exp(increments))
    print_special_case("A20 of 0.97, lognormal weights", data, "a20", weight="w")
    data = create_frame(y=0, p=np.exp(p_noise), q=np.exp(q_noise))
    print_special_case("The 0.99 quantile", data, "abs_error_quantile(quantile=0.99)")
    data = create_frame(y=0, p=p_counts, q=q_counts)
    print_special_case("The median of small counts", data, "medae")
    data = create_frame(y=random_walk, p=random_walk + p_noise, q=random_walk + q_noise)
    print_special_case("MASE without `train`", data, "mase", {"mase": 1})
    data = simulate_cross_validation(RUN_COUNT, row_count=100, repeat_count=10, fold_count=5)
    print_special_case("MAE, 10 repeats of 5 folds", data, "mae", folds=["repeat", "fold"])
    data["split"] = 5 * data["repeat"] + data["fold"]
    print_special_case("The same, with only the fold", data, "mae", folds="fold")
    print_special_case("The same, with a running split number", data, "mae", folds="split")


def print_ratio_rates():
    """Print the false positive rates of metrics whose models share a denominator."""
    metrics = ["r2", "nrmse", "wmape", "rae"]
    print_row("Rows", *metrics)
    for design in map(design_independent_rows, (30, 300)):
        data = simulate_runs(design, "lognormal", 2 * RUN_COUNT, seed=1)
        rates = [measure_rejection_rate(data, metric) for metric in metrics]
        print_row(design.name, *(f"{100 * rate:.1f}" for rate in rates))


def measure_diebold_mariano_rate(loss_differences, horizon):
    """Return the rejection rate at 5%, with the correction of Harvey, Leybourne and Newbold."""
    length = loss_differences.shape[1]
    means = loss_differences.mean(axis=1)
    centered = loss_differences - means[:, None]
    autocovariances = [
        (centered[:, lag:] * centered[:, : length - lag]).sum(axis=1) / length
        for lag in range(horizon)
    ]
    long_run_variance = autocovariances[0] + 2 * sum(autocovariances[1:])
    long_run_variance = np.where(long_run_variance > 0, long_run_variance, autocovariances[0])
    correction = (length + 1 - 2 * horizon + horizon * (horizon - 1) / length) / length
    statistics = means / np.sqrt(long_run_variance / length) * np.sqrt(correction)
    return (2 * stats.t.sf(abs(statistics), length - 1) < 0.05).mean()


def measure_mcnemar_rate(p_hits, q_hits):
    """Return the rejection rate of McNemar's test at 5%."""
    differences = p_hits.astype(int) - q_hits
    discordant_counts = abs(differences).sum(axis=1)
    return (differences.sum(axis=1) ** 2 > CHI_SQUARED_CRITICAL_VALUE * discordant_counts).mean()


def measure_mean_interval_width(data, **options):
    table = data.regmetrics.evaluate("y", "p", metrics="mae", by="run", ci=0.95, **options)
    return (table["mae_high"] - table["mae_low"]).mean()


def print_power_row(p_errors, q_errors, horizon):
    """Print the rejection rates of `compare` and of the classical test for each situation."""
    run, time = np.indices(p_errors.shape).reshape(2, -1)
    data = pd.DataFrame(
        {"run": run, "t": time, "y": 100, "p": 100 + p_errors.ravel(), "q": 100 + q_errors.ravel()}
    )
    loss_differences = abs(p_errors) - abs(q_errors)
    width_ratio = measure_mean_interval_width(data, order_by="t") / measure_mean_interval_width(
        data
    )
    print_row(
        p_errors.shape[1],
        horizon,
        f"{q_errors.std() / p_errors.std():.2f}",
        measure_rejection_rate(data, "mae"),
        (stats.ttest_1samp(loss_differences, 0, axis=1).pvalue < 0.05).mean(),
        measure_rejection_rate(data, "a20"),
        measure_mcnemar_rate(abs(p_errors) <= 20, abs(q_errors) <= 20),
        measure_rejection_rate(data, "mae", order_by="t"),
        measure_diebold_mariano_rate(loss_differences, horizon),
        f"{width_ratio:.2f}",
    )


def print_power():
    print_row(
        "Rows", "Horizon", "Error ratio", "mae", "t", "a20", "McNemar", "order_by", "DM", "Width"
    )
    settings = [(50, 1, 1.35), (400, 1, 1.12), (120, 4, 1.35), (400, 12, 1.3)]
    for row_count, horizon, error_ratio in settings:
        shocks = np.random.default_rng(1).normal(size=(2, RUN_COUNT, row_count + horizon))
        walks = shocks.cumsum(axis=2)
        p_errors, q_errors = (walks[..., horizon:] - walks[..., :-horizon]) * 15 / horizon**0.5
        print_power_row(p_errors, q_errors, horizon)
        print_power_row(p_errors, q_errors * error_ratio, horizon)


def simulate_features(seed, row_count, planted, feature_count=6):
    """Return a frame and its feature names.

    If `planted`, 3% of the rows (kind 'c' with x0 in its top 15%) have twice the error.
    """
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({f"x{index}": rng.random(row_count) for index in range(feature_count - 2)})
    data["kind"] = pd.Categorical.from_codes(rng.integers(0, 5, row_count), list("abcde"))
    data["store"] = rng.integers(0, 40, row_count)
    features = list(data)
    is_weak = (data["kind"] == "c") & (data["x0"] > 0.85) & planted
    data["y"] = rng.normal(100, 25, row_count)
    data["p"] = data["y"] + rng.normal(0, 10, row_count) * np.where(is_weak, 2, 1)
    return data, features


def search_weak_segments(seed, planted, row_count=20_000, metric="mae"):
    """Return the conditions that `weak_segments` reports for the data of `simulate_features`."""
    data, features = simulate_features(seed, row_count, planted)
    table = data.regmetrics.weak_segments("y", "p", features=features, metric=metric)
    return table["condition"].tolist()


def is_planted_condition(condition):
    return "kind == 'c'" in condition and "x0" in condition


def simulate_proportional_errors(seed, planted, row_count=5000):
    """Return errors of 15% of the actual. If `planted`, they are 25% where `kind == 3`."""
    rng = np.random.default_rng(seed)
    size = rng.lognormal(size=row_count)
    kind = rng.integers(0, 10, row_count)
    y = size * rng.lognormal(0, 0.1, row_count)
    p = y * rng.normal(1, np.where((kind == 3) & planted, 0.25, 0.15))
    return pd.DataFrame({"y": y, "p": p, "size": size, "kind": kind})


def measure_alarm_rate(design, run_count):
    """Return the fraction of runs with any weak segment, among the design's keys and pure noise."""
    data = simulate_runs(design, "normal", run_count, seed=1)
    data["x"] = np.random.default_rng(1).random(len(data))
    options = {"features": [*design.keys, "x"], **design.options}
    tables = [run.regmetrics.weak_segments("y", "p", **options) for _, run in data.groupby("run")]
    return np.mean([len(table) > 0 for table in tables])


def search_proportional_errors(seed, planted):
    data = simulate_proportional_errors(seed, planted)
    return data.regmetrics.weak_segments("y", "p", features=["size", "kind"])["condition"].tolist()


def simulate_postal_codes(seed, code_count=400, bad_count=5, rows_per_code=60, error_ratio=2):
    """Return a frame, and the conditions of the integer codes whose errors are larger."""
    rng = np.random.default_rng(seed)
    codes = rng.choice(np.arange(10_000, 99_999), code_count, replace=False)
    postal_code = rng.choice(codes, code_count * rows_per_code)
    errors = rng.normal(0, np.where(np.isin(postal_code, codes[:bad_count]), error_ratio, 1))
    columns = {"y": 100, "p": 100 + errors, "zip": postal_code, "x": rng.random(len(errors))}
    return pd.DataFrame(columns), {f"zip == {code}" for code in codes[:bad_count]}


def print_postal_code_rates():
    data, expected = simulate_postal_codes(0)
    options = {"features": ["zip", "x"], "categorical": "zip", "metric": "mae"}
    results = [
        set(data.regmetrics.weak_segments("y", "p", seed=seed, **options)["condition"])
        for seed in range(scale_size(40))
    ]
    print_row(
        "bad codes found", np.mean([len(expected & result) for result in results]) / len(expected)
    )
    print_row(
        "seeds with another condition", np.mean([bool(result - expected) for result in results])
    )


def print_weak_segment_rates():
    seeds = range(ALARM_RUN_COUNT)
    results = [search_weak_segments(seed, planted=True) for seed in range(scale_size(100))]
    detections = [any(map(is_planted_condition, conditions[:1])) for conditions in results]
    print_row("planted 3% ranked first", np.mean(detections))

    results = [search_proportional_errors(seed, planted=True) for seed in seeds]
    detections = [bool(conditions) and "kind == 3" in conditions[0] for conditions in results]
    print_row("planted kind ranked first", np.mean(detections))
    alarms = [bool(search_proportional_errors(seed, planted=False)) for seed in seeds]
    print_row("false alarms, proportional errors", np.mean(alarms))

    for metric in ("mae", "a20", "bias"):
        results = [
            search_weak_segments(seed, planted=False, row_count=4000, metric=metric)
            for seed in seeds
        ]
        print_row(f"false alarms, {metric}", np.mean(list(map(bool, results))))
    for design in (
        design_single_series(2000, 0.9),
        design_backtest(150, 8),
        design_panel(40, 60, correlation=0.5),
    ):
        print_row(f"false alarms, {design.name}", measure_alarm_rate(design, ALARM_RUN_COUNT))


def print_check_failure_rates():
    rng = np.random.default_rng(1)
    store = np.arange(2000) // 100
    for true_a20 in (0.85, 0.9):
        hits_by_run = rng.random((ALARM_RUN_COUNT, len(store))) < true_a20
        frames = [pd.DataFrame({"y": 1, "p": 2 - hits, "store": store}) for hits in hits_by_run]
        for check in ("a20>=0.85 by=store", "a20>=0.85 by=store sure=95%"):
            passed = [
                frame.regmetrics.report("y", "p", metrics="a20", checks=check).passed
                for frame in frames
            ]
            print_row(f"{check} fails, true A20 {true_a20}", 1 - np.mean(passed))


def print_alarm_rates():
    print_weak_segment_rates()
    print_check_failure_rates()


if __name__ == "__main__":
    run_parts(
        {
            "tuned": lambda: print_coverage(TUNING_SETTINGS),
            "fresh": lambda: print_coverage(HELD_OUT_SETTINGS),
            "cases": print_special_cases,
            "ratios": print_ratio_rates,
            "power": print_power,
            "alarms": print_alarm_rates,
            "codes": print_postal_code_rates,
        }
    )
