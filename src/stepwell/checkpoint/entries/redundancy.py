"""torch's ZeroRedundancyOptimizer, saved as any optimizer is: each rank writes what it holds."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from stepwell.compat import zero_redundancy
from stepwell.distributed.shards import FlatShard
from stepwell.distributed.topology import Topology
from stepwell.optim.copies import MasterCopies
from stepwell.runtime.groups import parameters_of
from stepwell.runtime.state_dicts import unpack

if TYPE_CHECKING:
    from torch.distributed.optim import ZeroRedundancyOptimizer


class _Form(NamedTuple):
    """What the other ranks know of a state tensor."""

    shape: torch.Size
    dtype: torch.dtype


@contextmanager
def unconsolidated(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside the block such an optimizer gives a state dict of shards. All ranks call this."""
    if (wrapper := _wrapper_in(optimizer)) is None:
        yield
        return
    vars(wrapper)["state_dict"] = _sharded_state_dict(wrapper).copy
    try:
        yield
    finally:
        del vars(wrapper)["state_dict"]


def held_elsewhere(optimizer: torch.optim.Optimizer) -> set[Tensor]:
    """The parameters whose state only other ranks need to read."""
    if (wrapper := _wrapper_in(optimizer)) is None:
        return set()
    return set(parameters_of(wrapper)) - set(parameters_of(zero_redundancy.inner_of(wrapper)))


def _wrapper_in(optimizer: torch.optim.Optimizer) -> "ZeroRedundancyOptimizer | None":
    inner = optimizer.inner if isinstance(optimizer, MasterCopies) else optimizer
    return inner if zero_redundancy.is_wrapper(inner) else None


def _sharded_state_dict(wrapper: "ZeroRedundancyOptimizer") -> StateDict:
    """It has every parameter's state. A tensor's one shard is all of it, on its owner's rank."""
    inner, params = zero_redundancy.inner_of(wrapper), parameters_of(wrapper)
    saved, places = unpack(inner.state_dict()), {param: at for at, param in enumerate(params)}
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    pairs = zip(parameters_of(inner), keys, strict=True)
    own = {places[param]: saved["state"][key] for param, key in pairs if key in saved["state"]}
    outline = {at: {name: _outlined(value) for name, value in own[at].items()} for at in own}
    with closing(Topology(wrapper.process_group).side_group()) as ranks:
        states = {at: each[at] for each in ranks.gather_objects(outline) for at in each}
    for at, state in states.items():
        for name, form in state.items():
            if isinstance(form, _Form):
                run = own[at][name].flatten() if at in own else torch.empty(0, dtype=form.dtype)
                state[name] = FlatShard(run, 0, form.shape, params[at])
    groups = [
        {**options, "params": [places[param] for param in group["params"]]}
        for options, group in zip(saved["param_groups"], wrapper.param_groups, strict=True)
    ]
    return {**saved, "state": dict(sorted(states.items())), "param_groups": groups}


def _outlined(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return _Form(value.shape, value.dtype) if value.dim() else value.to("cpu", copy=True)
