"""The string forms and the typed values of computed keys."""

import datetime as dt
import math

import numpy as np
import pytest

import frame_metrics as fm
from frame_metrics.planning.bins import Bin, round_bin_edges
from frame_metrics.planning.column_names import MISSING_CODE, split_top_level_commas
from frame_metrics.planning.computed_keys import parse_key, parse_keys

COMPUTED_KEYS = [fm.period("ds", "1w"), fm.bins("p", [1, 2.5]), fm.bins("p", 10), fm.horizon()]


def test_parse_keys_reads_names_and_computed_keys():
    keys = parse_keys("state,period(ds, 1w),bins(p,[1, 2.5]),bins(p,10),horizon()")
    assert keys == ["state", *COMPUTED_KEYS]


def test_parse_keys_round_trips_repr():
    assert parse_keys(",".join(map(repr, COMPUTED_KEYS))) == COMPUTED_KEYS


@pytest.mark.parametrize(
    "text",
    [
        "bins(p)",
        "bins(p,ten)",
        "period(ds)",
        "horizon(3)",
        pytest.param(f"bins(p,[{'1,' * 100_000}])", id="many edges"),
        pytest.param(f"bins(p,[{'9' * 400}])", id="edge beyond float64"),
        pytest.param(f"period(ds,{'w' * 100_000})", id="long length"),
    ],
)
def test_parse_key_raises_short_error_for_malformed_key(text):
    with pytest.raises(ValueError, match=r"invalid key|edges|every=") as error:
        parse_key(text)
    assert len(str(error.value)) < 300


@pytest.mark.parametrize(
    ("edges", "message"),
    [(1, "edges=1"), (101, "edges=101"), ([2, 1], "increasing"), ([math.nan], "finite edges")],
)
def test_bins_raises_for_invalid_edges(edges, message):
    with pytest.raises(ValueError, match=message):
        fm.bins("p", edges)


def test_period_raises_for_unknown_length():
    with pytest.raises(ValueError, match="every='fortnight'"):
        fm.period("t", "fortnight")


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (fm.bins("p", [2, 10.5]), [Bin(-math.inf, 2), Bin(10.5, math.inf)]),
        (fm.period("t", "1w"), [dt.date(1969, 12, 29), dt.date(1970, 1, 12)]),
        (fm.period("t", "6h"), [dt.datetime(1970, 1, 1), dt.datetime(1970, 1, 1, 12)]),
        (fm.horizon(), [0, 2]),
    ],
)
def test_to_values_gives_typed_values(key, expected):
    values = key.to_values(np.array([0, 2, MISSING_CODE]))
    assert values == [*expected, None]
    assert type(values[0]) is type(expected[0])


def test_bins_by_label_gives_exact_edges():
    assert fm.bins("p", [-math.inf, 0.1 + 0.2]).bins_by_label == {
        "(-inf, 0.30000000000000004]": Bin(-math.inf, 0.1 + 0.2),
        "(0.30000000000000004, inf]": Bin(0.1 + 0.2, math.inf),
    }


def test_round_bin_edges_rounds_relative_to_nearest_edge():
    quantiles = np.array([1.23456, 1.23456, 1.33456, 98765.4321, math.inf, math.nan])
    assert round_bin_edges(quantiles) == [1.235, 1.335, 99000]


def test_split_top_level_commas_keeps_nested_calls():
    assert split_top_level_commas("a,f(b,(c,d),e),,g") == ["a", "f(b,(c,d),e)", "", "g"]
