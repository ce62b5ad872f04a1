"""Compile a function that emits IR into machine code, specialized on the types of its arguments."""

import ctypes
import os
import zlib
from collections.abc import Callable, Hashable, Iterator
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding

from frame_metrics.engines.array.dispatch import compiler_lock
from frame_metrics.engines.array.jit.ir import FUNCTION_NAME, IRBuilder, RecordPointer, Value

MAX_CACHED_KERNELS = 256

# A CFUNCTYPE releases the GIL during the call. That is safe here, because a kernel calls nothing.
_KERNEL_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_INTEGER_TYPES = int | np.integer

type _Emitter = Callable[..., None]


class Static(NamedTuple):
    """Marks a kernel argument as a compile-time constant. Each distinct value has its own code."""

    value: Hashable


class JitKernel:
    """Turns `emit(builder, *parameters)` into a kernel that is called as `kernel(*arguments)`.

    | Argument             | Parameter of `emit`                         |
    |----------------------|---------------------------------------------|
    | contiguous array     | `Pointer`, or `RecordPointer` if structured |
    | integer or boolean   | `Value`                                     |
    | list or `NamedTuple` | The same type, with converted elements      |
    | `Static(value)`      | `value`                                     |
    | None                 | None                                        |

    `emit` runs once for each combination of dtypes, static values and None. A call returns the
    value passed to `IRBuilder.emit_return`, or 0.

    The call keeps its array arguments alive. The caller must keep alive any memory whose address is
    stored inside an array.
    """

    def __init__(self, emit: _Emitter) -> None:
        self._emit = emit

    def __call__(self, *arguments: object) -> int:
        words: list[int] = []
        signature = _flatten_argument(list(arguments), words)
        with compiler_lock:
            code = compile_kernel(self._emit, signature)
        try:
            # `code` keeps the machine code mapped, even if another thread evicts it from the cache.
            return int(code.function((ctypes.c_int64 * len(words))(*words)))
        finally:
            with compiler_lock:  # Dropping the last reference calls into LLVM.
                del code


def _flatten_argument(argument: object, words: list[int]) -> Hashable:
    """Append the run-time part of `argument` to `words`, and return its compile-time signature."""
    if argument is None:
        return None
    if isinstance(argument, np.ndarray):
        if not (argument.flags.c_contiguous and argument.dtype.isnative):
            raise ValueError(
                "a kernel requires contiguous native-endian arrays, "
                f"got strides={argument.strides} and dtype={argument.dtype}"
            )
        words.append(argument.ctypes.data)
        dtype: np.dtype[np.generic] = argument.dtype
        return dtype
    if isinstance(argument, _INTEGER_TYPES):
        words.append(int(argument))
        return int
    if isinstance(argument, Static):
        return Static, argument.value
    if isinstance(argument, (list, tuple)):
        return type(argument), tuple([_flatten_argument(item, words) for item in argument])
    raise TypeError(f"unsupported kernel argument {argument!r}; wrap a constant in Static")


def _build_parameter(signature: Any, words: Iterator[Value]) -> Any:
    """Invert `_flatten_argument`, with IR values in place of the run-time parts."""
    if signature is None:
        return None
    if signature is int:
        return next(words)
    if isinstance(signature, np.dtype):
        if signature.names is None:
            return next(words).to_pointer(signature)
        return RecordPointer(next(words).to_pointer(np.int64), signature)
    container_type, contents = signature
    if container_type is Static:
        return contents
    items = [_build_parameter(item, words) for item in contents]
    return items if container_type is list else container_type(*items)


def generate_ir(emit: _Emitter, signature: Hashable) -> str:
    """Return the IR of one specialization of a kernel. It does not depend on the target CPU."""
    builder = IRBuilder()
    words = (builder.arguments[index] for index in count())
    emit(builder, *_build_parameter(signature, words))
    return str(builder)


def build_module(ir: str, target_machine: binding.TargetMachine) -> binding.ModuleRef:
    """Parse and optimize `ir`. Kernels are vectorized explicitly, so the SROA pass suffices."""
    module = binding.parse_assembly(ir, binding.create_context())
    module.triple = target_machine.triple
    module.data_layout = str(target_machine.target_data)
    pass_manager = binding.create_new_module_pass_manager()
    pass_manager.add_sroa_pass()
    pass_builder = binding.create_pass_builder(target_machine, binding.PipelineTuningOptions())
    pass_manager.run(module, pass_builder)
    return module


class MachineCode:
    """A compiled kernel. `function` is valid only as long as this object is alive."""

    def __init__(self, ir: str) -> None:
        target_machine = _get_host_machine()
        with build_module(ir, target_machine) as module:
            object_file = binding.ObjectFileRef.from_data(target_machine.emit_object(module))
        # An engine that only loads an object file needs a tenth of the memory of one that compiles.
        # It takes ownership of its target machine, and must be created with a module.
        empty_module = binding.parse_assembly("")
        self._engine = binding.create_mcjit_compiler(
            empty_module, _get_host_target().create_target_machine(jit=True)
        )
        self._engine.remove_module(empty_module)
        self._engine.add_object_file(object_file)
        self._engine.finalize_object()
        self.function = _KERNEL_PROTOTYPE(self._engine.get_function_address(FUNCTION_NAME))


@cache
def _get_host_target() -> binding.Target:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple())


@cache
def _get_host_machine() -> binding.TargetMachine:
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # On some systems LLVM can only infer the features from the CPU name.
        features = ""
    cpu_name = binding.get_host_cpu_name()
    return _get_host_target().create_target_machine(cpu_name, features, opt=1, jit=True)


@lru_cache(maxsize=MAX_CACHED_KERNELS)
def compile_kernel(emit: _Emitter, signature: Hashable) -> MachineCode:
    """Return the cached machine code of a specialization. The caller must hold `compiler_lock`."""
    ir = generate_ir(emit, signature)
    if dump_directory := os.environ.get("FRAME_METRICS_DUMP_IR"):
        _dump_ir(ir, emit.__name__.lstrip("_"), Path(dump_directory))
    return MachineCode(ir)


def _dump_ir(ir: str, kernel_name: str, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    checksum = zlib.crc32(ir.encode())
    (directory / f"{kernel_name}-{checksum:08x}.ll").write_text(ir, encoding="utf-8")
