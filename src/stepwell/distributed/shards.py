"""Where a tensor's values are, and the few reductions over ranks that need to know."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from stepwell.compat import fsdp1
from stepwell.compat.devices import widest_float
from stepwell.errors import TrainingError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def world_size() -> int:
    """The number of processes in this run."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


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


def by_own_shape(param: Tensor) -> Tensor:
    """A `FlatShard` for one of FSDP1's flattened views, and any other tensor as it is."""
    if (piece := fsdp1.piece_of(param)) is None:
        return param
    return FlatShard(fsdp1.run_of(param), piece.start, piece.shape, param)


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` holds its own values, unlike a DTensor or another wrapper subclass."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Importing the class is slow, and until something has, there are none."""
    module = sys.modules.get("torch.distributed.tensor._api")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, which shares its memory."""
    if type(tensor) is Tensor or type(tensor) is Parameter:
        return tensor
    if not is_dtensor(tensor):
        return tensor.run if type(tensor) is FlatShard else tensor
    part: Tensor = tensor._local_tensor
    if type(part) is Tensor:  # even an import that has been done is slow, for every tensor
        return part
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return part.wait() if isinstance(part, AsyncCollectiveTensor) else part


def whole(tensor: Tensor) -> Tensor:
    """All of the tensor, on its own device. If it is sharded, every rank must call this.

    An offloaded shard travels on the device of its process group, as NCCL takes no CPU tensor.
    """
    if isinstance(tensor, FlatShard):
        return fsdp1.gathered(tensor.run, tensor.start, tensor.shape, tensor.holder)
    if not is_dtensor(tensor):
        return tensor
    if tensor.dtype == torch.int16:  # a weight's hidden bits, for which no backend has a type
        shard = Shard(tensor.device_mesh, tensor.placements, tensor.shape)
        return whole(shard.wrap(local(tensor).view(torch.float16))).view(torch.int16)
    device, mesh_device = local(tensor).device, tensor.device_mesh.device_type
    if device.type == mesh_device:
        return local(tensor.full_tensor())
    return whole(tensor.to(mesh_device)).to(device)


def shape_of(param: Tensor) -> torch.Size:
    """The whole parameter's shape. ZeRO-3 leaves an empty tensor, and FSDP1 a flat one."""
    if (piece := fsdp1.piece_of(param)) is not None:
        return piece.shape
    return torch.Size(vars(param).get("ds_shape", param.shape))


def settled_gradient(param: Tensor) -> Tensor | None:
    """Its gradient, placed as it is. Tensor parallelism may leave one as partial sums."""
    grad = param.grad
    if is_dtensor(grad) and is_dtensor(param) and grad.placements != param.placements:
        param.grad = grad = grad.redistribute(placements=param.placements)
    return grad


def gathered(vector: Tensor) -> Tensor:
    """A row for each rank's `vector`, in one collective, on the vector's device."""
    device = vector.device
    if f"{device.type}:" not in dist.get_backend_config():  # as for offloaded gradients and NCCL
        device = torch.device(dist.get_backend_config().partition(":")[0])
    rows = vector.new_empty((world_size(), len(vector)), device=device)
    dist.all_gather(list(rows.unbind()), vector.to(device))
    return rows.to(vector.device)


@dataclass(frozen=True)
class Shard:
    """This rank's block of a tensor that a mesh shares."""

    mesh: "DeviceMesh"
    placements: tuple[Any, ...]
    whole: torch.Size

    @property
    def cuts(self) -> dict[int, int]:
        """Into how many parts each dimension that is cut is."""
        cuts: dict[int, int] = {}
        for index, placement in self._cutting:
            cuts[placement.dim] = cuts.get(placement.dim, 1) * self.mesh.size(index)
        return cuts

    @property
    def replicas(self) -> float:
        """How many of the run's ranks hold this same block."""
        return world_size() / prod(self.cuts.values())

    @property
    def shape(self) -> torch.Size:
        return torch.Size(_block(self)[0])

    @property
    def offset(self) -> tuple[int, ...]:
        return _block(self)[1]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.shape, strict=True))

    def wrap(self, part: Tensor) -> "DTensor":
        """`part`, as this rank's block of the whole. It stays on its device."""
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        meta = TensorMeta(self.whole, torch.empty(self.whole, device="meta").stride(), part.dtype)
        return DTensor(part, DTensorSpec(self.mesh, self.placements, meta), requires_grad=False)

    def of_matrix(self, shape: tuple[int, ...]) -> "Shard":
        """The same cuts on a matrix that has this tensor's rows. A vector is one row."""
        if len(self.whole) > 1:
            return replace(self, whole=torch.Size(shape))
        from torch.distributed.tensor import Shard as Cut

        placements = tuple(each if each.is_replicate() else Cut(1) for each in self.placements)
        return Shard(self.mesh, placements, torch.Size(shape))

    def add_up(self, parts: Tensor) -> Tensor:
        """The sum of `parts` over the ranks that hold different blocks."""
        groups = [self.mesh.get_group(index) for index, _ in self._cutting]
        return add_up(parts, groups, torch.device(self.mesh.device_type))

    @property
    def _cutting(self) -> list[tuple[int, Any]]:
        numbered = enumerate(self.placements)
        return [(i, p) for i, p in numbered if not p.is_replicate() and self.mesh.size(i) > 1]


def gather(own: Tensor, groups: Sequence[dist.ProcessGroup], device: torch.device) -> Tensor:
    """Every rank's tensor, stacked. It travels on `device`, and float64 does so as its bits."""
    rows = (own.view(torch.int64) if own.dtype == torch.float64 else own).to(device)[None]
    for group in reversed(groups):
        part, rows = rows, rows.new_empty((group.size(), *rows.shape))
        dist.all_gather(list(rows.unbind()), part.contiguous(), group=group)
        rows = rows.flatten(0, 1)
    return rows.to(own.device).view(own.dtype)


def add_up(own: Tensor, groups: Sequence[dist.ProcessGroup], device: torch.device) -> Tensor:
    """The sum of every rank's tensor, which may overwrite `own`. It travels on `device`."""
    if own.dtype == torch.float64 != widest_float(device):
        return gather(own, groups, device).sum(0)
    total = own.to(device).contiguous()
    for group in groups:
        dist.all_reduce(total, group=group)
    return total.to(own.device)


def block_of(tensor: Tensor, shard: Shard | None) -> Tensor:
    """This rank's block, which shares the memory. A plain tensor is taken for the whole."""
    if shard is None or is_dtensor(tensor):
        return local(tensor)
    return tensor.detach()[shard.slices]


def shard_of(tensor: Tensor) -> Shard | None:
    return (
        Shard(tensor.device_mesh, tensor.placements, tensor.shape) if is_dtensor(tensor) else None
    )


@lru_cache(maxsize=4096)
def _block(shard: Shard) -> tuple[tuple[int, ...], tuple[int, ...]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, offset = compute_local_shape_and_global_offset(shard.whole, shard.mesh, shard.placements)
    return tuple(shape), tuple(offset)
