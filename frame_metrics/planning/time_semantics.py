"""The semantics of time order: the distance of a lag, and the times that invalidate a series."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from frame_metrics.formula.graph import (
    Formula,
    apply_operation,
    is_present,
    make_node,
    to_numeric,
    walk_nodes,
)
from frame_metrics.formula.operations import LAGS, TIME_WINDOWS, TRAIN_WINDOWS, Op
from frame_metrics.formula.roles import ACTUAL, TIME, Role, TimeUnit, make_role_node

# A series is unevenly spaced if its largest time delta exceeds its smallest by this factor. The
# lengths of months and of local days vary by less, and one absent row doubles a delta.
UNEVEN_RATIO = 1.25
# Times are rounded to this many ticks per step, so that 0.1 + 0.2 is exactly one step after 0.2.
_TICKS_PER_STEP = 16

AMBIGUOUS_TIME = make_node(Op.AMBIGUOUS_TIME)
PREVIOUS_TIME = make_node(Op.LAG, TIME, value=1)
TIME_DELTA = TIME - PREVIOUS_TIME
_LAST_TRAIN_TIME = make_node(Op.TRAIN_MAX, TIME, is_present(ACTUAL) & is_present(TIME))
OVERLAPS_TRAIN = _LAST_TRAIN_TIME >= TIME

# Builds the window that takes the maximum of a term, in the scored rows or in the training data.
type MaxBuilder = Callable[[Formula], Formula]


class TimeViolation(StrEnum):
    """A reason why a series cannot be scored. The value names the auxiliary that counts it."""

    AMBIGUOUS = "a repeated or missing time"
    UNEVEN = "uneven times"
    SAME_STEP = "two times in one step"
    MISSING_CUTOFF = "a missing cutoff"
    OVERLAPS_TRAIN = "a time that the history reaches"

    @property
    def in_train(self) -> str:
        """The name of the auxiliary that counts the same violation in the training data."""
        return f"{self} in train"


class TimeStep(NamedTuple):
    """The time between consecutive rows of a series with no absent rows: `length` times `unit`."""

    unit: TimeUnit
    length: float

    @property
    def ticks(self) -> Formula:
        """Each row's time as an integer, so that lags can match times exactly."""
        if self.unit != "instant":
            return make_role_node(Role("clock", self.unit))
        return apply_operation(Op.FLOOR, TIME / self.length * _TICKS_PER_STEP + 0.5)

    @property
    def ticks_per_step(self) -> float:
        return _TICKS_PER_STEP if self.unit == "instant" else self.length

    @property
    def is_same_step(self) -> Formula:
        """The condition that a row is less than half a step after the previous row."""
        return self.ticks - make_node(Op.LAG, self.ticks, value=1) < self.ticks_per_step / 2


@dataclass(frozen=True)
class TimeSemantics:
    """The time options of a query with `order_by`.

    Attributes:
        is_panel: Whether `series` is set, which requires unique times even without lags.
        has_cutoff: Whether `cutoff` is set.
        step: The unit of a lag. If it is None, lags count rows.
        allow_uneven: Whether lags may count rows in an unevenly spaced series (`step="row"`).
    """

    is_panel: bool = False
    has_cutoff: bool = False
    step: TimeStep | None = None
    allow_uneven: bool = False

    def lower_lag(self, row_lag: Formula) -> Formula:
        """Convert a lag by rows to a lag by time, if `step` is set."""
        if self.step is None:
            return row_lag
        distance = row_lag.value * self.step.ticks_per_step
        return make_node(Op.TIME_LAG, row_lag.term, self.step.ticks, value=distance)

    def build_violation_filters(self, lowered: Sequence[Formula]) -> dict[str, Formula]:
        """Return the row condition of each time violation that would invalidate `lowered`."""
        scored_nodes = walk_nodes(lowered, stop=lambda node: node.op in TRAIN_WINDOWS)
        train_windows = [node for node in scored_nodes if node.op in TRAIN_WINDOWS]
        filters: dict[str, Formula] = {}
        if self.is_panel or any(node.op in TIME_WINDOWS for node in scored_nodes):
            filters[TimeViolation.AMBIGUOUS] = AMBIGUOUS_TIME > 0
            filters.update(self._build_spacing_filters(scored_nodes, make_series_max).items())
        if not train_windows:
            return filters

        filters[TimeViolation.AMBIGUOUS.in_train] = _make_train_max(AMBIGUOUS_TIME) > 0
        spacing_filters = self._build_spacing_filters(walk_nodes(train_windows), _make_train_max)
        for violation, row_filter in spacing_filters.items():
            filters[violation.in_train] = row_filter
        if self.has_cutoff:
            filters[TimeViolation.MISSING_CUTOFF] = ~is_present(make_role_node(Role("cutoff")))
        else:
            filters[TimeViolation.OVERLAPS_TRAIN] = OVERLAPS_TRAIN
        return filters

    def _build_spacing_filters(
        self, nodes: Sequence[Formula], make_max: MaxBuilder
    ) -> dict[TimeViolation, Formula]:
        """Return the spacing violation, if any, that would invalidate the lags among `nodes`."""
        longest_lag = max((node.value for node in nodes if node.op in LAGS), default=0)
        if self.step is not None and longest_lag:
            return {TimeViolation.SAME_STEP: make_max(to_numeric(self.step.is_same_step)) > 0}
        if longest_lag > 1 and not self.allow_uneven:
            return {TimeViolation.UNEVEN: has_uneven_spacing(make_max)}
        return {}


def make_series_max(term: Formula) -> Formula:
    """Return the maximum of `term` over each row's series, ignoring missing values."""
    return make_node(Op.SERIES_MAX, term, is_present(term))


def _make_train_max(term: Formula) -> Formula:
    return make_node(Op.TRAIN_MAX, term, is_present(term))


def has_uneven_spacing(make_max: MaxBuilder) -> Formula:
    """Return the condition that a series' time deltas vary by more than `UNEVEN_RATIO`."""
    # The smallest delta is -max(-delta), as there is no window for a minimum.
    return make_max(TIME_DELTA) > -UNEVEN_RATIO * make_max(-TIME_DELTA)
