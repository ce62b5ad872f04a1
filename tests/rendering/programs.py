"""Find the external programs that some tests run."""

import os
import shutil

import pytest


def find_program(name):
    """Return the path of `name`. Without it, skip, or fail if FRAME_METRICS_REQUIRE_PROGRAMS."""
    path = shutil.which(name)
    if path is None:
        stop_test = pytest.fail if os.environ.get("FRAME_METRICS_REQUIRE_PROGRAMS") else pytest.skip
        stop_test(f"{name} is not on PATH")
    return path
