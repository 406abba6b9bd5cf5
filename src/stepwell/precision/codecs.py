"""Moments in 32, 16, 8 and 4 bits. All rounding is stochastic and unbiased.

Rounding to nearest would freeze an average that moves by less than half a code a step. And a grid
that moved with its block's maximum would round every element afresh at each step, which piles up
to many codes of error in an average that forgets slowly. So those get grids that hold still.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from stepwell.precision.fields import BLOCK, Field
from stepwell.precision.rounding import float_bits, top_half

Rounding = Callable[[int], Tensor | int]
"""What to add to an integer before dropping this many low bits."""

_TWO = 128 << 23
_SIGN = -(2**31)
_LARGEST_BF16 = torch.finfo(torch.bfloat16).max


class Codec(Protocol):
    """Works on blocks, which are the last dimension. Zeros in every field decode to zero."""

    @property
    def fields(self) -> Sequence[Field]:
        """The codes, and then any scales."""

    def decode(self, stored: Sequence[Tensor]) -> Tensor: ...

    def encode(self, value: Tensor, rounding: Rounding) -> Sequence[Tensor]: ...


@dataclass(frozen=True)
class Whole:
    dtype: torch.dtype

    @property
    def fields(self) -> Sequence[Field]:
        return [Field(self.dtype)]

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        return stored[0]

    def encode(self, value: Tensor, rounding: Rounding) -> Sequence[Tensor]:
        return [_flushed(value)]


@dataclass(frozen=True)
class BFloat16:
    @property
    def fields(self) -> Sequence[Field]:
        return [Field(torch.bfloat16)]

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        return stored[0]

    def encode(self, value: Tensor, rounding: Rounding) -> Sequence[Tensor]:
        value = _flushed(value.to(torch.float32))
        # A finite moment is not rounded up to infinity, which the next update would make NaN of.
        value = value.clamp(-_LARGEST_BF16, _LARGEST_BF16).where(value.abs() < math.inf, value)
        return [top_half(float_bits(value) + rounding(16))]


@dataclass(frozen=True)
class Logarithmic:
    """For second moments, in 8 bits. A value is rounded to a float of three mantissa bits, and its
    code counts how many such floats it lies below the block's largest. That spans 32 octaves.

    One that is further below is raised, and never becomes zero, which under a live first moment
    would blow up the update.
    """

    _DROPPED = 20

    @property
    def fields(self) -> Sequence[Field]:
        return [Field(torch.int8), Field(torch.bfloat16, BLOCK)]

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        top = (stored[1].to(torch.float32).view(torch.int32) >> self._DROPPED) & 0x7FF
        codes = stored[0].view(torch.uint8).to(torch.int32)
        return ((top - codes) << self._DROPPED).view(torch.float32)

    def encode(self, value: Tensor, rounding: Rounding) -> Sequence[Tensor]:
        bits = value.to(torch.float32).view(torch.int32)
        level = (bits + rounding(self._DROPPED)) >> self._DROPPED
        top = level.amax(-1, keepdim=True).clamp(0, 254 << 3)  # finite
        codes = (top - level).clamp(min=0).clamp(max=top.clamp(max=255))
        return [codes.to(torch.int8), top_half(top << self._DROPPED)]


@dataclass(frozen=True)
class Companded:
    """For first moments: a sign, and the top bits of the float 1 + |value| / scale.

    That is linear near zero and logarithmic beyond, like a mu-law: 8 octaves of 16 codes in 8
    bits, and only the linear part in 4. The code works on twice that float, as the exponent of 2
    ends in zeros, which a code replaces with no carry.
    """

    bits: int
    steady: bool = False
    """Make scales powers of two, which seldom move, at the cost of half a bit."""

    @property
    def fields(self) -> Sequence[Field]:
        """The codes' dtype tells a state dict's reader their width."""
        codes = Field(torch.int8) if self.bits == 8 else Field(torch.uint8, per=2)
        return [codes, Field(torch.bfloat16, BLOCK)]

    @property
    def _dropped_and_reach(self) -> tuple[int, float]:
        """How many of the float's bits are dropped, and the last code's value over the scale."""
        return (19, 247.0) if self.bits == 8 else (20, 0.875)

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        dropped, last = self._dropped_and_reach[0], 2 ** (self.bits - 1) - 1
        codes, scale = _spread(stored[0], self.bits, dropped), stored[1].to(torch.float32)
        stretched = (codes & (last << dropped) | _TWO).view(torch.float32)
        size = stretched * (scale * 0.5) - scale  # all are exact
        signed: Tensor = size.view(torch.int32) | (codes & _SIGN)
        return signed.view(torch.float32)

    def encode(self, value: Tensor, rounding: Rounding) -> Sequence[Tensor]:
        value, (dropped, reach) = value.to(torch.float32), self._dropped_and_reach
        size, sign_bit = value.abs(), 2 ** (self.bits - 1)
        peak = size.view(torch.int32).amax(-1, keepdim=True).view(torch.float32)
        # The bounds keep every product below finite, and none denormal, which can be slow.
        least = (peak * (1 / reach)).view(torch.int32).clamp(_TWO - (111 << 23), _TWO + (118 << 23))
        grain = 1 << (23 if self.steady else 16)
        scale = (least + (grain - 1)) & -grain
        stretched = size * (scale - (1 << 23)).view(torch.float32).reciprocal() + 2
        level = (stretched.view(torch.int32) + rounding(dropped)) >> dropped
        level = level.clamp(max=(_TWO >> dropped) + sign_bit - 1)
        codes = level | ((value.view(torch.int32) >> (32 - self.bits)) & sign_bit)
        return [_packed(codes, self.bits), top_half(scale)]


def _flushed(value: Tensor) -> Tensor:
    """A moment without gradients would decay into denormals and stay there, and many processors
    take a hundred times as long over those. NaN is kept."""
    return value.masked_fill(value.abs() < torch.finfo(value.dtype).tiny, 0)


def _packed(codes: Tensor, bits: int) -> Tensor:
    """The low byte of each. Two 4-bit codes share a byte, the first in its low half."""
    if bits == 8:
        return codes.to(torch.int8)
    pairs = codes.to(torch.int8).view(torch.int16)
    return (pairs | (pairs >> 4)).to(torch.uint8)


def _spread(stored: Tensor, bits: int, shift: int) -> Tensor:
    """Each code from bit `shift` of an int32 up, and its sign above. Lower bits may be anything."""
    if bits == 4:
        pairs = stored.to(torch.int16)
        stored = ((pairs << 4) & 0xF0 | (pairs << 8)).view(torch.int8)
    return stored.to(torch.int32) << (shift + bits - 8)
