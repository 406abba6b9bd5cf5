"""What a step decided, and the count of skipped steps. Neither makes training wait."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from stepwell.kernels.decision import Slot
from stepwell.runtime.grad_stats import GradStats

_MAX_LAG = 8


class HostCopy:
    """A tensor's values as they are now. They leave a device without making training wait."""

    __slots__ = ("_arrived", "_copy")

    def __init__(self, tensor: Tensor) -> None:
        self._arrived: torch.Event | None = None
        if tensor.is_cpu:
            self._copy = tensor.clone()
        else:
            self._copy = tensor.to("cpu", non_blocking=True)
            self._arrived = torch.Event(tensor.device)
            self._arrived.record(torch.accelerator.current_stream(tensor.device))

    @property
    def ready(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def tolist(self) -> list[Any]:
        """Waits for them."""
        if self._arrived is not None:
            self._arrived.synchronize()
            self._arrived = None
        return self._copy.tolist()


class Outcome:
    """What a step found in the gradients, and did about it. Reading a field waits for the device.

    Args:
        decision: A number for each `Slot`, on the device.
        stats: This rank's. The next step may rewrite its sizes.
        live: Whether a CUDA graph may rewrite `decision`, so that each read fetches it afresh.
    """

    __slots__ = ("_copy", "_values", "decision", "stats")

    def __init__(self, decision: Tensor, stats: GradStats, *, live: bool = False) -> None:
        self.decision, self.stats = decision, stats
        self._copy: HostCopy | None = None
        self._values: list[float] | None = None
        if live:
            return
        if decision.is_cpu:
            self._values = decision.tolist()
        else:
            self._copy = HostCopy(decision)

    @classmethod
    def from_engine(cls, norm: float, loss_scale: float, loss: Tensor | None) -> Self:
        """For an engine that clips and skips by itself, and tells only the norm."""
        numbers = dict.fromkeys(Slot, 0.0) | {
            Slot.NORM: norm,
            Slot.PEAK: -1.0,
            Slot.SKIP: float(not math.isfinite(norm)),
            Slot.LOSS: math.nan if loss is None else float(loss),
            Slot.LOSS_SCALE: loss_scale,
        }
        decision = torch.tensor(list(numbers.values()), dtype=torch.float64, device="cpu")
        return cls(decision, GradStats.of([], []))

    def snapshot(self) -> "Outcome":
        """What a live outcome says now, which later replays leave alone. Any other is itself."""
        is_live = self._values is None and self._copy is None
        return Outcome(self.decision.clone(), self.stats) if is_live else self

    @property
    def ready(self) -> bool:
        """Whether the fields can be read without waiting."""
        return self._values is not None or (self._copy is not None and self._copy.ready)

    @property
    def grad_norm(self) -> float:
        """The global L2 norm, before clipping and without any loss scale."""
        return self[Slot.NORM]

    @property
    def max_grad(self) -> float:
        """The largest magnitude of any element, likewise."""
        return self[Slot.PEAK]

    @property
    def skipped(self) -> bool:
        return bool(self[Slot.SKIP])

    @property
    def spike(self) -> bool:
        """Whether the step was skipped for a norm that was finite, but too high."""
        return self.skipped and math.isfinite(self.grad_norm)

    @property
    def culprit(self) -> Tensor | None:
        """A parameter whose gradient was not finite, if there was one."""
        if math.isfinite(self.grad_norm) or not self.stats.params:
            return None
        return self.stats.params[int(self[Slot.CULPRIT])]

    def __getitem__(self, slot: Slot) -> float:
        if self._values is None:
            if self._copy is None:
                return float(self.decision[slot])
            self._values = self._copy.tolist()
        return self._values[slot]


Listener = Callable[[Outcome], None]


class SkipCounter:
    """Counts each outcome once it has reached the host. On the CPU that is at once."""

    def __init__(self, total: int = 0) -> None:
        self.restart(total)

    def restart(self, total: int) -> None:
        self._total = total
        self._unread: deque[tuple[Outcome, Listener | None]] = deque()
        self._on_device: Tensor | None = None

    @property
    def total(self) -> int:
        """Waits for the device."""
        self.read(wait=True)
        return self._total + (0 if self._on_device is None else int(self._on_device))

    def add(self, outcome: Outcome, listener: Listener | None) -> None:
        """`listener` gets the outcome when it is counted, a few steps later at most."""
        self._unread.append((outcome, listener))
        self.read(wait=False)

    def add_on_device(self, outcome: Outcome) -> None:
        """Count without the host, so that the replays of a CUDA graph count too."""
        if self._on_device is None:
            self._on_device = outcome.decision.new_zeros(())
        self._on_device.add_(outcome.decision[Slot.SKIP].to(self._on_device.device))

    def read(self, *, wait: bool) -> None:
        unread = self._unread
        while unread and (wait or len(unread) > _MAX_LAG or unread[0][0].ready):
            outcome, listener = unread.popleft()
            self._total += outcome.skipped
            if listener is not None:
                listener(outcome)
