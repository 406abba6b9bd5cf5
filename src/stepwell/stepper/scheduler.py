"""A recipe's schedule as one of torch's schedulers."""

from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from stepwell.loading import Source, as_recipe
from stepwell.recipe.schema import Recipe
from stepwell.stepper.base_rate import BaseRate
from stepwell.stepper.rates import with_optimizers_own


class Scheduler(LRScheduler):
    """Takes each group from its own rate along the recipe's curve, and sets scheduled decay.

    Call `step()` after each `optimizer.step()`. A `Stepper` needs none.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, recipe: Source, last_epoch: int = -1
    ) -> None:
        self.recipe = with_optimizers_own(as_recipe(recipe), optimizer)
        self._base_rate = BaseRate(self.recipe)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        peak = self.recipe.optimizer.lr
        factor = self._base_rate.at(self.last_epoch) / peak if peak else 0.0
        return [base * factor for base in self.base_lrs]

    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        write_weight_decay(self.optimizer, self.recipe, self.last_epoch)

    def observe(self, metric: SupportsFloat) -> None:
        """Give a plateau schedule its metric, the same on all ranks. A cut applies at once."""
        self._base_rate.observe(metric)
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def state_dict(self) -> dict[str, Any]:
        state = {k: v for k, v in super().state_dict().items() if k not in ("recipe", "_base_rate")}
        plateau = self._base_rate.state_dict()
        return state if plateau is None else state | {"plateau": plateau}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(
            {key: value for key, value in state_dict.items() if key != "plateau"}
        )
        self._base_rate.load_state_dict(state_dict.get("plateau"))


def write_weight_decay(optimizer: torch.optim.Optimizer, recipe: Recipe, k: int) -> None:
    """Groups follow the schedule if they say so, or else if they began at the recipe's decay."""
    if recipe.schedule.weight_decay_shape == "constant":
        return
    for group in optimizer.param_groups:
        began_so = group.get("weight_decay") == recipe.optimizer.weight_decay
        if group.setdefault("scheduled_decay", began_so):
            group["weight_decay"] = recipe.weight_decay_at(k)
