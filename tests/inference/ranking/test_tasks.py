"""Rankings over tasks: `rank_scores`, and `rank_models` with `task`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import frame_metrics as fm
from frame_metrics.inference.ranking.tasks import compute_critical_difference
from tests.interfaces import assert_close, to_column_lists


def create_scores(task_count=12, factors=(1.0, 1.05, 2.0)):
    generator = np.random.default_rng(0)
    noise = generator.lognormal(0, 0.1, (task_count, len(factors)))
    values = generator.lognormal(0, 2, (task_count, 1)) * factors * noise
    return pd.DataFrame(values, columns=list("abc")).rename_axis("task")


def to_long(wide):
    return wide.reset_index().melt("task", var_name="model", value_name="score")


def rank_by_model(wide, **options):
    return fm.rank_scores(to_long(wide), **options).set_index("predicted")


def test_rank_scores_follows_the_definitions(backend_interface):
    wide = create_scores()
    scores = backend_interface.create_frame(pl.from_pandas(to_long(wide)))
    table = to_column_lists(fm.rank_scores(scores, baseline="c"))
    assert table["predicted"] == list("abc")
    assert table["in_mcs"] == [True, True, False]
    geometric_means = stats.gmean(wide)
    mean_ranks = wide.rank(axis=1).mean()
    assert_close(table["value"], wide.mean())
    assert_close(table["relative_skill"], geometric_means / stats.gmean(geometric_means))
    assert_close(table["skill_score"], 1 - geometric_means / geometric_means[2])
    assert_close(table["mean_rank"], mean_ranks)
    assert_close(table["win_rate"], (3 - mean_ranks) / 2)
    paired_test = stats.ttest_rel(np.log(wide["a"]), np.log(wide["b"]))
    assert table["mcs_p_value"][1] == pytest.approx(paired_test.pvalue)


def test_rank_scores_gives_nothing_for_skipping_hard_tasks():
    wide = create_scores()
    wide.loc[wide["c"] > wide["c"].median(), "c"] = np.nan
    table = rank_by_model(wide)
    assert table["value"].idxmin() == "c"
    assert table.loc["c", ["rank", "n", "coverage", "win_rate", "mean_rank"]].tolist() == [
        3, 6, 0.5, 0, 3,
    ]  # fmt: skip
    assert not table.loc["c", "in_mcs"]


def test_rank_scores_gives_a_perfect_record_the_exact_binomial_interval():
    table = rank_by_model(create_scores(6, (1, 10, 100)))
    low, _ = stats.binomtest(6, 6).proportion_ci()
    assert table["win_rate_low"].iloc[0] == pytest.approx(low)
    assert table["win_rate_high"].iloc[-1] == pytest.approx(1 - low)


def test_rank_scores_applies_direction_and_best():
    wide = create_scores()
    expected = rank_by_model(wide, baseline="c").drop(columns="value")
    for scores, options in (
        (1 / wide, {"direction": "higher"}),
        (1 - wide, {"direction": "higher", "best": 1}),
        (wide * [1, -1, 1], {"direction": "closest", "best": 0}),
    ):
        table = rank_by_model(scores, baseline="c", **options)
        pd.testing.assert_frame_equal(table.drop(columns="value"), expected)


def test_rank_scores_clips_ratios_only_on_request():
    wide = pd.DataFrame({"a": [1.0, 1], "b": [1e6, 1]}).rename_axis("task")
    assert rank_by_model(wide, baseline="a").loc["b", "skill_score"] == pytest.approx(-999)
    clipped = rank_by_model(wide, baseline="a", ratio_bounds=(0.01, 100))
    assert clipped.loc["b", "skill_score"] == pytest.approx(-9)
    assert clipped["win_rate"].tolist() == [0.75, 0.25]


def test_rank_scores_ranks_by_wins_without_ratios():
    table = rank_by_model(np.log(create_scores(20)))
    assert table["relative_skill"].isna().all()
    assert table["mean_rank"].is_monotonic_increasing
    assert (table.index[-1], table["in_mcs"].iloc[-1]) == ("c", False)


def test_rank_scores_ranks_each_segment_separately():
    parts = {"x": create_scores(), "y": create_scores(7, (3, 2, 1))}
    scores = pd.concat([to_long(wide).assign(k=key) for key, wide in parts.items()])
    table = fm.rank_scores(scores, by="k", baseline="a")
    pd.testing.assert_frame_equal(fm.rank_scores(scores.groupby("k"), baseline="a"), table)
    for key, wide in parts.items():
        segment = table[table["k"] == key].drop(columns="k").set_index("predicted")
        pd.testing.assert_frame_equal(segment, rank_by_model(wide, baseline="a"))


@pytest.mark.parametrize("task_count", [40, 3000])
def test_rank_scores_interval_is_close_to_the_t_interval(task_count):
    wide = create_scores(task_count)
    row = rank_by_model(wide, baseline="c").loc["a"]
    low, high = stats.ttest_1samp(np.log(wide["a"] / wide["c"]), 0).confidence_interval()
    bounds = np.log1p(-row[["skill_score_high", "skill_score_low"]].to_numpy(float))
    assert bounds == pytest.approx([low, high], abs=0.07 * (high - low))


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"task": "constant"}, "several rows"),
        ({"baseline": "d"}, "baseline"),
        ({"direction": "up"}, "direction"),
        ({"direction": "closest"}, "best="),
        ({"best": np.nan}, "finite"),
        ({"score": "mase"}, "mase"),
        ({"task": "model"}, "task"),
    ],
)
def test_rank_scores_rejects_invalid_input(options, fragment):
    with pytest.raises(ValueError, match=fragment):
        fm.rank_scores(to_long(create_scores()).assign(constant=0), **options)


def test_rank_models_over_tasks_equals_rank_scores():
    generator = np.random.default_rng(0)
    rows = pd.DataFrame({"task": np.arange(160) // 20, "y": generator.poisson(5, 160)})
    parts = [
        rows.assign(model=name, p=rows["y"] + generator.normal(0, std, 160))
        for name, std in {"a": 1, "b": 1.2, "c": 2}.items()
    ]
    long = pd.concat(parts).query("model != 'b' or task > 1")
    table = long.regmetrics.rank_models(
        "y", "p", model="model", metric="mase", task="task", baseline="c"
    )
    scores = long.regmetrics.mase("y", "p", by=["task", "model"]).reset_index()
    pd.testing.assert_frame_equal(table, fm.rank_scores(scores, score="mase", baseline="c"))


def test_rank_models_compares_the_rows_within_a_task():
    frame = pd.DataFrame(
        {"task": [0, 0, 1, 1], "y": 0.0, "all": [1, 99, 1, 99], "easy": [2, np.nan, 2, np.nan]}
    )
    table = frame.regmetrics.rank_models("y", ["easy", "all"], metric="mae", task="task")
    assert table["predicted"].tolist() == ["all", "easy"]
    assert table["win_rate"].tolist() == [1, 0]


def test_compute_critical_difference_is_nemenyis():
    # For two models the studentized range is sqrt(2) times a normal deviate.
    assert compute_critical_difference(2, 25, 0.95) == pytest.approx(1.959964 / 5)
