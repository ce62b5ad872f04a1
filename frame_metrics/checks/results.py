"""The result of a check: typed failures, and the one place where they are formatted as text."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from frame_metrics.evaluation.labels import (
    escape_control_characters,
    format_location,
    format_percentage,
)

type Severity = Literal["fail", "warn"]

# The keys of `Failure.to_dict` that a spreadsheet lists.
FAILURE_COLUMNS = ("predicted", "dimension", "segment", "metric", "value", "bound", "reason")

# Significant digits. A value gets more if it would otherwise read the same as its bound.
_VALUE_DIGITS = 4
_BOUND_DIGITS = 6
_PERCENTAGE_DIGITS = 3
_MAX_DIGITS = 17


class FailureKind(StrEnum):
    """Why a check failed. The values are stored in the report's JSON.

    Each comment lists the fields of `Failure` that the kind sets.
    """

    BELOW_MINIMUM = "below_minimum"  # value, bound; reference_name is a window; detail a cause
    ABOVE_MAXIMUM = "above_maximum"  # likewise
    WORSE_THAN_REFERENCE = "worse_than_reference"  # value, reference; bound is the margin
    INSUFFICIENT_GAIN = "insufficient_gain"  # likewise, with a negative margin
    NON_FINITE_COMPARISON = "non_finite_comparison"  # likewise; value or reference is not finite
    DRIFT = "drift"  # value, onset; reference is the median, and bound the control limit
    SUSTAINED_DRIFT = "sustained_drift"  # value, onset; reference is the earlier median
    STALE_DATA = "stale_data"  # value and bound are days; detail is the latest scored period
    UNDEFINED_VALUE = "undefined_value"  # value, of a period; detail is the cause
    MISSING_PREDICTIONS = "missing_predictions"  # value is a fraction, and bound is max_missing
    MISSING_TIMES = "missing_times"  # likewise
    UNCOMPARED_ROWS = "uncompared_rows"  # likewise, with reference_name
    MISSING_ACTUALS = "missing_actuals"  # value is a fraction, and bound is max_missing_actuals
    MISSING_PERIOD = "missing_period"  # period is the first one of the gap
    MISSING_SEGMENT = "missing_segment"  # reference_name
    INCOMPATIBLE_REFERENCE = "incompatible_reference"  # reference_name, detail
    INSUFFICIENT_HISTORY = "insufficient_history"  # reference_name; bound is the periods required
    NOTHING_TO_CHECK = "nothing_to_check"  # detail
    UNSPECIFIED = "unspecified"  # read from a file without kinds; detail is the stored reason


class Failure(NamedTuple):
    """One violation of a check.

    Attributes:
        kind: What was violated. It determines which of the fields after `period` are set.
        metric: The metric's name in the report.
        dimension: The name of the dimension that was checked.
        predicted: The model; empty if the check failed as a whole.
        segment: The segment's label; empty if a model or the check failed as a whole.
        period: The period's label, for a drift check or a check by time.
        value: The observed value.
        reference: The value of the baseline, of the previous report or of the history.
        bound: The limit that was crossed.
        reference_name: What the value was compared with.
        detail: A clause that completes the reason.
        is_unsegmented: Whether the dimension has no keys, so that its one segment has all the data.
        onset: The label of the estimated first period of a drift.
    """

    kind: FailureKind
    metric: str
    dimension: str
    predicted: str = ""
    segment: str = ""
    period: str = ""
    value: float = math.nan
    reference: float = math.nan
    bound: float = math.nan
    reference_name: str = ""
    detail: str = ""
    is_unsegmented: bool = False
    onset: str = ""

    def __str__(self) -> str:
        if not self.predicted:
            subject = f"{self.metric}:"
        elif not self.segment:
            subject = f"{self.predicted}: {self.metric}"
        else:
            location = format_location(
                self.dimension, self.segment, is_unsegmented=self.is_unsegmented
            )
            subject = f"{self.predicted} {location}: {self.metric}"
        return escape_control_characters(f"{subject} {self.reason}")

    @property
    def reason(self) -> str:
        """The text that follows the metric's name, such as "is 0.5; the minimum is 0.6"."""
        return self.format_reason()

    def format_reason(self, *, as_percentage: bool = False, name_options: bool = True) -> str:
        """Return the reason, with the metric's values as percentages if `as_percentage`.

        Without `name_options`, a limit is not called by the name of its option, and the unit of an
        age is a word.
        """

        def format_limit(option: str) -> str:
            return f"{option if name_options else 'the limit'} is {100 * self.bound:g}%"

        def format_missing(description: str) -> str:
            return f"{format_percentage(self.value)} {description}; {format_limit('max_missing')}"

        match self.kind:
            case FailureKind.BELOW_MINIMUM | FailureKind.ABOVE_MAXIMUM:
                side = "minimum" if self.kind is FailureKind.BELOW_MINIMUM else "maximum"
                value, bound = _format_pair(self.value, self.bound, as_percentage)
                window = f" in {self.reference_name}" if self.reference_name else ""
                return f"is {value}{window}{self._cause_clause}; the {side} is {bound}"
            case (
                FailureKind.WORSE_THAN_REFERENCE
                | FailureKind.INSUFFICIENT_GAIN
                | FailureKind.NON_FINITE_COMPARISON
            ):
                return self._format_comparison(as_percentage)
            case FailureKind.DRIFT | FailureKind.SUSTAINED_DRIFT:
                return self._format_drift(as_percentage)
            case FailureKind.STALE_DATA:
                age = "undefined, because no period has a scored row"
                format_age = format_days if name_options else format_days_in_words
                if self.detail:
                    age = f"{format_age(self.value)}, as the latest scored period is {self.detail}"
                return f"is {age}; the maximum is {format_age(self.bound)}"
            case FailureKind.UNDEFINED_VALUE:
                value = _format_number(self.value, _VALUE_DIGITS, as_percentage)
                return f"is {value}{self._period_clause}{self._cause_clause}"
            case FailureKind.MISSING_PREDICTIONS:
                return f"is unreliable{self._period_clause}: {format_missing(self.detail)}"
            case FailureKind.MISSING_TIMES:
                missing = format_missing("of the rows have no time")
                return f"cannot be checked for drift: {missing}"
            case FailureKind.UNCOMPARED_ROWS:
                missing = format_missing("of the rows are in new segments")
                return (
                    f"cannot be compared with {self.reference_name}{self._period_clause}: {missing}"
                )
            case FailureKind.MISSING_ACTUALS:
                return (
                    f"is unreliable: {format_percentage(self.value)} of the rows that are due have "
                    f"no actual; {format_limit('max_missing_actuals')}"
                )
            case FailureKind.MISSING_PERIOD:
                return f"cannot be computed in {self.period}: the period has no rows"
            case FailureKind.MISSING_SEGMENT:
                current = self.period if self._period_clause else "this run"
                return (
                    f"cannot be computed: the segment has rows in {self.reference_name} "
                    f"but none in {current}"
                )
            case FailureKind.INCOMPATIBLE_REFERENCE:
                return f"cannot be compared with {self.reference_name}: {self.detail}"
            case FailureKind.INSUFFICIENT_HISTORY:
                return (
                    f"{'drift=' if name_options else 'cannot be checked: '}"
                    f"{self.reference_name} contains too little history to compare "
                    f"({self.bound:g} periods are required); choose other dates"
                )
            case FailureKind.NOTHING_TO_CHECK | FailureKind.UNSPECIFIED:
                return self.detail

    @property
    def _period_clause(self) -> str:
        """The period, unless it is the segment and is therefore named already."""
        return "" if self.period in ("", self.segment) else f" in {self.period}"

    @property
    def _cause_clause(self) -> str:
        return f", because {self.detail}" if self.detail else ""

    def _format_comparison(self, as_percentage: bool) -> str:
        value, reference = _format_pair(self.value, self.reference, as_percentage)
        if as_percentage:
            margin = f"{100 * abs(self.bound):.{_PERCENTAGE_DIGITS}g} points"
        else:
            margin = f"{abs(self.bound):.{_VALUE_DIGITS}g}"
        if self.kind is FailureKind.NON_FINITE_COMPARISON:
            requirement = "both values must be finite"
        elif self.kind is FailureKind.INSUFFICIENT_GAIN:
            requirement = f"it must be {margin} better"
        else:
            requirement = f"it may be at most {margin} worse"
        return f"is {value} against {reference} for {self.reference_name}; {requirement}"

    def _format_drift(self, as_percentage: bool) -> str:
        # A control limit is an estimate, so further digits would mean nothing.
        rounded_limit = float(f"{self.bound:.{_VALUE_DIGITS}g}")
        value, limit = _format_pair(self.value, rounded_limit, as_percentage)
        digits = _PERCENTAGE_DIGITS if as_percentage else _VALUE_DIGITS
        median = _format_number(self.reference, digits, as_percentage)
        change = f"is {value} in {self.period}, against a usual {median}"
        if self.kind is FailureKind.SUSTAINED_DRIFT:
            return f"{change}; it has drifted since about {self.onset}"
        onset = "" if self.onset in ("", self.period) else f"; the change began about {self.onset}"
        return f"{change}; the limit is {limit}{onset}"

    def to_dict(self) -> dict[str, str | float]:
        """Return the stored form. Its keys are part of the report's JSON format."""
        return {
            "predicted": self.predicted,
            "dimension": self.dimension,
            "segment": self.segment,
            "metric": self.metric,
            "value": self.value,
            "bound": self.bound,
            "reason": self.reason,
            "kind": self.kind.value,
            "period": self.period,
            "reference": self.reference,
            "reference_name": self.reference_name,
            "detail": self.detail,
            "is_unsegmented": self.is_unsegmented,
            "onset": self.onset,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Failure:
        """Read the stored form. A number may be None for NaN, or text such as "Infinity"."""
        return cls(
            kind=FailureKind(stored.get("kind", FailureKind.UNSPECIFIED)),
            metric=stored["metric"],
            dimension=stored["dimension"],
            predicted=stored["predicted"],
            segment=stored["segment"],
            period=stored.get("period", ""),
            value=_parse_number(stored["value"]),
            reference=_parse_number(stored.get("reference")),
            bound=_parse_number(stored["bound"]),
            reference_name=stored.get("reference_name", ""),
            detail=stored.get("detail", stored["reason"]),
            is_unsegmented=stored.get("is_unsegmented", False),
            onset=stored.get("onset", ""),
        )


def format_days(days: float) -> str:
    """Format a duration as "2d", or in hours if it is not whole and less than four days."""
    count, unit = _select_duration_unit(days)
    return f"{count}{unit[0]}"


def format_days_in_words(days: float) -> str:
    """Format a duration as "2 days" or "1 hour", in the unit that `format_days` uses."""
    count, unit = _select_duration_unit(days)
    return f"{count} {unit}" if count == "1" else f"{count} {unit}s"


def _select_duration_unit(days: float) -> tuple[str, str]:
    if days.is_integer() or days >= 4:
        return f"{days:.{_VALUE_DIGITS}g}", "day"
    return f"{24 * days:.{_VALUE_DIGITS}g}", "hour"


def _parse_number(stored: float | str | None) -> float:
    return math.nan if stored is None else float(stored)


def _format_number(number: float, digits: int, as_percentage: bool) -> str:
    if math.isnan(number):
        return "undefined"
    if as_percentage and math.isfinite(number):
        rounded = float(f"{100 * number:.{digits}g}")
        return f"{rounded:,.15g}%"
    return f"{number:.{digits}g}"


def _format_pair(value: float, bound: float, as_percentage: bool) -> tuple[str, str]:
    """Format a value and its bound with the fewest digits that distinguish them."""
    min_digits = _PERCENTAGE_DIGITS if as_percentage else _VALUE_DIGITS
    distinguishing_digits = (
        digits
        for digits in range(min_digits, _MAX_DIGITS)
        if f"{value:.{digits}g}" != f"{bound:.{digits}g}"
    )
    value_digits = next(distinguishing_digits, min_digits)
    bound_digits = value_digits if as_percentage else max(value_digits, _BOUND_DIGITS)
    return (
        _format_number(value, value_digits, as_percentage),
        _format_number(bound, bound_digits, as_percentage),
    )


class CheckResult(NamedTuple):
    """The result of one check.

    Attributes:
        check: The check's description.
        tested: The number of (segment, model) pairs that the check applied to.
        failures: The violations; those of one kind are ordered worst first.
        severity: Whether a failure fails the report or only warns.
        missing: The largest fraction, among the checked models, of the rows with an actual that
            have no prediction.
        notes: What the check skipped or tolerated.
        failed_periods: The labels of the periods that failed a drift check or a check by time.
        metric: The checked metric's name in the report; empty if a stored report omits it.
        is_evaluated: False if a requirement had nothing to compare, as during a history's warm-up.
    """

    check: str
    tested: int
    failures: tuple[Failure, ...]
    severity: Severity = "fail"
    missing: float = 0.0
    notes: tuple[str, ...] = ()
    failed_periods: tuple[str, ...] = ()
    metric: str = ""
    is_evaluated: bool = True

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def outcome(self) -> Literal["passed", "not evaluated", "warned", "failed"]:
        if not self.failures:
            return "passed" if self.is_evaluated else "not evaluated"
        return "warned" if self.severity == "warn" else "failed"
