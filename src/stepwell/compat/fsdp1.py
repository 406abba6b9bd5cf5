"""How FSDP1 lays a model's parameters out in flat shards."""

import gc
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stepwell.errors import TrainingError

WRAPPED_MODULE = "_fsdp_wrapped_module"
"""The attribute under which a wrapper keeps its module, and so a part of parameter names."""


@dataclass(frozen=True)
class FlatSharding:
    """The ranks that share one flat parameter."""

    groups: tuple[dist.ProcessGroup, ...]
    """The group that shards it, after the group that replicates it if the strategy is hybrid."""
    shards: int
    keeps_shapes: bool
    """True only for NO_SHARD with use_orig_params."""


@dataclass(frozen=True)
class Piece:
    """The run of one of the model's own parameters that this rank holds. It may be empty."""

    owners: tuple[tuple[nn.Module, str], ...]
    """Each module and attribute that the parameter had. A tied weight has several."""
    shape: torch.Size
    start: int
    """Where the run begins in the flattened parameter."""
    length: int
    holder: Tensor
    """What an optimizer is given: the flat parameter, or with use_orig_params a view of it."""
    offset: int
    """Where the run begins in `holder`."""


_SHARDINGS = WeakIdKeyDictionary()


def is_wrapper(module: object) -> bool:
    """Until something has imported FSDP, which is slow, there are no wrappers."""
    fsdp = sys.modules.get("torch.distributed.fsdp.fully_sharded_data_parallel")
    return fsdp is not None and issubclass(type(module), fsdp.FullyShardedDataParallel)


def is_managed(param: Tensor) -> bool:
    """Whether `param` is a flat parameter, or a view of one."""
    return "_fsdp_flattened" in vars(param)


def is_flat_parameter(param: Tensor) -> bool:
    """Whether `param` joins several of the model's parameters, as without use_orig_params."""
    return "_is_flat_param" in vars(param)


def sharding_of(param: Tensor) -> FlatSharding | None:
    """None unless FSDP1 manages `param`.

    A parameter has no reference to its wrapper. Unless `note_wrappers` has seen the model, the
    first call therefore looks through all of Python's objects.
    """
    if not is_managed(param):
        return None
    if param not in _SHARDINGS:
        note_wrappers(gc.get_objects())
    if param not in _SHARDINGS:
        raise TrainingError(
            "FSDP1 has flattened a parameter, but its wrapper cannot be found; keep the wrapped "
            "model alive, and pass topology=stepwell.Topology.of(model)"
        )
    sharding: FlatSharding = _SHARDINGS[param]
    return sharding


def note_wrappers(candidates: Iterable[Any]) -> None:
    """Remember the sharding of every FSDP1 wrapper among `candidates`."""
    for wrapper in filter(is_wrapper, candidates):
        if (handle := vars(wrapper).get("_handle")) is None:
            continue
        flat, is_sharded = handle.flat_param, handle.uses_sharded_strategy
        groups = groups_of(wrapper)
        sharding = FlatSharding(
            groups,
            shards=groups[-1].size() if is_sharded else 1,
            keeps_shapes=not is_sharded and flat._params is not None,
        )
        for param in (flat, *(flat._params or ()), *(flat._shared_params or ())):
            _SHARDINGS[param] = sharding


def groups_of(wrapper: Any) -> tuple[dist.ProcessGroup, ...]:
    """The groups over which the wrapper averages gradients."""
    replicating = vars(wrapper).get("_inter_node_pg")
    return (wrapper.process_group,) if replicating is None else (replicating, wrapper.process_group)


def pieces(model: nn.Module) -> Iterator[Piece]:
    """A piece for each parameter that FSDP1 has flattened, in the same order on every rank."""
    wrapper: Any
    for wrapper in filter(is_wrapper, model.modules()):
        if wrapper._handle is None:
            continue
        flat = wrapper._handle.flat_param
        rows = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        for index, (info, shape, shard) in enumerate(rows):
            tied = [
                (other.module, other.param_name)
                for other in flat._shared_param_infos
                if other.prim_module is info.module and other.prim_param_name == info.param_name
            ]
            yield Piece(
                owners=((info.module, info.param_name), *tied),
                shape=shape,
                start=shard.intra_param_start_idx or 0,
                length=shard.numel_in_shard or 0,
                holder=flat if flat._params is None else flat._params[index],
                offset=(shard.offset_in_shard or 0) if flat._params is None else 0,
            )
