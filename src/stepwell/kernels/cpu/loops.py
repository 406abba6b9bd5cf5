"""Vector loops and tables over raw memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from stepwell.kernels.cpu.lanes import ELEMENTS, Lanes, call, mangled
from stepwell.precision.fields import BLOCK, Field

I32, I64 = ir.IntType(32), ir.IntType(64)


@dataclass(frozen=True)
class Table:
    builder: Any
    address: Any
    dtype: torch.dtype
    columns: int = 1

    def cells(self, row: Any) -> list[Any]:
        builder = self.builder
        base = builder.inttoptr(self.address, ELEMENTS[self.dtype].as_pointer())
        first = builder.gep(base, [builder.mul(row, I64(self.columns))])
        return [builder.gep(first, [I64(column)]) for column in range(self.columns)]

    def read(self, row: Any) -> list[Any]:
        return [self.builder.load(cell) for cell in self.cells(row)]

    def read_lanes(self, row: Any, width: int = 1) -> list[Lanes]:
        return [Lanes.splat(self.builder, value, self.dtype, width) for value in self.read(row)]

    def write(self, row: Any, *values: Lanes) -> None:
        """Store the first lane of each."""
        for value, cell in zip(values, self.cells(row), strict=True):
            self.builder.store(value.to(self.dtype).first, cell)


@dataclass(frozen=True)
class Window:
    """`size` elements of a matrix of `width` columns. At a row's end, only `left` are there.

    A block is the same on every processor, so sums are always taken in the same order.
    """

    builder: Any
    width: Any
    row: Any
    column: Any
    left: Any = None
    size: int = BLOCK
    """Whole blocks; one, where there is a `left`."""

    @property
    def index(self) -> Lanes:
        """Each element's place in the matrix, wrapped to 32 bits."""
        return self._lane(self.size) + self._splat(self._offset(1), self.size)

    def load(self, address: Any, field: Field) -> Lanes:
        """Lanes past the end read as zero."""
        builder, (pointer, vector) = self.builder, self._pointer(address, field)
        if (mask := self._mask(field.per)) is None:
            return Lanes(builder, builder.load(pointer, align=1), field.dtype)
        name = f"llvm.masked.load.{mangled(vector)}.p0"
        value = call(builder, name, vector, pointer, I32(1), mask.value, vector(None))
        return Lanes(builder, value, field.dtype)

    def store(self, address: Any, lanes: Lanes) -> None:
        field = Field(lanes.dtype, self.size // lanes.width)
        pointer, vector = self._pointer(address, field)
        if (mask := self._mask(field.per)) is None:
            self.builder.store(lanes.value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{mangled(vector)}.p0"
            call(self.builder, name, ir.VoidType(), lanes.value, pointer, I32(1), mask.value)

    def padded(self, lanes: Lanes) -> Lanes:
        """`lanes`, with zeros past the end."""
        return lanes if (mask := self._mask(1)) is None else lanes.where(mask, 0)

    def _offset(self, per: int) -> Any:
        builder = self.builder
        stride = builder.udiv(builder.add(self.width, I64(per - 1)), I64(per))
        return builder.add(builder.mul(self.row, stride), builder.udiv(self.column, I64(per)))

    def _pointer(self, address: Any, field: Field) -> tuple[Any, Any]:
        builder, element = self.builder, ELEMENTS[field.dtype]
        vector = ir.VectorType(element, self.size // field.per)
        first = builder.gep(
            builder.inttoptr(address, element.as_pointer()), [self._offset(field.per)]
        )
        return builder.bitcast(first, vector.as_pointer()), vector

    def _mask(self, per: int) -> Lanes | None:
        if self.left is None or per == BLOCK:
            return None
        return self._lane(BLOCK // per) * per < self._splat(self.left, BLOCK // per)

    def _lane(self, count: int) -> Lanes:
        return Lanes(self.builder, ir.VectorType(I32, count)(list(range(count))), torch.int32)

    def _splat(self, value: Any, count: int) -> Lanes:
        return Lanes.splat(self.builder, self.builder.trunc(value, I32), torch.int32, count)


@dataclass(frozen=True)
class Chunk:
    """A piece of work: rows `top` to `bottom` of a tensor, from column `start` to `stop`."""

    builder: Any
    tensor: Any
    width: Any
    top: Any
    bottom: Any
    start: Any
    stop: Any

    def each_row(self, body: Callable[[Any], None]) -> None:
        with cgutils.for_range_slice(self.builder, self.top, self.bottom, I64(1)) as (row, _):
            body(row)

    def sweep(
        self, row: Any, body: Callable[[Window], None], streams: int = 1, size: int = BLOCK
    ) -> None:
        """Emit `body` for each `size` elements of a row, and then for each block of the rest.

        With several `streams`, that many stretches are walked abreast: a core reads faster from a
        few places at once than from one.
        """
        builder, start, stop = self.builder, self.start, self.stop
        turns = builder.udiv(builder.sub(stop, start), I64(size * streams))
        stretch = builder.mul(turns, I64(size))
        end = builder.add(start, stretch)
        with cgutils.for_range_slice(builder, start, end, I64(size)) as (first, _):
            for stream in range(streams):
                column = builder.add(first, builder.mul(stretch, I64(stream)))
                body(Window(builder, self.width, row, column, size=size))
        rest = builder.add(start, builder.mul(stretch, I64(streams)))
        with cgutils.for_range_slice(builder, rest, stop, I64(BLOCK)) as (column, _):
            body(Window(builder, self.width, row, column, builder.sub(stop, column)))


class Accumulator:
    """Lanes that last from one turn of a loop to the next. They start at zero."""

    def __init__(self, builder: Any, dtype: torch.dtype) -> None:
        self._builder, self._dtype = builder, dtype
        vector = ir.VectorType(ELEMENTS[dtype], BLOCK)
        self._slot = cgutils.alloca_once_value(builder, vector(None))

    @property
    def lanes(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot), self._dtype)

    @lanes.setter
    def lanes(self, lanes: Lanes) -> None:
        self._builder.store(lanes.value, self._slot)
