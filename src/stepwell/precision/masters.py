"""Master weights: the full-precision value behind a weight that the model sees in 16 bits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from stepwell.precision.fields import Field
from stepwell.precision.rounding import Noise, float_bits, top_half

WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
HIDDEN_NAMES = ("remainder", "master")


class WeightFormat(Protocol):
    """A weight and the hidden state tensors that complete it. Hidden tensors start at zero.

    The weight is the authority: when it was edited from outside and the hidden state is stale,
    `load` still gives a value that rounds to the weight.
    """

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the master value, and so of the arithmetic."""

    @property
    def hidden(self) -> Mapping[str, Field]: ...

    @property
    def noisy(self) -> bool: ...

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        """The master value, from the weight followed by its hidden tensors."""

    def store(self, master: Tensor, noise: Noise) -> Sequence[Tensor]:
        """The weight followed by its hidden tensors. It draws on the noise's stream 0."""


def weight_format(dtype: torch.dtype, master_bits: int) -> WeightFormat:
    if dtype == torch.bfloat16:
        return SplitMaster(master_bits)
    return WholeMaster() if dtype == torch.float16 else Plain(dtype)


@dataclass(frozen=True)
class Plain:
    """An fp32 or fp64 weight is its own master."""

    dtype: torch.dtype
    noisy = False

    @property
    def hidden(self) -> Mapping[str, Field]:
        return {}

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        return stored[0]

    def store(self, master: Tensor, noise: Noise) -> Sequence[Tensor]:
        return [master]


@dataclass(frozen=True)
class SplitMaster:
    """bf16 is the top half of an fp32, so a signed remainder holds the next 16, 8 or no bits.

    Bits past those are rounded stochastically. With a remainder, the weight is the nearest bf16,
    ties away from zero: ties to even would need one more remainder than the bits hold.
    """

    bits: int = 32
    dtype = torch.float32

    @property
    def hidden(self) -> Mapping[str, Field]:
        dtype = torch.int16 if self.bits == 32 else torch.int8
        return {"remainder": Field(dtype)} if self.bits > 16 else {}

    @property
    def noisy(self) -> bool:
        return self.bits < 32

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        weight = stored[0].to(torch.float32)
        if not self.hidden:
            return weight
        remainder = stored[1].to(torch.int32) << (32 - self.bits)
        master = (weight.view(torch.int32) + remainder).view(torch.float32)
        # A stale negative remainder under a zeroed weight wraps around to NaN.
        return master.where(master == master, weight)

    def store(self, master: Tensor, noise: Noise) -> Sequence[Tensor]:
        bits, dropped = float_bits(master), 32 - self.bits
        if dropped:
            bits = bits + noise(0, dropped)
        if not self.hidden:
            return [top_half(bits)]
        return [top_half(bits + 0x8000), (bits >> dropped).to(self.hidden["remainder"].dtype)]


def resized_remainder(remainder: Tensor, dtype: torch.dtype) -> Tensor:
    """A remainder of another width, for the same weight."""
    if dtype == torch.int16:
        return remainder.to(dtype) << 8
    return ((remainder.to(torch.int32) + 128) >> 8).clamp(max=127).to(dtype)


def unless_stale(master: Tensor, weight: Tensor) -> Tensor:
    """A whole `master`, or `weight` wherever it no longer rounds to that."""
    wide = weight.to(master.dtype)
    return master.where(master.to(weight.dtype).to(master.dtype) == wide, wide)


@dataclass(frozen=True)
class WholeMaster:
    """fp16 has a narrower exponent than fp32, so its master is kept whole."""

    dtype = torch.float32
    noisy = False

    @property
    def hidden(self) -> Mapping[str, Field]:
        return {"master": Field(torch.float32)}

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        return unless_stale(stored[1], weight=stored[0])

    def store(self, master: Tensor, noise: Noise) -> Sequence[Tensor]:
        return [master.to(torch.float16), master]
