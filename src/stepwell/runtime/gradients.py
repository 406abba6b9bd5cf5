"""Measuring gradients, and deciding from one reading how to clip them and whether to skip."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from stepwell.distributed.shards import local, settled_gradient, world_size
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError, TrainingError
from stepwell.kernels.backends import backend_for
from stepwell.kernels.layout import is_walkable
from stepwell.runtime.checks import check_gradient
from stepwell.runtime.deferred import Deferred
from stepwell.runtime.options import limit

_CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@dataclass(frozen=True)
class Controls:
    """What a loss scaler or a Stepper adds to one step."""

    loss_scale: Tensor | None = None
    spike_limit: Tensor | None = None
    """A gradient norm from this up skips the step."""
    across_ranks: bool = False
    """Whether all ranks must agree, even if no parameter is sharded."""
    rider: Tensor | None = None
    """A number to be averaged over the ranks, in the collective that the norm needs anyway."""


NO_CONTROLS = Controls()


class Outcome:
    """What a step found in the gradients. Reading a field waits for the device."""

    def __init__(self, numbers: Deferred, params: Sequence[Tensor]) -> None:
        self._numbers, self._params = numbers, params

    @property
    def ready(self) -> bool:
        """Whether the fields can be read without waiting."""
        return self._numbers.ready

    @property
    def grad_norm(self) -> float:
        """The global L2 norm, before clipping and without any loss scale."""
        return self._numbers.values[0]

    @property
    def max_grad(self) -> float:
        """The largest magnitude of any element, likewise."""
        return self._numbers.values[1]

    @property
    def skipped(self) -> bool:
        return bool(self._numbers.values[2])

    @property
    def spike(self) -> bool:
        """Whether it was skipped for a norm that was finite, but too high."""
        return self.skipped and math.isfinite(self.grad_norm)

    @property
    def culprit(self) -> Tensor | None:
        """A parameter whose gradient was not finite, if there was one."""
        if math.isfinite(self.grad_norm) or not self._params:
            return None
        return self._params[int(self._numbers.values[3])]


@dataclass(frozen=True)
class Reading:
    """One pass over the gradients of `params`. Everything in it stays on the device."""

    params: Sequence[Tensor]
    table: Tensor
    """Each gradient's sum of squares and largest magnitude, as it is in memory."""
    norm: Tensor
    peak: Tensor
    skip: Tensor
    scale: Tensor | None
    """The loss scale that the gradients carry. `norm` and `peak` are free of it."""
    rider: Tensor | None

    @classmethod
    def of(
        cls,
        params: Sequence[Tensor],
        tables: list[Tensor],
        controls: Controls = NO_CONTROLS,
        topology: Topology | None = None,
        replicas: Tensor | int = 1,
    ) -> Self:
        """The result is on the device of the first table.

        With `topology`, it is that of the whole run. `replicas` ranks have each row's gradient.
        """
        table, *others = tables or [torch.zeros(1, 2)]
        if others:
            table = torch.cat([table, *(other.to(table) for other in others)])
        rider = controls.rider
        if topology is not None and (topology.is_split or controls.across_ranks):
            table, rider = _over_ranks(topology, table, replicas, rider)
        norm, peak = _total(table[:, 0]).sqrt(), table[:, 1].amax()
        scale, spike_limit = controls.loss_scale, controls.spike_limit
        if scale is not None:
            scale = scale.to(norm).reshape(())
            norm, peak = norm / scale, peak / scale
        skip = ~(norm < (math.inf if spike_limit is None else spike_limit.to(norm)))
        return cls(params, table, norm, peak, skip, scale, rider)

    @classmethod
    def from_engine(cls, norm: float, scale: Tensor, rider: Tensor | None) -> Self:
        """For an engine that tells only the norm. The peak is then -1."""
        value = torch.tensor(norm, dtype=torch.float64)
        peak = torch.full_like(value, -1)
        return cls([], torch.zeros(1, 2), value, peak, ~value.isfinite(), scale, rider)

    @classmethod
    def merged(cls, readings: Sequence[Self]) -> Self:
        return cls.of([p for r in readings for p in r.params], [r.table for r in readings])

    @property
    def grads(self) -> list[Tensor]:
        return [local(param.grad) for param in self.params if param.grad is not None]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which to hand a result to the user."""
        wide = any(param.dtype == torch.float64 for param in self.params)
        return torch.float64 if wide else torch.float32

    def factor(self, max_norm: float | None) -> Tensor:
        """What to multiply the gradients by, to unscale them and clip them. 0 is no limit."""
        if max_norm:
            factor = (max_norm / (self.norm + _CLIP_EPS)).clamp(max=1)
        else:
            factor = torch.ones_like(self.norm)
        return factor if self.scale is None else factor / self.scale

    @cached_property
    def outcome(self) -> Outcome:
        worst = self.table[:, 0].argmax()  # NaN ranks highest
        numbers = [self.norm, self.peak, self.skip, worst]
        return Outcome(Deferred(torch.stack(numbers)), self.params)


def _total(values: Tensor) -> Tensor:
    """On the CPU a running sum is serial, whereas a long .sum() is split between threads."""
    return values.cumsum(0)[-1] if values.is_cpu else values.sum()


def _over_ranks(
    topology: Topology, table: Tensor, replicas: Tensor | int, rider: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A table whose worst row stands for the whole run, and is the same on every rank.

    A rank sends the same few numbers however many gradients it has, so ranks that disagree about
    that cannot hang. They are gathered rather than reduced: a collective's maximum may drop a NaN.
    """
    squares = table[:, 0] / replicas
    carried = table.new_zeros(()) if rider is None else rider.to(table)
    own = torch.stack([_total(squares), table[:, 1].amax(), squares.argmax(), carried])
    rows = topology.gather(own.double())
    worst = rows[:, 2].gather(0, rows[:, 0].argmax(0, keepdim=True)).clamp(max=len(table) - 1)
    row = torch.stack([_total(rows[:, 0]), rows[:, 1].amax()]).to(table)
    whole = torch.zeros_like(table).index_copy_(0, worst.long(), row[None])
    return whole, None if rider is None else rows[:, 3].mean()


class Meter:
    """Measures the gradients of `params` for as long as they keep the layout of `grads`.

    Those are this rank's blocks, and `topology` says how many ranks hold each.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        backend: str = "auto",
        topology: Topology | None = None,
    ) -> None:
        kinds: dict[tuple[torch.device, torch.dtype, bool], list[int]] = {}
        for index, grad in enumerate(grads):
            kinds.setdefault((grad.device, grad.dtype, is_walkable([grad])), []).append(index)
        self._params = [params[index] for indices in kinds.values() for index in indices]
        self._topology = topology if topology is not None and topology.size > 1 else None
        self._replicas: Tensor | int = 1
        if self._topology is not None and grads:
            counts = list(map(self._topology.replicas, self._params))
            self._replicas = torch.tensor(counts, dtype=torch.float32, device=grads[0].device)
        self._launches = [
            (indices, backend_for(backend, device).prepare_measure([grads[i] for i in indices]))
            for (device, _, _), indices in kinds.items()
        ]

    def read(self, grads: Sequence[Tensor], controls: Controls) -> Reading:
        tables = [measure([grads[i] for i in indices]) for indices, measure in self._launches]
        return Reading.of(self._params, tables, controls, self._topology, self._replicas)


def read_gradients(
    params: Tensor | Iterable[Tensor],
    controls: Controls = NO_CONTROLS,
    topology: Topology | None = None,
) -> Reading:
    """Check and measure the gradients of those `params` that have one."""
    params = list(dict.fromkeys([params] if isinstance(params, Tensor) else params))
    if world_size() > 1:
        topology = (topology or Topology()).including(params)
    owners, grads = [], []
    for index, param in enumerate(params):
        if (grad := settled_gradient(param)) is not None:
            if problem := check_gradient(grad):
                raise OptimizerError(f"parameter {index} (shape {list(param.shape)}) {problem}")
            owners.append(param)
            grads.append(local(grad))
    return Meter(owners, grads, topology=topology).read(grads, controls)


@torch.no_grad()
def gradient_norm(params: Tensor | Iterable[Tensor], *, topology: Topology | None = None) -> Tensor:
    """The L2 norm of all the gradients as one vector, summed in double precision."""
    reading = read_gradients(params, topology=topology)
    return reading.norm.to(reading.dtype)


@torch.no_grad()
def max_gradient(params: Tensor | Iterable[Tensor], *, topology: Topology | None = None) -> Tensor:
    """The largest magnitude in any gradient; NaN if there is one."""
    reading = read_gradients(params, topology=topology)
    return reading.peak.to(reading.dtype)


@torch.no_grad()
def clip_grad_norm_(
    params: Tensor | Iterable[Tensor],
    max_norm: float,
    *,
    error_if_nonfinite: bool = False,
    topology: Topology | None = None,
) -> Tensor:
    """Scale the gradients in place to a global L2 norm of at most `max_norm`; 0 is no limit.

    Returns the norm before clipping. If that is not finite the gradients are left as they are,
    so that one bad tensor does not spoil the others.
    """
    max_norm = limit("max_norm", max_norm)
    reading = read_gradients(params, topology=topology)
    if error_if_nonfinite and (culprit := reading.outcome.culprit) is not None:
        raise TrainingError(
            f"the gradient of a parameter of shape {list(culprit.shape)} is not finite; "
            "skip this step, or lower the learning rate"
        )
    scale_(reading.grads, reading.factor(max_norm).where(~reading.skip, 1.0))
    return reading.norm.to(reading.dtype)


def scale_(grads: Iterable[Tensor], factor: Tensor) -> None:
    """Multiply `grads` in place."""
    if factor.is_cpu and factor == 1:
        return
    for grad in grads:
        # A Python number keeps its precision in a 16-bit product; a CPU tensor would be rounded.
        grad.mul_(factor.item() if factor.is_cpu else factor.to(grad.device))
