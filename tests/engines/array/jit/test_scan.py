"""The JIT scan, compared with the NumPy scan."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from frame_metrics.engines.array.jit.scan import JitBlockScanner
from tests.catalogue import create_sample_frame
from tests.interfaces import assert_close


@pytest.mark.usefixtures("guarded_side")
@pytest.mark.parametrize("row_count", [1, 7, 8, 9, 63, 64, 65, 200])
@pytest.mark.parametrize("by", [None, "k"])
def test_scan_block_handles_partial_vector(row_count, by):
    metrics = ["tweedie_deviance(power=1.5)", "r2", "max_error", "mape", "msle"]
    accessor = create_sample_frame(seed=row_count, rows=row_count, missing_fraction=0.1).regmetrics

    def evaluate(engine):
        table = accessor.evaluate("y", "p", metrics=metrics, by=by, engine=engine)
        return table.drop("predicted").to_numpy()

    np.testing.assert_allclose(evaluate("compiled"), evaluate("numpy"), rtol=1e-11)


@pytest.mark.usefixtures("guarded_side")
def test_scan_block_prefetches_large_accumulators_within_bounds():
    ids = np.random.default_rng(0).permutation(20_001)
    frame = pl.DataFrame({"y": 0, "p": ids, "k": ids})
    result = frame.regmetrics.mae("y", "p", by="k", engine="compiled")
    assert result["mae"].to_list() == list(range(len(ids)))


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i8", "u8", "f2", "f4", ">f8", "g", "?"])
def test_scan_block_reads_storage_dtype(dtype):
    is_integer = np.dtype(dtype).kind in "iu"
    extremes = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (0, 9.5)
    y = np.array(extremes, dtype)[np.random.default_rng(0).integers(0, 2, 300)]
    frames = [pd.DataFrame({"y": y, "p": 0.0}, copy=False)]
    expected = [-y.astype(float).mean()]
    if is_integer or dtype == "f4":
        nullable = pl.DataFrame({"y": y, "p": 0.0}).with_columns(
            pl.when(pl.int_range(300) % 7 > 0).then("y")
        )
        chunks = [nullable[3:90], nullable[:0], nullable[90:91], nullable[101:]]
        chunked = pl.concat(chunks, rechunk=False)
        frames += [chunked, chunked.to_pandas(use_pyarrow_extension_array=True)]
        expected += [-chunked["y"].cast(pl.Float64).mean()] * 2
    assert_close([frame.regmetrics.bias("y", "p", engine="compiled") for frame in frames], expected)


@pytest.mark.usefixtures("tiny_blocks")
def test_tiny_blocks_fixture_gives_jit_scan_several_partitions_and_blocks(monkeypatch):
    scan_block = JitBlockScanner.scan_block
    accumulators_by_call = []

    def record_call(scanner, accumulators, *args):
        accumulators_by_call.append(accumulators)
        scan_block(scanner, accumulators, *args)

    monkeypatch.setattr(JitBlockScanner, "scan_block", record_call)
    create_sample_frame(0, rows=400).regmetrics.r2("y", "p", by="k", engine="compiled")
    partition_count = len(set(map(id, accumulators_by_call)))
    assert partition_count == 3
    assert len(accumulators_by_call) >= 2 * partition_count
