"""A run's whole state: its entries, the files that they make, and restoring them together."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from stepwell.checkpoint.entries import half_loaded
from stepwell.checkpoint.entries.base import Entry, Restore, Stateful, parameter_names
from stepwell.checkpoint.entries.deepspeed import ZeroEntry
from stepwell.checkpoint.entries.generators import Generators
from stepwell.checkpoint.entries.loader import LoaderEntry
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.entries.object import ObjectEntry
from stepwell.checkpoint.entries.optimizer import OptimizerEntry
from stepwell.checkpoint.entries.stepper import StepperEntry
from stepwell.checkpoint.foreign.states import prepare_training_state
from stepwell.checkpoint.foreign.trainer import TrainingState
from stepwell.checkpoint.foreign.weights import prepare_foreign_weights
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.format.values import too_deep
from stepwell.checkpoint.native import NativeReader
from stepwell.checkpoint.saved import Reader, read_on_each
from stepwell.checkpoint.stores.manifest import DamagedError
from stepwell.checkpoint.stores.paths import ChangedError, Location
from stepwell.compat.fsdp1 import unflattened
from stepwell.distributed.ranks import ALONE, Ranks
from stepwell.errors import CheckpointError, OptimizerError, listing, warn
from stepwell.names import is_deepspeed, names_of, unwrap
from stepwell.runtime.resume import note_initial_groups
from stepwell.runtime.schedulers import realign_schedulers
from stepwell.stepper.stepper import Stepper

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
ENGINE = ".deepspeed"

Steps = list[tuple[str, Restore]]


def entries_of(
    state: Mapping[str, Stateful], trainable_only: bool | None, ranks: Ranks = ALONE
) -> dict[str, Entry]:
    """An entry for each object. Modules come first, so the rest meets the right weights."""
    for name, target in state.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise CheckpointError(
                f"the state's name {name!r} cannot name a file; use letters, digits, _, . and -"
            )
        if not isinstance(target, Stateful):
            raise CheckpointError(
                f"state[{name!r}] is a {type(target).__name__}; give it state_dict() and "
                "load_state_dict(), or for a DataLoader use torchdata's StatefulDataLoader"
            )
    modules = {name: target for name, target in state.items() if isinstance(target, nn.Module)}
    called = [*modules.values(), *(t.model for t in state.values() if isinstance(t, Stepper))]
    engines = list(dict.fromkeys(filter(is_deepspeed, called)))
    if len(engines) > 1:
        raise CheckpointError("the state has several DeepSpeed engines; give each its own folder")
    entries: dict[str, Entry] = {
        name: ModuleEntry(
            name,
            module,
            trainable_only,
            in_engine=unwrap(module) in map(unwrap, engines),
            main=modules.get("model"),
            optimizers=partial(_names_by_optimizer, state, modules),
            topology=ranks.topology,
        )
        for name, module in modules.items()
    }
    if engines:
        entries[ENGINE] = ZeroEntry(engines[0], ranks.rank, ranks.size)
    for name, target in state.items():
        if isinstance(target, Stepper):
            entries[name] = StepperEntry(f"state/{name}", target, ranks.topology)
        elif isinstance(target, torch.optim.Optimizer):
            entries[name] = OptimizerEntry(
                f"state/{name}", _bare(target), parameter_names(modules), ranks.topology
            )
        elif isinstance(target, DataLoader):
            entries[name] = LoaderEntry(f"state/{name}", target, ranks.rank)
        elif name not in modules:
            entries[name] = ObjectEntry(f"state/{name}", target, ranks.rank)
    return entries


def watch_frozen(state: Mapping[str, Stateful], trainable_only: bool | None, ranks: Ranks) -> None:
    """Note the frozen tensors and the optimizers' options, before training can change them."""
    has_begun = any(
        each.step_count if isinstance(each, Stepper) else each.state
        for each in state.values()
        if isinstance(each, Stepper | torch.optim.Optimizer)
    )
    for entry in entries_of(state, trainable_only, ranks).values():
        if isinstance(entry, ModuleEntry):
            entry.watch(has_begun=has_begun)
        elif isinstance(entry, OptimizerEntry):
            note_initial_groups(entry.target)


def files_of(entries: Mapping[str, Entry], rank: int) -> tuple[Files, Files]:
    """The files that the ranks share, and this rank's own.

    The generators come last, since asking an object for its state may draw from them.
    """
    files: dict[bool, Files] = {False: {}, True: {}}
    for name, entry in (*entries.items(), ("generators", _generators(rank))):
        try:
            files[entry.per_rank] |= entry.files()
        except RecursionError as cause:
            raise too_deep(repr(name)) from cause
    return files[False], files[True]


def restore(
    saved: Reader, state: Mapping[str, Stateful], ranks: Ranks, *, weights_only: bool
) -> None:
    """Load a checkpoint. Whatever can be checked first is, on all ranks, before anything changes.

    If loading then fails, `half_loaded.check` refuses the state until a later one succeeds.
    """
    steps: Steps = []

    def prepare() -> None:
        if isinstance(saved, NativeReader):
            entries = entries_of(state, None, ranks)
            view = saved.as_seen_by(ranks.rank, ranks.size, weights_only=weights_only)
            steps.extend(_from_own(view, entries, ranks, weights_only=weights_only))
        else:
            steps.extend(_from_foreign(saved, state, ranks.rank, weights_only=weights_only))

    def apply() -> None:
        with saved.deferring_errors() if ranks.size > 1 else nullcontext():
            for name, step in steps:
                with _context(saved.folder, name):
                    step()
        for each in state.values():
            if isinstance(each, torch.optim.Optimizer):
                realign_schedulers(_bare(each))

    read_on_each(ranks, prepare)
    targets = [each for each in state.values() if isinstance(each, nn.Module) or not weights_only]
    half_loaded.mark(targets)
    read_on_each(ranks, apply)
    half_loaded.unmark(targets)


def _generators(rank: int) -> ObjectEntry:
    return ObjectEntry("generators", Generators(), rank)


def _from_own(
    saved: NativeReader, entries: Mapping[str, Entry], ranks: Ranks, *, weights_only: bool
) -> Steps:
    folder, manifest, steps = saved.folder, saved.manifest, []
    if weights_only:
        entries = {name: each for name, each in entries.items() if isinstance(each, ModuleEntry)}
        if not entries:
            raise CheckpointError("the state has no module to take the weights; add the model")
    elif unused := sorted(manifest.entries.keys() - {*entries, ENGINE}):
        warn(f"{folder} also holds {listing(map(repr, unused))}, which is not restored")
    if missing := [name for name in entries if name not in manifest.entries]:
        way_out = "use the same names" + ("" if weights_only else ", or weights_only=True")
        raise CheckpointError(
            f"{folder} has no state for {listing(map(repr, missing))}, only for "
            f"{listing(map(repr, manifest.entries), most=16)}; {way_out}"
        )
    for name, entry in entries.items():
        with _context(folder, name):
            if entry.kind != (kind := manifest.entries[name]):
                raise CheckpointError(f"its kind was {kind}, and is now {entry.kind}")
            if isinstance(entry, ModuleEntry):
                steps.append((name, entry.prepare(saved, weights_only=weights_only)))
            else:
                steps.append((name, entry.prepare(saved)))
    if weights_only:
        return steps
    if manifest.ranks == ranks.size > 2 and any(map(_regroups_buckets, entries.values())):
        warn(
            "DDP regroups its buckets after each start, so the next update differs from the "
            "unbroken run's by rounding; to prevent that, give it find_unused_parameters=True"
        )
    if manifest.ranks != ranks.size:
        own = listing(
            [*(repr(n) for n, each in entries.items() if each.per_rank), "the generators"], 9
        )
        warn(
            f"{folder} was saved by {manifest.ranks} ranks, and this run has {ranks.size}. "
            f"Weights and moments are re-split, but each rank had its own state of {own}, so "
            "the data's order and dropout are no longer exact"
        )
    # Ranks that are new keep their generators, rather than repeat another's dropout.
    return (
        [*steps, ("generators", _generators(ranks.rank).prepare(saved))]
        if ranks.rank < manifest.ranks
        else steps
    )


def _regroups_buckets(entry: Entry) -> bool:
    model = entry.target.model if isinstance(entry, StepperEntry) else nn.Module()
    wrappers = (each for each in model.modules() if isinstance(each, DistributedDataParallel))
    return any(each.static_graph or not each.find_unused_parameters for each in wrappers)


def _from_foreign(
    saved: Reader, state: Mapping[str, Stateful], rank: int, *, weights_only: bool
) -> Steps:
    modules = {name: target for name, target in state.items() if isinstance(target, nn.Module)}
    if "model" not in modules and len(modules) != 1:
        raise CheckpointError(f"{saved.folder} has one model's weights; call that entry 'model'")
    name = "model" if "model" in modules else next(iter(modules))
    with _context(saved.folder, name), unflattened(modules[name]):
        steps: Steps = [
            (name, unflattened(modules[name])(prepare_foreign_weights(saved, modules[name])))
        ]
    if weights_only or not isinstance(saved, TrainingState):
        return list(steps)
    with _context(saved.folder, "the training state"):
        bare = {entry: _bare(target) for entry, target in state.items()}
        rest = prepare_training_state(saved, bare, modules[name], rank)
    return [*steps, *(("the training state", step) for step in rest)]


@contextmanager
def _context(folder: Location, name: str) -> Iterator[None]:
    try:
        yield
    except (DamagedError, ChangedError):
        raise  # the caller tries another checkpoint
    except (CheckpointError, OptimizerError, OSError) as cause:
        raise CheckpointError(f"cannot resume {name!r} from {folder}: {cause}") from cause


def _bare(target: Any) -> Any:
    """The optimizer within Accelerate's wrapper."""
    accelerate = sys.modules.get("accelerate.optimizer")
    while accelerate and isinstance(target, accelerate.AcceleratedOptimizer):
        target = target.optimizer
    return target


def _names_by_optimizer(
    state: Mapping[str, Stateful], modules: Mapping[str, nn.Module]
) -> dict[str, Mapping[Tensor, str]]:
    return {
        name: names_of(each.model) if isinstance(each, Stepper) else parameter_names(modules)
        for name, each in state.items()
        if isinstance(each, Stepper | torch.optim.Optimizer)
    }
