"""The alias tables, checked against the installed libraries and against published formulas."""

import inspect
import re
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from scipy import stats

from frame_metrics.metrics.aliases import load_alias_tables
from frame_metrics.metrics.registry import Metric, resolve_metric
from tests.catalogue import create_sample_frame
from tests.interfaces import REFERENCE, assert_close

DATA = create_sample_frame(0).with_columns(
    y=pl.col("y") + pl.col("t") / 1e4, p=pl.col("p") + pl.col("t") / 1e5
)
Y, P, W = (DATA[name].to_numpy() for name in "ypw")


class Equivalent(NamedTuple):
    """Another library's value is `metric` times `factor`, plus `offset`."""

    metric: Metric
    factor: float
    offset: float


def load_equivalents(source):
    """Map each of the source's names to its `Equivalent`, or to None if there is no metric."""
    equivalents = {}
    for alias in load_alias_tables()[source].rows:
        equivalent = None
        if match := re.fullmatch(r"`(.*)`(?: × (\S+))?(?: \+ (\S+))?", alias.equivalent):
            specification, factor, offset = match.groups()
            metric = resolve_metric(specification)
            equivalent = Equivalent(metric, float(factor or 1), float(offset or 0))
        equivalents |= dict.fromkeys(alias.names, equivalent)
    return equivalents


def select_accepted_options(function, **options):
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


def assert_equivalent(name, equivalent, expected, interface=REFERENCE, data=DATA, **options):
    values = np.array(interface.compute_values(data, equivalent.metric, **options))
    assert_close(values * equivalent.factor + equivalent.offset, expected, message=name)


@pytest.mark.slow
@pytest.mark.parametrize("weight", [None, "w"])
def test_alias_table_matches_scikit_learn(in_memory, weight):
    module = pytest.importorskip("sklearn.metrics._regression")
    equivalents = load_equivalents("scikit-learn")
    assert set(equivalents) == set(module.__all__)
    for name, equivalent in equivalents.items():
        function = getattr(module, name)
        options = select_accepted_options(
            function, alpha=0.8, power=1.5, sample_weight=W if weight else None
        )
        assert_equivalent(name, equivalent, [function(Y, P, **options)], in_memory, weight=weight)


def test_alias_table_matches_permetrics():
    metric_class = pytest.importorskip("permetrics").RegressionMetric
    equivalents = load_equivalents("permetrics")
    functions = {
        member
        for name, member in vars(metric_class).items()
        if inspect.isfunction(member) and name[0].isupper()
    }
    assert {getattr(metric_class, name) for name in equivalents} == functions
    for name, equivalent in equivalents.items():
        if equivalent is not None:
            function = getattr(metric_class(Y, P), name)
            options = select_accepted_options(function, X_shape=(len(Y), 2))
            assert_equivalent(name, equivalent, [function(**options)])


@pytest.mark.slow
def test_alias_table_matches_utilsforecast():
    losses = pytest.importorskip("utilsforecast.losses")
    equivalents = load_equivalents("utilsforecast")
    assert set(equivalents) == {
        name
        for name, member in vars(losses).items()
        if getattr(member, "__module__", "") == losses.__name__ and not name.startswith("_")
    }
    frame = DATA.rename({"k": "unique_id", "t": "ds"}).with_columns(
        **{"p-lo-80": "lo", "p-hi-80": "hi"}
    )
    train = create_sample_frame(1).select("y", unique_id="k", ds=pl.col("t") - 1000).sort("ds")
    peer_options = {
        "seasonality": 2,
        "train_df": train,
        "baseline": "q",
        "q": 0.8,
        "level": 80,
        "quantiles": np.array([0.1, 0.9]),
        "power": 1.5,
    }
    call_options = {"by": "unique_id", "order_by": "ds", "train": train, "step": "row"}
    for name, equivalent in equivalents.items():
        function = getattr(losses, name)
        options = select_accepted_options(function, **peer_options)
        if "quantiles" in options:
            models = {"p": ["lo", "hi"]}
        elif "q" in options or name == "calibration":
            models = {"p": "p"}
        else:
            models = ["p"]
        expected = function(frame, models, **options).sort("unique_id")["p"]
        assert_equivalent(name, equivalent, expected, data=frame, **call_options)


def test_alias_table_matches_polars_ds():
    module = pytest.importorskip("polars_ds.exprs.metrics")
    equivalents = load_equivalents("polars-ds")
    non_regression = re.compile("log_loss|roc|tpr|binary|cat_|confusion|mcc|dcg")
    assert set(equivalents) == {name for name in module.__all__ if not non_regression.search(name)}
    for name, equivalent in equivalents.items():
        if equivalent is not None:
            function = getattr(module, name)
            options = select_accepted_options(function, p=2, delta=1, train="y", freq=1)
            assert_equivalent(name, equivalent, DATA.select(function("y", "p", **options)).row(0))


def test_alias_table_has_a_metric_for_every_yardstick_name():
    equivalents = load_equivalents("yardstick")
    assert all(equivalent is not None for equivalent in equivalents.values())
    assert len(equivalents) == 19


def test_alias_table_matches_the_formulas_in_papers():
    e = P - Y
    ratio = P / Y
    rmse = np.sqrt(np.mean(e**2))
    median_ratio = np.median(ratio)
    expected = {
        "MBE ME": e.mean(),
        "RMSD RMSEP": rmse,
        "WAPE": abs(e).sum() / Y.sum(),
        "VAF": 100 * (1 - e.var() / Y.var()),
        "SI": rmse / Y.mean(),
        "CV(RMSE) RRMSE": 100 * rmse / Y.mean(),
        "NMBE": 100 * (Y - P).mean() / Y.mean(),
        "PBIAS": 100 * e.sum() / Y.sum(),
        "RSR": rmse / Y.std(),
        "IOA IA": 1 - np.sum(e**2) / np.sum((abs(P - Y.mean()) + abs(Y - Y.mean())) ** 2),
        "FAC2": np.mean((ratio >= 0.5) & (ratio <= 2)),
        "a20-index": np.mean(abs(ratio - 1) <= 0.2),
        "PPE10": 100 * np.mean(abs(ratio - 1) <= 0.1),
        "PPE20": 100 * np.mean(abs(ratio - 1) <= 0.2),
        "COD": 100 * abs(ratio - median_ratio).mean() / median_ratio,
        "A/E": Y.sum() / P.sum(),
    }
    values = {name: value for names, value in expected.items() for name in names.split()}
    assert values.keys() == load_equivalents("papers").keys()
    for name, equivalent in load_equivalents("papers").items():
        assert_equivalent(name, equivalent, [values[name]])


def test_metric_without_a_peer_matches_its_formula():
    tied = create_sample_frame(0)
    y, p, lo, hi = (tied[name].to_numpy() for name in ("y", "p", "lo", "hi"))
    e = p - y
    ratio = p / y
    median_ratio = np.median(ratio)
    interval_score = hi - lo + 10 * (np.maximum(lo - y, 0) + np.maximum(y - hi, 0))
    kge_components = [stats.pearsonr(y, p)[0], p.mean() / y.mean(), p.std() / y.std()]
    expected = {
        "spearman": stats.spearmanr(y, p)[0],
        "kge": 1 - np.linalg.norm(np.subtract(kge_components, 1)),
        "rpiq": stats.iqr(y) / np.sqrt(np.mean(e**2)),
        "mdape": np.median(abs(e / y)),
        "rmspe": np.sqrt(np.mean((e / y) ** 2)),
        "poisson_log_loss": -stats.gamma.logpdf(p, y + 1).mean(),
        "theil_u2": np.linalg.norm(e[1:] / y[:-1]) / np.linalg.norm(np.diff(y) / y[:-1]),
        "periods_in_stock": e.cumsum().sum(),
        "scaled_periods_in_stock": e.cumsum().sum() / y.mean(),
        "interval_width(lower='lo', upper='hi')": np.mean(hi - lo),
        "scaled_winkler(lower='lo', upper='hi', level=0.8)": interval_score.mean()
        / abs(np.diff(y)).mean(),
        "crps(columns=['p'], quantiles=[0.5])": abs(e).mean(),
        "median_ratio": median_ratio,
        "dispersion": abs(ratio - median_ratio).mean() / median_ratio,
        "prd": ratio.mean() / (p.sum() / y.sum()),
        "prb": stats.linregress(
            np.log2((p / median_ratio + y) / 2), ratio / median_ratio - 1
        ).slope,
    }
    for name, value in expected.items():
        assert_close(REFERENCE.compute_values(tied, name), [value], message=name)
