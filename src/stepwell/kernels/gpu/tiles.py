"""A tile of blocks, traced into lines of Triton's language."""

from __future__ import annotations

import linecache
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
import triton
import triton.language as tl

from stepwell.kernels.traced import Traced

# bf16 is only ever widened or stored, so it is held as its bits. Triton's interpreter has none.
TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
}

# Left to itself, the compiler spends twice as many instructions on these.
_WIDEN_PAIR = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
_SECOND_BYTES = (
    "{ .reg .b32 low, high; prmt.b32 low, $1, $2, 0x51; prmt.b32 high, $3, $4, 0x51; "
    "prmt.b32 $0, low, high, 0x5410; }"
)

_serial_numbers = count()


class Source:
    """A function's body. Each value gets a new name, so branches cannot disagree on a type.

    Args:
        lean: Whether arithmetic bounds the kernel, so that it divides by a bare reciprocal.
    """

    def __init__(self, *, lean: bool = False) -> None:
        self.takes_ptx = torch.version.hip is None and not triton.knobs.runtime.interpret
        """ROCm's devices are "cuda" too, but their compiler ends the process when it meets PTX."""
        self.lean = lean
        self.lines: list[str] = []
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines += ["    " * self._depth + each for each in text.splitlines()]

    def name(self, expression: str) -> str:
        self.line(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def ptx(
        self, text: str, constraints: str, dtype: torch.dtype, *operands: object, pack: int = 1
    ) -> Tile:
        """Inline assembly for every `pack` elements of a thread. Only if `takes_ptx`."""
        arguments = f"{text!r}, {constraints!r}, [{', '.join(map(str, operands))}], {TYPES[dtype]}"
        pure = "st." not in text
        return self.tile(f"tl.inline_asm_elementwise({arguments}, {pure}, {pack})", dtype)

    def tile(self, expression: str, dtype: torch.dtype) -> Tile:
        return Tile(self, self.name(expression), dtype)

    @contextmanager
    def block(self, heading: str) -> Iterator[None]:
        self.line(f"{heading}:")
        self._depth += 1
        yield
        self._depth -= 1

    def compiled(self, name: str, parameters: Sequence[str], floats: Collection[str] = ()) -> Any:
        """A kernel. Triton reads a function's text, so the text is registered as a file's."""
        typed = (f"{each}: tl.float64" if each in floats else each for each in parameters)
        lines = [f"def stepwell_{name}({', '.join(typed)}):", *self.lines]
        text, path = "\n".join(lines) + "\n", f"<stepwell kernel {next(_serial_numbers)}>"
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        scope = {"tl": tl, "__name__": __name__}
        exec(compile(text, path, "exec", dont_inherit=True), scope)
        # Otherwise a table at another alignment would compile the kernel again.
        return triton.jit(scope[f"stepwell_{name}"], do_not_specialize=list(parameters))


def constant(source: Source, value: float, dtype: torch.dtype) -> Tile:
    number = repr(float(value) if dtype.is_floating_point else value)
    literal = number if math.isfinite(value) else f'float("{number}")'
    return source.tile(f"tl.full((1, 1), {literal}, {TYPES[dtype]})", dtype)


@dataclass(frozen=True, eq=False)
class Tile(Traced):
    """Its rows are blocks. It may have size 1 in either dimension, or be a scalar."""

    source: Source
    name: str
    dtype: torch.dtype
    factors: tuple[Tile, Tile] | None = None
    """If it is a product of floats, which a sum then fuses with."""
    unshifted: Tile | None = None
    """If it is an int32 shifted down by a byte, which narrowing then fuses with."""

    def __str__(self) -> str:
        return self.name

    def __rshift__(self, other: int) -> Tile:
        is_byte = (self.dtype, other) == (torch.int32, 8)
        return replace(super().__rshift__(other), unshifted=self if is_byte else None)

    def unfused(self) -> Tile:
        """A product that is rounded before any sum takes it."""
        return replace(self, factors=None)

    def reciprocal(self) -> Tile:
        """Triton's `/` is approximate, but a scale that is a power of two must invert exactly."""
        if self.dtype != torch.float32:
            return 1 / self
        if not self.source.takes_ptx:
            return self._new(f"tl.div_rn({self._constant(1)}, {self})")
        rough = self._rough_reciprocal()
        return rough * (1 - self * rough) + rough  # Newton's step. Scales are far from extreme.

    def to(self, dtype: torch.dtype) -> Tile:
        source = self.source
        if source.takes_ptx and (self.dtype, dtype) == (torch.bfloat16, torch.float32):
            return source.ptx(_WIDEN_PAIR, "=&r,=r,r", torch.int32, self, pack=2).view(dtype)
        if source.takes_ptx and self.unshifted is not None and dtype == torch.int8:
            return source.ptx(_SECOND_BYTES, "=r,r,r,r,r", dtype, self.unshifted, pack=4)
        return super().to(dtype)

    def amax(self, dim: int = -1, keepdim: bool = True) -> Tile:
        return self._new(f"tl.max({self}, 1, keep_dims=True).to({TYPES[self.dtype]})")

    def view(self, dtype: torch.dtype) -> Tile:
        if dtype.itemsize == self.dtype.itemsize:
            return self._new(f"{self}.to({TYPES[dtype]}, bitcast=True)", dtype)
        if (self.dtype, dtype) == (torch.int8, torch.int16):
            pairs = self.source.name(
                f"tl.split(tl.reshape({self}, ({self}.shape[0], {self}.shape[1] // 2, 2)))"
            )
            low, high = (self._new(f"{pairs}[{half}]").to(dtype) for half in (0, 1))
            return (low & 0xFF) | (high << 8)
        if (self.dtype, dtype) == (torch.int16, torch.int8):
            pairs = f"tl.join({self.to(dtype)}, {(self >> 8).to(dtype)})"
            return self._new(f"tl.reshape({pairs}, ({self}.shape[0], {self}.shape[1] * 2))", dtype)
        raise TypeError(f"a kernel cannot view {self.dtype} as {dtype}")

    def _new(self, expression: str, dtype: torch.dtype | None = None) -> Tile:
        return self.source.tile(expression, dtype or self.dtype)

    def _constant(self, value: float) -> Tile:
        return constant(self.source, value, self.dtype)

    def _arithmetic(self, operator: str, other: Tile) -> Tile:
        if operator == "**":
            return self._power(other)
        if operator == "/" and self.source.lean and self.dtype == torch.float32:
            # The reciprocal is kept finite, so that 0 over a denormal is 0.
            return self * other._rough_reciprocal().clamp(max=torch.finfo(self.dtype).max)
        if operator in "+-" and (factors := other.factors or self.factors):
            (first, second), rest = factors, self if other.factors else other
            if operator == "-":
                first, rest = (-first, rest) if other.factors else (first, -rest)
            return self._new(f"tl.fma({first}, {second}, {rest})")
        result = self._new(f"{self} {operator} {other}")
        is_product = operator == "*" and self.dtype.is_floating_point
        return replace(result, factors=(self, other)) if is_product else result

    def _rough_reciprocal(self) -> Tile:
        """Within a last place, and 0 above 2**126. Triton's `/` spends six more on extremes."""
        if not self.source.takes_ptx:
            return self.reciprocal()
        return self.source.ptx("rcp.approx.ftz.f32 $0, $1;", "=f,f", self.dtype, self)

    def _power(self, exponent: Tile) -> Tile:
        """Triton's interpreter has no `pow`."""
        size = (exponent * self.abs().log()).exp()
        whole, half = (
            self._new(f"tl.floor({each})") == each for each in (exponent, exponent * 0.5)
        )
        signed = size.where(half, -size).where(whole, math.nan)
        return self._constant(1).where(exponent == 0, signed.where(self < 0, size))

    def _function(self, name: str) -> Tile:
        return self._new(f"tl.{name}({self})")

    def _bounded(self, side: str, bound: Tile) -> Tile:
        """One instruction, where a comparison and a selection would be two."""
        function = "tl.maximum" if side == "min" else "tl.minimum"
        nan = ", propagate_nan=tl.PropagateNan.ALL" if self.dtype.is_floating_point else ""
        return self._new(f"{function}({self}, {bound}{nan})")

    def _comparison(self, operator: str, other: Tile) -> Tile:
        return self._new(f"{self} {operator} {other}", torch.bool)

    def _select(self, condition: Tile, other: Tile) -> Tile:
        return self._new(f"tl.where({condition}, {self}, {other})")

    def _converted(self, dtype: torch.dtype) -> Tile:
        return self._new(f"{self}.to({TYPES[dtype]})", dtype)
