"""What a `Stepper` needs of an engine. This class is the engine of a single process."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from stepwell.distributed.shards import local
from stepwell.distributed.topology import Topology
from stepwell.engines.updates import parameters_of, update_for
from stepwell.names import reshard
from stepwell.recipe.schema import Recipe
from stepwell.runtime.grad_stats import Controls
from stepwell.runtime.result import Outcome


class Engine:
    name = "local"
    lockstep = False
    """Whether every forward and backward pass is a collective, so no rank may leave one out."""
    owns_optimizer = False
    """Whether it scales, clips and skips by itself, and keeps the optimizer's state."""
    whole_windows_only: str | None = None
    """Why every micro-batch of a window must have its backward pass, if it must."""

    ranks = 1
    """The processes that share each update."""
    copies = 1
    """How many of those read the same data, as under tensor or pipeline parallelism."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, recipe: Recipe, topology: Topology
    ) -> None:
        self.model, self.optimizer, self.topology = model, optimizer, topology
        self._update = update_for(optimizer, recipe.clip, topology)

    def begin_window(self, before_forward: Callable[[], None]) -> None:
        """All ranks call this. An engine in lockstep calls `before_forward` until `end_window`."""

    def set_sync(self, sync: bool) -> None:
        """Whether the next forward and backward pass finish averaging the ranks' gradients."""

    def end_window(self) -> None:
        """Be ready for a pass outside any window. This must not wait for another rank."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def cancel_sync(self) -> None:
        """Some rank has left out the window's last backward pass, so none may average in it."""

    def sync_now(self) -> None:
        """Finish averaging the gradients of a window that had no last backward pass."""

    @torch.no_grad()
    def scale_gradients(self, factor: float) -> None:
        """The model's too, as some may join the optimizer, or be flat parameters of FSDP1."""
        reshard(self.model)
        for param in dict.fromkeys([*parameters_of(self.optimizer), *self.model.parameters()]):
            if param.grad is not None:
                local(param.grad).mul_(factor)

    def update(self, controls: Controls) -> Outcome:
        return self._update(controls._replace(across_ranks=True) if self.ranks > 1 else controls)

    def zero_grad(self) -> None:
        self.optimizer.zero_grad(set_to_none=True)

    def drop_window(self, *, failed: bool) -> None:
        """Drop the gradients that an unfinished window has left inside the engine.

        If the window `failed`, its loop is over, and a pass may have stopped half-way.
        """

    def adopt(self, new: Collection[Tensor], gone: Collection[Tensor]) -> dict[Tensor, str]:
        """Take on parameters that became trainable during the run, and let go of replaced ones.

        The result says, for each new parameter that the engine cannot train, why not.
        """
        return {}

    def backs_off_from(self, scale: float) -> bool:
        """Whether an overflow at this scale is only the engine's own scaler finding its level."""
        return False

    def close(self) -> None:
        """Take the engine's hooks off the model."""
