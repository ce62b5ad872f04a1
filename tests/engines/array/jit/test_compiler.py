"""Kernel arguments, the code cache, the lifetime of machine code, and portability of the IR."""

import os
import re
import signal
import sys
import weakref
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from llvmlite import binding

from frame_metrics.engines.array.jit import compiler
from frame_metrics.engines.array.jit.compiler import JitKernel, Static
from tests.catalogue import ALL_METRICS, create_sample_frame
from tests.engines.subprocesses import assert_runs_cleanly, run_python


def replace_code_cache(monkeypatch, maxsize):
    empty_cache = lru_cache(maxsize)(compiler.compile_kernel.__wrapped__)
    monkeypatch.setattr(compiler, "compile_kernel", empty_cache)


@pytest.fixture
def ir_directory(monkeypatch, tmp_path):
    """Receives the IR of every kernel that the test calls."""
    replace_code_cache(monkeypatch, maxsize=None)
    monkeypatch.setenv("FRAME_METRICS_DUMP_IR", str(tmp_path / "ir"))
    return tmp_path / "ir"


class Operands(NamedTuple):
    records: object
    integers: list
    absent: None


@JitKernel
def add_operands(builder, field, operands):
    assert operands.absent is None
    array, scalar = operands.integers
    builder.emit_return(
        operands.records[1, field] + (operands.records + 1)[field] + array[0] + scalar
    )


def test_jit_kernel_passes_named_fields_and_static_values():
    records = np.array([(1, 2), (300, 4000)], [("a", np.int64), ("b", np.int64)])
    operands = Operands(records, [np.array([-5], np.int8), 20], None)
    assert add_operands(Static("a"), operands) == 615
    assert add_operands(Static("b"), operands) == 8015


@pytest.mark.parametrize(
    "array", [np.zeros(4)[::2], np.zeros(2, ">f8")], ids=["strided", "swapped"]
)
def test_jit_kernel_rejects_array_that_it_would_misread(array):
    with pytest.raises(ValueError, match="contiguous native-endian"):
        add_operands(array)


def test_jit_kernel_rejects_unwrapped_constant():
    with pytest.raises(TypeError, match="Static"):
        add_operands("a")


def test_scan_kernel_is_independent_of_column_names_and_options(ir_directory):
    for actual, tolerance, expected in (("y", 0.05, 0), ("import os", 0.7, 1)):
        accessor = pl.DataFrame({actual: [2.0], "p": [3.0]}).regmetrics
        assert accessor.within(actual, "p", tolerance=tolerance, engine="compiled") == expected
    assert compiler.compile_kernel.cache_info().misses == 1
    [path] = ir_directory.iterdir()
    assert path.match("scan_rows-*.ll")


def test_compile_kernel_frees_machine_code_on_eviction(monkeypatch):
    replace_code_cache(monkeypatch, maxsize=2)
    engine_references = []
    create_engine = binding.create_mcjit_compiler

    def create_tracked_engine(*args):
        engine = create_engine(*args)
        engine_references.append(weakref.ref(engine))
        return engine

    monkeypatch.setattr(binding, "create_mcjit_compiler", create_tracked_engine)
    for metric in ("mae", "mse", "mape", "bias"):
        create_sample_frame(0).regmetrics.evaluate("y", "p", metrics=metric, engine="compiled")
    assert [reference() is None for reference in engine_references] == [True, True, False, False]


# Starts a thread that stays inside a kernel until `flags[1]` is set.
START_BLOCKED_KERNEL = """
        import threading, time, numpy as np
        from frame_metrics.engines.array.jit import compiler

        @compiler.JitKernel
        def wait_until_released(builder, flags):
            flags[0] = 1
            with builder.while_true() as break_if:
                builder.emit("fence seq_cst")  # Makes the loop reload the flag.
                break_if(flags[1] > 0)

        flags = np.zeros(2, np.int64)
        thread = threading.Thread(target=wait_until_released, args=[flags], daemon=True)
        thread.start()
        while not flags[0]:
            time.sleep(0.001)
"""


@pytest.mark.slow
def test_jit_kernel_survives_eviction_and_frees_code_under_lock():
    assert_runs_cleanly(f"""{START_BLOCKED_KERNEL}
        lock_states = []
        compiler.MachineCode.__del__ = lambda _: lock_states.append(
            compiler.compiler_lock._is_owned()
        )
        compiler.compile_kernel.cache_clear()
        time.sleep(0.05)
        assert lock_states == []
        flags[1] = 1
        thread.join()
        assert lock_states == [True]
    """)


@pytest.mark.slow
def test_jit_kernel_may_run_in_daemon_thread_during_shutdown():
    assert_runs_cleanly(START_BLOCKED_KERNEL)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_jit_kernel_compiles_in_child_forked_while_another_thread_compiles():
    assert_runs_cleanly("""
        import os, signal, threading, time, warnings
        from frame_metrics.engines.array.jit import compiler

        warnings.simplefilter("ignore", DeprecationWarning)
        # Without a cache, every call also compiles and frees its machine code.
        compiler.compile_kernel = compiler.compile_kernel.__wrapped__

        @compiler.JitKernel
        def increment(builder, value):
            builder.emit_return(value + 1)

        stop = threading.Event()

        def compile_repeatedly():
            while not stop.wait(0.0001):
                increment(0)

        thread = threading.Thread(target=compile_repeatedly)
        thread.start()
        try:
            for _ in range(20):
                time.sleep(0.002)
                if (pid := os.fork()) == 0:
                    signal.alarm(30)  # Ends the child if it deadlocks.
                    os._exit(increment(1) != 2)
                assert os.waitpid(pid, 0)[1] == 0
        finally:
            stop.set()
    """)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="requires mprotect")
@pytest.mark.parametrize(("guarded_side", "index"), [("start", -1), ("end", 3)])
def test_guard_kernel_calls_detects_out_of_bounds_read(guarded_side, index):
    process = run_python(f"""
        import resource, numpy as np
        from frame_metrics.engines.array.jit.compiler import JitKernel
        from tests.engines.array.jit.guard_pages import guard_kernel_calls

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        load = JitKernel(lambda builder, values, index: builder.emit_return(values[index]))
        call = guard_kernel_calls(JitKernel.__call__, {guarded_side!r})
        print([call(load, np.arange(3, dtype=np.int8), index) for index in range(3)], flush=True)
        call(load, np.arange(3, dtype=np.int8), {index})
    """)
    assert process.stdout.strip() == "[0, 1, 2]"
    assert -process.returncode in (signal.SIGSEGV, signal.SIGBUS)


def call_every_kernel():
    frame = create_sample_frame(0, missing_fraction=0.1).sort("t")
    frame = frame.with_columns(text=pl.col("k").cast(pl.String))
    names = ["a20", "kge", "iic", "max_error", "mda", "medae"]
    names += ["msle", "pseudo_huber", "periods_in_stock", "mase"]
    options = {"metrics": {name: ALL_METRICS[name] for name in names}, "engine": "compiled"}
    for data in (frame, frame.to_pandas(use_pyarrow_extension_array=True)):
        for by in (None, "text", data["k"] * 10**12):
            data.regmetrics.evaluate("y", "p", by=by, order_by="t", **options)
    frame.regmetrics.evaluate("y", "p", by="k", **options)
    table = frame.to_pandas()
    for window in (table.rolling(7), table.expanding(), table.groupby("k").rolling(7)):
        window.regmetrics.evaluate("y", "p", metrics=["r2", "medae"], engine="compiled")
    with_long_keys = frame.with_columns(text="a rather long " + pl.col("text"))
    with_long_keys.regmetrics.mae("y", "p", by="text", engine="compiled")
    with_samples = frame.drop_nulls("p").with_columns(samples=pl.concat_arr("lo", "p", "hi"))
    with_samples.regmetrics.sample_crps("y", "samples", engine="compiled")


@pytest.mark.slow
def test_every_kernel_compiles_for_other_targets_without_library_calls(ir_directory):
    call_every_kernel()
    ir_paths = list(ir_directory.iterdir())
    source = "".join(
        path.read_text("utf-8") for path in Path(compiler.__file__).parent.glob("*.py")
    )
    kernel_names = set(re.findall(r"@JitKernel\ndef _?(\w+)", source))
    assert {path.name.split("-")[0] for path in ir_paths} == kernel_names

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for triple, cpu_name in (
        ("arm64-apple-macosx11.0", "apple-m1"),
        ("aarch64-unknown-linux-gnu", "generic"),
        ("x86_64-pc-windows-msvc", "x86-64"),
    ):
        target_machine = binding.Target.from_triple(triple).create_target_machine(cpu_name, opt=1)
        for path in ir_paths:
            module = compiler.build_module(path.read_text("utf-8"), target_machine)
            module.verify()
            assembly = target_machine.emit_assembly(module)
            assert re.search(r"\bretq?\b", assembly)
            assert not re.search(r"^\s+(callq?|blr?)\s", assembly, re.MULTILINE), path.name
