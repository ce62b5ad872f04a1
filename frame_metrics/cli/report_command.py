"""`frame-metrics report`: converts the settings to the arguments of the Python API and runs it."""

import re
import runpy
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from frame_metrics.api.parsing import parse_check, parse_key_group, parse_metric_groups
from frame_metrics.api.report import Report
from frame_metrics.api.report_call import ReportCall
from frame_metrics.cli.console import print_line, show_progress, write_output
from frame_metrics.cli.forecast_settings import get_distribution_metric, resolve_forecast_settings
from frame_metrics.io.credentials import is_database, is_url
from frame_metrics.io.database import DatabaseInput
from frame_metrics.io.files import expand_paths
from frame_metrics.io.loading import InputFiles, open_inputs
from frame_metrics.io.options import ReadOptions
from frame_metrics.io.time_range import TimeRange
from frame_metrics.rendering.exporters import validate_output_path
from frame_metrics.rendering.terminal import render_terminal
lazy from frame_metrics.api.history import History

type Settings = Mapping[str, Any]  # the value of each option, by Click's parameter name

STANDARD_OUTPUT = "-"
# The settings that are keywords of the Python API under the same name.
_QUERY_OPTIONS = (
    "average_over",
    "average_weight",
    "cutoff",
    "engine",
    "forecast_unit",
    "leading_zeros",
    "missing",
    "model",
    "order_by",
    "quantile_level",
    "sample_id",
    "series",
    "step",
    "undefined",
    "weight",
)


def run_report(settings: Settings) -> bool:
    """Read the inputs, write and print the report, and return whether all checks passed."""
    writes_json = STANDARD_OUTPUT in settings["outputs"]
    with redirect_stdout(sys.stderr if writes_json else sys.stdout):
        report = _create_and_write_report(settings)
    if writes_json:
        write_output(report.to_json().encode())
    return report.passed


def _create_and_write_report(settings: Settings) -> Report:
    for path in settings["metrics_file"]:
        load_metrics_file(path)
    settings, files = resolve_forecast_settings(settings, get_input_files(settings))
    call = _build_report_call(settings)
    output_paths = [Path(path) for path in settings["outputs"] if path != STANDARD_OUTPUT]
    protected_paths = [*files.paths, *call.config.previous_paths]
    if settings["config"] is not None:
        protected_paths.append(settings["config"])
    for path in output_paths:
        validate_output_path(path, protected_paths)

    query = call.build_preliminary_query(has_train=bool(files.train))
    with ExitStack() as stack:
        with show_progress("Reading"):
            frame, train = stack.enter_context(open_inputs(files, query, call.config))
        with show_progress("Scoring"):
            report = call.with_train(train).run(frame, row_keys=files.join_keys)
    for path in output_paths:
        with show_progress(f"Writing {path}"):
            report.write(path)
    if call.config.history is not None:
        with show_progress("Adding to the history"):
            History(call.config.history).add(report, overwrite=settings["overwrite_history"])

    for line in render_terminal(report):
        print_line(line.text, line.style)
    for path in output_paths:
        print_line(f"wrote {path}", "dim")
    return report


def load_metrics_file(path: str) -> None:
    try:
        runpy.run_path(path, run_name="custom_metrics")
    except (Exception, SystemExit) as error:  # the file must not set the command's exit code
        raise ValueError(
            f"cannot load --metrics-file {path}: {type(error).__name__}: {error}"
        ) from None


def get_input_files(settings: Settings) -> InputFiles:
    delimiter = settings["delimiter"]
    return InputFiles(
        database=_get_database(settings),
        time_range=TimeRange.from_settings(
            settings.get("time"), settings.get("since"), settings.get("until")
        ),
        predictions=expand_paths(name for name in settings["inputs"] if not is_url(name)),
        train=expand_paths(settings["train"]),
        actuals=expand_paths(settings["actuals"]),
        join_keys=_split_commas(settings["on"]),
        options=ReadOptions(
            delimiter="\t" if delimiter in ("tab", "\\t") else delimiter,
            decimal=settings["decimal"],
            encoding=settings["encoding"],
            date_format=settings["date_format"],
            sheet=settings["sheet"],
            na=settings["na"],
            total_rows=settings["total_rows"],
            label_case=settings["label_case"],
        ),
    )


def _get_database(settings: Settings) -> DatabaseInput | None:
    inputs = settings["inputs"]
    if not any(map(is_database, inputs)):
        if settings["table"] is not None or settings["query"] is not None:
            raise ValueError("--table and --query require a connection URL or a .duckdb file")
        return None
    if len(inputs) > 1 or settings["actuals"] or settings["train"]:
        raise ValueError(
            "a database cannot be combined with other inputs, --actuals or --train; join its "
            "tables with --query"
        )
    return DatabaseInput(inputs[0], settings["table"], settings["query"])


def _build_report_call(settings: Settings) -> ReportCall:
    for name in ("actual", "predicted"):
        if not settings[name]:
            raise ValueError(f"Missing option '--{name}'.")
    actuals = (
        [settings["actual"]] if isinstance(settings["actual"], str) else list(settings["actual"])
    )
    metrics = settings["metrics"]
    if not metrics and (distribution_metric := get_distribution_metric(settings)):
        metrics = [distribution_metric, "mae"]
    report_options = {
        "segments": [parse_key_group(keys) for keys in settings["segments"]],
        "time": settings["time"],
        "every": settings["every"],
        "totals": [parse_key_group(keys) for keys in settings["totals_by"]],
        "history": _open_history(settings),
        "checks": [parse_check(check) for check in settings["checks"]],
        "ci": settings["ci"],
        "cluster": list(settings["cluster"]) or None,
        "folds": list(settings["folds"]) or None,
        "seed": settings["seed"],
        "row_ids": list(settings["row_ids"]),
        "title": settings["title"],
        "sections": _split_commas(settings["sections"]) or None,
    }
    if bins := _parse_bins(settings["bins"]):
        report_options["bins"] = bins.get("", bins)
    return ReportCall.from_arguments(
        actuals[0] if len(actuals) == 1 else actuals,
        list(settings["predicted"]),
        parse_metric_groups(metrics),
        get_query_options(settings),
        **report_options,
    )


def _open_history(settings: Settings) -> History | None:
    if settings["history"] is not None:
        return History(settings["history"], shard=settings["shard"])
    if settings["shard"] is not None:
        raise ValueError("--shard requires --history; pass the history's directory")
    return None


def get_query_options(settings: Settings) -> dict[str, object]:
    options = {name: settings[name] for name in _QUERY_OPTIONS if settings.get(name)}
    if "average_over" in options:
        names = list(options["average_over"])
        options["average_over"] = "series" if names == ["series"] else names
    if "series" in options:  # --series "" means a single series
        options["series"] = [name for name in options["series"] if name]
    if "step" in options and re.fullmatch(r"\d*\.?\d+", options["step"]):
        options["step"] = float(options["step"])
    return options


def _parse_bins(entries: Sequence[object]) -> dict[str, object]:
    """Parse `N`, `COLUMN=N` and TOML tables to counts by column, with "" for all columns."""
    counts: dict[str, object] = {}
    for entry in entries:
        if isinstance(entry, dict):
            counts |= entry
        else:
            column, _, count = str(entry).rpartition("=")
            counts[column] = int(count) if count.isdecimal() else count
    if "" in counts and len(counts) > 1:
        raise ValueError(
            f"--bins {counts['']} cannot be combined with COLUMN=N; give one number, or COLUMN=N "
            "for each column"
        )
    return counts


def _split_commas(entries: Sequence[str]) -> list[str]:
    return [item for entry in entries for item in entry.split(",")]
