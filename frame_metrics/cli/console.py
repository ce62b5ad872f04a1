"""Writes to standard output and standard error. User text never acts as an escape code."""

import os
import sys
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager

import click

from frame_metrics.rendering.escaping import escape_unprintable, get_display_width

PROGRESS_DELAY_SECONDS = 0.5

_PROGRESS_INTERVAL_SECONDS = 0.1
_MAX_PROGRESS_LABEL_LENGTH = 60


def write_output(output: str | bytes, *, to_stderr: bool = False) -> None:
    """Write `output` unchanged. A closed pipe, or a failure of standard error, is ignored."""
    try:
        click.echo(output, nl=False, err=to_stderr)
    except OSError as error:
        # Flushing the buffer at exit would fail again and change the exit code.
        stream = sys.stderr if to_stderr else sys.stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not to_stderr and not isinstance(error, BrokenPipeError):
            raise


def print_line(text: str, style: str = "", *, to_stderr: bool = False) -> None:
    """Print `text` with its control characters escaped. `style` is "dim" or a color name."""
    text = escape_unprintable(text)
    if style == "dim":
        text = click.style(text, dim=True)
    elif style:
        text = click.style(text, fg=style, dim=False)
    write_output(f"{text}\n", to_stderr=to_stderr)


@contextmanager
def show_progress(label: str) -> Generator[None]:
    """Show `label` and the elapsed time after `PROGRESS_DELAY_SECONDS`, if stderr is a terminal."""
    if not sys.stderr or not sys.stderr.isatty():
        yield
        return
    is_finished = threading.Event()
    label = escape_unprintable(label)[:_MAX_PROGRESS_LABEL_LENGTH]
    thread = threading.Thread(target=_draw_progress, args=(label, is_finished))
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()


def _draw_progress(label: str, is_finished: threading.Event) -> None:
    start_time = time.monotonic()
    if is_finished.wait(PROGRESS_DELAY_SECONDS):
        return
    while True:
        line = f"{label}, {time.monotonic() - start_time:.1f} s"
        click.echo(f"\r{line}", nl=False, err=True)
        if is_finished.wait(_PROGRESS_INTERVAL_SECONDS):
            break
    click.echo(f"\r{' ' * get_display_width(line)}\r", nl=False, err=True)
