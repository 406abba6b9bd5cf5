"""What an optimizer refuses. Kernels write through raw pointers and trust these checks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell.compat import autograd
from stepwell.distributed.shards import is_dtensor, is_plain, local, settled_gradient
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError
from stepwell.precision.masters import WEIGHT_DTYPES
from stepwell.runtime.arguments import is_elementwise
from stepwell.runtime.groups import Group, parameters_in
from stepwell.runtime.settings import Settings


def check_shapes(
    name: str, settings: Sequence[Settings], groups: Sequence[Group], *, had_matrices: bool
) -> None:
    """Raise if the optimizer called `name` needs shapes that an engine has taken away."""
    adaptive = any(each.extras.adaptive_clip for each in settings)
    if is_elementwise(type(settings[0].rule)) and not adaptive:
        return
    params = parameters_in(groups)
    lost_shapes = had_matrices and all(param.dim() < 2 for param in params)
    if lost_shapes or any(map(Topology.is_flattened, params)):
        raise OptimizerError(
            f"{'adaptive_clip' if adaptive else name} needs each parameter's shape, and they have "
            "been flattened, as ZeRO does, and FSDP1; use FSDP2, or plain AdamW, Adam, Lion or SGD"
        )


def check_parameter(param: Tensor) -> str | None:
    """Why `param` cannot be trained, as the end of a sentence about it; None if it can."""
    if is_lazy(param):
        return "belongs to a lazy layer and has no shape yet; run a forward pass first"
    if param.dtype not in WEIGHT_DTYPES:
        if param.is_complex():
            return "is complex; store it as torch.view_as_real(...), or use torch.optim"
        return f"has dtype {param.dtype}; use float32, float64, bfloat16 or float16, or freeze it"
    if param.layout != torch.strided or param.is_nested:
        return "is sparse or nested; make it dense with .to_dense()"
    if not is_plain(local(param)):
        return (
            f"is a {type(local(param)).__name__}, and wrapped tensors are not supported; "
            "use torch.optim for it"
        )
    if is_dtensor(param) and any(each.is_partial() for each in param.placements):
        return "is a DTensor of partial sums; redistribute it to shards or replicas"
    return None


def readable_gradient(param: Tensor) -> Tensor | None:
    """Its gradient, which is first given memory that holds its value if it has none."""
    grad = settled_gradient(param)
    if grad is not None and _is_dense(grad) and autograd.is_lazy(grad):
        param.grad = grad = autograd.materialized(grad)
    return grad


def check_gradient(grad: Tensor) -> str | None:
    """Why `grad` cannot be read, as the end of a sentence about its parameter."""
    if grad.layout != torch.strided:
        return "has a sparse gradient; build its module with sparse=False, or use SparseAdam for it"
    if problem := check_parameter(grad) or _check_raw(grad):
        return f"has a gradient that {problem}"
    return None


def check_pair(param: Tensor, grad: Tensor) -> str | None:
    """Why `param` cannot be updated from `grad` now."""
    if problem := check_parameter(param) or _check_raw(param) or check_gradient(grad):
        return problem
    if is_dtensor(grad) != is_dtensor(param):
        return "and its gradient are not both DTensors; give the gradient the same placements"
    param, grad = local(param), local(grad)
    if grad.shape != param.shape or grad.device != param.device:
        return (
            f"is {list(param.shape)} on {param.device} but its gradient is {list(grad.shape)} on "
            f"{grad.device}; clear the gradient after changing .data"
        )
    if not param.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        return "is an expanded view whose elements share memory; .clone() it"
    return None


def check_idle(param: Tensor) -> str | None:
    """Why `param`, which has no gradient, can never get one."""
    if is_lazy(param) or not param.requires_grad or param.is_meta:
        return None
    if _is_dense(param) and check_memory(param):
        return (
            "was freed, as FSDP2 frees the whole copies that it makes for a forward pass; call "
            "model.reshard() before building the optimizer"
        )
    return None


def check_state(tensor: Tensor) -> str | None:
    """Why a state tensor's value cannot be read."""
    if not _is_dense(local(tensor)):
        return f"is a sparse or wrapped {type(local(tensor)).__name__}; make it a plain tensor"
    return None if autograd.is_lazy(local(tensor)) else check_memory(tensor)


def check_memory(tensor: Tensor) -> str | None:
    tensor = local(tensor)
    if not ((span := tensor.numel()) or tensor.is_meta):
        return None
    if not tensor.is_contiguous():
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    needed = (tensor.storage_offset() + span) * tensor.element_size()
    if tensor.is_meta or tensor.untyped_storage().nbytes() < needed:
        return "has no memory (it is on the meta device, or was freed); materialise it first"
    return None


def _check_raw(tensor: Tensor) -> str | None:
    if autograd.is_lazy(local(tensor)):
        return "is a negated view or a lazy zero, whose memory is not its value; .clone() it"
    return check_memory(tensor)


def _is_dense(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested
