"""Changes to a history other than adding a run: restore, acknowledge, rename and prune."""

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frame_metrics.errors import format_unknown_name, format_value
from frame_metrics.evaluation.labels import format_key
from frame_metrics.history.acknowledgements import Acknowledgement, write_acknowledgements
from frame_metrics.history.directory import Version
from frame_metrics.history.period_file import (
    DamagedFileError,
    format_period_name,
    parse_period_names,
    read_period_file,
    write_period_file,
)
from frame_metrics.history.period_scores import PeriodScores
from frame_metrics.history.renaming import Renaming
from frame_metrics.history.store import HistoryStore
from frame_metrics.history.windows import DateLike, count_periods, find_spanned_periods
from frame_metrics.planning.times import Period

_ROW_COUNT_METRIC = "n"
_DAYS_PER_MONTH = 31


class VersionEntry(NamedTuple):
    """One shard of a replaced version, without its partitions."""

    version: Version
    shard: str | None
    scores: PeriodScores


def iter_version_entries(store: HistoryStore) -> Iterator[VersionEntry]:
    """Yield what can be restored, oldest version first. A damaged version is skipped."""
    for version in store.directory.list_versions():
        with suppress(DamagedFileError):
            for shard, scores in read_period_file(version.path, lambda _: False).shards.items():
                if store.shard in (None, shard):
                    yield VersionEntry(version, shard, scores)


def restore_version(store: HistoryStore, start: DateLike, version_number: int | None) -> None:
    """Restore one version, by default the latest, of each period that `start` covers."""
    with store.directory.begin_transaction() as transaction:
        versions = {}
        for entry in iter_version_entries(store):
            is_requested = version_number in (None, entry.version.number)
            periods = find_spanned_periods(entry.scores.period, start, None)
            if is_requested and entry.scores.periods[0] in periods:
                versions[entry.version.period_name] = entry.version
        if not versions:
            description = "version" if version_number is None else f"version {version_number!r}"
            owner = "period" if store.shard is None else f"shard {format_value(store.shard)} in"
            raise ValueError(
                f"the history in {store.path} has no replaced {description} of {owner} "
                f"{format_value(start)}; list_versions() or `history versions` shows what it has"
            )
        for version in versions.values():
            shards = {
                shard: scores
                for shard, scores in read_period_file(version.path).shards.items()
                if store.shard in (None, shard)
            }
            for scores in shards.values():
                store.validate_compatible(scores)
            store.stage_shards(transaction, shards, overwrite=True)


def add_acknowledgement(
    store: HistoryStore,
    start: DateLike,
    end: DateLike | None,
    *,
    segment: Mapping[str, str],
    metrics: Sequence[str],
    is_new_level: bool,
    note: str,
) -> None:
    """Store an acknowledgement, which replaces one with the same periods and scope."""
    periods = find_spanned_periods(store.read_period_near(start, end), start, end)
    entry = Acknowledgement(
        periods[0], periods[-1], is_new_level, dict(segment), tuple(metrics), store.shard, note
    )
    with store.directory.begin_transaction() as transaction:
        _validate_scope(store, entry)
        entries = [
            other
            for other in store.read_all_acknowledgements()
            if other._replace(is_new_level=is_new_level, note=note) != entry
        ]
        path = transaction.stage_file(store.acknowledgements_path)
        write_acknowledgements(path, [*entries, entry])


def _validate_scope(store: HistoryStore, entry: Acknowledgement) -> None:
    """Raise ValueError for an unknown key, which would match every segment, value or metric."""
    metrics = {_ROW_COUNT_METRIC}
    labels: dict[str, set[str]] = {}
    for scores in store.iter_periods_backwards(
        lambda spec: not entry.segment.keys().isdisjoint(spec.keys)
    ):
        metrics.update(scores.metrics)
        for dimension in map(scores.get_dimension, scores.dimensions):
            for title in dimension.keys:
                values = dimension.get_key_values(title)
                labels.setdefault(title, set()).update(map(format_key, values))
        has_segment = all(label in labels.get(title, ()) for title, label in entry.segment.items())
        if has_segment and metrics.issuperset(entry.metrics):
            return
    for title, label in entry.segment.items():
        if title not in labels:
            latest = next(store.iter_periods_backwards(lambda _: True), None)
            partitions = () if latest is None else latest.partitions
            titles = {key for partition in partitions for key in partition.dimension.keys}
            raise ValueError(format_unknown_name("key in segment:", title, sorted(titles)))
        if label not in labels[title]:
            kind = f"value of {title} in segment:"
            raise ValueError(format_unknown_name(kind, label, sorted(labels[title])))
    if unknown_metrics := sorted(set(entry.metrics) - metrics):
        raise ValueError(format_unknown_name("metric", unknown_metrics[0], sorted(metrics)))
    raise ValueError(f"the history in {store.path} has no shard {format_value(store.shard)}")


def remove_acknowledgements(store: HistoryStore, start: DateLike) -> None:
    """Remove the acknowledgements whose first period is one that `start` covers."""
    periods = find_spanned_periods(store.read_period_near(start), start, None)
    with store.directory.begin_transaction() as transaction:
        entries = store.read_all_acknowledgements()
        remaining = [
            entry
            for entry in entries
            if entry.first_period not in periods or store.shard not in (None, entry.shard)
        ]
        if len(remaining) == len(entries):
            raise ValueError(
                f"no acknowledgement starts at {format_value(start)}; list_acknowledgements() or "
                "`history acknowledgements` shows their starts"
            )
        write_acknowledgements(transaction.stage_file(store.acknowledgements_path), remaining)


def apply_renaming(store: HistoryStore, renaming: Renaming) -> None:
    """Rename in every period, replaced version and acknowledgement, in one transaction."""
    store.require_latest_settings()
    with store.directory.begin_transaction() as transaction:

        def rename_file(path: Path) -> None:
            shards = read_period_file(path).shards
            renamed = {shard: renaming.rename_period(scores) for shard, scores in shards.items()}
            write_period_file(transaction.stage_file(path), renamed)

        for path in store.directory.list_period_paths():
            rename_file(path)
        renaming.validate_names_occurred()
        for version in store.directory.list_versions():
            with suppress(DamagedFileError):
                rename_file(version.path)
        if entries := store.read_all_acknowledgements():
            renamed_entries = list(map(renaming.rename_acknowledgement, entries))
            path = transaction.stage_file(store.acknowledgements_path)
            write_acknowledgements(path, renamed_entries)


def prune_files(
    store: HistoryStore, keep: str | None, keep_replaced: str | None, *, dry_run: bool
) -> list[Path]:
    """Delete the periods and versions outside the retentions, and return their paths."""
    if keep is None and keep_replaced is None:
        raise ValueError("prune requires keep, keep_replaced or both, such as keep='400d'")
    now = dt.datetime.now(dt.UTC)
    max_age = dt.timedelta.max if keep_replaced is None else _parse_age(keep_replaced)
    settings = store.require_latest_settings()
    with store.directory.begin_transaction():
        period_paths = store.directory.list_period_paths()
        first_name = ""
        if keep is not None:
            names = [path.stem for path in period_paths]
            numbers = np.array(parse_period_names(names, settings.period))
            # A period with a mistaken date in the future must not move the retention forward.
            tomorrow = np.datetime64(now.replace(tzinfo=None) + dt.timedelta(days=1))
            [present] = settings.period.compute_numbers(np.array([tomorrow]))
            latest = int(numbers[numbers <= present].max(initial=numbers[0]))
            first = max(latest + 1 - count_periods(settings.period, "keep", keep), int(numbers[0]))
            first_name = format_period_name(settings, first)
        paths = [path for path in period_paths if path.stem < first_name]
        paths += [
            version.path
            for version in store.directory.list_versions()
            if version.period_name < first_name or now - version.replaced_at >= max_age
        ]
        if not dry_run:
            for path in paths:
                path.unlink()
    return paths


def _parse_age(text: str) -> dt.timedelta:
    if text == "0d":
        return dt.timedelta()
    try:
        period = Period.parse(text)
    except ValueError:
        raise ValueError(
            f"keep_replaced must be a duration such as 30d, or 0d; got {format_value(text)}"
        ) from None
    if period.unit == "hour":
        return dt.timedelta(hours=period.length)
    return dt.timedelta(days=period.length * (_DAYS_PER_MONTH if period.unit == "month" else 1))
