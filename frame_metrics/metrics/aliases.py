"""The names of our metrics in other libraries and papers, for errors and docs/migration.md."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple
lazy import tomllib

from frame_metrics.errors import format_unknown_name, format_value

# From the name of an option in another library to its name here.
OPTION_ALIASES = {
    "sample_weight": "weight",
    "case_weights": "weight",
    "multioutput": "multi_output",
    "y_true": "actual",
    "y_pred": "predicted",
    "alpha": "quantile",
    "seasonality": "season",
    "train_df": "train",
}


class MetricAlias(NamedTuple):
    """Another source's `names` for one metric.

    `equivalent` is Markdown: a metric specification with any scale factor, or an alternative.
    """

    names: list[str]
    equivalent: str
    note: str = ""


class AliasTable(NamedTuple):
    """The aliases of one library, or of papers. `about` is its introduction in the docs."""

    about: str
    rows: list[MetricAlias]


@cache
def load_alias_tables() -> dict[str, AliasTable]:
    """Read aliases.toml, and return its tables by the name of their source."""
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {
        source: AliasTable(table["about"].strip(), [MetricAlias(*row) for row in table["rows"]])
        for source, table in tables.items()
    }


def _normalize_name(name: str) -> str:
    """Remove case and punctuation, so that `CV(RMSE)` matches `cv_rmse`."""
    return re.sub(r"[\W_]", "", name).casefold()


def describe_alias(name: str) -> str | None:
    """Return an error message with the equivalents of the alias `name`; None if it is no alias."""
    normalized_name = _normalize_name(name)
    sources_by_equivalent: dict[str, list[str]] = {}
    for source, table in load_alias_tables().items():
        for alias in table.rows:
            if normalized_name in map(_normalize_name, alias.names):
                sources_by_equivalent.setdefault(alias.equivalent, []).append(source)
    if not sources_by_equivalent:
        return None
    meanings = "; ".join(
        f"in {' and '.join(sources)} it means {equivalent}"
        for equivalent, sources in sources_by_equivalent.items()
    )
    return f"unknown metric {format_value(name)}; {meanings}"


def format_unknown_metric(name: str, known_names: Iterable[str], kind: str = "metric") -> str:
    """Format the error for an unknown `name`, with its meaning as an alias or the closest name."""
    known_names = list(known_names)
    differs_only_in_case = name.casefold() in known_names
    if not differs_only_in_case and (message := describe_alias(name)):
        return message
    return format_unknown_name(kind, name, known_names)
