"""`fm.History`: stores the periods of reports, and answers queries over any window of them."""

import os
import warnings
from collections.abc import Container, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from frame_metrics.api.report import Report
from frame_metrics.errors import format_value, truncate_text
from frame_metrics.evaluation.dimension_scores import format_key_title
from frame_metrics.evaluation.labels import format_key
from frame_metrics.history import maintenance, queries
from frame_metrics.history.decomposition import decompose_change
from frame_metrics.history.period_scores import (
    ACTUAL_COUNT,
    PREDICTION_COUNT,
    DimensionHistory,
    PeriodScores,
    WindowOmission,
)
from frame_metrics.history.renaming import Renaming
from frame_metrics.history.store import HistoryStore
from frame_metrics.history.windows import (
    DateLike,
    ReferenceWindow,
    format_period_label,
    parse_output_period,
)
from frame_metrics.metrics.registry import MetricLike, resolve_metric
from frame_metrics.planning.column_names import Columns, get_label, to_list
from frame_metrics.planning.computed_keys import PeriodKey


class HistoryWarning(UserWarning):
    """A result omits a metric, or some periods of its window lack the requested data."""


class History:
    """The scores and aggregate state of many runs, in a directory with a Parquet file per period.

    No input rows are stored. A query selects a window with `last`, or with `start` and `end`; with
    none of them, it covers every period.

    Args:
        path: The directory. The first `add` creates it, but its parent must exist.
        shard: Restricts the history to one shard: queries and drift checks read only that shard,
            and `add`, `restore` and `acknowledge` apply to it.
    """

    def __init__(self, path: str | os.PathLike[str], *, shard: str | None = None) -> None:
        self._store = HistoryStore(path, shard)

    @property
    def path(self) -> Path:
        """The absolute path of the directory."""
        return self._store.path

    @property
    def shard(self) -> str | None:
        """The shard that this history is restricted to, or None."""
        return self._store.shard

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        shard = "" if self.shard is None else f", shard={self.shard!r}"
        return f"History({str(self.path)!r}{shard})"

    def add(self, report: Report, *, shard: str | None = None, overwrite: bool = False) -> None:
        """Store each period of a report. What it replaces can be restored until it is pruned.

        Args:
            report: A report that was computed from rows, with `time` and `every`.
            shard: The name of the part of each period that the report covers, such as "eu". Shards
                merge, and a report replaces only its own. By default, it covers whole periods.
            overwrite: Whether to replace a period even if it is damaged, or has rows, segments,
                models or metrics that the report lacks. By default, that raises ValueError and
                stores nothing.
        """
        if not isinstance(report, Report):
            raise TypeError(
                f"report must be the result of regmetrics.report, not a {type(report).__name__}"
            )
        recording = report.recording
        if recording is not None and recording.omitted_dimensions:
            omitted_dimensions = ", ".join(recording.omitted_dimensions)
            raise ValueError(
                f"the report has no scores by period for {omitted_dimensions}; "
                "pass history= to regmetrics.report"
            )
        run = report.run_periods
        if recording is None or run is None:
            raise ValueError(
                "the report has no periods; compute it from rows, with time= and every="
            )
        store = HistoryStore(self, shard)
        store.write_periods(run, recording.period.column, overwrite=overwrite)

    def restore(
        self, period: DateLike, *, shard: str | None = None, version: int | None = None
    ) -> None:
        """Restore replaced data of a period. What that replaces becomes a version in turn.

        Args:
            period: A date in the period. In an hourly history, a date selects all of its hours.
            shard: The shard to restore. By default, whatever the version holds.
            version: A number from `list_versions`. By default, the latest version.
        """
        maintenance.restore_version(HistoryStore(self, shard), period, version)

    def list_versions(self) -> pd.DataFrame:
        """Return the `period`, `version`, `shard` and `replaced_at` of what can be restored."""
        rows = [
            (scores.period_labels[0], version.number, shard, version.replaced_at)
            for version, shard, scores in maintenance.iter_version_entries(self._store)
        ]
        return pd.DataFrame(rows, columns=["period", "version", "shard", "replaced_at"])

    def acknowledge(
        self,
        start: DateLike,
        end: DateLike | None = None,
        *,
        segment: Mapping[Any, object] | None = None,
        metrics: MetricLike | Sequence[MetricLike] = (),
        new_level: bool = False,
        note: str = "",
    ) -> None:
        """Stop the periods of a known incident from failing drift checks. Queries keep them.

        Args:
            start: A date in the first period, which need not be stored.
            end: A date in the last period. By default, `start`.
            segment: The key values of the affected rows, such as `{"zone": "west"}`. This covers
                every segment that can contain those rows, including the overall one.
            metrics: The names of the affected metrics, or "n". By default, all.
            new_level: Whether to accept the change, so that later periods are compared only with
                those from `start` on. By default, the periods are excluded from every reference.
            note: An explanation, which `list_acknowledgements` shows.
        """
        maintenance.add_acknowledgement(
            self._store,
            start,
            end,
            segment={
                format_key_title(key): format_key(value)
                for key, value in _require_mapping("segment", segment).items()
            },
            metrics=_get_metric_names(metrics),
            is_new_level=bool(new_level),
            note=str(note),
        )

    def unacknowledge(self, start: DateLike) -> None:
        """Remove acknowledgements.

        Args:
            start: A date in their first period.
        """
        maintenance.remove_acknowledgements(self._store, start)

    def list_acknowledgements(self) -> pd.DataFrame:
        """Return the `start`, `end`, `segment`, `metrics`, `shard`, `new_level` and `note`."""
        rows = []
        if entries := self._store.read_acknowledgements():
            period = self._store.require_latest_settings().period
            rows = [
                (
                    format_period_label(period, entry.first_period),
                    format_period_label(period, entry.last_period),
                    ", ".join(f"{title}={label}" for title, label in entry.segment.items()),
                    ", ".join(entry.metrics),
                    entry.shard,
                    entry.is_new_level,
                    entry.note,
                )
                for entry in entries
            ]
        columns = ["start", "end", "segment", "metrics", "shard", "new_level", "note"]
        return pd.DataFrame(rows, columns=columns)

    def rename(
        self,
        *,
        columns: Mapping[str, str] | None = None,
        models: Mapping[str, str] | None = None,
        segments: Mapping[str, Mapping[Any, Hashable]] | None = None,
    ) -> None:
        """Rename in every period, shard, version and acknowledgement, or in none on an error.

        Args:
            columns: New names of key, time, actual and weight columns, as `{"zone": "region"}`.
            models: New names of models, as `{"yhat": "forecast"}`.
            segments: New values by a key's old name, as `{"zone": {"west": "W"}}`. Segments that
                get the same value are merged.
        """
        renaming = Renaming(
            columns=_to_names("columns", columns),
            models=_to_names("models", models),
            segments={
                format_key_title(key): {
                    format_key(old_value): new_value
                    for old_value, new_value in _require_mapping(
                        f"segments[{key!r}]", values
                    ).items()
                }
                for key, values in _require_mapping("segments", segments).items()
            },
        )
        if not (renaming.columns or renaming.models or renaming.segments):
            raise ValueError("rename requires columns, models or segments; pass at least one")
        maintenance.apply_renaming(self._store, renaming)

    def prune(
        self, *, keep: str | None = None, keep_replaced: str | None = None, dry_run: bool = False
    ) -> list[Path]:
        """Permanently delete old periods and replaced versions, and return their files.

        Args:
            keep: The span of periods to keep, such as "400d", up to the latest period that is not
                in the future. Earlier periods are deleted with their versions.
            keep_replaced: How long a version is kept after it was replaced, such as "30d"; "0d"
                deletes all. By default, as long as its period.
            dry_run: Whether to delete nothing.
        """
        if self.shard is not None:
            raise ValueError(
                f"prune deletes whole periods, not only shard {format_value(self.shard)}; "
                "call it on a History without shard"
            )
        return maintenance.prune_files(self._store, keep, keep_replaced, dry_run=dry_run)

    def evaluate(
        self,
        *,
        by: Columns | None = None,
        metrics: MetricLike | Sequence[MetricLike] = (),
        last: str | None = None,
        start: DateLike | None = None,
        end: DateLike | None = None,
        every: str | None = None,
        sum_to: Columns | None = None,
    ) -> pd.DataFrame:
        """Return the pandas table that `evaluate` would give on the rows of a window.

        Args:
            by: Some or all keys of a stored dimension.
            metrics: Names of stored metrics. By default, all that can be merged over the window.
            last: The window's duration, such as "28d", up to `end` or the latest period.
            start: The earliest date on which a period of the window starts.
            end: The latest date on which a period of the window starts.
            every: The length of an additional period key, such as "1w".
            sum_to: The keys of a stored level of totals.
        """
        window = self._store.resolve_window(last, start, end)
        keys = to_list(by)
        if every is None:
            keys, every = _extract_period_key(keys, self._store.require_latest_settings().time)
        scores, dimension, grouping = self._read_grouped(window, keys, sum_to)
        output_period = None if every is None else parse_output_period(scores.period, every)
        merges_periods = len(window) != 1 and output_period != scores.period
        merges_segments = len(grouping.keys) < len(dimension.keys)
        names, omissions = queries.select_metrics(
            scores,
            dimension,
            _get_metric_names(metrics),
            must_merge=merges_periods or merges_segments,
        )
        _warn_of_omissions(omissions + queries.find_omissions(scores, dimension, names, window))
        return queries.build_evaluation_frame(scores, dimension, names, grouping, output_period)

    def explain(
        self,
        metric: MetricLike,
        *,
        by: Columns,
        against: str,
        last: str | None = None,
        start: DateLike | None = None,
        end: DateLike | None = None,
        sum_to: Columns | None = None,
    ) -> pd.DataFrame:
        """Decompose the change in a metric into each segment's mix and rate effects.

        `mix` is due to the change in the segment's share, and `rate` to the change in its own
        value (Kitagawa's decomposition). For each model, they sum to the overall change.

        Args:
            metric: A stored mean, total or ratio of sums, or a function of one, such as RMSE.
            by: Some or all keys of a stored dimension.
            against: The reference: a duration that precedes the window, such as "28d", or two
                dates, such as "2026-07-01..2026-07-28".
            last: The window's duration, such as "7d", up to `end` or the latest period.
            start: The earliest date on which a period of the window starts.
            end: The latest date on which a period of the window starts.
            sum_to: The keys of a stored level of totals.
        """
        window = self._store.resolve_window(last, start, end)
        reference_window = ReferenceWindow("against", against)
        period = self._store.read_period_near(*reference_window.dates)
        reference = reference_window.get_periods(period, window.start)
        stored_periods = self._store.find_stored_periods(period, [reference, window])
        scores, dimension, grouping = self._read_grouped(stored_periods, by, sum_to)
        [name], _ = queries.select_metrics(
            scores, dimension, _get_metric_names([metric]), must_merge=True
        )
        descriptions = {"the window": window, f"against={truncate_text(against)}": reference}
        for description, periods in descriptions.items():
            if not any(number in periods for number in dimension.get_metric_periods(name)):
                raise ValueError(
                    f"the history has no {name} by {dimension.name} in {description}; "
                    "choose periods that it has stored"
                )
            _warn_of_omissions(queries.find_omissions(scores, dimension, [name], periods))
        change = decompose_change(
            dimension, name, reference, window, dimension.models, grouping.group_indices
        )
        return queries.build_decomposition_frame(dimension.models, grouping, change)

    def report(
        self,
        *,
        metrics: MetricLike | Sequence[MetricLike] = (),
        last: str | None = None,
        start: DateLike | None = None,
        end: DateLike | None = None,
        title: str = "Model history",
    ) -> Report:
        """Return a report on a window, with every stored dimension but no checks or row plots.

        Args:
            metrics: Names of stored metrics. By default, all that can be merged over the window.
            last: The window's duration, such as "28d", up to `end` or the latest period.
            start: The earliest date on which a period of the window starts.
            end: The latest date on which a period of the window starts.
            title: The title of the page.
        """
        window = self._store.resolve_window(last, start, end)
        scores = self._store.read_window(window)
        dimensions = [scores.get_dimension(name) for name in scores.dimensions]
        overall, *other_dimensions = dimensions
        names, omissions = queries.select_metrics(
            scores, overall, _get_metric_names(metrics), must_merge=len(window) > 1
        )
        omissions += queries.find_omissions(scores, overall, names, window)
        for dimension in other_dimensions:
            omissions += [
                omission
                for omission in queries.find_omissions(scores, dimension, [], window)
                if omission.kind == "dimension"
            ]
        tables = queries.build_report_scores(scores, dimensions, names)
        return Report(
            title=title,
            scores=tables,
            metrics={name: scores.metrics[name] for name in names},
            options=scores.options,
            shared_scores=tables if _can_rank_models(scores, overall, omissions) else None,
            omissions=omissions,
            stored_periods=scores,
        )

    def _read_grouped(
        self, periods: Container[int], by: Columns | None, sum_to: Columns | None
    ) -> tuple[PeriodScores, DimensionHistory, queries.SegmentGrouping]:
        """Read the smallest dimension that has the keys `by`, and group its segments by them."""
        titles = {get_label(key): format_key_title(key) for key in to_list(by)}
        totals = [format_key_title(key) for key in to_list(sum_to)]
        scores, name = self._store.read_dimension(periods, list(titles.values()), totals)
        dimension = scores.get_dimension(name)
        return scores, dimension, queries.group_segments(dimension, titles)


def _require_mapping(parameter: str, value: object) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{parameter} must be a dict, not {format_value(value)}")
    return value or {}


def _to_names(parameter: str, value: object) -> dict[str, str]:
    return {str(old): str(new) for old, new in _require_mapping(parameter, value).items()}


def _extract_period_key(keys: list[Hashable], time: str) -> tuple[list[Hashable], str | None]:
    """Remove a period key of the column `time` from `keys`, and return its length as `every`."""
    for key in keys:
        if isinstance(key, PeriodKey) and str(key.column) == time:
            return [other for other in keys if other != key], key.every
    return keys, None


def _get_metric_names(metrics: MetricLike | Sequence[MetricLike]) -> list[str]:
    """Text is not resolved, so that a stored custom metric can be read without its code."""
    return [
        metric if isinstance(metric, str) else resolve_metric(metric).name
        for metric in to_list(metrics)
    ]


def _can_rank_models(
    scores: PeriodScores, overall: DimensionHistory, omissions: Sequence[WindowOmission]
) -> bool:
    """Return whether all models were scored on the same rows and the same actuals."""
    if len(scores.models) == 1:
        return True
    return (
        np.array_equal(overall.columns[ACTUAL_COUNT], overall.columns[PREDICTION_COUNT])
        and all(omission.kind != "model" for omission in omissions)
        and len(set(to_list(scores.options["actual"]))) == 1
    )


def _warn_of_omissions(omissions: Sequence[WindowOmission]) -> None:
    if omissions:
        warnings.warn("; ".join(map(str, omissions)), HistoryWarning, stacklevel=3)
