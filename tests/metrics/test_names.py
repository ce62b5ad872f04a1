"""Metric lookup: aliases from other libraries, families and the catalog."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.metrics.registry import resolve_metrics
from tests.catalogue import METRIC_OPTIONS

FRAME = pd.DataFrame({"y": [10, 20, 30, None], "p": [12, 22, 32, 5], "q": 9, "w": [1, 2, 3, 4]})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("MBE", "in permetrics and papers it means `bias`"),
        ("IOA", "`willmott_d`"),
        ("mean_absolute_error", "in scikit-learn it means `mae`"),
        ("CV(RMSE)", "`nrmse` × 100"),
        ("cv_rmse", "`nrmse` × 100"),
        ("COD", "in permetrics it means `r2`; in papers it means `dispersion` × 100"),
    ],
)
def test_alias_raises_an_error_that_names_the_equivalent(name, message):
    with pytest.raises(ValueError, match=message):
        FRAME.regmetrics.evaluate("y", "p", metrics=name)
    for accessor in (FRAME.regmetrics, pl.col("y").regmetrics):
        with pytest.raises(AttributeError, match=message):
            getattr(accessor, name)


def test_getattr_suggests_the_equivalent_or_closest_metric():
    with pytest.raises(ImportError, match="it means `r2`"):
        from frame_metrics.metrics import r2_score  # noqa: F401
    with pytest.raises(AttributeError, match="did you mean 'rmse'"):
        _ = fm.metrics.rsme
    with pytest.raises(AttributeError, match="did you mean 'smape'"):
        _ = FRAME.regmetrics.SMAPE


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda accessor: accessor.mae("y"), "^mae takes actual and predicted"),
        (lambda accessor: accessor.mae("y", "p", actual="y"), "^mae takes actual and predicted"),
        (lambda accessor: accessor.error("y"), "^error takes actual and predicted"),
        (
            lambda accessor: accessor.evaluate("y", "p", "q"),
            "^evaluate got 3 positional arguments.*pass options as keywords",
        ),
        (
            lambda accessor: accessor.weak_segments("y", "p"),
            r"^weak_segments\(\) missing .* 'features'",
        ),
        (lambda accessor: accessor.evaluate("y", "p", zzz=1), "known: 'actual', (?!.*self)"),
        (lambda accessor: accessor.mae("y", "p", ci=0.9), r'use evaluate\(..., metrics="mae", ci='),
    ],
)
def test_accessor_errors_use_public_method_and_parameter_names(call, message):
    with pytest.raises(TypeError, match=message):
        call(FRAME.regmetrics)


def test_resolve_metrics_expands_families_to_members_without_required_options():
    result = FRAME.regmetrics.evaluate("y", "p", metrics="all").columns
    assert {name for name in result if name in METRIC_OPTIONS} == {
        name for name, required in METRIC_OPTIONS.items() if not required
    }
    mixed = resolve_metrics(["a20", "Tolerance", "within(tolerance=0.5)"])
    assert list(mixed) == ["a20", "a10", "a30", "within_factor", "within(tolerance=0.5)"]


def test_totals_family_returns_weighted_actual_and_expected_values():
    result = FRAME.regmetrics.evaluate("y", "p", metrics="totals", weight="w").iloc[0, 3:]
    assert result.to_dict() == {
        "mean_actual": 140 / 6,
        "mean_predicted": 152 / 6,
        "total_actual": 140,
        "total_predicted": 152,
        "actual_to_expected": 140 / 152,
        "total_weight": 6,
    }


def test_require_ranking_rejects_a_descriptive_metric():
    assert np.isnan(fm.metrics.mean_actual().to_loss(np.array([1.0, np.inf]))).all()
    for call in (
        lambda: FRAME.regmetrics.compare("y", "p", baseline="q", metrics="mean_predicted"),
        lambda: FRAME.regmetrics.weak_segments("y", "p", features="w", metric="total_actual"),
        lambda: fm.scorer("mean_predicted"),
    ):
        with pytest.raises(ValueError, match="no best value"):
            call()


def test_catalog_displays_without_truncation():
    table = fm.catalog()
    for text in (repr(table), table._repr_html_()):
        assert "…" not in text and "&hellip;" not in text
        assert all(name in text for name in table["name"])
    assert "…" in repr(pl.DataFrame({"x": range(99)}))
