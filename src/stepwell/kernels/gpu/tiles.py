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

_serial_numbers = count()


class Source:
    """A function's body. Each value gets a new name, so branches cannot disagree on a type.

    Args:
        lean: Whether arithmetic bounds the kernel, so that it divides by a bare reciprocal.
    """

    def __init__(self, *, lean: bool = False) -> None:
        self.has_assembly = not triton.knobs.runtime.interpret
        self.lean = lean
        self.lines: list[str] = []
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines += ["    " * self._depth + each for each in text.splitlines()]

    def name(self, expression: str) -> str:
        self.line(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def assembly(self, text: str, constraints: str, dtype: torch.dtype, *operands: object) -> str:
        """One PTX instruction for each element. Triton's interpreter cannot run it."""
        arguments = f"{text!r}, {constraints!r}, [{', '.join(map(str, operands))}], {TYPES[dtype]}"
        return self.name(f"tl.inline_asm_elementwise({arguments}, {'st.' not in text}, 1)")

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

    def __str__(self) -> str:
        return self.name

    def reciprocal(self) -> Tile:
        """Triton's `/` is approximate, but a scale that is a power of two must invert exactly."""
        if self.dtype != torch.float32:
            return 1 / self
        return self._new(f"tl.div_rn({self._constant(1)}, {self})")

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
            return self * other._rough_reciprocal()
        if operator in "+-" and (factors := other.factors or self.factors):
            (first, second), rest = factors, self if other.factors else other
            if operator == "-":
                first, rest = (-first, rest) if other.factors else (first, -rest)
            return self._new(f"tl.fma({first}, {second}, {rest})")
        result = self._new(f"{self} {operator} {other}")
        is_product = operator == "*" and self.dtype.is_floating_point
        return replace(result, factors=(self, other)) if is_product else result

    def _rough_reciprocal(self) -> Tile:
        """Within a last place, in two instructions. Triton's `/` spends six more on extremes.

        A divisor above 2**126 gives 0. The result is kept finite, so 0 over a denormal is 0.
        """
        if self.source.has_assembly:
            name = self.source.assembly("rcp.approx.ftz.f32 $0, $1;", "=f,f", self.dtype, self)
        else:
            name = self.reciprocal().name
        return Tile(self.source, name, self.dtype).clamp(max=torch.finfo(self.dtype).max)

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
