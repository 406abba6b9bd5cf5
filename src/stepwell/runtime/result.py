"""What a step found and did. It reaches the host without making training wait."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from stepwell.errors import TrainingError
from stepwell.kernels.decision import Slot

_FEW = 64
"""Up to so many numbers, a list is quicker to make than a clone."""


class HostCopy:
    """A tensor's values as they are now. They leave a device without making training wait.

    Args:
        live: Whether a CUDA graph rewrites the tensor, so that each read fetches it afresh.
    """

    __slots__ = ("_arrived", "_live", "_tensor", "_values")

    def __init__(self, tensor: Tensor, *, live: bool = False) -> None:
        self._tensor, self._live = tensor, live
        self._values: list[Any] | None = None
        self._arrived: torch.Event | None = None
        if live:
            return
        if not tensor.is_cpu:
            self._tensor = tensor.to("cpu", non_blocking=True)
            self._arrived = torch.Event(tensor.device)
            self._arrived.record(torch.accelerator.current_stream(tensor.device))
        elif tensor.numel() <= _FEW:
            self._values = tensor.tolist()
        else:
            self._tensor = tensor.clone()

    @property
    def ready(self) -> bool:
        """Whether `tolist` would return without waiting."""
        return self._arrived is None or self._arrived.query()

    def tolist(self) -> list[Any]:
        if self._live:
            return self._tensor.tolist()
        if self._values is None:
            if self._arrived is not None:
                self._arrived.synchronize()
            self._values, self._arrived = self._tensor.tolist(), None
        return self._values

    def snapshot(self) -> "HostCopy":
        """The values of a live tensor now, which later replays leave alone."""
        return HostCopy(self._tensor)


@dataclass(frozen=True, slots=True)
class ParameterStats:
    """The L2 norms of one whole parameter in one step, however it is sharded."""

    grad_norm: float
    """Before clipping, and without the loss scale. 0 if there was no gradient."""
    weight_norm: float | None = None
    """After the update. None unless `monitor_every` picked this step."""
    update_norm: float | None = None
    """Of the change in the master weights, decay included. None likewise."""


@dataclass(slots=True)
class Squares:
    """One step's sums of squares, for each parameter."""

    names: Sequence[str]
    places: Sequence[int]
    """For each gradient that this rank measured, the index of its name."""
    table: HostCopy
    """The gradient's sum is in the first column. The weight's and the update's may follow."""
    by_name: bool
    """Whether the table has a row for each name, and not for each of `places`."""
    monitored: bool = False

    def norms(self, loss_scale: float) -> dict[str, ParameterStats]:
        rows = self.table.tolist()
        if not self.by_name:
            measured, rows = rows, [[0.0] for _ in self.names]
            for place, row in zip(self.places, measured, strict=False):
                rows[place][0] += row[0]
        return {
            name: ParameterStats(math.sqrt(grad) / loss_scale, *map(math.sqrt, others))
            for name, (grad, *others) in zip(self.names, rows, strict=True)
        }


class StepResult:
    """What a step found in the gradients, and did about it. Reading a field waits for the device.

    Attributes:
        step: The count of steps, skipped or not, after this one. So the first is 1.
    """

    __slots__ = ("_baseline", "_norms", "_numbers", "_squares", "decision", "step")

    def __init__(
        self,
        step: int,
        decision: Tensor,
        numbers: HostCopy,
        squares: Squares | None,
        baseline: "tuple[Squares, float] | None",
    ) -> None:
        # The decision has a number for each Slot, on the device. The baseline has the squares and
        # the loss scale of the latest step that is known to have been made.
        self.step, self.decision, self._numbers = step, decision, numbers
        self._squares, self._baseline = squares, baseline
        self._norms: Mapping[str, ParameterStats] | None = None

    @property
    def ready(self) -> bool:
        """Whether the step's own figures can be read without waiting."""
        return self._numbers.ready

    @property
    def monitored(self) -> bool:
        """Whether `parameters` has the norms of the weights and the updates too."""
        return self._squares is not None and self._squares.monitored

    @property
    def grad_norm(self) -> float:
        """The global L2 norm, before clipping and without the loss scale."""
        return self._read(Slot.NORM)

    @property
    def max_grad(self) -> float | None:
        """The largest magnitude of any gradient element, likewise. DeepSpeed does not give it."""
        return None if (peak := self._read(Slot.PEAK)) < 0 else peak

    @property
    def skipped(self) -> bool:
        """Whether the update was left out, for a spike or for a gradient that was not finite."""
        return bool(self._read(Slot.SKIP))

    @property
    def spike(self) -> bool:
        """Whether the update was left out for a norm that was finite, but too high."""
        return self.skipped and math.isfinite(self.grad_norm)

    @property
    def loss_scale(self) -> float:
        """The scale that was used; 1 without loss scaling."""
        return self._read(Slot.LOSS_SCALE)

    @property
    def parameters(self) -> Mapping[str, ParameterStats]:
        """The norms of each trained parameter, by name. They cover all ranks, and any rank may
        read them alone."""
        if self._squares is None:
            raise TrainingError(
                "DeepSpeed keeps the gradients, so there are no norms for each parameter; use "
                "FSDP2 or DDP"
            )
        if self._norms is None:
            self._norms = MappingProxyType(self._squares.norms(self.loss_scale))
        return self._norms

    @property
    def culprit(self) -> str | None:
        """The name of the parameter behind a skip. None if the step was made, or under DeepSpeed.

        Of gradients that are not finite it is the model's last, since backward spreads those to
        the earlier layers. For a spike, it is the one that added the most to the norm.
        """
        if (squares := self._squares) is None or not self.skipped:
            return None
        now = self.parameters
        if broken := [name for name, each in now.items() if not math.isfinite(each.grad_norm)]:
            return broken[-1]
        if not self.spike and squares.places:  # only another replica's gradient is broken
            return squares.names[squares.places[int(self._read(Slot.CULPRIT))]]
        before = {} if self._baseline is None else self._baseline[0].norms(self._baseline[1])

        def growth(name: str) -> float:
            new, old = now[name].grad_norm, before.get(name, ParameterStats(0)).grad_norm
            return (new - old) * (new + old)

        return max(now, key=growth, default=None)

    def to_dict(self) -> dict[str, Any]:
        """The figures of the whole step, without `parameters` and `culprit`."""
        return {
            "grad_norm": self.grad_norm,
            "max_grad": self.max_grad,
            "skipped": self.skipped,
            "spike": self.spike,
            "loss_scale": self.loss_scale,
        }

    def _read(self, slot: Slot) -> float:
        value: float = self._numbers.tolist()[slot]
        return value
