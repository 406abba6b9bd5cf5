"""Tensors that are still in their files. They are read some rows at a time, and never mapped."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple, Self

import torch
from torch import Tensor

from stepwell.checkpoint.stores.paths import Location
from stepwell.checkpoint.stores.reading import read_exactly
from stepwell.distributed.regions import Region, blocks_of
from stepwell.distributed.shards import is_plain
from stepwell.errors import CheckpointError
from stepwell.runtime.checks import check_memory

_BLOCK = 2**20
_BITS = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
Window = Sequence[range]
"""The wanted indices along each dimension. A scalar counts as one row."""


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which stays alive as long as they do.

    Going through `numpy()` would forbid resizing its storage for good, as offloading needs to.
    """
    if problem := check_memory(tensor):
        raise CheckpointError(f"a tensor of shape {list(tensor.shape)} {problem}")
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["owner"] = tensor
    return memoryview(array).cast("B")


def is_castable(dtype: torch.dtype) -> bool:
    """Whether it is a float that may be cast or averaged, unlike packed fp4 and its scales."""
    return dtype.is_floating_point and dtype not in _BITS


def as_copyable(tensor: Tensor) -> Tensor:
    """The same memory in a dtype that torch can copy."""
    return tensor.view(torch.uint8) if tensor.dtype in _BITS else tensor


@dataclass(frozen=True, eq=False)
class LazyTensor(ABC):
    shape: torch.Size
    dtype: torch.dtype

    @abstractmethod
    def rows(self, start: int, stop: int) -> Tensor:
        """A slice of the first dimension. A scalar has one row."""

    def window(self, window: Window) -> Tensor:
        rows, *rest = window
        return self.rows(rows.start, rows.stop)[:, *(slice(r.start, r.stop) for r in rest)]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def grain(self) -> int:
        """How many elements to read at a time."""
        return _BLOCK

    def read(self) -> Tensor:
        return self.rows(0, self._height).reshape(self.shape)

    def blocks(self) -> Iterator[Tensor]:
        return (self.rows(each.start, each.stop) for each in self._bands(range(self._height)))

    @torch.no_grad()
    def read_into(self, target: Tensor) -> Tensor:
        """A sharded tensor takes only this rank's blocks, and only their files are opened."""
        for corner, block in blocks_of(target):
            values = torch.atleast_1d(block)
            spans = zip(corner or (0,), values.shape, strict=True)
            rows, *rest = (range(at, at + size) for at, size in spans)
            for band in self._bands(rows):
                place = values[band.start - rows.start : band.stop - rows.start]
                as_copyable(place).copy_(as_copyable(self.window([band, *rest])))
        return target

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        return self if dtype == self.dtype else Derived(self.shape, dtype, [self], lambda x: x)

    def _bands(self, rows: range) -> Iterator[range]:
        step = max(1, -(-self.grain // max(1, self._width)))
        return (rows[at : at + step] for at in range(0, len(rows) if self._width else 0, step))

    @property
    def _height(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def _width(self) -> int:
        return prod(self.shape[1:])


@dataclass(frozen=True, eq=False)
class OnDisk(LazyTensor):
    path: Location
    offset: int
    stride: tuple[int, ...] | None = None
    """None if it is contiguous."""

    def rows(self, start: int, stop: int) -> Tensor:
        shape = stop - start, *self.shape[1:]
        if self.stride is None or not prod(shape):
            return self._elements(start * self._width, prod(shape)).view(shape)
        region = Region(shape, self.stride)
        return region.within(self._elements(start * self.stride[0], region.end)).contiguous()

    def read_into(self, target: Tensor) -> Tensor:
        """Where the file has the target's very bytes, they need no buffer on the way."""
        is_alike = self.stride is None and (target.shape, target.dtype) == (self.shape, self.dtype)
        if not (is_alike and _is_raw(target)):
            return super().read_into(target)
        self._fill(target, first=0)
        torch.autograd.graph.increment_version(target)
        return target

    def _elements(self, first: int, count: int) -> Tensor:
        return self._fill(torch.empty(count, dtype=self.dtype, device="cpu"), first)

    def _fill(self, elements: Tensor, first: int) -> Tensor:
        if elements.numel():
            read_exactly(self.path, self.offset + first * self.dtype.itemsize, memory_of(elements))
        return elements


def _is_raw(tensor: Tensor) -> bool:
    """Whether its values are its bytes, in order, and on the host."""
    is_dense = is_plain(tensor) and tensor.is_cpu and tensor.is_contiguous()
    return is_dense and not (tensor.is_conj() or tensor.is_neg())


@dataclass(frozen=True, eq=False)
class Computed(LazyTensor):
    """Whatever `values` gives. That is called for each read, and should remember its result."""

    values: Callable[[], Tensor | LazyTensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.shape, tensor.dtype, lambda: tensor)

    @classmethod
    def once(cls, shape: torch.Size, dtype: torch.dtype, values: Callable[[], Tensor]) -> Self:
        """For many tensors that are read in turn. Only the latest one's values are remembered."""
        return cls(shape, dtype, lambda: _latest(values))

    def rows(self, start: int, stop: int) -> Tensor:
        if isinstance(values := self.values(), LazyTensor):
            return values.rows(start, stop)
        rows = values.reshape(self._height, *self.shape[1:])[start:stop]
        return rows.to(self.dtype, copy=True, memory_format=torch.contiguous_format)


@dataclass(frozen=True, eq=False)
class Derived(LazyTensor):
    """An elementwise function of others."""

    sources: Sequence[LazyTensor]
    function: Callable[..., Tensor]

    def rows(self, start: int, stop: int) -> Tensor:
        return self.window([range(start, stop), *map(range, self.shape[1:])])

    def window(self, window: Window) -> Tensor:
        return self.function(*(each.window(window) for each in self.sources)).to(self.dtype)


@lru_cache(maxsize=1)
def _latest(values: Callable[[], Tensor]) -> Tensor:
    return values()


class Part(NamedTuple):
    """The elements `take` of `source` become the elements `put` of another tensor, in order."""

    source: LazyTensor
    take: Region
    put: Region

    @classmethod
    def block(cls, source: LazyTensor, whole: Sequence[int], corner: Sequence[int]) -> Self:
        return cls(source, Region.whole(source.shape), Region.block(whole, corner, source.shape))

    @classmethod
    def run(cls, source: LazyTensor, start: int, length: int, place: int) -> Self:
        return cls(source, Region.run(start, length), Region.run(place, length))

    @property
    def is_divisible(self) -> bool:
        take, put = self.take, self.put
        return take.has_separate_rows and put.has_separate_rows and take.shape[0] == put.shape[0]

    def clipped(self, first: int, end: int) -> "Part":
        """As little of the part as still fills the positions `first` to `end`."""
        if not self.is_divisible:
            return self
        put = self.put
        start = min(put.shape[0] - 1, max(0, (first - put.offset) // put.stride[0]))
        stop = min(put.shape[0], -((put.offset - end) // put.stride[0]))
        return Part(self.source, self.take.rows(start, stop), put.rows(start, stop))


@dataclass(frozen=True, eq=False)
class Assembled(LazyTensor):
    """Regions of other tensors, put into zeros: ranks' shards, ZeRO's vectors, or experts."""

    parts: Callable[[Window], Iterable[Part]]
    """At least those that reach into a window."""
    least: int = _BLOCK

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, parts: Iterable[Part]) -> Self:
        """A part that cannot be read by rows, such as a transpose, sets the size of a block."""
        used = [part for part in parts if prod(part.put.shape)]
        for source, take, put in used:
            if not (take.lies_in(source.shape) and put.lies_in(shape)):
                raise ValueError("a part lies outside its tensor")
        spans = (p.source.grain if p.is_divisible else p.put.end - p.put.offset for p in used)
        return cls(torch.Size(shape), dtype, lambda window: used, max([_BLOCK, *spans]))

    @property
    def grain(self) -> int:
        return self.least

    def rows(self, start: int, stop: int) -> Tensor:
        return self.window([range(start, stop), *map(range, self.shape[1:])])

    def window(self, window: Window) -> Tensor:
        rows, *rest = window
        first, end = rows.start * self._width, rows.stop * self._width
        found = self.parts(window) if first < end else ()
        parts = [p.clipped(first, end) for p in found if p.put.offset < end and first < p.put.end]
        low = min([first, *(part.put.offset for part in parts)])
        high = max([end, *(part.put.end for part in parts)])
        flat = torch.zeros((high - low) * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        flat = flat.view(self.dtype) if len(flat) else flat.new_empty(0, dtype=self.dtype)
        for source, take, put in parts:
            top = take.offset // source._width
            values = source.rows(top, -(-take.end // source._width)).reshape(-1)
            taken = take.within(as_copyable(values), top * source._width)
            put.within(as_copyable(flat), low).copy_(taken.reshape(put.shape))
        whole_rows = flat[first - low : end - low].view(len(rows), *self.shape[1:])
        return whole_rows[:, *(slice(each.start, each.stop) for each in rest)]
