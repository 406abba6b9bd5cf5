"""Vector loops over raw memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from stepwell.kernels.cpu.lanes import ELEMENTS, Lanes, call, mangled

WIDTH = 32
"""Elements per turn of a loop: a cache line of bf16. It is the same on every processor, because
it fixes the order in which a norm is summed."""

_I32, _I64 = ir.IntType(32), ir.IntType(64)


@dataclass(frozen=True)
class Window:
    """The `WIDTH` elements from `index` on, or as many as `mask` allows at a tensor's end."""

    builder: Any
    index: Any
    mask: Lanes | None = None

    def load(self, address: Any, dtype: torch.dtype) -> Lanes:
        """Lanes past the end read as zero."""
        builder, vector = self.builder, ir.VectorType(ELEMENTS[dtype], WIDTH)
        pointer = self._pointer(address, dtype)
        if self.mask is None:
            return Lanes(builder, builder.load(pointer, align=1), dtype)
        name = f"llvm.masked.load.{mangled(vector)}.p0"
        value = call(builder, name, vector, pointer, _I32(1), self.mask.value, vector(None))
        return Lanes(builder, value, dtype)

    def store(self, address: Any, lanes: Lanes) -> None:
        pointer = self._pointer(address, lanes.dtype)
        if self.mask is None:
            self.builder.store(lanes.value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{mangled(lanes.value.type)}.p0"
            call(self.builder, name, ir.VoidType(), lanes.value, pointer, _I32(1), self.mask.value)

    def _pointer(self, address: Any, dtype: torch.dtype) -> Any:
        builder, element = self.builder, ELEMENTS[dtype]
        first = builder.gep(builder.inttoptr(address, element.as_pointer()), [self.index])
        return builder.bitcast(first, ir.VectorType(element, WIDTH).as_pointer())


def sweep(
    builder: Any, start: Any, stop: Any, body: Callable[[Window], None], streams: int = 1
) -> None:
    """Emit `body` for each window from element `start` up to `stop`.

    With several `streams`, that many stretches are walked abreast: a core reads faster from a few
    places at once than from one.
    """
    turns = builder.udiv(builder.sub(stop, start), _I64(WIDTH * streams))
    stretch = builder.mul(turns, _I64(WIDTH))
    with cgutils.for_range_slice(builder, start, builder.add(start, stretch), _I64(WIDTH)) as turn:
        for stream in range(streams):
            body(Window(builder, builder.add(turn[0], builder.mul(stretch, _I64(stream)))))
    rest = builder.add(start, builder.mul(stretch, _I64(streams)))
    with cgutils.for_range_slice(builder, rest, stop, _I64(WIDTH)) as (index, _):
        lane = Lanes(builder, ir.VectorType(_I32, WIDTH)(list(range(WIDTH))), torch.int32)
        left = builder.trunc(builder.sub(stop, index), _I32)
        body(Window(builder, index, lane < Lanes.splat(builder, left, torch.int32, WIDTH)))


class Accumulator:
    """Lanes that last from one turn of a loop to the next. They start at zero."""

    def __init__(self, builder: Any, dtype: torch.dtype) -> None:
        self._builder, self._dtype = builder, dtype
        vector = ir.VectorType(ELEMENTS[dtype], WIDTH)
        self._slot = cgutils.alloca_once_value(builder, vector(None))

    @property
    def lanes(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot), self._dtype)

    @lanes.setter
    def lanes(self, lanes: Lanes) -> None:
        self._builder.store(lanes.value, self._slot)
