"""The scores behind the plots of probabilistic forecasts: calibration, WIS and interval bands."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
lazy from statistics import NormalDist

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.evaluation.dimension_scores import SegmentIndex
from frame_metrics.evaluation.dimensions import Segmentation
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.evaluation.labels import KEY_SEPARATOR
from frame_metrics.evaluation.pipeline import prepare_query
from frame_metrics.evaluation.pivot import has_unambiguous_pairing
from frame_metrics.formula import (
    Formula,
    actual,
    column,
    count,
    mean,
    predicted,
    total,
    undefined,
    where,
)
from frame_metrics.formula.distributions import round_level
from frame_metrics.formula.graph import all_of, is_present
from frame_metrics.metrics.distribution import are_symmetric, compute_wis_components
from frame_metrics.metrics.probabilistic import PredictedQuantile, select_quantiles
from frame_metrics.metrics.registry import Metric, resolve_metrics
from frame_metrics.planning.forecasts import DEFAULT_LEVELS
from frame_metrics.planning.query import QuerySpec
from frame_metrics.report.plot_data import PeriodTotals, compute_period_totals, sum_periods

_DECILES = tuple(round_level(step / 10) for step in range(1, 10))
_DEFAULT_BAND_LEVELS = (0.5, 0.9)


class DistributionScores(NamedTuple):
    """The calibration and the WIS of each model, on its forecasts that have every quantile.

    Attributes:
        pit_edges: The edges of the bins of the probability integral transform, from 0 to 1.
        pit_densities: The density in each bin, by [bin, model]. It is 1 for a calibrated model.
        interval_levels: The nominal coverage of each central interval, in ascending order.
        coverages: The observed coverage, by [interval, model].
        wis_components: By [field of `WisComponents`, model]; None unless the levels are symmetric.
    """

    models: Sequence[str]
    pit_edges: Array
    pit_densities: Array
    interval_levels: Array
    coverages: Array
    wis_components: Array | None


class IntervalBand(NamedTuple):
    """The bounds of a central interval, by [period, model].

    With `is_summed`, they are sums over several forecasts, and so not an interval of the total.
    """

    level: float
    low: Array
    high: Array
    is_summed: bool


class ForecastBands(NamedTuple):
    totals: PeriodTotals
    bands: Sequence[IntervalBand]


def find_quantiles(query: QuerySpec) -> list[PredictedQuantile]:
    """Return the quantiles that the input or a metric's options give, in ascending order."""
    quantiles = []
    if query.quantile_levels:
        quantiles = select_quantiles(None, query.quantile_levels)
    for metric in query.metrics.values():
        options: Mapping[str, Any] = metric.options if metric.is_built_in else {}
        if "quantiles" in options:
            quantiles = select_quantiles(options.get("columns"), options["quantiles"])
            break
        if "std" in options:
            std = where(column(options["std"]) >= 0, column(options["std"]), undefined)
            quantiles = [
                PredictedQuantile(level, predicted + NormalDist().inv_cdf(level) * std)
                for level in DEFAULT_LEVELS
            ]
            break
    return sorted(quantiles, key=lambda quantile: quantile.level)


def _pair_bounds(quantiles: Sequence[PredictedQuantile]) -> dict[float, tuple[Formula, Formula]]:
    """Return the bounds of each central interval by its level, narrowest first."""
    values = {round_level(quantile.level): quantile.value for quantile in quantiles}
    return {
        round_level(1 - 2 * level): (low, values[round_level(1 - level)])
        for level, low in reversed(values.items())
        if level < 0.5 and round_level(1 - level) in values
    }


def _to_metrics(formulas: Sequence[Formula]) -> dict[str, Metric]:
    return {str(index): Metric.from_formula(formula) for index, formula in enumerate(formulas)}


def compute_distribution_scores(
    backend: Backend, query: QuerySpec, quantiles: Sequence[PredictedQuantile]
) -> DistributionScores:
    """Compute all scores of the ascending `quantiles` in one scan."""
    if query.sum_to is not None:
        raise ValueError("quantiles do not add up, so their plots take no sum_to; omit it")
    inner = {
        round_level(quantile.level): quantile.value
        for quantile in quantiles
        if 0 < quantile.level < 1
    }
    if all(level in inner for level in _DECILES):  # Narrower bins show mostly noise.
        inner = {level: inner[level] for level in _DECILES}
    # A tie counts half, which centers the transform of counts.
    cumulative = [((actual < value) + (actual <= value)) / 2 for value in inner.values()]
    bounds = _pair_bounds(quantiles)
    is_covered = [(low <= actual) & (actual <= high) for low, high in bounds.values()]
    has_wis = are_symmetric([quantile.level for quantile in quantiles])
    components = []
    if has_wis:
        wis = compute_wis_components(quantiles)
        components = [wis.dispersion, wis.overprediction, wis.underprediction]

    is_complete = all_of(is_present(quantile.value) for quantile in quantiles)
    terms = [*cumulative, *is_covered, *components]
    metrics = _to_metrics([mean(term, rows=is_complete) for term in terms])
    scores = compute_scores(*prepare_query(backend, replace(query, metrics=metrics)))
    values = np.array([scores.get_values(name)[0] for name in metrics])
    fractions, coverages, component_values = np.split(
        values.reshape(len(terms), len(query.models)),
        [len(cumulative), len(cumulative) + len(is_covered)],
    )
    edges = np.array([0, *inner, 1.0])
    return DistributionScores(
        models=list(map(str, query.models)),
        pit_edges=edges,
        pit_densities=np.diff(fractions, axis=0, prepend=0, append=1) / np.diff(edges)[:, None],
        interval_levels=np.array(list(bounds)),
        coverages=coverages,
        wis_components=component_values if has_wis else None,
    )


def compute_forecast_bands(
    backend: Backend,
    query: QuerySpec,
    segmentation: Segmentation,
    quantiles: Sequence[PredictedQuantile],
    levels: Sequence[float] = (),
) -> ForecastBands:
    """Compute the totals by period, and the central intervals at `levels` on the same rows.

    The default levels are 50% and 90% or, without either, that of the widest interval.
    """
    query = replace(query, metrics=resolve_metrics(["total_predicted", "total_actual"]))
    totals = compute_period_totals(backend, query, segmentation)
    bounds = _pair_bounds(quantiles)
    for level in levels:
        if round_level(level) not in bounds:
            raise ValueError(
                f"level={format_value(level)} is not a central interval of the quantiles; the "
                f"levels that they have are {format_value(list(bounds))}"
            )
    levels = levels or [level for level in _DEFAULT_BAND_LEVELS if level in bounds]
    levels = sorted(map(round_level, levels or list(bounds)[-1:]))
    if not levels:
        return ForecastBands(totals, [])

    formulas = [count()]
    for level in levels:
        low, high = bounds[level]
        formulas += [count(rows=is_present(low) & is_present(high)), total(low), total(high)]
    metrics = _to_metrics(formulas)

    def sum_bounds(rows_query: QuerySpec) -> Array:
        scores = sum_periods(backend, replace(rows_query, metrics=metrics), segmentation)
        return np.array([scores.get_values(name) for name in metrics])

    values = sum_bounds(query.with_shared_rows())
    if np.isnan(values[0]).any():  # As in the totals, such a period has each model's own rows.
        values = np.where(
            np.isnan(values[0]), sum_bounds(replace(query, actual=query.models)), values
        )
    row_counts = values[0]
    is_summed = bool((row_counts.round() > 1).any()) or query.weight is not None
    bands = []
    for level, (counts, *sums) in zip(levels, np.split(values[1:], len(levels)), strict=True):
        low_sums, high_sums = np.where(counts == row_counts, sums, np.nan)
        bands.append(IntervalBand(level, low_sums, high_sums, is_summed))
    return ForecastBands(totals, bands)


def split_forecast(forecast: ForecastBands) -> list[tuple[SegmentIndex, ForecastBands]]:
    """Split totals by segment and period into each segment's own keys and its totals by period."""
    keys, actual, predicted = forecast.totals
    assert keys.columns is not None
    *segment_columns, time_column = keys.columns
    rows_by_label = defaultdict(list)
    for row in range(len(keys)):
        label = KEY_SEPARATOR.join(column.format_label(row) for column in segment_columns)
        rows_by_label[label].append(row)
    segments = replace(keys, columns=segment_columns)
    time_labels = list(map(time_column.format_label, range(len(keys))))
    periods = replace(keys, labels=time_labels, is_time=True, columns=[time_column])
    parts = []
    for rows in map(np.array, rows_by_label.values()):
        totals = PeriodTotals(periods.take(rows), actual[rows], predicted[rows])
        bands = [band._replace(low=band.low[rows], high=band.high[rows]) for band in forecast.bands]
        parts.append((segments.take(rows[:1]), ForecastBands(totals, bands)))
    return parts


def compute_distribution_diagnostics(
    backend: Backend, query: QuerySpec, segmentation: Segmentation
) -> tuple[DistributionScores | None, ForecastBands | None]:
    """Compute what a report's page plots for probabilistic forecasts; nothing for other input."""
    quantiles = find_quantiles(query)
    if not quantiles:
        return None, None
    scores = compute_distribution_scores(backend, query, quantiles)
    has_one_actual = len({binding.actual for binding in query.bindings}) == 1
    if (
        segmentation.time is None
        or not has_one_actual
        or not has_unambiguous_pairing(backend, query)
    ):
        return scores, None
    periods = Segmentation(time=segmentation.time, every=segmentation.every)
    return scores, compute_forecast_bands(backend, query, periods, quantiles)
