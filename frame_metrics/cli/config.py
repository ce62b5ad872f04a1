"""Loads the options of the command from a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

import click

from frame_metrics.errors import format_unknown_name, format_value
from frame_metrics.io.credentials import is_url
lazy from frame_metrics.api.parsing import parse_check

_FILE_PARAMETERS = ("inputs", "outputs", "train", "actuals")
_KEY_LIST_PARAMETERS = ("segments", "totals_by")


def load_config(path: Path, command: click.Command) -> dict[str, object]:
    """Return the settings in the file as defaults for `command`, by parameter name.

    Relative paths in the file are resolved against its directory.
    """
    settings = _read_settings(path)
    parameters = _get_parameters_by_key(command)
    defaults: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "totals" and isinstance(value, list):  # the keyword of the Python API
            key = "totals_by"
        parameter = parameters.get(key.replace("-", "_"))
        if parameter is None or parameter.name is None:
            raise ValueError(f"{path}: {format_unknown_name('setting', key, parameters)}")
        name = parameter.name
        if name == "metrics_file":
            raise ValueError(
                f"{path}: {key} is not allowed, because a configuration runs no code; pass "
                "--metrics-file on the command line"
            )
        if parameter.multiple or parameter.nargs < 0:
            items = value if isinstance(value, list) else [value]
            converted = [_convert_item(name, item, path.parent) for item in items]
            defaults[name] = [*defaults.get(name, []), *converted]
        elif isinstance(value, list | dict):
            raise ValueError(f"{path}: {key} takes one value, not {format_value(value)}")
        elif name == "history":
            defaults[name] = str(path.parent / str(value))
        else:
            defaults[name] = str(value)  # Click would truncate the float in `seed = 1.5`
    return defaults


def read_output_paths(path: Path, command: click.Command) -> list[str]:
    """Return the outputs that the file names, even if its other settings are invalid."""
    parameters = _get_parameters_by_key(command)
    return [
        str(_convert_item("outputs", item, path.parent))
        for key, value in _read_settings(path).items()
        if key in parameters and parameters[key].name == "outputs"
        for item in (value if isinstance(value, list) else [value])
    ]


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _get_parameters_by_key(command: click.Command) -> dict[str, click.Parameter]:
    """Map each accepted TOML key, a flag or a parameter name, to its parameter."""
    parameters = {
        alias.lstrip("-").replace("-", "_"): parameter
        for parameter in command.params
        for alias in [*parameter.opts, parameter.name or ""]
        if parameter.name != "config"
    }
    return parameters | {"input": parameters["inputs"]}


def _convert_item(name: str, item: object, directory: Path) -> object:
    """Convert one TOML value of the repeatable parameter `name`."""
    if name in _KEY_LIST_PARAMETERS:
        # A list crosses its keys. Unlike on the command line, a comma is part of a name.
        return tuple(map(str, item)) if isinstance(item, list) else (str(item),)
    if name == "checks":
        return parse_check(item, directory)
    if name in _FILE_PARAMETERS and item != "-" and not is_url(str(item)):
        return str(directory / str(item))
    return item
