"""Measuring gradients, and deciding from that how to clip them and whether to skip the step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell.compat.devices import widened
from stepwell.distributed.topology import Topology
from stepwell.kernels.backends import backend_for
from stepwell.kernels.decision import Limits
from stepwell.kernels.uploads import uploaded


class Controls(NamedTuple):
    """What a loss scaler or a Stepper adds to one step."""

    loss_scale: Tensor | None = None
    spike_limit: Tensor | None = None
    """A gradient norm from this up skips the step. The optimizer's guards fill it in."""
    loss: Tensor | None = None
    """This rank's. It is averaged in the collective that the norm needs anyway, and reported."""
    across_ranks: bool = False
    """Whether all ranks must agree, even if no parameter is sharded."""
    min_loss_scale: float = 1.0
    """An overflow above this scale only makes the scale back off."""
    driven: bool = False
    """Whether the caller reports each step itself, the replays of a CUDA graph included."""


NO_CONTROLS = Controls()


class GradStats(NamedTuple):
    """One pass over the gradients of `params`. It stays on the device."""

    params: Sequence[Tensor]
    sizes: Tensor
    """Each gradient's sum of squares and largest magnitude, as it is in memory; 0 for none."""

    @classmethod
    def of(cls, params: Sequence[Tensor], parts: Sequence[Tensor]) -> "GradStats":
        """From the sizes of consecutive parts of `params`, on the device of the first."""
        if len(parts) == 1:
            return cls(params, parts[0])
        if not parts:
            return cls(params, torch.zeros(1, 2, dtype=torch.float64, device="cpu"))
        return cls(params, torch.cat([part.to(parts[0]) for part in parts]))

    @classmethod
    def merged(cls, parts: Sequence["GradStats"]) -> "GradStats":
        return cls.of([p for part in parts for p in part.params], [part.sizes for part in parts])

    def over_ranks(
        self, topology: Topology, replicas: Tensor | int, controls: Controls
    ) -> tuple["GradStats", Controls]:
        """The whole run's, and `controls` with its mean loss. `replicas` ranks have each row.

        The worst row stands for the run, and is the same on every rank. A rank sends the same four
        numbers however many gradients it has, so ranks that disagree about that cannot hang. They
        are gathered rather than reduced, since a collective's maximum may drop a NaN.
        """
        if topology.size == 1 or not (topology.is_split or controls.across_ranks):
            return self, controls
        table = self.sizes
        squares = table[:, 0] / replicas
        loss = table.new_full((), math.nan) if controls.loss is None else widened(controls.loss)
        if loss.is_cpu:  # as on a pipeline's early stages. A copy would wait for the device
            loss = table.new_full((), loss.item())
        own = total(squares), table[:, 1].amax(), squares.argmax(), loss.to(table).reshape(())
        rows = topology.gather(torch.stack(own))
        worst = rows[:, 2].gather(0, rows[:, 0].argmax(0, keepdim=True)).clamp(max=len(table) - 1)
        row = torch.stack([total(rows[:, 0]), rows[:, 1].amax()]).to(table)
        whole = torch.zeros_like(table).index_copy_(0, worst.long(), row[None])
        return GradStats(self.params, whole), controls._replace(loss=rows[:, 3].mean())

    def decide(self, max_norm: float | None, controls: Controls, backend: str = "auto") -> Tensor:
        """A number for each `Slot`, on the device. A `max_norm` of None or 0 is no limit."""
        limits = Limits(max_norm or math.inf, *controls[:3])
        chosen = backend_for(backend if self.params else "reference", self.sizes.device)
        return chosen.decide(self.sizes, limits)


class WeightSquares(NamedTuple):
    """What a monitored update did to this rank's part of some parameters."""

    params: Sequence[Tensor]
    squares: Tensor
    """A row for each: the sum of squares of its new weights, and that of their change."""


class Measurement(NamedTuple):
    """What an update found and decided. All of it stays on the device."""

    decision: Tensor
    """A number for each `Slot`."""
    stats: GradStats | None
    """This rank's. None if an engine keeps the gradients to itself."""
    topology: Topology
    moves: Sequence[WeightSquares] | None = None
    """None unless the step was monitored."""


def replicas_of(params: Sequence[Tensor], topology: Topology, device: torch.device) -> Tensor | int:
    """How many ranks hold each parameter's values."""
    if topology.size == 1 or not params:
        return 1
    return uploaded(list(map(topology.replicas, params)), device)


def total(values: Tensor) -> Tensor:
    """On the CPU a running sum is serial, whereas a long .sum() is split between threads."""
    return values.cumsum(0)[-1] if values.is_cpu else values.sum(0)
