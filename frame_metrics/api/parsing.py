"""Converts the text and TOML forms of metrics, keys and checks to arguments of the Python API."""

from collections.abc import Hashable, Sequence
from copy import replace
from pathlib import Path

from frame_metrics.checks.check import Check
from frame_metrics.errors import format_value
from frame_metrics.metrics.registry import MetricsLike
from frame_metrics.planning.column_names import split_top_level_commas
from frame_metrics.planning.computed_keys import parse_key, parse_keys
from frame_metrics.planning.query import DEFAULT_METRICS

_CHECK_KEY_FIELDS = ("by", "totals")
_CHECK_TEXT_FIELDS = ("metric", "predicted", "baseline", "previous", "severity", "drift", "window")


def parse_metric_groups(entries: Sequence[object]) -> list[MetricsLike]:
    """Parse comma-separated metrics and tables of named metrics to values for `metrics`.

    The result has a list of the unnamed metrics and a dict of the named ones, where not empty.
    """
    unnamed: list[str] = []
    named: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry, dict):
            named |= entry
        else:
            unnamed += split_top_level_commas(str(entry))
    groups: list[MetricsLike] = [group for group in (unnamed, named) if group]
    return groups or [DEFAULT_METRICS]


def parse_key_group(keys: str | Sequence[str]) -> tuple[Hashable, ...]:
    """Parse keys to cross, given as comma-separated text or as one text per key."""
    return tuple(parse_keys(keys) if isinstance(keys, str) else map(parse_key, keys))


def parse_check(specification: object, directory: Path = Path()) -> Check:
    """Parse a check from text or a TOML table, resolving `previous` against `directory`."""
    if isinstance(specification, Check):
        return specification
    if isinstance(specification, str):
        check = Check.parse(specification)
    elif isinstance(specification, dict):
        check = _parse_check_table(specification)
    else:
        raise ValueError(f"a check must be a string or a table, not {format_value(specification)}")
    if check.previous is None:
        return check
    return replace(check, previous=directory / check.previous)


def _parse_check_table(table: dict[str, object]) -> Check:
    settings = dict(table)
    for name, value in table.items():
        if name in _CHECK_KEY_FIELDS:
            items = value if isinstance(value, list) else [value]
            settings[name] = [parse_key(_require_string(name, item)) for item in items]
        elif name in _CHECK_TEXT_FIELDS:
            _require_string(name, value)
    return Check.from_settings(settings)


def _require_string(field_name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(
            f"{field_name} in a check must be a quoted string, not {format_value(value)}"
        )
    return value
