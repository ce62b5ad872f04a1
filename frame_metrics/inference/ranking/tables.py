"""The results of `rank_models` and `rank_scores`: one row per segment and model, best first."""

import copy
import math
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.backends.frame import Keys
from frame_metrics.backends.layout import build_key_columns
from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.engines import Array
from frame_metrics.errors import format_unknown_name, format_value, require_choice
from frame_metrics.evaluation.pipeline import PreparedQuery, add_keys, prepare_query
from frame_metrics.formula.graph import ONE, is_present, make_node
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import make_column_node
from frame_metrics.inference.aggregation import group_rows
from frame_metrics.inference.confidence import ConfidenceOptions, get_no_interval_reason
from frame_metrics.inference.intervals import NOTE_COLUMN, build_note_column
from frame_metrics.inference.ranking.shared_rows import broadcast_to_pairs, score_pairs
from frame_metrics.inference.ranking.standings import Ranking, RatioBounds, rank_on_rows
from frame_metrics.inference.ranking.tasks import TaskScores, rank_on_tasks
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import (
    Columns,
    get_label,
    to_list,
    validate_column_name,
    validate_output_names,
)
from frame_metrics.planning.outputs import Outputs, RowCounts, ValueName
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows

type ScoreDirection = Literal["lower", "higher", "closest"]


class RankedSegments(NamedTuple):
    """A ranking, with the keys of its segments and the labels of its models."""

    backend: Backend
    keys: Keys
    models: Sequence[Hashable]
    ranking: Ranking


def rank_query(
    backend: Backend,
    query: QuerySpec,
    by: object,
    task: Columns | None,
    confidence: ConfidenceOptions | None,
    bounds: RatioBounds = None,
) -> RankedSegments:
    """Rank the models of a query with one metric. Its baseline, if any, is ranked with them."""
    _validate_ranking_query(query, task, confidence)
    [metric] = query.metrics.values()
    query, baseline = _include_baseline(query)
    models = list(map(get_label, query.models))

    def prepare(subset_query: QuerySpec) -> PreparedQuery:
        prepared = prepare_query(backend, subset_query, by)
        return prepared if task is None else _add_task_keys(prepared, task)

    if task is None:
        pairs = score_pairs(backend, query, prepare, confidence, baseline)
        ranking = rank_on_rows(pairs, metric, confidence, baseline, bounds)
        return RankedSegments(pairs.prepared.backend, pairs.scores.keys, models, ranking)
    pairs = score_pairs(backend, query, prepare)
    segment_names = pairs.prepared.keys[: -len(to_list(task))]
    keys, tasks = _group_tasks(
        pairs.scores.keys, segment_names, pairs.shared_values, pairs.has_equal_coverage
    )
    ranking = rank_on_tasks(tasks, metric, confidence, baseline, bounds)
    return RankedSegments(pairs.prepared.backend, keys, models, ranking)


def _validate_ranking_query(
    query: QuerySpec, task: Columns | None, confidence: ConfidenceOptions | None
) -> None:
    [(name, metric)] = query.metrics.items()
    metric.require_ranking()
    actuals = list(dict.fromkeys(binding.actual for binding in query.bindings))
    if len(actuals) > 1:
        raise ValueError(
            f"models with different actual columns cannot be ranked, got actual="
            f"{format_value(actuals)}; pass one actual column"
        )
    if confidence is None:
        return
    if task is None and (reason := get_no_interval_reason(metric)):
        raise ValueError(
            f"the model confidence set is not supported for metric {format_value(name)}, which "
            f"{reason}; use another metric, or pass ci=None"
        )
    if task is not None and (confidence.cluster is not None or confidence.folds is not None):
        parameter = "folds" if confidence.cluster is None else "cluster"
        raise ValueError(
            f"{parameter} cannot be combined with task={format_value(task)}, because the tasks are "
            f"the independent units; omit {parameter} or task"
        )


def _include_baseline(query: QuerySpec) -> tuple[QuerySpec, int | None]:
    """Return the query with its baseline as one of the models, and the index of that model."""
    if query.baseline is None:
        return query, None
    validate_column_name("baseline", query.baseline)
    models = list(dict.fromkeys([*query.models, query.baseline]))
    ranked_query = copy.replace(
        query, actual=[query.bindings[0].actual] * len(models), predicted=models, baseline=None
    )
    return ranked_query, models.index(query.baseline)


def _add_task_keys(prepared: PreparedQuery, task: Columns) -> PreparedQuery:
    backend, query, keys = prepared
    task_keys = to_list(backend.normalize_names(task))
    if not backend.is_grouped:  # a groupby takes no further keys but names of columns
        backend, task_keys = add_keys(backend, task_keys, query)
    _validate_task_keys(task, task_keys, keys)
    return PreparedQuery(backend, query, [*keys, *task_keys])


def _validate_task_keys(
    task: object, task_keys: Sequence[Hashable], other_keys: Sequence[Hashable]
) -> None:
    labels = list(map(get_label, [*task_keys, *other_keys]))
    if not task_keys or any(labels.count(get_label(key)) > 1 for key in task_keys):
        raise ValueError(
            f"task={format_value(task)} must name at least one column, and none that is also in by "
            "or model"
        )


def _group_tasks(
    task_keys: Keys,
    segment_names: Sequence[Hashable],
    shared_values: Array,
    has_equal_coverage: Array,
) -> tuple[Keys, TaskScores]:
    """Group tasks, which are sorted by `segment_names` first. Also return the segments' keys."""
    segments = group_rows(task_keys, len(has_equal_coverage), segment_names, "auto")
    first_tasks = np.searchsorted(segments.group_codes, np.arange(segments.group_count))
    keys = Keys(task_keys.adapter, {name: task_keys.columns[name] for name in segment_names})
    return keys.take(first_tasks), TaskScores(shared_values, has_equal_coverage, segments)


def create_score_metric(direction: ScoreDirection, best: float | None) -> Metric:
    """Return a metric that orders scores that are already computed."""
    require_choice("direction", direction, ("lower", "higher", "closest"))
    if best is not None and not (isinstance(best, Real) and math.isfinite(best)):
        raise ValueError(f"best must be a finite number, got {format_value(best)}")
    if best is None and direction == "closest":
        raise ValueError('direction="closest" requires a target value; pass best=')
    return copy.replace(Metric.from_formula(ONE), direction=direction, best=best)


def rank_score_table(
    backend: Backend,
    metric: Metric,
    *,
    score: Hashable,
    model: Hashable,
    task: Columns,
    by: object,
    baseline: object,
    confidence: ConfidenceOptions | None,
    bounds: RatioBounds,
) -> RankedSegments:
    """Rank the models of a frame that has one score for each segment, task and model."""
    validate_column_name("score", score)
    validate_column_name("model", model)
    backend, segment_names = add_keys(backend, by)
    task_names = to_list(backend.normalize_names(task))
    _validate_task_keys(task, task_names, [*segment_names, model])
    if model in map(get_label, segment_names):
        raise ValueError(f"model={format_value(model)} cannot be in by too; remove it from by")
    column = make_column_node(score)
    formulas = {
        "score": make_node(Op.SUM, column, is_present(column)),
        "count": count_rows(is_present(column)),
    }
    row_keys, aggregates = backend.aggregate_columns(formulas, [*segment_names, *task_names, model])
    counts = aggregates["count"]
    if (counts > 1).any():
        duplicate = row_keys.take(np.flatnonzero(counts > 1)[:1]).decode()
        duplicate_key = {
            get_label(name): duplicate.get_labels(name)[0] for name in duplicate.columns
        }
        raise ValueError(
            f"scores has several rows for {format_value(duplicate_key)}; pass all the columns that "
            "identify a task as task=, or keep one row for each model and task"
        )

    def group_scores(names: Sequence[Hashable]) -> tuple[Array, Keys]:
        groups = group_rows(row_keys, len(counts), names, "auto")
        _, first_rows = np.unique(groups.group_codes, return_index=True)
        return groups.group_codes, row_keys.take(first_rows)

    model_codes, model_keys = group_scores([model])
    models = model_keys.get_labels(model)
    if None in models or not models:
        raise ValueError(
            f"model={format_value(model)} must name a model in every row, and scores must have at "
            "least one row"
        )
    labels = list(map(str, models))
    if baseline is not None and str(baseline) not in labels:
        raise ValueError(format_unknown_name("model in baseline:", baseline, models))
    task_codes, task_keys = group_scores([*segment_names, *task_names])
    values = np.full((task_codes.max() + 1, len(models)), np.nan)
    values[task_codes, model_codes] = np.where(counts > 0, aggregates["score"], np.nan)
    has_equal_coverage = np.ones(len(values), bool)
    keys, tasks = _group_tasks(
        task_keys, segment_names, broadcast_to_pairs(values), has_equal_coverage
    )
    baseline_index = None if baseline is None else labels.index(str(baseline))
    ranking = rank_on_tasks(tasks, metric, confidence, baseline_index, bounds)
    return RankedSegments(backend, keys, models, ranking)


def build_ranking_table(ranked: RankedSegments) -> Any:
    """Return the flat table, in the library of the input."""
    backend, keys, models, ranking = ranked
    arrays: dict[ValueName, Array] = {
        "coverage": ranking.coverage,
        "value": ranking.values,
        "rank": ranking.ranks,
        "relative_skill": ranking.relative_skill,
    }
    if ranking.confidence_set is not None:
        p_values, is_member, reasons = ranking.confidence_set
        arrays |= {"mcs_p_value": p_values, "in_mcs": is_member, NOTE_COLUMN: reasons}
    arrays.update(ranking.statistics)
    validate_output_names(list(keys.columns), ["predicted", "n", *arrays])
    by_model = [
        Outputs(
            RowCounts(counts, np.zeros_like(counts), counts),
            {name: values[:, index] for name, values in arrays.items()},
            {},
        )
        for index, counts in enumerate(ranking.unit_counts.T)
    ]
    scores = backend.arrange_segments(ScoreTable(keys, by_model))
    order = scores.get_values("rank").argsort(axis=1, kind="stable")

    def sort_models(values: Array) -> Array:
        return np.take_along_axis(values, order, axis=1).ravel()

    adapter = scores.keys.adapter
    columns = build_key_columns(scores.keys, len(scores), len(models))
    columns["predicted"] = adapter.take(adapter.create_series(models), order.ravel())
    columns["n"] = sort_models(scores.scored_counts).astype(np.int64)
    columns |= {name: sort_models(scores.get_values(name)) for name in arrays}
    ranks = columns["rank"]
    columns["rank"] = adapter.create_nullable_series(
        np.nan_to_num(ranks).astype(np.int64), np.isnan(ranks)
    )
    if ranking.confidence_set is not None:
        columns["in_mcs"] = columns["in_mcs"] == 1
        columns |= build_note_column({"": columns.pop(NOTE_COLUMN)}, adapter)
    return backend.convert_result(adapter.create_table(columns))
