"""Zero-copy views of Arrow memory, and the lifetime of their buffers."""

import copy
import gc
import weakref

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from frame_metrics.engines.array.arrow import StringColumn, _import_arrays, read_numeric_column
from tests.engines.subprocesses import assert_runs_cleanly


def test_read_numeric_column_keeps_buffer_alive_until_last_view_is_dropped():
    source = np.arange(100.0)
    source_reference = weakref.ref(source)
    view = read_numeric_column(pa.chunked_array([source]))[90:]
    del source
    gc.collect()
    assert source_reference() is not None
    assert view.tolist() == list(range(90, 100))
    del view
    assert source_reference() is None


def test_read_numeric_column_applies_offset_to_values_and_validity():
    array = pa.array([None if index % 3 == 0 else index for index in range(40)], pa.int16())
    column = read_numeric_column(pa.chunked_array([array[11:20], array[:0], array[29:]]))
    expected = [np.nan if index % 3 == 0 else index for index in (*range(11, 20), *range(29, 40))]
    np.testing.assert_array_equal(column[0 : len(column)], expected)


def test_string_block_keeps_text_alive_without_its_column():
    text = np.frombuffer(b"x" * 100, np.uint8).copy()
    text_reference = weakref.ref(text)
    offsets = pa.py_buffer(np.array([0, 50, 100], np.int32))
    array = pa.StringArray.from_buffers(2, offsets, pa.py_buffer(text))
    blocks = list(StringColumn(pa.chunked_array([array])).iter_blocks(slice(0, 2)))
    del text, array
    gc.collect()
    assert text_reference() is not None
    del blocks
    assert text_reference() is None


def test_string_column_cannot_be_copied():
    with pytest.raises(ValueError, match="pointers"):
        copy.deepcopy(StringColumn(pl.Series(["a" * 20])))


@pytest.mark.parametrize(
    ("read", "array"),
    [
        (StringColumn, pa.array([1, 2], pa.int32())),
        (read_numeric_column, pa.array(["a"])),
        (read_numeric_column, pa.array([5.0, 7.0]).dictionary_encode()),
    ],
    ids=["numbers_as_strings", "strings_as_numbers", "dictionary"],
)
def test_readers_reject_other_arrow_formats(read, array):
    with pytest.raises(TypeError, match="Arrow format"):
        read(pa.chunked_array([array]))


def test_import_arrays_raises_error_of_producer():
    reader = pa.RecordBatchReader.from_batches(pa.schema({"y": pa.float64()}), map(int, ["oops"]))
    with pytest.raises(OSError, match="oops"):
        _import_arrays(reader, {b"+s": np.uint8})


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["numpy", "compiled"])
def test_release_callback_does_not_crash_inside_polars_callback(engine):
    """Polars calls back into Python, and the last Arrow view then frees a NumPy-backed buffer."""
    pytest.importorskip("llvmlite")
    assert_runs_cleanly(f"""
        import polars as pl, frame_metrics

        engine = {engine!r}
        complete = pl.DataFrame({{"y": [1.0, 2, 1], "p": [1.0, 3, 2], "m": ["a", "a", "b"]}})
        with_null = pl.DataFrame(
            {{"y": [4.0, None, 1, 2], "p": [1.0, 3, 2, 4], "k": [1, 2, 3, 3], "m": list("aabb")}}
        )

        def compute_totals(frame):
            return frame.regmetrics.evaluate("y", "p", metrics="mae", sum_to="k", engine=engine)

        def compute_by_model(frame):
            return frame.regmetrics.evaluate("y", "p", metrics="mae", model="m", engine=engine)

        for frame in (complete, with_null):
            assert compute_by_model(frame.lazy()).collect().equals(compute_by_model(frame))

        expected = compute_totals(with_null)
        assert compute_totals(with_null.lazy()).collect().equals(expected)
        batches = with_null.lazy().map_batches(compute_totals, schema=expected.schema)
        assert batches.collect().equals(expected)
        by_group = with_null.group_by("m", maintain_order=True).map_groups(compute_totals)
        assert by_group.equals(pl.concat(map(compute_totals, with_null.partition_by("m"))))
    """)


@pytest.mark.slow
def test_release_callback_runs_on_other_thread_in_child_and_at_shutdown():
    assert_runs_cleanly("""
        import os, threading, warnings, numpy as np, polars as pl
        from frame_metrics.engines.array import arrow

        def create_view():
            chunks = [pl.Series(np.arange(5.0)), pl.Series(np.arange(5.0))]
            return arrow.read_numeric_column(pl.concat(chunks, rechunk=False))

        views = [create_view()]
        thread = threading.Thread(target=views.clear)
        thread.start()
        thread.join()

        if hasattr(os, "fork"):
            views = [create_view()]
            warnings.simplefilter("ignore", DeprecationWarning)
            if (pid := os.fork()) == 0:
                views.clear()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0

        # Both are released only while the interpreter clears its modules.
        arrow.view_for_test = create_view()
        np.view_for_test = create_view()
    """)
