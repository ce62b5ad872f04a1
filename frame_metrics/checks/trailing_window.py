"""The reference provider for `window=`: bounds on the merged scores of the latest periods."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from frame_metrics.checks.check import MISSING_SHARE
from frame_metrics.checks.evaluator import (
    CheckTarget,
    Comparison,
    Obstacle,
    build_missing_limit,
    format_list_note,
    format_pending_note,
    select_labels,
)
from frame_metrics.checks.references import build_bound_limits
from frame_metrics.checks.results import FailureKind
from frame_metrics.checks.timeline import PeriodGrids, Timeline
from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.history.windows import count_periods, format_period_label


@dataclass(frozen=True, eq=False)
class TrailingWindowProvider:
    """Applies `min` and `max` to a window that ends with the run's latest period with an actual."""

    duration: str
    timeline: Timeline

    def iter_comparisons(self, target: CheckTarget) -> Iterator[Comparison]:
        run = self.timeline.run
        grids = self.timeline.get_grids(target)
        name = target.metric_name
        if not target.is_count and grids.dimension.get_formula(name) is None:
            raise ValueError(
                f"window={self.duration} cannot be used with {name}, which cannot be merged over "
                "periods; omit window, or check a metric such as wmape or rmse"
            )
        due_indices = grids.run_indices[~grids.is_pending_period]
        if not len(due_indices):
            detail = "no period of the run has an actual"
            yield Comparison(obstacles=[Obstacle(FailureKind.NOTHING_TO_CHECK, detail=detail)])
            return
        length = count_periods(run.period, "window", self.duration)
        last_number = int(grids.numbers[due_indices[-1]])
        is_in_window = (grids.numbers > last_number - length) & (grids.numbers <= last_number)
        if not target.is_count:
            is_in_window &= np.isin(grids.numbers, list(grids.dimension.get_metric_periods(name)))
        notes = format_pending_note(select_labels(run.period_labels, grids.is_pending_period))
        if (stored_count := int(is_in_window.sum())) < length:
            notes.append(f"only {stored_count:,} of the window's {length:,} periods have scores")

        # By [period, segment]. A count keeps an acknowledged period, whose absence would lower it.
        is_included = np.repeat(is_in_window[:, None], len(grids.dimension.segments), axis=1)
        if not target.is_count:
            is_excluded = self.timeline.find_acknowledged(target, grids.numbers).is_excluded
            numbers = grids.numbers[(is_excluded & is_included).any(axis=1)].tolist()
            labels = [format_period_label(run.period, number) for number in numbers]
            notes += format_list_note("acknowledged, so left out", labels)
            is_included &= ~is_excluded

        def sum_window(grid: Array) -> Array:
            return np.asarray(np.nansum(grid, axis=0, where=is_included[..., None]))

        row_counts = sum_window(grids.row_counts)
        scope = target.select_scope(row_counts) & (row_counts > 0)
        values = _merge_values(target, grids, is_included)
        limits = build_bound_limits(target.check, values, scope)
        if not target.is_count:
            actual_counts = sum_window(grids.actual_counts)
            fractions = (actual_counts - sum_window(grids.prediction_counts)) / actual_counts.clip(
                1
            )
            description = "of the window's rows with an actual lack a prediction"
            limits.append(build_missing_limit(target.check, fractions, scope, description))
        last_label = format_period_label(run.period, last_number)
        yield Comparison(
            reference_name=f"the {self.duration} up to {last_label}",
            segments=grids.dimension.segments,
            limits=limits,
            notes=notes,
            is_evaluated=bool(scope.any()),
            is_excused=target.check.is_on_history_only
            and self.timeline.find_excused_segments(target),
        )


def _merge_values(target: CheckTarget, grids: PeriodGrids, is_included: Array) -> Array:
    """Return the checked value of each [segment, model], over the periods that it includes."""
    dimension = grids.dimension
    numbers = grids.numbers[is_included.any(axis=1)].tolist()
    records, model_indices = dimension.select_records(numbers, target.models)
    segment_indices = dimension.record_segments[records]
    period_indices = np.searchsorted(grids.numbers, dimension.record_periods[records])
    is_selected = is_included[period_indices, segment_indices]
    shape = len(dimension.segments), len(target.models)
    group_codes = np.ravel_multi_index((segment_indices, model_indices), shape)
    outputs = dimension.merge_records(
        [] if target.is_count else [target.metric_name],
        records[is_selected],
        GroupReducer(group_codes[is_selected], shape[0] * shape[1]),
    )
    if not target.is_count:
        return np.asarray(outputs.values[target.metric_name]).reshape(shape)
    scored_counts, missing_counts, _ = outputs.counts
    if target.metric is MISSING_SHARE:
        return np.asarray(missing_counts / (scored_counts + missing_counts).clip(1)).reshape(shape)
    return np.asarray(scored_counts).reshape(shape)
