"""The selection between NumPy and JIT kernels."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import frame_metrics  # noqa: F401
from frame_metrics.engines.array import dispatch, scan
from frame_metrics.engines.array.dispatch import KERNEL_COMPILE_COST, should_compile
from tests.benchmarks.timing import CORE_METRICS
from tests.engines.subprocesses import assert_runs_cleanly

pytest.importorskip("llvmlite")

ROW_COUNT = 100_000


@pytest.fixture(autouse=True)
def new_process_state(monkeypatch):
    """Dispatch as in a process that has not loaded LLVM."""
    monkeypatch.setattr(dispatch, "can_compile", cache(dispatch.can_compile.__wrapped__))
    dispatch.get_kernel_usage.cache_clear()


def dispatch_call(kernel, cost, engine="auto"):
    return should_compile(kernel, engine, row_count=ROW_COUNT, cost_per_row=cost / ROW_COUNT)


def test_should_compile_selects_jit_once_repeated_calls_reach_compile_cost():
    dispatch.can_compile()
    results = [dispatch_call("kernel", 0.15 * KERNEL_COMPILE_COST) for _ in range(6)]
    assert results == [False, False, False, True, True, True]
    assert not dispatch_call("other kernel", 0.15 * KERNEL_COMPILE_COST)


def test_should_compile_selects_jit_for_large_first_call_and_keeps_it():
    assert dispatch_call("kernel", 1e9)
    assert dispatch_call("kernel", 10)


def test_should_compile_charges_loading_llvm_once():
    assert not dispatch_call("first", 1.5 * KERNEL_COMPILE_COST)
    assert dispatch_call("second", 1.5 * KERNEL_COMPILE_COST + dispatch.LLVM_LOAD_COST)
    assert dispatch_call("third", 1.5 * KERNEL_COMPILE_COST)


def test_should_compile_ignores_earlier_calls_for_small_input():
    assert dispatch_call("kernel", 1e9)
    row_count = dispatch.MAX_SMALL_INPUT_ROWS
    assert not should_compile("kernel", "auto", row_count=row_count, cost_per_row=1e9)


def test_should_compile_obeys_explicit_engine():
    assert dispatch_call("kernel", 0, "compiled")
    assert not dispatch_call("kernel", 1e12, "numpy")


def test_evaluate_compiles_second_of_equal_calls_on_million_rows(monkeypatch):
    decisions = []

    def record_decision(*args, **kwargs):
        decisions.append(should_compile(*args, **kwargs))
        return decisions[-1]

    monkeypatch.setattr(scan, "should_compile", record_decision)
    y = np.random.default_rng(0).uniform(1, 2, 1_000_000)
    frame = pl.DataFrame({"y": y, "p": y + 1, "k": np.arange(len(y)) % 100})
    for _ in range(3):
        frame.regmetrics.evaluate("y", "p", metrics=CORE_METRICS, by="k")
    assert decisions == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "disable_jit",
    [
        "sys.modules['llvmlite'] = None",
        "from llvmlite import binding; binding.check_jit_execution = Mock(side_effect=OSError)",
    ],
    ids=["llvmlite_missing", "execution_forbidden"],
)
def test_auto_engine_uses_numpy_if_jit_is_unavailable(disable_jit):
    assert_runs_cleanly(f"""
        import sys, polars as pl, pytest, frame_metrics
        from unittest.mock import Mock

        {disable_jit}
        k = pl.int_range(4_000_000, eager=True) % 2
        frame = pl.DataFrame({{"y": 0, "p": k, "k": pl.Series(["a", "b"]).gather(k)}})
        assert frame.regmetrics.mae("y", "p", by="k")["mae"].to_list() == [0, 1]
        assert frame.lazy().regmetrics.mae("y", "p", by="k").collect()["mae"].to_list() == [0, 1]
        assert "frame_metrics.engines.array.jit" not in sys.modules
        with pytest.raises(ImportError, match="llvmlite"):
            frame.regmetrics.mae("y", "p", engine="compiled")
    """)
