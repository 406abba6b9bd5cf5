"""fp16 conversions on the bits, for x86 processors without the F16C instructions.

There LLVM would call a runtime library that the process may not have.
"""

from typing import TypeVar, cast

import torch
from torch import Tensor

Values = TypeVar("Values")


def widen(values: Values) -> Values:
    bits = cast(Tensor, values).view(torch.int16).to(torch.int32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.view(torch.float32) * 2.0**112).view(torch.int32)  # moves the exponent's bias
    magnitude = finite.where(shifted < 0x0F800000, shifted | 0x7F800000)
    return cast(Values, (magnitude | (bits & -(2**31))).view(torch.float32))


def narrow(values: Values) -> Values:
    """To the nearest fp16, with ties to even."""
    bits = cast(Tensor, values).view(torch.int32)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    # Beside 0.5, fp32's last place is that of a denormal fp16, so the addition does the rounding.
    denormal = (size.view(torch.float32) + 0.5).view(torch.int32) - 0x3F000000
    number = denormal.where(size < (113 << 23), normal).clamp(max=0x7C00)
    magnitude = number.where(size < 0x7F800001, 0x7E00)
    return cast(Values, (magnitude | ((bits >> 16) & 0x8000)).to(torch.int16).view(torch.float16))
