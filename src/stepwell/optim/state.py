"""A parameter's state: allocated on first use, and kept in step with the parameter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.optim.checks import check_memory

State = dict[str, Any]


def misfit(
    state: Mapping[str, Any], param: Tensor, dtypes: Mapping[str, torch.dtype]
) -> str | None:
    """Why `state` cannot be made to fit `param`, as the end of a sentence about the parameter."""
    for name in dtypes:
        tensor = state.get(name)
        if tensor is not None and (not isinstance(tensor, Tensor) or tensor.shape != param.shape):
            found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            return f"has shape {list(param.shape)}, but its {name} is {found}"
        if tensor is not None and (problem := check_memory(tensor)):
            return f"has an {name} that {problem}"
    return None


def conformed(
    state: Mapping[str, Any], param: Tensor, dtypes: Mapping[str, torch.dtype], *, copy: bool
) -> State:
    """`state` on the parameter's device, in its layout and in `dtypes`; zeros where it has none.

    Hidden weight bits that belong to another dtype are dropped: the weight has been cast since.
    """
    step = torch.as_tensor(state.get("step", 0)).detach().reshape(())
    result: State = {"step": step.to(param.device, torch.float32, copy=True)}
    strides = torch.empty_like(param, device="meta").stride()
    for name, dtype in dtypes.items():
        tensor = state.get(name)
        # torch.optim casts all state to floats as it loads, which ruins integer bit patterns.
        if tensor is None or tensor.is_floating_point() != dtype.is_floating_point:
            result[name] = torch.zeros_like(param, dtype=dtype)
        elif copy or (tensor.dtype, tensor.device, tensor.stride()) != (
            dtype,
            param.device,
            strides,
        ):
            result[name] = torch.empty_like(param, dtype=dtype).copy_(tensor.detach())
        else:
            result[name] = tensor
    return result
