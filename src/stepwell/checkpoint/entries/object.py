"""Any object with a state dict, and the global random generators. Each rank saves its own."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from stepwell.checkpoint.entries.base import Entry, Restore, Stateful, state_files
from stepwell.checkpoint.format.tensors import Files
from stepwell.compat.devices import WITH_STREAMS
from stepwell.distributed.shards import is_dtensor
from stepwell.errors import CheckpointError

GENERATORS = ".generators"
"""Their key among the entries, which no name in a state can be."""


@dataclass(frozen=True)
class ObjectEntry(Entry):
    kind: ClassVar[str] = "object"
    per_rank: ClassVar[bool] = True
    is_users_code: ClassVar[bool] = True

    target: Stateful
    rank: int

    def stem(self, rank: int) -> str:
        return f"ranks/{rank}/state/{self.name}" if rank else f"state/{self.name}"

    def collect(self) -> Files:
        files = state_files(self.stem(self.rank), self._state())
        tensors = (t for each in files.values() if isinstance(each, dict) for t in each.values())
        if any(map(is_dtensor, tensors)):
            raise CheckpointError(
                f"cannot save {self.name!r}, which holds DTensors: only a module or an optimizer "
                "can be sharded; keep them as a module's buffers"
            )
        return files

    def prepare(self, state: Any) -> Restore:
        return partial(self._load, state)

    def _state(self) -> Any:
        return self.target.state_dict()

    def _load(self, state: Any) -> None:
        if isinstance(self.target, LRScheduler):  # one of another class goes on from its step
            state = self.target.state_dict() | state
        self.target.load_state_dict(state)
        # A loader that applies its state lazily draws a seed from torch's generator when it
        # does. Asking for its state makes that happen now, before the generators are restored.
        self.target.state_dict()


class GeneratorsEntry(ObjectEntry):
    is_users_code = False

    def stem(self, rank: int) -> str:
        return f"ranks/{rank}/generators" if rank else "generators"


class Generators:
    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
        for kind in WITH_STREAMS:
            if (module := torch.get_device_module(kind)).is_initialized():
                state[kind] = module.get_rng_state_all()
                state[f"{kind}_device"] = module.current_device()
        if torch.backends.mps.is_available():
            state["mps"] = [torch.mps.get_rng_state()]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for kind in state.keys() & {*WITH_STREAMS, "mps"}:
            module = torch.get_device_module(kind)
            count, own = module.device_count(), state.get(f"{kind}_device")
            states = dict(enumerate(state[kind]))
            if count and own is not None:
                states = following(states, own, module.current_device())
            for index in states.keys() & range(count):
                module.set_rng_state(states[index], index)


def following(states: Mapping[int, Any], then: int, now: int) -> dict[int, Any]:
    """The saved generators by device, with those of the devices `then` and `now` swapped."""
    return {{then: now, now: then}.get(index, index): state for index, state in states.items()}
