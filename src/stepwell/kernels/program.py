"""One pass over a parameter: load, evaluate a rule's traced method, and store or sum up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.compat.devices import widest_float
from stepwell.kernels.graph import Graph, Leaf
from stepwell.kernels.layout import is_walkable
from stepwell.kernels.store import Moment, Store
from stepwell.precision.fields import Field, as_matrix
from stepwell.precision.masters import WeightFormat, weight_format
from stepwell.precision.rounding import Noise


@dataclass(frozen=True)
class Program:
    """The tensors that a rule's kernels read and write, and their storage formats."""

    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    moments: tuple[Moment, ...] = ()
    master_bits: int = 32
    shaped: bool = False

    @cached_property
    def weights(self) -> WeightFormat:
        return weight_format(self.weight_dtype, self.master_bits)

    @cached_property
    def store(self) -> Store:
        return Store(self.moments, self.weights.dtype)

    @cached_property
    def state(self) -> Mapping[str, Field]:
        """The state tensors that a pass reads and writes."""
        return {**self.weights.hidden, **self.store.fields}

    @cached_property
    def fields(self) -> Sequence[Field]:
        """All of a parameter's tensors: its gradient, its weight, and then `state`."""
        return [Field(self.grad_dtype), Field(self.weight_dtype), *self.state.values()]

    @cached_property
    def blocked(self) -> bool:
        """Whether some state is kept in blocks that share a scale."""
        return self.store.fewest_bits <= 8

    @cached_property
    def noisy(self) -> bool:
        return self.weights.noisy or self.store.fewest_bits < 32

    @cached_property
    def ordered(self) -> bool:
        """Whether an element's place matters. If not, tensors may be walked in memory order."""
        return self.noisy or self.shaped

    def can_walk(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a kernel can take these tensors of one parameter where they are."""
        return all(map(Tensor.is_contiguous, tensors)) or (
            not self.ordered and is_walkable(tensors)
        )


class Result(Enum):
    """What becomes of a function's values."""

    STORED = auto()
    MONITORED = auto()
    """Stored, with two sums of squares: of the new masters, and of their change. Both are 0 for a
    parameter that is left alone."""
    TOTAL = auto()
    MARGINS = auto()
    """Sums along each row and down each column."""
    VALUES = auto()

    @property
    def stores(self) -> bool:
        return self is Result.STORED or self is Result.MONITORED

    @property
    def is_summed(self) -> bool:
        """Whether each parameter's output is a sum over all its elements."""
        return self is Result.TOTAL or self is Result.MONITORED

    def shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        """The shapes of the outputs for one parameter of `shape`."""
        rows, columns = as_matrix(shape)
        match self:
            case Result.STORED:
                return []
            case Result.MONITORED:
                return [(2,)]
            case Result.TOTAL:
                return [()]
            case Result.MARGINS:
                return [(rows,), (columns,)]
            case Result.VALUES:
                return [(rows, columns)]


class Extent(Enum):
    """A broadcast input has a number for each of these."""

    ROW = auto()
    COLUMN = auto()
    ELEMENT = auto()


class InputKind(NamedTuple):
    dtype: torch.dtype
    per_parameter: bool


class Evaluated(NamedTuple):
    fields: Mapping[int, Any]
    """The next value of each field that changes, by its index."""
    values: Sequence[Any]
    """The terms of the outputs."""


class Elementwise(NamedTuple):
    """The part of a pass that runs on every element."""

    program: Program
    result: Result
    graph: Graph
    extents: tuple[Extent, ...]
    stored: tuple[str, ...]
    """The moments that the graph gives after the weight, if its result is stored."""

    def evaluate(
        self,
        tensors: Sequence[Any],
        inputs: Callable[[Leaf, Any], Any],
        noise: Noise,
        padded: Callable[[Any], Any],
    ) -> Evaluated:
        """Run on blocks of `program.fields`. `padded` zeroes whatever lies past a row's end.

        `inputs` gives constants, coefficients and broadcast inputs.
        """
        program, weights = self.program, self.program.weights
        state = dict(zip(program.state, tensors[2:], strict=True))

        def leaf(kind: Leaf, key: Any) -> Any:
            match kind:
                case Leaf.GRAD:
                    return tensors[0].to(weights.dtype)
                case Leaf.WEIGHT:
                    return weights.load(tensors[1 : 2 + len(weights.hidden)])
                case Leaf.STATE:
                    return program.store.load(key, state)
            return inputs(kind, key)

        first, *rest = self.graph.evaluate(leaf, lambda w: weights.load(weights.store(w, noise)))
        if not self.result.stores:
            return Evaluated({}, [padded(first)])
        values = dict(zip(self.stored, map(padded, rest) if program.blocked else rest, strict=True))
        places = {name: index for index, name in enumerate(program.state, 2)}
        moments = {places[name]: each for name, each in program.store.store(values, noise).items()}
        stored, terms = weights.store(first, noise), []
        if self.result is Result.MONITORED:
            after = weights.load(stored) if weights.noisy else first
            terms = [padded(each * each) for each in (after, after - leaf(Leaf.WEIGHT, None))]
        return Evaluated(dict(enumerate(stored, 1)) | moments, terms)


@dataclass(frozen=True, eq=False)
class Pass:
    """Equal passes are one object, so that caches need not hash their graphs at every step."""

    elements: Elementwise
    coefficients: Graph
    numbers: int
    """How many floats it takes from the host."""
    inputs: tuple[InputKind, ...]

    @property
    def program(self) -> Program:
        return self.elements.program

    @property
    def result(self) -> Result:
        return self.elements.result

    @property
    def noisy(self) -> bool:
        return self.program.noisy and self.result.stores

    def zeros(self, count: int, weight: Tensor) -> list[Tensor]:
        """Outputs for `count` parameters like `weight`."""
        dtype = self.program.weights.dtype
        if self.result.is_summed:
            dtype = torch.promote_types(dtype, widest_float(weight.device))
        shapes = self.result.shapes(weight.shape)
        return [weight.new_zeros((count, *shape), dtype=dtype) for shape in shapes]
