"""`frame-metrics sql`: converts the settings to a call of `build_sql`, and prints the query."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec

from frame_metrics.api.parsing import parse_key_group, parse_metric_groups
from frame_metrics.cli.console import write_output
from frame_metrics.cli.report_command import Settings, get_query_options, load_metrics_file
from frame_metrics.errors import format_value
lazy from frame_metrics.api.sql import build_sql

_COLUMN_TYPES = ("float32", "float64", "int64", "boolean", "string", "date", "timestamp")


def print_sql(settings: Settings) -> None:
    if find_spec("ibis") is None:
        raise ImportError('frame-metrics sql requires Ibis; pip install "frame-metrics[ibis]"')
    with redirect_stdout(sys.stderr):
        for path in settings["metrics_file"]:
            load_metrics_file(path)
    sql = build_sql(
        settings["dialect"],
        settings["table"],
        settings["actual"],
        list(settings["predicted"]),
        metric_groups=parse_metric_groups(settings["metrics"]),
        by=[key for keys in settings["segments"] for key in parse_key_group(keys)],
        options=get_query_options(settings),
        column_types=_parse_column_types(settings["column_types"]),
        as_sums=settings["sums"],
    )
    write_output(f"{sql}\n")


def _parse_column_types(entries: Sequence[str]) -> dict[str, str]:
    column_types = {}
    for entry in entries:
        column, _, column_type = entry.rpartition("=")
        if not column or column_type not in _COLUMN_TYPES:
            raise ValueError(
                f"--type {format_value(entry)} is invalid; pass COLUMN=TYPE, with one of the types "
                f"{', '.join(_COLUMN_TYPES)}"
            )
        column_types[column] = column_type
    return column_types
