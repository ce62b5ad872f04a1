"""Numeric columns on every backend: their precision, their names, and the columns of intervals."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.catalogue import create_sample_frame


def test_tolerance_includes_float32_boundary(interface):
    actual = np.arange(1.0, 1001)
    on_boundary = pl.DataFrame({"y": actual, "p": (1.2 * actual).round(1)}).cast(pl.Float32)
    metrics = ["a20", "within_factor(factor=1.2)"]
    for factor, expected in ((1, 1), (1.00001, 0)):
        result = interface.evaluate(on_boundary.with_columns(pl.col("p") * factor), metrics)
        assert [result[name] for name in metrics] == [[expected]] * 2
    assert interface.compute_values(on_boundary.cast(pl.Float64), "a20")[0] < 0.7
    offset = pl.DataFrame({"y": actual, "p": actual + 0.1}).cast({"p": pl.Float32})
    assert interface.compute_values(offset, "within_absolute(tolerance=0.1)") == [1]


def test_is_within_includes_float32_boundary(in_memory):
    data = pl.DataFrame({"y": [0.5], "p": [0.6]}).cast(pl.Float32)
    assert list(in_memory.create_accessor(data).is_within("y", "p")) == [True]
    assert data.select(pl.col("y").regmetrics.is_within("p")).item()


def test_interval_metrics_are_undefined_for_crossed_bounds(interface):
    data = {"y": [10] * 3, "p": [10] * 3, "lo": [8, 14, 9], "hi": [12, 6, 9], "k": [0, 0, 1]}
    bounds = "lower='lo', upper='hi'"
    metrics = {
        "width": f"interval_width({bounds})",
        "coverage": f"coverage({bounds})",
        "winkler": f"winkler({bounds}, level=0.5)",
    }
    result = interface.evaluate(data, metrics, by="k")
    assert [result[name] for name in metrics] == [[None, 0], [None, 0], [None, 4]]


def test_coverage_without_level_cannot_be_ranked():
    accessor = create_sample_frame(0).regmetrics
    metric = "coverage(lower='lo', upper='hi')"
    with pytest.raises(ValueError, match=r"no best value.*level="):
        accessor.compare("y", "p", baseline="q", metrics=metric)
    with pytest.raises(ValueError, match="no best value"):
        accessor.weak_segments("y", "p", features="k", metric=metric)


@pytest.mark.parametrize("lower", [0.1, pd.Timestamp("2024-01-01")])
def test_pandas_backend_accepts_non_string_column_names(lower):
    frame = pd.DataFrame({"y": [1.0, 9], "p": [1.0, 2], lower: [0.0, 1], 0.9: [2.0, 3]})
    assert frame.regmetrics.coverage("y", "p", lower=lower, upper=0.9) == 0.5


def test_pandas_backend_accepts_tuples_as_column_names():
    actual = ("y", "")
    first_model = ("model", "a")
    second_model = ("model", "b")
    key = ("key", "")
    frame = pd.DataFrame({actual: [1, 2], first_model: [2, 2], second_model: [1, 5], key: [0, 1]})
    accessor = frame.regmetrics
    assert accessor.mae(actual, first_model, weight=actual) == 1 / 3
    by_model = accessor.mae(actual, [first_model, second_model])
    assert by_model.to_dict() == {first_model: 0.5, second_model: 1.5}
    assert accessor.mae(actual, first_model, by=key).tolist() == [1, 0]
    assert accessor.mae(actual, first_model, by=[key]).tolist() == [1, 0]
    coverage = accessor.coverage(actual, first_model, lower=second_model, upper=first_model, by=key)
    assert coverage.tolist()[0] == 1
    assert accessor.mase(actual, first_model, series=[], order_by=key) == 0.5
    report = accessor.report(actual, first_model, metrics="mae", segments=key)
    assert report.table["value"].tolist() == [0.5, 1, 0]
    with pytest.raises(ValueError, match="'model' names several"):
        accessor.mae(actual, "model")
