"""The scores behind the plots. The drawing is in `rendering.plots`."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from frame_metrics import formula
from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import DataFrameAdapter, Frame
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.backends.pandas.adapter import PANDAS
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores, SegmentIndex, label_scores
from frame_metrics.evaluation.dimensions import Segmentation, resolve_dimensions
from frame_metrics.evaluation.execution import compute_scores
from frame_metrics.evaluation.pipeline import prepare_query
from frame_metrics.evaluation.pivot import has_unambiguous_pairing, validate_pairing
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.intervals import compute_intervals
from frame_metrics.inference.ranking.standings import Ranking, rank_losses
from frame_metrics.inference.ranking.tables import rank_query
from frame_metrics.inference.ranking.tasks import compute_critical_difference
from frame_metrics.metrics import within
from frame_metrics.metrics.registry import Metric, resolve_metrics
from frame_metrics.planning.column_names import Columns
from frame_metrics.planning.computed_keys import bins
from frame_metrics.planning.query import QuerySpec
from frame_metrics.report.backtest import sum_across_cutoffs
from frame_metrics.report.row_diagnostics import ModelSample
from frame_metrics.report.tabulation import compute_displayed_scores
lazy from frame_metrics.backends.polars.adapter import POLARS

DEFAULT_TOLERANCE = 0.2  # that of A20
_MAX_RANKING_LINES = 200
_MAX_SAMPLE_BINS = 10
_ROWS_PER_SAMPLE_BIN = 10


class CalibrationCurve(NamedTuple):
    """One model's weighted means by bin of its predictions; `low` and `high` bound `actual`."""

    model: str
    predicted: Array
    actual: Array
    low: Array
    high: Array
    weight: Array


class ToleranceCurve(NamedTuple):
    """One model's fraction of rows within each relative tolerance."""

    model: str
    tolerances: Array
    fractions: Array


class TaylorPoint(NamedTuple):
    """A model's standard deviation divided by the actual's, and its correlation with the actual."""

    model: str
    relative_std: float
    correlation: float


class RankingPoints(NamedTuple):
    """What the plot of a ranking shows, by [segment, model].

    `quantity` names `values`. Over tasks, `critical_differences` has Nemenyi's for each segment.
    """

    quantity: Literal["value", "relative_skill", "mean_rank"]
    segments: SegmentIndex
    models: Sequence[str]
    ranks: Array
    values: Array
    low: Array
    high: Array
    in_confidence_set: Array | None
    critical_differences: Array | None


class PeriodTotals(NamedTuple):
    """The sum of the actuals by period, and of the predictions by [period, model].

    With segments, `periods` has their keys before that of the period.
    """

    periods: SegmentIndex
    actual: Array
    predicted: Array


def compute_calibration(
    backend: Backend,
    query: QuerySpec,
    edges: int | Sequence[float],
    confidence: ConfidenceOptions | None,
) -> CalibrationCurve:
    """Bin the predictions of the query's only model, and compute the means of each bin."""
    [model] = query.models
    metrics = resolve_metrics(["mean_actual", "mean_predicted", "total_weight"])
    prepared = prepare_query(backend, replace(query, metrics=metrics), bins(model, edges))
    scores = compute_displayed_scores(*prepared, confidence)
    low, high = scores.get_interval("mean_actual")
    return CalibrationCurve(
        model=str(model),
        predicted=scores.get_values("mean_predicted")[:, 0],
        actual=scores.get_values("mean_actual")[:, 0],
        low=low[:, 0],
        high=high[:, 0],
        weight=scores.get_values("total_weight")[:, 0],
    )


def compute_sample_calibrations(samples: Sequence[ModelSample]) -> list[CalibrationCurve]:
    """Compute the calibration curve of each sample, with fewer bins for small samples."""
    bin_count = int(np.clip(len(samples[0].actual) // _ROWS_PER_SAMPLE_BIN, 2, _MAX_SAMPLE_BINS))
    return [
        compute_calibration(*_query_sample(sample, {}), bin_count, None)._replace(
            model=sample.model
        )
        for sample in samples
    ]


def compute_tolerance_curves(
    samples: Sequence[ModelSample], marked_tolerance: float
) -> list[ToleranceCurve]:
    """Compute regression error characteristic (REC) curves from 0 to 100%, in steps of 1%.

    Each point is the metric `within`, so a curve passes through the sample's A20 exactly.
    """
    tolerances = np.union1d(np.arange(101) / 100, [marked_tolerance])
    metrics = {str(tolerance): within(tolerance=tolerance) for tolerance in tolerances}
    curves = []
    for sample in samples:
        scores = compute_scores(*_query_sample(sample, metrics))
        fractions = np.array([scores.get_values(name).item() for name in metrics])
        curves.append(ToleranceCurve(sample.model, tolerances, fractions))
    return curves


def _query_sample(sample: ModelSample, metrics: Mapping[str, Metric]) -> tuple[Backend, QuerySpec]:
    arrays = {"actual": sample.actual, "predicted": sample.predicted, "weight": sample.weight}
    # Importing pandas would take a sixth of the time of a Polars frame's page.
    has_only_polars = "polars" in sys.modules and "pandas" not in sys.modules
    adapter: DataFrameAdapter[Any, Any] = POLARS if has_only_polars else PANDAS
    columns: dict[Hashable, object] = {
        name: adapter.create_series(array) for name, array in arrays.items()
    }
    query = QuerySpec("actual", "predicted", metrics, weight="weight", engine="numpy")
    return InMemoryBackend(Frame.from_columns(adapter, columns)), query


def compute_taylor_points(backend: Backend, query: QuerySpec) -> list[TaylorPoint]:
    relative_std = formula.std(formula.predicted) / formula.std(formula.actual)
    metrics = {"relative_std": Metric.from_formula(relative_std), **resolve_metrics("pearson")}
    scores = compute_scores(*prepare_query(backend, replace(query, metrics=metrics)))
    [relative_stds] = scores.get_values("relative_std")
    [correlations] = scores.get_values("pearson")
    return list(map(TaylorPoint, map(str, query.models), relative_stds, correlations, strict=True))


def compute_ranking_points(
    backend: Backend,
    query: QuerySpec,
    by: object,
    task: Columns | None,
    confidence: ConfidenceOptions | None,
) -> RankingPoints:
    """Select the quantity that the ranking is of, and compute its intervals."""
    [name] = query.metrics
    _, keys, models, ranking = rank_query(backend, query, by, task, confidence)
    if ranking.ranks.size > _MAX_RANKING_LINES:
        raise ValueError(
            f"ranking draws up to {_MAX_RANKING_LINES} lines, but by and predicted require "
            f"{ranking.ranks.size:,}; select fewer segments or models, or use rank_models"
        )
    undefined = np.full(ranking.ranks.shape, np.nan)
    members = None if ranking.confidence_set is None else ranking.confidence_set.is_member
    points = RankingPoints(
        quantity="value",
        segments=label_scores(ScoreTable(keys, []), models).keys,
        models=list(map(str, models)),
        ranks=ranking.ranks,
        values=ranking.values,
        low=undefined,
        high=undefined,
        in_confidence_set=members,
        critical_differences=None,
    )
    if task is not None:
        mean_ranks = ranking.statistics["mean_rank"]
        points = points._replace(
            quantity="mean_rank", ranks=rank_losses(mean_ranks), values=mean_ranks
        )
        if confidence is None:
            return points
        return points._replace(
            critical_differences=_compute_critical_differences(ranking, confidence.level)
        )
    if not ranking.has_equal_coverage.all():
        return points._replace(quantity="relative_skill", values=ranking.relative_skill)
    if confidence is None:
        return points
    scores = compute_intervals(*prepare_query(backend, query, by), confidence)
    low, high = scores.get_interval(name)
    return points._replace(low=low, high=high)


def _compute_critical_differences(ranking: Ranking, level: float) -> Array:
    """Return Nemenyi's critical differences; NaN unless a segment's models have the same tasks."""
    differences = np.full(len(ranking.ranks), np.nan)
    for segment, counts in enumerate(ranking.unit_counts):
        model_count = int(np.count_nonzero(counts))
        if model_count > 1 and (ranking.coverage[segment, counts > 0] == 1).all():
            differences[segment] = compute_critical_difference(
                model_count, int(counts.max()), level
            )
    return differences


def score_periods(
    backend: Backend,
    query: QuerySpec,
    segmentation: Segmentation,
    confidence: ConfidenceOptions | None = None,
) -> DimensionScores:
    """Score the time dimension of `segmentation`."""
    dimension_set = resolve_dimensions(backend, segmentation, [], query)
    time = dimension_set.dimensions[-1]
    scores = compute_intervals(dimension_set.backend, query, time.keys, confidence)
    return label_scores(scores, query.models, time.name, is_time=True)


def sum_periods(backend: Backend, query: QuerySpec, segmentation: Segmentation) -> DimensionScores:
    """Score metrics that are sums by the keys of the one segment, if any, and then by period.

    In a backtest, each actual counts once.
    """
    dimension_set = resolve_dimensions(backend, segmentation, [], query)
    scores = sum_across_cutoffs(dimension_set.backend, query, dimension_set.keys)
    name = dimension_set.dimensions[-1].name
    return label_scores(scores, query.models, name, is_time=len(dimension_set.keys) == 1)


def compute_period_totals(
    backend: Backend, query: QuerySpec, segmentation: Segmentation
) -> PeriodTotals:
    """Sum the actual and the predictions by period, over the rows that have all of them.

    In a period without such a row, each column is summed over the rows where it is present. The
    metrics of `query` must be `total_actual` and `total_predicted`.
    """
    actuals = list(dict.fromkeys(binding.actual for binding in query.bindings))
    if len(actuals) > 1:
        raise ValueError(f"forecast requires one actual column, got {len(actuals)}; pass only one")
    if query.sum_to is not None:
        raise ValueError("forecast already sums the rows by period; omit sum_to")
    if not has_unambiguous_pairing(backend, query):
        validate_pairing(backend, query)

    def sum_column(column: Hashable) -> Array:
        column_query = replace(query, actual=[column], predicted=[column])
        return sum_periods(backend, column_query, segmentation).get_values("total_predicted")

    scores = sum_periods(backend, query.with_shared_rows(), segmentation)
    actual = scores.get_values("total_actual")[:, 0]
    predicted = scores.get_values("total_predicted")
    is_empty = scores.scored_counts[:, 0] == 0
    if is_empty.any():
        actual[is_empty] = sum_column(actuals[0])[is_empty, 0]
        predicted[is_empty] = np.hstack([sum_column(model) for model in query.models])[is_empty]
    return PeriodTotals(scores.keys, actual, predicted)
