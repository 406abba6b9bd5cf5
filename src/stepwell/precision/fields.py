"""The tensors that a format keeps, and how they line up with a parameter's elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from stepwell.distributed.shards import Shard

BLOCK = 32
"""The elements that share a scale. A block lies within one row, so row shards can be re-split."""
NARROW_WIDTHS = (4, 8, 16)
"""Rows shorter than a block for which a GPU has kernels of their own: LoRA's usual ranks."""


@dataclass(frozen=True)
class Field:
    dtype: torch.dtype
    per: int = 1
    """How many of the parameter's elements each of its own stands for: 1, 2 or `BLOCK`."""

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        rows, columns = as_matrix(shape)
        return tuple(shape) if self.per == 1 else (rows, -(-columns // self.per))


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """Rows and columns. A row is a slice of the first dimension; a vector is one row."""
    return (shape[0], prod(shape[1:])) if len(shape) > 1 else (1, prod(shape))


def keeps_blocks(shard: Shard) -> bool:
    """Whether no rank's edge cuts through a block. Every rank gives the same answer."""
    columns = min(1, len(shard.whole) - 1)
    return all(
        dim < columns or (dim == columns and shard.whole[dim] % (BLOCK * parts) == 0)
        for dim, parts in shard.cuts.items()
    )


def field_shard(shard: Shard, shape: Sequence[int]) -> Shard | None:
    """How a parameter's state tensor of `shape` is cut, if it can be cut along with it."""
    if tuple(shape) == shard.whole:
        return shard
    packed = (Field(torch.uint8, per).shape(shard.whole) for per in (2, BLOCK))
    return shard.of_matrix(tuple(shape)) if tuple(shape) in packed and keeps_blocks(shard) else None


def to_blocks(matrix: Tensor, per: int = 1) -> Tensor:
    """(..., columns) as (..., blocks, width), padded with zeros. Formats work on the last."""
    width = BLOCK // per
    if padding := -matrix.shape[-1] % width:
        matrix = torch.nn.functional.pad(matrix, (0, padding))
    return matrix.reshape(*matrix.shape[:-1], matrix.shape[-1] // width, width)


def from_blocks(blocks: Tensor, columns: int) -> Tensor:
    return blocks.flatten(-2)[..., :columns]
