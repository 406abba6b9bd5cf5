"""Tensors that are still in their files. They are read some rows at a time, and never mapped."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from stepwell.checkpoint.stores.manifest import read_exactly
from stepwell.checkpoint.stores.paths import Location
from stepwell.distributed.shards import Shard, is_plain, local, shard_of
from stepwell.errors import CheckpointError
from stepwell.runtime.checks import check_memory

_BLOCK = 2**20


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which stays alive as long as they do.

    Going through `numpy()` would forbid resizing its storage for good, as offloading needs to.
    """
    if problem := check_memory(tensor):
        raise CheckpointError(f"a tensor of shape {list(tensor.shape)} {problem}")
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["owner"] = tensor
    return memoryview(array).cast("B")


@dataclass(frozen=True, eq=False)
class LazyTensor(ABC):
    shape: torch.Size
    dtype: torch.dtype

    @abstractmethod
    def rows(self, start: int, stop: int) -> Tensor:
        """A slice of the first dimension. A scalar has one row."""

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def read(self) -> Tensor:
        return self.rows(0, self._height).reshape(self.shape)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
        stop = self._height if stop is None else stop
        step = max(1, _BLOCK // max(1, self._width))
        return (self.rows(top, min(top + step, stop)) for top in range(start, stop, step))

    @torch.no_grad()
    def read_into(self, target: Tensor) -> Tensor:
        """A DTensor takes only its own block."""
        shard = shard_of(target)
        rows, *rest = shard.slices if shard and self.shape else [slice(0, self._height)]
        remaining = torch.atleast_1d(local(target).detach())
        for block in self.blocks(rows.start, rows.stop) if remaining.numel() else ():
            remaining[: len(block)] = block[:, *rest]
            remaining = remaining[len(block) :]
        return target

    def read_block(self, shard: Shard, device: torch.device) -> Tensor:
        return self.read_into(shard.wrap(torch.empty(shard.shape, dtype=self.dtype, device=device)))

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        return (
            self if dtype == self.dtype else Derived(self.shape, dtype, [self], lambda rows: rows)
        )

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
        span = 1 + sum((size - 1) * step for size, step in zip(shape, self.stride, strict=True))
        return (
            self._elements(start * self.stride[0], span).as_strided(shape, self.stride).contiguous()
        )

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
class InMemory(LazyTensor):
    tensor: Tensor

    def rows(self, start: int, stop: int) -> Tensor:
        return self.tensor.reshape(self._height, *self.shape[1:])[start:stop].clone()


@dataclass(frozen=True, eq=False)
class Tiled(LazyTensor):
    """Made of blocks, each at its offset, as ranks save a sharded tensor."""

    tiles: Sequence[tuple[Sequence[int], LazyTensor]]

    def rows(self, start: int, stop: int) -> Tensor:
        rows = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype, device="cpu")
        for offset, tile in self.tiles:
            top, *lefts = offset or [0]
            first, last = max(start, top), min(stop, top + tile._height)
            if first < last and tile.shape.numel():
                place = (
                    slice(at, at + size) for at, size in zip(lefts, tile.shape[1:], strict=True)
                )
                rows[first - start : last - start, *place] = tile.rows(first - top, last - top)
        return rows


@dataclass(frozen=True, eq=False)
class Joined(LazyTensor):
    """Made of stretches of vectors, end to end, as ZeRO keeps a parameter."""

    stretches: Sequence[tuple[LazyTensor, range]]

    def rows(self, start: int, stop: int) -> Tensor:
        first, last, parts = start * self._width, stop * self._width, []
        for vector, indices in self.stretches:
            if wanted := indices[max(0, first) : max(0, last)]:
                parts.append(vector.rows(wanted.start, wanted.stop))
            first, last = first - len(indices), last - len(indices)
        flat = torch.cat(parts) if parts else torch.empty(0, dtype=self.dtype, device="cpu")
        return flat.view(stop - start, *self.shape[1:])


@dataclass(frozen=True, eq=False)
class Derived(LazyTensor):
    """An elementwise function of others."""

    sources: Sequence[LazyTensor]
    function: Callable[..., Tensor]

    def rows(self, start: int, stop: int) -> Tensor:
        return self.function(*(each.rows(start, stop) for each in self.sources)).to(self.dtype)
