"""A thin layer over llvmlite for writing vector loops that compile in milliseconds."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from torch import Tensor

INT, FLOAT = ir.IntType(64), ir.FloatType()
CACHE_LINE_FLOATS = 16
_UINT16 = ir.IntType(16)


def get_cpu_features() -> str:
    """Return the host CPU's features in LLVM's format, such as "+avx2,-avx512f", or "" if they are unknown."""
    try:
        from llvmlite import binding

        return binding.get_host_cpu_features().flatten()
    except RuntimeError, OSError, ImportError:  # LLVM may not load, and cannot list them on every platform
        return ""


def get_cpu_name() -> str:
    """Return the host CPU's name in LLVM, such as "znver4", or "" if LLVM does not load."""
    try:
        from llvmlite import binding

        return binding.get_host_cpu_name()
    except OSError, ImportError:
        return ""


@dataclass(frozen=True)
class Value:
    """An integer, a pointer to float32 or a float32 vector. Operators emit instructions."""

    builder: Any
    raw: Any

    def _emit(self, integer: str, vector: str, other: Value | float) -> Value:
        if isinstance(self.raw.type, ir.VectorType):
            operand = other.raw if isinstance(other, Value) else self.splat(other).raw
            return Value(self.builder, getattr(self.builder, vector)(self.raw, operand, flags=["contract"]))
        operand = other.raw if isinstance(other, Value) else INT(other)
        if self.raw.type == INT:
            return Value(self.builder, getattr(self.builder, integer)(self.raw, operand))
        return Value(self.builder, self.builder.gep(self.raw, [operand]))

    def __add__(self, other: Value | float) -> Value:
        return self._emit("add", "fadd", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._emit("sub", "fsub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._emit("mul", "fmul", other)

    def __floordiv__(self, other: Value | float) -> Value:
        return self._emit("udiv", "fdiv", other)

    __truediv__ = __floordiv__

    def __and__(self, other: Value) -> Value:
        return Value(self.builder, self.builder.and_(self.raw, other.raw))

    def is_less_than(self, limit: Value | int) -> Value:
        """Return the condition 0 <= self < `limit`."""
        bound = limit.raw if isinstance(limit, Value) else INT(limit)
        return Value(self.builder, self.builder.icmp_unsigned("<", self.raw, bound))

    def is_nonzero(self) -> Value:
        return Value(self.builder, self.builder.icmp_unsigned("!=", self.raw, INT(0)))

    def select(self, if_true: Value, if_false: Value) -> Value:
        return Value(self.builder, self.builder.select(self.raw, if_true.raw, if_false.raw))

    def minimum(self, limit: int) -> Value:
        return self.is_less_than(limit).select(self, Value(self.builder, INT(limit)))

    @property
    def lanes(self) -> int:
        return self.raw.type.count

    def splat(self, number: float) -> Value:
        """Return a vector of this length with `number` in every lane."""
        return Value(self.builder, self.raw.type([float(number)] * self.lanes))

    def clamp(self, low: Value | float | None, high: Value | float | None) -> Value:
        """Return each lane clamped to the bounds that are not None. NaN propagates."""
        result = self.raw
        for comparison, bound in (("<", low), (">", high)):
            if bound is not None:
                limit = (bound if isinstance(bound, Value) else self.splat(bound)).raw
                result = self.builder.select(self.builder.fcmp_ordered(comparison, result, limit), limit, result)
        return Value(self.builder, result)

    def apply(self, intrinsic: str) -> Value:
        """Return the LLVM `intrinsic`, such as "sqrt", applied to each lane."""
        name, signature = f"llvm.{intrinsic}.v{self.lanes}f32", ir.FunctionType(self.raw.type, [self.raw.type])
        function = self.builder.module.declare_intrinsic(name, (), signature)
        return Value(self.builder, self.builder.call(function, [self.raw]))

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Return the lanes at the indices `lanes` of this vector followed by `other`, which has the same length."""
        indices = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        return Value(self.builder, self.builder.shuffle_vector(self.raw, (other or self).raw, indices))

    def concatenate(self, other: Value) -> Value:
        """Return this vector's lanes followed by those of `other`."""
        lane_count = max(self.lanes, other.lanes)
        first, second = (x.shuffle([lane % x.lanes for lane in range(lane_count)]) for x in (self, other))
        return first.shuffle([*range(self.lanes), *range(lane_count, lane_count + other.lanes)], second)

    def load(self, lanes: int) -> Value:
        pointer = self.builder.bitcast(self.raw, ir.VectorType(FLOAT, lanes).as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=4))

    def broadcast(self, lanes: int) -> Value:
        """Return a vector with the float at this address in every lane."""
        return self.load(1).shuffle([0] * lanes)

    def gather(self, lanes: int, stride: Value) -> Value:
        """Return a vector of the floats at this address, `stride` elements apart."""
        vector = ir.VectorType(FLOAT, lanes)(None)
        for lane in range(lanes):
            vector = self.builder.insert_element(vector, self.builder.load((self + stride * lane).raw), INT(lane))
        return Value(self.builder, vector)

    def store(self, vector: Value) -> None:
        self.builder.store(vector.raw, self.builder.bitcast(self.raw, vector.raw.type.as_pointer()), align=4)

    def store_result(self, vector: Value, bypass_cache: Value) -> None:
        """Store `vector`, non-temporally if the condition `bypass_cache` holds.

        The address must then be a multiple of `vector.lanes` floats from the start of a cache line.
        """
        builder, alignment = self.builder, 4 * math.gcd(vector.lanes, CACHE_LINE_FLOATS)
        with builder.if_else(bypass_cache.raw) as (if_true, if_false):
            with if_true:
                store = builder.store(vector.raw, builder.bitcast(self.raw, vector.raw.type.as_pointer()), alignment)
                store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
            with if_false:
                self.store(vector)

    def _get_uint16_address(self, index: Value, lanes: int) -> Any:
        address = self.builder.gep(self.builder.bitcast(self.raw, _UINT16.as_pointer()), [index.raw])
        return self.builder.bitcast(address, ir.VectorType(_UINT16, lanes).as_pointer())

    def load_uint16(self, index: Value, lanes: int) -> Value:
        """Return a float vector of the elements from `index` of the uint16 array at this address."""
        integers = self.builder.load(self._get_uint16_address(index, lanes), align=2)
        return Value(self.builder, self.builder.uitofp(integers, ir.VectorType(FLOAT, lanes)))

    def store_uint16(self, index: Value, vector: Value) -> None:
        """Store `vector`, which holds whole numbers in range, from `index` of the uint16 array at this address."""
        integers = self.builder.fptoui(vector.raw, ir.VectorType(_UINT16, vector.lanes))
        self.builder.store(integers, self._get_uint16_address(index, vector.lanes), align=2)

    def prefetch(self) -> None:
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [self.raw.type, int32, int32, int32])
        function = self.builder.module.declare_intrinsic("llvm.prefetch.p0", (), signature)
        self.builder.call(function, [self.raw, int32(0), int32(2), int32(1)])


class Kernel:
    """A function whose arguments are `pointer_count` float32 pointers, then `integer_count` integers."""

    def __init__(self, pointer_count: int, integer_count: int) -> None:
        self._c_types = [ctypes.c_void_p] * pointer_count + [ctypes.c_int64] * integer_count
        signature = ir.FunctionType(ir.VoidType(), [FLOAT.as_pointer()] * pointer_count + [INT] * integer_count)
        function = ir.Function(ir.Module(), signature, "kernel")
        self._builder = ir.IRBuilder(function.append_basic_block())
        arguments = [Value(self._builder, argument) for argument in function.args]
        self.pointers, self.integers = arguments[:pointer_count], arguments[pointer_count:]

    def make_zeros(self, lanes: int) -> Value:
        return Value(self._builder, ir.VectorType(FLOAT, lanes)(None))

    def make_condition(self, is_true: bool) -> Value:
        return Value(self._builder, ir.IntType(1)(is_true))

    def skip_if(self, condition: Value) -> AbstractContextManager[object]:
        """Return a context whose block runs only if `condition` is false."""
        return self._builder.if_then(self._builder.not_(condition.raw))

    @contextmanager
    def loop(self, stop: Value | int, step: int = 1, carried: list[Value] | None = None) -> Iterator[Value]:
        """Run the block for each of range(0, stop, step), at least once. It may reassign the items of `carried`."""
        builder, carried = self._builder, carried or []
        preheader, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        starts = [INT(0), *(value.raw for value in carried)]
        nodes = [builder.phi(start.type) for start in starts]
        index, *carried[:] = (Value(builder, node) for node in nodes)
        yield index
        ends: Sequence[Value] = [index + step, *carried]
        for node, start, end in zip(nodes, starts, ends, strict=True):
            node.add_incoming(start, preheader)
            node.add_incoming(end.raw, builder.block)
        exit_block = builder.append_basic_block()
        builder.cbranch(ends[0].is_less_than(stop).raw, body, exit_block)
        builder.position_at_end(exit_block)

    def compile(self) -> Callable[..., None]:
        """Return the function compiled for this CPU. It takes tensors for pointers, and releases the GIL."""
        from llvmlite import binding

        self._builder.fence("seq_cst")  # makes non-temporal stores visible to other threads
        self._builder.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(
            cpu=get_cpu_name(), features=get_cpu_features(), opt=2, jit=True
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(self._builder.module)), machine)
        engine.finalize_object()
        function: Any = ctypes.CFUNCTYPE(None, *self._c_types)(engine.get_function_address("kernel"))
        function.engine = engine  # owns the code
        return lambda *values: function(*(value.data_ptr() if isinstance(value, Tensor) else value for value in values))
