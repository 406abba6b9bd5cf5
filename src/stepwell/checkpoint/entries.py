"""Turning each kind of object in a run's state into files, and back."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor

from stepwell.checkpoint.tensors import check_storable, open_tensors
from stepwell.checkpoint.values import decode, encode
from stepwell.optim.named import (
    Names,
    check_same_groups,
    check_same_parameters,
    load_named_state_dict,
    named_state_dict,
)
from stepwell.stepper.stepper import Stepper

Files = dict[str, bytes | dict[str, Tensor]]
"""Contents by relative path: bytes, or the tensors of a safetensors file."""

Restore = Callable[[], None]


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class Entry(Protocol):
    kind: ClassVar[str]

    def files(self) -> Files:
        """What to write. The tensors are the live ones, not copies."""

    def prepare(self, folder: Path) -> Restore:
        """Read and check the saved state, changing nothing. The result puts it in place."""


def state_files(stem: str, state: object) -> Files:
    """`stem`.json, and `stem`.safetensors if there are tensors."""
    name = Path(stem).name
    data, tensors = encode(state, name)
    check_storable(tensors, name)
    files: Files = {f"{stem}.json": json.dumps(data, allow_nan=False).encode()}
    if tensors:
        files[f"{stem}.safetensors"] = tensors
    return files


def read_state(folder: Path, stem: str) -> Any:
    data = json.loads((folder / f"{stem}.json").read_bytes())
    if not (path := folder / f"{stem}.safetensors").exists():
        return decode(data, dict[str, Tensor]().__getitem__)
    with open_tensors(path) as file:
        return decode(data, file.get_tensor)


@dataclass(frozen=True)
class ObjectEntry:
    """Anything with a state dict."""

    kind: ClassVar[str] = "object"
    stem: str
    target: Stateful

    def files(self) -> Files:
        return state_files(self.stem, self.target.state_dict())

    def prepare(self, folder: Path) -> Restore:
        state = read_state(folder, self.stem)

        def restore() -> None:
            self.target.load_state_dict(state)
            # A loader that applies its state lazily draws a seed from torch's generator when it
            # does. Asking for its state makes that happen now, before the generators are restored.
            self.target.state_dict()

        return restore


@dataclass(frozen=True)
class OptimizerEntry:
    kind: ClassVar[str] = "optimizer"
    stem: str
    target: torch.optim.Optimizer
    names: Names

    def files(self) -> Files:
        return state_files(self.stem, named_state_dict(self.target, self.names))

    def prepare(self, folder: Path) -> Restore:
        state: Mapping[str, Any] = read_state(folder, self.stem)
        check_same_parameters(self.target, self.names, state)
        check_same_groups(self.target, self.names, state)
        return lambda: load_named_state_dict(self.target, self.names, state, assign=True)


@dataclass(frozen=True)
class StepperEntry:
    kind: ClassVar[str] = "stepper"
    stem: str
    target: Stepper

    def files(self) -> Files:
        return state_files(self.stem, self.target.state_dict())

    def prepare(self, folder: Path) -> Restore:
        state = read_state(folder, self.stem)
        self.target.check_state_dict(state)
        return lambda: self.target.load_state_dict(state, assign=True)
