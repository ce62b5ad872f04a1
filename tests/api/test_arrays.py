"""Arrays, Series, expressions and dicts give the same results as the columns of a frame."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import polars.selectors as cs
import pyarrow as pa
import pytest

import frame_metrics as fm
from frame_metrics.metrics import a20, mae, r2, within
from frame_metrics.metrics.registry import definitions
from tests.catalogue import (
    ALL_METRICS,
    METRIC_OPTIONS,
    ORDERED_METRICS,
    create_edge_case_frame,
    create_sample_frame,
)
from tests.interfaces import assert_close, to_column_lists

Y = [10, 20, 30, 40]
P = [11, 22, 33, 44]
Q = [10, 20, 30, 48]
K = list("baba")
DATA = {"y": Y, "p": P, "q": Q, "k": K}


def to_masked_array(values):
    filled = [99 if value is None else value for value in values]
    return np.ma.array(filled, mask=[value is None for value in values])


CONVERTERS = {
    "list": list,
    "tuple": tuple,
    "numpy": lambda values: np.array(values, float),
    "masked": to_masked_array,
    "pandas": pd.Series,
    "nullable": lambda values: pd.Series(values, dtype="Int64"),
    "polars": pl.Series,
    "arrow": pa.array,
    "chunked": lambda values: pa.chunked_array([values[:1], values[1:]], pa.int64()),
    "column": lambda values: np.array(values, float)[:, None],
}
for_eager_frames = pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
for_polars_frames = pytest.mark.parametrize("frame_class", [pl.DataFrame, pl.LazyFrame])


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_metric_accepts_any_pair_of_array_types(convert):
    for convert_other in CONVERTERS.values():
        value = mae(convert([10, None, 30, 40]), convert_other([None, 22, 33, 45]))
        assert (type(value), value) == (float, 4)
        assert mae(convert(Y), convert_other(P), weight=convert_other([1, 0, 0, 2])) == 3
    for frame_class in (pd.DataFrame, pl.DataFrame):
        assert frame_class(DATA).regmetrics.mae(convert(Y), convert([None, 22, 33, 44])) == 3


@pytest.mark.slow
def test_every_metric_on_arrays_matches_frame():
    frame = create_sample_frame(0, missing_fraction=0.05)
    actual, predicted, weight = (frame[name].to_numpy() for name in ("y", "p", "w"))
    expected = frame.regmetrics.evaluate("y", "p", metrics=ALL_METRICS, weight="w")
    for name, frame_options in METRIC_OPTIONS.items():
        definition = definitions[name]
        options = {
            option: frame[value].to_numpy() if definition.is_column_option(option) else value
            for option, value in frame_options.items()
        }
        function_value = definition(actual, predicted, weight=weight, **options)
        method_value = getattr(frame["y"].regmetrics, name)(predicted, weight=weight, **options)
        assert_close([function_value], expected[name], message=name)
        assert_close([method_value], expected[name], message=name)


def test_metric_on_plain_arrays_follows_dtype_and_weight_rules():
    actual = np.float32([3.0, 4.5, 1.5, 0.7])
    predicted = np.float32([3.6, 5.4, 1.2, 0.84])
    assert a20(actual, predicted) == 1
    assert mae(np.uint8([3, 10]), np.uint8([5, 1])) == 5.5
    assert np.isnan(r2(np.empty(0), np.empty(0)))
    assert np.isnan(mae([], []))
    with pytest.raises(ValueError, match="1 weights in 'weight' are negative"):
        mae(actual, predicted, weight=np.array([1, -1, 1, 1]))


@pytest.mark.parametrize("repeat_count", [1, 5000])
def test_r2_on_plain_arrays_is_accurate_with_outlier(repeat_count):
    actual = np.tile([1e9, 1, 2, 3], repeat_count)
    predicted = np.tile([1e9, 1, 2, 4], repeat_count)
    weight = np.tile([1e-30, 1, 1, 1], repeat_count)
    assert r2(actual, predicted, weight=weight) == pytest.approx(0.5)


@pytest.mark.slow
def test_every_metric_on_plain_arrays_matches_frame_on_edge_cases():
    for segment in create_edge_case_frame(0, 60).partition_by("k"):
        expected = segment.regmetrics.evaluate("y", "p", metrics="all")
        for name in expected.columns[3:]:
            if name not in ORDERED_METRICS:
                value = definitions[name](segment["y"].to_numpy(), segment["p"].to_numpy())
                assert_close([value], expected[name], message=name)


def test_definition_accepts_options_with_or_without_arrays():
    metric = within(tolerance=0.05)
    assert isinstance(metric, fm.Metric)
    assert metric(Y, Q) == 0.75
    assert within(Y, Q, tolerance=0.05) == 0.75
    assert within(predicted=Q, actual=Y, tolerance=0.05) == 0.75


def test_metric_scores_several_outputs_or_models():
    actuals = np.c_[Y, Y]
    predictions = np.c_[P, Q]
    for arrays in [
        (actuals, predictions),
        (actuals.tolist(), predictions.tolist()),
        (Y, predictions),
        (Y, [P, Q]),
    ]:
        assert mae(*arrays).to_dict() == {0: 2.5, 1: 2}
    assert mae(actuals, predictions, multi_output="mean") == 2.25
    frame = pd.DataFrame(DATA)
    assert mae(frame[["y", "q"]], frame[["p", "q"]]).to_dict() == {"p": 2.5, "q": 0}
    assert to_column_lists(mae(pl.Series(Y), predictions)) == {"0": [2.5], "1": [2]}


def test_metric_groups_by_arrays():
    assert mae(Y, P, by=K).to_dict() == {"a": 3, "b": 2}
    assert mae(Y, P, by=[K, [0, 0, 0, 1]]).to_dict() == {("a", 0): 2, ("a", 1): 4, ("b", 0): 2}
    assert mae(Y, P, by=pd.Series(K, name="k")).index.name == "k"
    table = pl.Series(Y).regmetrics.mae(P, by={"k": K})
    assert to_column_lists(table) == {"k": ["a", "b"], "mae": [3, 2]}


def test_evaluate_on_arrays_matches_frame():
    expected = pd.DataFrame(DATA).regmetrics.evaluate("y", ["p", "q"], by="k", ci=0.9)
    table = fm.evaluate(Y, {"p": P, "q": np.array(Q)}, by={"k": K}, ci=0.9)
    pd.testing.assert_frame_equal(table, expected)
    assert pl.Series(Y).regmetrics.evaluate(P)["predicted"].to_list() == ["prediction"]


def test_mase_accepts_training_array():
    assert fm.metrics.mase(Y, P, train=[0, 5, 10]) == 0.5


def test_series_accessor_keeps_index():
    actual = pd.Series(Y, index=list("wxyz"))
    assert actual.regmetrics.error(Q).to_dict() == {"w": 0, "x": 0, "y": 0, "z": 8}
    assert actual.regmetrics.worst_rows(Q, n=1).index.tolist() == ["z"]


def test_series_compare_accepts_baseline_as_values_or_model_name():
    accessor = pd.Series(Y).regmetrics
    expected = pd.DataFrame(DATA).regmetrics.compare("y", "p", baseline="q", metrics="mae")
    assert accessor.compare({"p": P}, baseline=Q, metrics="mae").equals(expected)
    assert accessor.compare({"p": P, "q": Q}, baseline="q", metrics="mae").equals(expected)


def test_metric_pairs_values_by_position():
    frame = pd.DataFrame(DATA, index=[2, 0, 3, 1])
    assert frame.regmetrics.mae("y", P) == 2.5
    assert mae(frame["y"], P) == 2.5
    assert frame.set_axis([7, 8, 9, 10]).regmetrics.mae("y", pd.Series(P)) == 2.5


def test_metric_rejects_series_with_permuted_index():
    frame = pd.DataFrame(DATA, index=[2, 0, 3, 1])
    permuted = pd.Series(P)
    for call in (
        lambda: frame.regmetrics.mae("y", permuted),
        lambda: frame.regmetrics.mae("y", "p", weight=permuted),
        lambda: frame.regmetrics.mae("y", "p", by=permuted),
        lambda: pl.DataFrame(DATA).regmetrics.mae(frame["y"], permuted),
        lambda: frame["y"].regmetrics.mae(permuted),
        lambda: mae(Y, frame["p"], weight=permuted),
        lambda: mae(Y, frame["p"], by=permuted),
        lambda: fm.evaluate(Y, {"a": frame["p"], "b": permuted}),
    ):
        with pytest.raises(ValueError, match="in another order"):
            call()


def test_groupby_aligns_values_with_rows_sorted_by_grouper():
    frame = pd.DataFrame(DATA).assign(t=pd.to_datetime(["2024-01-03", "2024-01-01"] * 2))
    grouped = frame.groupby(pd.Grouper(key="t", freq="2D"))
    assert grouped.regmetrics.mae("y", P).tolist() == [3, 2]
    assert grouped.regmetrics.mae("y", frame["p"]).tolist() == [3, 2]


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: mae(Y, P[:3]), "'predicted' has 3 values for 4 rows"),
        (lambda: mae(np.ones(4), np.ones(1)), "'predicted' has 1 values for 4 rows"),
        (lambda: mae(Y, P, weight=[1]), "'weight' has 1 values for 4 rows"),
        (lambda: mae("y", "p"), "actual takes values"),
        (lambda: mae(Y, P, by="k"), "by takes values"),
        (lambda: mae(y_true=Y, y_pred=P), "did you mean 'actual'"),
        (lambda: fm.metrics.mase(Y, P, train=Y, series=K), "train as values is one series"),
        (lambda: pd.DataFrame(DATA).regmetrics.mase("y", "p", scale=P), "name of a column"),
        (lambda: mae(Y, 3), "predicted takes values"),
        (lambda: mae(Y, K), "'predicted' holds text"),
        (lambda: mae(K, P), "'actual' holds"),
        (lambda: mae(Y), "predicted is missing"),
        (lambda: mae(np.ones((4, 2, 2)), P), "one dimension, or two"),
        (lambda: mae(Y, P, sample_weight=P), "did you mean 'weight'"),
        (lambda: mae(Y, P, ci=0.9), "use evaluate"),
        (lambda: within(Y, P), "option tolerance"),
        (lambda: pd.DataFrame(DATA).regmetrics.mae("y", pl.col("p")), "a Polars frame"),
        (lambda: pl.LazyFrame(DATA).regmetrics.mae("y", P), "collect it"),
    ],
)
def test_metric_rejects_invalid_values(call, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        call()


def test_metric_distinguishes_lists_of_names_from_values():
    frame = pd.DataFrame([[1, 2, 4], [1, 2, 4]])
    for names in ([1, 2], np.array([1, 2]), frame.columns[1:], range(1, 3), iter([1, 2])):
        assert frame.regmetrics.mae(0, names).to_dict() == {1: 1, 2: 3}
    assert frame.regmetrics.mae(0, [1.0, 2.0]) == 0.5
    assert pd.DataFrame(DATA).regmetrics.mae("y", np.array(["p", "q"])).tolist() == [2.5, 2]


SHADOWING_MODELS = {"y": P, "p": "q", "q": "p", "k": Q}


@for_eager_frames
def test_evaluate_does_not_shadow_column_with_model_name(frame_class):
    accessor = frame_class(DATA).regmetrics
    options = {"metrics": "mae", "by": "k", "weight": "q"}
    table = to_column_lists(accessor.evaluate("y", SHADOWING_MODELS, **options))
    expected = to_column_lists(accessor.evaluate("y", ["p", "q"], **options))
    assert table["predicted"] == list(SHADOWING_MODELS) * 2
    assert table["mae"] == [expected["mae"][index] for index in (0, 1, 0, 1, 2, 3, 2, 3)]
    totals = to_column_lists(accessor.evaluate("y", {"p": Q, "k": P}, metrics="mae", sum_to="k"))
    assert (totals["predicted"], totals["mae"]) == (["p", "k"], [4, 5])


@pytest.mark.slow
@for_eager_frames
def test_report_does_not_shadow_column_with_model_name(frame_class):
    accessor = frame_class(DATA).regmetrics
    report = accessor.report(Y, SHADOWING_MODELS, metrics="mae", segments="k", ci=0.9, row_ids="k")
    assert to_column_lists(report.table)["predicted"][:4] == list(SHADOWING_MODELS)
    assert "<table" in report.html


@for_eager_frames
@pytest.mark.parametrize(
    ("predicted", "baseline", "model_name", "difference"),
    [
        ({"p": Q}, "p", "p", -0.5),  # with one model, the name is the frame's column
        ({"new": P, "q": Y}, "q", "new", 2.5),  # with several, it is one of the models
        ("q", P, "q", -0.5),
    ],
)
def test_compare_resolves_baseline(frame_class, predicted, baseline, model_name, difference):
    accessor = frame_class(DATA).regmetrics
    table = to_column_lists(accessor.compare("y", predicted, baseline=baseline, metrics="mae"))
    assert (table["predicted"], table["difference"]) == ([model_name], [difference])


def test_definition_pickles_by_name():
    assert pickle.loads(pickle.dumps(a20)) is a20


@for_polars_frames
def test_accessor_accepts_polars_expressions_and_selectors(frame_class):
    accessor = frame_class(DATA).regmetrics
    actual = pl.col("y")
    models = {"naive": actual.shift(1), "flat": actual.mean(), "five": pl.lit(5), "old": "p"}
    weight = pl.col("k") == "a"
    table = to_column_lists(accessor.evaluate(actual, models, metrics="mae", weight=weight))
    assert (table["predicted"], table["mae"]) == (list(models), [10, 10, 25, 3])
    selector = cs.numeric() - cs.by_name("y")
    assert to_column_lists(accessor.mae("y", selector)) == {"p": [2.5], "q": [2]}
    assert to_column_lists(accessor.mae(actual * 2, pl.col("p", "q") * 2)) == {"p": [5], "q": [4]}
    assert to_column_lists(accessor.mae("y", actual + 1, by="y")) == {"y": Y, "mae": [1] * 4}


@for_polars_frames
def test_mase_applies_actual_expression_to_training_data(frame_class):
    accessor = frame_class(DATA).regmetrics
    options = {"train": frame_class({"y": [0, 5, 10]}), "series": []}
    table = accessor.evaluate(pl.col("y") * 2, pl.col("p") * 2, metrics="mase", **options)
    assert to_column_lists(table)["mase"] == [0.5]
    with pytest.raises(TypeError, match="a name or an expression"):
        accessor.mase(pl.Series(Y), "p", **options)


def test_accessor_accepts_pandas_expressions():
    frame = pd.DataFrame(DATA, index=[5, 5, 1, 0])
    assert frame.regmetrics.mae(pd.col("y") * 2, pd.col("p") * 2, weight=pd.col("k") == "a") == 6
    assert frame.groupby("k").regmetrics.bias("y", pd.col("y") + 1).tolist() == [1, 1]


def test_regmetrics_accepts_arrow_table():
    table = fm.regmetrics(pa.table(DATA)).mae("y", "p", by="k")
    assert to_column_lists(table) == {"k": ["a", "b"], "mae": [3, 2]}


def test_metric_accepts_same_key_in_by_and_sum_to():
    keys = np.array([1, 1, 2, 2])
    times = np.array([1, 1, 1, 2])
    scores = mae([1, 2, 3, 4], [2, 1, 3, 6], by={"k": keys}, sum_to={"k": keys.copy(), "t": times})
    assert scores.to_dict() == {1: 0, 2: 1}


def test_series_metric_accepts_array_of_output_weights():
    actual = pd.Series([1.0, 2.0, 3.0])
    models = {"a": [2.0, 3.0, 4.0], "b": [4.0, 5.0, 6.0]}
    assert actual.regmetrics.mae(models, multi_output=np.array([3, 1])) == 1.5
