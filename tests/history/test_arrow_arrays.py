"""The conversions that avoid pandas, against pyarrow's own."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from frame_metrics.history.arrow_arrays import to_arrow_array, to_numpy_array
from frame_metrics.history.serialization import serialize_keys

PAGE_SCRIPT = """
import sys, numpy as np, polars as pl, frame_metrics
index = np.arange(600)
days = np.datetime64("2026-06-01") + (index // 60).astype("m8[D]")
columns = {"y": index, "p": index + 1.5, "k": index % 3, "s": ["a", "é"] * 300, "t": days}
accessor = pl.DataFrame(columns).regmetrics
assert accessor.report("y", "p", segments=["k", "s"], time="t", every="1d", sections=[]).html
assert "pandas" not in sys.modules
"""


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64", "bool"])
@pytest.mark.parametrize("selection", [slice(None), slice(None, None, -2), slice(0)])
def test_to_arrow_array_equals_pyarrow(dtype, selection):
    values = np.arange(7).astype(dtype)[selection]
    assert to_arrow_array(values).equals(pa.array(values))


@pytest.mark.parametrize("values", [["é", "", "a\0b"], [3, -(2**63)], [True], ["a", None], [1.5]])
def test_serialize_keys_equals_pyarrow(values):
    assert serialize_keys(values).equals(pa.array(values))


def test_serialize_keys_stores_an_overflowing_integer_as_a_label():
    assert serialize_keys([1, 2**70]).to_pylist() == ["1", str(2**70)]


@pytest.mark.parametrize(
    "chunks", [[[1.0, np.nan, 3]], [[1.0, 2], [], [3]], [[1.0, None]], [[1.0]]]
)
def test_to_numpy_array_equals_pyarrow(chunks):
    column = pa.chunked_array(chunks, pa.float64())[1:]
    np.testing.assert_array_equal(to_numpy_array(column), column.to_numpy(), strict=True)


@pytest.mark.slow
def test_report_html_does_not_import_pandas_for_polars():
    subprocess.run([sys.executable, "-c", PAGE_SCRIPT], check=True)
