"""Exceptions, validation helpers and message formatting that every package uses.

A message quotes user input only through `format_value` or `truncate_text`, so its length is
bounded.
"""

import reprlib
from collections import Counter
from collections.abc import Hashable, Iterable
from importlib.util import find_spec
lazy from difflib import get_close_matches

MAX_QUOTED_LENGTH = 160  # characters of one value in a message
_MAX_LISTED_NAMES = 12
_ELLIPSIS = "..."
_BOUNDED_REPR = reprlib.Repr(
    maxlevel=3,
    maxlist=_MAX_LISTED_NAMES,
    maxtuple=_MAX_LISTED_NAMES,
    maxstring=MAX_QUOTED_LENGTH,
    maxother=MAX_QUOTED_LENGTH,
)


class UnknownColumnError(KeyError, ValueError):
    """The frame has no column with the requested name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError.__str__ would put the message in quotes


def truncate_text(text: str, max_length: int = MAX_QUOTED_LENGTH) -> str:
    """Return `text`, with its middle replaced by "..." if it is longer than `max_length`."""
    if len(text) <= max_length:
        return text
    suffix_length = (max_length - len(_ELLIPSIS)) // 2
    prefix_length = max_length - len(_ELLIPSIS) - suffix_length
    return text[:prefix_length] + _ELLIPSIS + text[len(text) - suffix_length :]


def format_value(value: object) -> str:
    """Return `repr(value)` for an error message, in at most `MAX_QUOTED_LENGTH` characters."""
    return truncate_text(_BOUNDED_REPR.repr(value))


def format_unknown_name(kind: str, name: object, known: Iterable[object]) -> str:
    """Format the message for a `name` that is not in `known`, suggesting the closest match."""
    known_by_text = {str(candidate).casefold(): candidate for candidate in known}
    problem = f"unknown {kind} {format_value(name)}"
    closest = _find_closest_match(name, known_by_text)
    if closest is not None:
        return f"{problem}; did you mean {format_value(known_by_text[closest])}?"
    listed = list(map(format_value, list(known_by_text.values())[:_MAX_LISTED_NAMES]))
    if len(known_by_text) > _MAX_LISTED_NAMES:
        listed.append(_ELLIPSIS)
    return f"{problem}; known: {', '.join(listed) or 'none'}"


def _find_closest_match(name: object, candidates: Iterable[str]) -> str | None:
    """Return the case-folded candidate that is most similar to `name`, if any is similar."""
    text = format_value(name) if isinstance(name, int) else str(name)  # str() limits an int's size
    if len(text) > MAX_QUOTED_LENGTH:  # difflib takes quadratic time
        return None
    text = text.casefold()
    matches = get_close_matches(text, candidates, n=5, cutoff=0.5)
    # Transposed letters are the most likely typing error, so an anagram has priority.
    return min(matches, key=lambda match: sorted(match) != sorted(text), default=None)


def require_choice(option: str, value: object, choices: Iterable[object]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(format_unknown_name(f"value for {option}:", value, choices))


def require_distinct(names: list[Hashable], message_template: str) -> None:
    """Raise ValueError if `names` has a duplicate, which replaces {} in `message_template`."""
    if len(set(names)) < len(names):
        [(duplicate, _)] = Counter(names).most_common(1)
        raise ValueError(message_template.format(format_value(duplicate)))


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Raise ImportError, naming the packaging `extra` to install, if `module` is not installed."""
    if find_spec(module) is None:
        raise ImportError(f'{purpose} needs {module}: pip install "frame-metrics[{extra}]"')


def build_non_numeric_error(name: object, dtype: object) -> TypeError:
    """Return the error for a column that must be numeric and has another `dtype`."""
    return TypeError(f"column {format_value(name)} holds {truncate_text(str(dtype))}, not numbers")
