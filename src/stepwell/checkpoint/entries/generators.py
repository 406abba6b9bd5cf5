"""The global random generators, as one more thing with a state dict."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class Generators:
    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
            state["cuda_device"] = torch.cuda.current_device()
        if torch.xpu.is_initialized():
            state["xpu"] = torch.xpu.get_rng_state_all()
        if torch.backends.mps.is_available():
            state["mps"] = [torch.mps.get_rng_state()]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for kind in state.keys() & {"cuda", "xpu", "mps"}:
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
