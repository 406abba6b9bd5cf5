"""Stochastic rounding, with noise that is a pure function of where and when it is used.

So replicas agree, a resumed run repeats itself, and torch's generator is left alone.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


_GOLDEN = _int32(0x9E3779B9)
_MIX = 0x7FEB352D


class Noise(Protocol):
    def __call__(self, stream: int, bits: int) -> Tensor | int:
        """What to add to an integer before dropping its low `bits`. Streams are independent."""


def nearest(stream: int, bits: int) -> int:
    return 1 << (bits - 1)


@dataclass(frozen=True)
class Dither:
    """Uniform noise, from an int32 key and each element's int32 index in its parameter.

    The key is well mixed, and alone makes an element's noise uniform and new at each step.
    """

    key: Tensor
    index: Tensor

    @cached_property
    def _hash(self) -> Tensor:
        """A quadratic that takes every value once. Any two elements differ by a multiple of the
        key, so their noises are unrelated."""
        x = key_from(self.index, self.key)
        return x * (x + x + 1)

    def __call__(self, stream: int, bits: int) -> Tensor:
        return _top(self._hash * _int32(pow(0x846CA68B, stream, 2**32)), bits)


def step_keys(parameter_keys: Tensor, starts: Tensor, steps: Tensor) -> Tensor:
    """The key of each parameter's noise in one update. All three are int32.

    A shard that `starts` at some index of its parameter gets the noise that the whole has there.
    """
    keys = steps * _GOLDEN ^ parameter_keys
    for _ in range(3):
        keys = (keys ^ _top(keys, 16)) * _MIX
    return key_from(starts, keys)


def key_from(start: Tensor, key: Tensor) -> Tensor:
    """The key that gives the same noise to indices that are counted from `start`."""
    return start * _GOLDEN + key


def _top(x: Tensor, bits: int) -> Tensor:
    return (x >> (32 - bits)) & ((1 << bits) - 1)


def float_bits(value: Tensor) -> Tensor:
    """An fp32's bits, ready for rounding.

    A NaN whose payload is all ones would carry into the sign and leave a zero.
    """
    return value.where(value == value, math.nan).view(torch.int32)


def top_half(bits: Tensor) -> Tensor:
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)
