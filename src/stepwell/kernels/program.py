"""The one pass over a parameter, and what a backend must do to run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from stepwell.rules.base import Rule
from stepwell.storage.masters import WEIGHT_FORMATS, WeightFormat

Row = Sequence[Tensor]
"""One parameter's tensors: its gradient, its weight, then `Program.state` in order."""


@dataclass(frozen=True)
class Program:
    """A rule wrapped in gradient scaling and a storage format."""

    rule: Rule
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    clamp: bool = False
    """Clip each gradient element to a limit, after scaling."""

    @cached_property
    def weights(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.weight_dtype]

    @cached_property
    def state(self) -> Mapping[str, torch.dtype]:
        """The name and dtype of each state tensor."""
        return {**self.weights.hidden, **dict.fromkeys(self.rule.moments, self.weights.dtype)}

    def __call__(self, row: Row, scalars: Sequence[Tensor]) -> list[Tensor]:
        """The next value of everything in `row` but the gradient.

        `scalars` are the gradient's factor, its limit, and then the rule's coefficients.
        """
        factor, limit, *coefficients = scalars
        first_moment = 2 + len(self.weights.hidden)
        grad = row[0].to(self.weights.dtype) * factor
        if self.clamp:
            grad = grad.clamp(-limit, limit)
        weight = self.weights.load(row[1:first_moment])
        weight, moments = self.rule.update(weight, grad, row[first_moment:], coefficients)
        return [*self.weights.store(weight), *moments]


Columns = Sequence[Sequence[Tensor]]
"""Many parameters' rows, transposed: all the gradients, all the weights, and so on."""

Measure = Callable[[Sequence[Tensor]], Tensor]
"""Gives a row for each gradient: its sum of squares and its largest magnitude (NaN if any is)."""

Update = Callable[[Columns, Tensor, Tensor], None]
"""Runs a program in place, given the tensors, a row of scalars for each, and whether to skip."""


class Backend(Protocol):
    """Prepares launches on one device. No result may depend on the number of threads.

    A launch serves for as long as its weights and state stay where they are, and its gradients
    keep their dtypes, shapes and strides. It keeps no tensor alive.
    """

    def prepare_measure(self, grads: Sequence[Tensor]) -> Measure: ...

    def prepare_update(self, program: Program, columns: Columns) -> Update: ...


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype for sums and coefficients."""
    return torch.float32 if device.type == "mps" else torch.float64
