"""Replicas that divide an update: each takes some rows of every parameter, and then gathers all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from stepwell.compat import fsdp1
from stepwell.distributed.checksums import checksums
from stepwell.distributed.groups import Group
from stepwell.distributed.shards import Shard, is_dtensor
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError

BUCKET_BYTES = 2**25
_LEAST_IN_PLACE = 2**18
"""On the CPU, a rank's rows of this many bytes are sent from where they are, with no copy."""


class _ReplicaMesh(DeviceMesh):
    """Every tensor on it refers to it, so no rank's rows can be pickled and pass for the whole."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise OptimizerError(
            "under shard_state this rank has only its share of the optimizer's state; save with "
            "stepwell.Checkpoints, or call optimizer.consolidate_state_dict() on all ranks before "
            "state_dict(). For one tensor, call .full_tensor() on all ranks"
        )


def replica_mesh(topology: Topology, params: Sequence[Tensor]) -> DeviceMesh | None:
    """The ranks that divide the state of `params`. None if each of those has no other holder."""
    if all(topology.replicas(param) == 1 for param in params):
        return None
    if topology.is_split or any(is_dtensor(p) or fsdp1.is_managed(p) for p in params):
        raise OptimizerError(
            "shard_state needs the whole model on every rank, as under DDP, and this one is split "
            "or sharded; turn shard_state off, and let FSDP2 shard it over all its replicas"
        )
    device = params[0].device
    if (groups := topology.carriers(device)) is None:
        raise OptimizerError(
            f"shard_state cannot send weights on {device} over the run's process group; give "
            "topology=stepwell.Topology(group), with the group that DDP uses"
        )
    group = groups[0] if len(groups) == 1 else Group(topology.ranks).handle
    mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=("shard_state",))
    mesh.__class__ = _ReplicaMesh
    return mesh


def by_rows(mesh: DeviceMesh, shape: torch.Size) -> Shard:
    from torch.distributed.tensor import Shard as Cut

    return Shard(mesh, (Cut(0),), shape)


def check_averaged(params: Sequence[Tensor], topology: Topology) -> None:
    """The weights are equal after every gather, so only the gradients can show a missing DDP."""
    digest = hash(tuple(checksums(p.grad for p in params if p.grad is not None)))
    if len(topology.gather(torch.tensor([digest], device="cpu")).unique()) > 1:
        raise OptimizerError(
            "shard_state needs the same gradients on every rank, and they differ; wrap the model "
            "in DDP. If that spans only some ranks, give topology=stepwell.Topology(group)"
        )


def gather_rows(tensors: Sequence[Tensor], mesh: DeviceMesh) -> None:
    """Give every rank each rank's own rows of these whole tensors. All ranks call this."""
    group, ranks = mesh.get_group(), mesh.size()
    bands: list[_Band] = []
    transfers: list[dist.Work | None] = []
    for tensor in map(Tensor.detach, tensors):
        if tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= ranks * _LEAST_IN_PLACE:
            transfers += _sent_in_place(tensor.chunk(ranks), group)
        else:
            bands += _bands(tensor, ranks)
    for bucket in buckets([band.padded(ranks) for band in bands]):
        _gather_bands(bands[bucket], group)
    for transfer in filter(None, transfers):
        transfer.wait()


def buckets(tensors: Sequence[Tensor]) -> Iterator[slice]:
    """Runs of tensors of one dtype and device. Only a run of one exceeds `BUCKET_BYTES`."""
    start = size = 0
    for index, tensor in enumerate(tensors):
        is_alike = (tensor.dtype, tensor.device) == (tensors[start].dtype, tensors[start].device)
        if index > start and not (is_alike and size + tensor.nbytes <= BUCKET_BYTES):
            yield slice(start, index)
            start, size = index, 0
        size += tensor.nbytes
    if tensors:
        yield slice(start, None)


def _sent_in_place(shares: Sequence[Tensor], group: dist.ProcessGroup) -> list[dist.Work | None]:
    """gloo's all-gather copies everything twice, and its broadcasts wait for one another."""
    rank = group.rank()
    others = [peer for peer in range(group.size()) if peer != rank]
    receipts = [dist.irecv(shares[p], group=group, group_src=p) for p in others if p < len(shares)]
    takers = others if rank < len(shares) else []
    return [*receipts, *(dist.isend(shares[rank], group=group, group_dst=p) for p in takers)]


class _Band(NamedTuple):
    """The same rows of each rank's share of a tensor."""

    full: Tensor
    """(ranks, rows, ...), for the first ranks, whose shares have the full height."""
    short: Tensor
    """(rows, ...), for the next rank. Any further ranks have nothing."""

    def padded(self, ranks: int) -> Tensor:
        """A view with the shape that the band takes in a bucket."""
        return self.full[0].expand(ranks, *self.full.shape[1:])


def _bands(tensor: Tensor, ranks: int) -> Iterator[_Band]:
    height = -(-len(tensor) // ranks)
    edge = len(tensor) // height * height
    full, short = tensor[:edge].unflatten(0, (-1, height)), tensor[edge:]
    step = max(1, BUCKET_BYTES // (ranks * tensor[0].nbytes))
    for top in range(0, height, step):
        yield _Band(full[:, top : top + step], short[top : top + step])


def _gather_bands(bands: Sequence[_Band], group: dist.ProcessGroup) -> None:
    rank, ranks = group.rank(), group.size()
    widths = [band.full[0].numel() for band in bands]
    bucket = bands[0].full.new_empty(ranks, sum(widths))
    columns = zip(bands, bucket.split(widths, dim=1), strict=True)
    places = [each.view(band.padded(ranks).shape) for band, each in columns]
    for (full, short), place in zip(bands, places, strict=True):
        if rank <= len(full):
            own = full[rank] if rank < len(full) else short
            place[rank, : len(own)] = own
    dist.all_gather(list(bucket.unbind()), bucket[rank], group=group)
    for (full, short), place in zip(bands, places, strict=True):
        full.copy_(place[: len(full)])
        if len(short):
            short.copy_(place[len(full), : len(short)])
