"""Rankings that others published for their own data, which cannot be redistributed here."""

import os
from pathlib import Path

import pandas as pd
import pytest

import frame_metrics as fm

REFERENCE_DIRECTORY = os.environ.get("FRAME_METRICS_REFERENCE")

pytestmark = pytest.mark.skipif(
    not REFERENCE_DIRECTORY, reason="FRAME_METRICS_REFERENCE is not set"
)


def read_reference(name):
    return pd.read_csv(Path(REFERENCE_DIRECTORY) / name)


def create_quantile_metric(columns_by_level):
    """Return the `crps` of quantiles, which is proportional to the weighted interval score."""
    return fm.metrics.crps(
        quantiles=list(columns_by_level), columns=list(columns_by_level.values())
    )


def test_rank_scores_reproduces_the_fev_leaderboard():
    scores = read_reference("fev_zeroshot_scores.csv")
    table = fm.rank_scores(
        scores, score="MASE", baseline="seasonal_naive", ratio_bounds=(0.01, 100)
    )
    assert table["predicted"].tolist() == ["chronos_bolt_base", "auto_arima", "seasonal_naive"]
    assert table["skill_score"].tolist() == pytest.approx([0.204508, 0.130551, 0], abs=1e-6)
    assert table["win_rate"].tolist() == pytest.approx([0.722222, 0.648148, 0.129630], abs=1e-6)
    # The published bounds are of another random bootstrap. A win rate has steps of 1 / 54.
    assert table["skill_score_low"].tolist() == pytest.approx([0.147, 0.053, 0], abs=0.01)
    assert table["skill_score_high"].tolist() == pytest.approx([0.265, 0.204, 0], abs=0.01)
    assert table["win_rate_low"].tolist() == pytest.approx([0.611, 0.5, 0.056], abs=0.019)
    assert table["win_rate_high"].tolist() == pytest.approx([0.833, 0.778, 0.204], abs=0.019)


def test_rank_models_reproduces_the_european_hub():
    forecasts = read_reference("euro_hub_quantiles.csv")
    columns = {float(name[1:]): name for name in forecasts if name.startswith("q0.")}
    options = {
        "metric": create_quantile_metric(columns),
        "model": "model",
        "series": ["location", "target_type"],
        "order_by": "target_end_date",
        "cutoff": "forecast_date",
        "baseline": "EuroCOVIDhub-ensemble",
        "ci": None,
    }
    pooled = forecasts.regmetrics.rank_models("observed", "q0.5", **options)
    assert pooled["relative_skill"].tolist() == pytest.approx(
        [0.7475873, 0.8074916, 1.0332277, 1.6032604], abs=1e-7
    )
    table = forecasts.regmetrics.rank_models("observed", "q0.5", by="target_type", **options)
    expected = read_reference("euro_hub_expected.csv").set_index(["model", "target_type"])
    table = table.set_index(["predicted", "target_type"]).loc[expected.index]
    assert table["relative_skill"].tolist() == pytest.approx(expected["relative_skill"], abs=1e-6)


def test_rank_models_reproduces_flusight():
    long = read_reference("flusight_quantiles.csv")
    keys = ["model_id", "reference_date", "location", "target_end_date", "oracle_value"]
    forecasts = long.pivot(index=keys, columns="output_type_id", values="value")
    columns = {level: f"q{level}" for level in forecasts}
    accessor = forecasts.rename(columns=columns).reset_index().regmetrics
    options = {"model": "model_id", "ci": None}
    wis = create_quantile_metric(columns)
    pooled = accessor.rank_models("oracle_value", "q0.5", metric=wis, **options)
    assert pooled["relative_skill"].tolist() == pytest.approx(
        [0.7938733, 1.0978597, 1.1473659], abs=1e-7
    )
    expected = read_reference("flusight_expected.csv").set_index(["model_id", "location"])
    for name, metric in {"wis": wis, "ae_median": "mae"}.items():
        table = accessor.rank_models(
            "oracle_value", "q0.5", metric=metric, by="location", **options
        )
        table = table.set_index(["predicted", "location"]).loc[expected.index]
        assert table["relative_skill"].tolist() == pytest.approx(expected[f"{name}_relative_skill"])


def test_rank_models_keeps_the_models_that_arch_keeps():
    forecasts = read_reference("inflation_forecasts.csv").rename_axis("month").reset_index()
    expected = read_reference("inflation_mcs_arch.csv").set_index("model")
    table = forecasts.regmetrics.rank_models(
        "Obs", list(expected.index), metric="mse", order_by="month"
    )
    table = table.set_index("predicted").loc[expected.index]
    assert (table["value"] ** 0.5).tolist() == pytest.approx(expected["rmse"], rel=1e-5)
    assert table["in_mcs"][expected["p_value_range"] > 0.05].all()
    assert table["mcs_p_value"].corr(expected["p_value_range"], method="spearman") > 0.95
