"""One update of a Stepper: the loss scale, the spike guard, the skip and the report."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.engines.base import Engine
from stepwell.recipe.schema import Recipe
from stepwell.runtime.deferred import Deferred
from stepwell.runtime.gradients import Controls
from stepwell.stepper.features import loss_scale_for, spike_guard_for
from stepwell.stepper.report import StepReport
from stepwell.stepper.skips import Skips


class Updater:
    """Keeps everything that decides whether an update is made, and at what scale."""

    def __init__(
        self,
        engine: Engine,
        recipe: Recipe,
        *,
        fp16_products: bool,
        names: Callable[[], Mapping[Tensor, str]],
    ) -> None:
        self._engine = engine
        self.loss_scale = scale = loss_scale_for(engine, recipe, fp16_products=fp16_products)
        self._spikes = spike_guard_for(engine.optimizer, recipe)
        backs_off_from = engine.backs_off_from if scale is None else scale.can_back_off_from
        self._skips = Skips(recipe.skip.max_consecutive, backs_off_from, names)

    @property
    def skipped_steps(self) -> int:
        return self._skips.total

    def update(
        self, loss: Tensor | None, *, step: int, lr: float, tokens_seen: int, epoch: float | None
    ) -> StepReport:
        """Update from the gradients of `loss`, which is this rank's. The rest is for the report."""
        scale = None if self.loss_scale is None else self.loss_scale.value
        limit = None if self._spikes is None else self._spikes.limit
        loss = torch.tensor(math.nan) if loss is None else loss
        reading = self._engine.update(Controls(scale, limit, rider=loss))
        if self.loss_scale is not None:
            self.loss_scale.update(overflow=~reading.norm.isfinite())
        if self._spikes is not None:
            self._spikes.update(reading.norm)
        loss = (loss if reading.rider is None else reading.rider).to(reading.norm)
        used_scale = torch.ones_like(loss) if reading.scale is None else reading.scale.to(loss)
        numbers = Deferred(torch.stack([loss, used_scale]))
        return StepReport(step, lr, tokens_seen, epoch, reading.outcome, numbers)

    def count(self, report: StepReport) -> None:
        """Count a skip once the step is over, and raise if there have been too many in a row."""
        self._skips.add(report._outcome, report)

    def state_dict(self) -> dict[str, Any]:
        return {
            **self._skips.state_dict(),
            "loss_scale": None if self.loss_scale is None else self.loss_scale.state_dict(),
            "spikes": None if self._spikes is None else self._spikes.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._skips.load_state_dict(state)
        if self.loss_scale is not None and state["loss_scale"] is not None:
            self.loss_scale.load_state_dict(state["loss_scale"])
        if self._spikes is not None and state["spikes"] is not None:
            self._spikes.load_state_dict(state["spikes"])
