"""The blocks of a whole tensor that this rank holds, whichever way the tensor is sharded."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from torch import Tensor

from stepwell.distributed.shards import FlatShard, is_dtensor, local, shard_of


class Block(NamedTuple):
    offset: tuple[int, ...]
    values: Tensor
    """It shares the tensor's memory."""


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
