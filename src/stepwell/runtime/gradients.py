"""The norm of any parameters' gradients, and clipping them in place, for any optimizer."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from stepwell.distributed.shards import local
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError, TrainingError
from stepwell.kernels.backends import backend_for
from stepwell.kernels.decision import Slot
from stepwell.kernels.layout import is_walkable
from stepwell.kernels.uploads import addresses_of
from stepwell.runtime.checks import check_gradient, readable_gradient
from stepwell.runtime.grad_stats import NO_CONTROLS, Controls, GradStats, Measurement, replicas_of
from stepwell.runtime.options import limit


def examine(
    params: Tensor | Iterable[Tensor],
    max_norm: float | None = None,
    controls: Controls = NO_CONTROLS,
    topology: Topology | None = None,
) -> tuple[Measurement, list[Tensor]]:
    """Check and measure the gradients of `params`. Gives the decision, and this rank's parts."""
    params = list(dict.fromkeys([params] if isinstance(params, Tensor) else params))
    grads = {}
    for index, param in enumerate(params):
        if readable_gradient(param) is not None:
            if problem := check_gradient(grad := gradient_values(param)):
                raise OptimizerError(f"parameter {index} (shape {list(param.shape)}) {problem}")
            grads[param] = grad
    own, topology = measure(grads), (topology or Topology())
    if topology.size > 1:
        topology = topology.including(params)
    replicas = replicas_of(own.params, topology, own.sizes.device)
    stats, controls = own.over_ranks(topology, replicas, controls)
    return Measurement(stats.decide(max_norm, controls), own, topology), list(grads.values())


def gradient_values(param: Tensor) -> Tensor:
    """This rank's part of its gradient as a dense, real tensor that shares the memory."""
    grad = param.grad
    assert grad is not None
    if grad.is_sparse:  # an index may be listed twice, and the norm is that of the sums
        param.grad = grad = grad.coalesce()
    if grad.is_complex() and grad.is_conj():
        param.grad = grad = grad.resolve_conj()
    values = local(grad) if grad.layout == torch.strided else grad.values()
    return torch.view_as_real(values) if values.is_complex() else values


def measure(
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
            addresses = addresses.where(wanted(list(alike)).to(addresses.device), 0)
        parts.append(backend_for("auto", device).prepare_measure(values, dtype)(values, addresses))
    return GradStats.of([param for alike in kinds.values() for param in alike], parts)


@torch.no_grad()
def gradient_norm(params: Tensor | Iterable[Tensor], *, topology: Topology | None = None) -> Tensor:
    """The L2 norm of all the gradients as one vector, without overflow in their squares."""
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
    found, grads = examine(params, limit("max_norm", max_norm), topology=topology)
    decision = found.decision
    if error_if_nonfinite and decision[Slot.SKIP] and found.stats is not None:
        shapes = [list(param.shape) for param in found.stats.params] or [[]]
        raise TrainingError(
            f"the gradient of a parameter of shape {shapes[int(decision[Slot.CULPRIT])]} is not "
            "finite; skip this step, or lower the learning rate"
        )
    scale_(grads, decision[Slot.FACTOR].where(decision[Slot.SKIP] == 0, 1.0))
    return _result(Slot.NORM, found, grads)


def _result(slot: Slot, found: Measurement, grads: list[Tensor]) -> Tensor:
    wide = any(grad.dtype == torch.float64 for grad in grads)
    device = grads[0].device if grads else None
    return found.decision[slot].to(device, torch.float64 if wide else torch.float32)


def scale_(grads: Iterable[Tensor], factor: Tensor) -> None:
    """Multiply `grads` in place."""
    if factor.is_cpu and factor == 1:
        return
    for grad in grads:
        # A Python number keeps its precision in a 16-bit product; a CPU tensor would be rounded.
        grad.mul_(factor.item() if factor.is_cpu else factor.to(grad.device))
