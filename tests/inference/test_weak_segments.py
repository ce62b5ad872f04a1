"""The search for weak segments."""

import numpy as np
import polars as pl
import pytest

from tests.benchmarks.coverage import (
    is_planted_condition,
    measure_alarm_rate,
    search_weak_segments,
    simulate_postal_codes,
    simulate_proportional_errors,
)
from tests.catalogue import create_sample_frame
from tests.inference.simulations import design_panel, design_single_series
from tests.interfaces import assert_close, to_column_lists


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("metric", ["mae", "rmse", "a20", "medae"])
def test_weak_segments_reports_only_the_planted_segment(metric, seed):
    [condition] = search_weak_segments(seed, planted=True, metric=metric)
    assert is_planted_condition(condition)


@pytest.mark.slow
def test_weak_segments_has_few_false_discoveries_on_independent_rows():
    results = [search_weak_segments(seed, planted=False, row_count=4000) for seed in range(100)]
    assert sum(map(bool, results)) <= 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "design", [design_single_series(1000, 0.9), design_panel(30, 40)], ids=["series", "panel"]
)
def test_weak_segments_has_few_false_discoveries_on_dependent_rows(design):
    assert measure_alarm_rate(design, run_count=30) <= 0.07


def test_weak_segments_selects_a_default_metric_that_is_neutral_to_magnitude():
    data = simulate_proportional_errors(0, planted=True)
    table = data.regmetrics.weak_segments("y", "p", features=["size", "kind"])
    assert table["condition"].tolist() == ["kind == 3"]
    assert table["metric"][0] == "wmape"
    homoscedastic = data.assign(p=data["y"] + np.random.default_rng(1).normal(size=len(data)))
    assert homoscedastic.regmetrics.weak_segments("y", "p", features=["size", "kind"]).empty


@pytest.mark.parametrize("local", ["pandas", "polars", "polars-lazy"], indirect=True)
def test_weak_segments_sorts_by_rows_times_excess_loss(local):
    generator = np.random.default_rng(0)
    x = np.where(generator.random(20_000) < 0.05, np.nan, generator.random(20_000))
    store = generator.integers(0, 50, 20_000)
    errors = generator.normal(0, np.where(np.isnan(x), 4, np.where(store == 17, 3, 1)))
    accessor = local.create_accessor({"y": np.zeros(20_000), "p": errors, "x": x, "store": store})
    table = to_column_lists(accessor.weak_segments("y", "p", features=["store", "x"]))
    assert table["condition"] == ["x is missing", "store == 17"]
    assert table["n"] == [np.isnan(x).sum(), (store == 17).sum()]
    assert_close(table["value"][:1], [np.abs(errors[np.isnan(x)]).mean()])
    assert table["rest"][0] < table["low"][0] < table["value"][0] < table["high"][0]


@pytest.mark.parametrize("row_count", [0, 1, 8])
def test_weak_segments_is_empty_for_too_few_rows(in_memory, row_count):
    accessor = in_memory.create_accessor(create_sample_frame(0)[:row_count])
    assert len(accessor.weak_segments("y", "p", features=["k", "q"])) == 0


@pytest.mark.parametrize("dtype", [pl.Decimal(10, 2), pl.Duration("ms"), pl.Date])
def test_weak_segments_bins_any_ordered_dtype_into_ranges(in_memory, dtype):
    index = np.arange(1000)
    errors = np.random.default_rng(0).normal(size=1000) * np.where(index > 800, 6, 1)
    data = pl.DataFrame({"y": 0, "p": errors, "f": index}).cast({"f": dtype})
    table = to_column_lists(in_memory.create_accessor(data).weak_segments("y", "p", features="f"))
    assert table["condition"][0].startswith("f > ")
    assert 150 < table["n"][0] < 250


@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_weak_segments_labels_an_infinite_feature_value_as_infinite(infinity):
    generator = np.random.default_rng(0)
    x = generator.integers(0, 5, 4000).astype(float)
    x[:600] = infinity
    y = generator.normal(100, 1, 4000)
    data = pl.DataFrame(
        {"x": x, "y": y, "p": y + generator.normal(0, np.where(x == infinity, 6, 1))}
    )
    table = data.regmetrics.weak_segments("y", "p", features="x", metric="mae")
    assert table.select("condition", "n").rows() == [(f"x == {infinity}", 600)]


def test_weak_segments_omits_a_segment_that_is_worse_only_without_an_earlier_one():
    generator = np.random.default_rng(1)
    group = generator.choice(["broken", "mild", "good"], 12_000, p=[0.1, 0.3, 0.6])
    # The mean scale of "broken" and "good" together is 1.29.
    scale = np.select([group == "broken", group == "mild"], [3, 1.3], 1)
    data = pl.DataFrame({"y": 0, "p": generator.choice([-1, 1], 12_000) * scale, "group": group})
    table = data.regmetrics.weak_segments("y", "p", features="group", metric="mae")
    assert table["condition"].to_list() == ["group == 'broken'"]


@pytest.mark.parametrize("seed", range(3))
def test_weak_segments_finds_the_bad_codes_of_a_categorical_feature(seed):
    data, expected = simulate_postal_codes(1, code_count=600, rows_per_code=50, error_ratio=3)
    table = data.regmetrics.weak_segments("y", "p", features="zip", categorical="zip", seed=seed)
    assert set(table["condition"]) == expected


def test_weak_segments_rejects_a_categorical_column_outside_the_features():
    with pytest.raises(ValueError, match=r"categorical.*'k'.*features"):
        create_sample_frame(0).regmetrics.weak_segments("y", "p", features="q", categorical="k")
