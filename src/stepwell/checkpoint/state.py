"""A run's whole state: its entries, the files that they make, and restoring them together."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from stepwell.checkpoint.entries import (
    Entry,
    Files,
    ObjectEntry,
    OptimizerEntry,
    Stateful,
    StepperEntry,
)
from stepwell.checkpoint.generators import Generators
from stepwell.checkpoint.manifest import Manifest
from stepwell.checkpoint.modules import ModuleEntry
from stepwell.errors import CheckpointError, OptimizerError, listing
from stepwell.names import named_parameters
from stepwell.stepper.stepper import Stepper

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_GENERATORS = ObjectEntry("generators", Generators())


def entries_of(state: Mapping[str, Stateful], *, weights_only: bool = False) -> dict[str, Entry]:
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
    entries: dict[str, Entry] = {
        name: ModuleEntry(name, module, cast=weights_only) for name, module in modules.items()
    }
    if weights_only:
        return entries
    for name, target in state.items():
        if isinstance(target, Stepper):
            entries[name] = StepperEntry(f"state/{name}", target)
        elif isinstance(target, torch.optim.Optimizer):
            entries[name] = OptimizerEntry(f"state/{name}", target, _parameter_names(modules))
        elif name not in modules:
            entries[name] = ObjectEntry(f"state/{name}", target)
    return entries


def files_of(entries: Mapping[str, Entry]) -> Files:
    """The generators come last, since asking an object for its state may draw from them."""
    return {
        path: content
        for entry in (*entries.values(), _GENERATORS)
        for path, content in entry.files().items()
    }


def restore(
    folder: Path, manifest: Manifest, entries: Mapping[str, Entry], *, weights_only: bool
) -> None:
    """Load a verified checkpoint. What can be checked is, before anything is changed."""
    if weights_only and not entries:
        raise CheckpointError("the state has no module to take the weights; add the model to it")
    if missing := [name for name in entries if name not in manifest.entries]:
        way_out = "use the same names" + ("" if weights_only else ", or weights_only=True")
        raise CheckpointError(
            f"{folder} has no state for {listing(map(repr, missing))}, only for "
            f"{listing(map(repr, manifest.entries), most=16)}; {way_out}"
        )
    steps = []
    for name, entry in entries.items():
        with _context(folder, name):
            if entry.kind != (saved := manifest.entries[name]):
                raise CheckpointError(f"its kind was {saved}, and is now {entry.kind}")
            steps.append((name, entry.prepare(folder)))
    if not weights_only:
        steps.append(("generators", _GENERATORS.prepare(folder)))
    for name, step in steps:
        with _context(folder, name):
            step()


@contextmanager
def _context(folder: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OptimizerError, OSError) as cause:
        raise CheckpointError(f"cannot resume {name!r} from {folder}: {cause}") from cause


def _parameter_names(modules: Mapping[str, nn.Module]) -> dict[Tensor, str]:
    """Parameters of other modules than "model" carry their entry's name."""
    names: dict[Tensor, str] = {}
    for entry in sorted(modules, key=lambda entry: (entry != "model", entry)):
        for name, param in named_parameters(modules[entry]):
            names.setdefault(param, name if entry == "model" else f"{entry}:{name}")
    return names
