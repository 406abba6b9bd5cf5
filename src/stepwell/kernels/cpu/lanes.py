"""A SIMD register that behaves like a small tensor, and emits LLVM code for what is done to it.

Calling a rule or a storage format on `Lanes` turns its torch code into the body of a vector loop.
Left to Numba's own typing, the same code would widen its integers to 64 bits, lack fp16, and be
vectorised or not as LLVM saw fit. Nothing here allows reordering or fused multiply-adds, so a
kernel gives the same bits on every processor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from numba.core import cgutils

from stepwell.kernels.cpu import half

Operand: TypeAlias = "Lanes | float"

# 16-bit floats are only converted and stored, so they are held as their bits.
ELEMENTS: dict[torch.dtype, Any] = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.float16: ir.IntType(16),
    torch.bfloat16: ir.IntType(16),
    torch.int64: ir.IntType(64),
    torch.int32: ir.IntType(32),
    torch.int16: ir.IntType(16),
    torch.int8: ir.IntType(8),
    torch.uint8: ir.IntType(8),
    torch.bool: ir.IntType(1),
}


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    """Call one of LLVM's intrinsic functions."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def mangled(vector: Any) -> str:
    """A vector type as the names of intrinsics spell it."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


@dataclass(frozen=True, eq=False)
class Lanes:
    builder: Any
    value: Any
    dtype: torch.dtype

    @classmethod
    def splat(cls, builder: Any, scalar: Any, dtype: torch.dtype, width: int) -> Lanes:
        """`scalar` in every lane."""
        vector = ir.VectorType(ELEMENTS[dtype], width)(ir.Undefined)
        first = builder.insert_element(vector, scalar, ir.IntType(32)(0))
        lane_zero = ir.VectorType(ir.IntType(32), width)(None)
        return cls(builder, builder.shuffle_vector(first, vector, lane_zero), dtype)

    @property
    def width(self) -> int:
        return int(self.value.type.count)

    @property
    def _is_float(self) -> bool:
        return self.dtype.is_floating_point

    def __bool__(self) -> bool:
        raise TypeError("a kernel cannot branch on a tensor's values; use .where()")

    def __add__(self, other: Operand) -> Lanes:
        return self._binary(Builder.fadd if self._is_float else Builder.add, other)

    def __sub__(self, other: Operand) -> Lanes:
        return self._binary(Builder.fsub if self._is_float else Builder.sub, other)

    def __mul__(self, other: Operand) -> Lanes:
        return self._binary(Builder.fmul if self._is_float else Builder.mul, other)

    def __truediv__(self, other: Operand) -> Lanes:
        return self._binary(Builder.fdiv, other)

    def __and__(self, other: Operand) -> Lanes:
        return self._binary(Builder.and_, other)

    def __or__(self, other: Operand) -> Lanes:
        return self._binary(Builder.or_, other)

    def __xor__(self, other: Operand) -> Lanes:
        return self._binary(Builder.xor, other)

    def __lshift__(self, other: Operand) -> Lanes:
        return self._binary(Builder.shl, other)

    def __rshift__(self, other: Operand) -> Lanes:
        return self._binary(Builder.ashr, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Lanes:
        return self._lift(other) - self

    def __rtruediv__(self, other: float) -> Lanes:
        return self._lift(other) / self

    def __neg__(self) -> Lanes:
        return self * -1

    def __eq__(self, other: Operand) -> Lanes:  # type: ignore[override]
        return self._compare("==", other)

    def __lt__(self, other: Operand) -> Lanes:
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> Lanes:
        return self._compare(">", other)

    def __le__(self, other: Operand) -> Lanes:
        return self._compare("<=", other)

    def __ge__(self, other: Operand) -> Lanes:
        return self._compare(">=", other)

    def where(self, condition: Lanes, other: Operand) -> Lanes:
        return self._new(self.builder.select(condition.value, self.value, self._lift(other).value))

    def sqrt(self) -> Lanes:
        return self._unary("sqrt")

    def rsqrt(self) -> Lanes:
        return 1 / self.sqrt()

    def reciprocal(self) -> Lanes:
        return 1 / self

    def square(self) -> Lanes:
        return self * self

    def sign(self) -> Lanes:
        return self._lift(1).where(self > 0, self._lift(-1).where(self < 0, 0))

    def abs(self) -> Lanes:
        return self._unary("fabs")

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Lanes:
        low = self if min is None else self._lift(min).where(self < min, self)
        return low if max is None else self._lift(max).where(low > max, low)

    def maximum(self, other: Lanes) -> Lanes:
        larger = self.clamp(min=other)
        return larger.where(other == other, other) if self._is_float else larger

    def minimum(self, other: Lanes) -> Lanes:
        return -(-self).maximum(-other)

    def amax(self, dim: int = -1, keepdim: bool = True) -> Lanes:
        """The largest lane, as a single one that broadcasts."""
        return self.reduce(Lanes.maximum)

    def view(self, dtype: torch.dtype) -> Lanes:
        vector = ir.VectorType(ELEMENTS[dtype], self.width * self.dtype.itemsize // dtype.itemsize)
        return self._new(self.builder.bitcast(self.value, vector), dtype)

    def to(self, dtype: torch.dtype) -> Lanes:
        if dtype == self.dtype:
            return self
        if self.dtype == torch.bfloat16:
            return (self.view(torch.int16).to(torch.int32) << 16).view(torch.float32).to(dtype)
        if dtype == torch.bfloat16 or dtype.is_floating_point != self._is_float:
            raise TypeError(f"a kernel cannot convert {self.dtype} to {dtype}")
        if self.dtype == torch.float16:
            return self._from_half().to(dtype)
        if dtype == torch.float16:
            return self.to(torch.float32)._to_half()
        builder, wider = self.builder, dtype.itemsize > self.dtype.itemsize
        if dtype.is_floating_point:
            convert = builder.fpext if wider else builder.fptrunc
        else:
            extend = builder.sext if self.dtype.is_signed else builder.zext
            convert = extend if wider else builder.trunc
        return self._new(convert(self.value, self._vector(dtype)), dtype)

    def plus_square(self, other: Lanes) -> Lanes:
        """The square of a narrower float is exact, so fusing it with the sum changes no bit."""
        wide, vector = other.to(self.dtype), self.value.type
        if other.dtype == self.dtype:
            return self + wide * wide
        name = f"llvm.fmuladd.{mangled(vector)}"
        return self._new(call(self.builder, name, vector, wide.value, wide.value, self.value))

    def reduce(self, merge: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """All lanes merged into one, half with half."""
        if not (middle := self.width // 2):
            return self
        indices = ir.VectorType(ir.IntType(32), middle)
        low, high = (
            self._new(self.builder.shuffle_vector(self.value, self.value, indices(list(lanes))))
            for lanes in (range(middle), range(middle, self.width))
        )
        return merge(low, high).reduce(merge)

    def _from_half(self) -> Lanes:
        if not half.in_hardware():
            return half.widen(self)
        halves = self.builder.bitcast(self.value, ir.VectorType(ir.HalfType(), self.width))
        return self._new(self.builder.fpext(halves, self._vector(torch.float32)), torch.float32)

    def _to_half(self) -> Lanes:
        if not half.in_hardware():
            return half.narrow(self)
        halves = self.builder.fptrunc(self.value, ir.VectorType(ir.HalfType(), self.width))
        return self._new(self.builder.bitcast(halves, self._vector(torch.float16)), torch.float16)

    def _new(self, value: Any, dtype: torch.dtype | None = None) -> Lanes:
        return Lanes(self.builder, value, dtype or self.dtype)

    def _vector(self, dtype: torch.dtype) -> Any:
        return ir.VectorType(ELEMENTS[dtype], self.width)

    def _lift(self, other: Operand) -> Lanes:
        if not isinstance(other, Lanes):
            return self._new(self.value.type([other] * self.width))
        if other.dtype != self.dtype:
            raise TypeError(f"a kernel cannot mix {self.dtype} and {other.dtype}; use .to()")
        return other._broadcast(self.width)

    def _broadcast(self, width: int) -> Lanes:
        if self.width >= width:
            return self
        scalar = self.builder.extract_element(self.value, ir.IntType(32)(0))
        return Lanes.splat(self.builder, scalar, self.dtype, width)

    def _unary(self, name: str) -> Lanes:
        vector = self.value.type
        return self._new(call(self.builder, f"llvm.{name}.{mangled(vector)}", vector, self.value))

    def _binary(self, instruction: Callable[..., Any], other: Operand) -> Lanes:
        other = self._lift(other)
        return self._new(instruction(self.builder, self._broadcast(other.width).value, other.value))

    def _compare(self, operator: str, other: Operand) -> Lanes:
        builder = self.builder
        compare = builder.fcmp_ordered if self._is_float else builder.icmp_signed
        return self._new(compare(operator, self.value, self._lift(other).value), torch.bool)
