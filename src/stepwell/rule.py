"""What a rule is, and what it is given to work with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

Options = Mapping[str, Any]


@dataclass(frozen=True)
class Moment:
    """A running average, kept at the optimizer's `state_bits`. It starts at zero."""

    name: str
    signed: bool = True
    decay_is_slow: bool = False
    """Whether it forgets so slowly that rounding errors would pile up; see `is_slow`."""
    divided_by: str | None = None
    """The second moment by whose root the rule divides it, if any."""


def is_slow(beta: float) -> bool:
    return beta > 0.96


class Element(Protocol):
    """Some elements of one parameter, unpacked to full precision as they are asked for."""

    @property
    def weight(self) -> Tensor: ...

    @property
    def grad(self) -> Tensor:
        """Unscaled and clipped, and negated under `maximize`."""

    def __getitem__(self, moment: str, /) -> Tensor: ...


@dataclass(frozen=True)
class Spread:
    """An input that differs within a parameter.

    Its shape is (parameters, *shape), with size 1 in the last or the last but one dimension if it
    is the same along that.
    """

    values: Tensor


Input = float | Tensor | Spread
"""A number for the whole batch, a vector with a number for each parameter, or a `Spread`."""


class Batch(Protocol):
    """Parameters that a rule updates together. Each method that takes a function is one pass.

    The function is a method of the rule. It is called with an `Element` and then the inputs, as
    tensors. A compiled backend calls it only once, on symbolic values, so it can use only
    arithmetic, comparisons and the methods in `kernels/traced.py`, and nothing in place.
    """

    @property
    def step(self) -> Tensor:
        """Each parameter's count of updates, this one included."""

    @property
    def shape(self) -> torch.Size:
        """The parameters' shape, for a `shaped` rule."""

    def update(self, function: Callable[..., Sequence[Tensor]], *inputs: Input) -> None:
        """Store what `function` returns: the weight, and then the rule's moments. Call it last."""

    def mean(self, function: Callable[..., Tensor], *inputs: Input) -> Tensor:
        """The mean of `function` over each parameter."""

    def means(self, function: Callable[..., Tensor], *inputs: Input) -> tuple[Tensor, Tensor]:
        """Its means over the last dimension, and over the last but one, for a `shaped` rule."""

    def values(self, function: Callable[..., Tensor], *inputs: Input) -> Tensor:
        """Its every value, as (parameters, *shape), for a `shaped` rule."""

    def product(self, matrices: Tensor, *, transposed: bool, rough: bool) -> Tensor:
        """Each matrix times its parameter's gradient, or that transposed, for a `shaped` rule.

        If `rough`, bf16 is precise enough, and is used where it is faster.
        """

    def read(self, statistic: str) -> Tensor:
        """One of the rule's statistics, as (parameters, *its shape)."""

    def write(self, statistic: str, value: Tensor) -> None: ...

    def sketch(self, values: Tensor) -> "Batch":
        """A batch for the rule's sketch, in which `values` are both gradients and weights."""


class Rule(ABC):
    """An update's maths. It knows nothing of storage, clipping, skipping or devices.

    Subclasses are frozen dataclasses. Their fields choose between variants of the maths, and each
    variant is compiled on its own. Numbers that may change between steps are inputs instead, so
    that a new rate compiles nothing.
    """

    shaped: ClassVar[bool] = False
    """Whether it works on rows and columns. If so, a batch's parameters have one shape."""

    @property
    @abstractmethod
    def moments(self) -> tuple[Moment, ...]:
        """Its state of the parameter's shape."""

    def statistics(self, shape: torch.Size) -> Mapping[str, tuple[int, ...]]:
        """The shapes of its small state, which starts at zero and is kept at full precision."""
        return {}

    def sketch(self, shape: torch.Size) -> "tuple[Rule, torch.Size] | None":
        """A rule that it runs on a smaller stand-in for the gradient, and the stand-in's shape."""
        return None

    def for_shape(self, shape: torch.Size) -> "Rule":
        """The rule that a parameter of this shape gets."""
        return self

    @abstractmethod
    def apply(self, batch: Batch, options: Options) -> None:
        """Update the batch, with its group's options."""


def decay_rate(options: Options) -> float:
    """The share of a weight that decoupled decay takes in one step.

    With `decouple_lr` it follows the schedule but not the peak rate (Loshchilov and Hutter 2019).
    """
    rate = options["lr"] / options["max_lr"] if options.get("decouple_lr") else options["lr"]
    return float(rate * options["weight_decay"])
