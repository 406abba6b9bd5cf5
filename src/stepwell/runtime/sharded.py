"""A batch of DTensors. The rule sees whole parameters, and the kernels see this rank's blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepwell.distributed.shards import Shard
from stepwell.kernels.program import Result
from stepwell.rule import Input, Spread
from stepwell.runtime.passes import Passes


@dataclass(frozen=True, kw_only=True)
class ShardedPasses(Passes):
    """Each result is put at its place in the whole, among zeros, and added up over the ranks."""

    shard: Shard
    """The first parameter's. The others are cut alike, and under a shaped rule have its shape."""

    @property
    def shape(self) -> torch.Size:
        return self.shard.whole

    def mean(self, function: Callable[..., Tensor], *inputs: Input) -> Tensor:
        return self.shard.add_up(super().mean(function, *inputs))

    def means(self, function: Callable[..., Tensor], *inputs: Input) -> tuple[Tensor, Tensor]:
        (*stack, rows, columns), (*places, along, down) = self.shape, self.shard.slices
        parts = self._margins(function, inputs)
        sums = parts[0].new_zeros(len(self.step), *stack, rows + columns)
        row_sums, column_sums = sums.split([rows, columns], dim=-1)
        row_sums[:, *places, along], column_sums[:, *places, down] = parts
        row_sums, column_sums = self.shard.add_up(sums).split([rows, columns], dim=-1)
        return row_sums / columns, column_sums / rows

    def values(self, function: Callable[..., Tensor], *inputs: Input) -> Tensor:
        part = super().values(function, *inputs)
        values = part.new_zeros(len(part), *self.shape)
        values[:, *self.shard.slices] = part
        return self.shard.add_up(values)

    def product(self, matrices: Tensor, *, transposed: bool, rough: bool) -> Tensor:
        inner, outer = self.shard.slices[:: -1 if transposed else 1]
        part = super().product(matrices[..., inner], transposed=transposed, rough=rough)
        products = part.new_zeros(*part.shape[:2], self.shape[not transposed])
        products[..., outer] = part
        return self.shard.add_up(products)

    def _run(
        self, result: Result, function: Callable[..., Any], inputs: Sequence[Input]
    ) -> Sequence[Tensor]:
        layout = self.layout
        if layout.program.rule.shaped and not layout.block.numel():
            dtype = self.sizes.dtype if result is Result.TOTAL else layout.program.weights.dtype
            shapes = result.shapes(layout.block)
            return [self.step.new_zeros((len(self.step), *each), dtype=dtype) for each in shapes]
        return super()._run(result, function, list(map(self._own_part, inputs)))

    def _own_part(self, value: Input) -> Input:
        if not isinstance(value, Spread):
            return value
        sizes = zip(value.values.shape[1:], self.shape, self.shard.slices, strict=True)
        own = (part if size == full else slice(None) for size, full, part in sizes)
        return Spread(value.values[:, *own])
