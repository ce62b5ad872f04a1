"""The scores of whole distributions, against their definitions."""

import numpy as np
import polars as pl
import pytest
from scipy import integrate, special, stats

import frame_metrics as fm
from frame_metrics import formula
from frame_metrics.rendering.metric_text import format_metric_title
from tests.interfaces import assert_close

GRID = {"columns": ["hi", "lo", "p"], "quantiles": [0.9, 0.1, 0.5]}
QUANTILES = pl.DataFrame({"y": [0, 10, 5], "lo": [1, 2, 6], "p": [3, 4, 5], "hi": [4, 6, 7]})


def test_wis_is_the_sum_of_its_components_and_equals_crps(interface):
    names = ["wis", "crps", "wis_dispersion", "wis_overprediction", "wis_underprediction"]
    metrics = {name: getattr(fm.metrics, name)(**GRID) for name in [*names, "crossing_rate"]}
    table = interface.evaluate(QUANTILES, metrics)
    components = np.array([0.1 * (3 + 4 + 1), 1 + 1 + 3 / 2, 4 + 6 / 2]) / 1.5 / 3
    assert_close([table[name][0] for name in names], [*[components.sum()] * 2, *components])
    assert_close(table["crossing_rate"], [1 / 3])


def test_normal_cdf_matches_scipy():
    z = np.append(np.linspace(-45, 45, 9001), [-np.inf, np.inf])
    metric = fm.Metric.from_formula(formula.mean(formula.normal_cdf(formula.predicted)))
    frame = pl.DataFrame({"z": z}).with_row_index()
    table = frame.regmetrics.evaluate("z", "z", metrics={"cdf": metric}, by="index")
    assert_close(table["cdf"], special.ndtr(z), rtol=0, atol=1e-14)


def test_normal_scores_match_their_definitions(interface):
    data = {"y": [1.0, -4, 2, 2], "p": [0.5, 3, 5, 5], "sd": [2.0, 1.5, 0, -1.0], "k": [0, 1, 2, 3]}
    metrics = {"crps": "normal_crps(std=sd)", "log": "normal_log_score(std=sd)"}
    table = interface.evaluate(data, metrics, by="k")
    for index in range(2):
        actual = data["y"][index]
        mean = data["p"][index]
        std = data["sd"][index]
        below, _ = integrate.quad(lambda x: special.ndtr((x - mean) / std) ** 2, -50, actual)  # noqa: B023
        above, _ = integrate.quad(lambda x: special.ndtr((mean - x) / std) ** 2, actual, 50)  # noqa: B023
        assert table["crps"][index] == pytest.approx(below + above)
        assert table["log"][index] == pytest.approx(-stats.norm.logpdf(actual, mean, std))
    assert table["crps"][2:] == [3, None]
    assert table["log"][2:] == [None, None]


def test_labels_omit_the_list_of_columns():
    assert (
        QUANTILES.regmetrics.evaluate("y", "p", metrics=fm.metrics.wis(**GRID)).columns[-1] == "wis"
    )
    crps = fm.metrics.crps(**GRID)
    assert format_metric_title(crps.name, crps) == "CRPS (3 quantiles)"


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("interval_score", "winkler"),
        ("PICP", "coverage"),
        ("mpiw", "interval_width"),
        ("weighted_interval_score", "wis"),
    ],
)
def test_alias_leads_to_the_metric(alias, name):
    with pytest.raises(ValueError, match=f"it means `{name}"):
        QUANTILES.regmetrics.evaluate("y", "p", metrics=alias)
