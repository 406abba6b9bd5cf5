"""What an optimizer refuses. Kernels write through raw pointers and trust these checks."""

import torch
from torch import Tensor

from stepwell.sharding import is_plain
from stepwell.storage.masters import WEIGHT_DTYPES


def check_parameter(param: Tensor) -> str | None:
    """Why `param` cannot be trained, as the end of a sentence about it; None if it can."""
    if param.dtype not in WEIGHT_DTYPES:
        if param.is_complex():
            return "is complex; store it as torch.view_as_real(...), or use torch.optim"
        return f"has dtype {param.dtype}; use float32, float64, bfloat16 or float16, or freeze it"
    if param.layout != torch.strided:
        return "is sparse; make it dense with .to_dense()"
    if not is_plain(param):
        return (
            f"is a {type(param).__name__}, and sharded or wrapped tensors are not supported; "
            "use torch.optim for it"
        )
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


def check_memory(tensor: Tensor) -> str | None:
    if tensor.is_meta or (tensor.untyped_storage().nbytes() == 0 and tensor.numel()):
        return "has no memory (it is on the meta device, or was freed); materialise it first"
    return None
