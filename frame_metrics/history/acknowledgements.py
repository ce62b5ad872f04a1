"""Acknowledged incidents and level changes, and the periods and segments that they cover."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.evaluation.labels import format_key
from frame_metrics.history.period_scores import DimensionHistory

FILE_NAME = "_acknowledgements.json"
NO_LEVEL_START = np.iinfo(np.int64).min


class Acknowledgement(NamedTuple):
    """A known incident or level change.

    Attributes:
        first_period: The number of its first period.
        last_period: The number of its last period.
        is_new_level: Whether references restart at `first_period`, rather than skip the periods.
        segment: The label of each key that identifies the affected rows, by the key's title.
        metrics: The names of the affected metrics, including "n"; empty for all.
        shard: The affected shard; None for all.
        note: The user's explanation.
    """

    first_period: int
    last_period: int
    is_new_level: bool = False
    segment: Mapping[str, str] = frozendict()
    metrics: Sequence[str] = ()
    shard: str | None = None
    note: str = ""

    def match_segments(self, dimension: DimensionHistory) -> Array:
        """Return a mask of the segments that can contain affected rows, such as the overall one."""
        is_match = np.ones(len(dimension.segments), bool)
        for title, label in self.segment.items():
            if title in dimension.keys:
                is_match &= [format_key(key) == label for key in dimension.get_key_values(title)]
        return is_match


class AcknowledgedPeriods(NamedTuple):
    """The effect of acknowledgements on one metric, as arrays by [period, segment].

    Attributes:
        is_acknowledged: Where a drift check must not fail.
        is_excluded: Where a value must be left out of every reference.
        level_starts: The number of the earliest period that the reference of this period may
            contain, or `NO_LEVEL_START`.
    """

    is_acknowledged: Array
    is_excluded: Array
    level_starts: Array


def find_acknowledged_periods(
    acknowledgements: Sequence[Acknowledgement],
    dimension: DimensionHistory,
    metric: str,
    period_numbers: Array,
) -> AcknowledgedPeriods:
    """Apply `acknowledgements` to `period_numbers`, which need not be stored periods."""
    shape = len(period_numbers), len(dimension.segments)
    is_acknowledged = np.zeros(shape, bool)
    is_excluded = np.zeros(shape, bool)
    level_starts = np.full(shape, NO_LEVEL_START)
    for entry in acknowledgements:
        if entry.metrics and metric not in entry.metrics:
            continue
        has_started = period_numbers >= entry.first_period
        is_inside = has_started & (period_numbers <= entry.last_period)
        if not (has_started if entry.is_new_level else is_inside).any():
            continue
        is_match = entry.match_segments(dimension)
        is_acknowledged[np.ix_(is_inside, is_match)] = True
        if entry.is_new_level:
            cells = np.ix_(has_started, is_match)
            level_starts[cells] = np.maximum(level_starts[cells], entry.first_period)
        else:
            is_excluded[np.ix_(is_inside, is_match)] = True
    return AcknowledgedPeriods(is_acknowledged, is_excluded, level_starts)


def write_acknowledgements(path: Path, acknowledgements: Sequence[Acknowledgement]) -> None:
    entries = [
        {
            "first_period": entry.first_period,
            "last_period": entry.last_period,
            "new_level": entry.is_new_level,
            "segment": dict(entry.segment),
            "metrics": list(entry.metrics),
            "shard": entry.shard,
            "note": entry.note,
        }
        for entry in acknowledgements
    ]
    path.write_text(json.dumps(entries, indent=2) + "\n", "utf-8")


def read_acknowledgements(path: Path) -> list[Acknowledgement]:
    """Return the entries of the file at `path`, which need not exist."""
    try:
        return [
            Acknowledgement(
                first_period=int(entry["first_period"]),
                last_period=int(entry["last_period"]),
                is_new_level=entry["new_level"],
                segment=dict(entry["segment"]),
                metrics=tuple(entry["metrics"]),
                shard=entry["shard"],
                note=entry["note"],
            )
            for entry in json.loads(path.read_text("utf-8"))
        ]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not a valid list of acknowledgements ({error}); delete it, and "
            "acknowledge the incidents again"
        ) from None
