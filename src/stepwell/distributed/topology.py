"""`Topology`: which ranks make up a run, and what each of them holds."""

import copy
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from stepwell.compat import fsdp1, fsdp2
from stepwell.compat.groups import timeout_of
from stepwell.distributed import shards
from stepwell.distributed.groups import Group, SideGroup
from stepwell.distributed.shards import FlatShard, is_dtensor, local, shard_of, world_size
from stepwell.errors import TrainingError, listing
from stepwell.names import all_names

Part = nn.Module | Tensor
Kind = Literal["replica", "shard", "per_rank"]


class _Span:
    """A set of ranks, and the groups that reach them all: one for each dimension of a mesh."""

    def __init__(self, groups: Iterable[Group], ranks: Iterable[int] = ()) -> None:
        self.groups = tuple(group for group in groups if len(group) > 1)
        self.ranks = tuple(ranks)

    @classmethod
    def of(cls, source: dist.ProcessGroup | DeviceMesh) -> Self:
        if isinstance(source, dist.ProcessGroup):
            group = Group.of(source)
            return cls([group], group.ranks)
        if not isinstance(source, DeviceMesh) or source.get_coordinate() is None:
            raise TrainingError(
                f"{source!r} is no process group or mesh with this rank in it; give each rank its "
                "own run's group"
            )
        return cls(map(Group.of, source.get_all_groups()), source.mesh.flatten().tolist())

    @classmethod
    def world(cls) -> Self:
        world = dist.group.WORLD if world_size() > 1 else None
        return cls([], [0]) if world is None else cls.of(world)


class Topology:
    """Which ranks make up a run, and whether they hold replicas, shards or different tensors.

    stepwell infers it from DDP and FSDP wrappers and from the meshes of DTensors. Pass one as
    `topology=` to an optimizer, a `Stepper` or `Checkpoints` to state what cannot be inferred.

    Args:
        group: The process group or mesh of the whole run. By default, the ranks that the model's
            wrappers and meshes reach, and the default group if there are none.
        per_rank: Modules or tensors that differ from rank to rank, such as each rank's experts.
            A mapping gives each of them the group of the ranks that hold the same one.
        pipeline: The group or mesh with one rank of each pipeline stage.
    """

    _data: tuple[int, int] | None = None
    """How many ranks the widest wrapper averages over, and this one's place among them."""

    def __init__(
        self,
        group: dist.ProcessGroup | DeviceMesh | None = None,
        *,
        per_rank: Part | Iterable[Part] | Mapping[Part, dist.ProcessGroup | DeviceMesh] = (),
        pipeline: dist.ProcessGroup | DeviceMesh | None = None,
    ) -> None:
        self._stated = None if group is None else _Span.of(group)
        self._pipeline = None if pipeline is None else _Span.of(pipeline)
        self._parts: list[tuple[Part, _Span | None]] = []
        for part in [per_rank] if isinstance(per_rank, nn.Module | Tensor) else per_rank:
            if not isinstance(part, nn.Module | Tensor):
                raise TrainingError(
                    f"per_rank has {part!r}; give the modules or tensors themselves"
                )
            holders = _Span.of(per_rank[part]) if isinstance(per_rank, Mapping) else None
            self._parts.append((part, holders))
        self._seen: dict[tuple[int, ...], _Span] = {}
        self._has_shards = False
        self._device: torch.device | None = None
        self._side: SideGroup | None = None
        self._settle()

    @classmethod
    def of(cls, *sources: Part | Iterable[Part]) -> Self:
        """The topology that can be inferred from these modules or parameters."""
        return cls().including(*sources)

    @classmethod
    def joined(cls, topologies: Iterable["Topology"]) -> Self:
        """All that these topologies state and know, as for several optimizers of one run."""
        result = cls()
        for each in topologies:
            result._stated = result._stated or each._stated
            result._pipeline = result._pipeline or each._pipeline
            result._parts += each._parts
            result._seen |= each._seen
            result._has_shards |= each._has_shards
            result._data = max(filter(None, [result._data, each._data]), default=None)
        result._settle()
        return result

    def including(self, *sources: Part | Iterable[Part]) -> Self:
        """A copy that also knows the wrappers and meshes of these modules or parameters.

        It involves no other rank. Give it all the parameters, not only those with a gradient, so
        that every rank comes to the same result.
        """
        result = copy.copy(self)
        result._seen, result._device = dict(self._seen), None
        for source in sources:
            for part in [source] if isinstance(source, nn.Module | Tensor) else source:
                result._observe(part)
        result._device = result._device or self._device
        result._settle()
        return result

    @property
    def ranks(self) -> tuple[int, ...]:
        """The run's global ranks."""
        return self._span.ranks

    @property
    def size(self) -> int:
        return len(self._span.ranks)

    @property
    def rank(self) -> int:
        """This process's place among `ranks`."""
        return self.ranks.index(dist.get_rank()) if self.size > 1 else 0

    @property
    def stages(self) -> int:
        """How many ranks make up one pipeline; 1 if there is none."""
        return 1 if self._pipeline is None else len(self._pipeline.ranks)

    @property
    def stage(self) -> int:
        """This rank's place in its pipeline."""
        return 0 if self._pipeline is None else self._pipeline.ranks.index(dist.get_rank())

    @property
    def data_ranks(self) -> int:
        """How many ranks read different data. Those of one pipeline or tensor read the same."""
        return self.size // self.stages if self._data is None else self._data[0]

    @property
    def data_rank(self) -> int:
        """This process's place among those."""
        if self._data is not None:
            return self._data[1]
        if self._pipeline is None or self.stages == 1:
            return self.rank
        first, second = sorted(map(self.ranks.index, self._pipeline.ranks))[:2]
        return first // ((second - first) * self.stages) * (second - first) + first % (
            second - first
        )

    @property
    def is_split(self) -> bool:
        """Whether no rank holds all the parameters, so that a global norm needs the other ranks."""
        return self.size > 1 and (self._has_shards or self.has_own_parts)

    @property
    def has_own_parts(self) -> bool:
        """Whether ranks hold different modules, as pipeline stages or their own experts."""
        return bool(self._parts) or self.stages > 1

    def kind(self, tensor: Tensor) -> Kind:
        """Whether the ranks that have `tensor` hold all of it, a shard, or each their own."""
        if id(tensor := _held(tensor)) in self._own:
            return "per_rank"
        return "shard" if _shards(tensor) > 1 else "replica"

    def replicas(self, tensor: Tensor) -> float:
        """How many of the run's ranks hold the same values as this rank does in `tensor`."""
        if id(tensor := _held(tensor)) not in self._own:
            return self.size / self.stages / _shards(tensor)
        if (holders := self.holders(tensor)) is not None:
            return len(holders) / _shards(tensor)
        return 1

    def holders(self, tensor: Tensor) -> tuple[int, ...] | None:
        """The global ranks that share a sharded or per-rank tensor. None if nothing names any."""
        tensor = _held(tensor)
        span = self._own.get(id(tensor)) or next(_spans_of(tensor), None)
        return None if span is None else span.ranks

    def peers(self, tensor: Tensor) -> Hashable:
        """A value that is equal on the ranks that should agree on `tensor`, and on no others."""
        if self.kind(tensor) == "per_rank":
            return self.holders(tensor) or (self.ranks[self.rank],)
        return self.stage

    def note_changes(self) -> None:
        """Look again at the per-rank modules, after some of their parameters were replaced."""
        self._settle()

    @staticmethod
    def is_flattened(param: Tensor) -> bool:
        """Whether FSDP1 has taken away the parameter's shape."""
        sharding = fsdp1.sharding_of(param)
        return sharding is not None and not sharding.keeps_shapes

    def gather(self, vector: Tensor) -> Tensor:
        """A row for each rank's `vector`, the same on all ranks and on the vector's device.

        The rows travel on the parameters' device, so a rank that has no gradients may pass a CPU
        vector. Where the run's group cannot carry that device, as with offloaded shards and NCCL,
        they go over the gloo side group.
        """
        if (handles := self.carriers(device := self._device or vector.device)) is None:
            return self.host_group.gather(vector.cpu()).to(vector.device)
        return shards.gather(vector, handles, device)

    def add_up(self, vector: Tensor) -> Tensor:
        """The sum of every rank's `vector`. It travels as in `gather`."""
        if (handles := self.carriers(device := self._device or vector.device)) is None:
            return self.gather(vector).sum(0)
        return shards.add_up(vector.clone(), handles, device)

    def side_group(self, *, private: bool = False) -> SideGroup:
        """The run's gloo group, with the timeout of the run's own group.

        All the run's ranks call this, and close the result. A `private` group is a new one, for
        another thread's use.
        """
        timeout = max((timeout_of(group.handle) for group in self._span.groups), default=None)
        return (SideGroup if private else SideGroup.shared)(self.ranks, timeout)

    @property
    def host_group(self) -> SideGroup:
        """A side group that is kept for the rest of the run. All ranks ask for it together."""
        self._side = self._side or self.side_group()
        return self._side

    def __repr__(self) -> str:
        ranks = listing(map(str, self.ranks), most=8)
        return f"<Topology of ranks {ranks}: {self.stages} stage(s), {len(self._own)} per-rank>"

    def __copy__(self) -> Self:
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        return result

    def __getstate__(self) -> dict[str, Any]:
        """A module's tensors stand for it, so that pickling an optimizer takes no model along."""
        parts = [(tensor, span) for part, span in self._parts for tensor in _tensors(part)]
        return {**vars(self), "_parts": parts, "_own": {}, "_side": None, "_span": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._settle()

    def carriers(self, device: torch.device) -> list[dist.ProcessGroup] | None:
        """The groups that reach the whole run, if they take tensors on `device`."""
        handles = [group.handle for group in self._span.groups]
        takes = all(f"{device.type}:" in dist.get_backend_config(each) for each in handles)
        return handles if takes else None

    def _observe(self, part: Part) -> None:
        if isinstance(part, nn.Module):
            modules = list(part.modules())
            fsdp1.note_wrappers(modules)
            for module in modules:
                if isinstance(module, DistributedDataParallel):
                    self._note(_Span.of(module.process_group))
            if wrapped := list(filter(None, map(_averaged_over, modules))):
                self._note_data(max(wrapped, key=lambda groups: prod(g.size() for g in groups)))
            elif any(map(is_dtensor, part.parameters())):  # tensor parallelism alone
                self._note_data([])
        for tensor in part.parameters() if isinstance(part, nn.Module) else [part]:
            if self._device is None and not tensor.is_meta:
                self._device = local(tensor).device
            for span in _spans_of(tensor := _held(tensor)):
                self._note(span)
                self._has_shards = self._has_shards or _shards(tensor) > 1

    def _note(self, span: _Span) -> None:
        self._seen.setdefault(tuple(sorted(span.ranks)), span)

    def _note_data(self, groups: Sequence[dist.ProcessGroup]) -> None:
        size, place = 1, 0
        for group in groups:
            size, place = size * group.size(), place * group.size() + group.rank()
        self._data = max(self._data or (0, 0), (size, place))

    def _settle(self) -> None:
        self._own = {id(tensor): span for part, span in self._parts for tensor in _tensors(part)}
        span = self._stated or self._inferred()
        for ranks in [*self._seen, *([self._pipeline.ranks] if self._pipeline else [])]:
            if outside := sorted(set(ranks) - set(span.ranks)):
                raise TrainingError(
                    f"the model also spans ranks {listing(map(str, outside))}, which the "
                    "topology's group leaves out; give it the group of the whole run"
                )
        self._span: _Span = span
        if self._side is not None and self._side.ranks != span.ranks:
            self._side = None

    def _inferred(self) -> _Span:
        spans = list(self._seen.values())
        widest = [s for s in spans if not any(set(s.ranks) < set(other.ranks) for other in spans)]
        if len(widest) == 1 and not self._parts and self._pipeline is None:
            (span,) = widest
            if len(span.ranks) < world_size():
                if len(span.ranks) < prod(map(len, span.groups)):
                    raise TrainingError(_UNKNOWN_RUN)
                return span
        elif len(widest) > 1 and prod(len(s.ranks) for s in widest) * self.stages < world_size():
            raise TrainingError(_UNKNOWN_RUN)
        return _Span.world()


_UNKNOWN_RUN = (
    "the model's process groups do not show which ranks make up this run; state them with "
    "topology=stepwell.Topology(group)"
)
_MESH_SPANS = WeakIdKeyDictionary()  # thousands of parameters share a few meshes


def _tensors(part: Part) -> list[Tensor]:
    if isinstance(part, Tensor):
        return [part]
    return [*all_names(part), *part.parameters(), *part.buffers()]


def _averaged_over(module: nn.Module) -> Sequence[dist.ProcessGroup]:
    """The groups of a data-parallel wrapper, and none for any other module."""
    if isinstance(module, DistributedDataParallel):
        return [module.process_group]
    if fsdp1.is_wrapper(module):
        return fsdp1.groups_of(module)
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and needless until then
    units = fsdp2.parameter_groups(module) if fsdp and isinstance(module, fsdp.FSDPModule) else []
    meshes = [unit.mesh_info.mesh for unit in units]
    return max(meshes, key=DeviceMesh.size).get_all_groups() if meshes else []


def _held(tensor: Tensor) -> Tensor:
    return tensor.holder if isinstance(tensor, FlatShard) else tensor


def _shards(tensor: Tensor) -> int:
    if (shard := shard_of(tensor)) is not None:
        return prod(shard.cuts.values())
    sharding = fsdp1.sharding_of(tensor)
    return 1 if sharding is None else sharding.shards


def _spans_of(tensor: Tensor) -> Iterator[_Span]:
    if is_dtensor(tensor):
        mesh = tensor.device_mesh
        if mesh not in _MESH_SPANS:
            _MESH_SPANS[mesh] = _Span.of(mesh)
        yield _MESH_SPANS[mesh]
    elif (sharding := fsdp1.sharding_of(tensor)) is not None:
        groups = list(map(Group.of, sharding.groups))
        if prod(map(len, groups)) == world_size():
            yield _Span.world() if len(groups) > 1 else _Span(groups, groups[0].ranks)
        else:  # a hybrid strategy's two groups name only this rank's row and column
            yield _Span(groups, sorted({rank for group in groups for rank in group.ranks}))
