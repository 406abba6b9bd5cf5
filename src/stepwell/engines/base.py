"""The one interface of an engine. This class is the engine of a single process."""

from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, nn

from stepwell.compat import zero_redundancy
from stepwell.compat.autograd import set_gradient_dtype
from stepwell.distributed.topology import Topology
from stepwell.optim.copies import MasterCopies
from stepwell.runtime.guarded import GuardedOptimizer


class Engine:
    """Runs a module's passes, and leaves gradients that are averaged over the ranks."""

    name = "local"
    lockstep = False
    """Whether every forward and backward pass is a collective, so no rank may leave one out."""
    owns_optimizer = False
    """Whether it scales, clips and skips by itself, and keeps the optimizer's state."""
    whole_windows_only: str | None = None
    """Why every micro-batch of a window must have its backward pass, if it must."""

    ranks = 1
    """The processes that share each update."""
    data_ranks = 1
    """How many of those read different data. Under tensor or pipeline parallelism, not all do."""

    def __init__(self, model: nn.Module, topology: Topology) -> None:
        self.model, self.topology = model, topology
        self._widened: dict[Tensor, None] = {}

    def guard(self, optimizer: torch.optim.Optimizer, master_bits: int) -> GuardedOptimizer:
        """What makes each update. It shares the groups and the state of `optimizer`."""
        if isinstance(optimizer, GuardedOptimizer):
            return optimizer
        if zero_redundancy.is_wrapper(optimizer) and isinstance(
            zero_redundancy.inner_of(optimizer), GuardedOptimizer
        ):
            master_bits = 16  # since the inner optimizer keeps the masters
        return MasterCopies(optimizer, master_bits=master_bits)

    def widen_gradients(self) -> None:
        """From now on, add 16-bit gradients up in fp32, over micro-batches and over ranks."""
        self._widen(self.model.parameters())

    def narrow_gradients(self) -> None:
        """Undo `widen_gradients`, once the gradients have been dropped."""
        while self._widened:
            set_gradient_dtype(param := self._widened.popitem()[0], param.dtype)

    def begin_window(self, before_forward: Callable[[], None]) -> None:
        """All ranks call this. An engine in lockstep calls `before_forward` until `end_window`."""

    def set_sync(self, sync: bool) -> None:
        """Whether the next forward and backward pass finish averaging the ranks' gradients."""

    def end_window(self) -> None:
        """Be ready for a pass outside any window. This must not wait for another rank."""

    def average_over(self, data_ranks: int) -> None:
        """Until the update, divide the ranks' summed gradients by this, whatever else was set."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def after_backward(self) -> None:
        """Finish a pass that `set_sync` asked to average, unless the wrapper has done that."""

    def cancel_sync(self) -> None:
        """Some rank has left out the window's last backward pass, so none may average in it."""

    def sync_now(self) -> None:
        """Finish averaging the gradients of a window that had no last backward pass."""

    def before_update(self) -> None:
        """Leave averaged gradients on the optimizer's parameters."""

    def zero_grad(self) -> None:
        """Drop any gradients that the engine keeps apart from the optimizer's parameters."""

    def drop_window(self, *, failed: bool) -> None:
        """Drop the gradients that an unfinished window has left inside the engine.

        If the window `failed`, its loop is over, and a pass may have stopped half-way.
        """

    def adopt(self, new: Collection[Tensor], gone: Collection[Tensor]) -> Collection[Tensor]:
        """Take on parameters that became trainable during the run, and let go of replaced ones.

        It gives those of `new` that the engine can train.
        """
        return new

    def close(self) -> None:
        """Take the engine's hooks off the model."""

    def _widen(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param.requires_grad and (param.grad_dtype or param.dtype).itemsize == 2:
                set_gradient_dtype(param, torch.float32)
                self._widened[param] = None
