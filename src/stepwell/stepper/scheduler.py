"""A recipe's schedule as one of torch's schedulers."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from stepwell.loading import Source, load_recipe
from stepwell.recipe.schema import Recipe


class Scheduler(LRScheduler):
    """Takes each group from its own rate along the recipe's curve, and sets scheduled decay.

    Call `step()` after each `optimizer.step()`. A `Stepper` needs none.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, recipe: Source, last_epoch: int = -1
    ) -> None:
        self.recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        peak = self.recipe.optimizer.lr
        factor = self.recipe.lr_at(self.last_epoch) / peak if peak else 0.0
        return [base * factor for base in self.base_lrs]

    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        write_weight_decay(self.optimizer, self.recipe, self.last_epoch)

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "recipe"}


def write_weight_decay(optimizer: torch.optim.Optimizer, recipe: Recipe, k: int) -> None:
    """Groups follow the schedule if they say so, or else if they began at the recipe's decay."""
    if recipe.schedule.weight_decay_shape == "constant":
        return
    for group in optimizer.param_groups:
        began_so = group.get("weight_decay") == recipe.optimizer.weight_decay
        if group.setdefault("scheduled_decay", began_so):
            group["weight_decay"] = recipe.weight_decay_at(k)
