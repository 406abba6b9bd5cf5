"""The `matrices` option: which parameters a matrix rule takes, and what their matrices are."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stepwell.rule import BroadcastInput
from stepwell.runtime.groups import Group

Matrices = Literal["2d", "all", "stack", "flatten"]


class MatrixView(NamedTuple):
    """A parameter's shape, cut into the dimensions of a stack, of the rows and of the columns."""

    stack: tuple[int, ...]
    rows: int
    column_shape: tuple[int, ...]

    @classmethod
    def of(cls, shape: torch.Size, matrices: Matrices) -> "MatrixView":
        stacked = matrices == "stack" or (matrices == "all" and len(shape) == 3)
        at = len(shape) - 2 if stacked else 0
        return cls(tuple(shape[:at]), shape[at], tuple(shape[at + 1 :]))

    @property
    def columns(self) -> int:
        return math.prod(self.column_shape)

    def for_each_row(self, values: Tensor) -> BroadcastInput:
        """`values` is (parameters, *stack, rows)."""
        return BroadcastInput(values.reshape(*values.shape, *[1] * len(self.column_shape)))

    def for_each_column(self, values: Tensor) -> BroadcastInput:
        """`values` is (parameters, *stack, columns)."""
        return BroadcastInput(values.reshape(*values.shape[:-1], 1, *self.column_shape))


def has_matrices(shape: torch.Size, matrices: Matrices) -> bool:
    return shape.numel() > 0 and (len(shape) == 2 or (len(shape) > 2 and matrices != "2d"))


def convolution_options(options: Group, dimensions: int) -> Group:
    """A Conv1d's kernel has the three dimensions that "all" would take for a stack."""
    return {"matrices": "flatten"} if options["matrices"] == "all" and dimensions == 3 else {}
