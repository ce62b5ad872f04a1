"""The detection of undeclared repeats in a cross-validation."""

import numpy as np
import polars as pl
import pytest

from frame_metrics.api.pipeline import normalize_inputs
from frame_metrics.inference import repeat_detection
from frame_metrics.metrics.registry import resolve_metrics
from tests.interfaces import to_column_lists

ROW_COUNT = 240
ACTUALS = {
    "continuous": np.random.default_rng(0).lognormal(12, 1, ROW_COUNT),
    "tiny": np.random.default_rng(0).normal(0, 1e-14, ROW_COUNT),
    "rounded": np.random.default_rng(0).normal(150, 40, ROW_COUNT).round(),
    "counts": np.random.default_rng(0).poisson(3, ROW_COUNT).astype(float),
}


def create_repeats(y, repeat_count=6, fold_count=4):
    generator = np.random.default_rng(1)
    repeat = np.arange(repeat_count).repeat(len(y))
    fold = np.concatenate([generator.permutation(len(y)) % fold_count for _ in range(repeat_count)])
    p = y + generator.normal(0, y.std(), len(y))
    columns = {"y": np.tile(y, repeat_count), "p": np.tile(p, repeat_count)}
    return pl.DataFrame(
        columns | {"repeat": repeat, "fold": fold, "split": repeat * fold_count + fold}
    )


def detect_repeats(data, fold_column, keys=()):
    backend, query = normalize_inputs(data, "y", "p", resolve_metrics("mae"), {})
    with np.errstate(all="ignore"):
        repeats = repeat_detection.detect_repeats(backend, query, keys, fold_column)
    return list(zip(*repeats, strict=True))


@pytest.mark.parametrize("kind", ACTUALS)
@pytest.mark.parametrize("repeat_count", [1, 2, 6])
def test_detect_repeats_counts_complete_repeats(kind, repeat_count):
    data = create_repeats(ACTUALS[kind], repeat_count)
    assert detect_repeats(data, "split") == [(repeat_count, False)]
    [(detected_count, reuses_labels)] = detect_repeats(data, "fold")
    assert detected_count == repeat_count
    assert reuses_labels == (repeat_count > 1) or kind == "counts"


@pytest.mark.parametrize("fold_column", ["fold", "split"])
def test_detect_repeats_tolerates_a_missing_split(fold_column):
    data = create_repeats(ACTUALS["continuous"]).filter(pl.col("split") != 5)
    assert detect_repeats(data, fold_column) == [(6, fold_column == "fold")]


def test_detect_repeats_estimates_the_overlap_of_random_splits():
    data = create_repeats(ACTUALS["rounded"], repeat_count=21).filter(fold=0)
    assert detect_repeats(data, "split") == [(pytest.approx(1 + 20 / 4, rel=0.15), False)]


def test_detect_repeats_ignores_duplicates_within_a_fold_and_balanced_designs():
    single = create_repeats(ACTUALS["continuous"], repeat_count=1)
    doses = create_repeats(np.arange(6.0).repeat(40), repeat_count=1)
    stratified = create_repeats(np.arange(50.0).repeat([3, 4, 5, 6, 7] * 10), repeat_count=1)
    stratified = stratified.with_columns(fold=pl.int_range(pl.len()) % 5)
    for data in (pl.concat([single] * 3), doses, stratified, single.with_columns(y=1.0)):
        assert detect_repeats(data, "fold") == [(1, False)]


def test_detect_repeats_treats_each_segment_separately():
    data = create_repeats(ACTUALS["continuous"]).with_columns(
        part=pl.col("repeat").clip(0, 2), y=pl.when(pl.col("repeat") > 0).then("y")
    )
    assert [count for count, _ in detect_repeats(data, "split", ["part"])] == [1, 1, 4]


def test_detect_repeats_samples_the_actuals_of_a_large_frame(monkeypatch):
    monkeypatch.setattr(repeat_detection, "_MAX_ROWS", 500)
    monkeypatch.setattr(repeat_detection, "_MAX_ROWS_PER_SEGMENT", 500)
    assert detect_repeats(create_repeats(ACTUALS["continuous"]), "fold") == [(6, True)]


def test_evaluate_gives_a_running_split_number_the_declared_interval(backend_interface):
    data = create_repeats(ACTUALS["rounded"])
    data = pl.concat([data, data[:1].with_columns(y=pl.lit(None, pl.Float64))])
    accessor = backend_interface.create_accessor(data)
    declared, detected = (
        to_column_lists(accessor.evaluate("y", "p", metrics="rmse", ci=0.95, folds=folds))
        for folds in (["repeat", "fold"], "split")
    )
    assert detected["rmse_high"] == pytest.approx(declared["rmse_high"])


def test_table_uses_folds_for_its_intervals():
    accessor = create_repeats(ACTUALS["rounded"]).regmetrics
    options = {"metrics": "mae", "ci": 0.95, "folds": ["repeat", "fold"]}
    low, high = accessor.evaluate("y", "p", **options).select("mae_low", "mae_high").row(0)
    assert f"[{low:.2f}, {high:.2f}]" in str(accessor.table("y", "p", digits=2, **options))
    with pytest.raises(ValueError, match=r"folds=.*ci="):
        accessor.table("y", "p", folds="fold")
