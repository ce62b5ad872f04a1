"""The `model` option: predictions in long form give the results of the wide form."""

import tracemalloc

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm
from tests.evaluation.retail_data import FORECASTS, INCOMPLETE_FORECASTS, WEEK
from tests.interfaces import REFERENCE, assert_close, to_column_lists

# Model b lacks the row with id 1. Without `id`, the rows cannot be told apart.
UNPAIRED_ROWS = pl.DataFrame(
    {"id": [1, 2, 3, 2, 3], "m": list("aaabb"), "y": 0, "p": [0, 3, 3, 2, 2], "t": 1}
)
LONG_OPTIONS = {"model": "m", "metrics": "mae"}


def to_long_form(wide):
    index = [name for name in wide.columns if name not in ("p", "q")]
    long = wide.unpivot(["p", "q"], index=index, variable_name="name", value_name="yhat")
    return long.with_columns(lo=pl.col("yhat") - 1, hi=pl.col("yhat") + 1)


def get_shared_row_scores(report):
    return report.shared_scores[0].get_values("mae").ravel().tolist()


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_model_matches_wide_form(backend_interface, is_shuffled):
    long = to_long_form(INCOMPLETE_FORECASTS)
    if is_shuffled:
        long = long.drop_nulls("yhat").sample(fraction=1, shuffle=True, seed=0)
    metrics = {"mase": "mase", "r2": "r2", "relative": "relative_mae(baseline='q')"}
    long_metrics = metrics | {"inside": "coverage(lower='lo', upper='hi')"}
    wide_metrics = metrics | {"inside": "within_absolute(tolerance=1)"}
    options = {"by": "state", "series": "item", "order_by": "ds"}
    result = backend_interface.evaluate(
        long, long_metrics, predicted="yhat", model="name", **options
    )
    expected = REFERENCE.evaluate(
        INCOMPLETE_FORECASTS, wide_metrics, predicted=["p", "q"], **options
    )
    assert result["predicted"] == expected["predicted"]
    for name in ("n", "n_missing", *wide_metrics):
        assert_close(result[name], expected[name])


@pytest.mark.parametrize(
    "call",
    [
        lambda accessor, models, **options: accessor.evaluate("y", models, sum_to=WEEK, **options),
        lambda accessor, models, **options: accessor.evaluate(
            "y", models, by="state", ci=0.9, **options
        ),
        lambda accessor, models, **options: (
            accessor.report("y", models, by="state", checks="mae baseline=q", **options).table
        ),
    ],
    ids=["sum_to", "ci", "report"],
)
def test_model_pairs_rows_by_position_without_identifiers(in_memory, call):
    result = call(in_memory.create_accessor(to_long_form(FORECASTS)), "yhat", model="name")
    expected = call(in_memory.create_accessor(FORECASTS), ["p", "q"])
    assert to_column_lists(result) == to_column_lists(expected)


def test_model_raises_for_missing_model_name(in_memory):
    with pytest.raises(ValueError, match="model='m' must name a model"):
        in_memory.compute_values({"y": [1, 1], "p": [1, 1], "m": ["a", None]}, "mae", model="m")


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"weight": "w"}, ValueError, "a model is named 'w'"),
        ({"by": "w"}, ValueError, "a model is named 'w'"),
        ({"by": "m"}, ValueError, "model='m'"),
        ({"by": pl.Series(["a"])}, TypeError, "names of columns"),
    ],
)
def test_model_raises_for_conflicting_option(options, error_type, message):
    frame = pl.DataFrame({"y": [1], "p": [2], "w": [1], "m": ["w"]})
    with pytest.raises(error_type, match=message):
        frame.regmetrics.mae("y", "p", model="m", **options)


def test_baseline_check_requires_unambiguous_pairing(backend_interface):
    accessor = backend_interface.create_accessor(UNPAIRED_ROWS)
    options = LONG_OPTIONS | {"checks": "mae baseline=b max_missing=50%"}
    with pytest.raises(ValueError, match="ambiguous"):
        accessor.report("y", "p", **options)
    [failure] = accessor.report("y", "p", series="id", order_by="t", **options).failures
    assert (failure.value, failure.predicted) == (3, "a")


def test_report_ranks_models_only_with_unambiguous_pairing(backend_interface):
    accessor = backend_interface.create_accessor(UNPAIRED_ROWS)
    assert accessor.report("y", "p", **LONG_OPTIONS).shared_scores is None
    assert "not ranked" in str(accessor.table("y", "p", **LONG_OPTIONS))
    assert get_shared_row_scores(accessor.report("y", "p", row_ids="id", **LONG_OPTIONS)) == [3, 2]


def test_report_ranks_models_if_no_ambiguous_row_is_missing(backend_interface):
    rows = UNPAIRED_ROWS.with_columns(y=(pl.col("id") == 1).cast(pl.Int64))
    accessor = backend_interface.create_accessor(rows)
    assert get_shared_row_scores(accessor.report("y", "p", **LONG_OPTIONS)) == [3, 2]
    with pytest.raises(ValueError, match="ambiguous"):
        accessor.report("y", "p", series=[], checks="mae baseline=b", **LONG_OPTIONS)


def create_sparse_predictions(model_count, row_count, fraction):
    """Return a wide frame whose models have about `fraction` of the rows, and its long form."""
    rng = np.random.default_rng(3)
    y = rng.gamma(4, 5, row_count)
    index = np.arange(row_count)
    shared = pl.DataFrame(
        {"y": y, "w": rng.uniform(0, 2, row_count), "s": index // 20, "t": index % 20}
    ).with_columns(k=pl.col("s") % 3)
    has_row = rng.random((model_count, row_count)) < fraction
    has_row[rng.integers(0, model_count, row_count), index] = True
    predictions = np.where(has_row, y + rng.normal(0, 2, has_row.shape), np.nan)
    wide = shared.with_columns(
        pl.Series(f"m{model}", values, nan_to_null=True) for model, values in enumerate(predictions)
    )
    long = wide.unpivot(index=shared.columns, variable_name="name", value_name="p").drop_nulls()
    return wide, long.sample(fraction=1, shuffle=True, seed=0)


@pytest.mark.parametrize(
    "options",
    [
        {"metrics": ["a20", "r2", "medae", "spearman", "rae"]},
        {"metrics": ["wmape", "pearson"], "by": "s", "weight": "w"},
        {"metrics": ["medae", "spearman"], "by": "k", "weight": "w"},
        {"metrics": ["mae", "relative_mae(baseline='m1')"], "by": fm.bins("y", 3)},
        {"metrics": ["mase", "mae"], "series": "s", "order_by": "t", "step": "row"},
        {"metrics": "mae", "average_over": "s", "average_weight": "w", "undefined": "drop"},
        {"metrics": ["mae", "r2"], "series": "s", "order_by": "t", "ci": 0.9},
        {"metrics": "mae", "sum_to": "s"},
    ],
    ids=["plain", "by", "ranks", "bins", "lags", "average", "ci", "sum_to"],
)
@pytest.mark.parametrize("convert", [pl.DataFrame.to_pandas, pl.DataFrame.lazy])
def test_model_matches_wide_form_if_models_lack_most_rows(convert, options):
    wide, long = create_sparse_predictions(model_count=5, row_count=400, fraction=0.15)
    result = to_column_lists(convert(long).regmetrics.evaluate("y", "p", model="name", **options))
    models = [f"m{index}" for index in range(5)]
    expected = to_column_lists(convert(wide).regmetrics.evaluate("y", models, **options))
    assert list(result) == list(expected)
    for name, values in expected.items():
        if any(isinstance(value, float) for value in values):
            assert_close(result[name], values)
        else:
            assert result[name] == values


def test_model_counts_lacking_rows_for_missing_raise():
    wide, long = create_sparse_predictions(model_count=5, row_count=400, fraction=0.15)
    with pytest.raises(ValueError, match=f"{wide['m0'].null_count()} rows have a missing value"):
        long.regmetrics.mae("y", "p", model="name", missing="raise")


@pytest.mark.parametrize("convert", [pl.DataFrame.to_pandas, pl.DataFrame.lazy])
def test_model_memory_is_proportional_to_input(convert):
    row_count = 40_000
    model_count = 100
    index = np.arange(row_count)
    long = convert(pl.DataFrame({"y": index * 1.0, "p": index + 2.0, "name": index % model_count}))
    long.regmetrics.mae("y", "p", model="name")  # Imports modules and fills the plan caches.
    tracemalloc.start()
    try:
        result = to_column_lists(long.regmetrics.evaluate("y", "p", metrics="mae", model="name"))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < row_count * model_count * 8 / 4
    assert set(result["mae"]) == {2}
    assert set(result["n_missing"]) == {row_count - row_count // model_count}
