"""Unscale, clip, and update or skip: in one pass with our optimizers, in turn with any other."""

from typing import Protocol

import torch
from torch import Tensor

from stepwell.distributed.topology import Topology
from stepwell.errors import TrainingError, warn
from stepwell.optim.copies import MasterCopies
from stepwell.recipe.schema import ClipConfig
from stepwell.runtime.gradients import Controls, Reading, read_gradients, scale_
from stepwell.runtime.optimizer import Optimizer


class Update(Protocol):
    def __call__(self, controls: Controls) -> Reading: ...


def update_for(optimizer: torch.optim.Optimizer, clip: ClipConfig, topology: Topology) -> Update:
    if isinstance(optimizer, Optimizer):
        optimizer.topology = topology
        return _Folded(optimizer, clip)
    return _InTurn(optimizer, clip, topology)


class _Folded:
    def __init__(self, optimizer: Optimizer, clip: ClipConfig) -> None:
        self._optimizer = optimizer
        groups = [optimizer.defaults, *optimizer.param_groups]
        limits = {"max_grad_norm": clip.norm, "max_grad_value": clip.value}
        limits = {name: limit for name, limit in limits.items() if limit}
        for name, limit in limits.items():
            if others := {group[name] for group in groups if group[name]} - {limit}:
                raise TrainingError(
                    f"the optimizer has {name}={others.pop()}, but the recipe clips at {limit}; "
                    "set it in one place"
                )
        for group in groups:
            group.update(limits)

    def __call__(self, controls: Controls) -> Reading:
        return self._optimizer._controlled_step(controls)


class _InTurn:
    """This waits for the device, since only the host can leave out a foreign `step`."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, clip: ClipConfig, topology: Topology
    ) -> None:
        self._optimizer, self._clip, self._topology = optimizer, clip, topology
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        if is_torchs and any(param.element_size() == 2 for param in parameters_of(optimizer)):
            warn(
                f"torch.optim.{type(optimizer).__name__} keeps no master for 16-bit weights, so "
                "small updates are lost; use stepwell's optimizer, MasterCopies, or fp32 weights",
            )

    def __call__(self, controls: Controls) -> Reading:
        with torch.no_grad():
            reading = read_gradients(parameters_of(self._optimizer), controls, self._topology)
            if reading.skip:
                return reading
            copies = self._optimizer if isinstance(self._optimizer, MasterCopies) else None
            grads = reading.grads if copies is None else copies.wide_gradients()
            scale_(grads, reading.factor(self._clip.norm))
            if limit := self._clip.value:
                for grad in grads:
                    grad.clamp_(-limit, limit)
        self._optimizer.step()
        return reading


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]
