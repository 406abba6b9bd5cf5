"""Numbers on their way from a device to the host."""

from functools import cached_property

import torch
from torch import Tensor


class Deferred:
    """A copy of a small vector that waits for the device only when it is read."""

    def __init__(self, vector: Tensor) -> None:
        self._copy = vector.detach().to("cpu", non_blocking=True, copy=True)
        self._copied: torch.Event | None = None
        if not vector.is_cpu:
            self._copied = torch.Event(vector.device)
            self._copied.record(torch.accelerator.current_stream(vector.device))

    @property
    def ready(self) -> bool:
        """Whether reading it would not wait."""
        return self._copied is None or self._copied.query()

    @cached_property
    def values(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None
        return self._copy.tolist()
