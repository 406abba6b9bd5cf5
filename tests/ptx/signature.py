"""The type that Triton's launcher gives a kernel's argument."""

import torch

_TYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.int64: "i64", torch.int32: "i32"}


def type_of(argument):
    if isinstance(argument, torch.Tensor):
        return f"*{_TYPES[argument.dtype]}"
    return "fp64" if isinstance(argument, float) else "i32"
