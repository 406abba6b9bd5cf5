"""What a backend must do, and what it is given."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepwell.kernels.decision import Limits, Slot
from stepwell.kernels.program import Pass, Program

Columns = Sequence[Sequence[Any]]
"""For each of a program's fields, the tensors of many parameters: all the gradients, and so on.
A gradient is None where a parameter has none in this step."""


class Arguments(NamedTuple):
    """What one launch gets besides the parameters' tensors.

    The steps, keys and broadcasts are on their device, and the rest on its `table_device`.
    """

    addresses: Tensor
    """The address of each gradient that was measured together with this batch's."""
    sizes: Tensor
    """A row for each of those gradients: its sum of squares and its largest magnitude."""
    first: int
    """The row of the batch's first gradient in `addresses` and `sizes`."""
    decision: Tensor
    steps: Tensor
    """Each parameter's count of updates before this one."""
    keys: Tensor
    """A row for each parameter: the key of its noise, and this shard's first index in it."""
    numbers: Sequence[float] = ()
    inputs: Sequence[Tensor] = ()
    broadcasts: Sequence[Tensor] = ()
    """Contiguous, as (parameters, rows or 1, columns or 1)."""
    advance: bool = False
    """Whether to count this launch in `steps`."""

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + len(self.steps))

    def moving(self) -> Tensor:
        """Whether each parameter is updated: it has a finite gradient, and the step is made."""
        usable = (self.addresses[self.rows] != 0) & (self.sizes[self.rows, 0] < math.inf)
        return (usable & (self.decision[Slot.SKIP] == 0)).to(self.steps.device)

    def of(self, index: int, address: Tensor) -> "Arguments":
        """The arguments of one parameter, whose gradient is now at `address`."""
        one = slice(index, index + 1)
        return Arguments(
            address,
            self.sizes[self.rows][one],
            0,
            self.decision,
            self.steps[one],
            self.keys[one],
            self.numbers,
            [each[one] if each.dim() else each for each in self.inputs],
            [each[one] for each in self.broadcasts],
        )


Measure = Callable[[Sequence[Tensor | None], Tensor], Tensor]
"""From gradients and their addresses to `Arguments.sizes`. NaN is the largest magnitude of all, and
a missing gradient gives zeros. The next call may rewrite the result."""

Launch = Callable[[Pass, Columns, Arguments], Sequence[Tensor]]
"""Runs a pass, and gives the outputs that `Result.shapes` lists."""


class Backend(Protocol):
    """Prepares launches on one device. No result may depend on the number of threads.

    A launch serves for as long as its weights and state stay where they are, and its gradients
    keep the sizes and strides that they were prepared with. It keeps no tensor alive.
    """

    def prepare_measure(self, grads: Sequence[Tensor], dtype: torch.dtype) -> Measure: ...

    def decide(self, sizes: Tensor, limits: Limits) -> Tensor: ...

    def prepare(self, program: Program, columns: Columns) -> Launch: ...
