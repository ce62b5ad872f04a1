"""Format and write the result of `rank_models`, for `frame-metrics rank`."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import polars as pl

from frame_metrics.evaluation.labels import format_key
from frame_metrics.rendering.atomic_write import write_atomically
from frame_metrics.rendering.exporters import validate_output_path, write_csv_rows
from frame_metrics.rendering.numbers import NumberFormat, format_number
from frame_metrics.rendering.score_tables import describe_marked_models
from frame_metrics.rendering.table import BestMarkerNote, Cell, Table

_STATISTIC_FORMAT = NumberFormat(3)
_TITLES = {
    "rank": "Rank",
    "n": "n",
    "coverage": "Coverage",
    "value": "Value",
    "relative_skill": "Relative skill",
    "mcs_p_value": "MCS p-value",
    "skill_score": "Skill score",
    "mean_rank": "Mean rank",
    "win_rate": "Win rate",
}


def create_ranking_table(ranking: pl.DataFrame, level: float | None) -> Table:
    """Lay out a ranking. The mark is on the model's name, and an interval follows its estimate."""
    key_names = ranking.columns[: ranking.columns.index("predicted")]
    names = [name for name in _TITLES if name in ranking.columns[len(key_names) :]]
    if (ranking["coverage"] == 1).all():
        names.remove("coverage")
    rows = []
    reasons: dict[str, None] = {}
    for row in ranking.iter_rows(named=True):
        is_marked = row["rank"] == 1 if level is None else row["in_mcs"]
        cells = [Cell(format_key(row[name])) for name in key_names]
        cells.append(Cell(str(row["predicted"]), is_best=is_marked))
        for name in names:
            low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
            interval = ""
            if low is not None and high is not None:
                interval = f"[{_format_value(name, low)}, {_format_value(name, high)}]"
            cells.append(Cell(_format_value(name, row[name]), interval))
        rows.append(cells)
        if row.get("ci_note") and row["in_mcs"]:
            reasons[f"A model without a p-value was not tested: {row['ci_note']}."] = None

    model_count = ranking["predicted"].n_unique() or 1
    return Table(
        header=list(map(Cell, [*key_names, "Model", *map(_TITLES.__getitem__, names)])),
        rows=rows,
        label_column_count=len(key_names) + 1,
        rules=list(range(model_count, len(rows), model_count)),
        notes=[BestMarkerNote(describe_marked_models(level)), *reasons],
    )


def _format_value(name: str, value: float | None) -> str:
    if value is None:
        return ""
    if name in ("n", "rank"):
        return f"{value:,}"
    if name == "value" and np.isfinite(value):
        return format_number(value)
    return _STATISTIC_FORMAT.format_value(value)


_WRITERS: dict[str, Callable[[pl.DataFrame, Table, Path], object]] = {
    ".csv": lambda ranking, _, path: write_csv_rows(ranking.columns, ranking.iter_rows(), path),
    ".parquet": lambda ranking, _, path: ranking.write_parquet(path),
    ".json": lambda ranking, _, path: ranking.write_json(path),
    ".md": lambda _, table, path: table.to_markdown(path),
    ".html": lambda _, table, path: table.to_html(path),
    ".tex": lambda _, table, path: table.to_latex(path),
}


def validate_ranking_path(path: Path, input_paths: Iterable[Path]) -> None:
    validate_output_path(path, input_paths, _WRITERS)


def write_ranking(ranking: pl.DataFrame, table: Table, path: Path) -> None:
    """Write the data or the formatted `table`, as the suffix selects."""
    with write_atomically(path) as temporary_path:
        _WRITERS[path.suffix.lower()](ranking, table, temporary_path)
