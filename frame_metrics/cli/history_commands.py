"""`frame-metrics history`: the subcommands that maintain a history."""

from collections.abc import Sequence
from pathlib import Path

import click
lazy import pandas as pd

from frame_metrics.cli.console import print_line
from frame_metrics.errors import format_value
lazy from frame_metrics.api.history import History
lazy from frame_metrics.rendering.terminal import format_columns

_directory_argument = click.argument(
    "directory", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
_shard_option = click.option("--shard", metavar="NAME", help="Apply to this shard only.")


@click.group("history")
def history_command() -> None:
    """Maintain the history in DIRECTORY."""


# fmt: off
@history_command.command("acknowledge")
@_directory_argument
@click.argument("start")
@click.option("--end", metavar="DATE", help="Last period of the incident. Default: START.")
@click.option("--segment", "segment_keys", multiple=True, metavar="KEY=VALUE",
    help="Key value of the affected rows. Repeat for several keys. Default: all rows.")
@click.option("-m", "--metric", "metrics", multiple=True, metavar="METRIC",
    help="Affected metric, or n. Repeatable. Default: all.")
@click.option("--new-level", is_flag=True,
    help="Restart the reference at START, instead of excluding the periods from it.")
@click.option("--note", default="", help="Explanation to store.")
@_shard_option
def acknowledge_command(
    directory: Path, start: str, end: str | None, segment_keys: Sequence[str],
    metrics: Sequence[str], new_level: bool, note: str, shard: str | None,
) -> None:
    """Stop a known incident from failing drift checks."""
    History(directory, shard=shard).acknowledge(
        start, end, segment=_parse_pairs("--segment", segment_keys), metrics=metrics,
        new_level=new_level, note=note,
    )


@history_command.command("rename")
@_directory_argument
@click.option("--column", "columns", multiple=True, metavar="OLD=NEW",
    help="Rename a column. Repeatable.")
@click.option("--model", "models", multiple=True, metavar="OLD=NEW",
    help="Rename a model. Repeatable.")
@click.option("--segment", "segment_values", multiple=True, nargs=3, metavar="KEY OLD NEW",
    help="Rename a value of a segment key. Repeatable.")
def rename_command(
    directory: Path, columns: Sequence[str], models: Sequence[str],
    segment_values: Sequence[tuple[str, str, str]],
) -> None:
    """Rename columns, models and segment values in every period."""
    segments: dict[str, dict[str, str]] = {}
    for key, old_value, new_value in segment_values:
        segments.setdefault(key, {})[old_value] = new_value
    History(directory).rename(
        columns=_parse_pairs("--column", columns), models=_parse_pairs("--model", models),
        segments=segments,
    )


@history_command.command("prune")
@_directory_argument
@click.option("--keep", metavar="DURATION", help="Keep this span of periods, such as 400d.")
@click.option("--keep-replaced", metavar="DURATION",
    help="Keep the versions that were replaced within this time, such as 30d, or 0d for none.")
@click.option("--dry-run", is_flag=True, help="List the files, and delete nothing.")
def prune_command(
    directory: Path, keep: str | None, keep_replaced: str | None, dry_run: bool
) -> None:
    """Delete old periods and replaced versions permanently."""
    for path in History(directory).prune(keep=keep, keep_replaced=keep_replaced, dry_run=dry_run):
        print_line(f"{'would delete' if dry_run else 'deleted'} {path}")
# fmt: on


@history_command.command("unacknowledge")
@_directory_argument
@click.argument("start")
@_shard_option
def unacknowledge_command(directory: Path, start: str, shard: str | None) -> None:
    """Remove the acknowledgements that begin at START."""
    History(directory, shard=shard).unacknowledge(start)


@history_command.command("acknowledgements")
@_directory_argument
@_shard_option
def acknowledgements_command(directory: Path, shard: str | None) -> None:
    """List the acknowledgements."""
    _print_table(History(directory, shard=shard).list_acknowledgements())


@history_command.command("restore")
@_directory_argument
@click.argument("period")
@click.option("--version", type=int, help="Number of the version. Default: the latest.")
@_shard_option
def restore_command(directory: Path, period: str, version: int | None, shard: str | None) -> None:
    """Restore a replaced period or shard."""
    History(directory).restore(period, shard=shard, version=version)


@history_command.command("versions")
@_directory_argument
@_shard_option
def versions_command(directory: Path, shard: str | None) -> None:
    """List the replaced versions that can be restored."""
    _print_table(History(directory, shard=shard).list_versions())


def _parse_pairs(option: str, entries: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for entry in entries:
        left, separator, right = entry.partition("=")
        if not separator or left in pairs:
            raise ValueError(
                f"{option} takes NAME=VALUE, once for each NAME; got {format_value(entry)}"
            )
        pairs[left] = right
    return pairs


def _print_table(table: pd.DataFrame) -> None:
    header = list(table.columns)
    rows = table.astype(object).fillna("").map(str).to_numpy().tolist()
    for line in format_columns(header, rows, len(header)):
        print_line(line)
