"""Handing a trainer's clip to one of stepwell's optimizers, which does it within the update."""

from stepwell.errors import TrainingError
from stepwell.runtime.optimizer import Optimizer


def fold_clip(optimizer: Optimizer, *, norm: float | None, value: float | None) -> None:
    groups = [optimizer.defaults, *optimizer.param_groups]
    limits = {"max_grad_norm": norm, "max_grad_value": value}
    limits = {name: limit for name, limit in limits.items() if limit}
    for name, limit in limits.items():
        if others := {group[name] for group in groups if group[name]} - {limit}:
            raise TrainingError(
                f"the optimizer has {name}={others.pop()}, but the trainer clips at {limit}; "
                "set it in one place"
            )
    for group in groups:
        group.update(limits)
