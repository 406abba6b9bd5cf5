"""Fitting saved weights to a live module, and streaming them into place.

Whatever the module's own `load_state_dict` takes is taken. Tensors that fit are streamed into the
module's memory. Those that do not are read whole, and left to a module that has loading code.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepwell import migrations
from stepwell.checkpoint.format.lazy import Derived, LazyTensor
from stepwell.checkpoint.layouts.base import Weights
from stepwell.checkpoint.layouts.frozen import differing
from stepwell.checkpoint.layouts.module_state import ModuleState, owner_of
from stepwell.compat import fsdp1, zero
from stepwell.compat.modules import loads_in_its_own_way
from stepwell.distributed.regions import is_sharded
from stepwell.distributed.shards import FlatShard, is_plain, local, shape_of
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError, listing, warn
from stepwell.names import canonical
from stepwell.runtime.checks import check_memory


def prepare_weights(
    target: nn.Module, weights: Weights, topology: Topology | None = None
) -> Callable[[], None]:
    """Check everything; the result then loads."""
    state, exact = ModuleState(target), weights.resumes
    live = state.tensors
    renamed = set(weights.aliases.values()) - live.keys() - state.lazy
    saved = {name: tensor for name, tensor in weights.tensors.items() if name not in renamed}
    saved |= {name: weights.tensors[key] for name, key in weights.aliases.items()}
    misfits = _misfits(state, saved, weights)
    fitting = {name: tensor for name, tensor in saved.items() if name not in misfits}
    for name, tensor in fitting.items():
        if migrations.was_saved_as_bytes(tensor.dtype, dtype := live[name].dtype):
            fitting[name] = Derived(
                tensor.shape, dtype, [tensor], partial(Tensor.view, dtype=dtype)
            )
    recast = _check_tensors(state, fitting, exact=exact)
    if other := differing(live, weights.frozen, topology):
        problem = f"it was trained on another base, as the frozen {listing(other)} differ"
        if exact:
            raise CheckpointError(f"{problem}; load the same base, in the same dtype")
        warn(problem)

    @torch.no_grad()
    def restore() -> None:
        for name, tensor in fitting.items():
            if name in recast:
                live[name].data = torch.empty_like(live[name], dtype=tensor.dtype)
            if state.aliases.get(name) not in fitting or tensor is not fitting[state.aliases[name]]:
                place(tensor, live[name])
        handed = {name: saved[name].read() for name in misfits if name in saved}
        _load_state_dict(state, handed | dict(weights.extra), misfits)

    return restore


def _misfits(state: ModuleState, saved: Mapping[str, LazyTensor], weights: Weights) -> set[str]:
    """The names on which the two sides differ. Each must be under a module with loading code."""
    live, others = state.tensors, {*weights.extra, *weights.frozen}
    missing = [name for name in (*live, *state.extra) if name not in saved and name not in others]
    surplus = [name for name in (*saved, *others) if name not in live and name not in state.extra]
    shapes = [name for name in saved if name in live and saved[name].shape != shape_of(live[name])]
    misfits = {*missing, *surplus, *shapes, *(name for name in saved if name in state.extra)}
    if not misfits or _overrides_loading(state.module):
        return misfits
    loaders = {canonical(n): m for n, m in state.module.named_modules() if loads_in_its_own_way(m)}

    def refused(names: list[str]) -> list[str]:
        return [n for n in names if n in weights.frozen or owner_of(n, loaders) not in loaders]

    problems = []
    if names := refused(missing):
        problems.append(f"it lacks {listing(names)}")
    if names := refused(surplus):
        problems.append(f"it also has {listing(names)}")
    if names := refused(shapes):
        sizes = (f"{n} is {list(saved[n].shape)}, not {list(shape_of(live[n]))}" for n in names)
        problems.append(listing(sizes, most=2))
    if problems:
        raise CheckpointError(
            f"{'; '.join(problems)}; was it saved from another model? To take what fits, give "
            "resume() strict=False"
        )
    return misfits


def _check_tensors(state: ModuleState, saved: Mapping[str, LazyTensor], *, exact: bool) -> set[str]:
    """Refuse tensors that cannot be loaded, and give the buffers that must take the saved dtype.

    A buffer that is assigned under autocast changes its dtype during training.
    """
    buffers, recast = {id(buffer) for buffer in state.module.buffers()}, set()
    for name in saved:
        if (tensor := state.tensors[name]).is_meta:
            raise CheckpointError(f"{name} is on the meta device; call to_empty() first")
        if problem := check_memory(tensor):
            raise CheckpointError(f"{name} {problem}")
        if saved[name].dtype == tensor.dtype:
            continue
        if exact and id(tensor) in buffers and not is_sharded(tensor):
            recast.add(name)
        elif exact:
            raise CheckpointError(
                f"{name} was saved as {saved[name].dtype}, and is now {tensor.dtype}; use the "
                "same dtype, or start a new run from these weights with weights_only=True"
            )
    return recast


def _load_state_dict(state: ModuleState, handed: Mapping[str, Any], misfits: set[str]) -> None:
    """Call the module's `load_state_dict`, so that its hooks run and it takes `handed`.

    The tensors that were streamed into place are passed as they are, and so copy onto themselves.
    """
    module, given = state.module, copy.copy(state.raw)
    is_zero = any(map(zero.is_partitioned, module.parameters()))
    overrides, keys = _overrides_loading(module), {canonical(key): key for key in given}
    for name, key in keys.items():
        is_wrapper = name not in state.extra and not is_plain(local(given[key]))
        if is_zero or name in misfits or name in state.lazy or (is_wrapper and not overrides):
            del given[key]
        elif isinstance(given[key], FlatShard):
            given[key] = given[key].holder
    paths = {canonical(path): path for path, _ in module.named_modules()}
    for name, value in handed.items():
        owner = owner_of(name, paths)
        path = paths[owner].replace("._checkpoint_wrapped_module", "")
        given[keys.get(name, f"{path}.{name[len(owner) :].lstrip('.')}".lstrip("."))] = value
    if is_zero and not given:
        return
    try:
        if overrides and not is_zero:
            module.load_state_dict(given)
            return
        missing, surplus = module.load_state_dict(given, strict=False)
    except RuntimeError as cause:
        reason = " ".join(str(cause).split())
        raise CheckpointError(f"{reason} Was it saved from another model?") from cause
    # torch lists a key that it does not know even if the module's own code has just taken it.
    now = {canonical(key) for key in ModuleState(module).raw} if surplus else set()
    lacking = [key for key in missing if canonical(key) in misfits]
    spare = [key for key in surplus if canonical(key) in misfits - now]
    if lacking or spare:
        problem = f"it lacks {listing(lacking)}" if lacking else f"it also has {listing(spare)}"
        raise CheckpointError(f"{problem}; was it saved from another model?")


def _overrides_loading(module: nn.Module) -> bool:
    return type(module).load_state_dict is not nn.Module.load_state_dict


@torch.no_grad()
def place(saved: LazyTensor, target: Tensor) -> None:
    """Under ZeRO the engine's master must be set too, or it would overwrite the weight."""
    if isinstance(target, FlatShard):
        fsdp1.forget_whole_copy(fsdp1.flat_of(target.holder))
        saved.read_into(target)
        return
    with zero.gathered(target, is_modified=True):
        saved.read_into(target)
    zero.set_master(target, saved.read)
