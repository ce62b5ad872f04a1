"""Labels of dimensions and segments, and small formatters that checks and reports share.

Two different keys never get the same label. Reports and histories store labels and match segments
by them, so the output of `format_key` and of the dimension names is part of the stored formats.
"""

import datetime as dt
import json
import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.planning.bins import format_exact_number

OVERALL_DIMENSION = "overall"
ALL_SEGMENT = "all"
MISSING_LABEL = "(missing)"
KEY_SEPARATOR = " / "

# Terminal control codes, bidirectional overrides, and code points that UTF-8 or XML cannot encode.
_CONTROL_CHARACTERS = re.compile(
    r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_MAX_LISTED_NAMES = 5
_MAX_PERCENTAGE_DECIMALS = 5


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def _quote_text(text: str) -> str:
    """Quote `text` as a JSON string, escaping every unprintable character."""
    return "".join(
        character if character.isprintable() else json.dumps(character)[1:-1]
        for character in json.dumps(text, ensure_ascii=False)
    )


def _quote_if_ambiguous(text: str) -> str:
    """Quote `text` if it could be mistaken for several keys, a missing key or a quoted label."""
    is_ambiguous = (
        text in ("", MISSING_LABEL)
        or KEY_SEPARATOR in f" {text} "
        or text != text.strip()
        or text.startswith('"')
        or not text.isprintable()
    )
    return _quote_text(text) if is_ambiguous else text


def format_key(value: object) -> str:
    """Format one key value as a label."""
    if isinstance(value, str):
        return _quote_if_ambiguous(value)
    if value is None:
        return MISSING_LABEL
    if isinstance(value, float):
        return format_exact_number(value)
    if isinstance(value, dt.datetime):
        return value.isoformat(sep=" ").removesuffix(" 00:00:00")
    if isinstance(value, dt.timedelta):
        return _format_duration(value)
    return _quote_if_ambiguous(str(value))


def _format_duration(duration: dt.timedelta) -> str:
    text = dt.timedelta.__str__(duration)  # pandas' subclass would differ from Polars' values
    if nanoseconds := getattr(duration, "nanoseconds", 0):
        return f"{text.partition('.')[0]}.{duration.microseconds:06}{nanoseconds:03}"
    return text


def format_distinct_keys(values: Sequence[object]) -> list[str]:
    """Format distinct key values. If two labels collide, as for 1 and "1", append the types."""
    labels = list(map(format_key, values))
    if len(set(labels)) == len(labels):
        return labels
    return [
        f"{label} ({type(value).__name__})" for label, value in zip(labels, values, strict=True)
    ]


def get_non_missing_mask(labels: Sequence[str]) -> Array:
    """Return a mask that is false for the segment whose key is missing."""
    return np.array([label != MISSING_LABEL for label in labels], bool)


def format_dimension_name(columns: Sequence[Hashable]) -> str:
    """Name the dimension of `columns`. A column that is itself named "overall" is quoted."""
    names = [
        _quote_text(OVERALL_DIMENSION) if column == OVERALL_DIMENSION else format_key(column)
        for column in columns
    ]
    return KEY_SEPARATOR.join(names) or OVERALL_DIMENSION


def format_totals_dimension_name(totals: Sequence[str], by: Sequence[str]) -> str:
    """Name a dimension from the titles of the keys that it is summed to and segmented by."""
    parts = []
    if totals:
        parts.append(f"totals of {KEY_SEPARATOR.join(totals)}")
    if by:
        parts.append(KEY_SEPARATOR.join(by))
    return " by ".join(parts) or OVERALL_DIMENSION


def format_location(dimension: str, segment: str, *, is_unsegmented: bool = False) -> str:
    """Format a segment for a sentence: "overall", "in state = TX" or "on totals of state".

    `is_unsegmented` is true for a dimension without keys, whose only segment has all the data.
    """
    if dimension == OVERALL_DIMENSION:
        return OVERALL_DIMENSION
    return f"on {dimension}" if is_unsegmented else f"in {dimension} = {segment}"


def format_name_list(names: Sequence[str], total_count: int | None = None) -> str:
    """Join the first few names, and count the rest of `total_count` (default: all `names`)."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    omitted_count = (len(names) if total_count is None else total_count) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_listed_label(label: str) -> str:
    """Format the label of crossed keys for a list in a sentence, as "(WI, store 273)".

    A label with a quoted value is unchanged, because that value may contain `KEY_SEPARATOR`.
    """
    if KEY_SEPARATOR not in label or '"' in label:
        return label
    return f"({label.replace(KEY_SEPARATOR, ', ')})"


def format_first_items[Item](
    items: Sequence[Item], limit: int, format_item: Callable[[Item], str] = str
) -> list[str]:
    """Format the first `limit` items as lines, followed by a line that counts the rest."""
    lines = list(map(format_item, items[:limit]))
    if len(items) > limit:
        lines.append(f"and {len(items) - limit:,} more")
    return lines


def format_percentage(fraction: float) -> str:
    """Format a finite fraction, adding decimals so that it does not round to 0% or 100%."""
    percentage = 100 * fraction
    for decimals in range(1, _MAX_PERCENTAGE_DECIMALS + 1):
        if round(percentage, decimals) not in (0, 100):
            return f"{percentage:,.{decimals}f}%"
    return f"{percentage:,.1f}%"
