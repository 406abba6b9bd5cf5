"""One pass over a parameter: load, call one of the rule's functions, and store or sum up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stepwell.kernels.layout import is_walkable
from stepwell.kernels.store import Store
from stepwell.precision.fields import Field, as_matrix
from stepwell.precision.masters import WeightFormat, weight_format
from stepwell.precision.rounding import Noise
from stepwell.rule import Rule


@dataclass(frozen=True)
class Program:
    """A rule wrapped in gradient scaling and storage formats."""

    rule: Rule
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    state_bits: int = 32
    master_bits: int = 32
    clamp: bool = False
    """Clip each gradient element to a limit, after scaling."""

    @cached_property
    def weights(self) -> WeightFormat:
        return weight_format(self.weight_dtype, self.master_bits)

    @cached_property
    def moments(self) -> Store:
        return Store(self.rule.moments, self.state_bits, self.weights.dtype)

    @cached_property
    def state(self) -> Mapping[str, Field]:
        """The state tensors that a pass reads and writes."""
        return {**self.weights.hidden, **self.moments.fields}

    @cached_property
    def fields(self) -> Sequence[Field]:
        """All of a parameter's tensors: its gradient, its weight, and then `state`."""
        return [Field(self.grad_dtype), Field(self.weight_dtype), *self.state.values()]

    @property
    def noisy(self) -> bool:
        return self.weights.noisy or self.state_bits < 32

    @property
    def ordered(self) -> bool:
        """Whether an element's place matters. If not, tensors may be walked in memory order."""
        return self.noisy or self.rule.shaped

    def can_walk(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a kernel can take these tensors of one parameter where they are."""
        return all(map(Tensor.is_contiguous, tensors)) or (
            not self.ordered and is_walkable(tensors)
        )


class Result(Enum):
    """What becomes of a function's values."""

    STORED = auto()
    TOTAL = auto()
    MARGINS = auto()
    """Sums along each row and down each column."""
    VALUES = auto()

    def shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        """Those of the outputs for one parameter of `shape`."""
        rows, columns = as_matrix(shape)
        match self:
            case Result.STORED:
                return []
            case Result.TOTAL:
                return [()]
            case Result.MARGINS:
                return [(rows,), (columns,)]
            case Result.VALUES:
                return [(rows, columns)]


class Extent(Enum):
    """An input has a number for each of these."""

    PARAMETER = auto()
    ROW = auto()
    COLUMN = auto()
    ELEMENT = auto()


@dataclass(frozen=True)
class Pass:
    program: Program
    function: Callable[..., Any]
    """A method of the rule, unbound: bound ones are equal only if their objects are identical."""
    result: Result
    extents: tuple[Extent, ...]
    """Those of the gradient's factor, of its limit, and then of the function's own inputs."""

    def __call__(
        self,
        tensors: Sequence[Tensor],
        inputs: Sequence[Tensor],
        noise: Noise,
        padded: Callable[[Tensor], Tensor],
    ) -> Sequence[Tensor]:
        """Run on blocks of `program.fields`. `padded` zeroes whatever lies past a row's end.

        Returns the next value of every field but the gradient, or else the function's one value.
        """
        program = self.program
        result = self.function(program.rule, _Element(program, tensors, *inputs[:2]), *inputs[2:])
        if self.result is not Result.STORED:
            return [padded(result)]
        weight, *moments = result
        if program.state_bits <= 8:
            moments = list(map(padded, moments))
        stored = program.moments.store(moments, noise)
        return [
            *program.weights.store(weight, noise),
            *map(stored.__getitem__, program.moments.fields),
        ]


class _Element:
    def __init__(
        self, program: Program, tensors: Sequence[Tensor], factor: Tensor, limit: Tensor
    ) -> None:
        self._program, self._tensors, self._factor, self._limit = program, tensors, factor, limit
        self._stored = dict(zip(program.state, tensors[2:], strict=True))
        self._moments: dict[str, Tensor] = {}

    @cached_property
    def grad(self) -> Tensor:
        grad = self._tensors[0].to(self._program.weights.dtype) * self._factor
        return grad.clamp(-self._limit, self._limit) if self._program.clamp else grad

    @cached_property
    def weight(self) -> Tensor:
        weights = self._program.weights
        return weights.load(self._tensors[1 : 2 + len(weights.hidden)])

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._moments:
            self._moments[name] = self._program.moments.load(name, self._stored)
        return self._moments[name]
