"""Values that others published for their own data, which cannot be redistributed here."""

import csv
import os
from pathlib import Path

import polars as pl
import pytest

from tests.interfaces import to_column_lists

REFERENCE_DIRECTORY = os.environ.get("FRAME_METRICS_REFERENCE")


@pytest.mark.skipif(not REFERENCE_DIRECTORY, reason="FRAME_METRICS_REFERENCE is not set")
def test_metric_reproduces_published_values(local):
    directory = Path(REFERENCE_DIRECTORY)
    cases = list(csv.DictReader((directory / "published.csv").read_text().splitlines()))
    assert cases
    for case in cases:
        data = pl.read_csv(directory / case["file"], infer_schema_length=None)
        if case["column"]:
            data = data.filter(pl.col(case["column"]) == case["equals"])
        data = data.rename({"actual": "y", "predicted": "p"})
        [value] = local.compute_values(data, case["metric"], weight=case["weight"] or None)
        expected = pytest.approx(float(case["published"]), rel=0, abs=float(case["tolerance"]))
        assert float(case["factor"]) * value == expected, case


def assert_matches_published(table, expected, keys, names, tolerance):
    """Compare the columns of `table` with those of `expected` that `names` maps them to."""
    joined = expected.join(pl.DataFrame(to_column_lists(table)), on=keys, suffix=" here")
    assert len(joined) == len(expected)
    for name, published_name in names.items():
        computed = joined[f"{name} here" if name in expected else name]
        assert computed.to_list() == pytest.approx(joined[published_name].to_list(), **tolerance)


@pytest.mark.skipif(not REFERENCE_DIRECTORY, reason="FRAME_METRICS_REFERENCE is not set")
def test_wis_reproduces_the_european_hub(backend_interface):
    wide = pl.read_csv(Path(REFERENCE_DIRECTORY, "euro_hub_quantiles.csv"))
    levels = pl.selectors.starts_with("q0")
    rows = wide.unpivot(levels, index=~levels).with_columns(pl.col("variable").str.slice(1))
    expected = pl.read_csv(Path(REFERENCE_DIRECTORY, "euro_hub_expected.csv"))
    expected = expected.rename({"model": "predicted"})
    accessor = backend_interface.create_accessor(rows)
    options = {
        "quantile_level": "variable",
        "forecast_unit": ["location", "target_type", "forecast_date", "horizon"],
        "model": "model",
        "by": "target_type",
    }
    keys = ["predicted", "target_type"]
    scores = {
        "wis": "wis",
        "wis_dispersion": "dispersion",
        "wis_overprediction": "overprediction",
        "wis_underprediction": "underprediction",
        "mae": "ae_median",
    }
    coverages = {"coverage(level=0.5)": "coverage_50", "coverage(level=0.9)": "coverage_90"}
    table = accessor.evaluate("observed", "value", metrics=[*scores, *coverages], **options)
    assert_matches_published(table, expected, keys, scores, {"rel": 1e-6})
    assert_matches_published(table, expected, keys, coverages, {"abs": 5.1e-4})
    ranking = accessor.rank_models("observed", "value", metric="wis", ci=None, **options)
    skill = {"relative_skill": "relative_skill"}
    assert_matches_published(ranking, expected, keys, skill, {"rel": 1e-6})


FLUSIGHT = {"forecast_unit": ["location", "reference_date", "horizon"], "model": "model_id"}


@pytest.mark.skipif(not REFERENCE_DIRECTORY, reason="FRAME_METRICS_REFERENCE is not set")
def test_wis_reproduces_flusight(backend_interface):
    rows = pl.read_csv(Path(REFERENCE_DIRECTORY, "flusight_quantiles.csv"))
    expected = pl.read_csv(Path(REFERENCE_DIRECTORY, "flusight_expected.csv"))
    expected = expected.rename({"model_id": "predicted"})
    accessor = backend_interface.create_accessor(rows)
    options = {"quantile_level": "output_type_id", "by": "location", **FLUSIGHT}
    keys = ["predicted", "location"]
    scores = {
        "wis": "wis",
        "mae": "ae_median",
        "coverage(level=0.8)": "interval_coverage_80",
        "coverage(level=0.9)": "interval_coverage_90",
    }
    table = accessor.evaluate("oracle_value", "value", metrics=list(scores), **options)
    assert_matches_published(table, expected, keys, scores, {"rel": 1e-12})
    ranking = accessor.rank_models("oracle_value", "value", metric="wis", ci=None, **options)
    skill = {"relative_skill": "wis_relative_skill"}
    assert_matches_published(ranking, expected, keys, skill, {"rel": 1e-12})


@pytest.mark.skipif(not REFERENCE_DIRECTORY, reason="FRAME_METRICS_REFERENCE is not set")
def test_sample_crps_reproduces_flusight(in_memory):
    rows = pl.read_csv(Path(REFERENCE_DIRECTORY, "flusight_samples.csv"), infer_schema_length=None)
    table = in_memory.create_accessor(rows).evaluate(
        "oracle_value", "value", metrics="sample_crps", sample_id="output_type_id", **FLUSIGHT
    )
    published = [351.5887, 347.1502, 247.3640]  # by hubEvals, in the order of the models' names
    assert to_column_lists(table)["sample_crps"] == pytest.approx(published, abs=5e-5)
