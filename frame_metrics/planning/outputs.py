"""The named outputs that are computed for each segment of one model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple


class RowCounts[Item](NamedTuple):
    """A segment's row counts.

    Each row is either `missing` or `complete`. A complete row is `used` if its weight is positive.
    """

    used: Item
    missing: Item
    complete: Item


class ValuePart(NamedTuple):
    """The name of a value that accompanies a metric, such as the "low" bound of its interval."""

    kind: str
    metric: str | ValuePart


type ValueName = str | ValuePart

# The name of each averaging group's weight, which is computed from `average_weight`.
AVERAGING_WEIGHT = ValuePart("averaging weight", "")


@dataclass(frozen=True, eq=False)
class Outputs[Item]:
    """One item per output: a formula in a plan, an array in scores, or an expression in a query.

    Iteration yields the counts, then the values, then the auxiliaries.

    Attributes:
        counts: The row counts.
        values: The metrics' values and their parts.
        auxiliaries: Other aggregates of the same scan, such as the number of invalid weights.
    """

    counts: RowCounts[Item]
    values: Mapping[ValueName, Item]
    auxiliaries: Mapping[str, Item]

    def __iter__(self) -> Iterator[Item]:
        return iter((*self.counts, *self.values.values(), *self.auxiliaries.values()))

    def with_items[Other](self, items: Iterable[Other]) -> Outputs[Other]:
        """Return the same names with `items`, in iteration order.

        It consumes exactly one item per output, so several calls can share an iterator.
        """
        iterator = iter(items)
        return Outputs(
            RowCounts(next(iterator), next(iterator), next(iterator)),
            {name: next(iterator) for name in self.values},
            {name: next(iterator) for name in self.auxiliaries},
        )

    def map[Other](self, function: Callable[[Item], Other]) -> Outputs[Other]:
        """Return the same names with `function` applied to each item."""
        return self.with_items(map(function, self))

    def with_values(self, values: Mapping[ValueName, Item]) -> Outputs[Item]:
        """Return a copy with `values` added, replacing any of the same name."""
        return Outputs(self.counts, {**self.values, **values}, self.auxiliaries)
