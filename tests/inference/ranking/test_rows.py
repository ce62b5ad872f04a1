"""`rank_models` on rows: ranks, coverage, skill scores and the model confidence set."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import frame_metrics as fm
from frame_metrics.inference.ranking import shared_rows
from frame_metrics.inference.ranking.confidence_set import compute_confidence_set_p_values
from tests.inference.ranking.simulations import compute_membership, simulate_models
from tests.inference.simulations import (
    design_clusters,
    design_independent_rows,
    design_panel,
    design_single_series,
)
from tests.interfaces import assert_close, to_column_lists

ERROR_STDS = {"poor": 9, "good": 5, "twin": 5, "fair": 5.6}
MODELS = list(ERROR_STDS)


def create_panel(row_count=480):
    generator = np.random.default_rng(0)
    index = np.arange(row_count)
    y = generator.normal(100, 10, row_count)
    columns = {name: y + generator.normal(0, std, row_count) for name, std in ERROR_STDS.items()}
    keys = {"k": index // 40 % 2, "s": index // 40, "t": index % 40}
    return pd.DataFrame({"y": y, "w": generator.random(row_count), **keys, **columns})


def rank_by_model(frame, models=MODELS, **options):
    return frame.regmetrics.rank_models("y", models, **options).set_index("predicted")


def test_rank_models_lists_the_best_first_on_every_backend(backend_interface):
    frame = create_panel()
    frame.loc[:29, "twin"] = np.nan
    options = {"metric": "mae", "by": "k", "baseline": "poor"}
    expected = frame.regmetrics.rank_models("y", MODELS[1:], **options)
    accessor = backend_interface.create_accessor(pl.from_pandas(frame))
    table = to_column_lists(accessor.rank_models("y", MODELS[1:], **options))
    assert list(table) == [
        "k", "predicted", "n", "coverage", "value", "rank", "relative_skill", "mcs_p_value",
        "in_mcs", "skill_score", "skill_score_low", "skill_score_high",
    ]  # fmt: skip
    assert table["rank"] == [1, 2, 3, 4] * 2
    assert table["predicted"][3::4] == ["poor", "poor"]
    assert table["in_mcs"][::4] == [True, True]
    assert table["in_mcs"][3::4] == [False, False]
    for name in ("value", "relative_skill", "mcs_p_value", "skill_score_low", "skill_score_high"):
        assert_close(table[name], expected[name], rtol=1e-6, message=name)


@pytest.mark.parametrize("metric", ["rmse", "pearson", "bias", "a10", "medae"])
@pytest.mark.parametrize(
    "options",
    [
        {"weight": "w"},
        {"cluster": "s"},
        {"folds": "s"},
        {"series": "s", "order_by": "t"},
        {"average_over": "s"},
        {"sum_to": "t"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_rank_models_gives_two_models_the_p_value_of_compare(metric, options):
    frame = create_panel()
    frame.loc[3, "fair"] = np.nan
    table = rank_by_model(frame, ["good", "fair"], metric=metric, **options)
    expected = frame.regmetrics.compare("y", "good", baseline="fair", metrics=metric, **options)
    # The bandwidth in time follows the difference, also for the sum that "closest" tests.
    tolerance = 0.05 if metric == "bias" and "order_by" in options else 1e-6
    assert table["mcs_p_value"].tolist() == pytest.approx([1, *expected["p_value"]], rel=tolerance)


@pytest.mark.parametrize(("metric", "numerator"), [("r2", "mse"), ("wmape", "mae")])
@pytest.mark.parametrize("options", [{}, {"cluster": "s"}, {"sum_to": "t"}])
def test_rank_models_tests_a_ratio_by_its_numerator(metric, numerator, options):
    table = rank_by_model(create_panel(), metric=metric, **options)
    expected = rank_by_model(create_panel(), metric=numerator, **options)
    assert_close(table["mcs_p_value"], expected["mcs_p_value"], rtol=1e-6)


def test_rank_models_compares_each_pair_on_its_shared_rows():
    frame = pd.DataFrame(
        {
            "y": 0.0,
            "all": [1, 1, 2, 100],
            "easy": [2, 2, np.nan, np.nan],
            "late": [np.nan, 3, 6, 300],
        }
    )
    table = rank_by_model(frame, ["easy", "late", "all"], metric="mae", baseline="easy", ci=None)
    assert table.index.tolist() == ["all", "easy", "late"]
    assert table["value"].tolist() == [26, 2, 103]
    assert table["coverage"].tolist() == [1, 0.5, 0.75]
    assert_close(table["relative_skill"], np.cbrt([1 / 2 / 3, 2 * 2 / 3, 3 * 3 / 2]))
    assert_close(table["skill_score"], [0.5, 0, -0.5])


def test_rank_models_ranks_the_others_where_a_model_is_absent():
    frame = create_panel()
    frame.loc[frame["k"] == 1, "good"] = np.nan
    for options in ({}, {"order_by": "t", "series": "s"}):
        table = rank_by_model(frame, by="k", **options).query("k == 1")
        expected = rank_by_model(frame[frame["k"] == 1], ["poor", "twin", "fair"], **options)
        assert table.index.tolist() == [*expected.index, "good"]
        assert_close(table["mcs_p_value"].iloc[:3], expected["mcs_p_value"], rtol=1e-6)
        assert (table["n"].iloc[3], table["in_mcs"].iloc[3]) == (0, False)
        assert pd.isna(table["rank"].iloc[3])


def test_rank_models_does_not_rank_models_without_shared_rows():
    frame = pd.DataFrame({"y": 0.0, "a": [1, np.nan] * 10, "b": [np.nan, 2] * 10})
    table = rank_by_model(frame, ["a", "b"])
    assert table["rank"].isna().all()
    assert table["in_mcs"].all()
    assert table["ci_note"].ne("").all()


def test_rank_models_takes_ratios_of_the_distance_from_the_best_value():
    frame = create_panel()
    by_r2 = rank_by_model(frame, metric="r2", baseline="poor")
    by_mse = rank_by_model(frame, metric="mse", baseline="poor")
    for name in ("relative_skill", "skill_score", "skill_score_low", "skill_score_high"):
        assert_close(by_r2[name], by_mse[name], rtol=1e-6, message=name)


def test_rank_models_ranks_by_differences_if_a_score_is_perfect():
    frame = pd.DataFrame({"y": 0.0, "c": [5, 5, 5], "b": [1, 1, np.nan], "a": [0, 0, 0]})
    assert rank_by_model(frame, list("cba"), ci=None).index.tolist() == list("abc")


def test_rank_models_keeps_duplicates_and_excludes_an_infinite_loss():
    frame = create_panel().assign(copy=lambda frame: frame["good"], broken=np.inf)
    table = rank_by_model(frame, ["broken", "good", "poor", "copy"])
    assert table["rank"].tolist() == [1, 1, 3, 4]
    assert table["in_mcs"].tolist() == [True, True, False, False]


def test_rank_models_does_not_depend_on_the_order_or_scale_of_the_input():
    frame = create_panel()
    expected = rank_by_model(frame, metric="mse")
    scaled = frame.iloc[::-1] * 1e15
    assert_close(
        rank_by_model(scaled, MODELS[::-1], metric="mse")["mcs_p_value"], expected["mcs_p_value"]
    )


def test_rank_models_accepts_groupbys_arrays_and_long_frames():
    frame = create_panel()
    expected = frame.regmetrics.rank_models("y", MODELS, by="k", baseline="poor")
    predictions = {name: frame[name] for name in MODELS}
    long = frame.melt(["y", "k"], MODELS, var_name="name", value_name="p")
    for table in (
        frame.groupby("k").regmetrics.rank_models("y", MODELS, baseline="poor"),
        fm.rank_models(frame["y"], predictions, by=frame["k"], baseline="poor"),
        frame["y"].regmetrics.rank_models(predictions, by=frame["k"], baseline="poor"),
        long.regmetrics.rank_models("y", "p", model="name", by="k", baseline="poor"),
    ):
        pd.testing.assert_frame_equal(table, expected)


@pytest.mark.parametrize("row_count", [0, 3])
def test_rank_models_excludes_no_model_with_too_few_rows(row_count):
    frame = create_panel().iloc[:row_count]
    for options in ({}, {"by": "k"}, {"task": "t"}, {"order_by": "t"}):
        table = rank_by_model(frame, baseline="poor", **options)
        assert table["mcs_p_value"].isna().all()
        assert (table["in_mcs"] == (table["n"] > 0)).all()


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"metric": "max_error"}, "ci=None"),
        ({"metric": "mean_actual"}, "no best value"),
        ({"ratio_bounds": (2, 100)}, "ratio_bounds"),
        ({"ratio_bounds": 100}, "ratio_bounds"),
        ({"task": "s", "cluster": "k"}, "cluster"),
        ({"task": "s", "by": "s"}, "task"),
        ({"baseline": "god"}, "good"),
    ],
)
def test_rank_models_rejects_invalid_options(options, fragment):
    with pytest.raises(ValueError, match=fragment):
        rank_by_model(create_panel(), **options)


def test_rank_models_rejects_too_many_pairs(monkeypatch):
    monkeypatch.setattr(shared_rows, "MAX_PAIR_COUNT", 100)
    with pytest.raises(ValueError, match="4 models in 12 segments"):
        rank_by_model(create_panel(), by="s")


def test_confidence_set_p_value_follows_the_studentized_range():
    """With independent losses of equal variance, the first step is Tukey's test."""
    losses = np.array([0, 0.1, 0.2, 0.3, 3.6])
    differences = (losses[:, None] - losses)[None]
    variances = 2 * (1 - np.eye(5))[None]
    p_values = np.where(variances > 0, 2 * stats.norm.sf(np.abs(differences) / 2**0.5), np.nan)
    arguments = p_values, differences > 0, variances
    [result] = compute_confidence_set_p_values(*arguments, np.array([True]), seed=0)
    assert result[-1] == pytest.approx(stats.studentized_range.sf(3.6, 5, np.inf), abs=0.015)
    assert result[0] == 1
    assert (np.diff(result) <= 0).all()
    [bounds] = compute_confidence_set_p_values(*arguments, np.array([False]), seed=0)
    assert bounds[-1] == pytest.approx(1 - (1 - p_values[0, 0, 4]) ** 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [
        design_independent_rows(100),
        design_clusters(25, 6),
        design_single_series(200, 0.5),
        design_panel(12, 15),
    ],
    ids=lambda design: design.name,
)
def test_confidence_set_keeps_equal_models_and_excludes_a_worse_one(design):
    frame, models = simulate_models(design, [1, 1, 1, 1, 3], run_count=400)
    is_member = compute_membership(frame, models, "mae", **design.options)
    assert is_member[:, :4].all(axis=1).mean() >= 0.92
    assert is_member[:, 4].mean() < 0.1


@pytest.mark.slow
def test_skill_score_interval_covers_the_true_value():
    frame, _ = simulate_models(design_independent_rows(150), [1, 2], run_count=500)
    table = frame.regmetrics.rank_models("y", "m0", baseline="m1", by="run")
    table = table[table["predicted"] == "m0"]
    expected = 1 - (2 / 5) ** 0.5
    is_covered = (table["skill_score_low"] <= expected) & (expected <= table["skill_score_high"])
    assert 0.92 <= is_covered.mean() <= 0.985
