"""`fm.rank_models` on arrays, and `fm.rank_scores` on scores that are already computed."""

from collections.abc import Hashable
from typing import Any

from frame_metrics.api.arrays import Predictions, create_accessor
from frame_metrics.backends.column_values import Values
from frame_metrics.backends.dispatch import create_backend
from frame_metrics.evaluation.inputs import normalize_arrays
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.planning.column_names import Columns
lazy from frame_metrics.inference.ranking.standings import RatioBounds, validate_ratio_bounds
lazy from frame_metrics.inference.ranking.tables import (
    ScoreDirection,
    build_ranking_table,
    create_score_metric,
    rank_score_table,
)


def rank_models(actual: Values, predicted: Predictions, **options: Any) -> Any:
    """Rank models on arrays: `fm.rank_models(y, {"forest": p1, "boosted": p2}, metric="mae")`.

    `options` are those of `df.regmetrics.rank_models`, with values instead of column names.
    `baseline` is values, or a key of `predicted`. The result is a Polars DataFrame if `actual` is
    a Polars object, and otherwise a pandas DataFrame.
    """
    inputs = normalize_arrays(actual, predicted, options)
    return create_accessor(inputs).rank_models(inputs.actual, inputs.predicted, **inputs.options)


def rank_scores(
    scores: object,
    *,
    score: Hashable = "score",
    model: Hashable = "model",
    task: Columns = "task",
    by: object = None,
    baseline: object = None,
    direction: ScoreDirection = "lower",
    best: float | None = None,
    ratio_bounds: RatioBounds = None,
    ci: float | None = 0.95,
    seed: int = 0,
) -> Any:
    """Build a leaderboard from a frame with one row for each model and task.

    The result is that of `df.regmetrics.rank_models` with `task`. See docs/ranking.md.

    Args:
        scores: A frame of any supported library, or a pandas groupby.
        score: The column of scores. A missing score means that the model lacks the task.
        model: The column of model names.
        task: The column or columns that identify a task.
        by: The keys of the segments, which are ranked separately.
        baseline: The name of the model that `skill_score` refers to.
        direction: Which scores are better: "lower", "higher", or "closest" to `best`.
        best: The best possible score, such as 1 for R². Ratios are then of distances from it.
        ratio_bounds: The limits that each ratio of two scores is clipped to, such as (0.01, 100).
        ci: The confidence level of the model confidence set and the intervals, or None for neither.
        seed: The random seed of the confidence set's draws and of the bootstrap.
    """
    ranked = rank_score_table(
        create_backend(scores),
        create_score_metric(direction, best),
        score=score,
        model=model,
        task=task,
        by=by,
        baseline=baseline,
        confidence=ConfidenceOptions.from_arguments(ci, None, seed),
        bounds=validate_ratio_bounds(ratio_bounds),
    )
    return build_ranking_table(ranked)
