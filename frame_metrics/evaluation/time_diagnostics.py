"""Error messages for invalid times in a panel.

Scoring only counts the rows with each `TimeViolation`. When a count is positive, one more
aggregation finds the first affected series and the times to name in the message.
"""

from collections.abc import Hashable, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.errors import format_value, truncate_text
from frame_metrics.formula.graph import Formula, is_present, make_node
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import MAX_EXACT_INTEGER, TIME
from frame_metrics.planning.column_names import get_label
from frame_metrics.planning.column_types import NUMBER_KINDS, ColumnType, DTypeKind
from frame_metrics.planning.query import QuerySpec
from frame_metrics.planning.semantics import count_rows
from frame_metrics.planning.time_semantics import (
    AMBIGUOUS_TIME,
    OVERLAPS_TRAIN,
    PREVIOUS_TIME,
    TIME_DELTA,
    TimeViolation,
    has_uneven_spacing,
    make_series_max,
)
from frame_metrics.planning.times import parse_step

# The instant of an ordered categorical is its code. As microseconds, a value below this would be
# within 17 minutes of 1970-01-01, so it is taken for a code.
_MAX_CATEGORY_CODE = 1e9


def describe_time_violation(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    violation: TimeViolation,
    *,
    in_train: bool = False,
) -> str:
    """Return the message for a `violation` that scoring `query` by `keys` has counted.

    `backend` holds the rows with the violation: the training data if `in_train` is true, otherwise
    the scored rows.
    """
    diagnosis = _Diagnosis(backend, query, keys, in_train=in_train)
    match violation:
        case TimeViolation.AMBIGUOUS:
            return diagnosis.describe_ambiguous_time()
        case TimeViolation.UNEVEN:
            return diagnosis.describe_uneven_spacing()
        case TimeViolation.SAME_STEP:
            return diagnosis.describe_times_in_same_step()
        case TimeViolation.MISSING_CUTOFF:
            return diagnosis.describe_missing_cutoff()
        case TimeViolation.OVERLAPS_TRAIN:
            return diagnosis.describe_overlap_with_train()


class _InvalidSeries(NamedTuple):
    """A series with a violation: its keys as text, and the aggregates computed for it."""

    label: str
    values: dict[str, float]


class _Diagnosis:
    """Locates and describes time violations in the scored rows or in the training data."""

    def __init__(
        self, backend: Backend, query: QuerySpec, keys: Sequence[Hashable], *, in_train: bool
    ) -> None:
        self._backend = backend
        self._query = query
        self._in_train = in_train
        self._series_keys = query.get_series_keys(keys)
        if in_train:
            self._frame_name = "train"
            self._cutoff = None
            self._keys = self._series_keys
        else:
            self._frame_name = "the frame"
            self._cutoff = query.cutoff
            self._keys = query.get_timeline_keys(keys)

    def describe_ambiguous_time(self) -> str:
        aggregates = {
            "missing_count": count_rows(~is_present(TIME)),
            "time": _build_minimum(TIME, TIME_DELTA == 0),
        }
        series = self._find_first_series(AMBIGUOUS_TIME > 0, aggregates)
        if series.values["missing_count"]:
            return (
                f"the time {format_value(self._query.order_by)} is missing in {self._frame_name}, "
                f"in the series {series.label}; fill in the times or remove those rows"
            )
        message = (
            f"{self._frame_name} repeats {self._format_time(series.values['time'])} within the "
            f"series {series.label}; series= must name every column that identifies a series"
        )
        if not self._in_train and self._cutoff is None:
            message += ", and in a backtest cutoff= must name the origin of each forecast"
        return message

    def describe_uneven_spacing(self) -> str:
        is_largest_delta = make_series_max(TIME_DELTA) == TIME_DELTA
        series = self._find_first_delta(has_uneven_spacing(make_series_max) & is_largest_delta)
        return (
            f"{self._frame_name} skips from {self._format_time(series.values['start'])} to "
            f"{self._format_instant(series.values['end'])} in the series {series.label}, so a lag "
            'of several rows is not a fixed time; set step= (such as "1d", "1mo" or 1) to lag by '
            'time, or step="row" to lag by rows'
        )

    def describe_times_in_same_step(self) -> str:
        step = parse_step(self._query.step)
        assert step is not None
        series = self._find_first_delta(step.is_same_step)
        fix = "use a shorter step"
        if abs(series.values["end"]) >= MAX_EXACT_INTEGER:
            fix += ", or subtract the first time from all times: above 2**53 they lose precision"
        return (
            f"{self._frame_name} has {self._format_time(series.values['start'])} and "
            f"{self._format_instant(series.values['end'])} in the series {series.label}, within "
            f"one step={format_value(self._query.step)}; {fix}"
        )

    def describe_missing_cutoff(self) -> str:
        return (
            f"cutoff={format_value(self._query.cutoff)} is missing in {self._frame_name}, so the "
            "training data of a forecast has no end; fill in the cutoffs or remove those rows"
        )

    def describe_overlap_with_train(self) -> str:
        overlaps = self._query.semantics.build_used_filter() & OVERLAPS_TRAIN
        series = self._find_first_series(overlaps, {"time": _build_minimum(TIME, overlaps)})
        return (
            f"train reaches {self._format_time(series.values['time'])}, which is a scored time, in "
            f"the series {series.label}; end train before the scored times, or set cutoff= to the "
            "column with the last training time of each forecast"
        )

    def _find_first_delta(self, condition: Formula) -> _InvalidSeries:
        """Find the first row that meets `condition`: its time is "end", the previous "start"."""
        aggregates = {
            "start": _build_minimum(PREVIOUS_TIME, condition),
            "end": _build_minimum(TIME, condition),
        }
        return self._find_first_series(condition, aggregates)

    def _find_first_series(
        self, condition: Formula, aggregates: Mapping[str, Formula]
    ) -> _InvalidSeries:
        """Find the first series with a row that meets `condition`, and compute `aggregates` for it.

        The formulas are over roles. A condition can depend on the model, so each is tried in turn.
        """
        formulas = {"violation_count": count_rows(condition), **aggregates}
        for binding in self._query.bindings:
            result = self._backend.aggregate_columns(
                dict(zip(formulas, binding.bind_formulas(formulas.values()), strict=True)),
                self._keys,
                series=self._series_keys,
                order_by=self._query.order_by,
                cutoff=self._cutoff,
            )
            segments = np.flatnonzero(result.values["violation_count"] > 0)
            if len(segments):
                break
        keys = result.keys.take(segments[:1])
        label = ", ".join(f"{get_label(name)}={keys.get_labels(name)[0]}" for name in keys.columns)
        values = {name: float(result.values[name][segments[0]]) for name in aggregates}
        return _InvalidSeries(truncate_text(label) or "of all rows", values)

    def _format_time(self, instant: float) -> str:
        return f"{self._query.order_by}={self._format_instant(instant)}"

    def _format_instant(self, instant: float) -> str:
        return _format_instant(instant, self._backend.get_column_type(self._query.order_by))


def _build_minimum(expression: Formula, row_filter: Formula) -> Formula:
    return make_node(Op.MIN, expression, row_filter)


def _format_instant(instant: float, column_type: ColumnType) -> str:
    """Format an instant as a value of a time column of `column_type`."""
    is_category_code = column_type.is_categorical and abs(instant) < _MAX_CATEGORY_CODE
    if column_type.kind in NUMBER_KINDS or is_category_code:
        return f"{instant:.15g}"
    if column_type.kind is DTypeKind.DURATION:
        return str(timedelta(microseconds=instant))
    text = str(np.datetime_as_string(np.datetime64(int(instant), "us"), unit="auto"))
    return f"{text} UTC" if column_type.kind is DTypeKind.DATETIME_TZ else text
