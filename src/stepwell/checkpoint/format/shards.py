"""A file of tensors that several ranks wrote, each some blocks, and the index of those blocks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from stepwell.checkpoint.format.lazy import Assembled, LazyTensor, Part, Window
from stepwell.checkpoint.format.tensors import DTYPES, checked_shape
from stepwell.distributed.regions import Corner

Index = Mapping[str, Any]
"""For each tensor its "shape", its "dtype" and its "stacks"."""
OpenShard = Callable[[int], Mapping[str, LazyTensor]]
"""Gives the tensors that a rank wrote."""
DIFFERENCES = "ranks/differences.json"


class Stack(NamedTuple):
    """Blocks of one shape, one below the other, whose writers' ranks are evenly spaced.

    Ranks shard a tensor evenly, so an index is as long for a thousand of them as for two.
    """

    writer: int
    corner: Corner
    shape: tuple[int, ...]
    key: str | None
    """In the writers' files, if that is not the tensor's own."""
    blocks: int = 1
    spacing: int = 0


def index_file(name: str) -> str:
    return f"shards/{name.removesuffix('.safetensors')}.json"


def shard_file(name: str, rank: int) -> str:
    return f"shards/{name.removesuffix('.safetensors')}.rank{rank}.safetensors"


def differences_file(rank: int) -> str:
    return f"ranks/{rank}/differences.json"


def stacked(blocks: Iterable[Stack]) -> list[Stack]:
    """As few stacks as hold these single blocks."""
    stacks: list[Stack] = []
    for block in sorted(blocks, key=lambda each: (each.corner[1:], each.corner)):
        if stacks and block.shape:
            writer, corner, shape, key, count, spacing = stacks[-1]
            spacing = spacing if count > 1 else block.writer - writer
            below = corner[0] + count * shape[0], *corner[1:]
            if block[:4] == (writer + count * spacing, below, shape, key):
                stacks[-1] = Stack(writer, corner, shape, key, count + 1, spacing)
                continue
        stacks.append(block)
    return stacks


def read_index(index: Index, open_shard: OpenShard) -> dict[str, LazyTensor]:
    """The whole tensors. A writer's file is opened only when one of its blocks is read."""
    tensors: dict[str, LazyTensor] = {}
    for key, entry in index.items():
        shape, stacks = checked_shape(entry["shape"]), [Stack(*each) for each in entry["stacks"]]
        if sum(each.blocks * prod(each.shape) for each in stacks) != shape.numel():
            raise ValueError(f"the blocks of {key} do not make up the tensor")
        parts = partial(_parts, key, shape, stacks, open_shard)
        tensors[key] = Assembled(shape, DTYPES[entry["dtype"]], parts)
    return tensors


def _parts(
    key: str, whole: torch.Size, stacks: list[Stack], open_shard: OpenShard, window: Window
) -> Iterator[Part]:
    rows, *rest = window
    for stack in stacks:
        (top, *lefts), (height, *widths) = stack.corner or [0], stack.shape or [1]
        spans = zip(lefts, widths, rest, strict=True)
        if height and all(at < want.stop and want.start < at + size for at, size, want in spans):
            first, stop = max(0, (rows.start - top) // height), -((top - rows.stop) // height)
            for number in range(first, min(stop, stack.blocks)):
                if shard := open_shard(stack.writer + number * stack.spacing):
                    block = shard[stack.key or key]
                    part = Part.block(block, whole, (top + number * height, *lefts))
                    if list(block.shape) != list(stack.shape) or not part.put.lies_in(whole):
                        raise ValueError(f"a block of {key} is not as the index says")
                    yield part
