"""Which part of a whole tensor is here, whichever way the tensor is sharded or rearranged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from operator import mul
from typing import NamedTuple, Self

from torch import Tensor

from stepwell.distributed.shards import FlatShard, is_dtensor, local, shard_of

Corner = tuple[int, ...]
"""The index of a block's first element in the whole tensor."""


@dataclass(frozen=True)
class Region:
    """Some elements of a contiguous tensor, as `as_strided` takes them.

    A rank's block of a DTensor is one, and so are a run of FSDP1's or ZeRO's flat vectors and one
    expert of a fused weight.
    """

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(shape), tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))))

    @classmethod
    def run(cls, start: int, length: int) -> Self:
        """Consecutive elements of the flattened tensor."""
        return cls((length,), (1,), start)

    @classmethod
    def block(cls, whole: Sequence[int], corner: Sequence[int], shape: Sequence[int]) -> Self:
        stride = cls.whole(whole).stride
        return cls(tuple(shape), stride, sum(map(mul, corner, stride)))

    @property
    def end(self) -> int:
        """One past the position of the last element."""
        steps = zip(self.shape, self.stride, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def has_separate_rows(self) -> bool:
        """Whether each slice of the first dimension ends before the next begins."""
        return bool(self.shape) and self.rows(0, 1).end - self.offset <= self.stride[0]

    def lies_in(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of that shape has all its elements, and at least as many."""
        is_forward = min((self.offset, *self.shape, *self.stride)) >= 0
        return is_forward and max(self.end, prod(self.shape)) <= prod(shape)

    def rows(self, start: int, stop: int) -> "Region":
        shape = stop - start, *self.shape[1:]
        return Region(shape, self.stride, self.offset + start * self.stride[0])

    def within(self, flat: Tensor, first: int = 0) -> Tensor:
        """The elements, where the vector `flat` holds the tensor from position `first` on."""
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset - first)


class Block(NamedTuple):
    """The values of a rectangular region. They share the tensor's memory."""

    corner: Corner
    values: Tensor


def is_sharded(tensor: Tensor) -> bool:
    return is_dtensor(tensor) or isinstance(tensor, FlatShard)


def blocks_of(tensor: Tensor) -> list[Block]:
    """This rank's blocks. A plain tensor is one block, and an empty shard is none."""
    if isinstance(tensor, FlatShard):
        return list(_boxes(tensor.run, tensor.start, tuple(tensor.shape)))
    values = local(tensor).detach()
    if (shard := shard_of(tensor)) is None:
        return [Block((0,) * tensor.dim(), values)]
    return [Block(shard.offset, values)] if values.numel() else []


def _boxes(run: Tensor, start: int, shape: tuple[int, ...]) -> Iterator[Block]:
    """A run is the end of one row, some whole rows, and the beginning of another row."""
    if not len(run):
        return
    if not shape:
        yield Block((), run.view(()))
        return
    width = prod(shape[1:])
    head = min(len(run), -start % width)
    rows = (len(run) - head) // width
    tail = head + rows * width
    for offset, values in _boxes(run[:head], start % width, shape[1:]):
        yield Block((start // width, *offset), values[None])
    if rows:
        top = (start + head) // width
        yield Block((top, *(0 for _ in shape[1:])), run[head:tail].view(rows, *shape[1:]))
    for offset, values in _boxes(run[tail:], 0, shape[1:]):
        yield Block(((start + tail) // width, *offset), values[None])
