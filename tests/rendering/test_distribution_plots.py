"""The plots of probabilistic forecasts, by the numbers that they draw."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

from tests.evaluation.test_distributions import GRID, LEVELS, LONG, QUANTILES, WIDE
from tests.interfaces import assert_close

OPTIONS = {"model": "model", **QUANTILES}


@pytest.fixture
def ax():
    return Figure().subplots()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_pit_draws_the_density_between_quantiles(backend_interface, ax):
    backend_interface.create_accessor(LONG).plot.pit("y", "value", ax=ax, **OPTIONS)
    actual = WIDE[:24]["y"].to_numpy()[:, None]
    quantiles = WIDE[:24].select(GRID["columns"]).to_numpy()
    fractions = np.mean([actual < quantiles, actual <= quantiles], axis=(0, 1))
    densities, edges, _ = ax.patches[0].get_data()
    assert list(edges) == [0, *LEVELS, 1]
    assert_close(densities * np.diff(edges), np.diff([0, *fractions, 1]))


@pytest.mark.parametrize("form", ["normal", "samples"])
def test_pit_is_flat_only_for_calibrated_forecasts(ax, form):
    generator = np.random.default_rng(0)
    frame = pl.DataFrame({"y": generator.normal(size=5000)})
    if form == "normal":
        frame = frame.with_columns(a=0, b=0, **{"a sd": 1, "b sd": 0.5})
        frame.regmetrics.plot.pit("y", ["a", "b"], std="{predicted} sd", ax=ax)
    else:
        samples = generator.normal(size=(5000, 200))
        frame.regmetrics.plot.pit("y", {"a": samples, "b": samples / 2}, ax=ax)
    calibrated, narrow = (patch.get_data().values for patch in ax.patches)
    assert_close(calibrated, np.ones(10), atol=0.15)
    assert min(narrow[0], narrow[-1]) > 2


def test_coverage_draws_the_coverage_metric(ax):
    WIDE.regmetrics.plot.coverage("y", "0.5", model="model", ax=ax, **GRID)
    metrics = ["coverage(level=0.5)", "coverage(level=0.9)"]
    expected = LONG.regmetrics.evaluate("y", "value", metrics=metrics, **OPTIONS)
    for line, coverages in zip(ax.lines[1:], expected.select(metrics).rows(), strict=True):
        assert list(line.get_xdata()) == [0.5, 0.9]
        assert_close(line.get_ydata(), coverages)


def test_wis_stacks_the_components_to_the_score(ax):
    LONG.regmetrics.plot.wis("y", "value", ax=ax, **OPTIONS)
    expected = LONG.regmetrics.evaluate("y", "value", metrics="wis", **OPTIONS).sort("wis")
    assert_close([bar.get_x() + bar.get_width() for bar in ax.containers[-1]], expected["wis"])
    assert [label.get_text() for label in ax.get_yticklabels()] == list(expected["predicted"])


def test_forecast_draws_bands_also_where_the_actual_is_unknown(ax):
    rows = LONG.filter(model="a", site="north").with_columns(y=pl.when(pl.col("day") < 6).then("y"))
    rows.regmetrics.plot.forecast("y", "value", time="day", level=0.9, ax=ax, **QUANTILES)
    [band] = ax.collections
    vertices = set(map(tuple, band.get_paths()[0].vertices))
    assert vertices == {row for name in ("0.05", "0.95") for row in WIDE[:8]["day", name].rows()}
    assert get_legend_labels(ax)[-1] == "90% interval"


def test_forecast_does_not_call_summed_bounds_an_interval(ax):
    LONG.regmetrics.plot.forecast("y", "value", time="day", ax=ax, **OPTIONS)
    assert get_legend_labels(ax)[-2:] == ["Sum of 50% bounds", "Sum of 90% bounds"]
    with pytest.raises(ValueError, match=r"level=0\.8 is not a central interval"):
        LONG.regmetrics.plot.forecast("y", "value", time="day", level=0.8, ax=ax, **OPTIONS)


def test_report_page_shows_the_plots_whatever_its_metrics(tmp_path):
    report = LONG.regmetrics.report("y", "value", metrics="mae", time="day", **OPTIONS)
    report.write(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    for title in ("PIT histogram", "Coverage", "Components of WIS", "Forecast intervals"):
        assert f"<b>{title}</b>" in page
