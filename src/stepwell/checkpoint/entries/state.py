"""A run's whole state: the entry for each object, and which of them a resume left half loaded."""

import re
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import data

from stepwell.checkpoint.entries.base import Entry, Stateful
from stepwell.checkpoint.entries.deepspeed import ZeroEntry
from stepwell.checkpoint.entries.loader import LoaderEntry, OwnLoaderEntry
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.entries.object import GENERATORS, Generators, GeneratorsEntry, ObjectEntry
from stepwell.checkpoint.entries.optimizer import OptimizerEntry, StepperEntry
from stepwell.checkpoint.entries.plain import PLAIN, PlainEntry
from stepwell.data.loader import DataLoader
from stepwell.distributed.ranks import ALONE, Ranks
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError, listing
from stepwell.names import is_deepspeed, named_parameters, names_of, unwrap
from stepwell.runtime.groups import parameters_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.stepper.stepper import Stepper

ENGINE = ".deepspeed"
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_WRAPPERS = {
    "accelerate.optimizer": "AcceleratedOptimizer",
    "lightning.fabric.wrappers": "_FabricOptimizer",
    "lightning_fabric.wrappers": "_FabricOptimizer",
    "lightning.pytorch.core.optimizer": "LightningOptimizer",
    "pytorch_lightning.core.optimizer": "LightningOptimizer",
}
"""By module, the classes that only pass an optimizer's state dict on."""
_HALF_LOADED: dict[int, Callable[[], object]] = {}
"""By id, a reference to each object: a weak one, if its class allows that."""


def entries_of(
    state: Mapping[str, object], trainable_only: bool | None = None, ranks: Ranks = ALONE
) -> dict[str, Entry]:
    """An entry for each object, in the order of a save and a resume.

    Modules come first, so that the rest meets the right weights. The generators come last, since
    asking an object for its state may draw from them.
    """
    targets = {name: _checked(name, target) for name, target in state.items() if target is not None}
    modules = {name: each for name, each in targets.items() if isinstance(each, nn.Module)}
    called = [*modules.values(), *(t.model for t in targets.values() if isinstance(t, Stepper))]
    engines = list(dict.fromkeys(filter(is_deepspeed, called)))
    if len(engines) > 1:
        raise CheckpointError("the state has several DeepSpeed engines; give each its own folder")
    topology, rest, saved = ranks.topology, dict[str, Entry](), list(modules.values())
    for name, target in targets.items():
        if isinstance(target, Stepper):
            rest[name] = StepperEntry(name, target, names_of(target.model), topology, saved)
        elif isinstance(target, torch.optim.Optimizer):
            rest[name] = OptimizerEntry(name, target, parameter_names(modules), topology, saved)
        elif isinstance(target, DataLoader):
            rest[name] = OwnLoaderEntry(name, target, ranks.rank, topology)
        elif not isinstance(target, Stateful):
            rest[name] = PlainEntry(name, target, ranks.rank)
        elif name not in modules:
            kind = LoaderEntry if isinstance(target, data.DataLoader) else ObjectEntry
            rest[name] = kind(name, target, ranks.rank)
    names = {name: each.names for name, each in rest.items() if isinstance(each, OptimizerEntry)}
    entries: dict[str, Entry] = {}
    for name, module in modules.items():
        in_engine = unwrap(module) in map(unwrap, engines)
        main = modules.get("model")
        entries[name] = ModuleEntry(name, module, trainable_only, in_engine, main, names, topology)
    if engines:
        entries[ENGINE] = ZeroEntry(ENGINE, engines[0], ranks.rank, ranks.size)
    return entries | rest | {GENERATORS: GeneratorsEntry("generators", Generators(), ranks.rank)}


def parameter_names(modules: Mapping[str, nn.Module]) -> dict[Tensor, str]:
    """Names across all of a state's modules: "fc.bias" in "model", "critic:fc.bias" in "critic"."""
    names: dict[Tensor, str] = {}
    for entry in sorted(modules, key=lambda entry: (entry != "model", entry)):
        for name, param in named_parameters(modules[entry]):
            names.setdefault(param, name if entry == "model" else f"{entry}:{name}")
    return names


def topology_of(state: Mapping[str, object], stated: Topology | None = None) -> Topology:
    """The topology of a run's state: the stated one, or else a Stepper's or an optimizer's."""
    if not isinstance(stated, Topology | None):
        raise CheckpointError(f"topology={stated!r}; give a stepwell.Topology")
    targets = list(map(bare, state.values()))
    known = [each.topology for each in targets if isinstance(each, Stepper | GuardedOptimizer)]
    return (stated or Topology.joined(filter(None, known))).including(
        (each for each in targets if isinstance(each, nn.Module)),
        *(parameters_of(each) for each in targets if isinstance(each, torch.optim.Optimizer)),
    )


def watch(entries: Mapping[str, Entry]) -> None:
    """Note the frozen tensors and the optimizers' options, before training can change them."""
    has_begun = any(each.has_begun for each in entries.values() if isinstance(each, OptimizerEntry))
    for entry in entries.values():
        entry.watch(has_begun=has_begun)


def mark_half_loaded(entries: Mapping[str, Entry]) -> None:
    """No `Checkpoints` may save these objects until they are marked as loaded."""
    for target in _named_targets(entries).values():
        try:
            _HALF_LOADED[id(target)] = weakref.ref(target)
        except TypeError:
            _HALF_LOADED[id(target)] = partial(lambda held: held, target)


def mark_loaded(entries: Mapping[str, Entry]) -> None:
    for target in _named_targets(entries).values():
        _HALF_LOADED.pop(id(target), None)


def half_loaded(entries: Mapping[str, Entry]) -> list[str]:
    targets = _named_targets(entries).items()
    return [
        n for n, each in targets if id(each) in _HALF_LOADED and _HALF_LOADED[id(each)]() is each
    ]


def check_loaded(entries: Mapping[str, Entry]) -> None:
    if names := half_loaded(entries):
        raise CheckpointError(
            f"cannot save {listing(map(repr, names))}, which a failed resume left half loaded; "
            "resume() again, or build the state afresh"
        )


def _named_targets(entries: Mapping[str, Entry]) -> dict[str, object]:
    return {name: each.target for name, each in entries.items() if name not in (ENGINE, GENERATORS)}


def _checked(name: object, target: object) -> object:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise CheckpointError(
            f"the state's name {name!r} cannot name a file; use letters, digits, _, . and -"
        )
    if isinstance(inner := bare(target), (Stateful, *PLAIN)):
        return inner
    way_out = "give it state_dict() and load_state_dict(), or keep its values in a dict"
    if isinstance(inner, data.DataLoader):
        way_out = (
            "it cannot save its position, so use stepwell.DataLoader, which takes the same "
            "arguments, or for a stream torchdata's StatefulDataLoader"
        )
    raise CheckpointError(f"state[{name!r}] is a {type(target).__name__}; {way_out}")


def bare(target: Any) -> object:
    """The optimizer or the loader within a trainer's wrappers."""
    while any(_WRAPPERS.get(each.__module__) == each.__name__ for each in type(target).__mro__):
        target = target.optimizer
    return target._dataloader if type(target).__name__ == "_FabricDataLoader" else target
