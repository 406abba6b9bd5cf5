"""Values that have no state dict, and are restored in place: dicts, arrays and generators."""

import random
from collections import Counter, OrderedDict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.checkpoint.entries.base import Restore
from stepwell.checkpoint.entries.object import ObjectEntry
from stepwell.errors import CheckpointError

_ARRAYS = Tensor | np.ndarray
_GENERATORS = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
PLAIN = dict, _ARRAYS, _GENERATORS


@dataclass(frozen=True)
class PlainEntry(ObjectEntry):
    is_users_code = False

    target: Any

    def prepare(self, state: Any) -> Restore:
        if (then := _described(state)) != (now := _described(self._state())):
            raise CheckpointError(f"it was {then}, and is now {now}; build it as it was")
        return partial(_restored, self.target, state)

    def _state(self) -> Any:
        return _plain(self.target)


def _plain(value: object) -> object:
    match value:
        case torch.Generator():
            return value.get_state()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return value.get_state(legacy=False)
        case random.Random():
            return value.getstate()
        case dict():
            items = {key: _plain(each) for key, each in value.items()}
            return type(value)(items) if type(value) in (Counter, OrderedDict) else items
    return value


def _described(value: object) -> str:
    if isinstance(value, _ARRAYS):
        return f"{value.dtype} of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


@torch.no_grad()
def _restored(live: Any, saved: Any) -> Any:
    """`live` with the saved value. Within a container, whatever fits stays the same object."""
    match live:
        case torch.Generator():
            live.set_state(saved)
        case np.random.Generator():
            live.bit_generator.state = saved
        case np.random.RandomState():
            live.set_state(saved)
        case random.Random():
            live.setstate(saved)
        case dict() if isinstance(saved, dict):
            items = [(key, _restored(live.get(key), each)) for key, each in saved.items()]
            live.clear()
            for key, each in items:
                live[key] = each
        case list() if isinstance(saved, list):
            live[:] = [*map(_restored, live, saved), *saved[len(live) :]]
        case Tensor() if _described(live) == _described(saved):
            live.copy_(saved)
        case Tensor() if isinstance(saved, Tensor):
            return saved.to(live.device)
        case np.ndarray() if _described(live) == _described(saved):
            live[...] = saved
        case _:
            return saved
    return live
