"""Classification of an argument that gives columns: names, expressions, values, a list or a dict.

One recursive parser serves calls on frames and calls on arrays. They differ in two rules: only a
frame has names and expressions, and only for arrays can a nested list be a list of rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence, Sized
from dataclasses import dataclass
from numbers import Integral, Number
from typing import Any

import numpy as np
import polars as pl
lazy import pandas as pd

from frame_metrics.backends.base import Backend
from frame_metrics.backends.column_values import (
    ColumnReference,
    Values,
    is_expression,
    is_pandas_instance,
    split_columns,
)
from frame_metrics.errors import format_value
from frame_metrics.planning.column_names import is_list_like


@dataclass(frozen=True, eq=False)
class NewColumn:
    """A column that the frame does not have under `label`, which is None if it is unnamed.

    `values` is 1-D values, an expression or a `ColumnReference`.
    """

    label: Hashable
    values: Any


@dataclass(frozen=True, eq=False)
class ParsedInput:
    """The columns of one argument.

    Attributes:
        columns: For each column, its name in the frame or a `NewColumn`.
        is_list: Whether the argument is a collection of columns, even of one. Results then have
            one entry per column.
        dict_keys: The key of each column, if the argument is a dict.
    """

    columns: Sequence[Hashable | NewColumn]
    is_list: bool = False
    dict_keys: list[Hashable] | None = None


class InputParser(ABC):
    """Parses the arguments of one call. `parameter` is the argument's name, for error messages."""

    def parse(self, parameter: str, argument: Any) -> ParsedInput:
        """Classify `argument` and split it into columns. A `ParsedInput` is returned unchanged."""
        if isinstance(argument, ParsedInput):
            return argument
        if isinstance(argument, Mapping):
            labelled = [self._parse_dict_item(parameter, *item) for item in argument.items()]
            return ParsedInput(labelled, is_list=True, dict_keys=list(argument))
        reference = self._parse_reference(parameter, argument)
        if reference is not None:
            return reference
        if not isinstance(argument, Sized):
            argument = list(argument)
        if self._is_list_of_columns(parameter, argument):
            items = [self.parse(parameter, item) for item in argument]
            return ParsedInput([column for item in items for column in item.columns], is_list=True)
        columns = [NewColumn(label, values) for label, values in split_columns(argument)]
        return ParsedInput(columns, is_list=len(columns) != 1)

    def _parse_dict_item(self, parameter: str, key: Hashable, value: object) -> Hashable:
        """Return the one column in `value`, labelled `key`."""
        columns = self.parse(parameter, value).columns
        if len(columns) != 1:
            raise ValueError(
                f"{parameter}[{format_value(key)}] has {len(columns)} columns; "
                "each value of the dict must be one column"
            )
        [column] = columns
        if isinstance(column, NewColumn):
            return NewColumn(key, column.values)
        return key if column == key else NewColumn(key, ColumnReference(column))

    @abstractmethod
    def _parse_reference(self, parameter: str, argument: object) -> ParsedInput | None:
        """Parse a column name or an expression. Return None if `argument` is a collection."""

    @abstractmethod
    def _is_list_of_columns(self, parameter: str, collection: Any) -> bool:
        """Return whether the items of `collection` are columns, rather than values or rows."""


class FrameInputParser(InputParser):
    """Parses the arguments of a call on a frame."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def _parse_reference(self, parameter: str, argument: object) -> ParsedInput | None:
        if isinstance(argument, np.str_ | np.number):  # an item of an array of names
            argument = argument.item()
        if isinstance(argument, str):
            return ParsedInput([argument])
        if isinstance(argument, pl.Expr):
            return self._parse_polars_expression(argument)
        if is_expression(argument):
            return ParsedInput([NewColumn(repr(argument), argument)])
        if isinstance(argument, tuple):  # which is one name if a pandas frame has that column
            argument = self._backend.normalize_names(argument)
        return None if is_list_like(argument) else ParsedInput([argument])

    def _parse_polars_expression(self, expression: pl.Expr) -> ParsedInput:
        columns = [
            NewColumn(*output) if isinstance(output, tuple) else output
            for output in self._backend.expand_expression(expression)
        ]
        is_list = len(columns) != 1 or expression.meta.has_multiple_outputs()
        return ParsedInput(columns, is_list)

    def _is_list_of_columns(self, parameter: str, collection: Any) -> bool:
        """Decide by the first item of a flat sequence. Other array-likes always hold values."""
        is_sequence = isinstance(collection, list | tuple | range | np.ndarray)
        is_sequence = is_sequence or is_pandas_instance(collection, "Index")
        if not is_sequence or getattr(collection, "ndim", 1) != 1:
            return not hasattr(collection, "__array__")
        if len(collection) == 0:
            return not isinstance(collection, np.ndarray)
        first_item = collection[0]
        if not _is_number_or_missing(first_item):
            return True
        # Numbers can name pandas columns. They are taken as names only if every one of them does.
        may_be_names = isinstance(first_item, Integral) or is_pandas_instance(collection, "Index")
        return may_be_names and all(map(self._backend.has_column, collection))


def _is_number_or_missing(item: object) -> bool:
    if isinstance(item, str):  # the common case, which must not import pandas
        return False
    is_missing = item is None or item is pd.NA or item is np.ma.masked
    return is_missing or isinstance(item, Number | np.bool_)


class ArrayInputParser(InputParser):
    """Parses the arguments of a call on arrays. All columns are new.

    Args:
        actual_shape: The number of rows and of outputs of the actuals, or None to parse the actuals
            themselves.
    """

    def __init__(self, actual_shape: tuple[int, int] | None = None) -> None:
        self._actual_shape = actual_shape

    def _parse_reference(self, parameter: str, argument: object) -> None:
        require_values(parameter, argument)

    def _is_list_of_columns(self, parameter: str, collection: Any) -> bool:
        """Arrays in a list are columns. Plain lists in a list are rows, if that reading fits."""
        if not isinstance(collection, Sequence) or not collection or not _has_items(collection[0]):
            return False
        if any(hasattr(item, "__array__") for item in collection):
            return True
        if self._actual_shape is None:
            return False
        row_count, output_count = self._actual_shape
        if len(collection) != row_count:
            return True
        is_square = isinstance(collection[0], Sized) and len(collection[0]) == row_count
        if is_square and row_count not in (1, output_count):
            raise ValueError(
                f"{parameter} is {row_count} lists of {row_count} values, which could be rows or "
                "columns; pass a 2-D array of rows, or a list of arrays as columns"
            )
        return False


def _has_items(item: object) -> bool:
    return is_list_like(item) and getattr(item, "ndim", None) != 0


def require_values(parameter: str, argument: object) -> Values:
    """Return `argument` if it is a collection of values; raise TypeError if not."""
    if isinstance(argument, Sized) and is_list_like(argument) and not isinstance(argument, Mapping):
        return argument
    raise TypeError(
        f"{parameter} takes values here, such as a list, an array or a Series, not "
        f"{type(argument).__name__}; to use the columns of a frame, call df.regmetrics"
    )
