"""What a check requires, as plain values that the page describes and the JSON stores."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from frame_metrics.checks.check import DEFAULT_MAX_MISSING, DEFAULT_MAX_MISSING_ACTUALS, Check
from frame_metrics.evaluation.dimension_scores import format_key_title
from frame_metrics.planning.column_names import to_list


class Requirement(NamedTuple):
    """The settings of a `Check`, with keys as their titles, and None for a default limit.

    `reference` is the baseline, or the file name of the previous report.
    """

    min: float | None
    max: float | None
    window: str | None
    reference: str | None
    allowed_worsening: float
    is_relative: bool
    drift: str | None
    min_change: float
    totals: Sequence[str]
    by: Sequence[str]
    model: str | None
    min_rows: int
    max_missing: float | None
    max_missing_actuals: float | None
    as_of: str | None
    sure: float | None

    @staticmethod
    def from_check(check: Check) -> Requirement:
        reference = check.baseline if check.previous is None else Path(check.previous).name
        return Requirement(
            min=_to_float(check.min),
            max=_to_float(check.max),
            window=check.window,
            reference=None if reference is None else str(reference),
            allowed_worsening=float(check.allowed_worsening),
            is_relative=check.relative,
            drift=check.drift,
            min_change=float(check.min_change),
            totals=list(map(format_key_title, to_list(check.totals))),
            by=list(map(format_key_title, to_list(check.by))),
            model=None if check.predicted is None else str(check.predicted),
            min_rows=int(check.min_rows),
            max_missing=_to_float(check.max_missing, DEFAULT_MAX_MISSING),
            max_missing_actuals=_to_float(check.max_missing_actuals, DEFAULT_MAX_MISSING_ACTUALS),
            as_of=None if check.as_of is None else check.as_of.isoformat(" ", "minutes"),
            sure=_to_float(check.sure),
        )


def _to_float(value: float | None, default: float | None = None) -> float | None:
    return None if value is None or value == default else float(value)
