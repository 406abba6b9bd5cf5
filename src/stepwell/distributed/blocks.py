"""The blocks of a whole tensor that this rank holds, whichever way the tensor is sharded."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from stepwell.distributed.shards import is_dtensor, local, shard_of
from stepwell.errors import TrainingError


class Block(NamedTuple):
    offset: tuple[int, ...]
    values: Tensor
    """It shares the tensor's memory."""


class FlatShard(Tensor):
    """A tensor of which this rank holds a run of consecutive elements, as under FSDP1.

    It has the whole tensor's shape, and serves only to be saved and loaded.
    """

    run: Tensor
    start: int
    """Where `run` begins in the flattened whole."""
    holder: Tensor
    """The flat parameter, or the view of one, whose sharding this tensor has."""

    def __new__(cls, run: Tensor, start: int, shape: Sequence[int], holder: Tensor) -> Self:
        shard: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=run.dtype, device=run.device)
        shard.run, shard.start, shard.holder = run.detach(), start, holder
        return shard

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].run, args[0].start, args[0].shape, args[0].holder)
        raise TrainingError(f"{func} needs a whole tensor, and this is one rank's FSDP1 shard")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatShard({len(self.run)} elements from {self.start} of {list(self.shape)})"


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
