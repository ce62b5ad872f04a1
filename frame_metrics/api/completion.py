"""Tab completion after `pl.col("y").regmetrics.` in IPython and Jupyter.

IPython infers the result of a call by static analysis, which cannot see a registered accessor.
"""

import re
import sys

lazy from IPython.core.completer import CompletionContext, SimpleCompletion

from frame_metrics.api.expression import ExpressionAccessor
from frame_metrics.api.frame import FrameAccessor


def register_completer() -> None:
    """Add the completer to the running IPython shell, if there is one."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        shell.Completer.custom_matchers.append(_complete_method_name)


def _complete_method_name(context: CompletionContext) -> dict[str, object]:
    line = context.text_until_cursor
    match = re.search(r"\)\.regmetrics\.(\w*)$", line)
    if match is None:
        return {"completions": []}
    prefix = match[1]
    accessor_class = ExpressionAccessor if "col(" in line else FrameAccessor
    completions = [
        SimpleCompletion(name, type="function")
        for name in dir(accessor_class)
        if name.startswith(prefix) and not name.startswith("_")
    ]
    return {"completions": completions, "matched_fragment": prefix}


_complete_method_name.matcher_api_version = 2  # type: ignore[attr-defined]
