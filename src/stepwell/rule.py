"""The interface for update rules: what a rule declares, and what it is given to work with.

A rule is an optimizer's options and maths. It knows nothing of master weights, low-bit state,
clipping, skipped steps, sharding or devices; stepwell wraps those around it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Protocol

import torch
from torch import Tensor

__all__ = [
    "Batch",
    "Beta",
    "BroadcastInput",
    "Element",
    "Finite",
    "Positive",
    "Range",
    "Rule",
    "State",
    "Update",
]


@dataclass(frozen=True)
class Range:
    """The values that a numeric option may take. Without one, it is finite and 0 or more."""

    least: float = 0
    below: float = math.inf
    positive: bool = False


class Scope(Enum):
    """Marks an option that recipes do not have."""

    IGNORED = auto()
    """An argument of the original optimizer that has no effect here, such as `foreach`."""
    CONSTRUCTOR = auto()
    """An argument for which a recipe has a section of its own."""
    GROUP = auto()
    """A key of the parameter groups that is not an argument of the constructor."""


Beta = Annotated[float, Range(below=1)]
Positive = Annotated[float, Range(positive=True)]
Finite = Annotated[float, Range(least=-math.inf)]
Ignored = Annotated[bool | None, Scope.IGNORED]


@dataclass(frozen=True)
class State:
    """A state tensor of the parameter's shape. These facts choose its low-bit format."""

    signed: bool = True
    """False for an average of squares, which keeps 8 bits at least."""
    beta: float = 0.0
    """The share of it that a step keeps. Above 0.96 its scales move less often, since rounding
    errors pile up in an average that forgets slowly."""
    divided_by: str | None = None
    """The second moment by whose root the rule divides it, if any."""
    min_bits: int = 4
    """It keeps 4, 8, 16 or 32 bits at least, whatever `state_bits` asks for."""
    from_weights: bool = False
    """Whether it starts as a copy of the weights, rather than at zero."""


class Element(Protocol):
    """Elements of one parameter, at full precision however they are stored."""

    @property
    def weight(self) -> Tensor: ...

    @property
    def grad(self) -> Tensor:
        """Unscaled and clipped, and negated under `maximize`."""

    @property
    def step(self) -> Tensor:
        """The parameter's count of updates, this one included."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the arithmetic: float32, or float64 for float64 weights."""

    def __getitem__(self, state: str, /) -> Tensor: ...


Update = Mapping[str, Tensor]
"""The next "weight", and the next value of each state tensor that changes."""


@dataclass(frozen=True)
class BroadcastInput:
    """An input of a `shaped` rule that differs within a parameter.

    Its shape is (parameters, *shape). The last dimension, or the one before it, may have size 1.
    """

    values: Tensor


Input = float | Tensor | BroadcastInput
"""A number, a tensor of one number, a vector with a number for each parameter, or more."""


class Batch(Protocol):
    """Parameters that a rule updates together. Each method that takes a function is one pass.

    The function is a method of the rule. It gets an `Element`, and then the inputs by name. It is
    traced and compiled, so it may use only arithmetic, comparisons and the methods of
    `kernels.traced.Arithmetic`. A parameter that has no gradient in this step gives zeros, and
    nothing is stored for it.
    """

    @property
    def step(self) -> Tensor:
        """Each parameter's count of updates, this one included."""

    @property
    def shape(self) -> torch.Size:
        """The parameters' shape, for a `shaped` rule."""

    @property
    def seed(self) -> int:
        """The group's, for whatever the rule draws at random."""

    @property
    def group_state(self) -> Mapping[str, Tensor]:
        """The group's numbers as they were before this step."""

    @property
    def next_group_state(self) -> Mapping[str, Tensor]:
        """The group's numbers as this step will leave them. Not known yet in `Rule.sums`."""

    def update(self, function: Callable[..., Update], /, **inputs: Input) -> None:
        """Store what `function` returns. Call it once, and last."""

    def sum(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        """The sum of `function` over each parameter, in fp64 where the device has it."""

    def mean(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        """The mean of `function` over each parameter, in fp64 where the device has it."""

    def means(self, function: Callable[..., Tensor], /, **inputs: Input) -> tuple[Tensor, Tensor]:
        """The means over the last dimension, and over the one before it, for a `shaped` rule."""

    def values(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        """Every value of `function`, as (parameters, *shape), for a `shaped` rule."""

    def map_matrices(
        self,
        function: Callable[..., Tensor],
        transform: Callable[[Tensor], Tensor],
        /,
        *,
        stack_dims: int = 0,
        rough: bool = False,
    ) -> BroadcastInput:
        """`transform` of the whole matrices of `function`'s values, as an input for a later pass.

        A parameter's first `stack_dims` dimensions are a stack, the next has the rows, and the rest
        are flattened. `transform` takes and gives (matrices, rows, columns), and treats each matrix
        by itself: among several ranks, one does each. If `rough`, results may travel in bf16.
        """

    def product(self, matrices: Tensor, *, transposed: bool, rough: bool) -> Tensor:
        """Each matrix times its parameter's gradient or the transpose, for a `shaped` rule.

        If `rough`, bf16 is precise enough, and is used where it is faster.
        """

    def read(self, statistic: str) -> Tensor:
        """One of the rule's statistics, as (parameters, *its shape)."""

    def write(self, statistic: str, value: Tensor) -> None: ...

    def sketch(self, values: Tensor) -> "Batch":
        """A batch for the rule's sketch, in which `values` are both gradients and weights."""


class Rule(ABC):
    """An optimizer's options and maths. A subclass is a frozen dataclass.

    Its fields are the options, `lr` and `weight_decay` among them. Their types and defaults give
    the constructor, the checks and the recipe's keys. In a traced method a float option is a
    symbol, so a new rate compiles nothing; `if self.momentum:` may still ask whether one is zero.
    Arithmetic on options and on `e.step` is done once for each parameter, in double precision.
    """

    lr: float
    weight_decay: float

    shaped: ClassVar[bool] = False
    """Whether it works on rows and columns. If so, a batch's parameters have one shape."""
    elementwise: ClassVar[bool] = False
    """Whether it gives the same updates on flattened parameters, as ZeRO and FSDP1 need. That goes
    without saying for a rule that leaves `apply`, `sums` and `for_shape` alone."""
    scale_invariant: ClassVar[bool] = False
    """Whether a huge gradient gives the update that a merely large one does. If so, a gradient
    whose squares could overflow in a sum is scaled down first."""

    def __post_init__(self) -> None:  # noqa: B027
        """Check the options against each other, and raise `OptimizerError` if they conflict."""

    def state(self) -> Mapping[str, State]:
        """Its state tensors of the parameter's shape, by name."""
        return {}

    @abstractmethod
    def update(self, e: Element, /, *args: Any, **inputs: Any) -> Update:
        """One update of some elements. This is traced; see `Batch`."""

    def apply(self, batch: Batch) -> None:
        """Update the batch. Override this to make other passes first; it is ordinary Python."""
        batch.update(self.update)

    def for_shape(self, shape: torch.Size) -> "Rule":
        """The rule that a parameter of this shape gets. Float options must not sway the choice."""
        return self

    def statistics(self, shape: torch.Size) -> Mapping[str, tuple[int, ...]]:
        """The shapes of a parameter's small state, which starts at zero and keeps every bit."""
        return {}

    def sketch(self, shape: torch.Size) -> "tuple[Rule, torch.Size] | None":
        """A rule that it runs on a smaller stand-in for the gradient, and the stand-in's shape."""
        return None

    def matrix_count(self, shape: torch.Size) -> int:
        """How many matrices of a parameter it gives to `Batch.map_matrices`. A batch then gets
        enough parameters for every rank to have a matrix."""
        return 0

    def group_state(self) -> Mapping[str, float]:
        """The first values of the numbers that it keeps for a whole parameter group."""
        return {}

    def sums(self, batch: Batch) -> Mapping[str, Tensor]:
        """Vectors from `batch.sum`, to be added up over all parameters, groups and ranks."""
        return {}

    def next_group_state(
        self, state: Mapping[str, Tensor], sums: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        """The group's next numbers, from the totals of `sums`. It runs before any `apply`."""
        return state

    def average(self, e: Element) -> Tensor | None:
        """The weights to evaluate with, if they are not the ones that it trains."""
        return None

    def rate(self, shape: torch.Size) -> float:
        """The learning rate that a parameter of this shape really gets, for a plan to show."""
        return float(self.lr)
