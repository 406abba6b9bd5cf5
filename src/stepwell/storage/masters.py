"""Master weights: the full-precision value behind a weight that the model sees in 16 bits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_SIGN = -(2**31)
_MAGNITUDE = 2**31 - 1


class WeightFormat(Protocol):
    """A weight and the hidden state tensors that complete it. Hidden tensors start at zero.

    The weight is the authority: when it was edited from outside and the hidden state is stale,
    `load` still gives a value that rounds to the weight.
    """

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the master value, and so of the arithmetic."""

    @property
    def hidden(self) -> Mapping[str, torch.dtype]:
        """The name and dtype of each hidden tensor."""

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        """The master value, from the weight followed by its hidden tensors."""

    def store(self, master: Tensor) -> Sequence[Tensor]:
        """The weight followed by its hidden tensors."""


@dataclass(frozen=True)
class Plain:
    """An fp32 or fp64 weight is its own master."""

    dtype: torch.dtype

    @property
    def hidden(self) -> Mapping[str, torch.dtype]:
        return {}

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        return stored[0]

    def store(self, master: Tensor) -> Sequence[Tensor]:
        return [master]


@dataclass(frozen=True)
class SplitMaster:
    """bf16 is the top half of an fp32, so the signed 16-bit remainder makes it exact.

    The weight is the nearest bf16, with ties away from zero: ties to even would need one more
    remainder than 16 bits hold.
    """

    dtype: torch.dtype = torch.float32

    @property
    def hidden(self) -> Mapping[str, torch.dtype]:
        return {"remainder": torch.int16}

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        weight, remainder = stored
        bits = weight.to(torch.float32).view(torch.int32)
        # A stale negative remainder under a zeroed weight would otherwise wrap around to NaN.
        magnitude = ((bits & _MAGNITUDE) + remainder.to(torch.int32)).clamp(min=0)
        return (magnitude | (bits & _SIGN)).view(torch.float32)

    def store(self, master: Tensor) -> Sequence[Tensor]:
        # Rounding a NaN whose payload is all ones would carry into the sign and leave a zero.
        bits = master.where(master == master, math.nan).view(torch.int32)
        top = (bits + 0x8000) >> 16
        return [top.to(torch.int16).view(torch.bfloat16), bits.to(torch.int16)]


@dataclass(frozen=True)
class WholeMaster:
    """fp16 has a narrower exponent than fp32, so its master is kept whole."""

    dtype: torch.dtype = torch.float32

    @property
    def hidden(self) -> Mapping[str, torch.dtype]:
        return {"master": torch.float32}

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        weight, master = stored[0].to(torch.float32), stored[1]
        return master.where(master.to(torch.float16).to(torch.float32) == weight, weight)

    def store(self, master: Tensor) -> Sequence[Tensor]:
        return [master.to(torch.float16), master]


WEIGHT_FORMATS: Mapping[torch.dtype, WeightFormat] = {
    torch.float64: Plain(torch.float64),
    torch.float32: Plain(torch.float32),
    torch.bfloat16: SplitMaster(),
    torch.float16: WholeMaster(),
}
