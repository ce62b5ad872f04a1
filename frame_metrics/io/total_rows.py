"""Detects rows of totals, subtotals and averages, which must not be scored as data."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
lazy import pyarrow as pa

from frame_metrics.io.columns import IS_TOTAL_NODE, ROW_NUMBER, select_column

_TOTAL_LABEL_PATTERN = (
    r"(?i)\b((sub|grand)?tota(l|ls|le|al|ux)|sum|summe|somme|suma|gesamt\w*|ergebnis|итого)\b"
    r"|^\s*(all|overall)\s*$|合計|合计|总计"
)
_AVERAGE_LABEL_PATTERN = (
    r"(?i)\b(averages?|avg|means?|mittelwert|durchschnitt|moyenne|promedio|m[eé]dia|gemiddelde"
    r"|среднее)\b|平均"
)
_TOTAL_NODE_LABEL = "__total"  # reserved by sktime for the inner nodes of a hierarchy

_MAX_SHEET_ROWS = 1 << 20  # Excel's limit
_EDGE_ROWS = 30_000

_DECIMALS_SAMPLE_ROWS = 1000
_MAX_DECIMALS = 12
_RELATIVE_TOLERANCE = 1e-9
# A rounding tolerance that is comparable to the total would match any value, so it applies only
# to totals that are this many times larger.
_MIN_TOTAL_TO_ROUNDING_RATIO = 4
# One column can match by coincidence, or as the top of a hierarchy that has its own forecast.
_MIN_MATCHING_COLUMNS = 2


def is_total_node(path: Path) -> pl.Expr:
    """Return whether a text column or a partition of `path` marks a hierarchy's inner node."""
    is_total_partition = any(part.endswith(f"={_TOTAL_NODE_LABEL}") for part in path.parent.parts)
    texts = pl.selectors.string(include_categorical=True) | pl.selectors.enum()
    is_marked = texts.as_expr().cast(pl.String).eq_missing(_TOTAL_NODE_LABEL)
    return pl.any_horizontal(is_total_partition, is_marked).alias(IS_TOTAL_NODE)


def apply_total_node_policy(frame: pl.LazyFrame, policy: str | None) -> pl.LazyFrame:
    """Drop the rows marked `IS_TOTAL_NODE`, or raise if `policy` is None.

    `frame` itself is returned if no row is dropped.
    """
    nodes = frame.filter(IS_TOTAL_NODE).select(ROW_NUMBER).head(1).collect(engine="streaming")
    if nodes.is_empty():
        return frame
    if policy is None:
        raise ValueError(
            f"row {nodes.item()} is a row of totals ({_TOTAL_NODE_LABEL!r}), which --totals-by "
            "would count twice; set --total-rows to drop or keep"
        )
    return frame.filter(~pl.col(IS_TOTAL_NODE))


class TotalRowDetector:
    """Collects candidate rows from the batches of one spreadsheet, then tests their values.

    A candidate has a label such as "Total" or "Average" in any text column. At least `_EDGE_ROWS`
    are searched at each end, and `_MAX_SHEET_ROWS` if the leading rows have a candidate.
    """

    def __init__(self, number_columns: Sequence[str]) -> None:
        self._number_columns = list(dict.fromkeys(number_columns))
        self._searched: list[pl.DataFrame] = []  # the result of `_search_batch` for each batch
        self._search_limit = _EDGE_ROWS
        self._row_count = 0
        self._trailing_batches: deque[pa.Table] = deque()

    def add_batch(self, table: pa.Table) -> None:
        """Record the next batch, which includes the columns that have no role."""
        if self._row_count < self._search_limit:
            self._searched.append(self._search_batch(table))
            if self._searched[-1].select(_has_label().any()).item():
                self._search_limit = _MAX_SHEET_ROWS
        else:
            self._trailing_batches.append(table[-_EDGE_ROWS:])
            while (
                sum(map(len, self._trailing_batches)) - len(self._trailing_batches[0]) >= _EDGE_ROWS
            ):
                self._trailing_batches.popleft()
        self._row_count += len(table)

    def finish(self) -> None:
        """Search the trailing batches, and keep only the candidates."""
        batches = map(self._search_batch, self._trailing_batches)
        searched = pl.concat([*self._searched, *batches])
        self._trailing_batches.clear()
        is_unlabelled = pl.col("is_unlabelled")
        searched = searched.with_columns(is_last=pl.col(ROW_NUMBER) == pl.col(ROW_NUMBER).max())
        is_only_unlabelled = is_unlabelled & (is_unlabelled.sum() == 1) & pl.col("is_last")
        searched = searched.with_columns(pl.col("is_total") | is_only_unlabelled)
        self._searched = [searched.filter(_has_label())]

    def apply_policy(self, frame: pl.LazyFrame, policy: str | None) -> pl.LazyFrame:
        """Drop the rows of totals and averages from `frame`, or raise if `policy` is None.

        `frame` itself is returned if no row is dropped.
        """
        [candidates] = self._searched
        row_number = pl.col(ROW_NUMBER)
        number_columns = [name for name in self._number_columns if name in frame.collect_schema()]
        for rows in (candidates, candidates.filter("is_total"), candidates.tail(1)):
            numbers = rows[ROW_NUMBER]
            if rows.is_empty() or not _is_aggregate_of_other_rows(frame, numbers, number_columns):
                continue
            if policy is None:
                kind = "totals" if rows["is_total"][0] else "averages"
                raise ValueError(
                    f"row {numbers[0]} is a row of {kind}; set --total-rows to drop or keep"
                )
            is_footnote = (row_number > numbers[-1]) & rows["is_last"][-1]
            return frame.filter(~row_number.is_in(numbers.implode()) & ~is_footnote)
        return frame

    def _search_batch(self, table: pa.Table) -> pl.DataFrame:
        """Classify the labels of each row that has a number."""
        cells = pl.DataFrame(table)
        numbers = pl.selectors.by_name(self._number_columns, require_all=False)
        texts = (pl.selectors.string() - numbers).as_expr()
        starts_with_label = (
            cells.dtypes[0] == pl.String and cells.columns[0] not in self._number_columns
        )
        return cells.filter(pl.any_horizontal(False, numbers.as_expr().is_not_null())).select(
            pl.col(ROW_NUMBER).cast(pl.Int64),
            is_total=pl.any_horizontal(False, texts.str.contains(_TOTAL_LABEL_PATTERN)),
            is_average=pl.any_horizontal(False, texts.str.contains(_AVERAGE_LABEL_PATTERN)),
            is_unlabelled=pl.first().is_null() & starts_with_label,
        )


def _has_label() -> pl.Expr:
    return pl.col("is_total") | pl.col("is_average")


class _Sections(NamedTuple):
    """Statistics of the data rows before each candidate and after the last: [section, column]."""

    sums: NDArray[np.float64]
    counts: NDArray[np.float64]
    is_constant: bool  # whether all data rows are equal


@np.errstate(all="ignore")
def _is_aggregate_of_other_rows(
    frame: pl.LazyFrame, row_numbers: pl.Series, number_columns: Sequence[str]
) -> bool:
    """Return whether each candidate is the sum or mean of all data rows, or of its own section.

    A section is the data rows between the previous candidate and this one. A spreadsheet computes
    at full precision and exports rounded values, so each value can be off by half a unit in its
    last decimal.
    """
    values = [
        select_column(name).fill_nan(None).alias(str(index))
        for index, name in enumerate(number_columns)
    ]
    is_candidate = pl.col(ROW_NUMBER).is_in(row_numbers.implode())
    data_rows = frame.filter(~is_candidate).select(ROW_NUMBER, *values)
    candidate_rows = frame.filter(is_candidate).select(ROW_NUMBER, *values).collect()
    candidates = candidate_rows.drop(ROW_NUMBER).to_numpy()
    sections = _aggregate_sections(data_rows, row_numbers)
    data_error = 0.5 * 10.0 ** -_count_decimals(data_rows)
    candidate_error = 0.5 * 10.0 ** -_count_decimals(candidate_rows.lazy())

    is_aggregate = np.zeros(len(candidates), bool)
    own_section = sections.sums[:-1], sections.counts[:-1]
    all_sections = sections.sums.sum(0), sections.counts.sum(0)
    for sums, counts in (own_section, all_sections):
        sums = np.where(counts > 0, sums, np.nan)
        is_aggregate |= _match_values(candidates, sums, (counts + 1) * data_error)
        if not sections.is_constant:
            mean_error = data_error / np.sqrt(counts) + candidate_error
            is_aggregate |= _match_values(candidates, sums / counts, mean_error)
    is_nontrivial = np.nan_to_num(candidates).any() and sections.counts.max() > 1
    return bool(is_aggregate.all() and is_nontrivial)


def _aggregate_sections(data_rows: pl.LazyFrame, boundaries: pl.Series) -> _Sections:
    section = pl.lit(boundaries).search_sorted(pl.col(ROW_NUMBER)).cast(pl.Int64).alias("section")
    values = pl.exclude(ROW_NUMBER)
    query = data_rows.group_by(section).agg(
        values.sum().name.prefix("sum "),
        values.count().name.prefix("count "),
        values.min().name.prefix("min "),
        values.max().name.prefix("max "),
    )
    aggregates = query.collect(engine="streaming")
    dense = np.full((len(boundaries) + 1, aggregates.width - 1), np.nan)
    dense[aggregates["section"].to_numpy()] = aggregates.drop("section").to_numpy()
    sums, counts, minima, maxima = np.split(dense, 4, axis=1)
    is_constant = not (np.fmin.reduce(minima) < np.fmax.reduce(maxima)).any()
    return _Sections(np.nan_to_num(sums), np.nan_to_num(counts), is_constant)


def _count_decimals(data_rows: pl.LazyFrame) -> NDArray[np.int64]:
    """Return the number of decimals that the leading rows of each column are written with."""
    sample = data_rows.head(_DECIMALS_SAMPLE_ROWS).drop(ROW_NUMBER).collect().to_numpy()
    decimals = np.zeros(sample.shape[1], np.int64)
    for precision in range(_MAX_DECIMALS):
        decimals += np.nan_to_num(abs(sample.round(precision) - sample)).any(axis=0)
    return decimals


def _match_values(
    candidates: NDArray[np.float64],
    expected: NDArray[np.float64],
    rounding_error: NDArray[np.float64],
) -> NDArray[np.bool_]:
    """Return for each row of `candidates` whether it equals `expected` within `rounding_error`."""
    magnitudes = abs(candidates)
    allows_rounding = _MIN_TOTAL_TO_ROUNDING_RATIO * rounding_error < magnitudes
    tolerance = np.where(allows_rounding, rounding_error, 0) + _RELATIVE_TOLERANCE * magnitudes
    is_equal = abs(candidates - expected) <= tolerance
    required_count = np.isfinite(candidates).sum(axis=1).clip(1, _MIN_MATCHING_COLUMNS)
    matches: NDArray[np.bool_] = is_equal.sum(axis=1) >= required_count
    return matches
