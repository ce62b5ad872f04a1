"""The configuration of a report, shared by the accessor and the command."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from frame_metrics.checks.check import Check
from frame_metrics.errors import require_choice
from frame_metrics.evaluation.dimensions import (
    DEFAULT_BIN_COUNT,
    BinCounts,
    KeyTuple,
    Segmentation,
    normalize_segments,
)
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.planning.column_names import Columns, get_source_columns, omit_none, to_list
lazy from frame_metrics.history.store import HistoryStore

# An alias is evaluated lazily. A dataclass field annotation would import pyarrow with the store.
type OptionalHistory = HistoryStore | None

DEFAULT_TITLE = "Model report"
DIAGNOSTIC_SECTIONS = (
    "parity",
    "calibration",
    "tolerance",
    "residuals",
    "qq",
    "pit",
    "coverage",
    "wis",
    "intervals",
)
SECTIONS = ("models", "horizons", "time", "segments", *DIAGNOSTIC_SECTIONS, "notes", "definitions")


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """What a report contains in addition to the metrics of its query.

    Each entry of `totals` has the keys of one aggregation level. `sections` is None to select the
    sections of the page from the data.
    """

    segmentation: Segmentation = field(default_factory=Segmentation)
    totals: Sequence[KeyTuple] = ()
    checks: Sequence[Check] = ()
    confidence: ConfidenceOptions | None = None
    history: OptionalHistory = None
    row_ids: Sequence[Hashable] = ()
    title: str = DEFAULT_TITLE
    sections: tuple[str, ...] | None = None

    @classmethod
    def from_options(
        cls,
        *,
        segments: object = None,
        by: object = None,
        bins: BinCounts = DEFAULT_BIN_COUNT,
        time: Hashable | None = None,
        every: str | None = None,
        totals: object = None,
        history: str | os.PathLike[str] | None = None,
        checks: Sequence[Check | str] | Check | str = (),
        ci: float | None = None,
        cluster: Columns | None = None,
        folds: Columns | None = None,
        seed: int = 0,
        row_ids: Columns | None = None,
        title: str = DEFAULT_TITLE,
        sections: str | Sequence[str] | None = None,
    ) -> Self:
        """Normalize and validate the keyword arguments of `df.regmetrics.report`."""
        return cls(
            segmentation=Segmentation(normalize_segments(segments, by), bins, time, every),
            totals=normalize_segments(totals),
            checks=[
                check if isinstance(check, Check) else Check.parse(check)
                for check in to_list(checks)
            ],
            confidence=ConfidenceOptions.from_arguments(ci, cluster, seed, folds),
            history=None if history is None else HistoryStore(history),
            row_ids=to_list(row_ids),
            title=title,
            sections=None if sections is None else tuple(to_list(sections)),
        )

    def __post_init__(self) -> None:
        for section in self.sections or ():
            require_choice("sections", section, SECTIONS)
        if self.history is not None and self.segmentation.period is None:
            raise ValueError("history requires time and every, which define its periods; pass both")
        for check in self.checks:
            if self.history is None and (check.drift is not None or check.window is not None):
                name = "window" if check.drift is None else "drift"
                raise ValueError(
                    f"a check with {name} requires history; pass the history's directory"
                )
            if check.is_freshness and self.segmentation.period is None:
                raise ValueError("a check of freshness requires time and every; pass both")

    @property
    def levels(self) -> dict[KeyTuple, list[KeyTuple]]:
        """For the keys of each level of totals, the columns that it is segmented by.

        Key tuples that differ only in order are one level, in the order that was listed first.
        """
        requested: list[tuple[KeyTuple, KeyTuple]] = [(keys, ()) for keys in self.totals]
        for check in self.checks:
            requested.append((tuple(to_list(check.totals)), tuple(to_list(check.by))))
        first_orders: dict[frozenset[Hashable], KeyTuple] = {}
        levels: dict[KeyTuple, list[KeyTuple]] = {}
        for keys, columns in requested:
            if keys:
                level = first_orders.setdefault(frozenset(keys), keys)
                levels.setdefault(level, []).append(columns)
        return levels

    @property
    def totals_columns(self) -> list[Hashable]:
        """The keys of all levels of totals."""
        return list(dict.fromkeys(key for keys in self.levels for key in keys))

    @property
    def checked_by(self) -> list[object]:
        """The `by` of each check on rows, as opposed to totals."""
        return [check.by for check in self.checks if check.totals is None]

    @property
    def segment_columns(self) -> list[Hashable]:
        """The columns that segment the rows, except time."""
        entries = [*self.segmentation.segments, *map(to_list, self.checked_by)]
        columns = dict.fromkeys(column for entry in entries for column in entry)
        return [column for column in columns if column not in omit_none(self.segmentation.time)]

    @property
    def columns(self) -> list[Hashable]:
        """The columns that the report reads in addition to those of its query."""
        return get_source_columns(
            [*self.segment_columns, self.segmentation.time, *self.row_ids, *self.totals_columns]
        )

    @property
    def baselines(self) -> list[Hashable]:
        return omit_none(*(check.baseline for check in self.checks))

    @property
    def compares_models(self) -> bool:
        """Whether a check or a significance test pairs the rows of two models."""
        return bool(self.baselines or self.confidence)

    @property
    def previous_paths(self) -> list[Path]:
        """The stored reports that checks compare with."""
        return [Path(check.previous) for check in self.checks if check.previous is not None]
