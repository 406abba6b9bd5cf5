"""Tables on their way from the host to a device, with no wait, and inside CUDA graphs too."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from stepwell.compat.tensor_facts import EMPTY

_CPU = torch.device("cpu")  # comparing with it is quicker than asking for a type
_DTYPES = {"int64": torch.int64, "int32": torch.int32}

_replayed: list[Tensor] = []
"""Sources of copies that were captured. A graph reads them at every replay, and nothing tells when
it is gone. Each is a few kilobytes."""


def is_capturing(device: torch.device | None = None) -> bool:
    """Whether a CUDA graph is being captured. With a `device`, only if that is a CUDA device."""
    on_cuda = (
        torch.cuda.is_initialized() if device is None else device != _CPU and device.type == "cuda"
    )
    return on_cuda and torch.cuda.is_current_stream_capturing()


def uploaded(values: ArrayLike, device: torch.device) -> Tensor:
    return _source(np.asarray(values), device).to(device, non_blocking=True)


def addresses_of(grads: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """A table for gradients that are used once."""
    addresses = [0 if grad is None else grad.data_ptr() or EMPTY for grad in grads]
    return uploaded(np.array(addresses, np.int64), device)


class AddressTable:
    """Gradients' addresses, in a tensor that stays in place and is rewritten when they move."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._held: array[int] | None = None
        self._table = torch.zeros(count, dtype=torch.int64, device=device)
        self._device, self._is_replayed = device, False
        self._spare: Tensor | None = None
        """Pinned memory for the next capture, during which CUDA may forbid allocating any."""

    def holding(self, addresses: "array[int]") -> Tensor:
        self._is_replayed |= is_capturing(self._device)  # a replay rewrites the table unseen
        if self._is_replayed or addresses != self._held:
            self._held = None  # until the copy is queued, as an interrupt may come first
            if self._table.is_cpu:
                ctypes.memmove(
                    self._table.data_ptr(), addresses.buffer_info()[0], 8 * len(addresses)
                )
            else:
                self._upload(np.asarray(addresses))
            self._held = addresses
        return self._table

    def _upload(self, addresses: NDArray[Any]) -> None:
        spare = None
        if is_capturing(self._device):
            spare, self._spare = self._spare, None
        elif self._spare is None and self._device.type == "cuda":
            self._spare = _source(addresses, self._device)
        self._table.copy_(_source(addresses, self._device, spare), non_blocking=True)


def _source(values: NDArray[Any], device: torch.device, source: Tensor | None = None) -> Tensor:
    """From pinned memory a copy is queued, and torch keeps that memory until the copy is done."""
    dtype, pinned = _DTYPES[values.dtype.name], device.type == "cuda"
    if source is None:
        source = torch.empty(values.shape, dtype=dtype, device="cpu", pin_memory=pinned)
    ctypes.memmove(source.data_ptr(), values.tobytes(), values.nbytes)
    if is_capturing(device):
        _replayed.append(source)
    return source
