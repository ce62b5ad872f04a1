"""Entry point of the `frame-metrics` command.

This module is outside the package so that it runs before `frame_metrics/__init__.py` imports
NumPy and Polars, and can handle an interrupt during those imports.
"""

import os
import signal
from types import FrameType

EXIT_INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    """Import and run the command. SIGINT exits with `EXIT_INTERRUPTED` and no traceback."""
    is_importing = True

    def handle_interrupt(_signal_number: int, _frame: FrameType | None) -> None:
        # An extension module can convert a KeyboardInterrupt to an ImportError, so none is
        # raised during the imports. No file has been opened yet.
        if is_importing:
            os._exit(EXIT_INTERRUPTED)
        raise KeyboardInterrupt

    # The handler is never replaced, because Polars chains its own handler to it on import.
    # A background job inherits an ignored SIGINT, which stays ignored.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handle_interrupt)

    from frame_metrics.cli import commands

    is_importing = False
    commands.main()
