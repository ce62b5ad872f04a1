"""Metric specifications, option validation and derived properties."""

import math
from typing import TYPE_CHECKING, Annotated, Literal

import pytest

import frame_metrics as fm
from frame_metrics import formula as f
from frame_metrics.errors import MAX_QUOTED_LENGTH, format_value
from frame_metrics.metrics import registry
from frame_metrics.metrics.registry import MAX_SPECIFICATION_LENGTH, resolve_metric
from frame_metrics.options import Name, Positive
from tests.catalogue import ALL_METRICS

if TYPE_CHECKING:
    from decimal import Decimal

    from frame_metrics.formula import Formula

MAX_MESSAGE_LENGTH = 500

type Cost = Positive
type DocumentedCost = Annotated[Cost, "per unit"]
type OptionalCost = Cost | None
type Side = Literal["low", "high"]
type Price = Decimal
type PriceColumn = Name


@pytest.fixture
def register_metric(monkeypatch):
    """The `fm.metric` decorator, with a temporary registry that adds no accessor methods."""
    monkeypatch.setattr(registry, "definitions", dict(registry.definitions))
    monkeypatch.setattr(registry, "registration_listeners", [])
    return fm.metric(direction="lower")


@pytest.mark.parametrize(
    "specification",
    [
        "x" * 10_000_000,
        "x" * MAX_SPECIFICATION_LENGTH,
        "mae(" + "(" * 50_000,
        "within(tolerance=" + "-" * 50_000 + "1)",
        "within(tolerance=" + "1+" * 40_000 + "1)",
        "within(tolerance=" + "9" * 50_000 + ")",
        "within(tolerance=0x" + "f" * 50_000 + ")",
        "within(tolerance='" + "x" * 50_000 + "')",
        "within(tolerance=[" + "1," * 40_000 + "])",
        "mape(zeros=" + "x" * 50_000 + ")",
        f"within(tolerance={10**400}+1j)",
        f"mase(season={10**30})",
        "within(tolerance=0.1, TOLERANCE=0.2)",
        "within(tolerance={1})",
        "within(**{'tolerance': 1})",
        "within(0.1)",
        "mae()()",
        "mae(\0)",
        "",
    ],
    ids=lambda specification: f"{specification[:24]!r}-{len(specification)}",
)
def test_resolve_metric_raises_short_value_error_for_invalid_specification(specification):
    with pytest.raises(ValueError, match=r"metric|tolerance|zeros|season") as raised:
        resolve_metric(specification)
    assert len(str(raised.value)) < MAX_MESSAGE_LENGTH


def test_resolve_metric_accepts_canonical_name_with_1000_columns():
    columns = [f"quantile_{index}" for index in range(1000)]
    levels = [(index + 0.5) / 1000 for index in range(1000)]
    metric = fm.metrics.crps(columns=columns, quantiles=levels)
    assert resolve_metric(metric.name) is metric


@pytest.mark.parametrize(
    "value",
    [10**400, -(10**400), 10**5000, math.inf, math.nan],
    ids=["large", "negative", "unprintable", "inf", "nan"],
)
def test_with_options_rejects_value_beyond_float_range(value):
    with pytest.raises(ValueError, match="tolerance") as raised:
        fm.metrics.within(tolerance=value)
    assert len(str(raised.value)) < MAX_MESSAGE_LENGTH


def test_with_options_rejects_unannotated_value_beyond_float_range(register_metric):
    @register_metric
    def scaled_error(*, cost=1):
        return f.mean(cost * f.error)

    with pytest.raises(ValueError, match="cost"):
        scaled_error(cost=10**400)


@pytest.mark.parametrize(
    "annotation", [Positive, Cost, DocumentedCost, OptionalCost, Positive | None, "Cost"], ids=str
)
def test_with_options_validates_through_type_aliases(register_metric, annotation):
    @register_metric
    def scaled_error(*, cost: annotation = 1):
        return f.mean(cost * f.error)

    assert scaled_error(cost=2).name == "scaled_error(cost=2)"
    with pytest.raises(ValueError, match="cost must be a number above 0"):
        scaled_error(cost=-1)


def test_with_options_validates_resolvable_options_beside_type_checking_imports(register_metric):
    @register_metric
    def priced_error(
        *,
        fee: Decimal = 0,
        tax: "Decimal | None" = None,  # noqa: UP037 (as under `from __future__ import annotations`)
        price: Price = 1,
        cost: Cost = 1,
        side: Side = "low",
        column: PriceColumn = "price",
    ) -> Formula:
        return f.mean(cost * f.error)

    assert priced_error(fee=1, tax=2, price=3).name == "priced_error(fee=1, tax=2, price=3)"
    assert priced_error.is_column_option("column")
    with pytest.raises(ValueError, match="cost"):
        priced_error(cost=0)
    with pytest.raises(ValueError, match="side"):
        priced_error(side="middle")


def test_metric_family_is_independent_of_module_name(register_metric):
    def relocated_error():
        return f.mean(f.error)

    relocated_error.__module__ = "frame_metrics.metrics.probabilistic"
    definition = register_metric(relocated_error)
    assert (definition.family, definition().scores_quantiles) == ("custom", False)


def test_is_total_selects_the_built_in_sums():
    assert {name for name, metric in ALL_METRICS.items() if metric.is_total} == {
        "sse", "sae", "total_bias", "cross_entropy", "kl_divergence", "js_divergence",
        "periods_in_stock", "scaled_periods_in_stock", "scaled_sae",
        "total_actual", "total_predicted", "total_weight",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (f.sqrt(f.total(f.error**2)), True),
        (f.mean(f.error) * f.count(), True),
        (f.total(abs(f.error)) ** 3 / f.count() ** 3, False),
        (f.total(abs(f.error) / f.total(f.actual)), False),
        (f.log(f.total(f.actual)) - f.log(f.total(f.predicted)), False),
    ],
    ids=["norm", "mean_times_count", "ratio_of_powers", "nested_total", "log_ratio"],
)
def test_is_total_follows_the_arithmetic_of_a_custom_formula(formula, expected):
    assert fm.Metric.from_formula(formula).is_total is expected


@pytest.mark.parametrize(
    "value",
    ["x" * 10_000, b"x" * 10_000, [["x" * 1000] * 100] * 100, 10**5000],
    ids=["str", "bytes", "nested", "int"],
)
def test_format_value_bounds_the_length(value):
    assert len(format_value(value)) <= MAX_QUOTED_LENGTH
