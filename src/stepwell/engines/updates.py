"""Unscale, clip, and update or skip: in one pass with our optimizers, in turn with any other."""

from typing import Protocol

import torch
from torch import Tensor

from stepwell.distributed.topology import Topology
from stepwell.errors import warn
from stepwell.kernels.decision import Slot
from stepwell.optim.copies import MasterCopies
from stepwell.recipe.building import fold_clip
from stepwell.recipe.schema import ClipConfig
from stepwell.runtime.grad_stats import Controls
from stepwell.runtime.gradients import examine, scale_
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.result import Outcome


class Update(Protocol):
    def __call__(self, controls: Controls) -> Outcome: ...


def update_for(optimizer: torch.optim.Optimizer, clip: ClipConfig, topology: Topology) -> Update:
    if not isinstance(optimizer, Optimizer):
        return ForeignUpdate(optimizer, clip, topology)
    optimizer.topology = topology
    fold_clip(optimizer, norm=clip.norm, value=clip.value, whose="the recipe")
    return FusedUpdate(optimizer) if optimizer._has_own_step() else OverriddenUpdate(optimizer)


class FusedUpdate:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __call__(self, controls: Controls) -> Outcome:
        return self._optimizer._step_under(controls)


class OverriddenUpdate(FusedUpdate):
    """For a subclass with a `step` of its own, which must run, and which takes no controls.

    The skip is decided first, on the host. The loss scale is handed over as `GradScaler` does it.
    """

    def __call__(self, controls: Controls) -> Outcome:
        optimizer = self._optimizer
        if optimizer.param_groups[0]["gradient_release"]:
            outcome = super().__call__(controls)
            optimizer.step()
            return outcome
        with torch.no_grad():
            outcome, _ = examine(parameters_of(optimizer), None, controls, optimizer.topology)
        if not outcome.skipped:
            vars(optimizer)["grad_scale"] = controls.loss_scale
            try:
                optimizer.step()
            finally:
                del vars(optimizer)["grad_scale"]
        return outcome.snapshot()


class ForeignUpdate:
    """This waits for the device, since only the host can leave out another library's `step`."""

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

    def __call__(self, controls: Controls) -> Outcome:
        optimizer, clip = self._optimizer, self._clip
        with torch.no_grad():
            outcome, grads = examine(parameters_of(optimizer), clip.norm, controls, self._topology)
            if (outcome := outcome.snapshot()).skipped:
                return outcome
            if isinstance(optimizer, MasterCopies):
                grads = optimizer.wide_gradients()
            scale_(grads, outcome.decision[Slot.FACTOR])
            for grad in grads if clip.value else ():
                grad.clamp_(-(clip.value or 0), clip.value)
        optimizer.step()
        return outcome


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]
