"""Compare the outputs of the calls in `frozen_calls.py` with recorded ones.

The fixture holds numbers, labels, column names and check outcomes, and no message text.
`python -m tests.test_frozen_outputs` records the cases that it lacks, and changes no other. To
accept an intended change of behaviour, delete that case's line from the fixture first.
"""

import contextlib
import datetime as dt
import json
import math
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.frozen_calls import CALLS

FIXTURE_PATH = Path(__file__).with_name("frozen_outputs.jsonl")
SIGNIFICANT_DIGITS = 11
RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-12
# Keys of a report's JSON whose values are message text.
MESSAGE_KEYS = {"cause", "check", "definition", "notes", "reason", "subject"}


def serialize_table(kind, columns):
    """Serialize (name, values) pairs. Of `ci_note`, only the presence of a note is kept."""
    serialized = []
    for name, values in columns:
        if name == "ci_note":
            values = [isinstance(note, str) and bool(note) for note in values]
        serialized.append([serialize(name), serialize(list(values))])
    return {"kind": kind, "columns": serialized}


def serialize(value):
    """Convert a result to JSON data, with floats rounded and non-finite floats as strings."""
    match value:
        case pl.LazyFrame():
            return serialize(value.collect()) | {"kind": "lazy"}
        case pl.DataFrame():
            return serialize_table("polars", value.to_dict(as_series=False).items())
        case pd.DataFrame():
            return serialize_table("pandas", value.items()) | {"index": serialize(value.index)}
        case pd.Series():
            table = serialize_table("series", [(value.name, value)])
            return table | {"index": serialize(value.index)}
        case pd.Index():
            return {"names": serialize(list(value.names)), "labels": serialize(list(value))}
        case dict():
            return {key: serialize(item) for key, item in value.items() if key not in MESSAGE_KEYS}
        case list() | tuple():
            return [serialize(item) for item in value]
        case np.generic():
            return serialize(value.item())
        case float():
            return float(f"{value:.{SIGNIFICANT_DIGITS}g}") if math.isfinite(value) else str(value)
        case None | str() | int():
            return value
        case dt.date() | pd.api.typing.NAType():
            return str(value)
    return serialize(value.pl()) | {"kind": "duckdb"}


def find_differences(actual, expected, path="output"):
    """Yield a description of each difference. `actual` may have additional dict keys."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, item in expected.items():
            if key in actual:
                yield from find_differences(actual[key], item, f"{path}[{key!r}]")
            else:
                yield f"{path} lacks the key {key!r}"
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, item in enumerate(expected):
            yield from find_differences(actual[index], item, f"{path}[{index}]")
    elif not is_equal_scalar(actual, expected):
        yield f"{path} is {actual!r:.300}; expected {expected!r:.300}"


def is_equal_scalar(actual, expected):
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, float):
        return math.isclose(
            actual, expected, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE
        )
    return actual == expected


@cache
def read_fixture():
    lines = FIXTURE_PATH.read_text(encoding="utf-8").splitlines()
    return dict(map(json.loads, lines))


def test_fixture_has_exactly_the_registered_calls():
    assert set(read_fixture()) == set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_call_returns_frozen_output(name, tmp_path, monkeypatch):
    if name.endswith("duckdb"):
        pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    differences = list(find_differences(serialize(CALLS[name]()), read_fixture()[name]))
    assert not differences, "\n".join(differences[:20])


def record_missing_cases():
    for name, call in CALLS.items():
        if name in read_fixture():
            continue
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            line = json.dumps([name, serialize(call())], separators=(",", ":"))
        with FIXTURE_PATH.open("a", encoding="utf-8") as fixture:
            print(line, file=fixture)


if __name__ == "__main__":
    record_missing_cases()
