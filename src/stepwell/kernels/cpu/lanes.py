"""A SIMD register, traced into LLVM code.

Nothing here allows reordering or inexact fused multiply-adds, so a kernel gives the same bits on
every processor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from llvmlite import ir

from stepwell.jit.llvm import target
from stepwell.kernels.cpu import half
from stepwell.kernels.cpu.stages import Builder
from stepwell.kernels.traced import Traced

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
    return builder.call(builder.module.declare_intrinsic(name, fnty=signature), arguments)


@cache
def indices(*lanes: int) -> Any:
    """Writing a vector out takes longer than any instruction, and a constant keeps its text."""
    return ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))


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
        return cls(builder, ir.VectorType(ELEMENTS[dtype], width)(number), dtype)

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
        """A single lane, which broadcasts."""
        return self.reduce(Lanes.maximum).moved(self.builder.next_stage())

    def moved(self, stage: Builder) -> Lanes:
        return Lanes(stage, stage.taken(self.value, self.builder), self.dtype)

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

    def reduce(self, merge: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """The lanes merged into one, half with half."""
        return self if self.width == 1 else merge(*self.halves()).reduce(merge)

    def halves(self) -> tuple[Lanes, Lanes]:
        middle = self.width // 2
        return self.picked(range(middle)), self.picked(range(middle, self.width))

    def picked(self, lanes: Sequence[int]) -> Lanes:
        return self._new(self.builder.shuffle_vector(self.value, self.value, indices(*lanes)))

    def _constant(self, value: float) -> Lanes:
        return Lanes.of(self.builder, value, self.dtype, self.width)

    def _arithmetic(self, operator: str, other: Lanes) -> Lanes:
        builder, operands = _together(self, other)
        if operator == "**":
            return Lanes(builder, _intrinsic(builder, "pow", *operands), self.dtype)
        instruction = (_ON_FLOATS if self.dtype.is_floating_point else _ON_INTEGERS)[operator]
        result = Lanes(builder, instruction(builder, *operands), self.dtype)
        if operator == "/" and builder.ends_at_quotients:
            return result.moved(builder.next_stage())
        return result

    def _comparison(self, operator: str, other: Lanes) -> Lanes:
        compare = Builder.fcmp_ordered if self.dtype.is_floating_point else Builder.icmp_signed
        builder, operands = _together(self, other)
        return Lanes(builder, compare(builder, operator, *operands), torch.bool)

    def _select(self, condition: Lanes, other: Lanes) -> Lanes:
        builder, operands = _together(condition, self, other)
        return Lanes(builder, builder.select(*operands), self.dtype)

    def _converted(self, dtype: torch.dtype) -> Lanes:
        builder, vector = self.builder, ir.VectorType(ELEMENTS[dtype], self.width)
        wider = dtype.itemsize > self.dtype.itemsize
        if torch.float16 in (self.dtype, dtype):
            if not target().converts_fp16:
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
        return self._new(_intrinsic(self.builder, "fabs" if name == "abs" else name, self.value))


def _intrinsic(builder: Builder, name: str, *values: Any) -> Any:
    vector = values[0].type
    return call(builder, f"llvm.{name}.{mangled(vector)}", vector, *values)


def _together(*operands: Lanes) -> tuple[Builder, list[Any]]:
    """The latest of their stages, and their values there, with a single lane repeated to fit."""
    stage = max((lanes.builder for lanes in operands), key=lambda builder: builder.depth)
    width, moved = max(lanes.width for lanes in operands), [each.moved(stage) for each in operands]
    return stage, [(each if each.width == width else each.repeated(width)).value for each in moved]
