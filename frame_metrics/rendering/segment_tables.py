"""A report's tables of overall scores and of scores by segment."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores
from frame_metrics.evaluation.error_totals import (
    TOTAL_ABSOLUTE_ACTUAL,
    TOTAL_ABSOLUTE_ERROR,
    get_error_totals,
)
from frame_metrics.rendering.colors import get_palette_color
from frame_metrics.rendering.escaping import truncate_middle
from frame_metrics.rendering.metric_text import describe_direction, format_metric_title
from frame_metrics.rendering.numbers import NumberFormat, format_count
from frame_metrics.rendering.score_tables import (
    RELATIVE_SKILL_NOTE,
    create_relative_cells,
    describe_marked_models,
    format_relative_title,
)
from frame_metrics.rendering.segment_text import (
    format_condition,
    format_dimension,
    format_segment,
    has_natural_order,
    join_words,
)
from frame_metrics.rendering.table import BestMarkerNote, Cell, Row, Table
from frame_metrics.report.focus import ReportFocus, ScoreAddress
from frame_metrics.report.outliers import SegmentFlags, flag_segments
from frame_metrics.report.summary import MIN_RELIABLE_ROWS

MAX_SEGMENT_ROWS = 15
_MAX_ORDERED_ROWS = 31  # for segments with a natural order, such as the days of a month
_MAX_TOTAL_ROWS = 500  # of all segment tables together, which bounds the size of the page
_MAX_SCORE_COLUMNS = 9
_MAX_HEADER_LENGTH = 30
_ROWS_PER_TOP_CONTRIBUTOR = 3  # one row in three is reserved for the segments with the most error
# A segment's share of the error is pointed out if it exceeds its share of the volume by this.
_MIN_EXCESS_SHARE = 0.02
_MAX_NAMED_CONTRIBUTORS = 5  # that have half of the error together
_SHARE_FORMAT = NumberFormat(1, is_percentage=True)


class _RowOrder(Enum):
    KEY = auto()
    LATEST_FIRST = auto()
    WORST_FIRST = auto()


class _Selection(NamedTuple):
    """The indices of the displayed segments, in display order."""

    indices: Array
    order: _RowOrder
    has_violations_first: bool = False


class _Shares(NamedTuple):
    """Each segment's fraction of the total absolute actual and of the total absolute error."""

    volume: Array
    error: Array


class _ScoreCellFactory:
    """Creates the cells of selected segments, and collects the footnotes that they refer to.

    Check outcomes and interval warnings apply to the report's main scores, so they are shown only
    if `is_annotated`.
    """

    def __init__(
        self,
        focus: ReportFocus,
        table: DimensionScores,
        indices: Array,
        *,
        is_annotated: bool = True,
    ) -> None:
        self._scores = table.take(indices)
        metrics = focus.report.metrics
        self._is_best = {name: focus.get_marks(table, name)[indices] for name in metrics}
        self._formats = {
            name: NumberFormat.from_values(metric, self._scores.get_values(name))
            for name, metric in metrics.items()
        }
        self._outcomes = focus.outcomes if is_annotated else {}
        warnings = focus.report.findings.doubts if is_annotated else []
        self._warnings = {
            ScoreAddress(warning.dimension, warning.segment, warning.model, warning.metric): warning
            for warning in warnings
        }
        self._footnote_markers: dict[str, str] = {}

    @property
    def footnotes(self) -> list[str]:
        return [f"{marker} {text}" for text, marker in self._footnote_markers.items()]

    def create_plain_cell(self, row: int, model: int, metric_name: str) -> Cell:
        """Create a cell with the value and its check outcome."""
        value = self._scores.by_model[model].values[metric_name][row]
        outcome = self._outcomes.get(self._get_address(row, model, metric_name), "")
        return Cell(self._formats[metric_name].format_value(value), outcome=outcome)

    def create_detailed_cell(self, row: int, model: int, metric_name: str) -> Cell:
        """Create a cell that also has the confidence interval and the marker of the best model."""
        value = self._scores.by_model[model].values[metric_name][row]
        low, high = (bounds[row, model] for bounds in self._scores.get_interval(metric_name))
        details = []
        if not np.isnan(low):
            details.append(self._formats[metric_name].format_range(low, high))
        warning = self._warnings.get(self._get_address(row, model, metric_name))
        if warning is not None and not np.isnan(value):
            problem = "No interval" if warning.is_blank else "The interval may be too narrow"
            marker = f"[{len(self._footnote_markers) + 1}]"
            details.append(
                self._footnote_markers.setdefault(f"{problem}: {warning.reason}.", marker)
            )
        return self.create_plain_cell(row, model, metric_name)._replace(
            subtext=" ".join(details), is_best=bool(self._is_best[metric_name][row, model])
        )

    def _get_address(self, row: int, model: int, metric_name: str) -> ScoreAddress:
        keys = self._scores.keys
        return ScoreAddress(
            keys.dimension, keys.labels[row], self._scores.models[model], metric_name
        )


# Overall scores


def create_model_tables(focus: ReportFocus) -> list[Table]:
    """Create the table of overall scores, and that on the shared rows if those differ."""
    report = focus.report
    table = _create_model_table(focus, report.overall, is_annotated=True)
    if len(focus.models) == 1:
        return [table]
    shared = focus.get_shared_scores(report.overall)
    has_shared_table = report.is_ranked_on_subset and not focus.is_ranked_by_pairs
    if shared is None or not has_shared_table or not shared.scored_counts.any():
        return [replace(table, notes=[*_describe_ranking(focus), *table.notes])]
    own_rows_note = "The models predicted different rows, so these scores do not rank them."
    shared_table = _create_model_table(focus, shared, is_annotated=False)
    return [
        replace(table, notes=[own_rows_note, *table.notes]),
        replace(
            shared_table,
            title="On the rows that every model predicted",
            notes=_describe_ranking(focus),
        ),
    ]


def _create_model_table(
    focus: ReportFocus, scores: DimensionScores, *, is_annotated: bool
) -> Table:
    """Lay out one row per model, or one row per metric if there are too many for columns."""
    factory = _ScoreCellFactory(focus, scores, np.zeros(1, np.intp), is_annotated=is_annotated)
    models = focus.ranked_models
    model_cells = [
        Cell(truncate_middle(focus.models[model]), color=get_palette_color(model))
        for model in models
    ]
    metric_rows = []
    for name, metric in focus.report.metrics.items():
        title = truncate_middle(format_metric_title(name, metric))
        cells = [factory.create_detailed_cell(0, model, name) for model in models]
        metric_rows.append([Cell(title, subtext=describe_direction(metric)), *cells])
    if focus.is_ranked_by_pairs and not focus.overall_standings.has_equal_coverage.all():
        title = truncate_middle(format_relative_title(focus.metric_name, focus.metric))
        cells = create_relative_cells(focus.overall_standings, show_ranks=False)
        metric_rows.insert(0, [Cell(title), *(cells[model] for model in models)])
    row_counts = scores.scored_counts[0, models]
    if len(set(row_counts)) > 1:
        metric_rows.append([Cell("Rows"), *(Cell(f"{count:,.0f}") for count in row_counts)])

    rows: Sequence[Row] = [[Cell(""), *model_cells], *metric_rows]
    if len(metric_rows) <= max(len(models), _MAX_SCORE_COLUMNS):
        rows = list(zip(*rows, strict=True))
    return Table(rows[0], rows[1:], notes=factory.footnotes)


def _describe_ranking(focus: ReportFocus) -> list[str | BestMarkerNote]:
    shared = focus.get_shared_scores(focus.report.overall)
    if shared is None or not (focus.is_ranked_by_pairs or shared.scored_counts.any()):
        return [
            "The models are not ranked, because they were not scored on the same rows and actuals."
        ]
    subject = "the best value"
    if not focus.is_ranked_by_pairs:
        rows = format_count(shared.scored_counts.min(), "row")
        subject += f" on the {rows} that every model predicted"
    if focus.overall_standings.in_confidence_set is not None:
        title = format_metric_title(focus.metric_name, focus.metric)
        subject += f"; for {title}, {describe_marked_models(focus.report.ci)}"
    is_relative = focus.is_ranked_by_pairs and not focus.overall_standings.has_equal_coverage.all()
    return [*([RELATIVE_SKILL_NOTE] if is_relative else []), BestMarkerNote(subject)]


# Scores by segment


def create_segment_tables(
    focus: ReportFocus, dimensions: Sequence[DimensionScores], *, show_shares: bool = True
) -> list[Table]:
    max_rows = max(1, min(MAX_SEGMENT_ROWS, _MAX_TOTAL_ROWS // max(len(dimensions), 1)))
    return [
        create_segment_table(focus, scores, max_rows, show_shares=show_shares)
        for scores in dimensions
    ]


def create_segment_table(
    focus: ReportFocus,
    scores: DimensionScores,
    max_rows: int = MAX_SEGMENT_ROWS,
    *,
    show_shares: bool = True,
) -> Table:
    """Create the table of one dimension, with the shares of volume and error if they are known."""
    segments = scores.keys
    shares = _compute_shares(focus, scores) if show_shares and not segments.is_time else None
    flags = flag_segments(focus, scores)
    selection = _select_segments(focus, scores, shares, flags, max_rows)
    columns = _select_columns(focus, segments.dimension)
    factory = _ScoreCellFactory(focus, scores, selection.indices)

    dimension = format_dimension(segments)
    header = [Cell(dimension), *(_create_column_header(focus, *column) for column in columns)]
    header.append(Cell("Rows"))
    if shares is not None:
        header += [Cell("Share of", subtext="volume"), Cell("Share of", subtext="error")]

    error_totals = get_error_totals(scores, focus.model_index)
    rows = []
    for row, index in enumerate(selection.indices):
        marks = ["significantly worse"] if flags.is_worse[index] else []
        if flags.is_biased[index]:
            marks.append("too high" if error_totals.error[index] > 0 else "too low")
        flag = ", ".join(marks)
        cells = [Cell(format_segment(segments, index), subtext=flag)]
        for model, name in columns:
            is_primary = name == focus.metric_name
            create_cell = factory.create_detailed_cell if is_primary else factory.create_plain_cell
            cells.append(create_cell(row, model, name))
        cells.append(Cell(f"{focus.get_row_counts(scores)[index]:,.0f}"))
        if shares is not None:
            cells += _create_share_cells(shares, index, selection.indices)
        rows.append(cells)

    introduction = ""
    if shares is not None:
        introduction = _describe_contributions(focus, scores, shares, flags)
    return Table(
        header,
        rows,
        title=f"On {dimension}" if segments.is_unsegmented else f"By {dimension}",
        introduction=introduction,
        notes=[*_create_notes(focus, scores, selection, flags), *factory.footnotes],
    )


def _compute_shares(focus: ReportFocus, scores: DimensionScores) -> _Shares | None:
    if len(scores) < 2 or not scores.has_auxiliary(TOTAL_ABSOLUTE_ERROR):
        return None
    shares = []
    for name in (TOTAL_ABSOLUTE_ACTUAL, TOTAL_ABSOLUTE_ERROR):
        sums = scores.get_auxiliary(name)[:, focus.model_index]
        if not 0 < sums.sum() < np.inf:
            return None
        shares.append(sums / sums.sum())
    return _Shares(*shares)


def _select_segments(
    focus: ReportFocus,
    scores: DimensionScores,
    shares: _Shares | None,
    flags: SegmentFlags,
    max_rows: int,
) -> _Selection:
    """Select up to `max_rows` segments, preferring check violations and the largest errors."""
    segments = scores.keys
    count = len(segments)
    violating = {
        address.segment for address in focus.outcomes if address.dimension == segments.dimension
    }
    is_violating = np.array([label in violating for label in segments.labels], bool)
    if segments.is_time:
        selected = np.lexsort([-np.arange(count), ~is_violating])[:max_rows]
        return _Selection(np.sort(selected)[::-1], _RowOrder.LATEST_FIRST)
    max_ordered_rows = _MAX_ORDERED_ROWS if max_rows == MAX_SEGMENT_ROWS else max_rows
    if count <= max_ordered_rows and has_natural_order(segments):
        return _Selection(np.arange(count), _RowOrder.KEY)

    losses = focus.metric.to_loss(focus.get_values(scores))
    order = np.lexsort([-losses, ~is_violating])
    is_contributor = np.zeros(count, bool)
    if shares is not None:
        is_contributor[np.argsort(-shares.error)[: max_rows // _ROWS_PER_TOP_CONTRIBUTOR]] = True
    priorities = np.stack([flags.is_worse, flags.is_biased, is_contributor, is_violating])
    positions = np.sort(np.lexsort(~priorities[:, order])[:max_rows])
    row_order = _RowOrder.WORST_FIRST if focus.metric.can_rank else _RowOrder.KEY
    return _Selection(order[positions], row_order, has_violations_first=bool(violating))


def _select_columns(focus: ReportFocus, dimension: str) -> list[tuple[int, str]]:
    """Select (model, metric) pairs: the primary metric, violations, then the other metrics."""
    metrics = focus.report.metrics
    columns = [(model, focus.metric_name) for model in focus.displayed_models]
    for address in focus.outcomes:
        is_score = address.model in focus.models and address.metric in metrics
        if address.dimension == dimension and is_score:
            columns.append((focus.models.index(address.model), address.metric))
    columns += [(focus.model_index, name) for name in metrics]
    return list(dict.fromkeys(columns))[:_MAX_SCORE_COLUMNS]


def _create_column_header(focus: ReportFocus, model: int, metric_name: str) -> Cell:
    title = format_metric_title(metric_name, focus.report.metrics[metric_name])
    model_name = focus.models[model] if len(focus.models) > 1 else ""
    return Cell(
        truncate_middle(title, _MAX_HEADER_LENGTH),
        subtext=truncate_middle(model_name, _MAX_HEADER_LENGTH),
    )


def _create_share_cells(shares: _Shares, index: int, displayed: Array) -> list[Cell]:
    """Create the two share cells of a segment, with bars relative to the largest displayed."""
    largest = max(fractions[displayed].max() for fractions in shares)
    return [
        Cell(_SHARE_FORMAT.format_value(share), fill=share / largest if share else 0)
        for share in (shares.volume[index], shares.error[index])
    ]


def _describe_contributions(
    focus: ReportFocus, scores: DimensionScores, shares: _Shares, flags: SegmentFlags
) -> str:
    """Describe a significant segment's excess share of the error, or else the largest shares."""
    excess = np.where(flags.is_worse | flags.is_biased, shares.error - shares.volume, 0)
    indices = excess.argmax(keepdims=True)
    if excess.max() < _MIN_EXCESS_SHARE:
        order = np.argsort(-shares.error, kind="stable")
        indices = order[: np.searchsorted(shares.error[order].cumsum(), 0.5) + 1]
        if len(scores) <= MAX_SEGMENT_ROWS or len(indices) > _MAX_NAMED_CONTRIBUTORS:
            return ""
    names = join_words([format_condition(scores.keys, index) for index in indices])
    volume, error = (_SHARE_FORMAT.format_value(share[indices].sum()) for share in shares)
    owner = f"{focus.model_name}'s" if len(focus.models) > 1 else "the"
    return f"{error} of {owner} absolute error and {volume} of the volume are in {names}."


def _create_notes(
    focus: ReportFocus,
    scores: DimensionScores,
    selection: _Selection,
    flags: SegmentFlags,
) -> list[str | BestMarkerNote]:
    """Describe the selection, the model with the most wins, and the significance tests."""
    count = len(scores)
    notes: list[str | BestMarkerNote] = []
    noun = "period" if scores.keys.is_time else "segment"
    order = _describe_order(focus, selection)
    if len(selection.indices) < count:
        notes.append(f"Showing {len(selection.indices)} of {count:,} {noun}s, {order}.")
    elif count > 1 and (selection.order is not _RowOrder.KEY or selection.has_violations_first):
        notes.append(f"Segments are listed {order}.")

    wins = focus.count_segment_wins(scores)
    if len(focus.models) > 1 and count > 1 and any(wins):
        winner = focus.models[int(np.argmax(wins))]
        notes.append(f"In {max(wins):,} of {count:,} {noun}s, {winner} has the best value.")
        notes.append(BestMarkerNote("the best value in each segment"))

    model = focus.model_name if len(focus.models) > 1 else "the model"
    if flags.is_worse.any():
        notes.append(
            f'"Significantly worse" marks {format_count(flags.is_worse.sum(), "segment")} in which '
            f"{model} is worse than elsewhere by more than chance explains."
        )
    if flags.is_biased.any():
        notes.append(
            f'"Too high" and "too low" mark where the total that {model} predicts is much further '
            "from the actual total than in the other segments."
        )
    if any(address.dimension == scores.keys.dimension for address in focus.outcomes):
        notes.append("Colored values failed a check or raised a warning.")
    is_untested_ranking = not flags.is_tested and selection.order is _RowOrder.WORST_FIRST
    is_small = focus.get_row_counts(scores)[selection.indices] < MIN_RELIABLE_ROWS
    if is_untested_ranking and count > 1 and is_small.any():
        notes.append(
            f"A segment with fewer than {MIN_RELIABLE_ROWS} rows can rank among the worst "
            "through sampling error alone."
        )
    return notes


def _describe_order(focus: ReportFocus, selection: _Selection) -> str:
    title = format_metric_title(focus.metric_name, focus.metric)
    descriptions = {
        _RowOrder.KEY: "in key order",
        _RowOrder.LATEST_FIRST: "latest first",
        _RowOrder.WORST_FIRST: f"worst first by {title}",
    }
    order = descriptions[selection.order]
    return f"with check violations first, then {order}" if selection.has_violations_first else order
