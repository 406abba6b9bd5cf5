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

_ONE = 127 << 23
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
    """For second moments. A value is rounded to a float of few mantissa bits, and its code counts
    how many such floats it lies below the block's largest.

    One that is further below than the codes reach is raised, and never becomes zero, which under a
    live first moment would blow up the update.
    """

    bits: int

    @property
    def fields(self) -> Sequence[Field]:
        return [_codes(self.bits), Field(torch.bfloat16, BLOCK)]

    @property
    def _dropped(self) -> int:
        """Leaves 8 codes an octave over 32 octaves, or 1 an octave over 15."""
        return 20 if self.bits == 8 else 23

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        top = stored[1].to(torch.float32).view(torch.int32)
        return (top - (_unpacked(stored[0], self.bits) << self._dropped)).view(torch.float32)

    def encode(self, value: Tensor, rounding: Rounding) -> Sequence[Tensor]:
        bits = value.to(torch.float32).view(torch.int32).clamp(0, 254 << 23)  # finite
        level = (bits + rounding(self._dropped)) >> self._dropped
        top = level.amax(-1, keepdim=True)
        codes = (top - level).clamp(max=2**self.bits - 1)
        return [_packed(codes, self.bits), top_half(top << self._dropped)]


@dataclass(frozen=True)
class Companded:
    """For first moments: a sign, and the top bits of the float 1 + |value| / scale.

    That is linear near zero and logarithmic beyond, like a mu-law: 8 octaves of 16 codes in 8
    bits, and only the linear part in 4.
    """

    bits: int
    steady: bool = False
    """Make scales powers of two, which seldom move, at the cost of half a bit."""

    @property
    def fields(self) -> Sequence[Field]:
        return [_codes(self.bits), Field(torch.bfloat16, BLOCK)]

    @property
    def _dropped_and_reach(self) -> tuple[int, float]:
        """How many of the float's bits are dropped, and the last code's value over the scale."""
        return (19, 247.0) if self.bits == 8 else (20, 0.875)

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        dropped, scale = self._dropped_and_reach[0], stored[1].to(torch.float32)
        if self.bits == 8:
            codes = sign = stored[0].to(torch.int32)  # widening has spread the sign bit
        else:
            sign = (codes := _unpacked(stored[0], self.bits)) << 28
        level = codes & (2 ** (self.bits - 1) - 1)
        size = ((level << dropped) + _ONE).view(torch.float32) * scale - scale  # both are exact
        signed: Tensor = size.view(torch.int32) | (sign & -(2**31))
        return signed.view(torch.float32)

    def encode(self, value: Tensor, rounding: Rounding) -> Sequence[Tensor]:
        value, (dropped, reach) = value.to(torch.float32), self._dropped_and_reach
        size, sign_bit = value.abs(), 2 ** (self.bits - 1)
        peak = size.view(torch.int32).amax(-1, keepdim=True).view(torch.float32)
        # The bounds keep every product below finite, and none denormal, which can be slow.
        least = (peak * (1 / reach)).view(torch.int32).clamp(_ONE - (110 << 23), _ONE + (119 << 23))
        grain = 1 << (23 if self.steady else 16)
        scale = (least + (grain - 1)) & -grain
        stretched = size * scale.view(torch.float32).reciprocal() + 1
        level = (stretched.view(torch.int32) - _ONE + rounding(dropped)) >> dropped
        codes = level.clamp(max=sign_bit - 1) | ((value.view(torch.int32) >> 31) & sign_bit)
        return [_packed(codes, self.bits), top_half(scale)]


def _flushed(value: Tensor) -> Tensor:
    """A moment without gradients would decay into denormals and stay there, and many processors
    take a hundred times as long over those. NaN is kept."""
    return value.where(value.abs() >= torch.finfo(value.dtype).tiny, value * 0)


def _codes(bits: int) -> Field:
    """The dtype tells a state dict's reader the width."""
    return Field(torch.int8) if bits == 8 else Field(torch.uint8, per=2)


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Two 4-bit codes share a byte, the first in its low half."""
    if bits == 8:
        return codes.to(torch.int8)
    pairs = codes.to(torch.int8).view(torch.int16)
    return (pairs | (pairs >> 4)).to(torch.uint8)


def _unpacked(stored: Tensor, bits: int) -> Tensor:
    if bits == 4:
        pairs = stored.to(torch.int16)
        stored = ((pairs | (pairs << 4)) & 0x0F0F).view(torch.int8)
    return stored.view(torch.uint8).to(torch.int32)
