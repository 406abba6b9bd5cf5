"""Dynamic loss scaling (Micikevicius et al. 2018), kept in place on the device."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.compat.autograd import has_fp16_gradients
from stepwell.distributed.groups import SideGroup
from stepwell.engines.base import Engine
from stepwell.errors import TrainingError
from stepwell.recipe.schema import LossScaleConfig
from stepwell.runtime.groups import parameters_of

_MAXIMUM = 2.0**64  # zero gradients never overflow, and the scale itself must not
_WAY_OUT = "use bf16 or fp32, or set loss_scale.enabled to false"


class LossScale:
    """Unless the recipe decides, fp16 weights turn it on, and so does fp16 in the first step."""

    def __init__(
        self, config: LossScaleConfig, engine: Engine, optimizer: torch.optim.Optimizer
    ) -> None:
        self._config, self._engine, self._optimizer = config, engine, optimizer
        self._state: Mapping[str, Any] | None = None
        """What was loaded, until the scale is turned on."""
        self._good_steps = torch.zeros((), dtype=torch.int64, device="cpu")
        self.value: Tensor | None = None
        self.minimum = torch.tensor(config.minimum, dtype=torch.float32, device="cpu").item()
        self.is_undecided = config.enabled is None and not engine.owns_optimizer
        if config.enabled or any(p.dtype == torch.float16 for p in parameters_of(optimizer)):
            self.turn_on()

    def turn_on(self) -> None:
        if self._engine.owns_optimizer or self._config.enabled is False or self.value is not None:
            return
        if self._engine.topology.stages > 1:
            raise TrainingError(
                f"a pipeline's schedule runs the backward pass without a loss scale; {_WAY_OUT}"
            )
        if self._optimizer.param_groups[0].get("gradient_release"):
            raise TrainingError(
                "gradient_release cannot undo the updates before an overflow, so it cannot go with "
                f"loss scaling; {_WAY_OUT}"
            )
        device = parameters_of(self._optimizer)[0].device
        self.value = torch.tensor(self._config.initial, dtype=torch.float32, device=device)
        self._good_steps = self._good_steps.to(device)
        self.load_state_dict(self._state)

    def notice(self, loss: Tensor) -> None:
        """Before a step's first backward pass, while the scale is undecided."""
        if self.value is None and has_fp16_gradients(loss):
            self.turn_on()

    def decide(self, group: SideGroup | None) -> None:
        """At the first update. A rank may have had no backward pass in which to notice fp16."""
        if group is not None and any(group.gather_objects(self.value is not None)):
            self.turn_on()
        self._state, self.is_undecided = None, False

    def update(self, norm: Tensor) -> None:
        assert self.value is not None
        overflow = ~norm.isfinite().to(self.value.device)
        good_steps = (self._good_steps + 1).where(~overflow, 0)
        grow = good_steps >= (self._config.growth_interval or math.inf)
        scale = (self.value / 2).where(overflow, (self.value * 2).where(grow, self.value))
        self.value.copy_(scale.clamp(self._config.minimum, _MAXIMUM))
        self._good_steps.copy_(good_steps.where(~grow, 0))

    def state_dict(self) -> Mapping[str, Any] | None:
        if self.value is None:
            return self._state
        return {"scale": self.value.item(), "good_steps": self._good_steps.item()}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if self.value is None:
            self._state = state if self.is_undecided else None
        elif state is not None:
            self.value.fill_(state["scale"])
            self._good_steps.fill_(state["good_steps"])
