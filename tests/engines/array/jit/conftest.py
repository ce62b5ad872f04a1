import sys

import pytest

from tests.engines.array.jit.guard_pages import guard_kernel_calls

compiler = pytest.importorskip("frame_metrics.engines.array.jit.compiler")


@pytest.fixture(params=[pytest.param("start", marks=pytest.mark.slow), "end"])
def guarded_side(request, monkeypatch):
    """Run every kernel on arrays that have a guard page on the returned side."""
    if sys.platform == "win32":
        pytest.skip("requires mprotect")
    guarded_call = guard_kernel_calls(compiler.JitKernel.__call__, request.param)
    monkeypatch.setattr(compiler.JitKernel, "__call__", guarded_call)
    return request.param
