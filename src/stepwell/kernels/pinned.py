"""Pinned host memory of the size that is asked for.

torch rounds each pinned allocation up to a power of two, which can nearly double a model's state.
A slab is one anonymous mapping. Tensors are carved from it, and the pages that they took are pinned
in one call at the end. The slab is unpinned and unmapped when the last of its tensors is gone.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from math import prod
from types import TracebackType
from typing import Self

import torch
from torch import Tensor

from stepwell.errors import OptimizerError

ALIGNMENT = 128
"""Each tensor starts at a multiple of this, as a device reads host memory in lines of that size."""

_PORTABLE = 1  # cudaHostRegisterPortable: every device may use it


class _Mapping(mmap.mmap):
    pinned_by: int | None = None
    """The process that pinned it."""
    devices: frozenset[torch.device] = frozenset()
    """Those whose kernels or copies may use it."""

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self))

    def __del__(self) -> None:
        if not sys.is_finalizing() and self.pinned_by == os.getpid():
            for device in self.devices:
                torch.cuda.synchronize(device)
            torch.cuda.cudart().cudaHostUnregister(self.address)


class Slab:
    """Use it in a `with` block, at whose end its tensors become pinned.

    Args:
        capacity: The most bytes that will be asked for, with `ALIGNMENT` more for each tensor.
            Pages that no tensor takes cost nothing.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._mapping: _Mapping | None = None
        self.used = 0

    def zeros(
        self,
        size: Sequence[int],
        dtype: torch.dtype,
        stride: Sequence[int] = (),
        *,
        user: torch.device,
    ) -> Tensor:
        """A dense tensor with a storage of its own, as `torch.save` needs for mixed dtypes.

        It is pinned if `user`, the device that reads and writes it, is a CUDA device.
        """
        if not (count := prod(size)):
            return torch.empty(tuple(size), dtype=dtype, device="cpu")
        if user.type == "cuda" and torch.version.hip:
            # ROCm's kernels may see memory that was pinned in place at another address.
            flat = torch.zeros(count, dtype=dtype, device="cpu", pin_memory=True)
            weakref.finalize(flat.untyped_storage(), torch.cuda.synchronize, user).atexit = False
        else:
            if self._mapping is None:
                self._mapping = _Mapping(-1, self._capacity)
            flat = torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=self.used)
            self.used += -(-flat.nbytes // ALIGNMENT) * ALIGNMENT
            if user.type == "cuda":
                self._mapping.devices |= {user}
        return flat.as_strided(size, stride) if stride else flat.view(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        mapping, self._mapping = self._mapping, None
        if mapping is None or not mapping.devices or kind is not None:
            return
        runtime = torch.cuda.cudart()
        with torch.cuda.device(min(mapping.devices, key=str)):  # the current one may be unused
            code = runtime.cudaHostRegister(mapping.address, self.used, _PORTABLE)
        if int(code):
            raise OptimizerError(
                f"{self.used / 1e9:.1f} GB of host memory could not be pinned "
                f"({runtime.cudaGetErrorString(code)}); free some, or use fewer state_bits"
            )
        mapping.pinned_by = os.getpid()
