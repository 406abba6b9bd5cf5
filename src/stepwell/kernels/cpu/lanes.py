"""A SIMD register, traced into LLVM code.

Left to Numba's own typing, a rule's code would widen its integers to 64 bits, lack fp16, and be
vectorised or not as LLVM saw fit. Nothing here allows reordering or inexact fused multiply-adds, so
a kernel gives the same bits on every processor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from numba.core import cgutils

from stepwell.kernels.cpu import half
from stepwell.kernels.traced import Traced
from stepwell.precision.fields import BLOCK

_ON_FLOATS = {"+": Builder.fadd, "-": Builder.fsub, "*": Builder.fmul, "/": Builder.fdiv}
_ON_INTEGERS = {
    **{"+": Builder.add, "-": Builder.sub, "*": Builder.mul, "<<": Builder.shl},
    **{">>": Builder.ashr, "&": Builder.and_, "|": Builder.or_, "^": Builder.xor},
}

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
class Lanes(Traced):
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

    @classmethod
    def of(cls, builder: Any, number: float, dtype: torch.dtype, width: int) -> Lanes:
        return cls(builder, ir.VectorType(ELEMENTS[dtype], width)([number] * width), dtype)

    @property
    def first(self) -> Any:
        """The first lane, as a scalar."""
        return self.builder.extract_element(self.value, ir.IntType(32)(0))

    def repeated(self, width: int) -> Lanes:
        """The first lane, `width` times."""
        return self.picked([0] * width)

    @property
    def width(self) -> int:
        return int(self.value.type.count)

    def amax(self, dim: int = -1, keepdim: bool = True) -> Lanes:
        """A single lane for each block, which broadcasts."""
        return self.reduce(Lanes.maximum, self.width // BLOCK)

    def view(self, dtype: torch.dtype) -> Lanes:
        vector = ir.VectorType(ELEMENTS[dtype], self.width * self.dtype.itemsize // dtype.itemsize)
        return self._new(self.builder.bitcast(self.value, vector), dtype)

    def plus_square(self, other: Lanes) -> Lanes:
        """The square of a narrower float is exact, so fusing it with the sum changes no bit."""
        wide, vector = other.to(self.dtype), self.value.type
        if other.dtype == self.dtype:
            return self + wide * wide
        name = f"llvm.fmuladd.{mangled(vector)}"
        return self._new(call(self.builder, name, vector, wide.value, wide.value, self.value))

    def reduce(self, merge: Callable[[Lanes, Lanes], Lanes], parts: int = 1) -> Lanes:
        """The lanes of each of `parts` stretches merged into one, half with half."""
        if not (middle := self.width // parts // 2):
            return self
        low, high = (
            self.picked([lane for lane in range(self.width) if lane // middle % 2 == side])
            for side in (0, 1)
        )
        return merge(low, high).reduce(merge, parts)

    def picked(self, lanes: list[int]) -> Lanes:
        indices = ir.VectorType(ir.IntType(32), len(lanes))(lanes)
        return self._new(self.builder.shuffle_vector(self.value, self.value, indices))

    def _constant(self, value: float) -> Lanes:
        return Lanes.of(self.builder, value, self.dtype, self.width)

    def _arithmetic(self, operator: str, other: Lanes) -> Lanes:
        if operator == "**":
            return self._intrinsic("pow", *_broadcast(self, other))
        instruction = (_ON_FLOATS if self.dtype.is_floating_point else _ON_INTEGERS)[operator]
        return self._new(instruction(self.builder, *_broadcast(self, other)))

    def _comparison(self, operator: str, other: Lanes) -> Lanes:
        compare = Builder.fcmp_ordered if self.dtype.is_floating_point else Builder.icmp_signed
        return self._new(compare(self.builder, operator, *_broadcast(self, other)), torch.bool)

    def _select(self, condition: Lanes, other: Lanes) -> Lanes:
        return self._new(self.builder.select(*_broadcast(condition, self, other)))

    def _converted(self, dtype: torch.dtype) -> Lanes:
        builder, vector = self.builder, ir.VectorType(ELEMENTS[dtype], self.width)
        wider = dtype.itemsize > self.dtype.itemsize
        if torch.float16 in (self.dtype, dtype):
            if not half.in_hardware():
                return half.widen(self) if wider else half.narrow(self)
            halves = ir.VectorType(ir.HalfType(), self.width)
            if wider:
                return self._new(builder.fpext(builder.bitcast(self.value, halves), vector), dtype)
            return self._new(builder.bitcast(builder.fptrunc(self.value, halves), vector), dtype)
        if dtype.is_floating_point:
            convert = builder.fpext if wider else builder.fptrunc
        elif self.dtype.is_floating_point:
            convert = builder.fptosi
        else:
            extend = builder.sext if self.dtype.is_signed else builder.zext
            convert = extend if wider else builder.trunc
        return self._new(convert(self.value, vector), dtype)

    def _new(self, value: Any, dtype: torch.dtype | None = None) -> Lanes:
        return Lanes(self.builder, value, dtype or self.dtype)

    def _function(self, name: str) -> Lanes:
        """`exp` and `log`, like `pow`, are the C library's, called for one lane at a time."""
        return self._intrinsic("fabs" if name == "abs" else name, self.value)

    def _intrinsic(self, name: str, *values: Any) -> Lanes:
        vector = values[0].type
        return self._new(call(self.builder, f"llvm.{name}.{mangled(vector)}", vector, *values))


def _broadcast(*operands: Lanes) -> list[Any]:
    """Their values, with each lane of the narrower ones repeated to the width of the others."""
    width = max(lanes.width for lanes in operands)

    def widened(lanes: Lanes) -> Lanes:
        return lanes.picked([lane * lanes.width // width for lane in range(width)])

    return [(lanes if lanes.width == width else widened(lanes)).value for lanes in operands]
