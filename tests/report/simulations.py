"""Simulated sales for the tests and the benchmark of a report's summary."""

from typing import NamedTuple

import numpy as np
import polars as pl

import frame_metrics  # noqa: F401  (registers the accessor)
from frame_metrics.report.focus import ReportFocus
from frame_metrics.report.outliers import BadSegment
from frame_metrics.report.summary import Change, summarize_report
from frame_metrics.report.trend import Trend

FIRST_DAY = np.datetime64("2026-06-01")
DAY = np.timedelta64(1, "D")


class Scenario(NamedTuple):
    """Stores with the same error distribution, which does not change over the days."""

    metric: str = "wmape"
    store_count: int = 12
    day_count: int = 28
    rows_per_day: int = 10
    noise: str = "lognormal"
    autocorrelation: float = 0  # of a daily factor on the size of each store's errors
    weekend_factor: float = 1  # on the size of the errors


SCENARIOS = {
    "12 stores, 10 rows a day": Scenario(),
    "400 stores, 1 row a day": Scenario(store_count=400, rows_per_day=1),
    "3 stores, 12 days": Scenario(store_count=3, day_count=12, rows_per_day=30),
    "A20": Scenario(metric="a20", rows_per_day=30),
    "Relative bias": Scenario(metric="pbias"),
    "RMSE, Student's t errors": Scenario(metric="rmse", noise="student"),
    "MAE, Poisson counts": Scenario(metric="mae", noise="poisson", store_count=50, rows_per_day=5),
    "Autocorrelation 0.5": Scenario(autocorrelation=0.5, day_count=56),
    "Errors double at weekends": Scenario(weekend_factor=2),
}


def simulate_sales(scenario: Scenario, rng: np.random.Generator) -> pl.DataFrame:
    shape = scenario.day_count, scenario.store_count, scenario.rows_per_day
    day, store, _ = np.indices(shape).reshape(3, -1)
    predicted = rng.lognormal(3, 0.3, len(day))
    log_scales = np.zeros(shape[:2])
    if scenario.autocorrelation:
        log_scales = rng.normal(0, 0.15, shape[:2])
        for index in range(1, scenario.day_count):
            log_scales[index] += scenario.autocorrelation * log_scales[index - 1]
    scale = (
        0.15 * np.exp(log_scales[day, store]) * np.where(day % 7 > 4, scenario.weekend_factor, 1)
    )
    if scenario.noise == "poisson":
        predicted /= 10
        actual = rng.poisson(predicted).astype(float)
    elif scenario.noise == "student":
        actual = predicted * (1 + scale * rng.standard_t(4, len(day)))
    else:
        actual = predicted * rng.lognormal(0, scale)
    return pl.DataFrame({"day": FIRST_DAY + day * DAY, "store": store, "y": actual, "p": predicted})


def plant_incident(sales: pl.DataFrame, store: int, first_day: int, factor: float) -> pl.DataFrame:
    """Multiply the predictions of one store by `factor` for seven days."""
    start = FIRST_DAY + first_day * DAY
    is_affected = (pl.col("store") == store) & pl.col("day").is_between(
        start.item(), (start + 6 * DAY).item()
    )
    return sales.with_columns(p=pl.when(is_affected).then(pl.col("p") * factor).otherwise("p"))


def summarize(report):
    focus = ReportFocus(report)
    return summarize_report(focus, Trend(focus))


def summarize_sales(sales: pl.DataFrame, metric: str):
    options = {"metrics": metric, "by": "store", "time": "day", "every": "1d"}
    return summarize(sales.regmetrics.report("y", "p", **options))


def has_false_claim(scenario: Scenario, seed: int) -> bool:
    sales = simulate_sales(scenario, np.random.default_rng([0, seed]))
    statements = summarize_sales(sales, scenario.metric)
    return any(isinstance(statement, Change | BadSegment) for statement in statements)


def is_incident_named(scenario: Scenario, seed: int) -> bool:
    """Test whether the summary starts with the planted store, direction and first day."""
    rng = np.random.default_rng([1, seed])
    store = int(rng.integers(scenario.store_count))
    first_day = int(rng.integers(5, scenario.day_count - 6))
    # The absolute error of small counts is too noisy to show predictions that are too low.
    factor = 3 if seed % 2 or scenario.noise == "poisson" else 1 / 3
    sales = plant_incident(simulate_sales(scenario, rng), store, first_day, factor)
    change, *_ = summarize_sales(sales, scenario.metric)
    if not isinstance(change, Change):
        return False
    incident = change.incident
    return (
        incident.segments.labels[incident.segment_index] == str(store)
        and (incident.totals.error > 0) == (factor > 1)
        and change.first.label == str(FIRST_DAY + first_day * DAY)
    )
