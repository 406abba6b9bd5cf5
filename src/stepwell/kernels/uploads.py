"""Tables on their way from the host to a device, with no wait, and inside CUDA graphs too."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

EMPTY = 16
"""The address of a gradient without elements. Address 0 says that there is no gradient."""

_DTYPES = {"int64": torch.int64, "int32": torch.int32}

_replayed: list[Tensor] = []
"""Sources of copies that were captured. A graph reads them at every replay, and nothing tells when
it is gone. Each is a few kilobytes."""


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def uploaded(values: ArrayLike, device: torch.device) -> Tensor:
    return _source(np.asarray(values), device).to(device, non_blocking=True)


def addresses_of(grads: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """A table for gradients that are used once."""
    addresses = [0 if grad is None else grad.data_ptr() or EMPTY for grad in grads]
    return uploaded(np.array(addresses, np.int64), device)


class AddressTable:
    """Gradients' addresses, in a tensor that stays in place and is rewritten when they move."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._host = torch.zeros(count, dtype=torch.int64, device="cpu")
        self._view = self._host.numpy()
        self._device, self._is_replayed = device, False
        self._table = (
            self._host if device.type == "cpu" else self._host.new_zeros(count, device=device)
        )

    def holding(self, addresses: NDArray[np.int64]) -> Tensor:
        if self._table is self._host:
            self._view[:] = addresses
            return self._table
        self._is_replayed |= is_capturing(self._device)  # a replay rewrites the table unseen
        if self._is_replayed or (self._view != addresses).any():
            self._view[:] = -1  # until the copy is queued, as an interrupt may come first
            self._table.copy_(_source(addresses, self._device), non_blocking=True)
            self._view[:] = addresses
        return self._table


def _source(values: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory a copy is queued, and torch keeps that memory until the copy is done."""
    dtype, pinned = _DTYPES[values.dtype.name], device.type == "cuda"
    source = torch.empty(values.shape, dtype=dtype, device="cpu", pin_memory=pinned)
    ctypes.memmove(source.data_ptr(), values.tobytes(), values.nbytes)
    if is_capturing(device):
        _replayed.append(source)
    return source
