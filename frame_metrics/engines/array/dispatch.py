"""Select between NumPy and a JIT kernel, from the number of rows and terms processed.

A kernel is compiled once the NumPy work that it replaces, in the current call and in earlier calls
of this process, reaches the cost of compiling it (the break-even rule of the ski rental problem).
No clock is read, so the same sequence of calls always selects the same implementations.

Costs are in work units. One unit is about 1 ns on the machine described in docs/performance.md.
"""

import os
import sys
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, lru_cache

lazy from llvmlite import binding

from frame_metrics.planning.aggregation import Engine

LLVM_LOAD_COST = 15_000_000
KERNEL_COMPILE_COST = 8_000_000
# With engine="auto", inputs up to this size always use NumPy, whatever calls preceded them.
MAX_SMALL_INPUT_ROWS = 10_000
MAX_TRACKED_KERNELS = 128
# `cost_per_row` is a lower bound, so that a single call never compiles at a loss. Completed calls
# count at this multiple of the bound, which is closer to their typical cost.
_TYPICAL_COST_RATIO = 2

# Held during every call into LLVM, so that a forked child never inherits LLVM in mid-operation.
compiler_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock.release,
    )


@dataclass
class KernelUsage:
    """The work that NumPy has done instead of one kernel, and whether the kernel has taken over."""

    numpy_cost: float = 0
    is_selected: bool = False


@lru_cache(maxsize=MAX_TRACKED_KERNELS)
def get_kernel_usage(kernel: Hashable) -> KernelUsage:
    """Return the mutable usage record of `kernel`, which is empty at the first call."""
    return KernelUsage()


@cache
def can_compile() -> bool:
    """Load LLVM, and return whether this process can execute generated code."""
    try:
        with compiler_lock:
            binding.check_jit_execution()
    except ImportError, OSError:
        return False
    return sys.byteorder == "little"  # The hash table packs strings into little-endian words.


def should_compile(
    kernel: Hashable, engine: Engine, *, row_count: int, cost_per_row: float, kernel_size: float = 1
) -> bool:
    """Return whether this call should use the JIT kernel, and record its cost if it should not.

    Args:
        kernel: Identifies the generated code. Calls with equal values share one compilation.
        engine: "numpy" and "compiled" force the result.
        row_count: The number of rows that the call processes.
        cost_per_row: A lower bound for the cost of the NumPy implementation, in work units.
        kernel_size: The cost of compiling, as a multiple of `KERNEL_COMPILE_COST`.
    """
    if engine != "auto":
        return engine == "compiled"
    if row_count <= MAX_SMALL_INPUT_ROWS:
        return False
    usage = get_kernel_usage(kernel)
    if usage.is_selected:
        return True
    call_cost = row_count * cost_per_row
    is_llvm_loaded = can_compile.cache_info().currsize > 0
    compile_cost = kernel_size * KERNEL_COMPILE_COST + (0 if is_llvm_loaded else LLVM_LOAD_COST)
    if usage.numpy_cost + call_cost >= compile_cost and can_compile():
        usage.is_selected = True
        return True
    usage.numpy_cost += _TYPICAL_COST_RATIO * call_cost
    return False
