"""Adds periods to a history's directory, and reads windows of them."""

import filecmp
import os
import shutil
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from frame_metrics.engines.threads import map_parallel
from frame_metrics.errors import format_unknown_name, format_value
from frame_metrics.evaluation.labels import (
    OVERALL_DIMENSION,
    format_name_list,
    format_totals_dimension_name,
)
from frame_metrics.history import acknowledgements
from frame_metrics.history.acknowledgements import Acknowledgement
from frame_metrics.history.conflicts import (
    describe_incompatibilities,
    describe_redefined_names,
    find_overwrite_conflicts,
    have_overlapping_times,
)
from frame_metrics.history.directory import PERIOD_FILE_SUFFIX, HistoryDirectory, Transaction
from frame_metrics.history.period_file import (
    FORMAT_VERSION,
    DamagedFileError,
    DimensionFilter,
    PeriodFile,
    Shards,
    format_period_name,
    parse_period_names,
    read_period_file,
    write_period_file,
)
from frame_metrics.history.period_scores import DimensionSpec, PeriodScores
from frame_metrics.history.shards import merge_shards, validate_disjoint_totals, validate_shard_name
from frame_metrics.history.time_zones import get_named_zone
from frame_metrics.history.windows import (
    DateLike,
    ReferenceWindow,
    count_periods,
    find_first_period,
    find_last_period,
    parse_time_span,
)
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.times import Period

_NEARBY_INDICES = np.arange(-2, 3)


class HistoryStore:
    """Reads and writes the periods of a history or, if `shard` is set, of one of its shards.

    `shard` defaults to the attribute of that name of `path`, which an `fm.History` has.
    """

    def __init__(self, path: str | os.PathLike[str], shard: str | None = None) -> None:
        validate_shard_name(shard)
        self.shard: str | None = getattr(path, "shard", None) if shard is None else shard
        self.path = Path(path).absolute()
        if self.path.is_file():
            raise NotADirectoryError(
                f"history must be a directory, but {os.fspath(path)} is a file"
            )
        self.directory = HistoryDirectory(self.path)
        self.acknowledgements_path = self.path / acknowledgements.FILE_NAME

    def __fspath__(self) -> str:
        return str(self.path)

    def write_periods(self, run: PeriodScores, time_column: Hashable, *, overwrite: bool) -> None:
        """Validate and store the periods of `run` in one transaction.

        Raises:
            ValueError: `run` is incompatible with the history, or, unless `overwrite`, a stored
                period has data that `run` does not. Nothing is written in either case.
        """
        with self.directory.begin_transaction() as transaction:
            if self.follows_wall_clock(run.period, run.time_zone):
                run = run.with_wall_clock()
            self.validate_compatible(run)
            if not overwrite:
                self._validate_no_overlap(run)
            if (latest := self._read_latest_file()) is not None:
                run = replace(run, time_zone=merge_shards(latest.shards).time_zone or run.time_zone)
                if latest.format_version < FORMAT_VERSION and run.periods:
                    self._stage_upgrades(transaction, run)
            for number in run.periods:
                shards = {self.shard: run.select_period(number)}
                self.stage_shards(transaction, shards, overwrite=overwrite, time_column=time_column)

    def _stage_upgrades(self, transaction: Transaction, run: PeriodScores) -> None:
        """Rewrite older formats, whose sums a query by their readable names would skip."""
        replaced_periods = set(run.periods)
        for number, path in self._find_period_paths(run.period).items():
            if number not in replaced_periods:
                with suppress(DamagedFileError):
                    shards = read_period_file(path).shards
                    write_period_file(transaction.stage_file(path), shards)

    def stage_shards(
        self,
        transaction: Transaction,
        shards: Shards,
        *,
        overwrite: bool,
        time_column: Hashable = None,
    ) -> None:
        """Put `shards` into their period's file, and keep what they replace as a version."""
        run = next(iter(shards.values()))
        path = self.path / (format_period_name(run, run.periods[0]) + PERIOD_FILE_SUFFIX)
        try:
            stored = read_period_file(path).shards if path.exists() else {}
        except DamagedFileError:
            if not overwrite:
                raise
            stored = {}
        # A whole period cannot be stored beside shards, as it may contain their rows.
        replaces_all = None in shards or None in stored
        kept = {name: stored[name] for name in stored if not (replaces_all or name in shards)}
        replaced = {name: stored[name] for name in stored if name not in kept}
        if replaced and not overwrite:
            self._validate_no_data_loss(path, replaced, run, time_column)

        updated = {**shards, **kept}
        validate_disjoint_totals(updated)
        staged_path = transaction.stage_file(path)
        write_period_file(staged_path, updated)
        if not path.exists() or filecmp.cmp(staged_path, path, shallow=False):
            return
        if not kept:
            shutil.copyfile(path, transaction.stage_version(path))
        elif replaced:
            write_period_file(transaction.stage_version(path), replaced)

    def _validate_no_data_loss(
        self, path: Path, replaced: Shards, run: PeriodScores, time_column: Hashable
    ) -> None:
        if self.shard is not None and None in replaced:
            raise ValueError(
                f"{path} stores its period as a whole, which may contain the rows of shard "
                f"{format_value(self.shard)}. Add the period as a whole, or pass overwrite=True or "
                "--overwrite-history to replace it with this shard"
            )
        if conflicts := find_overwrite_conflicts(merge_shards(replaced), run, time_column):
            raise ValueError(
                f"this run has only part of what {path} stores: it lacks "
                f"{format_name_list(conflicts)}. Rerun with the period's complete data, exclude "
                "the period, or add separate parts as shards; overwrite=True or "
                "--overwrite-history replaces the stored data"
            )

    def _validate_no_overlap(self, run: PeriodScores) -> None:
        """Detect a change of UTC offset in times that name no time zone."""
        paths = self._find_period_paths(run.period)
        other_periods = paths.keys() - set(run.periods)
        for number in run.periods:
            for neighbor in sorted(other_periods & {number - 1, number + 1}):
                stored = None
                with suppress(DamagedFileError):
                    stored = self._read_period(paths[neighbor], _is_overall)
                added = run.select_period(number)
                if stored is not None and have_overlapping_times(stored, added):
                    raise ValueError(
                        f"the times in period {added.period_labels[0]} of this run overlap those "
                        f"in {paths[neighbor]}, so the two follow different time zones. Convert "
                        f"{format_value(run.time)} to the history's time zone; overwrite=True or "
                        "--overwrite-history stores both"
                    )

    def validate_compatible(self, run: PeriodScores) -> None:
        """Raise ValueError if `run` was scored with other settings than the latest period."""
        latest_file = self._read_latest_file()
        if latest_file is None:
            return
        latest = merge_shards(latest_file.shards)
        differences = describe_incompatibilities(latest, run) + describe_redefined_names(
            latest, run
        )
        if differences:
            raise ValueError(
                f"this run is incompatible with the history in {self.path}: "
                f"{'; '.join(differences)}. Restore those settings, rename the column in the "
                "history, or use another directory"
            )

    def read_all_acknowledgements(self) -> list[Acknowledgement]:
        self.directory.complete_commit()
        return acknowledgements.read_acknowledgements(self.acknowledgements_path)

    def read_acknowledgements(self) -> list[Acknowledgement]:
        """Return the acknowledgements, except those of other shards."""
        return [
            entry
            for entry in self.read_all_acknowledgements()
            if self.shard is None or entry.shard in (None, self.shard)
        ]

    def _read_latest_file(self) -> PeriodFile | None:
        """Return the latest undamaged file without its partitions, if there is one."""
        for path in reversed(self.directory.list_period_paths()):
            with suppress(DamagedFileError):
                return read_period_file(path, lambda _: False)
        return None

    def require_latest_settings(self) -> PeriodScores:
        """Return the latest period without its partitions. Raises ValueError if there is none."""
        latest_file = self._read_latest_file()
        if latest_file is None:
            paths = self.directory.list_period_paths()
            if not paths:
                raise ValueError(f"the history in {self.path} is empty; add a report to it first")
            latest_file = read_period_file(paths[-1])  # raises the error that names the damage
        return merge_shards(latest_file.shards)

    def iter_periods_backwards(self, dimension_filter: DimensionFilter) -> Iterator[PeriodScores]:
        """Yield each undamaged period, from the latest to the earliest."""
        for path in reversed(self.directory.list_period_paths()):
            with suppress(DamagedFileError):
                if (scores := self._read_period(path, dimension_filter)) is not None:
                    yield scores

    def follows_wall_clock(self, period: Period, time_zone: str | None) -> bool:
        """Return whether a run's hours must be numbered by local time, as in format 1.

        A new history does so for periods of several hours without a named zone. Their alignment
        with UTC would otherwise change with summer time.
        """
        if period.unit != "hour":
            return False
        latest_file = self._read_latest_file()
        if latest_file is None:
            return period.length > 1 and get_named_zone(time_zone) is None
        return merge_shards(latest_file.shards).phase is None

    def read_period_near(self, *times: DateLike | None) -> Period:
        """Return the history's period, able to convert the local `times` to period numbers.

        Hours without a named zone need the UTC offsets of the stored periods around those times.
        """
        latest = self.require_latest_settings()
        if latest.phase is None or latest.time_zone is not None:
            return latest.period
        paths = self._find_period_paths(latest.period)
        numbers = np.array(list(paths))
        utc_offsets = dict(latest.utc_offsets)
        for time in times:
            if time is None:
                continue
            bounds = latest.period.compute_numbers(parse_time_span(latest.period, "a date", time))
            indices = np.searchsorted(numbers, bounds)[:, None] + _NEARBY_INDICES
            for number in np.unique(numbers.take(indices, mode="clip")).tolist():
                with suppress(DamagedFileError):
                    shards = read_period_file(paths[number], lambda _: False).shards
                    utc_offsets |= merge_shards(shards).utc_offsets
        return replace(latest, utc_offsets=utc_offsets).period

    def resolve_window(
        self, last: str | None, start: DateLike | None, end: DateLike | None
    ) -> range:
        """Return the period numbers that the options `last`, `start` and `end` select."""
        period = self.read_period_near(start, end)
        stored_periods = self._find_period_paths(period).keys()
        final = max(stored_periods) if end is None else find_last_period(period, "end", end)
        if last is not None and start is not None:
            raise ValueError("a window takes last= or start=, not both; omit one of them")
        if last is not None:
            first = final + 1 - count_periods(period, "last", last)
        elif start is not None:
            first = find_first_period(period, "start", start)
        else:
            first = min(stored_periods)
        return range(first, final + 1)

    def read_reference_periods(
        self, run: PeriodScores, windows: Iterable[ReferenceWindow], recent_count: int
    ) -> PeriodScores | None:
        """Return the stored periods that a report on `run` needs, in the dimensions of `run`.

        Those are the periods in any of `windows` and the `recent_count` periods before the run,
        except those that the run replaces. Raises ValueError if `run` is incompatible.
        """
        self.validate_compatible(run)
        if not run.periods:
            return None
        paths = self._find_period_paths(run.period)
        stored_periods = np.array(list(paths), np.int64)
        selected = set(range(run.periods[0] - recent_count, run.periods[0]))
        for window in windows:
            selected.update(window.filter_periods(run.period, stored_periods, run.periods).tolist())
        dimensions = run.dimensions
        return self._read_periods(
            run.period, selected - set(run.periods), lambda spec: spec.name in dimensions
        )

    def find_stored_periods(self, period: Period, windows: Sequence[range]) -> set[int]:
        """Return the numbers of the stored periods that are in any of `windows`."""
        numbers = self._find_period_paths(period)
        return {number for number in numbers if any(number in window for window in windows)}

    def read_window(
        self, periods: Container[int], dimension_filter: DimensionFilter = lambda _: True
    ) -> PeriodScores:
        """Return the stored periods among `periods`. Raises ValueError if there is none."""
        period = self.require_latest_settings().period
        scores = self._read_periods(period, periods, dimension_filter)
        if scores is None:
            paths = list(self._find_period_paths(period).values())
            owner = "" if self.shard is None else f" of shard {format_value(self.shard)}"
            raise ValueError(
                f"the window contains no stored period{owner}; the history runs from "
                f"{paths[0].stem} to {paths[-1].stem}"
            )
        return scores

    def read_dimension(
        self, periods: Container[int], keys: Sequence[str], totals: Sequence[str]
    ) -> tuple[PeriodScores, str]:
        """Read the dimension on `totals` that has `keys` and the fewest other keys.

        Returns:
            The stored periods among `periods`, and the name of that dimension.
        """

        def is_exact_match(spec: DimensionSpec) -> bool:
            return set(spec.totals) == set(totals) and set(spec.keys) == set(keys)

        scores = self.read_window(periods, is_exact_match)
        if scores.partitions:
            return scores, scores.partitions[-1].dimension.name
        available: list[DimensionSpec] = []

        def collect_dimension(spec: DimensionSpec) -> bool:
            available.append(spec)
            return False

        for number, path in self._find_period_paths(scores.period).items():
            if number in periods:
                self._read_period(path, collect_dimension)
        candidates = [
            spec
            for spec in reversed(available)  # the latest period breaks ties
            if set(spec.totals) == set(totals) and set(spec.keys) >= set(keys)
        ]
        if not candidates:
            requested_name = format_totals_dimension_name(totals, keys)
            known_names = [spec.name for spec in available]
            raise ValueError(
                format_unknown_name("dimension in this window:", requested_name, known_names)
            )
        name = min(candidates, key=lambda spec: len(spec.keys)).name
        scores = self.read_window(periods, lambda spec: spec.name == name)
        if not scores.partitions:
            raise ValueError(
                f"no period in this window has the dimension {name} in all of its shards; "
                "read one shard with History(path, shard=...)"
            )
        return scores, name

    def _read_period(self, path: Path, dimension_filter: DimensionFilter) -> PeriodScores | None:
        shards = read_period_file(path, dimension_filter).shards
        return merge_shards(shards) if self.shard is None else shards.get(self.shard)

    def _read_periods(
        self, period: Period, numbers: Container[int], dimension_filter: DimensionFilter
    ) -> PeriodScores | None:
        paths = [
            path for number, path in self._find_period_paths(period).items() if number in numbers
        ]
        results = map_parallel(lambda path: self._read_period(path, dimension_filter), paths)
        stored = [scores for scores in results if scores is not None]
        for scores in stored:
            if differences := describe_incompatibilities(scores, stored[-1]):
                raise ValueError(
                    f"the periods {scores.period_labels[0]} and {stored[-1].period_labels[0]} in "
                    f"{self.path} are incompatible: {'; '.join(differences)}. "
                    "Move one of them to another directory"
                )
        return _concatenate_periods(stored) if stored else None

    def _find_period_paths(self, period: Period) -> dict[int, Path]:
        """Return each stored period's file by its number, earliest first."""
        paths = self.directory.list_period_paths()
        numbers = parse_period_names([path.stem for path in paths], period)
        return dict(zip(numbers, paths, strict=True))


def _is_overall(spec: DimensionSpec) -> bool:
    return spec.name == OVERALL_DIMENSION


def _concatenate_periods(stored: Sequence[PeriodScores]) -> PeriodScores:
    """Join periods in ascending order. Later ones define the metrics and come first in lists."""
    actuals: dict[str, str] = {}
    metrics: dict[str, Metric] = {}
    for scores in reversed(stored):
        actuals |= scores.actual_columns
        for name, metric in scores.metrics.items():
            metrics.setdefault(name, metric)
    return replace(
        stored[-1],
        options={**stored[-1].options, "actual": list(actuals.values())},
        models=list(actuals),
        metrics=metrics,
        periods=[number for scores in stored for number in scores.periods],
        partitions=[partition for scores in stored for partition in scores.partitions],
        failed_checks={
            number: checks for scores in stored for number, checks in scores.failed_checks.items()
        },
        utc_offsets={
            number: offset for scores in stored for number, offset in scores.utc_offsets.items()
        },
        shard_names={
            number: names for scores in stored for number, names in scores.shard_names.items()
        },
    )
