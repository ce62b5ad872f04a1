"""Removes the JUnit files of an earlier run, which CI would read as the result of a failed one."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import click

from frame_metrics.cli.config import read_output_paths


def remove_junit_outputs(command: click.Command, arguments: Sequence[str]) -> None:
    """Delete each output that `arguments` name and that is a JUnit file. They may be invalid."""
    context = click.Context(command, resilient_parsing=True, ignore_unknown_options=True)
    values, _, _ = command.make_parser(context).parse_args(list(arguments))
    paths = values.get("outputs")
    if not isinstance(paths, list):
        paths = []
        if isinstance(config_path := values.get("config"), str):
            with suppress(OSError, ValueError):  # the command has reported the error
                paths = read_output_paths(Path(config_path), command)
    for path in map(Path, paths):
        with suppress(OSError, ValueError, ElementTree.ParseError):
            is_xml_file = path.suffix.lower() == ".xml" and path.is_file()
            if is_xml_file and ElementTree.parse(path).getroot().tag == "testsuites":
                path.unlink()
