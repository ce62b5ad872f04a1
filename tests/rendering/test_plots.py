"""Each plot draws the values that scoring computes."""

import io
from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from matplotlib.collections import QuadMesh
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import frame_metrics as fm
from tests.catalogue import create_sample_frame
from tests.interfaces import assert_close
from tests.report.helpers import create_dated_frame


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.mark.slow
def test_parity_draws_a_panel_per_segment_and_model(backend_interface):
    data = create_sample_frame(0, 200).with_columns(split=pl.format("s{}", pl.col("t") // 150))
    plot = backend_interface.create_accessor(data).plot
    panels = plot.parity("y", ["p", "q"], by="split", metrics="a20")
    assert [panel.get_title() for panel in panels] == ["p, s0", "q, s0", "p, s1", "q, s1"]
    last_rows = data.filter(split="s1")
    assert_close(np.sort(panels[3].collections[0].get_offsets()[:, 1]), last_rows["q"].sort())
    a20 = last_rows.regmetrics.a20("y", "q")
    assert panels[3].texts[-1].get_text() == f"A20 = {a20:.1%}\nn = 50"
    limits = {panel.get_xlim() for panel in panels} | {panel.get_ylim() for panel in panels}
    assert len(limits) == 1


@pytest.fixture
def skewed_plot():
    actual = np.random.default_rng(0).lognormal(0, 2, 6000)
    columns = {"y": actual, "p": 2 * actual, "zeros": actual * (actual > 1), "uniform": range(6000)}
    return pd.DataFrame(columns).regmetrics.plot


def test_parity_draws_a_density_for_many_rows(skewed_plot):
    ax = skewed_plot.parity("y", "p", tolerance=0.1)
    [density] = ax.collections
    assert isinstance(density, QuadMesh)
    assert density.get_array().sum() == 6000
    assert_close(ax.lines[-1].get_ydata(), 1.1 * ax.lines[-1].get_xdata())


@pytest.mark.parametrize(
    ("actual", "predicted", "log", "expected"),
    [
        ("y", "p", None, "log"),
        ("zeros", "p", None, "symlog"),
        ("uniform", "uniform", None, "linear"),
        ("y", "p", False, "linear"),
    ],
)
def test_parity_selects_the_scale(skewed_plot, actual, predicted, log, expected):
    assert skewed_plot.parity(actual, predicted, log=log).get_xscale() == expected


def test_parity_draws_all_models_on_a_single_ax():
    ax = Figure().subplots()
    assert create_sample_frame(0, 50).regmetrics.plot.parity("y", ["p", "q"], ax=ax) is ax
    assert len(ax.collections) == 2
    with pytest.raises(ValueError, match="1 Axes for 4 panels"):
        create_sample_frame(0, 50, 4).regmetrics.plot.parity("y", "p", by="k", ax=ax)


def test_tolerance_curve_passes_through_a20(in_memory):
    data = create_dated_frame()
    curve = in_memory.create_accessor(data).plot.tolerance("y", "p", weight="w").lines[0]
    assert curve.get_ydata()[20] == pytest.approx(data.regmetrics.a20("y", "p", weight="w"))


def test_calibration_is_weighted(backend_interface):
    data = {"y": [0.0, 4, 10, 20], "p": [1.0, 2, 11, 12], "w": [3.0, 1, 1, 1]}
    ax = backend_interface.create_accessor(data).plot.calibration("y", "p", bins=[5], weight="w")
    points = ax.collections[-1]
    assert points.get_offsets().tolist() == [[1.25, 1], [11.5, 15]]
    assert points.get_sizes()[0] == 2 * points.get_sizes()[1]


def test_by_bins_a_feature_and_draws_intervals():
    data = create_sample_frame(0, 600)
    ax = data.regmetrics.plot.by("y", "p", by="q")
    expected = data.regmetrics.evaluate("y", "p", metrics="mae", by=fm.bins("q", 10), ci=0.95)
    assert_close(ax.lines[0].get_ydata(), expected["mae"])
    upper_bounds = [segment[1, 1] for segment in ax.collections[0].get_segments()]
    assert_close(upper_bounds, expected["mae_high"])
    assert ax.get_xticklabels()[-1].get_text().startswith("over ")


def test_by_accepts_an_expression_and_a_metric_without_intervals():
    data = create_sample_frame(0, 100)
    key = pl.col("t") > 50
    ax = data.regmetrics.plot.by("y", "p", by=key, metric="max_error")
    assert_close(ax.lines[0].get_ydata(), data.regmetrics.max_error("y", "p", by=key)["max_error"])


def test_taylor_distances_are_the_relative_std_and_centered_rmse():
    data = create_sample_frame(0, 300).with_columns(q=-pl.col("q"))
    ax = data.regmetrics.plot.taylor("y", ["p", "q"])
    actual_std = data["y"].std()
    for line, model in zip(ax.lines[-2:], "pq", strict=True):
        [[x, y]] = line.get_xydata()
        assert np.hypot(x, y) == pytest.approx(data[model].std() / actual_std)
        assert np.hypot(x - 1, y) == pytest.approx((data[model] - data["y"]).std() / actual_std)
    assert ax.get_xlim()[0] < x < 0


def test_forecast_sums_shared_rows_and_continues_past_the_actuals(backend_interface):
    data = {"t": [1, 1, 2, 2, 3], "y": [1.0, 2, 3, None, None], "p": [2.0, 2, 4, 100, 7]}
    actual, predicted = (
        backend_interface.create_accessor(data).plot.forecast("y", "p", time="t").lines
    )
    assert_close(actual.get_ydata(), [3, 3, np.nan])
    assert_close(predicted.get_ydata(), [4, 4, 7])


def test_trend_draws_the_score_of_each_period(in_memory):
    data = create_dated_frame()
    ax = in_memory.create_accessor(data).plot.trend("y", "q", time="date", every="1y", metric="mae")
    expected = data.regmetrics.mae("y", "q", by=pl.col("date").dt.year())["mae"][:2]
    assert_close(ax.lines[0].get_ydata(), expected)


@pytest.mark.parametrize(
    "to_time",
    [int, lambda day: pd.Timestamp(2026, 1, day), lambda day: f"2026-01-{day:02}"],
    ids=["integer", "datetime", "string"],
)
def test_trend_places_periods_to_scale(to_time):
    frame = pd.DataFrame({"y": 1, "p": 2, "t": [to_time(day) for day in (1, 2, 3, 4, 14)]})
    positions = frame.regmetrics.plot.trend("y", "p", time="t").lines[0].get_xdata()
    assert np.diff(positions).tolist() == [1, 1, 1, 10]


def test_residuals_of_several_models_do_not_overlap():
    models = {f"m{offset}": pl.col("p") + offset for offset in range(6)}
    data = create_sample_frame(0, 500).with_columns(**models)
    histograms = [
        patch.get_data() for patch in data.regmetrics.plot.residuals("y", [*models]).patches
    ]
    assert all(lower.values.max() < upper.baseline for upper, lower in pairwise(histograms))
    total_share = sum((histogram.values - histogram.baseline).sum() for histogram in histograms)
    assert total_share == pytest.approx(6 * 0.99, abs=0.01)


def test_plots_reuse_the_color_of_a_model():
    plot = create_sample_frame(0, 50).rename({"p": "color 1", "q": "color 2"}).regmetrics.plot
    first, _, second, _ = (line.get_color() for line in plot.qq("y", ["color 1", "color 2"]).lines)
    assert first != second
    assert to_hex(plot.residuals("y", "color 2").patches[0].get_facecolor()) == second.lower()


@pytest.mark.slow
@pytest.mark.parametrize(
    "actual", [[], [1.0], [0.0] * 30, [np.nan] * 3, [np.inf, -1, 2], [1e100, 1, 1e-100] * 10]
)
def test_plots_render_degenerate_data_and_markup_in_names(actual):
    model = "_$\\bad{$"
    plot = pd.DataFrame({"y": actual, model: actual[::-1], "t": 1}, dtype=float).regmetrics.plot
    required_options = {"by": {"by": "t"}, "trend": {"time": "t"}, "forecast": {"time": "t"}}
    other_methods = ["parity", "tolerance", "residuals", "qq", "calibration", "taylor"]
    for method in [*other_methods, *required_options]:
        ax = Figure().subplots()
        assert getattr(plot, method)("y", model, ax=ax, **required_options.get(method, {})) is ax
        ax.figure.savefig(io.BytesIO(), format="svg")
