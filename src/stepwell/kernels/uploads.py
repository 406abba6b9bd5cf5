"""Tables on their way from the host to a device, with no wait, and inside CUDA graphs too."""

import ctypes
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from stepwell.compat.devices import table_device
from stepwell.compat.tensor_facts import EMPTY

_CPU = torch.device("cpu")  # comparing with it is quicker than asking for a type
_DTYPES = {"int64": torch.int64, "int32": torch.int32, "float64": torch.float64}


def is_capturing(device: torch.device | None = None) -> bool:
    """Whether a graph is being captured. With a `device`, only a CUDA graph that gets its work."""
    if device is None:
        return (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()) or (
            torch.xpu.is_initialized() and torch.xpu.is_current_stream_capturing()
        )
    if device == _CPU or device.type != "cuda":
        return False
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()


def uploaded(values: ArrayLike, device: torch.device) -> Tensor:
    """A table for tensors on `device`. `torch.tensor` would wait for the device."""
    device = table_device(device)
    return _source(values, device).to(device, non_blocking=True)


def addresses_of(grads: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """A table for gradients that are used once."""
    addresses = [0 if grad is None else grad.data_ptr() or EMPTY for grad in grads]
    return uploaded(np.array(addresses, np.int64), device)


class AddressTable:
    """Gradients' addresses, in a tensor that stays in place and is rewritten when they move."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._held: array[int] | None = None
        self._device, self._is_replayed = table_device(device), False
        self._table = torch.zeros(count, dtype=torch.int64, device=self._device)

    def holding(self, addresses: "array[int]") -> Tensor:
        self._is_replayed |= is_capturing(self._device)  # a replay rewrites the table unseen
        if self._is_replayed or addresses != self._held:
            self._held = None  # until the copy is queued, as an interrupt may come first
            if self._table.is_cpu:
                ctypes.memmove(
                    self._table.data_ptr(), addresses.buffer_info()[0], 8 * len(addresses)
                )
            else:
                self._table.copy_(_source(addresses, self._device), non_blocking=True)
            self._held = addresses
        return self._table


def _source(values: ArrayLike, device: torch.device) -> Tensor:
    """From pinned memory a copy is queued. torch keeps that memory until the copy is done, or for
    as long as a graph that has captured the copy."""
    values = np.asarray(values)
    dtype, pinned = _DTYPES[values.dtype.name], device != _CPU
    source = torch.empty(values.shape, dtype=dtype, device="cpu", pin_memory=pinned)
    ctypes.memmove(source.data_ptr(), values.tobytes(), values.nbytes)
    return source
