"""One program's threads. They run in lockstep, so a register is an array with a value for each."""

import ctypes
import struct

import numpy as np

from ptx.instructions import COLLECTIVE, PTXError, dtype_of, execute

_SHARED_BYTES = 2**16
_UNSET = 0xA5A5_A5A5_A5A5_A5A5
"""What a register or shared memory holds before it is written, so that a use shows."""


class Threads:
    def __init__(self, program, count, parameters):
        self.count, self.lane = count, np.arange(count) % 32
        self.active = np.ones(count, bool)
        """The threads for which the current instruction has any effect."""
        self._shared = np.full(_SHARED_BYTES // 8, _UNSET, np.uint64).view(np.uint8)
        self._registers = {"%tid.x": np.arange(count, dtype=np.uint64)}
        for name, value in {"%ctaid.x": program, "global_smem": 0, **parameters}.items():
            self._registers[name] = np.full(count, _bits(value), np.uint64)

    def read(self, operand, kind):
        if operand[0] == "!":
            return self.read(operand[1:], kind) ^ 1
        if (bits := self._registers.get(operand)) is None:
            bits = np.full(self.count, _literal(operand), np.uint64)
        dtype = dtype_of(kind)
        return (bits & 1 if kind == "pred" else bits).astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, operand, values):
        """Signed integers are extended, as they are when they go to a wider register."""
        bits = values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values
        bits = bits.astype(np.uint64)
        if not self.active.all():
            bits = np.where(self.active, bits, self._registers.get(operand, np.uint64(_UNSET)))
        self._registers[operand] = bits

    def memory(self, space, terms, kind, count):
        """An array, and in it each active thread's first index for `count` values of `kind`."""
        dtype, width = dtype_of(kind), "u32" if space.startswith("shared") else "u64"
        addresses = sum(self.read(term, width) for term in terms)[self.active].astype(np.int64)
        if (addresses % (size := dtype.itemsize * count)).any():
            raise PTXError(f"a misaligned access of {size} bytes")
        if space.startswith("shared"):
            return self._shared.view(dtype), addresses // dtype.itemsize
        first = int(addresses.min())
        span = (ctypes.c_char * (int(addresses.max()) - first + size)).from_address(first)
        return np.frombuffer(span, dtype), (addresses - first) // dtype.itemsize


def run(code, program, count, arguments):
    threads = Threads(program, count, dict(zip(code.parameters, arguments, strict=False)))
    end, counters = len(code.instructions), np.zeros(count, int)
    with np.errstate(all="ignore"):
        while (index := _next(code, counters)) < end:
            instruction, here = code.instructions[index], counters == index
            guard = instruction.guard
            threads.active = here & (threads.read(guard, "pred") == 1) if guard else here
            counters += here
            if instruction.name == "ret":
                counters[threads.active] = end
            elif instruction.name == "bra":
                counters[threads.active] = code.labels[instruction.operands[0]]
            elif threads.active.any():
                try:
                    execute(threads, instruction)
                except PTXError as error:
                    raise PTXError(f"{error}: {instruction}") from None


def _next(code, counters):
    """The earliest instruction that any thread can run. A collective one waits for them all."""
    if (first := counters.min()) == counters.max():
        return first
    for index in np.unique(counters[counters < len(code.instructions)]):
        if code.instructions[index].name not in COLLECTIVE:
            return index
    raise PTXError(f"some threads never reach {code.instructions[first]}")


def _bits(value):
    return struct.unpack("Q", struct.pack("d", value))[0] if isinstance(value, float) else value


def _literal(text):
    if text[:2] in ("0f", "0d", "0F", "0D"):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % 2**64 if text[0] in "-0123456789" else _UNSET
