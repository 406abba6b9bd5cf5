"""Deciding which frozen tensors a checkpoint may leave out, and recognising them later.

A tensor that takes no gradients may still change: an EMA does, and so does a base that an adapter
is merged into. So each is fingerprinted when its module is first seen, and again at every save.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from stepwell import migrations
from stepwell.checkpoint.format.tensors import raw_blocks
from stepwell.checkpoint.layouts.module_state import ModuleState, owner_of, plain_parts
from stepwell.compat import zero
from stepwell.distributed.checksums import fingerprints
from stepwell.distributed.shards import is_plain, local, whole
from stepwell.distributed.topology import Topology
from stepwell.names import Modules, canonical, names_of, unwrap
from stepwell.runtime.checks import check_memory

UNCHECKED = ""
"""In place of the fingerprint of a tensor whose values are out of reach."""

_SCHEME = "sum:"


@dataclass
class _History:
    first: dict[str, tuple[torch.dtype, str]] = field(default_factory=dict)
    """Each frozen tensor's dtype and fingerprint when it was first seen."""
    trained: set[str] = field(default_factory=set)
    """The parameters that have taken gradients at any time since."""
    changed: set[str] = field(default_factory=set)


_HISTORIES: WeakKeyDictionary[nn.Module, _History] = WeakKeyDictionary()
_FLAGS: WeakKeyDictionary[nn.Module, dict[str, set[bool]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Frozen:
    unchanged: dict[str, str]
    """The fingerprints of the frozen tensors that are as they were first seen."""
    changed: set[str]
    trained: set[str]


def toggled(target: nn.Module, also: Iterable[str] = ()) -> dict[str, bool]:
    """`requires_grad` of the parameters that have been seen both ways, and of `also`."""
    seen = _FLAGS.setdefault(_lasting(target), {})
    seen |= {name: {False, True} for name in also}
    flags = {name: param.requires_grad for param, name in names_of(target).items()}
    for name, flag in flags.items():
        seen.setdefault(name, set()).add(flag)
    return {name: flag for name, flag in flags.items() if len(seen[name]) > 1}


def is_watched(target: nn.Module) -> bool:
    return _lasting(target) in _HISTORIES


def examine(state: ModuleState, topology: Topology | None, *, is_late: bool = False) -> Frozen:
    """Compare the frozen tensors with how they were at the first call. All ranks call this.

    `is_late` says that this is the first call, and that training has begun. A module with nothing
    to train may then be an EMA that has moved already, so all of it counts as changed.
    """
    history = _HISTORIES.setdefault(_lasting(state.target), _History())
    trained, frozen = _by_role(state)
    history.trained |= trained
    names = [name for name in state.tensors if name in frozen and name not in history.trained]
    marks = _marks(
        {name: state.tensors[name] for name in names if name not in state.aliases}, topology
    )
    if is_late and not trained:
        history.changed |= frozen
    unchanged = {}
    for name in names:
        dtype, mark = state.tensors[name].dtype, marks[state.aliases.get(name, name)]
        first_dtype, first_mark = history.first.get(name, (None, UNCHECKED))
        if first_mark == UNCHECKED or first_dtype != dtype:  # loaded or cast since, by the script
            history.first[name] = dtype, mark
        if history.first[name][1] != mark:
            history.changed.add(name)
        elif name not in history.changed:
            unchanged[name] = mark
    live = state.tensors.keys()
    return Frozen(unchanged, history.changed & live, history.trained & live)


def _lasting(target: nn.Module) -> nn.Module:
    """The key for a module's history, which stays the same however `target` is wrapped later."""
    return target if isinstance(target, Modules) else unwrap(target)


def _marks(tensors: Mapping[str, Tensor], topology: Topology | None) -> dict[str, str]:
    """A fingerprint for each tensor, the same however it is sharded."""
    reachable = {name: tensor for name, tensor in tensors.items() if _has_values(tensor)}
    marks = {name: _SCHEME + mark for name, mark in fingerprints(reachable, topology).items()}
    return dict.fromkeys(tensors, UNCHECKED) | marks


def differing(
    tensors: Mapping[str, Tensor], marks: Mapping[str, str], topology: Topology | None = None
) -> list[str]:
    """The names of those `tensors` that do not have the fingerprint in `marks`."""
    checked = {
        n: tensors[n] for n in marks if marks[n] and n in tensors and _has_values(tensors[n])
    }
    found = _marks(
        {n: tensor for n, tensor in checked.items() if marks[n].startswith(_SCHEME)}, topology
    )
    for name in (name for name in checked if name not in found):
        values = whole(checked[name].detach())
        found[name] = migrations.first_fingerprint(values, raw_blocks(values))
    return [name for name in checked if found[name] != marks[name]]


def _by_role(state: ModuleState) -> tuple[set[str], set[str]]:
    """The names of the trained tensors, and of the frozen ones. Buffers are neither.

    A tensor that a state dict adds, such as bitsandbytes' scales, is frozen if its module is.
    """
    modules = {canonical(path): each for path, each in state.module.named_modules()}
    averages = [each for each in modules.values() if isinstance(each, AveragedModel)]
    averaged = {id(param) for each in averages for param in each.parameters()}
    roles: dict[str | None, bool | None] = {}
    for buffer in state.module.buffers():
        roles |= dict.fromkeys(_names(state, buffer))
    for param in state.module.parameters():
        roles |= dict.fromkeys(_names(state, param), param.requires_grad or id(param) in averaged)
    trained, frozen = set[str](), set[str]()
    for name in state.tensors:
        if (first := state.aliases.get(name, name)) in roles:
            is_trained = roles[first]
        else:
            params = list(modules[owner_of(name, modules)].parameters())
            is_trained = False if params and not any(p.requires_grad for p in params) else None
        if is_trained is not None:
            (trained if is_trained else frozen).add(name)
    return trained, frozen


def _names(state: ModuleState, tensor: Tensor) -> list[str | None]:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return []
    return [state.find(part) for _, part in plain_parts("", tensor)]


def _has_values(tensor: Tensor) -> bool:
    """Offloaded weights have no memory, and ZeRO-3's are with the engine."""
    if tensor.is_meta or zero.is_partitioned(tensor):
        return False
    return is_plain(local(tensor)) and not check_memory(tensor)
