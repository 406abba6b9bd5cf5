"""What a backend must do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from stepwell.kernels.program import Pass, Program

Columns = Sequence[Sequence[Tensor]]
"""For each of a program's fields, the tensors of many parameters: all the gradients, and so on."""


@dataclass(frozen=True)
class Arguments:
    """Each has a first dimension with an entry for every parameter, and is contiguous."""

    scalars: Tensor
    """A column for each input that has one number for a parameter."""
    spreads: Sequence[Tensor]
    """The other inputs, as matrices with size 1 where they do not vary."""
    keys: Tensor | None
    """The key of each parameter's noise, if the program has any."""
    skip: Tensor
    """If true, nothing may be stored."""

    def of(self, index: int) -> "Arguments":
        """Those of one parameter."""
        one = slice(index, index + 1)
        keys = None if self.keys is None else self.keys[one]
        return Arguments(self.scalars[one], [s[one] for s in self.spreads], keys, self.skip)


Measure = Callable[[Sequence[Tensor]], Tensor]
"""Gives a row for each gradient: its sum of squares and its largest magnitude (NaN if any is)."""

Launch = Callable[[Pass, Columns, Arguments], Sequence[Tensor]]
"""Runs a pass. Gives nothing, the totals, the row sums and the column sums, or the matrices."""


class Backend(Protocol):
    """Prepares launches on one device. No result may depend on the number of threads.

    A launch serves for as long as its weights and state stay where they are, and its gradients
    keep their dtypes, shapes and strides. It keeps no tensor alive.
    """

    def prepare_measure(self, grads: Sequence[Tensor]) -> Measure: ...

    def prepare(self, program: Program, columns: Columns) -> Launch: ...


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype for sums and coefficients."""
    return torch.float32 if device.type == "mps" else torch.float64
