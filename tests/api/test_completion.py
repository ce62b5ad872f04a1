"""IPython completes the accessor's methods after a call."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell("import pandas as pd, polars as pl, frame_metrics; df = pd.DataFrame({'k': [1]})")
for line in ['x = pl.col("y").regmetrics.a2', 'df.groupby("k").regmetrics.wor']:
    with provisionalcompleter():
        completions = shell.Completer.completions(line, len(line))
        print(*{line[: completion.start] + completion.text for completion in completions})
"""


@pytest.mark.slow
def test_completer_completes_method_after_call(tmp_path):
    pytest.importorskip("IPython")
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    stdout = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert stdout.splitlines() == [
        'x = pl.col("y").regmetrics.a20',
        'df.groupby("k").regmetrics.worst_rows',
    ]
