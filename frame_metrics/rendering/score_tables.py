"""Lay out the result of `df.regmetrics.table`: a row per segment and model, a column per metric."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple, SupportsFloat

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.errors import format_unknown_name, format_value
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.bins import Bin
from frame_metrics.planning.outputs import ValuePart
from frame_metrics.rendering.escaping import FIGURE_SPACE, MINUS_SIGN
from frame_metrics.rendering.latex import Latex
from frame_metrics.rendering.metric_text import format_metric_title
from frame_metrics.rendering.numbers import NumberFormat, format_count
from frame_metrics.rendering.segment_text import format_bin
from frame_metrics.rendering.table import BestMarkerNote, Cell, Table
from frame_metrics.report.ranking import Standings, compute_mean_ranks, get_best_mask
from frame_metrics.report.tabulation import Ranking, RankingBasis, TableScores

type Percent = str | Sequence[str] | Mapping[str, bool]

_OVERALL_LABEL = "Overall"
_MAX_DIGITS = 15
_RELATIVE_SKILL_FORMAT = NumberFormat(3)

RELATIVE_SKILL_NOTE = (
    "The models predicted different rows. A relative score compares each pair of models on the "
    "rows that both predicted, and lower is better."
)


class _Column(NamedTuple):
    title: str
    cells: list[Cell]


def create_printed_table(
    data: TableScores,
    overall: TableScores | None = None,
    *,
    ranks: bool = False,
    digits: int | Mapping[str, int] | None = None,
    percent: Percent = (),
    labels: Iterable[object] = (),
) -> Table:
    """Format `data`, followed by the scores of all rows if `overall` is given.

    `labels` are the user's labels of models and metrics, some of which may be `Latex`. The other
    options are those of `df.regmetrics.table`.
    """
    parts = [data] if overall is None else [data, overall]
    formats = _select_formats(parts, digits, percent)
    show_ranks = ranks and any(not np.isnan(_stack_ranks(part)).all() for part in parts)

    columns = _create_label_columns(data, has_overall=overall is not None)
    label_column_count = len(columns)
    if data.key_names or data.scores.missing_counts.any():
        counts = [count for part in parts for count in part.scores.scored_counts.flat]
        columns.append(_Column("n", [Cell(f"{count:,.0f}") for count in counts]))
    for name, metric in data.metrics.items():
        cells = [
            cell
            for part in parts
            for cell in _create_metric_cells(part, name, formats[name], show_ranks)
        ]
        columns.append(_Column(format_metric_title(name, metric), cells))
        standings = [_get_standings(part, name) for part in parts]
        if not all(item.has_equal_coverage.all() for item in standings):
            cells = [cell for item in standings for cell in create_relative_cells(item, show_ranks)]
            columns.append(_Column(format_relative_title(name, metric), cells))
    if show_ranks and len(data.metrics) > 1:
        mean_ranks = [compute_mean_ranks(list(_stack_ranks(part))) for part in parts]
        # With a confidence level, a mark means membership of a confidence set.
        marks_best = data.confidence_level is None
        columns.append(_create_mean_rank_column(np.vstack(mean_ranks), marks_best))

    model_count = len(data.scores.models)
    row_count = len(data.scores) * model_count
    rules = list(range(model_count, row_count, model_count)) if model_count > 1 else []
    if overall is not None and row_count:
        rules.append(row_count)
    return Table(
        header=[Cell(column.title) for column in columns],
        rows=list(zip(*(column.cells for column in columns), strict=True)),
        label_column_count=label_column_count,
        rules=rules,
        notes=list(
            dict.fromkeys(note for part in parts for note in _create_notes(part, show_ranks))
        ),
        latex_sources={label: label.source for label in labels if isinstance(label, Latex)},
    )


def _get_standings(data: TableScores, name: str) -> Standings:
    """Return the standings on a metric. The ranks are NaN if it does not rank the models."""
    if name in data.ranking.standings:
        return data.ranking.standings[name]
    undefined = np.full(data.scores.scored_counts.shape, np.nan)
    return Standings.from_values(data.metrics[name], undefined)


def _stack_ranks(data: TableScores) -> Array:
    """Return the ranks by [metric, segment, model], for the metrics that have a best value."""
    names = [name for name, metric in data.metrics.items() if metric.can_rank]
    return np.array([_get_standings(data, name).ranks for name in names])


def _select_formats(
    parts: Sequence[TableScores], digits: int | Mapping[str, int] | None, percent: Percent
) -> dict[str, NumberFormat]:
    metrics = parts[0].metrics
    decimals = _resolve_decimals(digits, metrics)
    percentages = _resolve_percentages(percent, metrics)
    return {
        name: NumberFormat.from_values(
            metric,
            np.vstack([part.scores.get_values(name) for part in parts]),
            decimals.get(name),
            percentages.get(name),
        )
        for name, metric in metrics.items()
    }


def _resolve_percentages(percent: Percent, metrics: Mapping[str, Metric]) -> Mapping[str, bool]:
    if not isinstance(percent, Iterable):
        raise TypeError(
            "percent must be the name of a metric, a list of names or a dict of booleans by name, "
            f"got {format_value(percent)}"
        )
    if isinstance(percent, str):
        percent = [percent]
    percentages = percent if isinstance(percent, Mapping) else dict.fromkeys(percent, True)
    for name in percentages:
        if name not in metrics:
            raise ValueError(format_unknown_name("metric in percent:", name, metrics))
    return percentages


def _resolve_decimals(
    digits: int | Mapping[str, int] | None, metrics: Mapping[str, Metric]
) -> Mapping[str, int | None]:
    decimals = digits if isinstance(digits, Mapping) else dict.fromkeys(metrics, digits)
    for name, count in decimals.items():
        if name not in metrics:
            raise ValueError(format_unknown_name("metric in digits:", name, metrics))
        is_valid = count is None or (isinstance(count, Integral) and 0 <= int(count) <= _MAX_DIGITS)
        if not is_valid:
            raise ValueError(
                f"digits must be an integer from 0 to {_MAX_DIGITS}, got {format_value(count)}"
            )
    return decimals


def _create_label_columns(data: TableScores, *, has_overall: bool) -> list[_Column]:
    """Create a column for each key and one for the model. A segment is labeled in its first row."""
    models = data.scores.models
    padding = [Cell("")] * (len(models) - 1)
    columns: list[_Column] = []
    keys = zip(data.key_names, data.key_labels, data.scores.keys.columns or (), strict=True)
    for name, labels, key_column in keys:
        cells = []
        for label, value in zip(labels, key_column.values, strict=True):
            cells += [Cell(format_bin(value) if isinstance(value, Bin) else label), *padding]
        if has_overall:
            cells += [Cell("" if columns else _OVERALL_LABEL), *padding]
        columns.append(_Column("" if name is None else str(name), cells))
    if len(models) > 1 or not columns:
        segment_count = len(data.scores) + int(has_overall)
        columns.append(_Column("Model", [Cell(model) for model in models] * segment_count))
    return columns


def _create_metric_cells(
    data: TableScores, name: str, number_format: NumberFormat, show_ranks: bool
) -> list[Cell]:
    values = data.scores.get_values(name)
    lows, highs = data.scores.get_interval(name)
    ranks = np.full(values.shape, np.nan)
    is_best = np.zeros(values.shape, bool)
    if standings := data.ranking.standings.get(name):
        ranks[standings.has_equal_coverage] = standings.ranks[standings.has_equal_coverage]
        is_best[standings.has_equal_coverage] = standings.is_marked[standings.has_equal_coverage]

    def typeset(value: SupportsFloat) -> str:
        return number_format.format_value(float(value)).replace("-", MINUS_SIGN)

    stds = np.full(values.shape, np.nan)
    if data.has_std:
        stds = data.scores.get_values(ValuePart("std", name))
    # Padding the deviations to one width aligns the means before them.
    std_width = max((len(typeset(std)) for std in stds[~np.isnan(stds)]), default=0)

    cells = []
    for index in np.ndindex(values.shape):
        suffixes = []
        if not np.isnan(lows[index]):
            suffixes.append(f"[{typeset(lows[index])}, {typeset(highs[index])}]")
        if not np.isnan(stds[index]):
            suffixes.append(f"± {typeset(stds[index]).rjust(std_width, FIGURE_SPACE)}")
        if show_ranks and not np.isnan(ranks[index]):
            suffixes.append(f"({ranks[index]:.0f})")
        cells.append(Cell(typeset(values[index]), " ".join(suffixes), is_best=bool(is_best[index])))
    return cells


def format_relative_title(name: str, metric: Metric) -> str:
    """Return the title of a column of relative skill, such as "Relative MAE"."""
    title = format_metric_title(name, metric)
    is_own_distance = metric.direction == "lower" and not metric.best
    return f"Relative {title}" if is_own_distance else f"Relative shortfall in {title}"


def format_relative_skill(value: float) -> str:
    return _RELATIVE_SKILL_FORMAT.format_value(value)


def create_relative_cells(standings: Standings, show_ranks: bool) -> list[Cell]:
    """Create the cells of relative skill, which has the marks where the values cannot."""
    cells = []
    arrays = standings.relative_skill, standings.ranks, standings.is_marked
    for skill, rank, is_marked in zip(*(array.flat for array in arrays), strict=True):
        # Without finite ratios, the models are ranked by differences, and only the rank is shown.
        if np.isnan(rank) or np.isfinite(skill):
            text = format_relative_skill(skill)
            suffix = f"({rank:.0f})" if show_ranks and not np.isnan(rank) else ""
            cells.append(Cell(text, suffix, is_best=bool(is_marked)))
        else:
            cells.append(Cell(f"rank {rank:.0f}", is_best=bool(is_marked)))
    return cells


def describe_marked_models(level: float | None) -> str:
    """Describe what a table marks, for a `BestMarkerNote`."""
    if level is None:
        return "the best"
    return f"the {100 * level:g}% model confidence set, which is statistically tied with the best"


def _create_mean_rank_column(mean_ranks: Array, marks_best: bool) -> _Column:
    cells = [
        Cell(NumberFormat(2).format_value(rank), is_best=marks_best and bool(is_best))
        for rank, is_best in zip(mean_ranks.flat, get_best_mask(mean_ranks).flat, strict=True)
    ]
    return _Column("Mean rank", cells)


def _create_notes(data: TableScores, show_ranks: bool) -> list[str | BestMarkerNote]:
    notes: list[str | BestMarkerNote] = []
    if data.averaging_keys:
        statistic = "Mean ± standard deviation" if data.has_std else "Mean"
        notes.append(f"{statistic} over {' and '.join(map(str, data.averaging_keys))}.")
    if data.confidence_level is not None:
        notes.append(f"Brackets contain {100 * data.confidence_level:g}% confidence intervals.")
    notes += _describe_ranking(data.ranking, data.confidence_level)
    if show_ranks:
        notes.append("Ranks are in parentheses.")
    return notes


def _describe_ranking(ranking: Ranking, level: float | None) -> list[str | BestMarkerNote]:
    marker_note = BestMarkerNote(describe_marked_models(level))
    match ranking.basis:
        case RankingBasis.ALL_ROWS:
            return [marker_note]
        case RankingBasis.SHARED_ROWS if ranking.shared_row_count == 0:
            return ["Models are not compared, because no row has the predictions of both."]
        case RankingBasis.SHARED_ROWS:
            count = ranking.shared_row_count
            rows = "rows" if count is None else format_count(count, "row")
            return [f"Scores are on the {rows} that both models predicted.", marker_note]
        case RankingBasis.PAIRED_ROWS:
            return [RELATIVE_SKILL_NOTE, marker_note]
        case RankingBasis.DIFFERENT_ACTUALS:
            return ["Models with different actual columns are not ranked."]
        case RankingBasis.AMBIGUOUS_PAIRING:
            return ["Models are not ranked, because their rows cannot be paired."]
        case RankingBasis.NOTHING_TO_RANK:
            return []
