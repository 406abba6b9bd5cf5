"""Where a program's tile lies in its tensor, and how it is loaded and stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch

from stepwell.kernels.gpu.tiles import TYPES, Source, Tile
from stepwell.precision.fields import BLOCK, Field

_MASKED_BLOCKS = 16


def locate(source: Source, blocks: int) -> None:
    """Find this program's tensor, and the first of its tile's `blocks`, in 64 bits."""
    for line in (
        "number = tl.program_id(0).to(tl.int64)",
        "tensor = tl.load(owners + number).to(tl.int64)",
        f"first = (number - tl.load(geometry + 4 * tensor)) * {blocks}",
        "height = tl.load(geometry + 4 * tensor + 2)",
        "width = tl.load(geometry + 4 * tensor + 3)",
        f"across = tl.maximum((width + {BLOCK - 1}) // {BLOCK}, 1)",
    ):
        source.line(line)


def frames(source: Source, addresses: Sequence[str], blocks: int) -> Iterator["Frame"]:
    """The caller emits its code once for each: for whole aligned tiles, and for all others."""
    conditions = (
        f"({' | '.join(addresses)}) % 16 == 0",
        f"(width % {BLOCK} == 0) | (height == 1)",
        f"(first + {blocks}) * {BLOCK} <= height * width",
    )
    with source.block("if " + " & ".join(f"({condition})" for condition in conditions)):
        yield _Whole(source, f"tl.arange(0, {blocks})[:, None]")
    # A few blocks at a time: a whole tile's masks and offsets would take so many registers that
    # the other branch could not keep enough loads in flight.
    with source.block("else"):
        source.line("done = first * 0")
        with source.block(f"while done < tl.minimum({blocks}, height * across - first)"):
            yield _Masked(source, f"done + tl.arange(0, {_MASKED_BLOCKS})[:, None]")
            source.line(f"done += {_MASKED_BLOCKS}")


class Frame(ABC):
    def __init__(self, source: Source, local: str) -> None:
        self._source, self._local = source, source.name(local)
        self.row = source.name(f"(first + {self._local}) // across")
        self._block = source.name(f"(first + {self._local}) % across")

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
        return self._source.tile(f"({start}).to(tl.int32) + ({rest}).to(tl.int32)", torch.int32)

    def load(self, address: str, field: Field) -> Tile:
        start, rest = self._offsets(field.per)
        return self._load(f"{self._pointer(address, field.dtype)} + {start} + {rest}", field)

    def load_by_row(self, address: str, dtype: torch.dtype) -> Tile:
        return self._load(f"{_as_pointer(address, dtype)} + {self.row}", Field(dtype, BLOCK))

    def load_by_column(self, address: str, dtype: torch.dtype) -> Tile:
        return self._load(f"{self._pointer(address, dtype)} + {self._column(1)}", Field(dtype))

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

    def _column(self, per: int) -> str:
        return f"({self._block} * {BLOCK // per} + {_lanes(per)})"


class _Whole(Frame):
    """With the alignment known and no mask, loads and stores are 16 bytes wide."""

    def _offsets(self, per: int) -> tuple[str, str]:
        return f"first * {BLOCK // per}", f"({self._local} * {BLOCK // per} + {_lanes(per)})"

    def _pointer(self, address: str, dtype: torch.dtype) -> str:
        return f"tl.multiple_of({_as_pointer(address, dtype)}, 16)"

    def _mask(self, per: int) -> None:
        return None


class _Masked(Frame):
    def _offsets(self, per: int) -> tuple[str, str]:
        return "first * 0", f"({self.row} * {_stride(per)} + {self._column(per)})"

    def _pointer(self, address: str, dtype: torch.dtype) -> str:
        return _as_pointer(address, dtype)

    def _mask(self, per: int) -> str:
        return f"({self.row} < height) & ({self._column(per)} < {_stride(per)})"


def _as_pointer(address: str, dtype: torch.dtype) -> str:
    return f"{address}.to(tl.pointer_type({TYPES[dtype]}))"


def _lanes(per: int) -> str:
    return f"tl.arange(0, {BLOCK // per})[None, :]"


def _stride(per: int) -> str:
    return f"((width + {per - 1}) // {per})"
