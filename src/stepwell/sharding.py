"""Where a tensor's values are, and how many processes share the run."""

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` holds its own values, unlike a DTensor or another wrapper subclass."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def shape_of(param: Tensor) -> torch.Size:
    """The whole parameter's. ZeRO-3 leaves an empty tensor, and notes the shape on it."""
    return torch.Size(vars(param).get("ds_shape", param.shape))


def world_size() -> int:
    """The number of processes in this run."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return 1
