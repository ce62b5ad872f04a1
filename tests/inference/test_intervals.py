"""Confidence intervals of `evaluate`, for independent and dependent rows."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import frame_metrics as fm
from frame_metrics import formula as f
from frame_metrics.inference.confidence import get_no_interval_reason
from tests.benchmarks.coverage import simulate_cross_validation
from tests.catalogue import ALL_METRICS, create_sample_frame
from tests.inference.simulations import (
    design_backtest,
    design_independent_rows,
    design_single_series,
    simulate_runs,
)
from tests.interfaces import assert_close

DIAMONDS_PATH = Path(__file__).parents[2] / "docs/examples/diamonds.csv"
INTERVAL_METRICS = {
    name: metric for name, metric in ALL_METRICS.items() if not get_no_interval_reason(metric)
}


def compute_widths(data, metric="mae", **options):
    table = data.regmetrics.evaluate("y", "p", metrics={"score": metric}, ci=0.95, **options)
    return (table["score_high"] - table["score_low"]).to_numpy()


@pytest.mark.slow
def test_evaluate_agrees_with_the_bootstrap():
    frame = pd.read_csv(DIAMONDS_PATH)
    samples = frame["price"].to_numpy(float), frame["boosted"].to_numpy(float)
    statistics = {
        "a20": lambda y, p, axis: np.mean(abs(p - y) <= 0.2 * y, axis),
        "mae": lambda y, p, axis: np.mean(abs(p - y), axis),
        "rmse": lambda y, p, axis: np.sqrt(np.mean((p - y) ** 2, axis)),
        "r2": lambda y, p, axis: 1 - np.mean((p - y) ** 2, axis) / np.var(y, axis),
        "medae": lambda y, p, axis: np.median(abs(p - y), axis),
    }
    table = frame.regmetrics.evaluate("price", "boosted", metrics=list(statistics), ci=0.95)
    for name, statistic in statistics.items():
        method = "percentile" if name == "medae" else "BCa"  # BCa fails on ties
        low, high = stats.bootstrap(
            samples,
            statistic,
            paired=True,
            n_resamples=2000,
            batch=500,
            method=method,
            random_state=0,
        ).confidence_interval
        bounds = table[[f"{name}_low", f"{name}_high"]].iloc[0].tolist()
        assert bounds == pytest.approx([low, high], abs=0.25 * (high - low)), name


@pytest.mark.parametrize("weight", [None, "w"])
def test_evaluate_gives_every_metric_an_interval_inside_its_range(weight):
    frame = create_sample_frame(0, missing_fraction=0.05)
    options = {"metrics": INTERVAL_METRICS, "by": "k", "weight": weight}
    table = frame.regmetrics.evaluate("y", "p", ci=0.95, **options)
    expected = frame.regmetrics.evaluate("y", "p", **options)
    for name, metric in INTERVAL_METRICS.items():
        assert_close(table[name], expected[name], message=name)
        for low, value, high in table.select(f"{name}_low", name, f"{name}_high").rows():
            if name == "total_weight" and weight is None:  # the row count has no sampling error
                assert low == value == high
                continue
            assert metric.range[0] <= low <= value <= high <= metric.range[1], name
            assert low < value or value == metric.range[0], name
            assert value < high or value == metric.range[1], name


def test_get_no_interval_reason_selects_extremes_and_cumulative_sums():
    assert ALL_METRICS.keys() - INTERVAL_METRICS.keys() == {
        "max_error",
        "overall_index",
        "periods_in_stock",
        "scaled_periods_in_stock",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["mae", "max_error"], "ci": 0.95}, "'max_error'.*extreme value"),
        ({"ci": 95}, "ci must be a number between 0 and 1"),
        ({"cluster": "k"}, "cluster='k'.*ci="),
        ({"ci": 0.95, "cluster": "k", "folds": "t"}, "folds='t'.*cluster='k'"),
        ({"ci": 0.95, "cluster": "k", "average_over": "t"}, r"cluster=\['k'\].*average_over"),
    ],
)
def test_evaluate_rejects_invalid_interval_options(options, message):
    with pytest.raises(ValueError, match=message):
        create_sample_frame(0).regmetrics.evaluate("y", "p", **options)


def test_evaluate_gives_all_successes_a_wide_interval_and_two_rows_none(in_memory):
    data = {"y": [10] * 12, "p": [11] * 12, "k": [0] * 10 + [1] * 2}
    table = in_memory.evaluate(data, "a20", by="k", ci=0.95)
    assert 0.6 < table["a20_low"][0] < 0.75
    assert table["a20_low"][1] is None
    assert table["a20_high"] == [1, None]


@pytest.mark.parametrize(
    ("metric", "standard_error"), [("bias", 300_000**-0.5), ("total_bias", 300_000**0.5)]
)
def test_evaluate_gives_sorted_rows_the_normal_theory_width(metric, standard_error):
    errors = np.sort(np.random.default_rng(0).normal(5, 1, 300_000))
    widths = compute_widths(pl.DataFrame({"y": 0.0, "p": errors}), metric)
    assert widths == pytest.approx(2 * 1.96 * standard_error, rel=0.15)


def test_evaluate_limits_a_weighted_proportion_to_the_effective_sample_size():
    data = pl.DataFrame({"y": 1, "p": [1] * 5 + [1, 2] * 50, "w": [100] * 5 + [1] * 100})
    table = data.regmetrics.evaluate("y", "p", metrics="a20", weight="w", ci=0.95)
    assert table["a20_low"][0] < 0.6 < 0.9 < table["a20"][0]


@pytest.mark.parametrize(("row_count", "level"), [(20, 0.5), (100, 0.9), (100, 0.99), (1000, 0.99)])
def test_evaluate_bounds_a_quantile_by_binomial_order_statistics(row_count, level):
    data = pl.DataFrame({"y": 0, "p": np.arange(1, row_count + 1)})
    metrics = {"score": fm.metrics.abs_error_quantile(quantile=level)}
    table = data.regmetrics.evaluate("y", "p", metrics=metrics, ci=0.95)
    low, high = table.select("score_low", "score_high").row(0)
    expected_high = stats.binom.ppf(0.975, row_count, level) + 1
    assert low == stats.binom.ppf(0.025, row_count, level)
    if expected_high > row_count:
        assert high == np.inf
    else:
        assert expected_high <= high <= expected_high + 1


@pytest.mark.parametrize("options", [{}, {"order_by": "t"}])
def test_evaluate_keeps_the_interval_precise_under_a_large_offset(options):
    data = simulate_runs(design_independent_rows(200), run_count=2)
    offset = 1e9 * data["run"]
    shifted = data.assign(y=data["y"] + offset, p=data["p"] + offset)
    expected = compute_widths(data, "r2", by="run", **options)
    assert compute_widths(shifted, "r2", by="run", **options) == pytest.approx(expected, rel=1e-5)


def test_evaluate_uses_series_and_averaging_groups_as_default_clusters():
    copies = create_sample_frame(0, rows=40).join(pl.DataFrame({"copy": range(25)}), how="cross")
    cluster_width = compute_widths(copies, cluster="t")
    assert compute_widths(copies, series="t") == cluster_width > 4 * compute_widths(copies)
    assert compute_widths(copies, average_over="t") == pytest.approx(cluster_width)


def test_evaluate_widens_independent_rows_slightly_for_order_by_unless_cluster_is_empty():
    data = simulate_runs(design_independent_rows(200), run_count=200)
    row_widths = compute_widths(data, by="run")
    assert 1 < compute_widths(data, by="run", order_by="t").mean() / row_widths.mean() < 1.25
    assert compute_widths(data, by="run", order_by="t", cluster=[]) == pytest.approx(row_widths)


def test_evaluate_falls_back_from_one_cutoff_to_times_for_several_series():
    data = simulate_runs(design_backtest(1, 24, series_count=4), run_count=3)
    options = {"by": "run", "series": ["run", "s"], "order_by": "t"}
    expected = compute_widths(data, **options)
    assert compute_widths(data, cutoff="cutoff", **options) == pytest.approx(expected)


def test_evaluate_falls_back_from_one_time_to_rows():
    data = simulate_runs(design_single_series(100, 0.8), run_count=3).assign(day=1)
    single_time_widths = compute_widths(data, by="run", order_by="day")
    assert single_time_widths == pytest.approx(compute_widths(data, by="run"))


@pytest.mark.parametrize(
    ("cutoff_count", "stride", "has_interval"),
    [(1, 1, False), (2, 30, False), (6, 1, False), (3, 12, True), (20, 1, True)],
)
def test_one_series_needs_three_cutoffs_that_span_the_horizon(cutoff_count, stride, has_interval):
    design = design_backtest(cutoff_count, 12, stride)
    accessor = simulate_runs(design, run_count=1).regmetrics
    table = accessor.evaluate("y", "p", metrics="mae", ci=0.95, **design.options)
    comparison = accessor.compare("y", "p", baseline="q", metrics="mae", **design.options)
    assert table["mae_low"].notna().item() == comparison["p_value"].notna().item() == has_interval
    assert has_interval or "cutoffs" in table["ci_note"].item()


def test_evaluate_widens_a_perfect_proportion_if_the_errors_are_persistent():
    errors = np.sin(np.arange(200) / 40)
    persistent = pl.DataFrame({"y": 100, "p": 100 + errors, "t": range(200)})
    shuffled = persistent.with_columns(pl.col("p").shuffle(seed=0))
    assert compute_widths(shuffled, "a20", order_by="t") < 0.05
    assert compute_widths(persistent, "a20", order_by="t") > 0.2


@pytest.mark.parametrize(("metric", "side"), [("rmse", "high"), ("mape", "high"), ("r2", "low")])
def test_evaluate_does_not_cap_a_limit_at_high_levels(metric, side):
    y = np.tile([10.0, 20, 30, 40], 3)
    data = pl.DataFrame({"y": y, "p": y + np.repeat([0.5, 1, 9], 4), "c": np.repeat([0, 1, 2], 4)})
    tables = [
        data.regmetrics.evaluate("y", "p", metrics=metric, cluster="c", ci=level)
        for level in (0.9, 0.95, 0.98, 0.99)
    ]
    distances = np.abs([(table[f"{metric}_{side}"] - table[metric]).item() for table in tables])
    assert (distances[1:] > 2 * distances[:-1]).all()


def test_evaluate_keeps_a_limit_moderate_near_the_end_of_the_range():
    errors = np.random.default_rng(0).normal(size=400)
    data = pl.DataFrame({"y": 0.0, "p": errors - errors.mean() + 1e-6})
    metric = copy.replace(fm.Metric.from_formula(abs(f.mean(f.error))), range=(0, np.inf))
    assert 0.09 < compute_widths(data, metric) < 0.4  # the standard error is 0.05


def test_evaluate_excludes_rows_without_a_prediction_from_time_blocks():
    data = simulate_runs(design_single_series(2000, 0.8), run_count=1)
    masked = data.assign(p=data["p"].where(data["t"] >= 1900))
    expected = compute_widths(masked.dropna(), order_by="t")
    assert compute_widths(masked, order_by="t") == pytest.approx(expected)


@pytest.fixture
def repeated_folds():
    """Ten repeats of five-fold cross-validation."""
    data = simulate_cross_validation(run_count=1, row_count=100, repeat_count=10, fold_count=5)
    return data.assign(p=data["y"] + data["p"] - data["q"])


def test_evaluate_applies_the_nadeau_bengio_correction_to_folds(repeated_folds):
    scores = repeated_folds.regmetrics.bias("y", "p", by=["repeat", "fold"])
    expected = 2 * stats.t.ppf(0.975, 49) * scores.std() * (1 / 50 + 1 / 4) ** 0.5
    widths = compute_widths(repeated_folds, "bias", folds=["repeat", "fold"])
    assert widths == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("option", ["cluster", "average_over"])
def test_evaluate_rejects_repeated_folds_as_independent_clusters(repeated_folds, option):
    with pytest.raises(ValueError, match=r"folds=\['repeat', 'fold'\]"):
        compute_widths(repeated_folds, **{option: ["fold", "repeat"]})


def test_ci_note_gives_the_reason_for_each_missing_interval():
    segment = np.repeat([0, 1, 2, 3], [3, 20, 20, 20])
    index = np.arange(63)
    y = np.where(segment == 2, 1.0, index)
    cluster = np.where(segment == 2, index, y % np.where(segment == 1, 2, 5))
    data = pl.DataFrame({"k": segment, "y": y, "p": index % 7, "c": cluster})
    options = {"metrics": ["mae", "r2"], "by": "k", "ci": 0.95, "cluster": "c"}
    assert data.regmetrics.evaluate("y", "p", **options)["ci_note"].to_list() == [
        "fewer than 5 rows",
        "fewer than 3 clusters",
        "r2: the value is undefined or infinite",
        "",
    ]
    comparison = data.regmetrics.compare("y", "p", baseline="c", **options)
    assert comparison.select("ci_note", "verdict").row(0) == ("fewer than 5 rows", "unclear")
