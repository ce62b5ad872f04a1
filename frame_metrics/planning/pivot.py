"""The description of a pivot from long form (`model=`) to one column for each model."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

# A column of the wide frame: 1 in the rows whose pairing between models is arbitrary.
AMBIGUOUS_PAIRING_COLUMN = "frame_metrics ambiguous pairing"


class PivotSource(NamedTuple):
    """The long column, and the model, whose values fill one wide column."""

    column: Hashable
    model: object


@dataclass(frozen=True, eq=False)
class ModelPivot:
    """Rows of different models form one wide row if they are equal in `shared_columns`.

    Rows of one model that are equal in `shared_columns` are paired in order of occurrence. Such a
    pairing is ambiguous, unless the frame has a row order and all models list the same rows.

    Attributes:
        model_column: The column that holds each row's model.
        shared_columns: The columns that are copied to the wide frame unchanged.
        wide_columns: The source of each new column.
        compares_models: Whether the query compares models row by row.
        has_row_order: Whether the order of the long rows is defined.
    """

    model_column: Hashable
    shared_columns: list[Hashable]
    wide_columns: dict[str, PivotSource]
    compares_models: bool
    has_row_order: bool

    @property
    def input_columns(self) -> list[Hashable]:
        """Every column that is read from the long frame."""
        value_columns = [source.column for source in self.wide_columns.values()]
        return list(dict.fromkeys([*self.shared_columns, self.model_column, *value_columns]))
