"""Column names: the types that can name a column, and helpers for arguments that take names."""

import datetime as dt
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
lazy from numpy.typing import NDArray

from frame_metrics.errors import format_value, require_distinct
from frame_metrics.formula import Formula
from frame_metrics.formula.roles import TimeColumn

type Columns = Hashable | Sequence[Hashable]

# The code of a computed key on a row whose value is missing. It is the largest int32, so it sorts
# last and fits the integer type of every backend.
MISSING_CODE = 2**31 - 1


@dataclass(frozen=True)
class DerivedName:
    """The internal name of a derived column, such as a `pd.Grouper` key.

    Results show it as `label`, but it never equals an input column of that name. `origin`
    distinguishes derived columns that have the same label.
    """

    origin: Hashable
    label: Hashable


class ShadowingName(DerivedName):
    """The internal name of predictions whose label is also the name of a different column."""

    def __str__(self) -> str:
        return str(self.label)

    def __repr__(self) -> str:
        return repr(self.label)


class TimeTextName(DerivedName):
    """The internal name of the text column `label` as a time key, with empty text missing."""


class TupleName(tuple[Hashable, ...]):
    """A tuple that names one column, as pandas allows, rather than listing several names."""


class ComputedKey(ABC):
    """A grouping key that every backend computes from `column`, as an integer code for each row.

    The key object is the name of the column of codes. Codes sort in the order of the values that
    they stand for, and are decoded only for results. A key with `is_time` never identifies a
    series.
    """

    column: Hashable
    is_time: ClassVar[bool] = False

    @property
    def label(self) -> Hashable:
        """The name of the key in results."""
        return self.column

    @property
    @abstractmethod
    def code_expression(self) -> Formula:
        """The row expression that computes the code, or `MISSING_CODE` for a missing value."""

    @property
    def categories(self) -> list[str] | None:
        """The label of each code from 0, if results show the key as an ordered categorical."""
        return None

    @property
    def time_zone(self) -> str | dt.tzinfo | None:
        """The time zone of the result column, if `decode` returns datetimes in UTC."""
        return None

    def decode(self, codes: NDArray[Any]) -> NDArray[Any]:
        """Convert non-missing codes to the result column of a key that has no `categories`."""
        return codes

    def to_values(self, codes: NDArray[Any]) -> Sequence[Hashable]:
        """Convert codes to typed Python values, with None for `MISSING_CODE`."""
        is_missing = codes == MISSING_CODE
        values = self.decode(np.where(is_missing, 0, codes)).astype(object)
        values[is_missing] = None
        return list(values)


def is_name_or_computed_key(key: object) -> bool:
    """Return whether `key` survives a pivot or pre-aggregation; values and expressions do not."""
    return isinstance(key, str | int | float | tuple | ComputedKey)


def is_list_like(argument: object) -> bool:
    """Return whether `argument` is an iterable other than a single column name."""
    return not isinstance(argument, (str, bytes, TupleName)) and hasattr(argument, "__iter__")


def to_list(argument: Any) -> list[Any]:
    """Convert None, a single item or an iterable of items to a list."""
    if argument is None:
        return []
    return list(argument) if is_list_like(argument) else [argument]


def omit_none(*names: Hashable) -> list[Hashable]:
    """Return the names that are not None."""
    return [name for name in names if name is not None]


def get_label(name: Hashable) -> Hashable:
    """Return the name under which results show a key or a model."""
    return name.label if isinstance(name, DerivedName | ComputedKey) else name


def get_stored_columns(names: Iterable[Hashable]) -> list[Hashable]:
    """Return the distinct columns to read for `names`; a `TimeColumn` needs its base column."""
    stored = (name.column if isinstance(name, TimeColumn) else name for name in names)
    return list(dict.fromkeys(stored))


def get_source_columns(keys: Iterable[Hashable]) -> list[Hashable]:
    """Return the input column of each key, with duplicates. An unresolved horizon has none."""
    return omit_none(*(key.column if isinstance(key, ComputedKey) else key for key in keys))


def split_top_level_commas(text: str) -> list[str]:
    """Split `text` at the commas outside parentheses: `a,f(b,c)` has two parts."""
    parts = []
    start = 0
    depth = 0
    for match in re.finditer(r"[(),]", text):
        if match[0] == "(":
            depth += 1
        elif match[0] == ")":
            depth = max(depth - 1, 0)
        elif depth == 0:
            parts.append(text[start : match.start()])
            start = match.end()
    parts.append(text[start:])
    return parts


def validate_column_name(option: str, name: object) -> None:
    """Raise TypeError unless `name`, the value of `option`, can name a single column."""
    is_collection = is_list_like(name) and not isinstance(name, tuple)
    if is_collection or name.__hash__ is None:
        raise TypeError(f"{option} takes the name of one column, not a {type(name).__name__}")


def validate_output_names(keys: Sequence[Hashable], output_names: Sequence[Hashable]) -> None:
    """Raise ValueError if two columns of a result, keys included, would have the same name."""
    key_labels = omit_none(*map(get_label, keys))
    require_distinct(list(output_names), "two output columns would be named {}; rename the metric")
    require_distinct(key_labels, "by names the key {} twice; remove the duplicate")
    conflicts = [label for label in key_labels if label in output_names]
    if conflicts:
        raise ValueError(
            f"the key {format_value(conflicts[0])} clashes with an output column of the same "
            "name; rename one of them"
        )
