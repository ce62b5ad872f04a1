"""The subcommands, their options and the exit codes."""

import gc
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import click
from polars.exceptions import PolarsError

from frame_metrics.api.documentation import summarize_metrics
from frame_metrics.cli.config import load_config
from frame_metrics.cli.console import print_line
from frame_metrics.cli.history_commands import history_command
from frame_metrics.io.credentials import mask_urls
lazy from frame_metrics.cli.rank_command import run_ranking
lazy from frame_metrics.cli.report_command import run_report
lazy from frame_metrics.cli.sql_command import print_sql
lazy from frame_metrics.cli.stale_outputs import remove_junit_outputs
lazy from frame_metrics.rendering.terminal import format_columns

type _Decorator = Callable[[Callable[..., int]], Callable[..., int]]


class ExitCode(IntEnum):
    PASSED = 0
    CHECK_FAILED = 1
    INVALID_INPUT = 2
    INTERNAL_ERROR = 3
    INTERRUPTED = 130


_INPUT_ERRORS = (ValueError, TypeError, LookupError, OSError, ImportError, PolarsError)


def _apply_config(
    context: click.Context, _parameter: click.Parameter, path: Path | None
) -> Path | None:
    if path is not None:
        context.default_map = load_config(path, context.command)
    return path


def _define_repeatable(*names: str, metavar: str = "COLUMN", **attributes: Any) -> _Decorator:
    return click.option(*names, multiple=True, metavar=metavar, **attributes)


def _define_column(name: str, **attributes: Any) -> _Decorator:
    return click.option(name, metavar="COLUMN", **attributes)


def _define_choice(name: str, choices: Sequence[str], **attributes: Any) -> _Decorator:
    return click.option(name, type=click.Choice(choices), **attributes)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="frame-metrics")
def root_command() -> None:
    """Score regression and forecast models from predictions in files or in a database."""


# Options of type UNPROCESSED also receive lists and tables from the configuration file.
# fmt: off
@root_command.command("report")
@click.argument("inputs", nargs=-1, required=True, metavar="FILES...")
@click.option("--config", type=click.Path(path_type=Path), is_eager=True, callback=_apply_config,
    help="TOML file with defaults for these options, and the FILES as `inputs`.")
@click.option("--table", metavar="NAME", help="Table or view to read from a database.")
@click.option("--query", metavar="SQL", help="Query to read from a database, instead of --table.")
@_define_repeatable("--actual", help="Column of true values.")
@_define_repeatable("--predicted",
    help="Column of predictions. Repeat for several models.")
@_define_column("--model", help="Column of model names, for predictions in long form.")
@_define_column("--quantile-level", help="Column of quantile levels, for a row per quantile.")
@_define_column("--sample-id", help="Column of sample ids, for a row per sample.")
@_define_repeatable("--forecast-unit",
    help="Columns that identify one forecast. Default: --series, --order-by and --cutoff.")
@_define_choice("--output-type", ["quantile", "sample", "mean", "median"],
    help="Read FILES as a hubverse model-output directory, and score the rows of this type.")
@_define_repeatable("--actuals", metavar="FILE",
    help="File of actuals to join to the predictions. Requires --on, except for a hub.")
@_define_repeatable("--on", help="Join keys for --actuals, such as id,ds.")
@_define_repeatable("-m", "--metric", "metrics", type=click.UNPROCESSED, metavar="METRIC",
    help="Metric or family, such as rmse or 'within(tolerance=0.05)'. Repeat, or separate with "
         "commas.")
@_define_repeatable("--by", "segments", type=click.UNPROCESSED,
    help="Segment key: a column, period(ds,1w), bins(p,10) or horizon(). Keys separated by commas "
         "are crossed. Repeat for several dimensions.")
@_define_repeatable("--check", "checks", type=click.UNPROCESSED, metavar="CHECK",
    help="Check that sets the exit code, such as 'a20>=0.8' or 'wmape<=0.35 by=region "
         "min_rows=30'. Repeatable.")
@_define_repeatable("-o", "--output", "outputs", metavar="FILE",
    help="Output file: .html, .md, .json, .xml (JUnit), .csv, .parquet or .xlsx; or - for JSON on "
         "standard output. Repeatable.")
@_define_repeatable("--metrics-file", metavar="FILE",
    help="Python file that defines custom metrics with @fm.metric.")
@_define_column("--weight", help="Column of row weights.")
@_define_column("--time", help="Time column. Adds scores by period.")
@click.option("--every", metavar="PERIOD",
    help="Period length for --time: 1h, 1d, 1w, 1mo, 1q, 1y or a multiple.")
@click.option("--since", metavar="TIME", help="Score only the rows whose --time is at least this.")
@click.option("--until", metavar="TIME", help="Score only the rows whose --time is before this.")
@click.option("--history", metavar="DIRECTORY",
    help="Directory of stored periods for drift checks. The periods of this run are added to it.")
@click.option("--shard", metavar="NAME",
    help="Name of the part of each period that this run covers. It is compared with, and replaces, "
         "only that part of the history.")
@click.option("--overwrite-history", is_flag=True,
    help="Replace stored periods even if they contain data that this run lacks.")
@_define_repeatable("--totals-by", type=click.UNPROCESSED, metavar="KEYS",
    help="Also score the rows summed by these keys, such as 'state,period(ds,1w)'. Repeatable.")
@_define_repeatable("--bins", type=click.UNPROCESSED, metavar="[COLUMN=]N",
    help="Number of quantile bins for continuous segment columns, or for COLUMN. Default: 5.")
@click.option("--ci", type=float, help="Confidence level of the intervals, such as 0.95.")
@_define_repeatable("--cluster", help="Column whose equal values mark dependent rows, for --ci.")
@_define_repeatable("--folds",
    help="Cross-validation column, for --ci. Repeat with the fold column last.")
@click.option("--seed", type=int, default=0, help="Random seed of the search for weak segments.")
@_define_choice("--missing", ["drop", "raise"], default="drop",
    help="Exclude incomplete rows (default), or exit with an error.")
@_define_repeatable("--series",
    help="Column that identifies a time series, or '' for a single series. Repeatable.")
@_define_column("--order-by", help="Column that defines the time order within a series.")
@_define_repeatable("--train", metavar="FILE",
    help="File of training data, from which scaled metrics compute their scale.")
@_define_column("--cutoff", help="Column with the last time that each forecast could observe.")
@click.option("--step",
    help="Time between consecutive rows of a series: 1d, 1mo, a number, or row.")
@_define_choice("--leading-zeros", ["keep", "drop"],
    help="Compute a scale from the first row of a series (default), or its first non-zero actual.")
@_define_choice("--undefined", ["keep", "drop"],
    help="Keep (default) or exclude series without a scale and undefined scores in an average.")
@_define_repeatable("--average-over",
    help="Score each group of this column, or each 'series', and average the scores.")
@_define_column("--average-weight", help="Column with the weight of each group in --average-over.")
@_define_choice("--engine", ["auto", "numpy", "compiled"], default="auto",
    help="Execution engine. Results differ only by rounding.")
@_define_repeatable("--row-ids",
    help="Column that identifies a row. The page then lists the largest errors. Repeatable.")
@_define_repeatable("--sections", metavar="SECTIONS",
    help="Sections of the page, such as models,segments,parity.")
@click.option("--title", default="Model report", help="Title of the page.")
@click.option("--delimiter", help="Cell delimiter: one character, or 'tab'. Default: detected.")
@_define_choice("--decimal", [".", ","], help="Decimal mark. Default: detected.")
@click.option("--date-format", metavar="FORMAT",
    help="strptime format of dates, such as %d/%m/%Y. Default: detected.")
@click.option("--encoding", help="Encoding of text files, such as cp1252. Default: UTF-8.")
@click.option("--sheet", help="Name of the sheet to read from an xlsx workbook.")
@_define_repeatable("--na", metavar="MARKER",
    help="Additional marker for a missing value, such as -999999. Repeatable.")
@_define_choice("--total-rows", ["drop", "keep"],
    help="Drop or keep rows of totals or averages. By default, they are an error.")
@_define_choice("--label-case", ["merge", "keep"],
    help="Merge or keep labels that differ only in letter case. By default, they are an error.")
def report_command(**settings: object) -> int:
    """Score each segment, run the checks and write the outputs.

    FILES are Parquet, CSV, TSV, Arrow, JSON or xlsx files, directories, glob patterns, or - for
    standard input; or one database, as a connection URL or a .duckdb file. Its password can be in
    FRAME_METRICS_PASSWORD. The exit code is 0 if all checks pass, 1 if a check fails, 2 for invalid
    input, and 3 for an internal error.
    """
    return ExitCode.PASSED if run_report(settings) else ExitCode.CHECK_FAILED


@root_command.command("rank")
@click.argument("inputs", nargs=-1, required=True, metavar="FILES...")
@_define_column("--actual", help="Column of true values.")
@_define_repeatable("--predicted", help="Column of predictions. Repeat for several models.")
@click.option("-m", "--metric", metavar="METRIC", help="Metric to rank by. Default: rmse.")
@_define_column("--score", help="Column of scores, for files with one row per --model and --task.")
@_define_choice("--direction", ["lower", "higher", "closest"],
    help="Which values of --score are better. Default: lower.")
@click.option("--best", type=float, help="Best possible value of --score, such as 1 for R2.")
@_define_repeatable("--by", "segments",
    help="Segment key: a column, period(ds,1w), bins(p,10) or horizon(). All keys are crossed.")
@_define_repeatable("--task", help="Column that identifies a task, such as a data set. Repeatable.")
@click.option("--baseline", metavar="MODEL", help="Model that the skill scores refer to.")
@click.option("--ratio-bounds", type=float, nargs=2, metavar="LOW HIGH",
    help="Limits that each ratio of two scores is clipped to, such as 0.01 100.")
@click.option("--ci", type=float, default=0.95,
    help="Confidence level of the model confidence set and the intervals. Default: 0.95.")
@click.option("--no-ci", is_flag=True, help="Omit the model confidence set and the intervals.")
@click.option("--seed", type=int, default=0, help="Random seed of the set and the intervals.")
@_define_repeatable("-o", "--output", "outputs", metavar="FILE",
    help="Output file: .csv, .parquet, .json, .md, .html or .tex; or - for JSON on standard "
         "output. Repeatable.")
def rank_command(**settings: object) -> int:
    """Rank the models, and mark those that are statistically tied with the best.

    FILES are read as for `report`. They have predictions or, with --score, a score for each model
    and task.
    """
    run_ranking(settings)
    return ExitCode.PASSED


@root_command.command("sql")
@_define_choice("--dialect",
    ["bigquery", "clickhouse", "databricks", "duckdb", "postgres", "snowflake", "trino"],
    required=True, help="Database that will run the query.")
@click.option("--table", required=True, metavar="NAME",
    help="Table or view, written as in SQL, or a dbt reference: \"{{ ref('predictions') }}\".")
@_define_column("--actual", required=True, help="Column of true values.")
@_define_repeatable("--predicted", required=True,
    help="Column of predictions. Repeat for several models.")
@_define_repeatable("--by", "segments",
    help="Segment key: a column, period(ds,1w) or bins(p,[10,100]). All keys are crossed.")
@click.option("--sums", is_flag=True,
    help="Select additive sums, and list each metric's expression over them in a comment.")
@_define_repeatable("--type", "column_types", metavar="COLUMN=TYPE",
    help="Type of a column, such as step=int64. Default: float64, or timestamp for a time.")
def sql_command(**settings: object) -> int:
    """Print the query that computes the metrics, without a connection."""
    print_sql(settings)
    return ExitCode.PASSED
# fmt: on


# `rank` also takes the options of `report` that read the files and define the scores.
_REPORT_ONLY_PARAMETERS = {
    *("bins", "checks", "config", "every", "history", "metrics", "overwrite_history", "row_ids"),
    *("sections", "shard", "time", "title", "totals_by"),
    *("since", "until"),
    *(parameter.name for parameter in rank_command.params),
}
rank_command.params += [
    parameter
    for parameter in report_command.params
    if parameter.name not in _REPORT_ONLY_PARAMETERS
]

_SQL_PARAMETERS = {
    *("average_over", "average_weight", "leading_zeros", "metrics", "metrics_file", "order_by"),
    *("series", "step", "undefined", "weight"),
}
sql_command.params += [
    parameter for parameter in report_command.params if parameter.name in _SQL_PARAMETERS
]


root_command.add_command(history_command)


@root_command.command("list")
def list_command() -> int:
    """List the metrics."""
    header = ["metric", "family", "better", "meaning"]
    for line in format_columns(header, summarize_metrics(), len(header)):
        print_line(line)
    return ExitCode.PASSED


def run_command(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default `sys.argv[1:]`, and return its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    exit_code = _invoke_command(list(arguments))
    if exit_code not in (ExitCode.PASSED, ExitCode.CHECK_FAILED) and arguments[:1] == ["report"]:
        remove_junit_outputs(report_command, arguments[1:])
    return exit_code


def _invoke_command(arguments: list[str]) -> int:
    # Click's `main` would expand glob patterns on Windows, and exit with 1 for a closed pipe.
    try:
        with root_command.make_context("frame-metrics", arguments) as context:
            return int(root_command.invoke(context) or ExitCode.PASSED)
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        _print_to_stderr(error.format_message())
        return ExitCode.INVALID_INPUT
    except click.ClickException as error:
        _print_error(error.format_message())
        return ExitCode.INVALID_INPUT
    except _INPUT_ERRORS as error:
        _print_error(str(error))
        return ExitCode.INVALID_INPUT
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except SystemExit:
        raise
    except BaseException:  # the interpreter would exit with 1, which means a failed check
        _print_to_stderr(traceback.format_exc())
        return ExitCode.INTERNAL_ERROR


def _print_error(message: str) -> None:
    first_line, _, _ = mask_urls(message).strip().partition("\n")
    print_line(f"error: {first_line}", to_stderr=True)


def _print_to_stderr(text: str) -> None:
    for line in text.splitlines():
        print_line(mask_urls(line), to_stderr=True)


def main() -> None:
    """Run the command and exit the process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for labels in an ASCII locale
    gc.freeze()  # exempts the imported libraries from garbage collection, also at exit
    exit_code = run_command()
    if exit_code not in (ExitCode.PASSED, ExitCode.CHECK_FAILED):
        os._exit(exit_code)  # Arrow may still be prefetching, and would abort during shutdown
    sys.exit(exit_code)
