"""Run test code in a new interpreter, so that a crash or a deadlock does not terminate pytest."""

import subprocess
import sys
import textwrap
from pathlib import Path

TIMEOUT_SECONDS = 180
REPOSITORY_ROOT = Path(__file__).parents[2]


def run_python(source):
    """Run `source` with the fault handler enabled, and return the process."""
    return subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source)],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        cwd=REPOSITORY_ROOT,
    )


def assert_runs_cleanly(source):
    """Assert that `source` exits with 0 and that no finalizer raised an exception."""
    process = run_python(source)
    assert process.returncode == 0, process.stderr
    assert "Exception ignored" not in process.stderr
