"""What an optimizer refuses. Kernels write through raw pointers and trust these checks."""

import torch
from torch import Tensor

from stepwell.distributed.shards import is_dtensor, is_plain, local
from stepwell.precision.masters import WEIGHT_DTYPES


def check_parameter(param: Tensor) -> str | None:
    """Why `param` cannot be trained, as the end of a sentence about it; None if it can."""
    if param.dtype not in WEIGHT_DTYPES:
        if param.is_complex():
            return "is complex; store it as torch.view_as_real(...), or use torch.optim"
        return f"has dtype {param.dtype}; use float32, float64, bfloat16 or float16, or freeze it"
    if param.layout != torch.strided:
        return "is sparse; make it dense with .to_dense()"
    if not is_plain(local(param)):
        return (
            f"is a {type(local(param)).__name__}, and wrapped tensors are not supported; "
            "use torch.optim for it"
        )
    if is_dtensor(param) and any(each.is_partial() for each in param.placements):
        return "is a DTensor of partial sums; redistribute it to shards or replicas"
    return None


def check_gradient(grad: Tensor) -> str | None:
    """Why `grad` cannot be read, as the end of a sentence about its parameter."""
    if grad.layout != torch.strided:
        return "has a sparse gradient; build its module with sparse=False, or use SparseAdam for it"
    return check_parameter(grad) or check_memory(grad)


def check_pair(param: Tensor, grad: Tensor) -> str | None:
    """Why `param` cannot be updated from `grad` now."""
    if problem := check_parameter(param) or check_gradient(grad) or check_memory(param):
        return problem
    if is_dtensor(grad) != is_dtensor(param):
        return "and its gradient are not both DTensors; give the gradient the same placements"
    if grad.shape != param.shape or grad.device != param.device:
        return (
            f"is {list(param.shape)} on {param.device} but its gradient is {list(grad.shape)} on "
            f"{grad.device}; clear the gradient after changing .data"
        )
    param = local(param)
    if not param.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        return "is an expanded view whose elements share memory; .clone() it"
    return None


def check_idle(param: Tensor) -> str | None:
    """Why `param`, which has no gradient, can never get one."""
    if param.requires_grad and not param.is_meta and _is_dense(param) and check_memory(param):
        return (
            "was freed, as FSDP2 frees the whole copies that it makes for a forward pass; call "
            "model.reshard() before building the optimizer"
        )
    return None


def _is_dense(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.layout == torch.strided


def check_memory(tensor: Tensor) -> str | None:
    tensor = local(tensor)
    if tensor.is_meta or (tensor.untyped_storage().nbytes() == 0 and tensor.numel()):
        return "has no memory (it is on the meta device, or was freed); materialise it first"
    return None
