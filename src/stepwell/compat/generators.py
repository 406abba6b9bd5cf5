"""Noticing draws from Python's and NumPy's global generators.

Asking either for its state takes longer than reading a small batch. Both keep that state in one
block of memory without pointers, so the block is compared.
"""

import _random
import ctypes
import random
from collections.abc import Callable
from functools import lru_cache

import numpy as np

Undo = Callable[[], bool]
"""Puts a generator back as it was, and says whether anything had drawn from it."""

_PYTHONS: random.Random = vars(random)["_inst"]
_HEADER = object.__basicsize__
_TWISTER_BYTES = 4 * (624 + 1)  # its words, and a position


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


_PYTHONS_MEMORY = _memory(id(_PYTHONS) + _HEADER, _random.Random.__basicsize__ - _HEADER)


def watch_python() -> Undo:
    state, spare = bytes(_PYTHONS_MEMORY), vars(_PYTHONS)["gauss_next"]

    def undo() -> bool:
        if has_moved := bytes(_PYTHONS_MEMORY) != state or vars(_PYTHONS)["gauss_next"] != spare:
            _PYTHONS_MEMORY[:], vars(_PYTHONS)["gauss_next"] = state, spare
        return has_moved

    return undo


@lru_cache(maxsize=1)
def _numpys_memory(bits: np.random.MT19937) -> memoryview:
    return _memory(bits.ctypes.state_address, _TWISTER_BYTES)


def watch_numpy() -> Undo:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return lambda: True
    state = bytes(memory := _numpys_memory(bits))

    def undo() -> bool:
        if has_moved := bytes(memory) != state:
            np.random.seed(0)  # which drops the spare of a pair of normal values
            memory[:] = state
        return has_moved

    return undo
