"""Checks, at every step, that tensors are still what the kernels' tables say that they are.

A kernel gets nothing but addresses. So whatever was done to a gradient, a weight or the state since
the tables were made must be noticed here; the plan is then made afresh, with its thorough checks.
No guard keeps a tensor alive, so that state can be freed or offloaded between steps.
"""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.compat import tensor_facts as facts
from stepwell.kernels.uploads import EMPTY
from stepwell.runtime.checks import check_gradient

_SHAPE = attrgetter("shape")


class FixedGuard:
    """For weights and state, which must not have moved or changed in any way but their values.

    Args:
        shaped: Which of the tensors must also keep their shapes, not only their sizes.
    """

    def __init__(self, tensors: Sequence[Tensor], shaped: Sequence[bool]) -> None:
        self._types = set(map(type, tensors))
        self._facts = facts.facts_of(tensors).tobytes()
        self._strided = [index for index, each in enumerate(tensors) if not each.is_contiguous()]
        self._shaped = shaped if any(shaped) else ()
        self._geometry = self._geometry_of(tensors)

    def holds(self, tensors: Sequence[Any]) -> bool:
        return (
            self._types.issuperset(map(type, tensors))
            and facts.facts_of(tensors).tobytes() == self._facts
            and (not self._geometry or self._geometry_of(tensors) == self._geometry)
        )

    def _geometry_of(self, tensors: Sequence[Tensor]) -> list[object]:
        strides = [(tensors[index].shape, tensors[index].stride()) for index in self._strided]
        return [*strides, *map(_SHAPE, compress(tensors, self._shaped))]


class GradientGuard:
    """For gradients, which may be elsewhere at each step, or missing.

    Args:
        likes: Tensors with the sizes and strides that the gradients must have.
    """

    def __init__(self, likes: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> None:
        self._types = {Tensor, NoneType, *map(type, likes)}
        self._kinds = facts.facts_of(likes)[:, facts.KIND].copy()
        samples = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in set(dtypes)}
        self._kinds[:, facts.DTYPE] = facts.facts_of(samples[each] for each in dtypes)[
            :, facts.DTYPE
        ]
        self._itemsizes = np.array([dtype.itemsize for dtype in dtypes], np.int64)
        self._is_empty = self._kinds[:, facts.NUMEL] == 0
        self._strided = {
            index: (like.shape, like.stride())
            for index, like in enumerate(likes)
            if not like.is_contiguous()
        }
        self._accepted: tuple[bytes, NDArray[np.int64]] = b"", np.zeros(0, np.int64)

    def addresses(self, grads: Sequence[Any]) -> NDArray[np.int64] | None:
        """Each gradient's address, and 0 for a missing one. None if any does not fit."""
        types = set(map(type, grads))
        if not types <= self._types:
            return None
        some_missing = NoneType in types
        present = [grad is not None for grad in grads] if some_missing else None
        if any(map(Tensor.is_neg, grads if present is None else compress(grads, present))):
            return None
        for index, geometry in self._strided.items():
            grad = grads[index]
            if grad is not None and (
                check_gradient(grad) or (grad.shape, grad.stride()) != geometry
            ):
                return None
        rows = facts.facts_of_some(grads) if some_missing else facts.facts_of(grads)
        if (seen := rows.tobytes()) == self._accepted[0]:
            return self._accepted[1]

        addresses, starts = rows[:, facts.ADDRESS], rows[:, facts.OFFSET] * self._itemsizes
        ends = starts + rows[:, facts.NUMEL] * self._itemsizes
        if self._strided:
            ends[list(self._strided)] = 0  # checked above
        has_memory = (ends <= rows[:, facts.STORAGE_BYTES]) & (addresses > starts)
        fits = (rows[:, facts.KIND] == self._kinds).all(axis=1) & (has_memory | self._is_empty)
        addresses = np.where(self._is_empty, EMPTY, addresses)
        if present is not None:
            mask = np.array(present)
            fits, addresses = fits | ~mask, addresses * mask
        if not fits.all():
            return None
        self._accepted = seen, addresses
        return addresses
