"""Arrays next to inaccessible pages, so that an out-of-bounds access is a segmentation fault."""

import ctypes
import mmap
import threading

import numpy as np

lazy from frame_metrics.engines.array.jit.compiler import Static

_PROT_NONE = 0


def copy_to_guarded_memory(array, guarded_side):
    """Return a copy of `array` whose "start" or "end" touches a guard page."""
    page = mmap.PAGESIZE
    data_bytes = (array.nbytes + page - 1) // page * page
    memory = np.frombuffer(mmap.mmap(-1, page + data_bytes + page), np.uint8)
    mprotect = ctypes.CDLL(None).mprotect
    mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for offset in (0, page + data_bytes):
        assert mprotect(memory.ctypes.data + offset, page, _PROT_NONE) == 0
    start = page if guarded_side == "start" else page + data_bytes - array.nbytes
    guarded = np.ndarray(array.shape, array.dtype, memory, start)
    guarded[...] = array
    return guarded


def guard_kernel_calls(call_kernel, guarded_side):
    """Wrap `JitKernel.__call__`, so that a kernel runs on guarded copies of all its arrays."""
    lock = threading.Lock()  # Threads share output arrays, which are copied back as a whole.

    def replace_arrays(argument, copies):
        if isinstance(argument, np.ndarray):
            guarded = copy_to_guarded_memory(argument, guarded_side)
            copies.append((argument, guarded))
            return guarded
        if isinstance(argument, list):
            return [replace_arrays(item, copies) for item in argument]
        if isinstance(argument, tuple) and not isinstance(argument, Static):
            return type(argument)(*replace_arrays(list(argument), copies))
        return argument

    def call_with_guards(kernel, *arguments):
        with lock:
            copies = []
            result = call_kernel(kernel, *replace_arrays(list(arguments), copies))
            for original, guarded in copies:
                if original.tobytes() != guarded.tobytes():
                    original[...] = guarded
        return result

    return call_with_guards
