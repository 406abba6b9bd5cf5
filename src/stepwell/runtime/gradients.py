"""The norm of any parameters' gradients, and clipping them in place, for any optimizer."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from stepwell.distributed.shards import local, world_size
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError, TrainingError
from stepwell.kernels.backends import backend_for
from stepwell.kernels.decision import Slot
from stepwell.kernels.layout import is_walkable
from stepwell.kernels.uploads import addresses_of
from stepwell.runtime.checks import check_gradient, readable_gradient
from stepwell.runtime.grad_stats import NO_CONTROLS, Controls, GradStats, replicas_of
from stepwell.runtime.options import limit
from stepwell.runtime.result import Outcome


def examine(
    params: Tensor | Iterable[Tensor],
    max_norm: float | None = None,
    controls: Controls = NO_CONTROLS,
    topology: Topology | None = None,
) -> tuple[Outcome, list[Tensor]]:
    """Check and measure the gradients of `params`. Gives the decision, and this rank's parts."""
    params = list(dict.fromkeys([params] if isinstance(params, Tensor) else params))
    grads = {}
    for index, param in enumerate(params):
        if (grad := readable_gradient(param)) is not None:
            if problem := check_gradient(grad):
                raise OptimizerError(f"parameter {index} (shape {list(param.shape)}) {problem}")
            grads[param] = local(grad)
    stats = own = measured(grads)
    if world_size() > 1:
        topology = (topology or Topology()).including(params)
        replicas = replicas_of(stats.params, topology, stats.sizes.device)
        stats, controls = stats.over_ranks(topology, replicas, controls)
    return Outcome(stats.decide(max_norm, controls), own, live=True), list(grads.values())


def measured(
    tensors: Mapping[Tensor, Tensor], wanted: Callable[[list[Tensor]], Tensor] | None = None
) -> GradStats:
    """The sizes of a plain tensor for each parameter.

    `wanted` says on the device which of some parameters matter. The others may be left unread.
    """
    kinds: dict[tuple[torch.device, torch.dtype, bool], dict[Tensor, Tensor]] = {}
    for param, tensor in tensors.items():
        kinds.setdefault((tensor.device, tensor.dtype, is_walkable([tensor])), {})[param] = tensor
    parts = []
    for (device, dtype, _), alike in kinds.items():
        values = list(alike.values())
        addresses = addresses_of(values, device)
        if wanted is not None:
            addresses = addresses.where(wanted(list(alike)).to(device), 0)
        parts.append(backend_for("auto", device).prepare_measure(values, dtype)(values, addresses))
    return GradStats.of([param for alike in kinds.values() for param in alike], parts)


@torch.no_grad()
def gradient_norm(params: Tensor | Iterable[Tensor], *, topology: Topology | None = None) -> Tensor:
    """The L2 norm of all the gradients as one vector, summed in double precision."""
    return _result(Slot.NORM, *examine(params, topology=topology))


@torch.no_grad()
def max_gradient(params: Tensor | Iterable[Tensor], *, topology: Topology | None = None) -> Tensor:
    """The largest magnitude in any gradient; NaN if there is one."""
    return _result(Slot.PEAK, *examine(params, topology=topology))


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
    outcome, grads = examine(params, limit("max_norm", max_norm), topology=topology)
    if error_if_nonfinite and (culprit := outcome.culprit) is not None:
        raise TrainingError(
            f"the gradient of a parameter of shape {list(culprit.shape)} is not finite; "
            "skip this step, or lower the learning rate"
        )
    scale_(grads, outcome.decision[Slot.FACTOR].where(outcome.decision[Slot.SKIP] == 0, 1.0))
    return _result(Slot.NORM, outcome, grads)


def _result(slot: Slot, outcome: Outcome, grads: list[Tensor]) -> Tensor:
    wide = any(grad.dtype == torch.float64 for grad in grads)
    return outcome.decision[slot].to(torch.float64 if wide else torch.float32)


def scale_(grads: Iterable[Tensor], factor: Tensor) -> None:
    """Multiply `grads` in place."""
    if factor.is_cpu and factor == 1:
        return
    for grad in grads:
        # A Python number keeps its precision in a 16-bit product; a CPU tensor would be rounded.
        grad.mul_(factor.item() if factor.is_cpu else factor.to(grad.device))
