"""Dynamic loss scaling (Micikevicius et al. 2018), kept in place on the device."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.recipe.schema import LossScaleConfig

_MAXIMUM = 2.0**64  # zero gradients never overflow, and the scale itself must not


class LossScale:
    def __init__(self, config: LossScaleConfig, device: torch.device) -> None:
        self._config = config
        self.value = torch.tensor(config.initial, dtype=torch.float32, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, overflow: Tensor) -> None:
        overflow = overflow.to(self.value.device)
        good_steps = (self._good_steps + 1).where(~overflow, 0)
        grow = good_steps >= (self._config.growth_interval or math.inf)
        scale = (self.value / 2).where(overflow, (self.value * 2).where(grow, self.value))
        self.value.copy_(scale.clamp(self._config.minimum, _MAXIMUM))
        self._good_steps.copy_(good_steps.where(~grow, 0))

    def can_back_off_from(self, scale: float) -> bool:
        return scale > torch.tensor(self._config.minimum, dtype=torch.float32).item()

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.value.item(), "good_steps": self._good_steps.item()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.value.fill_(state["scale"])
        self._good_steps.fill_(state["good_steps"])
