"""The history's directory: file names, the writers' lock, and transactions over several files.

A writer puts its files in `.staging`, and commits by renaming that directory to `.commit`. It then
moves each file to its destination. If it is killed, the next process discards `.staging` or
completes `.commit`, so a change takes effect entirely or not at all.
"""

import datetime as dt
import os
import re
import shutil
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

lazy import filelock

LOCK_TIMEOUT_SECONDS = 600
PERIOD_FILE_SUFFIX = ".parquet"

_VERSIONS_DIRECTORY = "_replaced"
_PERIOD_NAME = r"\d{4}-\d\d-\d\d(?:T\d\d(?:\d\dZ)?)?"
_PERIOD_FILE_NAME = re.compile(rf"{_PERIOD_NAME}\.parquet")
# The suffix keeps these files out of a recursive search for Parquet files.
_VERSION_FILE_NAME = re.compile(rf"({_PERIOD_NAME})\.(\d+)\.(\d{{8}}T\d{{6}}Z)\.bak")
_TIMESTAMP_FORMAT = "%Y%m%dT%H%M%SZ"


class Version(NamedTuple):
    """A period file that holds replaced data. `number` counts the versions of a period from 1."""

    period_name: str
    number: int
    replaced_at: dt.datetime
    path: Path


class HistoryDirectory:
    """The files of a history. The directory need not exist yet, but its parent must."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._staging_path = path / ".staging"
        self._commit_path = path / ".commit"
        self._validate_parent()

    def _validate_parent(self) -> None:
        if not self.path.parent.is_dir():
            raise FileNotFoundError(
                f"the parent directory of history {self.path} does not exist; "
                f"create or mount {self.path.parent}"
            )

    def list_period_paths(self) -> list[Path]:
        """Return the period files, earliest first. Other files are ignored."""
        if not self.path.exists():
            self._validate_parent()
            return []
        self.complete_commit()
        names = filter(_PERIOD_FILE_NAME.fullmatch, os.listdir(self.path))  # noqa: PTH208
        return [self.path / name for name in sorted(names)]

    def list_versions(self) -> list[Version]:
        """Return the replaced versions, ordered by period and number."""
        self.complete_commit()
        versions = []
        for path in (self.path / _VERSIONS_DIRECTORY).glob("*.bak"):
            if match := _VERSION_FILE_NAME.fullmatch(path.name):
                replaced_at = dt.datetime.fromisoformat(match[3])
                versions.append(Version(match[1], int(match[2]), replaced_at, path))
        return sorted(versions)

    def complete_commit(self) -> None:
        """Wait for a writer that is moving its files, or take over from one that was killed."""
        if self._commit_path.exists():
            with self._lock():
                pass

    @contextmanager
    def begin_transaction(self) -> Generator[Transaction]:
        """Hold the lock, and commit the staged files unless the block raises."""
        self._validate_parent()
        self.path.mkdir(exist_ok=True)
        with self._lock():
            (self._staging_path / _VERSIONS_DIRECTORY).mkdir(parents=True)
            try:
                yield Transaction(self, self._staging_path)
                for path in _list_files(self._staging_path):
                    _sync_file(path, self.path / path.relative_to(self._staging_path))
                self._staging_path.rename(self._commit_path)
            finally:
                self._recover()

    @contextmanager
    def _lock(self) -> Generator[None]:
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
        except filelock.Timeout:
            raise TimeoutError(
                f"another process has held the lock of history {self.path} for "
                f"{LOCK_TIMEOUT_SECONDS} s; stop that process, or try again later"
            ) from None
        try:
            self._recover()
            yield
        finally:
            lock.release()

    def _recover(self) -> None:
        """Discard uncommitted files, and move committed files to their destinations."""
        if self._staging_path.exists():
            shutil.rmtree(self._staging_path)
        if self._commit_path.exists():
            for path in _list_files(self._commit_path):
                destination = self.path / path.relative_to(self._commit_path)
                destination.parent.mkdir(exist_ok=True)
                path.replace(destination)
            shutil.rmtree(self._commit_path)


class Transaction:
    """Hands out the temporary paths of the files that a writer creates or replaces."""

    def __init__(self, directory: HistoryDirectory, staging_path: Path) -> None:
        self._directory = directory
        self._staging_path = staging_path
        self._version_numbers: dict[str, int] | None = None

    def stage_file(self, destination: Path) -> Path:
        """Return an empty file that will replace `destination`, and inherit its permissions."""
        path = self._staging_path / destination.relative_to(self._directory.path)
        # The existing file may be private, so its replacement is private while it is written.
        path.touch(0o600 if destination.exists() else 0o666)
        return path

    def stage_version(self, period_path: Path) -> Path:
        """Return an empty file that will be the next version of the existing `period_path`."""
        if self._version_numbers is None:
            versions = self._directory.list_versions()
            self._version_numbers = {version.period_name: version.number for version in versions}
        number = self._version_numbers.get(period_path.stem, 0) + 1
        timestamp = dt.datetime.now(dt.UTC).strftime(_TIMESTAMP_FORMAT)
        name = f"{period_path.stem}.{number}.{timestamp}.bak"
        path = self._staging_path / _VERSIONS_DIRECTORY / name
        path.touch(period_path.stat().st_mode | 0o600)
        return path


def _list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def _sync_file(path: Path, destination: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())  # otherwise a power failure could leave an empty destination
    if destination.exists():
        shutil.copymode(destination, path)
