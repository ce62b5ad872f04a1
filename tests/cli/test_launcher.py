"""An interrupt ends the command with exit code 130 and no traceback."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Sends SIGINT to its own process when the module named by the first argument is imported.
INTERRUPT_ON_IMPORT = """
import signal, sys

module_name = sys.argv.pop(1)

class InterruptingFinder:
    def find_spec(self, name, path, target=None):
        if name == module_name:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, InterruptingFinder())
from frame_metrics_launcher import main
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("module_name", ["frame_metrics", "numpy", "polars", "click", "pyarrow"])
def test_main_exits_without_traceback_on_interrupt_during_import(tmp_path, module_name):
    input_path = tmp_path / "input.csv"
    input_path.write_text("y,p\n1,2\n")
    arguments = ["report", input_path, "--actual", "y", "--predicted", "p"]
    process = subprocess.run(
        [sys.executable, "-c", INTERRUPT_ON_IMPORT, module_name, *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (130, "")
