"""Paired comparisons of models."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from frame_metrics.inference.comparison import apply_holm_correction
from tests.catalogue import create_sample_frame
from tests.inference.simulations import design_independent_rows, simulate_runs
from tests.interfaces import assert_close, to_column_lists

MODELS = ["p", "q", "poor"]


@pytest.fixture
def three_models():
    """The models p and q are equally accurate, and poor is biased."""
    data = simulate_runs(design_independent_rows(500), run_count=1)
    return data.assign(poor=data["p"] + 30)


@pytest.mark.parametrize("local", ["pandas", "polars", "polars-lazy"], indirect=True)
def test_compare_tests_each_model_on_the_rows_shared_with_the_baseline(local):
    data = create_sample_frame(0, rows=2000).with_columns(
        same="q",
        shifted=pl.col("q") + 3,
        partial=pl.when((pl.col("q") - pl.col("y")).abs() < 1).then("q"),
    )
    models = ["p", "same", "partial", "shifted"]
    table = to_column_lists(
        local.create_accessor(data).compare("y", models, baseline="q", metrics=["a20", "rmse"])
    )
    assert list(table) == [
        "predicted", "metric", "value", "baseline", "difference", "low", "high", "p_value",
        "adjusted_p_value", "n", "verdict",
    ]  # fmt: skip
    assert table["verdict"] == ["better"] * 2 + ["unclear"] * 4 + ["worse"] * 2
    assert table["n"][4] == data["partial"].count()
    assert_close(table["difference"], np.subtract(table["value"], table["baseline"]))
    baseline_scores = data.regmetrics.evaluate("y", "q").select("a20", "rmse").row(0)
    assert_close(table["baseline"][:2], baseline_scores)
    assert table["low"][2] < 0 < table["high"][2]


def test_compare_matches_the_paired_t_test_for_a_mean():
    noise = np.random.default_rng(0).normal(size=20)
    differences = 0.5 + np.append(noise, -noise)  # symmetric, so there is no skewness correction
    data = pl.DataFrame({"y": 0, "a": 10.0, "b": 10 + differences})
    table = data.regmetrics.compare("y", ["a", "b"], metrics="mae")
    expected = stats.ttest_1samp(differences, 0)
    assert table["p_value"][0] == pytest.approx(expected.pvalue, rel=1e-6)
    assert table.select("low", "high").row(0) == pytest.approx(expected.confidence_interval(), 1e-4)


def test_compare_ranks_bias_by_distance_from_zero():
    noise = np.random.default_rng(0).normal(size=1000)
    noise -= noise.mean()
    frame = pl.DataFrame({"y": noise, "old": -1.0, "near": 0.1, "mirror": 1.0, "far": -2.0})
    table = frame.regmetrics.compare("y", ["near", "mirror", "far"], baseline="old", metrics="bias")
    assert table["verdict"].to_list() == ["better", "unclear", "worse"]


@pytest.mark.parametrize("option", ["cluster", "average_over", "folds"])
def test_compare_prefers_a_model_that_wins_every_fold(option):
    fold, index_in_fold = np.divmod(np.arange(1000), 200)
    p = np.where(index_in_fold < 174 + fold, 1, 2)
    q = np.where(index_in_fold < 160 + fold, 1, 2)
    data = pl.DataFrame({"y": 1, "p": p, "q": q, "fold": fold})
    table = data.regmetrics.compare("y", "p", baseline="q", metrics="a20", **{option: "fold"})
    assert table["verdict"].to_list() == ["better"]


def test_compare_corrects_verdicts_for_multiple_comparisons():
    a, b = np.random.default_rng(0).normal(size=(2, 40_000))
    frame = pl.DataFrame({"y": 0, "k": np.arange(40_000) % 400, "a": a, "b": b})
    table = frame.regmetrics.compare("y", "a", baseline="b", metrics="mae", by="k")
    assert 10 <= (table["p_value"] < 0.05).sum() <= 32
    assert set(table["verdict"]) == {"unclear"}


def test_apply_holm_correction_stops_at_the_first_retained_hypothesis():
    is_rejected = apply_holm_correction(np.array([0.04, np.nan, 0.01, 0.03]), 0.95)
    assert is_rejected.tolist() == [False, False, True, False]


def test_compare_ignores_the_baseline_in_the_list_of_models(three_models):
    compare = three_models.regmetrics.compare
    expected = compare("y", ["p", "poor"], baseline="q", metrics="mae")
    assert compare("y", MODELS, baseline="q", metrics="mae").equals(expected)


def test_compare_tests_all_pairs_without_a_baseline(three_models):
    pairs = three_models.regmetrics.compare("y", MODELS, metrics="mae")
    assert pairs[["predicted", "against", "verdict"]].to_numpy().tolist() == [
        ["q", "p", "unclear"],
        ["poor", "p", "worse"],
        ["poor", "q", "worse"],
    ]
    against_q = three_models.regmetrics.compare("y", MODELS, baseline="q", metrics="mae")
    assert pairs["low"][2] == against_q["low"][1]


def test_compare_counts_totals_with_sum_to(three_models):
    data = three_models.assign(k=three_models["t"] // 10)
    assert set(data.regmetrics.compare("y", MODELS, sum_to="k")["n"]) == {50}


@pytest.mark.parametrize("options", [{}, {"baseline": "p"}])
def test_compare_rejects_a_single_model(three_models, options):
    with pytest.raises(ValueError, match="baseline"):
        three_models.regmetrics.compare("y", "p", **options)
