"""A rule's moments at one precision: which codec each gets, and the tensors that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from stepwell.precision.codecs import BFloat16, Codec, Companded, Logarithmic, Whole
from stepwell.precision.fields import Field, as_matrix, from_blocks, to_blocks
from stepwell.precision.rounding import Noise, nearest
from stepwell.rule import Moment

SMALL = 4096
"""Tensors of fewer elements keep full precision: they cost little, and are often sensitive."""


@dataclass(frozen=True)
class Store:
    moments: tuple[Moment, ...]
    bits: int
    dtype: torch.dtype
    """That of the arithmetic."""

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        return {
            name: field
            for moment in self.moments
            for name, field in zip(self._names(moment), self._codec(moment).fields, strict=True)
        }

    def load(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        """One moment, from blocks of the fields."""
        moment = next(moment for moment in self.moments if moment.name == name)
        value = self._codec(moment).decode([stored[key] for key in self._names(moment)])
        unit = self._unit(moment, stored)
        return (value if unit is None else value * unit).to(self.dtype)

    def store(self, values: Sequence[Tensor], noise: Noise) -> dict[str, Tensor]:
        """Blocks of every field. It draws on the noise's streams from 1 on."""
        stored: dict[str, Tensor] = {}
        numbered = enumerate(zip(self.moments, values, strict=True), 1)
        for stream, (moment, value) in sorted(numbered, key=lambda item: item[1][0].signed):
            if (unit := self._unit(moment, stored)) is not None:
                value = value.to(torch.float32) / unit
            encoded = self._codec(moment).encode(value, partial(noise, stream))
            stored.update(zip(self._names(moment), encoded, strict=True))
        return stored

    def unpack(self, stored: Mapping[str, Tensor], shape: Sequence[int]) -> list[Tensor]:
        """Every moment of `shape`, from whole fields."""
        rows, columns = as_matrix(shape)
        blocks = {
            name: to_blocks(stored[name].reshape(rows, -(-columns // field.per)), field.per)
            for name, field in self.fields.items()
        }
        values = (self.load(moment.name, blocks) for moment in self.moments)
        return [from_blocks(value, columns).reshape(shape) for value in values]

    def pack(self, values: Sequence[Tensor]) -> dict[str, Tensor]:
        """The inverse of `unpack`, rounding to the nearest."""
        shape = values[0].shape
        rows, columns = as_matrix(shape)
        blocks = [to_blocks(value.reshape(rows, columns).contiguous()) for value in values]
        stored = self.store(blocks, nearest)
        return {
            name: from_blocks(stored[name], -(-columns // field.per)).reshape(field.shape(shape))
            for name, field in self.fields.items()
        }

    def _codec(self, moment: Moment) -> Codec:
        if self.bits > 8:
            return BFloat16() if self.bits == 16 else Whole(self.dtype)
        if moment.signed:
            return Companded(self.bits, steady=moment.decay_is_slow)
        return Logarithmic(self.bits)

    def _names(self, moment: Moment) -> list[str]:
        return [moment.name] if self.bits > 8 else [moment.name, f"{moment.name}_scale"]

    def _unit(self, moment: Moment, stored: Mapping[str, Tensor]) -> Tensor | None:
        """In blocks, a first moment is kept in units of about its second moment's root.

        Otherwise an element with small gradients would get rounding errors the size of its
        neighbours', and then be divided by its own small root.
        """
        if self.bits > 8 or moment.divided_by is None:
            return None
        square = self.load(moment.divided_by, stored).to(torch.float32)
        return ((square.view(torch.int32) >> 1) + (127 << 22)).view(torch.float32)
