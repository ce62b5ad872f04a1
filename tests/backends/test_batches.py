"""Aggregation of a LazyFrame in batches."""

import itertools
import tracemalloc

import numpy as np
import polars as pl
import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal

from frame_metrics.backends.polars import lazy
from frame_metrics.planning.aggregation import is_streamable
from frame_metrics.planning.query import plan_metric
from tests.catalogue import UNORDERED_METRICS, create_sample_frame
from tests.engines.array.test_encoding import HIGH_CARDINALITY_KEYS, SORTED_KEYS

on_each_engine = pytest.mark.parametrize("engine", ["auto", "numpy"])


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(lazy, "BATCH_ROWS", 97)


def assert_lazy_equals_eager(data, predicted="p", engine="auto", **options):
    result = data.lazy().regmetrics.evaluate("y", predicted, engine=engine, **options).collect()
    expected = data.regmetrics.evaluate("y", predicted, engine="numpy", **options)
    assert_frame_equal(result, expected, rel_tol=1e-9, abs_tol=1e-12)


def create_counting_source(get_rows, schema):
    """Return a LazyFrame of `get_rows(reading_index)`, and the counter of its readings."""
    reading_counter = itertools.count()

    def read_batches(columns, predicate, row_limit, batch_size):
        frame = get_rows(next(reading_counter))
        yield from frame.select(columns or frame.columns).iter_slices(50)

    return register_io_source(read_batches, schema=schema), reading_counter


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_blocks")
@on_each_engine
@pytest.mark.parametrize("by", [None, "k"])
def test_aggregate_batches_matches_eager_for_every_streamable_metric(engine, by):
    # Sorted, so that later batches bring new keys.
    data = create_sample_frame(1, rows=500, missing_fraction=0.05).sort("k", descending=True)
    metrics = {
        name: metric
        for name, metric in UNORDERED_METRICS.items()
        if is_streamable(plan_metric(metric))
    }
    assert {"mae", "r2", "rae"} <= metrics.keys()
    assert_lazy_equals_eager(data, ["p", "q"], engine, metrics=metrics, by=by, weight="w")


@pytest.mark.parametrize(
    ("metrics", "reading_count"), [(["mae", "r2"], 1), (["rae", "willmott_d"], 2)]
)
def test_aggregate_batches_reads_once_per_pass_for_all_models(metrics, reading_count):
    data = create_sample_frame(4, rows=400)
    frame, reading_counter = create_counting_source(lambda _: data, data.schema)
    result = frame.regmetrics.evaluate("y", ["p", "q"], metrics=metrics, by="k")
    assert next(reading_counter) == 0
    result.collect()
    assert next(reading_counter) == 1 + reading_count


@pytest.mark.parametrize(
    "change_rows",
    [
        lambda frame: frame[:300],
        lambda frame: frame.with_columns(k=-1),
        lambda frame: frame.with_columns(k=1),
    ],
    ids=["fewer rows", "key below range", "unused key in range"],
)
def test_aggregate_batches_raises_if_second_reading_differs(change_rows):
    data = create_sample_frame(4, rows=400).with_columns(k=pl.col("k").cast(pl.Int32) * 2)
    frame, _ = create_counting_source(
        lambda reading_index: change_rows(data) if reading_index else data, data.schema
    )
    with pytest.raises(Exception, match="later reading"):
        frame.regmetrics.rae("y", "p", by="k").collect()


@on_each_engine
def test_aggregate_batches_avoids_cancellation_after_outlier_in_first_row(engine):
    actual = np.append(1e9, np.arange(499) % 2)
    data = pl.DataFrame({"y": actual, "p": 0.5, "w": np.append(1e-30, np.ones(499))})
    result = data.lazy().regmetrics.r2("y", "p", weight="w", engine=engine).collect().item()
    assert result == pytest.approx(1 - 0.25 / actual[1:].var(), abs=1e-9)


@on_each_engine
@pytest.mark.parametrize("kind", [*SORTED_KEYS, *HIGH_CARDINALITY_KEYS])
def test_key_encoder_keeps_codes_across_batches(engine, kind):
    data = create_sample_frame(2, rows=600, segments=450)
    if kind in SORTED_KEYS:
        keys = SORTED_KEYS[kind].gather(data["k"].sort() * len(SORTED_KEYS[kind]) // 450)
    else:
        keys = HIGH_CARDINALITY_KEYS[kind](data["k"])
    data = data.with_columns(k=keys, j=pl.int_range(600) // 70, i=pl.col("t") % 2 == 0)
    for by in ("k", ["k", "j"], ["i", "j", "k"]):
        assert_lazy_equals_eager(data, engine=engine, metrics=["mae", "rae"], by=by)


def test_key_encoder_switches_to_hashing_outside_direct_range():
    keys = np.resize([3, 5, 4], 600)
    keys[200::7] = -2
    keys[400::7] = 2**62
    data = create_sample_frame(3, rows=600).with_columns(k=keys)
    assert_lazy_equals_eager(data, metrics="r2", by="k")


@pytest.mark.parametrize("by", [["k"], ["a", "b"]])
def test_key_encoder_allocates_for_key_count_not_key_range(by):
    indices = np.arange(300) % 3
    keys = {"k": [10_001, 60_601, 250_000], "a": [100, 200, 500], "b": [100, 300, 600]}
    columns = {name: np.take(values, indices) for name, values in keys.items()}
    data = create_sample_frame(3, rows=300).with_columns(**columns)
    assert_lazy_equals_eager(data, by=by)
    tracemalloc.start()
    try:
        data.lazy().regmetrics.evaluate("y", "p", by=by).collect()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2e6


def test_key_encoder_distinguishes_largest_unsigned_key_from_direct_range():
    keys = pl.Series([10, 2000] * 100 + [2**64 - 1] * 100, dtype=pl.UInt64)
    data = create_sample_frame(3, rows=300).with_columns(k=keys)
    assert_lazy_equals_eager(data, metrics="mae", by="k")


@pytest.mark.parametrize(
    ("dtype", "first", "step"),
    [
        (pl.Int8, -128, 1),
        (pl.UInt8, 255, -1),
        (pl.Int64, -(2**63), 2),
        (pl.Int64, 2**63 - 1, -2),
        (pl.UInt64, 2**63 - 150, 1),
        (pl.Int32, 10**6, 1500),
        (pl.Date, 20_000, 1),
    ],
)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_key_encoder_decodes_directly_encoded_integers(dtype, first, step, is_sorted):
    indices = np.random.default_rng(0).permutation(600) % 256
    if is_sorted:
        indices.sort()
    integers = pl.Series([first + step * int(index) for index in indices], dtype=pl.Int128)
    keys = integers.cast(pl.Int32 if dtype == pl.Date else dtype).cast(dtype)
    data = create_sample_frame(3, rows=600).with_columns(k=keys, j=pl.int_range(600) % 3)
    for by in ("k", ["k", "j"], ["j", "k"]):
        assert_lazy_equals_eager(data, metrics="rae", by=by)


@pytest.mark.parametrize("row_count", [0, 150, 9700])
def test_sample_rows_is_uniform_across_batches(row_count):
    backend = lazy.LazyPolarsBackend(pl.LazyFrame({"row": np.arange(row_count)}))
    rows = backend.sample_rows(["row"], 200, row_count).get_column("row").to_numpy()
    assert len(set(rows)) == len(rows) == min(row_count, 200)
    quarter_counts, _ = np.histogram(rows, 4, (0, max(row_count, 1)))
    assert np.ptp(quarter_counts) <= 2
