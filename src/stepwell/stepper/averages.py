"""The EMA of a model's float buffers, beside the optimizer's EMA of its parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepwell.kernels.decision import Slot
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.optimizer import Optimizer

ENTRY = "buffer_averages"
"""Their name in the state of a host, which has no Stepper to save them."""


class BufferAverages:
    """They follow the decay and the warm-up of the first group that has an EMA."""

    def __init__(self, optimizer: GuardedOptimizer) -> None:
        self._optimizer = optimizer
        self._averages: dict[str, Tensor] = {}
        self._count = torch.zeros((), dtype=torch.float64, device="cpu")
        self._start()

    def update(self, decision: Tensor) -> None:
        """After a step. One that was skipped leaves the averages alone, with no wait."""
        if not (buffers := self._start()) or (group := self._group()) is None:
            return
        is_made = decision[Slot.SKIP] == 0
        self._count = self._count.to(decision) + is_made
        decay = self._count.new_full((), group["ema_decay"])
        if group["ema_warmup"]:
            decay = decay.minimum(1 - self._count.clamp(min=1) ** -group["ema_power"])
        gain = (1 - decay) * is_made
        for name, buffer in buffers.items():
            average = self._averages[name]
            change = (buffer.detach() - average).nan_to_num_(0, 0, 0)  # a mask may be infinite
            average.addcmul_(change, gain.to(average))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        buffers = {name: buffer.detach() for name, buffer in self._start().items()}
        kept = {name: buffer.clone() for name, buffer in buffers.items()}
        try:
            for name, buffer in buffers.items():
                buffer.copy_(self._averages[name])
            yield
        finally:
            for name, buffer in self._start().items():
                buffer.detach().copy_(kept[name])

    def state_dict(self) -> dict[str, Any] | None:
        return (
            {"count": int(self._count), "values": dict(self._averages)} if self._start() else None
        )

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self._averages = {}
        self._count = self._count.new_full((), state["count"] if state else 0)
        for name, buffer in self._start().items():
            saved = state["values"].get(name) if state else None
            if saved is not None and saved.shape == buffer.shape:
                self._averages[name].copy_(saved)

    def _group(self) -> dict[str, Any] | None:
        groups = self._optimizer.param_groups if isinstance(self._optimizer, Optimizer) else []
        return next((group for group in groups if group["ema_decay"] is not None), None)

    def _start(self) -> dict[str, Tensor]:
        """The buffers that are averaged. A new one's average starts from its value."""
        watched = self._optimizer.buffers
        buffers = {} if watched is None or self._group() is None else watched.named()
        for name, buffer in buffers.items():
            average = self._averages.get(name)
            if average is None or (average.shape, average.device) != (buffer.shape, buffer.device):
                wide = torch.promote_types(buffer.dtype, torch.float32)
                self._averages[name] = buffer.detach().to(wide, copy=True)
        return buffers
