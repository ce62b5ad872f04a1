"""The text form of a check: `metric[(options)] [>=min] [<=max] [setting=value ...]`."""

import datetime as dt
import math
import re
import shlex
from numbers import Real

from frame_metrics import options
from frame_metrics.errors import format_value
from frame_metrics.metrics.registry import MAX_SPECIFICATION_LENGTH
from frame_metrics.planning.computed_keys import parse_keys

_NUMBER = re.compile(r"[-+]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d++)?%?")
# A metric's options end at the first ")" that is followed by an operator, a space or the end.
_METRIC = re.compile(r"\s*+(\w++(?:\s*+\(.*?\)(?=[\s<>=!≤≥]|$))?)", re.DOTALL)
_COMPARISON = re.compile(r"\s*+(?P<operator>[<>=!≤≥]++)\s*+(?P<operand>[^\s<>]*+)")
_BOUND_NAMES = frozendict({">=": "min", "<=": "max"})
_DURATION = re.compile(r"(?P<number>\d++(?:\.\d++)?)(?P<unit>[hdw])")
_HOURS_BY_UNIT = frozendict(h=1, d=24, w=168)
_EXAMPLES = "write a check like 'a20>=0.8' or 'wmape<=35% by=region'"


class Percent(float):
    """A fraction that was written with a percent sign, so that its scale is unambiguous."""


class Days(float):
    """A duration in days, which was written with its unit."""


def parse_duration(name: str, value: object) -> Days:
    """Convert the setting `name` from a timedelta, or from text such as "36h" or "2d"."""
    if isinstance(value, Days):
        return value
    if isinstance(value, dt.timedelta) and value >= dt.timedelta(0):
        return Days(value / dt.timedelta(days=1))
    if isinstance(value, str) and (match := _DURATION.fullmatch(value.strip())):
        return Days(float(match["number"]) * _HOURS_BY_UNIT[match["unit"]] / _HOURS_BY_UNIT["d"])
    raise ValueError(f"{name} must be a duration such as 36h, 2d or 1w, not {format_value(value)}")


def parse_time(name: str, value: object) -> dt.datetime:
    """Convert the setting `name` from a date, a datetime or ISO 8601 text."""
    try:
        return dt.datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(
            f"{name} must be a time such as 2026-07-01 or 2026-07-01T06:00, "
            f"not {format_value(value)}"
        ) from None


def parse_number(name: str, value: object) -> float:
    """Convert the setting `name` to a finite float; text such as "15%" gives a `Percent`."""
    number = math.nan
    if isinstance(value, Percent):
        number = value
    elif isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()):
        number = Percent(float(text[:-1]) / 100) if text.endswith("%") else float(text)
    elif isinstance(value, Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            raise ValueError(
                f"{name} must be a finite number; it exceeds the float range"
            ) from None
    if not math.isfinite(number):
        raise ValueError(
            f"{name} must be a number such as 0.15 or '15%', not {format_value(value)}"
        )
    return number


def parse_check_settings(text: str) -> dict[str, object]:
    """Parse a check's text into the keyword arguments of `Check`."""
    if len(text) > MAX_SPECIFICATION_LENGTH:
        raise _make_syntax_error(
            text, f"it has {len(text):,} characters, and the limit is {MAX_SPECIFICATION_LENGTH:,}"
        )
    metric = _METRIC.match(text)
    if metric is None:
        raise _make_syntax_error(text, f"it must start with a metric's name; {_EXAMPLES}")
    bounds, offset = _parse_bounds(text, metric.end())

    settings: dict[str, object] = {"metric": metric[1]}
    for name, value in [*bounds, *_split_settings(text, offset)]:
        if name in settings:
            raise _make_syntax_error(text, f"it sets {format_value(name)} twice")
        if name == "min_rows":
            settings[name] = options.normalize_value(float(parse_number(name, value)))
        elif name in ("by", "totals"):
            settings[name] = parse_keys(value)
        else:
            settings[name] = value
    return settings


def _parse_bounds(text: str, offset: int) -> tuple[list[tuple[str, str]], int]:
    """Return the ("min" or "max", number) pairs at `offset`, and the offset that follows them."""
    bounds = []
    while comparison := _COMPARISON.match(text, offset):
        operator, operand = comparison.group("operator", "operand")
        if operator not in _BOUND_NAMES:
            raise _make_syntax_error(
                text, f"the operator {format_value(operator)} is not supported; use <= or >="
            )
        if not (_NUMBER.fullmatch(operand) or _DURATION.fullmatch(operand)):
            raise _make_syntax_error(
                text,
                f"{operator} must be followed by a number such as 0.15 or 15%, "
                f"not {format_value(operand)}",
            )
        bounds.append((_BOUND_NAMES[operator], operand))
        offset = comparison.end()
    return bounds, offset


def _split_settings(text: str, offset: int) -> list[tuple[str, str]]:
    """Return the (name, value) pairs from `offset` on. A value may be quoted as in a shell."""
    remainder = text[offset:]
    if remainder.lstrip().startswith("("):
        raise _make_syntax_error(
            text, "the metric's options must end with ')', followed by a bound or a space"
        )
    if remainder and not remainder[0].isspace():
        raise _make_syntax_error(
            text, f"unexpected character {remainder[0]!r} after the metric's name; {_EXAMPLES}"
        )
    lexer = shlex.shlex(remainder, posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""  # a backslash is part of a Windows path
    lexer.commenters = ""
    try:
        tokens = list(lexer)
    except ValueError:
        raise _make_syntax_error(text, "a quote is not closed") from None

    settings = []
    for token in tokens:
        name, _, value = token.partition("=")
        if not name.isidentifier() or not value:
            raise _make_syntax_error(
                text, f"expected name=value after the bounds, not {format_value(token)}"
            )
        settings.append((name, value))
    return settings


def _make_syntax_error(text: str, cause: str) -> ValueError:
    return ValueError(f"cannot parse the check {format_value(text)}: {cause}")
