"""Atomic replacement of a file."""

import os
import secrets
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Generator[Path]:
    """Yield a hidden temporary path, which replaces `path` unless the block raises.

    A symbolic link is followed, and an existing file's permissions are preserved.
    """
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        # The existing file may be private, so its replacement is private while it is written.
        temporary_path.touch(0o600 if target_path.exists() else 0o666, exist_ok=False)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())  # otherwise a power failure could leave an empty target
        if target_path.exists():
            temporary_path.chmod(target_path.stat().st_mode)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
