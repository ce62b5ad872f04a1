"""Plots with many models, many categories and outliers."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("taylor", {}),
        ("qq", {}),
        ("by", {"by": "t", "ci": None}),
        ("trend", {"time": "t"}),
        ("forecast", {"time": "t"}),
    ],
)
def test_plots_give_20_models_distinct_colors_and_styles(method, options):
    actual = np.arange(1.0, 13)
    models = {f"style {index}": actual + index * (actual % 2) for index in range(20)}
    frame = pd.DataFrame({"y": actual, "t": np.arange(12) // 2, **models})
    ax = getattr(frame.regmetrics.plot, method)("y", [*models], ax=Figure().subplots(), **options)
    handles = ax.get_legend().legend_handles[-20:]
    assert len({to_hex(handle.get_color()) for handle in handles}) == 20
    assert len({(handle.get_marker(), handle.get_linestyle()) for handle in handles}) == 20


def get_categories(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


@pytest.mark.parametrize(
    ("metric", "sort", "expected"),
    [("mae", None, "cabd"), ("bias", None, "cabd"), ("a20", None, "cabd"), ("mae", False, "abcd")],
)
def test_by_sorts_categories_worst_first_and_undefined_last(metric, sort, expected):
    predicted = [10, 13, 10, 11, 5, 5, np.nan, np.nan]
    frame = pd.DataFrame({"y": 10.0, "p": predicted, "k": list("aabbccdd")})
    ax = frame.regmetrics.plot.by(
        "y", "p", by="k", metric=metric, sort=sort, ci=None, ax=Figure().subplots()
    )
    assert get_categories(ax) == list(expected)
    scores = getattr(frame.regmetrics, metric)("y", "p", by="k")[list(expected)]
    assert ax.lines[0].get_ydata() == pytest.approx(scores.to_numpy(), nan_ok=True)


def test_by_keeps_a_natural_order_unless_sort_is_true():
    plot = pd.DataFrame({"y": 0.0, "p": [1.0, 3, 2], "k": [1, 2, 10]}).regmetrics.plot
    for sort, expected in ((None, ["1", "2", "10"]), (True, ["2", "10", "1"])):
        ax = plot.by("y", "p", by="k", sort=sort, ci=None, ax=Figure().subplots())
        assert get_categories(ax) == expected


@pytest.mark.slow
def test_by_labels_80_categories_without_overlap():
    names = [f"store {index}" for index in range(80)]
    frame = pd.DataFrame({"y": 0.0, "p": -np.arange(80.0), "k": names})
    ax = frame.regmetrics.plot.by("y", "p", by="k", ci=None)
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    pyplot.close(ax.figure)
    assert get_categories(ax) == names[::-1]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.parametrize("method", ["residuals", "qq"])
def test_plots_mark_trimmed_outliers_at_their_edges(method):
    errors = np.random.default_rng(0).normal(size=5000)
    errors[:2] = [-7000, 7000]
    plot = pd.DataFrame({"y": 0.0, "p": errors}).regmetrics.plot
    ax = getattr(plot, method)("y", "p", ax=Figure().subplots())
    low, high = (text.get_text() for text in ax.texts)
    assert low.endswith(" -7k")
    assert high.endswith(" 7k")
    assert np.abs([*ax.get_xlim(), *ax.get_ylim()]).max() < 10
