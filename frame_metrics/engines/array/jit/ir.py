"""Build LLVM IR with Python operators and `with` blocks.

Operations on these objects compute nothing: they append instructions to an `IRBuilder`. A `Value`
is a 64-bit integer, a 64-bit float, a boolean, or a vector of one of these. Narrower numbers are
widened when they are loaded.

The IR is written as text because `llvmlite.ir` takes several times as long, and allocates enough
objects to trigger the garbage collector.
"""

import struct
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count

import numpy as np
from numpy.typing import DTypeLike

INT64 = "i64"
FLOAT64 = "double"
BOOL = "i1"
FUNCTION_NAME = "kernel"

_WORD_BYTES = 8
_UNLIKELY_BRANCH_METADATA = ', !prof !{!"branch_weights", i32 1, i32 999}'

type Operand = Value | float


def _format_type(element_type: str, lane_count: int) -> str:
    return element_type if lane_count == 1 else f"<{lane_count} x {element_type}>"


def _define_operator(
    integer_opcode: str, float_opcode: str = "", result_type: str = ""
) -> Callable[[Value, Operand], Value]:
    def emit_operator(left: Value, right: Operand) -> Value:
        opcode = float_opcode if left.element_type == FLOAT64 else integer_opcode
        return left.emit_result(f"{opcode} {left}, {left.coerce(right).name}", result_type)

    return emit_operator


class Value:
    """An immutable scalar or vector in the generated code.

    Integer comparisons are signed, and `>>` is a logical shift. Comparisons with NaN are false.
    `==` is not overloaded; use `equals`.
    """

    def __init__(
        self, builder: IRBuilder, name: str, element_type: str, lane_count: int = 1
    ) -> None:
        self.builder = builder
        self._name = name
        self.element_type = element_type
        self.lane_count = lane_count
        self.ir_type = _format_type(element_type, lane_count)

    __add__ = _define_operator("add", "fadd")
    __sub__ = _define_operator("sub", "fsub")
    __mul__ = _define_operator("mul", "fmul")
    __truediv__ = _define_operator("sdiv", "fdiv")
    __and__ = _define_operator("and")
    __or__ = _define_operator("or")
    __xor__ = _define_operator("xor")
    __lshift__ = _define_operator("shl")
    __rshift__ = _define_operator("lshr")
    __lt__ = _define_operator("icmp slt", "fcmp olt", BOOL)
    __le__ = _define_operator("icmp sle", "fcmp ole", BOOL)
    __gt__ = _define_operator("icmp sgt", "fcmp ogt", BOOL)
    __ge__ = _define_operator("icmp sge", "fcmp oge", BOOL)
    equals = _define_operator("icmp eq", "fcmp oeq", BOOL)

    @property
    def name(self) -> str:
        """The register name or the literal of this value."""
        return self._name

    def __str__(self) -> str:
        return f"{self.ir_type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError(
            "an IR value has no truth value while code is generated; "
            "use IRBuilder.if_then or Value.select"
        )

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self._call_intrinsic("fabs")

    def sqrt(self) -> Value:
        return self._call_intrinsic("sqrt")

    def count_leading_zeros(self) -> Value:
        return self._count_zeros("ctlz")

    def count_trailing_zeros(self) -> Value:
        return self._count_zeros("cttz")

    def is_not_nan(self) -> Value:
        return self.equals(self)

    def emit_result(self, instruction: str, element_type: str = "", lane_count: int = 0) -> Value:
        """Emit `instruction` and return its result, whose type defaults to that of this value."""
        return Value(
            self.builder,
            self.builder.emit_assignment(instruction),
            element_type or self.element_type,
            lane_count or self.lane_count,
        )

    def convert(self, opcode: str, element_type: str) -> Value:
        """Convert to `element_type` with the cast instruction `opcode`, if the type differs."""
        if element_type == self.element_type:
            return self
        result_type = _format_type(element_type, self.lane_count)
        return self.emit_result(f"{opcode} {self} to {result_type}", element_type)

    def coerce(self, operand: Operand) -> Value:
        """Convert a Python number to a constant of this value's type. A `Value` is unchanged."""
        return self.builder.to_value(operand, self.lane_count, self.element_type)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Return `if_true` where this boolean is true, or else `if_false`, without a branch."""
        if isinstance(if_false, Value):
            true_value = if_false.coerce(if_true)
        else:
            true_value = self.builder.to_value(if_true, self.lane_count)
        return true_value.emit_result(f"select {self}, {true_value}, {true_value.coerce(if_false)}")

    def minimum(self, other: Operand) -> Value:
        """Return the smaller value, or this value if either is NaN."""
        return (self > other).select(other, self)

    def maximum(self, other: Operand) -> Value:
        """Return the larger value, or this value if either is NaN."""
        return (self < other).select(other, self)

    def multiply_and_fold(self, other: Value) -> Value:
        """Return the XOR of the high and low words of the unsigned 128-bit product."""
        product = self.convert("zext", "i128") * other.convert("zext", "i128")
        return (product ^ (product >> 64)).convert("trunc", INT64)

    def splat(self, lane_count: int) -> Value:
        """Return a vector with this scalar in every lane."""
        vector_type = _format_type(self.element_type, lane_count)
        vector = self.emit_result(
            f"insertelement {vector_type} poison, {self}, i32 0", lane_count=lane_count
        )
        return vector.shuffle(vector, [0] * lane_count)

    def extract_lane(self, index: int) -> Value:
        return self.emit_result(f"extractelement {self}, i32 {index}", lane_count=1)

    def with_lane(self, index: int, scalar: Value) -> Value:
        return self.emit_result(f"insertelement {self}, {scalar}, i32 {index}")

    def shuffle(self, other: Value, indices: Sequence[int]) -> Value:
        """Return the lanes at `indices` of the concatenation of this vector and `other`."""
        mask = self.builder.make_vector(indices, "i32")
        return self.emit_result(f"shufflevector {self}, {other}, {mask}", lane_count=len(indices))

    def any(self) -> Value:
        """Return whether any lane of this boolean vector is true."""
        integer_type = f"i{self.lane_count}"
        bits = self.emit_result(f"bitcast {self} to {integer_type}", integer_type, lane_count=1)
        return ~bits.equals(0)

    def to_pointer(self, dtype: DTypeLike) -> Pointer:
        """Interpret this integer as the address of an array of `dtype`."""
        return Pointer(self.convert("inttoptr", "ptr"), dtype)

    def _count_zeros(self, name: str) -> Value:
        """Call a bit-counting intrinsic on a scalar integer. The result for 0 is 64."""
        function = f"{INT64} @llvm.{name}.{INT64}"
        self.builder.declare_function(f"{function}({INT64}, {BOOL})")
        return self.emit_result(f"call {function}({self}, {BOOL} false)")

    def _call_intrinsic(self, name: str) -> Value:
        function = f"{self.ir_type} @llvm.{name}.v{self.lane_count}f64"
        self.builder.declare_function(f"{function}({self.ir_type})")
        return self.emit_result(f"call {function}({self})")


class Variable(Value):
    """A mutable local variable. Every use as a `Value` reads its contents at that point."""

    def __init__(self, initial: Value) -> None:
        stack_slot = initial.builder.allocate_stack_slot(initial.ir_type)
        super().__init__(initial.builder, stack_slot, initial.element_type, initial.lane_count)
        self.store(initial)

    @property
    def name(self) -> str:
        return self.builder.emit_assignment(f"load {self.ir_type}, ptr {self._name}")

    def load(self) -> Value:
        """Return the current contents, as a value that later stores do not change."""
        return Value(self.builder, self.name, self.element_type, self.lane_count)

    def store(self, value: Operand) -> None:
        self.builder.emit(f"store {self.coerce(value)}, ptr {self._name}")


class Pointer:
    """The address of an array of one NumPy dtype. Indices count elements and are not checked."""

    def __init__(self, address: Value, dtype: DTypeLike) -> None:
        self._address = address
        self._builder = address.builder
        self._dtype = np.dtype(dtype)
        bit_count = 8 * self._dtype.itemsize
        if self._dtype.kind == "f":
            self._element_type = {32: "float", 64: FLOAT64}[bit_count]
        else:
            self._element_type = f"i{bit_count}"

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(self._compute_address(offset), self._dtype)

    def __getitem__(self, index: Operand) -> Value:
        """Load one element, widened to 64 bits."""
        if self._dtype.kind == "f":
            return self.load_floats(index, 1)
        opcode = "sext" if self._dtype.kind == "i" else "zext"
        return self._load(index, 1).convert(opcode, INT64)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        """Store a scalar, or the lanes of a vector from `index` on. Integers are truncated."""
        value = self._builder.to_value(value, element_type=self._element_type)
        value = value.convert("trunc", self._element_type)
        self._builder.emit(f"store {value}, {self._compute_address(index)}, align 1")

    def load_floats(self, index: Operand, lane_count: int) -> Value:
        """Load `lane_count` elements from `index` on, converted to float64."""
        opcode = {"f": "fpext", "i": "sitofp"}.get(self._dtype.kind, "uitofp")
        return self._load(index, lane_count).convert(opcode, FLOAT64)

    def load_mask(self, index: Operand, lane_count: int) -> Value:
        """Load `lane_count` NumPy booleans from `index` on."""
        return self._load(index, lane_count) > 0

    def reinterpret(self, dtype: DTypeLike) -> Pointer:
        """Return the same address as a pointer to `dtype`."""
        return Pointer(self._address, dtype)

    def prefetch(self, index: Operand) -> None:
        """Request the element at `index` into cache. This never faults, even out of bounds."""
        self._builder.declare_function("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        address = self._compute_address(index)
        # The arguments mean: for reading, into all cache levels, into the data cache.
        self._builder.emit(f"call void @llvm.prefetch.p0({address}, i32 0, i32 3, i32 1)")

    def _compute_address(self, index: Operand) -> Value:
        offset = self._builder.to_value(index)
        return self._address.emit_result(
            f"getelementptr {self._element_type}, {self._address}, {offset}"
        )

    def _load(self, index: Operand, lane_count: int) -> Value:
        loaded_type = _format_type(self._element_type, lane_count)
        instruction = f"load {loaded_type}, {self._compute_address(index)}, align 1"
        return self._address.emit_result(instruction, self._element_type, lane_count)


class RecordPointer:
    """The address of an array of a NumPy structured dtype whose fields are all int64.

    `pointer["field"]` accesses a field of the first record, and `pointer[index, "field"]` a field
    of the record at `index`. `pointer + index` points to the record at `index`.
    """

    def __init__(self, words: Pointer, dtype: np.dtype[np.void]) -> None:
        self._words = words
        self._dtype = dtype
        self._words_per_record = dtype.itemsize // _WORD_BYTES

    def __add__(self, index: Operand) -> RecordPointer:
        return RecordPointer(self._words + index * self._words_per_record, self._dtype)

    def __getitem__(self, key: str | tuple[Operand, str]) -> Value:
        return self._words[self._compute_word_index(key)]

    def __setitem__(self, key: str | tuple[Operand, str], value: Operand) -> None:
        self._words[self._compute_word_index(key)] = value

    def prefetch(self, index: Operand) -> None:
        self._words.prefetch(index * self._words_per_record)

    def _compute_word_index(self, key: str | tuple[Operand, str]) -> Operand:
        index, field = (0, key) if isinstance(key, str) else key
        assert self._dtype.names is not None
        return index * self._words_per_record + self._dtype.names.index(field)


class IRBuilder:
    """Collects the IR of `i64 kernel(ptr arguments)`, where `arguments` is an array of int64."""

    def __init__(self) -> None:
        self._unused_names = (f"%v{number}" for number in count())
        self._declarations: dict[str, None] = {}  # An ordered set.
        self._stack_allocations: list[str] = []
        self._instructions: list[str] = []
        self.arguments = Pointer(Value(self, "%arguments", "ptr"), np.int64)

    def __str__(self) -> str:
        lines = [
            *self._declarations,
            f"define i64 @{FUNCTION_NAME}(ptr %arguments) nounwind {{",
            *self._stack_allocations,
            *self._instructions,
            "ret i64 0",
            "}",
        ]
        return "\n".join(lines)

    def emit(self, instruction: str) -> None:
        self._instructions.append(instruction)

    def emit_assignment(self, instruction: str) -> str:
        """Emit `instruction` and return the name of the register that receives its result."""
        name = next(self._unused_names)
        self._instructions.append(f"{name} = {instruction}")
        return name

    def emit_return(self, result: Value) -> None:
        self.emit(f"ret {result}")

    def allocate_stack_slot(self, ir_type: str) -> str:
        """Return the name of a new stack slot, which the SROA pass promotes to a register."""
        name = next(self._unused_names)
        self._stack_allocations.append(f"{name} = alloca {ir_type}")
        return name

    def declare_function(self, prototype: str) -> None:
        self._declarations[f"declare {prototype}"] = None

    def to_value(self, operand: Operand, lane_count: int = 1, element_type: str = "") -> Value:
        """Convert a Python number to a constant. A `Value` is returned unchanged."""
        if isinstance(operand, Value):
            return operand
        element_type = element_type or (FLOAT64 if isinstance(operand, float) else INT64)
        if element_type == FLOAT64:
            literal = f"0x{struct.pack('>d', operand).hex()}"
        else:
            literal = str(operand)
        if lane_count > 1:
            literal = f"splat ({element_type} {literal})"
        return Value(self, literal, element_type, lane_count)

    def make_vector(self, integers: Sequence[int], element_type: str = INT64) -> Value:
        elements = ", ".join(f"{element_type} {integer}" for integer in integers)
        return Value(self, f"<{elements}>", element_type, len(integers))

    def make_variable(self, initial: Operand) -> Variable:
        return Variable(self.to_value(initial))

    @contextmanager
    def if_then(self, condition: Value, *, unlikely: bool = False) -> Generator[None]:
        """Generate `if condition:` around the body of the `with` statement."""
        body_label = next(self._unused_names)
        end_label = next(self._unused_names)
        metadata = _UNLIKELY_BRANCH_METADATA if unlikely else ""
        self.emit(f"br {condition}, label {body_label}, label {end_label}{metadata}")
        with self._emit_block(body_label, successor=end_label):
            yield
        self._emit_label(end_label)

    @contextmanager
    def if_else(self, condition: Value) -> Generator[list[AbstractContextManager[None]]]:
        """Yield context managers for the true and the false branch. Both must be entered."""
        true_label = next(self._unused_names)
        false_label = next(self._unused_names)
        end_label = next(self._unused_names)
        self.emit(f"br {condition}, label {true_label}, label {false_label}")
        yield [
            self._emit_block(true_label, successor=end_label),
            self._emit_block(false_label, successor=end_label),
        ]
        self._emit_label(end_label)

    @contextmanager
    def while_true(self) -> Generator[Callable[[Value], None]]:
        """Generate `while True:`, and yield a function that generates `if condition: break`."""
        start_label = next(self._unused_names)
        end_label = next(self._unused_names)

        def break_if(condition: Value) -> None:
            continue_label = next(self._unused_names)
            self.emit(f"br {condition}, label {end_label}, label {continue_label}")
            self._emit_label(continue_label)

        self.emit(f"br label {start_label}")
        with self._emit_block(start_label, successor=start_label):
            yield break_if
        self._emit_label(end_label)

    @contextmanager
    def for_range(self, start: Operand, stop: Operand, step: int = 1) -> Generator[Value]:
        """Generate `for index in range(start, stop, step):` with `step > 0`, and yield `index`."""
        counter = self.make_variable(start)
        with self.if_then(counter < stop), self.while_true() as break_if:
            index = counter.load()
            yield index
            counter.store(index + step)
            break_if(counter >= stop)

    def _emit_label(self, label: str) -> None:
        self.emit(f"{label.removeprefix('%')}:")

    @contextmanager
    def _emit_block(self, label: str, successor: str) -> Generator[None]:
        self._emit_label(label)
        yield
        self.emit(f"br label {successor}")
