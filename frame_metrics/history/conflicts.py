"""Conflicts between a run and a history: incompatible settings, and data lost by overwriting."""

from collections.abc import Hashable, Iterator

import numpy as np
lazy import pyarrow.compute as pc

from frame_metrics.evaluation.labels import OVERALL_DIMENSION
from frame_metrics.history.period_scores import DimensionHistory, Partition, PeriodScores
from frame_metrics.history.scoring_options import describe_change, describe_option_changes
from frame_metrics.history.serialization import get_key_column_name, is_binned_key
from frame_metrics.history.state_columns import get_time_span_columns
from frame_metrics.history.time_zones import are_equivalent_zones
from frame_metrics.planning.times import Period

_COUNT_DESCRIPTIONS = frozendict(n_rows="rows", n_actual="actuals", n_predicted="predictions")


def describe_incompatibilities(stored: PeriodScores, run: PeriodScores) -> list[str]:
    """Describe each difference in settings that prevents merging the two."""
    shared_metrics = [metric for name, metric in run.metrics.items() if name in stored.metrics]
    differences = describe_option_changes(stored.options, run.options, shared_metrics)
    if Period.parse(stored.every) != Period.parse(run.every):
        differences.append(describe_change("every", stored.every, run.every))
    elif stored.phase != run.phase and run.periods:
        hint = " (pass history= to report() to keep local times)" if stored.phase is None else ""
        differences.append(
            f"hours were {_describe_phase(stored)} and are {_describe_phase(run)}{hint}"
        )
    if stored.time != run.time:
        differences.append(describe_change("time", stored.time, run.time))
    if not are_equivalent_zones(stored.time_zone, run.time_zone):
        differences.append(describe_change("the time zone", stored.time_zone, run.time_zone))
    stored_actuals = stored.actual_columns
    for model, actual in run.actual_columns.items():
        if stored_actuals.get(model, actual) != actual:
            differences.append(describe_change("actual", stored_actuals[model], actual))
    return list(dict.fromkeys(differences))


def _describe_phase(scores: PeriodScores) -> str:
    if scores.phase is None:
        return "local times"
    return f"instants, starting {scores.phase} minutes before those of UTC"


def describe_redefined_names(stored: PeriodScores, run: PeriodScores) -> list[str]:
    """Describe each name under which `run` has another metric than `stored` has."""
    return [
        f"{name} was {stored.metrics[name].name} and is {metric.name}"
        for name, metric in run.metrics.items()
        if name in stored.metrics and stored.metrics[name].name != metric.name
    ]


def have_overlapping_times(left: PeriodScores, right: PeriodScores) -> bool:
    """Return whether two single periods share instants, as when they follow different zones.

    A period whose times span its whole length or more has rows of several UTC offsets. Such periods
    overlap by design.
    """
    spans = []
    for scores in (left, right):
        earliest, latest = _get_time_span(scores, scores.time, "time")
        [number] = scores.periods
        bounds = scores.period.compute_starts(np.array([number, number + 1])).astype("M8[us]")
        if not latest - earliest < np.ptp(bounds.view(np.int64)):
            return False
        spans.append((earliest, latest))
    starts, ends = zip(*spans, strict=True)
    return bool(max(starts) <= min(ends))


def _get_time_span(scores: PeriodScores, time_column: Hashable, unit: str) -> tuple[float, float]:
    """Return the earliest and latest time of one period; NaN if it stores them in another unit."""
    columns = scores.get_dimension(OVERALL_DIMENSION).columns
    names = get_time_span_columns(time_column)
    return columns[names[f"min_{unit}"]].min(), columns[names[f"max_{unit}"]].max()


def find_overwrite_conflicts(
    stored: PeriodScores, run: PeriodScores, time_column: Hashable
) -> list[str]:
    """Describe what `stored` has and `run` does not. Both hold the same single period."""
    conflicts = [
        *(f"the model {name}" for name in stored.models if name not in run.models),
        *(f"the metric {name}" for name in stored.metrics if name not in run.metrics),
        *(f"the dimension {name}" for name in stored.dimensions if name not in run.dimensions),
    ]
    replacements = {partition.dimension.name: partition for partition in run.partitions}
    conflicts.extend(_iter_lost_times(stored, run, time_column))
    conflicts.extend(
        _iter_lost_rows(
            stored.get_dimension(OVERALL_DIMENSION), run.get_dimension(OVERALL_DIMENSION)
        )
    )
    for partition in stored.partitions:
        if partition.dimension.name in replacements:
            conflicts.extend(_iter_lost_segments(partition, replacements[partition.dimension.name]))
    return conflicts


def _iter_lost_times(
    stored: PeriodScores, run: PeriodScores, time_column: Hashable
) -> Iterator[str]:
    for unit in ("time", "hour"):
        stored_earliest, stored_latest = _get_time_span(stored, time_column, unit)
        run_earliest, run_latest = _get_time_span(run, time_column, unit)
        if run_earliest > stored_earliest:
            yield "the earliest time"
        if run_latest < stored_latest:
            yield "the latest time"


def _iter_lost_rows(stored: DimensionHistory, run: DimensionHistory) -> Iterator[str]:
    """Yield the first count that is lower in `run`; the later counts are subsets of it."""
    shared_models = [model for model in stored.models if model in run.models]
    stored_records = [stored.models.index(model) for model in shared_models]
    run_records = [run.models.index(model) for model in shared_models]
    for name, description in _COUNT_DESCRIPTIONS.items():
        decreases = stored.columns[name][stored_records] - run.columns[name][run_records]
        if lost_count := np.max(decreases, initial=0):
            yield f"{lost_count:,.0f} of the {description}"
            return


def _iter_lost_segments(stored: Partition, run: Partition) -> Iterator[str]:
    """Bins and missing keys are exempt: corrected or late values move rows out of them."""
    keys = stored.dimension.keys
    if any(map(is_binned_key, keys)):
        return
    complete_keys = stored.table.select(["segment", *map(get_key_column_name, keys)]).drop_null()
    segments = complete_keys["segment"].unique()
    for segment in segments.filter(pc.invert(pc.is_in(segments, run.table["segment"]))):
        yield f"the segment {segment.as_py()} of {stored.dimension.name}"
