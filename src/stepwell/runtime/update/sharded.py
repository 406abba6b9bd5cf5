"""A batch of DTensors. The rule sees whole parameters, and the kernels see this rank's blocks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.distributed.shards import Shard
from stepwell.kernels.program import Result
from stepwell.rule import BroadcastInput, Input
from stepwell.runtime.update.batch import ParamBatch
from stepwell.runtime.update.owners import Transform, over_mesh


class ShardedBatch(ParamBatch):
    """Each result is put at its place in the whole, among zeros, and added up over the ranks."""

    @property
    def shard(self) -> Shard:
        """The parameters are all cut like this, and under a shaped rule have this shape."""
        shard = self.layout.shard
        assert shard is not None
        return shard

    @property
    def shape(self) -> torch.Size:
        return self.shard.whole

    def sum(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        return self.shard.add_up(super().sum(function, **inputs))

    def means(self, function: Callable[..., Tensor], /, **inputs: Input) -> tuple[Tensor, Tensor]:
        (*stack, rows, columns), (*places, along, down) = self.shape, self.shard.slices
        parts = self._margins(function, inputs)
        sums = parts[0].new_zeros(len(parts[0]), *stack, rows + columns)
        row_sums, column_sums = sums.split([rows, columns], dim=-1)
        row_sums[:, *places, along], column_sums[:, *places, down] = parts
        row_sums, column_sums = self.shard.add_up(sums).split([rows, columns], dim=-1)
        return row_sums / columns, column_sums / rows

    def values(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        part = super().values(function, **inputs)
        values = part.new_zeros(len(part), *self.shape)
        values[:, *self.shard.slices] = part
        return self.shard.add_up(values)

    def product(self, matrices: Tensor, *, transposed: bool, rough: bool) -> Tensor:
        inner, outer = self.shard.slices[:: -1 if transposed else 1]
        part = super().product(matrices[..., inner], transposed=transposed, rough=rough)
        products = part.new_zeros(*part.shape[:2], self.shape[not transposed])
        products[..., outer] = part
        return self.shard.add_up(products)

    def _shared(
        self, work: Transform, dtype: torch.dtype, stack_dims: int, matrices: Tensor
    ) -> Tensor:
        return over_mesh(work, dtype, self.shard, stack_dims, matrices)

    def _run(
        self, result: Result, function: Callable[..., Any], given: Mapping[str, Input]
    ) -> Sequence[Tensor]:
        layout, own = self.layout, self.arguments
        if not layout.program.shaped or layout.block.numel():
            parts = {name: self._own_part(value) for name, value in given.items()}
            return super()._run(result, function, parts)
        if result.stores:  # this rank's blocks are empty, but their counts go on
            self.writing.is_set = True
            own.steps.add_(own.moving())
        dtype = layout.program.weights.dtype
        dtype = self._elements.dtype if result.is_summed else dtype
        shapes = result.shapes(layout.block)
        return [own.steps.new_zeros((len(own.steps), *each), dtype=dtype) for each in shapes]

    def _own_part(self, value: Input) -> Input:
        """An input that has the block's size already, as from `map_matrices`, stays as it is."""
        if not isinstance(value, BroadcastInput):
            return value
        sizes = zip(value.values.shape[1:], self.shape, self.shard.slices, strict=True)
        own = (part if size == full else slice(None) for size, full, part in sizes)
        return BroadcastInput(value.values[:, *own])
