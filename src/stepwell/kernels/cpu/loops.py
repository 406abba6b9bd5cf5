"""Vector loops and tables over raw memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from llvmlite import ir

from stepwell.kernels.cpu.lanes import ELEMENTS, Lanes, call, indices, mangled
from stepwell.kernels.cpu.stages import I64, STRIP
from stepwell.precision.fields import BLOCK, Field

I32 = ir.IntType(32)

_CACHE_LINE, _BLOCKS_AHEAD = 64, 32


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
    """A block of a matrix of `width` columns. At a row's end, only `left` elements are there.

    A block is the same on every processor, so sums are always taken in the same order.
    """

    builder: Any
    width: Any
    row: Any
    column: Any
    left: Any = None

    @property
    def start(self) -> Lanes:
        """The first element's place in the matrix, wrapped to 32 bits."""
        return self._splat(self._offset(1), 1)

    @property
    def index(self) -> Lanes:
        """Each element's place in the block."""
        return self._lane(BLOCK)

    def load(self, address: Any, field: Field) -> Lanes:
        """Lanes past the end read as zero."""
        builder, (pointer, vector) = self.builder, self._pointer(address, field)
        if (mask := self._mask(field.per)) is None:
            return Lanes(builder, builder.load(pointer, align=1), field.dtype)
        name = f"llvm.masked.load.{mangled(vector)}.p0"
        value = call(builder, name, vector, pointer, I32(1), mask.value, vector(None))
        return Lanes(builder, value, field.dtype)

    def prefetch(self, address: Any, field: Field) -> None:
        """Ask for a later block. The processor's own guesses do not keep up with many tensors."""
        if self.left is not None or field.per == BLOCK:
            return
        builder, size = self.builder, BLOCK // field.per * field.dtype.itemsize
        here = builder.bitcast(self._pointer(address, field)[0], ir.IntType(8).as_pointer())
        for line in range(0, size, _CACHE_LINE):
            later = builder.gep(here, [I64(_BLOCKS_AHEAD * size + line)])
            call(builder, "llvm.prefetch.p0", ir.VoidType(), later, I32(0), I32(3), I32(1))

    def store(self, address: Any, lanes: Lanes) -> None:
        builder, field = lanes.builder, Field(lanes.dtype, BLOCK // lanes.width)
        here = replace(self, builder=builder, column=builder.taken(self.column, self.builder))
        pointer, vector = here._pointer(address, field)
        if (mask := self._mask(field.per)) is None:
            builder.store(lanes.value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{mangled(vector)}.p0"
            call(builder, name, ir.VoidType(), lanes.value, pointer, I32(1), mask.value)

    def padded(self, lanes: Lanes) -> Lanes:
        """`lanes`, with zeros past the end."""
        return lanes if (mask := self._mask(1)) is None else lanes.where(mask, 0)

    def _offset(self, per: int) -> Any:
        builder = self.builder
        stride = builder.udiv(builder.add(self.width, I64(per - 1)), I64(per))
        return builder.add(builder.mul(self.row, stride), builder.udiv(self.column, I64(per)))

    def _pointer(self, address: Any, field: Field) -> tuple[Any, Any]:
        builder, element = self.builder, ELEMENTS[field.dtype]
        vector = ir.VectorType(element, BLOCK // field.per)
        first = builder.gep(
            builder.inttoptr(address, element.as_pointer()), [self._offset(field.per)]
        )
        return builder.bitcast(first, vector.as_pointer()), vector

    def _mask(self, per: int) -> Lanes | None:
        if self.left is None or per == BLOCK:
            return None
        return self._lane(BLOCK // per) * per < self._splat(self.left, BLOCK // per)

    def _lane(self, count: int) -> Lanes:
        return Lanes(self.builder, indices(*range(count)), torch.int32)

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
        with _counting(self.builder, self.top, self.bottom, 1) as row:
            body(row)

    def sweep(self, row: Any, body: Callable[[Window], None]) -> None:
        """Emit `body` for the whole blocks of a row, and again for a last one that is cut short."""
        builder, start, stop = self.builder, self.start, self.stop
        left = builder.urem(builder.sub(stop, start), I64(BLOCK))
        end = builder.sub(stop, left)
        with _counting(builder, start, end, STRIP * BLOCK) as first:
            blocks = builder.udiv(builder.sub(end, first), I64(BLOCK))
            with builder.strip(call(builder, "llvm.umin.i64", I64, blocks, I64(STRIP))):
                column = builder.add(first, builder.mul(builder.turn, I64(BLOCK)))
                body(Window(builder, self.width, row, column))
        with builder.if_then(builder.icmp_signed(">", left, I64(0))):
            body(Window(builder, self.width, row, end, left))


@contextmanager
def _counting(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """A loop over `range(start, stop, step)`."""
    before = builder.block
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.phi(I64)
    index.add_incoming(start, before)
    builder.cbranch(builder.icmp_signed("<", index, stop), body, done)
    builder.position_at_end(body)
    yield index
    index.add_incoming(builder.add(index, I64(step)), builder.block)
    builder.branch(test)
    builder.position_at_end(done)


class Accumulator:
    """Lanes that last from one turn of a loop to the next. They start at zero."""

    def __init__(self, builder: Any, dtype: torch.dtype, width: int = BLOCK) -> None:
        self._builder, self._dtype = builder, dtype
        vector = ir.VectorType(ELEMENTS[dtype], width)
        self._slot = builder.on_stack(vector)
        builder.store(vector(None), self._slot)

    @property
    def lanes(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot), self._dtype)

    def merge(self, how: Callable[[Lanes, Lanes], Lanes], other: Lanes) -> None:
        """Become `how(lanes, other)`, in the stage that has made `other`."""
        builder = other.builder
        merged = how(Lanes(builder, builder.load(self._slot), self._dtype), other)
        builder.store(merged.value, self._slot)
