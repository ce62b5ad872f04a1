"""The columns to read from a file, and how they are matched with its header."""

import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import polars as pl

from frame_metrics.errors import format_unknown_name, format_value, require_distinct

# Names of the auxiliary columns that readers add.
ROW_NUMBER = "frame_metrics row"  # the 1-based row number in the file, for error messages
TYPED_PREFIX = "frame_metrics typed "  # + name: the workbook cells that are not stored as text
IS_TOTAL_NODE = "frame_metrics is total node"  # whether the row is an inner node of a hierarchy
UNREQUESTED_PREFIX = "frame_metrics column "  # + index: a column that has no role

MAX_HEADER_ROW = 50

# Columns without a role are read up to this index, to detect total rows and unbalanced quotes.
_MAX_UNREQUESTED_COLUMNS = 100


class ColumnRoles(NamedTuple):
    """The names of the columns to read, by role. A column can have several roles.

    Attributes:
        numbers: Parsed as numbers.
        labels: Grouping keys, which keep their text.
        row_ids: Labels that only identify a row, so they may differ only in letter case.
        binnable: Labels that are parsed as numbers if they are continuous.
        local_times: Times whose UTC offset is dropped, keeping the wall-clock time.
        instants: Times that are converted to UTC.
        dates: Times that must be dates, and cannot be integer steps.
        optional: Columns of the other roles that a file may lack.
    """

    numbers: Sequence[str] = ()
    labels: Sequence[str] = ()
    row_ids: Sequence[str] = ()
    binnable: Sequence[str] = ()
    local_times: Sequence[str] = ()
    instants: Sequence[str] = ()
    dates: Sequence[str] = ()
    optional: Sequence[str] = ()

    @property
    def columns(self) -> list[str]:
        """The distinct column names of all roles."""
        return list(dict.fromkeys(name for names in self for name in names))

    @property
    def times(self) -> list[str]:
        """The columns that are parsed as times."""
        return [*self.local_times, *self.instants]

    def drop_columns(self, dropped: Collection[str]) -> ColumnRoles:
        """Return a copy in which no role has a name in `dropped`."""
        return ColumnRoles(*([name for name in names if name not in dropped] for names in self))

    def count_matches(self, cells: Sequence[str]) -> int:
        """Count the columns that `cells` names, which distinguishes a header from a title."""
        return len(set(map(normalize_name, cells)) & set(map(normalize_name, self.columns)))

    def match_header(
        self, header: Sequence[str], partition_columns: Collection[str]
    ) -> dict[int, str]:
        """Map the index in `header` of each column to its requested name.

        An exact match takes precedence over a match of normalized names. A column may be absent
        only if it is optional or in `partition_columns`. A blank header cell has the name that
        pandas gives it, such as "Unnamed: 0".
        """
        header = [
            cell if cell.strip() else f"Unnamed: {index}" for index, cell in enumerate(header)
        ]
        matches = []
        for name in self.columns:
            indices = _find_column(header, name)
            if len(indices) > 1:
                raise ValueError(f"more than one column is named {name!r}; rename the duplicates")
            if indices:
                matches.append((indices[0], name))
            elif name not in partition_columns and name not in self.optional:
                raise ValueError(format_unknown_name("column", name, header))
        require_distinct(
            [header[index] for index, _ in matches],
            "two requested column names both match {}; use the names in the header",
        )
        return dict(matches)


def _find_column(header: Sequence[str], name: str) -> list[int]:
    if exact_matches := [index for index, cell in enumerate(header) if cell == name]:
        return exact_matches
    normalized = normalize_name(name)
    return [index for index, cell in enumerate(header) if normalize_name(cell) == normalized]


def normalize_name(name: str) -> str:
    """Fold the case of `name`, and collapse each run of spaces and underscores to one space."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()


def add_unrequested_columns(names_by_index: dict[int, str], column_count: int) -> dict[int, str]:
    """Return `names_by_index` with a placeholder name for the leading columns that it lacks."""
    indices = range(min(column_count, _MAX_UNREQUESTED_COLUMNS))
    return {index: f"{UNREQUESTED_PREFIX}{index}" for index in indices} | names_by_index


def select_column(name: str) -> pl.Expr:
    """Select the column `name` literally; `pl.col` would treat `^...$` and `*` as patterns."""
    return pl.selectors.by_name(name, require_all=True).as_expr()


def describe_invalid_cell(frame: pl.LazyFrame, name: str, is_invalid: pl.Expr) -> str | None:
    """Return the value and row of the first invalid cell of column `name`, if there is one."""
    query = frame.filter(is_invalid).select(ROW_NUMBER, select_column(name)).head(1)
    invalid_rows = query.collect(engine="streaming")
    if invalid_rows.is_empty():
        return None
    row_number, cell = invalid_rows.row(0)
    return f"{format_value(cell)} in column {name!r}, row {row_number},"


def validate_cells(frame: pl.LazyFrame, name: str, is_invalid: pl.Expr, reason: str) -> None:
    """Raise a ValueError with the value and row of the first invalid cell of column `name`."""
    if cell := describe_invalid_cell(frame, name, is_invalid):
        raise ValueError(f"{cell} {reason}")
