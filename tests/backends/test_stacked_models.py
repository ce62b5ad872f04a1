"""Models that are scanned together or on their own rows score as each does in a wide frame."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import frame_metrics as fm
from frame_metrics.engines import threads
from frame_metrics.planning.plan import bind_plan

PANEL = {"series": "series", "order_by": "day"}
ROW_KEYS = ["series", "day", "zone", "y", "w"]
TRAIN = pl.DataFrame(
    {"series": np.arange(40) // 4, "day": np.arange(40) % 4 - 4, "y": np.arange(40.0) ** 1.5}
)
OPTIONS = {
    "default": {"metrics": ["mae", "r2", "a20", "max_error"]},
    "weighted": {"metrics": ["wmape", "medae", "spearman"], "by": "zone", "weight": "w"},
    "averaged": {"metrics": ["rmse"], "by": "zone", "average_over": "series"},
    "scaled": {"metrics": ["mase", "rmsse"], "by": "zone", **PANEL},
    "step": {"metrics": ["mase"], "step": 1, "undefined": "drop", **PANEL},
    "trained": {"metrics": ["mase"], "train": TRAIN, "leading_zeros": "drop", **PANEL},
    "lagged_prediction": {"metrics": ["change_agreement"], **PANEL},
    "intervals": {"metrics": ["mae"], "by": "zone", "ci": 0.9},
    "compiled": {"metrics": ["mae", "r2"], "by": "zone", "engine": "compiled"},
}


def create_long_frame(model_count):
    """The first model has every row, the second has most, and the others about a third."""
    rng = np.random.default_rng(3)
    series, day = np.divmod(np.arange(144), 12)
    rows = pl.DataFrame({"series": series, "day": day, "zone": series % 3}).with_columns(
        y=pl.Series(rng.lognormal(size=144)).scatter([5, 70], None), w=rng.uniform(size=144)
    )
    fractions = [1, 0.8, *[0.35] * (model_count - 2)]
    return pl.concat(
        rows.with_columns(model=pl.lit(f"m{index:02}"), p=rng.lognormal(size=144)).filter(
            rng.uniform(size=144) < fraction
        )
        for index, fraction in enumerate(fractions)
    )


@pytest.mark.parametrize("model_count", [3, 9])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_evaluate_matches_each_model_alone(options, model_count, monkeypatch):
    monkeypatch.setattr(threads, "BLOCK_ROWS", 256)
    long = create_long_frame(model_count)
    wide = long.pivot("model", index=ROW_KEYS, values="p")
    models = wide.columns[len(ROW_KEYS) :]
    expected = pl.concat(fm.regmetrics(wide).evaluate("y", model, **options) for model in models)
    for result in (
        long.regmetrics.evaluate("y", "p", model="model", **options),
        wide.regmetrics.evaluate("y", models, **options),
    ):
        assert_frame_equal(result.sort("predicted", maintain_order=True), expected, rel_tol=1e-9)


def test_report_matches_evaluate_on_stacked_models():
    long = create_long_frame(9)
    options = {"metrics": ["mae", "r2"], "by": "zone", "model": "model"}
    expected = long.regmetrics.evaluate("y", "p", **options)
    table = long.regmetrics.report("y", "p", **options).table.filter(dimension="zone")
    for metric in options["metrics"]:
        values = table.filter(metric=metric).sort("segment", "predicted")["value"]
        np.testing.assert_allclose(values, expected[metric])


def test_evaluate_counts_invalid_weights_outside_a_models_rows():
    long = create_long_frame(9).with_columns(w=pl.when(series=0, day=0).then(-1).otherwise("w"))
    with pytest.raises(ValueError, match=r"^1 weights"):
        long.regmetrics.evaluate("y", "p", model="model", weight="w")


def test_evaluate_gives_equal_models_equal_scores():
    rng = np.random.default_rng(0)
    predictions = rng.lognormal(size=5000)
    models = {f"p{index}": predictions for index in range(30)}
    result = pl.DataFrame({"y": rng.lognormal(size=5000), **models}).regmetrics.evaluate(
        "y", list(models)
    )
    assert result.drop("predicted").n_unique() == 1


def test_evaluate_binds_no_plan_per_model():
    long = create_long_frame(40)
    bind_plan.cache_clear()
    long.regmetrics.evaluate("y", "p", model="model")
    assert bind_plan.cache_info().misses < 5


@pytest.mark.parametrize("row_filter", [True, pl.col("day") < 11, pl.col("p") < 9])
@pytest.mark.parametrize("is_paired", [True, False])
@pytest.mark.parametrize("engine", ["numpy", "compiled"])
def test_evaluate_ignores_interleaving_of_models(row_filter, is_paired, engine):
    rows = create_long_frame(2).filter(model="m00")
    stacked = pl.concat(
        rows.with_columns(
            pl.col("p") + index, pl.col("y") + (0 if is_paired else index), model=pl.lit(name)
        )
        for index, name in enumerate([7, 2, 4])
    ).filter(row_filter)
    options = {"metrics": ["mae", "r2"], "by": "zone", "model": "model", "engine": engine}
    interleaved = stacked.sort("series", "day", maintain_order=True)
    assert_frame_equal(
        interleaved.regmetrics.evaluate("y", "p", **options),
        stacked.regmetrics.evaluate("y", "p", **options),
    )
