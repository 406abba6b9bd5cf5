"""What a `Stepper` needs of an engine. This class is the engine of a single process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from stepwell.distributed.topology import Topology
from stepwell.engines.updates import update_for
from stepwell.recipe.schema import Recipe
from stepwell.runtime.gradients import Controls, Reading


class Engine:
    name: ClassVar[str] = "local"
    lockstep: ClassVar[bool] = False
    """Whether every forward and backward pass is a collective, so no rank may leave one out."""
    owns_optimizer: ClassVar[bool] = False
    """Whether it scales, clips and skips by itself, and keeps the optimizer's state."""

    ranks = 1
    """The processes that share each update."""
    copies = 1
    """How many of those read the same data, as under tensor parallelism."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, recipe: Recipe) -> None:
        self.model, self.optimizer = model, optimizer
        self.topology = Topology.of(model)
        self._update = update_for(optimizer, recipe.clip, self.topology)

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        """Around a forward and a backward pass. The ranks' gradients are averaged on the last."""
        yield

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self, controls: Controls) -> Reading:
        return self._update(replace(controls, across_ranks=self.ranks > 1))

    def zero_grad(self) -> None:
        self.optimizer.zero_grad(set_to_none=True)

    def backs_off_from(self, scale: float) -> bool:
        """Whether an overflow at this scale is only the engine's own scaler finding its level."""
        return False
