"""What differs between devices.

A step's tables are its few numbers for each parameter: norms, the clip, bias corrections. They need
float64. Apple's GPUs and Intel's Arc A have none, so their tables stay on the host, at the price of
waiting for the device. So do those of any device of which nothing is known.
"""

from functools import cache

import torch
from torch import Tensor

WITH_STREAMS = ("cuda", "xpu")
"""ROCm's devices are "cuda" too."""


@cache
def table_device(device: torch.device) -> torch.device:
    """Where the tables for tensors on `device` are: the host, or a device `WITH_STREAMS`."""
    has_float64 = device.type == "cuda" or (
        device.type == "xpu" and torch.xpu.get_device_properties(device).has_fp64
    )
    return device if has_float64 else torch.device("cpu")


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype for sums on `device` itself."""
    return torch.float64 if table_device(device).type == device.type else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """In float64, among the tables. A device may convert before it copies, so this copies first."""
    return tensor.to(table_device(tensor.device)).double()


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
