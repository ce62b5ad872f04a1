"""`fm.Check`: a requirement on a metric, with its validation and its description."""

import datetime as dt
import math
import os
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any, get_args

from frame_metrics import options
from frame_metrics.checks.parser import (
    Percent,
    parse_check_settings,
    parse_duration,
    parse_number,
    parse_time,
)
from frame_metrics.checks.results import Severity, format_days
from frame_metrics.errors import format_unknown_name, format_value, require_choice
from frame_metrics.formula.graph import UNDEFINED
from frame_metrics.history.windows import ReferenceWindow
from frame_metrics.metrics.registry import Metric, MetricDefinition, MetricLike, resolve_metric
from frame_metrics.planning.column_names import Columns, to_list

DEFAULT_MAX_MISSING = 0.1
DEFAULT_MAX_MISSING_ACTUALS = 0.5

# Properties of the input that can be checked like metrics. They need no formula.
MISSING_SHARE = Metric("missing_share", UNDEFINED, "lower", 0, (0, 1), "share", "")
SCORED_ROWS = Metric("n", UNDEFINED, "higher", None, (0, math.inf), "other", "")
FRESHNESS = Metric("freshness", UNDEFINED, "lower", 0, (0, math.inf), "other", "")
COUNT_METRICS = frozendict(
    {metric.name: metric for metric in (MISSING_SHARE, SCORED_ROWS, FRESHNESS)}
)

_NUMERIC_SETTINGS = (
    "min",
    "max",
    "max_missing",
    "max_missing_actuals",
    "max_worsening",
    "min_gain",
    "min_change",
    "sure",
)


class ChecksFailedError(Exception):
    """At least one of a report's checks failed."""


@dataclass(frozen=True, init=False)
class Check:
    """A requirement that a report's scores must meet.

    A check needs a bound (`min`, `max`), a reference (`baseline`, `previous`, `drift`), or both. A
    number may be given as text such as "15%". An undefined or infinite value fails.

    Args:
        metric: A metric, "n" (the rows scored), "missing_share" (the fraction of rows dropped for
            a missing value), or "freshness" (the time since the latest scored period ended).
        min: The lowest value that passes.
        max: The highest value that passes. For "freshness", a duration such as "2d".
        window: A duration such as "7d". The bounds then apply to that trailing window of the
            history and the run together.
        as_of: The time that "freshness" is measured from. By default, the present.
        by: The keys of the segments to check separately. By default, the overall value is checked.
        totals: The keys that rows are summed to before they are scored.
        predicted: The model to check. By default, every model that is not a baseline.
        min_rows: Segments with fewer rows are skipped.
        max_missing: The check fails if more than this fraction of the rows with an actual, or of
            their absolute actuals, have no prediction, or if more than this fraction of the rows
            are in segments that `previous` or `drift` cannot compare.
        max_missing_actuals: The check fails if more than this fraction of the rows that are due
            have no actual.
        baseline: A column of predictions to compare with, on the rows that both have.
        previous: The path of an earlier report's JSON to compare with.
        drift: The window of the history to compare each period with: a duration such as "28d", or
            two dates such as "2026-07-01..2026-07-28".
        min_change: Drift by less than this fraction of the usual value passes.
        max_worsening: How much worse than `baseline` or `previous` the value may be.
        min_gain: How much better than `baseline` or `previous` the value must be.
        relative: Whether `max_worsening` and `min_gain` are fractions of the reference value
            instead of being in the metric's units. A percent sign implies it.
        severity: "fail", or "warn" to list the failures without failing the report.
        sure: A confidence level such as "95%". A violation then fails only if it is statistically
            significant.
    """

    metric: MetricLike
    _: KW_ONLY
    min: float | None
    max: float | None
    window: str | None
    as_of: dt.datetime | None
    by: Columns | None
    totals: Columns | None
    predicted: Hashable | None
    min_rows: int
    max_missing: float
    max_missing_actuals: float
    baseline: Hashable | None
    previous: str | os.PathLike[str] | None
    drift: str | None
    min_change: float
    max_worsening: float
    min_gain: float
    relative: bool
    severity: Severity
    sure: float | None

    # Written out because the parameters accept text, while the fields hold numbers.
    def __init__(
        self,
        metric: MetricLike,
        *,
        min: float | str | None = None,
        max: float | str | dt.timedelta | None = None,
        window: str | None = None,
        as_of: str | dt.date | None = None,
        by: Columns | None = None,
        totals: Columns | None = None,
        predicted: Hashable | None = None,
        min_rows: int = 0,
        max_missing: float | str = DEFAULT_MAX_MISSING,
        max_missing_actuals: float | str = DEFAULT_MAX_MISSING_ACTUALS,
        baseline: Hashable | None = None,
        previous: str | os.PathLike[str] | None = None,
        drift: str | None = None,
        min_change: float | str = 0,
        max_worsening: float | str = 0,
        min_gain: float | str = 0,
        relative: bool = False,
        severity: Severity = "fail",
        sure: float | str | None = None,
    ) -> None:
        arguments = dict(locals())
        for name in _NUMERIC_SETTINGS:
            if arguments[name] is None:
                continue
            if name == "max" and get_count_metric(metric) is FRESHNESS:
                arguments[name] = parse_duration("the bound of freshness", max)
            else:
                arguments[name] = parse_number(name, arguments[name])
        if as_of is not None:
            arguments["as_of"] = parse_time("as_of", as_of)
        if any(isinstance(arguments[name], Percent) for name in ("max_worsening", "min_gain")):
            arguments["relative"] = True
        for field in fields(self):
            object.__setattr__(self, field.name, arguments[field.name])

        self._validate_values()
        self._validate_sure()
        self._validate_period_settings()
        self._validate_references()
        # A name that is not registered may still be one that the report gives to a metric.
        registered_metric = _find_registered_metric(metric)
        if registered_metric is not None:
            self.validate_for_metric(registered_metric)

    @staticmethod
    def parse(text: str) -> Check:
        """Create a check from text such as `a20>=0.8` or `wmape<=35% by=region min_rows=30`."""
        return Check.from_settings(parse_check_settings(text))

    @staticmethod
    def from_settings(settings: Mapping[str, Any]) -> Check:
        """Create a check from untrusted keyword arguments, such as a table of a TOML file."""
        known_names = [field.name for field in fields(Check)]
        unknown_names = [name for name in settings if name not in known_names]
        if unknown_names:
            raise ValueError(
                format_unknown_name("setting of a check:", unknown_names[0], known_names)
            )
        if "metric" not in settings:
            raise ValueError("a check needs a metric, such as metric = 'wmape'")
        if not isinstance(relative := settings.get("relative", False), bool):
            raise ValueError(
                f"relative must be true or false, not {format_value(relative)}; in a check's text, "
                "write the margin as a percentage"
            )
        return Check(**settings)

    @property
    def has_margin_reference(self) -> bool:
        """Whether it has a reference that `max_worsening` and `min_gain` apply to."""
        return self.baseline is not None or self.previous is not None

    @property
    def allowed_worsening(self) -> float:
        """The margin over the reference; negative if a gain is required."""
        return self.max_worsening - self.min_gain

    @property
    def drift_window(self) -> ReferenceWindow | None:
        return None if self.drift is None else ReferenceWindow("drift", str(self.drift))

    @property
    def is_freshness(self) -> bool:
        return get_count_metric(self.metric) is FRESHNESS

    @property
    def is_on_history_only(self) -> bool:
        """Whether it has no requirement on the run as a whole, only `drift` or `window`."""
        has_bound = self.min is not None or self.max is not None
        return not self.has_margin_reference and (self.window is not None or not has_bound)

    def _validate_values(self) -> None:
        require_choice("severity", self.severity, get_args(Severity.__value__))
        options.validate_option("min_rows", self.min_rows, options.Count)
        for name in ("max_missing", "max_missing_actuals"):
            _validate_unambiguous_fraction(name, getattr(self, name))
            options.validate_option(name, getattr(self, name), options.Probability)
        _validate_unambiguous_fraction("min_change", self.min_change)
        options.validate_option("min_change", self.min_change, options.NonNegative)
        for name, margin in (("max_worsening", self.max_worsening), ("min_gain", self.min_gain)):
            options.validate_option(name, margin, options.NonNegative)
            if self.relative:
                _validate_unambiguous_fraction(f"a relative {name}", margin)
        if self.drift_window is not None:
            self.drift_window.validate_syntax()
        if self.totals is not None and get_count_metric(self.metric) is MISSING_SHARE:
            raise ValueError("missing_share counts input rows; omit totals")
        if self.totals is not None and not to_list(self.totals):
            raise ValueError("totals must have at least one key; omit it to check the rows")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min={self.min:g} is above max={self.max:g}, so no value can pass")

    def _validate_sure(self) -> None:
        if self.sure is None:
            return
        if not 0.5 < self.sure < 1:
            raise ValueError(f"sure must be between 50% and 100%, such as 95%, not {self.sure:g}")
        conflict = f"sure={self.sure:g} cannot be combined with"
        if self.previous is not None:
            raise ValueError(
                f"{conflict} previous={format_value(str(self.previous))}: the test requires "
                "row-level data. Use baseline"
            )
        if self.drift is not None:
            raise ValueError(f"{conflict} drift, which is already a statistical test; omit sure")
        if self.window is not None:
            raise ValueError(f"{conflict} window: a history stores no rows to test; omit sure")
        if self.totals is not None:
            raise ValueError(f"{conflict} totals, which have no confidence intervals; omit sure")

    def _validate_period_settings(self) -> None:
        if self.min_change and self.drift is None:
            raise ValueError(
                f"min_change={self.min_change:g} needs drift; with baseline or previous, use "
                "max_worsening"
            )
        if self.is_freshness:
            for name in ("min", "window", "baseline", "previous", "drift"):
                if getattr(self, name) is not None:
                    raise ValueError(f"freshness takes no {name}; write 'freshness<=2d'")
        elif self.as_of is not None:
            raise ValueError(f"as_of={self.as_of} applies only to freshness; omit it")
        if self.window is None:
            return
        window = ReferenceWindow("window", str(self.window))
        if window.is_fixed:
            raise ValueError(
                f"window must be a duration such as 7d, not {format_value(self.window)}"
            )
        window.validate_syntax()
        if self.has_margin_reference or (self.min is None and self.max is None):
            raise ValueError(
                f"window={self.window} needs min or max, and no baseline or previous, such as "
                "'wmape<=15% window=7d'"
            )

    def _validate_references(self) -> None:
        if self.baseline is not None and self.previous is not None:
            raise ValueError("a check takes baseline or previous, not both; write two checks")
        if self.max_worsening and self.min_gain:
            raise ValueError("a check takes max_worsening or min_gain, not both")
        if not self.has_margin_reference:
            if self.allowed_worsening or self.relative:
                name = "min_gain" if self.min_gain else "max_worsening"
                raise ValueError(f"{name} needs baseline or previous to compare with")
            if self.min is None and self.max is None and self.drift is None:
                raise ValueError(
                    "a check needs min, max, baseline, previous or drift, such as 'a20>=0.8'"
                )
        if self.baseline is not None and self.baseline == self.predicted:
            raise ValueError(
                f"baseline and predicted are both {format_value(self.predicted)}; "
                "a model cannot be compared with itself"
            )

    def validate_for_metric(self, metric: Metric) -> None:
        """Raise ValueError if the settings do not suit the range, unit or direction of `metric`."""
        if self.sure is not None and is_count_metric(metric):
            raise ValueError(f"{metric.name} is an exact count; omit sure")
        bounds = [bound for bound in (self.min, self.max) if bound is not None]
        for bound in bounds:
            _validate_bound_in_range(metric, bound)
        absolute_margin = 0 if self.relative else abs(self.allowed_worsening)
        low, high = metric.range
        if absolute_margin > high - low:
            raise ValueError(
                f"the margin {absolute_margin:g} exceeds {metric.name}'s range, {low:g} to {high:g}"
            )
        if metric.unit in ("share", "fraction"):
            for bound in bounds:
                _validate_unambiguous_fraction(f"for {metric.name}, a bound", bound)
            _validate_unambiguous_fraction(f"for {metric.name}, a margin", absolute_margin)
        if self.has_margin_reference or (self.drift is not None and metric.direction != "none"):
            metric.require_ranking()
        if self.baseline is not None and is_count_metric(metric):
            raise ValueError(
                f"baseline cannot be used with {metric.name}: both models are compared on the "
                "same rows. Use previous or drift"
            )

    def __str__(self) -> str:
        """Describe the check, as in "wmape <= 0.35 in each region with at least 30 rows"."""
        name = self.metric if isinstance(self.metric, str) else self.metric.name
        clauses = [name, " and ".join(self._describe_requirements())]
        if self.totals is not None:
            clauses.append(f"on totals of {_join_keys(self.totals)}")
        if self.predicted is not None:
            clauses.append(f"for {self.predicted}")
        if to_list(self.by):
            clauses.append(f"in each {_join_keys(self.by)}")
        if self.min_rows:
            clauses.append(f"with at least {self.min_rows} rows")
        if self.max_missing != DEFAULT_MAX_MISSING:
            clauses.append(f"(at most {100 * self.max_missing:g}% missing)")
        if self.max_missing_actuals != DEFAULT_MAX_MISSING_ACTUALS:
            clauses.append(f"(at most {100 * self.max_missing_actuals:g}% without an actual)")
        if self.as_of is not None:
            clauses.append(f"as of {self.as_of.isoformat(' ', 'minutes')}")
        if self.sure is not None:
            clauses.append(f"(fails if {100 * self.sure:g}% sure)")
        return " ".join(clauses)

    def _describe_requirements(self) -> list[str]:
        requirements = []
        if self.min is not None:
            requirements.append(f">= {self.min:.15g}")
        if self.max is not None:
            bound = format_days(self.max) if self.is_freshness else f"{self.max:.15g}"
            requirements.append(f"<= {bound}")
        if self.window is not None:
            requirements[-1] += f" over the last {self.window}"
        if self.has_margin_reference:
            requirements.append(self._describe_margin())
        if self.drift is not None:
            size = f" of over {100 * self.min_change:g}%" if self.min_change else ""
            requirements.append(f"no drift{size} from {self.drift}")
        return requirements

    def _describe_margin(self) -> str:
        reference = self.baseline if self.previous is None else Path(self.previous).name
        margin = abs(self.allowed_worsening)
        margin_text = f"{100 * margin:g}%" if self.relative else f"{margin:g}"
        if self.min_gain:
            return f"at least {margin_text} better than {reference}"
        if margin:
            return f"at most {margin_text} worse than {reference}"
        return f"no worse than {reference}"


def is_count_metric(metric: Metric) -> bool:
    return COUNT_METRICS.get(metric.name) is metric


def get_bare_name(metric: MetricLike) -> str | None:
    """Return the case-folded name of a metric that was given without parentheses or options."""
    name = metric.name if isinstance(metric, MetricDefinition) else metric
    if isinstance(name, str) and "(" not in name:
        return name.strip().casefold()
    return None


def get_count_metric(metric: MetricLike) -> Metric | None:
    """Return the count that `metric` names, if it is one of `COUNT_METRICS`."""
    return COUNT_METRICS.get(get_bare_name(metric) or "")


def _find_registered_metric(metric: MetricLike) -> Metric | None:
    """Resolve `metric`, or return None if its meaning depends on the report's metrics."""
    if (count_metric := get_count_metric(metric)) is not None:
        return count_metric
    is_bare = get_bare_name(metric) is not None
    try:
        resolved = resolve_metric(metric)
    except ValueError:
        return None
    except TypeError:
        if is_bare:  # a required option is absent, and the report's metric may supply it
            return None
        raise
    if is_bare and not resolved.can_rank:  # the report's metric may have a `level`
        return None
    return resolved


def _validate_bound_in_range(metric: Metric, bound: float) -> None:
    low, high = metric.range
    if low <= bound <= high:
        return
    message = f"the bound {bound:g} is outside {metric.name}'s range, {low:g} to {high:g}"
    if low <= bound / 100 <= high and not isinstance(bound, Percent):
        message += f"; for {bound:g}% write {bound / 100:g}"
    raise ValueError(message)


def _validate_unambiguous_fraction(subject: str, fraction: float) -> None:
    """Reject a fraction above 1 without a percent sign: it is probably meant as a percentage."""
    if abs(fraction) > 1 and not isinstance(fraction, Percent):
        raise ValueError(
            f"{subject} of {fraction:g} would mean {100 * fraction:g}%; "
            f'write "{fraction:g}%" or "{100 * fraction:g}%"'
        )


def _join_keys(keys: Columns | None) -> str:
    return " / ".join(map(str, to_list(keys)))
