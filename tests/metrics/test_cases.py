"""Small inputs with known values. Most reproduce a bug of another library."""

import json
import math
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

import frame_metrics as fm
from tests.interfaces import assert_close

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())
DTYPES = {"uint8": pl.UInt8, "int32": pl.Int32, "float32": pl.Float32}
INF = math.inf


def create_column(name, values, dtype):
    if name not in ("y", "p"):
        return pl.Series(name, values)
    if dtype == "decimal":
        return pl.Series(name, [Decimal(str(value)) for value in values], pl.Decimal(10, 2))
    numbers = [None if value is None else float(value) for value in values]
    return pl.Series(name, numbers, pl.Float64).cast(DTYPES.get(dtype, pl.Float64))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['metric']}: {case['description']}")
def test_metric_returns_the_known_value(interface, case):
    data = pl.DataFrame(
        create_column(name, values, case.get("dtype")) for name, values in case["columns"].items()
    )
    options = dict(case.get("options", {}))
    call_options = {
        name: options.pop(name) for name in ("by", "weight", "order_by") if name in options
    }
    metric = getattr(fm.metrics, case["metric"])(**options)
    expected = case["expected"] if isinstance(case["expected"], list) else [case["expected"]]
    assert_close(interface.compute_values(data, metric, **call_options), expected)


@pytest.mark.parametrize(
    ("y", "p", "expected"),
    [
        ([1, 2], [INF, 2], {"mae": INF, "rmse": INF, "r2": -INF, "log_cosh": INF, "linex": INF}),
        ([1, 2], [INF, 2], {"pseudo_huber": INF, "max_error": INF, "medae": INF, "pearson": None}),
        ([INF, 2], [INF, 2], {"a20": 0.5, "mae": None, "medae": None, "max_error": None}),
        ([1, INF, 3], [1, 2, 3], {"r2": None, "rae": None, "within_absolute(tolerance=1)": 2 / 3}),
        ([0, 0], [INF, -1], {"residual_quantile(quantile=0.5)": -INF}),
        ([0, 0], [INF, -INF], {"residual_quantile(quantile=0.5)": None, "bias": None}),
        ([-0.0, 1], [1, 1], {"mpe": INF, "mdape": INF, "within_factor": 0.5}),
        ([0, 2], [0, 2], {"poisson_deviance": 0, "tweedie_deviance(power=1.5)": 0, "mpe": 0}),
        ([1, 2], [0, 2], {"poisson_deviance": INF, "gamma_deviance": None, "rmsle": 0.49012907173}),
        ([-1, 2], [1, 2], {"poisson_deviance": None, "poisson_log_loss": None, "msle": None}),
        ([0.1] * 3, [0.1] * 3, {"willmott_d": None, "ccc": None, "d2_tweedie(power=1)": None}),
        ([1, 2, 4], [0.1] * 3, {"pearson": None, "spearman": None, "normalized_gini": 0}),
        ([0, 0], [1000, -1000], {"log_cosh": 1000 - math.log(2)}),
        ([0], [1e-7], {"log_cosh": 5e-15, "pseudo_huber": 5e-15, "msle": 9.999999e-15}),
        ([1.0, 100.3], [1.1, 100.2], {"within_absolute(tolerance=0.1)": 1}),
        ([0.3, 0.6, 1], [0.9, 0.2, -1], {"within_factor(factor=3)": 2 / 3}),
        ([1, 2], [2, 3], {"iic": None, "rpd": math.sqrt(0.5)}),
    ],
)
def test_evaluate_handles_infinities_zeros_and_domain_limits(interface, y, p, expected):
    table = interface.evaluate(
        pl.DataFrame({"y": y, "p": p}, strict=False).cast(float), list(expected)
    )
    for name, value in expected.items():
        assert_close(table[name], [value], atol=0 if value else 1e-15, message=name)


def test_evaluate_raises_or_is_undefined_for_a_negative_weight(interface):
    data = {"y": [1, 2, 3], "p": [2, 2, 5], "w": [1, -1, 1], "k": [0, 0, 1]}
    if interface.raises_for_invalid_rows:
        with pytest.raises(ValueError, match=r"1 .*'w'.*negative"):
            interface.compute_values(data, "mae", weight="w")
    else:
        assert interface.compute_values(data, "mae", weight="w", by="k") == [None, 2]


def test_evaluate_raises_or_is_undefined_for_a_missing_value_with_missing_raise(interface):
    data = {"y": [1, 2, 3], "p": [2, None, 5], "k": [0, 0, 1]}
    if interface.raises_for_invalid_rows:
        with pytest.raises(ValueError, match=r"1 .*missing value.*'y' or 'p'"):
            interface.compute_values(data, "mae", missing="raise")
    else:
        assert interface.compute_values(data, "mae", missing="raise", by="k") == [None, 2]


def test_evaluate_counts_scored_and_missing_rows(any_frame):
    data = {
        "y": [1, 2, None, 4, 5],
        "p": [1, 3, 3, 4, 6],
        "w": [1, 0, 1, None, 0],
        "k": list("aaaab"),
    }
    table = any_frame.evaluate(data, "mae", weight="w", by="k")
    assert table == {
        "k": ["a", "b"],
        "predicted": ["p", "p"],
        "n": [1, 0],
        "n_missing": [2, 0],
        "mae": [0, None],
    }


def test_evaluate_drops_a_missing_option_column_only_for_its_metric(any_frame):
    data = {"y": [1, 2, 3], "p": [2, 4, 9], "old": [3, 4, None]}
    table = any_frame.evaluate(data, {"mae": "mae", "relative": "relative_mae(baseline='old')"})
    assert (table["mae"], table["relative"], table["n_missing"]) == ([3], [0.75], [1])


def test_r2_stays_precise_with_an_outlier_of_negligible_weight(interface):
    data = {"y": [1e9, 1, 2, 3, 1e9], "p": [1e9, 1, 2, 4, 1e9], "w": [1e-30, 1, 1, 1, 1e-30]}
    assert_close(interface.compute_values(data, "r2", weight="w"), [0.5])
    assert_close(interface.compute_values(data | {"k": [0] * 5}, "r2", weight="w", by="k"), [0.5])
