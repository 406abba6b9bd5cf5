"""Work on whole matrices, shared out so that one rank does each and all ranks get the result.

The functions here take this rank's part of some matrices, one matrix for each index of the first
dimension, and give this rank's part of the results.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.distributed.shards import Shard

Transform = Callable[[Tensor], Tensor]


def on_matrices(transform: Transform, dtype: torch.dtype, values: Tensor) -> Tensor:
    """`values` is (matrices, rows, *columns), and whole. Results travel in `dtype`."""
    results = transform(values.flatten(2)) if len(values) else values
    return results.to(dtype).reshape(values.shape)


def among_replicas(
    work: Transform, gather: Transform, rank: int, size: int, values: Tensor
) -> Tensor:
    """Each of `size` ranks has the same `values`. `gather` gives a row for each rank's vector."""
    share = -(-len(values) // size)
    results = work(values[rank * share : (rank + 1) * share])
    if not values.numel():
        return results.new_empty(values.shape)
    if missing := share - len(results):
        results = torch.cat([results, results.new_zeros(missing, *results.shape[1:])])
    return gather(results.flatten()).view(-1, *values.shape[1:])[: len(values)]


def over_mesh(
    work: Transform, dtype: torch.dtype, shard: Shard, stack_dims: int, values: Tensor
) -> Tensor:
    """`values` is cut as `shard` is behind its first `stack_dims` dimensions."""
    from torch.distributed.tensor import Shard as Cut

    mesh, whole = shard.mesh, shard.whole[stack_dims:]
    spread = {i: each for i, each in enumerate(shard.placements) if mesh.size(i) > 1}
    copies = [i for i, each in spread.items() if each.is_replicate()]
    cuts = [i for i, each in spread.items() if i not in copies and each.dim >= stack_dims]
    if not cuts and (shard.cuts or not copies):  # each rank has whole matrices of its own
        return work(values)
    groups = [mesh.get_group(index) for index in cuts]
    if len(cuts) == 1 and type(cut := spread[cuts[0]]) is Cut:
        work = partial(_exchanged, work, dtype, groups[0], whole, cut.dim - stack_dims)
    elif cuts:
        work = partial(_summed, _shared(work, groups), groups, whole, shard.slices[stack_dims:])
    work = _shared(work, [mesh.get_group(index) for index in copies])
    return work(values.to(mesh.device_type)).to(values.device)


def _shared(work: Transform, groups: list[dist.ProcessGroup]) -> Transform:
    for group in groups:
        work = partial(among_replicas, work, partial(_gathered, group), group.rank(), group.size())
    return work


def _gathered(group: dist.ProcessGroup, vector: Tensor) -> Tensor:
    rows = vector.new_empty(group.size(), len(vector))
    dist.all_gather(list(rows.unbind()), vector, group=group)
    return rows


def _exchanged(
    work: Transform,
    dtype: torch.dtype,
    group: dist.ProcessGroup,
    whole: torch.Size,
    dim: int,
    values: Tensor,
) -> Tensor:
    """For matrices of shape `whole` that `group` cuts along `dim`: an all-to-all each way."""
    if not len(values):
        return values.to(dtype)
    counts, widths = (_chunks(length, group.size()) for length in (len(values), whole[dim]))
    owned, own_width = counts[group.rank()], widths[group.rank()]
    shapes = [(owned, *whole[:dim], width, *whole[dim + 1 :]) for width in widths]
    blocks = [count * own_width * (whole.numel() // whole[dim]) for count in counts]
    pieces = list(map(math.prod, shapes))

    received = values.new_empty(sum(pieces))
    dist.all_to_all_single(received, values.flatten(), pieces, blocks, group=group)
    parts = map(Tensor.view, received.split(pieces), shapes)
    results = work(torch.cat(list(parts), dim=1 + dim))

    sent, returned = received.to(dtype), values.new_empty(values.shape, dtype=dtype)
    for piece, part in zip(sent.split(pieces), results.split(widths, dim=1 + dim), strict=True):
        piece.view(part.shape).copy_(part)
    dist.all_to_all_single(returned.view(-1), sent, blocks, pieces, group=group)
    return returned


def _summed(
    work: Transform,
    groups: list[dist.ProcessGroup],
    whole: torch.Size,
    slices: tuple[slice, ...],
    values: Tensor,
) -> Tensor:
    """For any other cuts: every rank puts its blocks among zeros, and gets the sum."""
    matrices = values.new_zeros(len(values), *whole)
    matrices[:, *slices] = values
    for group in groups if len(values) else ():
        dist.all_reduce(matrices, group=group)
    return work(matrices)[:, *slices]


def _chunks(length: int, parts: int) -> list[int]:
    """The lengths that `torch.chunk` and DTensor give, with zeros for the ranks that get none."""
    most = -(-length // parts)
    return [min(most, max(0, length - index * most)) for index in range(parts)]
