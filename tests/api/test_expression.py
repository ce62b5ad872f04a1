"""The accessor of Polars expressions."""

import polars as pl
import polars.selectors as cs
import pytest

from tests.catalogue import create_sample_frame
from tests.interfaces import assert_close, to_column_lists

DATA = {"y": [10, 20, 30, 40], "p": [11, 22, 33, 44], "q": [10, 20, 30, 48], "k": list("baba")}


@pytest.mark.parametrize("context", ["rolling", "group_by_dynamic"])
def test_evaluate_matches_frame_accessor_in_window(context):
    frame = create_sample_frame(0, rows=40, missing_fraction=0.1).sort("t")
    metrics = ["a20", "r2", "medae", "rae", "mase", "spearman"]
    expressions = pl.col("y").regmetrics.evaluate(pl.col("p") * 1.1, metrics=metrics, weight="w")
    if context == "rolling":  # labelled by the last row of a window
        result = frame.rolling("t", period="10i").agg(expressions)
        label_offset = 9
    else:
        result = frame.group_by_dynamic("t", every="10i").agg(expressions)
        label_offset = 0
    for start in (10, 20):
        rows = frame[start : start + 10].with_columns(pl.col("p") * 1.1)
        expected = rows.regmetrics.evaluate("y", "p", metrics=metrics, weight="w")
        window = result.filter(t=start + label_offset)
        assert_close(window.select(metrics).row(0), expected.select(metrics).row(0))


def test_evaluate_builds_native_expressions():
    query = pl.LazyFrame(DATA).group_by("k").agg(pl.col("y").regmetrics.evaluate("p"))
    assert "python" not in query.explain().lower()


def test_metric_rejects_text_column():
    with pytest.raises(pl.exceptions.InvalidOperationError):
        pl.DataFrame({"y": ["1"], "p": [1]}).select(pl.col("y").regmetrics.mae("p"))


@pytest.mark.parametrize("frame_class", [pl.DataFrame, pl.LazyFrame])
def test_metric_appends_model_to_output_name(frame_class):
    frame = frame_class(DATA)
    accessor = pl.col("y").regmetrics
    selected = frame.select(accessor.mae(["p", "q"]), accessor.bias({"twice": pl.col("y") * 2}))
    assert to_column_lists(selected) == {"mae_p": [2.5], "mae_q": [2], "bias_twice": [25]}
    grouped = frame.group_by("k").agg(accessor.mae(["p", "q"])).sort("k")
    assert to_column_lists(grouped) == {"k": ["a", "b"], "mae_p": [3, 2], "mae_q": [4, 0]}


@pytest.mark.parametrize("frame_class", [pl.DataFrame, pl.LazyFrame])
@pytest.mark.parametrize(
    "selection", [cs.matches("^[pq]$"), pl.col("p", "q") * 1, ["p", cs.starts_with("q")]]
)
def test_evaluate_expands_selector_like_list_of_names(frame_class, selection):
    frame = frame_class(DATA)
    accessor = pl.col("y").regmetrics
    metrics = ["a20", "smape", "spearman"]
    for run in (frame.select, frame.group_by("k", maintain_order=True).agg):
        expected = to_column_lists(run(accessor.evaluate(["p", "q"], metrics=metrics)))
        assert to_column_lists(run(accessor.evaluate(selection, metrics=metrics))) == expected
    windowed = frame.select(accessor.mae(selection).over("k"))
    assert to_column_lists(windowed) == {"mae_p": [2, 3, 2, 3], "mae_q": [0, 4, 0, 4]}


def test_metric_rejects_selector_without_columns():
    with pytest.raises(pl.exceptions.PolarsError, match="at least 1 input"):
        pl.DataFrame(DATA).select(pl.col("y").regmetrics.mae(cs.starts_with("model")))
