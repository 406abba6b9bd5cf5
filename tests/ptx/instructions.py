"""What each PTX instruction does, after NVIDIA's "Parallel Thread Execution ISA".

An instruction or a modifier that is not listed here is an error, never a guess.
"""

import re
from functools import cache

import numpy as np

COLLECTIVE = frozenset({"bar", "shfl", "redux", "ldmatrix", "stmatrix"})

_TYPE = re.compile(r"pred|[busf](8|16|32|64)|[usf]16x2")
_CANONICAL_NAN = np.uint32(0x7FFFFFFF).view(np.float32)
_HANDLERS = {}


class PTXError(Exception):
    pass


@cache
def dtype_of(kind):
    if kind == "pred":
        return np.dtype("u1")
    return np.dtype({"b": "u", "s": "i"}.get(kind[0], kind[0]) + str(int(kind[1:]) // 8))


def execute(threads, instruction):
    handler, flags, kinds = _decoded(instruction.name, instruction.modifiers)
    handler(threads, flags, *kinds, *instruction.operands)


@cache
def _decoded(name, modifiers):
    handler, known = _HANDLERS.get(name, (None, ()))
    flags = tuple(each for each in modifiers if not _TYPE.fullmatch(each))
    if handler is None or not set(flags) <= set(known):
        raise PTXError("an unknown instruction")
    return handler, flags, [each for each in modifiers if each not in flags]


def _handles(name, flags=""):
    """A handler gets the threads, the flags, each type, and then each operand."""

    def register(handler):
        _HANDLERS[name] = handler, flags.split()
        return handler

    return register


def _values(threads, operand, kind):
    """A packed pair of 16-bit values is two values in a row."""
    if kind.endswith("x2"):
        return threads.read(operand, "b32").view(dtype_of(kind[:-2]))
    return threads.read(operand, kind)


def _flushed(values):
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, values * 0, values)


# Arithmetic


def _elementwise(name, function, flags=""):
    @_handles(name, flags)
    def handler(threads, flags, kind, target, *sources):
        values = [_values(threads, source, kind) for source in sources]
        flush = _flushed if "ftz" in flags else lambda values: values
        result = flush(function(flags, *map(flush, values)))
        if result.dtype == np.float32:
            result = np.where(np.isnan(result), _CANONICAL_NAN, result)
        threads.write(target, result.view(np.uint32) if kind.endswith("x2") else result)


def _product(flags, first, second):
    if not {"wide", "hi"} & set(flags):
        return first * second
    if first.itemsize == 8:
        raise PTXError("a product of 128 bits")
    whole = first.astype(f"{first.dtype.kind}{2 * first.itemsize}") * second
    return whole if "wide" in flags else (whole >> 8 * first.itemsize).astype(first.dtype)


def _fused(flags, first, second, third):
    """In extended precision, whose second rounding all but never shows."""
    return (first.astype(np.longdouble) * second + third).astype(first.dtype)


def _quotient(flags, first, second):
    if first.dtype.kind == "f":
        return first / second
    return (first - np.fmod(first, second)) // second  # towards zero


def _extreme(keeping_nan, dropping_nan):
    def extreme(flags, *values):
        result = (keeping_nan if "NaN" in flags else dropping_nan)(*values)
        return result.clip(min=0) if "relu" in flags else result

    return extreme


for _name, _function, _flags in [
    ("add", np.add, "rn ftz"),
    ("sub", np.subtract, "rn ftz"),
    ("neg", np.negative, "ftz"),
    ("abs", np.abs, "ftz"),
    ("rem", np.fmod, ""),
    ("sqrt", np.sqrt, "rn approx ftz"),
    ("rcp", np.reciprocal, "rn approx ftz"),
    ("ex2", np.exp2, "approx ftz"),
    ("lg2", np.log2, "approx ftz"),
    ("and", np.bitwise_and, ""),
    ("or", np.bitwise_or, ""),
    ("xor", np.bitwise_xor, ""),
    ("not", np.invert, ""),
    ("copysign", lambda sign, size: np.copysign(size, sign), ""),
]:
    _elementwise(_name, lambda flags, *values, function=_function: function(*values), _flags)
_elementwise("mul", _product, "rn ftz lo hi wide")
_elementwise("fma", _fused, "rn ftz")
_elementwise("div", _quotient, "rn full ftz")
_elementwise("min", _extreme(np.minimum, np.fmin), "NaN relu")
_elementwise("max", _extreme(np.maximum, np.fmax), "NaN relu")


@_handles("mad", "lo wide")
def _multiply_add(threads, flags, kind, target, first, second, third):
    product = _product(flags, threads.read(first, kind), threads.read(second, kind))
    threads.write(target, product + threads.read(third, f"{kind[0]}{8 * product.itemsize}"))


def _shift(function):
    def handler(threads, flags, kind, target, source, amount):
        values = threads.read(source, kind)
        threads.write(
            target, function(values, threads.read(amount, "u32").clip(max=64).astype(values.dtype))
        )

    return handler


_handles("shl")(_shift(np.left_shift))
_handles("shr")(_shift(np.right_shift))


def _joined(threads, low, high):
    return threads.read(low, "u32") | threads.read(high, "u32").astype(np.uint64) << 32


@_handles("shf", "l r wrap")
def _funnel_shift(threads, flags, kind, target, low, high, amount):
    both, by = _joined(threads, low, high), threads.read(amount, "u32") & 31
    threads.write(target, (both << by >> 32 if "l" in flags else both >> by).astype(np.uint32))


@_handles("bfe")
def _extract_bits(threads, flags, kind, target, source, start, length):
    values = threads.read(source, kind)
    spare = 8 * values.itemsize - int(length)
    threads.write(target, values << (spare - int(start)) >> spare)


@_handles("bfi")
def _insert_bits(threads, flags, kind, target, field, into, start, length):
    mask = dtype_of(kind).type((2 ** int(length) - 1) << int(start))
    field, into = threads.read(field, kind), threads.read(into, kind)
    threads.write(target, into & ~mask | field << int(start) & mask)


@_handles("prmt")
def _permute_bytes(threads, flags, kind, target, low, high, selector):
    nibbles = threads.read(selector, "u32")[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
    both = _joined(threads, low, high).view(np.int8).reshape(-1, 8)
    picked = np.take_along_axis(both, nibbles & 7, axis=1)
    threads.write(target, np.where(nibbles & 8, picked >> 7, picked).view(np.uint32).ravel())


# Comparing, selecting and converting

_ORDERED = {
    **{"eq": np.equal, "ne": lambda first, second: (first < second) | (first > second)},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
}
_ROUNDINGS = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}


@_handles("setp", " ".join([*_ORDERED, "equ neu ltu leu gtu geu nan num"]))
def _compare(threads, flags, kind, targets, first, second):
    (test,), first, second = flags, _values(threads, first, kind), _values(threads, second, kind)
    unordered = (first != first) | (second != second)
    if test in ("nan", "num"):
        result = unordered == (test == "nan")
    else:
        result = _ORDERED[test[:2]](first, second) | (unordered & test.endswith("u"))
    names = targets.split("|")
    for name, values in zip(names, result.reshape(threads.count, -1).T, strict=True):
        threads.write(name, values)


@_handles("selp")
def _select(threads, flags, kind, target, first, second, condition):
    values = (threads.read(each, kind) for each in (first, second))
    threads.write(target, np.where(threads.read(condition, "pred"), *values))


@_handles("cvt", " ".join([*_ROUNDINGS, "rn"]))
def _convert(threads, flags, to, kind, target, *sources):
    if to == "f16x2":
        pairs = np.stack([threads.read(source, kind) for source in reversed(sources)], axis=1)
        return threads.write(target, pairs.astype(np.float16).view(np.uint32).ravel())
    values = threads.read(*sources, kind)
    for flag in _ROUNDINGS.keys() & set(flags):
        values = _ROUNDINGS[flag](values)
    threads.write(target, values.astype(dtype_of(to)))


# Moving data


@_handles("mov")
def _move(threads, flags, kind, target, source):
    """A vector on either side packs or unpacks, with the first register lowest."""
    if isinstance(source, tuple):
        parts = [threads.read(each, f"b{int(kind[1:]) // len(source)}") for each in source]
        return threads.write(target, np.stack(parts, axis=1).view(dtype_of(kind)).ravel())
    values, names = threads.read(source, kind), _vector(target)
    parts = values.view(f"u{values.itemsize // len(names)}").reshape(threads.count, -1)
    for name, part in zip(names, parts.T, strict=True):
        threads.write(name, part)


_SPACES = "global shared shared::cta v2 v4"


@_handles("ld", f"param {_SPACES}")
def _load(threads, flags, kind, targets, address):
    if "param" in flags:
        return threads.write(targets, threads.read(*address, kind))
    memory, first = threads.memory(flags[0], address, kind, len(names := _vector(targets)))
    for offset, name in enumerate(names):
        values = np.zeros(threads.count, memory.dtype)
        values[threads.active] = memory[first + offset]
        threads.write(name, values)


@_handles("st", _SPACES)
def _store(threads, flags, kind, address, sources):
    memory, first = threads.memory(flags[0], address, kind, len(names := _vector(sources)))
    for offset, name in enumerate(names):
        memory[first + offset] = threads.read(name, kind)[threads.active]


def _vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)


# Between threads


@_handles("bar", "sync warp")
def _barrier(threads, flags, number):
    """The threads have all arrived, or this would not run."""


@_handles("shfl", "sync bfly idx")
def _shuffle(threads, flags, kind, target, source, lane, bounds, members):
    other = threads.read(lane, "s32") ^ (threads.lane if "bfly" in flags else 0)
    warp = np.arange(threads.count) - threads.lane
    threads.write(target, threads.read(source, kind)[warp + other % 32])


@_handles("redux", "sync min max add")
def _reduce(threads, flags, kind, target, source, members):
    function = {"min": np.minimum, "max": np.maximum, "add": np.add}[flags[-1]]
    values = threads.read(source, kind).reshape(-1, 32)
    threads.write(target, function.reduce(values, axis=1, dtype=values.dtype).repeat(32))


def _matrix_places(threads, flags, address, matrices):
    """Shared memory in 16 bits, and for each 8x8 matrix the two places of each thread.

    Eight lanes give the addresses of a matrix's rows. Four lanes share a row, or a column.
    """
    memory, rows = threads.memory("shared", address, "b16", 8)
    warp, group = np.arange(threads.count) - threads.lane, threads.lane[:, None] // 4
    pair = 2 * (threads.lane[:, None] % 4) + np.arange(2)
    row, column = (pair, group) if "trans" in flags else (group, pair)
    return memory, [rows[warp[:, None] + 8 * each + row] + column for each in range(matrices)]


_MATRIX = "sync aligned m8n8 x1 x2 x4 trans shared"


@_handles("ldmatrix", _MATRIX)
def _load_matrices(threads, flags, kind, targets, address):
    memory, places = _matrix_places(threads, flags, address, len(targets))
    for name, place in zip(targets, places, strict=True):
        threads.write(name, memory[place].view(np.uint32).ravel())


@_handles("stmatrix", _MATRIX)
def _store_matrices(threads, flags, kind, address, sources):
    memory, places = _matrix_places(threads, flags, address, len(sources))
    for name, place in zip(sources, places, strict=True):
        memory[place] = threads.read(name, "b32").view(np.uint16).reshape(-1, 2)
