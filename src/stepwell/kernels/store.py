"""A rule's state tensors as they are kept: which codec each gets, and the tensors that makes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from stepwell.precision.codecs import BFloat16, Codec, Companded, Logarithmic, Whole
from stepwell.precision.fields import Field, as_matrix, from_blocks, to_blocks
from stepwell.precision.rounding import Noise, nearest
from stepwell.rule import State

SMALL = 4096
"""Tensors of fewer elements keep full precision: they cost little, and are often sensitive."""

_SLOW_BETA = 0.96
_UNSIGNED_BITS = 8
"""The fewest for an average of squares. 16 codes cannot span the 20 octaves between a gradient
and one 1,000 times larger, and dividing by the root of so coarse a value lengthens the steps."""


@dataclass(frozen=True)
class Moment:
    """One state tensor at one precision."""

    name: str
    bits: int = 32
    signed: bool = True
    slow: bool = False
    divided_by: str | None = None
    from_weights: bool = False

    @classmethod
    def of(cls, name: str, state: State, bits: int) -> "Moment":
        bits = max(bits, state.min_bits, 0 if state.signed else _UNSIGNED_BITS)
        slow = state.beta > _SLOW_BETA
        return cls(name, bits, state.signed, slow, state.divided_by, state.from_weights)

    @property
    def field_names(self) -> list[str]:
        return [self.name] if self.bits > 8 else [self.name, f"{self.name}_scale"]


@dataclass(frozen=True)
class Store:
    moments: tuple[Moment, ...]
    dtype: torch.dtype
    """The dtype of the arithmetic."""

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        return {
            name: field
            for moment in self.moments
            for name, field in zip(moment.field_names, self._codec(moment).fields, strict=True)
        }

    @cached_property
    def by_name(self) -> Mapping[str, Moment]:
        return {moment.name: moment for moment in self.moments}

    @cached_property
    def fewest_bits(self) -> int:
        return min((moment.bits for moment in self.moments), default=32)

    def load(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        """One moment, from blocks of the fields."""
        moment = self.by_name[name]
        value = self._codec(moment).decode([stored[key] for key in moment.field_names])
        unit = self._unit(moment, stored)
        return (value if unit is None else value * unit).to(self.dtype)

    def store(self, values: Mapping[str, Tensor], noise: Noise) -> dict[str, Tensor]:
        """Blocks of the fields of the moments in `values`. It draws on noise streams from 1 on."""
        stored: dict[str, Tensor] = {}
        numbered = [item for item in enumerate(self.moments, 1) if item[1].name in values]
        for stream, moment in sorted(numbered, key=lambda item: item[1].signed):
            value = values[moment.name]
            if (unit := self._unit(moment, stored)) is not None:
                value = value.to(torch.float32) / unit
            if (square := moment.divided_by) in values and self.by_name[str(square)].bits <= 8:
                # An infinite second moment stops an element, but a code is finite and would not.
                value = value.where(values[str(square)].to(torch.float32) < math.inf, 0)
            encoded = self._codec(moment).encode(value, partial(noise, stream))
            stored.update(zip(moment.field_names, encoded, strict=True))
        return stored

    def unpack(self, stored: Mapping[str, Tensor], shape: Sequence[int]) -> dict[str, Tensor]:
        """Every moment of `shape`, from whole fields."""
        rows, columns = as_matrix(shape)
        blocks = {
            name: to_blocks(stored[name].reshape(rows, -(-columns // field.per)), field.per)
            for name, field in self.fields.items()
        }
        return {
            name: from_blocks(self.load(name, blocks), columns).reshape(shape)
            for name in self.by_name
        }

    def pack(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `unpack`, rounding to the nearest."""
        shape = next(iter(values.values())).shape
        rows, columns = as_matrix(shape)
        blocks = {n: to_blocks(v.reshape(rows, columns).contiguous()) for n, v in values.items()}
        stored = self.store(blocks, nearest)
        return {
            name: from_blocks(stored[name], -(-columns // field.per)).reshape(field.shape(shape))
            for name, field in self.fields.items()
            if name in stored
        }

    def _codec(self, moment: Moment) -> Codec:
        if moment.bits > 8:
            return BFloat16() if moment.bits == 16 else Whole(self.dtype)
        return Companded(moment.bits, moment.slow) if moment.signed else Logarithmic()

    def _unit(self, moment: Moment, stored: Mapping[str, Tensor]) -> Tensor | None:
        """In blocks, a first moment is kept in units of about its second moment's root.

        Otherwise an element with small gradients would get rounding errors the size of its
        neighbours', and then be divided by its own small root.
        """
        if moment.bits > 8 or not moment.divided_by or moment.divided_by not in self.by_name:
            return None
        square = self.load(moment.divided_by, stored).to(torch.float32)
        return ((square.view(torch.int32) >> 1) + (127 << 22)).view(torch.float32)
