"""Dynamic loss scaling (Micikevicius et al. 2018), kept in place on the device."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.engines.base import Engine
from stepwell.errors import TrainingError
from stepwell.recipe.schema import LossScaleConfig, Recipe
from stepwell.runtime.groups import parameters_of

_MAXIMUM = 2.0**64  # zero gradients never overflow, and the scale itself must not


class LossScale:
    def __init__(self, config: LossScaleConfig, device: torch.device) -> None:
        self._config = config
        self.value = torch.tensor(config.initial, dtype=torch.float32, device=device)
        self.minimum = torch.tensor(config.minimum, dtype=torch.float32, device="cpu").item()
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, overflow: Tensor) -> None:
        overflow = overflow.to(self.value.device)
        good_steps = (self._good_steps + 1).where(~overflow, 0)
        grow = good_steps >= (self._config.growth_interval or math.inf)
        scale = (self.value / 2).where(overflow, (self.value * 2).where(grow, self.value))
        self.value.copy_(scale.clamp(self._config.minimum, _MAXIMUM))
        self._good_steps.copy_(good_steps.where(~grow, 0))

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.value.item(), "good_steps": self._good_steps.item()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.value.fill_(state["scale"])
        self._good_steps.fill_(state["good_steps"])


def loss_scale_for(
    engine: Engine, optimizer: torch.optim.Optimizer, recipe: Recipe, *, fp16_products: bool
) -> LossScale | None:
    if engine.owns_optimizer:
        return None
    params, enabled = parameters_of(optimizer), recipe.loss_scale.enabled
    if enabled is None:
        enabled = fp16_products or any(param.dtype == torch.float16 for param in params)
    if enabled and engine.topology.stages > 1:
        raise TrainingError(
            "a pipeline's schedule runs the backward pass without a loss scale; use bf16 or fp32, "
            "or set loss_scale.enabled to false"
        )
    return LossScale(recipe.loss_scale, params[0].device) if enabled else None
