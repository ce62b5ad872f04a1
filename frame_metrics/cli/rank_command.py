"""`frame-metrics rank`: converts the settings to a call of `rank_models` or `rank_scores`."""

import sys
from collections.abc import Generator, Hashable
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import polars as pl

from frame_metrics.api.frame import FrameAccessor
from frame_metrics.api.parsing import parse_key_group
from frame_metrics.api.rankings import rank_scores
from frame_metrics.api.report_call import ReportCall
from frame_metrics.cli.console import print_line, show_progress, write_output
from frame_metrics.cli.forecast_settings import get_distribution_metric, resolve_forecast_settings
from frame_metrics.cli.report_command import (
    STANDARD_OUTPUT,
    Settings,
    get_input_files,
    get_query_options,
    load_metrics_file,
)
from frame_metrics.io.loading import InputFiles, open_inputs
from frame_metrics.rendering.ranking_output import (
    create_ranking_table,
    validate_ranking_path,
    write_ranking,
)

_DEFAULT_METRIC = "rmse"
_SCORE_SETTINGS = ("direction", "best")
_PREDICTION_SETTINGS = ("actual", "predicted", "metric", "actuals", "train", "cluster", "folds")
# Options that have a default on the command line, and so are always set.
_DEFAULT_QUERY_OPTIONS = {"missing": "drop", "engine": "auto"}


def run_ranking(settings: Settings) -> None:
    """Read the inputs, rank the models, and write and print the result."""
    writes_json = STANDARD_OUTPUT in settings["outputs"]
    with redirect_stdout(sys.stderr if writes_json else sys.stdout):
        ranking = _create_and_write_ranking(settings)
    if writes_json:
        write_output(ranking.write_json() + "\n")


def _create_and_write_ranking(settings: Settings) -> pl.DataFrame:
    for metrics_path in settings["metrics_file"]:
        load_metrics_file(metrics_path)
    settings, files = resolve_forecast_settings(settings, get_input_files(settings))
    output_paths = [Path(path) for path in settings["outputs"] if path != STANDARD_OUTPUT]
    for path in output_paths:
        validate_ranking_path(path, files.paths)

    level = None if settings["no_ci"] else settings["ci"]
    options = {
        "by": [key for keys in settings["segments"] for key in parse_key_group(keys)] or None,
        "task": list(settings["task"]) or None,
        "baseline": settings["baseline"],
        "ratio_bounds": settings["ratio_bounds"],
        "ci": level,
        "seed": settings["seed"],
    }
    rank_files = _rank_predictions if settings["score"] is None else _rank_scores
    ranking = rank_files(settings, files, options)

    table = create_ranking_table(ranking, level)
    for path in output_paths:
        write_ranking(ranking, table, path)
    for line in repr(table).splitlines():
        print_line(line)
    for path in output_paths:
        print_line(f"wrote {path}", "dim")
    return ranking


def _rank_predictions(
    settings: Settings, files: InputFiles, options: dict[str, Any]
) -> pl.DataFrame:
    for name in _SCORE_SETTINGS:
        if settings[name] is not None:
            raise ValueError(f"--{name} requires --score; a metric has its own {name}, so omit it")
    if settings["actual"] is None or not settings["predicted"]:
        raise ValueError("rank requires --actual and --predicted, or else --score; pass either")
    predicted = list(settings["predicted"])
    metric = settings["metric"] or get_distribution_metric(settings) or _DEFAULT_METRIC
    query_options = get_query_options(settings)
    dependence = {name: list(settings[name]) or None for name in ("cluster", "folds")}
    read_models = predicted
    if options["baseline"] is not None and settings["model"] is None:
        read_models = list(dict.fromkeys([*predicted, options["baseline"]]))
    label_keys = [key for names in dependence.values() for key in names or ()]
    inputs = _open_columns(
        files, settings["actual"], read_models, metric, query_options, options, label_keys
    )
    with inputs as (frame, train), show_progress("Ranking"):
        accessor = FrameAccessor[Any, Any, Any, Any](frame)
        arguments: dict[str, Any] = {**options, **dependence, **query_options, "train": train}
        return _collect_table(
            accessor.rank_models(settings["actual"], predicted, metric=metric, **arguments)
        )


def _rank_scores(settings: Settings, files: InputFiles, options: dict[str, Any]) -> pl.DataFrame:
    unused = [name for name in _PREDICTION_SETTINGS if settings[name]]
    unused += [
        name
        for name, value in get_query_options(settings).items()
        if name != "model" and _DEFAULT_QUERY_OPTIONS.get(name) != value
    ]
    if unused:
        flag = "--" + unused[0].replace("_", "-")
        raise ValueError(f"{flag} applies to predictions, not to --score; omit one of them")
    score = settings["score"]
    model = settings["model"] or "model"
    options = options | {"task": options["task"] or ["task"]}
    inputs = _open_columns(files, score, [score], _DEFAULT_METRIC, {}, options, [model])
    with inputs as (frame, _), show_progress("Ranking"):
        ranking = rank_scores(
            frame,
            score=score,
            model=model,
            direction=settings["direction"] or "lower",
            best=settings["best"],
            **options,
        )
    return _collect_table(ranking)


def _collect_table(table: Any) -> pl.DataFrame:
    """Collect a Polars frame or an Ibis table."""
    if isinstance(table, pl.DataFrame | pl.LazyFrame):
        return table.lazy().collect()
    return pl.DataFrame(table.to_pyarrow())


@contextmanager
def _open_columns(
    files: InputFiles,
    actual: str,
    predicted: list[str],
    metric: str,
    query_options: dict[str, object],
    options: dict[str, Any],
    label_keys: list[Hashable],
) -> Generator[tuple[object, object]]:
    """Read the columns as a report would whose only dimension crosses all keys, without bins."""
    keys = tuple(dict.fromkeys([*(options["by"] or ()), *(options["task"] or ()), *label_keys]))
    call = ReportCall.from_arguments(
        actual, predicted, [[metric]], query_options, segments=[keys] if keys else [], bins=0
    )
    query = call.build_preliminary_query(has_train=bool(files.train))
    with ExitStack() as stack:
        with show_progress("Reading"):
            inputs = stack.enter_context(open_inputs(files, query, call.config))
        yield inputs
