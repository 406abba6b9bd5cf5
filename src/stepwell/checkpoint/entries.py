"""Turning each kind of object in a run's state into files, and back."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor

from stepwell.checkpoint.own import Own
from stepwell.checkpoint.stored import Stored
from stepwell.checkpoint.tensors import Files, check_storable
from stepwell.checkpoint.values import encode, read_all
from stepwell.distributed.shards import is_dtensor, is_plain, local, rank, shard_of
from stepwell.errors import CheckpointError
from stepwell.names import names_of
from stepwell.precision.fields import field_shard
from stepwell.runtime.named import (
    Names,
    check_same_groups,
    check_same_parameters,
    load_named_state_dict,
    named_state_dict,
)
from stepwell.stepper.stepper import Stepper

Restore = Callable[[], object]


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class Entry(Protocol):
    kind: ClassVar[str]
    per_rank: ClassVar[bool]
    """Whether each rank writes its own. If not, all give the same files, and share the writing."""

    def files(self) -> Files:
        """What to write. The tensors are the live ones, not copies."""

    def prepare(self, saved: Own) -> Restore:
        """Check the saved state, changing nothing. The result puts it in place."""


def state_files(stem: str, state: object) -> Files:
    """`stem`.json, and `stem`.safetensors if there are tensors."""
    name = Path(stem).name
    data, tensors = encode(state, name)
    check_storable(tensors, name)
    files: Files = {f"{stem}.json": json.dumps(data, allow_nan=False).encode()}
    if tensors:
        files[f"{stem}.safetensors"] = tensors
    return files


@dataclass(frozen=True)
class ObjectEntry:
    """Anything with a state dict. On more ranks than saved it, they take the saved ones in turn."""

    kind: ClassVar[str] = "object"
    per_rank: ClassVar[bool] = True
    stem: str
    target: Stateful

    def files(self) -> Files:
        files = state_files(self._stem(rank()), self.target.state_dict())
        tensors = (t for each in files.values() if isinstance(each, dict) for t in each.values())
        if any(map(is_dtensor, tensors)):
            raise CheckpointError(
                f"cannot save {Path(self.stem).name!r}, which holds DTensors: only a module or an "
                "optimizer can be sharded; keep them as a module's buffers"
            )
        return files

    def prepare(self, saved: Own) -> Restore:
        state = saved.state(self._stem(rank() % saved.manifest.ranks))

        def restore() -> None:
            self.target.load_state_dict(state)
            # A loader that applies its state lazily draws a seed from torch's generator when it
            # does. Asking for its state makes that happen now, before the generators are restored.
            self.target.state_dict()

        return restore

    def _stem(self, rank: int) -> str:
        return f"ranks/{rank}/{self.stem}" if rank else self.stem


@dataclass(frozen=True)
class OptimizerEntry:
    kind: ClassVar[str] = "optimizer"
    per_rank: ClassVar[bool] = False
    stem: str
    target: torch.optim.Optimizer
    names: Names

    def files(self) -> Files:
        return state_files(self.stem, named_state_dict(self.target, self.names))

    def prepare(self, saved: Own) -> Restore:
        target, names, state = self.target, self.names, saved.state(self.stem, lazily=True)
        check_same_parameters(target, names, state)
        check_same_groups(target, names, state)
        return lambda: load_named_state_dict(
            target, names, placed(state, target, names), assign=True
        )


@dataclass(frozen=True)
class StepperEntry:
    kind: ClassVar[str] = "stepper"
    per_rank: ClassVar[bool] = False
    stem: str
    target: Stepper

    def files(self) -> Files:
        return state_files(self.stem, self.target.state_dict())

    def prepare(self, saved: Own) -> Restore:
        stepper, state = self.target, saved.state(self.stem, lazily=True)
        stepper.check_state_dict(state)

        def restore() -> None:
            names = names_of(stepper.model)
            optimizer = state.pop("optimizer")
            optimizer = optimizer and placed(optimizer, stepper.optimizer, names)
            stepper.load_state_dict(read_all(state) | {"optimizer": optimizer}, assign=True)

        return restore


def placed(saved: Mapping[str, Any], optimizer: torch.optim.Optimizer, names: Names) -> Any:
    """A named state dict with its tensors read: into the optimizer's own, where those fit.

    For a sharded parameter, only this rank's block is.
    """
    params, states = {name: param for param, name in names.items()}, {}
    for name, state in saved["state"].items():
        if (param := params.get(name)) is not None and isinstance(state, dict):
            live = optimizer.state.get(param, {})
            state = {key: _read(value, live.get(key), param) for key, value in state.items()}
        states[name] = read_all(state)
    return read_all({**saved, "state": {}}) | {"state": states}


def _read(value: Any, live: object, param: Tensor) -> Any:
    if not isinstance(value, Stored) or (not value.shape and not is_dtensor(live)):
        return value
    is_alike = isinstance(live, Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype)
    if isinstance(live, Tensor) and is_alike and is_plain(local(live)):
        return value.read_into(live)
    if (shard := shard_of(param)) and (cut := field_shard(shard, value.shape)):
        return value.read_block(cut, local(param).device)
    return value if param.is_cpu else value.read().to(param.device)
