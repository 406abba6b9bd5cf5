"""Where a program's tile lies in its tensor, and how it is loaded and stored.

A tile's rows are blocks. A block has 32 lanes, or in a kernel for narrow matrices such as LoRA's,
as many as the matrix has columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from stepwell.kernels.gpu.tiles import TYPES, Source, Tile
from stepwell.precision.fields import BLOCK, Field

MASKED_ELEMENTS = 4
"""A thread's elements in one turn of the masked branch."""


class Tiling(NamedTuple):
    elements: int
    """In a program's tile."""
    warps: int
    """Of 32 threads each, on any device."""
    lanes: int = BLOCK

    @property
    def blocks(self) -> int:
        return self.elements // self.lanes

    def values_in_block(self, per: int) -> int:
        """How many values a field has for each block."""
        return max(1, self.lanes // per)


def locate(source: Source, tiling: Tiling) -> None:
    """Find this program's tensor, and the first of its tile's blocks, in 64 bits."""
    for line in (
        "number = (tl.program_id(0) + base).to(tl.int64)",
        "tensor = tl.load(owners + number).to(tl.int64)",
        f"first = (number - tl.load(geometry + 4 * tensor)) * {tiling.blocks}",
        "height = tl.load(geometry + 4 * tensor + 2)",
        "width = tl.load(geometry + 4 * tensor + 3)",
        f"across = tl.maximum((width + {BLOCK - 1}) >> {BLOCK.bit_length() - 1}, 1)",
    ):
        source.line(line)


def frames(source: Source, addresses: Sequence[str], tiling: Tiling) -> Iterator["Frame"]:
    """The caller emits its code once for each: for whole aligned tiles, and for all others."""
    conditions = (
        f"({' | '.join(addresses)}) & 15 == 0",
        f"(width & {tiling.lanes - 1} == 0) | (height == 1)",
        f"(first + {tiling.blocks}) * {tiling.lanes} <= height * width",
    )
    with source.block("if " + " & ".join(f"({condition})" for condition in conditions)):
        yield _Whole(source, tiling, "first", tiling.blocks)
    # A few blocks at a time: a whole tile's masks and offsets would take so many registers that
    # the other branch could not keep enough loads in flight.
    blocks = MASKED_ELEMENTS * 32 * tiling.warps // tiling.lanes
    with source.block("else"):
        source.line("start = first")
        with source.block(f"while start < tl.minimum(first + {tiling.blocks}, height * across)"):
            yield _Masked(source, tiling, "start", blocks)
            source.line(f"start += {blocks}")


class Frame(ABC):
    """`blocks` blocks from the one numbered `start`. Only a scalar offset ever has 64 bits."""

    def __init__(self, source: Source, tiling: Tiling, start: str, blocks: int) -> None:
        self._source, self._tiling, self._start = source, tiling, start
        self._local = source.name(f"tl.arange(0, {blocks})[:, None]")
        # A tensor has fewer than 2**31 blocks, so these divisions take 32 bits.
        across = source.name("across.to(tl.uint32)") if tiling.lanes == BLOCK else "1"
        self._top = source.name(f"({start}.to(tl.uint32) // {across}).to(tl.int32)")
        self._left = source.name(f"({start}.to(tl.uint32) % {across}).to(tl.int32)")
        place = source.name(f"({self._left} + {self._local}).to(tl.uint32)")
        self._down = source.name(f"({place} // {across}).to(tl.int32)")
        self._block = source.name(f"({place} % {across}).to(tl.int32)")

    @abstractmethod
    def _offsets(self, per: int) -> tuple[str, str]:
        """A scalar and a tile, whose sum is each value's offset in a field."""

    @abstractmethod
    def _pointer(self, address: str, dtype: torch.dtype) -> str: ...

    @abstractmethod
    def _mask(self, per: int) -> str | None: ...

    @property
    def index(self) -> Tile:
        """Each element's place in the matrix, wrapped to 32 bits."""
        start, rest = self._offsets(1)
        return self._source.tile(f"({start}).to(tl.int32) + {rest}", torch.int32)

    def load(self, address: str, field: Field) -> Tile:
        start, rest = self._offsets(field.per)
        return self._load(f"{self._pointer(address, field.dtype)} + {start} + {rest}", field)

    def load_by_row(self, address: str, dtype: torch.dtype) -> Tile:
        pointers = f"{as_pointer(address, dtype)} + {self._top} + {self._down}"
        return self._load(pointers, Field(dtype, BLOCK))

    def load_by_column(self, address: str, dtype: torch.dtype) -> Tile:
        column = f"({self._block}.to(tl.int64) * {self._tiling.lanes} + {self._lanes(1)})"
        return self._load(f"{self._pointer(address, dtype)} + {column}", Field(dtype))

    def store(self, address: str, field: Field, tile: Tile) -> None:
        (start, rest), mask = self._offsets(field.per), self._mask(field.per)
        pointers = f"{self._pointer(address, field.dtype)} + {start} + {rest}"
        self._source.line(f"tl.store({pointers}, {tile}, mask={mask})")

    def padded(self, tile: Tile) -> Tile:
        """`tile`, with zeros past a row's end."""
        mask = self._mask(1)
        return tile if mask is None else tile.where(self._source.tile(mask, torch.bool), 0)

    def _load(self, pointers: str, field: Field) -> Tile:
        mask = self._mask(field.per)
        masked = "" if mask is None else f", mask={mask}, other=0"
        return self._source.tile(f"tl.load({pointers}{masked})", field.dtype)

    def _lanes(self, per: int) -> str:
        return f"tl.arange(0, {self._tiling.values_in_block(per)})[None, :]"


class _Whole(Frame):
    """With the alignment known and no mask, loads and stores are 16 bytes wide."""

    def _offsets(self, per: int) -> tuple[str, str]:
        values = self._tiling.values_in_block(per)
        return f"first * {values}", f"({self._local} * {values} + {self._lanes(per)})"

    def _pointer(self, address: str, dtype: torch.dtype) -> str:
        """Where two tensors give a thread different neighbours, Triton moves values between
        threads. So 8-bit and 4-bit codes are taken eight at a time, as bf16 is."""
        size = 4 if dtype == torch.uint8 else min(16, 8 * dtype.itemsize)
        return f"tl.multiple_of({as_pointer(address, dtype)}, {size})"

    def _mask(self, per: int) -> None:
        return None

    @property
    def index(self) -> Tile:
        """A thread's first index is hidden from the compiler, which would otherwise set the low
        bits for each neighbour and multiply again, where adding a constant will do."""
        if not self._source.takes_ptx:
            return super().index
        start, rest = self._offsets(1)
        first = f"({start}).to(tl.int32) + ({rest} & -8)"
        hidden = self._source.ptx("mov.b32 $0, $1;", "=r,r", torch.int32, first)
        return hidden + self._source.tile(f"{rest} & 7", torch.int32)

    def store(self, address: str, field: Field, tile: Tile) -> None:
        """Each thread of a block stores the block's scale, so that none waits to hand it over."""
        if field.per != BLOCK or not self._source.takes_ptx:
            return super().store(address, field, tile)
        pointers = " + ".join([self._pointer(address, field.dtype), *self._offsets(BLOCK)])
        text = "st.global.b16 [$1], $2; mov.b16 $0, $2;"
        self._source.ptx(text, "=h,l,h", field.dtype, f"({pointers}).to(tl.int64)", tile)


class _Masked(Frame):
    def _offsets(self, per: int) -> tuple[str, str]:
        stride, values = _stride(per), self._tiling.values_in_block(per)
        start = f"({self._top}.to(tl.int64) * {stride} + {self._left}.to(tl.int64) * {values})"
        blocks = f"{self._down} * {stride}.to(tl.int32) + ({self._block} - {self._left}) * {values}"
        return start, f"({blocks} + {self._lanes(per)})"

    def _pointer(self, address: str, dtype: torch.dtype) -> str:
        return as_pointer(address, dtype)

    def _mask(self, per: int) -> str:
        """Each block's number of values is worked out once, so an element takes one comparison."""
        values = self._tiling.values_in_block(per)
        in_last = f"({_stride(per)} - (across - 1) * {values}).to(tl.int32)"
        count = f"tl.where({self._block} == across.to(tl.int32) - 1, {in_last}, {values})"
        in_tensor = f"{self._top} + {self._down} < height.to(tl.int32)"
        return f"({self._lanes(per)} < tl.where({in_tensor}, {count}, 0))"


def as_pointer(address: str, dtype: torch.dtype) -> str:
    return f"{address}.to(tl.pointer_type({TYPES[dtype]}))"


def _stride(per: int) -> str:
    return f"((width + {per - 1}) >> {per.bit_length() - 1})"
