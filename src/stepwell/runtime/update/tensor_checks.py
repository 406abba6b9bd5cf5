"""Checks, at every step, that tensors are still what the kernels' tables say that they are.

A kernel gets nothing but addresses. So whatever was done to a gradient, a weight or the state since
the tables were made must be noticed here; the plan is then made afresh, with its thorough checks.
No check keeps a tensor alive, so that state can be freed or offloaded between steps.
"""

from array import array
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from stepwell.compat.tensor_facts import Fact, Facts
from stepwell.runtime.checks import check_gradient

_SHAPE = attrgetter("shape")


class FixedTensorCheck:
    """For weights and state, which must not have moved or changed in any way but their values.

    Args:
        shaped: Which of the tensors must also keep their shapes, not only their sizes.
    """

    def __init__(self, tensors: Sequence[Tensor], shaped: Sequence[bool]) -> None:
        self._facts = Facts(tensors)
        self._strided = [index for index, each in enumerate(tensors) if not each.is_contiguous()]
        self._shaped = shaped if any(shaped) else ()
        self._geometry = self._geometry_of(tensors)

    def holds(self, tensors: tuple[Any, ...]) -> bool:
        return self._facts.hold_for(tensors) and (
            not self._geometry or self._geometry_of(tensors) == self._geometry
        )

    def _geometry_of(self, tensors: Sequence[Tensor]) -> list[object]:
        strides = [(tensors[index].shape, tensors[index].stride()) for index in self._strided]
        return [*strides, *map(_SHAPE, compress(tensors, self._shaped))]


class GradientCheck:
    """For gradients, which may be elsewhere at each step, or missing.

    Args:
        likes: Tensors with the types, sizes and strides that the gradients must have.
    """

    def __init__(self, likes: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> None:
        samples = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in set(dtypes)}
        self._facts = Facts(likes)
        self._facts.expect(Fact.DTYPE, Facts([samples[each] for each in dtypes]).column(Fact.DTYPE))
        self._strided = {
            index: (like.shape, like.stride())
            for index, like in enumerate(likes)
            if not like.is_contiguous()
        }
        # The memory of a gradient that is not contiguous is checked in Python.
        sizes = (0 if i in self._strided else dtype.itemsize for i, dtype in enumerate(dtypes))
        self._itemsizes = array("q", sizes)

    def addresses(self, grads: tuple[Any, ...]) -> "array[int] | None":
        """Each gradient's address, and 0 for a missing one. None if any does not fit."""
        addresses = self._facts.addresses_of(grads, self._itemsizes)
        if addresses is None or any(map(Tensor.is_neg, compress(grads, addresses))):
            return None
        for index, geometry in self._strided.items():
            grad = grads[index]
            if addresses[index] and (
                check_gradient(grad) or (grad.shape, grad.stride()) != geometry
            ):
                return None
        return addresses
