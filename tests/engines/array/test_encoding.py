"""Group codes for keys of every dtype and cardinality."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.catalogue import create_sample_frame
from tests.interfaces import INTERFACES, assert_close

# Strings on both sides of every length threshold, which differ in one byte at many positions.
_SIMILAR_STRINGS = {
    "a" * prefix_length + letter + "a" * suffix_length
    for prefix_length in range(11)
    for suffix_length in (0, 3, 20)
    for letter in "ab"
}

# Distinct keys in the order in which results must list them.
SORTED_KEYS = {
    "wide integers": pl.Series([-(2**62), 5, 2**62, None]),
    "negative integers": pl.Series([-128, 0, 127, None], dtype=pl.Int8),
    "unsigned": pl.Series([0, 2**63 + 1, 2**64 - 1], dtype=pl.UInt64),
    "floats": pl.Series([-np.inf, 0.0, 1.5, None]),
    "booleans": pl.Series([False, True, None]),
    "dates": pl.Series([dt.date(1969, 1, 1), dt.date(2024, 2, 29), None]),
    "times": pl.Series([dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, 0, 0, 1), None]),
    "decimals": pl.Series([Decimal("1.5"), Decimal("10.0"), None]),
    "text": pl.Series([*sorted({"", "é", *_SIMILAR_STRINGS}), None]),
}

# Functions from a Series of integers below 700 to a key column.
HIGH_CARDINALITY_KEYS = {
    "dense": lambda ids: ids,
    "wide and close": lambda ids: ids // 50 * 2**59 + ids % 50 - 2**62,
    "unsigned": lambda ids: (ids // 50).cast(pl.UInt64) * 2**60 + (ids % 50).cast(pl.UInt64),
    "floats": lambda ids: ((ids - 300) * 0.1).replace(0.1, None),
    "times": lambda ids: (ids.replace(7, None) * 10**9).cast(pl.Datetime),
    "integers with nulls": lambda ids: ids.replace(7, None) * 1000,
    "short text": lambda ids: ids.replace(7, None).cast(pl.String).replace("9", ""),
    "text with one long prefix": lambda ids: (
        "a long prefix for all the keys " + ids.cast(pl.String)
    ),
    "text with two long prefixes": lambda ids: (
        (ids % 2).cast(pl.String) + "é" * 9 + ids.cast(pl.String)
    ),
    "text that differs in zero bytes": lambda ids: pl.Series(
        [chr(120 + number // 20 * 9) + "\0" * (number % 20) for number in ids]
    ),
    "one text": lambda ids: pl.Series(["the only one", None]).gather(ids % 2),
    "all-null text": lambda ids: pl.Series([None] * len(ids), dtype=pl.String),
    "categories": lambda ids: ids.cast(pl.String).cast(pl.Categorical),
}


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("kind", SORTED_KEYS)
def test_evaluate_sorts_keys_with_null_last(array_engine, kind):
    keys = SORTED_KEYS[kind]
    if array_engine.name in ("pandas", "pandas-kernel") and kind == "wide integers":
        keys = keys.drop_nulls()  # With a null, NumPy would store them as floats.
    indices = np.random.default_rng(0).permutation(600) % len(keys)
    data = pl.DataFrame({"k": keys.gather(indices), "y": 0, "p": indices, "j": indices % 2 * 10**9})
    data = data[7:]  # Gives the Arrow arrays an offset.

    result = array_engine.evaluate(data, "max_error", by="k")
    assert result["max_error"] == list(range(len(keys)))
    if kind != "dates":  # pandas returns them as timestamps.
        assert result["k"] == keys.to_list()
    by_two_keys = array_engine.evaluate(data, "max_error", by=["j", "k"])
    assert by_two_keys["max_error"] == [*range(0, len(keys), 2), *range(1, len(keys), 2)]


@pytest.mark.slow
@pytest.mark.parametrize("by", ["text", "wide", ["wide", "text"]], ids=str)
def test_evaluate_handles_more_keys_than_initial_table_capacity(array_engine, by):
    ids = np.random.default_rng(0).integers(0, 90_000, 150_000)
    data = pl.DataFrame({"y": 0, "p": ids}).with_columns(
        text="a rather long name " + pl.col("p").cast(pl.String).str.zfill(5),
        wide=pl.col("p") * 10**9,
    )
    assert array_engine.compute_values(data, "mae", by=by) == np.unique(ids).tolist()


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("kind", HIGH_CARDINALITY_KEYS)
@pytest.mark.parametrize("by", [["k"], ["j", "k"]], ids=str)
def test_evaluate_with_high_cardinality_keys_matches_lazy_frame(array_engine, kind, by):
    data = create_sample_frame(5, rows=900, segments=700, missing_fraction=0.05)
    data = data.with_columns(k=HIGH_CARDINALITY_KEYS[kind](data["k"]), j=pl.col("t") % 2)
    options = {"by": by, "weight": "w", "order_by": "t"}
    metrics = ["mae", "r2", "rae", "medae", "spearman", "mase"]
    result = array_engine.evaluate(data, metrics, **options)
    expected = INTERFACES["polars-lazy"][0].evaluate(data, metrics, **options)
    assert result["k"] == expected["k"]
    for name in ("n", "n_missing", *metrics):
        assert_close(result[name], expected[name], message=name)


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("dtype", [object, "string[python]"])
def test_evaluate_distinguishes_strings_that_differ_after_zero_byte(dtype):
    keys = pd.Series(["a\0b", "a", "a\0"] * 100, dtype=dtype)
    frame = pd.DataFrame({"y": 0, "p": [3, 1, 2] * 100, "k": keys})
    assert frame.regmetrics.evaluate("y", "p", by="k")["mae"].tolist() == [1, 2, 3]


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("engine", ["numpy", "compiled"])
@pytest.mark.parametrize(
    "type_name",
    ["string", "large_string", "string_view", "binary", "large_binary", "binary_view"],
)
def test_metric_accepts_key_in_every_arrow_string_layout(type_name, engine):
    strings = ["", "a", "a\0", "b" * 12, "b" * 13, "b" * 15, "b" * 16, "c" * 70_000]
    valid_keys = [text.encode() for text in strings] if "binary" in type_name else strings
    distinct_keys = [*valid_keys, None]
    indices = np.random.default_rng(0).permutation(300) % len(distinct_keys)
    array = pa.array([distinct_keys[index] for index in indices], getattr(pa, type_name)())
    keys = pd.arrays.ArrowExtensionArray(pa.chunked_array([array[3:99], array[:0], array[99:]]))
    frame = pd.DataFrame({"y": 0, "p": indices[3:], "k": keys})
    result = frame.regmetrics.max_error("y", "p", by="k", engine=engine)
    assert result.tolist() == list(range(len(distinct_keys)))
    assert result.index.tolist()[:-1] == valid_keys


@pytest.mark.slow
@pytest.mark.parametrize("key_count", [255, 256, 257, 65_536, 65_537])
def test_hash_encode_widens_code_dtype_for_sorted_keys(key_count):
    ids = np.arange(key_count).repeat(600_000 // key_count)
    frame = pl.DataFrame({"y": 0, "p": ids, "k": ids * 10**12})
    result = frame.regmetrics.mae("y", "p", by="k", engine="compiled")
    assert result["mae"].to_list() == list(range(key_count))


def test_hash_encode_distinguishes_long_string_from_null_and_short_string():
    # The length 254 has the same low byte as the tag of a null.
    keys = [None, "", "\0" * 254, "\0" * 16, "\0" * 15]
    frame = pl.DataFrame({"y": 0, "p": range(5), "k": keys})
    frame = pl.concat([frame[:2]] * 300 + [frame], rechunk=True)
    for data in (frame, frame.to_pandas(use_pyarrow_extension_array=True)):
        result = data.regmetrics.evaluate("y", "p", metrics="mae", by="k", engine="compiled")
        assert list(result["mae"]) == [1, 4, 3, 2, 0]
