"""A tile of blocks, traced into lines of Triton's language."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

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


class Source:
    """A function's body. Each value gets a new name, so branches cannot disagree on a type."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def name(self, expression: str) -> str:
        self.line(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def tile(self, expression: str, dtype: torch.dtype) -> Tile:
        return Tile(self, self.name(expression), dtype)

    @contextmanager
    def block(self, heading: str) -> Iterator[None]:
        self.line(f"{heading}:")
        self._depth += 1
        yield
        self._depth -= 1


@dataclass(frozen=True, eq=False)
class Tile(Traced):
    """Its rows are blocks. It may have size 1 in either dimension, or be a scalar."""

    source: Source
    name: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return self.name

    def sqrt(self) -> Tile:
        return self._new(f"tl.sqrt({self})")

    def reciprocal(self) -> Tile:
        """Triton's `/` is approximate, but a scale that is a power of two must invert exactly."""
        if self.dtype != torch.float32:
            return 1 / self
        return self._new(f"tl.div_rn({self._constant(1)}, {self})")

    def abs(self) -> Tile:
        return self._new(f"tl.abs({self})")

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
        number = repr(float(value) if self.dtype.is_floating_point else value)
        literal = number if math.isfinite(value) else f'float("{number}")'
        return self._new(f"tl.full((1, 1), {literal}, {TYPES[self.dtype]})")

    def _arithmetic(self, operator: str, other: Tile) -> Tile:
        return self._new(f"{self} {operator} {other}")

    def _comparison(self, operator: str, other: Tile) -> Tile:
        return self._new(f"{self} {operator} {other}", torch.bool)

    def _select(self, condition: Tile, other: Tile) -> Tile:
        return self._new(f"tl.where({condition}, {self}, {other})")

    def _converted(self, dtype: torch.dtype) -> Tile:
        return self._new(f"{self}.to({TYPES[dtype]})", dtype)
